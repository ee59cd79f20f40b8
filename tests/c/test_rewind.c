#include "serving.h"

enum { MARK = 60, REACH = 9 }; /* The mark's reach crosses a page of the KV cache. */

static void feed(const Served *s, gander_state *state, const int32_t *tokens, size_t n_tokens)
{
    gander_input input = {sizeof input, state, tokens, n_tokens};
    OK(gander_step(s->runner, &input, 1, &err));
}

static void check_each_position(const char *architecture, gander_model_options options)
{
    Served s = serve_dummy(architecture, options);
    Tokens first = some_tokens(MARK + REACH + 2, 1);
    gander_state *state = state_after(&s, first.ids, MARK), *marked;
    OK(gander_state_fork(state, &marked, &err));
    OK(gander_state_mark(state, REACH, &err));
    for (size_t kept = 0; kept <= REACH; kept += kept < 3 ? 1 : 3) {
        feed(&s, state, first.ids + MARK, 2);
        feed(&s, state, first.ids + MARK + 2, REACH);
        OK(gander_state_rewind(state, MARK + kept, &err));
        assert_int_equal(gander_state_position(state), MARK + kept);
        assert_true(!gander_state_logits(state) == (kept > 0));
        gander_state *direct;
        OK(gander_state_fork(marked, &direct, &err));
        feed(&s, direct, first.ids + MARK, kept);
        Tokens other = some_tokens(2, 2);
        feed(&s, direct, other.ids, other.count);
        feed(&s, state, other.ids, other.count);
        check_same_logits(&s, state, direct);
        gander_state_free(direct);
        OK(gander_state_rewind(state, MARK, &err));
        check_same_logits(&s, state, marked);
    }
    gander_state_free(state);
    gander_state_free(marked);
    stop_serving(&s);
}

static void a_rewound_state_has_the_bits_of_one_that_never_went_on(void **unused)
{
    (void)unused;
    for (size_t i = 0; gander_architecture_name(i); i++)
        check_each_position(gander_architecture_name(i), (gander_model_options){0});
    check_each_position("qwen35", (gander_model_options){.cache_type = "q8_0", .chunk = 4});
    check_each_position("deepseek2", (gander_model_options){.cache_type = "q8_0"});
    check_each_position("qwen35", (gander_model_options){.device = "ref"});
    check_each_position("rwkv7", (gander_model_options){.device = "ref"});
}

static void check_refused(gander_state *state, size_t position, gander_status status,
                          const char *reason)
{
    gander_error err;
    size_t before = gander_state_position(state);
    assert_int_equal(gander_state_rewind(state, position, &err), status);
    assert_non_null(strstr(err.message, reason));
    assert_int_equal(gander_state_position(state), before);
    assert_non_null(gander_state_logits(state));
}

static void a_recurrent_state_refuses_what_its_mark_does_not_cover(void **unused)
{
    (void)unused;
    Served s = serve_dummy("rwkv7", (gander_model_options){0});
    Tokens tokens = some_tokens(10, 1);
    gander_state *state = state_after(&s, tokens.ids, 4);
    check_refused(state, 3, GANDER_ERROR_STATE, "only to a mark");
    check_refused(state, 5, GANDER_ERROR_ARGUMENT, "is at 4");
    OK(gander_state_mark(state, 2, &err));
    feed(&s, state, tokens.ids, 5);
    check_refused(state, 3, GANDER_ERROR_STATE, "from 4 to 6");
    check_refused(state, 7, GANDER_ERROR_STATE, "from 4 to 6");
    gander_tensor tensor;
    OK(gander_state_find(state, "state.0", &tensor, &err));
    check_refused(state, 5, GANDER_ERROR_STATE, "only to a mark");
    gander_state_free(state);
    stop_serving(&s);
}

static void a_kv_cache_needs_no_mark_but_stops_at_a_shift(void **unused)
{
    (void)unused;
    Served s = serve_dummy("llama", (gander_model_options){.context = 16, .context_shift = true});
    Tokens tokens = some_tokens(20, 1);
    gander_state *state = state_after(&s, tokens.ids, 20),
                 *direct = state_after(&s, tokens.ids, 18);
    check_refused(state, 15, GANDER_ERROR_STATE, "shifted at token 16");
    OK(gander_state_rewind(state, 16, &err));
    feed(&s, state, tokens.ids + 16, 2);
    check_same_logits(&s, state, direct);
    gander_state_free(state);
    gander_state_free(direct);
    stop_serving(&s);
}

static bool stop_the_step(void *user, const gander_activation *activation)
{
    (void)user, (void)activation;
    return false;
}

static void rewinding_mends_a_state_that_a_hook_left_invalid(void **unused)
{
    (void)unused;
    Served s = serve_dummy("qwen35", (gander_model_options){0});
    Tokens tokens = some_tokens(8, 1);
    gander_state *state = state_after(&s, tokens.ids, 4), *direct = state_after(&s, tokens.ids, 8);
    OK(gander_state_mark(state, 4, &err));
    feed(&s, state, tokens.ids + 4, 2);
    OK(gander_hook_add(s.runner, "blocks.1.hook_resid_post", stop_the_step, NULL, &err));
    gander_input input = {sizeof input, state, tokens.ids, 2};
    assert_int_equal(gander_step(s.runner, &input, 1, NULL), GANDER_ERROR_CANCELLED);
    gander_hooks_clear(s.runner);
    OK(gander_state_rewind(state, 6, &err));
    feed(&s, state, tokens.ids + 6, 2);
    check_same_logits(&s, state, direct);
    gander_state_free(state);
    gander_state_free(direct);
    stop_serving(&s);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_rewound_state_has_the_bits_of_one_that_never_went_on),
        cmocka_unit_test(a_recurrent_state_refuses_what_its_mark_does_not_cover),
        cmocka_unit_test(a_kv_cache_needs_no_mark_but_stops_at_a_shift),
        cmocka_unit_test(rewinding_mends_a_state_that_a_hook_left_invalid),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
