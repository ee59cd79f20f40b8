/* The sampler against a plain one that sorts, in double precision. */
#include "base/memory.h"
#include "gander/sampler.h"

#include <float.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

typedef struct Entry {
    float logit;
    int32_t id;
} Entry;

static void *checked(void *memory)
{
    if (!memory)
        abort();
    return memory;
}

/* Bell-shaped, and the same on every run. A `step` above 0 rounds them, so that many tie. */
static float *random_logits(size_t n, float spread, float step)
{
    float *logits = checked(mem_alloc(n, sizeof *logits));
    unsigned short state[3] = {1, 2, (unsigned short)n};
    for (size_t i = 0; i < n; i++) {
        double sum = -2;
        for (int term = 0; term < 4; term++)
            sum += erand48(state);
        logits[i] = (float)(sum * sqrt(3) * spread);
        if (step > 0)
            logits[i] = step * roundf(logits[i] / step);
    }
    return logits;
}

static int best_first(const void *left, const void *right)
{
    const Entry *a = left, *b = right;
    return a->logit != b->logit ? (a->logit < b->logit ? 1 : -1) : a->id - b->id;
}

/* The probability of each token, by id. */
static double *reference(const float *logits, size_t n, gander_sampling settings)
{
    Entry *sorted = checked(mem_alloc(n, sizeof *sorted));
    double *shares = checked(mem_alloc(n, sizeof *shares)), total = 0, kept = 0;
    for (size_t i = 0; i < n; i++)
        sorted[i] = (Entry){logits[i], (int32_t)i};
    qsort(sorted, n, sizeof *sorted, best_first);
    size_t k = settings.top_k > 0 ? min_size((size_t)settings.top_k, n) : n;
    for (size_t i = 0; i < k; i++) {
        shares[sorted[i].id] =
            exp((sorted[i].logit - sorted[0].logit) / (double)settings.temperature);
        total += shares[sorted[i].id];
    }
    for (size_t i = 0; i < k; i++) {
        double *share = &shares[sorted[i].id];
        if ((settings.top_p > 0 && kept >= settings.top_p * total) || *share < settings.min_p)
            *share = 0;
        kept += *share;
    }
    for (size_t i = 0; i < n; i++)
        shares[i] /= kept;
    free(sorted);
    return shares;
}

static gander_sampler *create(gander_sampling settings, size_t n)
{
    gander_sampler *sampler;
    settings.size = sizeof settings;
    assert_int_equal(gander_sampler_create(&settings, n, &sampler, NULL), GANDER_OK);
    return sampler;
}

static int32_t sample(gander_sampler *sampler, const float *logits)
{
    int32_t token = -1;
    assert_int_equal(gander_sample(sampler, logits, &token, NULL), GANDER_OK);
    return token;
}

static int32_t sample_once(gander_sampling settings, const float *logits, size_t n)
{
    gander_sampler *sampler = create(settings, n);
    int32_t token = sample(sampler, logits);
    gander_sampler_free(sampler);
    return token;
}

/* Each count is within five standard deviations, and a token that is cut never comes. */
static void check_frequencies(const float *logits, size_t n, gander_sampling settings, int n_draws)
{
    double *shares = reference(logits, n, settings);
    int *counts = checked(mem_alloc(n, sizeof *counts));
    gander_sampler *sampler = create(settings, n);
    for (int i = 0; i < n_draws; i++)
        counts[sample(sampler, logits)]++;
    for (size_t i = 0; i < n; i++) {
        double expected = shares[i] * n_draws;
        double slack = shares[i] > 0 ? 5 * sqrt(expected * (1 - shares[i])) + 2 : 0;
        if (fabs(counts[i] - expected) > slack)
            fail_msg("token %zu came %d times, not about %.1f", i, counts[i], expected);
    }
    gander_sampler_free(sampler);
    free(counts);
    free(shares);
}

static void frequencies_follow_the_reference(void **state)
{
    (void)state;
    static const gander_sampling cases[] = {
        {.temperature = 1},
        {.temperature = 0.4f},
        {.temperature = 3, .top_p = 1, .top_k = 1000},
        {.temperature = 1, .top_k = 7},
        {.temperature = 1.5f, .top_p = 0.6f},
        {.temperature = 2, .min_p = 0.2f},
        {.temperature = 2, .top_k = 30, .top_p = 0.7f, .min_p = 0.1f},
    };
    enum { N = 139 };
    float *logits = random_logits(N, 2, 0);
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        check_frequencies(logits, N, cases[i], 5000);
    free(logits);
}

/* Draws go by id. So with equal seeds, cutting gives the very tokens that banning the reference's
 * rejects does; and one token more or less at the edge shifts the draws. */
static void check_cut(const float *logits, size_t n, gander_sampling settings)
{
    double *shares = reference(logits, n, settings);
    float *survivors = checked(mem_alloc(n, sizeof *survivors));
    for (size_t i = 0; i < n; i++)
        survivors[i] = shares[i] > 0 ? logits[i] : -INFINITY;
    gander_sampler *cutting = create(settings, n);
    gander_sampler *banning =
        create((gander_sampling){.temperature = settings.temperature, .min_p = FLT_MIN}, n);
    for (int i = 0; i < 30; i++)
        assert_int_equal(sample(cutting, logits), sample(banning, survivors));
    gander_sampler_free(cutting);
    gander_sampler_free(banning);
    free(survivors);
    free(shares);
}

static void cuts_equal_the_reference(void **state)
{
    (void)state;
    static const gander_sampling cases[] = {
        {.temperature = 1, .top_k = 1},
        {.temperature = 5, .top_k = 3},
        {.temperature = 5, .top_k = 40},
        {.temperature = 9, .top_k = 900},
        {.temperature = 1, .top_p = 1e-6f},
        {.temperature = 1, .top_p = 0.31f},
        {.temperature = 0.7f, .top_p = 0.95f},
        {.temperature = 2, .min_p = 0.3f},
        {.temperature = 1, .min_p = 1},
        {.temperature = 3, .top_k = 50, .top_p = 0.57f},
        {.temperature = 1, .top_p = 0.8f, .min_p = 0.05f},
    };
    static const size_t sizes[] = {1, 2, 17, 127, 128, 129, 1000, 65536 + 5};
    for (size_t size = 0; size < COUNT_OF(sizes); size++)
        for (int ties = 0; ties <= 1; ties++) {
            float *logits = random_logits(sizes[size], 3, (float)ties);
            for (size_t i = 0; i < COUNT_OF(cases); i++)
                check_cut(logits, sizes[size], cases[i]);
            free(logits);
        }
}

static void ties_go_to_the_lowest_id(void **state)
{
    (void)state;
    enum { N = 1000 };
    float logits[N];
    for (size_t i = 0; i < N; i++)
        logits[i] = i < 300 ? -1 : i % 2 ? 0.0f : -0.0f;
    assert_int_equal(sample_once((gander_sampling){0}, logits, N), 300);
    check_frequencies(logits, N, (gander_sampling){.temperature = 1, .top_k = 3}, 300);
    check_frequencies(logits, N, (gander_sampling){.temperature = 1, .top_p = 0.005f}, 300);
}

static void extreme_values_are_sampled_soundly(void **state)
{
    (void)state;
    const float logits[] = {-INFINITY, 1e30f, -FLT_MAX, 2e30f, -INFINITY};
    for (int32_t k = 0; k <= 4; k += 4) {
        gander_sampling settings = {.temperature = FLT_TRUE_MIN, .top_k = k};
        assert_int_equal(sample_once(settings, logits, COUNT_OF(logits)), 3);
        settings.temperature = 1e35f;
        check_frequencies(logits, COUNT_OF(logits), settings, 300);
    }
}

static void penalties_follow_their_formula(void **state)
{
    (void)state;
    enum { N = 24 };
    const float presence = 0.7f, frequency = 0.3f, decays[] = {0, 1, 0.996f, 0.5f};
    float *logits = random_logits(N, 1, 0);
    for (size_t d = 0; d < COUNT_OF(decays); d++) {
        gander_sampling settings = {.presence_penalty = presence,
                                    .frequency_penalty = frequency,
                                    .penalty_decay = decays[d]};
        gander_sampler *sampler = create(settings, N);
        double counts[N] = {0}, seen[N] = {0}, scores[N];
        for (int step = 0; step < 300; step++) {
            size_t best = 0;
            for (size_t i = 0; i < N; i++) {
                scores[i] = logits[i] - seen[i] * presence - counts[i] * frequency;
                best = scores[i] > scores[best] ? i : best;
                counts[i] *= decays[d] > 0 ? decays[d] : 1;
            }
            assert_int_equal(sample(sampler, logits), best);
            counts[best] += 1;
            seen[best] = 1;
        }
        gander_sampler_free(sampler);
    }
    free(logits);
}

static void biases_are_copied_and_come_before_the_cuts(void **state)
{
    (void)state;
    const float logits[] = {9, 3, 0, 1};
    gander_logit_bias biases[] = {{0, -INFINITY}, {2, 2}, {2, 2}};
    gander_sampling settings = {.temperature = 1, .top_k = 1, .biases = biases, .n_biases = 3};
    gander_sampler *sampler = create(settings, COUNT_OF(logits));
    memset(biases, 0, sizeof biases);
    assert_int_equal(sample(sampler, logits), 2);
    gander_sampler_free(sampler);
}

static void a_draw_depends_on_its_seed_and_number_alone(void **state)
{
    (void)state;
    enum { N = 5000 };
    float *flat = random_logits(N, 0, 0), *other = random_logits(N, 5, 0);
    gander_sampler *a = create((gander_sampling){.temperature = 1, .seed = 7}, N);
    gander_sampler *b = create((gander_sampling){.temperature = 1, .seed = 7}, N);
    gander_sampler *c = create((gander_sampling){.temperature = 1, .seed = 8}, N);
    int n_shared = 0;
    for (int i = 0; i < 100; i++) {
        int32_t token = sample(a, flat);
        n_shared += token == sample(c, flat);
        if (i % 2 == 0)
            sample(b, other);
        else
            assert_int_equal(sample(b, flat), token);
    }
    assert_in_range(n_shared, 0, 2);
    gander_sampler_free(a);
    gander_sampler_free(b);
    gander_sampler_free(c);
    free(flat);
    free(other);
}

static void bad_logits_are_refused_and_not_counted(void **state)
{
    (void)state;
    gander_sampler *sampler = create((gander_sampling){.presence_penalty = 5}, 2);
    const struct {
        float logits[2];
        gander_status status;
        const char *cause;
    } cases[] = {{{1, NAN}, GANDER_ERROR_NOT_FINITE, "NaN"},
                 {{INFINITY, 1}, GANDER_ERROR_NOT_FINITE, "infinite"},
                 {{-INFINITY, -INFINITY}, GANDER_ERROR_ARGUMENT, "banned"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        int32_t token;
        gander_error err;
        assert_int_equal(gander_sample(sampler, cases[i].logits, &token, &err), cases[i].status);
        assert_non_null(strstr(err.message, cases[i].cause));
        assert_true(isnan(gander_logprob(cases[i].logits, 2, 0)));
    }
    assert_int_equal(sample(sampler, (const float[]){1, 0}), 0);
    gander_sampler_free(sampler);
}

static void bad_settings_are_named(void **state)
{
    (void)state;
    const struct {
        gander_sampling settings;
        const char *cause;
    } cases[] = {
        {{.temperature = -1}, "temperature is -1"},
        {{.temperature = NAN}, "temperature"},
        {{.temperature = INFINITY}, "temperature"},
        {{.top_k = -1}, "top-k"},
        {{.top_p = 1.5f}, "top-p"},
        {{.min_p = -0.1f}, "min-p"},
        {{.presence_penalty = NAN}, "presence"},
        {{.frequency_penalty = INFINITY}, "frequency"},
        {{.penalty_decay = 2}, "decay"},
        {{.dry_multiplier = -1}, "DRY multiplier"},
        {{.dry_last_n = -2}, "DRY"},
        {{.dry_breakers = (const char *[]){""}, .n_dry_breakers = 1}, "DRY breaker"},
        {{.xtc_probability = 2}, "XTC"},
        {{.n_biases = 1}, "NULL"},
        {{.biases = &(gander_logit_bias){10, 1}, .n_biases = 1}, "tokens 0 to 9"},
        {{.biases = &(gander_logit_bias){-1, 1}, .n_biases = 1}, "token -1"},
        {{.biases = &(gander_logit_bias){3, INFINITY}, .n_biases = 1}, "token 3"},
    };
    gander_sampler *sampler;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        gander_sampling settings = cases[i].settings;
        settings.size = sizeof settings;
        gander_error err;
        assert_int_equal(gander_sampler_create(&settings, 10, &sampler, &err),
                         GANDER_ERROR_ARGUMENT);
        assert_null(sampler);
        assert_non_null(strstr(err.message, cases[i].cause));
    }
    assert_int_equal(gander_sampler_create(NULL, 0, &sampler, NULL), GANDER_ERROR_ARGUMENT);
    assert_int_equal(gander_sampler_create(&(gander_sampling){0}, 10, &sampler, NULL),
                     GANDER_ERROR_ARGUMENT);
}

/* DRY's choice, by comparing the end of the window with every earlier place in it. */
static int32_t likeliest_after_dry(const float *logits, int32_t n, const int32_t *text, int length,
                                   gander_sampling s)
{
    int first = length > s.dry_last_n ? length - s.dry_last_n : 0;
    int32_t best = 0;
    float best_score = -INFINITY;
    for (int32_t token = 0; token < n; token++) {
        double penalty = 0;
        for (int at = first + 1; at < length; at++) {
            int run = 0;
            while (at - run > first && text[at - run - 1] == text[length - run - 1])
                run++;
            if (text[at] == token && run >= s.dry_allowed_length)
                penalty =
                    fmax(penalty, s.dry_multiplier * pow(s.dry_base, run - s.dry_allowed_length));
        }
        if (logits[token] - (float)penalty > best_score) {
            best_score = logits[token] - (float)penalty;
            best = token;
        }
    }
    return best;
}

static void dry_follows_its_formula(void **state)
{
    (void)state;
    enum { N = 4, PROMPT = 7, LENGTH = 300 };
    const float logits[N] = {3, 2.2f, 1.3f, 0};
    for (int32_t window = 3; window < 1000; window *= 3) {
        gander_sampling settings = {.dry_multiplier = 0.8f,
                                    .dry_base = 1.75f,
                                    .dry_allowed_length = window % 4,
                                    .dry_last_n = window};
        int32_t text[LENGTH] = {0, 0, 1, 0, 0, 1, 0};
        gander_sampler *sampler = create(settings, N);
        gander_sampler_add_prompt(sampler, text, PROMPT);
        for (int i = PROMPT; i < LENGTH; i++) {
            text[i] = sample(sampler, logits);
            assert_int_equal(text[i], likeliest_after_dry(logits, N, text, i, settings));
        }
        gander_sampler_free(sampler);
    }
}

static void xtc_keeps_the_last_of_the_top_choices(void **state)
{
    (void)state;
    enum { N = 4, DRAWS = 4000 };
    const float logits[N] = {logf(0.05f), logf(0.5f), logf(0.15f), logf(0.3f)};
    gander_sampling settings = {.xtc_probability = 1, .xtc_threshold = 0.1f};
    assert_int_equal(sample_once(settings, logits, N), 2);
    settings.top_k = 2;
    assert_int_equal(sample_once(settings, logits, N), 3);
    settings.xtc_threshold = 0.45f;
    assert_int_equal(sample_once(settings, logits, N), 1);
    settings = (gander_sampling){.temperature = 1, .xtc_probability = 0.5f, .xtc_threshold = 0.1f};
    gander_sampler *sampler = create(settings, N);
    int counts[N] = {0};
    for (int i = 0; i < DRAWS; i++)
        counts[sample(sampler, logits)]++;
    const double shares[N] = {(0.05 + 0.25) / 2, 0.5 / 2, (0.15 + 0.75) / 2, 0.3 / 2};
    for (size_t i = 0; i < N; i++)
        assert_true(fabs(counts[i] - shares[i] * DRAWS) < 5 * sqrt(shares[i] * DRAWS));
    gander_sampler_free(sampler);
}

static void logprobs_equal_a_log_softmax(void **state)
{
    (void)state;
    static const int32_t sizes[] = {1, 15, 129, 50000};
    for (size_t size = 0; size < COUNT_OF(sizes); size++) {
        int32_t n = sizes[size];
        float *logits = random_logits(n, 8, 0);
        double *shares = reference(logits, n, (gander_sampling){.temperature = 1});
        for (int32_t token = 0; token < n; token += 1 + n / 50) {
            double want = log(shares[token]);
            assert_true(fabs(gander_logprob(logits, n, token) - want) < 5e-7 * (1 - want));
        }
        assert_true(isnan(gander_logprob(logits, n, n)) && isnan(gander_logprob(logits, n, -1)));
        free(shares);
        free(logits);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(frequencies_follow_the_reference),
        cmocka_unit_test(cuts_equal_the_reference),
        cmocka_unit_test(ties_go_to_the_lowest_id),
        cmocka_unit_test(extreme_values_are_sampled_soundly),
        cmocka_unit_test(penalties_follow_their_formula),
        cmocka_unit_test(biases_are_copied_and_come_before_the_cuts),
        cmocka_unit_test(a_draw_depends_on_its_seed_and_number_alone),
        cmocka_unit_test(bad_logits_are_refused_and_not_counted),
        cmocka_unit_test(bad_settings_are_named),
        cmocka_unit_test(dry_follows_its_formula),
        cmocka_unit_test(xtc_keeps_the_last_of_the_top_choices),
        cmocka_unit_test(logprobs_equal_a_log_softmax),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
