/* The inspector knows no architecture: it asks each layer which hook points it has. */
#include "inspect.h"

#include <string.h>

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
