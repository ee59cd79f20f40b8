/* Finding what is not zero in one token, where skipping the rest pays. */
#include "backend/cpu/product.h"

#include <string.h>

/* The most that may be left, in percent. Scattered reads are slower, and quads share their lines.
 */
enum { MOST_COLUMNS = 40, MOST_BYTE_QUADS = 45, MOST_NIBBLE_QUADS = 25 };

static bool list_columns(Nonzeros *list, const float *x, size_t columns)
{
    for (size_t i = 0; i < columns; i++) {
        list->items[list->count] = (uint32_t)i;
        list->count += x[i] != 0;
    }
    return 100 * list->count <= MOST_COLUMNS * columns;
}

static bool list_quads(Nonzeros *list, const ActivationBlock *x, size_t columns, size_t most)
{
    size_t n_quads = 0;
    for (size_t block = 0; block < columns / QUANT_BLOCK; block++) {
        uint32_t quads[BLOCK_QUADS], item = (uint32_t)block << BLOCK_QUADS;
        memcpy(quads, x[block].codes, sizeof quads);
        for (size_t i = 0; i < BLOCK_QUADS; i++) {
            item |= (uint32_t)(quads[i] != 0) << i;
            n_quads += quads[i] != 0;
        }
        list->items[list->count] = item;
        list->count += x[block].scale != 0;
    }
    return 100 * n_quads * QUAD <= most * columns;
}

bool find_nonzeros(const Kernels *kernels, const Product *p, Nonzeros *list)
{
    PanelFormat format = panel_format(p->matrix->type);
    size_t columns = p->matrix->columns;
    if (!kernels->multiply_sparse[format] || p->matrix->mapped ||
        p->blocks == panel_is_float(format))
        return false;
    list->count = 0;
    list->ahead = panel_bytes(format, columns);
    if (!p->blocks)
        return list_columns(list, p->x, columns);
    return list_quads(list, p->x, columns,
                      format == PANEL_Q8_0 ? MOST_BYTE_QUADS : MOST_NIBBLE_QUADS);
}
