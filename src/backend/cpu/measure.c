/* The machine's limits, as the best of a few timed runs on all threads. */
#include "backend/cpu/program.h"

#include "base/machine.h"

#include <math.h>

enum { RUNS = 12, SPIN_ROUNDS = 1 << 16, SPIN_TASKS = 128, SWEEP_BYTES = 4 << 20 };

typedef struct Trial {
    const Kernels *kernels;
    PanelFormat format;
    const uint8_t *memory;
    size_t streams;
    bool prefetches;
} Trial;

static void spin_task(void *context, size_t task, size_t thread)
{
    (void)task, (void)thread;
    const Trial *trial = context;
    trial->kernels->spin(trial->format, SPIN_ROUNDS);
}

static void sweep_task(void *context, size_t task, size_t thread)
{
    (void)thread;
    const Trial *trial = context;
    trial->kernels->sweep(trial->memory + task * SWEEP_BYTES, SWEEP_BYTES, trial->streams,
                          trial->prefetches);
}

static double tasks_per_second(Pool *pool, size_t n_tasks, PoolTask *task, Trial *trial)
{
    double start = seconds_now();
    pool_run(pool, n_tasks, task, trial);
    return (double)n_tasks / (seconds_now() - start);
}

gander_status cpu_measure(const Device *device, DataType type, const void *memory, size_t size,
                          gander_limits *limits, gander_error *err)
{
    PanelFormat format = panel_format(type);
    Trial trial = {device->own, panel_is_float(format) ? format : panel_traits[format].unpacked,
                   memory};
    if (device->precision == GANDER_PRECISION_EXACT)
        trial.format = PANEL_F32;
    Pool *pool;
    TRY(pool_create(device->threads, &pool, err));
    double spins = 0, sweeps = 0;
    for (size_t run = 0; run < RUNS; run++) {
        trial.streams = (size_t)1 << run % 3; /* The best number differs between machines. */
        trial.prefetches = run % 2;
        spins =
            fmax(spins, tasks_per_second(pool, SPIN_TASKS * device->threads, spin_task, &trial));
        sweeps = fmax(sweeps, tasks_per_second(pool, size / SWEEP_BYTES, sweep_task, &trial));
    }
    pool_free(pool);
    limits->operations_per_second =
        2 * spins * SPIN_ROUNDS * (double)trial.kernels->spin(trial.format, 1);
    limits->bytes_per_second = sweeps * SWEEP_BYTES;
    limits->instructions = trial.kernels->instructions(trial.format);
    return GANDER_OK;
}
