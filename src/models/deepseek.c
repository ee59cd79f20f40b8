/* DeepSeek V2 and V3: attention whose keys and values are maps of one small latent, beside a
 * rotated key that all heads share; and many small experts. (DeepSeek-AI, 2024, arXiv:2405.04434.)
 * Kimi K2, Moonlight and GLM-4.7-Flash are V3 with other sizes. */
#include "models/blocks/decoder.h"
#include "models/blocks/draft_head.h"
#include "models/blocks/latent.h"
#include "models/loading/binding.h"
#include "models/loading/settings.h"

#include <string.h>

typedef struct Layer {
    Norms norms;
    Latent attention;
    FeedForward ffn;
} Layer;

typedef struct DeepSeek {
    Layer each;  /* The sizes and settings that every layer starts from. */
    Layer draft; /* The draft head's. */
    Layer layers[];
} DeepSeek;

static Value forward(Plan *p, const Network *n)
{
    const DeepSeek *m = n->model;
    Value angles = rope_angles(p, &m->each.attention.rope);
    Value embedded = tap(p, "hook_embed", op_embed(p, n->embedding)), x = embedded;
    for (p->layer = 0; p->layer < n->n_layers; p->layer++) {
        const Layer *w = &m->layers[p->layer];
        x = tap(p, "hook_resid_pre", x);
        x = add_mixer(p, x,
                      latent_attention(p, &w->attention, mixer_norm(p, &w->norms, x), angles));
        x = add_feed_forward(p, x, feed_forward(p, &w->ffn, feed_forward_norm(p, &w->norms, x)));
    }
    Value hidden = final_norm(p, n, x);
    Value logits = tap(p, "hook_unembed", op_matmul(p, n->head, hidden));
    draft_head_follow(p, n, embedded, hidden);
    return logits;
}

static Value draft(Plan *p, const Network *n, Value x)
{
    const Layer *w = &((const DeepSeek *)n->model)->draft;
    Value angles = rope_angles(p, &w->attention.rope);
    x = add_mixer(p, x, latent_attention(p, &w->attention, mixer_norm(p, &w->norms, x), angles));
    return add_feed_forward(p, x, feed_forward(p, &w->ffn, feed_forward_norm(p, &w->norms, x)));
}

enum { GATING_UNSTATED, GATING_SOFTMAX, GATING_SIGMOID }; /* GGUF's numbers. */

static gander_status refuse_routing(const char *key, const char *value, gander_error *err)
{
    return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                "setting %s is %s, a routing that gander cannot run; choose another model", key,
                value);
}

/* V3 ranks sigmoids plus a bias, and V2 a softmax, by groups or not. */
static gander_status read_config_routing(Network *n, Experts *w, bool v3, bool *by_groups,
                                         gander_error *err)
{
    const char *method = v3 ? "noaux_tc" : "greedy", *scoring = v3 ? "sigmoid" : "softmax";
    TRY(setting_text(n, NULL, "topk_method", &method, err));
    TRY(setting_text(n, NULL, "scoring_func", &scoring, err));
    bool biased = strcmp(method, "noaux_tc") == 0;
    *by_groups = biased || strcmp(method, "group_limited_greedy") == 0;
    if (!*by_groups && strcmp(method, "greedy") != 0)
        return refuse_routing("topk_method", method, err);
    w->routing.sigmoid = strcmp(scoring, "sigmoid") == 0;
    if (!w->routing.sigmoid && strcmp(scoring, "softmax") != 0)
        return refuse_routing("scoring_func", scoring, err);
    w->routing.normalize = v3;
    w->biased = biased;
    return GANDER_OK;
}

/* GGUF has no key for the method, which the bias tells. Older files have none for the groups
 * either, so DeepSeek's own models are known by their number of experts. */
static gander_status read_gguf_routing(Network *n, Experts *w, bool v3, gander_error *err)
{
    size_t gating = GATING_UNSTATED, experts = 0;
    TRY(setting_size(n, "expert_gating_func", NULL, &gating, err));
    if (gating > GATING_SIGMOID)
        return refuse_routing("expert_gating_func", "above 2", err);
    w->routing.sigmoid = gating == GATING_UNSTATED ? v3 : gating == GATING_SIGMOID;
    w->biased = v3;
    TRY(setting_size(n, "expert_count", NULL, &experts, err));
    if (experts == (v3 ? 256 : 160) && !find_setting(n, "expert_group_count", NULL)) {
        w->routing.groups = 8;
        w->routing.chosen_groups = v3 ? 4 : 3;
    }
    return GANDER_OK;
}

static gander_status read_groups(Network *n, Routing *r, gander_error *err)
{
    TRY(setting_size(n, "expert_group_count", "n_group", &r->groups, err));
    if (r->groups > 1)
        return setting_count(n, "expert_group_used_count", "topk_group", &r->chosen_groups, err);
    return setting_size(n, "expert_group_used_count", "topk_group", &r->chosen_groups, err);
}

static gander_status configure_routing(Network *n, Experts *w, gander_error *err)
{
    bool v3 = !is_gguf(n) && !is_model_type(n, "deepseek_v2");
    for (size_t i = 0; !v3 && i < n->n_layers; i++)
        v3 = LAYER_TENSOR(n, i, "mlp.gate.e_score_correction_bias", "exp_probs_b.bias");
    bool by_groups = true;
    Routing *r = &w->routing;
    TRY(is_gguf(n) ? read_gguf_routing(n, w, v3, err)
                   : read_config_routing(n, w, v3, &by_groups, err));
    if (by_groups)
        TRY(read_groups(n, r, err));
    r->groups = max_size(r->groups, 1);
    r->chosen_groups = max_size(r->chosen_groups, 1);
    note_size(n, "expert_gating_func", r->sigmoid ? GATING_SIGMOID : GATING_SOFTMAX);
    note_size(n, "expert_group_count", r->groups);
    note_size(n, "expert_group_used_count", r->chosen_groups);
    r->scale = 1;
    TRY(setting_flag(n, "expert_weights_norm", "norm_topk_prob", &r->normalize, err));
    return setting_positive(n, "expert_weights_scale", "routed_scaling_factor", &r->scale, err);
}

/* The first layers are dense, unless the config lists each layer's kind, as GLM's can. */
static gander_status choose_feed_forwards(Network *n, DeepSeek *m, bool *has_experts,
                                          gander_error *err)
{
    const Setting *kinds = find_setting(n, NULL, "mlp_layer_types");
    size_t n_first = 0, n_leading = 0;
    TRY(setting_size(n, "leading_dense_block_count", "first_k_dense_replace", &n_first, err));
    if (kinds && (kinds->kind != SETTING_LIST || kinds->length < n->n_layers))
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "setting mlp_layer_types does not list %zu layers; " CORRECT_SETTINGS,
                    n->n_layers);
    for (size_t i = 0; i < n->n_layers; i++) {
        bool is_dense = i < n_first || layer_has_dense_weights(n, i);
        if (kinds)
            is_dense = kinds->items[i].kind != SETTING_STRING ||
                       strcmp(kinds->items[i].string, "sparse") != 0;
        m->layers[i].ffn.is_dense = is_dense;
        *has_experts |= !is_dense;
        n_leading += !*has_experts;
    }
    note_size(n, "leading_dense_block_count", n_leading);
    return GANDER_OK;
}

static gander_status configure_experts(Network *n, DeepSeek *m, gander_error *err)
{
    Experts *w = &m->each.ffn.experts;
    size_t n_shared = 0;
    bool has_experts = false;
    TRY(choose_feed_forwards(n, m, &has_experts, err));
    TRY(setting_size(n, "expert_shared_count", "n_shared_experts", &n_shared, err));
    if (!has_experts && !find_setting(n, "expert_used_count", NULL) &&
        !config_states(n, "num_experts_per_tok"))
        return GANDER_OK;
    TRY(configure_routing(n, w, err));
    TRY(experts_configure(n, w, "n_routed_experts", err));
    w->has_shared = n_shared > 0;
    w->shared.hidden = n_shared * w->hidden;
    return GANDER_OK;
}

static gander_status load(Network *n, gander_error *err)
{
    Layer each = {0};
    TRY(transformer_configure(n, &each.norms, &each.ffn.dense, err));
    TRY(setting_flag(n, NULL, "rope_interleave", &n->layout.interleaves_rotation, err));
    TRY(latent_configure(n, &each.attention, 0, err));
    DeepSeek *m;
    if (!NEW_MODEL(n, m))
        return FAIL_MEMORY(err);
    m->each = each;
    TRY(configure_experts(n, m, err));

    Latent *a = &m->each.attention;
    TRY(rope_load(n, &a->rope, err));
    TRY(bind_block(n, &transformer_ends, n, NO_LAYER, err));
    for (size_t i = 0; i < n->n_layers; i++) {
        Layer *w = &m->layers[i];
        bool is_dense = w->ffn.is_dense;
        *w = m->each;
        TRY(bind_block(n, &rms_norms, &w->norms, i, err));
        TRY(bind_block(n, &latent_weights, &w->attention, i, err));
        TRY(feed_forward_bind(n, &w->ffn, is_dense, i, err));
    }
    latent_hash(n, a, 0);
    experts_hash(n, &m->each.ffn.experts);
    return GANDER_OK;
}

static gander_status bind_draft(Network *n, gander_error *err)
{
    DeepSeek *m = n->model;
    Layer *w = &m->draft;
    *w = m->each;
    TRY(bind_block(n, &rms_norms, &w->norms, n->n_layers, err));
    TRY(bind_block(n, &latent_weights, &w->attention, n->n_layers, err));
    return feed_forward_bind(n, &w->ffn, !n->has_experts, n->n_layers, err);
}

static const DraftLayer draft_layer = {"num_nextn_predict_layers", .bind = bind_draft, draft};

static const Layout layouts[] = {
    {"Hugging Face", "model.layers.0.input_layernorm.weight", NAMING_HF,
     .renames = {{"shared_expert.", "shared_experts."}}, .interleaves_rotation = true},
    {BASE_MODEL_LAYOUT({"shared_expert.", "shared_experts."}), .interleaves_rotation = true},
    {"GGUF", "blk.0.attn_norm.weight", NAMING_GGUF, .interleaves_rotation = true},
};

#define LATENT_DEFAULTS "'kv_lora_rank': 512, 'qk_rope_head_dim': 64,"
#define DEEPSEEK_DEFAULTS LATENT_DEFAULTS "'qk_nope_head_dim': 128, 'v_head_dim': 128,"

static const char v2_defaults[] = DEEPSEEK_DEFAULTS
    "'num_hidden_layers': 32, 'hidden_size': 4096, 'num_attention_heads': 32,"
    "'n_routed_experts': 64, 'n_shared_experts': 2, 'moe_intermediate_size': 1407";
static const char v3_defaults[] = DEEPSEEK_DEFAULTS
    "'num_hidden_layers': 61, 'hidden_size': 7168, 'num_attention_heads': 128,"
    "'max_position_embeddings': 4096, 'first_k_dense_replace': 3, 'n_routed_experts': 256,"
    "'n_shared_experts': 1, 'num_experts_per_tok': 8, 'moe_intermediate_size': 2048,"
    "'n_group': 8, 'topk_group': 4, 'routed_scaling_factor': 2.5";
static const char glm_defaults[] = LATENT_DEFAULTS
    "'num_hidden_layers': 47, 'hidden_size': 2048, 'num_attention_heads': 20,"
    "'qk_nope_head_dim': 192, 'v_head_dim': 256, 'max_position_embeddings': 202752,"
    "'rms_norm_eps': 1e-5, 'first_k_dense_replace': 1, 'n_routed_experts': 64,"
    "'n_shared_experts': 1, 'num_experts_per_tok': 4, 'moe_intermediate_size': 1536,"
    "'routed_scaling_factor': 1.8";

const Architecture deepseek2_architecture = {
    "deepseek2",
    {{"deepseek_v3", v3_defaults},
     {"deepseek_v2", v2_defaults},
     {"kimi_k2", v3_defaults},
     {"glm4_moe_lite", glm_defaults}},
    TABLE(layouts),
    load,
    forward,
    "{'architectures': ['DeepseekV3ForCausalLM'], 'num_hidden_layers': 2, 'hidden_size': 256,"
    "'intermediate_size': 256, 'num_attention_heads': 4, 'num_key_value_heads': 4,"
    "'q_lora_rank': 64, 'kv_lora_rank': 64, 'qk_nope_head_dim': 32, 'qk_rope_head_dim': 16,"
    "'v_head_dim': 64, 'first_k_dense_replace': 1, 'n_routed_experts': 8, 'n_shared_experts': 1,"
    "'num_experts_per_tok': 2, 'moe_intermediate_size': 64, 'n_group': 2, 'topk_group': 1,"
    "'norm_topk_prob': true, 'routed_scaling_factor': 1.5, 'max_position_embeddings': 4096,"
    "'vocab_size': 320, 'rms_norm_eps': 1e-6, 'rope_theta': 10000.0, 'rope_scaling': {"
    "'type': 'yarn', 'factor': 4.0, 'original_max_position_embeddings': 1024, 'mscale': 1.0,"
    "'mscale_all_dim': 1.0, 'beta_fast': 32.0, 'beta_slow': 1.0}}",
    {.temperature = 0.6f, .top_p = 0.95f},
    .draft_layer = &draft_layer,
};
