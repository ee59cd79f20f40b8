/* From the checkpoint's bytes to the backend's: converting, transposing and packing on all threads.
 */
#include "runtime/model.h"

#include "base/pool.h"

#include <string.h>

enum { BURST_BYTES = 32 << 20 }; /* The most of a file that is in memory beside its copy. */

static DataType type_for(const Binding *binding, DataType wanted)
{
    if (binding->role == ROLE_VECTOR || binding->role == ROLE_LOW_RANK ||
        binding->source_type == wanted || binding->weight.columns % type_info(wanted)->block_values)
        return binding->weight.type;
    /* Four bits in the head cost more than anywhere else, and reach the logits undamped. */
    return binding->role == ROLE_HEAD && wanted == TYPE_Q4_0 ? TYPE_Q8_0 : wanted;
}

void choose_weight_types(gander_model *model, const DataType *wanted)
{
    size_t values[TYPE_COUNT] = {0};
    for (Binding *b = model->network.bindings; b; b = b->next) {
        if (wanted)
            b->weight.type = type_for(b, *wanted);
        if (b->role != ROLE_MATRIX)
            continue;
        values[b->weight.type] += b->weight.rows * b->weight.columns;
        if (values[b->weight.type] > values[model->main_type])
            model->main_type = b->weight.type;
    }
}

size_t weight_bytes(const gander_model *model, const Weight *weight)
{
    return round_up(weight->is_vector ? weight->columns * sizeof(float)
                                      : model->device.backend->matrix_bytes(weight),
                    CACHE_LINE);
}

/* Where row i lies in the file, which may keep RoPE's pairs side by side. */
static size_t source_index(const Binding *b, size_t i)
{
    if (!b->interleaved || i % b->head_size >= b->interleaved)
        return i;
    size_t in_head = i % b->head_size, pairs = b->interleaved / 2;
    return i - in_head + 2 * (in_head % pairs) + in_head / pairs;
}

static void load_vector(const Binding *b)
{
    const TypeInfo *type = type_info(b->source_type);
    float *out = b->weight.data;
    for (size_t i = 0; i < b->weight.columns; i++)
        type->decode(out + i, b->source + source_index(b, i) * type->block_bytes, 1);
}

/* `room` holds two rows of floats. */
static void convert_row(const Binding *b, size_t row, uint8_t *out, float *room)
{
    const Weight *w = &b->weight;
    size_t source_bytes = type_bytes(b->source_type, w->columns);
    const uint8_t *source = b->source + source_index(b, row) * source_bytes;
    if (b->transposed) {
        size_t size = type_bytes(b->source_type, 1);
        uint8_t *gathered = (uint8_t *)(room + w->columns);
        for (size_t i = 0; i < w->columns; i++)
            memcpy(gathered + i * size, b->source + (i * w->rows + row) * size, size);
        source = gathered;
    }
    if (w->type == b->source_type) {
        memcpy(out, source, source_bytes);
        return;
    }
    type_info(b->source_type)->decode(room, source, w->columns);
    type_info(w->type)->encode(out, room, w->columns);
}

typedef struct Loading {
    const gander_model *model;
    const Binding *binding;
    size_t first_row;
    float *scratch; /* For each thread: two rows of floats, then a group of converted rows. */
    size_t scratch_floats;
    Pool *pool;
} Loading;

static void load_group(void *context, size_t task, size_t thread)
{
    const Loading *l = context;
    const Binding *b = l->binding;
    const Weight *w = &b->weight;
    size_t first = l->first_row + task * WEIGHT_ROW_GROUP;
    size_t n_rows = min_size(WEIGHT_ROW_GROUP, w->rows - first);
    const uint8_t *rows = b->source + first * type_bytes(b->source_type, w->columns);
    if (b->transposed || b->interleaved || w->type != b->source_type) {
        float *room = l->scratch + thread * l->scratch_floats;
        uint8_t *converted = (uint8_t *)(room + 2 * w->columns);
        for (size_t i = 0; i < n_rows; i++)
            convert_row(b, first + i, converted + i * type_bytes(w->type, w->columns), room);
        rows = converted;
    }
    l->model->device.backend->store_rows(w, first, n_rows, rows);
}

static gander_status load_matrix(Loading *l, const gander_progress *progress, gander_error *err)
{
    const Binding *b = l->binding;
    size_t row_bytes = type_bytes(b->source_type, b->weight.columns);
    size_t burst_rows = round_up(BURST_BYTES / row_bytes + 1, WEIGHT_ROW_GROUP);
    size_t done = (size_t)((uint8_t *)b->weight.data - l->model->weights);
    for (l->first_row = 0; l->first_row < b->weight.rows; l->first_row += burst_rows) {
        TRY(progress_report(progress, "loading",
                            done + l->first_row * type_bytes(b->weight.type, b->weight.columns),
                            l->model->weights_size, err));
        size_t n_rows = min_size(burst_rows, b->weight.rows - l->first_row);
        pool_run(l->pool, divide_up(n_rows, WEIGHT_ROW_GROUP), load_group, l);
        checkpoint_release(l->model->network.checkpoint, b->source + l->first_row * row_bytes,
                           n_rows * row_bytes);
    }
    return GANDER_OK;
}

gander_status load_weights(gander_model *model, const gander_progress *progress, gander_error *err)
{
    uint8_t *next = model->weights = pages_alloc(model->weights_size);
    if (!next)
        return FAIL(err, GANDER_ERROR_MEMORY,
                    "out of memory for %zu MiB of weights; free some, or use a smaller --type",
                    divide_up(model->weights_size, 1 << 20));
    Loading l = {model};
    for (Binding *b = model->network.bindings; b; b = b->next) {
        b->weight.data = next;
        next += weight_bytes(model, &b->weight);
        l.scratch_floats = max_size(l.scratch_floats, (2 + WEIGHT_ROW_GROUP) * b->weight.columns);
    }
    l.scratch = mem_alloc(model->device.threads, l.scratch_floats * sizeof *l.scratch);
    gander_status status =
        l.scratch ? pool_create(model->device.threads, &l.pool, err) : FAIL_MEMORY(err);
    for (l.binding = model->network.bindings; l.binding && !status; l.binding = l.binding->next) {
        if (l.binding->weight.is_vector)
            load_vector(l.binding);
        else
            status = load_matrix(&l, progress, err);
    }
    pool_free(l.pool);
    free(l.scratch);
    TRY(status);
    return progress_report(progress, "loading", model->weights_size, model->weights_size, err);
}
