/* What lies in a GPU's memory. C, C++ and shaders share these structs, so they hold only 32- and
 * 64-bit scalars, each at its natural alignment, with no hidden padding.
 *
 * A value of the plan is dense F32 [rows, width]. It starts at a multiple of 64 bytes, so its rows
 * are aligned only as far as its width makes them. Vector weights are the same. */
#ifndef BACKEND_GPU_LAYOUT_H
#define BACKEND_GPU_LAYOUT_H

#include <stdint.h>

typedef uint64_t GpuAddress; /* Of a byte, as kernels see it. 0 is none. */

enum {
    GPU_PAGE_TOKENS = 64,
    GPU_ROW_ALIGNMENT = 16,
    GPU_Q8_NUMBERS = 32, /* A block of a q8_0 cache is an F32 scale, and then so many int8 codes. */
    GPU_Q8_BYTES = 36,
};

/* A stack of matrices, or the same run of rows from each, if one allocation cannot hold them all.
 * A row is the file's blocks, padded with zeros to a multiple of GPU_ROW_ALIGNMENT bytes. Row i of
 * entry e is at data + e * entry_bytes + i * row_bytes, and is aligned likewise.
 *
 * Rows of FP8 or of blocks may go on with F32 scales, from byte `scales_at`. The weight in column c
 * is then its code's value times scale c >> scale_shift. At least 16 columns share a scale, and in
 * a block format all do. */
typedef struct GpuMatrix {
    GpuAddress data;
    uint64_t entry_bytes;
    uint32_t type; /* A DataType, which is GGUF's id: any that has a decoder in src/quant. */
    uint32_t rows, columns; /* Any numbers, but that a row is whole blocks. */
    uint32_t row_bytes;
    uint32_t scales_at, scale_shift; /* Both are 0 if it has no scales. */
    GpuAddress codebooks;            /* The words of quant/codebooks.h, if the type needs them. */
} GpuMatrix;

/* One cache's part of every page of its group. A position's entry is each head's key, then each
 * head's value:
 *
 *     entry      = pages[position / 64 * n_groups + group] + offset + position % 64 * entry_bytes
 *     key of h   = entry + h * key_bytes
 *     value of h = entry + heads * key_bytes + h * value_bytes
 *
 * A cache of the source has one group, and its pages follow the span's own. In a cache of block
 * keys, a block's last token stands for it, and its entry is number position % 64 / block_size.
 *
 * Each of these runs is aligned to GPU_ROW_ALIGNMENT. It holds F32, F16 rounded to nearest even, or
 * q8_0 blocks: scale = the largest magnitude / 127, code = number / scale rounded to nearest, or 0.
 * Padding, and entries not yet written, hold anything, NaN included: mask by selection. */
typedef struct GpuCache {
    uint64_t offset;
    uint32_t type; /* TYPE_F32, TYPE_F16 or TYPE_Q8_0. */
    uint32_t heads, key_size, value_size;
    uint32_t key_bytes, value_bytes, entry_bytes;
    uint32_t latent; /* One head, whose key is the latent and whose value is the rotated key. */
    uint32_t group, n_groups;
    uint32_t of_source;
    uint32_t block_size;          /* Or 0, for an entry at every position. */
    uint32_t block_start, unused; /* The position at which the first block begins. */
} GpuCache;

/* The step's tables hold all that differs between two runs of one list of launches. */

/* One sequence's consecutive rows. Among the wanted rows, n_rows may be 0. */
typedef struct GpuSpan {
    GpuAddress slot;    /* F32. A launch's `slot` counts floats from here, in multiples of 16. */
    GpuAddress pages;   /* Its page table, of GpuAddress. A page that is not here has 0. */
    GpuAddress journal; /* F32 rows, for its first n_journaled rows. */
    uint32_t first_row, n_rows;
    uint32_t position; /* Of the first row, in the cache. */
    uint32_t n_journaled;
    uint32_t first_source_page; /* Where the source's pages begin in the page table. */
    uint32_t source_length;
} GpuSpan;

typedef struct GpuRow {
    uint32_t span, token;
    uint32_t source; /* Its index among all rows, which for a wanted row is not its own. */
    uint32_t position;
} GpuRow;

/* The rows that a launch works on: all of a step's, or those whose logits are wanted. */
typedef struct GpuRows {
    GpuAddress rows, spans;   /* GpuRow[n_rows], GpuSpan[n_spans] */
    uint32_t n_rows, n_spans; /* Never 0. Either may pass 65,535. */
    uint32_t longest;         /* No span has more rows. */
    uint32_t unused;
} GpuRows;

/* How to choose one sequence's next token. See GpuSample. */
typedef struct GpuSampler {
    GpuAddress logits; /* F32 [vocabulary], or 0 to leave this sequence out. */
    GpuAddress biases; /* The same shape, or 0. */
    GpuAddress counts; /* The same shape, or 0 for no penalties. -1 for a token never seen. */
    float temperature, top_p, min_p; /* Each is off at 0, as is top_k. */
    uint32_t top_k;
    float presence_penalty, frequency_penalty, penalty_decay;
    float uniform;   /* From 0 up to 1. */
    int32_t counted; /* A token to count first, or -1. */
    uint32_t unused;
} GpuSampler;

typedef struct GpuSampled {
    int32_t token; /* -1 if a score is NaN or +infinity, or all are -infinity. */
    float logprob; /* Of the token, from the raw logits. */
} GpuSampled;

#endif
