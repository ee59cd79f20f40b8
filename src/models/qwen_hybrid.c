/* Qwen3-Next and Qwen3.5: mostly Gated DeltaNet, with gated attention in every few layers, and a
 * dense feed-forward or experts. */
#include "models/qwen_hybrid.h"

#include "models/blocks/attention.h"
#include "models/blocks/decoder.h"
#include "models/blocks/delta_net.h"
#include "models/blocks/draft_head.h"
#include "models/loading/binding.h"
#include "models/loading/settings.h"
#include "models/qwen_tower.h"

#include <string.h>

typedef struct Layer {
    Norms norms;
    bool is_recurrent;
    DeltaNet delta_net;
    Attention attention;
    FeedForward ffn;
} Layer;

typedef struct Hybrid {
    Layer each;               /* The sizes and settings that every layer starts from. */
    Layer draft;              /* The draft head's. */
    Setting recurrent_layers; /* As GGUF lists them. */
    Layer layers[];
} Hybrid;

static Value forward(Plan *p, const Network *n)
{
    const Hybrid *m = n->model;
    Value angles = rope_angles(p, &m->each.attention.rope);
    Value embedded = tap(p, "hook_embed", op_embed(p, n->embedding)), x = embedded;
    for (p->layer = 0; p->layer < n->n_layers; p->layer++) {
        const Layer *w = &m->layers[p->layer];
        x = tap(p, "hook_resid_pre", x);
        Value u = mixer_norm(p, &w->norms, x);
        x = add_mixer(p, x,
                      w->is_recurrent ? delta_net(p, &w->delta_net, u)
                                      : attention(p, &w->attention, u, angles));
        x = add_feed_forward(p, x, feed_forward(p, &w->ffn, feed_forward_norm(p, &w->norms, x)));
    }
    Value hidden = final_norm(p, n, x);
    Value logits = tap(p, "hook_unembed", op_matmul(p, n->head, hidden));
    draft_head_follow(p, n, embedded, hidden);
    return logits;
}

static Value draft(Plan *p, const Network *n, Value x)
{
    const Layer *w = &((const Hybrid *)n->model)->draft;
    Value angles = rope_angles(p, &w->attention.rope);
    x = add_mixer(p, x, attention(p, &w->attention, mixer_norm(p, &w->norms, x), angles));
    return add_feed_forward(p, x, feed_forward(p, &w->ffn, feed_forward_norm(p, &w->norms, x)));
}

static gander_status read_layer_type(const Network *n, const Setting *list, size_t layer,
                                     bool *recurrent, gander_error *err)
{
    if (list->kind != SETTING_LIST || list->length < n->n_layers)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "setting %s does not list %zu layers; " CORRECT_SETTINGS,
                    is_gguf(n) ? "attention.recurrent_layers" : "layer_types", n->n_layers);
    const Setting *type = &list->items[layer];
    *recurrent = type->kind == SETTING_STRING ? strcmp(type->string, "linear_attention") == 0
                                              : type->integer != 0;
    return GANDER_OK;
}

/* A list decides. Without one the tensors do, since converters have written 4 for any interval. */
gander_status qwen_choose_mixers(Network *n, Setting *recurrent_layers, gander_error *err)
{
    size_t interval = 4;
    const Setting *list = find_setting(n, "attention.recurrent_layers", "layer_types");
    const Setting *as_list = find_setting(n, "full_attention_interval", "full_attention_interval");
    if (!as_list || as_list->kind != SETTING_LIST)
        TRY(setting_count(n, "full_attention_interval", "full_attention_interval", &interval, err));
    Setting *flags = arena_alloc(&n->arena, n->n_layers + 1, sizeof *flags);
    if (!flags)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < n->n_layers; i++) {
        bool recurrent = LAYER_TENSOR(n, i, "linear_attn.A_log", "ssm_a") ||
                         (!LAYER_TENSOR(n, i, "self_attn.o_proj.weight", "attn_output.weight") &&
                          (i + 1) % interval);
        if (list)
            TRY(read_layer_type(n, list, i, &recurrent, err));
        flags[i] = (Setting){SETTING_BOOL, .integer = recurrent};
    }
    flags[n->n_layers] = (Setting){SETTING_BOOL}; /* For a draft head. */
    *recurrent_layers = (Setting){SETTING_LIST, n->n_layers, .items = flags};
    note(n, "attention.recurrent_layers", *recurrent_layers);
    return GANDER_OK;
}

/* MLX stores gains with their 1 added. Its files differ only in the shape of the convolutions. */
static bool is_mlx(const Network *n)
{
    for (size_t i = 0; i < n->n_layers; i++) {
        const Tensor *taps = LAYER_TENSOR(n, i, "linear_attn.conv1d.weight");
        if (taps)
            return taps->rank == 3 && taps->shape[1] > 1 && taps->shape[2] == 1;
    }
    return false;
}

gander_status qwen_configure_experts(Network *n, Experts *w, bool reads_norm_topk,
                                     gander_error *err)
{
    w->has_shared = w->gates_shared = PRESENT;
    for (size_t i = 0; i < n->n_layers && !w->shared.hidden; i++)
        learn_sizes(n, &experts_weights, w, i);
    TRY(learned_size(n, "expert_shared_feed_forward_length", "shared_expert_intermediate_size",
                     &w->shared.hidden, 0, err));
    if (reads_norm_topk)
        return experts_configure_qwen(n, w, err);
    w->routing = (Routing){.groups = 1, .chosen_groups = 1, .normalize = true, .scale = 1};
    return experts_configure(n, w, "num_experts", err);
}

static gander_status configure_mixers(Network *n, Layer *each, bool is_next, gander_error *err)
{
    bool slides = is_gguf(n);
    n->layout.centers_gains = n->layout.naming != NAMING_GGUF && !is_mlx(n);
    TRY(require_flag(n, "attn_output_gate", true, err));
    TRY(require_silu(n, "output_gate_type", err));
    TRY(delta_net_configure(n, &each->delta_net, !is_next, err));
    TRY(setting_flag(n, NULL, "use_sliding_window", &slides, err));
    TRY(attention_limit_window(n, slides, "linear_attention", err));
    return attention_configure(n, &each->attention, 0.25f, err);
}

static gander_status load(Network *n, gander_error *err)
{
    bool is_next = strcmp(n->architecture->name, "qwen3next") == 0;
    bool has_experts = strcmp(n->architecture->name, "qwen35") != 0;
    Layer each = {.attention = {.qk_norm = PRESENT, .gated = PRESENT},
                  .delta_net.grouped_projections = is_next};
    if (!is_next) {
        TRY(setting_flag(n, "ssm.v_head_reordered", NULL, &n->layout.tiles_heads, err));
        note(n, "ssm.v_head_reordered", (Setting){SETTING_BOOL, .integer = true});
    }
    TRY(transformer_configure(n, &each.norms, &each.ffn.dense, err));
    TRY(configure_mixers(n, &each, is_next, err));
    Hybrid *m;
    if (!NEW_MODEL(n, m))
        return FAIL_MEMORY(err);
    TRY(qwen_choose_mixers(n, &m->recurrent_layers, err));
    if (!is_next)
        TRY(rope_read_sections(n, &each.attention.rope, err));
    if (has_experts)
        TRY(qwen_configure_experts(n, &each.ffn.experts, is_next, err));

    m->each = each;
    TRY(rope_load(n, &m->each.attention.rope, err));
    TRY(bind_block(n, &transformer_ends, n, NO_LAYER, err));
    for (size_t i = 0; i < n->n_layers; i++) {
        Layer *w = &m->layers[i];
        bool is_recurrent = m->recurrent_layers.items[i].integer;
        *w = (Layer){each.norms, is_recurrent, each.delta_net, m->each.attention, each.ffn};
        TRY(bind_block(n, &rms_norms, &w->norms, i, err));
        TRY(w->is_recurrent ? delta_net_bind(n, &w->delta_net, i, err)
                            : bind_block(n, &attention_weights, &w->attention, i, err));
        TRY(is_next ? feed_forward_bind_qwen(n, &w->ffn, i, err)
                    : feed_forward_bind(n, &w->ffn, !has_experts, i, err));
    }
    attention_hash(n, &m->each.attention, each.delta_net.heads);
    experts_hash(n, &each.ffn.experts);
    return GANDER_OK;
}

static gander_status bind_draft(Network *n, gander_error *err)
{
    Hybrid *m = n->model;
    Layer *w = &m->draft;
    *w = m->each;
    TRY(bind_block(n, &rms_norms, &w->norms, n->n_layers, err));
    TRY(bind_block(n, &attention_weights, &w->attention, n->n_layers, err));
    TRY(feed_forward_bind(n, &w->ffn, !n->has_experts, n->n_layers, err));
    m->recurrent_layers.length = n->n_layers + 1;
    note(n, "attention.recurrent_layers", m->recurrent_layers);
    return GANDER_OK;
}

static const DraftLayer draft_layer = {"mtp_num_hidden_layers", .is_module = true, bind_draft,
                                       draft};

static const Layout layouts[] = {
    {"Hugging Face", "model.layers.0.input_layernorm.weight", NAMING_HF},
    {"Hugging Face (multimodal)", "model.language_model.layers.0.input_layernorm.weight", NAMING_HF,
     .renames = {{"model.", "model.language_model."}}},
    {BASE_MODEL_LAYOUT()},
    {"Hugging Face (multimodal base model)", "language_model.layers.0.input_layernorm.weight",
     NAMING_HF, .renames = {{"model.", "language_model."}}},
    {"MLX", "language_model.model.layers.0.input_layernorm.weight", NAMING_HF,
     .renames = {{"model.", "language_model.model."}, {"lm_head", "language_model.lm_head"}}},
    {"GGUF", "blk.0.attn_norm.weight", NAMING_GGUF, .tiles_heads = true,
     .renames = {{"ffn_norm", "post_attention_norm"}}},
};

#define DEFAULTS                                                                              \
    "'num_attention_heads': 16, 'head_dim': 256, 'max_position_embeddings': 32768,"           \
    "'partial_rotary_factor': 0.25, 'linear_conv_kernel_dim': 4, 'linear_key_head_dim': 128," \
    "'linear_value_head_dim': 128, 'linear_num_key_heads': 16, 'linear_num_value_heads': 32,"
#define EXPERT_DEFAULTS \
    DEFAULTS "'hidden_size': 2048, 'num_key_value_heads': 2, 'moe_intermediate_size': 512,"

static const char next_defaults[] =
    EXPERT_DEFAULTS "'num_hidden_layers': 48, 'num_experts': 512, 'num_experts_per_tok': 10";
static const char dense_defaults[] =
    DEFAULTS "'num_hidden_layers': 32, 'hidden_size': 4096, 'num_key_value_heads': 4";
static const char moe_defaults[] =
    EXPERT_DEFAULTS "'num_hidden_layers': 40, 'num_experts': 256, 'num_experts_per_tok': 8";

#define DUMMY_SIZES                                                                           \
    "'num_hidden_layers': 4, 'hidden_size': 256, 'intermediate_size': 256, 'head_dim': 64,"   \
    "'num_attention_heads': 4, 'num_key_value_heads': 2, 'max_position_embeddings': 4096,"    \
    "'linear_num_key_heads': 2, 'linear_num_value_heads': 4, 'linear_key_head_dim': 64,"      \
    "'linear_value_head_dim': 64, 'linear_conv_kernel_dim': 4, 'full_attention_interval': 4," \
    "'vocab_size': 320, 'rms_norm_eps': 1e-6, 'rope_parameters': {'rope_type': 'default',"    \
    "'rope_theta': 10000.0, 'partial_rotary_factor': 0.25}"
#define DUMMY_EXPERTS                                                            \
    ", 'num_experts': 4, 'num_experts_per_tok': 2, 'moe_intermediate_size': 64," \
    "'shared_expert_intermediate_size': 64"

const Architecture qwen3next_architecture = {
    "qwen3next",
    {{"qwen3_next", next_defaults}},
    TABLE(layouts),
    load,
    forward,
    "{'architectures': ['Qwen3NextForCausalLM'], " DUMMY_SIZES DUMMY_EXPERTS "}",
    {.temperature = 0.7f, .top_k = 20, .top_p = 0.8f},
    .draft_layer = &draft_layer,
};

const Architecture qwen35_architecture = {
    "qwen35",
    {{"qwen3_5_text", dense_defaults}, {"qwen3_5", dense_defaults}},
    TABLE(layouts),
    load,
    forward,
    "{'architectures': ['Qwen3_5ForCausalLM'], 'tie_word_embeddings': true, " DUMMY_SIZES "}",
    {.temperature = 0.7f, .top_k = 20, .top_p = 0.8f},
    .draft_layer = &draft_layer,
    .tower = &qwen_tower_architecture,
};

const Architecture qwen35moe_architecture = {
    "qwen35moe",
    {{"qwen3_5_moe_text", moe_defaults}, {"qwen3_5_moe", moe_defaults}},
    TABLE(layouts),
    load,
    forward,
    "{'architectures': ['Qwen3_5MoeForCausalLM'], " DUMMY_SIZES DUMMY_EXPERTS "}",
    {.temperature = 0.7f, .top_k = 20, .top_p = 0.8f},
    .draft_layer = &draft_layer,
    .tower = &qwen_tower_architecture,
};
