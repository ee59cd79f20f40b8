#include "models/rope.h"

#include "models/binding.h"
#include "models/settings.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* Each frequency is divided by `factor`. Under llama3 that fades out between wavelengths that fit
 * `low` and `high` times into the original context. */
typedef struct Scaling {
    float base, factor;
    bool llama3;
    float low, high, original_context;
} Scaling;

/* transformers 5 keeps all of these in rope_parameters; before, they were in rope_scaling or at the
 * top level. */
static const char *config_key(const Network *network, const char *name, char key[64])
{
    static const char *const places[] = {"rope_parameters.", "rope_scaling.", ""};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        snprintf(key, 64, "%s%s", places[i], name);
        if (checkpoint_setting(network->checkpoint, key))
            break;
    }
    return key;
}

static gander_status read_number(const Network *network, const char *gguf_key, const char *name,
                                 float *out, gander_error *err)
{
    char key[64];
    return setting_positive(network, gguf_key, config_key(network, name, key), out, err);
}

static gander_status read_scaling(const Network *network, Scaling *s, gander_error *err)
{
    char key[64];
    *s = (Scaling){.base = 10000, .factor = 1};
    TRY(read_number(network, "rope.freq_base", "rope_theta", &s->base, err));
    const char *kind = is_gguf(network) ? "linear" : "default";
    TRY(setting_text(network, "rope.scaling.type", config_key(network, "type", key), &kind, err));
    TRY(setting_text(network, NULL, config_key(network, "rope_type", key), &kind, err));
    if (strcmp(kind, "default") == 0 || strcmp(kind, "none") == 0)
        return GANDER_OK;
    s->llama3 = !is_gguf(network) && strcmp(kind, "llama3") == 0;
    if (!s->llama3 && strcmp(kind, "linear") != 0)
        return FAIL(
            err, GANDER_ERROR_UNSUPPORTED,
            "RoPE scaling \"%s\" is not supported; choose a model with none, linear or llama3",
            kind);
    if (is_gguf(network))
        TRY(setting_positive(network, "rope.scale_linear", NULL, &s->factor, err));
    else
        s->factor = 0; /* Required. */
    TRY(read_number(network, "rope.scaling.factor", "factor", &s->factor, err));
    if (!s->llama3)
        return GANDER_OK;
    TRY(read_number(network, NULL, "low_freq_factor", &s->low, err));
    TRY(read_number(network, NULL, "high_freq_factor", &s->high, err));
    return read_number(network, NULL, "original_max_position_embeddings", &s->original_context,
                       err);
}

gander_status rope_configure(Network *network, gander_error *err)
{
    float share = 1;
    TRY(read_number(network, NULL, "partial_rotary_factor", &share, err));
    network->rotated = (size_t)((float)network->head_size * fminf(share, 2));
    TRY(setting_size(network, "rope.dimension_count", NULL, &network->rotated, err));
    if (network->rotated == 0 || network->rotated % 2 || network->rotated > network->head_size)
        return FAIL(
            err, GANDER_ERROR_FORMAT,
            "RoPE cannot turn %zu of a head's %zu dimensions; download or convert the model "
            "again",
            network->rotated, network->head_size);
    return GANDER_OK;
}

gander_status rope_frequencies(Network *network, const Weight *divisors, const Weight **out,
                               gander_error *err)
{
    Scaling s;
    TRY(read_scaling(network, &s, err));
    size_t pairs = network->rotated / 2;
    float *frequencies = bind_computed(network, pairs, out);
    if (!frequencies)
        return FAIL_MEMORY(err);
    if (divisors)
        read_bound_vector(divisors, frequencies);
    for (size_t i = 0; i < pairs; i++) {
        double f = pow(s.base, -(double)i / (double)pairs), unscaled = 0;
        if (s.llama3)
            unscaled = (s.original_context * f / (2 * M_PI) - s.low) / (s.high - s.low);
        unscaled = fmin(fmax(unscaled, 0), 1);
        f *= unscaled + (1 - unscaled) / s.factor;
        frequencies[i] = (float)(divisors ? f / frequencies[i] : f);
    }
    return GANDER_OK;
}
