/* Runs a small plan on a device, with weights and inputs drawn from a seed. */
#ifndef TESTS_KERNELS_RIG_H
#define TESTS_KERNELS_RIG_H

#include "check.h"
#include "plan/ops.h"

enum { SEQUENCES = 2, MOST_TOKENS = 512 };

typedef struct Rig {
    Device device;
    Plan plan;
    Program *program;
    size_t n_tokens;
    uint64_t seed;
    bool maps_weights;
    bool has_halves;                    /* It has made a matrix of F16 or BF16. */
    size_t scaled_rows, scaled_columns; /* If set, matrices have a scale for each such block. */
    size_t nan_token; /* If set, inputs have a NaN at this token of the first sequence. */
    const char *gpu;  /* The device, if it is one. */
    struct Stored *stored;
    Arena arena;
} Rig;

/* A NULL `isa` opens the reference backend. Each sequence will have `n_tokens`. */
void rig_open(Rig *rig, const Isa *isa, gander_precision precision, size_t threads,
              size_t n_tokens);
void rig_open_gpu(Rig *rig, const char *device, gander_precision precision, size_t n_tokens);
void rig_close(Rig *rig);

const Weight *rig_vector(Rig *rig, size_t size, float middle, float spread);
const Weight *rig_matrix(Rig *rig, size_t rows, size_t columns, DataType type);
const Weight *rig_stack(Rig *rig, size_t count, size_t rows, size_t columns, DataType type);
const Weight *rig_taps(Rig *rig, size_t n_taps, size_t width);

/* A value with a random row for each token. */
Value rig_input(Rig *rig, size_t width, float middle, float spread);

/* The same, in whole numbers that 8-bit activations hold exactly. */
Value rig_whole_input(Rig *rig, size_t width);

/* Makes `result` the plan's output. */
void rig_compile(Rig *rig, Value result);

/* Runs fresh sequences, sequence i giving strides[i] tokens to each step, and returns the result
 * for every token: [SEQUENCES][n_tokens][width]. A stride of 0 leaves a sequence out. */
const float *rig_run(Rig *rig, const size_t strides[SEQUENCES]);

typedef struct Shape {
    size_t heads, size, other;
    int variant;
} Shape;

typedef Value Recorder(Rig *rig, Shape s);

typedef struct Case {
    const char *name;
    Recorder *record;
    Shape shape;
    size_t n_tokens;
    double fast_bound; /* Where `fast` rounds more than F32 does. */
} Case;

/* Opens `ref`, and returns what it makes of a case. */
const float *rig_define(Rig *ref, const Case *k);
double nmse(const float *got, const float *want, size_t n);

#endif
