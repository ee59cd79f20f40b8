/* How well a model predicts a text, in windows that each start from an empty state. */
#include "cli.h"

#include <math.h>

/* A running mean, by Welford's method. */
typedef struct Mean {
    size_t count;
    double value, squared_deviations;
} Mean;

/* Means over the scored tokens. Losses and divergence are in nats. */
typedef struct Scores {
    Mean loss, reference_loss, divergence, agreement;
} Scores;

static void add_sample(Mean *mean, double sample)
{
    double deviation = sample - mean->value;
    mean->value += deviation / (double)++mean->count;
    mean->squared_deviations += deviation * (sample - mean->value);
}

/* Of two samples or more. */
static double standard_error(const Mean *mean)
{
    return sqrt(mean->squared_deviations / (double)(mean->count - 1) / (double)mean->count);
}

/* Adds one prediction of `next`. `reference` may be NULL. False if a logit is not finite. */
static bool score_token(Scores *scores, const float *logits, const float *reference,
                        size_t vocabulary, int32_t next)
{
    Softmax own = softmax_of(logits, vocabulary);
    add_sample(&scores->loss, own.log_total - logits[next]);
    if (!reference)
        return isfinite(scores->loss.value);
    Softmax wanted = softmax_of(reference, vocabulary);
    double divergence = 0;
    for (size_t i = 0; i < vocabulary; i++) {
        double log_wanted = reference[i] - wanted.log_total;
        divergence += expf((float)log_wanted) * (log_wanted - (logits[i] - own.log_total));
    }
    add_sample(&scores->reference_loss, wanted.log_total - reference[next]);
    add_sample(&scores->divergence, divergence);
    add_sample(&scores->agreement, own.likeliest == wanted.likeliest);
    return isfinite(divergence);
}

enum {
    DEFAULT_WINDOW = 512,
    SHORTEST_WINDOW = 5, /* Scores two tokens, the fewest that have a standard error. */
    SLICE = 128,         /* The most tokens whose logits are held at once. */
};

typedef struct Evaluation {
    Sequence sequences[2]; /* The model, which holds the text, and its reference if any. */
    size_t n_models, vocabulary;
    size_t window, n_windows;
    int32_t bos;   /* What each window starts with, or -1. */
    float *logits; /* [n_models, SLICE, vocabulary] */
    Scores scores;
} Evaluation;

/* The reference shares the machine's options, but runs as stored, with the usual cache and its own
 * tokenizer. */
static int open_reference(const Arguments *a, Sequence *s)
{
    gander_model_options options;
    CHECK(model_options(a, &options));
    options.type = options.cache_type = options.tokenizer = NULL;
    CHECK(sequence_create(a->against, &options, s));
    print_placement(s->model);
    return 0;
}

static int choose_windows(const Arguments *a, Evaluation *e)
{
    const Prompt *text = &e->sequences[0].prompt;
    if (text->n_tokens < SHORTEST_WINDOW)
        return failure(
            "the text is too short: scoring takes %d tokens, and it has %zu; give a longer one",
            SHORTEST_WINDOW, text->n_tokens);
    /* A window's last token is never fed, so no step would check it. */
    CHECK(check_token_ids(&e->sequences[0]));
    e->window = size_or(a->context, DEFAULT_WINDOW);
    e->window = text->n_tokens < e->window ? text->n_tokens : e->window;
    for (size_t m = 0; m < e->n_models; m++) {
        size_t context = gander_model_describe(e->sequences[m].model)->context;
        if (context >= SHORTEST_WINDOW && context < e->window)
            e->window = context;
    }
    e->n_windows = text->n_tokens / e->window;
    if (a->windows < (double)e->n_windows)
        e->n_windows = (size_t)a->windows;
    const gander_tokenizer *tokenizer = gander_model_tokenizer(e->sequences[0].model, NULL);
    e->bos = tokenizer && text->tokens[0] == gander_tokenizer_bos(tokenizer) ? text->tokens[0] : -1;
    return 0;
}

static float *logits_of(const Evaluation *e, size_t model, size_t row)
{
    return model < e->n_models ? e->logits + (model * SLICE + row) * e->vocabulary : NULL;
}

/* Feeds `n` tokens to each model and, if `scored`, scores the token after each. */
static int feed_slice(Evaluation *e, const int32_t *tokens, size_t n, bool scored)
{
    for (size_t m = 0; m < e->n_models; m++) {
        const Sequence *s = &e->sequences[m];
        gander_input input = {sizeof input, s->state, tokens, n, scored ? logits_of(e, m, 0) : NULL,
                              !scored};
        CHECK_CALL(gander_feed, s->runner, &input, NULL);
    }
    for (size_t i = 0; scored && i < n; i++)
        if (!score_token(&e->scores, logits_of(e, 0, i), logits_of(e, 1, i), e->vocabulary,
                         tokens[i + 1]))
            return failure(
                "the logits are not finite; check the weights, or try --precision exact");
    return 0;
}

/* The first half is only context, so that every prediction has some to go on. */
static int score_window(Evaluation *e, size_t index)
{
    int32_t *tokens = e->sequences[0].prompt.tokens + index * e->window;
    if (e->bos >= 0)
        tokens[0] = e->bos;
    for (size_t m = 0; m < e->n_models; m++)
        gander_state_reset(e->sequences[m].state);
    gander_progress progress = progress_bar();
    size_t half = e->window / 2, last = e->window - 1;
    for (size_t at = 0, n; at < last; at += n) {
        if (!progress.report(progress.user, "scoring", index * last + at, e->n_windows * last))
            return failure("interrupted");
        n = min_size((at < half ? half : last) - at, SLICE);
        CHECK(feed_slice(e, tokens + at, n, at >= half));
    }
    return 0;
}

static void print_figure(bool json, const char *key, const char *label, double value, double error)
{
    if (!json)
        printf("%-22s %.6g +/- %.3g\n", label, value, error);
    else if (isfinite(value) && isfinite(error))
        printf(", \"%s\": %.9g, \"%s_error\": %.9g", key, value, key, error);
    else
        printf(", \"%s\": null, \"%s_error\": null", key, key);
}

static void print_perplexity(bool json, const char *key, const char *label, const Mean *loss)
{
    print_figure(json, key, label, exp(loss->value), exp(loss->value) * standard_error(loss));
}

static void print_scores(const Evaluation *e, bool json)
{
    const Scores *s = &e->scores;
    erase_progress();
    if (json)
        printf("{\"windows\": %zu, \"context\": %zu, \"scored_tokens\": %zu", e->n_windows,
               e->window, s->loss.count);
    else
        printf("%-22s %zu tokens, in %zu window%s of %zu\n", "scored", s->loss.count, e->n_windows,
               e->n_windows == 1 ? "" : "s", e->window);
    print_perplexity(json, "perplexity", "perplexity", &s->loss);
    if (e->n_models > 1) {
        print_perplexity(json, "reference_perplexity", "reference perplexity", &s->reference_loss);
        print_figure(json, "kl_divergence", "KL divergence", s->divergence.value,
                     standard_error(&s->divergence));
        print_figure(json, "top1_agreement", "top-1 agreement", s->agreement.value,
                     standard_error(&s->agreement));
    }
    if (json)
        puts("}");
}

static int evaluate(const Arguments *a, Evaluation *e)
{
    CHECK(sequence_open(a, GANDER_TOKENIZER_UNUSED, &e->sequences[0]));
    CHECK(refuse_encoder(a, e->sequences[0].model));
    e->vocabulary = gander_model_describe(e->sequences[0].model)->vocabulary;
    if (a->against) {
        CHECK(open_reference(a, &e->sequences[1]));
        CHECK(refuse_encoder(a, e->sequences[1].model));
        CHECK(check_same_vocabulary(a->model, &e->sequences[0], a->against, e->sequences[1].model));
    }
    e->logits = arena_alloc(a->arena, e->n_models * SLICE, e->vocabulary * sizeof *e->logits);
    if (!e->logits)
        return out_of_memory();
    CHECK(choose_windows(a, e));
    for (size_t i = 0; i < e->n_windows; i++)
        CHECK(score_window(e, i));
    print_scores(e, a->json);
    return 0;
}

static int perplexity(const Arguments *a)
{
    if (a->context < SHORTEST_WINDOW)
        return usage_error(a->command, "--context must be at least %d to score anything",
                           SHORTEST_WINDOW);
    Evaluation e = {.n_models = a->against ? 2 : 1};
    int status = evaluate(a, &e);
    sequence_close(&e.sequences[0]);
    sequence_close(&e.sequences[1]);
    return status;
}

const Command perplexity_command = {
    "perplexity",
    "MODEL (-f FILE | -p TEXT | --tokens 1,2,3) [--against MODEL] [OPTIONS]",
    "Measure how well a model predicts a text",
    "The text is cut into windows of --context tokens (here 512), and the second half of each is\n"
    "scored. --against adds the KL divergence from a reference, and how often the two agree\n"
    "on the likeliest token. --type, --cache-type and --tokenizer do not apply to the reference.",
    "  gander perplexity model.gguf -f book.txt\n"
    "  gander perplexity model.gguf --type q4_0 --against model.gguf -f book.txt --windows 12",
    TAKES_TEXT | TAKES_TOKENS | TAKES_MODEL_OPTIONS | TAKES_TOKENIZER | TAKES_JSON | FOR_PERPLEXITY,
    perplexity,
};
