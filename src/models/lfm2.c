/* LFM2 and LFM2.5: most layers mix tokens by a short gated convolution, and the rest by Qwen3's
 * attention. LFM2-MoE has experts after its first few layers. LFM3 gives some attention layers a
 * sliding window, gates each head, and norms what each block adds. (Liquid AI.) */
#include "models/blocks/attention.h"
#include "models/blocks/decoder.h"
#include "models/loading/binding.h"
#include "models/loading/settings.h"

#include <math.h>
#include <string.h>

typedef struct ShortConv {
    size_t width, n_taps;
    const Weight *b, *c, *z, *taps, *o;
} ShortConv;

/* LFM3's norms on what the mixer and the feed-forward add to the stream. */
typedef struct OutputNorms {
    size_t width;
    Presence present;
    Norm mixer, feed_forward;
} OutputNorms;

typedef struct Layer {
    Norms norms;
    OutputNorms after;
    bool attends;
    ShortConv conv;
    Attention attention;
    FeedForward ffn;
} Layer;

typedef struct Lfm2 {
    Layer each;        /* The sizes and settings that every layer starts from. */
    Rope sliding_rope; /* LFM3's. */
    Layer layers[];
} Lfm2;

/* O (C conv(B z)), where B gates what enters the convolution, and C gates what leaves it. */
static Value short_conv(Plan *p, const ShortConv *w, Value x)
{
    Value b = tap(p, "conv.hook_b", op_matmul(p, w->b, x));
    Value c = tap(p, "conv.hook_c", op_matmul(p, w->c, x));
    Value z = tap(p, "conv.hook_z", op_matmul(p, w->z, x));
    Value y = tap(p, "conv.hook_pre_conv", op_multiply(p, b, z));
    y = tap(p, "conv.hook_post_conv", op_convolve(p, "conv", y, w->taps, NULL, ACT_NONE));
    return op_matmul(p, w->o, tap(p, "conv.hook_gated", op_multiply(p, c, y)));
}

static Value normalize_output(Plan *p, const Network *n, const char *name, Norm norm, Value y)
{
    if (!norm.gain)
        return y;
    normalize(p, norm, n->epsilon, y);
    return tap_norm(p, name);
}

static Value forward(Plan *p, const Network *n)
{
    const Lfm2 *m = n->model;
    Value full = rope_angles(p, &m->each.attention.rope);
    Value sliding = m->sliding_rope.frequencies ? rope_angles(p, &m->sliding_rope) : full;
    Value x = tap(p, "hook_embed", op_embed(p, n->embedding));
    for (p->layer = 0; p->layer < n->n_layers; p->layer++) {
        const Layer *w = &m->layers[p->layer];
        x = tap(p, "hook_resid_pre", x);
        Value u = mixer_norm(p, &w->norms, x), angles = w->attention.window ? sliding : full;
        Value y = w->attends ? attention(p, &w->attention, u, angles) : short_conv(p, &w->conv, u);
        x = add_mixer(p, x, normalize_output(p, n, "ln1_post", w->after.mixer, y));
        y = feed_forward(p, &w->ffn, feed_forward_norm(p, &w->norms, x));
        x = add_feed_forward(p, x, normalize_output(p, n, "ln2_post", w->after.feed_forward, y));
    }
    return tap(p, "hook_unembed", op_matmul(p, n->head, final_norm(p, n, x)));
}

/* clang-format off */
#define SELF ShortConv
#define NAMES(name) {"conv." name ".weight", "shortconv." name ".weight"}

static const WeightSpec conv_rows[] = {
    MATRIX(b, ROLE_MATRIX, width, width, {0}),
    MATRIX(c, ROLE_MATRIX, width, width, {0}),
    MATRIX(z, ROLE_MATRIX, width, width, {0}),
    MATRIX(taps, ROLE_VECTOR, width, n_taps, NAMES("conv")),
    MATRIX(o, ROLE_MATRIX, width, width, NAMES("out_proj")),
};

static const Fusion conv_fusions[] = {{NAMES("in_proj"), PARTS(FIELD(b), FIELD(c), FIELD(z))}};
#undef SELF

#define SELF OutputNorms
#define GAIN(gain, hf, gguf) \
    VECTOR(gain, width, {hf ".weight", gguf ".weight"}, WEIGHT_GAIN, WHEN(present))

static const WeightSpec output_norm_rows[] = {
    GAIN(mixer.gain, "post_operator_norm", "post_attention_norm"),
    GAIN(feed_forward.gain, "post_ffn_norm", "post_ffw_norm"),
};
/* clang-format on */

static const WeightTable conv_weights = {TABLE(conv_rows), TABLE(conv_fusions)};
static const WeightTable output_norms = {TABLE(output_norm_rows)};

/* GGUF gives a convolution's layer no key heads. A config lists each layer's type, or in early
 * models the layers that attend. With none of these lists, every layer attends. */
static bool layer_attends(const Network *n, const Setting *list, size_t layer)
{
    if (list && is_gguf(n))
        return list->items[layer].kind == SETTING_INTEGER && list->items[layer].integer > 0;
    if (list) /* attention_read_windows() has checked the names. */
        return strcmp(list->items[layer].string, "conv") != 0;
    const Setting *numbers = find_setting(n, NULL, "full_attn_idxs");
    return !numbers || setting_lists(numbers, layer);
}

static gander_status choose_mixers(Network *n, Lfm2 *m, gander_error *err)
{
    const Setting *list = find_setting(n, "attention.head_count_kv", "layer_types");
    if (list && is_gguf(n) && list->kind != SETTING_LIST)
        list = NULL;
    if (list && (list->kind != SETTING_LIST || list->length < n->n_layers))
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "setting %s does not list %zu layers; " CORRECT_SETTINGS,
                    is_gguf(n) ? "attention.head_count_kv" : "layer_types", n->n_layers);
    Setting *kv_heads = arena_alloc(&n->arena, n->n_layers, sizeof *kv_heads);
    if (!kv_heads)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < n->n_layers; i++) {
        m->layers[i].attends = layer_attends(n, list, i);
        size_t count = m->layers[i].attends ? m->each.attention.kv_heads : 0;
        kv_heads[i] = (Setting){SETTING_INTEGER, .integer = (int64_t)count};
    }
    note(n, "attention.head_count_kv", (Setting){SETTING_LIST, n->n_layers, .items = kv_heads});
    return GANDER_OK;
}

/* LFM2's config states a width of which the feed-forward has about two thirds. */
static gander_status adjust_hidden(Network *n, size_t *hidden, gander_error *err)
{
    bool adjusts = !is_gguf(n);
    size_t multiple = 256;
    double factor = 1;
    TRY(setting_count(n, NULL, "block_ff_dim", hidden, err));
    TRY(setting_flag(n, NULL, "block_auto_adjust_ff_dim", &adjusts, err));
    TRY(setting_count(n, NULL, "block_multiple_of", &multiple, err));
    const Setting *stated = find_setting(n, NULL, "block_ffn_dim_multiplier");
    TRY(checkpoint_real(n->checkpoint, "block_ffn_dim_multiplier", &factor, err));
    if (adjusts)
        *hidden = 2 * *hidden / 3;
    if (adjusts && stated) /* A null skips the rounding too. */
        *hidden = round_up((size_t)fmin(fmax(factor * (double)*hidden, 1), INT32_MAX), multiple);
    note_size(n, "feed_forward_length", *hidden);
    return GANDER_OK;
}

/* Experts are ranked by a sigmoid plus a bias. The original adds 1e-6 to the sum that divides their
 * shares, which is too little to show. */
static gander_status configure_experts(Network *n, Experts *w, size_t *n_dense, gander_error *err)
{
    enum { GATING_SIGMOID = 2 }; /* GGUF's number. */
    size_t gating = GATING_SIGMOID;
    bool biased = false;
    Routing *r = &w->routing;
    *r = (Routing){.groups = 1, .chosen_groups = 1, .sigmoid = true, .normalize = true, .scale = 1};
    TRY(experts_configure(n, w, "num_experts", err));
    TRY(setting_size(n, "leading_dense_block_count", "num_dense_layers", n_dense, err));
    TRY(setting_size(n, "expert_gating_func", NULL, &gating, err));
    if (gating != GATING_SIGMOID)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "setting expert_gating_func is %zu; gander runs lfm2moe only with %d", gating,
                    GATING_SIGMOID);
    TRY(setting_flag(n, NULL, "use_expert_bias", &biased, err));
    w->biased = is_gguf(n) ? IF_IN_FILE : biased ? PRESENT : ABSENT;
    TRY(setting_flag(n, "expert_weights_norm", "norm_topk_prob", &r->normalize, err));
    return setting_positive(n, "expert_weights_scale", "routed_scaling_factor", &r->scale, err);
}

static gander_status configure(Network *n, Layer *each, gander_error *err)
{
    TRY(require_flag(n, "conv_bias", false, err));
    TRY(transformer_configure(n, &each->norms, &each->ffn.dense, err));
    TRY(setting_flag(n, NULL, "tie_embedding", &n->tied, err));
    TRY(setting_positive(n, "attention.layer_norm_rms_epsilon", "norm_eps", &n->epsilon, err));
    each->norms.epsilon = n->epsilon;
    each->conv.width = n->width;
    TRY(setting_count(n, "shortconv.l_cache", "conv_L_cache", &each->conv.n_taps, err));
    return attention_configure(n, &each->attention, 1, err);
}

/* GGUF has no keys for these two parts, so there the tensors decide. */
static gander_status configure_lfm3(Network *n, Layer *each, gander_error *err)
{
    bool has_norms = true, has_gate = true;
    TRY(setting_flag(n, NULL, "use_sandwich_norm", &has_norms, err));
    TRY(setting_flag(n, NULL, "use_attention_gate", &has_gate, err));
    each->after = (OutputNorms){n->width, is_gguf(n) ? IF_IN_FILE : has_norms};
    each->attention.gated_by_head = is_gguf(n) ? IF_IN_FILE : has_gate;
    return GANDER_OK;
}

static gander_status load_sliding_rope(Network *n, Lfm2 *m, gander_error *err)
{
    m->sliding_rope.layers = ROPE_OF_SLIDING;
    TRY(rope_configure(n, &m->sliding_rope, m->each.attention.head_size, 1, err));
    return rope_load(n, &m->sliding_rope, err);
}

static gander_status load(Network *n, gander_error *err)
{
    bool has_experts = strcmp(n->architecture->name, "lfm2moe") == 0;
    bool is_lfm3 = strcmp(n->architecture->name, "lfm3") == 0;
    Layer each = {.attention = {.qk_norm = PRESENT}};
    if (is_lfm3)
        each.attention.rope = (Rope){ROPE_OF_FULL, .default_is_proportional = true};
    size_t n_dense = 0;
    const size_t *windows;
    TRY(configure(n, &each, err));
    if (!is_lfm3 && !is_gguf(n)) /* transformers' LFM2 has no sliding layers to list. */
        TRY(attention_limit_window(n, false, "conv", err));
    TRY(attention_read_windows(n, is_gguf(n) && !is_lfm3 ? 0 : n->n_layers, "conv", &windows, err));
    TRY(is_lfm3       ? configure_lfm3(n, &each, err)
        : has_experts ? configure_experts(n, &each.ffn.experts, &n_dense, err)
                      : adjust_hidden(n, &each.ffn.dense.hidden, err));
    Lfm2 *m;
    if (!NEW_MODEL(n, m))
        return FAIL_MEMORY(err);
    m->each = each;
    TRY(choose_mixers(n, m, err));

    TRY(rope_load(n, &m->each.attention.rope, err));
    if (is_lfm3)
        TRY(load_sliding_rope(n, m, err));
    TRY(bind_block(n, &transformer_ends, n, NO_LAYER, err));
    for (size_t i = 0; i < n->n_layers; i++) {
        Layer *w = &m->layers[i];
        *w = (Layer){each.norms, each.after, w->attends, each.conv, m->each.attention, each.ffn};
        w->attention.window = windows[i];
        if (is_lfm3 && windows[i])
            w->attention.rope = m->sliding_rope;
        if (is_lfm3)
            HASH_SETTINGS(n, windows[i]);
        TRY(bind_block(n, &rms_norms, &w->norms, i, err));
        TRY(bind_block(n, &output_norms, &w->after, i, err));
        TRY(w->attends ? bind_block(n, &attention_weights, &w->attention, i, err)
                       : bind_block(n, &conv_weights, &w->conv, i, err));
        TRY(feed_forward_bind(n, &w->ffn, !has_experts || i < n_dense, i, err));
    }
    attention_hash(n, &m->each.attention, 0);
    experts_hash(n, &each.ffn.experts);
    return GANDER_OK;
}

/* clang-format off */
#define SHARED_NAMES \
    {"model.norm", "model.embedding_norm"}, {"input_layernorm", "operator_norm"}, \
    {"post_attention_layernorm", "ffn_norm"}, {"mlp.", "feed_forward."}, \
    {"down_proj.weight", "w2.weight"}, {"up_proj.weight", "w3.weight"}

#define HF_NAMES \
    SHARED_NAMES, {"o_proj", "out_proj"}, {"q_norm", "q_layernorm"}, {"k_norm", "k_layernorm"}, \
    {"gate_proj.weight", "w1.weight"}, {"gate.e_score_correction_bias", "expert_bias"}

#define LFM3_NAMES SHARED_NAMES, {"feed_forward.gate_proj", "feed_forward.w1"}
/* clang-format on */

static const Layout layouts[] = {
    {"Hugging Face", "model.layers.0.operator_norm.weight", NAMING_HF, .renames = {HF_NAMES}},
    {"Hugging Face (base model)", "layers.0.operator_norm.weight", NAMING_HF,
     .renames = {HF_NAMES, {"model.", ""}}},
    {"GGUF", "blk.0.attn_norm.weight", NAMING_GGUF,
     .renames = {{"output_norm", "token_embd_norm"}}},
};

/* Some checkpoints call attention's gate g_proj. */
static bool lacks_g_proj(const Checkpoint *checkpoint)
{
    size_t count;
    const Tensor *tensors = checkpoint_tensors(checkpoint, &count);
    for (size_t i = 0; i < count; i++)
        if (strstr(tensors[i].name, "self_attn.g_proj."))
            return false;
    return true;
}

static const Layout lfm3_layouts[] = {
    {"Hugging Face", "model.layers.0.operator_norm.weight", NAMING_HF, .confirm = lacks_g_proj,
     .renames = {LFM3_NAMES}},
    {"Hugging Face", "model.layers.0.operator_norm.weight", NAMING_HF,
     .renames = {LFM3_NAMES, {"self_attn.gate_proj", "self_attn.g_proj"}}},
    {"Hugging Face (base model)", "layers.0.operator_norm.weight", NAMING_HF,
     .renames = {LFM3_NAMES, {"model.", ""}}},
    {"GGUF", "blk.0.attn_norm.weight", NAMING_GGUF},
};

#define DEFAULTS                                                                                 \
    "'num_hidden_layers': 32, 'num_attention_heads': 32, 'num_key_value_heads': 8,"              \
    "'max_position_embeddings': 128000, 'norm_eps': 1e-5, 'rope_theta': 1e6, 'conv_L_cache': 3," \
    "'tie_word_embeddings': true,"

#define DUMMY_SIZES                                                                              \
    "'num_hidden_layers': 3, 'layer_types': ['conv', 'full_attention', 'conv'],"                 \
    "'hidden_size': 256, 'num_attention_heads': 4, 'num_key_value_heads': 2, 'conv_L_cache': 3," \
    "'max_position_embeddings': 4096, 'vocab_size': 320, 'norm_eps': 1e-5, 'rope_theta': 10000.0"

const Architecture lfm2_architecture = {
    "lfm2",
    {{"lfm2",
      DEFAULTS "'hidden_size': 2560, 'intermediate_size': 12288, 'block_ffn_dim_multiplier': 1.0"}},
    TABLE(layouts),
    load,
    forward,
    "{'architectures': ['Lfm2ForCausalLM'], 'intermediate_size': 384, " DUMMY_SIZES "}",
    {.temperature = 0.3f, .min_p = 0.15f},
};

const Architecture lfm2moe_architecture = {
    "lfm2moe",
    {{"lfm2_moe",
      DEFAULTS "'hidden_size': 2048, 'intermediate_size': 7168, 'num_dense_layers': 2,"
               "'num_experts': 32, 'num_experts_per_tok': 4, 'moe_intermediate_size': 1792,"
               "'use_expert_bias': true"}},
    TABLE(layouts),
    load,
    forward,
    "{'architectures': ['Lfm2MoeForCausalLM'], 'intermediate_size': 256, 'num_dense_layers': 1,"
    "'num_experts': 4, 'num_experts_per_tok': 2, 'moe_intermediate_size': 64, " DUMMY_SIZES "}",
    {.temperature = 0.3f, .min_p = 0.15f},
};

#define LFM3_ROPE(full, sliding)                                              \
    "'rope_parameters': {'sliding_attention': {'rope_theta': " sliding "},"   \
    "'full_attention': {'rope_type': 'proportional', 'rope_theta': " full "," \
    "'partial_rotary_factor': 0.5}}"
#define LFM3_PERIOD ", 'sliding_attention', 'conv', 'full_attention', 'conv'"

const Architecture lfm3_architecture = {
    "lfm3",
    {{"lfm3",
      "'num_hidden_layers': 24, 'hidden_size': 2048, 'intermediate_size': 7680, 'head_dim': 128,"
      "'num_attention_heads': 16, 'num_key_value_heads': 4, 'max_position_embeddings': 128000,"
      "'norm_eps': 1e-5, 'conv_L_cache': 7, 'tie_word_embeddings': true, 'sliding_window': 256,"
      "'layer_types': ['conv', 'conv', 'full_attention', 'conv'" LFM3_PERIOD LFM3_PERIOD LFM3_PERIOD
          LFM3_PERIOD LFM3_PERIOD "]," LFM3_ROPE("1e6", "1e4")}},
    TABLE(lfm3_layouts),
    load,
    forward,
    "{'architectures': ['Lfm3ForCausalLM'], 'num_hidden_layers': 3, 'sliding_window': 8,"
    "'layer_types': ['conv', 'sliding_attention', 'full_attention'], 'hidden_size': 256,"
    "'intermediate_size': 256, 'num_attention_heads': 4, 'num_key_value_heads': 2, 'head_dim': 64,"
    "'conv_L_cache': 7, 'max_position_embeddings': 4096, 'vocab_size': 320, 'norm_eps': "
    "1e-5," LFM3_ROPE("1e4", "1e3") "}",
    {.temperature = 0.3f, .min_p = 0.15f},
};
