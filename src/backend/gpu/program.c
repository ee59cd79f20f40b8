#include "backend/gpu/program.h"

#include <math.h>

enum {
    MOST_FOR_DECODE = 320,    /* Recordings, for every batch size of a busy server. */
    MOST_FOR_PREFILL = 32,    /* Prefill's shapes recur less often. */
    DOUBLES_UP_TO = 64 << 20, /* Growing discards every list, so small buffers double. */
    FEWEST_KEYS = 256,
};

/* ---- Recording: lists are recorded once for each shape of step, and then only replayed ---- */

static void free_recording(Gpu *gpu, RecordedStep *r)
{
    for (size_t i = 0; i < r->n_submits; i++)
        gpu_forget(gpu, &r->submits[i].commands);
    for (size_t i = 0; i < r->n_own; i++)
        gpu_release(gpu, r->own[i]);
    free((void *)r->own);
    free(r->submits);
    free(r);
}

static void drop_recordings(GpuProgram *program)
{
    for (RecordedStep *r; (r = program->recordings);) {
        program->recordings = r->next;
        free_recording(program->gpu, r);
    }
}

static uint64_t grown(const Gpu *gpu, uint64_t bytes)
{
    uint64_t roomy = bytes + min_size(bytes, DOUBLES_UP_TO);
    return roomy <= gpu->info.largest_allocation ? roomy : bytes;
}

static gander_status reserve_io_buffer(GpuProgram *program, uint64_t bytes, gander_error *err)
{
    if (bytes <= program->io_bytes)
        return GANDER_OK;
    drop_recordings(program);
    gpu_release_host(program->gpu, &program->io_buffer);
    program->io_bytes = 0;
    TRY(gpu_allocate_host(program->gpu, grown(program->gpu, bytes), &program->io_buffer, err));
    program->io_bytes = grown(program->gpu, bytes);
    return GANDER_OK;
}

static gander_status reserve_arena(GpuProgram *program, uint64_t bytes, gander_error *err)
{
    if (program->arena && bytes <= program->arena->bytes)
        return GANDER_OK;
    drop_recordings(program);
    gpu_release(program->gpu, program->arena);
    program->arena = NULL;
    if (gpu_allocate(program->gpu, grown(program->gpu, bytes), &program->arena, NULL) == GANDER_OK)
        return GANDER_OK;
    return gpu_allocate(program->gpu, bytes, &program->arena, err);
}

static gander_status place_separately(Lowering *l, RecordedStep *r, gander_error *err)
{
    r->own = (GpuBuffer **)mem_alloc(l->n_buffers, sizeof(GpuBuffer *));
    if (!r->own)
        return FAIL_MEMORY(err);
    for (Buffer *buffer = l->buffers; buffer != END_OF(l->buffers, l->n_buffers); buffer++) {
        if (!buffer->first)
            continue;
        TRY(gpu_allocate(l->gpu, buffer->bytes, &r->own[r->n_own], err));
        buffer->address = r->own[r->n_own++]->address;
    }
    return GANDER_OK;
}

static gander_status place_in_arena(GpuProgram *program, Lowering *l, gander_error *err)
{
    uint64_t bytes;
    TRY(pack_buffers(l, &bytes, err));
    TRY(reserve_arena(program, bytes, err));
    for (size_t i = 0; i < l->n_buffers; i++)
        l->buffers[i].address += program->arena->address;
    return GANDER_OK;
}

static bool is_decoding(const StepShape *shape)
{
    return shape->longest[ROWS_ALL] == 1;
}

static gander_status record(GpuProgram *program, Lowering *l, RecordedStep *r, gander_error *err)
{
    TRY(lower(l, err));
    TRY(reserve_io_buffer(program, l->io.bytes, err));
    TRY(l->gpu->separates ? place_separately(l, r, err) : place_in_arena(program, l, err));
    l->host = program->io_buffer.address;
    l->placed = true;
    TRY(lower(l, err));
    r->shape = l->shape;
    r->io = l->io;
    r->tables = buffer_of(l, l->tables)->address;
    r->journal = buffer_of(l, l->journal)->address;
    r->logits = buffer_of(l, l->plan->logits)->address;
    r->submits = l->submits;
    r->n_submits = l->n_submits;
    l->submits = NULL;
    for (size_t i = 0, start = 0; i < r->n_submits; start = r->submits[i++].end)
        if (r->submits[i].end > start)
            TRY(gpu_record(l->gpu, l->launches + start, r->submits[i].end - start,
                           is_decoding(&l->shape), &r->submits[i].commands, err));
    return GANDER_OK;
}

static gander_status make_recording(GpuProgram *program, const StepShape *shape, RecordedStep **out,
                                    gander_error *err)
{
    RecordedStep *r = mem_alloc(1, sizeof *r);
    if (!r)
        return FAIL_MEMORY(err);
    Lowering l = {program->shard, program->gpu, program->plan,
                  program->turns ? program->turns->address : 0, *shape};
    gander_status status = record(program, &l, r, err);
    lowering_free(&l);
    if (status == GANDER_OK)
        *out = r;
    else
        free_recording(program->gpu, r);
    return status;
}

/* Puts a recording for the shape first among the program's. If the search passes as many for
 * decode, or for prefill, as may be kept, it drops the oldest of those. */
static gander_status find_recording(GpuProgram *program, const StepShape *shape, gander_error *err)
{
    size_t room = is_decoding(shape) ? MOST_FOR_DECODE : MOST_FOR_PREFILL;
    RecordedStep **link = &program->recordings, *found;
    while ((found = *link) && memcmp(&found->shape, shape, sizeof *shape) != 0) {
        if (room && is_decoding(&found->shape) == is_decoding(shape) && --room == 0) {
            *link = found->next;
            free_recording(program->gpu, found);
        } else {
            link = &found->next;
        }
    }
    if (found)
        *link = found->next;
    else
        TRY(make_recording(program, shape, &found, err));
    found->next = program->recordings;
    program->recordings = found;
    return GANDER_OK;
}

/* ---- What the host tells a GPU of each step, and what it hears back ---- */

static void *in_io_buffer(const GpuProgram *program, size_t offset)
{
    return (uint8_t *)program->io_buffer.host + offset;
}

static size_t pages_of(const GpuProgram *program, const Span *span)
{
    bool attends = program->shard->has_caches && span->pages;
    return attends ? pages_for(program->plan, span->position + span->n_rows) : 0;
}

static size_t source_pages_of(const GpuProgram *program, const Span *span)
{
    return program->shard->has_caches ? source_pages_for(program->plan, span) : 0;
}

static size_t journaled_rows(const GpuProgram *program, const Span *span)
{
    return program->shard->end_float ? span->n_journaled : 0;
}

static bool samples_for(const GpuProgram *program, size_t span)
{
    const Batch *batch = program->batch;
    return batch->rows[ROWS_ALL].spans[span].sampler && batch->rows[ROWS_WANTED].spans[span].n_rows;
}

static StepShape shape_of(const GpuProgram *program)
{
    const Batch *batch = program->batch;
    StepShape shape = {.n_spans = batch->n_spans, .has_embeddings = batch->embeddings != NULL};
    for (RowSet set = 0; set < ROW_SET_COUNT; set++) {
        const Rows *rows = &batch->rows[set];
        for (size_t i = 0; i < batch->n_spans; i++)
            shape.longest[set] = max_size(shape.longest[set], rows->spans[i].n_rows);
        shape.n_rows[set] = rows->count;
    }
    shape.keeps_logits = batch->defers_logits && program->plan->logits && shape.n_rows[ROWS_WANTED];
    size_t most_keys = 0, longest_source = 0;
    for (size_t i = 0; i < batch->n_spans; i++) {
        const Span *span = &batch->rows[ROWS_ALL].spans[i];
        most_keys =
            max_size(most_keys, pages_of(program, span) ? span->position + span->n_rows : 0);
        longest_source = max_size(longest_source, source_pages_of(program, span) * PAGE_TOKENS);
        shape.n_pages +=
            source_pages_of(program, span) +
            max_size(pages_of(program, span), pages_for(program->shard->plan, FEWEST_KEYS));
        shape.follows_images |= span->images.count > 0;
        shape.n_journaled += journaled_rows(program, span);
        shape.draws |= shape.keeps_logits && samples_for(program, i);
    }
    shape.n_keys = most_keys ? max_size(power_of_two_from(most_keys), FEWEST_KEYS) : 0;
    shape.n_source_keys = longest_source ? power_of_two_from(longest_source) : 0;
    shape.n_pages = most_keys || longest_source ? power_of_two_from(shape.n_pages) : 0;
    return shape;
}

static void fill_rows(const GpuProgram *program, RowSet set)
{
    const Batch *batch = program->batch;
    const Rows *rows = &batch->rows[set];
    GpuRow *table = in_io_buffer(program, program->recordings->io.rows[set]);
    for (size_t row = 0; row < rows->count; row++) {
        size_t source = set == ROWS_ALL ? row : source_of_wanted(batch, row);
        uint32_t token =
            given_embedding(batch, source) ? UINT32_MAX : (uint32_t)batch->tokens[source];
        table[row] = (GpuRow){rows->span_of_row[row], token, (uint32_t)source,
                              (uint32_t)position_of(rows, row)};
    }
}

/* A page that has left a window is NULL. */
static gander_status list_pages(const Shard *shard, uint8_t *const *pages, size_t n_pages,
                                GpuAddress *table, gander_error *err)
{
    for (size_t i = 0; i < n_pages; i++) {
        if (pages[i])
            TRY(mirror_push(shard, pages[i], err));
        const GpuBuffer *buffer = pages[i] ? mirror_of(shard, pages[i])->buffer : NULL;
        table[i] = buffer ? buffer->address : 0;
    }
    return GANDER_OK;
}

static gander_status fill_spans(const GpuProgram *program, gander_error *err)
{
    const RecordedStep *r = program->recordings;
    const Batch *batch = program->batch;
    size_t pages = r->io.pages, journal = 0;
    for (size_t i = 0; i < batch->n_spans; i++) {
        const Span *span = &batch->rows[ROWS_ALL].spans[i];
        if (span->slot)
            TRY(mirror_push(program->shard, span->slot, err));
        size_t n_pages = pages_of(program, span), n_source = source_pages_of(program, span);
        GpuAddress *table = in_io_buffer(program, pages);
        TRY(list_pages(program->shard, span->pages, n_pages, table, err));
        TRY(list_pages(program->shard, span->source_pages, n_source, table + n_pages, err));
        size_t n_journaled = journaled_rows(program, span);
        GpuSpan own = {span->slot ? slot_address(program->shard, span->slot) : 0,
                       r->tables + pages,
                       n_journaled ? r->journal + journal : 0,
                       .n_journaled = (uint32_t)n_journaled,
                       (uint32_t)n_pages,
                       (uint32_t)span->source_length};
        for (RowSet set = 0; set < ROW_SET_COUNT; set++) {
            const Span *rows = &batch->rows[set].spans[i];
            own.first_row = (uint32_t)rows->first_row;
            own.n_rows = (uint32_t)rows->n_rows;
            own.position = (uint32_t)rows->position;
            ((GpuSpan *)in_io_buffer(program, r->io.spans[set]))[i] = own;
        }
        pages += (n_pages + n_source) * sizeof(GpuAddress);
        journal += n_journaled * program->plan->journal_floats * sizeof(float);
    }
    return GANDER_OK;
}

/* A reply's biases and counts cross once. After that the GPU counts each token for itself. */
static gander_status push_sampler(Gpu *gpu, DeviceSampler *sampler, size_t bytes, gander_error *err)
{
    if (!sampler->buffer) {
        TRY(gpu_allocate(gpu, 2 * bytes, &sampler->buffer, err));
        sampler->gpu = gpu;
        sampler->n_counted = NOT_COUNTED;
    }
    if (sampler->n_counted == NOT_COUNTED && sampler->settings->n_biases)
        TRY(gpu_write(gpu, sampler->buffer->address, sampler->dense_table(sampler, false), bytes,
                      err));
    if (sampler_penalizes(sampler) && sampler->n_accepted != sampler->n_counted + 1)
        TRY(gpu_write(gpu, sampler->buffer->address + bytes, sampler->dense_table(sampler, true),
                      bytes, err));
    return GANDER_OK;
}

static gander_status fill_sampler(const GpuProgram *program, size_t span, GpuSampler *out,
                                  gander_error *err)
{
    DeviceSampler *sampler = program->batch->rows[ROWS_ALL].spans[span].sampler;
    const Span *wanted = &program->batch->rows[ROWS_WANTED].spans[span];
    const gander_sampling *s = sampler->settings;
    size_t bytes = plan_width(program->plan, program->plan->logits) * sizeof(float);
    if (s->n_biases || sampler_penalizes(sampler))
        TRY(push_sampler(program->gpu, sampler, bytes, err));
    *out = (GpuSampler){
        program->recordings->logits + (wanted->first_row + wanted->n_rows - 1) * bytes,
        s->n_biases ? sampler->buffer->address : 0,
        sampler_penalizes(sampler) ? sampler->buffer->address + bytes : 0,
        s->temperature,
        s->top_p,
        s->min_p,
        (uint32_t)s->top_k,
        s->presence_penalty,
        s->frequency_penalty,
        s->penalty_decay,
        sampler->uniform,
        sampler_penalizes(sampler) && sampler->n_accepted == sampler->n_counted + 1
            ? sampler->last_accepted
            : -1,
    };
    sampler->n_counted = NOT_COUNTED; /* Until the step is known to have run. */
    return GANDER_OK;
}

static gander_status fill_tables(const GpuProgram *program, gander_error *err)
{
    const RecordedStep *r = program->recordings;
    TRY(fill_spans(program, err));
    for (RowSet set = 0; set < ROW_SET_COUNT; set++)
        fill_rows(program, set);
    GpuSampler *draws = in_io_buffer(program, r->io.draws);
    for (size_t i = 0; r->shape.draws && i < r->shape.n_spans; i++) {
        draws[i] = (GpuSampler){0};
        if (samples_for(program, i))
            TRY(fill_sampler(program, i, &draws[i], err));
    }
    return gpu_flush(program->gpu, err);
}

static gander_status look_up(const GpuProgram *program, const Op *op, float *out, gander_error *err)
{
    const RecordedStep *r = program->recordings;
    const Device *host = program->shard->host;
    const Weight *table = op->lookup.table;
    size_t heads = plan_width(program->plan, op->out[0]) / table->columns;
    for (size_t row = 0; row < r->shape.n_rows[op->rows]; row++) {
        for (size_t head = 0; head < heads; head++, out += table->columns) {
            size_t index = lookup_row(program->batch, op, row, head);
            Weight part = weight_entry(table, index / table->rows);
            TRY(host->backend->read_rows(host, &part, index % table->rows, 1, out, err));
        }
    }
    return GANDER_OK;
}

static gander_status supply(const GpuProgram *program, const Op *op, gander_error *err)
{
    const RecordedStep *r = program->recordings;
    float *out =
        in_io_buffer(program, r->io.supplied + supplied_offset(program->plan, &r->shape, op));
    if (op->kind == OP_LOOKUP)
        return look_up(program, op, out, err);
    size_t width = plan_width(program->plan, op->out[0]);
    for (size_t row = 0; row < r->shape.n_rows[op->rows]; row++, out += width) {
        if (op->kind == OP_ANGLES)
            row_angles(program->batch, op, row, out);
        else if (given_embedding(program->batch, row))
            memcpy(out, given_embedding(program->batch, row), width * sizeof *out);
    }
    return GANDER_OK;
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

static void take_results(const GpuProgram *program)
{
    const RecordedStep *r = program->recordings;
    const GpuSampler *draws = in_io_buffer(program, r->io.draws);
    const GpuSampled *drawn = in_io_buffer(program, r->io.drawn);
    const float *journal = in_io_buffer(program, r->io.journal);
    for (size_t i = 0; i < r->shape.n_spans; i++) {
        const Span *span = &program->batch->rows[ROWS_ALL].spans[i];
        if (journaled_rows(program, span))
            take_journal(program, span, journal);
        journal += journaled_rows(program, span) * program->plan->journal_floats;
        if (r->shape.keeps_logits && program->batch->rows[ROWS_WANTED].spans[i].n_rows)
            mirror_of(program->shard, span->slot)->has_logits = true;
        if (r->shape.draws && draws[i].logits) {
            span->sampler->n_counted = span->sampler->n_accepted;
            span->sampler->token = drawn[i].token;
            span->sampler->logprob = drawn[i].logprob;
        }
    }
}

/* ---- Running ---- */

/* In fixed point, so that F32 hardware finds the angle at any position as exactly as double. */
static gander_status store_turns(GpuProgram *program, const Op *op, gander_error *err)
{
    const Plan *plan = program->plan;
    const Weight *frequencies = op->angles.frequencies;
    uint8_t *turns;
    if (!program->turns)
        TRY(gpu_allocate(program->gpu, turns_offset(plan, plan->ops + plan->n_ops), &program->turns,
                         err));
    TRY(gpu_stage(program->gpu, program->turns->address + turns_offset(plan, op),
                  frequencies->columns * sizeof(uint64_t), &turns, err));
    for (size_t i = 0; i < frequencies->columns; i++) {
        double each = ((const float *)frequencies->data)[i] / (2 * M_PI), part = each - floor(each);
        uint64_t fixed = part < 1 ? (uint64_t)(part * 0x1p64) : 0;
        memcpy(turns + i * sizeof fixed, &fixed, sizeof fixed);
    }
    return GANDER_OK;
}

gander_status gpu_program_init(GpuProgram *program, const Shard *shard, const Plan *plan,
                               gander_error *err)
{
    *program = (GpuProgram){shard, shard->gpu, plan};
    gander_status status = GANDER_OK;
    mutex_lock(&program->gpu->lock);
    for (size_t i = 0; i < plan->n_ops && !status; i++)
        if (plan->ops[i].kind == OP_ANGLES)
            status = store_turns(program, &plan->ops[i], err);
    mutex_unlock(&program->gpu->lock);
    return status;
}

void gpu_program_free(GpuProgram *program)
{
    Gpu *gpu = program->gpu;
    if (!gpu)
        return;
    mutex_lock(&gpu->lock);
    drop_recordings(program);
    gpu_release(gpu, program->turns);
    gpu_release(gpu, program->arena);
    gpu_release_host(gpu, &program->io_buffer);
    mutex_unlock(&gpu->lock);
}

gander_status gpu_program_prepare(GpuProgram *program, const Batch *batch, gander_error *err)
{
    program->batch = batch;
    program->next_submit = 0;
    StepShape shape = shape_of(program);
    mutex_lock(&program->gpu->lock);
    gander_status status = find_recording(program, &shape, err);
    if (status == GANDER_OK)
        status = fill_tables(program, err);
    mutex_unlock(&program->gpu->lock);
    /* This may wait for the disk, so it does not hold the lock. */
    for (size_t i = 0; i < program->plan->n_ops && !status; i++)
        if (is_supplied(&shape, &program->plan->ops[i]))
            status = supply(program, &program->plan->ops[i], err);
    return status;
}

static void claim_sequences(const GpuProgram *program)
{
    const Shard *shard = program->shard;
    const Span *spans = program->batch->rows[ROWS_ALL].spans;
    for (const Span *span = spans; span < spans + program->batch->n_spans; span++) {
        if (span->slot)
            mirror_of(shard, span->slot)->freshness = MIRROR_NEWER;
        for (size_t i = page_row(shard->plan, span->position); i < pages_of(program, span); i++)
            if (span->pages[i])
                mirror_of(shard, span->pages[i])->freshness = MIRROR_NEWER;
        for (size_t i = 0; i < source_pages_of(program, span) && writes_source(program->plan); i++)
            mirror_of(shard, span->source_pages[i])->freshness = MIRROR_NEWER;
    }
}

static gander_status fetch_for_tap(const GpuProgram *program, const TapAccess *access,
                                   gander_error *err)
{
    const Shard *shard = program->shard;
    const Span *spans = program->batch->rows[ROWS_ALL].spans;
    for (const Span *span = spans; span < spans + program->batch->n_spans; span++) {
        if (access->slot.count)
            TRY(mirror_read_floats(shard, span->slot, access->slot.first, access->slot.count, err));
        if (!access->reads_cache)
            continue;
        const Cache *cache = &program->plan->caches[access->cache];
        size_t index = shard_cache(shard, program->plan, access->cache);
        KeyRange keys = keys_in_view(cache, &(AttentionOp){.unmasked = true}, span, span->position);
        for (size_t at = keys.first - keys.first % PAGE_TOKENS; at < keys.end; at += PAGE_TOKENS) {
            uint8_t *page = span_page(shard->plan, cache, span, at);
            if (mirror_of(shard, page)->freshness == MIRROR_NEWER)
                TRY(mirror_read_cache(shard, index, page, err));
        }
    }
    return GANDER_OK;
}

static gander_status return_from_tap(const GpuProgram *program, const TapAccess *access,
                                     gander_error *err)
{
    const Span *spans = program->batch->rows[ROWS_ALL].spans;
    for (size_t i = 0; access->writes_slot && i < program->batch->n_spans; i++)
        TRY(gpu_write(program->gpu,
                      slot_address(program->shard, spans[i].slot) +
                          access->slot.first * sizeof(float),
                      spans[i].slot + access->slot.first, access->slot.count * sizeof(float), err));
    return gpu_flush(program->gpu, err);
}

/* The hooks run without the lock, since they may use the GPU themselves. */
static gander_status call_tap(const GpuProgram *program, const Op *tap, gander_error *err)
{
    const RecordedStep *r = program->recordings;
    float *values[MAX_OPERANDS] = {0};
    size_t offset = r->io.values;
    for (size_t i = 0; i < MAX_OPERANDS && tap->out[i]; i++) {
        values[i] = in_io_buffer(program, offset);
        offset += tap_value_bytes(program->plan, &r->shape, tap, i);
    }
    TRY(fetch_for_tap(program, &tap->tap.access, err));
    mutex_unlock(&program->gpu->lock);
    bool go_on = program->batch->on_tap(program->batch->context, tap, values);
    mutex_lock(&program->gpu->lock);
    return go_on ? return_from_tap(program, &tap->tap.access, err) : FAIL_CANCELLED(err);
}

static gander_status run_submits(GpuProgram *program, size_t end, gander_error *err)
{
    const RecordedStep *r = program->recordings;
    const Op *last = end < program->plan->n_ops ? &program->plan->ops[end - 1] : NULL;
    if (program->next_submit == 0)
        claim_sequences(program);
    while (program->next_submit < r->n_submits) {
        const Submit *submit = &r->submits[program->next_submit++];
        if (submit->commands.list)
            TRY(gpu_run(program->gpu, &submit->commands, err));
        if (submit->tap && r->shape.n_rows[submit->tap->rows])
            TRY(call_tap(program, submit->tap, err));
        if (last && submit->tap == last)
            return GANDER_OK;
    }
    take_results(program);
    return GANDER_OK;
}

gander_status gpu_program_run(GpuProgram *program, size_t end, gander_error *err)
{
    mutex_lock(&program->gpu->lock);
    gander_status status = run_submits(program, end, err);
    mutex_unlock(&program->gpu->lock);
    return status;
}

const float *gpu_program_logits(const GpuProgram *program, size_t wanted_row)
{
    const RecordedStep *r = program->recordings;
    const float *rows = in_io_buffer(program, r->io.values);
    return r->shape.keeps_logits
               ? NULL
               : rows + wanted_row * plan_width(program->plan, program->plan->logits);
}
