#include "export/manifest.h"

#include <string.h>

typedef struct Lister {
    Manifest *manifest;
    Network written; /* The network, as the new file has it. */
    const Mix *mix;
    size_t block_start; /* The first tensor of the block in hand. */
    gander_error *err;
} Lister;

static gander_status add_tensor(Lister *l, const char *name, const Place *place, DataType type)
{
    Manifest *m = l->manifest;
    Tensor tensor = {arena_string(&m->arena, name, strlen(name)), type, place->rank};
    if (!tensor.name || !RESERVE(m->tensors, m->tensors_capacity, m->count + 1) ||
        !RESERVE(m->contents, m->contents_capacity, m->count + 1))
        return FAIL_MEMORY(l->err);
    memcpy(tensor.shape, place->shape, sizeof tensor.shape);
    tensor.n_values = 1;
    for (size_t i = 0; i < tensor.rank; i++)
        if (__builtin_mul_overflow(tensor.n_values, tensor.shape[i], &tensor.n_values) ||
            tensor.n_values > SIZE_MAX / sizeof(double))
            return FAIL(l->err, GANDER_ERROR_FORMAT,
                        "tensor %s would be larger than any file; give smaller sizes", name);
    tensor.size = type_bytes(type, tensor.n_values);
    m->tensors[m->count] = tensor;
    m->contents[m->count++] = (Contents){0};
    return GANDER_OK;
}

/* The tensor that an earlier part of the same fusion began, or else the next one. */
static size_t tensor_for(const Lister *l, const Form *form, const char *name)
{
    const Manifest *m = l->manifest;
    size_t at = form->fusion ? l->block_start : m->count;
    while (at < m->count && strcmp(m->tensors[at].name, name) != 0)
        at++;
    return at;
}

static gander_status add_weight(Lister *l, const Form *form, const Binding *binding)
{
    Manifest *m = l->manifest;
    Part *part = arena_alloc(&m->arena, 1, sizeof *part);
    if (!part)
        return FAIL_MEMORY(l->err);
    *part = (Part){binding, place_of(&l->written, l->written.layout, form)};
    DataType type = mix_type(l->mix, m->network, binding);
    size_t n_tensors = part->place.tensor_per_entry ? binding->weight.count : 1;
    for (size_t entry = 0; entry < n_tensors; entry++) {
        char name[NAME_SIZE];
        form_name(l->written.layout, form, entry, name);
        size_t at = tensor_for(l, form, name);
        if (at == m->count)
            TRY(add_tensor(l, name, &part->place, type));
        Tensor *tensor = &m->tensors[at];
        if (type_is_narrower(tensor->type, type)) { /* Parts may come from tensors that differ. */
            tensor->type = type;
            tensor->size = type_bytes(type, tensor->n_values);
        }
        Contents *contents = &m->contents[at];
        contents->parts[contents->n_parts++] = part;
        contents->entry = entry;
    }
    return GANDER_OK;
}

/* Other programs want RWKV-7's value mix in the first layer too, though none reads it. llama.cpp
 * wants it with the rank of the learning rate. */
static gander_status add_dead_weight(Lister *l, const Form *form)
{
    Network network = l->written;
    if (network.layout->naming == NAMING_GGUF)
        network.dims[DIM_VALUE_RANK] = network.dims[DIM_RATE_RANK];
    Place place = place_of(&network, network.layout, form);
    char name[NAME_SIZE];
    form_name(network.layout, form, 0, name);
    bool wide = form->spec->role == ROLE_VECTOR || l->mix->base == TYPE_F32;
    return add_tensor(l, name, &place, wide ? TYPE_F32 : TYPE_F16);
}

/* llama.cpp lets the embedding stand in for the head only in models with attention. */
static bool is_left_out(const Network *written, const WeightSpec *spec, const Binding *binding)
{
    bool tied_head = spec->role == ROLE_HEAD && binding->form.spec != spec;
    return tied_head && (written->layout->naming != NAMING_GGUF || written->frequencies);
}

static gander_status add_block(Lister *l, Instance instance, size_t layer)
{
    const Block *block = instance.block;
    l->block_start = l->manifest->count;
    for (const WeightSpec *spec = block->weights; spec != END_OF(block->weights, block->n_weights);
         spec++) {
        const Weight *weight = *(const Weight **)((uint8_t *)instance.weights + spec->field);
        Form form = {block, spec, NULL, layer};
        if (!choose_form_to_write(&l->written, l->written.layout, &form))
            continue;
        if (layer == 0 && spec->flags & WEIGHT_DEAD_IN_FIRST_LAYER)
            TRY(add_dead_weight(l, &form));
        else if (weight && !is_left_out(&l->written, spec, binding_of(weight)))
            TRY(add_weight(l, &form, binding_of(weight)));
    }
    return GANDER_OK;
}

gander_status manifest_make(Manifest *manifest, const Network *network, bool gguf, const Mix *mix,
                            gander_error *err)
{
    *manifest = (Manifest){network};
    Lister l = {manifest, *network, mix, .err = err};
    l.written.layout = layout_for_writing(network->architecture, gguf);
    l.written.features &= ~(unsigned)HAS_UNTILED_GGUF;
    TRY(add_block(&l, network->ends, NO_LAYER));
    for (size_t i = 0; i < network->n_layers; i++) {
        TRY(add_block(&l, network->layers[i].norms, i));
        TRY(add_block(&l, network->layers[i].mixer, i));
        TRY(add_block(&l, network->layers[i].feed_forward, i));
    }
    return GANDER_OK;
}

void manifest_free(Manifest *manifest)
{
    free(manifest->tensors);
    free(manifest->contents);
    arena_free(&manifest->arena);
}
