/* The logit lens: what the model would predict if it ended after each layer. */
#include "inspect.h"
#include "score.h"

#include <math.h>
#include <stdlib.h>

enum {
    GUESSES = 5,
    SLICE = 32, /* The most tokens whose logits are held at once. */
};

/* One layer's grids, in the order that they are declared. */
enum { TOKENS, PROBABILITIES, ENTROPY, NEXT_PROBABILITY, NEXT_RANK, N_GRIDS };

static size_t last_layer(const Inspection *inspection)
{
    return gander_model_describe(inspection->sequence.model)->layers - 1;
}

/* The last layer is always there, since its prediction is the model's. */
void lens_declare(Inspection *inspection)
{
    Grids *grids = &inspection->grids;
    size_t n = inspection->scope.n_tokens, last = last_layer(inspection);
    size_t guesses =
        smaller(GUESSES, gander_model_describe(inspection->sequence.model)->vocabulary);
    inspection->lens = grids->items + grids->count;
    for (size_t layer = 0; layer <= last; layer++) {
        if (layer < last && !scope_has_layer(&inspection->scope, layer))
            continue;
        grid_declare(grids, "lens.tokens", layer, CELL_TOKEN, n, guesses);
        grid_declare(grids, "lens.probabilities", layer, CELL_F32, n, guesses);
        grid_declare(grids, "lens.entropy", layer, CELL_F32, n, 1);
        grid_declare(grids, "lens.next_probability", layer, CELL_F32, n, 1);
        grid_declare(grids, "lens.next_rank", layer, CELL_I32, n, 1);
    }
}

int lens_record(const Inspection *inspection, gander_recording **residuals)
{
    static const char pattern[] = "blocks.*.hook_resid_post";
    const Scope *scope = &inspection->scope;
    size_t last = last_layer(inspection);
    gander_selection selections[] = {{sizeof *selections, pattern, scope->layers},
                                     {sizeof *selections, pattern, {&last, 1}}};
    gander_recording_options options = {sizeof options, selections, 2, .position = scope->first,
                                        .n_tokens = scope->n_tokens};
    gander_error err;
    if (gander_recording_create(inspection->sequence.runner, &options, residuals, &err))
        return report(&err);
    return 0;
}

static void find_likeliest(const float *logits, size_t vocabulary, int32_t *best, size_t n)
{
    for (size_t token = 0; token < vocabulary; token++) {
        size_t at = smaller(token, n);
        for (; at > 0 && logits[token] > logits[best[at - 1]]; at--)
            if (at < n)
                best[at] = best[at - 1];
        if (at < n)
            best[at] = (int32_t)token;
    }
}

/* `next` is NULL at the end of the prompt, which leaves a rank of 0. */
static void summarize(const Grid *grids, size_t row, const float *logits, size_t vocabulary,
                      const int32_t *next)
{
    size_t guesses = grids[TOKENS].columns;
    int32_t *best = (int32_t *)grids[TOKENS].data + row * guesses;
    float *probabilities = (float *)grids[PROBABILITIES].data + row * guesses;
    double log_total = softmax_of(logits, vocabulary).log_total, entropy = 0;
    find_likeliest(logits, vocabulary, best, guesses);
    for (size_t i = 0; i < guesses; i++)
        probabilities[i] = (float)exp(logits[best[i]] - log_total);
    int32_t rank = 1;
    for (size_t token = 0; token < vocabulary; token++) {
        double log_probability = logits[token] - log_total;
        entropy -= expf((float)log_probability) * log_probability;
        rank += next && logits[token] > logits[*next];
    }
    ((float *)grids[ENTROPY].data)[row] = (float)entropy;
    if (next) {
        ((float *)grids[NEXT_PROBABILITY].data)[row] = (float)exp(logits[*next] - log_total);
        ((int32_t *)grids[NEXT_RANK].data)[row] = rank;
    }
}

static int look_through(const Inspection *inspection, const float *residuals, const Grid *grids,
                        float *logits)
{
    const gander_model_info *info = gander_model_describe(inspection->sequence.model);
    const Scope *scope = &inspection->scope;
    gander_progress progress = progress_bar();
    for (size_t at = 0; at < scope->n_tokens; at += SLICE) {
        if (!progress.report(progress.user, "applying the lens",
                             grids->layer * scope->n_tokens + at, info->layers * scope->n_tokens))
            return failure("interrupted");
        size_t n = smaller(SLICE, scope->n_tokens - at);
        gander_error err;
        if (gander_unembed(inspection->sequence.runner, residuals + at * info->width, n, logits,
                           &err))
            return report(&err);
        for (size_t row = at; row < at + n; row++) {
            bool has_next = row + 1 < scope->n_tokens + scope->n_later;
            summarize(grids, row, logits + (row - at) * info->vocabulary, info->vocabulary,
                      has_next ? &scope->tokens[row + 1] : NULL);
        }
    }
    return 0;
}

int lens_compute(const Inspection *inspection, const gander_recording *residuals)
{
    size_t vocabulary = gander_model_describe(inspection->sequence.model)->vocabulary;
    float *logits = calloc(SLICE * vocabulary, sizeof *logits);
    if (!logits)
        return out_of_memory();
    int status = 0;
    const gander_tensor *layer;
    for (size_t i = 0; !status && (layer = gander_recording_tensor(residuals, i)); i++)
        status = look_through(inspection, layer->data, inspection->lens + i * N_GRIDS, logits);
    free(logits);
    return status;
}
