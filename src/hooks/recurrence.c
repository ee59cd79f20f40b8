/* The probe of a recurrence, which goes token by token. The step's own kernel keeps only the last
 * state, so the heads that hooks want are first run here, on copies. The step then runs as usual,
 * and afterwards the heads that were edited get these results and states instead. */
#include "backend/cpu/scan.h"
#include "base/machine.h"
#include "hooks/probe.h"

#include <math.h>
#include <xxhash.h>

/* ---- Effective attention ----
 *
 * Every recurrence here is, with S as [key, value],
 *
 *     S_t = A_t S_t-1 + write_t v_t^T,   A_t = diag(decay_t) - removal_t erase_t^T,
 *
 * so token i reads token j's value with the weight q_i^T A_i ... A_j+1 write_j. A history keeps
 * those four vectors for one head of one sequence, back to a state that it takes as given. */

enum { HISTORY_DECAY, HISTORY_REMOVAL, HISTORY_ERASE, HISTORY_WRITE, HISTORY_VECTORS };

typedef struct HeadShape {
    size_t keys, values;
} HeadShape;

typedef struct History {
    HeadShape shape;
    size_t start, count; /* In tokens. */
    float *numbers;      /* The state at the start, and then each token's vectors. */
    size_t capacity;
    uint64_t end_hash; /* A hash of the state at the end. */
} History;

static inline HeadShape head_shape(const RecurrenceOp *op)
{
    return (HeadShape){op->key_size, op->value_size};
}

static size_t state_floats(HeadShape shape)
{
    return shape.keys * shape.values;
}

static size_t token_offset(HeadShape shape, size_t token)
{
    return state_floats(shape) + token * HISTORY_VECTORS * shape.keys;
}

static bool history_reserve(Histories *histories, size_t index, HeadShape shape, size_t n_tokens)
{
    if (!RESERVE(histories->items, histories->capacity, index + 1))
        return false;
    while (histories->count <= index)
        histories->items[histories->count++] = (History){.start = SIZE_MAX};
    History *history = &histories->items[index];
    history->shape = shape;
    return RESERVE(history->numbers, history->capacity,
                   token_offset(shape, history->count + n_tokens));
}

void histories_free(Histories *histories)
{
    for (size_t i = 0; i < histories->count; i++)
        free(histories->items[i].numbers);
    free(histories->items);
    *histories = (Histories){0};
}

static uint64_t hash_of(const History *history, const float *state)
{
    return XXH3_64bits(state, state_floats(history->shape) * sizeof *state);
}

static void history_restart(History *history, size_t position, const float *state)
{
    history->start = position;
    history->count = 0;
    memcpy(history->numbers, state, state_floats(history->shape) * sizeof *state);
}

/* Goes on if the history ended at this position with this state, and otherwise starts anew. So
 * nobody has to tell it of a rewind, a load, an edit between steps, or a step without the hook. */
static void history_resume(History *history, size_t position, const float *state)
{
    if (history->start + history->count != position || history->end_hash != hash_of(history, state))
        history_restart(history, position, state);
    history->end_hash = 0; /* If the step stops, the history must not be resumed. */
}

static void history_append(History *history, const float *vectors)
{
    memcpy(history->numbers + token_offset(history->shape, history->count++), vectors,
           HISTORY_VECTORS * history->shape.keys * sizeof *vectors);
}

static void history_end(History *history, const float *state)
{
    history->end_hash = hash_of(history, state);
}

/* Carries the query back through each A^T in turn, which costs a few vector operations a token.
 * Finds how `query` reads the state at the history's end: `weights` for each of `keys` positions,
 * and what is `carried` from the start. Either may be NULL. `scratch` has room for a key. */
static void history_attend(const History *history, const Kernels *kernels, const float *query,
                           float *weights, size_t keys, float *carried, float *scratch)
{
    size_t n = history->shape.keys;
    float *u = memcpy(scratch, query, n * sizeof *query);
    if (weights)
        memset(weights, 0, keys * sizeof *weights);
    for (size_t j = history->count; j-- > 0;) {
        const float *token = history->numbers + token_offset(history->shape, j);
        if (weights)
            weights[history->start + j] = dot(u, token + HISTORY_WRITE * n, n);
        float removed = dot(u, token + HISTORY_REMOVAL * n, n);
        kernels->product(u, u, token + HISTORY_DECAY * n, n);
        kernels->add_scaled(u, token + HISTORY_ERASE * n, -removed, n);
    }
    if (carried)
        apply_transposed(kernels, carried, history->numbers, u, n, history->shape.values);
}

static size_t recurrent_heads(const Probe *probe)
{
    return probe->kind == PROBE_RECURRENCE_IN ? probe->op.recurrence.heads : 0;
}

static bool has_history(const Hooks *hooks, const Probe *probe, size_t head)
{
    return probe_wants_head(hooks, probe, SCAN_ATTENTION, SCAN_CARRIED, head);
}

size_t history_bytes(const Hooks *hooks, const Probe *probe, size_t n_tokens)
{
    size_t bytes = 0;
    for (size_t head = 0; head < recurrent_heads(probe); head++)
        if (has_history(hooks, probe, head))
            bytes += HISTORY_VECTORS * probe->op.recurrence.key_size * sizeof(float);
    return times(bytes, n_tokens);
}

gander_status hooks_reserve_histories(const Hooks *hooks, const Plan *plan, Histories *histories,
                                      size_t n_tokens, gander_error *err)
{
    for (const Probe *probe = plan->probes; probe != END_OF(plan->probes, plan->n_probes); probe++)
        for (size_t head = 0; head < recurrent_heads(probe); head++)
            if (has_history(hooks, probe, head) &&
                !history_reserve(histories, probe->first_head + head,
                                 head_shape(&probe->op.recurrence), n_tokens))
                return FAIL(err, GANDER_ERROR_MEMORY,
                            "out of memory for effective attention; choose fewer layers or heads");
    return GANDER_OK;
}

/* ---- Running the chosen heads ---- */

/* One head of one span. */
typedef struct HeadRun {
    size_t span, head;
    float *state;   /* NULL if no hook needs it. */
    size_t horizon; /* No hook needs it from this row on. */
    bool edited;
    History *history; /* Or NULL. */
} HeadRun;

typedef struct Rerun {
    const ProbeCall *call;
    const RecurrenceOp *op;
    size_t heads, keys, values;
    Table tables[MAX_PROBE_POINTS];
    HeadRun *runs;
    float *states;
    float *results, *unread; /* By row and head. A result is `unread` plus the state's read-out. */
    bool *replaced;
    float *vectors, *recalled, *scratch;
} Rerun;

/* One token of a HeadRun. */
typedef struct HeadToken {
    HeadRun *run;
    size_t row, head, position;
    size_t at; /* Among rows and heads. */
    Scan scan;
} HeadToken;

static Rerun prepare(ProbeCall *call)
{
    const RecurrenceOp *op = &call->op->recurrence;
    const Extent *extent = &call->hooks->extent;
    Rerun s = {call, op, op->heads, op->key_size, op->value_size};
    size_t followed = 0, cells = times(extent->rows, s.heads);
    for (size_t head = 0; head < s.heads; head++)
        followed += probe_wants_head(call->hooks, call->probe, SCAN_WRITE, SCAN_READ_STATE, head);
    s.runs = TAKE(call, HeadRun, extent->spans * s.heads);
    s.states = TAKE(call, float, times(extent->spans, followed * s.keys * s.values));
    s.results = TAKE(call, float, times(cells, s.values));
    s.unread = TAKE(call, float, times(cells, s.values));
    s.replaced = TAKE(call, bool, cells);
    s.vectors = TAKE(call, float, HISTORY_VECTORS *s.keys);
    s.recalled = TAKE(call, float, s.values);
    s.scratch = probe_take(call, 1, scan_scratch(call->plan, call->op));
    return s;
}

static float *kept_state(const Rerun *s, const HeadRun *run)
{
    return s->call->rows->spans[run->span].slot + s->call->op->slot.first +
           run->head * s->keys * s->values;
}

static void start_runs(const Rerun *s)
{
    const ProbeCall *call = s->call;
    size_t floats = s->keys * s->values;
    float *state = s->states;
    for (size_t i = 0; i < call->n_spans * s->heads; i++) {
        HeadRun *run = &s->runs[i];
        *run = (HeadRun){i / s->heads, i % s->heads};
        const SpanOwner *owner = &call->hooks->owners[run->span];
        for (size_t which = SCAN_WRITE; which <= SCAN_READ_STATE; which++)
            if (probe_wants_head(call->hooks, call->probe, which, which, run->head))
                run->horizon = max_size(run->horizon, table_horizon(&s->tables[which], run->span));
        if (run->horizon) {
            run->state = memcpy(state, kept_state(s, run), floats * sizeof *state);
            state += floats;
        }
        if (probe_wants_head(call->hooks, call->probe, SCAN_ATTENTION, SCAN_CARRIED, run->head)) {
            run->history = &owner->histories->items[call->probe->first_head + run->head];
            history_resume(run->history, owner->position, kept_state(s, run));
        }
    }
    memset(s->replaced, 0, call->rows->count * s->heads * sizeof *s->replaced);
}

typedef struct InTap {
    const ProbeCall *call;
    size_t row;
} InTap;

/* The tap has the op's inputs, in their order. */
static Strided locate_in_tap(const void *context, Value x)
{
    const InTap *tap = context;
    size_t i = 0;
    while (tap->call->op->inputs[i] != x)
        i++;
    return (Strided){tap->call->values[i] + tap->row * plan_width(tap->call->plan, x)};
}

static HeadToken head_token(const Rerun *s, HeadRun *run, size_t offset)
{
    const ProbeCall *call = s->call;
    HeadToken m = {run, call->rows->spans[run->span].first_row + offset, run->head,
                   call->hooks->owners[run->span].position + offset};
    m.at = m.row * s->heads + m.head;
    Strided out = {s->results + m.row * s->heads * s->values};
    m.scan = scan_of_head(s->op, locate_in_tap, &(InTap){call, m.row}, out, 1, m.head);
    m.scan.state = offset < run->horizon || run->edited ? run->state : NULL;
    m.scan.scratch = s->scratch;
    return m;
}

static float *cell(const Rerun *s, size_t which, const HeadToken *m)
{
    return table_cell(&s->tables[which], m->row, m->head);
}

static const float *edit(const Rerun *s, size_t which, const HeadToken *m)
{
    return table_edit(&s->tables[which], m->row, m->head);
}

static float *vector(const Rerun *s, size_t which)
{
    return s->vectors + which * s->keys;
}

/* Puts any rule in the form above. */
static void make_vectors(const Rerun *s, const Scan *x)
{
    RecurrenceRule rule = s->op->rule;
    float beta = rule & (RULE_ERASE_DELTA | RULE_WRITE_RATE) ? *x->rate.data : 1;
    for (size_t i = 0; i < s->keys; i++) {
        float decay = rule & RULE_DECAY_PER_HEAD && i ? *vector(s, HISTORY_DECAY)
                                                      : expf(x->log_decay.data[i]);
        /* A delta rule recalls from the decayed state. */
        float k = x->k.data[i], erase = rule & RULE_ERASE_KEY ? x->erase_key.data[i] : decay * k;
        vector(s, HISTORY_DECAY)[i] = decay;
        vector(s, HISTORY_REMOVAL)[i] = rule & RULE_ERASE_KEY     ? erase * x->rate.data[i]
                                        : rule & RULE_ERASE_DELTA ? beta * k
                                                                  : 0;
        vector(s, HISTORY_ERASE)[i] = erase;
        vector(s, HISTORY_WRITE)[i] = beta * k;
    }
}

static void read_out(const Rerun *s, const HeadToken *m, const float *state, float *out)
{
    apply_transposed(s->call->kernels, out, state, m->scan.r.data, s->keys, s->values);
}

static void attend(const Rerun *s, const HeadToken *m)
{
    float *weights = cell(s, SCAN_ATTENTION, m), *carried = cell(s, SCAN_CARRIED, m);
    if (weights || carried)
        history_attend(m->run->history, s->call->kernels, m->scan.r.data, weights,
                       table_keys(&s->tables[SCAN_ATTENTION], m->run->span), carried, s->scratch);
}

static bool reads_first(const Rerun *s)
{
    return s->op->rule & RULE_READS_FIRST;
}

static void before_update(const Rerun *s, const HeadToken *m)
{
    const Kernels *kernels = s->call->kernels;
    const Scan *x = &m->scan;
    float *write = cell(s, SCAN_WRITE, m), *erase = cell(s, SCAN_ERASE, m),
          *delta = cell(s, SCAN_DELTA, m);
    if (reads_first(s))
        attend(s, m);
    if (write || erase || delta || m->run->history)
        make_vectors(s, x);
    if (m->run->history)
        history_append(m->run->history, s->vectors);
    if (write)
        outer(kernels, write, vector(s, HISTORY_WRITE), x->v.data, s->keys, s->values);
    if (erase || delta)
        apply_transposed(kernels, s->recalled, x->state, vector(s, HISTORY_ERASE), s->keys,
                         s->values);
    if (erase)
        outer(kernels, erase, vector(s, HISTORY_REMOVAL), s->recalled, s->keys, s->values);
    for (size_t i = 0; delta && i < s->values; i++)
        delta[i] = *x->rate.data * (x->v.data[i] - s->recalled[i]);
}

static void note_edit(const Rerun *s, const HeadToken *m)
{
    SpanOwner *owner = &s->call->hooks->owners[m->run->span];
    owner->edited_at = min_size(owner->edited_at, m->position);
    m->run->edited = true;
    if (m->run->history)
        history_restart(m->run->history, m->position + 1, m->scan.state);
    if (!reads_first(s)) {
        read_out(s, m, m->scan.state, m->scan.out.data);
        s->replaced[m->at] = true;
    }
}

static void update(const Rerun *s, const HeadToken *m)
{
    const Kernels *kernels = s->call->kernels;
    const Scan *x = &m->scan;
    const float *delta = edit(s, SCAN_DELTA, m);
    if (!x->state)
        return;
    s->replaced[m->at] = m->run->edited;
    if (delta) {
        make_vectors(s, x);
        for (size_t i = 0; i < s->keys; i++) {
            float *row = x->state + i * s->values;
            kernels->scale(row, row, vector(s, HISTORY_DECAY)[i], s->values);
            kernels->add_scaled(row, delta, x->k.data[i], s->values);
        }
        note_edit(s, m);
    } else {
        scan_run(kernels, s->op->rule, x);
    }
    if (cell(s, SCAN_STATE, m))
        memcpy(cell(s, SCAN_STATE, m), x->state, s->keys * s->values * sizeof(float));
}

static void after_update(const Rerun *s, const HeadToken *m)
{
    size_t bytes = s->keys * s->values * sizeof(float);
    if (edit(s, SCAN_STATE, m)) {
        memcpy(m->scan.state, edit(s, SCAN_STATE, m), bytes);
        note_edit(s, m);
    }
    if (!reads_first(s))
        attend(s, m);
    if (!cell(s, SCAN_READ_STATE, m))
        return;
    memcpy(cell(s, SCAN_READ_STATE, m), m->scan.state, bytes);
    float *unread = memset(s->unread + m->at * s->values, 0, s->values * sizeof(float));
    /* The result came before the update, so an edit only adds the read-out of the change. */
    if (reads_first(s)) {
        read_out(s, m, m->scan.state, s->recalled);
        for (size_t i = 0; i < s->values; i++)
            unread[i] = m->scan.out.data[i] - s->recalled[i];
    }
}

static void reread(const Rerun *s, const HeadToken *m)
{
    float *out = m->scan.out.data;
    if (!edit(s, SCAN_READ_STATE, m))
        return;
    read_out(s, m, edit(s, SCAN_READ_STATE, m), out);
    s->call->kernels->add(out, out, s->unread + m->at * s->values, s->values);
    s->replaced[m->at] = true;
}

/* This runs in a step's floating-point mode, so that its states are the same bits as the CPU's. */
static void for_each_head(const Rerun *s, size_t offset,
                          void (*visit)(const Rerun *, const HeadToken *))
{
    uint64_t hooks_mode = denormals_flush();
    for (HeadRun *run = s->runs; run < s->runs + s->call->n_spans * s->heads; run++) {
        if (offset >= s->call->rows->spans[run->span].n_rows || !(run->state || run->history))
            continue;
        HeadToken m = head_token(s, run, offset);
        visit(s, &m);
    }
    denormals_restore(hooks_mode);
}

/* Shows each of the tables from `first` to `last` whose `one_by_one` is as given. */
static gander_status show(Rerun *s, size_t first, size_t last, bool one_by_one, gander_error *err)
{
    for (size_t which = first; which <= last; which++)
        if (s->tables[which].one_by_one == one_by_one)
            TRY(table_show(&s->tables[which], err));
    return GANDER_OK;
}

static gander_status take_one_token(Rerun *s, size_t offset, gander_error *err)
{
    for (size_t which = 0; which < MAX_PROBE_POINTS; which++)
        table_move(&s->tables[which], offset);
    for_each_head(s, offset, before_update);
    TRY(show(s, SCAN_WRITE, SCAN_DELTA, true, err));
    for_each_head(s, offset, update);
    TRY(show(s, SCAN_STATE, SCAN_STATE, true, err));
    for_each_head(s, offset, after_update);
    TRY(show(s, SCAN_READ_STATE, SCAN_READ_STATE, true, err));
    if (s->tables[SCAN_READ_STATE].one_by_one)
        for_each_head(s, offset, reread);
    return GANDER_OK;
}

gander_status probe_before_recurrence(ProbeCall *call, gander_error *err)
{
    Rerun s = prepare(call);
    for (size_t which = 0; which < MAX_PROBE_POINTS; which++)
        s.tables[which] = table_create(call, which);
    if (!call->values)
        return GANDER_OK;
    start_runs(&s);
    size_t longest = 0;
    for (size_t span = 0; span < call->n_spans; span++)
        longest = max_size(longest, call->rows->spans[span].n_rows);
    for (size_t offset = 0; offset < longest; offset++)
        TRY(take_one_token(&s, offset, err));
    TRY(show(&s, SCAN_WRITE, SCAN_CARRIED, false, err));
    for (size_t offset = 0; !s.tables[SCAN_READ_STATE].one_by_one && offset < longest; offset++)
        for_each_head(&s, offset, reread);
    return GANDER_OK;
}

/* No other tap comes between a recurrence's two, so the memory is as the first probe left it. */
gander_status probe_after_recurrence(ProbeCall *call, gander_error *err)
{
    (void)err;
    Rerun s = prepare(call);
    if (!call->values)
        return GANDER_OK;
    for (size_t i = 0; i < call->rows->count * s.heads; i++)
        if (s.replaced[i])
            memcpy(call->values[0] + i * s.values, s.results + i * s.values,
                   s.values * sizeof(float));
    for (const HeadRun *run = s.runs; run < s.runs + call->n_spans * s.heads; run++) {
        if (run->edited)
            memcpy(kept_state(&s, run), run->state, s.keys * s.values * sizeof(float));
        if (run->history)
            history_end(run->history, kept_state(&s, run));
    }
    return GANDER_OK;
}
