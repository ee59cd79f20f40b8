#include "models/binding.h"

#include "base/pattern.h"
#include "models/shapes.h"

#include <stdio.h>
#include <string.h>

static const char *const ignored[] = {
    /* Tables and masks that older code saved, and that are computed here. */
    "*rotary_emb.*",
    "*position_ids",
    "*causal_mask",
    "*.masked_bias",
    "*attn.bias",
    "*._extra_state",
    /* Scales for activations and caches narrower than gander's. */
    "*.input_scale",
    "*.k_scale",
    "*.v_scale",
    "*.kv_scale",
    /* The parts of a checkpoint that see pictures, draft tokens or score texts in training. */
    "model.visual.*",
    "visual.*",
    "vision_tower.*",
    "model.vision_tower.*",
    "model.mm_projector.*",
    "v.*",
    "mtp.*",
    "*.mtp.*",
    "medusa_head.*",
    "v_head.*",
    "value_head.*",
    "score.*",
};

typedef struct Binder {
    Network *network;
    const Tensor *tensors;
    size_t n_tensors;
    bool *used; /* By tensor. */
    Binding *embedding;
    gander_error *err;
} Binder;

const Tensor *layer_tensor(const Network *network, size_t layer,
                           const char *const names[NAMING_COUNT])
{
    char name[NAME_SIZE];
    if (network->layout->naming == NAMING_GGUF && !names[NAMING_GGUF])
        return NULL;
    spell_name(network->layout, names, layer, 0, name);
    return checkpoint_tensor(network->checkpoint, name);
}

static const Tensor *take(Binder *b, const char *name)
{
    const Tensor *tensor = checkpoint_tensor(b->network->checkpoint, name);
    if (tensor)
        b->used[tensor - b->tensors] = true;
    return tensor;
}

static Binding *add_binding(Network *network, Binding binding)
{
    Binding *added = arena_alloc(&network->arena, 1, sizeof *added);
    if (!added)
        return NULL;
    *added = binding;
    *(network->last_binding ? &network->last_binding->next : &network->bindings) = added;
    return network->last_binding = added;
}

float *bind_computed(Network *network, size_t size, float fill, const Weight **out)
{
    float *values = arena_alloc(&network->arena, size, sizeof *values);
    Binding vector = {{1, size, TYPE_F32, true, .count = 1}, ROLE_VECTOR, .computed = values};
    Binding *binding = values ? add_binding(network, vector) : NULL;
    if (!binding)
        return NULL;
    for (size_t i = 0; i < size; i++)
        values[i] = fill;
    *out = &binding->weight;
    return values;
}

/* Some tied checkpoints store the embedding twice. */
static bool repeats_embedding(const Binder *b, const Tensor *head)
{
    enum { STRIDE = 4 << 20 };
    const Tensor *embedding = b->embedding->sources->tensor;
    bool same = head->type == embedding->type && head->n_values == embedding->n_values &&
                !b->embedding->sources->scales;
    for (size_t at = 0; same && head->data != embedding->data && at < head->size; at += STRIDE) {
        size_t size = min_size(STRIDE, head->size - at);
        same = memcmp(head->data + at, embedding->data + at, size) == 0;
        checkpoint_release(b->network->checkpoint, head->data + at, size);
        checkpoint_release(b->network->checkpoint, embedding->data + at, size);
    }
    return same;
}

static gander_status missing(const Binder *b, const char *name, const Place *place)
{
    char shape[SHAPE_SIZE];
    spell_expected_shape(place, shape);
    return FAIL(b->err, GANDER_ERROR_FORMAT,
                "tensor %s is missing, and the model needs it as %s; check that the weights are "
                "complete, and that the settings belong to them",
                name, shape);
}

/* GGUF has X.scale. FP8 safetensors have X.weight_scale_inv or X.weight_scale, which mean the same.
 */
static gander_status find_scales(Binder *b, Source *source)
{
    const char *own = source->tensor->name, *suffix = strstr(own, ".weight");
    bool gguf = b->network->layout->naming == NAMING_GGUF;
    char name[NAME_SIZE + 16];
    if (gguf)
        snprintf(name, sizeof name, "%.*s.scale", suffix ? (int)(suffix - own) : NAME_SIZE, own);
    else
        snprintf(name, sizeof name, "%s_scale_inv", own);
    source->scales = take(b, name);
    bool needs_scales = !gguf && source->tensor->type == TYPE_F8_E4M3;
    if (!source->scales && needs_scales) {
        char other[sizeof name];
        snprintf(other, sizeof other, "%s_scale", own);
        source->scales = take(b, other);
    }
    if (!source->scales && needs_scales)
        return FAIL(b->err, GANDER_ERROR_FORMAT,
                    "tensor %s is missing, and FP8 weights need it; download the model again",
                    name);
    return source->scales ? check_scales(b->network, source, b->err) : GANDER_OK;
}

static gander_status find_sources(Binder *b, Binding *binding)
{
    size_t count = binding->place.tensor_per_entry ? binding->weight.count : 1;
    binding->sources =
        arena_alloc(&b->network->arena, min_size(count, b->n_tensors + 1), sizeof(Source));
    if (!binding->sources)
        return FAIL_MEMORY(b->err);
    for (size_t entry = 0; entry < count; entry++) {
        char name[NAME_SIZE];
        form_name(b->network->layout, &binding->form, entry, name);
        const Tensor *tensor = binding->sources[entry].tensor = take(b, name);
        if (!tensor)
            return missing(b, name, &binding->place);
        TRY(check_tensor(tensor, &binding->place, b->err));
        TRY(find_scales(b, &binding->sources[entry]));
    }
    if (!binding->weight.is_vector)
        binding->weight.type = binding->sources->tensor->type;
    return GANDER_OK;
}

/* Takes the first form that the file has. Any others are copies, and count as understood. */
static const Tensor *find_form(Binder *b, Form *form)
{
    const Tensor *found = NULL;
    Form other = *form;
    for (size_t cursor = 0; next_form(b->network->layout, &other, &cursor);) {
        if (other.fusion && other.fusion->only_if_tied && !b->network->tied)
            continue;
        char name[NAME_SIZE];
        form_name(b->network->layout, &other, 0, name);
        const Tensor *tensor = take(b, name);
        if (tensor && !found) {
            found = tensor;
            *form = other;
        }
    }
    return found;
}

static gander_status bind_weight(Binder *b, Form form, const Weight **field)
{
    Network *network = b->network;
    const WeightSpec *spec = form.spec;
    if (!spec_exists(network, spec) || !choose_form_to_write(network, network->layout, &form))
        return GANDER_OK;
    const Tensor *tensor = find_form(b, &form);
    if ((form.layer == 0 && spec->flags & WEIGHT_DEAD_IN_FIRST_LAYER) ||
        (!tensor && spec->features & ~network->features))
        return GANDER_OK;
    if (spec->role == ROLE_HEAD && network->tied && b->embedding &&
        (!tensor || repeats_embedding(b, tensor))) {
        b->embedding->role = ROLE_HEAD;
        *field = &b->embedding->weight;
        return GANDER_OK;
    }
    if (tensor)
        learn_dims(network, &form, tensor);
    const size_t *dims = network->dims;
    bool is_vector = spec->role == ROLE_VECTOR;
    Weight weight = {dims[is_vector ? spec->columns : spec->rows],
                     dims[is_vector ? spec->rows : spec->columns], TYPE_F32, is_vector,
                     .count = dims[spec->count]};
    Binding *binding = add_binding(
        network, (Binding){weight, spec->role, form, place_of(network, network->layout, &form)});
    if (!binding)
        return FAIL_MEMORY(b->err);
    if (spec->role == ROLE_EMBEDDING)
        b->embedding = binding;
    *field = &binding->weight;
    return network->invented ? GANDER_OK : find_sources(b, binding);
}

static gander_status bind_block(Binder *b, Instance *instance, size_t layer)
{
    const Block *block = instance->block;
    uint8_t *weights = instance->weights = arena_alloc(&b->network->arena, 1, block->size);
    if (!weights)
        return FAIL_MEMORY(b->err);
    for (const WeightSpec *spec = block->weights; spec != END_OF(block->weights, block->n_weights);
         spec++)
        TRY(bind_weight(b, (Form){block, spec, NULL, layer},
                        (const Weight **)(weights + spec->field)));
    return GANDER_OK;
}

static bool is_ignored(const Network *network, const char *name)
{
    static const char *const anything[NAMING_COUNT] = {"*", "*", "*"};
    for (size_t i = 0; i < COUNT_OF(ignored); i++)
        if (pattern_matches(ignored[i], name))
            return true;
    for (size_t i = 0; i < network->n_draft_layers; i++) {
        char pattern[NAME_SIZE];
        spell_name(network->layout, anything, network->n_layers + i, 0, pattern);
        if (pattern_matches(pattern, name))
            return true;
    }
    return false;
}

gander_status bind_weights(Network *network, gander_error *err)
{
    Binder b = {network, .err = err};
    b.tensors = checkpoint_tensors(network->checkpoint, &b.n_tensors);
    b.used = arena_alloc(&network->arena, b.n_tensors, sizeof *b.used);
    if (!b.used)
        return FAIL_MEMORY(err);
    TRY(check_dims(network, err));
    TRY(bind_block(&b, &network->ends, NO_LAYER));
    for (size_t i = 0; i < network->n_layers; i++) {
        TRY(bind_block(&b, &network->layers[i].norms, i));
        TRY(bind_block(&b, &network->layers[i].mixer, i));
        TRY(bind_block(&b, &network->layers[i].feed_forward, i));
    }
    for (size_t i = 0; i < b.n_tensors; i++)
        if (!b.used[i] && !is_ignored(network, b.tensors[i].name))
            return FAIL(
                err, GANDER_ERROR_UNSUPPORTED,
                "unknown tensor %s, which is no part of a %zu-layer %s model; this may be a "
                "variant that gander cannot run",
                b.tensors[i].name, network->n_layers, network->architecture->name);
    return GANDER_OK;
}
