/* Each op, at awkward sizes: close to the reference, and the same bits however it is batched. */
#include "rig.h"

#include <math.h>
#include <string.h>

/* The NMSE that rounding operands to BF16 may add. One rounding costs 3e-6, and a case has up to
 * six in a row. Attention's scores spread over several units, and their error becomes the shares'.
 */
static double bf16_bound(const Rig *rig)
{
    return rig->plan.n_caches ? 1e-4 : rig->has_halves ? 2e-5 : 0;
}

static void check_precision(Check *c, const Case *k, const float *want, gander_precision precision)
{
    static const double F32_BOUND = 1e-12;
    /* One at a time; every tile height; and sizes that straddle the pages. */
    static const size_t ragged[][SEQUENCES] = {{1, 0}, {2, 3}, {4, 3}, {3, 9}, {37, 1}};
    Rig whole, pieces;
    rig_open(&whole, c->isa, precision, 1, k->n_tokens);
    rig_open(&pieces, c->isa, precision, 3, k->n_tokens);
    rig_compile(&whole, k->record(&whole, k->shape));
    rig_compile(&pieces, k->record(&pieces, k->shape));
    size_t per_sequence = k->n_tokens * plan_width(&whole.plan, whole.plan.logits);

    const float *got = rig_run(&whole, (size_t[]){k->n_tokens, k->n_tokens});
    double error = nmse(got, want, SEQUENCES * per_sequence);
    double bound = precision == GANDER_PRECISION_FAST ? fmax(k->fast_bound, F32_BOUND) : F32_BOUND;
    bound += precision == GANDER_PRECISION_FAST && rounds_to_bf16(c->isa) ? bf16_bound(&whole) : 0;
    const Shape *s = &k->shape;
    expect(c, error < bound, "%s {%zu, %zu, %zu, %d} at precision %d: NMSE %.1e", k->name, s->heads,
           s->size, s->other, s->variant, precision, error);
    for (size_t i = 0; i < COUNT_OF(ragged); i++) {
        size_t bytes = (ragged[i][1] ? SEQUENCES : 1) * per_sequence * sizeof *got;
        expect(c, memcmp(rig_run(&pieces, ragged[i]), got, bytes) == 0,
               "%s {%zu, %zu, %zu, %d} at precision %d: other bits in steps of %zu and %zu",
               k->name, s->heads, s->size, s->other, s->variant, precision, ragged[i][0],
               ragged[i][1]);
    }
    Rig mapped;
    rig_open(&mapped, c->isa, precision, 2, k->n_tokens);
    mapped.maps_weights = true;
    rig_compile(&mapped, k->record(&mapped, k->shape));
    /* The second sequence goes on alone, so 15 tokens each make steps of 13, 6, 2 and 1. */
    expect(c,
           memcmp(rig_run(&mapped, (size_t[]){11, 2}), got,
                  SEQUENCES * per_sequence * sizeof *got) == 0,
           "%s {%zu, %zu, %zu, %d} at precision %d: other bits from mapped weights", k->name,
           s->heads, s->size, s->other, s->variant, precision);
    rig_close(&mapped);
    rig_close(&whole);
    rig_close(&pieces);
}

static void check_case(Check *c, Case k)
{
    if (c->check_case) {
        c->check_case(c, &k);
        return;
    }
    Rig ref;
    const float *want = rig_define(&ref, &k);
    if (!c->isa->extend) /* An extension has no exact kernels of its own. */
        check_precision(c, &k, want, GANDER_PRECISION_EXACT);
    check_precision(c, &k, want, GANDER_PRECISION_FAST);
    rig_close(&ref);
}

/* `other` rows by `size` columns, of type `variant`. */
static Value matmul(Rig *rig, Shape s)
{
    Value x = rig_whole_input(rig, s.size);
    return op_matmul(&rig->plan, rig_matrix(rig, s.other, s.size, s.variant), x);
}

/* The first matmul takes on all that it can, and quantises for the second. */
static Value two_matmuls(Rig *rig, Shape s)
{
    Plan *p = &rig->plan;
    Value residual = rig_input(rig, s.other, 0, 1), x = rig_input(rig, s.size, 0, 1);
    x = op_matmul(p, rig_matrix(rig, s.other, s.size, s.variant), x);
    x = op_add(p, op_activate(p, ACT_SILU, op_bias(p, x, rig_vector(rig, s.other, 0, 1))),
               residual);
    return op_matmul(p, rig_matrix(rig, 40, s.other, s.variant), x);
}

/* After a squared ReLU, where about one value in 30 is left. One token skips the rest. */
static Value sparse_matmul(Rig *rig, Shape s)
{
    Value x = op_activate(&rig->plan, ACT_RELU_SQUARED, rig_input(rig, s.size, -14, 15));
    return op_matmul(&rig->plan, rig_matrix(rig, s.other, s.size, s.variant), x);
}

static Value embedding(Rig *rig, Shape s)
{
    return op_embed(&rig->plan, rig_matrix(rig, SEQUENCES * rig->n_tokens, s.size, s.variant));
}

/* Six heads read from a table in three shards. The rig keeps no earlier tokens, so only the token
 * itself has a multiplier. */
static Value lookup(Rig *rig, Shape s)
{
    static const uint64_t offsets[] = {0, 7, 18, 31, 48, 67}, sizes[] = {7, 11, 13, 17, 19, 23};
    static const NgramHash hash = {3, 3, 0, {12345}, offsets, sizes};
    return op_lookup(&rig->plan, rig_stack(rig, 3, 30, s.size, s.variant), &hash);
}

static Value activation(Rig *rig, Shape s)
{
    return op_activate(&rig->plan, s.variant, rig_input(rig, s.size, 0.5f, (float)s.other));
}

static Value elementwise(Rig *rig, Shape s)
{
    Plan *p = &rig->plan;
    Value a = rig_input(rig, s.size, 0, 1), b = rig_input(rig, s.size, 0, 1);
    Value biased = op_bias(p, a, rig_vector(rig, s.size, 0, 1));
    biased = op_scale(p, biased, rig_vector(rig, s.size, 0, 1));
    Value sum = op_add(p, biased, b);
    return op_lerp(p, sum, op_multiply(p, a, b), b);
}

/* A layer norm with a gain for each channel, or an RMS norm with one that the heads share. */
static Value norm(Rig *rig, Shape s)
{
    size_t width = s.heads * s.size;
    Value x = rig_input(rig, width, 0.5f, 1);
    Norm w = {rig_vector(rig, s.variant ? width : s.size, 1, 0.5f)};
    w.bias = s.variant ? rig_vector(rig, width, 0, 1) : NULL;
    return (s.variant ? op_layer_norm : op_rms_norm)(&rig->plan, x, w, s.heads, 0.01f);
}

static Value bare_norm(Rig *rig, Shape s)
{
    Value x = rig_input(rig, s.heads * s.size, 0.5f, 1);
    x = op_rms_norm(&rig->plan, x, (Norm){0}, s.heads, 0.01f);
    return op_matmul(&rig->plan, rig_matrix(rig, 9, s.heads * s.size, TYPE_F32), x);
}

/* Copies a slice into `heads` streams, weighs each by a sum over it, and takes their mean. */
static Value streams(Rig *rig, Shape s)
{
    Plan *p = &rig->plan;
    Value x = op_slice(p, rig_input(rig, s.size + 5, 1, 1), 3, s.size);
    x = op_multiply(p, op_repeat(p, x, s.heads), rig_input(rig, s.heads * s.size, 0.5f, 1));
    x = op_scale_heads(p, x, op_times(p, op_sum_heads(p, x, s.heads), 0.3f));
    return op_times(p, op_sum_parts(p, x, s.heads), 1 / (float)s.heads);
}

/* A number for each of `other` experts, chosen from `size`. */
static Value gather(Rig *rig, Shape s)
{
    Value logits = rig_input(rig, s.size, 0, 3), shares;
    Value chosen =
        op_route(&rig->plan, logits, NULL, (Routing){s.other, 1, 1, .scale = 1}, &shares);
    return op_gather(&rig->plan, rig_vector(rig, s.size, 0, 1), chosen);
}

/* `other` key heads. */
static Value tile_heads(Rig *rig, Shape s)
{
    return op_tile_heads(&rig->plan, rig_input(rig, s.heads * s.size, 0, 1), s.heads, s.other);
}

/* `other` taps, the activation `variant`, and a bias if `heads` is 1. */
static Value convolve(Rig *rig, Shape s)
{
    Value x = rig_input(rig, s.size, 0, 1);
    const Weight *bias = s.heads ? rig_vector(rig, s.size, 0, 1) : NULL;
    return op_convolve(&rig->plan, "window", x, rig_taps(rig, s.other, s.size), bias, s.variant);
}

/* `other` taps that are `heads` tokens apart, and the activation `variant`. */
static Value dilated(Rig *rig, Shape s)
{
    Value x = rig_input(rig, s.size, 0, 1);
    return op_convolve_dilated(&rig->plan, "window", x, rig_taps(rig, s.other, s.size), NULL,
                               s.variant, s.heads);
}

static Value shift_mix(Rig *rig, Shape s)
{
    const Weight *mixes[2] = {rig_vector(rig, s.size, 0.5f, 1)};
    mixes[1] = s.variant ? rig_vector(rig, s.size, 0.5f, 1) : NULL;
    Value mixed[2];
    op_shift_mix(&rig->plan, "shift", rig_input(rig, s.size, 0, 1), mixes, 2, mixed);
    return op_multiply(&rig->plan, mixed[0], mixed[1]);
}

/* `other` pairs turn, by the position `variant` tokens back. */
static Value rope(Rig *rig, Shape s)
{
    Value angles = op_angles(
        &rig->plan, (AnglesOp){rig_vector(rig, s.other, 0.5f, 0.5f), 1.25f, (uint32_t)s.variant});
    return op_rope(&rig->plan, rig_input(rig, s.heads * s.size, 0, 1), angles, s.heads);
}

/* Each has frequencies of its own, as the layers of one model may. */
static Value two_ropes(Rig *rig, Shape s)
{
    Value first = rope(rig, s);
    return op_add(&rig->plan, first, rope(rig, (Shape){s.heads, s.size, s.other - 1}));
}

/* `variant` key heads, with values of size `other`. */
static Value attention(Rig *rig, Shape s)
{
    size_t kv_heads = (size_t)s.variant;
    Value q = rig_input(rig, s.heads * s.size, 0, 3), k = rig_input(rig, kv_heads * s.size, 0, 3);
    Value v = rig_input(rig, kv_heads * s.other, 0, 1);
    return op_attention(&rig->plan, q, k, v, s.heads, kv_heads, 1 / sqrtf((float)s.size));
}

static Value attention_in_bytes(Rig *rig, Shape s)
{
    if (rig->device.precision == GANDER_PRECISION_FAST)
        rig->device.cache_type = TYPE_Q8_0;
    return attention(rig, s);
}

enum { WINDOWED = 1, SHARED = 2, BIASED = 4, SPARSE = 8, IN_BYTES = 16 };

/* `heads` heads choose `variant` blocks of `other` tokens. Every cache holds whole numbers exactly,
 * so rounding decides nothing, and with short keys many scores tie. */
static Value chosen_blocks(Rig *rig, Shape s)
{
    Plan *p = &rig->plan;
    Value q = rig_whole_input(rig, s.heads * s.size), k = rig_whole_input(rig, s.size);
    return op_choose_blocks(p, q, k, s.other, (size_t)s.variant);
}

/* Two key heads, and the attributes in `variant`. `other` is the window, or the size of a block. */
static Value attention_with(Rig *rig, Shape s)
{
    Plan *p = &rig->plan;
    if (s.variant & IN_BYTES && rig->device.precision == GANDER_PRECISION_FAST)
        rig->device.cache_type = TYPE_Q8_0;
    AttentionOptions options = {s.heads, 1 / sqrtf((float)s.size)};
    if (s.variant & BIASED)
        options.position_bias = rig_vector(rig, s.heads * 19, 0, 2);
    if (s.variant & SPARSE) {
        options.block_size = s.other;
        options.chosen_blocks = chosen_blocks(rig, (Shape){2, 8, s.other, 80 / (int)s.other});
    }
    Value k = rig_input(rig, 2 * s.size, 0, 3), v = rig_input(rig, 2 * s.size, 0, 1);
    Cached cached = op_cache(p, k, v, 2, s.variant & WINDOWED ? s.other : 0);
    Value out = op_attend(p, rig_input(rig, s.heads * s.size, 0, 3), cached, options);
    options.chosen_blocks = NO_VALUE;
    return s.variant & SHARED ? op_attend(p, out, cached, options) : out;
}

/* A latent of size `other`, maps of type `variant`, and 6 rotated dimensions. */
static Value latent_attention(Rig *rig, Shape s, gander_mla form)
{
    enum { ROTATED = 6 };
    rig->device.mla = form;
    rig->maps_weights = false;
    LatentInputs x = {rig_input(rig, s.heads * s.size, 0, 3)};
    x.rotated_q = rig_input(rig, s.heads * ROTATED, 0, 3);
    x.latent = rig_input(rig, s.other, 0, 1);
    x.rotated_k = rig_input(rig, ROTATED, 0, 1);
    x.query_to_latent = rig_stack(rig, s.heads, s.other, s.size, s.variant);
    x.latent_to_value = rig_stack(rig, s.heads, s.size + 8, s.other, s.variant);
    return op_latent_attention(&rig->plan, &x, 1 / sqrtf((float)s.size + ROTATED));
}

static Value absorbed(Rig *rig, Shape s)
{
    return latent_attention(rig, s, GANDER_MLA_LATENT);
}

static Value expanded(Rig *rig, Shape s)
{
    return latent_attention(rig, s, GANDER_MLA_EXPANDED);
}

/* `heads` odd is absorbed, and even expanded. */
static Value latent_in_bytes(Rig *rig, Shape s)
{
    if (rig->device.precision == GANDER_PRECISION_FAST)
        rig->device.cache_type = TYPE_Q8_0;
    return s.heads % 2 ? absorbed(rig, s) : expanded(rig, s);
}

/* Three caches of different sizes, of which the second has pages of its own. */
static Value cache_groups(Rig *rig, Shape s)
{
    Value first = attention(rig, s);
    rig->plan.cache_group = 1;
    Value second = absorbed(rig, (Shape){s.heads, s.other - 8, 32, TYPE_F32});
    rig->plan.cache_group = 0;
    Value third = attention(rig, (Shape){s.heads, 2 * s.size, s.other, 1});
    return op_add(&rig->plan, op_add(&rig->plan, first, second), third);
}

static Recurrence rwkv_inputs(Rig *rig, size_t width, float fastest_decay)
{
    Recurrence x = {rig_input(rig, width, 0, 1)};
    x.log_decay = rig_input(rig, width, -fastest_decay / 2, fastest_decay / 2);
    x.k = rig_input(rig, width, 0, 1);
    x.v = rig_input(rig, width, 0, 1);
    return x;
}

static Value wkv6(Rig *rig, Shape s)
{
    Recurrence x = rwkv_inputs(rig, s.heads * s.size, (float)s.other);
    return op_recurrence(&rig->plan, RULE_WKV6, &x, s.heads, s.heads);
}

static Value wkv7(Rig *rig, Shape s)
{
    Plan *p = &rig->plan;
    size_t width = s.heads * s.size;
    Recurrence x = rwkv_inputs(rig, width, 0.6f);
    x.rate = rig_input(rig, width, 0.5f, 0.5f);
    const Weight *k_k = rig_vector(rig, width, 0, (float)s.variant); /* 0 meets the norm's floor. */
    op_rwkv7_keys(p, &x, k_k, rig_vector(rig, width, 1, 0.5f), s.heads);
    Value y = op_recurrence(p, RULE_WKV7, &x, s.heads, s.heads);
    return op_add(p, y, op_wkv_bonus(p, &x, rig_vector(rig, width, 0, 1), s.heads));
}

/* A rule with a rate for each head: `variant` key heads, with values of size `other`. */
static Value rated(Rig *rig, Shape s, RecurrenceRule rule)
{
    size_t key_heads = (size_t)s.variant;
    Recurrence x = {rig_input(rig, key_heads * s.size, 0, 1)};
    x.log_decay =
        rig_input(rig, rule & RULE_DECAY_PER_HEAD ? s.heads : key_heads * s.size, -0.5f, 0.5f);
    x.k = rig_input(rig, key_heads * s.size, 0, 1 / sqrtf((float)s.size));
    x.v = rig_input(rig, s.heads * s.other, 0, 1);
    x.rate = rig_input(rig, s.heads, 0.5f, 0.5f);
    return op_recurrence(&rig->plan, rule, &x, s.heads, key_heads);
}

static Value delta_rule(Rig *rig, Shape s)
{
    return rated(rig, s, RULE_GATED_DELTA);
}

static Value kda(Rig *rig, Shape s)
{
    return rated(rig, s, RULE_KDA);
}

static Value mamba2(Rig *rig, Shape s)
{
    return rated(rig, s, RULE_MAMBA2);
}

/* `size` experts in `heads` groups, of which half stay. `variant` is DeepSeek V3's rule. */
static Value route(Rig *rig, Shape s)
{
    Routing routing = {s.other, s.heads, (s.heads + 1) / 2, s.variant, s.variant, 2.5f};
    Value logits = rig_input(rig, s.size, 0, 3), shares;
    const Weight *bias = s.variant ? rig_vector(rig, s.size, 0, 0.3f) : NULL;
    Value chosen = op_route(&rig->plan, logits, bias, routing, &shares);
    return op_add(&rig->plan, chosen, shares);
}

/* Two of `heads` experts, from `size` to `other` and back. */
static Value experts(Rig *rig, Shape s)
{
    Plan *p = &rig->plan;
    Value x = rig_input(rig, s.size, 0, 1), logits = rig_input(rig, s.heads, 0, 3), shares;
    Value chosen = op_route(p, logits, NULL, (Routing){2, 1, 1, .scale = 1}, &shares);
    x = op_experts(p, rig_stack(rig, s.heads, s.other, s.size, s.variant), x, chosen);
    x = op_activate(p, ACT_SILU, x);
    x = op_experts(p, rig_stack(rig, s.heads, s.size, s.other, s.variant), x, chosen);
    return op_combine(p, x, shares);
}

/* A gated feed-forward from `size` to `other` and back, with two of `heads` experts if there are
 * any. The CPU fuses its first two matrices. */
static Value gated(Rig *rig, Shape s)
{
    Plan *p = &rig->plan;
    Value x = rig_whole_input(rig, s.size), shares, halves[2];
    if (s.heads == 0) {
        for (size_t i = 0; i < 2; i++) {
            halves[i] = op_matmul(p, rig_matrix(rig, s.other, s.size, s.variant), x);
            halves[i] = op_bias(p, halves[i], rig_vector(rig, s.other, 0, 1));
            halves[i] = i ? halves[i] : op_activate(p, ACT_GELU, halves[i]);
        }
        x = op_multiply(p, halves[0], halves[1]);
        return op_matmul(p, rig_matrix(rig, s.size, s.other, s.variant), x);
    }
    Value logits = rig_input(rig, s.heads, 0, 3);
    Value chosen = op_route(p, logits, NULL, (Routing){2, 1, 1, .scale = 1}, &shares);
    for (size_t i = 0; i < 2; i++) {
        halves[i] = op_experts(p, rig_stack(rig, s.heads, s.other, s.size, s.variant), x, chosen);
        halves[i] = i ? halves[i] : op_activate(p, ACT_SILU, halves[i]);
    }
    x = op_multiply(p, halves[0], halves[1]);
    x = op_experts(p, rig_stack(rig, s.heads, s.size, s.other, s.variant), x, chosen);
    return op_combine(p, x, shares);
}

/* Every op that reads a matrix, with a scale for each matrix. `other` chooses the op. */
static Value scaled(Rig *rig, Shape s)
{
    Value (*const records[])(Rig *, Shape) = {matmul, embedding, experts, absorbed, expanded};
    rig->scaled_rows = s.size + 8; /* The most that any of them has. */
    rig->scaled_columns = s.size;
    return records[s.other](rig, (Shape){s.heads, s.size, s.size, s.variant});
}

/* FP8 with a scale for each block of `heads` rows and `variant` columns. `other` chooses the op. */
static Value block_scaled(Rig *rig, Shape s)
{
    Value (*const records[])(Rig *, Shape) = {matmul, embedding, experts};
    rig->scaled_rows = s.heads;
    rig->scaled_columns = (size_t)s.variant;
    return records[s.other](rig, (Shape){3, s.size, 70, TYPE_F8_E4M3});
}

void check_matmuls(Check *c)
{
    bool only_integers = c->isa->extend && !rounds_to_bf16(c->isa);
    for (int type = 0; type < TYPE_COUNT; type++) {
        const TypeInfo *info = type_info((uint32_t)type);
        if (!info || !info->decode)
            continue;
        if (only_integers && info->block_values == 1)
            continue;
        size_t odd = info->block_values == 1 ? 3 : 0, block = max_size(info->block_values, 32);
        check_case(c, (Case){"matmul", matmul, {1, 2 * block + odd, 1, type}, 15});
        check_case(c, (Case){"matmul", matmul, {1, round_up(544, block) + odd, 33, type}, 15});
        check_case(c, (Case){"embedding", embedding, {1, 2 * block + odd, 0, type}, 20});
        if (block > QUANT_BLOCK &&
            type != TYPE_Q4_K) /* What follows is slow, and alike for all of them. */
            continue;
        check_case(c, (Case){"matmul", matmul, {1, block, 290, type}, 70});
        check_case(c, (Case){"sparse matmul", sparse_matmul, {1, 512 + odd, 40, type}, 15, 1e-4});
        check_case(c, (Case){"two matmuls", two_matmuls, {1, block, 3 * block, type}, 15, 1e-4});
        check_case(c, (Case){"experts", experts, {9, block + odd, 2 * block, type}, 20, 2e-4});
        if (only_integers)
            continue;

        Shape latent = {2, block + odd, 2 * block + odd, type};
        check_case(
            c, (Case){"absorbed attention", absorbed, latent, odd ? 70 : 20, odd ? 2e-6 : 2e-4});
        check_case(
            c, (Case){"expanded attention", expanded, latent, odd ? 70 : 20, odd ? 2e-6 : 2e-4});
    }
}

static void check_attributes(Check *c)
{
    static const Shape shapes[] = {
        {4, 24, 5, WINDOWED},
        {2, 8, 70, WINDOWED | SHARED},
        {2, 40, 64, WINDOWED | IN_BYTES},
        {6, 8, 0, BIASED},
        {18, 8, 4, SPARSE},
        {2, 40, 3, SPARSE | BIASED | SHARED},
        {4, 40, 4, SPARSE | IN_BYTES},
        {2, 8, 80, SPARSE},
    };
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        check_case(c, (Case){"attention with attributes", attention_with, shapes[i], 140,
                             shapes[i].variant & IN_BYTES ? 5e-4 : 2e-6});
    check_case(c, (Case){"wide heads", attention_with, {2, 512, 9, WINDOWED}, 20, 2e-6});
    check_case(c, (Case){"chosen blocks", chosen_blocks, {1, 1, 1, 5}, 230});
    check_case(c, (Case){"chosen blocks", chosen_blocks, {7, 40, 3, 9}, 140});
}

void check_ops(Check *c)
{
    check_matmuls(c);
    check_attributes(c);
    for (size_t op = 0; op < 5; op++)
        check_case(c, (Case){"scaled matrices", scaled, {3, 64, op, TYPE_NVFP4}, 20, 2e-4});
    for (size_t op = 0; op < 3; op++) {
        check_case(c, (Case){"FP8 blocks", block_scaled, {32, 300, op, 256}, 20});
        check_case(c, (Case){"FP8 blocks", block_scaled, {1, 147, op, op ? 147 : 16}, 20});
    }
    static const size_t sizes[] = {2, 7, 16, 24, 33, 64, 80};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        size_t size = sizes[i];
        for (int kind = ACT_NONE + 1; kind < ACT_COUNT; kind++) {
            size_t far = kind == ACT_NEGATIVE_EXP ? 80 : 200; /* F32 must hold the result. */
            check_case(c, (Case){"activation", activation, {1, size, i % 2 ? far : 4, kind}, 5});
        }
        check_case(c, (Case){"elementwise", elementwise, {1, size}, 5});
        check_case(c, (Case){"RMS norm", norm, {1 + i % 2, size}, 5});
        check_case(c, (Case){"norm without a gain", bare_norm, {1 + i % 2, size}, 5});
        check_case(c, (Case){"streams", streams, {1 + i % 4, size}, 5});
        check_case(c, (Case){"group norm", norm, {3, size, 0, 1}, 5});
        check_case(c, (Case){"shift mix", shift_mix, {1, size, 0, i % 2 == 1}, 40});
        check_case(c, (Case){"tile heads", tile_heads, {6, size, 2}, 5});
        check_case(c, (Case){"rope", rope, {3, size, size / 2}, 10});
        check_case(c, (Case){"partial rope", rope, {3, size, size / 4 + 1}, 10});
        check_case(c, (Case){"wkv7", wkv7, {2, size, 0, i != 1}, 40});
        check_case(c, (Case){"wkv6", wkv6, {2, size, i % 2 ? 200 : 1}, 40});
        check_case(
            c,
            (Case){"delta rule", delta_rule, {4, size, sizes[(i + 3) % COUNT_OF(sizes)], 2}, 40});
        size_t values = sizes[(i + 2) % COUNT_OF(sizes)];
        check_case(c, (Case){"kda", kda, {2, size, values, 2}, 40});
        check_case(c, (Case){"mamba-2", mamba2, {4, size, values, 1 + (int)i % 2}, 43});
        check_case(c, (Case){"route", route, {1, size, 2, i % 2 == 1}, 30});
        check_case(c, (Case){"route by groups", route, {4, 4 * size, 3, i % 2 == 1}, 30});
    }
    static const Shape convolutions[] = {
        {0, 64, 4, ACT_SILU}, {1, 530, 4, ACT_SILU}, {0, 530, 3, ACT_NONE}, {1, 7, 3, ACT_NONE},
        {0, 2, 1, ACT_SILU},  {1, 33, 2, ACT_TANH},  {0, 24, 3, ACT_SILU},  {1, 80, 5, ACT_NONE},
    };
    for (size_t i = 0; i < COUNT_OF(convolutions); i++)
        check_case(c, (Case){"convolve", convolve, convolutions[i], 12});
    for (size_t n_experts = 0; n_experts <= 5; n_experts += 5) {
        check_case(c, (Case){"gated", gated, {n_experts, 35, 300, TYPE_F32}, 20});
        check_case(c, (Case){"gated", gated, {n_experts, 64, 288, TYPE_Q8_0}, 20, 2e-4});
    }
    check_case(c, (Case){"dilated convolution", dilated, {3, 530, 4, ACT_SILU}, 25});
    check_case(c, (Case){"dilated convolution", dilated, {2, 7, 2, ACT_NONE}, 12});
    if (!c->check_case) /* The host does this for a GPU. */
        check_case(c, (Case){"lookup", lookup, {1, 64, 0, TYPE_Q8_0}, 20});
    check_case(c, (Case){"gather", gather, {1, 24, 3}, 10});
    check_case(c, (Case){"earlier rope", rope, {3, 16, 5, 3}, 10});
    check_case(c, (Case){"two ropes", two_ropes, {3, 16, 5}, 10});
    check_case(c, (Case){"cache groups", cache_groups, {2, 8, 24, 2}, 70, 2e-6});
    check_case(c, (Case){"crowded experts", experts, {2, 32, 32, TYPE_Q8_0}, 150, 2e-4});

    static const Shape attentions[] = {
        {2, 4, 4, 2}, {6, 24, 24, 2}, {2, 80, 40, 1}, {1, 64, 64, 1}, {100, 2, 2, 1},
    };
    for (size_t i = 0; i < COUNT_OF(attentions); i++)
        check_case(c, (Case){"attention", attention, attentions[i], i < 2 ? 140 : 70, 2e-6});
    for (size_t i = 1; i < 4; i++) {
        check_case(c, (Case){"8-bit attention", attention_in_bytes, attentions[i], 70, 5e-4});
        check_case(
            c, (Case){"8-bit latent", latent_in_bytes, {i, 16, 32 * i - 8, TYPE_F16}, 70, 5e-4});
    }
}
