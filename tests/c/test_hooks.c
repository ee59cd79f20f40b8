/* What only the C API shows of hooks: batches, marks, failures, the lens and the cache's rows. */
#include "serving.h"

#include <math.h>

enum { LENGTH = 12, WIDTH = 256, VOCABULARY = 320, HEADS = 4, SIZE = 64 };

#define STATE "blocks.1.linear_attn.hook_state"
#define INDICES(...) \
    ((gander_indices){(size_t[]){__VA_ARGS__}, sizeof((size_t[]){__VA_ARGS__}) / sizeof(size_t)})

static gander_error why;
static Served s;
static Tokens tokens;

static int load(void **unused)
{
    (void)unused;
    s = serve_dummy("qwen35moe", (gander_model_options){.precision = GANDER_PRECISION_EXACT});
    tokens = some_tokens(MOST_TOKENS, 1);
    return 0;
}

static int unload(void **unused)
{
    (void)unused;
    stop_serving(&s);
    return 0;
}

static gander_status feed(gander_state *state, size_t end, gander_error *err)
{
    size_t at = gander_state_position(state);
    gander_input input = {sizeof input, state, tokens.ids + at, end - at};
    return gander_step(s.runner, &input, 1, err);
}

static gander_state *state_at(size_t position)
{
    gander_state *state;
    OK(gander_state_create(s.model, &state, &err));
    OK(feed(state, position, &err));
    return state;
}

static uint64_t attach(gander_selection selection, gander_hook_options options)
{
    uint64_t id;
    selection.size = sizeof selection;
    options.size = sizeof options;
    options.selection = &selection;
    OK(gander_hook_attach(s.runner, &options, &id, &err));
    return id;
}

static bool same_logits(const gander_state *a, const gander_state *b)
{
    const void *x = gander_state_logits(a), *y = gander_state_logits(b);
    return memcmp(x, y, VOCABULARY * sizeof(float)) == 0;
}

/* Notes each call as "input:positions", with a space between inputs and a bar after. */
static bool note_call(void *user, const gander_activation *seen)
{
    for (; seen; seen = seen->next) {
        fprintf(user, "%zu:", seen->input);
        for (size_t i = 0; i < seen->n_tokens; i++)
            fprintf(user, "%zu", seen->positions[i]);
        fputc(seen->next ? ' ' : '|', user);
    }
    return true;
}

static void assert_calls(const char *point, bool together, const char *expected)
{
    char calls[256] = "";
    gander_input inputs[] = {{sizeof *inputs, state_at(0), tokens.ids, 4},
                             {sizeof *inputs, state_at(5), tokens.ids, 2},
                             {sizeof *inputs, state_at(2), tokens.ids, 1}};
    FILE *log = fmemopen(calls, sizeof calls, "w");
    uint64_t id = attach((gander_selection){.pattern = point, .positions = INDICES(1, 3, 5, 6)},
                         (gander_hook_options){.hook = note_call, log, .together = together});
    OK(gander_step(s.runner, inputs, 3, &err));
    gander_hook_remove(s.runner, id);
    OK(gander_step(s.runner, inputs + 2, 1, &err));
    fclose(log);
    assert_string_equal(calls, expected);
    for (size_t i = 0; i < 3; i++)
        gander_state_free(inputs[i].state);
}

static void hooks_see_the_chosen_tokens_of_a_batch(void **unused)
{
    (void)unused;
    assert_calls("blocks.1.hook_resid_pre", false, "0:13|1:56|");
    assert_calls("blocks.1.hook_resid_pre", true, "0:13 1:56|");
    assert_calls("blocks.3.attn.hook_pattern", true, "0:13 1:56|");
    assert_calls("blocks.1.linear_attn.hook_write", true, "0:13 1:56|");
    assert_calls("blocks.1.linear_attn.hook_write", false, "1:5|0:1|1:6|0:3|");
    assert_calls(STATE, true, "1:5|0:1 1:6|0:3|");
}

static bool zero(void *user, const gander_activation *seen)
{
    (void)user;
    memset(seen->tensor.data, 0, seen->n_tokens * HEADS * SIZE * SIZE * sizeof(float));
    return true;
}

static void a_mark_reaches_up_to_an_edit_of_the_state(void **unused)
{
    (void)unused;
    gander_state *state = state_at(2), *plain = state_at(LENGTH);
    OK(gander_state_mark(state, LENGTH, &err));
    attach((gander_selection){.pattern = STATE, .positions = INDICES(5)},
           (gander_hook_options){.hook = zero});
    OK(feed(state, LENGTH, &err));
    gander_hooks_clear(s.runner);
    assert_false(same_logits(state, plain));
    assert_int_equal(gander_state_rewind(state, 6, &why), GANDER_ERROR_STATE);
    OK(gander_state_rewind(state, 5, &err));
    OK(feed(state, LENGTH, &err));
    assert_true(same_logits(state, plain));
    gander_state_free(state);
    gander_state_free(plain);
}

static void a_read_out_is_edited_alike_whole_and_token_by_token(void **unused)
{
    (void)unused;
    gander_state *states[3] = {state_at(LENGTH)};
    for (size_t together = 0; together < 2; together++) {
        attach((gander_selection){.pattern = "*.hook_ssm_state", .positions = INDICES(2, 7)},
               (gander_hook_options){.hook = zero, .together = together});
        states[1 + together] = state_at(LENGTH);
        gander_hooks_clear(s.runner);
    }
    assert_false(same_logits(states[0], states[1]));
    assert_true(same_logits(states[1], states[2]));
    for (size_t i = 0; i < 3; i++)
        gander_state_free(states[i]);
}

static bool note_first_key(void *user, const gander_activation *seen)
{
    const float *weights = seen->tensor.data;
    size_t *first = user;
    for (*first = 0; weights[*first] == 0;)
        ++*first;
    return true;
}

static void effective_attention_reaches_back_to_the_last_change_it_missed(void **unused)
{
    (void)unused;
    size_t first;
    gander_tensor matrix;
    gander_state *state = state_at(2);
    attach((gander_selection){.pattern = "blocks.0.*.hook_effective_attention"},
           (gander_hook_options){.hook = note_first_key, &first, .reads_only = true});
    OK(feed(state, 4, &err));
    OK(feed(state, 5, &err));
    assert_int_equal(first, 2);
    OK(gander_state_find(state, "state.0", &matrix, &err));
    *(float *)matrix.data += 1;
    OK(feed(state, 6, &err));
    OK(feed(state, 7, &err));
    assert_int_equal(first, 5);
    gander_hooks_clear(s.runner);
    gander_state_free(state);
}

static bool choose_expert(void *user, const gander_activation *seen)
{
    assert_int_equal(seen->tensor.element, GANDER_I32);
    for (size_t i = 0; i < 2 * seen->n_tokens; i++)
        ((int32_t *)seen->tensor.data)[i] = *(int32_t *)user;
    return true;
}

static bool expect_twins(void *user, const gander_activation *seen)
{
    const float *parts = seen->tensor.data;
    for (size_t t = 0; t < seen->n_tokens; t++, ++*(size_t *)user)
        assert_memory_equal(parts + 2 * t * WIDTH, parts + (2 * t + 1) * WIDTH, WIDTH * 4);
    return true;
}

static void experts_can_be_forced_but_not_invented(void **unused)
{
    (void)unused;
    int32_t expert = 3;
    size_t checked = 0;
    OK(gander_hook_add(s.runner, "blocks.1.*.hook_expert_indices", choose_expert, &expert, &err));
    OK(gander_hook_add(s.runner, "blocks.1.mlp.hook_expert_out", expect_twins, &checked, &err));
    gander_state *state = state_at(1);
    OK(feed(state, LENGTH, &err));
    assert_int_equal(checked, LENGTH);
    for (expert = -1; expert <= 4; expert += 5) {
        gander_state_reset(state);
        assert_int_equal(feed(state, 1, &why), GANDER_ERROR_ARGUMENT);
        assert_non_null(strstr(why.message, "this model has experts 0 to 3"));
    }
    gander_hooks_clear(s.runner);
    gander_state_free(state);
}

static gander_status record(const char *pattern, gander_recording **out, gander_error *err)
{
    gander_selection selection = {sizeof selection, pattern};
    gander_recording_options options = {sizeof options, &selection, 1, .n_tokens = LENGTH};
    return gander_recording_create(s.runner, &options, out, err);
}

static void the_lens_and_the_weights_give_the_steps_own_numbers(void **unused)
{
    (void)unused;
    gander_recording *last, *first, *normed;
    OK(record("blocks.3.hook_resid_post", &last, &err));
    OK(record("hook_embed", &first, &err));
    OK(record("ln_final.hook_out", &normed, &err));
    gander_state *state = state_at(LENGTH);
    float logits[LENGTH][VOCABULARY], row[WIDTH], sum = 0;
    OK(gander_unembed(s.runner, gander_recording_tensor(last, 0)->data, LENGTH, *logits, &err));
    assert_memory_equal(logits[LENGTH - 1], gander_state_logits(state), sizeof *logits);
    OK(gander_weight_read(s.model, "embed.weight", (size_t)tokens.ids[0], 1, row, &err));
    assert_memory_equal(row, gander_recording_tensor(first, 0)->data, sizeof row);
    OK(gander_weight_read(s.model, "unembed.weight", 77, 1, row, &err));
    for (size_t i = 0; i < WIDTH; i++)
        sum += row[i] * ((float *)gander_recording_tensor(normed, 0)->data)[i];
    assert_true(fabsf(sum - logits[0][77]) < 1e-4f);
    assert_int_equal(gander_weight_read(s.model, "embed.weight", VOCABULARY, 1, row, &why),
                     GANDER_ERROR_ARGUMENT);
    gander_recording_free(last);
    gander_recording_free(first);
    gander_recording_free(normed);
    gander_state_free(state);
}

static void cached_rows_are_read_and_written_by_name(void **unused)
{
    (void)unused;
    gander_recording *keys;
    OK(record("blocks.3.attn.hook_rot_k", &keys, &err));
    gander_state *state = state_at(LENGTH), *fork, *plain = state_at(LENGTH + 1);
    float rows[LENGTH][2 * SIZE], zeros[2 * SIZE] = {0};
    OK(gander_state_fork(state, &fork, &err));
    OK(gander_state_cache_write(fork, "values.3", 4, 1, zeros, &err));
    OK(gander_state_cache_read(fork, "keys.3", 0, LENGTH, *rows, &err));
    assert_memory_equal(rows, gander_recording_tensor(keys, 0)->data, sizeof rows);
    OK(gander_state_cache_read(fork, "values.3", 4, 1, *rows, &err));
    assert_memory_equal(rows, zeros, sizeof zeros);
    assert_int_equal(gander_state_cache_read(fork, "keys.3", 1, LENGTH, *rows, &why),
                     GANDER_ERROR_ARGUMENT);
    assert_int_equal(gander_state_cache_read(fork, "keys.2", 0, 1, *rows, &why),
                     GANDER_ERROR_NOT_FOUND);
    gander_recording_free(keys);
    OK(feed(state, LENGTH + 1, &err));
    OK(feed(fork, LENGTH + 1, &err));
    assert_true(same_logits(state, plain));
    assert_false(same_logits(fork, plain));
    gander_state_free(state);
    gander_state_free(fork);
    gander_state_free(plain);
}

static void an_edit_drops_the_logits_and_reading_does_not(void **unused)
{
    (void)unused;
    gander_state *state = state_at(LENGTH), *fork;
    gander_tensor matrix;
    OK(gander_state_find(state, "state.0", &matrix, &err));
    assert_non_null(gander_state_logits(state));
    *(float *)matrix.data += 1;
    OK(gander_state_find(state, "state.1", &matrix, &err));
    assert_null(gander_state_logits(state));
    OK(gander_state_fork(state, &fork, &err));
    assert_null(gander_state_logits(fork));
    OK(feed(state, LENGTH + 1, &err));
    assert_non_null(gander_state_logits(state));
    gander_state_free(fork);
    gander_state_free(state);
}

static void a_step_that_cannot_fit_does_not_begin(void **unused)
{
    (void)unused;
    enum { MANY = 1 << 20 };
    Served rwkv = serve_dummy("rwkv7", (gander_model_options){.chunk = MANY});
    int32_t *ids = calloc(MANY, sizeof *ids);
    gander_input input = {sizeof input, NULL, ids, MANY};
    OK(gander_state_create(rwkv.model, &input.state, &err));
    OK(gander_hook_add(rwkv.runner, "*.hook_effective_attention", zero, NULL, &err));
    assert_int_equal(gander_step(rwkv.runner, &input, 1, &why), GANDER_ERROR_MEMORY);
    assert_non_null(strstr(why.message, "the hooks of this step would take"));
    gander_hooks_clear(rwkv.runner);
    input.n_tokens = 1;
    OK(gander_step(rwkv.runner, &input, 1, &err));
    gander_state_free(input.state);
    free(ids);
    stop_serving(&rwkv);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(hooks_see_the_chosen_tokens_of_a_batch),
        cmocka_unit_test(a_mark_reaches_up_to_an_edit_of_the_state),
        cmocka_unit_test(a_read_out_is_edited_alike_whole_and_token_by_token),
        cmocka_unit_test(effective_attention_reaches_back_to_the_last_change_it_missed),
        cmocka_unit_test(experts_can_be_forced_but_not_invented),
        cmocka_unit_test(the_lens_and_the_weights_give_the_steps_own_numbers),
        cmocka_unit_test(cached_rows_are_read_and_written_by_name),
        cmocka_unit_test(an_edit_drops_the_logits_and_reading_does_not),
        cmocka_unit_test(a_step_that_cannot_fit_does_not_begin),
    };
    return cmocka_run_group_tests(tests, load, unload);
}
