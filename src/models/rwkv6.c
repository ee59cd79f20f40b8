/* RWKV-6 "Finch": each head keeps a matrix that decays by channel, at a rate that depends on the
 * token, as the token shift does too. (Peng et al., 2024, arXiv:2404.05892.) */
#include "models/binding.h"
#include "models/blocks/frame.h"
#include "models/blocks/rwkv.h"
#include "models/settings.h"

#include <math.h>

enum { MIX_W, MIX_K, MIX_V, MIX_R, MIX_G, MIX_COUNT };

typedef struct TimeMix {
    const Weight *first_mix, *r, *k, *v, *g, *o, *bonus, *rescale;
    LowRank mix[MIX_COUNT], decay;
    Norm group_norm;
} TimeMix;

static Value time_mix(Plan *p, Scope *s, const void *weights, Value x)
{
    const TimeMix *w = weights;
    size_t heads = s->dims[DIM_HEADS];
    Value shifted[2], mixed[MIX_COUNT];
    op_shift_mix(p, "time_shift", x, (const Weight *const[]){w->first_mix, NULL}, 2, shifted);
    Value probe = shifted[0], previous = shifted[1];
    for (size_t i = 0; i < MIX_COUNT; i++)
        mixed[i] = op_lerp(p, x, previous, low_rank(p, w->mix[i], probe, ACT_TANH, ACT_NONE));

    Recurrence in = {0};
    in.r = tap(p, "attn.r_proj.hook_out", op_matmul(p, w->r, mixed[MIX_R]));
    in.k = tap(p, "attn.k_proj.hook_out", op_matmul(p, w->k, mixed[MIX_K]));
    in.v = tap(p, "attn.v_proj.hook_out", op_matmul(p, w->v, mixed[MIX_V]));
    in.log_decay = low_rank(p, w->decay, mixed[MIX_W], ACT_TANH, ACT_NEGATIVE_EXP);
    tap_recurrence(p, &in, heads);
    Value y = op_wkv6(p, &in, heads);

    y = op_add(
        p, y, tap_heads(p, "linear_attn.hook_bonus", op_wkv_bonus(p, &in, w->bonus, heads), heads));
    y = op_layer_norm(p, y, w->group_norm, heads, s->network->group_epsilon);
    Value gate = op_activate(p, ACT_SILU, op_matmul(p, w->g, mixed[MIX_G]));
    y = op_multiply(p, y, tap_heads(p, "linear_attn.hook_gate", gate, heads));
    tap_results(p, "linear_attn.hook_result", w->o, w->rescale, y, heads, heads);
    return op_scale(p, op_matmul(p, w->o, y), w->rescale);
}

typedef struct ChannelMix {
    const Weight *mix[2], *up, *down, *gate, *rescale;
} ChannelMix;

static Value channel_mix(Plan *p, Scope *s, const void *weights, Value x)
{
    (void)s;
    const ChannelMix *w = weights;
    Value mixed[2];
    op_shift_mix(p, "channel_shift", x, w->mix, 2, mixed);
    Value gate = op_activate(p, ACT_SIGMOID, op_matmul(p, w->gate, mixed[1]));
    Value y = op_multiply(p, gate, squared_relu_network(p, w->up, w->down, mixed[0]));
    return op_scale(p, y, w->rescale);
}

/* clang-format off */
#define NAMES(gguf, blinkdl) {NULL, gguf ".weight", blinkdl}
#define VECTOR(field, gguf, blinkdl, flags) \
    {FIELD(field), ROLE_VECTOR, DIM_WIDTH, DIM_ONE, NAMES(gguf, blinkdl), flags}
#define MATRIX(field, rows, columns, gguf, blinkdl) \
    {FIELD(field), ROLE_MATRIX, rows, columns, NAMES(gguf, blinkdl ".weight")}
#define SQUARE(field, name) MATRIX(field, DIM_WIDTH, DIM_WIDTH, "time_mix_" name, "att." name)
#define MIX(index, c) \
    {FIELD(mix[index].down), ROLE_LOW_RANK, DIM_MIX_RANK, DIM_WIDTH}, \
    {FIELD(mix[index].up), ROLE_LOW_RANK, DIM_WIDTH, DIM_MIX_RANK}, \
    VECTOR(mix[index].bias, "time_mix_lerp_" c, "att.time_maa_" c, WEIGHT_BROADCAST)
#define MIXES(part) \
    PARTS(FIELD(mix[MIX_W].part), FIELD(mix[MIX_K].part), FIELD(mix[MIX_V].part), \
          FIELD(mix[MIX_R].part), FIELD(mix[MIX_G].part))

#define FIELD(name) offsetof(TimeMix, name)
static const WeightSpec time_weights[] = {
    VECTOR(first_mix, "time_mix_lerp_x", "att.time_maa_x", WEIGHT_BROADCAST),
    MIX(MIX_W, "w"), MIX(MIX_K, "k"), MIX(MIX_V, "v"), MIX(MIX_R, "r"), MIX(MIX_G, "g"),
    SQUARE(r, "receptance"), SQUARE(k, "key"), SQUARE(v, "value"), SQUARE(g, "gate"),
    {FIELD(decay.down), ROLE_LOW_RANK, DIM_DECAY_RANK, DIM_WIDTH,
     NAMES("time_mix_decay_w1", "att.time_decay_w1")},
    {FIELD(decay.up), ROLE_LOW_RANK, DIM_WIDTH, DIM_DECAY_RANK,
     NAMES("time_mix_decay_w2", "att.time_decay_w2")},
    VECTOR(decay.bias, "time_mix_decay", "att.time_decay", WEIGHT_BROADCAST),
    VECTOR(bonus, "time_mix_first", "att.time_faaaa", WEIGHT_BY_HEAD),
    VECTOR(group_norm.gain, "time_mix_ln", "att.ln_x.weight", WEIGHT_GAIN),
    {FIELD(group_norm.bias), ROLE_VECTOR, DIM_WIDTH, DIM_ONE,
     {NULL, "time_mix_ln.bias", "att.ln_x.bias"}},
    SQUARE(o, "output"),
};

static const Fusion time_fusions[] = {
    {NAMES("time_mix_w1", "att.time_maa_w1"), MIXES(down)},
    {NAMES("time_mix_w2", "att.time_maa_w2"), MIXES(up), .stacked = true},
    {NAMES("time_mix_lerp_fused", NULL), MIXES(bias), .stacked = true, .preferred = true},
};
#undef FIELD

#define FIELD(name) offsetof(ChannelMix, name)
static const WeightSpec channel_weights[] = {
    VECTOR(mix[0], "channel_mix_lerp_k", "ffn.time_maa_k", WEIGHT_BROADCAST),
    VECTOR(mix[1], "channel_mix_lerp_r", "ffn.time_maa_r", WEIGHT_BROADCAST),
    MATRIX(gate, DIM_WIDTH, DIM_WIDTH, "channel_mix_receptance", "ffn.receptance"),
    MATRIX(up, DIM_FFN, DIM_WIDTH, "channel_mix_key", "ffn.key"),
    MATRIX(down, DIM_WIDTH, DIM_FFN, "channel_mix_value", "ffn.value"),
};
/* clang-format on */

static const Block time_block = {sizeof(TimeMix), TABLE(time_weights), TABLE(time_fusions),
                                 time_mix};
static const Block channel_block = {sizeof(ChannelMix), TABLE(channel_weights),
                                    .record = channel_mix};

static const Layout layouts[] = {
    {"Hugging Face", "rwkv.blocks.0.attention.time_maa_x", NAMING_BLINKDL,
     .transposes_low_rank = true,
     .renames = {{"emb.", "rwkv.embeddings."},
                 {"ln0", "pre_ln"},
                 {"blocks.", "rwkv.blocks."},
                 {".att.", ".attention."},
                 {".ffn.", ".feed_forward."},
                 {"ln_out", "rwkv.ln_out"}}},
    {"BlinkDL", "blocks.0.att.time_maa_x", NAMING_BLINKDL, .transposes_low_rank = true},
    {"web-rwkv", "blocks.0.att.time_mix_x", NAMING_BLINKDL,
     .renames = {{"time_maa", "time_mix"}, {"time_faaaa", "time_first"}}},
    {"GGUF", "blk.0.time_mix_lerp_x.weight", NAMING_GGUF},
};

static gander_status configure(Network *n, gander_error *err)
{
    TRY(rwkv_frame(n, &time_block, &channel_block, err));
    size_t width = n->dims[DIM_WIDTH], rank = width == 4096 ? 64 : 32; /* As the authors choose. */
    TRY(setting_shown(n, "feed_forward_length", "intermediate_size", DIM_FFN, width * 7 / 64 * 32,
                      err));
    TRY(setting_shown(n, "time_mix_extra_dim", NULL, DIM_MIX_RANK, rank, err));
    TRY(setting_shown(n, "time_decay_extra_dim", NULL, DIM_DECAY_RANK, 2 * rank, err));
    TRY(rwkv_configure_heads(n, LAYER_TENSOR(n, 0, NULL, NULL, "att.time_faaaa"), err));
    return setting_positive(n, "attention.group_norm_epsilon", NULL, &n->group_epsilon, err);
}

/* A GGUF halves what layers add, after every few, so that F16 can hold the residual stream.
 * Doubling it back is exact. */
static gander_status complete(Network *n, gander_error *err)
{
    size_t every = 0;
    TRY(setting_size(n, "rescale_every_n_layers", NULL, &every, err));
    for (size_t i = every; every && i < n->n_layers; i++) {
        TimeMix *time = n->layers[i].mixer.weights;
        ChannelMix *channel = n->layers[i].feed_forward.weights;
        if (!bind_computed(n, n->dims[DIM_WIDTH], ldexpf(1, (int)(i / every)), &time->rescale))
            return FAIL_MEMORY(err);
        channel->rescale = time->rescale;
    }
    return rwkv_complete(n, err);
}

const Architecture rwkv6_architecture = {
    "rwkv6",
    {{"rwkv6"}},
    TABLE(layouts),
    configure,
    complete,
    "{'architectures': ['Rwkv6ForCausalLM'], 'num_hidden_layers': 2, 'hidden_size': 256,"
    "'attention_hidden_size': 256, 'intermediate_size': 512, 'head_size': 64,"
    "'head_size_divisor': 8, 'layer_norm_epsilon': 1e-5, 'vocab_size': 320}",
    RWKV_SAMPLING,
    .ends_at_zero = true,
};
