/* The backward pass: it visits a plan's ops in reverse, and runs the adjoint of each.
 *
 * An adjoint takes the gradients of its op's results, and adds to the gradients of its inputs.
 * Throughout this folder, `dx` or `d_x` is the gradient with respect to x. Chunks of tokens are
 * visited in reverse too, so two kinds of gradient outlast a chunk: that of the recurrent state
 * between two chunks, and that of each entry of the KV cache.
 *
 * No sum is divided among threads, so the bits do not depend on their number. */
#ifndef GRADIENT_BACKWARD_H
#define GRADIENT_BACKWARD_H

#include "backend/cpu/dense.h"
#include "base/pool.h"
#include "gradient/tape.h"

/* The floats of scratch that an adjoint needs: for all threads together, and for each thread. */
typedef struct Scratch {
    size_t shared, each;
} Scratch;

typedef struct Backward {
    Plan plan; /* From record_for_gradients(). */
    Tape tape;
    const Kernels *kernels;
    Pool *pool;

    float **wanted;       /* By hook point: the caller's array for its gradient, or NULL. */
    const Probe **probes; /* By op: the probe that looks into it, if any of its points is wanted. */
    size_t first_op;      /* Nothing before this op leads to a gradient that is wanted. */

    /* By value. Gradients that are not needed at the same time share memory. */
    size_t *last_reader, *offsets;
    float **gradients;    /* Dense rows, or NULL for a value that nothing reads. */
    size_t *result_point; /* The wanted hook_result whose heads add up to it, or NO_POINT. */
    /* The activation that made it, if that has an adjoint to run. The tape holds the input of such
     * an op anyway, so a product computes the result again and saves its memory. */
    const Op **activations;
    size_t row_floats;

    float *d_slot;    /* Of the state after a chunk, until an op's adjoint makes it that before. */
    float **d_caches; /* By cache: [new tokens][entry_floats()]. */
    float *d_logits;  /* For a metric to fill. */
    Scratch room;
    float *shared, *scratch;
    Arena arena;
} Backward;

/* Given `wanted`, records the plan and compiles the tape. Gradients for the slot are wanted from
 * those of its tensors that `wanted_tensors` marks. */
gander_status backward_compile(Backward *b, const bool *wanted_tensors, gander_error *err);
void backward_lay_out(Backward *b, Carver *carver);
void backward_free(Backward *b);

/* Goes back through the chunk that the tape holds, given that chunk's rows of d_logits. */
void backward_run(Backward *b, const float *d_logits);

/* ---- For adjoints ---- */

typedef struct Adjoint {
    /* It has one of these two. The first is for an op whose rows do not depend on each other. */
    void (*row)(const Backward *b, const Op *op, size_t row, float *scratch);
    void (*whole)(const Backward *b, const Op *op);
    Scratch (*scratch)(const Backward *b, const Op *op); /* NULL for none. */
    unsigned reads; /* A bit for each of Op.inputs whose forward value it needs. */
} Adjoint;

enum { READS_FIRST = 1 << 0, READS_SECOND = 1 << 1, READS_THIRD = 1 << 2, READS_ALL = 0x3f };

extern const Adjoint matmul_adjoint, experts_adjoint, attention_adjoint, cache_write_adjoint,
    recurrence_adjoint, convolve_adjoint, shift_mix_adjoint;
Adjoint row_adjoint(OpKind kind); /* For all the other kinds. */

/* The derivative of an activation at each of x. `out` is not x. */
void activation_slopes(const Kernels *kernels, float *out, const float *x, Activation activation,
                       size_t n);

/* One op's adjoint, cut into tasks for the pool. */
typedef void AdjointTask(const Backward *b, const Op *op, const void *context, size_t task,
                         float *scratch);
void run_adjoint_tasks(const Backward *b, const Op *op, size_t n_tasks, AdjointTask *task,
                       const void *context);

static inline size_t chunk_rows(const Backward *b)
{
    return b->tape.spans[ROWS_ALL].n_rows;
}

static inline size_t width_of(const Backward *b, Value x)
{
    return plan_width(&b->plan, x);
}

/* A row of a value that the adjoint has said it `reads`. */
static inline const float *forward_row(const Backward *b, Value x, size_t row)
{
    return b->tape.values + b->tape.chunk * b->tape.offsets[x] + row * width_of(b, x);
}

static inline float *gradient_row(const Backward *b, Value x, size_t row)
{
    return b->gradients[x] + row * width_of(b, x);
}

/* Where the gradient of one head and row of a hook point goes, or NULL if it is not wanted. */
static inline float *wanted_cell(const Backward *b, size_t point, size_t row, size_t head)
{
    bool is_wanted = point != NO_POINT && b->wanted[point];
    return is_wanted ? b->wanted[point] + tape_cell(&b->tape, point, row, head) : NULL;
}

/* The same for one of the points that lie inside an op, such as NORM_SCALE. */
static inline float *inner_cell(const Backward *b, const Op *op, size_t which, size_t row,
                                size_t head)
{
    const Probe *probe = b->probes[op - b->plan.ops];
    return probe ? wanted_cell(b, probe->points[which], row, head) : NULL;
}

#endif
