#include "runtime/draft_head.h"

#include "models/blocks/draft_head.h"

#include <string.h>

enum {
    FEWEST_LOGITS = 1 << 15,
    N_SIZES = 4
}; /* Each size is twice the last, and then comes all. */

/* The head, compiled for one size of its output. */
typedef struct HeadProgram {
    Weight output; /* The first rows of the model's output matrix. */
    Plan plan;
    Program *program;
} HeadProgram;

struct HeadRunner {
    const gander_model *model;
    HeadProgram programs[N_SIZES];
    const Plan *plan; /* This and the inputs are those of the running pass. */
    HeadInput *inputs;
    Batch batch;
    Arena batch_memory;
    size_t capacity;
};

gander_status head_runner_create(const gander_model *model, HeadRunner **out, gander_error *err)
{
    if (!(*out = mem_alloc(1, sizeof **out)))
        return FAIL_MEMORY(err);
    (*out)->model = model;
    return GANDER_OK;
}

static void drop_program(HeadProgram *head)
{
    program_free(head->program);
    plan_free(&head->plan);
    *head = (HeadProgram){0};
}

void head_runner_free(HeadRunner *runner)
{
    if (!runner)
        return;
    for (size_t i = 0; i < N_SIZES; i++)
        drop_program(&runner->programs[i]);
    arena_free(&runner->batch_memory);
    free(runner);
}

/* A GPU's copy of a matrix has a size of its own, so it is always read whole. */
size_t head_logits_for(const gander_model *model, int32_t token)
{
    size_t vocabulary = model->info.vocabulary;
    for (size_t i = 0; i + 1 < N_SIZES && !model->device.has_own_memory; i++)
        if ((size_t)token < (size_t)FEWEST_LOGITS << i)
            return min_size((size_t)FEWEST_LOGITS << i, vocabulary);
    return vocabulary;
}

/* Where the slot has the tensor that one of the plan's inputs or outputs is named for. The port
 * "name" stands for the tensor "name.N". */
static SlotRange range_of_port(const gander_model *model, const Plan *plan, const Op *port)
{
    const char *name = port_name(plan, port);
    const SlotTensor *found = &model->plan.slot_tensors[trunk_slot_tensors(model)];
    while (strncmp(found->tensor.name, name, strlen(name)) != 0)
        found++;
    const size_t *shape = found->tensor.shape;
    return (SlotRange){found->offset, found->tensor.rank == 1 ? shape[0] : shape[0] * shape[1]};
}

/* The plan starts out with the trunk's caches, so that the head's gets the same place in a page as
 * it has in the trunk's plan. */
static gander_status record(const gander_model *model, HeadProgram *head, gander_error *err)
{
    Plan *plan = &head->plan;
    plan_begin(plan, NULL);
    if (!RESERVE(plan->caches, plan->cache_capacity, model->plan.n_caches))
        return FAIL_MEMORY(err);
    plan->n_caches = trunk_caches(model);
    plan->n_cache_groups = model->plan.n_cache_groups;
    memcpy(plan->caches, model->plan.caches, plan->n_caches * sizeof *plan->caches);
    plan->logits = draft_head_step(plan, &model->network, &head->output);
    TRY(plan_optimize(plan, err));
    device_place_caches(&model->device, plan);
    for (Op *op = plan->ops; op < plan->ops + plan->n_ops; op++)
        if (op->kind == OP_TAP && !op->tap.values[0])
            op->tap.access.slot = range_of_port(model, plan, op);
    return model->device.backend->compile(&model->device, plan, &head->program, err);
}

static gander_status find_program(HeadRunner *runner, size_t n_logits, Program **out,
                                  gander_error *err)
{
    HeadProgram *head = runner->programs;
    while (head->program && head->output.rows != n_logits)
        head++;
    gander_status status = GANDER_OK;
    if (!head->program) {
        head->output = *runner->model->network.head;
        head->output.rows = n_logits;
        status = record(runner->model, head, err);
    }
    if (status != GANDER_OK)
        drop_program(head);
    *out = head->program;
    return status;
}

/* Serves the plan's inputs and outputs from each draft's own copy of the head's tensors. An output
 * is a tensor's newest row, which pushes its oldest out. */
static bool pass_hidden(void *context, const Op *tap, float *const values[MAX_OPERANDS])
{
    const HeadRunner *runner = context;
    SlotRange range = range_of_port(runner->model, runner->plan, tap);
    size_t width = plan_width(runner->plan, tap->out[0]), older = range.count - width;
    for (size_t i = 0; i < runner->batch.n_spans; i++) {
        const HeadInput *input = &runner->inputs[i];
        float *row = values[0] + i * width;
        float *copy = input->hidden + range.first - runner->model->info.state_bytes / sizeof *copy;
        if (tap->tap.values[0]) {
            memmove(copy, copy + width, older * sizeof *copy);
            memcpy(copy + older, row, width * sizeof *row);
            continue;
        }
        if (input->depth == 0)
            memcpy(copy, input->state->slot + range.first, width * sizeof *copy);
        memcpy(row, copy, width * sizeof *row);
    }
    return true;
}

static bool reserve_batch(HeadRunner *runner, size_t n_rows)
{
    if (n_rows <= runner->capacity)
        return true;
    Arena *memory = &runner->batch_memory;
    arena_free(memory);
    Rows rows = {arena_alloc(memory, n_rows, sizeof *rows.spans),
                 arena_alloc(memory, n_rows, sizeof *rows.span_of_row)};
    runner->batch =
        (Batch){0, {rows, rows}, arena_alloc(memory, n_rows, sizeof(int32_t)), pass_hidden, runner};
    runner->capacity = rows.spans && rows.span_of_row && runner->batch.tokens ? n_rows : 0;
    return runner->capacity;
}

static gander_status fill_batch(HeadRunner *runner, size_t n_inputs, gander_error *err)
{
    if (!reserve_batch(runner, n_inputs))
        return FAIL_MEMORY(err);
    Batch *batch = &runner->batch;
    batch->n_spans = batch->rows[ROWS_ALL].count = batch->rows[ROWS_WANTED].count = n_inputs;
    for (size_t i = 0; i < n_inputs; i++) {
        const HeadInput *input = &runner->inputs[i];
        gander_state *state = input->state;
        TRY(state_fetch_logits(state, err)); /* A GPU forgets them at any pass. */
        TRY(state_reserve(state, input->depth + 1, err));
        TRY(state_reserve_on_devices(state, 1, err));
        ((int32_t *)batch->tokens)[i] = input->token;
        batch->rows[ROWS_ALL].span_of_row[i] = (uint32_t)i;
        batch->rows[ROWS_ALL].spans[i] = (Span){i,
                                                1,
                                                state_cached(state) + input->depth,
                                                state->slot,
                                                state->pages,
                                                .images = state_image_positions(state, 0)};
    }
    return GANDER_OK;
}

gander_status head_run(HeadRunner *runner, HeadInput *inputs, size_t n_inputs, size_t n_logits,
                       gander_error *err)
{
    const Backend *backend = runner->model->device.backend;
    Program *program;
    runner->inputs = inputs;
    TRY(find_program(runner, n_logits, &program, err));
    runner->plan = program->plan;
    TRY(fill_batch(runner, n_inputs, err));
    TRY(program_reserve(program, (size_t[ROW_SET_COUNT]){n_inputs, n_inputs}, err));
    program->batch = &runner->batch;
    if (!backend->run(program))
        return FAIL(err, program->failure.status, "%s", program->failure.message);
    for (size_t i = 0; i < n_inputs; i++)
        inputs[i].logits = backend->logits(program, i);
    return GANDER_OK;
}
