/* Llama and Mistral: grouped-query attention with RoPE, and a gated feed-forward. Qwen2 adds biases
 * to the queries, keys and values; Qwen3 has a norm on each head's query and key instead, and
 * Qwen3-MoE has experts as well. */
#include "models/blocks/attention.h"
#include "models/blocks/feed_forward.h"
#include "models/blocks/frame.h"
#include "models/blocks/rope.h"
#include "models/settings.h"

static gander_status configure_llama(Network *n, gander_error *err)
{
    n->allowed |= HAS_FFN_BIAS;
    TRY(setting_feature(n, "mlp_bias", false, HAS_FFN_BIAS, err));
    TRY(transformer_frame(n, &attention_block, &dense_block, err));
    return attention_configure(n, 1, err);
}

static gander_status configure_qwen2(Network *n, gander_error *err)
{
    n->features |= HAS_QKV_BIAS;
    TRY(transformer_frame(n, &attention_block, &dense_block, err));
    return attention_configure(n, 1, err);
}

static gander_status configure_qwen3(Network *n, gander_error *err)
{
    n->features |= HAS_QK_NORM;
    TRY(transformer_frame(n, &attention_block, &dense_block, err));
    return attention_configure(n, 1, err);
}

static gander_status configure_qwen3moe(Network *n, gander_error *err)
{
    n->features |= HAS_QK_NORM;
    TRY(transformer_frame(n, &attention_block, &experts_block, err));
    TRY(attention_configure(n, 1, err));
    return experts_configure_qwen(n, err);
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
    configure_llama,
    rope_complete,
    "{'architectures': ['LlamaForCausalLM'], " DUMMY_SIZES "}",
    {.temperature = 0.7f, .top_p = 0.9f},
};

const Architecture qwen2_architecture = {
    "qwen2",
    {{"qwen2", QWEN_DEFAULTS}},
    TABLE(qwen_layouts),
    configure_qwen2,
    rope_complete,
    "{'architectures': ['Qwen2ForCausalLM'], " DUMMY_SIZES "}",
    {.temperature = 0.7f, .top_k = 20, .top_p = 0.8f},
};

const Architecture qwen3_architecture = {
    "qwen3",
    {{"qwen3", QWEN_DEFAULTS ", 'head_dim': 128"}},
    TABLE(qwen_layouts),
    configure_qwen3,
    rope_complete,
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
    configure_qwen3moe,
    rope_complete,
    "{'architectures': ['Qwen3MoeForCausalLM'], 'num_experts': 4, 'num_experts_per_tok': 2,"
    "'moe_intermediate_size': 64, 'norm_topk_prob': true, " DUMMY_SIZES "}",
    {.temperature = 0.6f, .top_k = 20, .top_p = 0.95f},
};
