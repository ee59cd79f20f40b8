/* Llama: grouped-query attention with RoPE, and a gated feed-forward. Qwen2 adds biases to the
 * queries, keys and values; Qwen3 has a norm on each head's query and key instead. */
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
    return attention_configure(n, 0, 1, err);
}

static gander_status configure_qwen2(Network *n, gander_error *err)
{
    n->features |= HAS_QKV_BIAS;
    TRY(transformer_frame(n, &attention_block, &dense_block, err));
    return attention_configure(n, 0, 1, err);
}

static gander_status configure_qwen3(Network *n, gander_error *err)
{
    n->features |= HAS_QK_NORM;
    TRY(transformer_frame(n, &attention_block, &dense_block, err));
    return attention_configure(n, 128, 1, err);
}

static const Layout llama_layouts[] = {
    {"Hugging Face", "model.layers.0.input_layernorm.weight", NAMING_HF},
    {"GGUF", "blk.0.attn_norm.weight", NAMING_GGUF, .interleaves_rotation = true},
};

static const Layout qwen_layouts[] = {
    {"Hugging Face", "model.layers.0.input_layernorm.weight", NAMING_HF},
    {"GGUF", "blk.0.attn_norm.weight", NAMING_GGUF},
};

#define DUMMY_SIZES                                                                         \
    "'num_hidden_layers': 2, 'hidden_size': 256, 'intermediate_size': 256, 'head_dim': 64," \
    "'num_attention_heads': 4, 'num_key_value_heads': 2, 'max_position_embeddings': 4096,"  \
    "'vocab_size': 320, 'rms_norm_eps': 1e-6, 'rope_theta': 10000.0"

const Architecture llama_architecture = {
    "llama",
    {"llama"},
    TABLE(llama_layouts),
    configure_llama,
    rope_complete,
    "{'architectures': ['LlamaForCausalLM'], " DUMMY_SIZES "}",
    {.temperature = 0.7f, .top_p = 0.9f},
};

const Architecture qwen2_architecture = {
    "qwen2",
    {"qwen2"},
    TABLE(qwen_layouts),
    configure_qwen2,
    rope_complete,
    "{'architectures': ['Qwen2ForCausalLM'], " DUMMY_SIZES "}",
    {.temperature = 0.7f, .top_k = 20, .top_p = 0.8f},
};

const Architecture qwen3_architecture = {
    "qwen3",
    {"qwen3"},
    TABLE(qwen_layouts),
    configure_qwen3,
    rope_complete,
    "{'architectures': ['Qwen3ForCausalLM'], 'tie_word_embeddings': true, " DUMMY_SIZES "}",
    {.temperature = 0.6f, .top_k = 20, .top_p = 0.95f},
};
