/* Llama and Mistral: grouped-query attention with RoPE, and a gated feed-forward. Qwen2 adds biases
 * to the queries, keys and values; Qwen3 has a norm on each head's query and key instead, and
 * Qwen3-MoE has experts as well. */
#include "models/blocks/attention.h"
#include "models/blocks/decoder.h"
#include "models/loading/binding.h"
#include "models/loading/settings.h"

#include <string.h>

typedef struct Layer {
    Norms norms;
    Attention attention;
    FeedForward ffn;
} Layer;

typedef struct Llama {
    Layer each; /* The sizes and settings that every layer starts from. */
    Layer layers[];
} Llama;

static Value forward(Plan *p, const Network *n)
{
    const Llama *m = n->model;
    Value angles = rope_angles(p, &m->each.attention.rope);
    Value x = tap(p, "hook_embed", op_embed(p, n->embedding));
    for (p->layer = 0; p->layer < n->n_layers; p->layer++) {
        const Layer *w = &m->layers[p->layer];
        x = tap(p, "hook_resid_pre", x);
        x = add_mixer(p, x, attention(p, &w->attention, mixer_norm(p, &w->norms, x), angles));
        x = add_feed_forward(p, x, feed_forward(p, &w->ffn, feed_forward_norm(p, &w->norms, x)));
    }
    return tap(p, "hook_unembed", op_matmul(p, n->head, final_norm(p, n, x)));
}

/* Mistral's sliding window is always on. Qwen's has a switch, and in its dense models does not
 * apply to the first layers. A GGUF of those that lacks a pattern does not say how many they are.
 */
static gander_status read_windows(Network *n, const size_t **windows, gander_error *err)
{
    const char *name = n->architecture->name;
    bool spares_layers = strcmp(name, "qwen2") == 0 || strcmp(name, "qwen3") == 0;
    bool slides = is_gguf(n) ? !spares_layers : is_model_type(n, "mistral");
    size_t first_sliding = 0;
    if (!slides && !is_model_type(n, "llama"))
        TRY(setting_flag(n, NULL, "use_sliding_window", &slides, err));
    if (spares_layers)
        TRY(setting_size(n, NULL, "max_window_layers", &first_sliding, err));
    if (spares_layers && is_gguf(n) && !find_setting(n, "attention.sliding_window_pattern", NULL))
        TRY(attention_limit_window(n, true, "", err));
    return attention_read_windows(n, slides ? first_sliding : n->n_layers, NULL, windows, err);
}

static gander_status load(Network *n, gander_error *err)
{
    const char *name = n->architecture->name;
    bool has_experts = strcmp(name, "qwen3moe") == 0;
    Layer each = {.attention = {.qkv_bias = strcmp(name, "qwen2") == 0,
                                .qk_norm = strcmp(name, "qwen3") == 0 || has_experts}};
    if (strcmp(name, "llama") == 0) {
        bool biased = false;
        TRY(setting_flag(n, NULL, "mlp_bias", &biased, err));
        each.ffn.dense.bias = biased ? PRESENT : IF_IN_FILE;
    }
    TRY(transformer_configure(n, &each.norms, &each.ffn.dense, err));
    const size_t *windows;
    TRY(read_windows(n, &windows, err));
    TRY(attention_configure(n, &each.attention, 1, err));
    if (has_experts)
        TRY(experts_configure_qwen(n, &each.ffn.experts, err));

    Llama *m;
    if (!NEW_MODEL(n, m))
        return FAIL_MEMORY(err);
    m->each = each;
    TRY(rope_load(n, &m->each.attention.rope, err));
    TRY(bind_block(n, &transformer_ends, n, NO_LAYER, err));
    for (size_t i = 0; i < n->n_layers; i++) {
        Layer *w = &m->layers[i];
        *w = m->each;
        w->attention.window = windows[i];
        TRY(bind_block(n, &rms_norms, &w->norms, i, err));
        TRY(bind_block(n, &attention_weights, &w->attention, i, err));
        TRY(has_experts ? feed_forward_bind_qwen(n, &w->ffn, i, err)
                        : feed_forward_bind(n, &w->ffn, true, i, err));
    }
    attention_hash(n, &m->each.attention, 0);
    experts_hash(n, &each.ffn.experts);
    return GANDER_OK;
}

static const Layout llama_layouts[] = {
    {"Hugging Face", "model.layers.0.input_layernorm.weight", NAMING_HF},
    {BASE_MODEL_LAYOUT()},
    {"GGUF", "blk.0.attn_norm.weight", NAMING_GGUF, .interleaves_rotation = true},
};

static const Layout qwen_layouts[] = {
    {"Hugging Face", "model.layers.0.input_layernorm.weight", NAMING_HF},
    {BASE_MODEL_LAYOUT()},
    {"GGUF", "blk.0.attn_norm.weight", NAMING_GGUF},
};

#define LLAMA_DEFAULTS "'num_hidden_layers': 32, 'hidden_size': 4096, 'num_attention_heads': 32"
#define QWEN_DEFAULTS                                                            \
    LLAMA_DEFAULTS ", 'max_position_embeddings': 32768, 'sliding_window': 4096," \
                   "'max_window_layers': 28"

#define DUMMY_SIZES                                                                         \
    "'num_hidden_layers': 2, 'hidden_size': 256, 'intermediate_size': 256, 'head_dim': 64," \
    "'num_attention_heads': 4, 'num_key_value_heads': 2, 'max_position_embeddings': 4096,"  \
    "'vocab_size': 320, 'rms_norm_eps': 1e-6, 'rope_theta': 10000.0"

const Architecture llama_architecture = {
    "llama",
    {{"llama", LLAMA_DEFAULTS},
     {"mistral", LLAMA_DEFAULTS ", 'num_key_value_heads': 8, 'max_position_embeddings': 131072,"
                                "'sliding_window': 4096"}},
    TABLE(llama_layouts),
    load,
    forward,
    "{'architectures': ['LlamaForCausalLM'], " DUMMY_SIZES "}",
    {.temperature = 0.7f, .top_p = 0.9f},
};

const Architecture qwen2_architecture = {
    "qwen2",
    {{"qwen2", QWEN_DEFAULTS}},
    TABLE(qwen_layouts),
    load,
    forward,
    "{'architectures': ['Qwen2ForCausalLM'], " DUMMY_SIZES "}",
    {.temperature = 0.7f, .top_k = 20, .top_p = 0.8f},
};

const Architecture qwen3_architecture = {
    "qwen3",
    {{"qwen3", QWEN_DEFAULTS ", 'head_dim': 128"}},
    TABLE(qwen_layouts),
    load,
    forward,
    "{'architectures': ['Qwen3ForCausalLM'], 'tie_word_embeddings': true, " DUMMY_SIZES "}",
    {.temperature = 0.6f, .top_k = 20, .top_p = 0.95f},
};

const Architecture qwen3moe_architecture = {
    "qwen3moe",
    {{"qwen3_moe",
      "'num_hidden_layers': 24, 'hidden_size': 2048, 'num_attention_heads': 32,"
      "'num_key_value_heads': 4, 'max_position_embeddings': 32768, 'sliding_window': 4096,"
      "'num_experts': 128, 'num_experts_per_tok': 8, 'moe_intermediate_size': 768,"
      "'norm_topk_prob': false"}},
    TABLE(qwen_layouts),
    load,
    forward,
    "{'architectures': ['Qwen3MoeForCausalLM'], 'num_experts': 4, 'num_experts_per_tok': 2,"
    "'moe_intermediate_size': 64, 'norm_topk_prob': true, " DUMMY_SIZES "}",
    {.temperature = 0.6f, .top_k = 20, .top_p = 0.95f},
};
