#include "runtime/patches.h"

#include <math.h>

#define ROPE_BASE 10000.0

typedef struct Patch {
    size_t y, x;
} Patch;

static Patch patch_at(const Patches *p, size_t index)
{
    size_t side = p->patching->token_side, columns = p->image->columns;
    size_t token = index / (side * side), within = index % (side * side);
    return (Patch){token / columns * side + within / side, token % columns * side + within % side};
}

/* Each of the next three writes one row, and returns where the next begins. */
static float *fill_pixels(const Patches *p, Patch at, float *out)
{
    const Patching *patching = p->patching;
    size_t side = patching->patch_side, stride = p->image->width * COLOURS;
    const uint8_t *corner = p->image->pixels + at.y * side * stride + at.x * side * COLOURS;
    for (size_t colour = 0; colour < COLOURS; colour++)
        for (size_t y = 0; y < side; y++)
            for (size_t x = 0; x < side; x++)
                *out++ = ((float)corner[y * stride + x * COLOURS + colour] / 255 -
                          patching->mean[colour]) /
                         patching->deviation[colour];
    return out;
}

/* A place between two rows, or two columns, of the table. */
typedef struct Between {
    size_t before, after;
    float fraction;
} Between;

/* The table is stretched over the image, so that their corners meet. */
static Between place_in_table(size_t index, size_t count, size_t table_side)
{
    double place = (double)(index * (table_side - 1)) / (double)max_size(count - 1, 1);
    size_t before = (size_t)place;
    return (Between){before, min_size(before + 1, table_side - 1), (float)(place - floor(place))};
}

static float *fill_place(const Patches *p, Patch at, float *out)
{
    size_t side = p->patching->table_side, width = p->patching->table->columns;
    Between y = place_in_table(at.y, p->rows, side), x = place_in_table(at.x, p->columns, side);
    const float *above = p->table + y.before * side * width;
    const float *below = p->table + y.after * side * width;
    for (size_t i = 0, left = x.before * width, right = x.after * width; i < width; i++) {
        float top = above[left + i] + x.fraction * (above[right + i] - above[left + i]);
        float bottom = below[left + i] + x.fraction * (below[right + i] - below[left + i]);
        out[i] = top + y.fraction * (bottom - top);
    }
    return out + width;
}

/* The first half of a head's pairs turn by the patch's row, and the second by its column. */
static float *fill_angles(const Patches *p, Patch at, float *out)
{
    size_t quarter = p->patching->head_size / 4;
    for (size_t is_sine = 0; is_sine < 2; is_sine++, out += 2 * quarter) {
        memcpy(out, p->turns + (2 * at.y + is_sine) * quarter, quarter * sizeof *out);
        memcpy(out + quarter, p->turns + (2 * at.x + is_sine) * quarter, quarter * sizeof *out);
    }
    return out;
}

void patches_fill(const Patches *patches, const char *port, size_t first, size_t count, float *out)
{
    float *(*fill)(const Patches *, Patch, float *) = strcmp(port, PORT_PIXELS) == 0 ? fill_pixels
                                                      : strcmp(port, PORT_PLACES) == 0
                                                          ? fill_place
                                                          : fill_angles;
    for (size_t index = first; index < first + count; index++)
        out = fill(patches, patch_at(patches, index), out);
}

gander_status patches_open(Patches *p, const gander_image *image, gander_error *err)
{
    const Patching *patching = tower_patching(&image->tower->network);
    *p = (Patches){&image->info, patching, image->info.rows * patching->token_side,
                   image->info.columns * patching->token_side};
    size_t longer = max_size(p->rows, p->columns), quarter = patching->head_size / 4;
    Weight table = weight_entry(patching->table, 0);
    p->turns = mem_alloc(longer, 2 * quarter * sizeof *p->turns);
    p->table = mem_alloc(table.rows, table.columns * sizeof *p->table);
    if (!p->turns || !p->table)
        return FAIL_MEMORY(err);
    for (size_t at = 0; at < longer; at++) {
        for (size_t i = 0; i < quarter; i++) {
            double angle = (double)at * pow(ROPE_BASE, -(double)i / (double)quarter);
            p->turns[2 * at * quarter + i] = (float)cos(angle);
            p->turns[(2 * at + 1) * quarter + i] = (float)sin(angle);
        }
    }
    const Device *device = &image->tower->device;
    return device->backend->read_rows(device, &table, 0, table.rows, p->table, err);
}

void patches_close(Patches *patches)
{
    free(patches->table);
    free(patches->turns);
}
