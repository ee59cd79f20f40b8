/* The promises of the public API, on the GGUF file that is named on the command line. */
#include "base/file.h"
#include "gander/gander.h"
#include "harness.h"
#include "scarce_memory.h"

#include <string.h>
#include <unistd.h>

enum { LENGTH = 150, CHUNK = 48, CONTEXT = 400 };

static const char *path;
static gander_model *model;
static gander_runner *runner;
static gander_error err;
static size_t vocabulary;
static int32_t tokens[CONTEXT + 1];
static float *expected; /* The logits of the first LENGTH tokens, fed alone. */

#define assert_ok(call) assert_string_equal((call) ? err.message : "", "")

static gander_status feed(gander_runner *with, gander_state *state, size_t from, size_t to)
{
    gander_input input = {sizeof input, state, tokens + from, to - from};
    return gander_step(with, &input, 1, &err);
}

static gander_state *state_at(size_t position)
{
    gander_state *state;
    assert_ok(gander_state_create(model, &state, &err));
    assert_ok(feed(runner, state, 0, position));
    return state;
}

static void assert_at(const gander_state *state, size_t position)
{
    assert_int_equal(gander_state_position(state), position);
    assert_memory_equal(gander_state_tokens(state), tokens, position * sizeof *tokens);
    assert_non_null(gander_state_logits(state));
    assert_memory_equal(gander_state_logits(state), expected + (position - 1) * vocabulary,
                        vocabulary * sizeof(float));
}

/* The state must still lead to the right logits. Frees it. */
static void assert_goes_on(gander_state *state, size_t position)
{
    assert_int_equal(gander_state_position(state), position);
    assert_ok(feed(runner, state, position, LENGTH));
    assert_at(state, LENGTH);
    gander_state_free(state);
}

static int load(void **unused)
{
    (void)unused;
    gander_model_options options = {sizeof options, .threads = 3, .chunk = CHUNK,
                                    .context = CONTEXT, .mla = GANDER_MLA_LATENT};
    assert_ok(gander_model_load(path, &options, &model, &err));
    assert_ok(gander_runner_create(model, &runner, &err));
    vocabulary = gander_model_describe(model)->vocabulary;
    for (size_t i = 0; i <= CONTEXT; i++)
        tokens[i] = (int32_t)((i * i * 31 + 7) % vocabulary);
    expected = calloc(LENGTH, vocabulary * sizeof *expected);
    gander_input input = {sizeof input, state_at(0), tokens, LENGTH, expected};
    assert_ok(gander_step(runner, &input, 1, &err));
    gander_state_free(input.state);
    return 0;
}

static int unload(void **unused)
{
    (void)unused;
    free(expected);
    gander_runner_free(runner);
    gander_model_free(model);
    return 0;
}

static void a_ragged_batch_gives_each_sequence_its_own_bits(void **unused)
{
    (void)unused;
    static const size_t from[] = {0, 63, 10, 0, 5}, to[] = {1, 65, 10, 130, 70};
    gander_input inputs[COUNT_OF(from)];
    for (size_t i = 0; i < COUNT_OF(from); i++)
        inputs[i] =
            (gander_input){sizeof *inputs, state_at(from[i]), tokens + from[i], to[i] - from[i]};
    inputs[3].all_logits = calloc(to[3], vocabulary * sizeof(float));
    inputs[4].skip_logits = true;
    assert_ok(gander_step(runner, inputs, COUNT_OF(inputs), &err));
    assert_memory_equal(inputs[3].all_logits, expected, to[3] * vocabulary * sizeof(float));
    assert_null(gander_state_logits(inputs[4].state));
    for (size_t i = 0; i < COUNT_OF(from); i++) {
        if (!inputs[i].skip_logits)
            assert_at(inputs[i].state, to[i]);
        assert_goes_on(inputs[i].state, to[i]);
    }
    free(inputs[3].all_logits);
}

static void forks_do_not_disturb_each_other(void **unused)
{
    (void)unused;
    for (size_t at = 63; at <= 65; at++) {
        gander_state *parent = state_at(at), *child;
        assert_ok(gander_state_fork(parent, &child, &err));
        assert_at(child, at);
        assert_ok(feed(runner, child, at, at + 5));
        assert_ok(feed(runner, parent, 200, 230));
        gander_state_reset(parent);
        assert_goes_on(child, at + 5);
        assert_goes_on(parent, 0);
    }
}

static void a_shift_disturbs_neither_a_fork_nor_a_neighbour(void **unused)
{
    (void)unused;
    gander_model_options options = {sizeof options, .context = 100, .context_shift = true,
                                    .mla = GANDER_MLA_LATENT};
    gander_model *shifting;
    gander_runner *own;
    gander_state *parent, *child, *alone;
    assert_ok(gander_model_load(path, &options, &shifting, &err));
    assert_ok(gander_runner_create(shifting, &own, &err));
    assert_ok(gander_state_create(shifting, &parent, &err));
    assert_ok(gander_state_create(shifting, &alone, &err));
    gander_state_keep(parent, 10);
    gander_state_keep(alone, 10);
    assert_ok(feed(own, parent, 0, 90));
    assert_ok(gander_state_fork(parent, &child, &err));
    gander_input inputs[] = {{sizeof *inputs, child, tokens + 90, 110},
                             {sizeof *inputs, parent, tokens + 90, 10}};
    assert_ok(gander_step(own, inputs, 2, &err));
    assert_at(parent, 100);
    for (size_t at = 0; at < 200; at += 8)
        assert_ok(feed(own, alone, at, at + 8));
    assert_int_equal(gander_state_position(child), 200);
    assert_int_equal(gander_state_dropped(child),
                     gander_model_describe(shifting)->context ? 3 * 45 : 0);
    assert_memory_equal(gander_state_logits(child), gander_state_logits(alone),
                        vocabulary * sizeof(float));
    gander_state_free(parent);
    gander_state_free(child);
    gander_state_free(alone);
    gander_runner_free(own);
    gander_model_free(shifting);
}

static void a_refused_step_changes_nothing(void **unused)
{
    (void)unused;
    gander_state *good = state_at(20), *other = state_at(0);
    int32_t outside[] = {1, (int32_t)vocabulary, -1};
    const gander_input bad[] = {
        {sizeof *bad, other, outside, 2},
        {sizeof *bad, other, outside + 2, 1},
        {sizeof *bad, other, tokens, CONTEXT + 1},
        {sizeof *bad, good, tokens, 1},
        {sizeof *bad, NULL, tokens, 1},
        {0, other, tokens, 1},
    };
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        if (i == 2 && !gander_model_describe(model)->context) /* Recurrent models have no limit. */
            continue;
        gander_input inputs[] = {{sizeof *inputs, good, tokens + 20, 60}, bad[i]};
        assert_int_equal(gander_step(runner, inputs, 2, &err),
                         i == 2 ? GANDER_ERROR_CONTEXT : GANDER_ERROR_ARGUMENT);
    }
    assert_at(good, 20);
    assert_goes_on(good, 20);
    assert_goes_on(other, 0);
}

static bool count_tokens(void *user, const gander_activation *seen)
{
    size_t *next_position = (size_t *)user + seen->point;
    assert_int_equal(seen->position, *next_position);
    assert_string_equal(seen->tensor.name, gander_hook_point(model, seen->point)->token.name);
    *next_position += seen->n_tokens;
    return true;
}

static void every_hook_sees_every_token_and_changes_no_bit(void **unused)
{
    (void)unused;
    size_t seen[1024] = {0};
    assert_ok(gander_hook_add(runner, "*", count_tokens, seen, &err));
    assert_goes_on(state_at(1), 1);
    gander_hooks_clear(runner);
    assert_non_null(gander_hook_point(model, 0));
    for (size_t point = 0; gander_hook_point(model, point); point++)
        assert_int_equal(seen[point], LENGTH);
    assert_int_equal(gander_hook_add(runner, "blocks.99.*", count_tokens, seen, &err),
                     GANDER_ERROR_NOT_FOUND);
}

static bool shrink_second_input(void *user, const gander_activation *seen)
{
    (void)user;
    size_t count = 1;
    for (size_t i = 0; i < seen->tensor.rank; i++)
        count *= seen->tensor.shape[i];
    for (size_t i = 0; i < count && seen->input == 1; i += 2) {
        if (seen->tensor.element == GANDER_I32)
            ((int32_t *)seen->tensor.data)[i] /= 2;
        else
            ((float *)seen->tensor.data)[i] = 0.5f * ((float *)seen->tensor.data)[i] + 0.0625f;
    }
    return true;
}

static void an_edit_at_any_point_reaches_its_own_logits_alone(void **unused)
{
    (void)unused;
    const gander_point *point;
    for (size_t i = 0; (point = gander_hook_point(model, i)); i++) {
        gander_input inputs[] = {{sizeof *inputs, state_at(0), tokens, 9},
                                 {sizeof *inputs, state_at(0), tokens, 9}};
        assert_ok(gander_hook_add(runner, point->token.name, shrink_second_input, NULL, &err));
        gander_status status = gander_step(runner, inputs, 2, &err);
        gander_hooks_clear(runner);
        assert_int_equal(status, point->writable ? GANDER_OK : GANDER_ERROR_ARGUMENT);
        if (point->writable) {
            assert_at(inputs[0].state, 9);
            assert_memory_not_equal(gander_state_logits(inputs[1].state), expected + 8 * vocabulary,
                                    vocabulary * sizeof(float));
        } else {
            assert_non_null(strstr(err.message, "read-only"));
        }
        gander_state_free(inputs[0].state);
        gander_state_free(inputs[1].state);
    }
}

static bool stop(void *user, const gander_activation *seen)
{
    (void)seen;
    assert_int_equal(feed(runner, user, 0, 1), GANDER_ERROR_ARGUMENT); /* No step inside a step. */
    return false;
}

static void a_stopped_step_invalidates_its_state_until_reset(void **unused)
{
    (void)unused;
    gander_state *state = state_at(5), *fork;
    assert_ok(gander_hook_add(runner, "blocks.1.hook_resid_pre", stop, state, &err));
    assert_int_equal(feed(runner, state, 5, 9), GANDER_ERROR_CANCELLED);
    gander_hooks_clear(runner);
    assert_null(gander_state_logits(state));
    assert_int_equal(feed(runner, state, 5, 9), GANDER_ERROR_STATE);
    assert_int_equal(gander_state_fork(state, &fork, &err), GANDER_ERROR_STATE);
    gander_state_reset(state);
    assert_goes_on(state, 0);
}

static bool cancel_after_a_chunk(void *user, const char *task, uint64_t done, uint64_t total)
{
    (void)user, (void)task, (void)total;
    return done == 0;
}

static void cancelled_work_leaves_things_usable(void **unused)
{
    (void)unused;
    gander_model_options options = {sizeof options, .progress = {cancel_after_a_chunk}};
    gander_input input = {sizeof input, state_at(0), tokens, LENGTH};
    assert_int_equal(gander_feed(runner, &input, &options.progress, &err), GANDER_ERROR_CANCELLED);
    assert_goes_on(input.state, CHUNK);
    gander_model *other;
    assert_int_equal(gander_model_load(path, &options, &other, &err), GANDER_ERROR_CANCELLED);
    assert_null(other);
}

/* Frees `other`. */
static void assert_same_model(gander_model *other)
{
    gander_runner *own;
    gander_state *state;
    assert_ok(gander_runner_create(other, &own, &err));
    assert_ok(gander_state_create(other, &state, &err));
    assert_int_equal(feed(runner, state, 0, 1), GANDER_ERROR_ARGUMENT);
    assert_ok(feed(own, state, 0, LENGTH));
    assert_at(state, LENGTH);
    gander_state_free(state);
    gander_runner_free(own);
    gander_model_free(other);
}

static void a_model_loads_from_memory_and_from_inside_a_file(void **unused)
{
    (void)unused;
    gander_model_options options = {sizeof options, .mla = GANDER_MLA_LATENT};
    enum { OFFSET = 4099 };
    Mapping file;
    assert_ok(file_map(path, &file, &err));
    size_t size = OFFSET + file.size + 100;
    uint8_t *bundle = calloc(size, 1);
    memcpy(bundle + OFFSET, file.data, file.size);
    FILE *stream = tmpfile();
    assert_int_equal(write(fileno(stream), bundle, size), size);

    gander_model *from_memory, *from_file;
    assert_ok(gander_model_load_memory(bundle + OFFSET, file.size, &options, &from_memory, &err));
    assert_int_equal(
        gander_model_load_descriptor(fileno(stream), OFFSET, size, NULL, &from_file, &err),
        GANDER_ERROR_ARGUMENT);
    assert_ok(gander_model_load_descriptor(fileno(stream), OFFSET, file.size, &options, &from_file,
                                           &err));
    memset(bundle, 0, size);
    free(bundle);
    assert_int_equal(ftruncate(fileno(stream), 0), 0);
    fclose(stream);
    file_unmap(&file);
    assert_same_model(from_memory);
    assert_same_model(from_file);
}

static void options_of_other_releases_are_understood(void **unused)
{
    (void)unused;
    struct {
        gander_model_options known;
        size_t newer;
    } options = {{offsetof(gander_model_options, isa), .isa = "beyond its size"}, 1};
    gander_model *other;
    assert_ok(gander_model_load(path, &options.known, &other, &err));
    gander_model_free(other);
    options.known = (gander_model_options){sizeof options};
    assert_int_equal(gander_model_load(path, &options.known, &other, &err),
                     GANDER_ERROR_UNSUPPORTED);
    options.newer = 0;
    assert_ok(gander_model_load(path, &options.known, &other, &err));
    gander_model_free(other);
}

static void nothing_is_allocated_per_token(void **unused)
{
    (void)unused;
    enum { PLENTY = 1000000, PAGES = 3 };
    gander_state *state = state_at(10);
    gander_generate_options options = {sizeof options, .ignore_eos = true, .logprobs = true};
    gander_generator *generator;
    const gander_piece *piece;
    assert_ok(gander_generator_create(runner, state, &options, &generator, &err));
    allocations_on_other_threads = 0;
    allocations_until_failure = PLENTY;
    for (size_t i = 0; i < 64 * PAGES; i++)
        assert_ok(gander_generate(generator, &piece, &err));
    long made = PLENTY - allocations_until_failure + allocations_on_other_threads;
    allocations_until_failure = 0;
    assert_int_equal(made, gander_model_describe(model)->cache_bytes_per_token ? PAGES : 0);
    gander_generator_free(generator);
    gander_state_free(state);
}

/* Returns whether the nth allocation came about, and so failed. */
static bool load_and_run_failing(long n)
{
    gander_model_options options = {sizeof options, .threads = 2, .mla = GANDER_MLA_LATENT};
    gander_model *other = NULL;
    gander_runner *own = NULL;
    gander_state *state = NULL, *fork = NULL;
    gander_generator *generator = NULL;
    size_t seen[1024] = {0};
    allocations_until_failure = n;
    bool failed =
        gander_model_load(path, &options, &other, &err) ||
        gander_runner_create(other, &own, &err) || gander_state_create(other, &state, &err) ||
        gander_hook_add(own, "*resid*", count_tokens, seen, &err) || feed(own, state, 0, 3) ||
        gander_state_fork(state, &fork, &err) || feed(own, state, 3, 70) ||
        gander_generator_create(own, state, NULL, &generator, &err);
    bool came_about = allocations_until_failure == 0;
    allocations_until_failure = 0;
    if (failed && (!came_about || err.status != GANDER_ERROR_MEMORY))
        fail_msg("allocation %ld: %s", n, err.message);
    if (state) {
        assert_ok(feed(own, state, gander_state_position(state), 71));
        assert_at(state, 71);
    }
    gander_generator_free(generator);
    gander_state_free(fork);
    gander_state_free(state);
    gander_runner_free(own);
    gander_model_free(other);
    return came_about;
}

static void each_failed_allocation_is_an_error_and_no_more(void **unused)
{
    (void)unused;
    long n = 1;
    while (load_and_run_failing(n))
        n++;
    assert_true(n > 30);
}

int main(int argc, char **argv)
{
    path = argv[argc - 1];
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_ragged_batch_gives_each_sequence_its_own_bits),
        cmocka_unit_test(forks_do_not_disturb_each_other),
        cmocka_unit_test(a_shift_disturbs_neither_a_fork_nor_a_neighbour),
        cmocka_unit_test(a_refused_step_changes_nothing),
        cmocka_unit_test(every_hook_sees_every_token_and_changes_no_bit),
        cmocka_unit_test(an_edit_at_any_point_reaches_its_own_logits_alone),
        cmocka_unit_test(a_stopped_step_invalidates_its_state_until_reset),
        cmocka_unit_test(cancelled_work_leaves_things_usable),
        cmocka_unit_test(a_model_loads_from_memory_and_from_inside_a_file),
        cmocka_unit_test(options_of_other_releases_are_understood),
        cmocka_unit_test(nothing_is_allocated_per_token),
        cmocka_unit_test(each_failed_allocation_is_an_error_and_no_more),
    };
    return cmocka_run_group_tests(tests, load, unload);
}
