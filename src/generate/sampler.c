/* Sampling in a few linear passes, with no sort.
 *
 * Top-k, top-p and min-p each keep the head of one ranking, so each is just a lowest rank. The
 * highest score of each block of tokens is noted, so that blocks wholly below a cut are never read
 * again. */
#include "generate/sampler.h"

#include "backend/device.h"
#include "base/memory.h"
#include "base/random.h"
#include "generate/rank.h"
#include "generate/weigh.h"

#include <float.h>
#include <math.h>
#include <string.h>
#include <sys/random.h>

typedef struct Seen {
    int32_t token;
    float count;
} Seen;

struct gander_sampler {
    Draw draw; /* It comes first, so that a pointer to it is also one to the sampler. */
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

static double weigh_kept(gander_sampler *s)
{
    return weigh(s->kept.weights, s->kept.scores, s->kept.count, s->best, s->settings.temperature);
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

static double weigh_all(gander_sampler *s)
{
    return weigh(s->kept.weights, s->scores, s->n_logits, s->best, s->settings.temperature);
}

static Rank cut_top_p(gander_sampler *s, Rank cut)
{
    double p = s->settings.top_p;
    if (s->settings.top_k > 0) { /* Top-p then applies to the tokens that top-k has kept. */
        keep_from(s, cut);
        return cut_at_total(&s->kept, p * weigh_kept(s));
    }
    /* Tokens lighter than this cannot add up to the share 1 - p, so none of them is kept. */
    double total = weigh_all(s), lightest = 0.99 * (1 - p) * total / (double)s->n_logits;
    keep_from(s, stricter(cut, cut_at_weight(s, log(lightest))));
    weigh_kept(s);
    return cut_at_total(&s->kept, p * total);
}

/* From 0 up to 1. The seed is scrambled first, so that neighbouring seeds share no draws. */
static double nth_uniform(uint64_t seed, uint64_t n)
{
    return (double)(nth_random(scramble(seed), n) >> 11) * 0x1p-53;
}

static int32_t draw(gander_sampler *s, uint64_t attempt)
{
    const gander_sampling *settings = &s->settings;
    double uniform = nth_uniform(settings->seed, s->n_draws + (attempt << 40));
    if (settings->top_k == 0 && settings->top_p == 0 && settings->min_p == 0)
        return (int32_t)find_share(s->kept.weights, s->n_logits, uniform * weigh_all(s));
    Rank cut = cut_at_weight(s, NEGLIGIBLE);
    if (settings->top_k > 0)
        cut = cut_top_k(s, cut);
    if (settings->top_p > 0)
        cut = cut_top_p(s, cut);
    if (settings->min_p > 0)
        cut = stricter(cut, cut_at_weight(s, log((double)settings->min_p)));
    keep_from(s, cut);
    double total = weigh_kept(s);
    return s->kept.ids[find_share(s->kept.weights, s->kept.count, uniform * total)];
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
    *token = sampler->settings.temperature > 0 ? draw(sampler, attempt) : likeliest(sampler);
    return GANDER_OK;
}

void gander_sampler_add_prompt(gander_sampler *sampler, const int32_t *tokens, size_t n_tokens)
{
    for (size_t i = 0; sampler->repeats && i < n_tokens; i++)
        if (tokens[i] >= 0 && (size_t)tokens[i] < sampler->n_logits)
            sampler->repeats[tokens[i]] = true;
}

void sampler_accept(gander_sampler *sampler, int32_t token)
{
    if (sampler->repeats)
        sampler->repeats[token] = true;
    count_token(sampler, token);
    sampler->n_draws++;
    sampler->draw.last_accepted = token;
}

static const float *spell_out(Draw *own, bool counts)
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

Draw *sampler_draw(gander_sampler *sampler)
{
    if (sampler->repeats)
        return NULL;
    Draw *own = &sampler->draw;
    own->settings = &sampler->settings;
    own->spell_out = spell_out;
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
        total += weigh(weights, logits + start, block_length(n_logits, start), best, 1);
    return (float)((double)logits[token] - best - log(total));
}

uint64_t gander_fresh_seed(void)
{
    uint64_t bits = 0;
    (void)!getentropy(&bits, sizeof bits); /* It fails only for a bad buffer. */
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

gander_status gander_sampler_create(const gander_sampling *sampling, size_t n_logits,
                                    gander_sampler **out, gander_error *err)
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
    if (settings.seed == GANDER_SEED_FRESH)
        settings.seed = gander_fresh_seed();

    gander_sampler *sampler = mem_alloc(1, sizeof *sampler);
    if (sampler)
        *sampler = (gander_sampler){.settings = settings, .n_logits = n_logits};
    if (!sampler || !allocate(sampler)) {
        gander_sampler_free(sampler);
        return FAIL_MEMORY(err);
    }
    *out = sampler;
    return GANDER_OK;
}

void gander_sampler_free(gander_sampler *sampler)
{
    if (!sampler)
        return;
    draw_release(&sampler->draw);
    arena_free(&sampler->memory);
    free(sampler);
}
