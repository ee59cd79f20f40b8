/* State files: resuming from them, and refusing every other thing that a caller may bring. */
#include "harness.h"
#include "scarce_memory.h"

#include "gander/gander.h"
#include "runtime/state.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

enum { SAVED = 70, LATER = 12, SMALL_CONTEXT = 24 }; /* The saved tokens span two pages. */

static char model_path[] = "state-model-XXXXXX.gguf", state_path[] = "state-XXXXXX";

typedef struct Session {
    gander_model *model;
    gander_runner *runner;
    gander_state *state;
} Session;

typedef struct Bytes {
    uint8_t *data;
    size_t size;
} Bytes;

static void make_model(const char *architecture, uint64_t seed)
{
    gander_dummy_options options = {sizeof options, .seed = seed, .threads = 1};
    OK(gander_dummy(architecture, model_path, &options, &err));
}

static Session open_session(gander_model_options options)
{
    Session s;
    options.size = sizeof options;
    options.threads = 1;
    options.tokenizer_need = GANDER_TOKENIZER_UNUSED;
    OK(gander_model_load(model_path, &options, &s.model, &err));
    OK(gander_runner_create(s.model, &s.runner, &err));
    OK(gander_state_create(s.model, &s.state, &err));
    return s;
}

static void close_session(Session *s)
{
    gander_state_free(s->state);
    gander_runner_free(s->runner);
    gander_model_free(s->model);
}

static void feed(const Session *s, size_t count)
{
    int32_t tokens[SAVED];
    for (size_t i = 0; i < count; i++)
        tokens[i] = (int32_t)((37 * (s->state->position + i) + 11) % 256);
    gander_input input = {sizeof input, s->state, tokens, count};
    OK(gander_step(s->runner, &input, 1, &err));
}

static Bytes save(const Session *s)
{
    void *data;
    size_t size;
    OK(gander_state_save_buffer(s->state, &data, &size, &err));
    return (Bytes){data, size};
}

/* A file holds all of a state, so equal files mean equal states. */
static void assert_saves_as(const Session *s, Bytes wanted)
{
    Bytes found = save(s);
    assert_int_equal(found.size, wanted.size);
    assert_true(memcmp(found.data, wanted.data, wanted.size) == 0);
    gander_free(found.data);
}

static void check_resuming(gander_model_options options)
{
    Session first = open_session(options), second = open_session(options);
    gander_state_keep(first.state, 3);
    feed(&first, SAVED);
    feed(&second, 5);
    OK(gander_state_save(first.state, state_path, &err));
    OK(gander_state_load(second.state, state_path, &err));
    size_t size = first.model->info.vocabulary * sizeof(float);
    assert_memory_equal(gander_state_logits(second.state), gander_state_logits(first.state), size);
    feed(&first, LATER);
    feed(&second, LATER);
    assert_memory_equal(gander_state_logits(second.state), gander_state_logits(first.state), size);
    assert_int_equal(first.state->dropped > 0,
                     has_encoder(first.model) ||
                         (options.context_shift && first.model->page_bytes));
    Bytes unbroken = save(&first);
    assert_saves_as(&second, unbroken);
    assert_in_range(state_part_bytes(first.state, (StatePart){0}), unbroken.size,
                    unbroken.size + 4096);
    gander_free(unbroken.data);
    close_session(&first);
    close_session(&second);
}

static void test_resuming_gives_the_same_bits(void **unused)
{
    (void)unused;
    static const char *const cache_types[] = {"f32", "f16", "q8_0"};
    for (size_t a = 0; gander_architecture_name(a); a++) {
        make_model(gander_architecture_name(a), 0);
        for (size_t i = 0; i < COUNT_OF(cache_types); i++) {
            gander_model_options options = {.cache_type = cache_types[i]};
            check_resuming(options);
            if (strcmp(gander_architecture_name(a), "t5") == 0) /* It has no context shift. */
                continue;
            options.context = SMALL_CONTEXT;
            options.context_shift = true;
            check_resuming(options);
        }
    }
}

static void test_other_setups_load_it(void **unused)
{
    (void)unused;
    const gander_model_options *const setups[] = {
        &(gander_model_options){.device = "ref"},
        &(gander_model_options){.isa = "portable"},
        &(gander_model_options){.precision = GANDER_PRECISION_EXACT},
        &(gander_model_options){.cache_type = "q8_0"},
        &(gander_model_options){.type = "q8_0"},
        &(gander_model_options){.residence = GANDER_RESIDENCE_FILE},
    };
    make_model("qwen35", 0);
    Session first = open_session((gander_model_options){0});
    feed(&first, SAVED);
    Bytes saved = save(&first);
    feed(&first, 1);
    for (size_t i = 0; i < COUNT_OF(setups); i++) {
        Session other = open_session(*setups[i]);
        OK(gander_state_load_buffer(other.state, saved.data, saved.size, &err));
        feed(&other, 1);
        double error = 0, signal = 0;
        for (size_t id = 0; id < first.model->info.vocabulary; id++) {
            error += pow(other.state->logits[id] - first.state->logits[id], 2);
            signal += pow(first.state->logits[id], 2);
        }
        bool has_8_bits = setups[i]->type || setups[i]->cache_type;
        assert_true(error / signal < (has_8_bits ? 1e-2 : 1e-5));
        close_session(&other);
    }
    gander_free(saved.data);
    close_session(&first);
}

static void test_an_empty_state_and_a_summary(void **unused)
{
    (void)unused;
    make_model("qwen35", 0);
    Session s = open_session((gander_model_options){.context = SMALL_CONTEXT, .context_shift = 1});
    Bytes empty = save(&s);
    gander_state_keep(s.state, 5);
    feed(&s, SAVED);
    OK(gander_state_save(s.state, state_path, &err));
    StateSummary summary;
    OK(state_file_summary(s.model, state_path, &summary, &err));
    assert_true(summary.position == SAVED && summary.keep == 5 && summary.has_logits);
    assert_true(summary.dropped == s.state->dropped && summary.shifted_at == s.state->shifted_at);
    assert_memory_equal(summary.tokens, s.state->tokens, SAVED * sizeof *summary.tokens);
    Bytes full = save(&s);
    assert_int_equal(summary.file_bytes, full.size);
    OK(gander_state_load_buffer(s.state, empty.data, empty.size, &err));
    assert_int_equal(gander_state_position(s.state), 0);
    assert_null(gander_state_logits(s.state));
    free(summary.tokens);
    gander_free(full.data);
    gander_free(empty.data);
    close_session(&s);
}

static void test_tensors_by_name(void **unused)
{
    (void)unused;
    make_model("rwkv7", 0);
    Session s = open_session((gander_model_options){0});
    gander_tensor tensor;
    OK(gander_state_find(s.state, "state.1", &tensor, &err));
    assert_string_equal(tensor.name, "state.1");
    assert_int_equal(tensor.rank, 3);
    gander_error why;
    assert_int_equal(gander_state_find(s.state, "state.9", &tensor, &why), GANDER_ERROR_NOT_FOUND);
    assert_non_null(strstr(why.message, "state.9"));
    close_session(&s);
}

/* Loading fails for that reason, and leaves the state alone. */
static void assert_refused(const Session *s, Bytes file, gander_status status, const char *reason)
{
    Bytes before = save(s);
    gander_error why;
    assert_int_equal(gander_state_load_buffer(s->state, file.data, file.size, &why), status);
    if (!strstr(why.message, reason))
        fail_msg("expected \"%s\" in: %s", reason, why.message);
    assert_saves_as(s, before);
    gander_free(before.data);
}

/* Replaces some bytes of a file, and gives it a checksum that fits. */
static void forge(Bytes file, const void *old, const void *new, size_t size)
{
    uint8_t *at = memmem(file.data, file.size, old, size);
    assert_non_null(at);
    memcpy(at, new, size);
    XXH64_canonical_t checksum;
    XXH64_canonicalFromHash(&checksum, XXH3_64bits(file.data, file.size - sizeof checksum));
    memcpy(file.data + file.size - sizeof checksum, &checksum, sizeof checksum);
}

static void check_forgery(const Session *s, const char *old, const char *new, gander_status status,
                          const char *reason)
{
    Bytes file = save(s);
    assert_int_equal(strlen(old), strlen(new));
    forge(file, old, new, strlen(old));
    assert_refused(s, file, status, reason);
    gander_free(file.data);
}

/* Saves while four bytes of the state are replaced. */
static void check_poison(const Session *s, void *place, const void *poison, const char *reason)
{
    uint32_t kept;
    memcpy(&kept, place, sizeof kept);
    memcpy(place, poison, sizeof kept);
    Bytes file = save(s);
    memcpy(place, &kept, sizeof kept);
    assert_refused(s, file, GANDER_ERROR_FORMAT, reason);
    gander_free(file.data);
}

/* A state with `value` at that place is not saved, and a file that has it there is not loaded. */
static void check_not_finite(const Session *s, void *place, float value, const char *reason)
{
    const float marker = 12345.678f;
    float kept;
    void *data;
    size_t size;
    memcpy(&kept, place, sizeof kept);
    memcpy(place, &value, sizeof kept);
    assert_int_equal(gander_state_save_buffer(s->state, &data, &size, NULL),
                     GANDER_ERROR_NOT_FINITE);
    memcpy(place, &marker, sizeof kept);
    Bytes file = save(s);
    memcpy(place, &kept, sizeof kept);
    forge(file, &marker, &value, sizeof value);
    assert_refused(s, file, GANDER_ERROR_FORMAT, reason);
    gander_free(file.data);
}

static void test_unsound_contents_are_refused(void **unused)
{
    (void)unused;
    make_model("qwen35", 0);
    Session s = open_session((gander_model_options){.cache_type = "f32"});
    feed(&s, SAVED);
    const gander_status damaged = GANDER_ERROR_FORMAT;
    check_forgery(&s, "version\":\"2", "version\":\"3", GANDER_ERROR_UNSUPPORTED, "version 3");
    check_forgery(&s, "gander state", "gosling file", damaged, "neither a state");
    check_forgery(&s, "dropped\":\"0", "dropped\":\"9", damaged, "no shift drops 9");
    check_forgery(&s, "shifted_at\":\"0", "shifted_at\":\"9", damaged, "at position 9");
    check_forgery(&s, "keep\":\"0", "keep\":\"-", damaged, "keep is not");
    check_forgery(&s, "\"tokens\"", "\"tokers\"", damaged, "named tokens");
    check_forgery(&s, "\"state.0\"", "\"state.x\"", damaged, "state.0 is missing");
    check_forgery(&s, "\"cache.", "\"cachet", damaged, "is missing");
    check_forgery(&s, "logits\":{\"dtype\":\"F", "logits\":{\"dtype\":\"I", damaged, "wrong type");
    check_poison(&s, &s.state->tokens[3], &(int32_t){-1}, "token id -1");
    check_poison(&s, &s.state->tokens[3], &(int32_t){(int32_t)s.model->info.vocabulary}, "range");
    check_not_finite(&s, &s.state->logits[7], INFINITY, "logits holds an infinity");
    check_not_finite(&s, s.state->slot, NAN, ".0 holds an infinity or a NaN");
    check_not_finite(&s, s.state->pages[1], NAN, "tensor cache.");
    close_session(&s);
}

static void test_any_damage_is_refused(void **unused)
{
    (void)unused;
    make_model("llama", 0);
    Session s = open_session((gander_model_options){0});
    feed(&s, 2);
    Bytes file = save(&s);
    for (size_t at = 0; at < file.size; at++) {
        assert_int_not_equal(gander_state_load_buffer(s.state, file.data, at, NULL), GANDER_OK);
        file.data[at] ^= (uint8_t)(1 << at % 8);
        assert_int_not_equal(gander_state_load_buffer(s.state, file.data, file.size, NULL), 0);
        file.data[at] ^= (uint8_t)(1 << at % 8);
    }
    assert_saves_as(&s, file);
    assert_refused(&s, (Bytes){0}, GANDER_ERROR_FORMAT, "it is empty");
    assert_refused(&s, (Bytes){file.data, file.size - 1}, GANDER_ERROR_FORMAT, "state is damaged");
    file.data[file.size / 2] ^= 1;
    assert_refused(&s, file, GANDER_ERROR_FORMAT, "checksum does not match");
    file.data[3] = 1;
    assert_refused(&s, file, GANDER_ERROR_FORMAT, "its header claims");
    gander_free(file.data);
    close_session(&s);
}

static void test_what_does_not_fit_is_refused(void **unused)
{
    (void)unused;
    make_model("llama", 0);
    Session s = open_session((gander_model_options){0});
    feed(&s, SAVED);
    Bytes file = save(&s);
    close_session(&s);
    s = open_session((gander_model_options){.context = SAVED - 1});
    assert_refused(&s, file, GANDER_ERROR_CONTEXT, "holds 70 tokens, but the context is 69");
    close_session(&s);
    make_model("llama", 1);
    s = open_session((gander_model_options){0});
    assert_refused(&s, file, GANDER_ERROR_ARGUMENT, "from another model");
    s.state->invalid = true;
    assert_int_equal(gander_state_save(s.state, state_path, NULL), GANDER_ERROR_STATE);
    gander_free(file.data);
    close_session(&s);
}

static gander_status save_and_load(const Session *s)
{
    void *bytes;
    size_t size;
    TRY(gander_state_save_buffer(s->state, &bytes, &size, NULL));
    gander_status status = gander_state_load_buffer(s->state, bytes, size, NULL);
    gander_free(bytes);
    TRY(status);
    TRY(gander_state_save(s->state, state_path, NULL));
    return gander_state_load(s->state, state_path, NULL);
}

static void test_any_allocation_may_fail(void **unused)
{
    (void)unused;
    make_model("llama", 0);
    Session s = open_session((gander_model_options){0});
    feed(&s, 2);
    Bytes before = save(&s);
    size_t failures = 0;
    for (long n = 1, left = 0; !left; n++) {
        allocations_until_failure = n;
        gander_status status = save_and_load(&s);
        left = allocations_until_failure;
        allocations_until_failure = 0;
        assert_true(status == GANDER_OK || (status == GANDER_ERROR_MEMORY && !left));
        failures += status != GANDER_OK;
        assert_saves_as(&s, before);
    }
    assert_true(failures > 20);
    gander_free(before.data);
    close_session(&s);
}

int main(void)
{
    int model = mkstemps(model_path, strlen(".gguf")), state = mkstemp(state_path);
    if (model < 0 || state < 0 || close(model) != 0 || close(state) != 0)
        return 1;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_resuming_gives_the_same_bits),
        cmocka_unit_test(test_other_setups_load_it),
        cmocka_unit_test(test_an_empty_state_and_a_summary),
        cmocka_unit_test(test_tensors_by_name),
        cmocka_unit_test(test_unsound_contents_are_refused),
        cmocka_unit_test(test_any_damage_is_refused),
        cmocka_unit_test(test_what_does_not_fit_is_refused),
        cmocka_unit_test(test_any_allocation_may_fail),
    };
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    unlink(model_path);
    unlink(state_path);
    return failed;
}
