/* The grids that the page draws, and the hook points that fill them. The inspector knows no architecture: it asks each layer which hook points it has. */
#include "inspect.h"

#include <stdlib.h>
#include <string.h>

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
    gander_error err;
    return gander_hook_attach(runner, &options, NULL, &err) ? report(&err) : 0;
}

bool scope_has_layer(const Scope *scope, size_t layer)
{
    for (size_t i = 0; i < scope->layers.count; i++)
        if (scope->layers.items[i] == layer)
            return true;
    return !scope->layers.count;
}
