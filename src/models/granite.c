/* Granite 4.0 H: most layers mix tokens by Mamba-2, and the rest by attention without positions.
 * Every layer has a shared feed-forward, and may have experts beside it. Constant factors scale the
 * embedding, each branch, the attention scores and the logits. The Granites without an H have no
 * Mamba, and use RoPE. (IBM, 2025.) */
#include "models/blocks/attention.h"
#include "models/blocks/decoder.h"
#include "models/blocks/mamba2.h"
#include "models/loading/binding.h"
#include "models/loading/settings.h"

#include <string.h>

typedef struct Layer {
    Norms norms;
    bool attends;
    Mamba2 mamba;
    Attention attention;
    FeedForward ffn;
} Layer;

typedef struct Granite {
    float residual_scale;
    Layer each; /* The sizes and settings that every layer starts from. */
    Layer layers[];
} Granite;

static Value forward(Plan *p, const Network *n)
{
    const Granite *m = n->model;
    const Attention *each = &m->each.attention;
    Value angles = each->lacks_rope ? NO_VALUE : rope_angles(p, &each->rope);
    Value x = tap(p, "hook_embed", op_times(p, op_embed(p, n->embedding), n->embedding_scale));
    for (p->layer = 0; p->layer < n->n_layers; p->layer++) {
        const Layer *w = &m->layers[p->layer];
        x = tap(p, "hook_resid_pre", x);
        Value u = mixer_norm(p, &w->norms, x);
        u = w->attends ? attention(p, &w->attention, u, angles) : mamba2(p, &w->mamba, u);
        x = add_mixer(p, x, u);
        u = feed_forward(p, &w->ffn, feed_forward_norm(p, &w->norms, x));
        x = add_feed_forward(p, x, op_times(p, u, m->residual_scale));
    }
    return tap(p, "hook_unembed", head_logits(p, n, final_norm(p, n, x)));
}

/* Safetensors hold each gate and its up matrix as one tensor. */
/* clang-format off */
#define SELF Dense
static const WeightSpec shared_rows[] = {
    MATRIX(gate.matrix, ROLE_MATRIX, hidden, width, {NULL, "ffn_gate.weight"}),
    MATRIX(up.matrix, ROLE_MATRIX, hidden, width, {NULL, "ffn_up.weight"}),
    MATRIX(down.matrix, ROLE_MATRIX, width, hidden,
           {"shared_mlp.output_linear.weight", "ffn_down.weight"}, WEIGHT_FAVOURED),
};

static const Fusion shared_fusions[] = {
    {{"shared_mlp.input_linear.weight"}, PARTS(FIELD(gate.matrix), FIELD(up.matrix))},
};
#undef SELF

#define SELF Experts
#define ROUTED(name, rows, columns, hf, flags) \
    MATRIX(name, ROLE_MATRIX, rows, columns, {hf, "ffn_" #name "_exps.weight"}, flags, \
           .count = SIZE(count))
#define SHARED(name, rows, columns, hf) \
    MATRIX(shared.name.matrix, ROLE_MATRIX, rows, columns, {hf, "ffn_" #name "_shexp.weight"}, \
           WEIGHT_PRECISE, WHEN(has_shared))

static const WeightSpec moe_rows[] = {
    MATRIX(router, ROLE_UNQUANTISED, count, width,
           {"block_sparse_moe.router.layer.weight", "ffn_gate_inp.weight"}),
    ROUTED(gate, hidden, width, NULL, 0),
    ROUTED(up, hidden, width, NULL, 0),
    ROUTED(down, width, hidden, "block_sparse_moe.output_linear.weight", WEIGHT_FAVOURED),
    SHARED(gate, shared.hidden, width, NULL),
    SHARED(up, shared.hidden, width, NULL),
    SHARED(down, width, shared.hidden, "shared_mlp.output_linear.weight"),
};

static const Fusion moe_fusions[] = {
    {{"block_sparse_moe.input_linear.weight", "ffn_gate_up_exps.weight"},
     PARTS(FIELD(gate), FIELD(up))},
    {{"shared_mlp.input_linear.weight"}, PARTS(FIELD(shared.gate.matrix), FIELD(shared.up.matrix))},
    /* transformers 5's own names */
    {{"block_sparse_moe.router.weight"}, PARTS(FIELD(router))},
    {{"block_sparse_moe.experts.gate_up_proj"}, PARTS(FIELD(gate), FIELD(up))},
    {{"block_sparse_moe.experts.down_proj"}, PARTS(FIELD(down))},
};
/* clang-format on */

static const WeightTable shared_weights = {TABLE(shared_rows), TABLE(shared_fusions)},
                         moe_weights = {TABLE(moe_rows), TABLE(moe_fusions)};

extern const Architecture granite_architecture, granitehybrid_architecture;

static gander_status read_layer_type(const Setting *type, bool *attends, gander_error *err)
{
    const char *name = type->kind == SETTING_STRING ? type->string : "";
    *attends = strcmp(name, "attention") == 0 || strcmp(name, "full_attention") == 0;
    if (!*attends && strcmp(name, "mamba") != 0 && strcmp(name, "linear_attention") != 0)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "setting layer_types has \"%s\", which gander cannot run in Granite; choose "
                    "another model",
                    name);
    return GANDER_OK;
}

/* GGUF gives a Mamba layer no key heads. A hybrid's config with no list has only Mamba layers. */
static gander_status choose_mixers(Network *n, Granite *m, bool *has_mamba, gander_error *err)
{
    const Setting *list;
    Setting *kv_heads;
    TRY(setting_by_layer(n, "attention.head_count_kv",
                         key_or_alias(n, "layer_types", "layers_block_type"), &list, err));
    TRY(note_sizes_by_layer(n, "attention.head_count_kv", &kv_heads, err));
    for (size_t i = 0; i < n->n_layers; i++) {
        bool attends = list ? size_in_list(list, i) > 0 : !is_model_type(n, "granitemoehybrid");
        if (list && !is_gguf(n))
            TRY(read_layer_type(&list->items[i], &attends, err));
        m->layers[i].attends = attends;
        kv_heads[i].integer = attends ? (int64_t)m->each.attention.kv_heads : 0;
        *has_mamba |= !attends;
    }
    return GANDER_OK;
}

static gander_status configure_attention(Network *n, Attention *w, gander_error *err)
{
    const char *positions = is_model_type(n, "granitemoehybrid") ? "nope" : "rope";
    TRY(setting_text(n, NULL, "position_embedding_type", &positions, err));
    bool rotates = strcmp(positions, "rope") == 0;
    if (!rotates)
        TRY(require_text(n, "position_embedding_type", "nope", err));
    TRY(setting_flag(n, "rope.scaling.finetuned", NULL, &rotates, err)); /* llama.cpp's switch. */
    w->lacks_rope = !rotates;
    TRY(require_flag(n, "attention_bias", false, err));
    TRY(attention_configure(n, w, 1, err));
    TRY(setting_positive(n, "attention.scale", "attention_multiplier", &w->scale, err));
    return rotates ? rope_load(n, &w->rope, err) : GANDER_OK;
}

static gander_status configure_mamba(Network *n, Mamba2 *w, gander_error *err)
{
    Mamba2Keys keys = {"mamba_n_heads",  "mamba_d_head", "mamba_d_state",
                       "mamba_n_groups", "mamba_d_conv", "mamba_conv_bias"};
    const Setting *head_size = find_setting(n, NULL, keys.head_size);
    if (!is_gguf(n) && (!head_size || head_size->kind == SETTING_STRING)) {
        TRY(require_text(n, keys.head_size, "auto", err));
        TRY(setting_count(n, NULL, "mamba_expand", &w->inner, err));
        w->inner *= n->width;
        keys.head_size = NULL;
    }
    return mamba2_configure(n, w, keys, err);
}

/* The usual key for the feed-forward's width gives an expert's. Without experts, the shared one is
 * the whole feed-forward. */
static gander_status configure_feed_forward(Network *n, FeedForward *w, gander_error *err)
{
    Experts *e = &w->experts;
    TRY(require_flag(n, "mlp_bias", false, err));
    if (!is_model_type(n, "granite")) {
        TRY(setting_size(n, "expert_count", "num_local_experts", &e->count, err));
        TRY(setting_size(n, "expert_shared_feed_forward_length", "shared_intermediate_size",
                         &e->shared.hidden, err));
    }
    w->is_dense = e->count == 0;
    if (w->is_dense) {
        w->dense.hidden = e->shared.hidden ? e->shared.hidden : w->dense.hidden;
        return setting_count(n, is_gguf(n) && e->shared.hidden ? NULL : "feed_forward_length", NULL,
                             &w->dense.hidden, err);
    }
    e->hidden = w->dense.hidden;
    e->has_shared = e->shared.hidden > 0;
    /* A softmax over the best logits is the whole softmax, normalised over those. */
    e->routing = (Routing){.groups = 1, .chosen_groups = 1, .normalize = true, .scale = 1};
    return experts_configure(n, e, "num_local_experts", err);
}

static gander_status read_scales(Network *n, Granite *m, gander_error *err)
{
    n->embedding_scale = m->residual_scale = n->logit_divisor = 1;
    TRY(setting_positive(n, "embedding_scale", "embedding_multiplier", &n->embedding_scale, err));
    TRY(setting_positive(n, "residual_scale", "residual_multiplier", &m->residual_scale, err));
    return setting_positive(n, "logit_scale", "logits_scaling", &n->logit_divisor, err);
}

static gander_status bind_layer(Network *n, Layer *w, size_t layer, gander_error *err)
{
    TRY(bind_block(n, &rms_norms, &w->norms, layer, err));
    TRY(w->attends ? bind_block(n, &attention_weights, &w->attention, layer, err)
                   : mamba2_bind(n, &w->mamba, layer, err));
    if (!w->ffn.is_dense)
        return experts_bind(n, &moe_weights, &w->ffn.experts, layer, err);
    return bind_block(n, is_model_type(n, "granite") ? &dense_weights : &shared_weights,
                      &w->ffn.dense, layer, err);
}

static gander_status load(Network *n, gander_error *err)
{
    Layer start = {0};
    bool has_mamba = false;
    TRY(scaled_transformer_configure(n, &start.norms, &start.ffn.dense, err));
    TRY(require_text(n, "normalization_function", "rmsnorm", err));
    Granite *m;
    if (!NEW_MODEL(n, m))
        return FAIL_MEMORY(err);
    Layer *each = &m->each;
    *each = start;
    TRY(read_scales(n, m, err));
    TRY(configure_attention(n, &each->attention, err));
    TRY(choose_mixers(n, m, &has_mamba, err));
    if (has_mamba)
        TRY(configure_mamba(n, &each->mamba, err));
    TRY(configure_feed_forward(n, &each->ffn, err));

    TRY(bind_block(n, &transformer_ends, n, NO_LAYER, err));
    /* The mixers scale their own results, so that hooks see each head's true share. */
    if (!bind_computed(n, n->width, m->residual_scale, &each->mamba.output_scale))
        return FAIL_MEMORY(err);
    each->attention.output_scale = each->mamba.output_scale;
    for (size_t i = 0; i < n->n_layers; i++) {
        Layer *w = &m->layers[i];
        *w = (Layer){each->norms, w->attends, each->mamba, each->attention, each->ffn};
        TRY(bind_layer(n, w, i, err));
    }
    bool is_plain = !has_mamba && each->ffn.is_dense;
    settle_architecture(n, is_plain ? &granite_architecture : &granitehybrid_architecture);
    attention_hash(n, &each->attention, each->mamba.heads);
    experts_hash(n, &each->ffn.experts);
    HASH_SETTINGS(n, each->mamba.groups, coarse(n->embedding_scale), coarse(m->residual_scale),
                  coarse(n->logit_divisor));
    return GANDER_OK;
}

static const Layout layouts[] = {
    {"Hugging Face", "model.layers.0.input_layernorm.weight", NAMING_HF},
    {BASE_MODEL_LAYOUT()},
    {"GGUF", "blk.0.attn_norm.weight", NAMING_GGUF, .interleaves_rotation = true},
};

#define DEFAULTS                                                                \
    "'num_hidden_layers': 32, 'hidden_size': 4096, 'num_attention_heads': 32, " \
    "'intermediate_size': 11008, 'attention_multiplier': 1.0"

#define DUMMY_SIZES                                                                            \
    "'num_hidden_layers': 2, 'hidden_size': 256, 'num_attention_heads': 4, 'vocab_size': 320," \
    "'num_key_value_heads': 2, 'max_position_embeddings': 4096, 'rms_norm_eps': 1e-5,"         \
    "'embedding_multiplier': 1.5, 'residual_multiplier': 0.75, 'logits_scaling': 1.25,"        \
    "'attention_multiplier': 0.0625"

const Architecture granite_architecture = {
    "granite",
    {{"granite", DEFAULTS}},
    TABLE(layouts),
    load,
    forward,
    "{'architectures': ['GraniteForCausalLM'], 'intermediate_size': 256, " DUMMY_SIZES "}",
    {.temperature = 0.7f, .top_p = 0.9f},
};

const Architecture granitehybrid_architecture = {
    "granitehybrid",
    {{"granitemoehybrid",
      DEFAULTS ", 'num_local_experts': 8, 'num_experts_per_tok': 2, 'mamba_n_heads': 128,"
               "'shared_intermediate_size': 1024, 'mamba_n_groups': 1, 'mamba_d_state': 256,"
               "'mamba_d_conv': 4, 'mamba_expand': 2"}},
    TABLE(layouts),
    load,
    forward,
    "{'architectures': ['GraniteMoeHybridForCausalLM'], 'layer_types': ['mamba', 'attention'],"
    "'intermediate_size': 64, 'shared_intermediate_size': 64, 'num_local_experts': 4,"
    "'num_experts_per_tok': 2, 'mamba_n_heads': 4, 'mamba_d_head': 64, 'mamba_expand': 1,"
    "'mamba_d_state': 32, 'position_embedding_type': 'nope', 'tie_word_embeddings': "
    "true," DUMMY_SIZES "}",
    {.temperature = 0.7f, .top_p = 0.9f},
};
