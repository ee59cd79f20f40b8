#include "models/blocks/mamba2.h"

#include "models/loading/binding.h"
#include "models/loading/settings.h"

#include <math.h>

/* The hook points call C, B and x by their parts in linear attention: q, k and v. */
Value mamba2(Plan *p, const Mamba2 *w, Value u)
{
    size_t heads = w->heads, groups = w->groups;
    Value c = tap_heads(p, "linear_attn.hook_q_pre_conv", op_matmul(p, w->c, u), groups);
    Value b = tap_heads(p, "linear_attn.hook_k_pre_conv", op_matmul(p, w->b, u), groups);
    Value x = tap_heads(p, "linear_attn.hook_v_pre_conv", op_matmul(p, w->x, u), heads);
    c = op_convolve(p, "conv_q", c, w->c_taps, w->c_bias, ACT_SILU);
    b = op_convolve(p, "conv_k", b, w->b_taps, w->b_bias, ACT_SILU);
    x = op_convolve(p, "conv_v", x, w->x_taps, w->x_bias, ACT_SILU);

    Recurrence in = {.r = tap_heads(p, "linear_attn.hook_q", c, groups)};
    in.k = tap_heads(p, "linear_attn.hook_k", b, groups);
    in.v = tap_heads(p, "linear_attn.hook_v", x, heads);
    Value step = op_activate(p, ACT_SOFTPLUS, op_bias(p, op_matmul(p, w->step, u), w->step_bias));
    in.rate = tap_gates(p, "linear_attn.hook_dt", step);
    in.log_decay = tap_gates(p, "linear_attn.hook_log_decay", op_scale(p, in.rate, w->decay_rate));
    Value y = op_recurrence(p, RULE_MAMBA2, &in, heads, groups);
    y = op_add(p, y, op_scale(p, in.v, w->skip_by_channel));

    /* The gate comes before the norm, which is the reverse of DeltaNet's order. */
    Value gate = tap_heads(p, "linear_attn.hook_gate_input", op_matmul(p, w->z, u), heads);
    gate = op_activate(p, ACT_SILU, gate);
    y = op_rms_norm(p, op_multiply(p, y, gate), w->norm, groups, w->epsilon);
    tap_results(p, "linear_attn.hook_result", w->o, w->output_scale, y, heads, heads);
    return op_scale(p, op_matmul(p, w->o, y), w->output_scale);
}

/* clang-format off */
#define SELF Mamba2
#define NAMES(hf, gguf) {"mamba." hf, "ssm_" gguf}
#define PROJECTION(name, rows) MATRIX(name, ROLE_MATRIX, rows, width, {0}, WEIGHT_FAVOURED)
#define CONVOLUTION(name, channels) \
    MATRIX(name##_taps, ROLE_VECTOR, channels, taps, {0}), \
    VECTOR(name##_bias, channels, {0}, 0, WHEN(conv_bias))

static const WeightSpec weights[] = {
    PROJECTION(z, inner),
    PROJECTION(x, inner),
    PROJECTION(b, keys),
    PROJECTION(c, keys),
    PROJECTION(step, heads),
    CONVOLUTION(x, inner),
    CONVOLUTION(b, keys),
    CONVOLUTION(c, keys),
    VECTOR(step_bias, heads, NAMES("dt_bias", "dt.bias")),
    VECTOR(decay_rate, heads, NAMES("A_log", "a"), WEIGHT_LOGARITHM | WEIGHT_COLUMN_IN_GGUF),
    VECTOR(skip, heads, NAMES("D", "d"), WEIGHT_GAIN | WEIGHT_COLUMN_IN_GGUF),
    VECTOR(norm.gain, inner, NAMES("norm.weight", "norm.weight"),
           WEIGHT_GAIN | WEIGHT_BY_HEAD | WEIGHT_FLAT_OUTSIDE_GGUF),
    MATRIX(o, ROLE_MATRIX, width, inner, NAMES("out_proj.weight", "out.weight"), WEIGHT_FAVOURED),
};

static const Fusion fusions[] = {
    {NAMES("in_proj.weight", "in.weight"),
     PARTS(FIELD(z), FIELD(x), FIELD(b), FIELD(c), FIELD(step))},
    {NAMES("conv1d.weight", "conv1d.weight"), PARTS(FIELD(x_taps), FIELD(b_taps), FIELD(c_taps))},
    {NAMES("conv1d.bias", "conv1d.bias"), PARTS(FIELD(x_bias), FIELD(b_bias), FIELD(c_bias))},
};
/* clang-format on */

/* transformers 5 writes infinity as an object, which reads as an empty list. */
static gander_status refuse_step_limit(const Network *n, const char *key, gander_error *err)
{
    const Setting *limit = find_setting(n, NULL, key);
    if (!limit)
        return GANDER_OK;
    if (limit->kind == SETTING_LIST && limit->length == 2) {
        const Setting *low = &limit->items[0], *high = &limit->items[1];
        bool from_zero = low->kind == SETTING_REAL ? low->real == 0
                                                   : low->kind == SETTING_INTEGER && !low->integer;
        if (from_zero &&
            (high->kind == SETTING_REAL ? high->real == INFINITY : high->kind == SETTING_LIST))
            return GANDER_OK;
    }
    return require_absent(n, NULL, key, "Mamba's step a limit", err);
}

gander_status mamba2_configure(Network *n, Mamba2 *w, Mamba2Keys keys, gander_error *err)
{
    bool biased = true;
    w->width = n->width;
    w->epsilon = n->epsilon;
    TRY(require_flag(n, "mamba_proj_bias", false, err));
    TRY(refuse_step_limit(n, "time_step_limit", err));
    TRY(refuse_step_limit(n, "mamba_dt_limit", err));
    TRY(setting_flag(n, NULL, keys.conv_bias, &biased, err));
    w->conv_bias = is_gguf(n) ? IF_IN_FILE : biased ? PRESENT : ABSENT;
    TRY(setting_count(n, "ssm.time_step_rank", keys.heads, &w->heads, err));
    TRY(setting_count(n, "ssm.state_size", keys.state_size, &w->state_size, err));
    TRY(setting_count(n, "ssm.group_count", keys.groups, &w->groups, err));
    TRY(setting_count(n, "ssm.conv_kernel", keys.taps, &w->taps, err));
    if (!is_gguf(n) && keys.head_size) {
        TRY(setting_count(n, NULL, keys.head_size, &w->head_size, err));
        w->inner = w->heads * w->head_size;
    }
    TRY(setting_count(n, "ssm.inner_size", NULL, &w->inner, err));
    if (w->inner % w->heads || w->heads % w->groups)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "%zu channels cannot form %zu Mamba heads in %zu groups; " CORRECT_SETTINGS,
                    w->inner, w->heads, w->groups);
    w->head_size = w->inner / w->heads;
    w->group_size = w->inner / w->groups;
    w->keys = w->groups * w->state_size;
    return GANDER_OK;
}

gander_status mamba2_bind(Network *n, Mamba2 *w, size_t layer, gander_error *err)
{
    static const WeightTable table = {TABLE(weights), TABLE(fusions), SIZE(group_size)};
    TRY(bind_block(n, &table, w, layer, err));
    return bind_repeated(n, w->skip, w->head_size, &w->skip_by_channel, err);
}
