/* The other kernels. Where `ref` defines the same thing, they call it. */
#include "mock.h"

#include <math.h>

void decode_row(const GpuMatrix *m, size_t entry, size_t row, float *out)
{
    GpuAddress address = m->data + entry * m->entry_bytes + row * m->row_bytes;
    type_info(m->type)->decode(out, device_bytes(address, m->row_bytes), m->columns);
    for (size_t i = 0; m->scales_at && i < m->columns; i++)
        out[i] *= *floats_at(address + m->scales_at, i >> m->scale_shift, 1);
}

void normalize(const float *x, size_t n, bool centres, float epsilon, float *out)
{
    double mean = 0, squares = 0;
    for (size_t i = 0; centres && i < n; i++)
        mean += x[i];
    mean /= (double)n;
    for (size_t i = 0; i < n; i++)
        squares += pow(x[i] - mean, 2);
    for (size_t i = 0; i < n; i++)
        out[i] = (float)((x[i] - mean) / sqrt(squares / (double)n + epsilon));
}

static float *slot_of(const GpuRows *rows, size_t row, const GpuInput *in)
{
    return floats_at(ITEM(GpuSpan, rows->spans, row)->slot, in->slot, in->width);
}

static void read_input(const GpuInput *in, const GpuRows *rows, size_t row, float *x)
{
    memcpy(x, floats_at(in->x, row * in->width, in->width), in->width * sizeof *x);
    const float *gain = floats_at(in->gain, 0, in->width),
                *bias = floats_at(in->bias, 0, in->width);
    if (in->norm)
        normalize(x, in->width, in->norm == GPU_NORM_LAYER, in->epsilon, x);
    for (size_t i = 0; in->norm && i < in->width; i++)
        x[i] = x[i] * gain[i] + (bias ? bias[i] : 0);
    const float *mix = floats_at(in->mix, 0, in->width),
                *before = mix ? slot_of(rows, row, in) : NULL;
    for (size_t i = 0; mix && i < in->width; i++)
        x[i] = (float)(x[i] + mix[i] * ((double)before[i] - x[i]));
}

static void multiply(const GpuProduct *p, const GpuRows *rows, size_t pair, size_t entry)
{
    size_t row = pair / p->parts, part = pair % p->parts, n = p->matrix.rows;
    size_t at = row * p->out_width + part * p->out_step;
    float *x = spare_floats(p->input.width + p->matrix.columns), *w = x + p->input.width;
    const float *bias = floats_at(p->bias, 0, n), *residual = floats_at(p->residual, at, n);
    float *out = floats_at(p->out, at, n);
    read_input(&p->input, rows, row, x);
    for (size_t i = 0; i < n; i++) {
        decode_row(&p->matrix, entry, i, w);
        float y =
            (float)ref_dot(w, x + part * p->in_step, p->matrix.columns) + (bias ? bias[i] : 0);
        out[i] = (float)ref_activate(p->activation, y) + (residual ? residual[i] : 0);
    }
}

static void gemv(const GpuGemv *g)
{
    for (size_t row = 0; g->keep.x && row < g->rows.n_rows; row++)
        read_input(&g->keep, &g->rows, row, slot_of(&g->rows, row, &g->keep));
    for (const GpuProduct *p = g->products + g->n_products; p-- > g->products;)
        for (size_t pair = 0; pair < (size_t)g->rows.n_rows * p->parts; pair++)
            multiply(p, &g->rows, pair,
                     p->chosen ? (size_t)*floats_at(p->chosen, pair, 1) : pair % p->parts);
}

static void gemm(const GpuGemm *g)
{
    static const GpuRows no_rows; /* Only a mix needs them. */
    const GpuProduct *p = &g->product;
    for (size_t pair = 0; !p->chosen && pair < (size_t)g->n_rows * p->parts; pair++)
        multiply(p, &no_rows, pair, pair % p->parts);
    for (size_t i = 0; i < g->n_tiles; i++) {
        const GpuTile *tile = ITEM(GpuTile, g->tiles, i);
        for (size_t j = 0; j < tile->count; j++)
            multiply(p, &no_rows, *ITEM(uint32_t, g->order, tile->first + j), tile->entry);
    }
}

static void group(const GpuGroup *g)
{
    memset(device_bytes(g->tiles, g->n_tiles * sizeof(GpuTile)), 0, g->n_tiles * sizeof(GpuTile));
    uint32_t n_tiles = 0, n_sorted = 0;
    for (uint32_t entry = 0; entry < g->entries; entry++) {
        for (uint32_t pair = 0, count = 0; pair < g->n_pairs; pair++) {
            if (*floats_at(g->chosen, pair, 1) != (float)entry)
                continue;
            if (count++ % g->tile_pairs == 0)
                *ITEM(GpuTile, g->tiles, n_tiles++) = (GpuTile){entry, n_sorted};
            ITEM(GpuTile, g->tiles, n_tiles - 1)->count++;
            *ITEM(uint32_t, g->order, n_sorted++) = pair;
        }
    }
}

static void route(const GpuRoute *r)
{
    double *sums = (double *)spare_floats(6 * (size_t)r->experts);
    Routing routing = {r->n_chosen, r->groups,    r->chosen_groups,
                       r->sigmoid,  r->normalize, r->scale};
    for (size_t row = 0; row < r->n_rows; row++)
        ref_route(&routing, floats_at(r->logits, row * r->experts, r->experts),
                  floats_at(r->bias, 0, r->experts), r->experts,
                  floats_at(r->chosen, row * r->n_chosen, r->n_chosen),
                  floats_at(r->shares, row * r->n_chosen, r->n_chosen), sums);
}

void recur(const Scanned *s, size_t row, size_t head)
{
    size_t keys = (size_t)s->key_heads * s->key_size, values = (size_t)s->heads * s->value_size;
    RecurrenceRule rule = s->kind == GPU_OP_WKV6     ? RULE_WKV6
                          : s->kind == GPU_OP_WKV7   ? RULE_WKV7
                          : s->kind == GPU_OP_KDA    ? RULE_KDA
                          : s->kind == GPU_OP_MAMBA2 ? RULE_MAMBA2
                                                     : RULE_GATED_DELTA;
    size_t decays = rule & RULE_DECAY_PER_HEAD ? s->heads : keys;
    size_t rates = rule & RULE_ERASE_KEY ? keys : s->heads;
    RecurrenceOp op = {.rule = rule, s->heads, s->key_heads, s->key_size, s->value_size};
    RecurrenceRow x = {
        floats_at(s->in[GPU_IN_R], row * keys, keys),
        floats_at(s->in[GPU_IN_LOG_DECAY], row * decays, decays),
        floats_at(s->in[GPU_IN_K], row * keys, keys),
        floats_at(s->in[GPU_IN_V], row * values, values),
        floats_at(s->in[GPU_IN_RATE], row * rates, rates),
        floats_at(s->in[GPU_IN_ERASE_KEY], row * keys, keys),
        floats_at(s->out, row * values, values),
    };
    double sums[2 * GPU_MAX_STATE_SIZE];
    ref_recur(&op, &x, s->state, head, sums);
}

static void scan(const GpuScan *s)
{
    for (size_t row = 0; row < s->rows.n_rows; row++) {
        const GpuSpan *span = ITEM(GpuSpan, s->rows.spans, ITEM(GpuRow, s->rows.rows, row)->span);
        float *state =
            floats_at(span->slot, s->slot, (size_t)s->heads * s->key_size * s->value_size);
        for (size_t head = 0; head < s->heads; head++)
            recur(&(Scanned){s->in, s->out, s->kind, s->heads, s->key_heads, s->key_size,
                             s->value_size, state},
                  row, head);
    }
}

GpuAddress cached_run(const GpuCache *cache, const GpuSpan *span, size_t position, size_t head,
                      bool is_value)
{
    size_t page = (cache->of_source ? span->first_source_page : 0) +
                  position / GPU_PAGE_TOKENS * cache->n_groups + cache->group;
    size_t entry = position % GPU_PAGE_TOKENS / max_size(cache->block_size, 1);
    return *ITEM(GpuAddress, span->pages, page) + cache->offset + entry * cache->entry_bytes +
           (is_value ? (size_t)cache->heads * cache->key_bytes + head * cache->value_bytes
                     : head * cache->key_bytes);
}

static void load_run(const GpuCache *cache, GpuAddress run, size_t n, float *x)
{
    if (cache->type != TYPE_Q8_0)
        type_info(cache->type)->decode(x, device_bytes(run, type_bytes(cache->type, n)), n);
    for (size_t i = 0; cache->type == TYPE_Q8_0 && i < n; i++) {
        GpuAddress block = run + i / GPU_Q8_NUMBERS * GPU_Q8_BYTES;
        x[i] = *ITEM(float, block, 0) * (float)*ITEM(int8_t, block, 4 + i % GPU_Q8_NUMBERS);
    }
}

static KeyRange view_from(const GpuAttend *a, const GpuSpan *span, size_t position)
{
    Cache cache = {.group = a->cache.of_source ? SOURCE_GROUP : 0, .window = a->window};
    Span rows = {0, span->n_rows, span->position, .source_length = span->source_length};
    return keys_in_view(&cache, &(AttentionOp){.unmasked = a->unmasked}, &rows, position);
}

/* Of a row's key number j, or SIZE_MAX if it has no such key. */
static size_t key_position(const GpuAttend *a, const GpuSpan *span, size_t row, size_t j)
{
    if (!a->chosen)
        return view_from(a, span, span->position).first / GPU_PAGE_TOKENS * GPU_PAGE_TOKENS + j;
    size_t start = a->skipped_keys;
    size_t tail = (ITEM(GpuRow, a->rows.rows, row)->position + 1 - start) / a->block_size;
    size_t run = j / a->block_size;
    if (run == 0)
        return start + tail * a->block_size + j;
    float block =
        run <= a->n_chosen ? *floats_at(a->chosen, row * a->n_chosen + run - 1, 1) : NO_BLOCK;
    return block >= 0 && block < (float)tail
               ? start + (size_t)block * a->block_size + j % a->block_size
               : SIZE_MAX;
}

static float bias_between(const GpuAttend *a, size_t head, size_t query, size_t key)
{
    size_t size = 2 * (size_t)a->reach + 1, ahead = key + a->reach;
    size_t index = ahead < query ? 0 : min_size(ahead - query, size - 1);
    return a->position_bias ? *floats_at(a->position_bias, head * size + index, 1) : 0;
}

static void attend(const GpuAttend *a, size_t query, size_t split)
{
    const GpuCache *c = &a->cache;
    const GpuRow *row = ITEM(GpuRow, a->rows.rows, query / a->heads);
    const GpuSpan *span = ITEM(GpuSpan, a->rows.spans, row->span);
    size_t size = c->latent ? c->key_size : c->value_size, at = query * a->n_splits + split;
    size_t head = query % a->heads * c->heads / a->heads,
           first = a->first_key + split * a->split_keys;
    float *sums = floats_at(a->sums, at * size, size), *weights = floats_at(a->weights, 2 * at, 2);
    float key[GPU_MAX_HEAD_SIZE], value[GPU_MAX_HEAD_SIZE];
    if (a->first_key == 0) {
        memset(sums, 0, size * sizeof *sums);
        weights[0] = weights[1] = 0;
    }
    KeyRange view = view_from(a, span, row->position);
    for (size_t j = first; j < first + a->split_keys; j++) {
        size_t t = key_position(a, span, query / a->heads, j);
        if (t < view.first || t >= view.end)
            continue;
        load_run(c, cached_run(c, span, t, head, false), c->key_size, key);
        load_run(c, cached_run(c, span, t, head, true), c->value_size, value);
        double score =
            ref_dot(floats_at(a->queries, query * c->key_size, c->key_size), key, c->key_size);
        if (c->latent)
            score += ref_dot(floats_at(a->rotated_queries, query * c->value_size, c->value_size),
                             value, c->value_size);
        score = score * a->scale + bias_between(a, query % a->heads, row->position, t);
        score = t < a->skipped_keys ? SKIPPED_SCORE : score;
        float highest = weights[1] > 0 ? fmaxf(weights[0], (float)score) : (float)score;
        double kept = weights[1] > 0 ? exp((double)weights[0] - highest) : 0,
               share = exp(score - highest);
        for (size_t i = 0; i < size; i++)
            sums[i] = (float)(sums[i] * kept + share * (c->latent ? key : value)[i]);
        weights[0] = highest;
        weights[1] = (float)(weights[1] * kept + share);
    }
}

static size_t complete_blocks(const GpuChoose *c, size_t row)
{
    return (ITEM(GpuRow, c->rows.rows, row)->position + 1 - c->cache.block_start) /
           c->cache.block_size;
}

static void score_blocks(const GpuChoose *c, size_t row)
{
    const GpuSpan *span = ITEM(GpuSpan, c->rows.spans, ITEM(GpuRow, c->rows.rows, row)->span);
    size_t size = c->cache.key_size,
           end = min_size(complete_blocks(c, row), c->first_block + c->n_blocks);
    float key[GPU_MAX_HEAD_SIZE];
    for (size_t block = c->first_block; block < end; block++) {
        size_t last = c->cache.block_start + (block + 1) * c->cache.block_size - 1;
        load_run(&c->cache, cached_run(&c->cache, span, last, 0, false), size, key);
        double sum = 0;
        for (size_t head = row * c->heads; head < (row + 1) * c->heads; head++)
            sum += fmax(ref_dot(floats_at(c->queries, head * size, size), key, size), 0);
        *floats_at(c->scores, row * c->most_blocks + block, 1) = (float)sum;
    }
}

typedef struct Ranked {
    float score;
    int32_t id;
} Ranked;

static int better_first(const void *a, const void *b)
{
    const Ranked *x = a, *y = b;
    return x->score != y->score ? (x->score < y->score) - (x->score > y->score) : x->id - y->id;
}

static int lower_id_first(const void *a, const void *b)
{
    return ((const Ranked *)a)->id - ((const Ranked *)b)->id;
}

static void choose_blocks(const GpuChoose *c, size_t row)
{
    size_t n_blocks = complete_blocks(c, row), n_best = min_size(n_blocks, c->n_chosen);
    Ranked *blocks = (Ranked *)spare_floats(2 * (size_t)c->most_blocks);
    for (size_t i = 0; i < n_blocks; i++)
        blocks[i] = (Ranked){*floats_at(c->scores, row * c->most_blocks + i, 1), (int32_t)i};
    qsort(blocks, n_blocks, sizeof *blocks, better_first);
    qsort(blocks, n_best, sizeof *blocks, lower_id_first);
    for (size_t i = 0; i < c->n_chosen; i++)
        *floats_at(c->chosen, row * c->n_chosen + i, 1) =
            i < n_best ? (float)blocks[i].id : NO_BLOCK;
}

/* Leaves weights in place of the scores. */
static int32_t pick(const GpuSampler *d, Ranked *tokens, size_t n)
{
    qsort(tokens, n, sizeof *tokens, better_first);
    float best = tokens[0].score;
    if (best == -INFINITY || d->temperature == 0)
        return best == -INFINITY ? -1 : tokens[0].id;
    double total = 0, kept = 0;
    n = d->top_k ? d->top_k : n;
    for (size_t i = 0; i < n; i++) {
        float exponent = (tokens[i].score - best) / d->temperature;
        total += tokens[i].score = exponent < -40 ? 0 : expf(exponent);
    }
    size_t count = 0;
    while (count < n && tokens[count].score > 0 && tokens[count].score >= d->min_p &&
           (d->top_p == 0 || kept < d->top_p * total))
        kept += tokens[count++].score;
    qsort(tokens, count, sizeof *tokens, lower_id_first);
    size_t i = 0;
    for (double left = d->uniform * kept; i + 1 < count && left >= tokens[i].score; i++)
        left -= tokens[i].score;
    return tokens[i].id;
}

static GpuSampled draw(const GpuSampler *d, size_t n)
{
    const float *logits = floats_at(d->logits, 0, n), *biases = floats_at(d->biases, 0, n);
    float *counts = floats_at(d->counts, 0, n);
    Ranked *tokens = (Ranked *)spare_floats(2 * n);
    bool sound = true;
    double odds = 0;
    for (size_t i = 0; i < n; i++) {
        if (d->counted >= 0 && counts[i] >= 0)
            counts[i] *= d->penalty_decay;
        if (i == (size_t)d->counted)
            counts[i] = fmaxf(counts[i], 0) + 1;
        tokens[i] = (Ranked){logits[i] + (biases ? biases[i] : 0), (int32_t)i};
        if (counts && counts[i] >= 0)
            tokens[i].score -= d->presence_penalty + counts[i] * d->frequency_penalty;
        sound &= tokens[i].score < INFINITY;
    }
    int32_t token = sound ? pick(d, tokens, n) : -1;
    for (size_t i = 0; token >= 0 && i < n; i++)
        odds += exp((double)logits[i] - logits[token]);
    return (GpuSampled){token, (float)-log(odds)};
}

static void sample(const GpuSample *s)
{
    size_t n_scores = (size_t)s->n_draws * s->vocabulary;
    memset(floats_at(s->scores, 0, n_scores), 0xff, n_scores * sizeof(float));
    for (size_t i = 0; i < s->n_draws; i++)
        if (ITEM(GpuSampler, s->draws, i)->logits)
            *ITEM(GpuSampled, s->drawn, i) = draw(ITEM(GpuSampler, s->draws, i), s->vocabulary);
}

void run_kernel(const GpuLaunch *launch)
{
    const GpuAttend *a = &launch->attend;
    switch (launch->kernel) {
    case GPU_GEMV:
        gemv(&launch->gemv);
        break;
    case GPU_GEMM:
        gemm(&launch->gemm);
        break;
    case GPU_GROUP:
        group(&launch->group);
        break;
    case GPU_ROUTE:
        route(&launch->route);
        break;
    case GPU_ATTEND:
    case GPU_ATTEND_TILED:
        for (size_t i = 0; i < (size_t)a->rows.n_rows * a->heads * a->n_splits; i++)
            attend(a, i / a->n_splits, i % a->n_splits);
        break;
    case GPU_SCORE_BLOCKS:
    case GPU_CHOOSE_BLOCKS:
        for (size_t row = 0; row < launch->choose.rows.n_rows; row++)
            (launch->kernel == GPU_SCORE_BLOCKS ? score_blocks : choose_blocks)(&launch->choose,
                                                                                row);
        break;
    case GPU_SAMPLE:
        sample(&launch->sample);
        break;
    default:
        scan(&launch->scan);
    }
}
