/* Reading a bound weight's values from its tensors. */
#include "models/binding.h"

#include <math.h>
#include <string.h>

static float scale_at(const Source *s, size_t index)
{
    const Tensor *t = s->tensor;
    size_t columns = t->shape[t->rank - 1], rows = t->rank > 1 ? t->shape[t->rank - 2] : 1;
    size_t row = index / columns;
    size_t block_row = row / rows * divide_up(rows, s->block_rows) + row % rows / s->block_rows;
    size_t at =
        block_row * divide_up(columns, s->block_columns) + index % columns / s->block_columns;
    float scale;
    const TypeInfo *type = type_info(s->scales->type);
    type->decode(&scale, s->scales->data + at % s->scales->n_values * type->block_bytes, 1);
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

static bool reads_across(const Place *place)
{
    return place->turned || place->transposed_rows;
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
                     b->place.turned ? place_index(&b->place, entry, column, row)
                                     : place_index(&b->place, entry, row, column),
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
        memcpy(out, b->computed, columns * sizeof *out);
        return;
    }
    if (reads_across(&b->place))
        read_across(b, entry, first_row, n_rows, out);
    else
        for (size_t at = 0, run = place_run(&b->place); at < n_rows * columns; at += run)
            read_run(binding_source(b, entry),
                     place_index(&b->place, entry, first_row + at / columns, at % columns), run,
                     out + at);
    for (size_t i = 0; b->place.coding && i < n_rows * columns; i++)
        out[i] = b->place.coding == CODING_LESS_ONE ? out[i] + 1 : -expf(out[i]);
}

static bool lies_in_rows(const Binding *b, DataType type)
{
    if (!b->sources || reads_across(&b->place) || b->place.tile_columns)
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
    return lies_in_rows(b, type) && (b->keeps_scales || !has_scales(b));
}

bool binding_can_keep_scales(const Binding *b)
{
    DataType type = b->weight.type;
    if ((type_info(type)->block_values == 1 && type != TYPE_F8_E4M3) || !lies_in_rows(b, type))
        return false;
    for (size_t entry = 0; entry < b->weight.count; entry++) {
        const Source *s = binding_source(b, entry);
        if (!s->scales || s->scales->n_values == 1)
            continue;
        const Tensor *t = s->tensor;
        bool one_each = t->rank == 3 && t->shape[0] == b->weight.count &&
                        s->scales->n_values == b->weight.count;
        if (!one_each)
            return false;
    }
    return true;
}

gander_status binding_load_scales(Binding *b, Network *network, gander_error *err)
{
    if (!b->keeps_scales || !has_scales(b))
        return GANDER_OK;
    float *scales = arena_alloc(&network->arena, b->weight.count, sizeof *scales);
    if (!scales)
        return FAIL_MEMORY(err);
    for (size_t entry = 0; entry < b->weight.count; entry++) {
        const Source *s = binding_source(b, entry);
        scales[entry] = s->scales ? scale_at(s, place_index(&b->place, entry, 0, 0)) : 1;
        if (!isfinite(scales[entry]))
            return FAIL_DAMAGED(err, "%s: tensor %s has values that are not finite",
                                checkpoint_name(network->checkpoint), s->scales->name);
    }
    b->weight.scales = scales;
    return GANDER_OK;
}

const uint8_t *binding_row(const Binding *b, size_t entry, size_t row)
{
    const Tensor *tensor = binding_source(b, entry)->tensor;
    return tensor->data + type_bytes(tensor->type, place_index(&b->place, entry, row, 0));
}

void binding_release(const Binding *b, const Checkpoint *checkpoint, size_t entry, size_t first_row,
                     size_t n_rows)
{
    if (!b->sources)
        return;
    const Tensor *tensor = binding_source(b, entry)->tensor;
    const uint8_t *from = tensor->data, *to = from + tensor->size;
    if (!reads_across(&b->place) && !b->place.paired && !b->place.tile_rows) {
        from = binding_row(b, entry, first_row);
        to = binding_row(b, entry, first_row + n_rows - 1) +
             type_bytes(tensor->type, b->weight.columns);
    }
    checkpoint_release(checkpoint, from, (size_t)(to - from));
}
