/* Attention's scores and pattern, from the queries and the cache. The tap has the result, the
 * queries, and for a latent cache their rotated part. */
#include "hooks/probe.h"

#include <math.h>

typedef struct Attention {
    const ProbeCall *call;
    const Cache *cache;
    Table scores, pattern;
    size_t heads, entry_size, key_size, value_size; /* The last two are sizes in the cache. */
    float *entries;                                 /* One page. */
    float *vectors; /* By row and head: first its query, and later the mean of its values. */
    float *matrix;  /* One head's map to or from the latent. */
} Attention;

/* Reads the matrix that one head has in a stack, as dense floats. */
static gander_status read_head_matrix(const ProbeCall *call, const Weight *stack, size_t head,
                                      float *out, gander_error *err)
{
    const Device *device = call->hooks->device;
    Weight matrix = weight_entry(stack, head);
    return device->backend->read_rows(device, &matrix, 0, matrix.rows, out, err);
}

static float *vector_of(const Attention *a, size_t row, size_t head)
{
    return a->vectors + (row * a->heads + head) * max_size(a->key_size, a->value_size);
}

static const float *key_in(const Attention *a, size_t entry, size_t head)
{
    return a->entries + entry * a->entry_size + head * a->cache->heads / a->heads * a->key_size;
}

/* The latent is both the start of the key and the value. */
static const float *value_in(const Attention *a, size_t entry, size_t head)
{
    const Cache *c = a->cache;
    size_t at = c->heads * c->key_size + head * c->heads / a->heads * c->value_size;
    return a->entries + entry * a->entry_size + (c->latent ? 0 : at);
}

/* Where a row and head's numbers over the keys are, or NULL to leave it out. */
typedef float *Choose(const Attention *a, size_t row, size_t head);

/* Works on the `count` entries of one page. `visible` of them are not from later tokens. */
typedef void Visit(const Attention *a, size_t row, size_t head, float *numbers, size_t count,
                   size_t visible);

static bool chooses_any(const Attention *a, Choose *choose, size_t first_row, size_t n_rows,
                        size_t first_head, size_t heads)
{
    for (size_t i = 0; i < n_rows * heads; i++)
        if (choose(a, first_row + i / heads, first_head + i % heads))
            return true;
    return false;
}

static void walk_span(const Attention *a, const Span *span, Choose *choose, Visit *visit)
{
    const Device *device = a->call->hooks->device;
    size_t keys = span->position + span->n_rows;
    for (size_t start = 0; start < keys; start += PAGE_TOKENS) {
        size_t count = min_size(PAGE_TOKENS, keys - start);
        for (size_t i = 0; i < count; i++) {
            float *entry = a->entries + i * a->entry_size;
            device->backend->read_entry(device, a->cache,
                                        cache_page(a->call->plan, a->cache, span->pages, start), i,
                                        entry, entry + a->cache->heads * a->cache->key_size);
        }
        for (size_t i = 0; i < span->n_rows * a->heads; i++) {
            size_t offset = i % span->n_rows, head = i / span->n_rows;
            size_t seen = span->position + offset + 1;
            float *numbers = choose(a, span->first_row + offset, head);
            if (numbers)
                visit(a, span->first_row + offset, head, numbers + start, count,
                      seen - min_size(seen, start));
        }
    }
}

static void walk_cache(const Attention *a, Choose *choose, Visit *visit)
{
    const Span *spans = a->call->rows->spans;
    for (const Span *span = spans; span < spans + a->call->n_spans; span++)
        if (chooses_any(a, choose, span->first_row, span->n_rows, 0, a->heads))
            walk_span(a, span, choose, visit);
}

static float *wanted(const Attention *a, size_t row, size_t head)
{
    float *scores = table_cell(&a->scores, row, head);
    return scores ? scores : table_cell(&a->pattern, row, head);
}

static gander_status make_queries(const Attention *a, size_t head, gander_error *err)
{
    const ProbeCall *call = a->call;
    if (!chooses_any(a, wanted, 0, call->rows->count, head, 1))
        return GANDER_OK;
    size_t size = plan_width(call->plan, call->op->attention.queries) / a->heads;
    if (a->cache->latent)
        TRY(read_head_matrix(call, call->op->attention.to_latent, head, a->matrix, err));
    for (size_t row = 0, i = head; row < call->rows->count; row++, i += a->heads) {
        float *query = vector_of(a, row, head);
        if (wanted(a, row, head) && a->cache->latent) {
            size_t latent = a->cache->key_size, rotated = a->cache->value_size;
            apply(query, a->matrix, call->values[1] + i * size, latent, size);
            memcpy(query + latent, call->values[2] + i * rotated, rotated * sizeof *query);
        } else if (wanted(a, row, head)) {
            memcpy(query, call->values[1] + i * size, size * sizeof *query);
        }
    }
    return GANDER_OK;
}

static void score(const Attention *a, size_t row, size_t head, float *scores, size_t count,
                  size_t visible)
{
    const float *query = vector_of(a, row, head);
    for (size_t i = 0; i < count; i++)
        scores[i] = i < visible
                        ? a->call->op->attention.scale * dot(query, key_in(a, i, head), a->key_size)
                        : -INFINITY;
}

/* A row that may see nothing attends to nothing. */
static void softmax(float *out, const float *scores, size_t n)
{
    float highest = -INFINITY;
    double total = 0;
    for (size_t i = 0; i < n; i++)
        highest = scores[i] > highest ? scores[i] : highest;
    for (size_t i = 0; i < n; i++)
        total += out[i] = scores[i] == -INFINITY ? 0 : expf(scores[i] - highest);
    for (size_t i = 0; total > 0 && i < n; i++)
        out[i] = (float)(out[i] / total);
}

static float *edited(const Attention *a, size_t row, size_t head)
{
    float *pattern = table_cell(&a->pattern, row, head),
          *scores = table_edit(&a->scores, row, head);
    return pattern && scores ? pattern : scores ? scores : table_edit(&a->pattern, row, head);
}

/* Edited scores whose pattern nobody wants become it in place. */
static void make_patterns(const Attention *a)
{
    const Rows *rows = a->call->rows;
    for (size_t i = 0; i < rows->count * a->heads; i++) {
        size_t row = i / a->heads, head = i % a->heads;
        float *pattern = table_cell(&a->pattern, row, head);
        if (pattern || (pattern = table_edit(&a->scores, row, head)))
            softmax(pattern, wanted(a, row, head), table_keys(&a->pattern, rows->span_of_row[row]));
    }
}

static void add_values(const Attention *a, size_t row, size_t head, float *shares, size_t count,
                       size_t visible)
{
    (void)visible; /* A hook may let a token see later ones. */
    for (size_t i = 0; i < count; i++)
        if (shares[i] != 0)
            a->call->kernels->add_scaled(vector_of(a, row, head), value_in(a, i, head), shares[i],
                                         a->value_size);
}

static gander_status replace_results(const Attention *a, size_t head, gander_error *err)
{
    const ProbeCall *call = a->call;
    if (!chooses_any(a, edited, 0, call->rows->count, head, 1))
        return GANDER_OK;
    size_t size = plan_width(call->plan, call->op->out[0]) / a->heads;
    if (a->cache->latent)
        TRY(read_head_matrix(call, call->op->attention.to_value, head, a->matrix, err));
    for (size_t row = 0; row < call->rows->count; row++) {
        float *z = call->values[0] + (row * a->heads + head) * size;
        if (edited(a, row, head) && a->cache->latent)
            apply(z, a->matrix, vector_of(a, row, head), size, a->value_size);
        else if (edited(a, row, head))
            memcpy(z, vector_of(a, row, head), size * sizeof *z);
    }
    return GANDER_OK;
}

static gander_status follow_edits(const Attention *a, gander_error *err)
{
    for (size_t i = 0; i < a->call->rows->count * a->heads; i++)
        if (edited(a, i / a->heads, i % a->heads))
            memset(vector_of(a, i / a->heads, i % a->heads), 0, a->value_size * sizeof(float));
    walk_cache(a, edited, add_values);
    for (size_t head = 0; head < a->heads; head++)
        TRY(replace_results(a, head, err));
    return GANDER_OK;
}

static Attention prepare(ProbeCall *call)
{
    const AttentionOp *op = &call->op->attention;
    const Cache *cache = &call->plan->caches[op->cache];
    Attention a = {call, cache, .heads = op->heads};
    a.scores = table_create(call, ATTENTION_SCORES);
    a.pattern = table_create(call, ATTENTION_PATTERN);
    a.entry_size = entry_floats(cache);
    a.key_size = cache->latent ? a.entry_size : cache->key_size;
    a.value_size = cache->latent ? cache->key_size : cache->value_size;
    a.entries = TAKE(call, float, PAGE_TOKENS *a.entry_size);
    a.vectors = TAKE(call, float,
                     times(call->hooks->extent.rows, a.heads * max_size(a.key_size, a.value_size)));
    if (cache->latent)
        a.matrix = TAKE(call, float,
                        cache->key_size *max_size(op->to_latent->columns, op->to_value->rows));
    return a;
}

gander_status probe_attention(ProbeCall *call, gander_error *err)
{
    Attention a = prepare(call);
    if (!call->values)
        return GANDER_OK;
    for (size_t head = 0; head < a.heads; head++)
        TRY(make_queries(&a, head, err));
    walk_cache(&a, wanted, score);
    TRY(table_show(&a.scores, err));
    make_patterns(&a);
    TRY(table_show(&a.pattern, err));
    return follow_edits(&a, err);
}

/* ---- Latent attention's heads ---- */

/* The tap of latent attention has the queries' two parts, the latent, and the rotated key. */
typedef struct Latent {
    const ProbeCall *call;
    size_t size, rotated, latent, value_size;
    float *matrix;
} Latent;

static gander_status show_queries(const Latent *l, Table *queries, gander_error *err)
{
    const ProbeCall *call = l->call;
    size_t heads = call->op->attention.heads, count = call->rows->count * heads;
    float *plain = call->values[0], *rotated = call->values[1], *cell;
    for (size_t i = 0; i < count; i++) {
        if (!(cell = table_cell(queries, i / heads, i % heads)))
            continue;
        memcpy(cell, plain + i * l->size, l->size * sizeof *cell);
        memcpy(cell + l->size, rotated + i * l->rotated, l->rotated * sizeof *cell);
    }
    TRY(table_show(queries, err));
    for (size_t i = 0; i < count; i++) {
        if (!(cell = table_edit(queries, i / heads, i % heads)))
            continue;
        memcpy(plain + i * l->size, cell, l->size * sizeof *cell);
        memcpy(rotated + i * l->rotated, cell + l->size, l->rotated * sizeof *cell);
    }
    return GANDER_OK;
}

static gander_status show_expanded(const Latent *l, Table *table, bool values, gander_error *err)
{
    const ProbeCall *call = l->call;
    for (size_t head = 0; head < call->op->attention.heads; head++) {
        if (!table_wants_head(table, head))
            continue;
        TRY(read_head_matrix(call,
                             values ? call->op->attention.to_value : call->op->attention.to_latent,
                             head, l->matrix, err));
        for (size_t row = 0; row < call->rows->count; row++) {
            const float *latent = call->values[2] + row * l->latent;
            float *cell = table_cell(table, row, head);
            if (cell && values) {
                apply(cell, l->matrix, latent, l->value_size, l->latent);
            } else if (cell) {
                apply_transposed(call->kernels, cell, l->matrix, latent, l->latent, l->size);
                memcpy(cell + l->size, call->values[3] + row * l->rotated,
                       l->rotated * sizeof *cell);
            }
        }
    }
    return table_show(table, err);
}

gander_status probe_latent_heads(ProbeCall *call, gander_error *err)
{
    const AttentionOp *op = &call->op->attention;
    Latent l = {call, op->to_latent->columns,
                plan_width(call->plan, op->rotated_queries) / op->heads, op->to_latent->rows,
                op->to_value->rows};
    Table queries = table_create(call, LATENT_Q), keys = table_create(call, LATENT_K),
          values = table_create(call, LATENT_V);
    l.matrix = TAKE(call, float, l.latent *max_size(l.size, l.value_size));
    if (!call->values)
        return GANDER_OK;
    TRY(show_queries(&l, &queries, err));
    TRY(show_expanded(&l, &keys, false, err));
    return show_expanded(&l, &values, true, err);
}
