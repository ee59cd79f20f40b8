/* What each head would have if the step multiplied head by head. */
#include "hooks/table.h"
#include "hooks/vectors.h"

enum { ROWS_AT_ONCE = 2 * WEIGHT_ROW_GROUP };

gander_status probe_results(ProbeCall *call, gander_error *err)
{
    const HeadResults *op = &call->probe->results;
    const Weight *matrix = op->matrix;
    Table results = table_create(call, 0);
    float *rows = TAKE(call, float, ROWS_AT_ONCE * matrix->columns);
    if (!call->values || !results.n_rows)
        return GANDER_OK;
    const Device *device = call->hooks->device;
    const float *factors = vector_floats(op->factors);
    size_t size = matrix->columns / op->heads;
    for (size_t first = 0; first < matrix->rows; first += ROWS_AT_ONCE) {
        size_t count = min_size(ROWS_AT_ONCE, matrix->rows - first);
        TRY(device->backend->read_rows(device, matrix, first, count, rows, err));
        for (size_t head = 0; head < op->heads; head++) {
            size_t column = tiled_head(head, op->heads, op->key_heads) * size;
            for (size_t row = 0; row < call->rows->count; row++) {
                const float *x = call->values[0] + row * matrix->columns + column;
                float *cell = table_cell(&results, row, head);
                for (size_t i = 0; cell && i < count; i++)
                    cell[first + i] = dot(rows + i * matrix->columns + column, x, size) *
                                      (factors ? factors[first + i] : 1);
            }
        }
    }
    return table_show(&results, err);
}

gander_status read_head_matrix(const ProbeCall *call, const Weight *stack, size_t head, float *out,
                               gander_error *err)
{
    const Device *device = call->hooks->device;
    Weight matrix = weight_entry(stack, head);
    return device->backend->read_rows(device, &matrix, 0, matrix.rows, out, err);
}

/* The tap of latent attention has the queries' two parts, the latent, and the rotated key. */
typedef struct Latent {
    const ProbeCall *call;
    size_t size, rotated, latent, value_size;
    float *matrix;
} Latent;

static gander_status show_queries(const Latent *l, Table *queries, gander_error *err)
{
    const ProbeCall *call = l->call;
    size_t heads = call->op->attention.heads, count = call->rows->count * heads;
    float *plain = call->values[0], *rotated = call->values[1], *cell;
    for (size_t i = 0; i < count; i++) {
        if (!(cell = table_cell(queries, i / heads, i % heads)))
            continue;
        memcpy(cell, plain + i * l->size, l->size * sizeof *cell);
        memcpy(cell + l->size, rotated + i * l->rotated, l->rotated * sizeof *cell);
    }
    TRY(table_show(queries, err));
    for (size_t i = 0; i < count; i++) {
        if (!(cell = table_edit(queries, i / heads, i % heads)))
            continue;
        memcpy(plain + i * l->size, cell, l->size * sizeof *cell);
        memcpy(rotated + i * l->rotated, cell + l->size, l->rotated * sizeof *cell);
    }
    return GANDER_OK;
}

static gander_status show_expanded(const Latent *l, Table *table, bool values, gander_error *err)
{
    const ProbeCall *call = l->call;
    for (size_t head = 0; head < call->op->attention.heads; head++) {
        if (!table_wants_head(table, head))
            continue;
        TRY(read_head_matrix(call,
                             values ? call->op->attention.to_value : call->op->attention.to_latent,
                             head, l->matrix, err));
        for (size_t row = 0; row < call->rows->count; row++) {
            const float *latent = call->values[2] + row * l->latent;
            float *cell = table_cell(table, row, head);
            if (cell && values) {
                apply(cell, l->matrix, latent, l->value_size, l->latent);
            } else if (cell) {
                apply_transposed(call->kernels, cell, l->matrix, latent, l->latent, l->size);
                memcpy(cell + l->size, call->values[3] + row * l->rotated,
                       l->rotated * sizeof *cell);
            }
        }
    }
    return table_show(table, err);
}

gander_status probe_latent_heads(ProbeCall *call, gander_error *err)
{
    const AttentionOp *op = &call->op->attention;
    Latent l = {call, op->to_latent->columns,
                plan_width(call->plan, op->rotated_queries) / op->heads, op->to_latent->rows,
                op->to_value->rows};
    Table queries = table_create(call, LATENT_Q), keys = table_create(call, LATENT_K),
          values = table_create(call, LATENT_V);
    l.matrix = TAKE(call, float, l.latent *max_size(l.size, l.value_size));
    if (!call->values)
        return GANDER_OK;
    TRY(show_queries(&l, &queries, err));
    TRY(show_expanded(&l, &keys, false, err));
    return show_expanded(&l, &values, true, err);
}
