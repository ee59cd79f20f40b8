#include "scarce_memory.h"
#include "serving.h"

#include <math.h>

/* Mostly one letter and sometimes another, so that drafts are both right and wrong. */
static gander_sampling monotonous(float temperature, uint64_t seed)
{
    static const gander_logit_bias biases[] = {{'a', 104}, {'b', 100}};
    return (gander_sampling){sizeof(gander_sampling), temperature, .seed = seed, .biases = biases,
                             .n_biases = 2};
}

/* Prompts share prefixes of many lengths, some are equal, and requests come at every step. */
static void check_crowd(const Served *s, uint32_t seed)
{
    enum { CROWD = 32 };
    static Tokens prompts[CROWD];
    Answer answers[CROWD] = {0};
    gander_sampling samplings[CROWD];
    gander_generate_options options[CROWD];
    for (size_t i = 0; i < CROWD; i++) {
        prompts[i] = i ? prompts[next_random(&seed) % i] : some_tokens(70, 1);
        prompts[i].count -= i % 3 ? next_random(&seed) % prompts[i].count : 0;
        prompts[i] = with_more(prompts[i], i % 4 ? next_random(&seed) % 20 : 0, seed);
        samplings[i] = monotonous(i % 2 ? 2 : 40, i);
        options[i] = drawing(1 + next_random(&seed) % 12, &samplings[i]);
        gander_request request = request_for(&prompts[i], &options[i], &answers[i]);
        OK(gander_scheduler_submit(s->scheduler, &request, NULL, &err));
        if (i % 5 == 4)
            gander_scheduler_step(s->scheduler);
    }
    drain(s);
    for (size_t i = 0; i < CROWD; i++)
        check_answer(s, &prompts[i], &options[i], &answers[i]);
}

static void a_request_in_a_crowd_gets_what_it_gets_alone(void **unused)
{
    (void)unused;
    static const char *const families[] = {"rwkv7", "qwen35", "llama", "deepseek2", NULL};
    for (const char *const *family = families; *family; family++) {
        Served s = serve_dummy(*family, (gander_model_options){.chunk = 48});
        check_crowd(&s, 1);
        assert_true(stats_of(&s).reused_tokens > 0);
        restart(&s, (gander_scheduler_options){.max_running = 5, .memory = 4 << 20});
        check_crowd(&s, 2);
        stop_serving(&s);
    }
}

static void drafts_change_no_bit(void **unused)
{
    (void)unused;
    for (size_t i = 0; gander_architecture_name(i); i++) {
        gander_model_options shifting = {.context = 64, .context_shift = i % 2};
        shifting.context_shift &= strcmp(gander_architecture_name(i), "t5") != 0; /* It has none. */
        Served s = serve_dummy(gander_architecture_name(i), shifting);
        for (uint64_t seed = 0; seed < 4; seed++) {
            Tokens prompt = some_tokens(5, 1);
            gander_sampling sampling = monotonous((float)seed, seed);
            sampling.frequency_penalty = 0.08f; /* So that every run of one letter ends. */
            ask_with(&s, &prompt, drawing(MOST_REPLY, &sampling), NULL);
        }
        gander_scheduler_stats stats = stats_of(&s);
        assert_in_range(stats.accepted_tokens, 1, stats.drafted_tokens - 1);
        stop_serving(&s);
    }
}

static void drafting_stops_where_nothing_repeats(void **unused)
{
    (void)unused;
    Served s = serve_dummy("llama", (gander_model_options){0});
    static const gander_logit_bias four[] = {{'a', 900}, {'b', 900}, {'c', 900}, {'d', 900}};
    gander_sampling dice = {sizeof dice, 50, .biases = four, .n_biases = 4};
    Tokens prompt = some_tokens(400, 1);
    for (size_t i = 0; i < prompt.count; i++) /* Every short run of the reply is found here. */
        prompt.ids[i] = 'a' + prompt.ids[i] % 4;
    Answer answer = ask_with(&s, &prompt, drawing(MOST_REPLY, &dice), NULL);
    assert_in_range(answer.usage.drafted_tokens, 0, MOST_REPLY / 5);
    stop_serving(&s);
}

static void a_long_prompt_holds_up_neither_a_reply_nor_a_short_prompt(void **unused)
{
    (void)unused;
    Served s = serve_dummy("rwkv7", (gander_model_options){0});
    Tokens prompts[] = {some_tokens(4, 1), some_tokens(1000, 2), some_tokens(4, 3)};
    gander_generate_options options = drawing(20, NULL);
    Answer answers[3] = {0};
    for (size_t i = 0; i < 3; i++) {
        gander_request request = request_for(&prompts[i], &options, &answers[i]);
        OK(gander_scheduler_submit(s.scheduler, &request, NULL, &err));
        gander_scheduler_step(s.scheduler);
    }
    assert_int_equal(answers[0].count, 3);
    assert_in_range(answers[1].usage.read_tokens, 1, 999);
    assert_int_equal(answers[2].count, 1);
    stop_serving(&s);
    for (size_t i = 0; i < 3; i++)
        assert_int_equal(answers[i].status, GANDER_ERROR_CANCELLED);
}

static void a_full_queue_refuses_until_a_request_is_cancelled(void **unused)
{
    (void)unused;
    Served s = serve_dummy("rwkv7", (gander_model_options){0});
    restart(&s, (gander_scheduler_options){.max_running = 1, .max_waiting = 1});
    Tokens prompt = some_tokens(4, 1);
    gander_generate_options options = drawing(20, NULL);
    Answer answers[3] = {0};
    uint64_t ids[3];
    for (size_t i = 0; i < 3; i++) {
        gander_request request = request_for(&prompt, &options, &answers[i]);
        assert_int_equal(gander_scheduler_submit(s.scheduler, &request, &ids[i], NULL),
                         i < 2 ? GANDER_OK : GANDER_ERROR_BUSY);
    }
    gander_scheduler_step(s.scheduler);
    assert_int_equal(stats_of(&s).waiting, 1);
    gander_scheduler_cancel(s.scheduler, ids[1]);
    gander_scheduler_step(s.scheduler);
    assert_int_equal(answers[1].status, GANDER_ERROR_CANCELLED);
    gander_request request = request_for(&prompt, &options, &answers[2]);
    OK(gander_scheduler_submit(s.scheduler, &request, NULL, &err));
    size_t given = answers[0].count;
    gander_scheduler_cancel(s.scheduler, ids[0]);
    drain(&s);
    assert_int_equal(answers[0].status, GANDER_ERROR_CANCELLED);
    assert_int_equal(answers[0].count, given);
    check_answer(&s, &prompt, &options, &answers[2]);
    stop_serving(&s);
}

static uint64_t submit(const Served *s, gander_request request)
{
    uint64_t id;
    OK(gander_scheduler_submit(s->scheduler, &request, &id, &err));
    return id;
}

static void step_until(const Served *s, const Answer *answer, size_t count)
{
    while (answer->count < count)
        assert_true(gander_scheduler_step(s->scheduler));
}

static void a_paused_request_makes_way_until_it_is_resumed_or_cancelled(void **unused)
{
    (void)unused;
    Served s = serve_dummy("qwen35", (gander_model_options){0});
    restart(&s, (gander_scheduler_options){.max_running = 1, .no_drafts = true});
    Tokens prompt = some_tokens(9, 1);
    gander_generate_options options = drawing(20, NULL);
    Answer answers[3] = {0};
    uint64_t ids[3];
    for (size_t i = 0; i < 3; i++)
        ids[i] = submit(&s, request_for(&prompt, &options, &answers[i]));
    for (size_t i = 0; i < 2; i++) {
        step_until(&s, &answers[i], 5);
        gander_scheduler_pause(s.scheduler, ids[i], true);
    }
    drain(&s);
    check_answer(&s, &prompt, &options, &answers[2]);
    assert_int_equal(answers[0].count + answers[1].count, 10);
    assert_int_equal(stats_of(&s).paused, 2);
    gander_scheduler_cancel(s.scheduler, ids[1]);
    gander_scheduler_wait(s.scheduler);
    drain(&s);
    assert_int_equal(answers[1].status, GANDER_ERROR_CANCELLED);
    gander_scheduler_pause(s.scheduler, ids[0], false);
    gander_scheduler_wait(s.scheduler);
    drain(&s);
    check_answer(&s, &prompt, &options, &answers[0]);
    stop_serving(&s);
}

static void a_smaller_budget_evicts_while_nothing_runs(void **unused)
{
    (void)unused;
    Served s = serve_dummy("llama", (gander_model_options){0});
    for (uint32_t i = 0; i < 8; i++)
        ask(&s, some_tokens(9, i));
    uint64_t half = stats_of(&s).memory_used / 2;
    gander_scheduler_set_memory(s.scheduler, half);
    gander_scheduler_wait(s.scheduler);
    assert_false(gander_scheduler_step(s.scheduler));
    assert_int_equal(stats_of(&s).memory, half);
    assert_in_range(stats_of(&s).memory_used, 1, half);
    stop_serving(&s);
}

typedef enum Start { FROM_CACHE, FROM_NOTHING, FROM_START, FROM_ORIGIN, N_STARTS } Start;

/* Whenever the budget falls, all but the oldest request lose their states. */
static void check_preemptions(Served *s, Start from)
{
    enum { CROWD = 3, SHARED = 6 };
    Tokens shared = some_tokens(SHARED, 1), prompts[CROWD];
    gander_state *first = state_after(s, shared.ids, SHARED);
    restart(s, (gander_scheduler_options){.no_cache = from == FROM_NOTHING,
                                          .origin = from == FROM_ORIGIN ? first : NULL});
    gander_sampling sampling = monotonous(2, 1);
    gander_generate_options options = drawing(60, &sampling);
    Answer answers[CROWD] = {0};
    for (uint32_t i = 0; i < CROWD; i++) {
        prompts[i] = with_more(shared, 20, i);
        gander_request request = request_for(&prompts[i], &options, &answers[i]);
        request.keep_state = true;
        if (from == FROM_START) {
            request.start = first;
            request.tokens += SHARED;
            request.n_tokens -= SHARED;
        }
        submit(s, request);
    }
    gander_state_free(first);
    for (size_t step = 0; gander_scheduler_step(s->scheduler); step++)
        gander_scheduler_set_memory(s->scheduler, step % 7 == 2 && step < 20 ? 1 : 1 << 30);
    if (from != FROM_START || gander_model_describe(s->model)->cache_bytes_per_token)
        assert_true(stats_of(s).preemptions >= CROWD - 1);
    for (size_t i = 0; i < CROWD; i++) {
        check_answer(s, &prompts[i], &options, &answers[i]);
        Tokens all = with_answer(prompts[i], &answers[i]);
        gander_state *direct = state_after(s, all.ids, all.count);
        check_same_logits(s, answers[i].state, direct);
        gander_state_free(answers[i].state);
        gander_state_free(direct);
    }
}

static void preemption_changes_no_bit(void **unused)
{
    (void)unused;
    static const char *const families[] = {"rwkv7", "qwen35", "llama", NULL};
    for (const char *const *family = families; *family; family++) {
        gander_model_options options = {.chunk = 16, .context = 32, .context_shift = true};
        Served s = serve_dummy(*family, options);
        for (Start from = FROM_CACHE; from < N_STARTS; from++)
            check_preemptions(&s, from);
        stop_serving(&s);
    }
}

static void a_paused_request_is_preempted_first_and_scores_no_token_twice(void **unused)
{
    (void)unused;
    Served s = serve_dummy("llama", (gander_model_options){.chunk = 16});
    Tokens scored = some_tokens(MOST_REPLY, 1), other = some_tokens(4, 2);
    Answer answers[3] = {0};
    gander_request request = request_for(&scored, NULL, &answers[0]);
    request.prompt_only = request.prompt_logprobs = true;
    uint64_t id = submit(&s, request);
    step_until(&s, &answers[0], 40);
    gander_scheduler_pause(s.scheduler, id, true);
    size_t count = answers[0].count;
    gander_generate_options options = drawing(5, NULL);
    submit(&s, request_for(&other, &options, &answers[1]));
    gander_scheduler_set_memory(s.scheduler, 1);
    drain(&s);
    check_answer(&s, &other, &options, &answers[1]);
    assert_int_equal(answers[0].count, count);
    assert_int_equal(stats_of(&s).preemptions, 1);
    gander_scheduler_pause(s.scheduler, id, false);
    request.user = &answers[2];
    submit(&s, request);
    drain(&s);
    assert_int_equal(answers[0].count, MOST_REPLY);
    assert_memory_equal(answers[0].logprobs, answers[2].logprobs, sizeof answers->logprobs);
    stop_serving(&s);
}

static void growing_replies_stay_within_the_budget(void **unused)
{
    (void)unused;
    enum { CROWD = 8, LENGTH = 700 };
    Served s = serve_dummy("llama", (gander_model_options){.context = MOST_TOKENS});
    uint64_t budget = gander_model_describe(s.model)->cache_bytes_per_token * LENGTH * 3;
    restart(&s, (gander_scheduler_options){.memory = budget});
    gander_generate_options options = drawing(LENGTH, NULL);
    for (uint32_t i = 0; i < CROWD; i++) {
        Tokens prompt = some_tokens(4, i);
        submit(&s, (gander_request){sizeof(gander_request), prompt.ids, prompt.count, &options});
    }
    while (gander_scheduler_step(s.scheduler))
        assert_in_range(stats_of(&s).memory_used, 0, budget);
    assert_int_equal(stats_of(&s).reply_tokens, CROWD * LENGTH);
    assert_in_range(stats_of(&s).preemptions, 1, 2 * CROWD);
    stop_serving(&s);
}

static void a_bad_request_is_refused_at_once(void **unused)
{
    (void)unused;
    Served s = serve_dummy("llama", (gander_model_options){.context = 8});
    gander_sampling frozen = {sizeof frozen, -1};
    const struct {
        Tokens prompt;
        gander_generate_options options;
        gander_status status;
    } cases[] = {
        {some_tokens(9, 1), drawing(1, NULL), GANDER_ERROR_CONTEXT},
        {some_tokens(0, 1), drawing(1, NULL), GANDER_ERROR_ARGUMENT},
        {{{1 << 20}, 1}, drawing(1, NULL), GANDER_ERROR_ARGUMENT},
        {some_tokens(1, 1), drawing(1, &frozen), GANDER_ERROR_ARGUMENT},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        gander_request request = request_for(&cases[i].prompt, &cases[i].options, NULL);
        assert_int_equal(gander_scheduler_submit(s.scheduler, &request, NULL, NULL),
                         cases[i].status);
    }
    assert_false(gander_scheduler_step(s.scheduler));
    stop_serving(&s);
}

static void a_kept_state_holds_every_token_that_was_given(void **unused)
{
    (void)unused;
    Served s = serve_dummy("qwen35", (gander_model_options){0});
    Tokens prompt = some_tokens(6, 1);
    gander_sampling sampling = monotonous(0, 0);
    gander_generate_options options = drawing(40, &sampling);
    gander_state *start = state_after(&s, prompt.ids, 2);
    for (size_t leaves_after = 0; leaves_after < 40; leaves_after += 13) {
        Answer answer = {.leaves_after = leaves_after};
        gander_request request = request_for(&prompt, &options, &answer);
        request.keep_state = true;
        if (leaves_after % 2) {
            request.start = start;
            request.tokens += 2;
            request.n_tokens -= 2;
        }
        OK(gander_scheduler_submit(s.scheduler, &request, NULL, &err));
        drain(&s);
        assert_int_equal(answer.count, leaves_after ? leaves_after : 40);
        Tokens all = with_answer(prompt, &answer);
        gander_state *direct = state_after(&s, all.ids, all.count);
        check_same_logits(&s, answer.state, direct);
        gander_state_free(answer.state);
        gander_state_free(direct);
    }
    gander_state_free(start);
    stop_serving(&s);
}

static void a_cached_prompt_still_gets_its_logprobs(void **unused)
{
    (void)unused;
    Served s = serve_dummy("qwen35", (gander_model_options){0});
    Tokens prompt = some_tokens(MOST_REPLY, 1);
    ask(&s, prompt);
    Answer answer = {0};
    gander_request request = request_for(&prompt, NULL, &answer);
    request.prompt_only = request.prompt_logprobs = true;
    OK(gander_scheduler_submit(s.scheduler, &request, NULL, &err));
    drain(&s);
    assert_int_equal(answer.usage.gap, GANDER_GAP_LOGPROBS);
    assert_int_equal(answer.count, prompt.count);
    assert_true(isnan(answer.logprobs[0]));
    size_t vocabulary = gander_model_describe(s.model)->vocabulary;
    for (size_t i = 1; i < prompt.count; i += 9) {
        gander_state *state = state_after(&s, prompt.ids, i);
        assert_true(answer.logprobs[i] ==
                    gander_logprob(gander_state_logits(state), vocabulary, prompt.ids[i]));
        gander_state_free(state);
    }
    stop_serving(&s);
}

typedef struct Watcher {
    size_t n_tokens[4]; /* By sequence. */
    size_t n_calls;
    bool stops;
} Watcher;

static bool negate(void *user, const gander_activation *seen)
{
    Watcher *w = user;
    w->n_calls++;
    for (; seen; seen = seen->next) {
        w->n_tokens[seen->sequence] += seen->n_tokens;
        for (size_t i = 0; i < seen->n_tokens * seen->tensor.shape[1]; i++)
            ((float *)seen->tensor.data)[i] *= -1;
    }
    return !w->stops;
}

static const gander_selection RESIDUAL = {sizeof RESIDUAL, "blocks.0.hook_resid_post"};

/* The same prompt runs plain, steered, and under a hook that fails: at once, and then again. */
static void hooks_reach_only_their_own_request(void **unused)
{
    (void)unused;
    Served s = serve_dummy("qwen35", (gander_model_options){.chunk = 16});
    Tokens prompt = some_tokens(40, 1);
    gander_sampling sampling = monotonous(0, 0);
    gander_generate_options options = drawing(40, &sampling);
    for (int round = 0; round < 2; round++) {
        Watcher steering = {0}, failing = {.stops = true};
        gander_hook_options hooks[] = {{sizeof *hooks, &RESIDUAL, negate, &steering},
                                       {sizeof *hooks, &RESIDUAL, negate, &failing}};
        Answer answers[3] = {0};
        for (size_t i = 0; i < 3; i++) {
            gander_request request = request_for(&prompt, &options, &answers[i]);
            request.hooks = hooks + i;
            request.n_hooks = i < 2;
            request.sequence = i + 1;
            OK(gander_scheduler_submit(s.scheduler, &request, NULL, &err));
        }
        drain(&s);
        assert_memory_equal(steering.n_tokens, ((size_t[]){0, 79, 0, 0}), sizeof steering.n_tokens);
        assert_int_equal(answers[0].usage.reused_tokens + answers[0].usage.drafted_tokens, 0);
        assert_int_equal(answers[1].status, GANDER_ERROR_CANCELLED);
        assert_int_equal(answers[2].usage.reused_tokens, round ? prompt.count : 0);
        assert_true(answers[2].usage.accepted_tokens > 0);
        check_answer(&s, &prompt, &options, &answers[2]);
        assert_memory_not_equal(answers[0].logprobs, answers[2].logprobs, sizeof answers->logprobs);
        OK(gander_hook_attach(s.runner, hooks, NULL, &err));
        check_answer(&s, &prompt, &options, &answers[0]);
        gander_hooks_clear(s.runner);
    }
    stop_serving(&s);
}

static void requests_in_lockstep_pass_the_limits_and_share_every_pass(void **unused)
{
    (void)unused;
    Served s = serve_dummy("rwkv7", (gander_model_options){.chunk = 2});
    restart(&s, (gander_scheduler_options){.max_running = 1, .memory = 1});
    Watcher prefill = {0}, decode = {0};
    gander_hook_options hooks[] = {{sizeof *hooks, &RESIDUAL, negate, &prefill, .together = true},
                                   {sizeof *hooks, &RESIDUAL, negate, &decode, .together = true}};
    gander_generate_options options = drawing(5, NULL);
    Answer answers[4] = {0};
    for (size_t i = 0; i < 4; i++) {
        Tokens prompt = some_tokens(3 + i, 1);
        gander_request request = request_for(&prompt, &options, &answers[i]);
        request.hooks = hooks;
        request.decode_hooks = hooks + 1;
        request.n_hooks = request.n_decode_hooks = 1;
        request.lockstep = true;
        request.sequence = i;
        OK(gander_scheduler_submit(s.scheduler, &request, NULL, &err));
    }
    drain(&s);
    assert_int_equal(prefill.n_calls, 1);
    assert_int_equal(decode.n_calls, 4);
    for (size_t i = 0; i < 4; i++) {
        assert_int_equal(prefill.n_tokens[i], 3 + i);
        assert_int_equal(decode.n_tokens[i], 4);
        assert_int_equal(answers[i].count, 5);
    }
    stop_serving(&s);
}

static void a_hook_that_cannot_be_attached_ends_its_request(void **unused)
{
    (void)unused;
    Served s = serve_dummy("llama", (gander_model_options){0});
    Tokens prompt = some_tokens(4, 1);
    gander_selection nowhere = {sizeof nowhere, "hook_nothing"};
    gander_hook_options hook = {sizeof hook, &nowhere, negate};
    Answer answer = {0};
    gander_request request = request_for(&prompt, NULL, &answer);
    request.n_hooks = 1;
    assert_int_equal(gander_scheduler_submit(s.scheduler, &request, NULL, NULL),
                     GANDER_ERROR_ARGUMENT);
    request.hooks = &hook;
    OK(gander_scheduler_submit(s.scheduler, &request, NULL, &err));
    ask(&s, prompt);
    assert_int_equal(answer.status, GANDER_ERROR_NOT_FOUND);
    stop_serving(&s);
}

static void a_failed_allocation_ends_at_most_its_request(void **unused)
{
    (void)unused;
    Served s = serve_dummy("qwen35", (gander_model_options){0});
    gander_sampling sampling = monotonous(0, 0);
    gander_generate_options options = drawing(16, &sampling);
    Tokens shared = some_tokens(5, 1), prompt = with_more(shared, 2, 3);
    for (long n = 1, left = 0; left == 0; n++) {
        restart(&s, (gander_scheduler_options){.match_text = true});
        ask(&s, with_more(shared, 2, 2));
        Answer answer = {0};
        gander_request request = request_for(&prompt, &options, &answer);
        allocations_until_failure = n;
        gander_status status = gander_scheduler_submit(s.scheduler, &request, NULL, NULL);
        drain(&s);
        left = allocations_until_failure;
        allocations_until_failure = 0;
        if (status || answer.status)
            assert_int_equal(status ? status : answer.status, GANDER_ERROR_MEMORY);
        else
            check_answer(&s, &prompt, &options, &answer);
        ask(&s, prompt);
    }
    stop_serving(&s);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_request_in_a_crowd_gets_what_it_gets_alone),
        cmocka_unit_test(drafts_change_no_bit),
        cmocka_unit_test(drafting_stops_where_nothing_repeats),
        cmocka_unit_test(a_long_prompt_holds_up_neither_a_reply_nor_a_short_prompt),
        cmocka_unit_test(a_full_queue_refuses_until_a_request_is_cancelled),
        cmocka_unit_test(a_paused_request_makes_way_until_it_is_resumed_or_cancelled),
        cmocka_unit_test(a_smaller_budget_evicts_while_nothing_runs),
        cmocka_unit_test(preemption_changes_no_bit),
        cmocka_unit_test(a_paused_request_is_preempted_first_and_scores_no_token_twice),
        cmocka_unit_test(growing_replies_stay_within_the_budget),
        cmocka_unit_test(a_bad_request_is_refused_at_once),
        cmocka_unit_test(a_kept_state_holds_every_token_that_was_given),
        cmocka_unit_test(a_cached_prompt_still_gets_its_logprobs),
        cmocka_unit_test(hooks_reach_only_their_own_request),
        cmocka_unit_test(requests_in_lockstep_pass_the_limits_and_share_every_pass),
        cmocka_unit_test(a_hook_that_cannot_be_attached_ends_its_request),
        cmocka_unit_test(a_failed_allocation_ends_at_most_its_request),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
