/* Gemma 4's text model. Most layers attend to a window, and the last ones may only read the keys
 * and values of earlier ones. Each sublayer's result is normalised too. The small models give each
 * layer an embedding of its own, and one large model has experts beside its feed-forwards. */
#include "models/blocks/attention.h"
#include "models/blocks/decoder.h"
#include "models/loading/binding.h"
#include "models/loading/settings.h"

#include <math.h>
#include <stdio.h>

typedef enum Kind { FULL, SLIDING, N_KINDS } Kind;

typedef struct Layer {
    Kind kind;
    size_t width, input_width;
    Presence has_keys, has_values; /* Without values, it takes the keys for them. */
    Presence has_experts, has_input;
    Norms norms;
    Attention attention;
    Dense dense;
    Experts experts;
    Norm attention_out_norm, ffn_out_norm;
    Norm router_norm, experts_norm, dense_out_norm, experts_out_norm;
    const Weight *input_gate, *input_projection;
    Norm input_norm;
    const Weight *scalar, *scalars; /* The second repeats the first across the width. */
} Layer;

/* The per-layer inputs of all layers side by side. */
typedef struct Inputs {
    size_t width, all, model_width, table_rows; /* `width` is one layer's, or 0 for none. */
    const Weight *table, *projection;
    Norm norm;
} Inputs;

typedef struct Gemma {
    Attention kinds[N_KINDS];
    Inputs inputs;
    float cap; /* On the logits, or 0. */
    Layer layers[];
} Gemma;

/* `name` begins its hook points. */
static Value post_norm(Plan *p, const Layer *w, const char *name, Norm norm, Value x)
{
    normalize(p, norm, w->norms.epsilon, x);
    return tap_norm(p, name);
}

static Cached cache_keys(Plan *p, const Layer *layer, Value x, Value angles)
{
    const Attention *w = &layer->attention;
    size_t heads = w->kv_heads;
    Value projected = linear(p, w->k, x);
    Value k = tap_heads(p, "attn.hook_k", projected, heads);
    Value v =
        tap_heads(p, "attn.hook_v", layer->has_values ? linear(p, w->v, x) : projected, heads);
    k = op_rms_norm(p, k, w->k_norm, heads, w->epsilon);
    k = tap_parts(p, "attn.hook_k_normed", k, heads, HEADS_FIRST);
    v = op_rms_norm(p, v, (Norm){0}, heads, w->epsilon);
    v = tap_parts(p, "attn.hook_v_normed", v, heads, HEADS_FIRST);
    k = tap_heads(p, "attn.hook_rot_k", op_rope(p, k, angles, heads), heads);
    Cached cached = op_cache(p, k, v, heads, w->window);
    note_cache_rotation(p, w->rope.frequencies);
    return cached;
}

/* `latest` is the cache of the last layer of this kind that has keys. A layer without keys writes
 * no state, so the passes run it only for the rows whose logits are wanted. */
static Value attend(Plan *p, const Layer *layer, Value x, Value angles, Cached *latest)
{
    const Attention *w = &layer->attention;
    Value q = tap_heads(p, "attn.hook_q", linear(p, w->q, x), w->heads);
    q = op_rms_norm(p, q, w->q_norm, w->heads, w->epsilon);
    q = tap_parts(p, "attn.hook_q_normed", q, w->heads, HEADS_FIRST);
    q = tap_heads(p, "attn.hook_rot_q", op_rope(p, q, angles, w->heads), w->heads);
    if (layer->has_keys)
        *latest = cache_keys(p, layer, x, angles);
    Value z = op_attend(p, q, *latest, (AttentionOptions){w->heads, w->scale});
    z = tap_heads(p, "attn.hook_z", z, w->heads);
    tap_results(p, "attn.hook_result", w->o.matrix, NULL, z, w->heads, w->heads);
    return linear(p, w->o, z);
}

static Value feed(Plan *p, const Layer *w, Value x)
{
    Value y = dense(p, &w->dense, feed_forward_norm(p, &w->norms, x));
    if (!w->has_experts)
        return y;
    float epsilon = w->norms.epsilon;
    Value to_route = normalize(p, w->router_norm, epsilon, x);
    to_route = op_times(p, to_route, 1 / sqrtf((float)w->width));
    Value routed =
        routed_experts(p, &w->experts, to_route, normalize(p, w->experts_norm, epsilon, x));
    return op_add(p, normalize(p, w->dense_out_norm, epsilon, y),
                  normalize(p, w->experts_out_norm, epsilon, routed));
}

static Value per_layer_inputs(Plan *p, const Network *n, const Inputs *w, Value x)
{
    Value projected = op_times(p, op_matmul(p, w->projection, x), 1 / sqrtf((float)n->width));
    projected = op_rms_norm(p, projected, w->norm, n->n_layers, n->epsilon);
    Value own = op_times(p, op_lookup(p, w->table, NULL), sqrtf((float)w->width));
    return op_times(p, op_add(p, projected, own), (float)M_SQRT1_2);
}

static Value add_input(Plan *p, const Layer *w, Value x, Value inputs)
{
    Value input = op_slice(p, inputs, p->layer * w->input_width, w->input_width);
    input = tap(p, "ple.hook_input", input);
    Value gate = tap(p, "ple.hook_gate", op_activate(p, ACT_GELU, op_matmul(p, w->input_gate, x)));
    Value y = op_matmul(p, w->input_projection, op_multiply(p, gate, input));
    return op_add(p, x, tap(p, "hook_ple_out", normalize(p, w->input_norm, w->norms.epsilon, y)));
}

/* cap tanh(head x / cap). The division comes first, where there are far fewer numbers. */
static Value to_logits(Plan *p, const Network *n, Value x)
{
    float cap = ((const Gemma *)n->model)->cap;
    x = final_norm(p, n, x);
    if (cap == 0)
        return op_matmul(p, n->head, x);
    x = op_matmul(p, n->head, op_times(p, x, 1 / cap));
    return op_times(p, op_activate(p, ACT_TANH, x), cap);
}

static Value forward(Plan *p, const Network *n)
{
    const Gemma *m = n->model;
    Value angles[N_KINDS];
    Cached latest[N_KINDS] = {0};
    for (Kind kind = 0; kind < N_KINDS; kind++)
        angles[kind] = rope_angles(p, &m->kinds[kind].rope);
    Value x = tap(p, "hook_embed", op_times(p, op_embed(p, n->embedding), n->embedding_scale));
    Value inputs = m->inputs.width ? per_layer_inputs(p, n, &m->inputs, x) : NO_VALUE;
    for (p->layer = 0; p->layer < n->n_layers; p->layer++) {
        const Layer *w = &m->layers[p->layer];
        x = tap(p, "hook_resid_pre", x);
        Value y = attend(p, w, mixer_norm(p, &w->norms, x), angles[w->kind], &latest[w->kind]);
        x = add_mixer(p, x, post_norm(p, w, "ln1_post", w->attention_out_norm, y));
        y = post_norm(p, w, "ln2_post", w->ffn_out_norm, feed(p, w, x));
        x = op_add(p, x, tap(p, "hook_mlp_out", y));
        if (w->has_input)
            x = add_input(p, w, x, inputs);
        x = tap(p, "hook_resid_post", op_scale(p, tap(p, "hook_resid_unscaled", x), w->scalars));
    }
    return tap(p, "hook_unembed", to_logits(p, n, x));
}

static Value unembed(Plan *p, const Network *n)
{
    return to_logits(p, n, plan_input(p, "residuals", n->width));
}

/* clang-format off */
#define GAIN(norm, size, hf, gguf, ...) \
    VECTOR(norm.gain, size, {hf ".weight", gguf ".weight"}, WEIGHT_GAIN, __VA_ARGS__)
#define PROJECTION(c, rows, columns, gguf, ...) \
    MATRIX(attention.c.matrix, ROLE_MATRIX, rows, columns, \
           {"self_attn." #c "_proj.weight", gguf ".weight"}, __VA_ARGS__)

#define SELF Layer
static const WeightSpec layer_rows[] = {
    GAIN(norms.mixer, width, "input_layernorm", "attn_norm", ALWAYS),
    PROJECTION(q, attention.queries, width, "attn_q", 0),
    PROJECTION(k, attention.keys, width, "attn_k", 0, WHEN(has_keys)),
    PROJECTION(v, attention.keys, width, "attn_v", WEIGHT_FAVOURED, WHEN(has_values)),
    GAIN(attention.q_norm, attention.head_size, "self_attn.q_norm", "attn_q_norm", ALWAYS),
    GAIN(attention.k_norm, attention.head_size, "self_attn.k_norm", "attn_k_norm", WHEN(has_keys)),
    PROJECTION(o, width, attention.queries, "attn_output", 0),
    GAIN(attention_out_norm, width, "post_attention_layernorm", "post_attention_norm", ALWAYS),
    GAIN(norms.feed_forward, width, "pre_feedforward_layernorm", "ffn_norm", ALWAYS),
    GAIN(ffn_out_norm, width, "post_feedforward_layernorm", "post_ffw_norm", ALWAYS),

    VECTOR(router_norm.gain, width, {"router.scale", "ffn_gate_inp.scale"}, WEIGHT_GAIN,
           WHEN(has_experts)),
    GAIN(experts_norm, width, "pre_feedforward_layernorm_2", "pre_ffw_norm_2", WHEN(has_experts)),
    GAIN(dense_out_norm, width, "post_feedforward_layernorm_1", "post_ffw_norm_1", WHEN(has_experts)),
    GAIN(experts_out_norm, width, "post_feedforward_layernorm_2", "post_ffw_norm_2", WHEN(has_experts)),

    MATRIX(input_gate, ROLE_SENSITIVE, input_width, width,
           {"per_layer_input_gate.weight", "inp_gate.weight"}, 0, WHEN(has_input)),
    MATRIX(input_projection, ROLE_SENSITIVE, width, input_width,
           {"per_layer_projection.weight", "proj.weight"}, 0, WHEN(has_input)),
    GAIN(input_norm, width, "post_per_layer_input_norm", "post_norm", WHEN(has_input)),
    {FIELD(scalar), ROLE_VECTOR, ONE, ONE, {"layer_scalar", "layer_output_scale.weight"}, WEIGHT_GAIN},
};
#undef SELF

#define SELF Experts
#define ROUTED(name, rows, columns, flags) \
    MATRIX(name, ROLE_MATRIX, rows, columns, \
           {"experts.@." #name "_proj.weight", "ffn_" #name "_exps.weight"}, flags, \
           .count = SIZE(count))
static const WeightSpec experts_rows[] = {
    MATRIX(router, ROLE_UNQUANTISED, count, width, {"router.proj.weight", "ffn_gate_inp.weight"},
           WEIGHT_UNSCALED),
    ROUTED(gate, hidden, width, 0),
    ROUTED(up, hidden, width, 0),
    ROUTED(down, width, hidden, WEIGHT_FAVOURED | WEIGHT_UNSCALED),
    VECTOR(scales, count, {"router.per_expert_scale", "ffn_down_exps.scale"}, WEIGHT_GAIN),
};

static const Fusion experts_fusions[] = {
    {{"experts.gate_up_proj", "ffn_gate_up_exps.weight"}, PARTS(FIELD(gate), FIELD(up)),
     .preferred = true},
    {{"experts.down_proj"}, PARTS(FIELD(down)), .preferred = true},
};
#undef SELF

#define SELF Inputs
static const WeightSpec inputs_rows[] = {
    MATRIX(table, ROLE_TABLE, table_rows, all,
           {"model.embed_tokens_per_layer.weight", "per_layer_token_embd.weight"}),
    MATRIX(projection, ROLE_SENSITIVE, all, model_width,
           {"model.per_layer_model_projection.weight", "per_layer_model_proj.weight"}),
    GAIN(norm, width, "model.per_layer_projection_norm", "per_layer_proj_norm", ALWAYS),
};
/* clang-format on */

static const WeightTable layer_weights = {TABLE(layer_rows)}, inputs_weights = {TABLE(inputs_rows)},
                         routed_weights = {TABLE(experts_rows), TABLE(experts_fusions)};

static gander_status configure_network(Network *n, gander_error *err)
{
    TRY(require_text(n, "hidden_activation", "gelu_pytorch_tanh", err));
    TRY(require_flag(n, "attention_bias", false, err));
    TRY(require_absent(n, "attn_logit_softcapping", "attn_logit_softcapping", "the scores a cap",
                       err));
    TRY(count_layers(n, err));
    n->tied = true;
    TRY(decoder_configure(n, &transformer_ends, err));
    n->embedding_scale = sqrtf((float)n->width);
    TRY(network_add_plan(n, "unembed", unembed, err));
    TRY(setting_count(n, "context_length", "max_position_embeddings", &n->context, err));
    return setting_positive(n, "attention.layer_norm_rms_epsilon", "rms_norm_eps", &n->epsilon,
                            err);
}

/* Without a list, every sixth layer is full. The last one always is. */
static gander_status choose_kinds(Network *n, Gemma *m, gander_error *err)
{
    static const char pattern_key[] = "attention.sliding_window_pattern";
    const size_t *windows;
    TRY(setting_count(n, "attention.sliding_window", "sliding_window", &m->kinds[SLIDING].window,
                      err));
    TRY(attention_read_windows(n, 0, NULL, &windows, err));
    bool is_listed = find_setting(n, pattern_key, "layer_types");
    Setting *pattern;
    TRY(note_sizes_by_layer(n, pattern_key, &pattern, err));
    for (size_t i = 0; i < n->n_layers; i++) {
        bool slides = (is_listed ? windows[i] : (i + 1) % 6) && i + 1 < n->n_layers;
        m->layers[i].kind = slides ? SLIDING : FULL;
        pattern[i] = (Setting){SETTING_BOOL, .integer = slides};
    }
    return GANDER_OK;
}

/* transformers saves the sizes in which layers differ under per_layer_config, by each layer's
 * number with leading zeros. Returns whether there is such a setting, and if so spells its key. */
static bool find_override(const Network *n, size_t layer, const char *name, char key[NAME_SIZE])
{
    for (int digits = 1; digits <= 4; digits++) {
        snprintf(key, NAME_SIZE, "per_layer_config.%0*zu.%s", digits, layer, name);
        if (find_setting(n, NULL, key))
            return true;
    }
    return false;
}

static gander_status read_override(Network *n, size_t layer, const char *name, size_t *out,
                                   gander_error *err)
{
    char key[NAME_SIZE];
    return find_override(n, layer, name, key) ? setting_count(n, NULL, key, out, err) : GANDER_OK;
}

/* A saved config leaves the full layers' head size out if it is that of the sliding ones, and a
 * written one if it is the default. Only the tensors tell the two apart. */
static gander_status read_head_size(Network *n, Kind kind, size_t layer, size_t *out,
                                    gander_error *err)
{
    if (kind == SLIDING) {
        TRY(setting_count(n, "attention.key_length_swa", "head_dim", out, err));
    } else {
        TRY(setting_count(n, "attention.key_length", "global_head_dim", out, err));
        const Tensor *gain = LAYER_TENSOR(n, layer, "self_attn.q_norm.weight");
        if (gain && gain->n_values && !config_states(n, "global_head_dim"))
            *out = gain->n_values;
    }
    TRY(read_override(n, layer, "head_dim", out, err));
    note_size(n, kind == FULL ? "attention.key_length" : "attention.key_length_swa", *out);
    note_size(n, kind == FULL ? "attention.value_length" : "attention.value_length_swa", *out);
    return GANDER_OK;
}

static gander_status read_kv_heads(Network *n, bool has_own_count, size_t layer, size_t *out,
                                   gander_error *err)
{
    const Setting *list;
    TRY(setting_by_layer(n, "attention.head_count_kv", NULL, &list, err));
    if (list) {
        *out = size_in_list(list, layer);
        return GANDER_OK;
    }
    TRY(setting_count(n, "attention.head_count_kv", "num_key_value_heads", out, err));
    if (has_own_count)
        TRY(setting_count(n, NULL, "num_global_key_value_heads", out, err));
    return read_override(n, layer, "num_key_value_heads", out, err);
}

/* All layers of a kind have the sizes of the first. */
static gander_status configure_kind(Network *n, Gemma *m, Kind kind, bool keys_are_values,
                                    gander_error *err)
{
    Attention *w = &m->kinds[kind];
    size_t first = 0;
    while (first + 1 < n->n_layers && m->layers[first].kind != kind)
        first++;
    TRY(setting_count(n, "attention.head_count", "num_attention_heads", &w->heads, err));
    TRY(read_head_size(n, kind, first, &w->head_size, err));
    TRY(read_kv_heads(n, kind == FULL && keys_are_values, first, &w->kv_heads, err));
    if (w->kv_heads == 0 || w->heads % w->kv_heads)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "%zu query heads cannot share %zu key heads; " CORRECT_SETTINGS, w->heads,
                    w->kv_heads);
    w->queries = w->heads * w->head_size;
    w->keys = w->kv_heads * w->head_size;
    w->scale = 1;
    w->epsilon = n->epsilon;
    w->rope.layers = kind == FULL ? ROPE_OF_FULL : ROPE_OF_SLIDING;
    TRY(rope_configure(n, &w->rope, w->head_size, 1, err));
    TRY(rope_load(n, &w->rope, err));
    attention_hash(n, w, 0);
    HASH_SETTINGS(n, w->window);
    return GANDER_OK;
}

static gander_status configure_experts(Network *n, Experts *w, gander_error *err)
{
    const Setting *count = find_setting(n, "expert_count", NULL);
    bool has_experts = count && count->integer;
    TRY(setting_flag(n, NULL, "enable_moe_block", &has_experts, err));
    if (!has_experts)
        return GANDER_OK;
    w->routing = (Routing){.groups = 1, .chosen_groups = 1, .normalize = true, .scale = 1};
    w->uses_gelu = true;
    TRY(setting_count(n, "expert_used_count", "top_k_experts", &w->routing.chosen, err));
    TRY(setting_size(n, NULL, "expert_intermediate_size", &w->hidden, err));
    TRY(experts_configure(n, w, "num_experts", err));
    experts_hash(n, w);
    return GANDER_OK;
}

static gander_status read_dense_size(Network *n, size_t layer, bool shares_keys, size_t *out,
                                     gander_error *err)
{
    const Setting *list;
    bool doubles = false;
    TRY(setting_by_layer(n, "feed_forward_length", NULL, &list, err));
    TRY(setting_flag(n, NULL, "use_double_wide_mlp", &doubles, err));
    if (list)
        *out = size_in_list(list, layer);
    else
        TRY(setting_count(n, "feed_forward_length", "intermediate_size", out, err));
    *out *= doubles && shares_keys ? 2 : 1;
    return GANDER_OK;
}

/* Completes a layer that has the settings that all layers share. */
static gander_status bind_layer(Network *n, Layer *w, size_t index, gander_error *err)
{
    char key[NAME_SIZE];
    if (find_override(n, index, "sliding_window", key))
        return require_absent(n, NULL, key, "one layer a window of its own", err);
    TRY(read_dense_size(n, index, !w->has_keys, &w->dense.hidden, err));
    if (!w->has_keys) { /* Files may still hold these. */
        SKIP_TENSORS(n, index, "self_attn.k_*", "attn_k*");
        SKIP_TENSORS(n, index, "self_attn.v_*", "attn_v*");
    }
    TRY(bind_block(n, &layer_weights, w, index, err));
    TRY(bind_repeated(n, w->scalar, n->width, &w->scalars, err));
    TRY(bind_block(n, &dense_weights, &w->dense, index, err));
    HASH_SETTINGS(n, w->kind);
    return w->has_experts ? experts_bind(n, &routed_weights, &w->experts, index, err) : GANDER_OK;
}

static gander_status note_layer_sizes(Network *n, const Gemma *m, gander_error *err)
{
    Setting *kv_heads, *hidden;
    TRY(note_sizes_by_layer(n, "attention.head_count_kv", &kv_heads, err));
    TRY(note_sizes_by_layer(n, "feed_forward_length", &hidden, err));
    for (size_t i = 0; i < n->n_layers; i++) {
        kv_heads[i].integer = (int64_t)m->layers[i].attention.kv_heads;
        hidden[i].integer = (int64_t)m->layers[i].dense.hidden;
    }
    return GANDER_OK;
}

static gander_status bind_layers(Network *n, Gemma *m, bool keys_are_values, gander_error *err)
{
    size_t n_shared = 0;
    Layer each = {.width = n->width,
                  m->inputs.width,
                  .has_input = m->inputs.width > 0,
                  {n->width, n->epsilon},
                  .dense = {n->width, .uses_gelu = true}};
    TRY(setting_size(n, "attention.shared_kv_layers", "num_kv_shared_layers", &n_shared, err));
    TRY(configure_experts(n, &each.experts, err));
    each.has_experts = each.experts.count > 0;
    bool is_cached[N_KINDS] = {0};
    for (size_t i = 0; i < n->n_layers; i++) {
        Layer *w = &m->layers[i];
        each.kind = w->kind;
        *w = each;
        w->attention = m->kinds[w->kind];
        w->has_keys = i + n_shared < n->n_layers;
        w->has_values = w->has_keys && !(w->kind == FULL && keys_are_values);
        if (!(is_cached[w->kind] |= w->has_keys == PRESENT))
            return FAIL(err, GANDER_ERROR_FORMAT,
                        "layer %zu shares keys, but no earlier layer of its kind has "
                        "any; " CORRECT_SETTINGS,
                        i);
        TRY(bind_layer(n, w, i, err));
    }
    return note_layer_sizes(n, m, err);
}

static gander_status load_inputs(Network *n, Inputs *w, gander_error *err)
{
    TRY(setting_size(n, "embedding_length_per_layer_input", "hidden_size_per_layer_input",
                     &w->width, err));
    *w = (Inputs){w->width, n->n_layers * w->width, n->width, n->vocabulary};
    return w->width ? bind_block(n, &inputs_weights, w, NO_LAYER, err) : GANDER_OK;
}

static gander_status read_cap(Network *n, float *cap, gander_error *err)
{
    static const char key[] = "final_logit_softcapping";
    TRY(setting_real(n, key, key, cap, err));
    if (*cap != 0)
        TRY(setting_positive(n, key, key, cap, err));
    HASH_SETTINGS(n, coarse(*cap));
    return GANDER_OK;
}

static gander_status load(Network *n, gander_error *err)
{
    TRY(configure_network(n, err));
    Gemma *m;
    if (!NEW_MODEL(n, m))
        return FAIL_MEMORY(err);
    TRY(read_cap(n, &m->cap, err));
    TRY(choose_kinds(n, m, err));
    size_t first_full = 0;
    while (m->layers[first_full].kind != FULL)
        first_full++;
    bool keys_are_values = is_gguf(n) && !LAYER_TENSOR(n, first_full, NULL, "attn_v.weight");
    TRY(setting_flag(n, NULL, "attention_k_eq_v", &keys_are_values, err));
    for (Kind kind = 0; kind < N_KINDS; kind++)
        TRY(configure_kind(n, m, kind, keys_are_values, err));
    TRY(bind_block(n, &transformer_ends, n, NO_LAYER, err));
    TRY(load_inputs(n, &m->inputs, err));
    return bind_layers(n, m, keys_are_values, err);
}

static const Layout layouts[] = {
    {"Hugging Face", "model.layers.0.input_layernorm.weight", NAMING_HF},
    {"Hugging Face (multimodal)", "model.language_model.layers.0.input_layernorm.weight", NAMING_HF,
     .renames = {{"model.", "model.language_model."}}},
    {BASE_MODEL_LAYOUT()},
    {"GGUF", "blk.0.attn_norm.weight", NAMING_GGUF},
};

#define DEFAULTS                                                                                \
    "'num_hidden_layers': 30, 'hidden_size': 2304, 'intermediate_size': 9216, 'head_dim': 256," \
    "'global_head_dim': 512, 'num_attention_heads': 8, 'num_key_value_heads': 4,"               \
    "'rms_norm_eps': 1e-6, 'rope_parameters': {'full_attention': {'rope_type': 'proportional'," \
    "'partial_rotary_factor': 0.25, 'rope_theta': 1e6}},"

static const char defaults[] = DEFAULTS
    "'max_position_embeddings': 131072, 'sliding_window': 512, 'hidden_size_per_layer_input': 256";
static const char unified_defaults[] =
    DEFAULTS "'max_position_embeddings': 262144, 'sliding_window': 1024";

/* No release has both experts and per-layer inputs, but this way one dummy tests all the parts. */
const Architecture gemma4_architecture = {
    "gemma4",
    {{"gemma4_text", defaults},
     {"gemma4", defaults},
     {"gemma4_unified_text", unified_defaults},
     {"gemma4_unified", unified_defaults}},
    TABLE(layouts),
    load,
    forward,
    "{'architectures': ['Gemma4ForCausalLM'], 'num_hidden_layers': 4, 'hidden_size': 256,"
    "'intermediate_size': 64, 'vocab_size': 320, 'max_position_embeddings': 4096,"
    "'num_attention_heads': 2, 'num_key_value_heads': 2, 'num_global_key_value_heads': 1,"
    "'head_dim': 32, 'global_head_dim': 64, 'attention_k_eq_v': true, 'sliding_window': 8,"
    "'layer_types': ['sliding_attention', 'full_attention', 'sliding_attention', 'full_attention'],"
    "'num_kv_shared_layers': 2, 'hidden_size_per_layer_input': 32,"
    "'vocab_size_per_layer_input': 320, 'enable_moe_block': true, 'num_experts': 4,"
    "'top_k_experts': 2, 'moe_intermediate_size': 32, 'final_logit_softcapping': 30.0}",
    {.temperature = 1, .top_k = 64, .top_p = 0.95f},
};
