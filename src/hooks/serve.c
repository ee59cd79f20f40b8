/* The memory that probes need, and the way from a tap to its probe. */
#include "base/machine.h"
#include "hooks/names.h"
#include "hooks/table.h"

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
        [PROBE_RECURRENCE_IN] = probe_before_recurrence,
        [PROBE_RECURRENCE_OUT] = probe_after_recurrence,
    };
    call->op = &call->probe->op;
    return probes[call->probe->kind](call, err);
}

static size_t recurrent_heads(const Probe *probe)
{
    return probe->kind == PROBE_RECURRENCE_IN ? probe->op.recurrence.heads : 0;
}

static bool has_trail(const Hooks *hooks, const Probe *probe, size_t head)
{
    return probe_wants_head(hooks, probe, SCAN_ATTENTION, SCAN_CARRIED, head);
}

static size_t trail_bytes(const Hooks *hooks, const Probe *probe, size_t n_tokens)
{
    size_t bytes = 0;
    for (size_t head = 0; head < recurrent_heads(probe); head++)
        if (has_trail(hooks, probe, head))
            bytes += TRAIL_VECTORS * probe->op.recurrence.key_size * sizeof(float);
    return times(bytes, n_tokens);
}

gander_status hooks_reserve(Hooks *hooks, const Plan *plan, Extent extent, size_t n_tokens,
                            gander_error *err)
{
    hooks->extent = extent;
    size_t size = 0, trails = 0;
    for (size_t i = 0; i < plan->n_probes; i++) {
        ProbeCall call = {hooks, plan, &plan->probes[i]};
        TRY(run_probe(&call, err));
        size = max_size(size, call.used);
        trails = plus(trails, trail_bytes(hooks, call.probe, n_tokens));
    }
    bool grows = size > hooks->memory_size;
    TRY(check_affordable(plus(grows ? size : 0, trails), "the hooks of this step", err));
    if (!RESERVE(hooks->subjects, hooks->subject_capacity, extent.spans))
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

gander_status hooks_reserve_trails(const Hooks *hooks, const Plan *plan, Trails *trails,
                                   size_t n_tokens, gander_error *err)
{
    for (const Probe *probe = plan->probes; probe != END_OF(plan->probes, plan->n_probes); probe++)
        for (size_t head = 0; head < recurrent_heads(probe); head++)
            if (has_trail(hooks, probe, head) &&
                !trail_reserve(trails, probe->first_head + head, head_shape(&probe->op.recurrence),
                               n_tokens))
                return FAIL(err, GANDER_ERROR_MEMORY,
                            "out of memory for effective attention; choose fewer layers or heads");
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
