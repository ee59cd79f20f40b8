#include "inspect.h"

#include <stdlib.h>

enum {
    MOST_GRIDS_IN_A_LAYER = 32,
    MOST_PAGE_MIB = 256, /* Half of the longest string that Chromium takes. */
};

static const char choose_less[] = "choose fewer with --positions, --layers or --heads";

int grids_create(Grids *grids, size_t layers)
{
    *grids = (Grids){calloc((layers + 1) * MOST_GRIDS_IN_A_LAYER, sizeof *grids->items)};
    return grids->items ? 0 : out_of_memory();
}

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

int grids_allocate(Grids *grids)
{
    double bytes = 0;
    for (size_t i = 0; i < grids->count; i++)
        bytes += (double)grid_bytes(&grids->items[i]);
    double page = bytes * 4 / 3; /* In base64. */
    if (page > MOST_PAGE_MIB << 20)
        return failure("the page would take %.0f MiB, and a browser opens about %d; %s",
                       page / (1 << 20), MOST_PAGE_MIB, choose_less);
    int status = check_memory(bytes + 2 * page, "the page", choose_less); /* Its buffer doubles. */
    for (Grid *grid = grids->items; grid < grids->items + grids->count && !status; grid++)
        if (!(grid->data = calloc(grid_bytes(grid), 1)))
            status = out_of_memory();
    return status;
}

void grids_free(Grids *grids)
{
    for (size_t i = 0; i < grids->count; i++)
        free(grids->items[i].data);
    free(grids->items);
}
