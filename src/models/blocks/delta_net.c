#include "models/blocks/delta_net.h"

#include "models/binding.h"
#include "models/settings.h"

#include <math.h>

typedef struct DeltaNet {
    const Weight *q, *k, *v, *z, *beta, *alpha, *o;
    const Weight *q_taps, *k_taps, *v_taps;
    const Weight *step_bias, *decay_rate; /* The rate is negative. */
    Norm q_norm, k_norm, norm;            /* The first two have constant gains. */
} DeltaNet;

static Value mix(Plan *p, Scope *s, const void *weights, Value x)
{
    const DeltaNet *w = weights;
    size_t heads = s->dims[DIM_STATE_HEADS], key_heads = s->dims[DIM_STATE_KEY_HEADS];
    Value q = tap_heads(p, "linear_attn.hook_q_pre_conv", op_matmul(p, w->q, x), key_heads);
    Value k = tap_heads(p, "linear_attn.hook_k_pre_conv", op_matmul(p, w->k, x), key_heads);
    Value v = tap_heads(p, "linear_attn.hook_v_pre_conv", op_matmul(p, w->v, x), heads);
    q = tap_heads(p, "linear_attn.hook_q", op_convolve(p, "conv_q", q, w->q_taps, NULL, ACT_SILU),
                  key_heads);
    k = tap_heads(p, "linear_attn.hook_k", op_convolve(p, "conv_k", k, w->k_taps, NULL, ACT_SILU),
                  key_heads);
    v = tap_heads(p, "linear_attn.hook_v", op_convolve(p, "conv_v", v, w->v_taps, NULL, ACT_SILU),
                  heads);

    /* x / sqrt(sum(x^2) + 1e-6) is an RMS norm, with that constant and its gain rescaled. */
    float epsilon = 1e-6f / (float)w->k_norm.gain->columns;
    q = op_rms_norm(p, q, w->q_norm, key_heads, epsilon);
    k = op_rms_norm(p, k, w->k_norm, key_heads, epsilon);
    Recurrence in = {.v = v};
    in.r = tap_heads(p, "linear_attn.hook_q_normed", q, key_heads);
    in.k = tap_heads(p, "linear_attn.hook_k_normed", k, key_heads);
    Value beta = tap_gates(p, "linear_attn.hook_beta_logit", op_matmul(p, w->beta, x));
    in.rate = tap_gates(p, "linear_attn.hook_beta", op_activate(p, ACT_SIGMOID, beta));
    Value step = op_activate(p, ACT_SOFTPLUS, op_bias(p, op_matmul(p, w->alpha, x), w->step_bias));
    in.log_decay = tap_gates(p, "linear_attn.hook_log_decay", op_scale(p, step, w->decay_rate));
    Value y = op_delta_rule(p, &in, heads, key_heads);

    Value gate = tap_heads(p, "linear_attn.hook_gate_input", op_matmul(p, w->z, x), heads);
    gate = op_activate(p, ACT_SILU, gate);
    y = op_multiply(p, op_rms_norm(p, y, w->norm, heads, s->network->epsilon), gate);
    /* Quantised blocks can span heads, so the matrix has GGUF's order of columns. */
    bool tiled = has_tiled_columns(s->network);
    if (tiled)
        y = op_tile_heads(p, y, heads, key_heads);
    tap_results(p, "linear_attn.hook_result", w->o, NULL, y, heads, tiled ? key_heads : heads);
    return op_matmul(p, w->o, y);
}

/* clang-format off */
#define FIELD(name) offsetof(DeltaNet, name)
#define NAMES(hf, gguf) {"linear_attn." hf, gguf}

static const WeightSpec weights[] = {
    {FIELD(q), ROLE_MATRIX, DIM_STATE_KEYS, DIM_WIDTH, {0}, WEIGHT_FAVOURED},
    {FIELD(k), ROLE_MATRIX, DIM_STATE_KEYS, DIM_WIDTH, {0}, WEIGHT_FAVOURED},
    {FIELD(v), ROLE_MATRIX, DIM_STATE_VALUES, DIM_WIDTH, {0}, WEIGHT_FAVOURED | WEIGHT_TILED},
    {FIELD(beta), ROLE_SENSITIVE, DIM_STATE_HEADS, DIM_WIDTH,
     NAMES("in_proj_b.weight", "ssm_beta.weight"), WEIGHT_TILED},
    {FIELD(alpha), ROLE_SENSITIVE, DIM_STATE_HEADS, DIM_WIDTH,
     NAMES("in_proj_a.weight", "ssm_alpha.weight"), WEIGHT_TILED},
    {FIELD(z), ROLE_MATRIX, DIM_STATE_VALUES, DIM_WIDTH,
     NAMES("in_proj_z.weight", "attn_gate.weight"), WEIGHT_TILED},
    {FIELD(q_taps), ROLE_VECTOR, DIM_STATE_KEYS, DIM_TAPS},
    {FIELD(k_taps), ROLE_VECTOR, DIM_STATE_KEYS, DIM_TAPS},
    {FIELD(v_taps), ROLE_VECTOR, DIM_STATE_VALUES, DIM_TAPS, {0}, WEIGHT_TILED},
    {FIELD(step_bias), ROLE_VECTOR, DIM_STATE_HEADS, DIM_ONE,
     NAMES("dt_bias", "ssm_dt.bias"), WEIGHT_TILED},
    {FIELD(decay_rate), ROLE_VECTOR, DIM_STATE_HEADS, DIM_ONE,
     NAMES("A_log", "ssm_a"), WEIGHT_TILED | WEIGHT_LOGARITHM},
    {FIELD(norm.gain), ROLE_VECTOR, DIM_STATE_VALUE_SIZE, DIM_ONE,
     NAMES("norm.weight", "ssm_norm.weight"), WEIGHT_GAIN},
    {FIELD(o), ROLE_MATRIX, DIM_WIDTH, DIM_STATE_VALUES,
     NAMES("out_proj.weight", "ssm_out.weight"), WEIGHT_TILED_COLUMNS | WEIGHT_PRECISE},
};

#define QKVZ PARTS(FIELD(q), FIELD(k), FIELD(v), FIELD(z))
#define BA PARTS(FIELD(beta), FIELD(alpha))

static const Fusion fusions[] = {
    {NAMES("in_proj_qkv.weight", "attn_qkv.weight"), PARTS(FIELD(q), FIELD(k), FIELD(v))},
    {NAMES("conv1d.weight", "ssm_conv1d.weight"), PARTS(FIELD(q_taps), FIELD(k_taps), FIELD(v_taps))},
    {{NULL, "attn_qkv_gate.weight"}, QKVZ},
    {{NULL, "ssm_beta_alpha.weight"}, BA},
    {{NULL, "ssm_dt"}, PARTS(FIELD(step_bias))}, /* Ollama */
    /* Qwen3-Next goes key head by key head. */
    {{NULL, "ssm_in.weight"}, QKVZ, IN_GROUPS(4, DIM_STATE_KEY_HEADS)},
    {NAMES("in_proj_qkvz.weight", NULL), QKVZ, IN_GROUPS(4, DIM_STATE_KEY_HEADS),
     .preferred_for = HAS_GROUPED_PROJECTIONS},
    {NAMES("in_proj_ba.weight", "ssm_ba.weight"), BA, IN_GROUPS(2, DIM_STATE_KEY_HEADS),
     .preferred_for = HAS_GROUPED_PROJECTIONS},
};
/* clang-format on */

const Block delta_net_block = {sizeof(DeltaNet), TABLE(weights), TABLE(fusions), mix};

gander_status delta_net_configure(Network *n, gander_error *err)
{
    size_t *dims = n->dims, key_size = 0, value_size = 0;
    TRY(setting_count(n, "ssm.group_count", "linear_num_key_heads", &dims[DIM_STATE_KEY_HEADS],
                      err));
    TRY(setting_count(n, "ssm.time_step_rank", "linear_num_value_heads", &dims[DIM_STATE_HEADS],
                      err));
    TRY(setting_count(n, "ssm.state_size", "linear_key_head_dim", &key_size, err));
    TRY(setting_count(n, "ssm.conv_kernel", "linear_conv_kernel_dim", &dims[DIM_TAPS], err));
    if (!is_gguf(n)) {
        TRY(setting_count(n, NULL, "linear_value_head_dim", &value_size, err));
        dims[DIM_STATE_VALUES] = dims[DIM_STATE_HEADS] * value_size;
    }
    TRY(setting_count(n, "ssm.inner_size", NULL, &dims[DIM_STATE_VALUES], err));
    if (dims[DIM_STATE_HEADS] % dims[DIM_STATE_KEY_HEADS] ||
        dims[DIM_STATE_VALUES] % dims[DIM_STATE_HEADS])
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "%zu values in %zu heads cannot share %zu key heads; " CORRECT_SETTINGS,
                    dims[DIM_STATE_VALUES], dims[DIM_STATE_HEADS], dims[DIM_STATE_KEY_HEADS]);
    dims[DIM_STATE_KEYS] = dims[DIM_STATE_KEY_HEADS] * key_size;
    dims[DIM_STATE_VALUE_SIZE] = dims[DIM_STATE_VALUES] / dims[DIM_STATE_HEADS];
    return GANDER_OK;
}

gander_status delta_net_complete(Network *n, gander_error *err)
{
    size_t size = n->dims[DIM_STATE_KEYS] / n->dims[DIM_STATE_KEY_HEADS];
    for (Layer *layer = n->layers; layer < n->layers + n->n_layers; layer++) {
        DeltaNet *w = layer->mixer.weights;
        if (layer->mixer.block == &delta_net_block &&
            (!bind_computed(n, size, 1 / (float)size, &w->q_norm.gain) ||
             !bind_computed(n, size, 1 / sqrtf((float)size), &w->k_norm.gain)))
            return FAIL_MEMORY(err);
    }
    return GANDER_OK;
}
