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

/* A float panel is [columns][32 rows]. A quantised one is a run of blocks, each 32 scales and then
 * codes as [quads][32 rows][4 bytes]. */
typedef enum PanelFormat {
    PANEL_F32,
    PANEL_F16,
    PANEL_BF16,
    PANEL_Q8_0,
    PANEL_Q4_0,
    /* Unpacked for many tokens: F32 scales, and a byte for each code as the ISA wants it. */
    PANEL_BYTES,
    PANEL_NIBBLES, /* The same, for codes small enough to be summed in 16 bits. */
    PANEL_FORMAT_COUNT,
} PanelFormat;

/* 32 activations in 8 bits: the one format that every integer kernel reads. */
typedef struct ActivationBlock {
    float scale;
    int32_t correction; /* -8 times the codes' sum: undoes the offset in unsigned weights. */
    int8_t codes[QUANT_BLOCK];
} ActivationBlock;

static inline bool panel_is_float(PanelFormat format)
{
    return format <= PANEL_BF16;
}

static inline size_t panel_scale_bytes(PanelFormat format)
{
    return PANEL_ROWS * (format >= PANEL_BYTES ? sizeof(float) : sizeof(uint16_t));
}

/* The size of `columns` columns of one panel. */
static inline size_t panel_bytes(PanelFormat format, size_t columns)
{
    if (panel_is_float(format))
        return columns * PANEL_ROWS * (format == PANEL_F32 ? sizeof(float) : sizeof(uint16_t));
    size_t quads = format == PANEL_Q4_0 ? BLOCK_QUADS / 2 : BLOCK_QUADS;
    return columns / QUANT_BLOCK * (panel_scale_bytes(format) + quads * QUAD_BYTES);
}

PanelFormat panel_format(DataType type);

size_t packed_bytes(const Weight *matrix);

/* Packs up to 32 dense rows into their panel, whose memory is zeroed. */
void pack_panel(const Weight *matrix, size_t first_row, size_t n_rows, const uint8_t *rows);

/* Decodes one row, so that a tied embedding needs no second copy. */
void unpack_row(float *out, const Weight *matrix, size_t row);

#endif
