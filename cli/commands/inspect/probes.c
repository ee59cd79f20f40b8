/* Hooks that reduce activations to grids as they come, so that no state is ever kept. */
#include "inspect.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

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

enum { N_MEASURES = sizeof measures / sizeof *measures };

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

int probes_declare(Inspection *inspection)
{
    const gander_model *model = inspection->sequence.model;
    Scope *scope = &inspection->scope;
    size_t layers = gander_model_describe(model)->layers;
    if (!(inspection->probes = calloc(layers * N_MEASURES, sizeof *inspection->probes)))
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

int probes_attach(Inspection *inspection)
{
    int status = 0;
    for (size_t i = 0; i < inspection->n_probes && !status; i++) {
        Probe *probe = &inspection->probes[i];
        status = read_point(inspection->sequence.runner, probe->point,
                            (gander_selection){.heads = probe->heads}, reduce, probe);
    }
    return status;
}
