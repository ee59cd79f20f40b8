#include "hooks/trail.h"

#include "hooks/vectors.h"

#include <xxhash.h>

static size_t state_floats(HeadShape shape)
{
    return shape.keys * shape.values;
}

static size_t token_offset(HeadShape shape, size_t token)
{
    return state_floats(shape) + token * TRAIL_VECTORS * shape.keys;
}

bool trail_reserve(Trails *trails, size_t index, HeadShape shape, size_t n_tokens)
{
    if (!RESERVE(trails->items, trails->capacity, index + 1))
        return false;
    while (trails->count <= index)
        trails->items[trails->count++] = (Trail){.start = SIZE_MAX};
    Trail *trail = &trails->items[index];
    trail->shape = shape;
    return RESERVE(trail->numbers, trail->capacity, token_offset(shape, trail->count + n_tokens));
}

void trails_free(Trails *trails)
{
    for (size_t i = 0; i < trails->count; i++)
        free(trails->items[i].numbers);
    free(trails->items);
    *trails = (Trails){0};
}

static uint64_t hash_of(const Trail *trail, const float *state)
{
    return XXH3_64bits(state, state_floats(trail->shape) * sizeof *state);
}

void trail_restart(Trail *trail, size_t position, const float *state)
{
    trail->start = position;
    trail->count = 0;
    memcpy(trail->numbers, state, state_floats(trail->shape) * sizeof *state);
}

void trail_resume(Trail *trail, size_t position, const float *state)
{
    if (trail->start + trail->count != position || trail->seal != hash_of(trail, state))
        trail_restart(trail, position, state);
    trail->seal = 0; /* In case the step stops. */
}

void trail_append(Trail *trail, const float *vectors)
{
    memcpy(trail->numbers + token_offset(trail->shape, trail->count++), vectors,
           TRAIL_VECTORS * trail->shape.keys * sizeof *vectors);
}

void trail_seal(Trail *trail, const float *state)
{
    trail->seal = hash_of(trail, state);
}

/* Carries the query back through each A^T in turn, which costs a few vector operations a token. */
void trail_attend(const Trail *trail, const Kernels *kernels, const float *query, float *weights,
                  size_t keys, float *carried, float *scratch)
{
    size_t n = trail->shape.keys;
    float *u = memcpy(scratch, query, n * sizeof *query);
    if (weights)
        memset(weights, 0, keys * sizeof *weights);
    for (size_t j = trail->count; j-- > 0;) {
        const float *token = trail->numbers + token_offset(trail->shape, j);
        if (weights)
            weights[trail->start + j] = dot(u, token + TRAIL_WRITE * n, n);
        float removed = dot(u, token + TRAIL_REMOVAL * n, n);
        kernels->product(u, u, token + TRAIL_DECAY * n, n);
        kernels->add_scaled(u, token + TRAIL_ERASE * n, -removed, n);
    }
    if (carried)
        apply_transposed(kernels, carried, trail->numbers, u, n, trail->shape.values);
}
