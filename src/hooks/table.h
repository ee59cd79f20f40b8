/* One point's values in one pass: a cell for each row and head that any of its hooks wants. A probe
 * fills the cells, shows them, and then follows up those that were edited. */
#ifndef HOOKS_TABLE_H
#define HOOKS_TABLE_H

#include "hooks/probe.h"

#define UNWANTED SIZE_MAX

typedef struct Table {
    ProbeCall *call;
    size_t index;
    const gander_point *point;
    const Hook *hooks;
    size_t n_hooks;
    bool one_by_one; /* It has room for one row of each span. */
    size_t from, to; /* The rows of each span that it holds now. */
    size_t n_rows, n_heads, cell;
    size_t *row_places, *head_places; /* By row of the batch, and by head; or UNWANTED. */
    float *cells;
    bool *edited;

    /* What a hook is given. */
    gander_activation *activations;
    size_t *positions;
    float *copy;
} Table;

/* For point `which` of the probe, which may be absent or unhooked. Unless it is `one_by_one`, it
 * holds all rows. */
Table table_create(ProbeCall *call, size_t which);

/* For a probe's only point, whose cells are the tap's first value. */
Table table_over_value(ProbeCall *call);

/* Moves a table that is `one_by_one` to row `offset` of each span. */
void table_move(Table *table, size_t offset);

/* The rows of a span up to the last that is wanted. */
size_t table_horizon(const Table *table, size_t span);

size_t table_keys(const Table *table, size_t span);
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

/* NULL unless it is wanted. */
static inline float *table_cell(const Table *t, size_t row, size_t head)
{
    size_t place = table_place(t, row, head);
    return place == UNWANTED ? NULL : t->cells + place * t->cell;
}

/* NULL unless a hook has changed it. */
static inline float *table_edit(const Table *t, size_t row, size_t head)
{
    size_t place = table_place(t, row, head);
    return place == UNWANTED || !t->edited[place] ? NULL : t->cells + place * t->cell;
}

#endif
