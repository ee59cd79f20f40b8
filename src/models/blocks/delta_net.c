#include "models/blocks/delta_net.h"

#include "models/loading/binding.h"
#include "models/loading/settings.h"

#include <math.h>

Value delta_net(Plan *p, const DeltaNet *w, Value x)
{
    size_t heads = w->heads, key_heads = w->key_heads;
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
    Value y = op_recurrence(p, RULE_GATED_DELTA, &in, heads, key_heads);

    Value gate = tap_heads(p, "linear_attn.hook_gate_input", op_matmul(p, w->z, x), heads);
    gate = op_activate(p, w->gate, gate);
    y = op_multiply(p, op_rms_norm(p, y, w->norm, heads, w->epsilon), gate);
    /* Quantised blocks can span heads, so the matrix has GGUF's order of columns. */
    bool tiled = w->tile_groups > 1;
    if (tiled)
        y = op_tile_heads(p, y, heads, key_heads);
    tap_results(p, "linear_attn.hook_result", w->o, NULL, y, heads, tiled ? key_heads : heads);
    return op_matmul(p, w->o, y);
}

/* clang-format off */
#define SELF DeltaNet
#define NAMES(hf, gguf) {"linear_attn." hf, gguf}

static const WeightSpec weights[] = {
    MATRIX(q, ROLE_MATRIX, keys, width, {0}, WEIGHT_FAVOURED),
    MATRIX(k, ROLE_MATRIX, keys, width, {0}, WEIGHT_FAVOURED),
    MATRIX(v, ROLE_MATRIX, values, width, {0}, WEIGHT_FAVOURED | WEIGHT_TILED),
    MATRIX(beta, ROLE_SENSITIVE, heads, width, NAMES("in_proj_b.weight", "ssm_beta.weight"),
           WEIGHT_TILED),
    MATRIX(alpha, ROLE_SENSITIVE, heads, width, NAMES("in_proj_a.weight", "ssm_alpha.weight"),
           WEIGHT_TILED),
    MATRIX(z, ROLE_MATRIX, values, width, NAMES("in_proj_z.weight", "attn_gate.weight"),
           WEIGHT_TILED),
    MATRIX(q_taps, ROLE_VECTOR, keys, taps, {0}),
    MATRIX(k_taps, ROLE_VECTOR, keys, taps, {0}),
    MATRIX(v_taps, ROLE_VECTOR, values, taps, {0}, WEIGHT_TILED),
    VECTOR(step_bias, heads, NAMES("dt_bias", "ssm_dt.bias"), WEIGHT_TILED),
    VECTOR(decay_rate, heads, NAMES("A_log", "ssm_a"), WEIGHT_TILED | WEIGHT_LOGARITHM),
    VECTOR(norm.gain, value_size, NAMES("norm.weight", "ssm_norm.weight"), WEIGHT_GAIN),
    MATRIX(o, ROLE_MATRIX, width, values, NAMES("out_proj.weight", "ssm_out.weight"),
           WEIGHT_TILED_COLUMNS | WEIGHT_PRECISE),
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
    {{NULL, "ssm_in.weight"}, QKVZ, IN_GROUPS(4, key_heads)},
    {NAMES("in_proj_qkvz.weight", NULL), QKVZ, IN_GROUPS(4, key_heads),
     .preferred = true, WHEN(grouped_projections)},
    {NAMES("in_proj_ba.weight", "ssm_ba.weight"), BA, IN_GROUPS(2, key_heads),
     .preferred = true, WHEN(grouped_projections)},
};
/* clang-format on */

gander_status delta_net_configure(Network *n, DeltaNet *w, bool tiled, gander_error *err)
{
    size_t key_size = 0;
    w->width = n->width;
    w->epsilon = n->epsilon;
    w->gate = ACT_SILU;
    TRY(setting_count(n, "ssm.group_count", "linear_num_key_heads", &w->key_heads, err));
    TRY(setting_count(n, "ssm.time_step_rank", "linear_num_value_heads", &w->heads, err));
    TRY(setting_count(n, "ssm.state_size", "linear_key_head_dim", &key_size, err));
    TRY(setting_count(n, "ssm.conv_kernel", "linear_conv_kernel_dim", &w->taps, err));
    if (!is_gguf(n)) {
        TRY(setting_count(n, NULL, "linear_value_head_dim", &w->value_size, err));
        w->values = w->heads * w->value_size;
    }
    TRY(setting_count(n, "ssm.inner_size", NULL, &w->values, err));
    if (w->heads % w->key_heads || w->values % w->heads)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "%zu values in %zu heads cannot share %zu key heads; " CORRECT_SETTINGS,
                    w->values, w->heads, w->key_heads);
    w->keys = w->key_heads * key_size;
    w->value_size = w->values / w->heads;
    w->tile_groups = tiled && w->heads > w->key_heads ? w->key_heads : 1;
    return GANDER_OK;
}

gander_status delta_net_bind(Network *n, DeltaNet *w, size_t layer, gander_error *err)
{
    static const WeightTable table = {TABLE(weights), TABLE(fusions), .heads = SIZE(heads),
                                      .tile_groups = SIZE(tile_groups)};
    size_t size = w->keys / w->key_heads;
    TRY(bind_block(n, &table, w, layer, err));
    if (!bind_computed(n, size, 1 / (float)size, &w->q_norm.gain) ||
        !bind_computed(n, size, 1 / sqrtf((float)size), &w->k_norm.gain))
        return FAIL_MEMORY(err);
    return GANDER_OK;
}
