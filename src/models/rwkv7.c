/* RWKV-7 "Goose": each head keeps a matrix that decays, is erased at one key and written at
 * another. (Peng et al., 2025, arXiv:2503.14456.) */
#include "models/binding.h"
#include "models/settings.h"

enum { MIX_R, MIX_W, MIX_K, MIX_V, MIX_A, MIX_G, MIX_COUNT };

typedef struct LowRank {
    const Weight *down, *up, *bias;
} LowRank;

typedef struct Layer {
    Norm time_norm, group_norm, channel_norm;
    const Weight *mix[MIX_COUNT], *r, *k, *v, *o, *k_k, *k_a, *r_k;
    LowRank decay, rate, value, gate;
    const Weight *channel_mix, *up, *down;
} Layer;

typedef struct Rwkv7 {
    const Weight *embedding, *head;
    Norm first_norm, final_norm;
    size_t heads;
    float epsilon, group_epsilon;
} Rwkv7;

static Value low_rank(Plan *p, LowRank w, Value x, Activation inner, Activation outer)
{
    Value narrow = op_activate(p, inner, op_matmul(p, w.down, x));
    return op_activate(p, outer, op_bias(p, op_matmul(p, w.up, narrow), w.bias));
}

/* `first_v` is layer 0's value of the same token, which later layers blend into theirs. */
static Value time_mix(Plan *p, const Rwkv7 *m, const Layer *w, Value x, Value *first_v)
{
    Value mixed[MIX_COUNT];
    op_shift_mix(p, "time_shift", x, w->mix, MIX_COUNT, mixed);

    Wkv7Inputs in;
    in.r = tap(p, "attn.r_proj.hook_out", op_matmul(p, w->r, mixed[MIX_R]));
    in.k = tap(p, "attn.k_proj.hook_out", op_matmul(p, w->k, mixed[MIX_K]));
    in.v = tap(p, "attn.v_proj.hook_out", op_matmul(p, w->v, mixed[MIX_V]));
    in.log_decay = low_rank(p, w->decay, mixed[MIX_W], ACT_TANH, ACT_RWKV7_DECAY);
    in.a = low_rank(p, w->rate, mixed[MIX_A], ACT_NONE, ACT_SIGMOID);
    in.a = tap_heads(p, "linear_attn.hook_a", in.a, m->heads);
    Value gate = low_rank(p, w->gate, mixed[MIX_G], ACT_SIGMOID, ACT_NONE);
    if (p->layer == 0)
        *first_v = in.v;
    else
        in.v =
            op_lerp(p, in.v, *first_v, low_rank(p, w->value, mixed[MIX_V], ACT_NONE, ACT_SIGMOID));
    op_rwkv7_keys(p, &in, w->k_k, w->k_a, m->heads);

    in.r = tap_heads(p, "linear_attn.hook_r", in.r, m->heads);
    in.k = tap_heads(p, "linear_attn.hook_k", in.k, m->heads);
    in.v = tap_heads(p, "linear_attn.hook_v", in.v, m->heads);
    in.log_decay = tap_heads(p, "linear_attn.hook_log_decay", in.log_decay, m->heads);
    in.erase_key = tap_heads(p, "linear_attn.hook_kk", in.erase_key, m->heads);
    Value y = tap_heads(p, "linear_attn.hook_recurrence_out", op_wkv7(p, &in, m->heads), m->heads);

    Value bonus = op_wkv_bonus(p, in.r, in.k, in.v, w->r_k, m->heads);
    bonus = tap_heads(p, "linear_attn.hook_bonus", bonus, m->heads);
    gate = tap_heads(p, "linear_attn.hook_gate", gate, m->heads);
    y = op_add(p, op_group_norm(p, y, w->group_norm, m->heads, m->group_epsilon), bonus);
    return op_matmul(p, w->o, op_multiply(p, y, gate));
}

static Value channel_mix(Plan *p, const Layer *w, Value x)
{
    Value mixed;
    op_shift_mix(p, "channel_shift", x, &w->channel_mix, 1, &mixed);
    Value pre = tap(p, "mlp.hook_pre", op_matmul(p, w->up, mixed));
    Value post = tap(p, "mlp.hook_post", op_activate(p, ACT_RELU_SQUARED, pre));
    return op_matmul(p, w->down, post);
}

static Value record(Plan *p, const Network *network)
{
    const Rwkv7 *m = network->own;
    Value x = tap(p, "hook_embed", op_embed(p, m->embedding)), first_v = NO_VALUE;
    x = op_layer_norm(p, x, m->first_norm, m->epsilon);
    for (p->layer = 0; p->layer < network->n_layers; p->layer++) {
        const Layer *w = (const Layer *)network->layers + p->layer;
        x = tap(p, "hook_resid_pre", x);
        Value n = op_layer_norm(p, x, w->time_norm, m->epsilon);
        x = op_add(p, x, tap(p, "hook_attn_out", time_mix(p, m, w, n, &first_v)));
        x = tap(p, "hook_resid_mid", x);
        n = op_layer_norm(p, x, w->channel_norm, m->epsilon);
        x = op_add(p, x, tap(p, "hook_mlp_out", channel_mix(p, w, n)));
        x = tap(p, "hook_resid_post", x);
    }
    p->layer = NO_LAYER;
    x = op_layer_norm(p, x, m->final_norm, m->epsilon);
    return tap(p, "hook_unembed", op_matmul(p, m->head, x));
}

enum { BLINKDL, FLA, GGUF };
enum { DIM_DECAY = DIM_OWN, DIM_RATE, DIM_VALUE, DIM_GATE };

/* clang-format off */
#define IN_LAYER(blinkdl, fla, gguf) {"blocks.#." blinkdl, "model.layers.#." fla, "blk.#." gguf}
#define TOP_NORM(field, blinkdl, fla, gguf) \
    {offsetof(Rwkv7, field.gain), ROLE_VECTOR, DIM_ONE, DIM_WIDTH, \
     {blinkdl ".weight", fla ".weight", gguf ".weight"}}, \
    {offsetof(Rwkv7, field.bias), ROLE_VECTOR, DIM_ONE, DIM_WIDTH, \
     {blinkdl ".bias", fla ".bias", gguf ".bias"}}
#define VECTOR(field, blinkdl, fla, gguf) \
    {offsetof(Layer, field), ROLE_VECTOR, DIM_ONE, DIM_WIDTH, IN_LAYER(blinkdl, fla, gguf)}
#define NORM(field, blinkdl, fla, gguf) \
    VECTOR(field.gain, blinkdl ".weight", fla ".weight", gguf ".weight"), \
    VECTOR(field.bias, blinkdl ".bias", fla ".bias", gguf ".bias")
#define MATRIX(field, rows, columns, blinkdl, fla, gguf) \
    {offsetof(Layer, field), ROLE_MATRIX, rows, columns, \
     IN_LAYER(blinkdl ".weight", fla ".weight", gguf ".weight")}
#define MIX(index, c) \
    {offsetof(Layer, mix[index]), ROLE_VECTOR, DIM_ONE, DIM_WIDTH, \
     {"blocks.#.att.x_" c, "model.layers.#.attn.x_" c}, \
     {"blocks.#.att.x_x", "model.layers.#.attn.x_x", "blk.#.time_mix_lerp_fused.weight"}}
#define PAIR(field, rank, c, dead) \
    {offsetof(Layer, field.down), ROLE_LOW_RANK, rank, DIM_WIDTH, IN_LAYER("att." c "1", \
     "attn." c "_lora.lora.0.weight", "time_mix_" c "1.weight"), .flags = (dead)}, \
    {offsetof(Layer, field.up), ROLE_LOW_RANK, DIM_WIDTH, rank, IN_LAYER("att." c "2", \
     "attn." c "_lora.lora.2.weight", "time_mix_" c "2.weight"), .flags = (dead)}
#define BIASED_PAIR(field, rank, c, dead) \
    PAIR(field, rank, c, dead), \
    {offsetof(Layer, field.bias), ROLE_VECTOR, DIM_ONE, DIM_WIDTH, IN_LAYER("att." c "0", \
     "attn." c "_lora.lora.2.bias", "time_mix_" c "0.weight"), .flags = (dead)}

static const WeightSpec weights[] = {
    {offsetof(Rwkv7, embedding), ROLE_EMBEDDING, DIM_VOCABULARY, DIM_WIDTH,
     {"emb.weight", "model.embeddings.weight", "token_embd.weight"}},
    TOP_NORM(first_norm, "blocks.0.ln0", "model.layers.0.pre_norm", "token_embd_norm"),
    TOP_NORM(final_norm, "ln_out", "model.norm", "output_norm"),
    {offsetof(Rwkv7, head), ROLE_HEAD, DIM_VOCABULARY, DIM_WIDTH,
     {"head.weight", "lm_head.weight", "output.weight"}},

    NORM(time_norm, "ln1", "attn_norm", "attn_norm"),
    MIX(MIX_R, "r"), MIX(MIX_W, "w"), MIX(MIX_K, "k"),
    MIX(MIX_V, "v"), MIX(MIX_A, "a"), MIX(MIX_G, "g"),
    MATRIX(r, DIM_WIDTH, DIM_WIDTH, "att.receptance", "attn.r_proj", "time_mix_receptance"),
    MATRIX(k, DIM_WIDTH, DIM_WIDTH, "att.key", "attn.k_proj", "time_mix_key"),
    MATRIX(v, DIM_WIDTH, DIM_WIDTH, "att.value", "attn.v_proj", "time_mix_value"),
    BIASED_PAIR(decay, DIM_DECAY, "w", 0),
    BIASED_PAIR(rate, DIM_RATE, "a", 0),
    PAIR(gate, DIM_GATE, "g", 0),
    BIASED_PAIR(value, DIM_VALUE, "v", WEIGHT_DEAD_IN_FIRST_LAYER),
    VECTOR(k_k, "att.k_k", "attn.k_k", "time_mix_k_k.weight"),
    VECTOR(k_a, "att.k_a", "attn.k_a", "time_mix_k_a.weight"),
    VECTOR(r_k, "att.r_k", "attn.r_k", "time_mix_r_k.weight"),
    NORM(group_norm, "att.ln_x", "attn.g_norm", "time_mix_ln"),
    MATRIX(o, DIM_WIDTH, DIM_WIDTH, "att.output", "attn.o_proj", "time_mix_output"),

    NORM(channel_norm, "ln2", "ffn_norm", "attn_norm_2"),
    VECTOR(channel_mix, "ffn.x_k", "ffn.x_k", "channel_mix_lerp_k.weight"),
    MATRIX(up, DIM_FFN, DIM_WIDTH, "ffn.key", "ffn.key", "channel_mix_key"),
    MATRIX(down, DIM_WIDTH, DIM_FFN, "ffn.value", "ffn.value", "channel_mix_value"),
};
/* clang-format on */

/* web-rwkv keeps BlinkDL's names but turns the low-rank matrices. Only where all of them are square
 * does the container alone decide. */
static bool is_web_rwkv(const Checkpoint *checkpoint)
{
    static const char *const downs[] = {"blocks.0.att.w1", "blocks.0.att.a1", "blocks.0.att.g1"};
    const Tensor *key_scale = checkpoint_tensor(checkpoint, "blocks.0.att.k_k");
    for (size_t i = 0; i < COUNT_OF(downs); i++) {
        const Tensor *down = checkpoint_tensor(checkpoint, downs[i]);
        if (down && down->rank == 2 && down->shape[1] != key_scale->n_values)
            return false;
    }
    return checkpoint_container(checkpoint) == CONTAINER_SAFETENSORS;
}

static const Layout layouts[] = {
    {"web-rwkv", "blocks.0.att.k_k", is_web_rwkv, BLINKDL},
    {"BlinkDL", "blocks.0.att.k_k", NULL, BLINKDL, .transposes_low_rank = true},
    {"fla", "model.layers.0.attn.k_k", NULL, FLA},
    {"GGUF", "blk.0.time_mix_k_k.weight", NULL, GGUF},
    {"Hugging Face (2026)", "rwkv7.blocks.0.att.k_k", NULL, BLINKDL, .transposes_low_rank = true,
     .renames = {{"emb.", "rwkv7.emb."}, {"blocks.", "rwkv7.blocks."}, {"ln_out", "rwkv7.ln_out"}}},
    {"Hugging Face (2025)", "model.blocks.0.attention.k_k", NULL, BLINKDL,
     .transposes_low_rank = true,
     .renames = {{"emb.", "model.embeddings."},
                 {"blocks.0.ln0", "model.pre_ln"},
                 {"blocks.", "model.blocks."},
                 {".att.", ".attention."},
                 {".ffn.", ".feed_forward."},
                 {"ln_out", "model.ln_out"}}},
};

/* Shapes are more reliable than settings here, and a bare file has only those. */
static gander_status configure(Network *n, gander_error *err)
{
    Rwkv7 *m = n->own;
    TRY(require_text(n, "hidden_act", "sqrelu", err));
    TRY(require_true(n, "norm_first", err));
    TRY(require_true(n, "norm_bias", err));
    if (checkpoint_setting(n->checkpoint, "attn.layers"))
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "setting attn gives some layers attention; gander runs rwkv7 only without");
    while (layer_tensor(n, offsetof(Layer, k_k), n->n_layers))
        n->n_layers++;
    TRY(setting_count(n, "block_count", "num_hidden_layers", &n->n_layers, err));
    TRY(checkpoint_bool(n->checkpoint, "tie_word_embeddings", &n->tied, err));

    const Tensor *r_k = layer_tensor(n, offsetof(Layer, r_k), 0);
    n->head_size = r_k && r_k->rank >= 2 ? r_k->shape[r_k->rank - 1] : 64;
    TRY(setting_count(n, "wkv.head_size", NULL, &n->head_size, err));
    m->epsilon = 1e-5f;
    TRY(setting_positive(n, "attention.layer_norm_epsilon", "norm_eps", &m->epsilon, err));
    TRY(setting_positive(n, NULL, "layer_norm_epsilon", &m->epsilon, err));
    /* The authors' code and llama.cpp fix this one; the Hugging Face ports scale it by the head. */
    bool fixed = is_gguf(n) || checkpoint_tensor(n->checkpoint, "emb.weight");
    m->group_epsilon = fixed ? 64e-5f : (float)n->head_size * m->epsilon;
    return GANDER_OK;
}

static gander_status complete(Network *n, gander_error *err)
{
    if (n->dims[DIM_WIDTH] % n->head_size)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "a width of %zu does not divide into heads of %zu; download the model again",
                    n->dims[DIM_WIDTH], n->head_size);
    ((Rwkv7 *)n->own)->heads = n->dims[DIM_WIDTH] / n->head_size;
    return GANDER_OK;
}

const Architecture rwkv7_architecture = {
    .name = "rwkv7",
    .model_type = "rwkv7",
    .layouts = layouts,
    .weights = weights,
    .n_layouts = COUNT_OF(layouts),
    .n_weights = COUNT_OF(weights),
    .own_size = sizeof(Rwkv7),
    .layer_size = sizeof(Layer),
    /* The defaults of the authors' `rwkv` package. */
    .sampling = {.temperature = 1,
                 .top_p = 0.85f,
                 .presence_penalty = 0.2f,
                 .frequency_penalty = 0.2f,
                 .penalty_decay = 0.996f},
    .ends_at_zero = true,
    .configure = configure,
    .complete = complete,
    .record = record,
};
