/* A runner's list of hooks, and calling them with the values that a probe has put in a table. */
#include "hooks/probe.h"

#include <string.h>

Hooks hooks_create(const Device *device, const Plan *model_plan)
{
    return (Hooks){device, isa_named(device->isa)->kernels, model_plan};
}

static gander_indices copy_indices(gander_indices from, size_t *to)
{
    if (from.count)
        memcpy(to, from.items, from.count * sizeof *to);
    return (gander_indices){to, from.count};
}

static int by_point_then_age(const void *a, const void *b)
{
    const Hook *x = a, *y = b;
    if (x->point != y->point)
        return x->point < y->point ? -1 : 1;
    return (x->attachment->id > y->attachment->id) - (x->attachment->id < y->attachment->id);
}

gander_status hooks_attach(Hooks *hooks, const gander_hook_options *options, uint64_t *id,
                           gander_error *err)
{
    const Plan *plan = hooks->model_plan;
    gander_selection selection;
    TRY(selection_read(plan, options->selection, &selection, err));
    size_t n_indices = selection.heads.count + selection.positions.count;
    Attachment *attachment =
        mem_alloc(1, sizeof *attachment + n_indices * sizeof *attachment->indices);
    if (!attachment || !RESERVE(hooks->list, hooks->capacity, hooks->count + plan->n_points)) {
        free(attachment);
        return FAIL_MEMORY(err);
    }
    *attachment = (Attachment){++hooks->last_id, options->hook, options->user, options->reads_only,
                               options->together};
    attachment->heads = copy_indices(selection.heads, attachment->indices);
    attachment->positions =
        copy_indices(selection.positions, attachment->indices + attachment->heads.count);
    for (size_t point = 0; point < plan->n_points; point++) {
        Match match = selection_match(plan, &selection, &plan->points[point]);
        if (match.name)
            hooks->list[hooks->count + attachment->holders++] = (Hook){point, match, attachment};
    }
    hooks->count += attachment->holders; /* NOLINT(clang-analyzer-unix.Malloc): it has a holder. */
    qsort(hooks->list, hooks->count, sizeof *hooks->list, by_point_then_age);
    if (id)
        *id = hooks->last_id;
    return GANDER_OK;
}

bool hooks_remove(Hooks *hooks, uint64_t id)
{
    size_t before = hooks->count;
    hooks->count = 0;
    for (size_t i = 0; i < before; i++) {
        Attachment *attachment = hooks->list[i].attachment;
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): only its last holder frees it. */
        if (id && attachment->id != id)
            hooks->list[hooks->count++] = hooks->list[i];
        else if (--attachment->holders == 0)
            free(attachment);
    }
    if (hooks->count == 0) {
        pages_free(hooks->memory, hooks->memory_size);
        hooks->memory = NULL;
        hooks->memory_size = 0;
    }
    return hooks->count < before;
}

void hooks_free(Hooks *hooks)
{
    hooks_remove(hooks, 0);
    free(hooks->list);
    free(hooks->owners);
}

const Hook *hooks_at(const Hooks *hooks, size_t point, size_t *count)
{
    size_t first = 0, high = hooks->count;
    while (first < high) {
        size_t middle = (first + high) / 2;
        if (hooks->list[middle].point < point)
            first = middle + 1;
        else
            high = middle;
    }
    for (*count = 0; first + *count < hooks->count && hooks->list[first + *count].point == point;)
        ++*count;
    return END_OF(hooks->list, first);
}

/* ---- Tables ---- */

#define FOR_HOOKS(table)                                                                      \
    for (const Hook *hook = (table)->hooks; hook != END_OF((table)->hooks, (table)->n_hooks); \
         hook++)

/* A hook that only reads, and reads the whole table, can be shown the cells without a copy. */
static bool needs_copy(const Table *t, const Attachment *attachment)
{
    return !attachment->reads_only || attachment->positions.count ||
           heads_at(t->point, attachment->heads).count || t->point->heads_first;
}

static bool wants_head(const Table *t, size_t head)
{
    FOR_HOOKS (t) {
        gander_indices chosen = heads_at(t->point, hook->attachment->heads);
        size_t first = head * hook->match.group;
        if (indices_below(chosen, first + hook->match.group) > indices_below(chosen, first))
            return true;
    }
    return false;
}

static bool wants_position(const Table *t, size_t position)
{
    FOR_HOOKS (t)
        if (indices_have(hook->attachment->positions, position))
            return true;
    return false;
}

static bool goes_one_by_one(const Table *t)
{
    bool together = false, is_matrix = t->point->token.rank == 3;
    FOR_HOOKS (t)
        together |= hook->attachment->together;
    return t->point->stepwise || (is_matrix && !together);
}

static size_t most_rows(const Table *t)
{
    const Extent *extent = &t->call->hooks->extent;
    size_t each = 0;
    FOR_HOOKS (t)
        each = plus(each, hook->attachment->positions.count ? hook->attachment->positions.count
                                                            : SIZE_MAX);
    return min_size(extent->rows, times(t->one_by_one ? 1 : each, extent->spans));
}

/* With `is_value`, every row and head has a cell, in memory that the table does not own. */
static Table create(ProbeCall *call, size_t which, bool is_value)
{
    const Hooks *hooks = call->hooks;
    Table t = {call, call->probe->points[which], .to = SIZE_MAX};
    t.hooks = hooks_at(hooks, t.index, &t.n_hooks);
    if (!t.n_hooks)
        return t;
    t.point = &hooks->model_plan->points[t.index];
    t.one_by_one = goes_one_by_one(&t);
    t.cell = point_cell(t.point, hooks->extent.keys);
    t.head_places = TAKE(call, size_t, point_heads(t.point));
    for (size_t head = 0; head < point_heads(t.point); head++) {
        size_t place = is_value || wants_head(&t, head) ? t.n_heads++ : UNWANTED;
        if (t.head_places)
            t.head_places[head] = place;
    }
    size_t copied_heads = 0;
    FOR_HOOKS (&t)
        if (needs_copy(&t, hook->attachment))
            copied_heads = max_size(copied_heads, hook->match.n_heads);
    size_t rows = is_value ? hooks->extent.rows : most_rows(&t), cells = times(rows, t.n_heads);
    t.row_places = TAKE(call, size_t, hooks->extent.rows);
    t.cells = TAKE(call, float, is_value ? 0 : times(cells, t.cell));
    t.edited = TAKE(call, bool, cells);
    t.activations = TAKE(call, gander_activation, hooks->extent.spans);
    t.positions = TAKE(call, size_t, rows);
    t.copy = TAKE(call, float, times(times(rows, copied_heads), t.cell));
    return t;
}

static size_t end_in(const Table *t, size_t span)
{
    return min_size(t->to, t->call->rows->spans[span].n_rows);
}

static void place_rows(Table *t, bool all)
{
    const ProbeCall *call = t->call;
    t->n_rows = 0;
    for (size_t span = 0; span < call->n_spans; span++) {
        size_t *places = t->row_places + call->rows->spans[span].first_row;
        size_t position = call->hooks->owners[span].position;
        for (size_t i = t->from; i < end_in(t, span); i++)
            places[i] = all || wants_position(t, position + i) ? t->n_rows++ : UNWANTED;
    }
    memset(t->edited, 0, t->n_rows * t->n_heads * sizeof *t->edited);
}

Table table_create(ProbeCall *call, size_t which)
{
    Table t = create(call, which, false);
    if (t.n_hooks && call->values && !t.one_by_one)
        place_rows(&t, false);
    return t;
}

Table table_over_value(ProbeCall *call)
{
    Table t = create(call, 0, true);
    if (t.n_hooks && call->values) {
        t.cells = call->values[0];
        place_rows(&t, true);
    }
    return t;
}

void table_move(Table *t, size_t offset)
{
    if (!t->one_by_one)
        return;
    t->from = offset;
    t->to = offset + 1;
    place_rows(t, false);
}

size_t table_horizon(const Table *t, size_t span)
{
    size_t first = t->call->hooks->owners[span].position, horizon = 0;
    size_t end = first + t->call->rows->spans[span].n_rows;
    FOR_HOOKS (t) {
        size_t below = indices_below(hook->attachment->positions, end);
        size_t reached = below ? index_at(hook->attachment->positions, below - 1) + 1 : 0;
        horizon = max_size(horizon, reached - min_size(reached, first));
    }
    return horizon;
}

/* Attention has a key for each token of its cache, even those that a window has left behind. A
 * recurrence has one for every token so far. */
size_t table_keys(const Table *t, size_t span)
{
    const ProbeCall *call = t->call;
    const Span *rows = &call->rows->spans[span];
    if (call->probe->kind != PROBE_ATTENTION)
        return call->hooks->owners[span].position + rows->n_rows;
    const AttentionOp *op = &call->op->attention;
    return keys_in_view(&call->plan->caches[op->cache], op, rows, rows->position + rows->n_rows - 1)
        .end;
}

/* The part of a table that one hook sees of one span. */
typedef struct View {
    const Table *table;
    const gander_activation *activation;
    gander_indices heads;
    size_t span, n_heads, group, cell;
} View;

static View view_of(const Table *t, const Hook *hook, size_t span)
{
    View view = {t, &t->activations[span], heads_at(t->point, hook->attachment->heads), span};
    view.n_heads = hook->match.n_heads;
    view.group = hook->match.group;
    view.cell = point_cell(t->point, table_keys(t, span));
    return view;
}

/* The point's head that is shown in this place. A key head is shown once for each chosen head that
 * shares it. */
static size_t head_of(const View *v, size_t shown)
{
    return index_at(v->heads, shown) / v->group;
}

static size_t place_of(const View *v, size_t token, size_t head)
{
    const ProbeCall *call = v->table->call;
    size_t offset = v->activation->positions[token] - call->hooks->owners[v->span].position;
    return table_place(v->table, call->rows->spans[v->span].first_row + offset, head_of(v, head));
}

static float *shown_at(const View *v, size_t token, size_t head)
{
    size_t at = v->table->point->heads_first ? head * v->activation->n_tokens + token
                                             : token * v->n_heads + head;
    return (float *)v->activation->tensor.data + at * v->cell;
}

/* Fills in each span's activation. Those of which the hook wants nothing have no tokens. */
static void lay_out(Table *t, const Hook *hook)
{
    const Attachment *attachment = hook->attachment;
    size_t *positions = t->positions;
    float *copy = t->copy;
    for (size_t span = 0; span < t->call->n_spans; span++) {
        const SpanOwner *owner = &t->call->hooks->owners[span];
        gander_activation *a = &t->activations[span];
        *a = (gander_activation){.point = t->index, owner->input, .positions = positions};
        a->sequence = owner->sequence;
        for (size_t i = t->from; i < end_in(t, span); i++)
            if (indices_have(attachment->positions, owner->position + i))
                positions[a->n_tokens++] = owner->position + i;
        if (!a->n_tokens)
            continue;
        View view = view_of(t, hook, span);
        a->position = positions[0];
        positions += a->n_tokens;
        a->tensor = point_tensor(t->point, a->n_tokens, view.n_heads, table_keys(t, span));
        a->tensor.name = hook->match.name;
        if (!needs_copy(t, attachment)) {
            a->tensor.data = t->cells + place_of(&view, 0, 0) * t->cell;
            continue;
        }
        a->tensor.data = copy;
        copy += a->n_tokens * view.n_heads * view.cell;
        for (size_t token = 0; token < a->n_tokens; token++)
            for (size_t head = 0; head < view.n_heads; head++)
                memcpy(shown_at(&view, token, head),
                       t->cells + place_of(&view, token, head) * t->cell,
                       view.cell * sizeof(float));
    }
}

static bool call(const Table *t, const Attachment *attachment)
{
    gander_activation *first = NULL, *last = NULL;
    for (gander_activation *a = t->activations; a < t->activations + t->call->n_spans; a++) {
        if (!a->n_tokens)
            continue;
        if (!attachment->together && !attachment->call(attachment->user, a))
            return false;
        if (last && attachment->together)
            last->next = a;
        first = first ? first : a;
        last = a;
    }
    return !first || !attachment->together || attachment->call(attachment->user, first);
}

/* Whether all heads that share the head shown at `head` were chosen, and have the same values. */
static bool group_agrees(const View *v, size_t token, size_t head)
{
    size_t first = indices_below(v->heads, head_of(v, head) * v->group), end = first + v->group;
    if (end > v->n_heads || head_of(v, end - 1) != head_of(v, head))
        return false;
    for (size_t i = first + 1; i < end; i++)
        if (memcmp(shown_at(v, token, first), shown_at(v, token, i), v->cell * sizeof(float)) != 0)
            return false;
    return true;
}

static gander_status check_edit(const View *v, const Hook *hook, size_t token, size_t head,
                                gander_error *err)
{
    const char *name = hook->match.name;
    if (!v->table->point->writable)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "a hook edited %s, which is read-only; edit what it is computed from", name);
    if (hook->attachment->heads.count && !v->heads.count)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "a hook for chosen heads edited %s, which is not divided into heads; leave "
                    "that point out, or choose no heads",
                    name);
    size_t first = head_of(v, head) * v->group;
    if (!group_agrees(v, token, head))
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "a hook edited %s for head %zu, but heads %zu to %zu share it; edit them all "
                    "alike, or leave that point out",
                    name, index_at(v->heads, head), first, first + v->group - 1);
    return GANDER_OK;
}

static gander_status take_edits(const Table *t, const Hook *hook, size_t span, gander_error *err)
{
    View view = view_of(t, hook, span);
    for (size_t token = 0; token < view.activation->n_tokens; token++) {
        for (size_t head = 0; head < view.n_heads; head++) {
            size_t place = place_of(&view, token, head), size = view.cell * sizeof(float);
            const void *shown = shown_at(&view, token, head);
            void *kept = t->cells + place * t->cell;
            if (memcmp(kept, shown, size) == 0)
                continue;
            TRY(check_edit(&view, hook, token, head, err));
            memcpy(kept, shown, size);
            t->edited[place] = true;
        }
    }
    return GANDER_OK;
}

gander_status table_show(Table *t, gander_error *err)
{
    if (!t->n_rows)
        return GANDER_OK;
    FOR_HOOKS (t) {
        lay_out(t, hook);
        if (!call(t, hook->attachment))
            return FAIL(err, GANDER_ERROR_CANCELLED, "a hook stopped the step");
        for (size_t span = 0; !hook->attachment->reads_only && span < t->call->n_spans; span++)
            TRY(take_edits(t, hook, span, err));
    }
    return GANDER_OK;
}
