/* Serving a tap: the probes of norms, routers and per-head results, the memory that all probes
 * need, and the way from a tap to its probe. Attention and recurrences have their own files. */
#include "backend/cpu/route.h"
#include "base/machine.h"
#include "hooks/probe.h"

#include <math.h>
#include <string.h>

/* ---- Norms ----
 *
 * Hooks see a norm's divisor, and its result before the gain. The tap has the result, and then the
 * input. */

static float mean_of(const Op *op, const float *x, size_t width)
{
    double sum = 0;
    for (size_t i = 0; op->kind == OP_LAYER_NORM && i < width; i++)
        sum += x[i];
    return (float)(sum / (double)width);
}

static float scale_of(const Op *op, const float *x, size_t width)
{
    double squares = 0, mean = mean_of(op, x, width);
    for (size_t i = 0; i < width; i++)
        squares += (x[i] - mean) * (x[i] - mean);
    return (float)sqrt(squares / (double)width + op->norm.epsilon);
}

/* `given` is the divisor, if it is known. */
static void normalize(const Op *op, float *out, const float *x, const float *given, size_t width)
{
    float mean = mean_of(op, x, width), scale = given ? *given : scale_of(op, x, width);
    for (size_t i = 0; i < width; i++)
        out[i] = (x[i] - mean) / scale;
}

static gander_status probe_norm(ProbeCall *call, gander_error *err)
{
    Table scales = table_create(call, NORM_SCALE), normalized = table_create(call, NORM_NORMALIZED);
    if (!call->values)
        return GANDER_OK;
    const Op *op = call->op;
    size_t width = plan_width(call->plan, op->norm.x), n_rows = call->rows->count;
    const float *x = call->values[1];
    float *cell;

    for (size_t row = 0; row < n_rows; row++)
        if ((cell = table_cell(&scales, row, 0)))
            *cell = scale_of(op, x + row * width, width);
    TRY(table_show(&scales, err));

    for (size_t row = 0; row < n_rows; row++)
        if ((cell = table_cell(&normalized, row, 0)))
            normalize(op, cell, x + row * width, table_cell(&scales, row, 0), width);
    TRY(table_show(&normalized, err));

    for (size_t row = 0; row < n_rows; row++) {
        float *y = call->values[0] + row * width, *scale = table_edit(&scales, row, 0);
        if (!(cell = table_edit(&normalized, row, 0)) && scale)
            normalize(op, cell = y, x + row * width, scale, width);
        if (cell && op->norm.gain)
            call->kernels->product(y, cell, op->norm.gain->data, width);
        else if (cell)
            call->kernels->scale(y, cell, 1, width);
        if (cell && op->norm.bias)
            call->kernels->add(y, y, op->norm.bias->data, width);
    }
    return GANDER_OK;
}

/* ---- Routers ----
 *
 * Hooks see a router's scores and choices. The tap has the chosen experts, their shares, and the
 * logits. */

typedef struct Router {
    const ProbeCall *call;
    Table scores, indices;
    size_t experts, chosen;
    float *scratch;
} Router;

static float *row_of(const Router *r, size_t value, size_t row)
{
    return r->call->values[value] + row * (value == 2 ? r->experts : r->chosen);
}

static void follow_scores(const Router *r, size_t row, const float *scores)
{
    const ProbeCall *call = r->call;
    route_choose(call->kernels, &call->op->route, scores, r->experts, row_of(r, 0, row),
                 r->scratch);
    route_share(call->kernels, &call->op->route, scores, row_of(r, 0, row), row_of(r, 1, row));
}

/* The experts that a hook chose get the shares that their scores earn. */
static gander_status follow_indices(const Router *r, size_t row, const int32_t *indices,
                                    gander_error *err)
{
    const ProbeCall *call = r->call;
    for (size_t i = 0; i < r->chosen; i++) {
        if (indices[i] < 0 || (size_t)indices[i] >= r->experts)
            return FAIL(err, GANDER_ERROR_ARGUMENT,
                        "a hook on %s chose expert %d: this model has experts 0 to %zu",
                        r->indices.point->token.name, indices[i], r->experts - 1);
        row_of(r, 0, row)[i] = (float)indices[i];
    }
    float *scores = table_cell(&r->scores, row, 0);
    if (!scores)
        route_score(call->kernels, &call->op->route, row_of(r, 2, row), r->experts,
                    scores = r->scratch);
    route_share(call->kernels, &call->op->route, scores, row_of(r, 0, row), row_of(r, 1, row));
    return GANDER_OK;
}

static gander_status probe_router(ProbeCall *call, gander_error *err)
{
    Router r = {call, .experts = plan_width(call->plan, call->op->route.logits),
                .chosen = call->op->route.routing.chosen};
    r.scores = table_create(call, ROUTER_SCORES);
    r.indices = table_create(call, ROUTER_INDICES);
    r.scratch = TAKE(call, float, 2 * r.experts);
    if (!call->values)
        return GANDER_OK;
    float *scores;
    for (size_t row = 0; row < call->rows->count; row++)
        if ((scores = table_cell(&r.scores, row, 0)))
            route_score(call->kernels, &call->op->route, row_of(&r, 2, row), r.experts, scores);
    TRY(table_show(&r.scores, err));

    for (size_t row = 0; row < call->rows->count; row++) {
        if ((scores = table_edit(&r.scores, row, 0)))
            follow_scores(&r, row, scores);
        int32_t *indices = (int32_t *)table_cell(&r.indices, row, 0);
        for (size_t i = 0; indices && i < r.chosen; i++)
            indices[i] = (int32_t)row_of(&r, 0, row)[i];
    }
    TRY(table_show(&r.indices, err));

    for (size_t row = 0; row < call->rows->count; row++)
        if (table_edit(&r.indices, row, 0))
            TRY(follow_indices(&r, row, (int32_t *)table_edit(&r.indices, row, 0), err));
    return GANDER_OK;
}

/* ---- Per-head results ----
 *
 * Hooks see each head's share of an output projection, which the step computes for all heads at
 * once. */

enum { ROWS_AT_ONCE = 2 * WEIGHT_ROW_GROUP };

static gander_status probe_results(ProbeCall *call, gander_error *err)
{
    const HeadResults *op = &call->probe->results;
    const Weight *matrix = op->matrix;
    Table results = table_create(call, 0);
    float *rows = TAKE(call, float, ROWS_AT_ONCE * matrix->columns);
    if (!call->values || !results.n_rows)
        return GANDER_OK;
    const Device *device = call->hooks->device;
    const float *factors = vector_floats(op->factors);
    size_t size = matrix->columns / op->heads;
    for (size_t first = 0; first < matrix->rows; first += ROWS_AT_ONCE) {
        size_t count = min_size(ROWS_AT_ONCE, matrix->rows - first);
        TRY(device->backend->read_rows(device, matrix, first, count, rows, err));
        for (size_t head = 0; head < op->heads; head++) {
            size_t column = tiled_head(head, op->heads, op->key_heads) * size;
            for (size_t row = 0; row < call->rows->count; row++) {
                const float *x = call->values[0] + row * matrix->columns + column;
                float *cell = table_cell(&results, row, head);
                for (size_t i = 0; cell && i < count; i++)
                    cell[first + i] = dot(rows + i * matrix->columns + column, x, size) *
                                      (factors ? factors[first + i] : 1);
            }
        }
    }
    return table_show(&results, err);
}

/* ---- Serving a tap ---- */

enum { MIB = 1 << 20, ALWAYS_AFFORDABLE = 16 * MIB }; /* Asking the system takes time. */

gander_status check_affordable(size_t bytes, const char *what, gander_error *err)
{
    size_t usable = bytes > ALWAYS_AFFORDABLE ? usable_memory() : SIZE_MAX;
    if (bytes > usable || bytes == SIZE_MAX)
        return FAIL(err, GANDER_ERROR_MEMORY,
                    "%s would take %zu MiB, and %zu MiB are free; choose fewer hooks, layers, "
                    "heads or positions",
                    what, bytes / MIB, usable / MIB);
    return GANDER_OK;
}

static gander_status probe_value(ProbeCall *call, gander_error *err)
{
    Table table = table_over_value(call);
    return call->values ? table_show(&table, err) : GANDER_OK;
}

static gander_status run_probe(ProbeCall *call, gander_error *err)
{
    static gander_status (*const probes[])(ProbeCall *, gander_error *) = {
        [PROBE_VALUE] = probe_value,
        [PROBE_NORM] = probe_norm,
        [PROBE_ROUTER] = probe_router,
        [PROBE_RESULTS] = probe_results,
        [PROBE_LATENT_HEADS] = probe_latent_heads,
        [PROBE_ATTENTION] = probe_attention,
        [PROBE_CHOSEN_BLOCKS] = probe_chosen_blocks,
        [PROBE_RECURRENCE_IN] = probe_before_recurrence,
        [PROBE_RECURRENCE_OUT] = probe_after_recurrence,
    };
    call->op = &call->probe->op;
    return probes[call->probe->kind](call, err);
}

gander_status hooks_reserve(Hooks *hooks, const Plan *plan, Extent extent, size_t n_tokens,
                            gander_error *err)
{
    hooks->extent = extent;
    size_t size = 0, histories = 0;
    for (size_t i = 0; i < plan->n_probes; i++) {
        if (plan->probes[i].kind == PROBE_PORT)
            continue;
        ProbeCall call = {hooks, plan, &plan->probes[i]};
        TRY(run_probe(&call, err)); /* With no values, it only measures its memory. */
        size = max_size(size, call.used);
        histories = plus(histories, history_bytes(hooks, call.probe, n_tokens));
    }
    bool grows = size > hooks->memory_size;
    TRY(check_affordable(plus(grows ? size : 0, histories), "the hooks of this step", err));
    if (!RESERVE(hooks->owners, hooks->owner_capacity, extent.spans))
        return FAIL_MEMORY(err);
    if (!grows)
        return GANDER_OK;
    size += size / 4; /* There are more keys with every token. */
    uint8_t *memory = pages_alloc(size);
    if (!memory)
        return FAIL(err, GANDER_ERROR_MEMORY,
                    "out of memory for the hooks of this step, which take %zu MiB; choose fewer",
                    size / MIB);
    pages_free(hooks->memory, hooks->memory_size);
    hooks->memory = memory;
    hooks->memory_size = size;
    return GANDER_OK;
}

bool hooks_serve(Hooks *hooks, const Plan *plan, const Batch *batch, const Op *tap,
                 float *const values[MAX_OPERANDS])
{
    ProbeCall call = {
        .hooks = hooks,
        .plan = plan,
        .probe = &plan->probes[tap->tap.probe],
        .kernels = hooks->kernels,
        .memory = hooks->memory,
        .values = values,
        .rows = &batch->rows[ROWS_ALL],
        .n_spans = batch->n_spans,
    };
    return run_probe(&call, &hooks->failure) == GANDER_OK;
}
