/* Fails each allocation and each mapping in turn, from loading a model to saving a state. The call
 * must report it and change nothing, and must work when it is repeated. Leaks of mappings and
 * descriptors are counted here; those of the heap show under the sanitizers. */
#include "base/json.h"
#include "base/memory.h"
#include "scarce_memory.h"
#include "tiny_model.h"

#include <dirent.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>

static size_t mapped_pages;

static size_t pages_in(size_t size)
{
    return divide_up(size, (size_t)sysconf(_SC_PAGESIZE));
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's are reserved. */
void *mmap(void *place, size_t size, int protection, int flags, int fd, off_t offset)
{
    if (allocation_fails())
        return MAP_FAILED;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    void *pages = (void *)syscall(SYS_mmap, place, size, protection, flags, fd, offset);
    mapped_pages += pages == MAP_FAILED ? 0 : pages_in(size);
    return pages;
}

int munmap(void *pages, size_t size)
{
    mapped_pages -= pages_in(size);
    return (int)syscall(SYS_munmap, pages, size);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

static size_t count_entries(const char *path)
{
    DIR *folder = opendir(path);
    assert_non_null(folder);
    size_t count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

typedef struct Bytes {
    void *data;
    size_t size;
} Bytes;

typedef struct Run Run;
typedef gander_status Action(Run *r, gander_error *err);
enum { MOST_ACTIONS = 16 };

struct Run {
    const char *path;
    gander_model_options options;
    Action *const *actions; /* NULL follows the last. */
    gander_model *model;
    gander_runner *runner;
    gander_state *state, *fork;
    gander_recording *recording;
    gander_image *image;
    Bytes saved;
};

static gander_status load_model(Run *r, gander_error *err)
{
    return gander_model_load(r->path, &r->options, &r->model, err);
}

static gander_status create_runner(Run *r, gander_error *err)
{
    return gander_runner_create(r->model, &r->runner, err);
}

static gander_status create_state(Run *r, gander_error *err)
{
    return gander_state_create(r->model, &r->state, err);
}

static gander_status read_prompt(Run *r, gander_error *err)
{
    gander_input input = {sizeof input, r->state};
    const gander_tokenizer *tokenizer = gander_model_tokenizer(r->model, NULL);
    int32_t *tokens;
    TRY(gander_encode(tokenizer, "A goose", 7, 0, &tokens, &input.n_tokens, err));
    input.tokens = tokens;
    gander_status status = gander_step(r->runner, &input, 1, err);
    gander_free(tokens);
    return status;
}

static gander_status fork_state(Run *r, gander_error *err)
{
    return gander_state_fork(r->state, &r->fork, err);
}

static gander_status mark(Run *r, gander_error *err)
{
    return gander_state_mark(r->state, 4, err);
}

/* The two must part with the page that they share, and one needs a second. */
static gander_status step_both(Run *r, gander_error *err)
{
    static const int32_t tokens[60] = {1, 2, 3, 4, 5};
    const gander_input inputs[] = {{sizeof *inputs, r->state, tokens, 3},
                                   {sizeof *inputs, r->fork, tokens, COUNT_OF(tokens)}};
    return gander_step(r->runner, inputs, COUNT_OF(inputs), err);
}

static gander_status rewind_state(Run *r, gander_error *err)
{
    return gander_state_rewind(r->state, gander_state_position(r->state) - 1, err);
}

static gander_status save_to_file(Run *r, gander_error *err)
{
    return gander_state_save(r->state, "saved/state", err);
}

static gander_status save_to_memory(Run *r, gander_error *err)
{
    return gander_state_save_buffer(r->fork, &r->saved.data, &r->saved.size, err);
}

static gander_status load_from_file(Run *r, gander_error *err)
{
    return gander_state_load(r->fork, "saved/state", err);
}

static gander_status load_from_memory(Run *r, gander_error *err)
{
    return gander_state_load_buffer(r->state, r->saved.data, r->saved.size, err);
}

static gander_status record_all(Run *r, gander_error *err)
{
    gander_recording_options options = {
        sizeof options, &(gander_selection){sizeof(gander_selection), "*"}, 1, .n_tokens = 4};
    return gander_recording_create(r->runner, &options, &r->recording, err);
}

static const float zeros[256]; /* More than a row of any tiny model's. */

static gander_status unembed(Run *r, gander_error *err)
{
    float logits[512];
    return gander_unembed(r->runner, zeros, 1, logits, err);
}

static gander_status edit_cache(Run *r, gander_error *err)
{
    gander_tensor cache;
    TRY(gander_state_cache(r->state, 0, &cache, err));
    return gander_state_cache_write(r->state, cache.name, 0, 1, zeros, err);
}

/* It has 3 by 2 tokens, once it is scaled. This also loads the tower. */
static gander_status make_image(Run *r, gander_error *err)
{
    static const uint8_t pixels[23 * 17] = {1, 2, 3};
    return gander_image_from_pixels(r->model, pixels, 23, 17, 1, &r->image, err);
}

static gander_status read_image(Run *r, gander_error *err)
{
    const gander_image *images[] = {r->image};
    const int32_t prompt[] = {1, gander_model_describe(r->model)->image_token, 2};
    gander_input input = {sizeof input, r->state, .images = images, 1};
    int32_t *tokens;
    TRY(gander_image_expand(r->model, prompt, COUNT_OF(prompt), images, 1, &tokens, &input.n_tokens,
                            err));
    input.tokens = tokens;
    gander_status status = gander_step(r->runner, &input, 1, err);
    gander_free(tokens);
    return status;
}

static Action *const with_an_image[MOST_ACTIONS] = {
    load_model, create_runner, create_state,   make_image,  read_image,
    fork_state, save_to_file,  load_from_file, read_prompt,
};

static Action *const with_states[MOST_ACTIONS] = {
    load_model,     create_runner,    create_state, read_prompt,  fork_state,
    mark,           step_both,        rewind_state, save_to_file, save_to_memory,
    load_from_file, load_from_memory, step_both,
};

static Action *const with_hooks[MOST_ACTIONS] = {
    load_model,  create_runner, create_state, record_all,
    read_prompt, unembed,       fork_state,   edit_cache,
};

/* A state file ends with a hash of all that the state holds. */
static uint64_t hash_of(const gander_state *state)
{
    uint64_t hash = 0;
    Bytes file;
    if (state) {
        OK(gander_state_save_buffer(state, &file.data, &file.size, &err));
        memcpy(&hash, (const char *)file.data + file.size - sizeof hash, sizeof hash);
        gander_free(file.data);
    }
    return hash;
}

/* All that an action may change. */
typedef struct Outcome {
    uint64_t state, fork;
    size_t n_files;
} Outcome;

static Outcome outcome_of(const Run *r)
{
    return (Outcome){hash_of(r->state), hash_of(r->fork), count_entries("saved")};
}

static void assert_outcome(const Run *r, const Outcome *expected)
{
    Outcome found = outcome_of(r);
    assert_memory_equal(&found, expected, sizeof found);
}

static void finish(Run *r)
{
    gander_free(r->saved.data);
    gander_state_free(r->state);
    gander_state_free(r->fork);
    gander_recording_free(r->recording);
    gander_runner_free(r->runner);
    gander_image_free(r->image);
    gander_model_free(r->model);
    unlink("saved/state");
}

static Run run_until(Run r, size_t end)
{
    for (size_t i = 0; i < end; i++)
        OK(r.actions[i](&r, &err));
    return r;
}

/* Such a call has fewer allocations after a failure, so each trial must start afresh. */
static bool keeps_what_it_got(Action *action)
{
    return action == read_prompt || action == step_both || action == mark || action == unembed ||
           action == edit_cache || action == make_image || action == read_image;
}

/* Returns how many failures action `at` reported. `before[i]` is the outcome before action i. */
static size_t fail_each_of(const Run *start, size_t at, const Outcome *before)
{
    Action *const *actions = start->actions;
    size_t n_reported = 0;
    Run r = run_until(*start, at);
    for (long nth = 1;; nth++) {
        gander_error why = {0};
        allocations_until_failure = nth;
        gander_status status = actions[at](&r, &why);
        bool came_about = allocations_until_failure == 0;
        allocations_until_failure = 0;
        if (status != GANDER_OK) {
            if (status != GANDER_ERROR_MEMORY || why.status != status || !came_about)
                fail_msg("%s, action %zu, allocation %ld: %s", r.path, at, nth, why.message);
            n_reported++;
            assert_outcome(&r, &before[at]);
            if (!keeps_what_it_got(actions[at]))
                continue;
        }
        size_t next = at + (status == GANDER_OK);
        for (; actions[next]; next++)
            OK(actions[next](&r, &err));
        assert_outcome(&r, &before[next]);
        finish(&r);
        if (!came_about)
            return n_reported;
        r = run_until(*start, at);
    }
}

static void fail_each(const char *architecture, const char *path, Action *const *actions,
                      gander_model_options options)
{
    const char *config = actions == with_an_image ? TINY_VISION_CONFIG : TINY_CONFIG;
    gander_dummy_options dummy = {sizeof dummy, .config = config, .threads = 1};
    OK(gander_dummy(architecture, path, &dummy, &err));
    const Run start = {path, reproducible(options), actions};
    Run sound = start;
    Outcome before[MOST_ACTIONS] = {outcome_of(&sound)};
    for (size_t i = 0; actions[i]; i++) {
        OK(actions[i](&sound, &err));
        before[i + 1] = outcome_of(&sound);
    }
    finish(&sound);
    size_t n_pages = mapped_pages, n_descriptors = count_entries("/proc/self/fd");
    for (size_t i = 0; actions[i]; i++) {
        size_t n_reported = fail_each_of(&start, i, before);
        assert_true(n_reported > 0 || actions[i] == step_both || actions[i] == rewind_state);
        assert_int_equal(mapped_pages, n_pages);
        assert_int_equal(count_entries("/proc/self/fd"), n_descriptors);
    }
}

static void in_each_family(void **unused)
{
    (void)unused;
    fail_each("rwkv7", "model.gguf", with_states, (gander_model_options){.type = "q8_0"});
    fail_each("qwen3next", "model.gguf", with_states,
              (gander_model_options){.context = 64, .context_shift = true});
    fail_each("deepseek2", "model.gguf", with_states,
              (gander_model_options){.residence = GANDER_RESIDENCE_FILE});
    fail_each("t5", "model.gguf", with_states, (gander_model_options){0});
}

static void from_a_folder_on_the_reference_device(void **unused)
{
    (void)unused;
    fail_each("llama", "model", with_states, (gander_model_options){.device = "ref"});
}

static void while_looking_inside(void **unused)
{
    (void)unused;
    fail_each("qwen35", "model.gguf", with_hooks, (gander_model_options){0});
}

static void with_a_vision_tower(void **unused)
{
    (void)unused;
    fail_each("qwen35", "seeing.gguf", with_an_image,
              (gander_model_options){.image_min_pixels = 64, .draft = "none"});
}

/* The object outgrows its first table, the array its first room, and the string json-c's buffer. */
static void in_json(void **unused)
{
    (void)unused;
    const char *text = "{\"a\":[1,\"two\",3.5,[],{},null,true],\"b\":{\"c\":{}},\"d\":1,\"e\":2,"
                       "\"f\":3,\"g\":4,\"h\":5,\"i\":6,\"j\":7,\"k\":8,\"l\":9,\"m\":[0],"
                       "\"n\\n\":\"a string with an \\\"escape\\\", of more than 32 bytes\"}";
    size_t n_reported = 0;
    for (long nth = 1, left = 0; !left; nth++) {
        json_object *root;
        allocations_until_failure = nth;
        gander_status status = json_parse(text, strlen(text), "text", &root, NULL);
        left = allocations_until_failure;
        allocations_until_failure = 0;
        if (status == GANDER_OK)
            assert_string_equal(json_object_to_json_string_ext(root, JSON_C_TO_STRING_PLAIN), text);
        else
            assert_true(status == GANDER_ERROR_MEMORY && !left && !root);
        n_reported += status != GANDER_OK;
        json_object_put(root);
    }
    assert_true(n_reported > 0);
}

static int set_up(void **unused)
{
    return enter_scratch_folder(unused) || mkdir("saved", S_IRWXU);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(in_each_family),
        cmocka_unit_test(from_a_folder_on_the_reference_device),
        cmocka_unit_test(while_looking_inside),
        cmocka_unit_test(with_a_vision_tower),
        cmocka_unit_test(in_json),
    };
    return cmocka_run_group_tests(tests, set_up, remove_scratch_folder);
}
