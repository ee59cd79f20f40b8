/* A block is a part of a layer: a table of its weights, and a function that records its ops. The
 * same table drives loading, converting and making dummies. */
#ifndef MODELS_BLOCK_H
#define MODELS_BLOCK_H

#include "plan/ops.h"

#include <stddef.h>

/* The sizes that shapes are written in. One that the settings leave at 0 is taken from the first
 * matrix that has it. */
typedef enum Dim {
    DIM_ONE,
    DIM_VOCABULARY,
    DIM_WIDTH,
    DIM_FFN,

    DIM_HEADS,
    DIM_KV_HEADS,
    DIM_HEAD_SIZE, /* In latent attention, of the rotated part alone. */
    DIM_PAIRS,     /* That RoPE turns. */
    DIM_QUERIES,   /* All heads together, as are the keys. */
    DIM_KEYS,

    DIM_LATENT,
    DIM_QUERY_RANK, /* The width, where queries are projected in one step. */
    DIM_PLAIN_SIZE,
    DIM_VALUE_SIZE,
    DIM_PLAIN_QUERIES,
    DIM_VALUES,

    DIM_EXPERTS,
    DIM_EXPERT_FFN,
    DIM_SHARED_FFN,

    DIM_STATE_HEADS,
    DIM_STATE_KEY_HEADS,
    DIM_STATE_KEYS,
    DIM_STATE_VALUES,
    DIM_STATE_VALUE_SIZE,
    DIM_TAPS,

    DIM_MIX_RANK,
    DIM_DECAY_RANK,
    DIM_RATE_RANK,
    DIM_VALUE_RANK,
    DIM_GATE_RANK,
    DIM_COUNT,
} Dim;

/* What only some models have. */
enum {
    HAS_QKV_BIAS = 1 << 0,
    HAS_OUTPUT_BIAS = 1 << 1,
    HAS_FFN_BIAS = 1 << 2,
    HAS_QK_NORM = 1 << 3,
    HAS_GATE = 1 << 4, /* On the output of attention, or of RWKV-7's time mix. */
    HAS_GROUP_NORM = 1 << 5,
    HAS_ROPE_DIVISORS = 1 << 6,
    HAS_QUERY_RANK = 1 << 7,
    HAS_ROUTER_BIAS = 1 << 8,
    HAS_SHARED_EXPERT = 1 << 9,
    HAS_SHARED_GATE = 1 << 10,

    /* These say how files hold the weights. */
    HAS_CENTERED_GAINS = 1 << 11, /* See WEIGHT_CENTERED. */
    HAS_TILED_HEADS = 1 << 12,    /* See WEIGHT_TILED. */
    HAS_GROUPED_PROJECTIONS = 1 << 13,
    HAS_ROPE_IN_HALVES = 1 << 14, /* Against its layout's habit. */
    HAS_UNTILED_GGUF = 1 << 15,   /* The same, for HAS_TILED_HEADS. */
};

typedef enum WeightRole {
    ROLE_VECTOR,
    ROLE_MATRIX,
    ROLE_SENSITIVE, /* Small, and its error goes far: it keeps 8 bits or more. */
    ROLE_LOW_RANK,  /* Never requantised. Some layouts transpose it. */
    ROLE_ROUTER,    /* Never quantised. */
    ROLE_EMBEDDING,
    ROLE_HEAD, /* The embedding stands in for it in a tied model. */
} WeightRole;

enum {
    WEIGHT_DEAD_IN_FIRST_LAYER = 1 << 0, /* Whatever a file holds there is ignored. */
    WEIGHT_ROTATED = 1 << 1,             /* Its rows are heads that RoPE turns. */
    WEIGHT_GAIN = 1 << 2,                /* Its values lie around 1. */
    WEIGHT_CENTERED = 1 << 3,            /* With HAS_CENTERED_GAINS, only GGUF includes that 1. */
    WEIGHT_LOGARITHM = 1 << 4,           /* Outside GGUF, files hold ln(-w). */
    /* Its rows, or columns, are the state's heads. With HAS_TILED_HEADS, GGUF has the first head of
     * each key head, then the second of each, and so on. Columns are so in memory too,
     * whatever the file, since quantised blocks can span heads. */
    WEIGHT_TILED = 1 << 5,
    WEIGHT_TILED_COLUMNS = 1 << 6,
    /* The shapes in which a vector is written: [1, 1, n] outside GGUF, or [heads, size]. */
    WEIGHT_BROADCAST = 1 << 7,
    WEIGHT_BY_HEAD = 1 << 8,
    WEIGHT_FLAT_IN_GGUF = 1 << 9,
    WEIGHT_FAVOURED = 1 << 10, /* Some mixes give it more bits. So must its fusion's other parts. */
    WEIGHT_PRECISE = 1 << 11, /* Every mix gives it 8 bits or more, as if it were ROLE_SENSITIVE. */
};

/* Names come in this order. A layer's follow "model.layers.N.", "blk.N." or "blocks.N.". An '@'
 * stands for an expert's number. A weight with no name of BlinkDL's keeps Hugging Face's. */
typedef enum Naming { NAMING_HF, NAMING_GGUF, NAMING_BLINKDL, NAMING_COUNT } Naming;

typedef struct WeightSpec {
    size_t field; /* The offset of its `const Weight *` in the block's struct. */
    WeightRole role;
    Dim rows, columns;               /* Vectors are columns here, and rows in memory. */
    const char *names[NAMING_COUNT]; /* NULL where only a fusion holds it. */
    unsigned flags;
    unsigned features; /* It exists in models that have all of these. */
    Dim count;         /* Of such matrices. */
} WeightSpec;

enum { MAX_PARTS = 6 };

/* A tensor that holds the rows of several weights. Parts that a model lacks take no room. */
typedef struct Fusion {
    const char *names[NAMING_COUNT];
    size_t n_parts, fields[MAX_PARTS];
    /* The first n_grouped parts take turns, each giving its share of rows to each group. */
    size_t n_grouped;
    Dim groups;
    bool stacked;      /* The parts have one shape, and an axis of their own. */
    bool flat;         /* The parts' `count` has no axis. */
    bool turns_first;  /* It holds the transpose of its first part. */
    bool only_if_tied; /* In other models, a tensor of this name is another weight. */
    /* A weight is written under its own name, or else in its first fusion; unless a later one is
     * preferred, always or for models with some feature. */
    bool preferred;
    unsigned preferred_for;
} Fusion;

#define PARTS(...)                                    \
    sizeof((size_t[]){__VA_ARGS__}) / sizeof(size_t), \
    {                                                 \
        __VA_ARGS__                                   \
    }

#define IN_GROUPS(n_parts, dim) .n_grouped = (n_parts), .groups = (dim)

typedef struct Network Network;

/* What the blocks share while a plan is recorded. */
typedef struct Scope {
    const Network *network;
    const size_t *dims;
    Value angles;  /* RoPE's. */
    Value first_v; /* RWKV-7: layer 0's value of the same token. */
} Scope;

typedef struct Block {
    size_t size; /* Of the struct that holds its weights. */
    const WeightSpec *weights;
    size_t n_weights;
    const Fusion *fusions;
    size_t n_fusions;
    Value (*record)(Plan *p, Scope *s, const void *weights, Value x);
} Block;

#define TABLE(rows) rows, COUNT_OF(rows)

#endif
