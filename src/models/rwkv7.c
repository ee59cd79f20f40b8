/* RWKV-7 "Goose": each head keeps a matrix that decays, is erased at one key and written at
 * another. (Peng et al., 2025, arXiv:2503.14456.) ARWKV, at the end, borrows its time mix. */
#include "models/blocks/rwkv.h"
#include "models/loading/binding.h"
#include "models/loading/settings.h"

#include <string.h>

enum { MIX_R, MIX_W, MIX_K, MIX_V, MIX_A, MIX_G, MIX_COUNT };

typedef struct TimeMix {
    size_t width, decay_rank, rate_rank, value_rank, gate_rank;
    RwkvHeads heads;
    Presence gated, normed; /* ARWKV may lack the gate and the group norm. */
    const Weight *mix[MIX_COUNT], *r, *k, *v, *o, *k_k, *k_a, *r_k;
    LowRank decay, rate, value, gate;
    Norm group_norm;
} TimeMix;

typedef struct ChannelMix {
    size_t width, hidden;
    const Weight *mix, *up, *down;
} ChannelMix;

typedef struct Layer {
    Norms norms;
    TimeMix time;
    ChannelMix channel;
} Layer;

typedef struct Rwkv7 {
    FirstNorm first;
    Layer layers[];
} Rwkv7;

/* Layer 0 sets *first_v to its value, towards which every later layer moves its own. */
static Value time_mix(Plan *p, const TimeMix *w, Value x, Value *first_v)
{
    size_t heads = w->width / w->heads.size;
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
        *first_v = in.v;
    else
        in.v =
            op_lerp(p, in.v, *first_v, low_rank(p, w->value, mixed[MIX_V], ACT_NONE, ACT_SIGMOID));
    op_rwkv7_keys(p, &in, w->k_k, w->k_a, heads);

    tap_recurrence(p, &in, heads);
    in.erase_key = tap_heads(p, "linear_attn.hook_kk", in.erase_key, heads);
    Value y = op_recurrence(p, RULE_WKV7, &in, heads, heads);

    if (w->group_norm.gain)
        y = op_layer_norm(p, y, w->group_norm, heads, w->heads.epsilon);
    y = op_add(p, y,
               tap_heads(p, "linear_attn.hook_bonus", op_wkv_bonus(p, &in, w->r_k, heads), heads));
    if (w->gate.up) {
        Value gate = low_rank(p, w->gate, mixed[MIX_G], ACT_SIGMOID, ACT_NONE);
        y = op_multiply(p, y, tap_heads(p, "linear_attn.hook_gate", gate, heads));
    }
    tap_results(p, "linear_attn.hook_result", w->o, NULL, y, heads, heads);
    return op_matmul(p, w->o, y);
}

static Value channel_mix(Plan *p, const ChannelMix *w, Value x)
{
    Value mixed;
    op_shift_mix(p, "channel_shift", x, &w->mix, 1, &mixed);
    return squared_relu_network(p, w->up, w->down, mixed);
}

static Value forward(Plan *p, const Network *n)
{
    const Rwkv7 *m = n->model;
    Value x = tap(p, "hook_embed", op_embed(p, n->embedding)), first_v = NO_VALUE;
    x = normalize(p, m->first.norm, n->epsilon, x);
    for (p->layer = 0; p->layer < n->n_layers; p->layer++) {
        const Layer *w = &m->layers[p->layer];
        x = tap(p, "hook_resid_pre", x);
        x = add_mixer(p, x, time_mix(p, &w->time, mixer_norm(p, &w->norms, x), &first_v));
        x = add_feed_forward(p, x, channel_mix(p, &w->channel, feed_forward_norm(p, &w->norms, x)));
    }
    return tap(p, "hook_unembed", op_matmul(p, n->head, final_norm(p, n, x)));
}

/* Hugging Face's names here are those of flash-linear-attention (fla). */
/* clang-format off */
#define SELF TimeMix
#define NAMES(fla, gguf, blinkdl) {"attn." fla, "time_mix_" gguf, "att." blinkdl}
#define MIX(index, c, when) \
    VECTOR(mix[index], width, {"attn.x_" c, NULL, "att.x_" c}, WEIGHT_BROADCAST, when)
#define SQUARE(c, name) \
    MATRIX(c, ROLE_MATRIX, width, width, NAMES(#c "_proj.weight", name ".weight", name ".weight"))
/* NOLINTBEGIN(bugprone-macro-parentheses): a member's name takes none. */
#define PAIR(field, rank, c, flags, when) \
    MATRIX(field.down, ROLE_LOW_RANK, rank, width, \
           NAMES(c "_lora.lora.0.weight", c "1.weight", c "1"), flags, when), \
    MATRIX(field.up, ROLE_LOW_RANK, width, rank, \
           NAMES(c "_lora.lora.2.weight", c "2.weight", c "2"), flags, when)
#define BIASED_PAIR(field, rank, c, flags) \
    PAIR(field, rank, c, flags, ALWAYS), \
    VECTOR(field.bias, width, NAMES(c "_lora.lora.2.bias", c "0.weight", c "0"), \
           (flags) | WEIGHT_BROADCAST)
/* NOLINTEND(bugprone-macro-parentheses) */

static const WeightSpec time_rows[] = {
    MIX(MIX_R, "r", ALWAYS), MIX(MIX_W, "w", ALWAYS), MIX(MIX_K, "k", ALWAYS),
    MIX(MIX_V, "v", ALWAYS), MIX(MIX_A, "a", ALWAYS), MIX(MIX_G, "g", WHEN(gated)),
    SQUARE(r, "receptance"), SQUARE(k, "key"), SQUARE(v, "value"),
    BIASED_PAIR(decay, decay_rank, "w", 0),
    BIASED_PAIR(rate, rate_rank, "a", 0),
    BIASED_PAIR(value, value_rank, "v", WEIGHT_DEAD_IN_FIRST_LAYER),
    PAIR(gate, gate_rank, "g", 0, WHEN(gated)),
    VECTOR(k_k, width, NAMES("k_k", "k_k.weight", "k_k"), WEIGHT_GAIN | WEIGHT_BROADCAST),
    VECTOR(k_a, width, NAMES("k_a", "k_a.weight", "k_a"), WEIGHT_GAIN | WEIGHT_BROADCAST),
    VECTOR(r_k, width, NAMES("r_k", "r_k.weight", "r_k"), WEIGHT_BY_HEAD | WEIGHT_FLAT_IN_GGUF),
    VECTOR(group_norm.gain, width, NAMES("g_norm.weight", "ln.weight", "ln_x.weight"), WEIGHT_GAIN,
           WHEN(normed)),
    VECTOR(group_norm.bias, width, NAMES("g_norm.bias", "ln.bias", "ln_x.bias"), 0, WHEN(normed)),
    SQUARE(o, "output"),
};

static const Fusion time_fusions[] = {
    {NAMES("x_x", "lerp_fused.weight", "x_x"),
     PARTS(FIELD(mix[MIX_R]), FIELD(mix[MIX_W]), FIELD(mix[MIX_K]), FIELD(mix[MIX_V]),
           FIELD(mix[MIX_A]), FIELD(mix[MIX_G])), .stacked = true},
};

/* llama.cpp wants the first layer's value pair with the rank of the learning rate. */
static const WeightTable time_weights = {TABLE(time_rows), TABLE(time_fusions), SIZE(heads.size),
                                         .dead_size = {SIZE(value_rank), SIZE(rate_rank)}};
#undef SELF

#define SELF ChannelMix
static const WeightSpec channel_rows[] = {
    VECTOR(mix, width, {"ffn.x_k", "channel_mix_lerp_k.weight", "ffn.x_k"}, WEIGHT_BROADCAST),
    MATRIX(up, ROLE_MATRIX, hidden, width,
           {"ffn.key.weight", "channel_mix_key.weight", "ffn.key.weight"}),
    MATRIX(down, ROLE_MATRIX, width, hidden,
           {"ffn.value.weight", "channel_mix_value.weight", "ffn.value.weight"}),
};
/* clang-format on */

static const WeightTable channel_weights = {TABLE(channel_rows)};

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
    {"GGUF", "blk.0.time_mix_k_k.weight", NAMING_GGUF, .repeats_tied_head = true},
    {"Hugging Face (2025)", "model.blocks.0.attention.k_k", NAMING_BLINKDL,
     .transposes_low_rank = true,
     .renames = {{"emb.", "model.embeddings."},
                 {"blocks.0.ln0", "model.pre_ln"},
                 {"blocks.", "model.blocks."},
                 {".att.", ".attention."},
                 {".ffn.", ".feed_forward."},
                 {"ln_out", "model.ln_out"}}},
};

static gander_status configure_time_mix(Network *n, TimeMix *w, gander_error *err)
{
    w->width = n->width;
    for (size_t i = 0; i < min_size(n->n_layers, 2); i++) /* Layer 0 has no value pair. */
        learn_sizes(n, &time_weights, w, i);
    TRY(learned_size(n, "attention.decay_lora_rank", "decay_low_rank_dim", &w->decay_rank, 64,
                     err));
    TRY(learned_size(n, "attention.iclr_lora_rank", "a_low_rank_dim", &w->rate_rank, 64, err));
    TRY(learned_size(n, "attention.value_residual_mix_lora_rank", "v_low_rank_dim", &w->value_rank,
                     32, err));
    note_size(n, "attention.gate_lora_rank", 0);
    if (w->gated)
        TRY(learned_size(n, "attention.gate_lora_rank", "gate_low_rank_dim", &w->gate_rank, 128,
                         err));
    return rwkv_configure_heads(n, &w->heads, LAYER_TENSOR(n, 0, "attn.r_k", NULL, "att.r_k"), err);
}

static gander_status configure(Network *n, Layer *each, gander_error *err)
{
    TRY(require_text(n, "hidden_act", "sqrelu", err));
    TRY(require_flag(n, "norm_first", true, err));
    TRY(require_flag(n, "norm_bias", true, err));
    TRY(require_absent(n, NULL, "attn.layers", "some layers attention", err));
    TRY(rwkv_configure(n, &each->norms, err));
    each->channel.width = n->width;
    learn_sizes(n, &channel_weights, &each->channel, 0);
    TRY(learned_size(n, "feed_forward_length", "intermediate_size", &each->channel.hidden,
                     4 * n->width, err));
    TRY(configure_time_mix(n, &each->time, err));
    RwkvHeads *heads = &each->time.heads;
    /* The authors' code and llama.cpp fix this one; the Hugging Face ports scale it by the head. */
    if (!is_gguf(n) && !checkpoint_tensor(n->checkpoint, "emb.weight"))
        heads->epsilon = (float)heads->size * n->epsilon;
    return setting_positive(n, "attention.group_norm_epsilon", NULL, &heads->epsilon, err);
}

static gander_status load(Network *n, gander_error *err)
{
    Layer each = {.time = {.gated = PRESENT, .normed = PRESENT}};
    TRY(configure(n, &each, err));
    Rwkv7 *m;
    if (!NEW_MODEL(n, m))
        return FAIL_MEMORY(err);
    TRY(rwkv_bind_ends(n, &m->first, err));
    for (size_t i = 0; i < n->n_layers; i++) {
        Layer *w = &m->layers[i];
        *w = each;
        TRY(bind_block(n, &layer_norms, &w->norms, i, err));
        TRY(bind_block(n, &time_weights, &w->time, i, err));
        TRY(bind_block(n, &channel_weights, &w->channel, i, err));
    }
    return rwkv_check_heads(n, &each.time.heads, err);
}

const Architecture rwkv7_architecture = {
    "rwkv7",
    {{"rwkv7"}},
    TABLE(layouts),
    load,
    forward,
    "{'architectures': ['Rwkv7ForCausalLM'], 'num_hidden_layers': 2, 'hidden_size': 256,"
    "'intermediate_size': 512, 'head_dim': 64, 'num_heads': 4, 'decay_low_rank_dim': 32,"
    "'a_low_rank_dim': 32, 'v_low_rank_dim': 32, 'gate_low_rank_dim': 64, 'norm_eps': 1e-5,"
    "'vocab_size': 320}",
    RWKV_SAMPLING,
    .ends_at_zero = true,
};

/* ARWKV is Qwen2.5 with the time mix for its attention. (Lin et al., 2025, arXiv:2501.15570.) */
typedef struct ArwkvLayer {
    Norms norms;
    TimeMix time;
    Dense dense;
} ArwkvLayer;

static Value forward_arwkv(Plan *p, const Network *n)
{
    const ArwkvLayer *layers = n->model;
    Value x = tap(p, "hook_embed", op_embed(p, n->embedding)), first_v = NO_VALUE;
    for (p->layer = 0; p->layer < n->n_layers; p->layer++) {
        const ArwkvLayer *w = &layers[p->layer];
        x = tap(p, "hook_resid_pre", x);
        x = add_mixer(p, x, time_mix(p, &w->time, mixer_norm(p, &w->norms, x), &first_v));
        x = add_feed_forward(p, x, dense(p, &w->dense, feed_forward_norm(p, &w->norms, x)));
    }
    return tap(p, "hook_unembed", op_matmul(p, n->head, final_norm(p, n, x)));
}

static gander_status require_all_recurrent(const Network *n, gander_error *err)
{
    const Setting *layers = find_setting(n, NULL, "wkv_layers");
    bool all = !layers || (layers->kind == SETTING_STRING && strcmp(layers->string, "full") == 0);
    size_t listed = 0;
    while (!all && setting_lists(layers, listed))
        listed++;
    if (!all && listed < n->n_layers)
        return FAIL(
            err, GANDER_ERROR_UNSUPPORTED,
            "setting wkv_layers leaves some layers attention; gander runs arwkv7 only without");
    return GANDER_OK;
}

static gander_status configure_arwkv(Network *n, ArwkvLayer *each, gander_error *err)
{
    TRY(require_size(n, "wkv_version", 7, err));
    TRY(require_flag(n, "wkv_use_vfirst", true, err));
    TRY(transformer_configure(n, &each->norms, &each->dense, err));
    TRY(require_all_recurrent(n, err));
    bool gate = LAYER_TENSOR(n, 0, NULL, "time_mix_g1.weight", "att.g1");
    bool group_norm = LAYER_TENSOR(n, 0, NULL, "time_mix_ln.weight", "att.ln_x.weight");
    TRY(setting_flag(n, NULL, "wkv_has_gate", &gate, err));
    TRY(setting_flag(n, NULL, "wkv_has_group_norm", &group_norm, err));
    each->time = (TimeMix){.gated = gate, .normed = group_norm};
    note_size(n, "token_shift_count", 1);
    TRY(configure_time_mix(n, &each->time, err));
    return setting_positive(n, "attention.group_norm_epsilon", NULL, &each->time.heads.epsilon,
                            err);
}

static gander_status load_arwkv(Network *n, gander_error *err)
{
    ArwkvLayer each = {0};
    TRY(configure_arwkv(n, &each, err));
    ArwkvLayer *layers = n->model = arena_alloc(&n->arena, n->n_layers, sizeof *layers);
    if (!layers)
        return FAIL_MEMORY(err);
    TRY(bind_block(n, &transformer_ends, n, NO_LAYER, err));
    for (size_t i = 0; i < n->n_layers; i++) {
        layers[i] = each;
        TRY(bind_block(n, &rms_norms, &layers[i].norms, i, err));
        TRY(bind_block(n, &time_weights, &layers[i].time, i, err));
        TRY(bind_block(n, &dense_weights, &layers[i].dense, i, err));
    }
    return rwkv_check_heads(n, &each.time.heads, err);
}

static const Layout arwkv_layouts[] = {
    {"Hugging Face", "model.layers.0.input_layernorm.weight", NAMING_BLINKDL,
     .renames = {{"blocks.#.att.", "model.layers.#.self_attn.time_mixer."}},
     .transposes_low_rank = true},
    {"GGUF", "blk.0.attn_norm.weight", NAMING_GGUF, .repeats_tied_head = true},
};

const Architecture arwkv7_architecture = {
    "arwkv7",
    {{"rwkv_hybrid"}},
    TABLE(arwkv_layouts),
    load_arwkv,
    forward_arwkv,
    "{'architectures': ['RwkvHybridForCausalLM'], 'num_hidden_layers': 2, 'hidden_size': 256,"
    "'intermediate_size': 256, 'head_size': 64, 'head_size_divisor': 8, 'wkv_version': 7,"
    "'wkv_has_gate': true, 'wkv_has_group_norm': true, 'rms_norm_eps': 1e-6, 'vocab_size': 320}",
    {.temperature = 0.7f, .top_k = 20, .top_p = 0.8f},
};
