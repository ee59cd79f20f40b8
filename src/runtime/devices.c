/* Putting a model on GPUs, and asking how they fare. */
#include "backend/gpu/spread.h"
#include "models/loading/binding.h"
#include "runtime/model.h"

gander_status place_weights(gander_model *model, const gander_model_options *options,
                            gander_error *err)
{
    const Network *network = &model->network;
    TRY(spread_open(options, &model->device, err));
    Spread *spread = model->device.spread;
    if (!spread)
        return GANDER_OK;
    TRY(spread_divide(spread, network->n_layers, err));
    bool has_embedding = false; /* Or else the head serves as one. */
    for (const Binding *b = network->bindings; b; b = b->next)
        has_embedding |= b->role == ROLE_EMBEDDING;
    for (Binding *b = network->bindings; b; b = b->next) {
        Site site = {b->form.layer, b->role == (has_embedding ? ROLE_EMBEDDING : ROLE_HEAD),
                     b->role == ROLE_HEAD, b->n_chosen > 0};
        TRY(spread_place(spread, &b->weight, site, err));
    }
    return GANDER_OK;
}

gander_status gander_model_check_devices(const gander_model *model, gander_error *err)
{
    return model->device.spread ? spread_check(model->device.spread, err) : GANDER_OK;
}

void gander_model_counts(const gander_model *model, gander_counts *counts)
{
    gander_counts own = {0};
    if (model->device.spread)
        spread_count(model->device.spread, &own);
    options_write(counts, &own, sizeof own);
}
