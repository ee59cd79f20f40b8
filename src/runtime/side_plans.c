/* Running a model's side plans: the passes that are not a step of a sequence. */
#include "gander/weights.h"
#include "runtime/runner.h"

#include <string.h>

enum { MOST_ROWS = 64 };

/* The rows that go through a side plan in one batch. */
typedef struct Pass {
    const Plan *plan;
    const NamedRows *rows;
    size_t first, count;
} Pass;

static const NamedRows *find_rows(const NamedRows *rows, const char *name)
{
    while (rows->name && strcmp(rows->name, name) != 0)
        rows++;
    return rows; /* The end of the list has neither `in` nor `out`. */
}

static const char *port_name(const Plan *plan, const Op *tap)
{
    return plan->points[plan->probes[tap->tap.probe].points[0]].token.name;
}

static bool copy_port(void *context, const Op *tap, float *const values[MAX_OPERANDS])
{
    const Pass *pass = context;
    const NamedRows *rows = find_rows(pass->rows, port_name(pass->plan, tap));
    size_t width = plan_width(pass->plan, tap->out[0]), bytes = pass->count * width * sizeof(float);
    if (!tap->tap.values[0])
        memcpy(values[0], rows->in + pass->first * width, bytes);
    else if (rows->out)
        memcpy(rows->out + pass->first * width, values[0], bytes);
    return true;
}

static gander_status run_pass(const gander_model *model, Program *program, const int32_t *tokens,
                              Pass *pass, gander_error *err)
{
    static const int32_t no_tokens[MOST_ROWS];
    uint32_t span_of_row[MOST_ROWS] = {0};
    Span span = {.n_rows = pass->count};
    Rows rows = {&span, span_of_row, pass->count};
    Batch batch = {1, {rows, rows}, tokens ? tokens + pass->first : no_tokens, copy_port, pass};
    TRY(program_reserve(program, (size_t[ROW_SET_COUNT]){pass->count, pass->count}, err));
    program->batch = &batch;
    bool finished = model->device.backend->run(program);
    float *logits = find_rows(pass->rows, "logits")->out;
    size_t width = plan_width(pass->plan, pass->plan->logits);
    for (size_t i = 0; finished && logits && width && i < pass->count; i++)
        memcpy(logits + (pass->first + i) * width, model->device.backend->logits(program, i),
               width * sizeof *logits);
    program->batch = NULL;
    if (!finished)
        return FAIL(err, program->failure.status, "%s", program->failure.message);
    return gander_model_check_files(model, err);
}

void side_program_free(SideProgram *side)
{
    program_free(side->program);
    side->program = NULL;
    plan_free(&side->plan);
}

static gander_status compile(const gander_model *model, Recorder record, SideProgram *side,
                             gander_error *err)
{
    plan_begin(&side->plan, NULL);
    side->plan.logits = record(&side->plan, &model->network);
    gander_status status = plan_optimize(&side->plan, err);
    if (status == GANDER_OK)
        status = model->device.backend->compile(&model->device, &side->plan, &side->program, err);
    if (status != GANDER_OK)
        side_program_free(side);
    return status;
}

gander_status run_side_plan(gander_runner *runner, const char *name, const int32_t *tokens,
                            const NamedRows *rows, size_t n_rows, gander_error *err)
{
    const Network *network = &runner->model->network;
    size_t index = 0;
    while (index < network->n_side_plans && strcmp(network->side_plans[index].name, name) != 0)
        index++;
    if (index == network->n_side_plans)
        return FAIL(err, GANDER_ERROR_NOT_FOUND, "this model has no plan \"%s\"", name);
    if (runner->stepping)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "a hook cannot use its own runner; use another");
    SideProgram *side = &runner->side_programs[index];
    if (!side->program)
        TRY(compile(runner->model, network->side_plans[index].record, side, err));
    const Plan *plan = &side->plan;
    for (const Op *op = plan->ops; n_rows && op != END_OF(plan->ops, plan->n_ops); op++)
        if (op->kind == OP_TAP && !op->tap.values[0] && !find_rows(rows, port_name(plan, op))->in)
            return FAIL(err, GANDER_ERROR_ARGUMENT, "plan \"%s\" needs the input \"%s\"", name,
                        port_name(plan, op));
    for (size_t first = 0; first < n_rows; first += MOST_ROWS) {
        Pass pass = {plan, rows, first, min_size(MOST_ROWS, n_rows - first)};
        TRY(run_pass(runner->model, side->program, tokens, &pass, err));
    }
    return GANDER_OK;
}

gander_status gander_unembed(gander_runner *runner, const float *residuals, size_t n_rows,
                             float *logits, gander_error *err)
{
    const NamedRows rows[] = {{"residuals", .in = residuals}, {"logits", .out = logits}, {0}};
    return run_side_plan(runner, "unembed", NULL, rows, n_rows, err);
}
