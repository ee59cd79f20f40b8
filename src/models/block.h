/* A block is a part of a model, such as attention. It has a struct that holds its sizes, settings
 * and weights, a function that records its ops, and a table that says how files hold each weight.
 * The same table serves loading, converting and making dummies. */
#ifndef MODELS_BLOCK_H
#define MODELS_BLOCK_H

#include "plan/ops.h"

#include <stddef.h>

/* Whether a block has a weight that only some models do. A bool converts to it. */
typedef enum Presence { ABSENT, PRESENT, IF_IN_FILE } Presence;

/* A table refers to members of the block's struct, whose type its file has defined as SELF. FIELD()
 * names a weight, SIZE() a size_t, and WHEN() a Presence. */
typedef size_t Member;
enum { ONE = 0, ALWAYS = 0 }; /* These stand for SIZE() and WHEN() where no member is needed. */

/* clang-format off */
/* NOLINTBEGIN(bugprone-macro-parentheses): a member's name takes none. */
#define FIELD(name) offsetof(SELF, name)
#define SIZE(name) _Generic(((SELF *)0)->name, size_t: FIELD(name) + 1)
#define WHEN(name) _Generic(((SELF *)0)->name, Presence: FIELD(name) + 1)

/* Rows of a table. What follows the sizes fills the rest of a WeightSpec, from its names on. */
#define MATRIX(field, role, rows, columns, ...) \
    {FIELD(field), role, SIZE(rows), SIZE(columns), __VA_ARGS__}
#define VECTOR(field, length, ...) {FIELD(field), ROLE_VECTOR, SIZE(length), ONE, __VA_ARGS__}
#define LINEAR(field, rows, columns, hf, gguf, flags, has_bias) \
    MATRIX(field.matrix, ROLE_MATRIX, rows, columns, {hf ".weight", gguf ".weight"}, flags), \
    VECTOR(field.bias, rows, {hf ".bias", gguf ".bias"}, flags, WHEN(has_bias))
/* NOLINTEND(bugprone-macro-parentheses) */

#define TABLE(rows) rows, COUNT_OF(rows)
#define PARTS(...) sizeof((size_t[]){__VA_ARGS__}) / sizeof(size_t), {__VA_ARGS__}
#define IN_GROUPS(n_parts, count) .n_grouped = (n_parts), .groups = SIZE(count)
/* clang-format on */

static inline size_t member_size(const void *self, Member size)
{
    return size == ONE ? 1 : *(const size_t *)((const char *)self + size - 1);
}

static inline Presence member_presence(const void *self, Member when)
{
    return when == ALWAYS ? PRESENT : *(const Presence *)((const char *)self + when - 1);
}

typedef struct Linear {
    const Weight *matrix, *bias; /* The bias may be NULL. */
} Linear;

static inline Value linear(Plan *p, Linear w, Value x)
{
    return op_bias(p, op_matmul(p, w.matrix, x), w.bias);
}

typedef enum WeightRole {
    ROLE_VECTOR,
    ROLE_MATRIX,
    ROLE_SENSITIVE,   /* Small, and its error goes far: it keeps 8 bits or more. */
    ROLE_LOW_RANK,    /* Never requantised. Some layouts transpose it. */
    ROLE_UNQUANTISED, /* Routers, for example. */
    ROLE_EMBEDDING,
    ROLE_HEAD, /* The embedding stands in for it in a tied model. */
    /* For op_lookup(). It stays in its file, in the file's type, and may be in shards. The block's
     * size for its rows is the least that it may have, until binding sets the true number. */
    ROLE_TABLE,
} WeightRole;

enum {
    WEIGHT_DEAD_IN_FIRST_LAYER = 1 << 0, /* Whatever a file holds there is ignored. */
    WEIGHT_ROTATED = 1 << 1,             /* Its rows are heads that RoPE turns. */
    WEIGHT_GAIN = 1 << 2,                /* Its values lie around 1. */
    WEIGHT_CENTERED = 1 << 3,            /* A layout that centers gains leaves that 1 out. */
    WEIGHT_LOGARITHM = 1 << 4,           /* Outside GGUF, files hold ln(-w). */
    /* Its rows, or its columns, are heads that a layout may tile: the first head of each group,
     * then the second of each, and so on. Columns are tiled in memory whatever the file, since
     * quantised blocks can span heads. */
    WEIGHT_TILED = 1 << 5,
    WEIGHT_TILED_COLUMNS = 1 << 6,
    /* The shapes in which a vector is written: [1, 1, n] outside GGUF, or [heads, size]. */
    WEIGHT_BROADCAST = 1 << 7,
    WEIGHT_BY_HEAD = 1 << 8,
    WEIGHT_FLAT_IN_GGUF = 1 << 9,
    WEIGHT_FAVOURED = 1 << 10, /* Some mixes give it more bits. So must its fusion's other parts. */
    WEIGHT_PRECISE = 1 << 11, /* Every mix gives it 8 bits or more, as if it were ROLE_SENSITIVE. */
    /* More shapes in which a vector is written. */
    WEIGHT_FLAT_OUTSIDE_GGUF = 1 << 12,
    WEIGHT_COLUMN_IN_GGUF = 1 << 13,     /* [n, 1] */
    WEIGHT_INPUT_AXIS_IN_GGUF = 1 << 14, /* Taps are [channels, 1, taps], as in PyTorch. */
    WEIGHT_UNSCALED = 1 << 15,           /* GGUF's X.scale is a weight of its own. */
    /* Each row is a convolution's square filter for each channel. In a fusion, an axis for the
     * parts follows the channels. */
    WEIGHT_FILTERS = 1 << 16,
};

/* Names come in this order. A layer's follow "model.layers.N.", "blk.N." or "blocks.N.". An '@'
 * stands for an expert's or a shard's number. A weight with no name of BlinkDL's keeps Hugging
 * Face's. */
typedef enum Naming { NAMING_HF, NAMING_GGUF, NAMING_BLINKDL, NAMING_COUNT } Naming;

typedef struct WeightSpec {
    size_t field;
    WeightRole role;
    Member rows, columns;            /* Vectors are columns here, and rows in memory. */
    const char *names[NAMING_COUNT]; /* NULL where only a fusion holds it. */
    unsigned flags;
    Member when;  /* The Presence that says whether the block has this weight. */
    Member count; /* For a stack of matrices, such as one for each expert. */
} WeightSpec;

enum { MAX_PARTS = 6 };

/* A tensor that holds the rows of several weights. Parts that a model lacks take no room. */
typedef struct Fusion {
    const char *names[NAMING_COUNT];
    size_t n_parts, fields[MAX_PARTS];
    /* The first n_grouped parts take turns, each giving its share of rows to each group. */
    size_t n_grouped;
    Member groups;
    bool stacked;      /* The parts have one shape, and an axis of their own. */
    bool flat;         /* The parts' `count` has no axis. */
    bool turns_first;  /* It holds the transpose of its first part. */
    bool side_by_side; /* The parts have one shape, and share each row. Groups divide the row. */
    bool only_if_tied; /* In other models, a tensor of this name is another weight. */
    /* A weight is written under its own name, or else in its first fusion. A later fusion is used
     * instead if it is `preferred` and its `when` is present. */
    bool preferred;
    Member when;
} Fusion;

typedef struct WeightTable {
    const WeightSpec *weights;
    size_t n_weights;
    const Fusion *fusions;
    size_t n_fusions;

    /* The sizes that some flags need. */
    Member head_size;          /* WEIGHT_ROTATED and WEIGHT_BY_HEAD; a filter's side. */
    Member pairs;              /* WEIGHT_ROTATED: how many pairs of a head's rows turn. */
    Member heads, tile_groups; /* WEIGHT_TILED and WEIGHT_TILED_COLUMNS. */
    /* WEIGHT_DEAD_IN_FIRST_LAYER: GGUF writes it with the second size in place of the first. */
    Member dead_size[2];
} WeightTable;

#endif
