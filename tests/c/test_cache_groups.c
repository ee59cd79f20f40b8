/* How caches are grouped into pages changes no bit of a result, and no byte of a state file. */
#include "cache_groups.h"
#include "runtime/state.h"
#include "tiny_model.h"

#include <string.h>

enum { CONTEXT = 150, PROMPT = 70, PAST_THE_CONTEXT = 100 };

typedef struct Saved {
    void *bytes;
    size_t size;
} Saved;

/* A state file has the logits and every cache entry, so these show all that happened. */
typedef struct Outcome {
    Saved prompt, fork, shifted;
    size_t prompt_pages, prompt_bytes, fork_bytes;
} Outcome;

static void feed(gander_runner *runner, gander_state *state, size_t count, int salt)
{
    int32_t tokens[PAST_THE_CONTEXT];
    for (size_t i = 0; i < count; i++)
        tokens[i] = (int32_t)((7 * i + salt) % state->model->info.vocabulary);
    OK(gander_step(runner, &(gander_input){sizeof(gander_input), state, tokens, count}, 1, &err));
}

static Saved save(const gander_state *state)
{
    Saved saved;
    OK(gander_state_save_buffer(state, &saved.bytes, &saved.size, &err));
    return saved;
}

static bool halve(void *user, const gander_activation *activation)
{
    (void)user;
    const gander_tensor *pattern = &activation->tensor;
    for (size_t i = 0; i < pattern->shape[0] * pattern->shape[1] * pattern->shape[2]; i++)
        ((float *)pattern->data)[i] /= 2;
    return true;
}

static Outcome run_in_groups(size_t n_groups, const char *device)
{
    n_cache_groups = n_groups;
    gander_model_options options =
        reproducible((gander_model_options){.device = device,
                                            .context = CONTEXT,
                                            .context_shift = true,
                                            .tokenizer_need = GANDER_TOKENIZER_UNUSED});
    gander_model *model;
    gander_runner *runner;
    gander_state *state, *fork;
    OK(gander_model_load("llama.gguf", &options, &model, &err));
    OK(gander_runner_create(model, &runner, &err));
    OK(gander_state_create(model, &state, &err));
    feed(runner, state, PROMPT, 0);
    Outcome o = {save(state), .prompt_pages = state->n_pages,
                 .prompt_bytes = state_count_pages(state, 1)};

    OK(gander_state_fork(state, &fork, &err));
    OK(gander_hook_add(runner, "blocks.*.attn.hook_pattern", halve, NULL, &err));
    feed(runner, fork, 3, 1);
    gander_hooks_clear(runner);
    o.fork = save(fork);
    o.fork_bytes = state_count_pages(fork, 0);
    assert_int_equal(state_count_pages(state, -1), o.prompt_bytes);

    OK(gander_state_load_buffer(state, o.fork.bytes, o.fork.size, &err));
    OK(gander_state_rewind(state, PAGE_TOKENS - 1, &err));
    feed(runner, state, PAST_THE_CONTEXT, 2);
    assert_true(gander_state_dropped(state) > 0);
    o.shifted = save(state);

    gander_state_free(fork);
    gander_state_free(state);
    gander_runner_free(runner);
    gander_model_free(model);
    return o;
}

static void expect_same_and_free(Saved a, Saved b)
{
    assert_int_equal(a.size, b.size);
    assert_true(memcmp(a.bytes, b.bytes, a.size) == 0);
    gander_free(a.bytes);
    gander_free(b.bytes);
}

static void test_two_groups_give_the_bits_of_one(void **device)
{
    write_tiny_model("llama", "llama.gguf");
    Outcome one = run_in_groups(1, *device), two = run_in_groups(2, *device);
    assert_int_equal(one.prompt_pages, 2);
    assert_int_equal(two.prompt_pages, 4);
    assert_int_equal(two.prompt_bytes, one.prompt_bytes);
    assert_int_equal(two.fork_bytes, one.prompt_bytes / 2); /* It still shares the first tokens. */
    expect_same_and_free(one.prompt, two.prompt);
    expect_same_and_free(one.fork, two.fork);
    expect_same_and_free(one.shifted, two.shifted);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(test_two_groups_give_the_bits_of_one, (void *)"cpu"),
        cmocka_unit_test_prestate(test_two_groups_give_the_bits_of_one, (void *)"ref"),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, remove_scratch_folder);
}
