#include "models/binding.h"

#include "base/pattern.h"

#include <stdio.h>
#include <string.h>

enum { NAME_SIZE = 160, SHAPE_SIZE = 24 * GANDER_MAX_RANK };

typedef struct Binder {
    Network *network;
    const Tensor *tensors;
    bool *used; /* By tensor. */
    Binding *embedding;
} Binder;

static void replace_first(char name[NAME_SIZE], const char *from, const char *to)
{
    char original[NAME_SIZE];
    memcpy(original, name, NAME_SIZE);
    const char *at = strstr(original, from);
    if (at)
        snprintf(name + (at - original), NAME_SIZE - (size_t)(at - original), "%s%s", to,
                 at + strlen(from));
}

static const Tensor *find(const Network *network, const char *pattern, size_t layer,
                          char name[NAME_SIZE])
{
    if (!pattern)
        return NULL;
    const Layout *layout = network->layout;
    char number[24];
    snprintf(number, sizeof number, "%zu", layer);
    snprintf(name, NAME_SIZE, "%s", pattern);
    for (size_t i = 0; i < MAX_RENAMES && layout->renames[i][0]; i++)
        replace_first(name, layout->renames[i][0], layout->renames[i][1]);
    replace_first(name, "#", number);
    return checkpoint_tensor(network->checkpoint, name);
}

static bool is_per_layer(const WeightSpec *spec)
{
    return spec->names[0] && strchr(spec->names[0], '#');
}

const Tensor *layer_tensor(const Network *network, size_t field, size_t layer)
{
    char name[NAME_SIZE];
    const Architecture *a = network->architecture;
    for (const WeightSpec *spec = a->weights; spec < a->weights + a->n_weights; spec++)
        if (is_per_layer(spec) && spec->field == field)
            return find(network, spec->names[network->layout->naming], layer, name);
    return NULL;
}

static gander_status misshapen(const Tensor *tensor, size_t rows, size_t columns, gander_error *err)
{
    char found[SHAPE_SIZE] = "", expected[SHAPE_SIZE];
    for (size_t i = 0, at = 0; i < tensor->rank; i++)
        at +=
            (size_t)snprintf(found + at, sizeof found - at, i ? ", %zu" : "%zu", tensor->shape[i]);
    if (rows == 0 || columns == 0)
        snprintf(expected, sizeof expected, "a matrix");
    else if (rows == 1)
        snprintf(expected, sizeof expected, "[%zu]", columns);
    else
        snprintf(expected, sizeof expected, "[%zu, %zu]", rows, columns);
    return FAIL(err, GANDER_ERROR_FORMAT,
                "tensor %s has shape [%s], but the model needs %s; download or convert it again",
                tensor->name, found, expected);
}

/* Fills in the sizes that are still unknown, and checks the rest. */
static gander_status check_shape(const Tensor *tensor, size_t *rows, size_t *columns,
                                 bool is_vector, gander_error *err)
{
    if (!is_vector && tensor->rank == 2) {
        *rows = *rows ? *rows : tensor->shape[0];
        *columns = *columns ? *columns : tensor->shape[1];
    }
    bool fits = tensor->rank > 0 && tensor->n_values > 0 && *columns > 0 &&
                tensor->n_values % *columns == 0 && tensor->n_values / *columns == *rows &&
                (is_vector || tensor->shape[tensor->rank - 1] == *columns);
    return fits ? GANDER_OK : misshapen(tensor, *rows, *columns, err);
}

/* Checks a tensor that holds several weights, and finds the first value of `spec`'s. */
static gander_status locate_part(const Network *network, const WeightSpec *spec,
                                 const Tensor *tensor, size_t *first, gander_error *err)
{
    const Architecture *a = network->architecture;
    size_t naming = network->layout->naming, total = 0;
    for (const WeightSpec *part = a->weights; part < a->weights + a->n_weights; part++) {
        if (part == spec)
            *first = total;
        if (part->fused[naming] && strcmp(part->fused[naming], spec->fused[naming]) == 0)
            total += network->dims[part->rows] * network->dims[part->columns];
    }
    bool is_vector = spec->role == ROLE_VECTOR;
    size_t columns = is_vector ? total : network->dims[spec->columns], rows = total / columns;
    return check_shape(tensor, &rows, &columns, is_vector, err);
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

float *bind_computed(Network *network, size_t size, const Weight **out)
{
    float *values = arena_alloc(&network->arena, size, sizeof *values);
    Binding vector = {{1, size, TYPE_F32, true}, ROLE_VECTOR, (uint8_t *)values, TYPE_F32};
    Binding *binding = values ? add_binding(network, vector) : NULL;
    *out = binding ? &binding->weight : NULL;
    return binding ? values : NULL;
}

void read_bound_vector(const Weight *vector, float *out)
{
    const Binding *binding = (const Binding *)vector;
    type_info(binding->source_type)->decode(out, binding->source, vector->columns);
}

/* Some tied checkpoints store the embedding twice. */
static bool repeats_embedding(const Binder *b, const Tensor *head)
{
    enum { STRIDE = 4 << 20 };
    const Binding *embedding = b->embedding;
    if (head->type != embedding->source_type ||
        head->n_values != embedding->weight.rows * embedding->weight.columns)
        return false;
    bool same = true;
    for (size_t at = 0; same && head->data != embedding->source && at < head->size; at += STRIDE) {
        size_t size = min_size(STRIDE, head->size - at);
        same = memcmp(head->data + at, embedding->source + at, size) == 0;
        checkpoint_release(b->network->checkpoint, head->data + at, size);
        checkpoint_release(b->network->checkpoint, embedding->source + at, size);
    }
    return same;
}

static gander_status describe_source(Network *network, const WeightSpec *spec, const Tensor *tensor,
                                     bool is_part, Binding *out, gander_error *err)
{
    const TypeInfo *type = type_info(tensor->type);
    bool is_vector = spec->role == ROLE_VECTOR;
    bool transposed = spec->role == ROLE_LOW_RANK && network->layout->transposes_low_rank;
    if (!type->decode || (type->block_values > 1 && (is_vector || transposed)))
        return FAIL(
            err, GANDER_ERROR_UNSUPPORTED,
            "tensor %s has type %s, which gander cannot run; use a file in " SUPPORTED_TYPES,
            tensor->name, type->name);
    size_t *rows = &network->dims[spec->rows], *columns = &network->dims[spec->columns], first = 0;
    if (is_part)
        TRY(locate_part(network, spec, tensor, &first, err));
    else
        TRY(check_shape(tensor, transposed ? columns : rows, transposed ? rows : columns, is_vector,
                        err));
    bool interleaved = (spec->flags & WEIGHT_ROTATED) && network->layout->interleaves_rotation;
    *out = (Binding){
        .weight = {*rows, *columns, is_vector ? TYPE_F32 : tensor->type, is_vector},
        .role = spec->role,
        .source = tensor->data + type_bytes(tensor->type, first),
        .source_type = tensor->type,
        .transposed = transposed,
        .head_size = network->head_size,
        .interleaved = interleaved ? network->rotated : 0,
    };
    return GANDER_OK;
}

static gander_status bind_weight(Binder *b, const WeightSpec *spec, size_t layer, uint8_t *owner,
                                 gander_error *err)
{
    Network *network = b->network;
    const Weight **field = (const Weight **)(owner + spec->field);
    char name[NAME_SIZE] = "", fused_name[NAME_SIZE] = "";
    const Tensor *whole = find(network, spec->names[network->layout->naming], layer, name);
    const Tensor *tensor =
        whole ? whole : find(network, spec->fused[network->layout->naming], layer, fused_name);
    if (tensor)
        b->used[tensor - b->tensors] = true;
    if (layer == 0 && (spec->flags & WEIGHT_DEAD_IN_FIRST_LAYER))
        return GANDER_OK;
    if (spec->role == ROLE_HEAD && network->tied && b->embedding &&
        (!tensor || repeats_embedding(b, tensor))) {
        b->embedding->role = ROLE_HEAD;
        *field = &b->embedding->weight;
        return GANDER_OK;
    }
    if (!tensor && (spec->flags & WEIGHT_OPTIONAL))
        return GANDER_OK;
    if (!tensor)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "tensor %s is missing; download or convert the model again",
                    *name ? name : fused_name);
    Binding source;
    TRY(describe_source(network, spec, tensor, !whole, &source, err));
    Binding *binding = add_binding(network, source);
    if (!binding)
        return FAIL_MEMORY(err);
    if (spec->role == ROLE_EMBEDDING)
        b->embedding = binding;
    *field = &binding->weight;
    return GANDER_OK;
}

static gander_status bind_all(Binder *b, gander_error *err)
{
    const Architecture *a = b->network->architecture;
    const WeightSpec *end = a->weights + a->n_weights;
    for (const WeightSpec *spec = a->weights; spec < end; spec++)
        if (!is_per_layer(spec))
            TRY(bind_weight(b, spec, NO_LAYER, b->network->own, err));
    for (size_t layer = 0; layer < b->network->n_layers; layer++) {
        uint8_t *owner = (uint8_t *)b->network->layers + layer * a->layer_size;
        for (const WeightSpec *spec = a->weights; spec < end; spec++)
            if (is_per_layer(spec))
                TRY(bind_weight(b, spec, layer, owner, err));
    }
    return GANDER_OK;
}

static bool is_ignored(const Architecture *a, const char *name)
{
    for (const char *const *pattern = a->ignored; pattern && *pattern; pattern++)
        if (pattern_matches(*pattern, name))
            return true;
    return false;
}

gander_status bind_weights(Network *network, gander_error *err)
{
    const Architecture *a = network->architecture;
    size_t n_tensors;
    Binder b = {network, checkpoint_tensors(network->checkpoint, &n_tensors)};
    if (network->n_layers > n_tensors)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "the settings give %zu layers, but there are only %zu tensors; download the "
                    "model again",
                    network->n_layers, n_tensors);
    network->layers = arena_alloc(&network->arena, network->n_layers, a->layer_size);
    b.used = arena_alloc(&network->arena, n_tensors, sizeof *b.used);
    if (!network->layers || !b.used)
        return FAIL_MEMORY(err);
    TRY(bind_all(&b, err));
    for (size_t i = 0; i < n_tensors; i++)
        if (!b.used[i] && !is_ignored(a, b.tensors[i].name))
            return FAIL(
                err, GANDER_ERROR_UNSUPPORTED,
                "unknown tensor %s, which is no part of a %zu-layer %s model; this may be a "
                "variant that gander cannot run",
                b.tensors[i].name, network->n_layers, a->name);
    return GANDER_OK;
}
