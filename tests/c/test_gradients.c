/* Gradients through the C interface: metrics, chunks, and whatever stops a call. The Python tests
 * hold their values to central differences and to PyTorch. */
#include "scarce_memory.h"
#include "tiny_model.h"

#include <string.h>

enum { N_TOKENS = 70, VOCABULARY = 272, WIDTH = 32, N_FLOATS = 2 * N_TOKENS * WIDTH };

static const char *const architectures[] = {"qwen35moe", "qwen4exp",   "deepseek2", "kimi-linear",
                                            "gemma4",    "nemotron_h", "rwkv6",     "rwkv7"};

typedef struct Case {
    gander_model *model;
    int32_t tokens[N_TOKENS];
    gander_tensor wrt;
    gander_vjp_options options;
    float logits[N_TOKENS][VOCABULARY], gradient[N_FLOATS];
    size_t n_calls, stop_at;
} Case;

/* The metric is half the sum of the logits' squares. */
static bool squares(void *user, size_t index, const float *logits, float *d_logits)
{
    Case *c = user;
    assert_int_equal(index, N_TOKENS - 1 - c->n_calls++ % N_TOKENS);
    memcpy(d_logits, logits, sizeof c->logits[0]);
    memcpy(c->logits[index], logits, sizeof c->logits[0]);
    return c->n_calls != c->stop_at;
}

static Case *open_case(const char *architecture, size_t chunk)
{
    Case *c = calloc(1, sizeof *c);
    assert_non_null(c);
    write_tiny_model(architecture, "tiny.gguf");
    gander_model_options options = reproducible((gander_model_options){.chunk = chunk});
    OK(gander_model_load("tiny.gguf", &options, &c->model, &err));
    for (size_t i = 0; i < N_TOKENS; i++)
        c->tokens[i] = (int32_t)(i * 37 % 256);
    OK(gander_gradient_describe(c->model, "hook_embed", 0, N_TOKENS, &c->wrt, &err));
    c->wrt.data = c->gradient;
    c->options = (gander_vjp_options){
        sizeof c->options, .tokens = c->tokens, N_TOKENS, .metric = squares, c, &c->wrt, 1};
    return c;
}

static void close_case(Case *c)
{
    gander_model_free(c->model);
    free(c);
}

static void a_metric_gives_what_its_d_logits_give(void **unused)
{
    (void)unused;
    static const float zeros[N_FLOATS];
    for (size_t i = 0; i < sizeof architectures / sizeof *architectures; i++) {
        Case *c = open_case(architectures[i], 24);
        float from_metric[N_FLOATS];
        OK(gander_vjp(c->model, &c->options, &err));
        assert_int_equal(c->n_calls, N_TOKENS);
        assert_memory_not_equal(c->gradient, zeros, sizeof zeros);
        memcpy(from_metric, c->gradient, sizeof from_metric);
        c->options.metric = NULL;
        c->options.d_logits = c->logits[0];
        OK(gander_vjp(c->model, &c->options, &err));
        assert_memory_equal(c->gradient, from_metric, sizeof from_metric);
        close_case(c);
    }
}

static bool stop_halfway(void *user, const char *task, uint64_t done, uint64_t total)
{
    (void)user, (void)task;
    return done < total / 2;
}

static void calls_stop_when_asked_or_when_wrong(void **unused)
{
    (void)unused;
    Case *c = open_case("rwkv7", 24);
    gander_vjp_options options = c->options;
    c->stop_at = 30;
    assert_int_equal(gander_vjp(c->model, &options, NULL), GANDER_ERROR_CANCELLED);
    assert_int_equal(c->n_calls, 30);
    c->n_calls = c->stop_at = 0;
    options.progress.report = stop_halfway;
    assert_int_equal(gander_vjp(c->model, &options, NULL), GANDER_ERROR_CANCELLED);

    options = c->options;
    options.d_logits = c->logits[0];
    assert_int_equal(gander_vjp(c->model, &options, NULL), GANDER_ERROR_ARGUMENT);
    options = c->options;
    options.n_tokens--; /* The tensor no longer has the right shape. */
    assert_int_equal(gander_vjp(c->model, &options, NULL), GANDER_ERROR_ARGUMENT);
    c->tokens[3] = VOCABULARY;
    assert_int_equal(gander_vjp(c->model, &c->options, NULL), GANDER_ERROR_ARGUMENT);
    close_case(c);
}

static void any_allocation_may_fail(void **unused)
{
    (void)unused;
    Case *c = open_case("qwen35moe", 40);
    float expected[N_FLOATS];
    OK(gander_vjp(c->model, &c->options, &err));
    memcpy(expected, c->gradient, sizeof expected);
    for (long failing = 1, left = 0; left == 0; failing++) {
        c->n_calls = 0;
        allocations_until_failure = failing;
        gander_status status = gander_vjp(c->model, &c->options, NULL);
        left = allocations_until_failure;
        allocations_until_failure = 0;
        if (status == GANDER_OK)
            assert_memory_equal(c->gradient, expected, sizeof expected);
        else
            assert_true(status == GANDER_ERROR_MEMORY && left == 0 && c->n_calls == 0);
    }
    close_case(c);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_metric_gives_what_its_d_logits_give),
        cmocka_unit_test(calls_stop_when_asked_or_when_wrong),
        cmocka_unit_test(any_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, remove_scratch_folder);
}
