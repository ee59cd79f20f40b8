/* A runner's life, and its hooks. Stepping is in step.c. */
#include "runtime/runner.h"

#include "base/pattern.h"

static void drop_program(gander_runner *runner)
{
    program_free(runner->program);
    runner->program = NULL;
    plan_free(&runner->plan);
}

gander_status runner_compile(gander_runner *runner, gander_error *err)
{
    if (runner->program)
        return GANDER_OK;
    const gander_model *model = runner->model;
    bool *hooked = mem_alloc(model->plan.n_points, sizeof *hooked);
    if (!hooked)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < runner->n_hooks; i++)
        hooked[runner->hooks[i].point] = true;
    gander_status status = network_plan(&model->network, hooked, &runner->plan, err);
    free(hooked);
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
    if (!runner)
        return FAIL_MEMORY(err);
    runner->model = model;
    *out = runner;
    return GANDER_OK;
}

void gander_runner_free(gander_runner *runner)
{
    if (!runner)
        return;
    drop_program(runner);
    arena_free(&runner->batch_memory);
    free(runner->hooks);
    free(runner->parts);
    free(runner->shift_scratch);
    free(runner);
}

const gander_tensor *gander_hook_point(const gander_model *model, size_t index)
{
    return index < model->plan.n_points ? &model->plan.points[index] : NULL;
}

gander_status gander_hook_add(gander_runner *runner, const char *pattern, gander_hook hook,
                              void *user, gander_error *err)
{
    const Plan *plan = &runner->model->plan;
    if (runner->stepping || !hook)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "a hook must be a function, added between steps");
    size_t before = runner->n_hooks;
    if (!RESERVE(runner->hooks, runner->hook_capacity, before + plan->n_points))
        return FAIL_MEMORY(err);
    for (size_t point = 0; point < plan->n_points; point++)
        if (pattern_matches(pattern, plan->points[point].name))
            runner->hooks[runner->n_hooks++] = (Hook){point, hook, user};
    if (runner->n_hooks == before)
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "no hook point \"%s\": this model has blocks 0 to %zu, and `gander info "
                    "--hooks` lists its points",
                    pattern, runner->model->info.layers - 1);
    drop_program(runner);
    return GANDER_OK;
}

void gander_hooks_clear(gander_runner *runner)
{
    if (runner->n_hooks && !runner->stepping)
        drop_program(runner);
    runner->n_hooks = 0;
}

bool call_hooks(void *context, const Op *tap, float *const values[MAX_OPERANDS])
{
    size_t point = tap->slot;
    const gander_runner *runner = context;
    const gander_tensor *token = &runner->plan.points[point];
    gander_activation seen = {{token->name, GANDER_F32, token->rank + 1}, point};
    size_t width = 1;
    for (size_t i = 0; i < token->rank; i++)
        width *= seen.tensor.shape[i + 1] = token->shape[i];
    for (size_t i = 0; i < runner->batch.n_spans; i++) {
        const Span *span = &runner->batch.rows[ROWS_ALL].spans[i];
        seen.tensor.shape[0] = span->n_rows;
        seen.tensor.data = values[0] + span->first_row * width;
        seen.input = runner->part_of_span[i];
        seen.position = runner->parts[seen.input].input.state->position;
        for (const Hook *hook = runner->hooks; hook < runner->hooks + runner->n_hooks; hook++)
            if (hook->point == point && !hook->call(hook->user, &seen))
                return false;
    }
    return true;
}
