/* test_states GPU: all that can be done to a state gives the CPU's logits, wherever the layers
 * are. */
#include "allowance.h"
#include "cache_groups.h"
#include "pair.h"

#include "runtime/draft_rewind.h"

typedef struct Setup {
    const Dummy *dummy;
    gander_model_options options;
} Setup;

static Pair open_setup(void **setup)
{
    const Setup *s = *setup;
    if (!may_start_case())
        skip();
    return open_pair(s->dummy, s->options);
}

/* NOLINTNEXTLINE(bugprone-macro-parentheses): `side` is declared here. */
#define FOR_BOTH(side, pair) for (Side *side = &(pair).gpu; side <= &(pair).cpu; side++)

static void test_a_used_slot_carries_nothing_over(void **setup)
{
    Pair p = open_setup(setup);
    feed(&p.gpu, 9, 5);
    gander_state_reset(p.gpu.state);
    agree(&p, 3, 0);
    gander_state_free(p.gpu.state);
    gander_state_reset(p.cpu.state);
    OK(gander_state_create(p.gpu.model, &p.gpu.state, &err));
    agree(&p, 1, 1);
    close_pair(&p);
}

static void test_forks_go_their_own_ways(void **setup)
{
    Pair p = open_setup(setup), fork = p;
    feed_both(&p, 66, 0);
    OK(gander_state_fork(p.gpu.state, &fork.gpu.state, &err));
    OK(gander_state_fork(p.cpu.state, &fork.cpu.state, &err));
    agree(&p, 1, 1);
    expect_same_logits(&fork);
    agree(&fork, 2, 2);
    agree(&p, 1, 3);
    gander_state_free(fork.gpu.state);
    gander_state_free(fork.cpu.state);
    close_pair(&p);
}

static void test_rewinding_replays_the_journal(void **setup)
{
    Pair p = open_setup(setup);
    feed_both(&p, 4, 0);
    FOR_BOTH (s, p) {
        OK(gander_state_mark(s->state, 6, &err));
        feed(s, 1, 1);
        feed(s, 9, 1);
        OK(gander_state_rewind(s->state, 8, &err));
    }
    agree(&p, 1, 2);
    FOR_BOTH (s, p)
        OK(gander_state_rewind(s->state, 4, &err));
    expect_same_logits(&p);
    agree(&p, 1, 3);
    close_pair(&p);
}

/* Each round keeps one more of four tokens. The CPU is fed only those. */
static void test_a_draft_is_rewound_on_the_device(void **setup)
{
    Pair p = open_setup(setup);
    gander_state *state = p.gpu.state;
    Replayer replayer = {0};
    feed_both(&p, 4, 0);
    for (size_t kept = 1; kept <= 4 && can_mark_for_draft(p.gpu.model); kept++) {
        size_t position = state->position + kept;
        uint64_t before = counts_of(&p.gpu).bytes_from_device;
        assert_true(state_mark_for_draft(state, 4));
        assert_int_equal(counts_of(&p.gpu).bytes_from_device, before);
        feed(&p.gpu, 4, 1);
        feed(&p.cpu, kept, 1);
        before = counts_of(&p.gpu).bytes_from_device;
        OK(rewind_draft(&replayer, p.gpu.runner, state, position, &err));
        /* With several GPUs, a few inputs pass from one to the next. */
        assert_in_range(counts_of(&p.gpu).bytes_from_device - before, 0,
                        slot_bytes(p.gpu.model) / 2);
        agree(&p, 1, 2);
    }
    replayer_free(&replayer);
    close_pair(&p);
}

static void test_files_resume_on_the_other_device(void **setup)
{
    Pair p = open_setup(setup);
    feed_both(&p, 7, 0);
    feed_both(&p, 1, 0);
    void *files[2];
    size_t sizes[2];
    OK(gander_state_save_buffer(p.gpu.state, &files[0], &sizes[0], &err));
    OK(gander_state_save_buffer(p.cpu.state, &files[1], &sizes[1], &err));
    feed_both(&p, 2, 9);
    OK(gander_state_load_buffer(p.gpu.state, files[1], sizes[1], &err));
    OK(gander_state_load_buffer(p.cpu.state, files[0], sizes[0], &err));
    expect_same_logits(&p);
    agree(&p, 1, 1);
    gander_free(files[0]);
    gander_free(files[1]);
    close_pair(&p);
}

static void test_edits_reach_the_device(void **setup)
{
    Pair p = open_setup(setup);
    feed_both(&p, 5, 0);
    FOR_BOTH (s, p) {
        gander_tensor tensor;
        OK(gander_state_find(s->state, "state.0", &tensor, &err));
        for (size_t i = 0; i < 200; i++)
            ((float *)tensor.data)[i] *= -30;
        float keys[2 * 16];
        if (!gander_state_cache_count(s->state))
            continue;
        OK(gander_state_cache_read(s->state, "keys.1", 3, 2, keys, &err));
        OK(gander_state_cache_write(s->state, "keys.1", 0, 2, keys, &err));
    }
    agree(&p, 1, 1);
    close_pair(&p);
}

static void test_a_full_context_shifts(void **setup)
{
    Setup shifting = *(Setup *)*setup;
    shifting.options.context = 12;
    shifting.options.context_shift = true;
    Pair p = open_setup(&(void *){&shifting});
    agree(&p, 11, 0);
    agree(&p, 1, 0);
    agree(&p, 1, 0);
    agree(&p, 9, 0);
    close_pair(&p);
}

static void test_prompts_and_replies_share_a_step(void **setup)
{
    enum { SEQUENCES = 4 };
    static const int32_t tokens[] = {5, 80, 13, 200, 7, 44, 9, 101, 3, 18, 60, 2};
    static const size_t lengths[][SEQUENCES] = {{1, 9, 1, 2}, {1, 1, 1, 1}, {3, 1, 1, 1}};
    Pair p = open_setup(setup);
    gander_input inputs[2][SEQUENCES];
    FOR_BOTH (s, p) {
        gander_input *own = inputs[s - &p.gpu];
        for (size_t i = 0; i < SEQUENCES; i++) {
            own[i] = (gander_input){sizeof *own, .tokens = tokens + i};
            OK(gander_state_create(s->model, &own[i].state, &err));
        }
        for (size_t step = 0; step < 3; step++) {
            for (size_t i = 0; i < SEQUENCES; i++) {
                own[i].n_tokens = lengths[step][i];
                own[i].skip_logits = step == 1 && i == 2;
            }
            OK(gander_step(s->runner, own, SEQUENCES, &err));
        }
    }
    for (size_t i = 0; i < SEQUENCES; i++) {
        expect_same_logits(&(Pair){{.state = inputs[0][i].state}, {.state = inputs[1][i].state}});
        gander_state_free(inputs[0][i].state);
        gander_state_free(inputs[1][i].state);
    }
    close_pair(&p);
}

static bool halve(void *user, const gander_activation *activation)
{
    (void)user;
    size_t count = 1;
    for (size_t i = 0; i < activation->tensor.rank; i++)
        count *= activation->tensor.shape[i];
    for (size_t i = 0; i < count; i++)
        ((float *)activation->tensor.data)[i] /= 2;
    return true;
}

static void test_hooks_edit_values_states_and_patterns(void **setup)
{
    static const char *const points[] = {
        "blocks.2.linear_attn.hook_state", "blocks.1.hook_resid_mid",
        "blocks.0.ln1.hook_scale",         "hook_unembed",
        "blocks.1.attn.hook_pattern",      "blocks.3.mlp.hook_topk_weights"};
    Pair p = open_setup(setup);
    feed_both(&p, 3, 0);
    size_t n_points = gander_state_cache_count(p.cpu.state) ? 6 : 4;
    for (size_t i = 0; i < n_points; i++)
        FOR_BOTH (s, p)
            OK(gander_hook_add(s->runner, points[i], halve, NULL, &err));
    agree(&p, 3, 0);
    agree(&p, 1, 0);
    FOR_BOTH (s, p)
        gander_hooks_clear(s->runner);
    agree(&p, 1, 0);
    close_pair(&p);
}

static void test_hooks_edit_patterns_over_the_source(void **setup)
{
    Pair p = open_setup(setup);
    FOR_BOTH (s, p) {
        OK(gander_hook_add(s->runner, "encoder.3.attn.hook_pattern", halve, NULL, &err));
        OK(gander_hook_add(s->runner, "decoder.0.cross_attn.hook_pattern", halve, NULL, &err));
    }
    agree(&p, 66, 0);
    agree(&p, 1, 0);
    close_pair(&p);
}

static void test_the_lens_needs_no_state(void **setup)
{
    Pair p = open_setup(setup);
    float residuals[2 * WIDTH], logits[2][2 * VOCABULARY];
    for (size_t i = 0; i < sizeof residuals / sizeof *residuals; i++)
        residuals[i] = sinf((float)i);
    FOR_BOTH (s, p)
        OK(gander_unembed(s->runner, residuals, 2, logits[s - &p.gpu], &err));
    expect_close(logits[0], logits[1], sizeof logits[0] / sizeof(float));
    close_pair(&p);
}

/* The steps are long enough to free pages and to reuse them, and the last one shifts. */
static void test_a_window_slides(void **setup)
{
    Pair p = open_setup(setup);
    agree(&p, 200, 0);
    FOR_BOTH (s, p) {
        OK(gander_state_mark(s->state, 2, &err));
        feed(s, 90, 1);
        OK(gander_state_rewind(s->state, 201, &err));
        OK(gander_hook_add(s->runner, "blocks.1.attn.hook_pattern", halve, NULL, &err));
    }
    agree(&p, 1, 2);
    FOR_BOTH (s, p) {
        void *bytes;
        size_t size;
        gander_hooks_clear(s->runner);
        OK(gander_state_save_buffer(s->state, &bytes, &size, &err));
        OK(gander_state_load_buffer(s->state, bytes, size, &err));
        gander_free(bytes);
    }
    agree(&p, 1, 3);
    agree(&p, 105, 4);
    assert_true(gander_state_dropped(p.gpu.state) > 0);
    close_pair(&p);
}

static int run_windows(const char *gpu)
{
    Dummy dummy = {"qwen3",
                   "{\"num_hidden_layers\": 2, \"hidden_size\": 32, \"intermediate_size\": 32,"
                   "\"vocab_size\": 320, \"head_dim\": 16, \"num_attention_heads\": 2,"
                   "\"num_key_value_heads\": 1, \"use_sliding_window\": true,"
                   "\"sliding_window\": 10, \"max_window_layers\": 1}"};
    make_dummy(&dummy);
    Setup alone = {&dummy, {.device = gpu, .chunk = 32, .context = 300, .context_shift = true}};
    Setup for_prompts = alone;
    for_prompts.options.device = "cpu";
    for_prompts.options.prefill_device = gpu;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(test_a_window_slides, &alone),
        cmocka_unit_test_prestate(test_a_window_slides, &for_prompts),
    };
    int failed = cmocka_run_group_tests_name("with a window", tests, NULL, NULL);
    unlink(dummy.path);
    return failed;
}

static int run_setting(const char *name, Setup setup)
{
#define TEST(function) cmocka_unit_test_prestate(function, &setup)
    const struct CMUnitTest tests[] = {
        TEST(test_a_used_slot_carries_nothing_over),
        TEST(test_forks_go_their_own_ways),
        TEST(test_rewinding_replays_the_journal),
        TEST(test_a_draft_is_rewound_on_the_device),
        TEST(test_files_resume_on_the_other_device),
        TEST(test_edits_reach_the_device),
        TEST(test_a_full_context_shifts),
        TEST(test_prompts_and_replies_share_a_step),
        TEST(test_hooks_edit_values_states_and_patterns),
        TEST(test_the_lens_needs_no_state),
    };
    printf("%s %s\n", setup.dummy->architecture, name);
    return cmocka_run_group_tests_name(name, tests, NULL, NULL);
}

/* For models whose caches are not all plain. */
static int run_on_caches(const char *name, Setup setup)
{
    const struct CMUnitTest hooks = TEST(test_hooks_edit_patterns_over_the_source);
    const struct CMUnitTest shift = TEST(test_a_full_context_shifts);
    const struct CMUnitTest tests[] = {
        TEST(test_a_used_slot_carries_nothing_over),
        TEST(test_forks_go_their_own_ways),
        TEST(test_rewinding_replays_the_journal),
        TEST(test_files_resume_on_the_other_device),
        TEST(test_prompts_and_replies_share_a_step),
        strcmp(setup.dummy->architecture, "t5") == 0 ? hooks : shift,
    };
    printf("%s %s\n", setup.dummy->architecture, name);
    return cmocka_run_group_tests_name(name, tests, NULL, NULL);
}

int main(int argc, char **argv)
{
    if (argc != 2)
        return puts("usage: test_states GPU") < 0 ? 1 : 2;
    const char *gpu = argv[1];
    char three[96], two[96];
    snprintf(three, sizeof three, "%s,cpu,%s", gpu, gpu);
    snprintf(two, sizeof two, "%s,%s", gpu, gpu);
    Dummy dummies[] = {RWKV7_DUMMY, HYBRID_DUMMY};
    int failed = run_windows(gpu);
    for (Dummy *d = dummies; d < dummies + 2; d++) {
        make_dummy(d);
        failed += run_setting("alone", (Setup){d, {.device = gpu}});
        failed += run_setting("in three parts", (Setup){d, {.device = three, .split = "1,1,1"}});
        failed += run_setting("for prompts", (Setup){d, {.prefill_device = gpu}});
        failed += run_setting("for replies", (Setup){d, {.device = gpu, .prefill_device = "cpu"}});
        failed += run_setting(
            "without experts, and twice for prompts",
            (Setup){d,
                    {.device = gpu, .prefill_device = two, .split = "1,1", .cpu_experts = true}});
    }
    Dummy others[] = {SHARING_DUMMY, SPARSE_DUMMY, ENCODER_DUMMY};
    for (Dummy *d = others; d < others + COUNT_OF(others); d++) {
        make_dummy(d);
        failed += run_on_caches("in three parts", (Setup){d, {.device = three, .split = "1,1,1"}});
        failed += run_on_caches("for prompts", (Setup){d, {.prefill_device = gpu}});
        unlink(d->path);
    }
    /* Decode has both groups on one GPU, and prefill one on each of two. */
    n_cache_groups = 2;
    failed +=
        run_setting("with two groups of caches",
                    (Setup){&dummies[1], {.device = gpu, .prefill_device = two, .split = "1,1"}});
    for (Dummy *d = dummies; d < dummies + 2; d++)
        unlink(d->path);
    tell_cases_run();
    return failed != 0;
}
