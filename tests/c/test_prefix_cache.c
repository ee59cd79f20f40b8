/* Each test runs on a recurrent, a hybrid and an attention model. ask() also checks that a reply
 * has the bits of a cold one. */
#include "serving.h"

#include <ftw.h>
#include <glob.h>

static void check_reuse(Answer answer, size_t matched, size_t reused, gander_gap gap)
{
    assert_int_equal(answer.usage.matched_tokens, matched);
    assert_int_equal(answer.usage.reused_tokens, reused);
    assert_string_equal(gander_gap_name(answer.usage.gap), gander_gap_name(gap));
}

static bool is_recurrent(const Served *s)
{
    return gander_model_describe(s->model)->state_bytes > 0;
}

static void a_repeated_prompt_computes_nothing(void **served)
{
    Tokens prompt = some_tokens(30, 1);
    check_reuse(ask(*served, prompt), 0, 0, GANDER_GAP_NEW);
    check_reuse(ask(*served, prompt), 30, 30, GANDER_GAP_NONE);
}

static void a_reply_is_continued(void **served)
{
    Tokens prompt = some_tokens(30, 1);
    Answer first = ask(*served, prompt);
    check_reuse(ask(*served, with_more(with_answer(prompt, &first), 5, 2)), 32, 32, GANDER_GAP_NEW);
}

static void a_shared_prefix_is_reused_by_the_third_request(void **served)
{
    static const size_t lengths[] = {1, 17, 64, 131};
    for (uint32_t i = 0; i < 4; i++) {
        Tokens shared = some_tokens(lengths[i], i);
        ask(*served, with_more(shared, 9, 1));
        Answer second = ask(*served, with_more(shared, 9, 2));
        if (is_recurrent(*served))
            check_reuse(second, lengths[i], 0, GANDER_GAP_NO_SNAPSHOT);
        else
            check_reuse(second, lengths[i], lengths[i], GANDER_GAP_DIVERGED);
        check_reuse(ask(*served, with_more(shared, 9, 3)), lengths[i], lengths[i],
                    GANDER_GAP_DIVERGED);
    }
}

static void a_third_request_may_share_a_little_less(void **served)
{
    Tokens shared = some_tokens(40, 1), by_chance = with_more(shared, 5, 1);
    ask(*served, with_more(by_chance, 9, 1));
    ask(*served, with_more(by_chance, 9, 2));
    check_reuse(ask(*served, with_more(shared, 9, 3)), 40, 40, GANDER_GAP_DIVERGED);
}

static void a_named_branch_serves_the_second_request(void **served)
{
    Tokens shared = some_tokens(40, 1), first = with_more(shared, 9, 1);
    ask_with(*served, &first, drawing(3, NULL), &shared.count);
    check_reuse(ask(*served, with_more(shared, 9, 2)), 40, 40, GANDER_GAP_DIVERGED);
}

static void a_long_prompt_is_reused_up_to_its_grid(void **served)
{
    Served *s = *served;
    static Tokens shared;
    shared = some_tokens(1100, 1);
    ask(s, with_more(shared, 500, 1));
    assert_int_equal(ask(s, with_more(shared, 9, 2)).usage.reused_tokens,
                     is_recurrent(s) ? 1024 : 1100);
}

static void requests_that_come_together_compute_their_prefix_once(void **served)
{
    const Served *s = *served;
    Tokens shared = some_tokens(40, 1);
    Tokens prompts[] = {with_more(shared, 9, 1), with_more(shared, 9, 2), shared, shared};
    gander_generate_options options = drawing(3, NULL);
    Answer answers[4] = {0};
    for (size_t i = 0; i < 4; i++) {
        gander_request request = request_for(&prompts[i], &options, &answers[i]);
        OK(gander_scheduler_submit(s->scheduler, &request, NULL, &err));
    }
    drain(s);
    for (size_t i = 0; i < 4; i++) {
        check_answer(s, &prompts[i], &options, &answers[i]);
        assert_int_equal(answers[i].usage.reused_tokens, i ? 40 : 0);
    }
}

static void a_reply_is_reused_without_its_stop_string(void **served)
{
    const Served *s = *served;
    int32_t *letters;
    size_t count;
    OK(gander_encode(gander_model_tokenizer(s->model, NULL), "abcdef", 6, GANDER_ENCODE_NO_BOS,
                     &letters, &count, &err));
    gander_logit_bias biases[6];
    for (size_t i = 0; i < 6; i++) /* Each letter once, in order. */
        biases[i] = (gander_logit_bias){letters[i], 1000 - 100 * (float)i};
    gander_free(letters);
    gander_sampling in_order = {sizeof in_order, .presence_penalty = 900, .biases = biases,
                                .n_biases = 6};
    gander_generate_options options = drawing(9, &in_order);
    options.stops = (const char *[]){"def"};
    options.n_stops = 1;
    Tokens prompt = some_tokens(10, 1);
    Answer answer = ask_with(s, &prompt, options, NULL);
    assert_int_equal(answer.finish, GANDER_FINISH_STOP);
    answer.count = 3;
    check_reuse(ask(s, with_more(with_answer(prompt, &answer), 4, 1)), 13, 13, GANDER_GAP_DIVERGED);
}

static void idle_work_yields_and_loses_nothing(void **served)
{
    const Served *s = *served;
    Tokens next = some_tokens(100, 1), other = some_tokens(5, 2);
    gander_request idle = {sizeof idle, next.ids, next.count, .when_idle = true};
    OK(gander_scheduler_submit(s->scheduler, &idle, NULL, &err));
    gander_scheduler_step(s->scheduler);
    uint64_t done = stats_of(s).idle_tokens;
    assert_in_range(done, 1, 99);
    Answer answer = {0};
    gander_generate_options options = drawing(3, NULL);
    gander_request request = request_for(&other, &options, &answer);
    OK(gander_scheduler_submit(s->scheduler, &request, NULL, &err));
    while (!answer.n_ends)
        gander_scheduler_step(s->scheduler);
    assert_int_equal(stats_of(s).idle_tokens, done);
    drain(s);
    assert_int_equal(stats_of(s).idle_tokens, 100);
    assert_int_equal(stats_of(s).idle_jobs, 0);
    check_reuse(ask(s, with_more(next, 5, 1)), 100, 100, GANDER_GAP_NEW);
}

static void the_budget_holds_and_spares_what_is_in_use(void **served)
{
    Served *s = *served;
    Tokens system = some_tokens(20, 0), first = with_more(system, 4, 1);
    ask(s, first);
    uint64_t budget = 6 * stats_of(s).memory_used;
    restart(s, (gander_scheduler_options){.memory = budget});
    ask_with(s, &first, drawing(3, NULL), &system.count);
    for (uint32_t i = 2; i < 32; i++) {
        assert_int_equal(ask(s, with_more(system, 4, i)).usage.reused_tokens, 20);
        assert_in_range(stats_of(s).memory_used, 1, budget);
    }
    assert_true(stats_of(s).evictions > 0);
    check_reuse(ask(s, first), 24, 20, GANDER_GAP_EVICTED);
    restart(s, (gander_scheduler_options){.memory = 1});
    ask(s, first);
    assert_int_equal(ask(s, first).usage.reused_tokens, 0);
}

static int remove_path(const char *path, const struct stat *facts, int kind, struct FTW *place)
{
    (void)facts, (void)kind, (void)place;
    return remove(path);
}

static size_t damage_files(const char *folder, bool cut)
{
    char pattern[64];
    snprintf(pattern, sizeof pattern, "%s/*/*", folder);
    glob_t files = {0};
    glob(pattern, 0, NULL, &files);
    size_t count = files.gl_pathc;
    for (size_t i = 0; i < count; i++) {
        FILE *file = fopen(files.gl_pathv[i], cut ? "w" : "r+");
        assert_int_equal(fseek(file, cut ? 0 : -4, SEEK_END), 0);
        fputs("oops", file);
        fclose(file);
    }
    globfree(&files);
    return count;
}

static void a_folder_outlasts_the_process_and_its_own_damage(void **served)
{
    Served *s = *served;
    char folder[] = "cache-XXXXXX";
    gander_scheduler_options options = {.cache_folder = mkdtemp(folder)};
    Tokens shared = some_tokens(70, 1), prompt = with_more(shared, 9, 1);
    restart(s, options);
    Answer first = ask_with(s, &prompt, drawing(3, NULL), &shared.count);
    restart(s, options);
    check_reuse(ask(s, with_more(with_answer(prompt, &first), 5, 2)), 81, 81, GANDER_GAP_NEW);
    check_reuse(ask(s, prompt), 79, 79, GANDER_GAP_NONE);
    check_reuse(ask(s, with_more(shared, 9, 2)), 70, 70, GANDER_GAP_DIVERGED);

    options.memory = 1; /* Everything goes straight to the folder. */
    restart(s, options);
    ask(s, some_tokens(9, 2));
    check_reuse(ask(s, some_tokens(9, 2)), 9, 9, GANDER_GAP_NONE);

    options.memory = 0;
    options.folder_bytes = stats_of(s).folder_used / 2;
    restart(s, options);
    assert_in_range(stats_of(s).folder_used, 1, options.folder_bytes);

    for (int cut = 0; cut < 2; cut++) {
        options.folder_bytes = 0;
        restart(s, options);
        ask(s, prompt);
        restart(s, (gander_scheduler_options){0});
        assert_true(damage_files(folder, cut) > 0);
        restart(s, options);
        assert_int_equal(ask(s, prompt).usage.reused_tokens, 0);
    }
    restart(s, (gander_scheduler_options){0});
    assert_int_equal(nftw(folder, remove_path, 4, FTW_DEPTH), 0);
}

static void a_shifted_state_serves_only_what_it_would_have_become(void **unused)
{
    (void)unused;
    Served s = serve_dummy("llama", (gander_model_options){.context = 32, .context_shift = true});
    Tokens early = some_tokens(20, 1), prompt = with_more(early, 30, 1);
    ask(&s, prompt);
    assert_int_equal(ask(&s, with_more(prompt, 3, 1)).usage.reused_tokens, 50);
    assert_int_equal(ask(&s, with_more(early, 3, 2)).usage.reused_tokens, 0);
    Answer answer = {0};
    gander_generate_options options = drawing(3, NULL);
    gander_request request = request_for(&prompt, &options, &answer);
    request.context_keep = 9;
    OK(gander_scheduler_submit(s.scheduler, &request, NULL, &err));
    drain(&s);
    assert_int_equal(answer.usage.reused_tokens, 20);
    ask(&s, prompt);
    stop_serving(&s);
}

static void a_folder_does_not_serve_a_model_that_keeps_other_tokens(void **unused)
{
    (void)unused;
    char folder[] = "cache-XXXXXX";
    assert_non_null(mkdtemp(folder));
    for (size_t keep = 4; keep <= 8; keep += 4) {
        Served s = serve_dummy(
            "llama",
            (gander_model_options){.context = 32, .context_shift = true, .context_keep = keep});
        restart(&s, (gander_scheduler_options){.cache_folder = folder});
        ask(&s, some_tokens(50, 1));
        stop_serving(&s);
    }
    assert_int_equal(nftw(folder, remove_path, 4, FTW_DEPTH), 0);
}

static void two_schedulers_may_have_one_origin(void **unused)
{
    (void)unused;
    Served first = serve_dummy("llama", (gander_model_options){0});
    Served second = {first.model, first.runner};
    Tokens start = some_tokens(200, 1), prompt = with_more(start, 5, 1);
    gander_state *origin = state_after(&first, start.ids, start.count);
    restart(&first, (gander_scheduler_options){.origin = origin});
    restart(&second, (gander_scheduler_options){.origin = origin});
    gander_state_free(origin);
    assert_int_equal(ask(&first, prompt).usage.reused_tokens, start.count);
    assert_int_equal(ask(&second, prompt).usage.reused_tokens, start.count);
    assert_int_equal(stats_of(&first).memory_used, stats_of(&second).memory_used);
    gander_scheduler_free(second.scheduler);
    stop_serving(&first);
}

/* Scoring a prompt computes it from nothing, which an edited origin does not equal. */
static void what_bypasses_the_origin_is_not_cached(void **unused)
{
    (void)unused;
    Served s = serve_dummy("rwkv7", (gander_model_options){0});
    Tokens start = some_tokens(10, 1), prompt = with_more(start, 5, 1);
    gander_state *origin = state_after(&s, start.ids, start.count);
    restart(&s, (gander_scheduler_options){.origin = origin});
    gander_request scored = {sizeof scored, prompt.ids, prompt.count, .prompt_only = true,
                             .prompt_logprobs = true};
    OK(gander_scheduler_submit(s.scheduler, &scored, NULL, &err));
    drain(&s);
    assert_int_equal(ask(&s, with_more(prompt, 1, 1)).usage.reused_tokens, start.count);
    gander_state_free(origin);
    stop_serving(&s);
}

static bool look_on(void *user, const gander_activation *activation)
{
    (void)user, (void)activation;
    return true;
}

static void a_hook_that_comes_midway_keeps_its_states_out(void **unused)
{
    (void)unused;
    Served s = serve_dummy("llama", (gander_model_options){.chunk = 16});
    Tokens prompt = some_tokens(100, 1);
    for (int idle = 0; idle < 2; idle++) {
        gander_request request = {sizeof request, prompt.ids, prompt.count, .prompt_only = true,
                                  .when_idle = idle};
        OK(gander_scheduler_submit(s.scheduler, &request, NULL, &err));
        gander_scheduler_step(s.scheduler);
        OK(gander_hook_add(s.runner, "*", look_on, NULL, &err));
        gander_scheduler_step(s.scheduler);
        ask(&s, some_tokens(3, 2));
        gander_hooks_clear(s.runner);
        assert_int_equal(stats_of(&s).snapshots, 0);
    }
    stop_serving(&s);
}

/* A dummy's id 300 reads "<300>", which its tokenizer would give as five bytes. */
static void text_can_match_where_ids_do_not(void **unused)
{
    (void)unused;
    Served s = serve_dummy("qwen35", (gander_model_options){0});
    Tokens sampled = {{'a', 300, 'b', 'c'}, 4};
    Tokens encoded = {{'a', '<', '3', '0', '0', '>', 'b', 'c', 'd'}, 9};
    ask(&s, sampled);
    assert_int_equal(ask(&s, encoded).usage.reused_tokens, 0);
    restart(&s, (gander_scheduler_options){.match_text = true});
    ask(&s, sampled);
    Answer answer = {0};
    gander_generate_options options = drawing(3, NULL);
    gander_request request = request_for(&encoded, &options, &answer);
    OK(gander_scheduler_submit(s.scheduler, &request, NULL, &err));
    drain(&s);
    assert_int_equal(answer.usage.reused_tokens, 4);
    sampled.ids[sampled.count++] = 'd';
    check_answer(&s, &sampled, &options, &answer);

    Tokens special = {{'x', 258, 'y'}, 3}, spelled = {{'x'}, 1};
    size_t length;
    const char *text = gander_token_bytes(gander_model_tokenizer(s.model, NULL), 258, &length);
    for (size_t i = 0; i < length; i++)
        spelled.ids[spelled.count++] = (uint8_t)text[i];
    spelled.ids[spelled.count++] = 'y';
    ask(&s, special);
    assert_int_equal(ask(&s, spelled).usage.matched_tokens, 1);
    stop_serving(&s);
}

static int empty_the_cache(void **served)
{
    restart(*served, (gander_scheduler_options){0});
    return 0;
}

int main(void)
{
    const struct CMUnitTest once[] = {
        cmocka_unit_test(a_shifted_state_serves_only_what_it_would_have_become),
        cmocka_unit_test(a_folder_does_not_serve_a_model_that_keeps_other_tokens),
        cmocka_unit_test(two_schedulers_may_have_one_origin),
        cmocka_unit_test(what_bypasses_the_origin_is_not_cached),
        cmocka_unit_test(a_hook_that_comes_midway_keeps_its_states_out),
        cmocka_unit_test(text_can_match_where_ids_do_not),
    };
    int failed = cmocka_run_group_tests(once, NULL, NULL);
    static const char *const families[] = {"rwkv7", "qwen35", "llama", NULL};
    for (const char *const *family = families; *family; family++) {
        Served s = serve_dummy(*family, (gander_model_options){.context = MOST_TOKENS});
#define TEST(name) cmocka_unit_test_prestate_setup_teardown(name, empty_the_cache, NULL, &s)
        const struct CMUnitTest tests[] = {
            TEST(a_repeated_prompt_computes_nothing),
            TEST(a_reply_is_continued),
            TEST(a_shared_prefix_is_reused_by_the_third_request),
            TEST(a_third_request_may_share_a_little_less),
            TEST(a_named_branch_serves_the_second_request),
            TEST(a_long_prompt_is_reused_up_to_its_grid),
            TEST(requests_that_come_together_compute_their_prefix_once),
            TEST(a_reply_is_reused_without_its_stop_string),
            TEST(idle_work_yields_and_loses_nothing),
            TEST(the_budget_holds_and_spares_what_is_in_use),
            TEST(a_folder_outlasts_the_process_and_its_own_damage),
        };
        failed += cmocka_run_group_tests_name(*family, tests, NULL, NULL);
        stop_serving(&s);
    }
    return failed;
}
