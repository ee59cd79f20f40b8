/* A plan, ready for the CPU. Each stage becomes one list of tasks for the thread pool. */
#ifndef BACKEND_CPU_PROGRAM_H
#define BACKEND_CPU_PROGRAM_H

#include "backend/cpu/kernels.h"
#include "base/pool.h"

/* How a value is kept: its rows of floats, then its rows of ActivationBlocks. A value that only
 * integer matmuls read has no floats, and the op that produces a value also quantises it. */
typedef struct Storage {
    size_t float_stride; /* In floats; 0 for none. */
    size_t block_stride; /* In bytes; 0 for none. */
} Storage;

typedef struct CpuProgram CpuProgram;
typedef struct Job Job;

/* The work of one op in a step, or of a chain of row-wise ops, cut into tasks. */
struct Job {
    void (*run)(const CpuProgram *program, const Job *job, size_t task, uint8_t *scratch);
    const Op *op;
    size_t n_tasks;
    size_t task_rows, task_width; /* How it is cut; each kind of job says in what units. */
};

struct CpuProgram {
    Program base;
    const Kernels *kernels;
    Pool *pool;
    Storage *storage; /* By value. */
    Job *jobs;        /* Of the running stage. */
    size_t n_jobs;
    const Op *stage, *stage_end;
    uint8_t *scratch; /* scratch_bytes for each thread. */
    size_t scratch_bytes;
};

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

/* Whether a matmul reads ActivationBlocks. */
static inline bool cpu_multiplies_integers(const Device *device, const Op *op)
{
    return op->kind == OP_MATMUL && device->precision == GANDER_PRECISION_FAST &&
           !panel_is_float(panel_format(op->weight[0]->type));
}

/* For each kind of job: how it is cut for the running batch, and the scratch that a task needs. */
Job chain_job(const CpuProgram *program, const Op *first);
Job quantize_job(const CpuProgram *program, const Op *op);
size_t chain_scratch(const Plan *plan, const Op *op);

Job matmul_job(const CpuProgram *program, const Op *op);
size_t matmul_scratch(void);

Job attention_job(const CpuProgram *program, const Op *op);
size_t attention_scratch(const Plan *plan, const Op *op);
size_t cache_page_bytes(const Device *device, const Cache *cache);
void cache_write(const CpuProgram *program, const Op *op, size_t row, uint8_t *scratch);

Job wkv7_job(const CpuProgram *program, const Op *op);
size_t wkv7_scratch(const Plan *plan, const Op *op);

gander_status cpu_measure(const Device *device, DataType type, const void *memory, size_t size,
                          gander_limits *limits, gander_error *err);

#endif
