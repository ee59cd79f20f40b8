/* Reading a bound weight's values from its tensors. */
#include "models/loading/binding.h"

#include <math.h>
#include <string.h>

/* Which of its scales goes with a tensor's value. */
static size_t scale_index(const Source *s, size_t index)
{
    const Tensor *t = s->tensor;
    size_t columns = t->shape[t->rank - 1], rows = t->rank > 1 ? t->shape[t->rank - 2] : 1;
    size_t row = index / columns;
    size_t block_row = row / rows * divide_up(rows, s->block_rows) + row % rows / s->block_rows;
    size_t at =
        block_row * divide_up(columns, s->block_columns) + index % columns / s->block_columns;
    return at % s->scales->n_values;
}

static float scale_at(const Source *s, size_t index)
{
    float scale;
    const TypeInfo *type = type_info(s->scales->type);
    type->decode(&scale, s->scales->data + scale_index(s, index) * type->block_bytes, 1);
    return scale;
}

/* Consecutive values, which need not start or end with a block. */
static void read_run(const Source *s, size_t index, size_t n, float *out)
{
    const Tensor *tensor = s->tensor;
    const TypeInfo *type = type_info(tensor->type);
    for (size_t done = 0, step; done < n; done += step) {
        size_t skipped = (index + done) % type->block_values, left = n - done;
        const uint8_t *blocks = tensor->data + type_bytes(tensor->type, index + done);
        if (skipped == 0 && left >= type->block_values) {
            step = left - left % type->block_values;
            type->decode(out + done, blocks, step);
        } else {
            float block[LARGEST_BLOCK];
            type->decode(block, blocks, type->block_values);
            step = min_size(left, type->block_values - skipped);
            memcpy(out + done, block + skipped, step * sizeof *out);
        }
    }
    for (size_t i = 0; s->scales && i < n;) {
        size_t column = (index + i) % tensor->shape[tensor->rank - 1];
        size_t end = min_size(n, i + s->block_columns - column % s->block_columns);
        for (float scale = scale_at(s, index + i); i < end; i++)
            out[i] *= scale;
    }
}

static bool reads_across(const View *view)
{
    return view->turned || view->transposed_rows;
}

static void read_across(const Binding *b, size_t entry, size_t first_row, size_t n_rows, float *out)
{
    enum { RUN = 32 };
    size_t columns = b->weight.columns;
    for (size_t done = 0; done < n_rows; done += RUN) {
        size_t row = first_row + done, n = min_size(RUN, n_rows - done);
        for (size_t column = 0; column < columns; column++) {
            float run[RUN];
            read_run(binding_source(b, entry),
                     b->view.turned ? view_index(&b->view, entry, column, row)
                                    : view_index(&b->view, entry, row, column),
                     n, run);
            for (size_t i = 0; i < n; i++)
                out[(done + i) * columns + column] = run[i];
        }
    }
}

void binding_read(const Binding *b, size_t entry, size_t first_row, size_t n_rows, float *out)
{
    size_t columns = b->weight.columns;
    if (b->computed) {
        memcpy(out, b->computed + first_row * columns, n_rows * columns * sizeof *out);
        return;
    }
    if (reads_across(&b->view))
        read_across(b, entry, first_row, n_rows, out);
    else
        for (size_t at = 0, run = view_run(&b->view); at < n_rows * columns; at += run)
            read_run(binding_source(b, entry),
                     view_index(&b->view, entry, first_row + at / columns, at % columns), run,
                     out + at);
    for (size_t i = 0; b->view.coding && i < n_rows * columns; i++)
        out[i] = b->view.coding == CODING_LESS_ONE ? out[i] + 1 : -expf(out[i]);
}

static bool lies_in_rows(const Binding *b, DataType type)
{
    if (!b->sources || reads_across(&b->view) || b->view.column_run ||
        b->view.columns % type_info(type)->block_values)
        return false;
    for (size_t entry = 0; entry < b->weight.count; entry++)
        if (binding_source(b, entry)->tensor->type != type)
            return false;
    return true;
}

static bool has_scales(const Binding *b)
{
    for (size_t entry = 0; entry < b->weight.count; entry++)
        if (binding_source(b, entry)->scales)
            return true;
    return false;
}

bool binding_has_rows(const Binding *b, DataType type)
{
    return lies_in_rows(b, type) && !b->view.tile_columns && (b->keeps_scales || !has_scales(b));
}

/* Whether a row's first scale is always that of the first in its run of `n_rows`. */
static bool rows_share_scales(const Binding *b, size_t n_rows)
{
    const View *v = &b->view;
    for (size_t entry = 0; entry < b->weight.count; entry++) {
        const Source *s = binding_source(b, entry);
        const Tensor *t = s->tensor;
        bool begins_matrix =
            v->tensor_per_entry || (t->rank > 2 && v->entry_rows == t->shape[t->rank - 2]);
        if (entry > 0 && begins_matrix && s->block_rows == b->sources->block_rows)
            continue; /* It is like the first. */
        for (size_t row = 0; s->scales && row < b->weight.rows; row++)
            if (scale_index(s, view_index(v, entry, row, 0)) !=
                scale_index(s, view_index(v, entry, row - row % n_rows, 0)))
                return false;
    }
    return true;
}

/* How many columns share a scale: all, or the largest power of two that never spans two blocks. */
static size_t columns_sharing_scales(const Binding *b)
{
    size_t sizes = 0;
    for (size_t entry = 0; entry < b->weight.count; entry++) {
        const Source *s = binding_source(b, entry);
        if (s->scales && s->block_columns < b->view.row_length)
            sizes |= s->block_columns | b->view.tile_columns | b->view.first_column;
    }
    return sizes ? sizes & -sizes : b->weight.columns;
}

bool binding_keep_scales(Binding *b)
{
    Weight *w = &b->weight;
    bool is_fp8 = w->type == TYPE_F8_E4M3;
    if (!lies_in_rows(b, w->type) ||
        (!is_fp8 && (type_info(w->type)->block_values == 1 || b->view.tile_columns)))
        return false;
    if (has_scales(b)) {
        size_t columns = columns_sharing_scales(b);
        if (columns == w->columns && rows_share_scales(b, w->rows))
            w->scales = (WeightScales){w->rows, columns};
        else if (is_fp8 && (columns == w->columns || columns >= FEWEST_SCALED_COLUMNS))
            w->scales = (WeightScales){
                rows_share_scales(b, WEIGHT_ROW_GROUP) ? WEIGHT_ROW_GROUP : 1, columns};
        else
            return false;
    }
    return b->keeps_scales = true;
}

gander_status binding_load_scales(Binding *b, Network *network, gander_error *err)
{
    Weight *w = &b->weight;
    if (!scales_in_matrix(w))
        return GANDER_OK;
    float *next = arena_alloc(&network->arena, w->count, scales_in_matrix(w) * sizeof *next);
    if (!next)
        return FAIL_MEMORY(err);
    w->scales.values = next;
    for (size_t entry = 0; entry < w->count; entry++) {
        const Source *s = binding_source(b, entry);
        for (size_t row = 0; row < w->rows; row += w->scales.rows) {
            for (size_t column = 0; column < w->columns; column += w->scales.columns) {
                *next = s->scales ? scale_at(s, view_index(&b->view, entry, row, column)) : 1;
                if (s->scales && !isfinite(*next))
                    return FAIL_DAMAGED(err, "%s: tensor %s has values that are not finite",
                                        checkpoint_name(network->checkpoint), s->scales->name);
                next++;
            }
        }
    }
    return GANDER_OK;
}

const uint8_t *binding_rows(const Binding *b, size_t entry, size_t first_row, size_t n_rows,
                            uint8_t *room)
{
    const Tensor *t = binding_source(b, entry)->tensor;
    size_t columns = b->weight.columns, run = view_run(&b->view), in_order = 1;
    const uint8_t *first = binding_row(b, entry, first_row);
    while (in_order < n_rows && binding_row(b, entry, first_row + in_order) ==
                                    first + type_bytes(t->type, in_order * columns))
        in_order++;
    if (in_order == n_rows && run == columns)
        return first;
    for (size_t at = 0; at < n_rows * columns; at += run) {
        size_t index = view_index(&b->view, entry, first_row + at / columns, at % columns);
        memcpy(room + type_bytes(t->type, at), t->data + type_bytes(t->type, index),
               type_bytes(t->type, run));
    }
    return room;
}

const uint8_t *binding_row(const Binding *b, size_t entry, size_t row)
{
    const Tensor *tensor = binding_source(b, entry)->tensor;
    return tensor->data + type_bytes(tensor->type, view_index(&b->view, entry, row, 0));
}

void binding_release(const Binding *b, const Checkpoint *checkpoint, size_t entry, size_t first_row,
                     size_t n_rows)
{
    if (!b->sources)
        return;
    const Tensor *tensor = binding_source(b, entry)->tensor;
    const uint8_t *from = tensor->data, *to = from + tensor->size;
    if (!reads_across(&b->view) && !b->view.paired && !b->view.tile_rows) {
        from = binding_row(b, entry, first_row);
        to = binding_row(b, entry, first_row + n_rows - 1) +
             type_bytes(tensor->type, b->weight.columns);
    }
    checkpoint_release(checkpoint, from, (size_t)(to - from));
}
