/* test_decoding GPU: sampling on the device, and the counts that stand in for speed. */
#include "pair.h"

enum { REPLY = 24 };

static const char *gpu;
static Dummy rwkv7 = RWKV7_DUMMY;

static gander_generator *start_reply(const Side *s, const gander_sampling *sampling)
{
    gander_generate_options options = {sizeof options, .sampling = sampling, .ignore_eos = true,
                                       .logprobs = true};
    gander_generator *generator;
    gander_state_reset(s->state);
    feed(s, 3, 0);
    OK(gander_generator_create(s->runner, s->state, &options, &generator, &err));
    return generator;
}

static const gander_piece *next_piece(gander_generator *generator)
{
    const gander_piece *piece;
    OK(gander_generate(generator, &piece, &err));
    return piece;
}

/* The host's sampler gets the same logits, fetched afterwards. */
static void test_the_device_draws_as_the_host_would(void **unused)
{
    (void)unused;
    static const gander_logit_bias biases[] = {{7, 3}, {7, 1}, {8, -INFINITY}, {300, 4}};
    const gander_sampling settings[] = {
        {.temperature = 0},
        {.temperature = 1, .seed = 1},
        {.temperature = 0.7f, .top_k = 5, .seed = 2},
        {.temperature = 1.5f, .top_p = 0.6f, .seed = 3},
        {.temperature = 1, .min_p = 0.2f, .seed = 4, .biases = biases, .n_biases = 4},
        {.temperature = 2, .top_k = 40, .top_p = 0.9f, .min_p = 0.4f, .seed = 5},
        {.presence_penalty = -2, .frequency_penalty = 1.5f, .penalty_decay = 0.8f},
        {.temperature = 1, .top_p = 0.5f, .presence_penalty = 2, .biases = biases, .n_biases = 4},
    };
    Side s = open_side(&rwkv7, (gander_model_options){.device = gpu});
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++) {
        gander_sampling sampling = settings[i];
        sampling.size = sizeof sampling;
        gander_sampler *host;
        OK(gander_sampler_create(&sampling, VOCABULARY, &host, &err));
        gander_generator *generator = start_reply(&s, &sampling);
        for (size_t n = 0; n < REPLY; n++) {
            uint64_t before = counts_of(&s).bytes_from_device;
            const gander_piece *piece = next_piece(generator);
            assert_true(n == 0 || counts_of(&s).bytes_from_device - before < VOCABULARY);
            const float *logits = gander_state_logits(s.state);
            int32_t token;
            OK(gander_sample(host, logits, &token, &err));
            assert_int_equal(piece->token, token);
            assert_float_equal(piece->logprob, gander_logprob(logits, VOCABULARY, token), 1e-4);
        }
        gander_generator_free(generator);
        gander_sampler_free(host);
    }
    close_side(&s);
}

/* Between feeding a reply's token and asking for the next, the caller may feed more. */
static void test_a_draw_from_older_logits_is_dropped(void **unused)
{
    (void)unused;
    Side s = open_side(&rwkv7, (gander_model_options){.device = gpu});
    gander_generator *generator = start_reply(&s, &(gander_sampling){sizeof(gander_sampling)});
    gander_error why;
    assert_int_equal(gander_generators_feed(&generator, 1, &why), GANDER_ERROR_ARGUMENT);
    next_piece(generator);
    OK(gander_generators_feed(&generator, 1, &err));
    feed(&s, 1, 5);
    const gander_piece *piece = next_piece(generator);
    const float *logits = gander_state_logits(s.state);
    for (size_t i = 0; i < VOCABULARY; i++)
        assert_true(logits[i] <= logits[piece->token]);
    gander_generator_free(generator);
    close_side(&s);
}

static bool spoil(void *user, const gander_activation *activation)
{
    (void)user;
    ((float *)activation->tensor.data)[17] = NAN;
    return true;
}

static void test_a_nan_is_refused_as_on_the_host(void **unused)
{
    (void)unused;
    Side s = open_side(&rwkv7, (gander_model_options){.device = gpu});
    gander_generator *generator = start_reply(&s, NULL);
    next_piece(generator);
    OK(gander_hook_add(s.runner, "hook_unembed", spoil, NULL, &err));
    const gander_piece *piece;
    gander_error why;
    assert_int_equal(gander_generate(generator, &piece, &why), GANDER_ERROR_NOT_FINITE);
    assert_non_null(strstr(why.message, "NaN"));
    gander_generator_free(generator);
    close_side(&s);
}

/* With the model's own settings, which have penalties. */
static void test_a_token_is_one_replayed_submit(void **unused)
{
    (void)unused;
    Side s = open_side(&rwkv7, (gander_model_options){.device = gpu});
    gander_generator *generator = start_reply(&s, NULL);
    next_piece(generator);
    next_piece(generator);
    for (size_t n = 0; n < REPLY; n++) {
        gander_counts before = counts_of(&s);
        next_piece(generator);
        gander_counts after = counts_of(&s);
        assert_in_range(after.dispatches - before.dispatches, 1,
                        8 * gander_model_describe(s.model)->layers);
        assert_int_equal(after.submits - before.submits, 1);
        assert_int_equal(after.recordings, before.recordings);
        assert_int_equal(after.allocations, before.allocations);
        assert_in_range(after.bytes_to_device + after.bytes_from_device - before.bytes_to_device -
                            before.bytes_from_device,
                        1, 999);
    }
    gander_generator_free(generator);
    close_side(&s);
}

static void test_the_state_crosses_once(void **unused)
{
    (void)unused;
    Side s = open_side(&rwkv7, (gander_model_options){.prefill_device = gpu, .chunk = 4});
    uint64_t state_bytes = gander_model_describe(s.model)->state_bytes;
    gander_counts loaded = counts_of(&s);
    feed(&s, 14, 0);
    assert_int_equal(counts_of(&s).bytes_from_device, 0);
    for (size_t n = 0; n < 4; n++)
        feed(&s, 1, 0);
    assert_int_equal(counts_of(&s).bytes_from_device, state_bytes);
    assert_true(counts_of(&s).bytes_to_device - loaded.bytes_to_device < state_bytes / 16);
    close_side(&s);
}

static bool only_look(void *user, const gander_activation *activation)
{
    (void)user, (void)activation;
    return true;
}

static void test_looking_changes_nothing(void **unused)
{
    (void)unused;
    gander_model_options options = {.device = gpu};
    Pair p = {open_side(&rwkv7, options), open_side(&rwkv7, options)};
    OK(gander_hook_add(p.gpu.runner, "*", only_look, NULL, &err));
    for (size_t count = 10; count > 0; count /= 3) {
        feed_both(&p, count, 0);
        assert_memory_equal(gander_state_logits(p.gpu.state), gander_state_logits(p.cpu.state),
                            VOCABULARY * sizeof(float));
    }
    close_pair(&p);
}

int main(int argc, char **argv)
{
    if (argc != 2)
        return puts("usage: test_decoding GPU") < 0 ? 1 : 2;
    gpu = argv[1];
    make_dummy(&rwkv7);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_device_draws_as_the_host_would),
        cmocka_unit_test(test_a_draw_from_older_logits_is_dropped),
        cmocka_unit_test(test_a_nan_is_refused_as_on_the_host),
        cmocka_unit_test(test_a_token_is_one_replayed_submit),
        cmocka_unit_test(test_the_state_crosses_once),
        cmocka_unit_test(test_looking_changes_nothing),
    };
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    unlink(rwkv7.path);
    return failed;
}
