/* A model as a flat list of coarse operations, which every backend runs.
 *
 * A model function records the list once (ops.h), passes tidy it (passes.h), and a backend turns it
 * into a program. Each value is [rows, width], one row to a token, and is written once. */
#ifndef PLAN_PLAN_H
#define PLAN_PLAN_H

#include "base/memory.h"
#include "gander/hooks.h"
#include "quant/quant.h"

enum { WEIGHT_ROW_GROUP = 32 }; /* Rows reach a backend in groups that start at multiples of it. */

/* NVFP4 and FP8 have too little range to do without factors for their stored values. There is one
 * for each matrix or, in FP8, for each block of it. A block has 1 or WEIGHT_ROW_GROUP rows. Its
 * columns are all of the matrix's, or a power of two from FEWEST_SCALED_COLUMNS. */
typedef struct WeightScales {
    size_t rows, columns; /* That share a factor. Both are 0 if the weight has none. */
    const float *values;  /* [entries][blocks down][blocks across], once the weight is loaded. */
} WeightScales;

enum { FEWEST_SCALED_COLUMNS = 16 };

/* `count` matrices [rows, columns] in their backend's layout, `stride` bytes apart: one, or one for
 * each expert or head. Or else vectors: rows of plain F32. */
typedef struct Weight {
    size_t rows, columns;
    DataType type;
    bool is_vector;
    void *data;
    size_t count, stride;
    /* Set if the matrices stay in their file, as dense rows. Then this says where each begins. */
    const uint8_t *const *mapped;
    struct Copies *copies; /* On GPUs, in a model that has any. */
    bool away;             /* Those are the only ones, so there is no `data`. */
    size_t entry;          /* Which of its stack it is. */
    WeightScales scales;
} Weight;

static inline size_t scales_in_row(const Weight *w)
{
    return w->scales.columns ? divide_up(w->columns, w->scales.columns) : 0;
}

static inline size_t scales_in_matrix(const Weight *w)
{
    return w->scales.rows ? divide_up(w->rows, w->scales.rows) * scales_in_row(w) : 0;
}

/* The factors along one row of a matrix that has any. */
static inline const float *row_scales(const Weight *matrix, size_t row)
{
    return matrix->scales.values + matrix->entry * scales_in_matrix(matrix) +
           row / matrix->scales.rows * scales_in_row(matrix);
}

/* The factor of a matrix that has exactly one, and otherwise 1. */
static inline float weight_scale(const Weight *matrix)
{
    return scales_in_matrix(matrix) == 1 ? *row_scales(matrix, 0) : 1;
}

/* Multiplies a decoded row by its factors. */
static inline void apply_row_scales(const Weight *matrix, size_t row, float *values)
{
    for (size_t block = 0, i = 0; block < scales_in_row(matrix); block++) {
        float scale = row_scales(matrix, row)[block];
        for (size_t end = min_size(i + matrix->scales.columns, matrix->columns); i < end; i++)
            values[i] *= scale;
    }
}

static inline Weight weight_entry(const Weight *stack, size_t index)
{
    Weight entry = *stack;
    if (!stack->away)
        entry.data = stack->mapped ? (void *)stack->mapped[index]
                                   : (uint8_t *)stack->data + index * stack->stride;
    entry.entry = index;
    entry.count = 1;
    return entry;
}

typedef uint32_t Value; /* An index into Plan.values. */
enum { NO_VALUE = 0, MAX_OPERANDS = 6 };

/* backend/ref/ops.c is the definition of each. */
typedef enum OpKind {
    OP_EMBED,      /* weight[0][token] */
    OP_RMS_NORM,   /* in[0] over each of `heads`; weight: gain, bias; scalar: epsilon */
    OP_LAYER_NORM, /* The same, less the mean. Heads share a gain that is as wide as one. */
    OP_MATMUL,     /* activation(weight[0] in[0] + weight[1]) + in[1] */
    OP_BIAS,       /* in[0] + weight[0] */
    OP_SCALE,      /* in[0] weight[0] */
    OP_ACTIVATE,   /* activation(in[0]) */
    OP_ADD,        /* in[0] + in[1] */
    OP_MULTIPLY,   /* in[0] in[1] */
    OP_LERP,       /* in[0] + in[2] (in[1] - in[0]) */
    OP_TILE_HEADS, /* in[0], with its heads moved by tiled_head() */

    OP_ANGLES,      /* cos, then sin, of position times weight[0]; scalar: amplitude */
    OP_ROPE,        /* in[0], each of `heads` rotated by the angles in[1], in halves */
    OP_CACHE_WRITE, /* in: keys, values; slot: the cache. Its empty result orders the readers. */
    OP_ATTENTION,   /* in: queries, a cache write; slot: the cache; scalar: the scores' scale */
    /* The same on a latent cache. in[2]: the queries' rotated part; weight: each head's map from
     * its query to the latent, and from the latent to its value */
    OP_LATENT_ATTENTION,

    OP_SHIFT_MIX,  /* out[i] = x + weight[i] (previous x - x), or previous x; slot: the last x */
    OP_CONVOLVE,   /* activation(in[0] convolved with weight[0], + weight[1]); slot: its window */
    OP_RWKV7_KEYS, /* in: k, a; weight: k_k, k_a; out: the write key, the unit erase key */
    OP_WKV_BONUS,  /* in: r, k, v; v times each head's sum of r k weight[0] */
    /* Recurrences on the matrix state at `slot`. in: r, log decay, k, v, and then: */
    OP_WKV6,       /* nothing */
    OP_WKV7,       /* a, the erase key */
    OP_DELTA_RULE, /* beta. It and the decay are one to a head, and heads may share r and k. */

    OP_ROUTE, /* in: router logits; weight: a bias for ranking; out: chosen experts, their shares */
    OP_EXPERTS, /* activation(weight[0][e] x) for each e of in[1]; x is in[0], or its part for e */
    OP_COMBINE, /* The parts of in[0], summed with the shares in[1]. */

    OP_SELECT, /* The rows of in[0] whose logits are wanted. */
    OP_TAP, /* Copies each in[i] to out[i] by way of the host, which may edit it; slot: its Probe */
} OpKind;

typedef enum Activation {
    ACT_NONE,
    ACT_SIGMOID,
    ACT_TANH,
    ACT_SILU,
    ACT_RELU_SQUARED,
    ACT_RWKV7_DECAY, /* -exp(-1/2) sigmoid(x), a logarithm */
    ACT_NEGATIVE_EXP,
    ACT_SOFTPLUS,
    ACT_COUNT,
} Activation;

/* How a router's logits choose experts. Scores are their softmax or sigmoid. Experts come in
 * groups, which rank by their best score, or with a bias by the sum of their best two. */
typedef struct Routing {
    size_t chosen, groups, chosen_groups;
    bool sigmoid;
    bool normalize; /* The chosen scores are made to sum to 1, before `scale`. */
    float scale;
} Routing;

/* A step's tokens, or only those whose logits are wanted. */
typedef enum RowSet { ROWS_ALL, ROWS_WANTED, ROW_SET_COUNT } RowSet;

/* What the host touches at a tap besides its values, in the memory that each Span points to. */
typedef struct Reach {
    enum { REACH_NOTHING, REACH_READS_SLOT, REACH_WRITES_SLOT, REACH_READS_CACHE } kind;
    size_t first, count; /* Floats of the slot, which a writer also reads; or one cache's index. */
} Reach;

typedef struct Op {
    OpKind kind;
    Value in[MAX_OPERANDS], out[MAX_OPERANDS];
    const Weight *weight[MAX_OPERANDS];
    Activation activation;
    size_t heads, key_heads, slot;
    size_t journal; /* If it writes the slot: where its inputs begin in a journal's row. */
    float scalar;
    Routing routing;
    Reach reach;
    RowSet rows;  /* Of its results. */
    size_t stage; /* The ops of a stage can run side by side; see OpTraits. */
    size_t layer; /* Which decides its device. */
} Op;

typedef struct OpTraits {
    const char *name;
    /* Its work divides by rows, so it can share a stage with a row-wise op that it feeds. */
    bool row_wise;
    bool reads_other_rows; /* Its inputs must be whole before it starts. */
    bool has_effect;       /* It writes state or calls hooks, so it runs, and on every row. */
    bool writes_slot;
} OpTraits;

const OpTraits *op_traits(OpKind kind);

typedef struct ValueInfo {
    size_t width;
    RowSet rows;
    size_t offset; /* In bytes per row: a buffer for n rows starts at n * offset in its arena. */
} ValueInfo;

/* What a sequence keeps, and where hooks can go. Recording finds these out, so models do not
 * declare them, and they are the same whatever is hooked. */
typedef struct SlotTensor {
    gander_tensor tensor;
    size_t offset; /* In floats, within the sequence's slot. */
} SlotTensor;

/* A position's entry is each head's key, then each head's value. A latent cache has one head, whose
 * `key` is the latent, and whose `value` is the rotated key that all heads share. */
typedef struct Cache {
    size_t heads, key_size, value_size;
    bool latent;
    size_t layer;
    size_t offset;             /* In bytes, within a page. Set by the backend's layout. */
    const char *names[2];      /* Of the keys and the values. */
    const Weight *frequencies; /* Of the RoPE that turned its keys, or NULL. */
} Cache;

/* What the host does at a tap; src/hooks has a function for each. */
typedef enum ProbeKind {
    PROBE_VALUE,
    PROBE_NORM,
    PROBE_ROUTER,
    PROBE_RESULTS,
    PROBE_LATENT_HEADS,
    PROBE_ATTENTION,
    PROBE_RECURRENCE_IN,
    PROBE_RECURRENCE_OUT,
} ProbeKind;

/* The points of the probes that have several. */
enum { NORM_SCALE, NORM_NORMALIZED };
enum { ROUTER_SCORES, ROUTER_INDICES };
enum { LATENT_Q, LATENT_K, LATENT_V };
enum { ATTENTION_SCORES, ATTENTION_PATTERN };
enum {
    SCAN_WRITE,
    SCAN_ERASE,
    SCAN_DELTA,
    SCAN_STATE,
    SCAN_READ_STATE,
    SCAN_ATTENTION,
    SCAN_CARRIED,
    MAX_PROBE_POINTS,
};

typedef struct Probe {
    ProbeKind kind;
    Op subject; /* The op that it looks into, as it was recorded. */
    size_t points[MAX_PROBE_POINTS];
} Probe;

typedef struct Plan {
    Op *ops;
    ValueInfo *values;
    SlotTensor *slot_tensors;
    Cache *caches;
    gander_point *points;
    Probe *probes;
    size_t n_ops, n_values, n_slot_tensors, n_caches, n_points, n_probes;
    size_t slot_floats, journal_floats;
    Value logits;
    size_t arena_row_bytes[ROW_SET_COUNT];

    /* While recording. */
    const bool *hooked; /* By hook point; NULL for none. */
    size_t layer;       /* Names taps and state; NO_LAYER outside the blocks. */
    bool out_of_memory; /* Sticky, so that models need no checks. */
    size_t op_capacity, value_capacity, slot_tensor_capacity, cache_capacity;
    size_t point_capacity, probe_capacity;
    Arena names;
} Plan;

#define NO_LAYER GANDER_NO_LAYER
#define NO_POINT SIZE_MAX

void plan_begin(Plan *p, const bool *hooked);
void plan_free(Plan *p);

Value plan_add_value(Plan *p, size_t width);
void plan_add_op(Plan *p, const Op *op);
const char *plan_name(Plan *p, const char *format, ...) PRINTF_LIKE(2); /* The plan owns it. */

static inline size_t plan_width(const Plan *p, Value x)
{
    return x ? p->values[x].width : 0;
}

/* How many floats of the slot an op that writes it has. */
static inline size_t op_slot_floats(const Plan *p, const Op *op)
{
    if (op->kind == OP_SHIFT_MIX || op->kind == OP_CONVOLVE)
        return (op->kind == OP_CONVOLVE ? op->weight[0]->rows - 1 : 1) * plan_width(p, op->in[0]);
    return plan_width(p, op->in[2]) / op->key_heads * plan_width(p, op->in[3]);
}

/* Where a head goes when each key head's first head comes first, then each one's second, and so on.
 */
static inline size_t tiled_head(size_t head, size_t heads, size_t key_heads)
{
    return head % (heads / key_heads) * key_heads + head / (heads / key_heads);
}

/* One line for each op. Released with free(); NULL when out of memory. */
char *plan_print(const Plan *p);

#endif
