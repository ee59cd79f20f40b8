#include "export/random.h"

#include "base/random.h"

#include <math.h>

/* The sum of four uniform numbers: nearly normal, with mean 0 and variance 1. */
static float bell(uint64_t bits)
{
    int32_t sum =
        (int32_t)((bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48));
    return (float)(sum - 2 * 0xffff) * (1.7320508f / 0x10000);
}

static uint64_t stream_of(const Network *network, uint64_t seed, const Binding *b, size_t entry)
{
    char name[NAME_SIZE];
    form_name(&network->layout, &b->form, entry, name);
    uint64_t stream = nth_random(seed, entry);
    for (const char *c = name; *c; c++)
        stream = nth_random(stream, (uint8_t)*c);
    return nth_random(stream, b->view.first); /* The parts of a fusion share their name. */
}

static float spread_of(const Binding *b)
{
    if (b->role == ROLE_VECTOR)
        return b->form.spec->flags & WEIGHT_GAIN ? 0.1f : 0.3f;
    return b->role == ROLE_EMBEDDING ? 1 : 1 / sqrtf((float)b->weight.columns);
}

void random_read(const Network *network, uint64_t seed, const Binding *b, size_t entry,
                 size_t first_row, size_t n_rows, float *out)
{
    const float typical_decay = -0.1f; /* So that a state remembers some tens of tokens. */
    unsigned flags = b->form.spec->flags;
    uint64_t stream = stream_of(network, seed, b, entry);
    size_t first = first_row * b->weight.columns, count = n_rows * b->weight.columns;
    float mean = flags & WEIGHT_GAIN ? 1.0f : 0.0f, spread = spread_of(b);
    for (size_t i = 0; i < count; i++)
        out[i] = mean + spread * bell(nth_random(stream, first + i));
    for (size_t i = 0; flags & WEIGHT_LOGARITHM && i < count; i++)
        out[i] = typical_decay * expf(out[i]);
}
