/* `gander inspect` reduces a run to small grids of numbers, and a page's script draws those. */
#include "cli.h"
#include "embedded.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef enum Cell { CELL_F32, CELL_BF16, CELL_I32, CELL_TOKEN } Cell;

/* docs/inspect.md lists the grids and their shapes. */
typedef struct Grid {
    const char *name;
    size_t layer;
    Cell cell;
    size_t rows, columns;
    void *data;
} Grid;

/* All grids are declared before any gets memory, so that too many are refused by their size. */
typedef struct Grids {
    Grid *items;
    size_t count;
} Grids;

/* What the page draws. An empty list means all. */
typedef struct Scope {
    size_t first, n_tokens; /* A stretch of positions. */
    const int32_t *tokens;  /* Its tokens, and then `n_later` more of the prompt. */
    size_t n_later;
    gander_indices layers, heads;
    size_t map_stride; /* One layer in so many has its attention drawn. */
} Scope;

/* A place where two runs differ. */
typedef struct Mismatch {
    const Grid *grid; /* NULL if there is no mismatch. */
    char name[64];    /* Of the hook point or the cache. */
    size_t position;
    int32_t token;
    double error;
} Mismatch;

typedef struct Comparison {
    Sequence reference;
    const char *name;
    double tolerance;
    size_t span;                    /* The positions in one column of a grid. */
    Mismatch departure, difference; /* The first beyond the tolerance, and the first at all. */
    struct Series *series;
    size_t n_series;
    size_t token_bytes; /* What all of them hold for one token. */
} Comparison;

typedef struct Inspection {
    const Arguments *arguments;
    Sequence sequence;
    size_t start; /* The position of the prompt's first token. */
    Scope scope;
    Grids grids;
    struct Probe *probes;
    size_t n_probes;
    Grid *lens; /* The first of its grids. */
    Comparison comparison;
} Inspection;

/* The grids that the page draws, and the hook points that fill them. The inspector knows no
 * architecture: it asks each layer which hook points it has. */

enum {
    MOST_GRIDS_IN_A_LAYER = 32,
    MOST_PAGE_MIB = 256, /* Half of the longest string that Chromium takes. */
};

static const char choose_less[] = "choose fewer with --positions, --layers or --heads";

static Grid *grid_declare(Grids *grids, const char *name, size_t layer, Cell cell, size_t rows,
                          size_t columns)
{
    Grid *grid = &grids->items[grids->count++];
    *grid = (Grid){name, layer, cell, rows, columns};
    return grid;
}

static size_t grid_bytes(const Grid *grid)
{
    return grid->rows * grid->columns * (grid->cell == CELL_BF16 ? 2 : 4);
}

static int check_memory(double bytes, const char *purpose, const char *advice)
{
    size_t usable = gander_usable_memory();
    if (bytes <= (double)usable)
        return 0;
    return failure("%s needs %.0f MiB of memory, and %zu MiB are free; %s", purpose,
                   bytes / (1 << 20), usable >> 20, advice);
}

static int grids_allocate(Arena *arena, Grids *grids)
{
    double bytes = 0;
    for (size_t i = 0; i < grids->count; i++)
        bytes += (double)grid_bytes(&grids->items[i]);
    double page = bytes * 4 / 3; /* In base64. */
    if (page > MOST_PAGE_MIB << 20)
        return failure("the page would take %.0f MiB, and a browser opens about %d; %s",
                       page / (1 << 20), MOST_PAGE_MIB, choose_less);
    CHECK(check_memory(bytes + 2 * page, "the page", choose_less)); /* Its buffer doubles. */
    for (Grid *grid = grids->items; grid < grids->items + grids->count; grid++)
        if (!(grid->data = arena_alloc(arena, grid_bytes(grid), 1)))
            return out_of_memory();
    return 0;
}

/* `part` follows "blocks.L.", or is the whole name with GANDER_NO_LAYER. */
static const gander_point *find_point(const gander_model *model, size_t layer, const char *part)
{
    char name[96];
    if (layer == GANDER_NO_LAYER)
        snprintf(name, sizeof name, "%s", part);
    else
        snprintf(name, sizeof name, "blocks.%zu.%s", layer, part);
    const gander_point *point;
    for (size_t i = 0; (point = gander_hook_point(model, i)); i++)
        if (point->layer == layer && strcmp(point->token.name, name) == 0)
            break;
    return point;
}

static size_t values_from_axis(const gander_tensor *tensor, size_t axis)
{
    size_t count = 1;
    for (; axis < tensor->rank; axis++)
        count *= tensor->shape[axis];
    return count;
}

static int read_point(gander_runner *runner, const gander_point *point, gander_selection selection,
                      gander_hook hook, void *user)
{
    selection.size = sizeof selection;
    selection.pattern = point->token.name;
    gander_hook_options options = {sizeof options, &selection, hook, user, .reads_only = true};
    CHECK_CALL(gander_hook_attach, runner, &options, NULL);
    return 0;
}

static bool scope_has_layer(const Scope *scope, size_t layer)
{
    for (size_t i = 0; i < scope->layers.count; i++)
        if (scope->layers.items[i] == layer)
            return true;
    return !scope->layers.count;
}

/* Hooks that reduce activations to grids as they come, so that no state is ever kept. */

enum { USUAL_MAP_BYTES = 6 << 20 };

typedef enum Reduction { COPY, HEAD_NORMS, MAPS } Reduction;

static const struct Measure {
    const char *grid, *point;
    Reduction reduction;
} measures[] = {
    {"attention", "attn.hook_pattern", MAPS},
    {"effective_attention", "linear_attn.hook_effective_attention", MAPS},
    {"carried", "linear_attn.hook_carried", HEAD_NORMS},
    {"read_out", "linear_attn.hook_recurrence_out", HEAD_NORMS},
    {"state", "linear_attn.hook_state", HEAD_NORMS},
    {"write", "linear_attn.hook_write", HEAD_NORMS},
    {"erase", "linear_attn.hook_erase", HEAD_NORMS},
    {"experts", "mlp.hook_expert_indices", COPY},
    {"expert_weights", "mlp.hook_topk_weights", COPY},
};

enum { N_MEASURES = COUNT_OF(measures) };

typedef struct Probe {
    const gander_point *point;
    Reduction reduction;
    gander_indices heads;
    size_t first;
    Grid *grid;
} Probe;

static void copy_rows(const Probe *probe, const gander_activation *seen)
{
    size_t row_bytes = grid_bytes(probe->grid) / probe->grid->rows;
    memcpy((char *)probe->grid->data + (seen->position - probe->first) * row_bytes,
           seen->tensor.data, seen->n_tokens * row_bytes);
}

static void take_norms(const Probe *probe, const gander_activation *seen)
{
    size_t heads = probe->grid->columns, size = values_from_axis(&seen->tensor, 2);
    float *norms = (float *)probe->grid->data + (seen->position - probe->first) * heads;
    const float *values = seen->tensor.data;
    for (size_t i = 0; i < seen->n_tokens * heads; i++, values += size) {
        double squares = 0;
        for (size_t j = 0; j < size; j++)
            squares += (double)values[j] * values[j];
        norms[i] = (float)sqrt(squares);
    }
}

static uint16_t to_bf16(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return isnan(value) ? 0x7fc0 : (uint16_t)((bits + 0x8000) >> 16);
}

/* A map is a triangle. Each row has the sum over the keys that are not drawn, and then the keys up
 * to its own. */
static size_t cells_before(size_t row)
{
    return row * (row + 3) / 2;
}

static void take_maps(const Probe *probe, const gander_activation *seen)
{
    size_t n_keys = seen->tensor.shape[2];
    const float *weights = seen->tensor.data;
    for (size_t head = 0; head < probe->grid->rows; head++) {
        uint16_t *map = (uint16_t *)probe->grid->data + head * probe->grid->columns;
        for (size_t t = 0; t < seen->n_tokens; t++, weights += n_keys) {
            size_t row = seen->positions[t] - probe->first;
            uint16_t *cells = map + cells_before(row);
            double earlier = 0;
            for (size_t key = 0; key < probe->first; key++)
                earlier += weights[key];
            cells[0] = to_bf16((float)earlier);
            for (size_t key = 0; key <= row; key++)
                cells[1 + key] = to_bf16(weights[probe->first + key]);
        }
    }
}

static bool reduce(void *user, const gander_activation *seen)
{
    const Probe *probe = user;
    if (probe->reduction == COPY)
        copy_rows(probe, seen);
    else if (probe->reduction == HEAD_NORMS)
        take_norms(probe, seen);
    else
        take_maps(probe, seen);
    return true;
}

/* How many of the chosen heads a point has. A hybrid's layers differ in that. */
static size_t count_heads(const Scope *scope, const gander_point *point)
{
    size_t count = scope->heads.count, heads = point->token.shape[0];
    while (count && scope->heads.items[count - 1] >= heads)
        count--;
    return scope->heads.count ? count : heads;
}

/* Layers that were asked for are all drawn. Otherwise they are thinned to keep the page small. */
static size_t choose_map_stride(const Scope *scope, const gander_model *model)
{
    size_t maps = 0;
    for (size_t layer = 0; layer < gander_model_describe(model)->layers; layer++)
        for (const struct Measure *m = measures; m < measures + N_MEASURES; m++) {
            const gander_point *point = find_point(model, layer, m->point);
            maps += point && m->reduction == MAPS ? count_heads(scope, point) : 0;
        }
    size_t bytes = maps * cells_before(scope->n_tokens) * sizeof(uint16_t);
    return scope->layers.count ? 1 : 1 + bytes / USUAL_MAP_BYTES;
}

static void declare_probe(Inspection *inspection, const struct Measure *m,
                          const gander_point *point)
{
    const Scope *scope = &inspection->scope;
    Probe probe = {point, m->reduction, .first = scope->first};
    size_t rows = scope->n_tokens, columns = values_from_axis(&point->token, 0);
    Cell cell = point->token.element == GANDER_I32 ? CELL_I32 : CELL_F32;
    if (m->reduction != COPY) {
        columns = count_heads(scope, point);
        if (!columns)
            return;
        probe.heads = (gander_indices){scope->heads.items, scope->heads.count ? columns : 0};
    }
    if (m->reduction == MAPS) {
        rows = columns;
        columns = cells_before(scope->n_tokens);
        cell = CELL_BF16;
    }
    probe.grid = grid_declare(&inspection->grids, m->grid, point->layer, cell, rows, columns);
    inspection->probes[inspection->n_probes++] = probe;
}

static int probes_declare(Inspection *inspection)
{
    const gander_model *model = inspection->sequence.model;
    Scope *scope = &inspection->scope;
    size_t layers = gander_model_describe(model)->layers;
    if (!(inspection->probes = arena_alloc(inspection->arguments->arena, layers * N_MEASURES,
                                           sizeof *inspection->probes)))
        return out_of_memory();
    scope->map_stride = choose_map_stride(scope, model);
    for (const struct Measure *m = measures; m < measures + N_MEASURES; m++) {
        /* Each kind of layer is counted apart, or a stride could miss one of a hybrid's. */
        for (size_t layer = 0, found = 0; layer < layers; layer++) {
            const gander_point *point = find_point(model, layer, m->point);
            if (point && scope_has_layer(scope, layer) &&
                (m->reduction != MAPS || found++ % scope->map_stride == 0))
                declare_probe(inspection, m, point);
        }
    }
    return 0;
}

static int probes_attach(Inspection *inspection)
{
    for (Probe *probe = inspection->probes; probe < inspection->probes + inspection->n_probes;
         probe++)
        CHECK(read_point(inspection->sequence.runner, probe->point,
                         (gander_selection){.heads = probe->heads}, reduce, probe));
    return 0;
}

/* The logit lens: what the model would predict if it ended after each layer. */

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
static void lens_declare(Inspection *inspection)
{
    Grids *grids = &inspection->grids;
    size_t n = inspection->scope.n_tokens, last = last_layer(inspection);
    size_t guesses =
        min_size(GUESSES, gander_model_describe(inspection->sequence.model)->vocabulary);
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

static int lens_record(const Inspection *inspection, gander_recording **residuals)
{
    static const char pattern[] = "blocks.*.hook_resid_post";
    const Scope *scope = &inspection->scope;
    size_t last = last_layer(inspection);
    gander_selection selections[] = {{sizeof *selections, pattern, scope->layers},
                                     {sizeof *selections, pattern, {&last, 1}}};
    gander_recording_options options = {sizeof options, selections, 2, .position = scope->first,
                                        .n_tokens = scope->n_tokens};
    CHECK_CALL(gander_recording_create, inspection->sequence.runner, &options, residuals);
    return 0;
}

static void find_likeliest(const float *logits, size_t vocabulary, int32_t *best, size_t n)
{
    for (size_t token = 0; token < vocabulary; token++) {
        size_t at = min_size(token, n);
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

static int apply_lens(const Inspection *inspection, const float *residuals, const Grid *grids,
                      float *logits)
{
    const gander_model_info *info = gander_model_describe(inspection->sequence.model);
    const Scope *scope = &inspection->scope;
    gander_progress progress = progress_bar();
    for (size_t at = 0; at < scope->n_tokens; at += SLICE) {
        if (!progress.report(progress.user, "applying the lens",
                             grids->layer * scope->n_tokens + at, info->layers * scope->n_tokens))
            return failure("interrupted");
        size_t n = min_size(SLICE, scope->n_tokens - at);
        CHECK_CALL(gander_unembed, inspection->sequence.runner,
                   residuals + at * info->streams * info->width, n, logits);
        for (size_t row = at; row < at + n; row++) {
            bool has_next = row + 1 < scope->n_tokens + scope->n_later;
            summarize(grids, row, logits + (row - at) * info->vocabulary, info->vocabulary,
                      has_next ? &scope->tokens[row + 1] : NULL);
        }
    }
    return 0;
}

static int lens_compute(const Inspection *inspection, const gander_recording *residuals)
{
    size_t vocabulary = gander_model_describe(inspection->sequence.model)->vocabulary;
    float *logits = arena_alloc(inspection->arguments->arena, SLICE * vocabulary, sizeof *logits);
    if (!logits)
        return out_of_memory();
    const gander_tensor *layer;
    for (size_t i = 0; (layer = gander_recording_tensor(residuals, i)); i++)
        CHECK(apply_lens(inspection, layer->data, inspection->lens + i * N_GRIDS, logits));
    return 0;
}

/* Runs the whole prompt through the model and its reference, a slice at a time, and measures how
 * far apart they are at each place. */

enum {
    /* In a longer prompt, a column shows the worst of several positions. */
    MOST_COLUMNS = 256,
    SLICE_BYTES = 256 << 20, /* Of the reference's values. */
};

typedef struct Quantity {
    const char *grid, *source;
    bool cached; /* Read from the KV cache after the step, so that its rounding counts. */
} Quantity;

static const Quantity embedding = {"error.embedding", "hook_embed"};
static const Quantity final_logits = {"error.logits", "hook_unembed"};

/* In the order that a layer computes them. */
static const Quantity in_a_layer[] = {
    {"error.latent", "latent", true},
    {"error.keys", "rotated_keys", true},
    {"error.keys", "keys", true},
    {"error.values", "values", true},
    {"error.keys", "linear_attn.hook_k"},
    {"error.values", "linear_attn.hook_v"},
    {"error.state", "linear_attn.hook_state"},
    {"error.resid_mid", "hook_resid_mid"},
    {"error.resid_post", "hook_resid_post"},
};

enum { N_IN_A_LAYER = COUNT_OF(in_a_layer) };

/* One quantity of one layer. */
typedef struct Series {
    Inspection *inspection;
    char name[sizeof(Mismatch){0}.name];
    const gander_point *point; /* NULL for a cache. */
    size_t width;              /* Of one token's values; 0 if the model has none. */
    Grid *grid;
    size_t position; /* Where the slice begins. */
    float *expected; /* The reference's values for the slice. A cache has room for ours after. */
} Series;

/* Its rank is 0 if the state has none of that name. */
static gander_tensor find_cache(const gander_state *state, const char *name)
{
    gander_tensor cache;
    for (size_t i = 0; i < gander_state_cache_count(state); i++)
        if (!gander_state_cache(state, i, &cache, NULL) && strcmp(cache.name, name) == 0)
            return cache;
    return (gander_tensor){0};
}

static Series find_series(const Sequence *s, size_t layer, const Quantity *quantity)
{
    Series found = {0};
    if (quantity->cached) {
        snprintf(found.name, sizeof found.name, "%s.%zu", quantity->source, layer);
        gander_tensor cache = find_cache(s->state, found.name);
        found.width = cache.rank ? values_from_axis(&cache, 1) : 0;
    } else if ((found.point = find_point(s->model, layer, quantity->source))) {
        snprintf(found.name, sizeof found.name, "%s", found.point->token.name);
        found.width = values_from_axis(&found.point->token, 0);
    }
    return found;
}

static size_t room_for_a_token(const Series *series)
{
    return series->point ? series->width : 2 * series->width;
}

static int declare_series(Inspection *inspection, size_t layer, const Quantity *quantity,
                          size_t columns)
{
    Comparison *c = &inspection->comparison;
    Series ours = find_series(&inspection->sequence, layer, quantity);
    Series theirs = find_series(&c->reference, layer, quantity);
    if (ours.width != theirs.width)
        return failure("%s has %zu values for a token in %s, but %zu in %s; compare models of one "
                       "shape",
                       ours.width ? ours.name : theirs.name, ours.width,
                       inspection->arguments->model, theirs.width, c->name);
    if (ours.width) {
        ours.inspection = inspection;
        ours.grid = grid_declare(&inspection->grids, quantity->grid, layer, CELL_F32, 1, columns);
        c->series[c->n_series++] = ours;
        c->token_bytes += room_for_a_token(&ours) * sizeof(float);
    }
    return 0;
}

static int comparison_declare(Inspection *inspection)
{
    Comparison *c = &inspection->comparison;
    size_t layers = gander_model_describe(inspection->sequence.model)->layers;
    size_t their_layers = gander_model_describe(c->reference.model)->layers;
    if (layers != their_layers)
        return failure("%s has %zu layers, but %s has %zu; compare models of one shape",
                       inspection->arguments->model, layers, c->name, their_layers);
    if (!(c->series = arena_alloc(inspection->arguments->arena, layers * N_IN_A_LAYER + 2,
                                  sizeof *c->series)))
        return out_of_memory();
    size_t n_tokens = inspection->sequence.prompt.n_tokens;
    c->span = divide_up(n_tokens, MOST_COLUMNS);
    size_t columns = divide_up(n_tokens, c->span);
    CHECK(declare_series(inspection, GANDER_NO_LAYER, &embedding, columns));
    for (size_t i = 0; i < layers * N_IN_A_LAYER; i++)
        CHECK(declare_series(inspection, i / N_IN_A_LAYER, &in_a_layer[i % N_IN_A_LAYER], columns));
    return declare_series(inspection, GANDER_NO_LAYER, &final_logits, columns);
}

/* The squared error, as a share of the reference's squares. */
static double relative_error(const float *got, const float *expected, size_t n)
{
    if (memcmp(got, expected, n * sizeof *got) == 0)
        return 0;
    double errors = 0, squares = 0;
    for (size_t i = 0; i < n; i++) {
        double error = (double)got[i] - expected[i];
        errors += error * error;
        squares += (double)expected[i] * expected[i];
    }
    double share = errors == 0 ? 0 : errors / squares;
    return isnan(share) ? INFINITY : share;
}

/* Keeps the earliest mismatch, by position and then by the order of computation. A value depends
 * only on what is earlier in that order, so that mismatch has no other as its cause. */
static void keep_if_first(Mismatch *first, const Series *series, size_t position, double error)
{
    if (first->grid &&
        (first->position < position || (first->position == position && first->grid < series->grid)))
        return;
    const Inspection *inspection = series->inspection;
    *first = (Mismatch){series->grid, .position = position, .error = error,
                        .token = inspection->sequence.prompt.tokens[position - inspection->start]};
    memcpy(first->name, series->name, sizeof first->name);
}

static void measure(const Series *series, size_t position, size_t n_tokens, const float *got)
{
    Comparison *c = &series->inspection->comparison;
    const float *expected = series->expected + (position - series->position) * series->width;
    for (size_t t = 0; t < n_tokens; t++, position++) {
        size_t at = t * series->width, column = (position - series->inspection->start) / c->span;
        double error = relative_error(got + at, expected + at, series->width);
        float *worst = (float *)series->grid->data + column;
        *worst = fmaxf(*worst, (float)error);
        if (error > 0)
            keep_if_first(&c->difference, series, position, error);
        if (error > c->tolerance)
            keep_if_first(&c->departure, series, position, error);
    }
}

static bool keep_expected(void *user, const gander_activation *seen)
{
    const Series *series = user;
    memcpy(series->expected + (seen->position - series->position) * series->width,
           seen->tensor.data, seen->n_tokens * series->width * sizeof *series->expected);
    return true;
}

static bool measure_seen(void *user, const gander_activation *seen)
{
    measure(user, seen->position, seen->n_tokens, seen->tensor.data);
    return true;
}

static int measure_cache(const Series *series, const gander_state *state, size_t n_tokens)
{
    const gander_state *reference = series->inspection->comparison.reference.state;
    float *got = series->expected + n_tokens * series->width;
    size_t first = find_cache(state, series->name).shape[0] - n_tokens;
    CHECK_CALL(gander_state_cache_read, reference, series->name, first, n_tokens, series->expected);
    CHECK_CALL(gander_state_cache_read, state, series->name, first, n_tokens, got);
    measure(series, series->position, n_tokens, got);
    return 0;
}

static int compare_slice(Inspection *inspection, gander_state *state, size_t done, size_t n_tokens)
{
    Comparison *c = &inspection->comparison;
    for (size_t i = 0; i < c->n_series; i++)
        c->series[i].position = inspection->start + done;
    const int32_t *tokens = inspection->sequence.prompt.tokens + done;
    gander_input theirs = {sizeof theirs, c->reference.state, tokens, n_tokens};
    gander_input ours = {sizeof ours, state, tokens, n_tokens};
    CHECK_CALL(gander_step, c->reference.runner, &theirs, 1);
    CHECK_CALL(gander_step, inspection->sequence.runner, &ours, 1);
    for (size_t i = 0; i < c->n_series; i++)
        if (!c->series[i].point)
            CHECK(measure_cache(&c->series[i], state, n_tokens));
    return 0;
}

/* Gives each series its part of `room`, and its hooks. */
static int attach_series(Inspection *inspection, float *room, size_t slice)
{
    Comparison *c = &inspection->comparison;
    const gander_selection all = {0};
    for (Series *s = c->series; s < c->series + c->n_series; s++) {
        s->expected = room;
        room += slice * room_for_a_token(s);
        if (!s->point)
            continue;
        CHECK(read_point(c->reference.runner, s->point, all, keep_expected, s));
        CHECK(read_point(inspection->sequence.runner, s->point, all, measure_seen, s));
    }
    return 0;
}

/* It runs on a fork, which leaves the model's own state for the rest of the page. */
static int compare_slices(Inspection *inspection, size_t slice)
{
    gander_state *fork;
    CHECK_CALL(gander_state_fork, inspection->sequence.state, &fork);
    size_t total = inspection->sequence.prompt.n_tokens;
    gander_progress progress = progress_bar();
    int status = 0;
    for (size_t done = 0; done < total && !status; done += slice)
        status = progress.report(progress.user, "comparing", done, total)
                     ? compare_slice(inspection, fork, done, min_size(slice, total - done))
                     : failure("interrupted");
    gander_state_free(fork);
    return status;
}

static int comparison_run(Inspection *inspection)
{
    const Comparison *c = &inspection->comparison;
    const Sequence *own = &inspection->sequence;
    const gander_model_info *info = gander_model_describe(own->model);
    size_t slice = min_size(own->prompt.n_tokens, info->chunk);
    slice = info->window ? min_size(slice, info->window) : slice; /* It keeps no older rows. */
    while (slice > 1 && slice * c->token_bytes > SLICE_BYTES)
        slice /= 2;
    CHECK(check_memory((double)(slice * c->token_bytes), "comparing", "try --chunk 1"));
    float *room = calloc(slice, c->token_bytes);
    int status = room ? attach_series(inspection, room, slice) : out_of_memory();
    if (!status)
        status = compare_slices(inspection, slice);
    gander_hooks_clear(own->runner);
    gander_hooks_clear(c->reference.runner);
    free(room);
    return status;
}

static void print_mismatch(const char *what, const Mismatch *mismatch)
{
    printf("%s: %s at position %zu, with an error of %.2g\n", what, mismatch->name,
           mismatch->position, mismatch->error);
}

static void comparison_print(const Comparison *c)
{
    erase_progress();
    if (c->departure.grid)
        print_mismatch("first departure", &c->departure);
    else
        printf("no departure: no error is above %g\n", c->tolerance);
    if (c->difference.grid)
        print_mismatch("first difference", &c->difference);
    else
        puts("no difference: every value is the same");
}

/* The page: a template, in which {{NAME}} is an embedded file and {{data}} the run's numbers. */

enum { DATA_VERSION = 1 };

/* Writes a JSON string in base64. Text from a user or a model is written this way too, so that none
 * can be read as markup. */
static void put_base64(TextBuffer *out, const void *data, size_t size)
{
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    const unsigned char *bytes = data;
    append_string(out, "\"");
    for (size_t at = 0; at < size; at += 3) {
        size_t n = min_size(3, size - at);
        uint32_t group = 0;
        for (size_t i = 0; i < n; i++)
            group |= (uint32_t)bytes[at + i] << (16 - 8 * i);
        for (size_t i = 0; i < 4; i++)
            text_buffer_append_byte(out, i <= n ? digits[group >> (18 - 6 * i) & 63] : '=');
    }
    append_string(out, "\"");
}

static void put_text(TextBuffer *out, const char *key, const char *text)
{
    text_buffer_printf(out, "\"%s\": ", key);
    put_base64(out, text, text ? strlen(text) : 0);
    append_string(out, ", ");
}

static void put_layer(TextBuffer *out, const Grid *grid)
{
    if (grid->layer == GANDER_NO_LAYER)
        append_string(out, "\"layer\": null, ");
    else
        text_buffer_printf(out, "\"layer\": %zu, ", grid->layer);
}

static size_t count_experts(const gander_model *model)
{
    const gander_point *router = NULL;
    for (size_t layer = 0; layer < gander_model_describe(model)->layers && !router; layer++)
        router = find_point(model, layer, "mlp.hook_router_logits");
    return router ? router->token.shape[0] : 0;
}

static void put_model(TextBuffer *out, const char *key, const char *name, const gander_model *model)
{
    const gander_model_info *info = gander_model_describe(model);
    text_buffer_printf(out, "\"%s\": {", key);
    put_text(out, "name", name);
    put_text(out, "architecture", info->architecture);
    put_text(out, "type", info->type);
    put_text(out, "device", info->device);
    put_text(out, "isa", info->isa);
    text_buffer_printf(
        out, "\"exact\": %s, \"layers\": %zu, \"experts\": %zu, \"parameters\": %" PRIu64 "},\n",
        info->precision == GANDER_PRECISION_EXACT ? "true" : "false", info->layers,
        count_experts(model), info->parameters);
}

static void put_scope(TextBuffer *out, const Inspection *inspection)
{
    const Scope *scope = &inspection->scope;
    text_buffer_printf(
        out,
        "\"start\": %zu, \"length\": %zu, \"first\": %zu, \"count\": %zu, \"mapStride\": %zu, "
        "\"heads\": [",
        inspection->start, inspection->sequence.prompt.n_tokens, scope->first, scope->n_tokens,
        scope->map_stride);
    for (size_t i = 0; i < scope->heads.count; i++)
        text_buffer_printf(out, "%s%zu", i ? ", " : "", scope->heads.items[i]);
    append_string(out, "],\n");
}

static void put_mismatch(TextBuffer *out, const char *key, const Mismatch *mismatch)
{
    if (!mismatch->grid)
        return;
    text_buffer_printf(out, "\"%s\": {\"grid\": \"%s\", ", key, mismatch->grid->name);
    put_layer(out, mismatch->grid);
    put_text(out, "name", mismatch->name);
    /* As a string, since JSON has no infinity. */
    text_buffer_printf(out, "\"position\": %zu, \"token\": %d, \"error\": \"%.9g\"},\n",
                       mismatch->position, mismatch->token, mismatch->error);
}

static void put_comparison(TextBuffer *out, const Inspection *inspection)
{
    const Comparison *c = &inspection->comparison;
    const TextList *words = &inspection->arguments->references;
    put_model(out, "reference", c->name, c->reference.model);
    put_mismatch(out, "departure", &c->departure);
    put_mismatch(out, "difference", &c->difference);
    text_buffer_printf(out, "\"tolerance\": %.9g, \"span\": %zu, \"against\": [", c->tolerance,
                       c->span);
    for (size_t i = 0; i < words->count; i++) {
        append_string(out, i ? ", " : "");
        put_base64(out, words->items[i], strlen(words->items[i]));
    }
    append_string(out, "],\n");
}

static void put_grids(TextBuffer *out, const Grids *grids)
{
    static const char *const types[] = {
        [CELL_F32] = "f32", [CELL_BF16] = "bf16", [CELL_I32] = "i32", [CELL_TOKEN] = "i32"};
    append_string(out, "\"grids\": [");
    for (size_t i = 0; i < grids->count; i++) {
        const Grid *grid = &grids->items[i];
        text_buffer_printf(out, "%s\n{\"name\": \"%s\", ", i ? "," : "", grid->name);
        put_layer(out, grid);
        text_buffer_printf(out,
                           "\"type\": \"%s\", \"shape\": [%zu, %zu], \"data\": ", types[grid->cell],
                           grid->rows, grid->columns);
        put_base64(out, grid->data, grid_bytes(grid));
        append_string(out, "}");
    }
    append_string(out, "],\n");
}

static void mark_named_tokens(const Inspection *inspection, bool *named)
{
    for (size_t i = 0; i < inspection->grids.count; i++) {
        const Grid *grid = &inspection->grids.items[i];
        for (size_t j = 0; grid->cell == CELL_TOKEN && j < grid->rows * grid->columns; j++)
            named[((const int32_t *)grid->data)[j]] = true;
    }
    const Comparison *c = &inspection->comparison;
    named[c->departure.token] = named[c->difference.token] = true;
}

/* The bytes of each token that the page names. */
static void put_vocabulary(TextBuffer *out, const Inspection *inspection)
{
    const gander_model *model = inspection->sequence.model;
    const gander_tokenizer *tokenizer = gander_model_tokenizer(model, NULL);
    size_t size = gander_model_describe(model)->vocabulary;
    bool *named = arena_alloc(inspection->arguments->arena, size, sizeof *named);
    out->failed |= !named;
    if (!named)
        return;
    mark_named_tokens(inspection, named);
    append_string(out, "\"vocabulary\": {");
    for (size_t token = 0, written = 0; tokenizer && token < size; token++) {
        if (!named[token])
            continue;
        size_t length;
        const char *bytes = gander_token_bytes(tokenizer, (int32_t)token, &length);
        text_buffer_printf(out, "%s\"%zu\": ", written++ ? ", " : "", token);
        put_base64(out, bytes, length);
    }
    append_string(out, "}");
}

static void put_data(TextBuffer *out, const Inspection *inspection)
{
    text_buffer_printf(out, "{\"version\": %d,\n", DATA_VERSION);
    put_model(out, "model", inspection->arguments->model, inspection->sequence.model);
    put_scope(out, inspection);
    if (inspection->comparison.reference.model)
        put_comparison(out, inspection);
    put_grids(out, &inspection->grids);
    put_vocabulary(out, inspection);
    append_string(out, "}");
}

/* Returns "" if no file has that name. */
static const char *embedded_text(Text name)
{
    for (size_t i = 0; gander_cli_files[i].name; i++)
        if (text_is(name, gander_cli_files[i].name))
            return (const char *)gander_cli_files[i].bytes;
    return "";
}

static int page_save(const Inspection *inspection)
{
    TextBuffer page = {0};
    const char *rest = embedded_text(text_of("page.html"));
    for (const char *mark; (mark = strstr(rest, "{{"));) {
        text_buffer_add(&page, rest, (size_t)(mark - rest));
        Text name = {mark + strlen("{{"), strcspn(mark, "}") - strlen("{{")};
        if (text_is(name, "data"))
            put_data(&page, inspection);
        else
            append_string(&page, embedded_text(name));
        rest = name.bytes + name.length + strlen("}}");
    }
    append_string(&page, rest);
    int status = page.failed ? out_of_memory() : 0;
    gander_error err;
    if (!status && gander_file_save(inspection->arguments->output, page.bytes, page.length, &err))
        status = report(&err);
    text_buffer_free(&page);
    return status;
}

/* Which positions, layers and heads the page draws. The options are read before the model loads,
 * and are checked against it afterwards. */

enum { USUAL_TOKENS = 128, MOST_TOKENS = 1024 };

static size_t last_of(gander_indices indices)
{
    return indices.items[indices.count - 1];
}

static int scope_read(const Arguments *a, Scope *scope)
{
    gander_indices positions;
    CHECK(parse_indices(a, "--layers", a->layers, &scope->layers));
    CHECK(parse_indices(a, "--heads", a->heads, &scope->heads));
    CHECK(parse_indices(a, "--positions", a->positions, &positions));
    if (!positions.count)
        return 0;
    scope->first = positions.items[0];
    scope->n_tokens = positions.count;
    if (last_of(positions) - scope->first >= positions.count || positions.count > MOST_TOKENS)
        return usage_error(a->command,
                           "--positions takes one stretch of at most %d, like 0-99, not \"%s\"",
                           MOST_TOKENS, a->positions);
    return 0;
}

static size_t most_heads(const gander_model *model)
{
    size_t most = 0;
    const gander_point *point;
    for (size_t i = 0; (point = gander_hook_point(model, i)); i++)
        if (point->over_keys && point->token.shape[0] > most)
            most = point->token.shape[0];
    return most;
}

static int scope_fit(Inspection *inspection)
{
    const Sequence *s = &inspection->sequence;
    Scope *scope = &inspection->scope;
    size_t layers = gander_model_describe(s->model)->layers, heads = most_heads(s->model);
    if (scope->layers.count && last_of(scope->layers) >= layers)
        return failure("there is no layer %zu: this model has layers 0 to %zu",
                       last_of(scope->layers), layers - 1);
    if (scope->heads.count && last_of(scope->heads) >= heads)
        return failure("there is no head %zu: this model has heads 0 to %zu", last_of(scope->heads),
                       heads - 1);
    size_t start = inspection->start, end = start + s->prompt.n_tokens;
    if (!scope->n_tokens) {
        scope->n_tokens = min_size(s->prompt.n_tokens, USUAL_TOKENS);
        scope->first = end - scope->n_tokens;
    }
    if (scope->first < start || scope->first + scope->n_tokens > end)
        return failure("--positions %s is outside the prompt, which has positions %zu to %zu",
                       inspection->arguments->positions, start, end - 1);
    scope->tokens = s->prompt.tokens + (scope->first - start);
    scope->n_later = end - scope->first - scope->n_tokens;
    return 0;
}

/* What --against asks for. The reference is the same run, but for what is named. */

static const struct Setting {
    const char *name;
    size_t field;
} settings[] = {
    {"device", offsetof(Arguments, device)},         {"type", offsetof(Arguments, type)},
    {"precision", offsetof(Arguments, precision)},   {"isa", offsetof(Arguments, isa)},
    {"cache-type", offsetof(Arguments, cache_type)}, {"mla", offsetof(Arguments, mla)},
};

static const char **setting_in(Arguments *arguments, const struct Setting *setting)
{
    return (const char **)((char *)arguments + setting->field);
}

static bool is_model(const char *word)
{
    return strpbrk(word, "/.") || path_exists(word);
}

static bool is_accepted(gander_model_options options)
{
    options.size = sizeof options;
    return gander_model_check_options(&options, NULL) != GANDER_ERROR_ARGUMENT;
}

/* Takes NAME=VALUE, or a value alone where it can belong to only one setting. */
static int apply_setting(const char *word, Arguments *reference)
{
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        size_t length = strlen(settings[i].name);
        if (strncmp(word, settings[i].name, length) == 0 && word[length] == '=') {
            *setting_in(reference, &settings[i]) = word + length + 1;
            return 0;
        }
    }
    if (strcmp(word, "fast") == 0 || strcmp(word, "exact") == 0)
        reference->precision = word;
    else if (*word && is_accepted((gander_model_options){.device = word}))
        reference->device = word;
    else if (*word && is_accepted((gander_model_options){.type = word}))
        reference->type = word;
    else
        return usage_error(reference->command,
                           "--against takes a model, a device that `gander devices` lists, a type, "
                           "a precision, isa=NAME, cache-type=TYPE or mla=FORM, not \"%s\"",
                           word);
    return 0;
}

static int reference_options(const Arguments *a, Arguments *reference,
                             gander_model_options *options)
{
    *reference = *a;
    const char *model = NULL;
    for (size_t i = 0; i < a->references.count; i++) {
        if (!is_model(a->references.items[i]))
            continue;
        if (model)
            return usage_error(a->command, "--against takes one model, not both %s and %s", model,
                               a->references.items[i]);
        /* As in `perplexity`, another checkpoint runs as it is stored. */
        reference->model = model = a->references.items[i];
        reference->type = reference->cache_type = reference->tokenizer = NULL;
    }
    for (size_t i = 0; i < a->references.count; i++)
        if (a->references.items[i] != model)
            CHECK(apply_setting(a->references.items[i], reference));
    if (reference->device != a->device) { /* It then runs there alone. */
        reference->prefill_device = reference->split = NULL;
        reference->cpu_experts = false;
    }
    return model_options(reference, options);
}

/* ---- The run ---- */

#define USUAL_TOLERANCE 1e-5

/* inspect refuses a context shift, after which a row of the KV cache no longer has its token's
 * position. */
static int check_fits_context(const Sequence *s, size_t end)
{
    size_t context = gander_model_describe(s->model)->context;
    if (gander_state_dropped(s->state))
        return failure("the state has been through a context shift, which inspect cannot follow; "
                       "give the text instead");
    if (context && end > context)
        return failure("the prompt ends at %zu tokens, but the context holds %zu; shorten it, or "
                       "raise --context",
                       end, context);
    return 0;
}

static int open_model(Inspection *inspection)
{
    Sequence *s = &inspection->sequence;
    CHECK(sequence_open(inspection->arguments, GANDER_TOKENIZER_WANTED, s));
    CHECK(refuse_encoder(inspection->arguments, s->model));
    if (!s->prompt.n_tokens)
        return failure("there is nothing to draw after the state; give some text with -p");
    inspection->start = gander_state_position(s->state);
    CHECK(check_token_ids(s));
    CHECK(check_fits_context(s, inspection->start + s->prompt.n_tokens));
    return scope_fit(inspection);
}

static int open_reference(Inspection *inspection, const Arguments *reference,
                          const gander_model_options *options)
{
    const Arguments *a = inspection->arguments;
    const Sequence *own = &inspection->sequence;
    Comparison *c = &inspection->comparison;
    c->name = reference->model;
    c->tolerance = isnan(a->tolerance) ? USUAL_TOLERANCE : a->tolerance;
    CHECK(sequence_load(reference, options, &c->reference));
    CHECK(check_same_vocabulary(a->model, own, c->name, c->reference.model));
    CHECK(check_fits_context(&c->reference, inspection->start + own->prompt.n_tokens));
    return comparison_declare(inspection);
}

/* Declares and allocates the grids. "tokens" has those that are drawn and the one after, and
 * "compared_tokens" has the first of each column of the comparison. */
static int lay_out_grids(Inspection *inspection)
{
    const Scope *scope = &inspection->scope;
    const Prompt *prompt = &inspection->sequence.prompt;
    size_t span = inspection->comparison.span;
    Grids *grids = &inspection->grids;
    Grid *drawn = grid_declare(grids, "tokens", GANDER_NO_LAYER, CELL_TOKEN, 1,
                               scope->n_tokens + (scope->n_later > 0));
    Grid *compared = span ? grid_declare(grids, "compared_tokens", GANDER_NO_LAYER, CELL_TOKEN, 1,
                                         (prompt->n_tokens + span - 1) / span)
                          : NULL;
    lens_declare(inspection);
    CHECK(probes_declare(inspection));
    CHECK(grids_allocate(inspection->arguments->arena, grids));
    memcpy(drawn->data, scope->tokens, grid_bytes(drawn));
    for (size_t i = 0; compared && i < compared->columns; i++)
        ((int32_t *)compared->data)[i] = prompt->tokens[i * span];
    return 0;
}

static int feed(const Sequence *s, const int32_t *tokens, size_t n_tokens)
{
    gander_input input = {sizeof input, s->state, tokens, n_tokens};
    gander_progress progress = progress_bar();
    gander_error err;
    return n_tokens && gander_feed(s->runner, &input, &progress, &err) ? report(&err) : 0;
}

/* The hooks are attached only now. So effective attention starts at the first drawn token, and all
 * that came before counts as carried state. */
static int observe(Inspection *inspection)
{
    const Sequence *s = &inspection->sequence;
    const Scope *scope = &inspection->scope;
    gander_recording *residuals = NULL;
    int status = lens_record(inspection, &residuals);
    if (!status && !(status = probes_attach(inspection)) &&
        !(status = feed(s, scope->tokens, scope->n_tokens)))
        status = lens_compute(inspection, residuals);
    gander_recording_free(residuals);
    gander_hooks_clear(s->runner);
    return status;
}

static int prepare(const Arguments *a, Inspection *inspection)
{
    Arguments reference;
    gander_model_options options;
    bool compares = a->references.count;
    CHECK(scope_read(a, &inspection->scope));
    if (compares)
        CHECK(reference_options(a, &reference, &options));
    CHECK_CALL(gander_check_writable, a->output);
    CHECK(open_model(inspection));
    size_t layers = gander_model_describe(inspection->sequence.model)->layers;
    inspection->grids.items =
        arena_alloc(a->arena, (layers + 1) * MOST_GRIDS_IN_A_LAYER, sizeof(Grid));
    if (!inspection->grids.items)
        return out_of_memory();
    if (compares)
        CHECK(open_reference(inspection, &reference, &options));
    return lay_out_grids(inspection);
}

static int draw(const Arguments *a, Inspection *inspection)
{
    const Sequence *s = &inspection->sequence;
    const Scope *scope = &inspection->scope;
    if (a->references.count)
        CHECK(comparison_run(inspection));
    CHECK(feed(s, s->prompt.tokens, scope->first - inspection->start));
    CHECK(observe(inspection));
    CHECK(page_save(inspection));
    if (a->references.count)
        comparison_print(&inspection->comparison);
    if (!a->positions && scope->n_tokens < s->prompt.n_tokens)
        warning("the page draws the last %zu of %zu tokens; choose others with --positions",
                scope->n_tokens, s->prompt.n_tokens);
    if (scope->map_stride > 1)
        warning("the page draws the attention of one layer in %zu; choose others with --layers",
                scope->map_stride);
    if (a->save_state)
        CHECK(feed(s, scope->tokens + scope->n_tokens, scope->n_later));
    return save_state(a, s->state);
}

static int inspect(const Arguments *a)
{
    if (!a->output)
        return usage_error(a->command, "inspect needs -o OUT.html");
    if (!isnan(a->tolerance) && !a->references.count)
        return usage_error(a->command, "--tolerance needs --against");
    Inspection inspection = {a};
    int status = prepare(a, &inspection);
    if (!status)
        status = draw(a, &inspection);
    sequence_close(&inspection.comparison.reference);
    sequence_close(&inspection.sequence);
    return status;
}

const Command inspect_command = {
    "inspect",
    "MODEL (-p TEXT | -f FILE | --tokens 1,2,3) -o OUT.html [--against WHAT]... [OPTIONS]",
    "Draw what happened inside a model, as one web page",
    "The page shows the logit lens, attention by head, the recurrent state and expert routing\n"
    "for the last 128 tokens. --against runs the whole prompt again with another model, device,\n"
    "type or precision, or with isa=, cache-type= or mla=, and names where the runs first differ.",
    "  gander inspect model.gguf -p \"The goose is\" -o goose.html\n"
    "  gander inspect model.gguf -f book.txt --positions 0-63 --layers 0,10-12 -o start.html\n"
    "  gander inspect model.gguf -p \"The goose is\" --against ref --against exact -o errors.html",
    TAKES_TEXT | TAKES_TOKENS | TAKES_STATE | TAKES_MODEL_OPTIONS | TAKES_TOKENIZER | FOR_INSPECT,
    inspect,
};
