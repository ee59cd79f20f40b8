/* Sampling in a few linear passes, with no sort.
 *
 * Top-k, top-p and min-p all keep the best tokens, so each comes down to a cut: the rank of the
 * worst token that it keeps. The highest score of each block of tokens is noted, so that blocks
 * wholly below a cut are never read again. */
#include "generate/sampler.h"
#include "backend/device.h"
#include "base/machine.h"
#include "base/memory.h"
#include "base/random.h"
#include "generate/dry.h"

#include <float.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* ---- From scores to probabilities ----
 *
 * The compiler vectorises these loops. */

enum {
    LANES = 16,  /* Independent accumulators: the compiler may vectorise them, but not reorder. */
    BLOCK = 128, /* Tokens that are skipped or summed together. */
};

/* Tokens less likely than exp(this) times the likeliest are never drawn. A million of them hold
 * under 1e-11 of the probability, far less than the rounding of one logit moves. */
static const float NEGLIGIBLE = -40;

static inline size_t block_length(size_t n, size_t start)
{
    return min_size(BLOCK, n - start);
}

static inline float higher(float a, float b)
{
    return a > b ? a : b;
}

static inline float highest(const float *values, size_t n)
{
    float lanes[LANES], result = -INFINITY;
    for (size_t lane = 0; lane < LANES; lane++)
        lanes[lane] = -INFINITY;
    for (size_t i = 0; i + LANES <= n; i += LANES)
#pragma GCC unroll 1 /* Unrolled, GCC would not vectorise it. */
        for (size_t lane = 0; lane < LANES; lane++)
            lanes[lane] = higher(lanes[lane], values[i + lane]);
    for (size_t i = n - n % LANES; i < n; i++)
        result = higher(result, values[i]);
    for (size_t lane = 0; lane < LANES; lane++)
        result = higher(result, lanes[lane]);
    return result;
}

/* Sums one block at most, as longer sums need double. */
static inline float block_sum(const float *values, size_t n)
{
    float lanes[LANES] = {0}, sum = 0;
    for (size_t i = 0; i + LANES <= n; i += LANES)
        for (size_t lane = 0; lane < LANES; lane++)
            lanes[lane] += values[i + lane];
    for (size_t i = n - n % LANES; i < n; i++)
        sum += values[i];
    for (size_t lane = 0; lane < LANES; lane++)
        sum += lanes[lane];
    return sum;
}

static inline bool has_nan_or_infinity(const float *values, size_t n)
{
    int found = 0;
    for (size_t i = 0; i < n; i++)
        found |= !(values[i] < INFINITY);
    return found;
}

/* exp(x) for x <= 0 with a relative error under 3e-6, or 0 where negligible. Unlike expf() it
 * vectorises, and gives the same bits with every C library. */
static inline float exp_or_zero(float x)
{
    const float rounder = 0x1.8p23f + 127; /* Leaves an exponent field in a sum's low bits. */
    float power = x * 1.44269504f, shifted = power + rounder, f = power - (shifted - rounder);
    uint32_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    bits <<= 23;
    float whole_power;
    memcpy(&whole_power, &bits, sizeof whole_power);
    /* Taylor's series of 2^f, for f from -1/2 to 1/2. */
    float high = 9.6181291e-3f + f * (1.3333558e-3f + f * 1.5403530e-4f);
    float series = 1 + f * (0.69314718f + f * (0.24022651f + f * (5.5504109e-2f + f * high)));
    return x >= NEGLIGIBLE ? whole_power * series : 0;
}

/* Sets weights in proportion to probability, with 1 for the `best` score. Returns their sum. */
static inline double exponentiate(float *weights, const float *scores, size_t n, float best,
                                  float temperature)
{
    float scale = fminf(1 / temperature, FLT_MAX);
    double total = 0;
    for (size_t start = 0; start < n; start += BLOCK) {
        size_t length = block_length(n, start);
        for (size_t i = start; i < start + length; i++)
            weights[i] = exp_or_zero((scores[i] - best) * scale);
        total += block_sum(weights + start, length);
    }
    return total;
}

/* Where the running sum of `weights` passes `target`, or the last weight that is not 0 if rounding
 * keeps it short. */
static inline size_t find_share(const float *weights, size_t n, double target)
{
    size_t start = 0;
    for (; start + BLOCK < n; start += BLOCK) {
        float sum = block_sum(weights + start, BLOCK);
        if (target < sum)
            break;
        target -= sum;
    }
    size_t i = start;
    for (size_t last = start + block_length(n, start) - 1; i < last && target >= weights[i]; i++)
        target -= weights[i];
    while (i > 0 && weights[i] == 0)
        i--;
    return i;
}

/* ---- Ranks ----
 *
 * Tokens rank by score, and then by lowest id. A radix search finds a cut in that order. */

/* A score in the high half and the inverted id in the low, so that a better token is greater. */
typedef uint64_t Rank;

/* The tokens that are still in the running. A weight is an unnormalised probability. */
typedef struct Candidates {
    int32_t *ids;
    float *scores, *weights;
    size_t count;
} Candidates;

static inline Rank rank_of(float score, int32_t id)
{
    uint32_t bits;
    memcpy(&bits, &score, sizeof bits);
    bits ^= -(bits >> 31) | 0x80000000u; /* Now they order as the floats do. */
    return (Rank)bits << 32 | ~(uint32_t)id;
}

enum { RADIX_BITS = 10 };

static size_t digit_of(const Candidates *c, size_t i, int shift)
{
    return rank_of(c->scores[i], c->ids[i]) >> shift & ((1 << RADIX_BITS) - 1);
}

/* Adds the weights from the best token down, and returns the rank at which they reach `target`. If
 * they never do, it returns the rank of the last token with any weight. It overwrites the
 * candidates. */
static Rank cut_at_total(Candidates *c, double target)
{
    for (int shift = 64; c->count > 1;) {
        shift = shift > RADIX_BITS ? shift - RADIX_BITS : 0;
        double totals[1 << RADIX_BITS] = {0}, above = 0, passed = 0;
        for (size_t i = 0; i < c->count; i++)
            totals[digit_of(c, i, shift)] += c->weights[i];
        size_t found = 0, count = 0;
        for (size_t digit = COUNT_OF(totals); digit-- > 0 && passed < target;)
            if (totals[digit] > 0) {
                found = digit;
                above = passed;
                passed += totals[digit];
            }
        target -= above;
        for (size_t i = 0; i < c->count; i++)
            if (digit_of(c, i, shift) == found) {
                c->ids[count] = c->ids[i];
                c->scores[count] = c->scores[i];
                c->weights[count++] = c->weights[i];
            }
        c->count = count;
    }
    return rank_of(c->scores[0], c->ids[0]);
}

/* Returns the rank of the last of the best `count` tokens. */
static Rank cut_at_count(Candidates *c, size_t count)
{
    for (size_t i = 0; i < c->count; i++)
        c->weights[i] = 1;
    return cut_at_total(c, (double)count);
}

/* ---- Settings ---- */

static void fill_in(float *setting, float fallback)
{
    if (isnan(*setting))
        *setting = fallback;
}

void gander_sampling_resolve(const gander_model *model, gander_sampling *sampling)
{
    gander_sampling s = {0}, own = {sizeof own};
    memcpy(&s, sampling, min_size(sampling->size, sizeof s));
    gander_model_sampling(model, &own);
    if (s.temperature == 0) /* With penalties, greedy decoding would miss the likeliest token. */
        own.repetition_penalty = own.presence_penalty = own.frequency_penalty = 0;
    /* To the sampler, a top_p of 0 means that it is off. */
    s.top_k = s.top_p == 0 ? 1 : s.top_k < 0 ? own.top_k : s.top_k;
    fill_in(&s.temperature, own.temperature);
    fill_in(&s.top_p, own.top_p);
    fill_in(&s.min_p, own.min_p);
    fill_in(&s.repetition_penalty, own.repetition_penalty);
    fill_in(&s.presence_penalty, own.presence_penalty);
    fill_in(&s.frequency_penalty, own.frequency_penalty);
    fill_in(&s.penalty_decay, own.penalty_decay);
    fill_in(&s.dry_multiplier, own.dry_multiplier);
    fill_in(&s.dry_base, own.dry_base);
    if (s.dry_allowed_length < 0)
        s.dry_allowed_length = own.dry_allowed_length;
    fill_in(&s.xtc_probability, own.xtc_probability);
    fill_in(&s.xtc_threshold, own.xtc_threshold);
    options_write(sampling, &s, sizeof s);
}

static gander_status check_biases(const gander_sampling *settings, size_t n_logits,
                                  gander_error *err)
{
    if (settings->n_biases > 0 && !settings->biases)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "n_biases is %zu, but biases is NULL",
                    settings->n_biases);
    for (size_t i = 0; i < settings->n_biases; i++) {
        gander_logit_bias bias = settings->biases[i];
        if (bias.token < 0 || (size_t)bias.token >= n_logits)
            return FAIL(err, GANDER_ERROR_ARGUMENT,
                        "a logit bias names token %d, but the model has tokens 0 to %zu",
                        bias.token, n_logits - 1);
        if (has_nan_or_infinity(&bias.bias, 1))
            return FAIL(err, GANDER_ERROR_ARGUMENT,
                        "the logit bias of token %d is %g; give a finite number, or -inf to ban it",
                        bias.token, bias.bias);
    }
    return GANDER_OK;
}

static gander_status sampling_check(const gander_sampling *settings, size_t n_logits,
                                    gander_error *err)
{
    if (n_logits == 0 || n_logits > INT32_MAX)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "a sampler needs from 1 to %d logits, not %zu",
                    INT32_MAX, n_logits);
    const struct {
        const char *name;
        double value, least, most;
        const char *wanted;
    } ranges[] = {
        {"temperature", settings->temperature, 0, FLT_MAX, "a finite number, 0 or more"},
        {"top-k", settings->top_k, 0, INT32_MAX, "0 or more"},
        {"top-p", settings->top_p, 0, 1, "a number from 0 to 1"},
        {"min-p", settings->min_p, 0, 1, "a number from 0 to 1"},
        {"the repetition penalty", settings->repetition_penalty, 0, FLT_MAX,
         "a finite number, 0 or more"},
        {"the presence penalty", settings->presence_penalty, -FLT_MAX, FLT_MAX, "a finite number"},
        {"the frequency penalty", settings->frequency_penalty, -FLT_MAX, FLT_MAX,
         "a finite number"},
        {"the penalty decay", settings->penalty_decay, 0, 1, "a number from 0 to 1"},
        {"the DRY multiplier", settings->dry_multiplier, 0, FLT_MAX, "a finite number, 0 or more"},
        {"the DRY base", settings->dry_base, 0, FLT_MAX, "a finite number, 0 or more"},
        {"DRY's allowed length", settings->dry_allowed_length, 0, INT32_MAX, "0 or more"},
        {"DRY's number of tokens", settings->dry_last_n, -1, INT32_MAX, "-1 or more"},
        {"the XTC probability", settings->xtc_probability, 0, 1, "a number from 0 to 1"},
        {"the XTC threshold", settings->xtc_threshold, 0, 1, "a number from 0 to 1"},
    };
    for (size_t i = 0; i < COUNT_OF(ranges); i++)
        if (!(ranges[i].value >= ranges[i].least && ranges[i].value <= ranges[i].most))
            return FAIL(err, GANDER_ERROR_ARGUMENT, "%s is %g; give %s", ranges[i].name,
                        ranges[i].value, ranges[i].wanted);
    return check_biases(settings, n_logits, err);
}

/* ---- The sampler ---- */

typedef struct Seen {
    int32_t token;
    float count;
} Seen;

struct gander_sampler {
    /* This comes first, so that a pointer to it is also one to the sampler. */
    DeviceSampler on_device;
    gander_sampling settings;
    size_t n_logits;
    uint64_t n_draws;
    Seen *seen;
    size_t n_seen;
    uint8_t *repeats; /* [n_logits]: which tokens the text has. NULL with no repetition penalty. */
    float *scores;    /* [n_logits], after biases and penalties. */
    float *peaks;     /* The highest score in each block. */
    float best;       /* The highest of all. */
    Candidates kept;
    Dry *dry; /* NULL if it is off. */
    bool is_greedy;
    Arena memory;
};

static Rank stricter(Rank a, Rank b)
{
    return a > b ? a : b;
}

/* The cut that keeps the tokens whose weight is at least exp(log_weight). */
static Rank cut_at_weight(const gander_sampler *s, double log_weight)
{
    double score = s->best + s->settings.temperature * log_weight;
    return rank_of((float)fmax(score, -FLT_MAX), INT32_MAX);
}

/* Makes the tokens of rank `cut` and above the candidates, in the order of their ids. */
static void keep_from(gander_sampler *s, Rank cut)
{
    Candidates *kept = &s->kept;
    size_t count = 0;
    for (size_t start = 0; start < s->n_logits; start += BLOCK) {
        if (rank_of(s->peaks[start / BLOCK], (int32_t)start) < cut)
            continue;
        for (size_t i = start, end = start + block_length(s->n_logits, start); i < end; i++) {
            kept->ids[count] = (int32_t)i; /* Always written, as a branch would be mispredicted. */
            count += rank_of(s->scores[i], (int32_t)i) >= cut;
        }
    }
    for (size_t i = 0; i < count; i++)
        kept->scores[i] = s->scores[kept->ids[i]];
    kept->count = count;
}

static double exponentiate_kept(gander_sampler *s)
{
    return exponentiate(s->kept.weights, s->kept.scores, s->kept.count, s->best,
                        s->settings.temperature);
}

static Rank cut_top_k(gander_sampler *s, Rank cut)
{
    /* The k best blocks hold k tokens at least as good as the last of their peaks. */
    size_t k = (size_t)s->settings.top_k, n_blocks = divide_up(s->n_logits, BLOCK);
    if (k <= n_blocks) {
        for (size_t block = 0; block < n_blocks; block++) {
            s->kept.ids[block] = (int32_t)(block * BLOCK + BLOCK - 1);
            s->kept.scores[block] = s->peaks[block];
        }
        s->kept.count = n_blocks;
        cut = stricter(cut, cut_at_count(&s->kept, k));
    }
    keep_from(s, cut);
    return cut_at_count(&s->kept, k);
}

static double exponentiate_all(gander_sampler *s)
{
    return exponentiate(s->kept.weights, s->scores, s->n_logits, s->best, s->settings.temperature);
}

static Rank cut_top_p(gander_sampler *s, Rank cut)
{
    double p = s->settings.top_p;
    if (s->settings.top_k > 0) { /* Top-p then applies to the tokens that top-k has kept. */
        keep_from(s, cut);
        return cut_at_total(&s->kept, p * exponentiate_kept(s));
    }
    /* Tokens lighter than this cannot add up to the share 1 - p, so none of them is kept. */
    double total = exponentiate_all(s), lightest = 0.99 * (1 - p) * total / (double)s->n_logits;
    keep_from(s, stricter(cut, cut_at_weight(s, log(lightest))));
    exponentiate_kept(s);
    return cut_at_total(&s->kept, p * total);
}

/* From 0 up to 1. The seed is scrambled first, so that neighbouring seeds share no draws. */
static double nth_uniform(uint64_t seed, uint64_t n)
{
    return (double)(nth_random(scramble(seed), n) >> 11) * 0x1p-53;
}

static int32_t likeliest(const gander_sampler *s)
{
    size_t i = 0;
    while (s->peaks[i / BLOCK] < s->best)
        i += BLOCK;
    while (s->scores[i] < s->best)
        i++;
    return (int32_t)i;
}

/* XTC ("exclude top choices"): of the candidates that reach the threshold, only the worst stays.
 * Returns that one, which is now the best. */
static int32_t exclude_top_choices(gander_sampler *s)
{
    Candidates *kept = &s->kept;
    double least = s->settings.xtc_threshold *
                   exponentiate(kept->weights, kept->scores, kept->count, s->best, 1);
    int32_t last = likeliest(s);
    for (size_t i = 0; i < kept->count; i++)
        if (kept->weights[i] >= least &&
            rank_of(kept->scores[i], kept->ids[i]) < rank_of(s->scores[last], last))
            last = kept->ids[i];
    for (size_t i = 0; i < kept->count; i++)
        if (rank_of(kept->scores[i], kept->ids[i]) > rank_of(s->scores[last], last))
            kept->scores[i] = -INFINITY;
    s->best = s->scores[last];
    return last;
}

static int32_t draw(gander_sampler *s, uint64_t attempt)
{
    const gander_sampling *settings = &s->settings;
    /* When a grammar rejects a token, the next attempt takes a number that no later token uses. So
     * does XTC. */
    uint64_t n = s->n_draws + (attempt << 40);
    double uniform = nth_uniform(settings->seed, n);
    bool excludes =
        nth_uniform(settings->seed, n + (UINT64_C(1) << 39)) < settings->xtc_probability;
    if (s->is_greedy && !excludes)
        return likeliest(s);
    if (settings->top_k == 0 && settings->top_p == 0 && settings->min_p == 0 && !excludes)
        return (int32_t)find_share(s->kept.weights, s->n_logits, uniform * exponentiate_all(s));
    /* XTC weighs at temperature 1, where more tokens count than at a lower one. */
    Rank cut = cut_at_weight(s, NEGLIGIBLE / (excludes ? fmin(settings->temperature, 1) : 1));
    if (settings->top_k > 0)
        cut = cut_top_k(s, cut);
    if (settings->top_p > 0)
        cut = cut_top_p(s, cut);
    if (settings->min_p > 0)
        cut = stricter(cut, cut_at_weight(s, log((double)settings->min_p)));
    keep_from(s, cut);
    if (excludes) {
        int32_t best = exclude_top_choices(s);
        if (s->is_greedy)
            return best;
    }
    double total = exponentiate_kept(s);
    return s->kept.ids[find_share(s->kept.weights, s->kept.count, uniform * total)];
}

/* It takes bytes, since GCC does not vectorise over bool. */
static void ban_others(float *restrict scores, const uint8_t *restrict allowed, size_t n)
{
    for (size_t i = 0; i < n; i++)
        scores[i] = allowed[i] ? scores[i] : -INFINITY;
}

static void penalize_repeats(float *restrict scores, const uint8_t *restrict repeats, size_t n,
                             float penalty)
{
    for (size_t i = 0; i < n; i++) {
        float lowered = scores[i] < 0 ? scores[i] * penalty : scores[i] / penalty;
        scores[i] = repeats[i] ? lowered : scores[i];
    }
}

gander_status check_logits(const float *logits, size_t n_logits, gander_error *err)
{
    if (has_nan_or_infinity(logits, n_logits))
        return FAIL(err, GANDER_ERROR_NOT_FINITE,
                    "a logit is NaN or infinite; check the weights and any hooks, or try "
                    "--precision exact");
    return GANDER_OK;
}

static gander_status score_tokens(gander_sampler *s, const float *logits, const bool *allowed,
                                  gander_error *err)
{
    const gander_sampling *settings = &s->settings;
    for (size_t i = 0; i < s->n_logits; i++)
        s->scores[i] = logits[i] + 0.0f; /* Turns -0 into 0, so that the two rank alike. */
    for (size_t i = 0; i < settings->n_biases; i++)
        s->scores[settings->biases[i].token] += settings->biases[i].bias;
    if (s->repeats)
        penalize_repeats(s->scores, s->repeats, s->n_logits, settings->repetition_penalty);
    for (size_t i = 0; i < s->n_seen; i++)
        s->scores[s->seen[i].token] -=
            settings->presence_penalty + s->seen[i].count * settings->frequency_penalty;
    if (s->dry)
        dry_penalize(s->dry, s->scores);
    if (has_nan_or_infinity(s->scores, s->n_logits)) {
        TRY(check_logits(logits, s->n_logits, err));
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "the penalties or biases make a logit infinite; choose milder ones");
    }
    if (allowed)
        ban_others(s->scores, (const uint8_t *)allowed, s->n_logits);
    for (size_t start = 0; start < s->n_logits; start += BLOCK)
        s->peaks[start / BLOCK] = highest(s->scores + start, block_length(s->n_logits, start));
    s->best = highest(s->peaks, divide_up(s->n_logits, BLOCK));
    if (s->best == -INFINITY)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "every token is banned; allow at least one");
    return GANDER_OK;
}

static void count_token(gander_sampler *s, int32_t token)
{
    size_t place = s->n_seen;
    for (size_t i = 0; i < s->n_seen; i++) {
        float count = s->seen[i].count * s->settings.penalty_decay;
        s->seen[i].count = count > 1e-20f ? count : 0; /* Subnormal numbers are slow. */
        if (s->seen[i].token == token)
            place = i;
    }
    if (place == s->n_seen)
        s->seen[s->n_seen++] = (Seen){token};
    s->seen[place].count += 1;
}

gander_status sampler_propose(gander_sampler *sampler, const float *logits, const bool *allowed,
                              uint64_t attempt, int32_t *token, gander_error *err)
{
    TRY(score_tokens(sampler, logits, allowed, err));
    *token = draw(sampler, attempt);
    return GANDER_OK;
}

void gander_sampler_add_prompt(gander_sampler *sampler, const int32_t *tokens, size_t n_tokens)
{
    for (size_t i = 0; sampler->repeats && i < n_tokens; i++)
        if (tokens[i] >= 0 && (size_t)tokens[i] < sampler->n_logits)
            sampler->repeats[tokens[i]] = true;
    if (sampler->dry)
        dry_add(sampler->dry, tokens, n_tokens);
}

void sampler_accept(gander_sampler *sampler, int32_t token)
{
    if (sampler->repeats)
        sampler->repeats[token] = true;
    if (sampler->dry)
        dry_add(sampler->dry, &token, 1);
    count_token(sampler, token);
    sampler->n_draws++;
    sampler->on_device.last_accepted = token;
}

static const float *dense_table(DeviceSampler *own, bool counts)
{
    gander_sampler *s = (gander_sampler *)own;
    for (size_t i = 0; i < s->n_logits; i++)
        s->scores[i] = counts ? -1 : 0;
    for (size_t i = 0; counts && i < s->n_seen; i++)
        s->scores[s->seen[i].token] = s->seen[i].count;
    for (size_t i = 0; !counts && i < s->settings.n_biases; i++)
        s->scores[s->settings.biases[i].token] += s->settings.biases[i].bias;
    return s->scores;
}

DeviceSampler *sampler_for_device(gander_sampler *sampler)
{
    if (sampler->repeats || sampler->dry || sampler->settings.xtc_probability > 0)
        return NULL;
    DeviceSampler *own = &sampler->on_device;
    own->settings = &sampler->settings;
    own->dense_table = dense_table;
    own->uniform = fminf((float)nth_uniform(own->settings->seed, sampler->n_draws), 1 - 0x1p-24f);
    own->n_accepted = sampler->n_draws;
    own->token = -1;
    return own;
}

gander_status gander_sample(gander_sampler *sampler, const float *logits, int32_t *token,
                            gander_error *err)
{
    TRY(sampler_propose(sampler, logits, NULL, 0, token, err));
    sampler_accept(sampler, *token);
    return GANDER_OK;
}

float gander_logprob(const float *logits, size_t n_logits, int32_t token)
{
    if (token < 0 || (size_t)token >= n_logits || has_nan_or_infinity(logits, n_logits))
        return NAN;
    float best = highest(logits, n_logits), weights[BLOCK];
    double total = 0;
    for (size_t start = 0; start < n_logits; start += BLOCK)
        total += exponentiate(weights, logits + start, block_length(n_logits, start), best, 1);
    return (float)((double)logits[token] - best - log(total));
}

uint64_t gander_fresh_seed(void)
{
    uint64_t bits = 0;
    random_bytes(&bits, sizeof bits); /* It fails only for a bad buffer. */
    return bits >> 11;
}

static bool allocate(gander_sampler *s)
{
    size_t n = s->n_logits, n_biases = s->settings.n_biases;
    gander_logit_bias *biases = arena_alloc(&s->memory, n_biases, sizeof *biases);
    if (biases && n_biases > 0)
        s->settings.biases = memcpy(biases, s->settings.biases, n_biases * sizeof *biases);
    s->seen = arena_alloc(&s->memory, n, sizeof(Seen));
    s->scores = arena_alloc(&s->memory, n, sizeof(float));
    s->peaks = arena_alloc(&s->memory, divide_up(n, BLOCK), sizeof(float));
    s->kept.ids = arena_alloc(&s->memory, n, sizeof(int32_t));
    s->kept.scores = arena_alloc(&s->memory, n, sizeof(float));
    s->kept.weights = arena_alloc(&s->memory, n, sizeof(float));
    if (s->settings.repetition_penalty != 0 && !(s->repeats = arena_alloc(&s->memory, n, 1)))
        return false;
    return biases && s->seen && s->scores && s->peaks && s->kept.ids && s->kept.scores &&
           s->kept.weights;
}

gander_status sampler_create(const gander_sampling *sampling, size_t n_logits,
                             const gander_tokenizer *tokenizer, gander_sampler **out,
                             gander_error *err)
{
    *out = NULL;
    gander_sampling settings;
    TRY(options_read(&settings, sizeof settings, sampling, err));
    TRY(sampling_check(&settings, n_logits, err));
    /* From here on, each setting has one way to be off. */
    if ((size_t)settings.top_k >= n_logits)
        settings.top_k = 0;
    if (settings.top_p == 1)
        settings.top_p = 0;
    if (settings.penalty_decay == 0)
        settings.penalty_decay = 1;
    if (settings.repetition_penalty == 1)
        settings.repetition_penalty = 0;
    if (settings.xtc_threshold > 0.5f) /* No two tokens can both be that likely. */
        settings.xtc_probability = 0;
    bool is_greedy = settings.temperature == 0;
    if (is_greedy && settings.xtc_probability > 0) /* The cuts before XTC need a temperature. */
        settings.temperature = 1;
    if (settings.seed == GANDER_SEED_FRESH)
        settings.seed = gander_fresh_seed();

    gander_sampler *sampler = mem_alloc(1, sizeof *sampler);
    if (!sampler)
        return FAIL_MEMORY(err);
    *sampler = (gander_sampler){.settings = settings, .n_logits = n_logits, .is_greedy = is_greedy};
    gander_status status =
        dry_create(&settings, n_logits, tokenizer, &sampler->memory, &sampler->dry, err);
    if (status == GANDER_OK && !allocate(sampler))
        status = FAIL_MEMORY(err);
    if (status == GANDER_OK)
        *out = sampler;
    else
        gander_sampler_free(sampler);
    return status;
}

gander_status gander_sampler_create(const gander_sampling *sampling, size_t n_logits,
                                    gander_sampler **out, gander_error *err)
{
    return sampler_create(sampling, n_logits, NULL, out, err);
}

void gander_sampler_free(gander_sampler *sampler)
{
    if (!sampler)
        return;
    device_sampler_release(&sampler->on_device);
    arena_free(&sampler->memory);
    free(sampler);
}
