#include "models/blocks/rope.h"

#include "models/binding.h"
#include "models/blocks/frame.h"
#include "models/settings.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

typedef enum Kind { UNSCALED, LINEAR, LLAMA3, YARN } Kind;

/* Each frequency is divided by `factor`. Under llama3 and YaRN that fades out between wavelengths
 * that fit `low` and `high` times into the original context. */
typedef struct Scaling {
    Kind kind;
    float base, factor, low, high;
    size_t original_context;
    bool truncate;
} Scaling;

typedef struct Key {
    char text[64];
} Key;

/* transformers 5 keeps all of these in rope_parameters; before, they were in rope_scaling or at the
 * top level. A rope_scaling that someone has added to a new config wins there too. */
static Key config_key(const Network *n, const char *name)
{
    static const char *const places[] = {"rope_scaling.", "rope_parameters.", ""};
    Key key;
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        snprintf(key.text, sizeof key.text, "%s%s", places[i], name);
        if (find_setting(n, NULL, key.text))
            break;
    }
    return key;
}

static gander_status read_number(Network *n, const char *gguf_key, const char *name, float *out,
                                 gander_error *err)
{
    return setting_positive(n, gguf_key, config_key(n, name).text, out, err);
}

gander_status rope_configure(Network *n, float share, gander_error *err)
{
    size_t head_size = n->dims[DIM_HEAD_SIZE];
    TRY(read_number(n, NULL, "partial_rotary_factor", &share, err));
    size_t rotated = (size_t)((float)head_size * fminf(share, 2));
    TRY(setting_size(n, "rope.dimension_count", NULL, &rotated, err));
    if (rotated == 0 || rotated % 2 || rotated > head_size)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "RoPE cannot turn %zu of a head's %zu dimensions; " CORRECT_SETTINGS, rotated,
                    head_size);
    n->dims[DIM_PAIRS] = rotated / 2;
    n->allowed |= HAS_ROPE_DIVISORS;
    return GANDER_OK;
}

static gander_status read_kind(Network *n, Kind *kind, gander_error *err)
{
    static const char *const names[] = {"none", "linear", "llama3", "yarn"};
    if (find_setting(n, NULL, "rope_scaling") || find_setting(n, NULL, "rope_parameters"))
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "setting rope_scaling or rope_parameters is not an object; mend it");
    const char *name = is_gguf(n) ? "linear" : "";
    static const char *const keys[] = {"rope_parameters.type", "rope_parameters.rope_type",
                                       "rope_scaling.type", "rope_scaling.rope_type"};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        TRY(setting_text(n, "rope.scaling.type", keys[i], &name, err));
    TRY(require_absent(n, NULL, "rope_parameters.full_attention.rope_theta",
                       "each kind of layer its own RoPE", err));
    if (!*name && find_setting(n, NULL, config_key(n, "factor").text))
        return FAIL(err, GANDER_ERROR_FORMAT, "setting %s has no rope_type beside it; add one",
                    config_key(n, "factor").text);
    if (!*name || strcmp(name, "default") == 0)
        name = names[UNSCALED];
    for (*kind = UNSCALED; *kind <= YARN; ++*kind) {
        if (strcmp(name, names[*kind]) != 0 || (*kind == LLAMA3 && is_gguf(n)))
            continue;
        name = names[*kind == LLAMA3 ? UNSCALED : *kind]; /* GGUF has divisors for that. */
        note(n, "rope.scaling.type", (Setting){SETTING_STRING, strlen(name), .string = name});
        return GANDER_OK;
    }
    return FAIL(
        err, GANDER_ERROR_UNSUPPORTED,
        "RoPE scaling \"%s\" is not supported; choose a model with none, linear, llama3 or yarn",
        name);
}

static float yarn_magnitude(const Scaling *s, float strength)
{
    return s->factor > 1 ? 1 + 0.1f * strength * logf(s->factor) : 1;
}

/* YaRN makes attention sharper: by an amplitude on the rotated dimensions, or in DeepSeek by a
 * factor on the whole score. GGUF has the first only as a multiple of the usual one. */
static gander_status read_yarn_strength(Network *n, const Scaling *s, gander_error *err)
{
    float own = 0, all = 0;
    TRY(setting_real(n, NULL, config_key(n, "mscale").text, &own, err));
    TRY(setting_real(n, NULL, config_key(n, "mscale_all_dim").text, &all, err));
    float usual = yarn_magnitude(s, 1), tenth = all / 10;
    if (n->dims[DIM_LATENT]) {
        TRY(setting_real(n, "rope.scaling.yarn_log_multiplier", NULL, &tenth, err));
        n->attention_scale *= powf(yarn_magnitude(s, 10 * tenth), 2);
        usual = tenth != 0 ? 1 : usual;
    }
    float amplitude = own != 0 && all != 0 ? yarn_magnitude(s, own) / yarn_magnitude(s, all)
                      : is_gguf(n)         ? usual
                                           : yarn_magnitude(s, 1);
    const char *stated = is_gguf(n) ? "rope.scaling.yarn_attn_factor" : NULL;
    TRY(read_number(n, stated, "attention_factor", &amplitude, err));
    float multiple = is_gguf(n) ? 1 : amplitude / usual;
    TRY(setting_positive(n, "rope.scaling.attn_factor", NULL, &multiple, err));
    n->rope_amplitude = is_gguf(n) ? amplitude * multiple : amplitude;
    return GANDER_OK;
}

static gander_status read_yarn(Network *n, Scaling *s, gander_error *err)
{
    s->original_context = n->context;
    TRY(setting_count(n, "rope.scaling.original_context_length",
                      config_key(n, "original_max_position_embeddings").text, &s->original_context,
                      err));
    s->factor = (float)n->context / (float)s->original_context;
    TRY(read_number(n, "rope.scaling.factor", "factor", &s->factor, err));
    s->low = 1;
    s->high = 32;
    s->truncate = true;
    TRY(read_number(n, "rope.scaling.yarn_beta_slow", "beta_slow", &s->low, err));
    TRY(read_number(n, "rope.scaling.yarn_beta_fast", "beta_fast", &s->high, err));
    TRY(setting_flag(n, "rope.scaling.yarn_truncate", config_key(n, "truncate").text, &s->truncate,
                     err));
    n->context =
        max_size(n->context, (size_t)fmin((double)s->original_context * s->factor, INT32_MAX));
    return read_yarn_strength(n, s, err);
}

static gander_status read_scaling(Network *n, Scaling *s, gander_error *err)
{
    *s = (Scaling){.base = 10000, .factor = 1};
    TRY(read_number(n, "rope.freq_base", "rope_theta", &s->base, err));
    TRY(read_kind(n, &s->kind, err));
    if (s->kind == UNSCALED)
        return GANDER_OK;
    if (s->kind == YARN)
        return read_yarn(n, s, err);
    if (is_gguf(n)) { /* There, 0 means none. */
        TRY(setting_real(n, "rope.scale_linear", NULL, &s->factor, err));
        TRY(setting_real(n, "rope.scaling.factor", NULL, &s->factor, err));
        s->factor = s->factor > 0 ? s->factor : 1;
        return GANDER_OK;
    }
    s->factor = 0; /* Required. */
    TRY(read_number(n, s->kind == LINEAR ? "rope.scaling.factor" : NULL, "factor", &s->factor,
                    err));
    if (s->kind == LINEAR)
        return GANDER_OK;
    TRY(read_number(n, NULL, "low_freq_factor", &s->low, err));
    TRY(read_number(n, NULL, "high_freq_factor", &s->high, err));
    return setting_count(n, NULL, config_key(n, "original_max_position_embeddings").text,
                         &s->original_context, err);
}

/* The pair, as a fraction, whose wave fits `turns` times into the original context. */
static double pair_with_turns(const Scaling *s, size_t pairs, double turns)
{
    return (double)pairs * log((double)s->original_context / (2 * M_PI * turns)) /
           log((double)s->base);
}

/* How much of a pair's own frequency remains: 0 to 1, or beyond. */
static double unscaled_share(const Scaling *s, size_t pair, size_t pairs, double frequency)
{
    if (s->kind == LLAMA3)
        return ((double)s->original_context * frequency / (2 * M_PI) - s->low) / (s->high - s->low);
    if (s->kind != YARN)
        return 0;
    double first = pair_with_turns(s, pairs, s->high), last = pair_with_turns(s, pairs, s->low);
    first = fmax(s->truncate ? floor(first) : first, 0);
    last = fmin(s->truncate ? ceil(last) : last, 2 * (double)pairs - 1);
    return 1 - ((double)pair - first) / fmax(last - first, 0.001);
}

gander_status rope_complete(Network *n, gander_error *err)
{
    Scaling s;
    n->rope_amplitude = 1;
    TRY(read_scaling(n, &s, err));
    size_t pairs = n->dims[DIM_PAIRS];
    const Weight *given = frame_rope_divisors(n);
    float *frequencies = bind_computed(n, pairs, 1, &n->frequencies);
    float *divisors = s.kind == LLAMA3 ? frame_add_rope_divisors(n) : frequencies;
    if (!frequencies || !divisors)
        return FAIL_MEMORY(err);
    if (given)
        binding_read(binding_of(given), 0, 0, 1, frequencies);
    for (size_t i = 0; i < pairs; i++) {
        double own = pow(s.base, -(double)i / (double)pairs), divided = own / frequencies[i];
        double share = fmin(fmax(unscaled_share(&s, i, pairs, own), 0), 1);
        double multiple = share + (1 - share) / s.factor;
        divisors[i] = (float)(1 / multiple);
        frequencies[i] = (float)(divided / divisors[i]); /* As from a GGUF that holds them. */
    }
    return GANDER_OK;
}
