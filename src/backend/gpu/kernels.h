/* The kernels that every GPU has, and their parameters. Plans are lowered to these alone.
 *
 * A block says what to compute. The driver chooses the grid, and may use several dispatches, with
 * scratch memory between them. Sums are F32. At `exact`, so is everything else; at `fast`, products
 * may round activations to 16 bits, or to 8 against quantised weights. A launch's outputs never
 * overlap its inputs, except that slots, partial sums and counts are updated in place.
 *
 * tests/gpu/mock computes each kernel in plain C. */
#ifndef BACKEND_GPU_KERNELS_H
#define BACKEND_GPU_KERNELS_H

#include "backend/gpu/layout.h"

enum {
    GPU_MAX_OPS = 16,
    GPU_MAX_PRODUCTS = 8,
    GPU_GEMV_ROWS = 8,
    /* Models with larger heads are refused as they load. */
    GPU_MAX_STATE_SIZE = 256, /* Keys, and values, of a recurrent head. */
    GPU_MAX_HEAD_SIZE = 576,  /* Numbers in an attention head's key, or value. */
};

/* ---- Chains: everything that works a row at a time ----
 *
 * Each row is cut into `slices` equal parts, and one workgroup takes one slice of one row through
 * the ops in order, with a barrier after each. So it computes numbers [s, s + 1) * width / slices
 * of each op, which are whole heads. What an op reads of an earlier op's result, the same
 * workgroup wrote. Below, x, y and z are this row of in[0], in[1] and in[2], and u and v are
 * vector[0] and vector[1]. All are `width` wide, like out[0], unless it says otherwise. */
typedef enum GpuOpKind {
    GPU_OP_EMBED,    /* Row token - first of the chain's `table`; nothing if it has no such row. */
    GPU_OP_SELECT,   /* Row GpuRow.source of in[0]. */
    GPU_OP_ACTIVATE, /* activation(x), by the enum Activation and ref_activate(). */
    GPU_OP_ADD,      /* x + y, or x + u if there is no in[1]. */
    GPU_OP_MULTIPLY, /* x y, or x u if there is no in[1]. */
    GPU_OP_LERP,     /* x + z (y - x) */
    GPU_OP_GATHER,   /* u[x] */
    GPU_OP_TIMES,    /* x scalar */
    GPU_OP_SCALE_HEADS, /* Each of `heads` times its number in y, which is `heads` wide. */
    GPU_OP_SLICE,       /* x[first + i % count], where x is `slot` wide. */
    GPU_OP_SUM_HEADS,   /* The sum of each of `heads`. The result is `heads` wide. */
    GPU_OP_SUM_PARTS,   /* The sum over p < count of x[p * width + i]. */
    /* Over each of `heads`, with `scalar` for epsilon; then times u and plus v, where it has them.
     * Those are `count` wide, and repeat. */
    GPU_OP_RMS_NORM,
    GPU_OP_LAYER_NORM,
    GPU_OP_TILE_HEADS, /* Head h of x becomes head tiled_head(h, heads, count). */
    GPU_OP_COMBINE,    /* The sum over p < count of y[p] x[p * width + i]. */

    /* [cos | sin] of width / 2 angles, times `scalar`. u holds a uint64 for each: its turns per
     * position, times 2^64. So the top half of the wrapped product with the position, as an int32,
     * times pi / 2^31, is the angle. The position is taken `first` less. Always one slice. */
    GPU_OP_ANGLES,
    GPU_OP_ROPE, /* As OP_ROPE, on `heads`. y is [cos | sin] of `count` pairs. */
    /* Stores x, which is `heads` runs, as the keys (count 0) or the values (count 1) of this row's
     * position, in the chain's `cache`; in a cache of block keys, only if the row ends a block. No
     * output. */
    GPU_OP_CACHE,
    /* Ends an attention: x is its `sums`, y its `weights`, and `count` its n_splits. Each of
     * `heads` gets sum(x_s e_s) / sum(total_s e_s), where e_s = exp(highest_s - the highest of
     * them). Splits whose total is 0 are left out, and if all are, the result is 0. */
    GPU_OP_MERGE,

    /* The next three see a sequence's inputs as one series: the window in the slot, [n][width] and
     * oldest first, and then the span's rows of in[0]. */
    GPU_OP_SHIFT, /* n = 1. x + u (the row before - x), or without u the row before. */
    /* n = count. activation(the sum over j <= n / first of u[j][i] times the row n - j first back,
     * plus v if there is one). */
    GPU_OP_CONVOLVE,
    GPU_OP_KEEP, /* n = count. Only a span's last row acts: the last n become the window. */
    /* If this is row t < n_journaled of its span, x goes to journal[t * count + slot ...]. */
    GPU_OP_JOURNAL,

    GPU_OP_RWKV7_KEYS, /* Of k = x and rate = y, with k_k = u and k_a = v, on `heads`. */
    GPU_OP_WKV_BONUS,  /* Of r = x, k = y and v = z, with the bonus u, on `heads`. */
    /* One token of a recurrence, where every span has one row: an op for each RecurrenceRule
     * that has kernels. Operands and state are as in GpuScan, with key_heads = count, key_size =
     * first and value_size = width / heads. */
    GPU_OP_WKV6,
    GPU_OP_WKV7,
    GPU_OP_DELTA_RULE,
    GPU_OP_KDA,
    GPU_OP_MAMBA2,
} GpuOpKind;

typedef struct GpuOp {
    GpuAddress in[6], out[2], vector[2]; /* Values are given by their row 0. */
    uint32_t kind, width, heads, count, first, slot, activation;
    float scalar;
} GpuOp;

typedef struct GpuChain {
    GpuRows rows;
    GpuMatrix table;
    GpuCache cache;
    uint32_t slices, n_ops;
    GpuOp ops[GPU_MAX_OPS];
} GpuChain;

/* ---- Products ---- */

typedef enum GpuNorm { GPU_NORM_NONE, GPU_NORM_RMS, GPU_NORM_LAYER } GpuNorm;

/* What a matrix multiplies. Only GPU_GEMV is given a norm or a mix, and only with one part:
 *
 *     n = norm(x) gain + bias, over the whole row; or x, with GPU_NORM_NONE
 *     the input = n + mix (the `width` floats at `slot` - n); or n, with no mix
 *
 * With a mix, every span has one row, and row i is span i. */
typedef struct GpuInput {
    GpuAddress x, gain, bias, mix; /* A norm may have no bias. */
    uint32_t width;                /* Of a row of x. */
    uint32_t norm, slot;
    float epsilon;
} GpuInput;

/* For each row t, part p < parts and row i of the matrix, with at = t * out_width + p * out_step +
 * i:
 *
 *     out[at] = activation(row i of entry e . input[t][p * in_step ...] + bias[i]) + residual[at]
 *
 * where e is chosen[t * parts + p], or p if there is no `chosen`. An ordinary matmul has one part,
 * experts have one for each that was chosen, and MLA's maps have one for each head. */
typedef struct GpuProduct {
    GpuMatrix matrix;
    GpuInput input;
    GpuAddress out, bias, residual; /* The last two may be 0. */
    GpuAddress chosen;              /* Whole numbers, as F32. */
    uint32_t parts, in_step, out_step, out_width;
    uint32_t activation;
    uint32_t entries; /* Of the stack. */
} GpuProduct;

/* Up to GPU_GEMV_ROWS rows, through products that do not depend on each other, in one dispatch.
 * Their types and shapes may differ.
 *
 * If keep.x is set, each row's n of `keep` is also stored at keep.slot. That ends a token shift
 * which an earlier launch folded in; no product of this launch reads those floats. */
typedef struct GpuGemv {
    GpuRows rows;
    GpuInput keep;
    uint32_t n_products, unused;
    GpuProduct products[GPU_MAX_PRODUCTS];
} GpuGemv;

/* Pairs of a row and a part, numbered t * parts + p, that chose the same expert. */
typedef struct GpuTile {
    uint32_t entry;
    uint32_t first, count; /* A run of `order`. The count is at most GpuInfo.tile_pairs, or 0. */
    uint32_t unused;
} GpuTile;

/* Sorts pairs by expert, and covers them with tiles. Tiles that are left over get a count of 0. */
typedef struct GpuGroup {
    GpuAddress chosen;       /* F32 [n_pairs] */
    GpuAddress order, tiles; /* Out: uint32 [n_pairs], GpuTile [n_tiles]. */
    uint32_t n_pairs, entries, n_tiles, tile_pairs;
} GpuGroup;

/* One product, for any number of rows. If it has `chosen`, a GpuGroup has made these tiles. */
typedef struct GpuGemm {
    GpuProduct product;
    GpuAddress order, tiles;
    uint32_t n_rows, n_tiles;
} GpuGemm;

/* OP_ROUTE. Each choice is a valid expert, and differs from the others, even if logits are NaN. */
typedef struct GpuRoute {
    GpuAddress logits, bias;   /* [n_rows, experts]; [experts], or 0 */
    GpuAddress chosen, shares; /* Out: F32 [n_rows, n_chosen]. */
    uint32_t n_rows, experts, n_chosen, groups, chosen_groups, sigmoid, normalize;
    float scale;
} GpuRoute;

/* ---- Attention ----
 *
 * A row sees the positions that keys_in_view() gives, all of which are in the cache. Other pages
 * may be missing. Its keys are numbered from 0, in one of two ways:
 *
 * - Key j is at position j past the start of the page that holds the first key that its span sees.
 * - With `chosen`, keys come in runs of block_size. The first run is the block that follows the
 *   row's complete blocks, and then each chosen block has a run.
 *
 * Split s of each row and head takes the keys first_key + [s, s + 1) * split_keys that the row
 * sees. With score = scale (query . key) + the position bias, it leaves
 *
 *     weights[row][head][s] = {highest score, total of exp(score - highest)}
 *     sums[row][head][s]    = the sum of exp(score - highest) value
 *
 * or zeros in both if it has no keys. If first_key is not 0, it carries on from what they hold, so
 * a long context takes several launches, each of bounded work. GPU_OP_MERGE ends it.
 *
 * Head h uses the cache's head h * cache.heads / heads. On a latent cache, the score is
 * scale (query . cached key + rotated query . cached value), and what is summed is the cached key.
 */
typedef struct GpuAttend {
    GpuRows rows;
    GpuCache cache;
    GpuAddress queries;         /* [n_rows, heads, key_size] */
    GpuAddress rotated_queries; /* [n_rows, heads, value_size], for a latent cache. */
    GpuAddress sums, weights;
    uint32_t heads, n_splits;
    uint32_t first_key, split_keys; /* Multiples of GPU_PAGE_TOKENS. */
    float scale;
    uint32_t skipped_keys; /* So many first positions score -1e30, as in AttentionOp. */
    uint32_t window, unmasked;
    GpuAddress position_bias; /* [heads, 2 reach + 1], or 0. */
    GpuAddress chosen;        /* [n_rows, n_chosen] as GpuChoose leaves it, or 0. */
    uint32_t reach, n_chosen, block_size, unused;
} GpuAttend;

/* OP_CHOOSE_BLOCKS, in two kernels. A row has (position + 1 - block_start) / block_size complete
 * blocks.
 *
 * GPU_SCORE_BLOCKS scores those of them that are among the `n_blocks` from first_block on. A NaN
 * product counts as 0, so scores are never negative or NaN, and they order as their bits do.
 * GPU_CHOOSE_BLOCKS then writes the numbers of the best, rising, and fills up with NO_BLOCK. */
typedef struct GpuChoose {
    GpuRows rows;
    GpuCache cache;
    GpuAddress queries; /* [n_rows, heads, key_size] */
    GpuAddress scores;  /* F32 [n_rows, most_blocks] */
    GpuAddress chosen;  /* F32 [n_rows, n_chosen] */
    uint32_t heads, n_chosen, most_blocks;
    uint32_t first_block, n_blocks, unused;
} GpuChoose;

/* ---- Recurrences ----
 *
 * Takes each span's state, F32 [heads][key_size][value_size] at `slot`, through its rows, as
 * ref_recur() does. Spans differ in length, down to one row. */
enum { GPU_IN_R, GPU_IN_LOG_DECAY, GPU_IN_K, GPU_IN_V, GPU_IN_RATE, GPU_IN_ERASE_KEY };
typedef struct GpuScan {
    GpuRows rows;
    GpuAddress in[6]; /* Those of a RecurrenceOp, in the order above. */
    GpuAddress out;
    uint32_t kind; /* From GPU_OP_WKV6 to GPU_OP_MAMBA2. */
    uint32_t heads, key_heads, key_size, value_size, slot;
} GpuScan;

/* ---- Sampling ----
 *
 * For each draw that has logits, as generate/sampler.c does:
 *
 * 1. If counted >= 0: each count >= 0 is multiplied by penalty_decay, and then counts[counted]
 *    becomes max(itself, 0) + 1.
 * 2. score = logit + bias, less presence_penalty + count * frequency_penalty where count >= 0.
 * 3. Tokens rank by score, then by lowest id. At temperature 0 the first is drawn.
 * 4. weight = exp((score - best) / temperature), or 0 where the exponent is below -40. Keep the
 *    first top_k; of those, the fewest whose weights reach top_p of theirs; and of those, the ones
 *    that weigh min_p or more.
 * 5. In order of id, draw the kept token at which the running weight passes `uniform` times their
 *    total, or the last with any weight. */
typedef struct GpuSample {
    GpuAddress draws, drawn; /* GpuSampler [n_draws]; out: GpuSampled [n_draws] */
    GpuAddress scores;       /* Room for F32 [n_draws, vocabulary]. */
    uint32_t n_draws, vocabulary;
} GpuSample;

/* Between any two allocations, of either kind; or zeros, to device memory, if `from` is 0. All
 * three are multiples of 4. */
typedef struct GpuCopy {
    GpuAddress to, from;
    uint64_t bytes;
} GpuCopy;

typedef enum GpuKernel {
    GPU_COPY,
    GPU_CHAIN,
    GPU_GEMV,
    GPU_GEMM,
    GPU_GROUP,
    GPU_ROUTE,
    GPU_ATTEND,       /* For spans of a few rows. */
    GPU_ATTEND_TILED, /* The same block and results, for long spans. */
    GPU_SCORE_BLOCKS,
    GPU_CHOOSE_BLOCKS,
    GPU_SCAN,         /* Token by token. */
    GPU_SCAN_CHUNKED, /* The same block and results, chunkwise, at any decay that a model allows. */
    GPU_SAMPLE,
    GPU_KERNEL_COUNT,
} GpuKernel;

typedef struct GpuLaunch {
    uint32_t kernel;
    /* It must see all that earlier launches wrote, and they must have done their reading. Without
     * this it may run beside those since the last barrier. Copies count as launches. */
    uint32_t barrier;
    GpuAddress scratch; /* As large as GpuDriver.scratch_bytes() asked, and not zeroed. */
    union {
        GpuCopy copy;
        GpuChain chain;
        GpuGemv gemv;
        GpuGemm gemm;
        GpuGroup group;
        GpuRoute route;
        GpuAttend attend;
        GpuChoose choose;
        GpuScan scan;
        GpuSample sample;
    };
} GpuLaunch;

#endif
