#include "backend/ref/ref.h"

#include "backend/backend.h"

#include <string.h>

static void ref_open(Device *device)
{
    device->isa = NULL;
    device->threads = 1;
    device->precision = GANDER_PRECISION_EXACT;
    device->cache_type = TYPE_F32;
}

static size_t ref_matrix_bytes(const Weight *matrix)
{
    return matrix->rows * type_bytes(matrix->type, matrix->columns);
}

static void ref_store_rows(const Weight *matrix, size_t first_row, size_t n_rows,
                           const uint8_t *rows)
{
    size_t row_bytes = type_bytes(matrix->type, matrix->columns);
    memcpy((uint8_t *)matrix->data + first_row * row_bytes, rows, n_rows * row_bytes);
}

static gander_status ref_read_rows(const Device *device, const Weight *matrix, size_t first_row,
                                   size_t n_rows, float *rows, gander_error *err)
{
    (void)device, (void)err;
    size_t row_bytes = type_bytes(matrix->type, matrix->columns);
    type_info(matrix->type)
        ->decode(rows, (uint8_t *)matrix->data + first_row * row_bytes, n_rows * matrix->columns);
    for (size_t i = 0; i < n_rows; i++)
        apply_row_scales(matrix, first_row + i, rows + i * matrix->columns);
    return GANDER_OK;
}

static size_t ref_cache_page_bytes(const Device *device, const Cache *cache)
{
    (void)device;
    return PAGE_TOKENS * entry_floats(cache) * sizeof(float);
}

static void ref_read_entry(const Device *device, const Cache *cache, const uint8_t *page,
                           size_t index, float *keys, float *values)
{
    (void)device;
    const float *entry = (const float *)(page + ref_entry_offset(cache, index));
    memcpy(keys, entry, cache->heads * cache->key_size * sizeof *entry);
    memcpy(values, entry + cache->heads * cache->key_size,
           cache->heads * cache->value_size * sizeof *entry);
}

static void ref_release(Program *base)
{
    RefProgram *program = (RefProgram *)base;
    free(program->weight_row);
    free(program->sums);
    free(program);
}

static gander_status ref_compile(const Device *device, Plan *plan, Program **out, gander_error *err)
{
    RefProgram *program = mem_alloc(1, sizeof *program);
    if (!program)
        return FAIL_MEMORY(err);
    *out = &program->base;
    program->base = (Program){.device = device, .plan = plan};

    size_t *row_bytes = mem_alloc(plan->n_values, sizeof *row_bytes), widest = 0;
    for (size_t x = 0; row_bytes && x < plan->n_values; x++) {
        row_bytes[x] = plan->values[x].width * sizeof(float);
        widest = max_size(widest, plan->values[x].width);
    }
    program->weight_row = mem_alloc(widest, sizeof *program->weight_row);
    program->sums = mem_alloc(3 * widest, sizeof *program->sums);
    gander_status status = row_bytes && program->weight_row && program->sums
                               ? plan_assign_buffers(plan, row_bytes, err)
                               : FAIL_MEMORY(err);
    free(row_bytes);
    return status;
}

static const float *row_of(const Program *base, Value x, size_t row)
{
    return ref_row((const RefProgram *)base, x, row);
}

static bool run_tap(const RefProgram *program, const Op *op)
{
    const Batch *batch = program->base.batch;
    float *values[MAX_OPERANDS] = {0};
    for (size_t i = 0; i < MAX_OPERANDS && op->out[i]; i++) {
        values[i] = ref_row(program, op->out[i], 0);
        memcpy(values[i], ref_row(program, op->tap.values[i], 0),
               batch->rows[op->rows].count * plan_width(program->base.plan, op->tap.values[i]) *
                   sizeof(float));
    }
    return batch->on_tap(batch->context, op, values);
}

static bool ref_run(Program *base)
{
    const RefProgram *program = (RefProgram *)base;
    const Batch *batch = base->batch;
    const Op *end = base->plan->ops + base->plan->n_ops - base->ops_left_out;
    for (const Op *op = base->plan->ops + base->first_op; op < end; op++) {
        if (op_writes_slot(op))
            journal_record(base, op, row_of);
        for (size_t row = 0; row < batch->rows[op->rows].count; row++)
            ref_compute(program, op, row);
        if (op->kind == OP_TAP && !run_tap(program, op))
            return false;
    }
    return true;
}

static const float *ref_logits(const Program *base, size_t wanted_row)
{
    return ref_row((const RefProgram *)base, base->plan->logits, wanted_row);
}

/* The scratch is a row of results, and then the sums. */
static void recur(const Replay *replay, const Op *op, void *scratch)
{
    const Plan *plan = replay->plan;
    const RecurrenceOp *r = &op->recurrence;
    for (size_t t = 0; t < replay->n_tokens; t++) {
        const float *row = replay->journal + t * plan->journal_floats;
        RecurrenceRow x = {row + journal_offset(plan, op, r->r),
                           row + journal_offset(plan, op, r->log_decay),
                           row + journal_offset(plan, op, r->k),
                           row + journal_offset(plan, op, r->v),
                           row + journal_offset(plan, op, r->rate),
                           row + journal_offset(plan, op, r->erase_key),
                           scratch};
        for (size_t head = 0; head < r->heads; head++)
            ref_recur(r, &x, replay->slot + op->slot.first, head,
                      (double *)scratch + r->heads * r->value_size);
    }
}

static gander_status ref_replay(const Replay *replay, gander_error *err)
{
    double *scratch = mem_alloc(3 * replay->plan->journal_floats, sizeof *scratch);
    if (!scratch)
        return FAIL_MEMORY(err);
    journal_replay(replay, recur, scratch);
    free(scratch);
    return GANDER_OK;
}

const Backend ref_backend = {
    .name = "ref",
    .description = "plain scalar C, for checking the others",
    .open = ref_open,
    .matrix_bytes = ref_matrix_bytes,
    .store_rows = ref_store_rows,
    .read_rows = ref_read_rows,
    .cache_page_bytes = ref_cache_page_bytes,
    .read_entry = ref_read_entry,
    .write_entry = ref_write_entry,
    .compile = ref_compile,
    .release = ref_release,
    .run = ref_run,
    .logits = ref_logits,
    .replay = ref_replay,
};
