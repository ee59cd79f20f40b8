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
    size_t n_chosen, capacity;
    Strided queries;
    float *products; /* [tokens][heads][PAGE_TOKENS] */
    Candidates candidates[TASK_ROWS];
} Indexer;

static Indexer carve_indexer(Carving *from, const Plan *plan, const Op *op)
{
    size_t n_queries = TASK_ROWS * op->choose_blocks.heads, n_chosen = plan_width(plan, op->out[0]);
    size_t stride = round_up(plan->caches[op->choose_blocks.cache].key_size, PANEL_ROWS);
    Indexer x = {n_chosen, 2 * n_chosen + PAGE_TOKENS, {carve(from, n_queries * stride), stride}};
    x.products = carve(from, n_queries * PAGE_TOKENS);
    for (size_t i = 0; i < TASK_ROWS; i++) {
        x.candidates[i].scores = (uint32_t *)carve(from, x.capacity);
        x.candidates[i].blocks = carve(from, x.capacity);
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
    if (c->count + PAGE_TOKENS > x->capacity)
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
        size_t last = (block + 1) * cache->block_size - 1;
        list[keys.count++] = span_page(program->plan, cache, span, last) + cache->offset +
                             entry_index(cache, last) * keys.bytes;
    }
    return keys;
}

static void choose_blocks(const CpuProgram *program, const Op *op, size_t first_row, size_t n_rows,
                          size_t first_head, size_t heads, uint8_t *scratch)
{
    (void)first_head; /* A task has all heads. */
    const Program *base = &program->base;
    const Cache *cache = &base->plan->caches[op->choose_blocks.cache];
    const Span *span = span_of(cpu_rows(program, op), first_row);
    size_t position = position_of(cpu_rows(program, op), first_row), size = cache->key_size;
    Indexer x = carve_indexer(&(Carving){scratch}, base->plan, op);
    memset(x.queries.data, 0, n_rows * heads * x.queries.stride * sizeof(float));
    for (size_t i = 0; i < n_rows * heads; i++)
        memcpy(x.queries.data + i * x.queries.stride,
               cpu_floats(program, op->choose_blocks.queries, first_row + i / heads) +
                   i % heads * size,
               size * sizeof(float));

    size_t n_blocks = (position + n_rows) / cache->block_size;
    const uint8_t *lists[2][PAGE_TOKENS];
    Gathered product = {.x = x.queries, {x.products, PAGE_TOKENS}, n_rows * heads};
    product.upcoming = list_keys(base, cache, span, 0, n_blocks, lists[0]);
    for (size_t first = 0, next; first < n_blocks; first = next) {
        next = first + PAGE_TOKENS;
        product.entries = product.upcoming;
        product.upcoming =
            list_keys(base, cache, span, next, n_blocks, lists[next / PAGE_TOKENS % 2]);
        program->kernels->score_gathered[cache_format(base->device)](&product);
        for (size_t row = 0; row < n_rows; row++)
            offer_blocks(&x, &x.candidates[row], x.products + row * heads * PAGE_TOKENS, heads,
                         first, min_size(next, (position + row + 1) / cache->block_size));
    }

    for (size_t row = 0; row < n_rows; row++) {
        Candidates *c = &x.candidates[row];
        float *out = cpu_floats(program, op->out[0], first_row + row);
        keep_best(c, x.n_chosen);
        for (size_t i = 0; i < x.n_chosen; i++)
            out[i] = i < c->count ? c->blocks[i] : NO_BLOCK;
    }
}

static void run_indexer(const CpuProgram *program, const TaskSet *set, size_t task,
                        uint8_t *scratch)
{
    queries_run(program, set, task, choose_blocks, scratch);
}

void indexer_tasks(CpuProgram *program, const Op *op)
{
    size_t n_rows = cpu_rows(program, op)->count;
    size_t task_rows = min_size(TASK_ROWS, n_rows / (4 * program->base.device->threads) + 1);
    add_task_set(program, (TaskSet){run_indexer, op, divide_up(n_rows, task_rows), task_rows,
                                    op->choose_blocks.heads});
}
