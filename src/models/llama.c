/* Llama: pre-norm blocks of grouped-query attention with RoPE, and a gated feed-forward. */
#include "models/rope.h"
#include "models/settings.h"

#include <math.h>

typedef struct Linear {
    const Weight *matrix, *bias;
} Linear;

typedef struct Layer {
    Norm attention_norm, ffn_norm;
    Linear q, k, v, o, gate, up, down;
} Layer;

typedef struct Llama {
    const Weight *embedding, *head, *rope_divisors, *frequencies;
    Norm final_norm;
    size_t heads, kv_heads;
    float epsilon;
} Llama;

static Value linear(Plan *p, Linear w, Value x)
{
    return op_bias(p, op_matmul(p, w.matrix, x), w.bias);
}

static Value attention(Plan *p, const Llama *m, const Layer *w, Value x, Value angles, float scale)
{
    Value q = tap_heads(p, "attn.hook_q", linear(p, w->q, x), m->heads);
    Value k = tap_heads(p, "attn.hook_k", linear(p, w->k, x), m->kv_heads);
    Value v = tap_heads(p, "attn.hook_v", linear(p, w->v, x), m->kv_heads);
    q = tap_heads(p, "attn.hook_rot_q", op_rope(p, q, angles, m->heads), m->heads);
    k = tap_heads(p, "attn.hook_rot_k", op_rope(p, k, angles, m->kv_heads), m->kv_heads);
    Value z = op_attention(p, q, k, v, m->heads, m->kv_heads, scale);
    return linear(p, w->o, tap_heads(p, "attn.hook_z", z, m->heads));
}

static Value feed_forward(Plan *p, const Layer *w, Value x)
{
    Value gate = op_activate(p, ACT_SILU, tap(p, "mlp.hook_pre", linear(p, w->gate, x)));
    Value up = tap(p, "mlp.hook_pre_linear", linear(p, w->up, x));
    return linear(p, w->down, tap(p, "mlp.hook_post", op_multiply(p, gate, up)));
}

static Value record(Plan *p, const Network *network)
{
    const Llama *m = network->own;
    float scale = 1 / sqrtf((float)network->head_size);
    Value angles = op_angles(p, m->frequencies, 1);
    Value x = tap(p, "hook_embed", op_embed(p, m->embedding));
    for (p->layer = 0; p->layer < network->n_layers; p->layer++) {
        const Layer *w = (const Layer *)network->layers + p->layer;
        x = tap(p, "hook_resid_pre", x);
        Value n = op_rms_norm(p, x, w->attention_norm, m->epsilon);
        x = op_add(p, x, tap(p, "hook_attn_out", attention(p, m, w, n, angles, scale)));
        x = tap(p, "hook_resid_mid", x);
        n = op_rms_norm(p, x, w->ffn_norm, m->epsilon);
        x = op_add(p, x, tap(p, "hook_mlp_out", feed_forward(p, w, n)));
        x = tap(p, "hook_resid_post", x);
    }
    p->layer = NO_LAYER;
    x = op_rms_norm(p, x, m->final_norm, m->epsilon);
    return tap(p, "hook_unembed", op_matmul(p, m->head, x));
}

enum { HF, GGUF };
enum { DIM_QUERIES = DIM_OWN, DIM_KEYS, DIM_PAIRS };

/* clang-format off */
#define LAYER_NORM(field, hf, gguf) \
    {offsetof(Layer, field.gain), ROLE_VECTOR, DIM_ONE, DIM_WIDTH, \
     {"model.layers.#." hf ".weight", "blk.#." gguf ".weight"}}
#define LINEAR(field, rows, columns, hf, gguf, fused, flags) \
    {offsetof(Layer, field.matrix), ROLE_MATRIX, rows, columns, \
     {"model.layers.#." hf ".weight", "blk.#." gguf ".weight"}, {NULL, fused(".weight")}, flags}, \
    {offsetof(Layer, field.bias), ROLE_VECTOR, DIM_ONE, rows, \
     {"model.layers.#." hf ".bias", "blk.#." gguf ".bias"}, {NULL, fused(".bias")}, \
     (flags) | WEIGHT_OPTIONAL}
#define IN_QKV(suffix) "blk.#.attn_qkv" suffix
#define ALONE(suffix) NULL

static const WeightSpec weights[] = {
    {offsetof(Llama, embedding), ROLE_EMBEDDING, DIM_VOCABULARY, DIM_WIDTH,
     {"model.embed_tokens.weight", "token_embd.weight"}},
    {offsetof(Llama, final_norm.gain), ROLE_VECTOR, DIM_ONE, DIM_WIDTH,
     {"model.norm.weight", "output_norm.weight"}},
    {offsetof(Llama, head), ROLE_HEAD, DIM_VOCABULARY, DIM_WIDTH,
     {"lm_head.weight", "output.weight"}},
    {offsetof(Llama, rope_divisors), ROLE_VECTOR, DIM_ONE, DIM_PAIRS,
     {NULL, "rope_freqs.weight"}, .flags = WEIGHT_OPTIONAL},

    LAYER_NORM(attention_norm, "input_layernorm", "attn_norm"),
    LINEAR(q, DIM_QUERIES, DIM_WIDTH, "self_attn.q_proj", "attn_q", IN_QKV, WEIGHT_ROTATED),
    LINEAR(k, DIM_KEYS, DIM_WIDTH, "self_attn.k_proj", "attn_k", IN_QKV, WEIGHT_ROTATED),
    LINEAR(v, DIM_KEYS, DIM_WIDTH, "self_attn.v_proj", "attn_v", IN_QKV, 0),
    LINEAR(o, DIM_WIDTH, DIM_QUERIES, "self_attn.o_proj", "attn_output", ALONE, 0),
    LAYER_NORM(ffn_norm, "post_attention_layernorm", "ffn_norm"),
    LINEAR(gate, DIM_FFN, DIM_WIDTH, "mlp.gate_proj", "ffn_gate", ALONE, 0),
    LINEAR(up, DIM_FFN, DIM_WIDTH, "mlp.up_proj", "ffn_up", ALONE, 0),
    LINEAR(down, DIM_WIDTH, DIM_FFN, "mlp.down_proj", "ffn_down", ALONE, 0),
};
/* clang-format on */

static const Layout layouts[] = {
    {"Hugging Face", "model.layers.0.input_layernorm.weight", .naming = HF},
    {"GGUF", "blk.0.attn_norm.weight", .naming = GGUF, .interleaves_rotation = true},
};

/* A cached table of 2023, and scales for activations and caches narrower than gander's. */
static const char *const ignored[] = {"*.rotary_emb.inv_freq", "*.input_scale", "*.k_scale",
                                      "*.v_scale", NULL};

static gander_status configure_heads(Network *n, gander_error *err)
{
    Llama *m = n->own;
    TRY(setting_count(n, "attention.head_count", "num_attention_heads", &m->heads, err));
    m->kv_heads = m->heads;
    TRY(setting_count(n, "attention.head_count_kv", "num_key_value_heads", &m->kv_heads, err));
    n->head_size = n->dims[DIM_WIDTH] / m->heads;
    TRY(setting_count(n, "attention.key_length", "head_dim", &n->head_size, err));
    if (m->heads % m->kv_heads)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "%zu query heads cannot share %zu key heads; download the model again",
                    m->heads, m->kv_heads);
    TRY(rope_configure(n, err));
    n->dims[DIM_QUERIES] = m->heads * n->head_size;
    n->dims[DIM_KEYS] = m->kv_heads * n->head_size;
    n->dims[DIM_PAIRS] = n->rotated / 2;
    return GANDER_OK;
}

static gander_status configure(Network *n, gander_error *err)
{
    Llama *m = n->own;
    if (!is_gguf(n) && !checkpoint_setting(n->checkpoint, "model_type"))
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "no config.json with a model_type came with these weights; put it beside them");
    TRY(require_text(n, "hidden_act", "silu", err));
    TRY(setting_count(n, "block_count", "num_hidden_layers", &n->n_layers, err));
    TRY(setting_count(n, "embedding_length", "hidden_size", &n->dims[DIM_WIDTH], err));
    TRY(setting_size(n, "feed_forward_length", "intermediate_size", &n->dims[DIM_FFN], err));
    TRY(setting_size(n, "vocab_size", "vocab_size", &n->dims[DIM_VOCABULARY], err));
    n->context = 2048;
    TRY(setting_count(n, "context_length", "max_position_embeddings", &n->context, err));
    m->epsilon = is_gguf(n) ? 0 : 1e-6f;
    TRY(setting_positive(n, "attention.layer_norm_rms_epsilon", "rms_norm_eps", &m->epsilon, err));
    n->tied = is_gguf(n);
    TRY(checkpoint_bool(n->checkpoint, "tie_word_embeddings", &n->tied, err));
    return configure_heads(n, err);
}

static gander_status complete(Network *n, gander_error *err)
{
    Llama *m = n->own;
    return rope_frequencies(n, m->rope_divisors, &m->frequencies, err);
}

const Architecture llama_architecture = {
    .name = "llama",
    .model_type = "llama",
    .layouts = layouts,
    .weights = weights,
    .n_layouts = COUNT_OF(layouts),
    .n_weights = COUNT_OF(weights),
    .own_size = sizeof(Llama),
    .layer_size = sizeof(Layer),
    .ignored = ignored,
    .sampling = {.temperature = 0.7f, .top_p = 0.9f},
    .configure = configure,
    .complete = complete,
    .record = record,
};
