/* A probe serves one tap. It computes on the side what hooks want and the step never formed. That
 * replaces the step's own result only where a hook has edited it. */
#ifndef HOOKS_PROBE_H
#define HOOKS_PROBE_H

#include "backend/cpu/dense.h"
#include "hooks/hooks.h"

#include <string.h>

typedef struct ProbeCall {
    Hooks *hooks;
    const Plan *plan;
    const Probe *probe;
    const Op *op; /* The op that the probe looks into. */
    const Kernels *kernels;
    uint8_t *memory;
    size_t used;

    /* If `values` is NULL, a probe only takes its memory and returns, which measures that
     * memory. */
    float *const *values;
    const Rows *rows;
    size_t n_spans;
} ProbeCall;

/* The memory is not zeroed. A probe that asks in the same order always gets the same addresses. */
static inline void *probe_take(ProbeCall *call, size_t count, size_t size)
{
    size_t at = call->used;
    call->used = plus(at, plus(times(count, size), CACHE_LINE) / CACHE_LINE * CACHE_LINE);
    return call->memory ? call->memory + at : NULL;
}

#define TAKE(call, type, count) ((type *)probe_take(call, count, sizeof(type)))

gander_status probe_latent_heads(ProbeCall *call, gander_error *err);
gander_status probe_attention(ProbeCall *call, gander_error *err);
gander_status probe_chosen_blocks(ProbeCall *call, gander_error *err);
gander_status probe_before_recurrence(ProbeCall *call, gander_error *err);
gander_status probe_after_recurrence(ProbeCall *call, gander_error *err);

/* The memory that effective attention needs to remember `n_tokens` more. */
size_t history_bytes(const Hooks *hooks, const Probe *probe, size_t n_tokens);

/* Whether some hook on one of a probe's points, from `first` to `last`, wants this head. */
static inline bool probe_wants_head(const Hooks *hooks, const Probe *probe, size_t first,
                                    size_t last, size_t head)
{
    for (size_t i = first, count; i <= last; i++) {
        const Hook *hook = hooks_at(hooks, probe->points[i], &count);
        for (; count > 0; count--, hook++)
            if (indices_have(hook->attachment->heads, head))
                return true;
    }
    return false;
}

/* ---- Tables ----
 *
 * A table holds one point's values for one batch: a cell for each row and head that any of its
 * hooks wants. A probe fills the cells, shows them to the hooks, and then applies those that were
 * edited. */

#define UNWANTED SIZE_MAX

typedef struct Table {
    ProbeCall *call;
    size_t index; /* The point's, in the plan. */
    const gander_point *point;
    const Hook *hooks;
    size_t n_hooks;
    bool one_by_one;              /* It has room for one row of each span. */
    size_t from, to;              /* The rows of each span that it holds now. */
    size_t n_rows, n_heads, cell; /* `cell` counts the floats in one cell. */
    /* The table's index for each row of the batch, and for each head; or UNWANTED. */
    size_t *row_places, *head_places;
    float *cells;
    bool *edited;

    /* What a hook is given. */
    gander_activation *activations;
    size_t *positions;
    float *copy;
} Table;

/* Makes the table for point `which` of the probe, which may be absent or unhooked. The table holds
 * all rows, unless it is `one_by_one`. */
Table table_create(ProbeCall *call, size_t which);

/* Makes the table for a probe's only point. Its cells are the tap's first value itself. */
Table table_over_value(ProbeCall *call);

/* Moves a table that is `one_by_one` to row `offset` of each span. */
void table_move(Table *table, size_t offset);

/* Counts a span's rows up to the last one that a hook wants. */
size_t table_horizon(const Table *table, size_t span);

size_t table_keys(const Table *table, size_t span);

/* Calls each of the point's hooks on the cells, and copies their edits back into the table. */
gander_status table_show(Table *table, gander_error *err);

static inline size_t table_place(const Table *t, size_t row, size_t head)
{
    if (!t->n_rows || t->row_places[row] == UNWANTED || t->head_places[head] == UNWANTED)
        return UNWANTED;
    return t->row_places[row] * t->n_heads + t->head_places[head];
}

static inline bool table_wants_head(const Table *t, size_t head)
{
    return t->n_rows && t->head_places[head] != UNWANTED;
}

/* Returns NULL unless a hook wants this cell. */
static inline float *table_cell(const Table *t, size_t row, size_t head)
{
    size_t place = table_place(t, row, head);
    return place == UNWANTED ? NULL : t->cells + place * t->cell;
}

/* Returns NULL unless a hook has changed this cell. */
static inline float *table_edit(const Table *t, size_t row, size_t head)
{
    size_t place = table_place(t, row, head);
    return place == UNWANTED || !t->edited[place] ? NULL : t->cells + place * t->cell;
}

#endif
