/* The kinds of op, each with a struct of its operands and attributes. backend/ref defines what
 * they compute. Unless its comment says otherwise, an op has one result, which is out[0]. */
#ifndef PLAN_OP_H
#define PLAN_OP_H

#include "plan/weight.h"

typedef uint32_t Value; /* An index into Plan.values. */
enum { NO_VALUE = 0, MAX_OPERANDS = 6 };

typedef enum Activation {
    ACT_NONE,
    ACT_SIGMOID,
    ACT_TANH,
    ACT_SILU,
    ACT_RELU_SQUARED,
    ACT_RWKV7_DECAY, /* -exp(-1/2) sigmoid(x), a logarithm */
    ACT_NEGATIVE_EXP,
    ACT_SOFTPLUS,
    ACT_RELU,
    ACT_GELU,        /* The tanh form. */
    ACT_SIGNED_SQRT, /* sign(x) sqrt(max(|x|, 1e-6)) */
    ACT_GELU_ERF,
    ACT_COUNT,
} Activation;

/* A slot holds one sequence's recurrent tensors. Each starts at a multiple of this many floats. */
#define SLOT_ALIGNMENT (CACHE_LINE / sizeof(float))

typedef struct SlotRange { /* In floats. */
    size_t first, count;
} SlotRange;

/* Each struct below begins with the Values that its op reads, so that Op.inputs lists them. */

typedef struct EmbedOp { /* table[token], or the row's own of Batch.embeddings */
    const Weight *table;
} EmbedOp;

enum { MAX_NGRAM = 8 };

/* How the last few tokens choose a row for each head. With y[j] the token j places back, a head of
 * order g reads row offset + (y[0] multipliers[0] xor ... xor y[g - 1] multipliers[g - 1]) % size.
 * The orders run from 2 to `longest`. Before the sequence's start, and before an earlier token that
 * is `boundary`, every token counts as `boundary`. */
typedef struct NgramHash {
    size_t longest, heads_per_order;
    int32_t boundary;
    uint64_t multipliers[MAX_NGRAM];
    const uint64_t *offsets, *sizes; /* For each head. */
} NgramHash;

/* Rows of a table that is too large to copy, so that the host reads it whatever runs the model. The
 * rows of a stack are numbered through all of its matrices. The result is the token's own row or,
 * with `ngrams`, the rows of all heads side by side. */
typedef struct LookupOp {
    const Weight *table;
    const NgramHash *ngrams;
} LookupOp;

/* Each head of x is normalised by itself. The heads share a gain that is only as wide as one. */
typedef struct NormOp {
    Value x;
    const Weight *gain, *bias; /* The bias may be NULL, or both may. */
    size_t heads;
    float epsilon;
} NormOp;

/* activation(matrix x + bias) + residual, where the passes fold in all but the product.
 *
 * For experts, `matrix` is a stack, and the result has a part for each entry that is `chosen`. They
 * have no bias or residual, and x is one input for all of them or has a part for each. */
typedef struct MatmulOp {
    Value x, residual, chosen;
    const Weight *matrix, *bias;
    Activation activation;
} MatmulOp;

typedef struct VectorOp { /* x + vector, x vector, or vector[x] */
    Value x;
    const Weight *vector;
} VectorOp;

typedef struct TimesOp { /* x factor */
    Value x;
    float factor;
} TimesOp;

typedef struct ScaleHeadsOp { /* Each head of x times its own number in `factors`. */
    Value x, factors;
} ScaleHeadsOp;

typedef struct SliceOp { /* `count` numbers of x from `first` on, repeated to fill the result. */
    Value x;
    size_t first, count;
} SliceOp;

/* x is cut into `count` equal runs. OP_SUM_HEADS gives the sum of each run, and OP_SUM_PARTS adds
 * the runs to each other. */
typedef struct SumOp {
    Value x;
    size_t count;
} SumOp;

typedef struct ActivateOp {
    Value x;
    Activation activation;
} ActivateOp;

typedef struct BinaryOp { /* a + b, or a b */
    Value a, b;
} BinaryOp;

typedef struct LerpOp { /* from + fraction (to - from) */
    Value from, to, fraction;
} LerpOp;

typedef struct TileHeadsOp { /* x, with its heads moved by tiled_head() */
    Value x;
    size_t heads, key_heads;
} TileHeadsOp;

/* Multimodal RoPE gives a token three positions, which differ only within an image. */
typedef enum Axis { AXIS_TIME, AXIS_HEIGHT, AXIS_WIDTH, AXIS_COUNT } Axis;

typedef struct RopeSections { /* How many pairs turn by each position. */
    uint32_t pairs[AXIS_COUNT];
} RopeSections;

/* The pairs go to the axes in turn. Time takes the turns of an axis that has all of its pairs. */
static inline Axis axis_of_pair(const RopeSections *sections, size_t pair)
{
    Axis axis = (Axis)(pair % AXIS_COUNT);
    return pair / AXIS_COUNT < sections->pairs[axis] ? axis : AXIS_TIME;
}

typedef struct AnglesOp { /* amplitude [cos | sin] of the position times each frequency */
    const Weight *frequencies;
    float amplitude;
    uint32_t lag; /* It takes the position of the token so many places back. */
    RopeSections sections;
} AnglesOp;

typedef struct RopeOp { /* Each head of x is rotated in halves, as far as the angles reach. */
    Value x, angles;
    size_t heads;
} RopeOp;

/* Its result has no width. Attention reads it only so as to run later. */
typedef struct CacheWriteOp {
    Value keys, values;
    size_t cache; /* An index into Plan.caches. */
} CacheWriteOp;

#define SKIPPED_SCORE (-1e30f)

#define NO_BLOCK (-1.0f)

/* An indexer's choice among the complete blocks of a cache of block keys. A block scores the sum
 * over heads of relu(query . key), and the lower block wins a tie. The result is the numbers of the
 * best blocks in rising order, filled up with NO_BLOCK. */
typedef struct ChooseBlocksOp {
    Value queries, cache_write;
    size_t cache, heads;
} ChooseBlocksOp;

/* Attention over a cache, to the keys that keys_in_view() gives. Only latent attention has rotated
 * queries, and the two stacks that map each head's query to the latent and the latent to its value.
 * A cache that another plan has filled has no `cache_write`. */
typedef struct AttentionOp {
    Value queries, cache_write, chosen_blocks, rotated_queries;
    const Weight *to_latent, *to_value;
    size_t cache, heads;
    float scale; /* Of the scores. */
    /* So many first positions, all within the first page, get SKIPPED_SCORE. They then count only
     * for a query that sees nothing else. */
    size_t skipped_keys;
    bool unmasked; /* A query also sees the later rows of its span. */
    /* NULL, or a vector [heads][2 reach + 1] that is added to the scaled scores. Its middle is for
     * the query's own position, and keys beyond the reach on either side take its ends. */
    const Weight *position_bias;
    /* With `chosen_blocks`, which are in ChooseBlocksOp's order, a query sees only those complete
     * blocks of so many tokens, and the tokens after the last complete block. If that leaves none,
     * the result is 0. The first block begins after the skipped keys. */
    size_t block_size;
} AttentionOp;

/* out[i] = x + mixes[i] (the previous x - x), or the previous x itself where the mix is NULL. */
typedef struct ShiftMixOp {
    Value x;
    const Weight *mixes[MAX_OPERANDS];
} ShiftMixOp;

/* activation(the last rows of x times the rows of `taps`, summed for each channel, + bias) */
typedef struct ConvolveOp {
    Value x;
    const Weight *taps, *bias; /* The bias may be NULL. */
    Activation activation;
    size_t dilation; /* The taps are so many rows apart. */
} ConvolveOp;

/* Makes the key at which RWKV-7 writes, and the unit key at which it erases. */
enum { OUT_WRITE_KEY, OUT_ERASE_KEY };
typedef struct Rwkv7KeysOp {
    Value k, rate;
    const Weight *k_k, *k_a;
    size_t heads;
} Rwkv7KeysOp;

typedef struct WkvBonusOp { /* v times each head's sum of r k bonus */
    Value r, k, v;
    const Weight *bonus;
    size_t heads;
} WkvBonusOp;

/* The attributes of a recurrence. With a head's state S as [key, value], and w = exp(log_decay),
 * the recurrence that has none of them is
 *
 *     S <- diag(w) S + k v^T,   and then   y = S^T r. */
typedef enum RecurrenceRule {
    RULE_DECAY_PER_HEAD = 1 << 0, /* w is one number for the head, and not one for each key. */
    RULE_ERASE_KEY = 1 << 1,      /* S also loses (rate erase_key) erase_key^T S. */
    /* S also loses rate k k^T diag(w) S, and gains only rate k v^T. The rate is one to a head. */
    RULE_ERASE_DELTA = 1 << 2,
    RULE_READS_FIRST = 1 << 3, /* y is read before the update. */
    RULE_WRITE_RATE = 1 << 4,  /* S gains rate k v^T. The rate is one to a head. */

    /* `ref` follows the attributes. The other backends have a kernel for each of these
     * combinations, so a model with another one must bring its kernels. */
    RULE_WKV6 = RULE_READS_FIRST,
    RULE_WKV7 = RULE_ERASE_KEY,
    RULE_GATED_DELTA = RULE_DECAY_PER_HEAD | RULE_ERASE_DELTA,
    RULE_KDA = RULE_ERASE_DELTA,
    RULE_MAMBA2 = RULE_DECAY_PER_HEAD | RULE_WRITE_RATE,
} RecurrenceRule;

/* There are `heads` states, and consecutive ones share each of the `key_heads` of r and k. */
typedef struct RecurrenceOp {
    Value r, log_decay, k, v, rate, erase_key; /* The last two only if the rule uses them. */
    RecurrenceRule rule;
    size_t heads, key_heads, key_size, value_size;
} RecurrenceOp;

/* How a router's logits choose experts. Scores are their softmax or sigmoid. Experts come in
 * groups, which rank by their best score, or with a bias by the sum of their best two. */
typedef struct Routing {
    size_t chosen, groups, chosen_groups;
    bool sigmoid;
    bool normalize; /* The chosen scores are made to sum to 1, before `scale`. */
    float scale;
} Routing;

/* Gives the numbers of the chosen experts, best first, and each one's share of the sum. */
enum { OUT_CHOSEN, OUT_SHARES };
typedef struct RouteOp {
    Value logits;
    const Weight *bias; /* It changes only the ranking, and may be NULL. */
    Routing routing;
} RouteOp;

typedef struct CombineOp { /* The sum of the parts, each times its share. */
    Value parts, shares;
} CombineOp;

typedef struct SelectOp { /* The rows of x whose logits are wanted. */
    Value x;
} SelectOp;

/* What the host uses of each sequence at a tap, which a GPU must therefore bring to it. */
typedef struct TapAccess {
    SlotRange slot;
    bool writes_slot, reads_cache;
    size_t cache;
} TapAccess;

/* Copies each of `values` to out[i] by way of the host, which may edit it. */
typedef struct TapOp {
    Value values[MAX_OPERANDS];
    size_t probe; /* An index into Plan.probes. */
    TapAccess access;
} TapOp;

/* Each comment names the member of Op that the kind uses, if that is not its own name. */
typedef enum OpKind {
    OP_EMBED,
    OP_LOOKUP,
    OP_RMS_NORM,   /* norm */
    OP_LAYER_NORM, /* norm. It first subtracts the mean. */
    OP_MATMUL,
    OP_BIAS,   /* by_vector */
    OP_SCALE,  /* by_vector */
    OP_GATHER, /* by_vector */
    OP_TIMES,
    OP_SCALE_HEADS,
    OP_SLICE,
    OP_SUM_HEADS, /* sum */
    OP_SUM_PARTS, /* sum */
    OP_ACTIVATE,
    OP_ADD,      /* binary */
    OP_MULTIPLY, /* binary */
    OP_LERP,
    OP_TILE_HEADS,
    OP_ANGLES,
    OP_ROPE,
    OP_CACHE_WRITE,
    OP_CHOOSE_BLOCKS,
    OP_ATTENTION,
    OP_LATENT_ATTENTION, /* attention */
    OP_SHIFT_MIX,
    OP_CONVOLVE,
    OP_RWKV7_KEYS,
    OP_WKV_BONUS,
    OP_RECURRENCE,
    OP_ROUTE,
    OP_EXPERTS, /* matmul */
    OP_COMBINE,
    OP_SELECT,
    OP_TAP,
} OpKind;

/* A step's tokens, or only those whose logits are wanted. */
typedef enum RowSet { ROWS_ALL, ROWS_WANTED, ROW_SET_COUNT } RowSet;

typedef struct Op {
    OpKind kind;
    union {
        Value inputs[MAX_OPERANDS]; /* Only OpTraits.n_inputs are valid: see FOR_EACH_INPUT. */
        EmbedOp embed;
        LookupOp lookup;
        NormOp norm;
        MatmulOp matmul;
        VectorOp by_vector;
        TimesOp times;
        ScaleHeadsOp scale_heads;
        SliceOp slice;
        SumOp sum;
        ActivateOp activate;
        BinaryOp binary;
        LerpOp lerp;
        TileHeadsOp tile_heads;
        AnglesOp angles;
        RopeOp rope;
        CacheWriteOp cache_write;
        ChooseBlocksOp choose_blocks;
        AttentionOp attention;
        ShiftMixOp shift_mix;
        ConvolveOp convolve;
        Rwkv7KeysOp rwkv7_keys;
        WkvBonusOp wkv_bonus;
        RecurrenceOp recurrence;
        RouteOp route;
        CombineOp combine;
        SelectOp select;
        TapOp tap;
    };
    Value out[MAX_OPERANDS]; /* They end at the first NO_VALUE. */
    SlotRange slot;          /* Its window or its matrices, if it has either. */
    size_t journal;          /* If it does: where its inputs begin in a row of a journal. */
    RowSet rows;             /* Of its results. */
    size_t stage;            /* The ops of a stage can run side by side; see OpTraits. */
    size_t layer;            /* It decides the op's device. */
    size_t pass;             /* See plan_next_pass(). */
} Op;

/* What an op writes that a sequence keeps from one step to the next. */
typedef enum StateKind {
    STATE_NONE,
    STATE_WINDOW, /* The last rows of its first input, oldest first, in the slot. */
    STATE_MATRIX, /* The [heads][key_size][value_size] of Op.recurrence, in the slot. */
    STATE_CACHE,  /* An entry for each token or block, in the cache of Op.cache_write. */
} StateKind;

typedef struct OpTraits {
    const char *name;
    size_t n_inputs;
    /* Its work divides by rows, so it can share a stage with a row-wise op that it feeds. */
    bool row_wise;
    bool reads_other_rows; /* Its inputs must be whole before it starts. */
    bool multiplies;       /* It uses Op.matmul. */
    StateKind state;
} OpTraits;

const OpTraits *op_traits(const Op *op);
Activation op_activation(const Op *op); /* The activation that it ends with, or ACT_NONE. */

static inline bool op_writes_slot(const Op *op)
{
    StateKind state = op_traits(op)->state;
    return state == STATE_WINDOW || state == STATE_MATRIX;
}

/* Each of these declares a pointer, and points it at every Value that is present. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `x` is declared here. */
#define FOR_EACH_INPUT(x, op)                             \
    for (__typeof__(&(op)->inputs[0]) x = (op)->inputs;   \
         x < (op)->inputs + op_traits(op)->n_inputs; x++) \
        if (*x)
#define FOR_EACH_RESULT(x, op) \
    for (const Value *x = (op)->out; x < (op)->out + MAX_OPERANDS && *x; x++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* A head's place in tiled order: the first head of every key head, then each one's second, and so
 * on. */
static inline size_t tiled_head(size_t head, size_t heads, size_t key_heads)
{
    return head % (heads / key_heads) * key_heads + head / (heads / key_heads);
}

#endif
