/* A recurrence, token by token. The step's own kernel keeps no state but the last, so the heads
 * that hooks want are first run here, on copies. The step then runs as ever, and afterwards the
 * heads that were edited get these results and states instead. trail.h has the notation. */
#include "backend/cpu/scan.h"
#include "base/machine.h"
#include "hooks/table.h"
#include "hooks/vectors.h"

#include <math.h>

/* One head of one span. */
typedef struct Track {
    size_t span, head;
    float *state;   /* NULL if no hook needs it. */
    size_t horizon; /* No hook needs it from this row on. */
    bool edited;
    Trail *trail; /* Or NULL. */
} Track;

typedef struct Side {
    const Look *look;
    const RecurrenceOp *op;
    size_t heads, keys, values;
    Table tables[MAX_PROBE_POINTS];
    Track *tracks;
    float *states;
    float *results, *unread; /* By row and head. A result is `unread` plus the state's read-out. */
    bool *replaced;
    float *vectors, *recalled, *scratch;
} Side;

/* A track at one of its rows. */
typedef struct Moment {
    Track *track;
    size_t row, head, position;
    size_t at; /* Among rows and heads. */
    Scan scan;
} Moment;

static Side prepare(Look *look)
{
    const RecurrenceOp *op = &look->op->recurrence;
    const Extent *extent = &look->hooks->extent;
    Side s = {look, op, op->heads, op->key_size, op->value_size};
    size_t followed = 0, cells = times(extent->rows, s.heads);
    for (size_t head = 0; head < s.heads; head++)
        followed += probe_wants_head(look->hooks, look->probe, SCAN_WRITE, SCAN_READ_STATE, head);
    s.tracks = TAKE(look, Track, extent->spans * s.heads);
    s.states = TAKE(look, float, times(extent->spans, followed * s.keys * s.values));
    s.results = TAKE(look, float, times(cells, s.values));
    s.unread = TAKE(look, float, times(cells, s.values));
    s.replaced = TAKE(look, bool, cells);
    s.vectors = TAKE(look, float, TRAIL_VECTORS *s.keys);
    s.recalled = TAKE(look, float, s.values);
    s.scratch = look_take(look, 1, scan_scratch(look->plan, look->op));
    return s;
}

static float *kept_state(const Side *s, const Track *track)
{
    return s->look->rows->spans[track->span].slot + s->look->op->slot.first +
           track->head * s->keys * s->values;
}

static void start_tracks(const Side *s)
{
    const Look *look = s->look;
    size_t floats = s->keys * s->values;
    float *state = s->states;
    for (size_t i = 0; i < look->n_spans * s->heads; i++) {
        Track *track = &s->tracks[i];
        *track = (Track){i / s->heads, i % s->heads};
        const Subject *subject = &look->hooks->subjects[track->span];
        for (size_t which = SCAN_WRITE; which <= SCAN_READ_STATE; which++)
            if (probe_wants_head(look->hooks, look->probe, which, which, track->head))
                track->horizon =
                    max_size(track->horizon, table_horizon(&s->tables[which], track->span));
        if (track->horizon) {
            track->state = memcpy(state, kept_state(s, track), floats * sizeof *state);
            state += floats;
        }
        if (probe_wants_head(look->hooks, look->probe, SCAN_ATTENTION, SCAN_CARRIED, track->head)) {
            track->trail = &subject->trails->items[look->probe->first_head + track->head];
            trail_resume(track->trail, subject->position, kept_state(s, track));
        }
    }
    memset(s->replaced, 0, look->rows->count * s->heads * sizeof *s->replaced);
}

typedef struct InTap {
    const Look *look;
    size_t row;
} InTap;

/* The tap has the op's inputs, in their order. */
static Strided locate_in_tap(const void *context, Value x)
{
    const InTap *tap = context;
    size_t i = 0;
    while (tap->look->op->inputs[i] != x)
        i++;
    return (Strided){tap->look->values[i] + tap->row * plan_width(tap->look->plan, x)};
}

static Moment moment_of(const Side *s, Track *track, size_t offset)
{
    const Look *look = s->look;
    Moment m = {track, look->rows->spans[track->span].first_row + offset, track->head,
                look->hooks->subjects[track->span].position + offset};
    m.at = m.row * s->heads + m.head;
    Strided out = {s->results + m.row * s->heads * s->values};
    m.scan = scan_of_head(s->op, locate_in_tap, &(InTap){look, m.row}, out, 1, m.head);
    m.scan.state = offset < track->horizon || track->edited ? track->state : NULL;
    m.scan.scratch = s->scratch;
    return m;
}

static float *cell(const Side *s, size_t which, const Moment *m)
{
    return table_cell(&s->tables[which], m->row, m->head);
}

static const float *edit(const Side *s, size_t which, const Moment *m)
{
    return table_edit(&s->tables[which], m->row, m->head);
}

static float *vector(const Side *s, size_t which)
{
    return s->vectors + which * s->keys;
}

/* Puts any rule in the form of trail.h. */
static void make_vectors(const Side *s, const Scan *x)
{
    RecurrenceRule rule = s->op->rule;
    float beta = rule & RULE_ERASE_DELTA ? *x->rate.data : 1;
    for (size_t i = 0; i < s->keys; i++) {
        float k = x->k.data[i], erase = rule & RULE_ERASE_KEY ? x->erase_key.data[i] : k;
        float decay =
            rule & RULE_DECAY_PER_HEAD && i ? *vector(s, TRAIL_DECAY) : expf(x->log_decay.data[i]);
        vector(s, TRAIL_DECAY)[i] = decay;
        vector(s, TRAIL_REMOVAL)[i] = rule & RULE_ERASE_KEY     ? erase * x->rate.data[i]
                                      : rule & RULE_ERASE_DELTA ? beta * decay * k
                                                                : 0;
        vector(s, TRAIL_ERASE)[i] = erase;
        vector(s, TRAIL_WRITE)[i] = beta * k;
    }
}

static void read_out(const Side *s, const Moment *m, const float *state, float *out)
{
    apply_transposed(s->look->kernels, out, state, m->scan.r.data, s->keys, s->values);
}

static void attend(const Side *s, const Moment *m)
{
    float *weights = cell(s, SCAN_ATTENTION, m), *carried = cell(s, SCAN_CARRIED, m);
    if (weights || carried)
        trail_attend(m->track->trail, s->look->kernels, m->scan.r.data, weights,
                     table_keys(&s->tables[SCAN_ATTENTION], m->track->span), carried, s->scratch);
}

static bool reads_first(const Side *s)
{
    return s->op->rule & RULE_READS_FIRST;
}

static void before_update(const Side *s, const Moment *m)
{
    const Kernels *kernels = s->look->kernels;
    const Scan *x = &m->scan;
    float *write = cell(s, SCAN_WRITE, m), *erase = cell(s, SCAN_ERASE, m),
          *delta = cell(s, SCAN_DELTA, m);
    if (reads_first(s))
        attend(s, m);
    if (write || erase || delta || m->track->trail)
        make_vectors(s, x);
    if (m->track->trail)
        trail_append(m->track->trail, s->vectors);
    if (write)
        outer(kernels, write, vector(s, TRAIL_WRITE), x->v.data, s->keys, s->values);
    if (erase || delta)
        apply_transposed(kernels, s->recalled, x->state, vector(s, TRAIL_ERASE), s->keys,
                         s->values);
    if (erase)
        outer(kernels, erase, vector(s, TRAIL_REMOVAL), s->recalled, s->keys, s->values);
    for (size_t i = 0; delta && i < s->values; i++)
        delta[i] = *x->rate.data * (x->v.data[i] - *vector(s, TRAIL_DECAY) * s->recalled[i]);
}

static void note_edit(const Side *s, const Moment *m)
{
    Subject *subject = &s->look->hooks->subjects[m->track->span];
    subject->edited_at = min_size(subject->edited_at, m->position);
    m->track->edited = true;
    if (m->track->trail)
        trail_restart(m->track->trail, m->position + 1, m->scan.state);
    if (!reads_first(s)) {
        read_out(s, m, m->scan.state, m->scan.out.data);
        s->replaced[m->at] = true;
    }
}

static void update(const Side *s, const Moment *m)
{
    const Kernels *kernels = s->look->kernels;
    const Scan *x = &m->scan;
    const float *delta = edit(s, SCAN_DELTA, m);
    if (!x->state)
        return;
    s->replaced[m->at] = m->track->edited;
    if (delta) {
        kernels->scale(x->state, x->state, expf(*x->log_decay.data), s->keys * s->values);
        for (size_t i = 0; i < s->keys; i++)
            kernels->add_scaled(x->state + i * s->values, delta, x->k.data[i], s->values);
        note_edit(s, m);
    } else {
        scan_run(kernels, s->op->rule, x);
    }
    if (cell(s, SCAN_STATE, m))
        memcpy(cell(s, SCAN_STATE, m), x->state, s->keys * s->values * sizeof(float));
}

static void after_update(const Side *s, const Moment *m)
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
    if (reads_first(s)) { /* Its read-out then gains the read-out of the change. */
        read_out(s, m, m->scan.state, s->recalled);
        for (size_t i = 0; i < s->values; i++)
            unread[i] = m->scan.out.data[i] - s->recalled[i];
    }
}

static void reread(const Side *s, const Moment *m)
{
    float *out = m->scan.out.data;
    if (!edit(s, SCAN_READ_STATE, m))
        return;
    read_out(s, m, edit(s, SCAN_READ_STATE, m), out);
    s->look->kernels->add(out, out, s->unread + m->at * s->values, s->values);
    s->replaced[m->at] = true;
}

/* In the floating-point mode of a step, so that the CPU's states are the same bits as here. */
static void for_moments(const Side *s, size_t offset, void (*visit)(const Side *, const Moment *))
{
    uint64_t hooks_mode = denormals_flush();
    for (Track *track = s->tracks; track < s->tracks + s->look->n_spans * s->heads; track++) {
        if (offset >= s->look->rows->spans[track->span].n_rows || !(track->state || track->trail))
            continue;
        Moment m = moment_of(s, track, offset);
        visit(s, &m);
    }
    denormals_restore(hooks_mode);
}

/* Those of the tables from `first` to `last` that go one by one, or those that do not. */
static gander_status show(Side *s, size_t first, size_t last, bool one_by_one, gander_error *err)
{
    for (size_t which = first; which <= last; which++)
        if (s->tables[which].one_by_one == one_by_one)
            TRY(table_show(&s->tables[which], err));
    return GANDER_OK;
}

static gander_status take_one_token(Side *s, size_t offset, gander_error *err)
{
    for (size_t which = 0; which < MAX_PROBE_POINTS; which++)
        table_move(&s->tables[which], offset);
    for_moments(s, offset, before_update);
    TRY(show(s, SCAN_WRITE, SCAN_DELTA, true, err));
    for_moments(s, offset, update);
    TRY(show(s, SCAN_STATE, SCAN_STATE, true, err));
    for_moments(s, offset, after_update);
    TRY(show(s, SCAN_READ_STATE, SCAN_READ_STATE, true, err));
    if (s->tables[SCAN_READ_STATE].one_by_one)
        for_moments(s, offset, reread);
    return GANDER_OK;
}

gander_status look_before_recurrence(Look *look, gander_error *err)
{
    Side s = prepare(look);
    for (size_t which = 0; which < MAX_PROBE_POINTS; which++)
        s.tables[which] = table_create(look, which);
    if (!look->values)
        return GANDER_OK;
    start_tracks(&s);
    size_t longest = 0;
    for (size_t span = 0; span < look->n_spans; span++)
        longest = max_size(longest, look->rows->spans[span].n_rows);
    for (size_t offset = 0; offset < longest; offset++)
        TRY(take_one_token(&s, offset, err));
    TRY(show(&s, SCAN_WRITE, SCAN_CARRIED, false, err));
    for (size_t offset = 0; !s.tables[SCAN_READ_STATE].one_by_one && offset < longest; offset++)
        for_moments(&s, offset, reread);
    return GANDER_OK;
}

/* No tap comes between the two, so the memory is as the first left it. */
gander_status look_after_recurrence(Look *look, gander_error *err)
{
    (void)err;
    Side s = prepare(look);
    if (!look->values)
        return GANDER_OK;
    for (size_t i = 0; i < look->rows->count * s.heads; i++)
        if (s.replaced[i])
            memcpy(look->values[0] + i * s.values, s.results + i * s.values,
                   s.values * sizeof(float));
    for (const Track *track = s.tracks; track < s.tracks + look->n_spans * s.heads; track++) {
        if (track->edited)
            memcpy(kept_state(&s, track), track->state, s.keys * s.values * sizeof(float));
        if (track->trail)
            trail_seal(track->trail, kept_state(&s, track));
    }
    return GANDER_OK;
}
