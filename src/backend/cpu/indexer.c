/* An indexer's choice of blocks on the CPU, in time that is linear in their number. */
#include "backend/cpu/queries.h"
#include "quant/half.h"

#include <string.h>

enum { TASK_ROWS = 16 }; /* The most tokens that share one pass over the keys. */

/* The blocks that a token may still choose, in rising order. Scores are never negative, so their
 * bits are ordered as they are. */
typedef struct Candidates {
    uint32_t *scores;
    float *blocks;
    size_t count;
    uint32_t least; /* What a later block must score to join them. */
} Candidates;

typedef struct Indexer {
    size_t n_chosen;
    Strided queries;
    float *products; /* [tokens][heads][PAGE_TOKENS] */
    Candidates candidates[TASK_ROWS];
} Indexer;

static size_t capacity_for(size_t n_chosen)
{
    return 2 * n_chosen + PAGE_TOKENS;
}

static size_t complete_blocks(const CpuProgram *program, const Op *op, size_t row)
{
    return blocks_up_to(&program->base.plan->caches[op->choose_blocks.cache],
                        position_of(cpu_rows(program, op), row));
}

static Indexer carve_indexer(Carving *from, const Plan *plan, const Op *op)
{
    size_t n_queries = TASK_ROWS * op->choose_blocks.heads, n_chosen = plan_width(plan, op->out[0]);
    size_t stride = round_up(plan->caches[op->choose_blocks.cache].key_size, PANEL_ROWS);
    Indexer x = {n_chosen, {carve(from, n_queries * stride), stride}};
    x.products = carve(from, n_queries * PAGE_TOKENS);
    for (size_t i = 0; i < TASK_ROWS; i++) {
        x.candidates[i].scores = (uint32_t *)carve(from, capacity_for(n_chosen));
        x.candidates[i].blocks = carve(from, capacity_for(n_chosen));
    }
    return x;
}

size_t indexer_scratch(const Plan *plan, const Op *op)
{
    Carving counted = {.only_counts = true};
    carve_indexer(&counted, plan, op);
    return counted.used;
}

/* Finds the score of the nth best, a byte at a time, and keeps what is better. The lowest blocks
 * with just that score fill the places that are left. */
static void keep_best(Candidates *c, size_t n)
{
    if (c->count <= n)
        return;
    uint32_t cut = 0, known = 0;
    size_t places = n, kept = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        uint32_t counts[256] = {0}, byte = 255;
        for (size_t i = 0; i < c->count; i++)
            counts[c->scores[i] >> shift & 255] += (c->scores[i] & known) == cut;
        for (; counts[byte] < places; byte--)
            places -= counts[byte];
        cut |= byte << shift;
        known |= 255u << shift;
    }
    for (size_t i = 0; i < c->count; i++) {
        uint32_t score = c->scores[i];
        bool takes_place = score == cut && places > 0;
        places -= takes_place;
        c->scores[kept] = score;
        c->blocks[kept] = c->blocks[i];
        kept += score > cut || takes_place;
    }
    c->count = kept;
    c->least = cut + 1;
}

/* Offers a token the blocks from `first` to `end`, given their products with its heads. A product
 * that is NaN counts as 0. */
static void offer_blocks(const Indexer *x, Candidates *c, const float *products, size_t heads,
                         size_t first, size_t end)
{
    float scores[PAGE_TOKENS] = {0};
    for (size_t head = 0; head < heads; head++, products += PAGE_TOKENS)
        for (size_t i = 0; i < PAGE_TOKENS; i++)
            scores[i] += products[i] > 0 ? products[i] : 0;
    if (c->count + PAGE_TOKENS > capacity_for(x->n_chosen))
        keep_best(c, x->n_chosen);
    for (size_t block = first; block < end; block++) {
        uint32_t score = float_to_bits(scores[block - first]);
        c->scores[c->count] = score;
        c->blocks[c->count] = (float)block;
        c->count += score >= c->least;
    }
}

/* Lists the keys of up to PAGE_TOKENS blocks, from `first` on and before `end`. */
static Entries list_keys(const Program *program, const Cache *cache, const Span *span, size_t first,
                         size_t end, const uint8_t **list)
{
    Entries keys = {list, 0, gathered_bytes(cache_format(program->device), cache->key_size)};
    for (size_t block = first; block < end && keys.count < PAGE_TOKENS; block++) {
        size_t last = last_of_block(cache, block);
        list[keys.count++] = span_page(program->plan, cache, span, last) + cache->offset +
                             entry_index(cache, last) * keys.bytes;
    }
    return keys;
}

/* Gives consecutive rows of one sequence their best among the blocks from `first` to `end`. */
static Indexer shortlist(const CpuProgram *program, const Op *op, size_t first_row, size_t n_rows,
                         size_t first, size_t end, uint8_t *scratch)
{
    const Program *base = &program->base;
    const Cache *cache = &base->plan->caches[op->choose_blocks.cache];
    const Span *span = span_of(cpu_rows(program, op), first_row);
    size_t heads = op->choose_blocks.heads, size = cache->key_size;
    Indexer x = carve_indexer(&(Carving){scratch}, base->plan, op);
    memset(x.queries.data, 0, n_rows * heads * x.queries.stride * sizeof(float));
    for (size_t i = 0; i < n_rows * heads; i++)
        memcpy(x.queries.data + i * x.queries.stride,
               cpu_floats(program, op->choose_blocks.queries, first_row + i / heads) +
                   i % heads * size,
               size * sizeof(float));

    const uint8_t *lists[2][PAGE_TOKENS];
    Gathered product = {.x = x.queries, {x.products, PAGE_TOKENS}, n_rows * heads};
    product.upcoming = list_keys(base, cache, span, first, end, lists[0]);
    for (size_t turn = 1, next; first < end; first = next, turn++) {
        next = min_size(first + PAGE_TOKENS, end);
        product.entries = product.upcoming;
        product.upcoming = list_keys(base, cache, span, next, end, lists[turn % 2]);
        program->kernels->score_gathered[cache_format(base->device)](&product);
        for (size_t row = 0; row < n_rows; row++)
            offer_blocks(&x, &x.candidates[row], x.products + row * heads * PAGE_TOKENS, heads,
                         first, min_size(next, complete_blocks(program, op, first_row + row)));
    }
    for (size_t row = 0; row < n_rows; row++)
        keep_best(&x.candidates[row], x.n_chosen);
    return x;
}

static void write_choice(const CpuProgram *program, const Op *op, size_t row, const Candidates *c)
{
    float *out = cpu_floats(program, op->out[0], row);
    for (size_t i = 0; i < plan_width(program->base.plan, op->out[0]); i++)
        out[i] = i < c->count ? c->blocks[i] : NO_BLOCK;
}

static void choose_for_rows(const CpuProgram *program, const Op *op, size_t first_row,
                            size_t n_rows, size_t first_head, size_t heads, uint8_t *scratch)
{
    (void)first_head, (void)heads; /* A task has all heads. */
    size_t end = complete_blocks(program, op, first_row + n_rows - 1);
    Indexer x = shortlist(program, op, first_row, n_rows, 0, end, scratch);
    for (size_t row = 0; row < n_rows; row++)
        write_choice(program, op, first_row + row, &x.candidates[row]);
}

static void run_rows(const CpuProgram *program, const TaskSet *set, size_t task, uint8_t *scratch)
{
    queries_run(program, set, task, choose_for_rows, scratch);
}

/* ---- Fewer tokens than threads ----
 *
 * Then each token's blocks are cut into parts, and a second round of tasks chooses among the best
 * of every part. That gives the same choice, however they were cut. */

static Candidates **shortlists_of(const CpuProgram *program, const Op *op)
{
    return &program->shortlists[op - program->base.plan->ops];
}

gander_status indexer_begin(CpuProgram *program, gander_error *err)
{
    const Plan *plan = program->base.plan;
    size_t threads = program->base.device->threads;
    if (!(program->shortlists = arena_alloc(&program->arena, plan->n_ops, sizeof(Candidates *))))
        return FAIL_MEMORY(err);
    for (const Op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (op->kind != OP_CHOOSE_BLOCKS)
            continue;
        size_t n = plan_width(plan, op->out[0]);
        Candidates *lists = arena_alloc(&program->arena, threads, sizeof *lists);
        uint32_t *scores = arena_alloc(&program->arena, threads, n * sizeof *scores);
        float *blocks = arena_alloc(&program->arena, threads, n * sizeof *blocks);
        if (!lists || !scores || !blocks)
            return FAIL_MEMORY(err);
        for (size_t i = 0; i < threads; i++)
            lists[i] = (Candidates){scores + i * n, blocks + i * n};
        *shortlists_of(program, op) = lists;
    }
    return GANDER_OK;
}

/* A part pays only if it has far more blocks than it passes on. */
static size_t count_parts(const CpuProgram *program, const Op *op)
{
    size_t n_rows = cpu_rows(program, op)->count, most = 0;
    for (size_t row = 0; row < n_rows; row++)
        most = max_size(most, complete_blocks(program, op, row));
    return min_size(program->base.device->threads / max_size(n_rows, 1),
                    most / capacity_for(plan_width(program->base.plan, op->out[0])));
}

static void append(Candidates *to, const Candidates *from)
{
    memcpy(to->scores + to->count, from->scores, from->count * sizeof *to->scores);
    memcpy(to->blocks + to->count, from->blocks, from->count * sizeof *to->blocks);
    to->count += from->count;
}

static void run_part(const CpuProgram *program, const TaskSet *set, size_t task, uint8_t *scratch)
{
    size_t parts = set->task_width, row = task / parts, part = task % parts;
    size_t n = complete_blocks(program, set->op, row);
    Indexer x =
        shortlist(program, set->op, row, 1, n * part / parts, n * (part + 1) / parts, scratch);
    Candidates *kept = *shortlists_of(program, set->op) + task;
    kept->count = 0;
    append(kept, x.candidates);
}

static void run_merge(const CpuProgram *program, const TaskSet *set, size_t row, uint8_t *scratch)
{
    Indexer x = carve_indexer(&(Carving){scratch}, program->base.plan, set->op);
    for (size_t part = 0; part < set->task_width; part++) {
        append(x.candidates, *shortlists_of(program, set->op) + row * set->task_width + part);
        keep_best(x.candidates, x.n_chosen);
    }
    write_choice(program, set->op, row, x.candidates);
}

void indexer_tasks(CpuProgram *program, const Op *op)
{
    size_t n_rows = cpu_rows(program, op)->count, parts = count_parts(program, op);
    size_t task_rows = min_size(TASK_ROWS, n_rows / (4 * program->base.device->threads) + 1);
    if (parts > 1)
        add_task_set(program, (TaskSet){run_part, op, n_rows * parts, 1, parts});
    else
        add_task_set(program, (TaskSet){run_rows, op, divide_up(n_rows, task_rows), task_rows});
}

void indexer_merge_tasks(CpuProgram *program, const Op *op)
{
    size_t parts = count_parts(program, op);
    if (parts > 1)
        add_task_set(program, (TaskSet){run_merge, op, cpu_rows(program, op)->count, 1, parts});
}
