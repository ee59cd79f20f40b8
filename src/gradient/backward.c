#include "gradient/backward.h"
#include "base/machine.h"

static Adjoint adjoint_of(const Op *op)
{
    switch (op->kind) {
    case OP_MATMUL:
        return matmul_adjoint;
    case OP_EXPERTS:
        return experts_adjoint;
    case OP_ATTENTION:
    case OP_LATENT_ATTENTION:
        return attention_adjoint;
    case OP_CACHE_WRITE:
        return cache_write_adjoint;
    case OP_RECURRENCE:
        return recurrence_adjoint;
    case OP_CONVOLVE:
        return convolve_adjoint;
    case OP_SHIFT_MIX:
        return shift_mix_adjoint;
    default:
        return row_adjoint(op->kind);
    }
}

/* ---- Finding what is wanted in the plan ---- */

static size_t producer_of(const Plan *plan, Value x)
{
    for (size_t i = 0; i < plan->n_ops; i++)
        FOR_EACH_RESULT (out, &plan->ops[i])
            if (*out == x)
                return i;
    return plan->n_ops;
}

/* The heads of a hook_result add up to the product with its matrix, after any factors. So each
 * head's gradient is that product's. */
static void find_results(Backward *b, const Probe *probe)
{
    const Op *op = b->plan.ops, *end = op + b->plan.n_ops;
    while (op < end && (op->kind != OP_MATMUL || op->matmul.matrix != probe->results.matrix))
        op++;
    while (op < end && probe->results.factors &&
           (op->kind != OP_SCALE || op->by_vector.vector != probe->results.factors))
        op++;
    if (op == end)
        return;
    b->result_point[op->out[0]] = probe->points[0];
    b->first_op = min_size(b->first_op, (size_t)(op - b->plan.ops));
}

static void find_wanted(Backward *b, const bool *wanted_tensors)
{
    const Plan *plan = &b->plan;
    b->first_op = plan->n_ops;
    for (Value x = 0; x < plan->n_values; x++)
        b->result_point[x] = NO_POINT;
    for (size_t i = 0; i < plan->n_probes; i++)
        if (plan->probes[i].kind == PROBE_RESULTS)
            find_results(b, &plan->probes[i]);
    for (size_t i = 0; i < plan->n_ops; i++) {
        const Op *op = &plan->ops[i];
        for (size_t j = 0; op_writes_slot(op) && j < plan->n_slot_tensors; j++)
            if (wanted_tensors[j] && plan->slot_tensors[j].offset == op->slot.first)
                b->first_op = min_size(b->first_op, i);
        if (op->kind != OP_TAP)
            continue;
        /* A tap's own points are its values. Any others lie in the op that made its first. */
        const Probe *probe = &plan->probes[op->tap.probe];
        if (probe->kind == PROBE_VALUE && !b->wanted[probe->points[0]])
            continue; /* It only adds. */
        bool is_own = probe->kind == PROBE_VALUE || probe->kind == PROBE_LATENT_HEADS;
        size_t owner = is_own ? i : producer_of(plan, op->tap.values[0]);
        b->probes[owner] = probe;
        b->first_op = min_size(b->first_op, owner);
    }
}

/* ---- Memory ---- */

/* A gradient is needed from the adjoint of its value's last reader to that of its producer. */
static gander_status place_gradients(Backward *b, gander_error *err)
{
    const Plan *plan = &b->plan;
    size_t *producer = arena_alloc(&b->arena, plan->n_values, sizeof *producer);
    LiveBuffers live = {arena_alloc(&b->arena, plan->n_values, sizeof *live.list)};
    if (!producer || !live.list)
        return FAIL_MEMORY(err);
    for (Value x = 0; x < plan->n_values; x++)
        b->offsets[x] = NOT_KEPT;
    for (size_t i = 0; i < plan->n_ops; i++)
        FOR_EACH_RESULT (out, &plan->ops[i])
            producer[*out] = i;
    for (size_t i = plan->n_ops; i-- > b->first_op;) {
        FOR_EACH_INPUT (in, &plan->ops[i]) {
            if (b->offsets[*in] != NOT_KEPT)
                continue;
            size_t size = round_up(width_of(b, *in), CACHE_LINE / sizeof(float));
            b->last_reader[*in] = i;
            b->offsets[*in] =
                place_buffer(&live, plan->n_ops - i, size, plan->n_ops - producer[*in]);
            b->row_floats = max_size(b->row_floats, b->offsets[*in] + size);
        }
    }
    return GANDER_OK;
}

static void mark_kept(const Backward *b, bool *kept)
{
    for (const Op *op = b->plan.ops + b->first_op; op < b->plan.ops + b->plan.n_ops; op++) {
        FOR_EACH_INPUT (in, op) {
            bool is_read = adjoint_of(op).reads >> (in - op->inputs) & 1 && width_of(b, *in);
            kept[*in] |= is_read && !(op->kind == OP_MULTIPLY && b->activations[*in]);
        }
        if (op->kind == OP_ACTIVATE)
            b->activations[op->out[0]] = op;
        if (op->kind == OP_ROUTE)
            kept[op->out[OUT_CHOSEN]] = true;
    }
}

/* NOLINTBEGIN(bugprone-sizeof-expression): the items may be pointers. */
#define NEW(b, pointer, count) \
    ((pointer) = (__typeof__(pointer))arena_alloc(&(b)->arena, count, sizeof *(pointer)))
/* NOLINTEND(bugprone-sizeof-expression) */

gander_status backward_compile(Backward *b, const bool *wanted_tensors, gander_error *err)
{
    const gander_model *model = b->tape.start->model;
    const Plan *plan = &b->plan;
    bool *hooked, *kept;
    if (!NEW(b, hooked, model->plan.n_points))
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < model->plan.n_points; i++)
        hooked[i] = b->wanted[i] || b->tape.added[i];
    TRY(record_for_gradients(model, hooked, &b->plan, err));
    size_t n_values = plan->n_values;
    if (!NEW(b, kept, n_values) || !NEW(b, b->last_reader, n_values) ||
        !NEW(b, b->offsets, n_values) || !NEW(b, b->gradients, n_values) ||
        !NEW(b, b->result_point, n_values) || !NEW(b, b->probes, plan->n_ops) ||
        !NEW(b, b->activations, n_values) || !NEW(b, b->d_caches, plan->n_caches))
        return FAIL_MEMORY(err);
    find_wanted(b, wanted_tensors);
    TRY(place_gradients(b, err));
    mark_kept(b, kept);
    TRY(tape_compile(&b->tape, hooked, kept, n_values, err));
    const Device *device = &b->tape.device;
    b->kernels = device->backend == &cpu_backend ? device->own : &kernels_portable;
    return pool_create(device->threads, &b->pool, err);
}

void backward_lay_out(Backward *b, Carver *carver)
{
    const Plan *plan = &b->plan;
    size_t chunk = b->tape.chunk;
    tape_lay_out(&b->tape, carver);
    float *rows = carve_out(carver, chunk, b->row_floats * sizeof(float));
    for (Value x = 0; rows && x < plan->n_values; x++)
        b->gradients[x] = b->offsets[x] == NOT_KEPT ? NULL : rows + chunk * b->offsets[x];
    b->d_slot = carve_out(carver, plan->slot_floats, sizeof(float));
    for (size_t i = 0; i < plan->n_caches; i++)
        b->d_caches[i] =
            carve_out(carver, b->tape.n_tokens, entry_floats(&plan->caches[i]) * sizeof(float));
    b->d_logits = carve_out(carver, b->tape.has_logits ? chunk : 0,
                            width_of(b, plan->logits) * sizeof(float));

    for (const Op *op = plan->ops + b->first_op; op < plan->ops + plan->n_ops; op++) {
        Scratch room = adjoint_of(op).scratch ? adjoint_of(op).scratch(b, op) : (Scratch){0};
        b->room.shared = max_size(b->room.shared, room.shared);
        b->room.each = max_size(b->room.each, round_up(room.each, CACHE_LINE / sizeof(float)));
    }
    b->shared = carve_out(carver, b->room.shared, sizeof(float));
    b->scratch = carve_out(carver, b->tape.device.threads, b->room.each * sizeof(float));
}

void backward_free(Backward *b)
{
    pool_free(b->pool);
    tape_free(&b->tape);
    plan_free(&b->plan);
    arena_free(&b->arena);
}

/* ---- Running ---- */

typedef struct Tasks {
    const Backward *b;
    const Op *op;
    AdjointTask *run;
    const void *context;
} Tasks;

static void run_task(void *context, size_t task, size_t thread)
{
    const Tasks *t = context;
    t->run(t->b, t->op, t->context, task, t->b->scratch + thread * t->b->room.each);
}

void run_adjoint_tasks(const Backward *b, const Op *op, size_t n_tasks, AdjointTask *task,
                       const void *context)
{
    pool_run(b->pool, n_tasks, run_task, &(Tasks){b, op, task, context});
}

/* Readies a row of an op's gradients, and runs its adjoint there if that goes by rows. */
static void visit_row(const Backward *b, const Op *op, const void *context, size_t row,
                      float *scratch)
{
    const Adjoint *adjoint = context;
    FOR_EACH_INPUT (in, op)
        if (b->last_reader[*in] == (size_t)(op - b->plan.ops))
            memset(gradient_row(b, *in, row), 0, width_of(b, *in) * sizeof(float));
    size_t point = b->result_point[op->out[0]];
    for (size_t head = 0; point != NO_POINT && head < point_heads(&b->plan.points[point]); head++)
        memcpy(wanted_cell(b, point, row, head), gradient_row(b, op->out[0], row),
               width_of(b, op->out[0]) * sizeof(float));
    if (adjoint->row)
        adjoint->row(b, op, row, scratch);
}

void backward_run(Backward *b, const float *d_logits)
{
    uint64_t callers_mode = denormals_flush();
    b->gradients[b->plan.logits] = (float *)d_logits; /* No op reads the logits, or writes here. */
    for (size_t i = b->plan.n_ops; i-- > b->first_op;) {
        const Op *op = &b->plan.ops[i];
        Adjoint adjoint = adjoint_of(op);
        run_adjoint_tasks(b, op, chunk_rows(b), visit_row, &adjoint);
        if (adjoint.whole)
            adjoint.whole(b, op);
    }
    denormals_restore(callers_mode);
}
