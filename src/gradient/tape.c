#include "gradient/tape.h"
#include "plan/ops.h"

#include <string.h>

/* ---- Plans ---- */

gander_status record_for_gradients(const gander_model *model, const bool *hooked, Plan *plan,
                                   gander_error *err)
{
    plan_begin(plan, hooked);
    plan->logits = model->network.architecture->forward(plan, &model->network);
    bool *needed = plan->out_of_memory ? NULL : mem_alloc(plan->n_values, sizeof *needed);
    if (!needed)
        return FAIL_MEMORY(err);
    needed[plan->logits] = true;
    size_t first_kept = plan->n_ops;
    for (size_t i = plan->n_ops; i-- > 0;) {
        Op op = plan->ops[i];
        bool is_needed = false;
        FOR_EACH_RESULT (out, &op)
            is_needed |= needed[*out];
        if (!is_needed)
            continue;
        FOR_EACH_INPUT (in, &op)
            needed[*in] = true;
        plan->ops[--first_kept] = op;
    }
    plan->n_ops -= first_kept;
    memmove(plan->ops, plan->ops + first_kept, plan->n_ops * sizeof *plan->ops);
    free(needed);
    return GANDER_OK;
}

/* Each output follows the op that makes its value, so the program can reuse that memory at once. */
static void add_outputs(Plan *plan, const bool *kept)
{
    Op *ops = plan->ops;
    size_t n_ops = plan->n_ops;
    plan->ops = NULL;
    plan->n_ops = plan->op_capacity = plan->journal_floats = 0;
    for (const Op *op = ops; op < ops + n_ops; op++) {
        plan_add_op(plan, op);
        FOR_EACH_RESULT (out, op)
            if (kept[*out])
                plan_output(plan, "kept", *out);
    }
    free(ops);
}

static gander_status compile(Tape *tape, const bool *hooked, const bool *kept, SideProgram *side,
                             gander_error *err)
{
    TRY(record_for_gradients(tape->start->model, hooked, &side->plan, err));
    if (kept)
        add_outputs(&side->plan, kept);
    TRY(plan_optimize(&side->plan, err));
    device_place_caches(&tape->device, &side->plan);
    return tape->device.backend->compile(&tape->device, &side->plan, &side->program, err);
}

static gander_status compile_first_pass(Tape *tape, gander_error *err)
{
    size_t n_points = tape->start->model->plan.n_points;
    bool *hooked = mem_alloc(n_points, sizeof *hooked);
    if (!hooked)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < n_points; i++)
        hooked[i] = tape->added[i] != NULL;
    gander_status status = compile(tape, hooked, NULL, &tape->first_pass, err);
    free(hooked);
    const Plan *plan = &tape->first_pass.plan;
    for (size_t i = 0; status == GANDER_OK && i < plan->n_probes; i++)
        for (size_t j = 0; plan->probes[i].kind != PROBE_VALUE && j < MAX_PROBE_POINTS; j++)
            if (plan->probes[i].points[j] != NO_POINT && tape->added[plan->probes[i].points[j]])
                return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                            "%s lies within an op, so gradients cannot add to it; add to that op's "
                            "input or result",
                            plan->points[plan->probes[i].points[j]].token.name);
    return status;
}

gander_status tape_compile(Tape *tape, const bool *hooked, const bool *kept, size_t n_values,
                           gander_error *err)
{
    tape->device = tape->start->model->device;
    tape->device.precision = GANDER_PRECISION_EXACT;
    tape->device.cache_type = TYPE_F32;
    tape->device.backend->open(&tape->device);
    TRY(compile_first_pass(tape, err));
    TRY(compile(tape, hooked, kept, &tape->recorder, err));
    if (!(tape->offsets = mem_alloc(n_values, sizeof *tape->offsets)))
        return FAIL_MEMORY(err);
    for (Value x = 0; x < n_values; x++) {
        tape->offsets[x] = kept[x] ? tape->row_floats : NOT_KEPT;
        tape->row_floats += kept[x] ? plan_width(&tape->recorder.plan, x) : 0;
    }
    return GANDER_OK;
}

void tape_free(Tape *tape)
{
    program_free(tape->first_pass.program);
    program_free(tape->recorder.program);
    plan_free(&tape->first_pass.plan);
    plan_free(&tape->recorder.plan);
    free(tape->offsets);
}

/* ---- Memory ---- */

size_t tape_program_row_bytes(const Tape *tape)
{
    const size_t *recorder = tape->recorder.plan.arena_row_bytes;
    return recorder[ROWS_ALL] + (tape->has_logits ? recorder[ROWS_WANTED] : 0) +
           tape->first_pass.plan.arena_row_bytes[ROWS_ALL];
}

size_t tape_row_bytes(const Tape *tape)
{
    return tape->row_floats * sizeof(float) + tape_program_row_bytes(tape);
}

void tape_lay_out(Tape *tape, Carver *carver)
{
    const Plan *plan = &tape->recorder.plan;
    size_t n_pages = pages_for(plan, state_cached(tape->start) + tape->n_tokens);
    tape->tokens = carve_out(carver, tape->start->position + tape->n_tokens, sizeof(int32_t));
    tape->span_of_row = carve_out(carver, tape->chunk, sizeof *tape->span_of_row);
    tape->slot = carve_out(carver, plan->slot_floats, sizeof(float));
    tape->checkpoints = carve_out(carver, tape_chunks(tape) - 1, plan->slot_floats * sizeof(float));
    tape->values = carve_out(carver, tape->chunk, tape->row_floats * sizeof(float));
    tape->pages = (uint8_t **)carve_out(carver, n_pages, sizeof *tape->pages);
    for (size_t i = 0; i < n_pages; i++) {
        uint8_t *page = carve_out(carver, 1, group_page_bytes(plan, i % plan->n_cache_groups));
        if (page)
            tape->pages[i] = page;
    }
}

/* The starting state's own pages may hold fewer bits, so the tape has a copy in F32. */
static gander_status copy_cache(const Tape *tape, size_t index, gander_error *err)
{
    const Plan *plan = &tape->recorder.plan;
    const Cache *from = &tape->start->model->plan.caches[index], *to = &plan->caches[index];
    float *entry = mem_alloc(entry_floats(to), sizeof *entry);
    if (!entry)
        return FAIL_MEMORY(err);
    size_t end = state_cached(tape->start);
    for (size_t position = window_start(from, end); position < end; position++) {
        if (!writes_entry(from, position))
            continue;
        state_read_entry(tape->start, from, position / tokens_per_entry(from), entry);
        tape->device.backend->write_entry(
            &tape->device, to, cache_page(plan, to, tape->pages, position),
            entry_index(to, position), entry, entry + entry_key_floats(to));
    }
    free(entry);
    return GANDER_OK;
}

gander_status tape_begin(Tape *tape, const int32_t *tokens, gander_error *err)
{
    const gander_state *start = tape->start;
    if (start->position)
        memcpy(tape->tokens, start->tokens, start->position * sizeof *tokens);
    memcpy(tape->tokens + start->position, tokens, tape->n_tokens * sizeof *tokens);
    for (size_t i = 0; i < trunk_caches(start->model); i++)
        TRY(copy_cache(tape, i, err));
    TRY(program_reserve(tape->first_pass.program, (size_t[ROW_SET_COUNT]){tape->chunk}, err));
    return program_reserve(tape->recorder.program,
                           (size_t[ROW_SET_COUNT]){tape->chunk, tape->has_logits ? tape->chunk : 0},
                           err);
}

void tape_read_entry(const Tape *tape, size_t index, size_t position, float *entry)
{
    const Plan *plan = &tape->recorder.plan;
    const Cache *cache = &plan->caches[index];
    tape->device.backend->read_entry(
        &tape->device, cache, cache_page(plan, cache, tape->pages, position),
        entry_index(cache, position), entry, entry + entry_key_floats(cache));
}

/* ---- Running ---- */

size_t tape_cell(const Tape *tape, size_t index, size_t row, size_t head)
{
    const gander_point *point = &tape->recorder.plan.points[index];
    size_t token = tape->first_token + row, n_tokens = tape->n_tokens;
    size_t at = point->heads_first ? head * n_tokens + token : token * point_heads(point) + head;
    return at * point_cell(point, tape->start->position + n_tokens);
}

static void add_at_point(const Tape *tape, size_t index, float *x)
{
    const gander_point *point = &tape->recorder.plan.points[index];
    size_t size = point_cell(point, 0);
    for (size_t row = 0; row < tape->spans->n_rows; row++) {
        for (size_t head = 0; head < point_heads(point); head++) {
            const float *added = tape->added[index] + tape_cell(tape, index, row, head);
            for (size_t i = 0; i < size; i++)
                *x++ += added[i];
        }
    }
}

/* This is Batch.on_tap. A tap that is no output marks a hook point. */
static bool serve_tap(void *context, const Op *tap, float *const values[MAX_OPERANDS])
{
    const Tape *tape = context;
    const Probe *probe = &tape->running->probes[tap->tap.probe];
    if (probe->kind == PROBE_PORT)
        memcpy(tape->values + tape->chunk * tape->offsets[tap->tap.values[0]], values[0],
               tape->spans->n_rows * plan_width(tape->running, tap->out[0]) * sizeof(float));
    else if (probe->kind == PROBE_VALUE && tape->added[probe->points[0]])
        add_at_point(tape, probe->points[0], values[0]);
    return true;
}

static void run_chunk(Tape *tape, Program *program, size_t chunk, bool with_logits)
{
    const gander_state *start = tape->start;
    size_t first = tape->first_token = chunk * tape->chunk;
    Span *all = &tape->spans[ROWS_ALL], *wanted = &tape->spans[ROWS_WANTED];
    *all = (Span){
        .n_rows = min_size(tape->chunk, tape->n_tokens - first),
        .position = state_cached(start) + first,
        .slot = tape->slot,
        .pages = tape->pages,
        .earlier_tokens = tape->tokens,
        .n_earlier_tokens = start->position + first,
        .images = state_image_positions(start, 0),
    };
    *wanted = *all;
    wanted->n_rows = with_logits ? all->n_rows : 0;
    tape->batch = (Batch){
        .n_spans = 1,
        .rows = {{all, tape->span_of_row, all->n_rows},
                 {wanted, tape->span_of_row, wanted->n_rows}},
        .tokens = tape->tokens + all->n_earlier_tokens,
        .on_tap = serve_tap,
        .context = tape,
    };
    if (slot_bytes(start->model))
        memcpy(tape->slot, tape_checkpoint(tape), slot_bytes(start->model));
    tape->running = program->plan;
    program->batch = &tape->batch;
    tape->device.backend->run(program); /* Only a hook or a GPU can make it fail. */
}

void tape_advance(Tape *tape, size_t chunk)
{
    size_t floats = tape->recorder.plan.slot_floats;
    run_chunk(tape, tape->first_pass.program, chunk, false);
    memcpy(tape->checkpoints + chunk * floats, tape->slot, floats * sizeof(float));
}

void tape_record(Tape *tape, size_t chunk)
{
    run_chunk(tape, tape->recorder.program, chunk, tape->has_logits);
}
