#include "models/blocks/attention.h"

#include "models/blocks/linear.h"
#include "models/blocks/rope.h"
#include "models/settings.h"

#include <math.h>
#include <string.h>

typedef struct Attention {
    Linear q, gate, k, v, o;
    Norm q_norm, k_norm;
} Attention;

static Value normalize_heads(Plan *p, const Scope *s, const char *name, Norm norm, Value x,
                             size_t heads)
{
    if (!norm.gain)
        return x;
    return tap_parts(p, name, op_rms_norm(p, x, norm, heads, s->network->epsilon), heads,
                     HEADS_FIRST);
}

static Value attend(Plan *p, Scope *s, const void *weights, Value x)
{
    const Attention *w = weights;
    size_t heads = s->dims[DIM_HEADS], kv_heads = s->dims[DIM_KV_HEADS];
    Value q = tap_heads(p, "attn.hook_q", linear(p, w->q, x), heads);
    Value k = tap_heads(p, "attn.hook_k", linear(p, w->k, x), kv_heads);
    Value v = tap_heads(p, "attn.hook_v", linear(p, w->v, x), kv_heads);
    q = normalize_heads(p, s, "attn.hook_q_normed", w->q_norm, q, heads);
    k = normalize_heads(p, s, "attn.hook_k_normed", w->k_norm, k, kv_heads);
    q = tap_heads(p, "attn.hook_rot_q", op_rope(p, q, s->angles, heads), heads);
    k = tap_heads(p, "attn.hook_rot_k", op_rope(p, k, s->angles, kv_heads), kv_heads);
    Value z = op_attention(p, q, k, v, heads, kv_heads, s->network->attention_scale);
    if (w->gate.matrix) {
        Value gate = tap(p, "attn.hook_q_gate", linear(p, w->gate, x));
        z = op_multiply(p, z, op_activate(p, ACT_SIGMOID, gate));
    }
    z = tap_heads(p, "attn.hook_z", z, heads);
    tap_results(p, "attn.hook_result", w->o.matrix, NULL, z, heads, heads);
    return linear(p, w->o, z);
}

/* clang-format off */
#define FIELD(name) offsetof(Attention, name)
/* NOLINTBEGIN(bugprone-macro-parentheses): a member's name takes none. */
#define HEAD_NORM(field, c) \
    {FIELD(field.gain), ROLE_VECTOR, DIM_HEAD_SIZE, DIM_ONE, \
     {"self_attn." c "_norm.weight", "attn_" c "_norm.weight"}, \
     WEIGHT_GAIN | WEIGHT_CENTERED, HAS_QK_NORM}
/* NOLINTEND(bugprone-macro-parentheses) */

static const WeightSpec weights[] = {
    {FIELD(q.matrix),    ROLE_MATRIX, DIM_QUERIES, DIM_WIDTH, {0}, WEIGHT_ROTATED},
    {FIELD(q.bias),      ROLE_VECTOR, DIM_QUERIES, DIM_ONE,   {0}, WEIGHT_ROTATED, HAS_QKV_BIAS},
    {FIELD(gate.matrix), ROLE_MATRIX, DIM_QUERIES, DIM_WIDTH, {0}, 0, HAS_GATE},
    {FIELD(gate.bias),   ROLE_VECTOR, DIM_QUERIES, DIM_ONE,   {0}, 0, HAS_GATE | HAS_QKV_BIAS},
    LINEAR(k, DIM_KEYS, DIM_WIDTH, "self_attn.k_proj", "attn_k", WEIGHT_ROTATED, HAS_QKV_BIAS),
    LINEAR(v, DIM_KEYS, DIM_WIDTH, "self_attn.v_proj", "attn_v", WEIGHT_FAVOURED, HAS_QKV_BIAS),
    HEAD_NORM(q_norm, "q"),
    HEAD_NORM(k_norm, "k"),
    LINEAR(o, DIM_WIDTH, DIM_QUERIES, "self_attn.o_proj", "attn_output", 0, HAS_OUTPUT_BIAS),
};

/* Each head's query is followed by its gate. */
#define QUERIES(part, suffix) \
    {{"self_attn.q_proj" suffix, "attn_q" suffix}, \
     PARTS(FIELD(q.part), FIELD(gate.part)), IN_GROUPS(2, DIM_HEADS)}, \
    {{NULL, "attn_qkv" suffix}, \
     PARTS(FIELD(q.part), FIELD(gate.part), FIELD(k.part), FIELD(v.part)), IN_GROUPS(2, DIM_HEADS)}

static const Fusion fusions[] = {QUERIES(matrix, ".weight"), QUERIES(bias, ".bias")};
/* clang-format on */

const Block attention_block = {sizeof(Attention), TABLE(weights), TABLE(fusions), attend};

/* Sets *slides to whether any layer is listed as sliding, if there is a list. */
static gander_status read_layer_types(const Network *n, bool *slides, gander_error *err)
{
    const Setting *types = find_setting(n, NULL, "layer_types");
    if (!types || types->kind != SETTING_LIST)
        return GANDER_OK;
    const char *other = n->dims[DIM_STATE_HEADS] ? "linear_attention" : "sliding_attention";
    *slides = false;
    for (size_t i = 0; i < types->length; i++) {
        const char *name = types->items[i].kind == SETTING_STRING ? types->items[i].string : "";
        if (strcmp(name, "full_attention") != 0 && strcmp(name, other) != 0)
            return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                        "setting layer_types has \"%s\", which gander cannot run in %s; choose "
                        "another model",
                        name, n->architecture->name);
        *slides |= strcmp(name, "sliding_attention") == 0;
    }
    return GANDER_OK;
}

/* Mistral's window needs no switch. Qwen's does, and in its dense models spares the first layers.
 * Whether a window is in force depends on the context, which the caller may yet choose. */
static gander_status read_window(Network *n, gander_error *err)
{
    bool slides = is_gguf(n) || is_model_type(n, "mistral");
    size_t first_layer = 0, window = 0;
    if (!slides && !is_model_type(n, "llama"))
        TRY(setting_flag(n, NULL, "use_sliding_window", &slides, err));
    if (is_model_type(n, "qwen2") || is_model_type(n, "qwen3"))
        TRY(setting_size(n, NULL, "max_window_layers", &first_layer, err));
    slides &= first_layer < n->n_layers;
    TRY(read_layer_types(n, &slides, err));
    if (slides && find_setting(n, "attention.sliding_window", "sliding_window"))
        TRY(setting_size(n, "attention.sliding_window", "sliding_window", &window, err));
    limit_context(n, window, "setting sliding_window hides the oldest");
    return GANDER_OK;
}

/* Ollama gives a number for each layer, with 0 for those without attention. */
static gander_status read_kv_heads(Network *n, size_t *out, gander_error *err)
{
    const Setting *each = find_setting(n, "attention.head_count_kv", NULL);
    note_dim(n, "attention.head_count_kv", DIM_KV_HEADS);
    if (!each || each->kind != SETTING_LIST)
        return setting_count(n, "attention.head_count_kv", "num_key_value_heads", out, err);
    for (size_t i = 0; i < each->length; i++)
        if (each->items[i].kind == SETTING_INTEGER && each->items[i].integer > 0)
            *out = (size_t)each->items[i].integer;
    return GANDER_OK;
}

gander_status attention_configure(Network *n, float rotated_share, gander_error *err)
{
    size_t *dims = n->dims;
    TRY(read_window(n, err));
    TRY(setting_count(n, "attention.head_count", "num_attention_heads", &dims[DIM_HEADS], err));
    dims[DIM_KV_HEADS] = dims[DIM_HEADS];
    TRY(read_kv_heads(n, &dims[DIM_KV_HEADS], err));
    if (dims[DIM_HEADS] % dims[DIM_KV_HEADS])
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "%zu query heads cannot share %zu key heads; " CORRECT_SETTINGS,
                    dims[DIM_HEADS], dims[DIM_KV_HEADS]);
    dims[DIM_HEAD_SIZE] = dims[DIM_WIDTH] / dims[DIM_HEADS];
    TRY(setting_size(n, "attention.key_length", "head_dim", &dims[DIM_HEAD_SIZE], err));
    if (dims[DIM_HEAD_SIZE] == 0)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "the settings leave no dimensions for each of %zu heads; " CORRECT_SETTINGS,
                    dims[DIM_HEADS]);
    note_dim(n, "attention.value_length", DIM_HEAD_SIZE);
    dims[DIM_QUERIES] = dims[DIM_HEADS] * dims[DIM_HEAD_SIZE];
    dims[DIM_KEYS] = dims[DIM_KV_HEADS] * dims[DIM_HEAD_SIZE];
    n->attention_scale = 1 / sqrtf((float)dims[DIM_HEAD_SIZE]);
    n->allowed |= HAS_QKV_BIAS | HAS_OUTPUT_BIAS;
    TRY(setting_feature(n, "attention_bias", false,
                        n->features & HAS_QKV_BIAS ? 0 : HAS_QKV_BIAS | HAS_OUTPUT_BIAS, err));
    return rope_configure(n, rotated_share, err);
}
