#include "models/blocks/attention.h"

#include "models/loading/settings.h"

#include <math.h>
#include <string.h>

static Value normalize_heads(Plan *p, const Attention *w, const char *name, Norm norm, Value x,
                             size_t heads)
{
    if (!norm.gain)
        return x;
    return tap_parts(p, name, op_rms_norm(p, x, norm, heads, w->epsilon), heads, HEADS_FIRST);
}

Value attention(Plan *p, const Attention *w, Value x, Value angles)
{
    return attention_to_blocks(p, w, x, angles, NO_VALUE, 0);
}

Value attention_to_blocks(Plan *p, const Attention *w, Value x, Value angles, Value chosen,
                          size_t block_size)
{
    size_t heads = w->heads, kv_heads = w->kv_heads;
    Value q = tap_heads(p, "attn.hook_q", linear(p, w->q, x), heads);
    Value k = tap_heads(p, "attn.hook_k", linear(p, w->k, x), kv_heads);
    Value v = tap_heads(p, "attn.hook_v", linear(p, w->v, x), kv_heads);
    q = normalize_heads(p, w, "attn.hook_q_normed", w->q_norm, q, heads);
    k = normalize_heads(p, w, "attn.hook_k_normed", w->k_norm, k, kv_heads);
    if (angles) {
        q = tap_heads(p, "attn.hook_rot_q", op_rope(p, q, angles, heads), heads);
        k = tap_heads(p, "attn.hook_rot_k", op_rope(p, k, angles, kv_heads), kv_heads);
    }
    Cached cached = op_cache(p, k, v, kv_heads, w->window);
    note_cache_rotation(p, w->rope.frequencies);
    AttentionOptions options = {heads, w->scale, .chosen_blocks = chosen, block_size};
    Value z = op_attend(p, q, cached, options);
    if (w->head_gate) {
        Value gate = tap_gates(p, "attn.hook_head_gate", op_matmul(p, w->head_gate, x));
        z = op_scale_heads(p, z, op_activate(p, ACT_SIGMOID, gate));
    }
    if (w->gate.matrix) {
        Value gate = tap(p, "attn.hook_q_gate", linear(p, w->gate, x));
        z = op_multiply(p, z, op_activate(p, ACT_SIGMOID, gate));
    }
    z = tap_heads(p, "attn.hook_z", z, heads);
    tap_results(p, "attn.hook_result", w->o.matrix, w->output_scale, z, heads, heads);
    return op_scale(p, linear(p, w->o, z), w->output_scale);
}

/* clang-format off */
#define SELF Attention
#define HEAD_NORM(gain, c) \
    VECTOR(gain, head_size, {"self_attn." c "_norm.weight", "attn_" c "_norm.weight"}, \
           WEIGHT_GAIN | WEIGHT_CENTERED, WHEN(qk_norm))

static const WeightSpec weights[] = {
    MATRIX(q.matrix, ROLE_MATRIX, queries, width, {0}, WEIGHT_ROTATED),
    VECTOR(q.bias, queries, {0}, WEIGHT_ROTATED, WHEN(qkv_bias)),
    MATRIX(gate.matrix, ROLE_MATRIX, queries, width, .when = WHEN(gated)),
    VECTOR(gate.bias, queries, .when = WHEN(gate_bias)),
    MATRIX(head_gate, ROLE_SENSITIVE, heads, width,
           {"self_attn.gate_proj.weight", "attn_gate.weight"}, 0, WHEN(gated_by_head)),
    LINEAR(k, keys, width, "self_attn.k_proj", "attn_k", WEIGHT_ROTATED, qkv_bias),
    LINEAR(v, keys, width, "self_attn.v_proj", "attn_v", WEIGHT_FAVOURED, qkv_bias),
    HEAD_NORM(q_norm.gain, "q"),
    HEAD_NORM(k_norm.gain, "k"),
    LINEAR(o, width, queries, "self_attn.o_proj", "attn_output", 0, output_bias),
};

/* Each head's query is followed by its gate. */
#define QUERIES(part, suffix) \
    {{"self_attn.q_proj" suffix, "attn_q" suffix}, \
     PARTS(FIELD(q.part), FIELD(gate.part)), IN_GROUPS(2, heads)}, \
    {{NULL, "attn_qkv" suffix}, \
     PARTS(FIELD(q.part), FIELD(gate.part), FIELD(k.part), FIELD(v.part)), IN_GROUPS(2, heads)}

static const Fusion fusions[] = {QUERIES(matrix, ".weight"), QUERIES(bias, ".bias")};
/* clang-format on */

const WeightTable attention_weights = {TABLE(weights), TABLE(fusions), SIZE(head_size),
                                       SIZE(rope.pairs)};

static const char *type_of_layer(const Setting *types, size_t layer)
{
    return types->items[layer].kind == SETTING_STRING ? types->items[layer].string : "";
}

static gander_status unknown_layer_type(const Network *n, const char *name, gander_error *err)
{
    return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                "setting layer_types has \"%s\", which gander cannot run in %s; choose another "
                "model",
                name, n->architecture->name);
}

#define PATTERN_KEY "attention.sliding_window_pattern"

/* `list` is layer_types, or GGUF's pattern: a flag for each layer, or the period of full layers. */
static gander_status layer_slides(const Network *n, const Setting *list, size_t layer,
                                  const char *other_type, bool *slides, gander_error *err)
{
    if (is_gguf(n) && list->kind == SETTING_INTEGER && list->integer > 0) {
        *slides = (layer + 1) % (size_t)list->integer != 0;
        return GANDER_OK;
    }
    if (list->kind != SETTING_LIST || list->length < n->n_layers)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "setting %s does not list %zu layers; " CORRECT_SETTINGS,
                    is_gguf(n) ? PATTERN_KEY : "layer_types", n->n_layers);
    if (is_gguf(n)) {
        const Setting *flag = &list->items[layer];
        *slides = (flag->kind == SETTING_BOOL || flag->kind == SETTING_INTEGER) && flag->integer;
        return GANDER_OK;
    }
    const char *name = type_of_layer(list, layer);
    *slides = strcmp(name, "sliding_attention") == 0;
    bool is_known = *slides || strcmp(name, "full_attention") == 0 ||
                    (other_type && strcmp(name, other_type) == 0);
    return is_known ? GANDER_OK : unknown_layer_type(n, name, err);
}

gander_status attention_read_windows(Network *n, size_t first_sliding, const char *other_type,
                                     const size_t **out, gander_error *err)
{
    const Setting *list = find_setting(n, PATTERN_KEY, "layer_types");
    size_t *windows = arena_alloc(&n->arena, n->n_layers, sizeof *windows), window = 0;
    Setting *pattern = arena_alloc(&n->arena, n->n_layers, sizeof *pattern);
    if (!windows || !pattern)
        return FAIL_MEMORY(err);
    bool all_slide = true;
    for (size_t i = 0; i < n->n_layers; i++) {
        bool slides = i >= first_sliding;
        if (list)
            TRY(layer_slides(n, list, i, other_type, &slides, err));
        if (slides && find_setting(n, "attention.sliding_window", "sliding_window"))
            TRY(setting_size(n, "attention.sliding_window", "sliding_window", &window, err));
        windows[i] = slides ? window : 0;
        all_slide &= slides;
        pattern[i] = (Setting){SETTING_BOOL, .integer = slides};
    }
    if (window)
        note(n, PATTERN_KEY, (Setting){SETTING_LIST, n->n_layers, .items = pattern});
    n->window = all_slide ? window : 0;
    *out = windows;
    return GANDER_OK;
}

/* Sets *slides to whether any layer is listed as sliding, if there is a list. */
static gander_status read_layer_types(const Network *n, const char *other, bool *slides,
                                      gander_error *err)
{
    const Setting *types = find_setting(n, NULL, "layer_types");
    if (!types || types->kind != SETTING_LIST)
        return GANDER_OK;
    *slides = false;
    for (size_t i = 0; i < types->length; i++) {
        const char *name = type_of_layer(types, i);
        if (strcmp(name, "full_attention") != 0 && strcmp(name, other) != 0)
            return unknown_layer_type(n, name, err);
        *slides |= strcmp(name, "sliding_attention") == 0;
    }
    return GANDER_OK;
}

/* Whether a window is in force depends on the context, which the caller may yet choose. */
gander_status attention_limit_window(Network *n, bool slides, const char *other_type,
                                     gander_error *err)
{
    size_t window = 0;
    TRY(read_layer_types(n, other_type, &slides, err));
    if (slides && find_setting(n, "attention.sliding_window", "sliding_window"))
        TRY(setting_size(n, "attention.sliding_window", "sliding_window", &window, err));
    limit_context(n, window,
                  "setting sliding_window hides the oldest in layers that it does not name");
    return GANDER_OK;
}

/* A hybrid's GGUF may give a number for each layer, with 0 for those without attention. */
static gander_status read_kv_heads(Network *n, size_t *out, gander_error *err)
{
    const Setting *each = find_setting(n, "attention.head_count_kv", NULL);
    if (!each || each->kind != SETTING_LIST)
        return setting_count(n, "attention.head_count_kv", "num_key_value_heads", out, err);
    for (size_t i = 0; i < each->length; i++)
        if (each->items[i].kind == SETTING_INTEGER && each->items[i].integer > 0)
            *out = (size_t)each->items[i].integer;
    note_size(n, "attention.head_count_kv", *out);
    return GANDER_OK;
}

gander_status attention_configure(Network *n, Attention *w, float rotated_share, gander_error *err)
{
    w->width = n->width;
    w->epsilon = n->epsilon;
    TRY(setting_count(n, "attention.head_count", "num_attention_heads", &w->heads, err));
    w->kv_heads = w->heads;
    TRY(read_kv_heads(n, &w->kv_heads, err));
    if (w->heads % w->kv_heads)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "%zu query heads cannot share %zu key heads; " CORRECT_SETTINGS, w->heads,
                    w->kv_heads);
    w->head_size = w->head_size ? w->head_size : w->width / w->heads;
    TRY(setting_size(n, "attention.key_length", "head_dim", &w->head_size, err));
    if (w->head_size == 0)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "the settings leave no dimensions for each of %zu heads; " CORRECT_SETTINGS,
                    w->heads);
    note_size(n, "attention.value_length", w->head_size);
    w->queries = w->heads * w->head_size;
    w->keys = w->kv_heads * w->head_size;
    w->scale = 1 / sqrtf((float)w->head_size);

    bool stated = false, always = w->qkv_bias == PRESENT;
    TRY(setting_flag(n, NULL, "attention_bias", &stated, err));
    w->qkv_bias = always || stated ? PRESENT : IF_IN_FILE;
    w->output_bias = !always && stated ? PRESENT : IF_IN_FILE;
    w->gate_bias = w->gated ? w->qkv_bias : ABSENT;
    if (!w->lacks_rope)
        return rope_configure(n, &w->rope, w->head_size, rotated_share, err);
    w->rope.pairs = w->head_size / 2; /* GGUF reorders the rows of q and k all the same. */
    return GANDER_OK;
}

void attention_hash(Network *n, const Attention *w, size_t state_heads)
{
    HASH_SETTINGS(n, w->heads, state_heads, coarse(w->epsilon), 0, coarse(w->scale),
                  coarse(w->rope.amplitude));
}
