#include "runtime/draft_rewind.h"

#include "backend/device.h"

#include <string.h>

void replayer_free(Replayer *replayer)
{
    program_free(replayer->program);
    plan_free(&replayer->plan);
    free(replayer->offsets);
    *replayer = (Replayer){0};
}

/* Each tap costs a GPU a submit, so inputs share them. Returns the new value. */
static Value add_input(Plan *plan, size_t width)
{
    if (!plan->n_ops || plan->ops[plan->n_ops - 1].out[MAX_OPERANDS - 1])
        plan_add_op(plan, &(Op){OP_TAP});
    if (plan->out_of_memory)
        return NO_VALUE;
    Value *out = plan->ops[plan->n_ops - 1].out;
    while (*out)
        out++;
    return *out = plan_add_value(plan, width);
}

/* First come the taps that supply every input, and then copies of the ops in the same order. */
static gander_status compile(Replayer *r, const gander_model *model, gander_error *err)
{
    const Plan *whole = &model->plan;
    Plan *plan = &r->plan;
    plan_begin(plan, NULL);
    plan->slot_floats = whole->slot_floats;
    Value next_input = (Value)plan->n_values;
    if (!(r->offsets = mem_alloc(next_input + whole->n_ops * MAX_OPERANDS, sizeof *r->offsets)))
        return FAIL_MEMORY(err);
    for (const Op *op = whole->ops; op < whole->ops + whole->n_ops; op++) {
        plan->layer = op->layer;
        if (op_writes_slot(op))
            FOR_EACH_INPUT (x, op)
                r->offsets[add_input(plan, plan_width(whole, *x))] = journal_offset(whole, op, *x);
    }
    for (size_t i = 0; i < whole->n_ops && !plan->out_of_memory; i++) {
        Op op = whole->ops[i];
        if (!op_writes_slot(&op))
            continue;
        FOR_EACH_INPUT (x, &op)
            *x = next_input++;
        for (size_t j = 0; j < MAX_OPERANDS && op.out[j]; j++)
            op.out[j] = plan_add_value(plan, plan_width(whole, op.out[j]));
        plan->layer = op.layer;
        plan_add_op(plan, &op);
    }
    if (plan->out_of_memory)
        return FAIL_MEMORY(err);
    TRY(plan_restage(plan, err));
    return model->device.backend->compile(&model->device, plan, &r->program, err);
}

typedef struct Replaying {
    const Replayer *replayer;
    const gander_state *state;
    size_t n_tokens;
} Replaying;

static bool supply_inputs(void *context, const Op *tap, float *const values[MAX_OPERANDS])
{
    const Replaying *r = context;
    size_t row_floats = r->state->model->plan.journal_floats;
    for (size_t i = 0; i < MAX_OPERANDS && tap->out[i]; i++) {
        size_t width = plan_width(&r->replayer->plan, tap->out[i]);
        const float *from = r->state->mark.journal + r->replayer->offsets[tap->out[i]];
        for (size_t t = 0; t < r->n_tokens; t++)
            memcpy(values[i] + t * width, from + t * row_floats, width * sizeof *from);
    }
    return true;
}

static bool replay_on_devices(Replayer *replayer, gander_state *state, size_t n_tokens)
{
    const Device *device = &state->model->device;
    if (!replayer->program && compile(replayer, state->model, NULL) != GANDER_OK) {
        replayer_free(replayer);
        return false;
    }
    int32_t tokens[1 + LONGEST_DRAFT] = {0};
    uint32_t span_of_row[1 + LONGEST_DRAFT] = {0};
    Span all = {0, n_tokens, .slot = state->slot}, wanted = {.slot = state->slot};
    Batch batch = {1,
                   {{&all, span_of_row, n_tokens}, {&wanted, span_of_row}},
                   tokens,
                   supply_inputs,
                   &(Replaying){replayer, state, n_tokens}};
    replayer->program->batch = &batch;
    return slot_copy_on_devices(device, state->slot, state->mark.slot, NULL) == GANDER_OK &&
           device->backend->run(replayer->program);
}

/* If the GPUs lack the memory for a replay, the host makes it. */
gander_status rewind_draft(Replayer *replayer, gander_runner *runner, gander_state *state,
                           size_t position, gander_error *err)
{
    const Mark *mark = &state->mark;
    if (mark->kind == MARK_ON_DEVICES && position < state->position &&
        replay_on_devices(replayer, state, position - mark->position)) {
        state_note_rewind(state, position);
        return GANDER_OK;
    }
    bool has_threads = state->model->device.backend->has_read_only_slots;
    return state_rewind(state, position, has_threads ? runner->program : NULL, err);
}
