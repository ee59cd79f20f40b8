/* How the CPU lays out a matrix: in panels of 32 rows, interleaved so that each vector lane owns a
 * row. Activations are then broadcast and no sum ever crosses lanes, so an output is accumulated
 * in column order whatever the tile, the batch or the thread. The size is that of the file. */
#ifndef BACKEND_CPU_PANEL_H
#define BACKEND_CPU_PANEL_H

#include "plan/plan.h"

enum {
    PANEL_ROWS = 32,
    QUAD = 4, /* The bytes that one lane of a dot-product instruction takes. */
    BLOCK_QUADS = QUANT_BLOCK / QUAD,
    QUAD_BYTES = PANEL_ROWS * QUAD,
};

/* A float panel is [columns][32 rows]. A quantised one is a run of blocks, each the file's blocks
 * of 32 rows, transposed: they are cut into fields, mostly quads, and the field at offset n of each
 * row's block goes to offset 32 n, beside its fellows.
 *
 * X(type, values in a block, what it unpacks to, bytes before its quads, bytes after them) */
#define BLOCK_PANELS(X) FIELD_PANELS(X) CODEBOOK_PANELS(X)

/* The formats whose codes are bit fields. */
#define FIELD_PANELS(X)                  \
    X(Q8_0, QUANT_BLOCK, BYTES, 2, 0)    \
    X(Q4_0, QUANT_BLOCK, NIBBLES, 2, 0)  \
    X(Q4_1, QUANT_BLOCK, CODES4, 4, 0)   \
    X(Q5_0, QUANT_BLOCK, CODES5, 2, 0)   \
    X(Q5_1, QUANT_BLOCK, CODES5, 4, 0)   \
    X(Q2_K, SUPER_BLOCK, NARROW5, 0, 4)  \
    X(Q3_K, SUPER_BLOCK, NARROW5, 0, 2)  \
    X(Q4_K, SUPER_BLOCK, CODES4, 4, 0)   \
    X(Q5_K, SUPER_BLOCK, CODES5, 4, 0)   \
    X(Q6_K, SUPER_BLOCK, CODES6, 0, 2)   \
    X(IQ4_NL, QUANT_BLOCK, BYTES, 2, 0)  \
    X(IQ4_XS, SUPER_BLOCK, BYTES, 4, 0)  \
    X(MXFP4, QUANT_BLOCK, CODES5, 1, 0)  \
    X(NVFP4, NVFP4_BLOCK, NARROW5, 0, 0) \
    X(Q1_0, Q1_0_BLOCK, CODES4, 2, 0)    \
    X(Q2_0, Q2_0_BLOCK, CODES4, 2, 0)    \
    X(TQ1_0, SUPER_BLOCK, CODES4, 0, 2)  \
    X(TQ2_0, SUPER_BLOCK, CODES4, 0, 2)

#define CODEBOOK_PANELS(X)                \
    X(IQ1_S, SUPER_BLOCK, CODES4, 2, 0)   \
    X(IQ1_M, SUPER_BLOCK, NARROW5, 0, 0)  \
    X(IQ2_XXS, SUPER_BLOCK, CODES7, 2, 0) \
    X(IQ2_XS, SUPER_BLOCK, CODES7, 2, 0)  \
    X(IQ2_S, SUPER_BLOCK, CODES7, 2, 0)   \
    X(IQ3_XXS, SUPER_BLOCK, CODES7, 2, 0) \
    X(IQ3_S, SUPER_BLOCK, CODES4, 2, 0)

#define PANEL_NAME(type, ...) PANEL_##type,

typedef enum PanelFormat {
    PANEL_F32,
    PANEL_F16,
    PANEL_BF16,
    PANEL_F8_E4M3,
    PANEL_SCALED_BYTES, /* The 8-bit cache's: each column is 32 signed bytes, then an F32 scale. */
    BLOCK_PANELS(PANEL_NAME)
    /* For many tokens, every block format unpacks to one of these, which share one GEMM. 32 columns
     * are F32 scales, any F32 minima, and a byte for each code. */
    PANEL_BYTES,   /* scale code, signed, as the ISA wants it */
    PANEL_NIBBLES, /* scale (code - 8) */
    PANEL_CODES6,  /* scale (code - 32), with a scale for every 16 columns */
    PANEL_CODES7,  /* scale (code - 64), likewise */
    PANEL_NARROW5, /* scale code + min, likewise, for codes of up to 5 bits */
    PANEL_CODES4,  /* scale code + min */
    PANEL_CODES5,
    PANEL_FORMAT_COUNT,
} PanelFormat;

/* 32 activations in 8 bits: the one format that every integer kernel reads. */
typedef struct ActivationBlock {
    float scale;
    /* What undoes the offset in unsigned weights: the values' sum times -8, and each half's times
     * -32. */
    float offset, half_offsets[2];
    int8_t codes[QUANT_BLOCK];
} ActivationBlock;

typedef struct PanelTraits {
    size_t block_values, block_bytes; /* The bytes are those of all 32 rows. */
    PanelFormat unpacked;
    size_t before_quads, after_quads;
} PanelTraits;

#define PANEL_TRAITS(type, values, unpacked, before, after) \
    [PANEL_##type] = {values, PANEL_ROWS * sizeof(Block##type), PANEL_##unpacked, before, after},

/* This is in the header so that a kernel for a constant format can fold it at compile time. */
static const PanelTraits panel_traits[PANEL_FORMAT_COUNT] = {
    [PANEL_F32] = {1, PANEL_ROWS * sizeof(float)},
    [PANEL_F16] = {1, PANEL_ROWS * sizeof(uint16_t)},
    [PANEL_BF16] = {1, PANEL_ROWS * sizeof(uint16_t)},
    [PANEL_F8_E4M3] = {1, PANEL_ROWS},
    [PANEL_SCALED_BYTES] = {1, PANEL_ROWS + sizeof(float)},
    [PANEL_BYTES] = {QUANT_BLOCK, (1 + BLOCK_QUADS) * QUAD_BYTES, PANEL_BYTES},
    [PANEL_NIBBLES] = {QUANT_BLOCK, (1 + BLOCK_QUADS) * QUAD_BYTES, PANEL_NIBBLES},
    [PANEL_CODES4] = {QUANT_BLOCK, (2 + BLOCK_QUADS) * QUAD_BYTES, PANEL_CODES4},
    [PANEL_CODES5] = {QUANT_BLOCK, (2 + BLOCK_QUADS) * QUAD_BYTES, PANEL_CODES5},
    [PANEL_CODES6] = {QUANT_BLOCK, (2 + BLOCK_QUADS) * QUAD_BYTES, PANEL_CODES6},
    [PANEL_CODES7] = {QUANT_BLOCK, (2 + BLOCK_QUADS) * QUAD_BYTES, PANEL_CODES7},
    [PANEL_NARROW5] = {QUANT_BLOCK, (4 + BLOCK_QUADS) * QUAD_BYTES, PANEL_NARROW5},
    BLOCK_PANELS(PANEL_TRAITS)};

static inline bool panel_is_float(PanelFormat format)
{
    return format <= PANEL_SCALED_BYTES;
}

static inline bool panel_has_codebook(PanelFormat format)
{
    return format >= PANEL_IQ1_S && format < PANEL_BYTES;
}

static inline bool panel_is_unpacked(PanelFormat format)
{
    return format >= PANEL_BYTES;
}

/* The size of one panel's whole blocks among its first `columns` columns. */
static inline size_t panel_bytes(PanelFormat format, size_t columns)
{
    const PanelTraits *t = &panel_traits[format];
    return (columns >> __builtin_ctzl(t->block_values)) * t->block_bytes; /* A power of two. */
}

PanelFormat panel_format(DataType type);

size_t packed_bytes(const Weight *matrix);

/* Packs up to 32 dense rows into their panel. The lanes of rows that it lacks stay as they are. */
void pack_panel(const Weight *matrix, size_t first_row, size_t n_rows, const uint8_t *rows);

/* The same for some columns of longer rows, into a matrix that is one panel of just those. */
void pack_piece(const Weight *piece, size_t n_rows, const uint8_t *rows, size_t row_stride);

/* Decodes rows, so that a tied embedding needs no second copy. Whole panels are fastest. */
void unpack_rows(float *out, const Weight *matrix, size_t first_row, size_t n_rows);

#endif
