/* The reference backend against each paper's own formula, for ops whose meaning is easily misread.
 * Every case derives its operands from one input, x, which a second run shows to the check. */
#include "rig.h"

#include <math.h>

enum { TOKENS = 70, WIDTH = 2, WINDOW = 5, BLOCK = 3, CHOSEN = 4, REACH = 2 };
enum { WINDOWED, BIASED, CROSS, SPARSE, ATTENTION_KINDS };
typedef const float (*Pairs)[WIDTH];

static const float BIASES[2 * REACH + 1] = {-1, 2, 0.5f, 1, -2};

static Value input(Rig *rig, Shape s)
{
    (void)s;
    return rig_input(rig, WIDTH, 0, 1);
}

static Value attention(Rig *rig, Shape s)
{
    static const Weight bias = {1, COUNT_OF(BIASES), TYPE_F32, true, (void *)BIASES};
    Plan *p = &rig->plan;
    Value x = input(rig, s);
    AttentionOptions options = {1, 0.5f, .unmasked = s.variant == BIASED, .block_size = BLOCK};
    options.position_bias = s.variant == BIASED ? &bias : NULL;
    if (s.variant == SPARSE)
        options.chosen_blocks = op_choose_blocks(p, x, x, BLOCK, CHOSEN);
    p->cache_group = s.variant == CROSS ? SOURCE_GROUP : 0;
    return op_attend(p, x, op_cache(p, x, x, 1, s.variant == WINDOWED ? WINDOW : 0), options);
}

static double dot(const float *a, const float *b)
{
    return (double)a[0] * b[0] + (double)a[1] * b[1];
}

static bool is_kept(Pairs x, int query, int block)
{
    int n_blocks = (query + 1) / BLOCK, rank = 0;
    if (block >= n_blocks)
        return true;
    double own = fmax(dot(x[query], x[block * BLOCK + BLOCK - 1]), 0);
    for (int other = 0; other < n_blocks; other++) {
        double score = fmax(dot(x[query], x[other * BLOCK + BLOCK - 1]), 0);
        rank += score > own || (score == own && other < block);
    }
    return rank < CHOSEN;
}

static void attend(Pairs x, int kind, float want[TOKENS][WIDTH])
{
    for (int query = 0; query < TOKENS; query++) {
        double total = 0, sums[WIDTH] = {0};
        for (int key = 0; key < TOKENS; key++) {
            if ((kind == WINDOWED && (key > query || key <= query - WINDOW)) ||
                (kind == SPARSE && (key > query || !is_kept(x, query, key / BLOCK))))
                continue;
            int distance = (int)fmax(-REACH, fmin(REACH, key - query));
            double share =
                exp(0.5 * dot(x[query], x[key]) + (kind == BIASED ? BIASES[REACH + distance] : 0));
            total += share;
            for (int i = 0; i < WIDTH; i++)
                sums[i] += share * x[key][i];
        }
        for (int i = 0; i < WIDTH; i++)
            want[query][i] = (float)(sums[i] / total);
    }
}

/* r, k and v are all x. The decay is exp(-exp x), and the rate is the sigmoid of x[1]. */
static Value recurrence(Rig *rig, Shape s)
{
    Plan *p = &rig->plan;
    Value x = input(rig, s), decay = op_activate(p, ACT_NEGATIVE_EXP, x);
    Recurrence in = {x, s.variant == RULE_KDA ? decay : op_slice(p, decay, 0, 1), x, x,
                     op_activate(p, ACT_SIGMOID, op_slice(p, x, 1, 1))};
    return op_recurrence(p, s.variant, &in, 1, 1);
}

static void recur(Pairs x, RecurrenceRule rule, float want[TOKENS][WIDTH])
{
    float state[WIDTH][WIDTH] = {{0}}; /* [value][key] */
    for (int t = 0; t < TOKENS; t++) {
        for (int i = 0; i < WIDTH; i++) {
            for (int j = 0; j < WIDTH; j++)
                state[i][j] *= expf(-expf(x[t][rule == RULE_KDA ? j : 0]));
            double recalled = rule == RULE_KDA ? dot(state[i], x[t]) : 0;
            for (int j = 0; j < WIDTH; j++)
                state[i][j] += (float)((x[t][i] - recalled) / (1 + expf(-x[t][1])) * x[t][j]);
            want[t][i] = (float)dot(state[i], x[t]);
        }
    }
}

static void compare(Check *c, const char *name, Recorder *record, int variant, const float *want)
{
    Rig rig;
    const float *got = rig_define(&rig, &(Case){name, record, {.variant = variant}, TOKENS});
    double error = nmse(got, want, (size_t)TOKENS * WIDTH);
    expect(c, error < 1e-12, "the definition of %s %d: NMSE %.1e", name, variant, error);
    rig_close(&rig);
}

/* Tokens 5, 9 and 6 came earlier, and 9 is the boundary. */
static void check_ngrams(Check *c)
{
    static const uint64_t offsets[] = {0, 1000}, sizes[] = {997, 991}, big = (1ULL << 55) + 1;
    static const int32_t earlier[] = {5, 9, 6}, tokens[] = {7, 9, 8};
    static const uint64_t seen[][3] = {{7, 6, 9}, {9, 7, 6}, {8, 9, 9}};
    NgramHash hash = {3, 1, 9, {big, 11, 13}, offsets, sizes};
    Span span = {0, 3, .earlier_tokens = earlier, .n_earlier_tokens = COUNT_OF(earlier)};
    Batch batch = {1, {{&span, (uint32_t[3]){0}, 3}}, tokens};
    Op op = {OP_LOOKUP, .lookup = {.ngrams = &hash}};
    for (size_t row = 0; row < COUNT_OF(tokens); row++) {
        uint64_t pair = seen[row][0] * big ^ seen[row][1] * 11, triple = pair ^ seen[row][2] * 13;
        expect(c, lookup_row(&batch, &op, row, 0) == pair % 997, "the bigram of row %zu", row);
        expect(c, lookup_row(&batch, &op, row, 1) == 1000 + triple % 991, "the trigram of row %zu",
               row);
    }
}

void check_definitions(Check *c)
{
    static const RecurrenceRule rules[] = {RULE_KDA, RULE_MAMBA2};
    Rig rig;
    Pairs x = (Pairs)rig_define(&rig, &(Case){"input", input, .n_tokens = TOKENS});
    float want[TOKENS][WIDTH];
    for (int kind = 0; kind < ATTENTION_KINDS; kind++) {
        attend(x, kind, want);
        compare(c, "attention", attention, kind, (const float *)want);
    }
    for (size_t i = 0; i < COUNT_OF(rules); i++) {
        recur(x, rules[i], want);
        compare(c, "recurrence", recurrence, rules[i], (const float *)want);
    }
    rig_close(&rig);
    check_ngrams(c);
}
