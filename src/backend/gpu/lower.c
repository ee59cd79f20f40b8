#include "backend/gpu/lower.h"

enum { MAILBOX_ALIGNMENT = 16 };

static size_t take(size_t *end, size_t bytes)
{
    size_t start = *end;
    *end += round_up(bytes, MAILBOX_ALIGNMENT);
    return start;
}

static size_t logit_bytes(const Lowering *l)
{
    return l->shape.n_rows[ROWS_WANTED] * width_of(l, l->plan->logits) * sizeof(float);
}

static size_t journal_bytes(const Lowering *l)
{
    return l->shape.n_journaled * l->plan->journal_floats * sizeof(float);
}

static Mailbox lay_out_mailbox(const Lowering *l)
{
    const StepShape *shape = &l->shape;
    Mailbox m = {0};
    for (RowSet set = 0; set < ROW_SET_COUNT; set++) {
        bool own = row_set(l, set) == set;
        m.spans[set] = own ? take(&m.bytes, shape->n_spans * sizeof(GpuSpan)) : m.spans[ROWS_ALL];
        m.rows[set] = own ? take(&m.bytes, shape->n_rows[set] * sizeof(GpuRow)) : m.rows[ROWS_ALL];
    }
    m.draws = take(&m.bytes, shape->draws ? shape->n_spans * sizeof(GpuDraw) : 0);
    m.pages = take(&m.bytes, shape->n_pages * sizeof(GpuAddress));
    m.tables_bytes = m.bytes;
    m.drawn = take(&m.bytes, shape->n_spans * sizeof(GpuDrawn));
    m.journal = take(&m.bytes, journal_bytes(l));
    size_t most = shape->keeps_logits ? 0 : logit_bytes(l);
    for (const Op *op = l->plan->ops; op < l->plan->ops + l->plan->n_ops; op++) {
        size_t bytes = 0;
        for (size_t i = 0; op->kind == OP_TAP && i < MAX_OPERANDS; i++)
            bytes += tap_value_bytes(l->plan, shape, op, i);
        most = max_size(most, bytes);
    }
    m.values = take(&m.bytes, most);
    return m;
}

static bool selects_all(const Lowering *l, const Op *op)
{
    return op->kind == OP_SELECT && row_set(l, ROWS_WANTED) == ROWS_ALL;
}

static void find_sources(Lowering *l)
{
    const Plan *plan = l->plan;
    for (Value x = 0; x < plan->n_values; x++) {
        l->sources[x] = (ValueSource){x};
        add_buffer(l, l->shape.n_rows[plan->values[x].rows] * plan_width(plan, x) * sizeof(float));
    }
    for (const Op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (selects_all(l, op)) {
            l->sources[op->out[0]].same = op->in[0];
            continue;
        }
        for (size_t i = 0; i < MAX_OPERANDS; i++) {
            ValueSource *input = &l->sources[l->sources[op->in[i]].same];
            input->n_readers++;
            input->n_products += op->kind == OP_MATMUL && i == 0;
            input->last_reader = op;
            l->sources[op->out[i]].producer = op;
        }
    }
    l->sources[l->sources[plan->logits].same].n_readers++;
}

static void lower_tap(Lowering *l, const Op *tap)
{
    size_t offset = l->mailbox.values;
    for (size_t i = 0; i < MAX_OPERANDS; i++) {
        size_t bytes = tap_value_bytes(l->plan, &l->shape, tap, i);
        add_copy(l, tap->in[i], offset, tap->in[i] ? bytes : 0, false);
        offset += bytes;
    }
    end_list(l, tap);
    offset = l->mailbox.values;
    for (size_t i = 0; i < MAX_OPERANDS; i++) {
        size_t bytes = tap_value_bytes(l->plan, &l->shape, tap, i);
        add_copy(l, tap->out[i], offset, l->sources[tap->out[i]].n_readers ? bytes : 0, true);
        offset += bytes;
    }
}

static void lower_op(Lowering *l, const Op *op)
{
    if ((op->kind == OP_TAP || op->kind == OP_SHIFT_MIX) && can_keep(l, op))
        lower_unkept(l);
    if (op->kind == OP_TAP) {
        lower_tap(l, op);
        return;
    }
    if (l->shape.n_rows[op->rows] == 0 || selects_all(l, op))
        return;
    if (l->shape.n_journaled && op_traits(op->kind)->writes_slot)
        lower_journal(l, op);
    if (l->sources[op->out[0]].folded)
        l->unkept = op->kind == OP_SHIFT_MIX ? op : l->unkept;
    else if (op->kind == OP_MATMUL || op->kind == OP_EXPERTS)
        lower_product(l, op);
    else if (op->kind == OP_ATTENTION || op->kind == OP_LATENT_ATTENTION)
        lower_attention(l, op);
    else if (op->kind == OP_WKV6 || op->kind == OP_WKV7 || op->kind == OP_DELTA_RULE)
        lower_recurrence(l, op);
    else if (op->kind == OP_ROUTE)
        lower_route(l, op);
    else
        lower_row_wise(l, op);
}

/* A stage's products go last and together. The rest may then join the chain before them. */
static void lower_stage(Lowering *l, const Op *first, const Op *end)
{
    for (int products = 0; products < 2; products++)
        for (const Op *op = first; op < end && !l->out_of_memory; op++)
            if ((op->kind == OP_MATMUL || op->kind == OP_EXPERTS) == products)
                lower_op(l, op);
}

static void lower_draws(Lowering *l)
{
    size_t n_draws = l->shape.n_spans, vocabulary = width_of(l, l->plan->logits);
    BufferId drawn = add_buffer(l, n_draws * sizeof(GpuDrawn));
    GpuSample *sample = &begin_launch(l, GPU_SAMPLE)->sample;
    *sample = (GpuSample){reads(l, l->tables) + l->mailbox.draws, .n_draws = (uint32_t)n_draws,
                          (uint32_t)vocabulary};
    reads(l, l->plan->logits);
    sample->drawn = writes(l, drawn);
    sample->scores = writes(l, add_buffer(l, n_draws * vocabulary * sizeof(float)));
    add_copy(l, drawn, l->mailbox.drawn, n_draws * sizeof(GpuDrawn), false);
}

static void lower_results(Lowering *l)
{
    Value logits = l->plan->logits;
    if (can_keep(l, NULL))
        lower_unkept(l);
    if (l->shape.keeps_logits)
        lower_keep(l, ROWS_WANTED, logits, width_of(l, logits), l->holding->end_float, 1);
    else
        add_copy(l, logits, l->mailbox.values, logit_bytes(l), false);
    if (l->shape.draws)
        lower_draws(l);
    add_copy(l, l->journal, l->mailbox.journal, journal_bytes(l), false);
    end_list(l, NULL);
}

gander_status lower(Lowering *l, gander_error *err)
{
    const Plan *plan = l->plan;
    if (!l->sources && !(l->sources = mem_alloc(plan->n_values, sizeof *l->sources)))
        return FAIL_MEMORY(err);
    l->n_buffers = l->n_launches = l->n_accesses = l->n_cuts = 0;
    l->has_tables = false;
    l->mailbox = lay_out_mailbox(l);
    find_sources(l);
    l->tables = add_buffer(l, l->mailbox.tables_bytes);
    l->journal = add_buffer(l, journal_bytes(l));
    if (l->out_of_memory)
        return FAIL_MEMORY(err);
    choose_folds(l);
    const Op *last = plan->ops + plan->n_ops;
    for (const Op *first = plan->ops, *end = first; first < last; first = end) {
        while (end < last && end->stage == first->stage)
            end++;
        lower_stage(l, first, end);
    }
    lower_results(l);
    if (l->out_of_memory)
        return FAIL_MEMORY(err);
    if (l->placed)
        place_barriers(l->launches, l->accesses, l->n_accesses);
    return GANDER_OK;
}

void lowering_free(Lowering *l)
{
    free(l->sources);
    free(l->buffers);
    free(l->launches);
    free(l->accesses);
    free(l->cuts);
}
