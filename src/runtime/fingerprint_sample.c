/* The part of a fingerprint that costs next to nothing: the settings, and a few rows of each
 * weight. It is all that files of format 1 record. It is a sum of hashes, which does not depend on
 * the order in which weights are bound, and it uses no enum's value. */
#include "runtime/fingerprint.h"

#include "models/loading/settings.h"
#include "quant/half.h"

#include <string.h>
#include <xxhash.h>

enum { FEWEST_SAMPLES = 8, MOST_SAMPLES = 64 }; /* Rows of a matrix, or of a stack of them. */

#define HASH_SIZES(seed, ...) \
    XXH3_64bits_withSeed((uint64_t[]){__VA_ARGS__}, sizeof((uint64_t[]){__VA_ARGS__}), seed)

static uint64_t hash_row(uint64_t seed, const Binding *b, size_t index, float *row)
{
    const Weight *w = &b->weight;
    binding_read(b, index / w->rows, index % w->rows, 1, row);
    for (size_t i = 0; w->is_vector && i < w->columns; i++)
        row[i] = bf16_to_float(coarse(row[i]));
    return XXH3_64bits_withSeed(row, w->columns * sizeof *row, seed);
}

static uint64_t hash_weight(const Network *network, const Binding *b, float *row)
{
    const Weight *w = &b->weight;
    size_t n_rows = w->count * w->rows;
    size_t n_samples = min_size(n_rows, min_size(max_size(w->count, FEWEST_SAMPLES), MOST_SAMPLES));
    uint64_t hash = HASH_SIZES(0, b->form.layer, w->count, w->rows, w->columns);
    for (size_t i = 0; i < n_samples; i++) {
        size_t index = (2 * i + 1) * n_rows / (2 * n_samples);
        hash = hash_row(hash, b, index, row);
        binding_release(b, network->checkpoint, index / w->rows, 0, w->rows);
    }
    return hash;
}

gander_status sample_weights(Network *network, uint64_t *out, gander_error *err)
{
    size_t widest = 0;
    for (const Binding *b = network->bindings; b; b = b->next)
        widest = max_size(widest, b->weight.columns);
    float *row = mem_alloc(widest, sizeof *row);
    if (!row)
        return FAIL_MEMORY(err);
    *out = network->settings_hash;
    for (Binding *b = network->bindings; b; b = b->next) {
        b->sample = b->identifies ? hash_weight(network, b, row) : 0;
        *out += b->sample;
    }
    free(row);
    return GANDER_OK;
}
