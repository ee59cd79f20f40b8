/* The grids that the page draws, and the hook points that fill them. The inspector knows no
 * architecture: it asks each layer which hook points it has. */
#include "inspect.h"

#include <math.h>
#include <string.h>

enum { MOST_PAGE_MIB = 256 }; /* Half of the longest string that Chromium takes. */

static const char choose_less[] = "choose fewer with --positions, --layers or --heads";

Grid *grid_declare(Grids *grids, const char *name, size_t layer, Cell cell, size_t rows,
                   size_t columns)
{
    Grid *grid = &grids->items[grids->count++];
    *grid = (Grid){name, layer, cell, rows, columns};
    return grid;
}

size_t grid_bytes(const Grid *grid)
{
    return grid->rows * grid->columns * (grid->cell == CELL_BF16 ? 2 : 4);
}

int check_memory(double bytes, const char *purpose, const char *advice)
{
    size_t usable = gander_usable_memory();
    if (bytes <= (double)usable)
        return 0;
    return failure("%s needs %.0f MiB of memory, and %zu MiB are free; %s", purpose,
                   bytes / (1 << 20), usable >> 20, advice);
}

int grids_allocate(Arena *arena, Grids *grids)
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

const gander_point *find_point(const gander_model *model, size_t layer, const char *part)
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

size_t values_from_axis(const gander_tensor *tensor, size_t axis)
{
    size_t count = 1;
    for (; axis < tensor->rank; axis++)
        count *= tensor->shape[axis];
    return count;
}

int read_point(gander_runner *runner, const gander_point *point, gander_selection selection,
               gander_hook hook, void *user)
{
    selection.size = sizeof selection;
    selection.pattern = point->token.name;
    gander_hook_options options = {sizeof options, &selection, hook, user, .reads_only = true};
    CHECK_CALL(gander_hook_attach, runner, &options, NULL);
    return 0;
}

/* The drawn positions among those that hooks see, as a selection takes them. */
static gander_indices drawn_positions(const Inspection *inspection)
{
    const Scope *scope = &inspection->scope;
    bool are_all = scope->n_tokens == scope->end - first_observed(inspection);
    return (gander_indices){scope->positions, are_all ? 0 : scope->n_tokens};
}

static bool scope_has_layer(const Scope *scope, size_t layer)
{
    for (size_t i = 0; i < scope->layers.count; i++)
        if (scope->layers.items[i] == layer)
            return true;
    return !scope->layers.count;
}

/* Hooks that reduce activations to grids as they come, so that no state is ever kept. */

enum { USUAL_MAP_BYTES = 6 << 20, USUAL_MAP_BYTES_WITH_PICTURES = 18 << 20 };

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
    const Scope *scope;
    const Pictures *pictures;
    Grid *grid, *over_pictures;
} Probe;

static void copy_rows(const Probe *probe, const gander_activation *seen)
{
    size_t row_bytes = grid_bytes(probe->grid) / probe->grid->rows;
    memcpy((char *)probe->grid->data + scope_row(probe->scope, seen->position) * row_bytes,
           seen->tensor.data, seen->n_tokens * row_bytes);
}

static void take_norms(const Probe *probe, const gander_activation *seen)
{
    size_t heads = probe->grid->columns, size = values_from_axis(&seen->tensor, 2);
    float *norms = (float *)probe->grid->data + scope_row(probe->scope, seen->position) * heads;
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
 * to its own. A folded image has the sum over its keys. */
static size_t cells_before(size_t row)
{
    return row * (row + 3) / 2;
}

static size_t picture_cells(const Inspection *inspection)
{
    const Pictures *p = &inspection->pictures;
    return (inspection->scope.n_tokens - p->first_row) * p->n_keys;
}

static uint16_t sum_of_keys(const float *weights, size_t first, size_t end)
{
    double sum = 0;
    for (size_t key = first; key < end; key++)
        sum += weights[key];
    return to_bf16((float)sum);
}

static void take_pictures(const Probe *probe, size_t head, size_t row, const float *weights)
{
    const Pictures *p = probe->pictures;
    uint16_t *cells = (uint16_t *)probe->over_pictures->data +
                      head * probe->over_pictures->columns + (row - p->first_row) * p->n_keys;
    for (const Picture *picture = p->items; picture < p->items + p->count; picture++)
        for (size_t i = 0, key = picture->position; i < picture->image->n_tokens; i++, key++)
            *cells++ = key <= probe->scope->positions[row] ? to_bf16(weights[key]) : 0;
}

static void take_maps(const Probe *probe, const gander_activation *seen)
{
    const Scope *scope = probe->scope;
    size_t n_keys = seen->tensor.shape[2], first_row = scope_row(scope, seen->position);
    const float *weights = seen->tensor.data;
    for (size_t head = 0; head < probe->grid->rows; head++) {
        uint16_t *map = (uint16_t *)probe->grid->data + head * probe->grid->columns;
        for (size_t row = first_row; row < first_row + seen->n_tokens; row++, weights += n_keys) {
            uint16_t *cells = map + cells_before(row);
            cells[0] = sum_of_keys(weights, 0, scope->first);
            for (size_t i = 0, key = scope->first; i <= row; key = scope->positions[i++] + 1)
                cells[1 + i] = sum_of_keys(weights, key, scope->positions[i] + 1);
            if (probe->over_pictures && row >= probe->pictures->first_row)
                take_pictures(probe, head, row, weights);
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
static size_t choose_map_stride(const Inspection *inspection)
{
    const Scope *scope = &inspection->scope;
    const gander_model *model = inspection->sequence.model;
    size_t maps = 0;
    for (size_t layer = 0; layer < gander_model_describe(model)->layers; layer++)
        for (const struct Measure *m = measures; m < measures + N_MEASURES; m++) {
            const gander_point *point = find_point(model, layer, m->point);
            maps += point && m->reduction == MAPS ? count_heads(scope, point) : 0;
        }
    size_t bytes =
        maps * (cells_before(scope->n_tokens) + picture_cells(inspection)) * sizeof(uint16_t);
    size_t usual = inspection->pictures.count ? USUAL_MAP_BYTES_WITH_PICTURES : USUAL_MAP_BYTES;
    return scope->layers.count ? 1 : 1 + bytes / usual;
}

static void declare_probe(Inspection *inspection, const struct Measure *m,
                          const gander_point *point)
{
    const Scope *scope = &inspection->scope;
    Probe probe = {point, m->reduction, .scope = scope, &inspection->pictures};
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
    if (m->reduction == MAPS && inspection->pictures.count)
        probe.over_pictures = grid_declare(&inspection->grids, "image_attention", point->layer,
                                           cell, rows, picture_cells(inspection));
    inspection->probes[inspection->n_probes++] = probe;
}

int probes_declare(Inspection *inspection)
{
    const gander_model *model = inspection->sequence.model;
    Scope *scope = &inspection->scope;
    size_t layers = gander_model_describe(model)->layers;
    if (!(inspection->probes = arena_alloc(inspection->arguments->arena, layers * N_MEASURES,
                                           sizeof *inspection->probes)))
        return out_of_memory();
    scope->map_stride = choose_map_stride(inspection);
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

int probes_attach(Inspection *inspection)
{
    for (Probe *probe = inspection->probes; probe < inspection->probes + inspection->n_probes;
         probe++)
        CHECK(read_point(inspection->sequence.runner, probe->point,
                         (gander_selection){.heads = probe->heads, drawn_positions(inspection)},
                         reduce, probe));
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
void lens_declare(Inspection *inspection)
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

int lens_record(const Inspection *inspection, gander_recording **residuals)
{
    static const char pattern[] = "blocks.*.hook_resid_post";
    const Scope *scope = &inspection->scope;
    size_t last = last_layer(inspection);
    gander_indices drawn = drawn_positions(inspection);
    gander_selection selections[] = {
        {sizeof *selections, pattern, scope->layers, .positions = drawn},
        {sizeof *selections, pattern, {&last, 1}, .positions = drawn}};
    gander_recording_options options = {sizeof options, selections, 2, .position = scope->first,
                                        .n_tokens = scope->end - scope->first};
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
            size_t next = scope->positions[row] + 1;
            bool has_next = next < scope->end + scope->n_later;
            summarize(grids, row, logits + (row - at) * info->vocabulary, info->vocabulary,
                      has_next ? &scope->tokens[next - scope->first] : NULL);
        }
    }
    return 0;
}

int lens_compute(const Inspection *inspection, const gander_recording *residuals)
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
