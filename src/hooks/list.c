/* Adding, finding and removing hooks. */
#include "backend/cpu/kernels.h"
#include "hooks/hooks.h"
#include "hooks/names.h"

#include <string.h>

Hooks hooks_create(const Device *device, const Plan *described)
{
    return (Hooks){device, isa_named(device->isa)->kernels, described};
}

static gander_indices copy_indices(gander_indices from, size_t *to)
{
    if (from.count)
        memcpy(to, from.items, from.count * sizeof *to);
    return (gander_indices){to, from.count};
}

static int by_point_then_age(const void *a, const void *b)
{
    const Hook *x = a, *y = b;
    if (x->point != y->point)
        return x->point < y->point ? -1 : 1;
    return (x->client->id > y->client->id) - (x->client->id < y->client->id);
}

gander_status hooks_attach(Hooks *hooks, const gander_hook_options *options, uint64_t *id,
                           gander_error *err)
{
    const Plan *plan = hooks->described;
    gander_selection selection;
    TRY(selection_read(plan, options->selection, &selection, err));
    size_t n_indices = selection.heads.count + selection.positions.count;
    Client *client = mem_alloc(1, sizeof *client + n_indices * sizeof *client->indices);
    if (!client || !RESERVE(hooks->list, hooks->capacity, hooks->count + plan->n_points)) {
        free(client);
        return FAIL_MEMORY(err);
    }
    *client = (Client){++hooks->last_id, options->hook, options->user, options->reads_only,
                       options->together};
    client->heads = copy_indices(selection.heads, client->indices);
    client->positions = copy_indices(selection.positions, client->indices + client->heads.count);
    for (size_t point = 0; point < plan->n_points; point++) {
        Match match = selection_match(plan, &selection, &plan->points[point]);
        if (match.name)
            hooks->list[hooks->count + client->holders++] = (Hook){point, match, client};
    }
    hooks->count += client->holders; /* NOLINT(clang-analyzer-unix.Malloc): it has a holder. */
    qsort(hooks->list, hooks->count, sizeof *hooks->list, by_point_then_age);
    if (id)
        *id = hooks->last_id;
    return GANDER_OK;
}

bool hooks_remove(Hooks *hooks, uint64_t id)
{
    size_t before = hooks->count;
    hooks->count = 0;
    for (size_t i = 0; i < before; i++) {
        Client *client = hooks->list[i].client;
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): only its last holder frees it. */
        if (id && client->id != id)
            hooks->list[hooks->count++] = hooks->list[i];
        else if (--client->holders == 0)
            free(client);
    }
    if (hooks->count == 0) {
        pages_free(hooks->memory, hooks->memory_size);
        hooks->memory = NULL;
        hooks->memory_size = 0;
    }
    return hooks->count < before;
}

void hooks_free(Hooks *hooks)
{
    hooks_remove(hooks, 0);
    free(hooks->list);
    free(hooks->subjects);
}

const Hook *hooks_at(const Hooks *hooks, size_t point, size_t *count)
{
    size_t first = 0, high = hooks->count;
    while (first < high) {
        size_t middle = (first + high) / 2;
        if (hooks->list[middle].point < point)
            first = middle + 1;
        else
            high = middle;
    }
    for (*count = 0; first + *count < hooks->count && hooks->list[first + *count].point == point;)
        ++*count;
    return END_OF(hooks->list, first);
}
