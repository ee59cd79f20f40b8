/* Row-wise ops. A task takes a few rows, and each row goes through all of the stage's row-wise ops
 * while it is in cache. A single token is a single task, which wakes no other thread. */
#include "backend/cpu/cache.h"
#include "backend/cpu/program.h"
#include "backend/cpu/route.h"

#include <string.h>

enum { MOST_TASK_ROWS = 8 };

/* One row of one op. */
typedef struct Call {
    const CpuProgram *program;
    const Kernels *kernels;
    const Op *op;
    size_t row, width;
    float *out[MAX_OPERANDS];
} Call;

static const float *input(const Call *c, Value x)
{
    return cpu_floats(c->program, x, c->row);
}

static void embed(const Call *c)
{
    const Batch *batch = c->program->base.batch;
    const float *given = given_embedding(batch, c->row);
    if (given)
        memcpy(c->out[0], given, c->width * sizeof *given);
    else
        unpack_rows(c->out[0], c->op->embed.table, (size_t)batch->tokens[c->row], 1);
}

static void lookup(const Call *c)
{
    const Weight *table = c->op->lookup.table;
    for (size_t head = 0; head < c->width / table->columns; head++) {
        size_t row = lookup_row(c->program->base.batch, c->op, c->row, head);
        Weight shard = weight_entry(table, row / table->rows);
        unpack_rows(c->out[0] + head * table->columns, &shard, row % table->rows, 1);
    }
}

static void scale_heads(const Call *c)
{
    const ScaleHeadsOp *op = &c->op->scale_heads;
    const float *x = input(c, op->x), *factors = input(c, op->factors);
    size_t size = c->width / c->program->base.plan->values[op->factors].width;
    for (size_t at = 0; at < c->width; at += size)
        c->kernels->scale(c->out[0] + at, x + at, *factors++, size);
}

static void slice(const Call *c)
{
    const SliceOp *op = &c->op->slice;
    for (size_t at = 0; at < c->width; at += op->count)
        memcpy(c->out[0] + at, input(c, op->x) + op->first, op->count * sizeof(float));
}

static void sum_heads(const Call *c)
{
    const SumOp *op = &c->op->sum;
    size_t size = plan_width(c->program->base.plan, op->x) / op->count;
    for (size_t head = 0; head < op->count; head++)
        c->out[0][head] = c->kernels->sum(input(c, op->x) + head * size, size);
}

static void sum_parts(const Call *c)
{
    const float *x = input(c, c->op->sum.x);
    memcpy(c->out[0], x, c->width * sizeof *x);
    for (size_t part = 1; part < c->op->sum.count; part++)
        c->kernels->add(c->out[0], c->out[0], x + part * c->width, c->width);
}

static void norm(const Call *c)
{
    const NormOp *op = &c->op->norm;
    const float *x = input(c, op->x), *gain = vector_floats(op->gain),
                *bias = vector_floats(op->bias);
    size_t size = c->width / op->heads, step = !gain || op->gain->columns == size ? 0 : size;
    for (size_t at = 0, own = 0; at < c->width; at += size, own += step)
        c->kernels->norm(c->out[0] + at, x + at, gain ? gain + own : NULL, bias ? bias + own : NULL,
                         c->op->kind == OP_LAYER_NORM, op->epsilon, size);
}

static void shift_mix(const Call *c)
{
    const ShiftMixOp *op = &c->op->shift_mix;
    const Span *span = span_of(cpu_rows(c->program, c->op), c->row);
    float *kept = span->slot + c->op->slot.first;
    bool is_first = c->row == span->first_row;
    const float *previous = is_first ? kept : cpu_floats(c->program, op->x, c->row - 1);
    for (size_t i = 0; i < MAX_OPERANDS && c->op->out[i]; i++) {
        if (op->mixes[i])
            c->kernels->lerp(c->out[i], input(c, op->x), previous, op->mixes[i]->data, c->width);
        else
            memcpy(c->out[i], previous, c->width * sizeof *previous);
    }
    /* The kept row is replaced by its only reader, so other tasks may run in any order. */
    if (is_first && !span->slot_is_read_only)
        memcpy(kept, cpu_floats(c->program, op->x, c->row + span->n_rows - 1),
               c->width * sizeof *kept);
}

static void tile_heads(const Call *c)
{
    const TileHeadsOp *op = &c->op->tile_heads;
    size_t size = c->width / op->heads;
    for (size_t head = 0; head < op->heads; head++)
        memcpy(c->out[0] + tiled_head(head, op->heads, op->key_heads) * size,
               input(c, op->x) + head * size, size * sizeof(float));
}

static void rope(const Call *c)
{
    const RopeOp *op = &c->op->rope;
    size_t size = c->width / op->heads, rotated = plan_width(c->program->base.plan, op->angles);
    const float *x = input(c, op->x), *turns = input(c, op->angles);
    if (rotated < size)
        memcpy(c->out[0], x, c->width * sizeof *x);
    for (size_t at = 0; at < c->width; at += size)
        c->kernels->rope(c->out[0] + at, x + at, turns, rotated / 2);
}

static void rwkv7_keys(const Call *c)
{
    const Rwkv7KeysOp *op = &c->op->rwkv7_keys;
    const float *k = input(c, op->k), *rate = input(c, op->rate);
    const float *k_k = op->k_k->data, *k_a = op->k_a->data;
    for (size_t at = 0, size = c->width / op->heads; at < c->width; at += size)
        c->kernels->rwkv7_keys(c->out[OUT_WRITE_KEY] + at, c->out[OUT_ERASE_KEY] + at, k + at,
                               rate + at, k_k + at, k_a + at, size);
}

static void wkv_bonus(const Call *c)
{
    const WkvBonusOp *op = &c->op->wkv_bonus;
    const float *r = input(c, op->r), *k = input(c, op->k), *v = input(c, op->v);
    const float *bonus = op->bonus->data;
    for (size_t at = 0, size = c->width / op->heads; at < c->width; at += size)
        c->kernels->wkv_bonus(c->out[0] + at, r + at, k + at, v + at, bonus + at, size);
}

static void cache_write(const Call *c)
{
    const CacheWriteOp *op = &c->op->cache_write;
    const Program *base = &c->program->base;
    const Rows *rows = cpu_rows(c->program, c->op);
    size_t position = position_of(rows, c->row);
    const Cache *cache = &base->plan->caches[op->cache];
    if (!writes_entry(cache, position))
        return;
    uint8_t *page = span_page(base->plan, cache, span_of(rows, c->row), position);
    cache_write_entry(base->device, cache, page, entry_index(cache, position), input(c, op->keys),
                      op->values ? input(c, op->values) : NULL);
}

/* `scratch` holds three rows of logits. */
static void route(const Call *c, float *scratch)
{
    const RouteOp *op = &c->op->route;
    size_t n_experts = plan_width(c->program->base.plan, op->logits);
    route_score(c->kernels, op, input(c, op->logits), n_experts, scratch);
    route_choose(c->kernels, op, scratch, n_experts, c->out[OUT_CHOSEN], scratch + n_experts);
    route_share(c->kernels, op, scratch, c->out[OUT_CHOSEN], c->out[OUT_SHARES]);
}

static void combine(const Call *c)
{
    const CombineOp *op = &c->op->combine;
    const float *parts = input(c, op->parts), *shares = input(c, op->shares);
    c->kernels->scale(c->out[0], parts, shares[0], c->width);
    for (size_t i = 1; i < plan_width(c->program->base.plan, op->shares); i++)
        c->kernels->add_scaled(c->out[0], parts + i * c->width, shares[i], c->width);
}

static void compute(const Call *c, uint8_t *scratch)
{
    const Batch *batch = c->program->base.batch;
    const Op *op = c->op;
    float *out = c->out[0];
    switch (op->kind) {
    case OP_EMBED:
        embed(c);
        break;
    case OP_RMS_NORM:
    case OP_LAYER_NORM:
        norm(c);
        break;
    case OP_SHIFT_MIX:
        shift_mix(c);
        break;
    case OP_BIAS:
        c->kernels->add(out, input(c, op->by_vector.x), op->by_vector.vector->data, c->width);
        break;
    case OP_SCALE:
        c->kernels->product(out, input(c, op->by_vector.x), op->by_vector.vector->data, c->width);
        break;
    case OP_LOOKUP:
        lookup(c);
        break;
    case OP_GATHER:
        for (size_t i = 0; i < c->width; i++)
            out[i] = vector_floats(op->by_vector.vector)[(size_t)input(c, op->by_vector.x)[i]];
        break;
    case OP_TIMES:
        c->kernels->scale(out, input(c, op->times.x), op->times.factor, c->width);
        break;
    case OP_SCALE_HEADS:
        scale_heads(c);
        break;
    case OP_SLICE:
        slice(c);
        break;
    case OP_SUM_HEADS:
        sum_heads(c);
        break;
    case OP_SUM_PARTS:
        sum_parts(c);
        break;
    case OP_ACTIVATE:
        c->kernels->activate(out, input(c, op->activate.x), op->activate.activation, c->width);
        break;
    case OP_ADD:
        c->kernels->add(out, input(c, op->binary.a), input(c, op->binary.b), c->width);
        break;
    case OP_MULTIPLY:
        c->kernels->product(out, input(c, op->binary.a), input(c, op->binary.b), c->width);
        break;
    case OP_LERP:
        c->kernels->lerp(out, input(c, op->lerp.from), input(c, op->lerp.to),
                         input(c, op->lerp.fraction), c->width);
        break;
    case OP_TILE_HEADS:
        tile_heads(c);
        break;
    case OP_ANGLES:
        row_angles(batch, op, c->row, out);
        break;
    case OP_ROPE:
        rope(c);
        break;
    case OP_CACHE_WRITE:
        cache_write(c);
        break;
    case OP_RWKV7_KEYS:
        rwkv7_keys(c);
        break;
    case OP_WKV_BONUS:
        wkv_bonus(c);
        break;
    case OP_ROUTE:
        route(c, (float *)scratch + 2 * c->width);
        break;
    case OP_COMBINE:
        combine(c);
        break;
    case OP_SELECT:
        memcpy(out, cpu_floats(c->program, op->select.x, source_of_wanted(batch, c->row)),
               c->width * sizeof *out);
        break;
    case OP_MATMUL:
    case OP_CHOOSE_BLOCKS:
    case OP_ATTENTION:
    case OP_EXPERTS:
    case OP_LATENT_ATTENTION:
    case OP_CONVOLVE:
    case OP_RECURRENCE:
    case OP_TAP:
        break; /* Not row-wise. */
    }
}

static void run_row(const CpuProgram *program, const Op *op, size_t row, uint8_t *scratch)
{
    Call c = {program, program->kernels, op, row, plan_width(program->base.plan, op->out[0])};
    for (size_t i = 0; i < MAX_OPERANDS; i++)
        c.out[i] = program->storage[op->out[i]].float_stride ? cpu_floats(program, op->out[i], row)
                                                             : (float *)scratch + i * c.width;
    compute(&c, scratch);
    for (size_t i = 0; i < MAX_OPERANDS; i++)
        if (program->storage[op->out[i]].block_stride)
            c.kernels->quantize(cpu_blocks(program, op->out[i], row), c.out[i], c.width);
}

static size_t task_end(const CpuProgram *program, const TaskSet *set, size_t task)
{
    return min_size((task + 1) * set->task_rows, cpu_rows(program, set->op)->count);
}

static void run_chain(const CpuProgram *program, const TaskSet *set, size_t task, uint8_t *scratch)
{
    double start = program->base.seconds ? seconds_now() : 0;
    for (size_t row = task * set->task_rows; row < task_end(program, set, task); row++) {
        for (const Op *op = set->op; op < program->stage_end; op++) {
            if (op->rows != set->op->rows || !op_traits(op)->row_wise || is_fused_away(op))
                continue;
            run_row(program, op, row, scratch);
            if (program->base.seconds)
                start = cpu_account(program, op, scratch, start);
        }
    }
}

static void run_quantize(const CpuProgram *program, const TaskSet *set, size_t task,
                         uint8_t *scratch)
{
    (void)scratch;
    for (const Value *x = set->op->out; x < set->op->out + MAX_OPERANDS; x++)
        for (size_t row = task * set->task_rows;
             program->storage[*x].block_stride && row < task_end(program, set, task); row++)
            program->kernels->quantize(cpu_blocks(program, *x, row), cpu_floats(program, *x, row),
                                       plan_width(program->base.plan, *x));
}

static TaskSet rows_task_set(const CpuProgram *program, const Op *op, RunTask *run)
{
    size_t n_rows = cpu_rows(program, op)->count;
    size_t task_rows = min_size(n_rows / program->base.device->threads / 2 + 1, MOST_TASK_ROWS);
    return (TaskSet){run, op, divide_up(n_rows, task_rows), task_rows};
}

void chain_tasks(CpuProgram *program, const Op *first)
{
    add_task_set(program, rows_task_set(program, first, run_chain));
}

void quantize_tasks(CpuProgram *program, const Op *op)
{
    bool needed = false;
    for (size_t i = 0; i < MAX_OPERANDS; i++)
        needed |= program->storage[op->out[i]].block_stride > 0;
    if (needed)
        add_task_set(program, rows_task_set(program, op, run_quantize));
}

size_t chain_scratch(const Plan *plan, const Op *op)
{
    size_t widest = plan_width(plan, op->out[0]);
    FOR_EACH_INPUT (x, op)
        widest = max_size(widest, plan_width(plan, *x));
    return MAX_OPERANDS * widest * sizeof(float);
}
