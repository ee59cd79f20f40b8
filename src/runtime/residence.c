/* Leaving the large matrices in their mapped file, for a model that memory cannot hold. The system
 * then keeps as much of it as fits, which for experts is the part most used. */
#include "runtime/model.h"

#include "base/machine.h"
#include "models/loading/binding.h"

/* The kernels can pack such rows as they go. */
static bool lies_dense(const Binding *b)
{
    const Weight *w = &b->weight;
    if ((b->role != ROLE_MATRIX && b->role != ROLE_HEAD && b->role != ROLE_EMBEDDING) ||
        !binding_has_rows(b, w->type))
        return false;
    const uint8_t *first = binding_row(b, 0, 0);
    for (size_t row = 1; row < w->rows; row++)
        if (binding_row(b, 0, row) != first + row * type_bytes(w->type, w->columns))
            return false;
    return true;
}

static bool fits_in_memory(const gander_model *model)
{
    size_t bytes = 0;
    for (const Binding *b = model->network.bindings; b; b = b->next)
        bytes += b->weight.away ? 0 : b->weight.count * b->weight.stride;
    bytes += bytes / 8; /* For sequences and working memory. */
    /* Only asking shows a limit on the process itself. Untouched pages cost nothing. */
    void *trial = bytes <= usable_memory() ? pages_alloc(bytes) : NULL;
    bool fits = trial;
    pages_free(trial, bytes);
    return fits;
}

gander_status choose_residence(gander_model *model, gander_residence residence, gander_error *err)
{
    if (residence == GANDER_RESIDENCE_MEMORY ||
        (residence == GANDER_RESIDENCE_AUTO && fits_in_memory(model)))
        return GANDER_OK;
    bool any_layer_stays = false, has_layers = false;
    for (Binding *b = model->network.bindings; b; b = b->next) {
        has_layers |= b->role == ROLE_MATRIX && !b->weight.away;
        if (b->weight.away || !lies_dense(b))
            continue;
        const uint8_t **entries =
            arena_alloc(&model->network.arena, b->weight.count, sizeof *entries);
        if (!entries)
            return FAIL_MEMORY(err);
        for (size_t entry = 0; entry < b->weight.count; entry++)
            entries[entry] = binding_row(b, entry, 0);
        b->weight.mapped = entries;
        b->weight.data = (void *)entries[0];
        any_layer_stays |= b->role == ROLE_MATRIX;
    }
    if (residence == GANDER_RESIDENCE_FILE && has_layers && !any_layer_stays)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "%s cannot stay in its file, since its matrices change type as they load; "
                    "write them with `gander convert`, and run that file without --type",
                    checkpoint_name(model->network.checkpoint));
    return GANDER_OK;
}
