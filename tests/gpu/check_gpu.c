/* check_gpu DEVICE [--every N] [NAME]... checks a GPU's kernels against `ref`: all cases, every
 * Nth, or those whose names hold one of the NAMEs. */
#include "allowance.h"
#include "large_cases.h"
#include "rig.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

typedef struct GpuCheck {
    Check base;
    size_t every, n_seen, round;
    char **names;
} GpuCheck;

/* Fast intrinsics are a few units off in the last place. At `fast`, BF16 operands are allowed. */
static const double EXACT_BOUND = 1e-11, FAST_BOUND = 5e-5;

/* The cases are taken in rounds over the whole list, in case time runs out. */
enum { ROUNDS = 17 };

static bool is_chosen(GpuCheck *g, const Case *k)
{
    bool named = !g->names[0];
    for (char **name = g->names; *name; name++)
        named |= strstr(k->name, *name) != NULL;
    return named && g->n_seen++ % (ROUNDS * g->every) == g->round * g->every && may_start_case();
}

static bool is_finite_row(const float *row, size_t width)
{
    for (size_t i = 0; i < width; i++)
        if (!isfinite(row[i]))
            return false;
    return true;
}

/* The NMSE of the rows that are finite in `want`, or NaN if `got` has other such rows. */
static double finite_error(const float *got, const float *want, size_t n_rows, size_t width)
{
    double error = 0, total = 0;
    for (size_t row = 0; row < n_rows; row++, got += width, want += width) {
        bool finite = is_finite_row(want, width);
        if (is_finite_row(got, width) != finite)
            return NAN;
        for (size_t i = 0; finite && i < width; i++) {
            error += pow((double)got[i] - want[i], 2);
            total += pow(want[i], 2);
        }
    }
    return error / total;
}

/* Then its results depend on where the steps end. */
static bool sees_later_tokens(const Plan *plan)
{
    for (const Op *op = plan->ops; op < plan->ops + plan->n_ops; op++)
        if (op->kind == OP_ATTENTION &&
            (op->attention.unmasked || plan->caches[op->attention.cache].group == SOURCE_GROUP))
            return true;
    return false;
}

static void check_precision(Check *c, const Case *k, Rig *ref, const float *want,
                            gander_precision precision)
{
    /* Whole; decoding; the most rows of a GEMV; and a prompt beside a reply. */
    const size_t strides[][SEQUENCES] = {{k->n_tokens, k->n_tokens}, {1, 1}, {5, 3}, {37, 1}};
    double bound =
        precision == GANDER_PRECISION_FAST ? fmax(k->fast_bound, FAST_BOUND) : EXACT_BOUND;
    Rig rig;
    rig_open_gpu(&rig, c->isa->name, precision, k->n_tokens);
    rig_compile(&rig, k->record(&rig, k->shape));
    size_t width = plan_width(&rig.plan, rig.plan.logits);
    for (size_t i = 0; i < COUNT_OF(strides); i++) {
        if (i > 0 && sees_later_tokens(&ref->plan))
            want = rig_run(ref, strides[i]);
        double error =
            finite_error(rig_run(&rig, strides[i]), want, SEQUENCES * k->n_tokens, width);
        const Shape *s = &k->shape;
        expect(c, error < bound, "%s {%zu, %zu, %zu, %d} at %s, in steps of %zu and %zu: NMSE %.1e",
               k->name, s->heads, s->size, s->other, s->variant,
               precision == GANDER_PRECISION_FAST ? "fast" : "exact", strides[i][0], strides[i][1],
               error);
    }
    rig_close(&rig);
}

static void check_case(Check *c, const Case *k)
{
    if (!is_chosen((GpuCheck *)c, k))
        return;
    Rig ref;
    const float *want = rig_define(&ref, k);
    check_precision(c, k, &ref, want, GANDER_PRECISION_EXACT);
    check_precision(c, k, &ref, want, GANDER_PRECISION_FAST);
    rig_close(&ref);
    fflush(stdout);
}

/* A norm, a shift and products of two types, of which a GEMV makes two launches. With `heads` 0
 * it is an RMS norm alone, and with 1 no later product can store the token. */
static Value folded(Rig *rig, Shape s)
{
    Plan *p = &rig->plan;
    Value x = rig_input(rig, s.size, 0.5f, 1), mixed[2];
    Norm norm = {rig_vector(rig, s.size, 1, 0.5f), s.heads ? rig_vector(rig, s.size, 0, 1) : NULL};
    mixed[0] = mixed[1] = (s.heads ? op_layer_norm : op_rms_norm)(p, x, norm, 1, 0.01f);
    const Weight *mixes[2] = {rig_vector(rig, s.size, 0.5f, 1), rig_vector(rig, s.size, 0.5f, 1)};
    if (s.heads)
        op_shift_mix(p, "shift", mixed[0], mixes, 2, mixed);
    Value a = op_matmul(p, rig_matrix(rig, s.other, s.size, s.variant), mixed[0]);
    Value b = op_matmul(p, rig_matrix(rig, s.other, s.size, TYPE_F16), mixed[1]);
    Value y = op_multiply(p, a, b);
    return s.heads == 1 ? y
                        : op_add(p, op_matmul(p, rig_matrix(rig, s.size, s.other, TYPE_F32), y), x);
}

/* Every decay is the fastest that RWKV-7 can make. With `variant`, every key is nearly the same, as
 * in a repeated token, which the triangular solve must bear. */
static Value harsh_wkv7(Rig *rig, Shape s)
{
    size_t width = s.heads * s.size;
    Recurrence x = {rig_input(rig, width, 0, 1)};
    x.log_decay = rig_input(rig, width, s.variant ? -0.001f : -0.6065f, 0);
    x.k = s.variant ? rig_input(rig, width, 4, 0.01f) : rig_input(rig, width, 0, 8);
    x.v = rig_input(rig, width, 0, 1);
    x.rate = rig_input(rig, width, 0.9f, 0.1f);
    op_rwkv7_keys(&rig->plan, &x, rig_vector(rig, width, 1, 0.5f), rig_vector(rig, width, 1, 0.5f),
                  s.heads);
    return op_recurrence(&rig->plan, RULE_WKV7, &x, s.heads, s.heads);
}

/* These have no bound on their decays: from -exp(-other) to -exp(other). */
static Value harsh_decay(Rig *rig, size_t width, Shape s)
{
    return op_activate(&rig->plan, ACT_NEGATIVE_EXP, rig_input(rig, width, 0, (float)s.other));
}

static Value harsh_wkv6(Rig *rig, Shape s)
{
    size_t width = s.heads * s.size;
    Recurrence x = {rig_input(rig, width, 0, 1)};
    x.log_decay = harsh_decay(rig, width, s);
    x.k = rig_input(rig, width, 0, 1);
    x.v = rig_input(rig, width, 0, 1);
    return op_recurrence(&rig->plan, RULE_WKV6, &x, s.heads, s.heads);
}

static Value harsh_delta_rule(Rig *rig, Shape s)
{
    Recurrence x = {rig_input(rig, s.size, 0, 1)};
    x.log_decay = harsh_decay(rig, s.heads, s);
    x.k = rig_input(rig, s.size, 0, 1.5f / sqrtf((float)s.size));
    x.v = rig_input(rig, s.heads * s.size, 0, 1);
    x.rate = rig_input(rig, s.heads, 0.5f, 0.5f);
    return op_recurrence(&rig->plan, RULE_GATED_DELTA, &x, s.heads, 1);
}

static Value harsh_kda(Rig *rig, Shape s)
{
    size_t width = s.heads * s.size;
    Recurrence x = {rig_input(rig, width, 0, 1)};
    x.log_decay = harsh_decay(rig, width, s);
    x.k = rig_input(rig, width, 0, 1.5f / sqrtf((float)s.size));
    x.v = rig_input(rig, width, 0, 1);
    x.rate = rig_input(rig, s.heads, 0.5f, 0.5f);
    return op_recurrence(&rig->plan, RULE_KDA, &x, s.heads, s.heads);
}

static Value harsh_mamba2(Rig *rig, Shape s)
{
    Recurrence x = {rig_input(rig, s.size, 0, 1)};
    x.log_decay = harsh_decay(rig, s.heads, s);
    x.k = rig_input(rig, s.size, 0, 1);
    x.v = rig_input(rig, s.heads * 80, 0, 1);
    x.rate = rig_input(rig, s.heads, 5, 5);
    return op_recurrence(&rig->plan, RULE_MAMBA2, &x, s.heads, 1);
}

/* Enough keys to be split over workgroups, and over launches. */
static Value long_attention(Rig *rig, Shape s)
{
    Value q = rig_input(rig, s.heads * s.size, 0, 3), k = rig_input(rig, s.size, 0, 3);
    Value v = rig_input(rig, s.size, 0, 1);
    return op_attention(&rig->plan, q, k, v, s.heads, 1, 1 / sqrtf((float)s.size));
}

/* A window of `other` tokens, whose old pages go, beside a full cache with heads twice as large. */
static Value two_head_sizes(Rig *rig, Shape s)
{
    Plan *p = &rig->plan;
    Value full = long_attention(rig, (Shape){s.heads, 2 * s.size});
    Value k = rig_input(rig, s.size, 0, 3), v = rig_input(rig, s.size, 0, 1);
    p->cache_group = 1;
    AttentionOptions options = {2 * s.heads, 1 / sqrtf((float)s.size)};
    Value q = rig_input(rig, 2 * s.heads * s.size, 0, 3);
    return op_add(p, full, op_attend(p, q, op_cache(p, k, v, 1, s.other), options));
}

/* Two unmasked layers that take turns with one cache, and then attention to the source. */
static Value encoder(Rig *rig, Shape s)
{
    Plan *p = &rig->plan;
    AttentionOptions options = {s.heads, 1 / sqrtf((float)s.size), .unmasked = true};
    options.position_bias = rig_vector(rig, s.heads * (2 * s.other + 1), 0, 2);
    Value x = rig_input(rig, s.heads * s.size, 0, 2), q = rig_input(rig, s.heads * s.size, 0, 2);
    Cached cached = op_cache(p, x, x, s.heads, 0);
    x = op_add(p, x, op_attend(p, q, cached, options));
    x = op_add(p, x, op_attend(p, q, op_cache_again(p, cached, x, x), options));
    p->cache_group = SOURCE_GROUP;
    return op_attend(p, q, op_cache(p, x, x, s.heads, 0),
                     (AttentionOptions){s.heads, options.scale});
}

/* It keeps `variant` blocks of `other` tokens. Whole numbers leave rounding nothing to decide. */
static Value long_sparse_attention(Rig *rig, Shape s)
{
    Plan *p = &rig->plan;
    AttentionOptions options = {s.heads, 1 / sqrtf((float)s.size), .block_size = s.other};
    Value index_q = rig_whole_input(rig, 16), index_k = rig_whole_input(rig, 8);
    options.chosen_blocks = op_choose_blocks(p, index_q, index_k, s.other, (size_t)s.variant);
    Value k = rig_input(rig, s.size, 0, 3), v = rig_input(rig, s.size, 0, 1);
    return op_attend(p, rig_input(rig, s.heads * s.size, 0, 3), op_cache(p, k, v, 1, 0), options);
}

/* A draft head has no key at position 0, so its blocks begin at 1. */
static Value draft_heads_blocks(Rig *rig, Shape s)
{
    rig->plan.skipped_keys = 1;
    return long_sparse_attention(rig, s);
}

/* Two tables of `heads` parts, which stay on the host. One is read by token, and one by n-gram. */
static Value lookups(Rig *rig, Shape s)
{
    static const uint64_t offsets[] = {0, 29}, sizes[] = {29, 31};
    static const NgramHash hash = {2, 2, 0, {(1ULL << 55) + 1, 11}, offsets, sizes};
    const char *gpu = rig->gpu;
    rig->gpu = NULL;
    rig->maps_weights = true;
    const Weight *by_token = rig_stack(rig, s.heads, s.other, 2 * s.size, TYPE_F16);
    const Weight *by_ngram = rig_stack(rig, s.heads, s.other, s.size, s.variant);
    rig->maps_weights = false;
    rig->gpu = gpu;
    Value x = op_lookup(&rig->plan, by_token, NULL);
    return op_multiply(&rig->plan, x, op_lookup(&rig->plan, by_ngram, &hash));
}

/* Wide enough to be sliced, so that heads move between the workgroups that made them. */
static Value tiled_result(Rig *rig, Shape s)
{
    Value x = op_activate(&rig->plan, ACT_SILU, rig_input(rig, s.heads * s.size, 0, 1));
    return op_activate(&rig->plan, ACT_TANH, op_tile_heads(&rig->plan, x, s.heads, s.other));
}

/* Wide enough to be sliced, so that each op reads what other workgroups made. */
static Value sliced_streams(Rig *rig, Shape s)
{
    Plan *p = &rig->plan;
    Value x = op_times(p, rig_input(rig, 2 * s.size, 1, 1), 2);
    x = op_repeat(p, op_slice(p, x, s.size - 1, s.size), s.heads);
    x = op_multiply(p, x, rig_input(rig, s.heads * s.size, 0.5f, 1));
    return op_sum_parts(p, op_scale_heads(p, x, op_sum_heads(p, x, s.heads)), s.heads);
}

/* The sum of a product in each of eight types, from `variant` on. They are one launch, so a driver
 * that compiles slowly still meets every format in a short test. */
static Value many_formats(Rig *rig, Shape s)
{
    Value x = rig_whole_input(rig, s.size), products[8], sum = NO_VALUE;
    size_t n = 0;
    for (uint32_t type = (uint32_t)s.variant; type < GGUF_TYPE_COUNT && n < COUNT_OF(products);
         type++) {
        if (!type_info(type) || !type_info(type)->decode)
            continue;
        rig->scaled_rows = type == TYPE_NVFP4 ? s.other : type == TYPE_F8_E4M3;
        rig->scaled_columns = type == TYPE_NVFP4 ? s.size : 16 * rig->scaled_rows;
        products[n++] = op_matmul(&rig->plan, rig_matrix(rig, s.other, s.size, type), x);
    }
    for (size_t i = 0; i < n; i++)
        sum = sum ? op_add(&rig->plan, sum, products[i]) : products[i];
    return sum;
}

/* The cases below have a NaN in one token of one sequence. It must reach that token and the later
 * ones, and no others. It lies within a chunk and a tile, which the earlier tokens share. */
static Value spoilt_input(Rig *rig, size_t width, float spread)
{
    rig->nan_token = 21;
    Value x = rig_input(rig, width, 0, spread);
    rig->nan_token = 0;
    return x;
}

/* It is in the value, or with `variant` in the key. */
static Value nan_attention(Rig *rig, Shape s)
{
    Value q = rig_input(rig, s.heads * s.size, 0, 3);
    Value spoilt = spoilt_input(rig, s.size, 1), sound = rig_input(rig, s.size, 0, 1);
    return op_attention(&rig->plan, q, s.variant ? spoilt : sound, s.variant ? sound : spoilt,
                        s.heads, 1, 1 / sqrtf((float)s.size));
}

/* Here it must also leave with the window, which is `other` tokens. */
static Value nan_window(Rig *rig, Shape s)
{
    Plan *p = &rig->plan;
    Value k = rig_input(rig, s.size, 0, 1), v = spoilt_input(rig, s.size, 1);
    Value q = rig_input(rig, s.heads * s.size, 0, 3);
    return op_attend(p, q, op_cache(p, k, v, 1, s.other), (AttentionOptions){s.heads, 0.25f});
}

static Value nan_latent(Rig *rig, Shape s)
{
    LatentInputs x = {rig_input(rig, s.heads * s.size, 0, 1)};
    x.rotated_q = rig_input(rig, s.heads * s.other, 0, 1);
    x.latent = spoilt_input(rig, s.size, 1);
    x.rotated_k = rig_input(rig, s.other, 0, 1);
    x.query_to_latent = rig_stack(rig, s.heads, s.size, s.size, TYPE_F16);
    x.latent_to_value = rig_stack(rig, s.heads, s.size, s.size, TYPE_F16);
    return op_latent_attention(&rig->plan, &x, 1 / sqrtf((float)s.size));
}

/* It is in the value, or with `variant` in the key. */
static Value nan_delta_rule(Rig *rig, Shape s)
{
    Recurrence x = {rig_input(rig, s.size, 0, 1)};
    x.log_decay = rig_input(rig, 1, -0.5f, 0.5f);
    Value spoilt = spoilt_input(rig, s.size, 0.2f), sound = rig_input(rig, s.size, 0, 0.2f);
    x.k = s.variant ? spoilt : sound;
    x.v = s.variant ? sound : spoilt;
    x.rate = rig_input(rig, 1, 0.5f, 0.5f);
    return op_recurrence(&rig->plan, RULE_GATED_DELTA, &x, 1, 1);
}

/* It is in the router's logits and in the experts' input. Nothing carries it to later tokens. */
static Value nan_experts(Rig *rig, Shape s)
{
    Plan *p = &rig->plan;
    Value x = spoilt_input(rig, s.size, 1), logits = spoilt_input(rig, s.heads, 3), shares;
    Value chosen = op_route(p, logits, NULL, (Routing){2, 1, 1, .scale = 1}, &shares);
    x = op_experts(p, rig_stack(rig, s.heads, s.other, s.size, s.variant), x, chosen);
    return op_combine(p, x, shares);
}

static void check_gpu_cases(Check *c)
{
    static const Case cases[] = {
        {"folded norm", folded, {0, 96, 40, TYPE_Q8_0}, 9, 5e-4},
        {"folded shift", folded, {1, 67, 33, TYPE_F32}, 9},
        {"folded shift", folded, {2, 512, 40, TYPE_Q4_K}, 9, 5e-4},
        {"wkv7 at the fastest decay", harsh_wkv7, {2, 64, 0, 0}, 150},
        {"wkv7 on one key", harsh_wkv7, {1, 64, 0, 1}, 150},
        {"wkv6 at any decay", harsh_wkv6, {2, 64, 10}, 150},
        {"delta rule at any decay", harsh_delta_rule, {2, 128, 6}, 150},
        {"kda at any decay", harsh_kda, {1, 128, 10}, 70},
        {"mamba-2 at any decay", harsh_mamba2, {2, 128, 6}, 70},
        {"tile heads within a chain", tiled_result, {8, 128, 4}, 5},
        {"streams within a chain", sliced_streams, {4, 512}, 5},
        {"long attention", long_attention, {2, 16}, 300},
        {"two head sizes in attention", two_head_sizes, {1, 8, 70}, 210},
        {"encoder's attention", encoder, {2, 8, 6}, 70},
        {"long sparse attention", long_sparse_attention, {2, 8, 2, 70}, 270},
        {"a draft head's blocks", draft_heads_blocks, {2, 8, 4, 3}, 70},
        {"lookups", lookups, {3, 32, 20, TYPE_Q8_0}, 12},
        {"many formats", many_formats, {1, 512, 20, TYPE_IQ2_XXS}, 1},
        {"many formats", many_formats, {1, 512, 20, TYPE_IQ1_M}, 1},
        {"NaN in attention", nan_attention, {2, 16, 0, 0}, 40},
        {"NaN in attention", nan_attention, {2, 16, 0, 1}, 40},
        {"NaN in attention's window", nan_window, {2, 16, 6}, 40},
        {"NaN in a latent", nan_latent, {2, 16, 8}, 40},
        {"NaN in a recurrence", nan_delta_rule, {1, 32, 0, 0}, 70},
        {"NaN in a recurrence", nan_delta_rule, {1, 32, 0, 1}, 70},
        {"NaN in experts", nan_experts, {4, 32, 8, TYPE_Q8_0}, 24, 2e-4},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        check_case(c, &cases[i]);
}

int main(int argc, char **argv)
{
    bool strides = argc > 3 && strcmp(argv[2], "--every") == 0;
    size_t every = strides ? strtoul(argv[3], NULL, 10) : 1;
    if (argc < 2 || every == 0) {
        puts("usage: check_gpu DEVICE [--every N] [NAME]...");
        return 2;
    }
    GpuCheck g = {{&(Isa){argv[1]}, check_case}, every, .names = argv + (strides ? 4 : 2)};
    for (; g.round < ROUNDS; g.round++) {
        g.n_seen = 0;
        g.every = 1;
        check_gpu_cases(&g.base);
        g.n_seen = 0;
        g.every = every;
        check_ops(&g.base);
        check_large_cases(&g.base);
    }
    tell_cases_run();
    printf("%zu passed, %zu failed\n", g.base.passed, g.base.failed);
    return g.base.failed || !g.base.passed;
}
