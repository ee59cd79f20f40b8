/* Joins a runner to its hooks, which src/hooks serves. */
#include "hooks/names.h"
#include "runtime/runner.h"

const gander_point *gander_hook_point(const gander_model *model, size_t index)
{
    return index < model->plan.n_points ? &model->plan.points[index] : NULL;
}

gander_status gander_hook_find(const gander_model *model, const char *name, size_t *index,
                               gander_error *err)
{
    return find_point(&model->plan, name, index, err);
}

gander_status gander_hook_attach(gander_runner *runner, const gander_hook_options *options,
                                 uint64_t *id, gander_error *err)
{
    gander_hook_options own;
    TRY(options_read(&own, sizeof own, options, err));
    if (runner->stepping || !own.hook)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "a hook must be a function, added between steps");
    TRY(hooks_attach(&runner->hooks, &own, id, err));
    runner->hooks_changed = true;
    return GANDER_OK;
}

gander_status gander_hook_add(gander_runner *runner, const char *pattern, gander_hook hook,
                              void *user, gander_error *err)
{
    gander_selection selection = {sizeof selection, pattern};
    gander_hook_options options = {sizeof options, &selection, hook, user};
    return gander_hook_attach(runner, &options, NULL, err);
}

void gander_hook_remove(gander_runner *runner, uint64_t id)
{
    if (id && !runner->stepping)
        runner->hooks_changed |= hooks_remove(&runner->hooks, id);
}

void gander_hooks_clear(gander_runner *runner)
{
    if (!runner->stepping)
        runner->hooks_changed |= hooks_remove(&runner->hooks, 0);
}

gander_status reserve_for_hooks(gander_runner *runner, size_t n_rows, gander_error *err)
{
    const Part *end = END_OF(runner->parts, runner->n_parts);
    Extent extent = {n_rows, min_size(n_rows, runner->n_parts)};
    size_t n_tokens = 0;
    for (const Part *part = runner->parts; part != end; part++) {
        extent.keys = max_size(extent.keys, part->input.state->position + part->input.n_tokens);
        n_tokens += part->input.n_tokens;
    }
    TRY(hooks_reserve(&runner->hooks, &runner->plan, extent, n_tokens, err));
    for (const Part *part = runner->parts; part != end; part++)
        TRY(hooks_reserve_trails(&runner->hooks, &runner->plan, &part->input.state->trails,
                                 part->input.n_tokens, err));
    return GANDER_OK;
}

bool call_hooks(void *context, const Op *tap, float *const values[MAX_OPERANDS])
{
    gander_runner *runner = context;
    Subject *subjects = runner->hooks.subjects;
    for (size_t i = 0; i < runner->batch.n_spans; i++) {
        gander_state *state = runner->parts[runner->part_of_span[i]].input.state;
        subjects[i] = (Subject){runner->part_of_span[i], state->position, &state->trails, SIZE_MAX};
        subjects[i].sequence = runner->parts[runner->part_of_span[i]].input.sequence;
    }
    bool go_on = hooks_serve(&runner->hooks, &runner->plan, &runner->batch, tap, values);
    for (size_t i = 0; i < runner->batch.n_spans; i++)
        mark_end_at(runner->parts[subjects[i].input].input.state, subjects[i].edited_at);
    return go_on;
}
