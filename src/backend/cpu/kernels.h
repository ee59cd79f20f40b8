/* The CPU's inner loops, as one table for each instruction set.
 *
 * The kernels are written once, in kernels/, over a few vector primitives that each ISA's file
 * supplies. They take any length and alignment, touch nothing beyond their operands, and never
 * allocate or fail. A result does not depend on its place in a row, a tile or a batch. */
#ifndef BACKEND_CPU_KERNELS_H
#define BACKEND_CPU_KERNELS_H

#include "backend/backend.h"
#include "backend/cpu/panel.h"

/* One panel times some tokens. */
typedef struct Tile {
    const uint8_t *panel;
    size_t columns;
    const uint8_t *x; /* Floats against a float panel, and otherwise ActivationBlocks. */
    size_t x_stride;  /* In bytes. */
    size_t n_tokens;
    float *out; /* [n_tokens][PANEL_ROWS] */
    size_t out_stride;
    bool accumulate;     /* Continue the sums in `out`. */
    const float *scales; /* NULL, or for FP8 a factor for each row's weights. */
    /* Memory to bring into the cache meanwhile. */
    const uint8_t *upcoming;
    size_t upcoming_bytes;
    /* A few tokens prefetch what follows their panel. If that is a copy, this is added to its
     * addresses, and leads to the memory from which the next panel will be copied. */
    uintptr_t stream_offset;
} Tile;

/* The parts of one token that are not zero: columns of floats, or else blocks, each as its index
 * above a bit for each of its quads. */
typedef struct Nonzeros {
    uint32_t *items;
    size_t count;
    size_t ahead; /* How many bytes ahead to prefetch: a whole number of panels. */
} Nonzeros;

typedef struct Strided {
    float *data;
    size_t stride; /* In floats. */
} Strided;

/* A matrix of floats, row by row. */
typedef struct Plain {
    const float *data;
    size_t rows, columns, stride;
} Plain;

enum { SCAN_TOKENS = 32, WIDEST_STRIP = 64 };

/* A recurrence, for one head of one sequence. See ref_recur(). */
typedef struct Scan {
    float *state; /* [keys][values] */
    size_t keys, values, n_tokens;
    Strided r, log_decay, k, v, rate, erase_key, out;
    float *scratch;       /* (2 SCAN_TOKENS + WIDEST_STRIP) keys + values */
    uintptr_t next_state; /* The address of a state to prefetch meanwhile, or 0. */
} Scan;

/* Some channels of one sequence. */
typedef struct Convolution {
    size_t width, n_tokens, n_taps, dilation;
    Strided taps, window, x, out;
    const float *bias; /* Or NULL. */
    Activation activation;
    bool window_is_read_only;
} Convolution;

enum { ACROSS_ROOM_COLUMNS = 8 };

/* The product in the other direction: out[t][j] sums column j of the panels, over all of their
 * rows, times x[t]. Float panels only. */
typedef struct Across {
    const uint8_t *panels;
    size_t n_panels, panel_stride, columns;
    Strided x, out;
    size_t n_tokens;
    float *room; /* For ACROSS_ROOM_COLUMNS of every panel, from the start of a cache line. */
} Across;

/* Keys or values that lie apart in memory. Each is a run of a float panel's columns. */
typedef struct Entries {
    const uint8_t *const *starts;
    size_t count, bytes;
} Entries;

/* Up to PAGE_TOKENS entries times some queries. Scoring sets out[t][j] to x[t] . entry j, and may
 * write on to a multiple of four. Adding adds x[t][j] times entry j to out[t], and takes an `x`
 * whose stride is PAGE_TOKENS. */
typedef struct Gathered {
    Entries entries;
    Strided x, out;
    size_t n_tokens;
    Entries upcoming; /* To bring into the cache meanwhile. */
} Gathered;

/* The most tokens and rows of a matmul, and queries of attention, that one task takes. These sizes
 * keep its sums and its piece of the activations in an L2 cache of 512 kB. AMX needs larger tasks,
 * or it would wait for memory. */
typedef struct TaskShape {
    size_t tokens, width, queries;
} TaskShape;

enum { TASK_TOKENS = 128, TASK_WIDTH = 256, TASK_QUERIES = 96 };
enum { MOST_TASK_TOKENS = 256, MOST_TASK_WIDTH = 512, MOST_QUERIES = 192 };

enum { ROUNDING_FLOATS = (9 << 10) + 256 * MOST_TASK_TOKENS, MANY_TOKENS = 9 };

/* Quantised panels times many tokens. */
typedef struct BlockProduct {
    PanelFormat format;
    const uint8_t *panels;
    size_t n_panels, panel_stride, columns;
    const uint8_t *x; /* ActivationBlocks. */
    size_t x_stride, n_tokens;
    Strided out;
    float *room; /* ROUNDING_FLOATS, from the start of a cache line. */
    bool accumulate;
    const uint8_t *upcoming; /* The weights that the next product will begin with, or NULL. */
} BlockProduct;

/* Float panels times some tokens, with both sides rounded to 16 bits: BF16, or integers. */
typedef struct RoundedProduct {
    const uint8_t *panels;
    size_t n_panels, panel_stride, columns;
    Strided x, out; /* Rows of `out` have room for a multiple of PANEL_ROWS. */
    size_t n_tokens;
    float *room;     /* ROUNDING_FLOATS, from the start of a cache line. */
    bool accumulate; /* Continue the sums in `out`. */
    bool across;     /* The product is that of an Across. */
} RoundedProduct;

/* One query's progress through the keys. */
typedef struct Softmax {
    float highest, total;
} Softmax;

typedef void Unpack(uint8_t *out, const uint8_t *panel, size_t first_column, size_t end);

enum { DIRECT_TOKENS = 8 };

/* The most tokens for which unpacking does not pay. Where that is one, the kernel takes no more.
 * A direct kernel puts the codes together again for every four tokens, so their cost decides. */
static inline size_t direct_tokens(PanelFormat format)
{
    if (panel_is_float(format) || panel_is_unpacked(format))
        return DIRECT_TOKENS;
    switch (format) {
    case PANEL_Q8_0:
    case PANEL_Q4_0:
    case PANEL_Q4_1:
    case PANEL_Q4_K:
    case PANEL_TQ2_0:
        return DIRECT_TOKENS;
    case PANEL_NVFP4:
    case PANEL_Q1_0:
    case PANEL_Q2_0:
    case PANEL_TQ1_0:
        return 1;
    default:
        return panel_has_codebook(format) ? 1 : DIRECT_TOKENS / 2;
    }
}

typedef struct Kernels {
    void (*multiply[PANEL_FORMAT_COUNT])(const Tile *tile);
    void (*multiply_sparse[PANEL_BYTES])(const Tile *tile, const Nonzeros *list); /* Or NULL. */
    /* One token's ActivationBlocks times PANEL_ROWS rows that are not packed. Or NULL. */
    void (*multiply_mapped[PANEL_BYTES])(float *out, const uint8_t *rows, size_t stride,
                                         const void *x);
    void (*multiply_across[PANEL_Q8_0])(const Across *across);
    void (*score_gathered[PANEL_Q8_0])(const Gathered *product);
    void (*add_gathered[PANEL_Q8_0])(const Gathered *product);
    /* Mostly NULL. Where one is set, it must make every product of its format, for any number of
     * tokens, since the kernels above give other bits. */
    void (*multiply_rounded[PANEL_BYTES])(const RoundedProduct *product);
    /* Mostly NULL. A model that only prefills takes these as its `multiply_rounded`. */
    void (*multiply_words[PANEL_F8_E4M3])(const RoundedProduct *product);
    /* Mostly NULL. It gives the bits of the kernels above, faster from MANY_TOKENS on. */
    void (*multiply_many)(const BlockProduct *product);
    Unpack *unpack_floats[PANEL_BYTES]; /* To PANEL_F32. */
    Unpack *unpack_codes[PANEL_BYTES];  /* To the format's `unpacked`. */
    size_t bytes_group_size;            /* Of 32 columns of PANEL_BYTES. */
    /* Multiplies each column of a PANEL_F32 by a factor for each row. */
    void (*scale_panel)(float *panel, const float *scales, size_t columns);
    void (*quantize)(ActivationBlock *out, const float *x, size_t n); /* Whole blocks. */
    /* The same for the KV cache. What it gives must quantise to the same block again. */
    void (*quantize_entry)(ActivationBlock *out, const float *x, size_t n);
    TaskShape task;

    /* Elementwise; `out` may be an input. */
    void (*add)(float *out, const float *a, const float *b, size_t n);
    void (*product)(float *out, const float *a, const float *b, size_t n);
    void (*scale)(float *out, const float *x, float factor, size_t n);
    void (*add_scaled)(float *sums, const float *x, float factor, size_t n);
    float (*sum)(const float *x, size_t n);
    void (*lerp)(float *out, const float *from, const float *to, const float *fraction, size_t n);
    void (*activate)(float *out, const float *x, Activation activation, size_t n);
    void (*to_f16)(uint16_t *out, const float *x, size_t n); /* Saturates. */

    /* out[i] = row i of `a` . (b + i b_stride). With a stride of 0, that is the product a b. */
    void (*dot_rows)(float *out, Plain a, const float *b, size_t b_stride);
    /* out += a^T factors */
    void (*add_rows)(float *out, Plain a, const float *factors, size_t factor_stride);
    /* out = diag(scales) a + left right^T. `scales` may be NULL. `out` is laid out as `a`, and may
     * be it. */
    void (*add_outer)(float *out, Plain a, const float *scales, const float *left,
                      const float *right);

    void (*softmax)(float *out, const float *x, size_t n);
    size_t (*argmax)(const float *x,
                     size_t n); /* The first of the greatest; below n even for NaN. */

    /* One head. */
    void (*norm)(float *out, const float *x, const float *gain, const float *bias, bool center,
                 float epsilon, size_t n);
    void (*rope)(float *out, const float *x, const float *angles, size_t pairs);
    void (*rwkv7_keys)(float *key, float *erase_key, const float *k, const float *a,
                       const float *k_k, const float *k_a, size_t n);
    void (*wkv_bonus)(float *out, const float *r, const float *k, const float *v, const float *r_k,
                      size_t n);

    /* The recurrence, compiled for each RecurrenceRule that a model has. */
    void (*wkv6)(const Scan *scan);
    void (*wkv7)(const Scan *scan);
    void (*delta_rule)(const Scan *scan);
    void (*kda)(const Scan *scan);
    void (*mamba2)(const Scan *scan);
    void (*convolve)(const Convolution *convolution);

    /* For each of `count` queries, turns a page of scores into unnormalised shares, and gives the
     * factor by which its earlier shares shrink. */
    void (*softmax_page)(Softmax *softmax, float *scores, float *shrinks, size_t count);

    /* For measuring the machine. `spin` runs the multiply-adds of an unpacked format, from
     * registers, and returns how many it made. `sweep` reads memory, in some number of streams. */
    size_t (*spin)(PanelFormat format, size_t rounds);
    int32_t (*sweep)(const uint8_t *memory, size_t size, size_t streams, bool prefetches);
    const char *(*instructions)(PanelFormat format);
} Kernels;

typedef struct Isa {
    const char *name;
    bool (*is_available)(void);
    const Kernels *kernels;
    /* For an ISA that only brings multiply kernels: makes its table from another's, which saves
     * compiling the rest again. available_isa() has called it. */
    void (*extend)(Kernels *kernels);
    const Kernels *exact; /* If set, `--precision exact` takes these, as the others round. */
    bool (*ask_permission)(void); /* If set, the system must agree before a kernel runs. */
} Isa;

static inline const Kernels *isa_kernels(const Isa *isa, gander_precision precision)
{
    return isa->exact && precision == GANDER_PRECISION_EXACT ? isa->exact : isa->kernels;
}

/* The kernels for a model that only prefills, at `fast`. The ISA is one of available_isa(). */
const Kernels *isa_prefill_kernels(const Isa *isa);

extern const Kernels kernels_portable, kernels_avx2, kernels_avx512, kernels_neon;
void extend_amx(Kernels *kernels);
void extend_avxvnni(Kernels *kernels);
void extend_i8mm(Kernels *kernels);

/* Those that this CPU has, with the default first; NULL after the last. */
const Isa *available_isa(size_t index);
/* Gives the best for NULL and for any other name. If the system does not permit it, gives the next.
 */
const Isa *isa_named(const char *name);

#endif
