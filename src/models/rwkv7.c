/* RWKV-7 "Goose": each head keeps a matrix that decays, is erased at one key and written at
 * another. (Peng et al., 2025, arXiv:2503.14456.) */
#include "models/rwkv7.h"

#include "models/binding.h"
#include "models/blocks/frame.h"
#include "models/blocks/rwkv.h"
#include "models/settings.h"

enum { MIX_R, MIX_W, MIX_K, MIX_V, MIX_A, MIX_G, MIX_COUNT };

typedef struct TimeMix {
    const Weight *mix[MIX_COUNT], *r, *k, *v, *o, *k_k, *k_a, *r_k;
    LowRank decay, rate, value, gate;
    Norm group_norm;
} TimeMix;

/* ARWKV may lack the gate and the group norm. */
static Value time_mix(Plan *p, Scope *s, const void *weights, Value x)
{
    const TimeMix *w = weights;
    size_t heads = s->dims[DIM_HEADS];
    Value mixed[MIX_COUNT];
    op_shift_mix(p, "time_shift", x, w->mix, w->gate.up ? MIX_COUNT : MIX_G, mixed);

    Recurrence in = {0};
    in.r = tap(p, "attn.r_proj.hook_out", op_matmul(p, w->r, mixed[MIX_R]));
    in.k = tap(p, "attn.k_proj.hook_out", op_matmul(p, w->k, mixed[MIX_K]));
    in.v = tap(p, "attn.v_proj.hook_out", op_matmul(p, w->v, mixed[MIX_V]));
    in.log_decay = low_rank(p, w->decay, mixed[MIX_W], ACT_TANH, ACT_RWKV7_DECAY);
    in.rate = low_rank(p, w->rate, mixed[MIX_A], ACT_NONE, ACT_SIGMOID);
    in.rate = tap_heads(p, "linear_attn.hook_a", in.rate, heads);
    if (p->layer == 0)
        s->first_v = in.v;
    else
        in.v = op_lerp(p, in.v, s->first_v,
                       low_rank(p, w->value, mixed[MIX_V], ACT_NONE, ACT_SIGMOID));
    op_rwkv7_keys(p, &in, w->k_k, w->k_a, heads);

    tap_recurrence(p, &in, heads);
    in.erase_key = tap_heads(p, "linear_attn.hook_kk", in.erase_key, heads);
    Value y = op_wkv7(p, &in, heads);

    if (w->group_norm.gain)
        y = op_layer_norm(p, y, w->group_norm, heads, s->network->group_epsilon);
    y = op_add(p, y,
               tap_heads(p, "linear_attn.hook_bonus", op_wkv_bonus(p, &in, w->r_k, heads), heads));
    if (w->gate.up) {
        Value gate = low_rank(p, w->gate, mixed[MIX_G], ACT_SIGMOID, ACT_NONE);
        y = op_multiply(p, y, tap_heads(p, "linear_attn.hook_gate", gate, heads));
    }
    tap_results(p, "linear_attn.hook_result", w->o, NULL, y, heads, heads);
    return op_matmul(p, w->o, y);
}

typedef struct ChannelMix {
    const Weight *mix, *up, *down;
} ChannelMix;

static Value channel_mix(Plan *p, Scope *s, const void *weights, Value x)
{
    (void)s;
    const ChannelMix *w = weights;
    Value mixed;
    op_shift_mix(p, "channel_shift", x, &w->mix, 1, &mixed);
    return squared_relu_network(p, w->up, w->down, mixed);
}

/* Hugging Face's names here are those of flash-linear-attention (fla). */
/* clang-format off */
#define FIELD(name) offsetof(TimeMix, name)
#define NAMES(fla, gguf, blinkdl) {"attn." fla, "time_mix_" gguf, "att." blinkdl}
#define VECTOR(field, ...) {FIELD(field), ROLE_VECTOR, DIM_WIDTH, DIM_ONE, __VA_ARGS__}
#define MIX(index, c, features) \
    VECTOR(mix[index], {"attn.x_" c, NULL, "att.x_" c}, WEIGHT_BROADCAST, features)
#define MATRIX(c, name) \
    {FIELD(c), ROLE_MATRIX, DIM_WIDTH, DIM_WIDTH, \
     NAMES(#c "_proj.weight", name ".weight", name ".weight")}
/* NOLINTBEGIN(bugprone-macro-parentheses): a member's name takes none. */
#define PAIR(field, rank, c, flags, features) \
    {FIELD(field.down), ROLE_LOW_RANK, rank, DIM_WIDTH, \
     NAMES(c "_lora.lora.0.weight", c "1.weight", c "1"), flags, features}, \
    {FIELD(field.up), ROLE_LOW_RANK, DIM_WIDTH, rank, \
     NAMES(c "_lora.lora.2.weight", c "2.weight", c "2"), flags, features}
#define BIASED_PAIR(field, rank, c, flags) \
    PAIR(field, rank, c, flags, 0), \
    VECTOR(field.bias, NAMES(c "_lora.lora.2.bias", c "0.weight", c "0"), (flags) | WEIGHT_BROADCAST)
/* NOLINTEND(bugprone-macro-parentheses) */

static const WeightSpec time_weights[] = {
    MIX(MIX_R, "r", 0), MIX(MIX_W, "w", 0), MIX(MIX_K, "k", 0),
    MIX(MIX_V, "v", 0), MIX(MIX_A, "a", 0), MIX(MIX_G, "g", HAS_GATE),
    MATRIX(r, "receptance"),
    MATRIX(k, "key"),
    MATRIX(v, "value"),
    BIASED_PAIR(decay, DIM_DECAY_RANK, "w", 0),
    BIASED_PAIR(rate, DIM_RATE_RANK, "a", 0),
    BIASED_PAIR(value, DIM_VALUE_RANK, "v", WEIGHT_DEAD_IN_FIRST_LAYER),
    PAIR(gate, DIM_GATE_RANK, "g", 0, HAS_GATE),
    VECTOR(k_k, NAMES("k_k", "k_k.weight", "k_k"), WEIGHT_GAIN | WEIGHT_BROADCAST),
    VECTOR(k_a, NAMES("k_a", "k_a.weight", "k_a"), WEIGHT_GAIN | WEIGHT_BROADCAST),
    VECTOR(r_k, NAMES("r_k", "r_k.weight", "r_k"), WEIGHT_BY_HEAD | WEIGHT_FLAT_IN_GGUF),
    VECTOR(group_norm.gain, NAMES("g_norm.weight", "ln.weight", "ln_x.weight"), WEIGHT_GAIN,
           HAS_GROUP_NORM),
    VECTOR(group_norm.bias, NAMES("g_norm.bias", "ln.bias", "ln_x.bias"), 0, HAS_GROUP_NORM),
    MATRIX(o, "output"),
};

static const Fusion time_fusions[] = {
    {NAMES("x_x", "lerp_fused.weight", "x_x"),
     PARTS(FIELD(mix[MIX_R]), FIELD(mix[MIX_W]), FIELD(mix[MIX_K]), FIELD(mix[MIX_V]),
           FIELD(mix[MIX_A]), FIELD(mix[MIX_G])), .stacked = true},
};

static const WeightSpec channel_weights[] = {
    {offsetof(ChannelMix, mix), ROLE_VECTOR, DIM_WIDTH, DIM_ONE,
     {"ffn.x_k", "channel_mix_lerp_k.weight", "ffn.x_k"}, WEIGHT_BROADCAST},
    {offsetof(ChannelMix, up), ROLE_MATRIX, DIM_FFN, DIM_WIDTH,
     {"ffn.key.weight", "channel_mix_key.weight", "ffn.key.weight"}},
    {offsetof(ChannelMix, down), ROLE_MATRIX, DIM_WIDTH, DIM_FFN,
     {"ffn.value.weight", "channel_mix_value.weight", "ffn.value.weight"}},
};
/* clang-format on */

const Block rwkv7_time_mix = {sizeof(TimeMix), TABLE(time_weights), TABLE(time_fusions), time_mix};
static const Block channel_block = {sizeof(ChannelMix), TABLE(channel_weights),
                                    .record = channel_mix};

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
    {"Hugging Face (2026)", "rwkv7.blocks.0.att.k_k", NAMING_BLINKDL, .transposes_low_rank = true,
     .renames = {{"emb.", "rwkv7.emb."}, {"blocks.", "rwkv7.blocks."}, {"ln_out", "rwkv7.ln_out"}}},
    {"web-rwkv", "blocks.0.att.k_k", NAMING_BLINKDL, .confirm = is_web_rwkv},
    {"BlinkDL", "blocks.0.att.k_k", NAMING_BLINKDL, .transposes_low_rank = true},
    {"fla", "model.layers.0.attn.k_k", NAMING_HF},
    {"GGUF", "blk.0.time_mix_k_k.weight", NAMING_GGUF},
    {"Hugging Face (2025)", "model.blocks.0.attention.k_k", NAMING_BLINKDL,
     .transposes_low_rank = true,
     .renames = {{"emb.", "model.embeddings."},
                 {"blocks.0.ln0", "model.pre_ln"},
                 {"blocks.", "model.blocks."},
                 {".att.", ".attention."},
                 {".ffn.", ".feed_forward."},
                 {"ln_out", "model.ln_out"}}},
};

gander_status rwkv7_configure_time_mix(Network *n, gander_error *err)
{
    TRY(setting_shown(n, "attention.decay_lora_rank", "decay_low_rank_dim", DIM_DECAY_RANK, 64,
                      err));
    TRY(setting_shown(n, "attention.iclr_lora_rank", "a_low_rank_dim", DIM_RATE_RANK, 64, err));
    TRY(setting_shown(n, "attention.value_residual_mix_lora_rank", "v_low_rank_dim", DIM_VALUE_RANK,
                      32, err));
    note_size(n, "attention.gate_lora_rank", 0);
    if (n->features & HAS_GATE)
        TRY(setting_shown(n, "attention.gate_lora_rank", "gate_low_rank_dim", DIM_GATE_RANK, 128,
                          err));
    return rwkv_configure_heads(n, LAYER_TENSOR(n, 0, "attn.r_k", NULL, "att.r_k"), err);
}

static gander_status configure(Network *n, gander_error *err)
{
    TRY(require_text(n, "hidden_act", "sqrelu", err));
    TRY(require_flag(n, "norm_first", true, err));
    TRY(require_flag(n, "norm_bias", true, err));
    TRY(require_absent(n, NULL, "attn.layers", "some layers attention", err));
    n->features |= HAS_GATE | HAS_GROUP_NORM;
    TRY(rwkv_frame(n, &rwkv7_time_mix, &channel_block, err));
    TRY(setting_shown(n, "feed_forward_length", "intermediate_size", DIM_FFN,
                      4 * n->dims[DIM_WIDTH], err));
    TRY(rwkv7_configure_time_mix(n, err));
    /* The authors' code and llama.cpp fix this one; the Hugging Face ports scale it by the head. */
    if (!is_gguf(n) && !checkpoint_tensor(n->checkpoint, "emb.weight"))
        n->group_epsilon = (float)n->dims[DIM_HEAD_SIZE] * n->epsilon;
    return setting_positive(n, "attention.group_norm_epsilon", NULL, &n->group_epsilon, err);
}

const Architecture rwkv7_architecture = {
    "rwkv7",
    {{"rwkv7"}},
    TABLE(layouts),
    configure,
    rwkv_complete,
    "{'architectures': ['Rwkv7ForCausalLM'], 'num_hidden_layers': 2, 'hidden_size': 256,"
    "'intermediate_size': 512, 'head_dim': 64, 'num_heads': 4, 'decay_low_rank_dim': 32,"
    "'a_low_rank_dim': 32, 'v_low_rank_dim': 32, 'gate_low_rank_dim': 64, 'norm_eps': 1e-5,"
    "'vocab_size': 320}",
    RWKV_SAMPLING,
    .ends_at_zero = true,
};
