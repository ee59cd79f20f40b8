/* A runner's life. Stepping is in step.c. */
#include "runtime/runner.h"

static void drop_program(gander_runner *runner)
{
    program_free(runner->program);
    runner->program = NULL;
    plan_free(&runner->plan);
}

/* Returns whether they changed. Hooks often come back at the same points. */
static bool update_hooked(gander_runner *runner)
{
    bool changed = false;
    for (size_t point = 0, count; point < runner->model->plan.n_points; point++) {
        count = 0;
        if (runner->hooks.count)
            hooks_at(&runner->hooks, point, &count);
        changed |= runner->hooked[point] != (count > 0);
        runner->hooked[point] = count > 0;
    }
    return changed;
}

gander_status runner_compile(gander_runner *runner, gander_error *err)
{
    if (runner->hooks_changed && update_hooked(runner))
        drop_program(runner);
    runner->hooks_changed = false;
    if (runner->program)
        return GANDER_OK;
    const gander_model *model = runner->model;
    gander_status status = network_plan(&model->network, runner->hooked, &runner->plan, err);
    device_place_caches(&model->device, &runner->plan);
    if (status == GANDER_OK)
        status =
            model->device.backend->compile(&model->device, &runner->plan, &runner->program, err);
    if (status != GANDER_OK)
        drop_program(runner);
    return status;
}

gander_status gander_runner_create(const gander_model *model, gander_runner **out,
                                   gander_error *err)
{
    *out = NULL;
    if (!model->weights)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "this model was loaded with describe_only");
    gander_runner *runner = mem_alloc(1, sizeof *runner);
    if (!runner || !(runner->hooked = mem_alloc(model->plan.n_points, sizeof *runner->hooked))) {
        free(runner);
        return FAIL_MEMORY(err);
    }
    runner->model = model;
    runner->chunk = model->info.chunk;
    runner->hooks = hooks_create(&model->device, &model->plan);
    *out = runner;
    return GANDER_OK;
}

void gander_runner_free(gander_runner *runner)
{
    if (!runner)
        return;
    drop_program(runner);
    arena_free(&runner->batch_memory);
    hooks_free(&runner->hooks);
    for (size_t i = 0; i < MAX_SIDE_PLANS; i++)
        side_program_free(&runner->side_programs[i]);
    free(runner->hooked);
    free(runner->parts);
    free(runner->shift_scratch);
    free(runner);
}

void gander_runner_set_chunk(gander_runner *runner, size_t n_tokens)
{
    if (!runner->stepping)
        runner->chunk = n_tokens ? n_tokens : runner->model->info.chunk;
}
