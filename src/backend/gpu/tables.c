/* What the host tells a GPU of each step, and what it hears back. */
#include "backend/gpu/program.h"

#include "backend/journal.h"

enum { FEWEST_KEYS = 256 };

static size_t power_of_two_from(size_t n)
{
    size_t power = n > 0;
    while (power < n)
        power *= 2;
    return power;
}

static size_t pages_of(const GpuProgram *program, const Span *span)
{
    bool attends = program->holding->page_bytes && span->pages;
    return attends ? divide_up(span->position + span->n_rows, PAGE_TOKENS) : 0;
}

static size_t journaled_rows(const GpuProgram *program, const Span *span)
{
    return program->holding->end_float ? span->n_journaled : 0;
}

static bool draws_for(const GpuProgram *program, size_t span)
{
    const Batch *batch = program->batch;
    return batch->rows[ROWS_ALL].spans[span].draw && batch->rows[ROWS_WANTED].spans[span].n_rows;
}

StepShape shape_of(const GpuProgram *program)
{
    const Batch *batch = program->batch;
    StepShape shape = {.n_spans = batch->n_spans};
    for (RowSet set = 0; set < ROW_SET_COUNT; set++) {
        const Rows *rows = &batch->rows[set];
        for (size_t i = 0; i < batch->n_spans; i++)
            shape.longest[set] = max_size(shape.longest[set], rows->spans[i].n_rows);
        shape.n_rows[set] = rows->count;
    }
    shape.keeps_logits = batch->defers_logits && program->plan->logits && shape.n_rows[ROWS_WANTED];
    size_t most_pages = 0;
    for (size_t i = 0; i < batch->n_spans; i++) {
        const Span *span = &batch->rows[ROWS_ALL].spans[i];
        most_pages = max_size(most_pages, pages_of(program, span));
        shape.n_pages += max_size(pages_of(program, span), FEWEST_KEYS / PAGE_TOKENS);
        shape.n_journaled += journaled_rows(program, span);
        shape.draws |= shape.keeps_logits && draws_for(program, i);
    }
    if (most_pages)
        shape.n_keys = max_size(power_of_two_from(most_pages) * PAGE_TOKENS, FEWEST_KEYS);
    shape.n_pages = most_pages ? power_of_two_from(shape.n_pages) : 0;
    return shape;
}

static void fill_rows(const GpuProgram *program, RowSet set)
{
    const Batch *batch = program->batch;
    const Rows *rows = &batch->rows[set];
    GpuRow *table = in_mailbox(program, program->recordings->mailbox.rows[set]);
    for (size_t row = 0; row < rows->count; row++) {
        size_t source = set == ROWS_ALL ? row : source_of_wanted(batch, row);
        table[row] = (GpuRow){rows->span_of_row[row], (uint32_t)batch->tokens[source],
                              (uint32_t)source, (uint32_t)position_of(rows, row)};
    }
}

static gander_status list_pages(const GpuProgram *program, const Span *span, GpuAddress *table,
                                gander_error *err)
{
    for (size_t i = 0; i < pages_of(program, span); i++) {
        TRY(mirror_push(program->holding, BLOCK_PAGE, span->pages[i], err));
        table[i] = mirror_of(program->holding, span->pages[i])->buffer->address;
    }
    return GANDER_OK;
}

static gander_status fill_spans(const GpuProgram *program, gander_error *err)
{
    const Recording *r = program->recordings;
    const Batch *batch = program->batch;
    size_t pages = r->mailbox.pages, journal = 0;
    for (size_t i = 0; i < batch->n_spans; i++) {
        const Span *span = &batch->rows[ROWS_ALL].spans[i];
        if (span->slot)
            TRY(mirror_push(program->holding, BLOCK_SLOT, span->slot, err));
        TRY(list_pages(program, span, in_mailbox(program, pages), err));
        size_t n_journaled = journaled_rows(program, span);
        GpuSpan own = {span->slot ? slot_address(program->holding, span->slot) : 0,
                       r->tables + pages, n_journaled ? r->journal + journal : 0,
                       .n_journaled = (uint32_t)n_journaled};
        for (RowSet set = 0; set < ROW_SET_COUNT; set++) {
            const Span *rows = &batch->rows[set].spans[i];
            own.first_row = (uint32_t)rows->first_row;
            own.n_rows = (uint32_t)rows->n_rows;
            own.position = (uint32_t)rows->position;
            ((GpuSpan *)in_mailbox(program, r->mailbox.spans[set]))[i] = own;
        }
        pages += pages_of(program, span) * sizeof(GpuAddress);
        journal += n_journaled * program->plan->journal_floats * sizeof(float);
    }
    return GANDER_OK;
}

/* A reply's biases and counts cross once. After that the GPU counts each token for itself. */
static gander_status push_draw(Gpu *gpu, Draw *draw, size_t bytes, gander_error *err)
{
    if (!draw->buffer) {
        TRY(gpu_allocate(gpu, 2 * bytes, &draw->buffer, err));
        draw->gpu = gpu;
        draw->n_counted = NOT_COUNTED;
    }
    if (draw->n_counted == NOT_COUNTED && draw->settings->n_biases)
        TRY(gpu_write(gpu, draw->buffer->address, draw->spell_out(draw, false), bytes, err));
    if (draw_penalizes(draw) && draw->n_accepted != draw->n_counted + 1)
        TRY(gpu_write(gpu, draw->buffer->address + bytes, draw->spell_out(draw, true), bytes, err));
    return GANDER_OK;
}

static gander_status fill_draw(const GpuProgram *program, size_t span, GpuDraw *out,
                               gander_error *err)
{
    Draw *draw = program->batch->rows[ROWS_ALL].spans[span].draw;
    const Span *wanted = &program->batch->rows[ROWS_WANTED].spans[span];
    const gander_sampling *s = draw->settings;
    size_t bytes = plan_width(program->plan, program->plan->logits) * sizeof(float);
    if (s->n_biases || draw_penalizes(draw))
        TRY(push_draw(program->gpu, draw, bytes, err));
    *out = (GpuDraw){
        program->recordings->logits + (wanted->first_row + wanted->n_rows - 1) * bytes,
        s->n_biases ? draw->buffer->address : 0,
        draw_penalizes(draw) ? draw->buffer->address + bytes : 0,
        s->temperature,
        s->top_p,
        s->min_p,
        (uint32_t)s->top_k,
        s->presence_penalty,
        s->frequency_penalty,
        s->penalty_decay,
        draw->uniform,
        draw_penalizes(draw) && draw->n_accepted == draw->n_counted + 1 ? draw->last_accepted : -1,
    };
    draw->n_counted = NOT_COUNTED; /* Until the step is known to have run. */
    return GANDER_OK;
}

gander_status fill_tables(const GpuProgram *program, gander_error *err)
{
    const Recording *r = program->recordings;
    TRY(fill_spans(program, err));
    for (RowSet set = 0; set < ROW_SET_COUNT; set++)
        fill_rows(program, set);
    GpuDraw *draws = in_mailbox(program, r->mailbox.draws);
    for (size_t i = 0; r->shape.draws && i < r->shape.n_spans; i++) {
        draws[i] = (GpuDraw){0};
        if (draws_for(program, i))
            TRY(fill_draw(program, i, &draws[i], err));
    }
    return gpu_flush(program->gpu, err);
}

/* Other devices write the other layers' part of each row. */
static void take_journal(const GpuProgram *program, const Span *span, const float *rows)
{
    const Plan *plan = program->plan;
    for (const Op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (!op_writes_slot(op))
            continue;
        size_t count = journal_offset(plan, op, NO_VALUE) - op->journal;
        for (size_t t = 0, at = op->journal; t < span->n_journaled; t++, at += plan->journal_floats)
            memcpy(span->journal + at, rows + at, count * sizeof *rows);
    }
}

void take_results(const GpuProgram *program)
{
    const Recording *r = program->recordings;
    const GpuDraw *draws = in_mailbox(program, r->mailbox.draws);
    const GpuDrawn *drawn = in_mailbox(program, r->mailbox.drawn);
    const float *journal = in_mailbox(program, r->mailbox.journal);
    for (size_t i = 0; i < r->shape.n_spans; i++) {
        const Span *span = &program->batch->rows[ROWS_ALL].spans[i];
        if (journaled_rows(program, span))
            take_journal(program, span, journal);
        journal += journaled_rows(program, span) * program->plan->journal_floats;
        if (r->shape.keeps_logits && program->batch->rows[ROWS_WANTED].spans[i].n_rows)
            mirror_of(program->holding, span->slot)->has_logits = true;
        if (r->shape.draws && draws[i].logits) {
            span->draw->n_counted = span->draw->n_accepted;
            span->draw->token = drawn[i].token;
            span->draw->logprob = drawn[i].logprob;
        }
    }
}
