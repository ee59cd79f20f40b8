/* RWKV-6 "Finch": each head keeps a matrix that decays by channel, at a rate that depends on the
 * token, as the token shift does too. (Peng et al., 2024, arXiv:2404.05892.) */
#include "models/blocks/rwkv.h"
#include "models/loading/binding.h"
#include "models/loading/settings.h"

#include <math.h>

enum { MIX_W, MIX_K, MIX_V, MIX_R, MIX_G, MIX_COUNT };

typedef struct TimeMix {
    size_t width, mix_rank, decay_rank;
    RwkvHeads heads;
    const Weight *first_mix, *r, *k, *v, *g, *o, *bonus, *rescale;
    LowRank mix[MIX_COUNT], decay;
    Norm group_norm;
} TimeMix;

typedef struct ChannelMix {
    size_t width, hidden;
    const Weight *mix[2], *up, *down, *gate, *rescale;
} ChannelMix;

typedef struct Layer {
    Norms norms;
    TimeMix time;
    ChannelMix channel;
} Layer;

typedef struct Rwkv6 {
    FirstNorm first;
    Layer layers[];
} Rwkv6;

static Value time_mix(Plan *p, const TimeMix *w, Value x)
{
    size_t heads = w->width / w->heads.size;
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
    Value y = op_recurrence(p, RULE_WKV6, &in, heads, heads);

    y = op_add(
        p, y, tap_heads(p, "linear_attn.hook_bonus", op_wkv_bonus(p, &in, w->bonus, heads), heads));
    y = op_layer_norm(p, y, w->group_norm, heads, w->heads.epsilon);
    Value gate = op_activate(p, ACT_SILU, op_matmul(p, w->g, mixed[MIX_G]));
    y = op_multiply(p, y, tap_heads(p, "linear_attn.hook_gate", gate, heads));
    tap_results(p, "linear_attn.hook_result", w->o, w->rescale, y, heads, heads);
    return op_scale(p, op_matmul(p, w->o, y), w->rescale);
}

static Value channel_mix(Plan *p, const ChannelMix *w, Value x)
{
    Value mixed[2];
    op_shift_mix(p, "channel_shift", x, w->mix, 2, mixed);
    Value gate = op_activate(p, ACT_SIGMOID, op_matmul(p, w->gate, mixed[1]));
    Value y = op_multiply(p, gate, squared_relu_network(p, w->up, w->down, mixed[0]));
    return op_scale(p, y, w->rescale);
}

static Value forward(Plan *p, const Network *n)
{
    const Rwkv6 *m = n->model;
    Value x = tap(p, "hook_embed", op_embed(p, n->embedding));
    x = normalize(p, m->first.norm, n->epsilon, x);
    for (p->layer = 0; p->layer < n->n_layers; p->layer++) {
        const Layer *w = &m->layers[p->layer];
        x = tap(p, "hook_resid_pre", x);
        x = add_mixer(p, x, time_mix(p, &w->time, mixer_norm(p, &w->norms, x)));
        x = add_feed_forward(p, x, channel_mix(p, &w->channel, feed_forward_norm(p, &w->norms, x)));
    }
    return tap(p, "hook_unembed", op_matmul(p, n->head, final_norm(p, n, x)));
}

/* clang-format off */
#define NAMES(gguf, blinkdl) {NULL, gguf ".weight", blinkdl}
#define WIDE(field, gguf, blinkdl, flags) VECTOR(field, width, NAMES(gguf, blinkdl), flags)
#define PROJECTION(field, rows, columns, gguf, blinkdl) \
    MATRIX(field, ROLE_MATRIX, rows, columns, NAMES(gguf, blinkdl ".weight"))
#define SQUARE(field, name) PROJECTION(field, width, width, "time_mix_" name, "att." name)
#define MIX(index, c) \
    MATRIX(mix[index].down, ROLE_LOW_RANK, mix_rank, width, {0}), \
    MATRIX(mix[index].up, ROLE_LOW_RANK, width, mix_rank, {0}), \
    WIDE(mix[index].bias, "time_mix_lerp_" c, "att.time_maa_" c, WEIGHT_BROADCAST)
#define MIXES(part) \
    PARTS(FIELD(mix[MIX_W].part), FIELD(mix[MIX_K].part), FIELD(mix[MIX_V].part), \
          FIELD(mix[MIX_R].part), FIELD(mix[MIX_G].part))

#define SELF TimeMix
static const WeightSpec time_rows[] = {
    WIDE(first_mix, "time_mix_lerp_x", "att.time_maa_x", WEIGHT_BROADCAST),
    MIX(MIX_W, "w"), MIX(MIX_K, "k"), MIX(MIX_V, "v"), MIX(MIX_R, "r"), MIX(MIX_G, "g"),
    SQUARE(r, "receptance"), SQUARE(k, "key"), SQUARE(v, "value"), SQUARE(g, "gate"),
    MATRIX(decay.down, ROLE_LOW_RANK, decay_rank, width,
           NAMES("time_mix_decay_w1", "att.time_decay_w1")),
    MATRIX(decay.up, ROLE_LOW_RANK, width, decay_rank,
           NAMES("time_mix_decay_w2", "att.time_decay_w2")),
    WIDE(decay.bias, "time_mix_decay", "att.time_decay", WEIGHT_BROADCAST),
    WIDE(bonus, "time_mix_first", "att.time_faaaa", WEIGHT_BY_HEAD),
    WIDE(group_norm.gain, "time_mix_ln", "att.ln_x.weight", WEIGHT_GAIN),
    VECTOR(group_norm.bias, width, {NULL, "time_mix_ln.bias", "att.ln_x.bias"}),
    SQUARE(o, "output"),
};

static const Fusion time_fusions[] = {
    {NAMES("time_mix_w1", "att.time_maa_w1"), MIXES(down)},
    {NAMES("time_mix_w2", "att.time_maa_w2"), MIXES(up), .stacked = true},
    {NAMES("time_mix_lerp_fused", NULL), MIXES(bias), .stacked = true, .preferred = true},
};

static const WeightTable time_weights = {TABLE(time_rows), TABLE(time_fusions), SIZE(heads.size)};
#undef SELF

#define SELF ChannelMix
static const WeightSpec channel_rows[] = {
    WIDE(mix[0], "channel_mix_lerp_k", "ffn.time_maa_k", WEIGHT_BROADCAST),
    WIDE(mix[1], "channel_mix_lerp_r", "ffn.time_maa_r", WEIGHT_BROADCAST),
    PROJECTION(gate, width, width, "channel_mix_receptance", "ffn.receptance"),
    PROJECTION(up, hidden, width, "channel_mix_key", "ffn.key"),
    PROJECTION(down, width, hidden, "channel_mix_value", "ffn.value"),
};
/* clang-format on */

static const WeightTable channel_weights = {TABLE(channel_rows)};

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
    {"GGUF", "blk.0.time_mix_lerp_x.weight", NAMING_GGUF, .repeats_tied_head = true},
};

static gander_status configure(Network *n, Layer *each, gander_error *err)
{
    TimeMix *time = &each->time;
    TRY(rwkv_configure(n, &each->norms, err));
    time->width = each->channel.width = n->width;
    learn_sizes(n, &time_weights, time, 0);
    learn_sizes(n, &channel_weights, &each->channel, 0);
    size_t rank = n->width == 4096 ? 64 : 32; /* As the authors choose. */
    TRY(learned_size(n, "feed_forward_length", "intermediate_size", &each->channel.hidden,
                     n->width * 7 / 64 * 32, err));
    TRY(learned_size(n, "time_mix_extra_dim", NULL, &time->mix_rank, rank, err));
    TRY(learned_size(n, "time_decay_extra_dim", NULL, &time->decay_rank, 2 * rank, err));
    TRY(rwkv_configure_heads(n, &time->heads, LAYER_TENSOR(n, 0, NULL, NULL, "att.time_faaaa"),
                             err));
    return setting_positive(n, "attention.group_norm_epsilon", NULL, &time->heads.epsilon, err);
}

static gander_status load(Network *n, gander_error *err)
{
    Layer each = {0};
    size_t every = 0;
    TRY(configure(n, &each, err));
    TRY(setting_size(n, "rescale_every_n_layers", NULL, &every, err));
    Rwkv6 *m;
    if (!NEW_MODEL(n, m))
        return FAIL_MEMORY(err);
    TRY(rwkv_bind_ends(n, &m->first, err));
    for (size_t i = 0; i < n->n_layers; i++) {
        Layer *w = &m->layers[i];
        *w = each;
        TRY(bind_block(n, &layer_norms, &w->norms, i, err));
        TRY(bind_block(n, &time_weights, &w->time, i, err));
        TRY(bind_block(n, &channel_weights, &w->channel, i, err));
        /* A GGUF halves what layers add, after every few, so that F16 can hold the residual
         * stream. Doubling it back is exact. */
        if (every && i >= every &&
            !bind_computed(n, n->width, ldexpf(1, (int)(i / every)), &w->time.rescale))
            return FAIL_MEMORY(err);
        w->channel.rescale = w->time.rescale;
    }
    return rwkv_check_heads(n, &each.time.heads, err);
}

const Architecture rwkv6_architecture = {
    "rwkv6",
    {{"rwkv6"}},
    TABLE(layouts),
    load,
    forward,
    "{'architectures': ['Rwkv6ForCausalLM'], 'num_hidden_layers': 2, 'hidden_size': 256,"
    "'attention_hidden_size': 256, 'intermediate_size': 512, 'head_size': 64,"
    "'head_size_divisor': 8, 'layer_norm_epsilon': 1e-5, 'vocab_size': 320}",
    RWKV_SAMPLING,
    .ends_at_zero = true,
};
