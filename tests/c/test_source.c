/* Sequences with a source in the scheduler and the prefix cache. ask() compares each reply with a
 * plain generator's. */
#include "serving.h"
#include "tiny_model.h"

static Served serve_t5(void)
{
    Served s = {0};
    write_tiny_model("t5", "model.gguf");
    gander_model_options options = reproducible((gander_model_options){.chunk = 32});
    OK(gander_model_load("model.gguf", &options, &s.model, &err));
    OK(gander_runner_create(s.model, &s.runner, &err));
    restart(&s, (gander_scheduler_options){0});
    return s;
}

static void only_equal_prompts_share_a_state(void **unused)
{
    (void)unused;
    Served s = serve_t5();
    const gander_scheduler_options on_disk = {.cache_folder = "cache"};
    restart(&s, on_disk);
    Tokens prompt = some_tokens(70, 1), shorter = some_tokens(69, 1), single = some_tokens(1, 1);
    Answer first = ask(&s, prompt);
    Tokens with_reply = with_answer(prompt, &first);
    with_reply.count--; /* These are just the tokens of the state that the cache has taken. */
    const Tokens *const others[] = {&with_reply, &shorter, &single};
    for (size_t i = 0; i < 3; i++)
        assert_int_equal(ask(&s, *others[i]).usage.reused_tokens, 0);
    for (int from_files = 0; from_files < 2; from_files++) {
        assert_int_equal(ask(&s, prompt).usage.reused_tokens, prompt.count);
        for (size_t i = 0; i < 3; i++) {
            gander_usage usage = ask(&s, *others[i]).usage;
            assert_int_equal(usage.reused_tokens, others[i]->count);
            assert_int_equal(usage.shifts + usage.dropped_tokens, 0);
        }
        restart(&s, on_disk);
    }
    stop_serving(&s);
}

static void a_crowd_gets_what_each_gets_alone_even_if_preempted(void **unused)
{
    (void)unused;
    enum { CROWD = 12 };
    static Tokens prompts[CROWD];
    Served s = serve_t5();
    for (int no_cache = 0; no_cache < 2; no_cache++) {
        Answer answers[CROWD] = {0};
        gander_generate_options options = drawing(20, NULL);
        restart(&s, (gander_scheduler_options){.no_cache = no_cache});
        for (size_t i = 0; i < CROWD; i++) {
            prompts[i] = some_tokens(1 + i / 2 * 19, 1);
            gander_request request = request_for(&prompts[i], &options, &answers[i]);
            OK(gander_scheduler_submit(s.scheduler, &request, NULL, &err));
        }
        for (int i = 0; i < 8; i++)
            gander_scheduler_step(s.scheduler);
        gander_scheduler_set_memory(s.scheduler, 1);
        drain(&s);
        assert_true(stats_of(&s).preemptions > 0);
        for (size_t i = 0; i < CROWD; i++)
            check_answer(&s, &prompts[i], &options, &answers[i]);
    }
    stop_serving(&s);
}

static void the_budget_counts_a_source(void **unused)
{
    (void)unused;
    enum { LENGTH = 640 };
    Served s = serve_t5();
    ask(&s, some_tokens(1, 1));
    uint64_t for_one_token = stats_of(&s).memory_used;
    restart(&s, (gander_scheduler_options){0});
    ask(&s, some_tokens(LENGTH, 1));
    uint64_t more = (LENGTH - 64) * gander_model_describe(s.model)->cache_bytes_per_token;
    assert_in_range(stats_of(&s).memory_used - for_one_token, more, more + more / 8);
    stop_serving(&s);
}

static void a_prompt_cannot_come_in_pieces(void **unused)
{
    (void)unused;
    Served s = serve_t5();
    Tokens prompt = some_tokens(100, 1);
    gander_state *state, *whole = state_after(&s, prompt.ids, prompt.count);
    OK(gander_state_create(s.model, &state, &err));
    gander_input input = {sizeof input, state, prompt.ids, prompt.count, .skip_logits = true};
    assert_int_equal(gander_step(s.runner, &input, 1, NULL), GANDER_ERROR_UNSUPPORTED);
    input.skip_logits = false;
    OK(gander_feed(s.runner, &input, NULL, &err));
    check_same_logits(&s, state, whole);
    input.source_length = 1;
    assert_int_equal(gander_step(s.runner, &input, 1, NULL), GANDER_ERROR_ARGUMENT);
    gander_state_free(state);
    gander_state_free(whole);
    stop_serving(&s);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_equal_prompts_share_a_state),
        cmocka_unit_test(a_crowd_gets_what_each_gets_alone_even_if_preempted),
        cmocka_unit_test(the_budget_counts_a_source),
        cmocka_unit_test(a_prompt_cannot_come_in_pieces),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, remove_scratch_folder);
}
