/* Where a runner's time goes. */
#include "runtime/runner.h"

#include <stdio.h>
#include <string.h>

typedef struct Row {
    char name[64];
    double seconds;
} Row;

gander_status gander_profile_start(gander_runner *runner, gander_error *err)
{
    if (runner->stepping)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "a profile must start between steps");
    TRY(runner_compile(runner, err));
    Program *program = runner->program;
    free(program->seconds);
    program->seconds =
        mem_alloc(runner->model->device.threads * runner->plan.n_ops, sizeof(double));
    return program->seconds ? GANDER_OK : FAIL_MEMORY(err);
}

/* Matrices differ too much to be counted together. */
static Row row_for(const Op *op)
{
    Row row = {""};
    const char *name = op_traits(op)->name;
    const Weight *w = op_traits(op)->multiplies ? op->matmul.matrix : NULL;
    if (w)
        snprintf(row.name, sizeof row.name, "%s %s %zux%zu", name, type_info(w->type)->name,
                 w->rows, w->columns);
    else
        snprintf(row.name, sizeof row.name, "%s", name);
    return row;
}

static int longer_first(const void *a, const void *b)
{
    double x = ((const Row *)a)->seconds, y = ((const Row *)b)->seconds;
    return (x < y) - (x > y);
}

static size_t sum_rows(const gander_runner *runner, Row *rows)
{
    size_t n_rows = 0, n_ops = runner->plan.n_ops, threads = runner->model->device.threads;
    for (size_t i = 0; i < n_ops; i++) {
        rows[n_rows] = row_for(&runner->plan.ops[i]);
        Row *row = rows;
        while (strcmp(row->name, rows[n_rows].name) != 0)
            row++;
        n_rows += row == &rows[n_rows];
        for (size_t thread = 0; thread < threads; thread++)
            row->seconds += runner->program->seconds[thread * n_ops + i] / (double)threads;
    }
    qsort(rows, n_rows, sizeof *rows, longer_first);
    return n_rows;
}

gander_status gander_profile_stop(gander_runner *runner, gander_profile_row row, void *user,
                                  gander_error *err)
{
    if (runner->stepping || runner->hooks_changed || !runner->program || !runner->program->seconds)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "no profile can stop: start one, and leave the hooks as they are");
    Row *rows = mem_alloc(runner->plan.n_ops, sizeof *rows);
    if (!rows)
        return FAIL_MEMORY(err);
    size_t n_rows = sum_rows(runner, rows);
    free(runner->program->seconds);
    runner->program->seconds = NULL;
    for (size_t i = 0; row && i < n_rows && rows[i].seconds > 0; i++)
        row(user, rows[i].name, rows[i].seconds);
    free(rows);
    return GANDER_OK;
}
