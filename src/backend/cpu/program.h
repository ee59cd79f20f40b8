/* A plan, ready for the CPU. Each stage becomes one list of tasks for the thread pool. */
#ifndef BACKEND_CPU_PROGRAM_H
#define BACKEND_CPU_PROGRAM_H

#include "backend/backend.h"
#include "backend/cpu/scan.h"
#include "base/machine.h"
#include "base/pool.h"

/* How a value is kept: its rows of floats, then its rows of ActivationBlocks. A value that only
 * integer matmuls read has no floats, and the op that produces a value also quantises it. */
typedef struct Storage {
    size_t float_stride; /* In floats; 0 for none. */
    size_t block_stride; /* In bytes; 0 for none. */
    size_t choice_bytes; /* For each row of chosen experts: room to sort the choices by expert. */
    bool sparse;         /* It comes from a squared ReLU. */
} Storage;

/* A row, and which of its chosen experts. */
typedef struct Choice {
    uint32_t row, part;
} Choice;

/* One expert's part in a step. */
typedef struct ExpertWork {
    size_t expert;
    size_t first_choice, n_choices;
    size_t first_task, task_width;
} ExpertWork;

/* What the program keeps for an op that multiplies. */
typedef struct Multiplier {
    const Op *gate;   /* If set, the op's tasks compute this one too, and give the product. */
    ExpertWork *work; /* For experts: those that the running step uses. */
    size_t n_work;
} Multiplier;

/* ahead.c's own. */
typedef struct Lookahead {
    Upcoming *starts;             /* [stages][threads]: where a stage's first tasks read. */
    const Upcoming **next_starts; /* By stage: those of the next stage that has any, or NULL. */
    bool has_mapped, reads_ahead;
    uint64_t disk_reads; /* When the last step began. */
    size_t next_dense;   /* The first op whose matrix has not been asked for. */
    size_t dense_bytes;  /* Asked for, but not yet used. */
} Lookahead;

typedef struct CpuProgram CpuProgram;
typedef struct TaskSet TaskSet;

typedef void RunTask(const CpuProgram *program, const TaskSet *set, size_t task, uint8_t *scratch);

/* The work of one op in a step, or of a chain of row-wise ops, cut into tasks. */
struct TaskSet {
    RunTask *run;
    const Op *op;
    size_t n_tasks;
    size_t task_rows, task_width; /* How it is cut; each kind of op says in what units. */
    const Nonzeros *nonzeros;
};

struct CpuProgram {
    Program base;
    const Kernels *kernels;
    Pool *pool;
    Storage *storage;        /* By value. */
    Multiplier *multipliers; /* By op. */
    Lookahead lookahead;
    struct Candidates **shortlists; /* By op: indexer.c's own. */
    Arena arena;                    /* Holds the arrays of those three. */
    TaskSet *sets;                  /* Of the running stage. */
    size_t n_sets;
    const Op *stage, *stage_end;
    uint8_t *scratch; /* scratch_bytes for each thread. */
    size_t scratch_bytes;
    Nonzeros nonzeros; /* For the running stage's first matmul that can use them. */
};

static inline void add_task_set(CpuProgram *program, TaskSet set)
{
    program->sets[program->n_sets++] = set;
}

static inline Multiplier *multiplier_of(const CpuProgram *program, const Op *op)
{
    return &program->multipliers[op - program->base.plan->ops];
}

static inline const Op *gate_of(const CpuProgram *program, const Op *op)
{
    return multiplier_of(program, op)->gate;
}

/* Whether fuse_gates() has given an op's work to another. */
static inline bool is_fused_away(const Op *op)
{
    return op->kind != OP_TAP && op->out[0] == NO_VALUE;
}

static inline const Rows *cpu_rows(const CpuProgram *program, const Op *op)
{
    return &program->base.batch->rows[op->rows];
}

static inline float *cpu_floats(const CpuProgram *program, Value x, size_t row)
{
    return (float *)program_buffer(&program->base, x) + row * program->storage[x].float_stride;
}

static inline ActivationBlock *cpu_blocks(const CpuProgram *program, Value x, size_t row)
{
    size_t n_rows = program->base.batch->rows[program->base.plan->values[x].rows].count;
    uint8_t *blocks = (uint8_t *)cpu_floats(program, x, n_rows);
    return (ActivationBlock *)(blocks + row * program->storage[x].block_stride);
}

static inline Choice *cpu_choices(const CpuProgram *program, Value chosen)
{
    size_t n_rows = program->base.batch->rows[program->base.plan->values[chosen].rows].count;
    return (Choice *)cpu_blocks(program, chosen, n_rows);
}

static inline Strided cpu_strided(const CpuProgram *program, Value x, size_t row, size_t column)
{
    return (Strided){cpu_floats(program, x, row) + column, program->storage[x].float_stride};
}

/* Whether a matrix is multiplied by activations that are quantised to 8 bits, and not by floats. */
static inline bool cpu_takes_blocks(const Device *device, const Weight *matrix)
{
    return device->precision == GANDER_PRECISION_FAST &&
           !panel_is_float(panel_format(matrix->type));
}

/* For profiling: adds the time since `start` to an op, and returns the time now. */
static inline double cpu_account(const CpuProgram *program, const Op *op, const uint8_t *scratch,
                                 double start)
{
    const Plan *plan = program->base.plan;
    size_t thread = (size_t)(scratch - program->scratch) / program->scratch_bytes;
    double now = seconds_now();
    program->base.seconds[thread * plan->n_ops + (size_t)(op - plan->ops)] += now - start;
    return now;
}

/* Takes `count` floats from the front of a task's scratch. */
typedef struct Carving {
    uint8_t *base;
    size_t used;
    bool only_counts; /* Then there is no base. */
} Carving;

static inline float *carve(Carving *from, size_t count)
{
    size_t at = from->used;
    from->used += round_up(count * sizeof(float), CACHE_LINE);
    return from->only_counts ? NULL : (float *)(from->base + at);
}

enum {
    PIECE_FLOATS = 5 << 10,       /* Room for a piece: some columns of a panel, unpacked. */
    PIECE_ROOM = ROUNDING_FLOATS, /* Room for that, or for the work of a RoundedProduct. */
    MAPPED_FLOATS = 5 << 10,      /* Room for a piece of a mapped matrix, packed. */
};

/* The columns of a piece, which takes 12 to 20 kB. */
enum { FLOAT_COLUMNS = 128, CODE_COLUMNS = 512 };

/* Some rows of a matrix times some tokens, which product.c computes on one thread. */
typedef struct Product {
    const Weight *matrix;
    size_t first, width; /* Its rows; `first` starts a panel. */
    bool blocks;         /* `x` is ActivationBlocks, and not floats. */
    const void *x;
    size_t x_stride, n_tokens; /* The stride is in bytes. */
    Strided out;               /* With room for whole panels. */
    const Nonzeros *nonzeros;  /* Of a single token, or NULL. */
    /* Only for a piece of a mapped matrix: whether it continues the sums in `out`, and the memory
     * to prefetch meanwhile. */
    bool accumulate;
    const uint8_t *next_rows;
} Product;

/* Lists the columns in which a single token is not zero; `list` has room for all. Returns false if
 * the matrix has no sparse kernel, or if too few are zero for that kernel to be faster. */
bool find_nonzeros(const Kernels *kernels, const Product *product, Nonzeros *list);

/* `piece` has PIECE_ROOM floats, and for a mapped matrix MAPPED_FLOATS more. */
void multiply_product(const Kernels *kernels, const Product *product, float *piece);

/* The rows that a task should take for a few tokens. */
size_t direct_task_width(const Weight *matrix);

/* The rows that a task should take, when `n_tokens` meet each of `n_groups` such matrices. */
size_t task_width(const Kernels *kernels, const Weight *matrix, size_t n_tokens, size_t n_groups,
                  size_t threads);

/* For each kind of op: one function adds its task sets, two at most, for the running batch, and one
 * gives the scratch that a task needs. */
void chain_tasks(CpuProgram *program, const Op *first);
void quantize_tasks(CpuProgram *program, const Op *op);
size_t chain_scratch(const Plan *plan, const Op *op);

void matmul_tasks(CpuProgram *program, const Op *op);
void experts_tasks(CpuProgram *program, const Op *op);
size_t matmul_scratch(const Plan *plan, const Op *op);

/* Fills Multiplier.gate, and changes the plan's values to match. No op moves. */
gander_status fuse_gates(CpuProgram *program, Plan *plan, gander_error *err);

/* Experts can quantise their results only if each part of them is whole blocks. */
static inline bool multiplier_quantizes(const Op *op)
{
    return op->kind == OP_MATMUL || op->matmul.matrix->rows % QUANT_BLOCK == 0;
}

void attention_tasks(CpuProgram *program, const Op *op);
size_t attention_scratch(const Plan *plan, const Op *op);

void latent_tasks(CpuProgram *program, const Op *op);
size_t latent_scratch(const Plan *plan, const Op *op);

gander_status indexer_begin(CpuProgram *program, gander_error *err);
void indexer_tasks(CpuProgram *program, const Op *op);
void indexer_merge_tasks(CpuProgram *program, const Op *op); /* Once those are done. */
size_t indexer_scratch(const Plan *plan, const Op *op);

void scan_tasks(CpuProgram *program, const Op *op); /* A scan runs a recurrence over its tokens. */
void convolution_tasks(CpuProgram *program, const Op *op);

/* ahead.c. The last three run as a step, a stage, and the tasks of some experts begin. */
gander_status lookahead_begin(CpuProgram *program, gander_error *err);
void lookahead_step(CpuProgram *program);
void lookahead_stage(CpuProgram *program);
void read_experts_ahead(const CpuProgram *program, const Op *op, const ExpertWork *work,
                        size_t count);

gander_status cpu_replay(const Replay *replay, gander_error *err);

gander_status cpu_measure(const Device *device, DataType type, const void *memory, size_t size,
                          gander_limits *limits, gander_error *err);

#endif
