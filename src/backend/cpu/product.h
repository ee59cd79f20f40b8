/* Some rows of a matrix times some tokens, on one thread.
 *
 * A few tokens are bound by memory, and read each panel straight through. Many are bound by
 * arithmetic: a piece of a panel is unpacked into the L1 cache once, and meets all of them there.
 * Both ways make the same sums in the same order. */
#ifndef BACKEND_CPU_PRODUCT_H
#define BACKEND_CPU_PRODUCT_H

#include "backend/cpu/kernels.h"

enum {
    PIECE_FLOATS = 5 << 10, /* Room for an unpacked piece. */
    /* These keep a task's sums and its piece of the activations in the L2 cache. */
    TASK_TOKENS = 128,
    TASK_WIDTH = 8 * PANEL_ROWS,
    SUMS_STRIDE = TASK_WIDTH + CACHE_LINE / sizeof(float),
};

typedef struct Product {
    const Weight *matrix;
    size_t first, width; /* Its rows; `first` starts a panel. */
    bool blocks;         /* `x` is ActivationBlocks, and not floats. */
    const void *x;
    size_t x_stride, n_tokens; /* The stride is in bytes. */
    Strided out;               /* With room for whole panels. */
    const Nonzeros *nonzeros;  /* Of a single token, or NULL. */
} Product;

/* Fills a list that has room for every column. False if too much of the token is left for it to
 * pay. */
bool find_nonzeros(const Kernels *kernels, const Product *product, Nonzeros *list);

/* The floats of `piece` that a matrix needs. */
size_t piece_floats(const Weight *matrix);
void multiply_product(const Kernels *kernels, const Product *product, float *piece);

/* The rows that a task should take, when `n_tokens` meet each of `n_groups` such matrices. */
size_t task_width(const Weight *matrix, size_t n_tokens, size_t n_groups, size_t threads);

#endif
