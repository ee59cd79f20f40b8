/* Giving a model's weights to its device, and asking how the device fares. */
#include "models/loading/binding.h"
#include "runtime/model.h"

gander_status place_weights(gander_model *model, const gander_model_options *options,
                            gander_error *err)
{
    const Network *network = &model->network;
    TRY(device_start(&model->device, options, network->n_layers, err));
    bool has_embedding = false; /* Or else the head serves as one. */
    for (const Binding *b = network->bindings; b; b = b->next)
        has_embedding |= b->role == ROLE_EMBEDDING;
    for (Binding *b = network->bindings; b; b = b->next) {
        WeightUse use = {b->form.layer, b->role == (has_embedding ? ROLE_EMBEDDING : ROLE_HEAD),
                         b->role == ROLE_HEAD, b->n_chosen > 0};
        TRY(device_add_weight(&model->device, &b->weight, use, err));
    }
    return GANDER_OK;
}

gander_status gander_model_check_devices(const gander_model *model, gander_error *err)
{
    return device_check(&model->device, err);
}

void gander_model_counts(const gander_model *model, gander_counts *counts)
{
    gander_counts own = {0};
    device_count(&model->device, &own);
    options_write(counts, &own, sizeof own);
}

gander_status gander_measure_limits(const gander_model *model, gander_limits *limits,
                                    gander_error *err)
{
    gander_limits found = {0};
    size_t size = model->weights ? model->weights_size : model->info.weight_bytes;
    TRY(device_measure(&model->device, model->main_type, model->weights, size, &found, err));
    options_write(limits, &found, sizeof found);
    return GANDER_OK;
}
