#include "models/blocks/rope.h"

#include "models/loading/binding.h"
#include "models/loading/settings.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

typedef enum Kind {
    UNSCALED,
    LINEAR,
    YARN,
    DYNAMIC, /* GGUF has no name for this, or for those that follow. */
    LLAMA3,
    LONGROPE,
    PROPORTIONAL, /* It holds these three as a divisor for each pair. */
    N_KINDS,
} Kind;

/* Each frequency is divided by `factor`. Under llama3 and YaRN that fades out between wavelengths
 * that fit `low` and `high` times into the original context. */
typedef struct Scaling {
    Rope *rope;
    Kind kind;
    float base, factor, low, high;
    size_t original_context;
    bool truncate;
    const Setting *factors; /* LongRoPE's: one for each pair. */
    size_t turning_pairs;   /* Proportional RoPE's: the rest stand still. */
} Scaling;

typedef struct Key {
    char text[80];
} Key;

static Key key_in(const char *place, const char *name)
{
    Key key;
    snprintf(key.text, sizeof key.text, "%s%s", place, name);
    return key;
}

/* transformers 5 keeps all of these in rope_parameters, within an object for each kind of layer if
 * those differ. Before, they were in rope_scaling or at the top level. A rope_scaling that someone
 * has added to a new config wins there too. */
static Key config_key(const Network *n, const Rope *w, const char *name)
{
    if (w->layers != ROPE_OF_ALL)
        return key_in(w->layers == ROPE_OF_FULL ? "rope_parameters.full_attention."
                                                : "rope_parameters.sliding_attention.",
                      name);
    static const char *const places[] = {"rope_scaling.", "rope_parameters."};
    for (size_t i = 0; i < COUNT_OF(places); i++)
        if (find_setting(n, NULL, key_in(places[i], name).text))
            return key_in(places[i], name);
    return key_in("", name);
}

static gander_status read_number(Network *n, const Rope *w, const char *gguf_key, const char *name,
                                 float *out, gander_error *err)
{
    return setting_positive(n, gguf_key, config_key(n, w, name).text, out, err);
}

/* Leaves *name alone if no setting names the scaling. */
static gander_status read_kind_name(Network *n, const Rope *w, const char **name, gander_error *err)
{
    static const char *const keys[] = {"rope_parameters.type", "rope_parameters.rope_type",
                                       "rope_scaling.type", "rope_scaling.rope_type"};
    if (find_setting(n, NULL, "rope_scaling") || find_setting(n, NULL, "rope_parameters"))
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "setting rope_scaling or rope_parameters is not an object; mend it");
    if (w->layers == ROPE_OF_ALL) {
        for (size_t i = 0; i < COUNT_OF(keys); i++)
            TRY(setting_text(n, "rope.scaling.type", keys[i], name, err));
        return require_absent(n, NULL, "rope_parameters.full_attention.rope_theta",
                              "each kind of layer its own RoPE", err);
    }
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        TRY(require_absent(n, NULL, keys[i], "full and sliding layers the same RoPE", err));
    return setting_text(n, w->layers == ROPE_OF_FULL ? "rope.scaling.type" : NULL,
                        config_key(n, w, "rope_type").text, name, err);
}

static gander_status read_kind(Network *n, const Rope *w, Kind *kind, gander_error *err)
{
    static const char *const names[N_KINDS] = {"none",   "linear",   "yarn",        "dynamic",
                                               "llama3", "longrope", "proportional"};
    if (w->layers == ROPE_OF_SLIDING) { /* GGUF has no keys for a scaling of theirs. */
        *kind = UNSCALED;
        return require_text(n, config_key(n, w, "rope_type").text, "default", err);
    }
    const char *name = is_gguf(n) ? "linear" : "";
    TRY(read_kind_name(n, w, &name, err));
    if (!*name && find_setting(n, NULL, config_key(n, w, "factor").text))
        return FAIL(err, GANDER_ERROR_FORMAT, "setting %s has no rope_type beside it; add one",
                    config_key(n, w, "factor").text);
    if (!*name || strcmp(name, "default") == 0)
        name = names[w->default_is_proportional ? PROPORTIONAL : UNSCALED];
    for (*kind = UNSCALED; *kind < (is_gguf(n) ? DYNAMIC : N_KINDS); ++*kind) {
        if (strcmp(name, names[*kind]) != 0)
            continue;
        name = names[*kind < DYNAMIC ? *kind : UNSCALED];
        note(n, "rope.scaling.type", (Setting){SETTING_STRING, strlen(name), .string = name});
        return GANDER_OK;
    }
    return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                "RoPE scaling \"%s\" is not supported; choose a model with none, linear, %s", name,
                is_gguf(n) ? "or yarn, or run this one's safetensors"
                           : "yarn, dynamic, llama3, longrope or proportional");
}

gander_status rope_configure(Network *n, Rope *w, size_t head_size, float share, gander_error *err)
{
    enum { MOST_ROTATED = 1 << 16 }; /* Frequencies are computed before any tensor is checked. */
    Kind kind;
    TRY(read_kind(n, w, &kind, err));
    if (kind == PROPORTIONAL) /* It pairs the whole head, and gives some pairs no frequency. */
        share = 1;
    if (share < 1) /* transformers' other models turn the whole head, whatever this key says. */
        TRY(read_number(n, w, NULL, "partial_rotary_factor", &share, err));
    size_t rotated = (size_t)((float)head_size * fminf(share, 2));
    TRY(setting_size(
        n, w->layers == ROPE_OF_SLIDING ? "rope.dimension_count_swa" : "rope.dimension_count", NULL,
        &rotated, err));
    if (rotated == 0 || rotated % 2 || rotated > min_size(head_size, MOST_ROTATED))
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "RoPE cannot turn %zu of a head's %zu dimensions; " CORRECT_SETTINGS, rotated,
                    head_size);
    w->pairs = rotated / 2;
    return GANDER_OK;
}

/* Text does not depend on the sections, so they have no part in the fingerprint, but one in each
 * image's hash. Without the setting, the axes share the pairs evenly, as in published models. */
gander_status rope_read_sections(Network *n, Rope *w, gander_error *err)
{
    enum { IN_GGUF = AXIS_COUNT + 1 };
    const char *gguf_key = "rope.dimension_sections";
    const Setting *list = find_setting(n, gguf_key, config_key(n, w, "mrope_section").text);
    n->has_bad_rope_sections = list && (list->kind != SETTING_LIST || list->length < AXIS_COUNT);
    list = n->has_bad_rope_sections ? NULL : list;
    Setting *noted = arena_alloc(&n->arena, IN_GGUF, sizeof *noted);
    if (!noted)
        return FAIL_MEMORY(err);
    for (size_t axis = 0; axis < AXIS_COUNT; axis++) {
        size_t pairs = list ? size_in_list(list, axis) : (w->pairs + 2 - axis) / AXIS_COUNT;
        w->sections.pairs[axis] = (uint32_t)min_size(pairs, w->pairs);
        noted[axis] = (Setting){SETTING_INTEGER, .integer = w->sections.pairs[axis]};
    }
    noted[AXIS_COUNT] = (Setting){SETTING_INTEGER};
    note(n, gguf_key, (Setting){SETTING_LIST, IN_GGUF, .items = noted});
    n->rope_sections = w->sections;
    return GANDER_OK;
}

static float yarn_magnitude(const Scaling *s, float strength)
{
    return s->factor > 1 ? 1 + 0.1f * strength * logf(s->factor) : 1;
}

/* GGUF has the amplitude only as a multiple of the usual one. */
static gander_status read_yarn_strength(Network *n, const Scaling *s, gander_error *err)
{
    float own = 0, all = 0;
    TRY(setting_real(n, NULL, config_key(n, s->rope, "mscale").text, &own, err));
    TRY(setting_real(n, NULL, config_key(n, s->rope, "mscale_all_dim").text, &all, err));
    float usual = yarn_magnitude(s, 1), tenth = all / 10;
    if (s->rope->sharpens_scores) {
        TRY(setting_real(n, "rope.scaling.yarn_log_multiplier", NULL, &tenth, err));
        s->rope->score_factor = powf(yarn_magnitude(s, 10 * tenth), 2);
        usual = tenth != 0 ? 1 : usual;
    }
    float amplitude = own != 0 && all != 0 ? yarn_magnitude(s, own) / yarn_magnitude(s, all)
                      : is_gguf(n)         ? usual
                                           : yarn_magnitude(s, 1);
    const char *stated = is_gguf(n) ? "rope.scaling.yarn_attn_factor" : NULL;
    TRY(read_number(n, s->rope, stated, "attention_factor", &amplitude, err));
    float multiple = is_gguf(n) ? 1 : amplitude / usual;
    TRY(setting_positive(n, "rope.scaling.attn_factor", NULL, &multiple, err));
    s->rope->amplitude = is_gguf(n) ? amplitude * multiple : amplitude;
    return GANDER_OK;
}

static gander_status read_original_context(Network *n, const char *gguf_key, Scaling *s,
                                           gander_error *err)
{
    s->original_context = n->context;
    return setting_count(n, gguf_key,
                         config_key(n, s->rope, "original_max_position_embeddings").text,
                         &s->original_context, err);
}

static gander_status read_yarn(Network *n, Scaling *s, gander_error *err)
{
    TRY(read_original_context(n, "rope.scaling.original_context_length", s, err));
    s->factor = (float)n->context / (float)s->original_context;
    TRY(read_number(n, s->rope, "rope.scaling.factor", "factor", &s->factor, err));
    s->low = 1;
    s->high = 32;
    s->truncate = true;
    TRY(read_number(n, s->rope, "rope.scaling.yarn_beta_slow", "beta_slow", &s->low, err));
    TRY(read_number(n, s->rope, "rope.scaling.yarn_beta_fast", "beta_fast", &s->high, err));
    TRY(setting_flag(n, "rope.scaling.yarn_truncate", config_key(n, s->rope, "truncate").text,
                     &s->truncate, err));
    n->context =
        max_size(n->context, (size_t)fmin((double)s->original_context * s->factor, INT32_MAX));
    return read_yarn_strength(n, s, err);
}

/* Dynamic scaling and LongRoPE change every frequency once a sequence passes some length, and so
 * every cached key. Up to there they are static. The key is gander's own, for converted files. */
static gander_status limit_to_static_length(Network *n, size_t length, gander_error *err)
{
    TRY(setting_size(n, "rope.scaling.static_length", NULL, &length, err));
    limit_context(n, length, "its dynamic or longrope scaling changes RoPE's frequencies");
    n->context = length ? min_size(n->context, length) : n->context;
    note_size(n, "context_length", n->context);
    return GANDER_OK;
}

static double factor_at(const Setting *list, size_t pair)
{
    const Setting *item = &list->items[pair];
    return item->kind == SETTING_REAL      ? item->real
           : item->kind == SETTING_INTEGER ? (double)item->integer
                                           : 0;
}

static gander_status read_factors(Network *n, const Scaling *s, const char *name,
                                  const Setting **out, gander_error *err)
{
    size_t pairs = s->rope->pairs;
    const Setting *list = *out = find_setting(n, NULL, config_key(n, s->rope, name).text);
    bool valid = list && list->kind == SETTING_LIST && list->length == pairs;
    for (size_t i = 0; valid && i < list->length; i++)
        valid = factor_at(list, i) >= FLT_MIN && factor_at(list, i) <= FLT_MAX;
    if (!valid)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "longrope needs %s to list %zu numbers above 0; " CORRECT_SETTINGS, name,
                    pairs);
    return GANDER_OK;
}

static gander_status read_longrope(Network *n, Scaling *s, gander_error *err)
{
    const Setting *long_factors;
    TRY(read_factors(n, s, "short_factor", &s->factors, err));
    TRY(read_factors(n, s, "long_factor", &long_factors, err));
    TRY(read_original_context(n, NULL, s, err));
    float stretch = (float)n->context / (float)s->original_context;
    TRY(read_number(n, s->rope, NULL, "factor", &stretch, err));
    if (stretch > 1 && s->original_context > 1)
        s->rope->amplitude = sqrtf(1 + logf(stretch) / logf((float)s->original_context));
    TRY(read_number(n, s->rope, "rope.scaling.attn_factor", "attention_factor", &s->rope->amplitude,
                    err));
    for (size_t i = 0; i < long_factors->length; i++)
        if (factor_at(long_factors, i) != factor_at(s->factors, i))
            return limit_to_static_length(n, s->original_context, err);
    return GANDER_OK;
}

static gander_status read_proportional(Network *n, Scaling *s, gander_error *err)
{
    /* A config's own object replaces the default one whole, and not key by key. */
    float share = 1;
    Key key = config_key(n, s->rope, "partial_rotary_factor");
    if (config_states(n, key.text) || !config_states(n, config_key(n, s->rope, "rope_theta").text))
        TRY(setting_positive(n, NULL, key.text, &share, err));
    s->turning_pairs = (size_t)((float)s->rope->pairs * fminf(share, 1));
    return read_number(n, s->rope, NULL, "factor", &s->factor, err);
}

static gander_status read_llama3(Network *n, Scaling *s, gander_error *err)
{
    s->factor = 0; /* Required. */
    TRY(read_number(n, s->rope, NULL, "factor", &s->factor, err));
    TRY(read_number(n, s->rope, NULL, "low_freq_factor", &s->low, err));
    TRY(read_number(n, s->rope, NULL, "high_freq_factor", &s->high, err));
    return read_original_context(n, NULL, s, err);
}

static gander_status read_linear(Network *n, Scaling *s, gander_error *err)
{
    if (!is_gguf(n)) {
        s->factor = 0; /* Required. */
        return read_number(n, s->rope, "rope.scaling.factor", "factor", &s->factor, err);
    }
    TRY(setting_real(n, "rope.scale_linear", NULL, &s->factor, err));
    TRY(setting_real(n, "rope.scaling.factor", NULL, &s->factor, err));
    s->factor = s->factor > 0 ? s->factor : 1; /* In GGUF, 0 means none. */
    return GANDER_OK;
}

static gander_status read_scaling(Network *n, Scaling *s, gander_error *err)
{
    TRY(read_kind(n, s->rope, &s->kind, err));
    if (s->rope->layers == ROPE_OF_SLIDING)
        return read_number(n, s->rope, "rope.freq_base_swa", "rope_theta", &s->base, err);
    TRY(read_number(n, s->rope, "rope.freq_base", "rope_theta", &s->base, err));
    if (find_setting(n, "rope.scaling.static_length", NULL))
        TRY(limit_to_static_length(n, 0, err));
    if (s->kind == UNSCALED && find_setting(n, "rope.scaling.attn_factor", NULL))
        TRY(setting_positive(n, "rope.scaling.attn_factor", NULL, &s->rope->amplitude, err));
    switch (s->kind) {
    case LINEAR:
        return read_linear(n, s, err);
    case YARN:
        return read_yarn(n, s, err);
    case DYNAMIC:
        return limit_to_static_length(n, n->context, err);
    case LLAMA3:
        return read_llama3(n, s, err);
    case LONGROPE:
        return read_longrope(n, s, err);
    case PROPORTIONAL:
        return read_proportional(n, s, err);
    default:
        return GANDER_OK;
    }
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

static float divisor_of(const Scaling *s, size_t pair, size_t pairs, double frequency)
{
    if (s->factors)
        return (float)factor_at(s->factors, pair);
    if (pair >= s->turning_pairs)
        return 1e30f; /* As good as infinite, which no file may hold. */
    double share = fmin(fmax(unscaled_share(s, pair, pairs, frequency), 0), 1);
    return (float)(1 / (share + (1 - share) / s->factor));
}

#define SELF Rope
static const WeightSpec weights[] = {
    VECTOR(divisors, pairs, {NULL, "rope_freqs.weight"}, 0, WHEN(divided))};

gander_status rope_load(Network *n, Rope *w, gander_error *err)
{
    static const WeightTable table = {TABLE(weights)};
    size_t pairs = w->pairs;
    Scaling s = {w, .base = 10000, .factor = 1, .turning_pairs = pairs};
    w->amplitude = w->score_factor = 1;
    w->divided = w->layers == ROPE_OF_SLIDING ? ABSENT : IF_IN_FILE;
    TRY(read_scaling(n, &s, err));
    TRY(bind_block(n, &table, w, NO_LAYER, err));
    Binding *given = binding_of(w->divisors);
    float *frequencies = bind_computed(n, pairs, 1, &w->frequencies);
    float *divisors = s.kind >= LLAMA3 ? bind_computed(n, pairs, 1, &w->divisors) : frequencies;
    if (!frequencies || !divisors)
        return FAIL_MEMORY(err);
    /* The fingerprint takes the frequencies for all of RoPE's settings, which files vary in. */
    binding_of(w->frequencies)->identifies = true;
    if (given) {
        given->identifies = false;
        binding_read(given, 0, 0, 1, frequencies);
    }
    for (size_t i = 0; i < pairs; i++) {
        double own = pow(s.base, -(double)i / (double)pairs), divided = own / frequencies[i];
        divisors[i] = divisor_of(&s, i, pairs, own);
        frequencies[i] = (float)(divided / divisors[i]); /* As from a GGUF that holds them. */
    }
    return GANDER_OK;
}
