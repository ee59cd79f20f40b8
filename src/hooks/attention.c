/* Attention's scores and pattern, from the queries and the cache. The tap has the result, the
 * queries, and then any chosen blocks or, for a latent cache, the queries' rotated part. */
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

static float *entry_at(const Attention *a, size_t position)
{
    return a->entries + position % PAGE_TOKENS * a->entry_size;
}

static const float *key_at(const Attention *a, size_t position, size_t head)
{
    return entry_at(a, position) + head * a->cache->heads / a->heads * a->key_size;
}

/* The latent is both the start of the key and the value. */
static const float *value_at(const Attention *a, size_t position, size_t head)
{
    const Cache *c = a->cache;
    size_t at = c->heads * c->key_size + head * c->heads / a->heads * c->value_size;
    return entry_at(a, position) + (c->latent ? 0 : at);
}

/* Where a row and head's numbers over the keys are, or NULL to leave it out. */
typedef float *Choose(const Attention *a, size_t row, size_t head);

/* Works on some keys of one page. `numbers` begins at position 0. */
typedef void Visit(const Attention *a, size_t row, size_t head, float *numbers, KeyRange keys);

static KeyRange view_of(const Attention *a, size_t row)
{
    const Rows *rows = a->call->rows;
    return keys_in_view(a->cache, &a->call->op->attention, span_of(rows, row),
                        position_of(rows, row));
}

static bool chooses_any(const Attention *a, Choose *choose, size_t first_row, size_t n_rows,
                        size_t first_head, size_t heads)
{
    for (size_t i = 0; i < n_rows * heads; i++)
        if (choose(a, first_row + i / heads, first_head + i % heads))
            return true;
    return false;
}

/* It begins where the first row's window does, since earlier pages may be gone. */
static void walk_span(const Attention *a, const Span *span, Choose *choose, Visit *visit)
{
    const Device *device = a->call->hooks->device;
    size_t end = view_of(a, span->first_row + span->n_rows - 1).end;
    for (KeyRange keys = view_of(a, span->first_row); keys.first < end; keys.first = keys.end) {
        keys.end = min_size(round_up(keys.first + 1, PAGE_TOKENS), end);
        const uint8_t *page = span_page(a->call->plan, a->cache, span, keys.first);
        for (size_t key = keys.first; key < keys.end; key++)
            device->backend->read_entry(device, a->cache, page, key % PAGE_TOKENS, entry_at(a, key),
                                        entry_at(a, key) + entry_key_floats(a->cache));
        for (size_t i = 0; i < span->n_rows * a->heads; i++) {
            size_t row = span->first_row + i % span->n_rows, head = i / span->n_rows;
            float *numbers = choose(a, row, head);
            if (numbers)
                visit(a, row, head, numbers, keys);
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

/* Orders blocks as OP_CHOOSE_BLOCKS does: rising, and then NO_BLOCK. */
static int by_block(const void *a, const void *b)
{
    float x = *(const float *)a, y = *(const float *)b;
    x = x == NO_BLOCK ? INFINITY : x;
    y = y == NO_BLOCK ? INFINITY : y;
    return (x > y) - (x < y);
}

static bool is_chosen(const Attention *a, size_t row, size_t key)
{
    const AttentionOp *op = &a->call->op->attention;
    if (!op->chosen_blocks)
        return true;
    size_t block = key / op->block_size, count = plan_width(a->call->plan, op->chosen_blocks);
    return block == (position_of(a->call->rows, row) + 1) / op->block_size ||
           bsearch(&(float){(float)block}, a->call->values[2] + row * count, count, sizeof(float),
                   by_block);
}

static void score(const Attention *a, size_t row, size_t head, float *scores, KeyRange keys)
{
    const AttentionOp *op = &a->call->op->attention;
    const float *query = vector_of(a, row, head);
    KeyRange view = view_of(a, row);
    for (size_t key = max_size(keys.first, view.first); key < min_size(keys.end, view.end); key++) {
        if (!is_chosen(a, row, key))
            continue;
        scores[key] = op->scale * dot(query, key_at(a, key, head), a->key_size);
        if (op->position_bias)
            scores[key] += position_bias(op, head, position_of(a->call->rows, row), key);
    }
}

static void hide_keys(float *scores, size_t count)
{
    for (size_t key = 0; scores && key < count; key++)
        scores[key] = -INFINITY;
}

static void make_scores(const Attention *a)
{
    const Rows *rows = a->call->rows;
    for (size_t row = 0; row < rows->count; row++)
        for (size_t head = 0; head < a->heads; head++)
            hide_keys(wanted(a, row, head), table_keys(&a->scores, rows->span_of_row[row]));
    walk_cache(a, wanted, score);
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

/* Edited scores whose pattern nobody wants become it in place. No edit brings back the keys
 * before a window. */
static void make_patterns(const Attention *a)
{
    const Rows *rows = a->call->rows;
    for (size_t i = 0; i < rows->count * a->heads; i++) {
        size_t row = i / a->heads, head = i % a->heads;
        float *pattern = table_cell(&a->pattern, row, head);
        hide_keys(table_edit(&a->scores, row, head), view_of(a, row).first);
        if (pattern || (pattern = table_edit(&a->scores, row, head)))
            softmax(pattern, wanted(a, row, head), table_keys(&a->pattern, rows->span_of_row[row]));
    }
}

/* A hook may let a token see later keys, or blocks that were not chosen. */
static void add_values(const Attention *a, size_t row, size_t head, float *shares, KeyRange keys)
{
    for (size_t key = keys.first; key < keys.end; key++)
        if (shares[key] != 0)
            a->call->kernels->add_scaled(vector_of(a, row, head), value_at(a, key, head),
                                         shares[key], a->value_size);
}

/* Whether such a key is still cached depends on how the tokens were fed, so none may be used. */
static gander_status check_window(const Attention *a, size_t row, size_t head, gander_error *err)
{
    const float *shares = table_edit(&a->pattern, row, head);
    for (size_t key = 0, first = view_of(a, row).first; shares && key < first; key++)
        if (shares[key] != 0)
            return FAIL(err, GANDER_ERROR_ARGUMENT,
                        "a hook on %s gave weight to key %zu, which is gone: that query's window "
                        "begins at key %zu; leave the earlier weights at 0",
                        a->pattern.point->token.name, key, first);
    return GANDER_OK;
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
    for (size_t i = 0; i < a->call->rows->count * a->heads; i++) {
        size_t row = i / a->heads, head = i % a->heads;
        TRY(check_window(a, row, head, err));
        if (edited(a, row, head))
            memset(vector_of(a, row, head), 0, a->value_size * sizeof(float));
    }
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
    make_scores(&a);
    TRY(table_show(&a.scores, err));
    make_patterns(&a);
    TRY(table_show(&a.pattern, err));
    return follow_edits(&a, err);
}

/* ---- An indexer's choice ----
 *
 * Hooks see the numbers of the chosen blocks as integers. */

/* Takes a hook's blocks as a set. The tail's own block may be among them, but adds nothing. */
static gander_status follow_blocks(const Table *table, size_t row, float *chosen, size_t count,
                                   gander_error *err)
{
    const ProbeCall *call = table->call;
    const int32_t *blocks = (const int32_t *)table_edit(table, row, 0);
    size_t size = call->plan->caches[call->op->choose_blocks.cache].block_size;
    size_t position = position_of(call->rows, row), kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (blocks[i] < -1 || (int64_t)blocks[i] > (int64_t)(position / size))
            return FAIL(
                err, GANDER_ERROR_ARGUMENT,
                "a hook on %s chose block %d: the token at position %zu has blocks 0 to %zu, "
                "and -1 stands for none",
                table->point->token.name, blocks[i], position, position / size);
        chosen[i] = (size_t)blocks[i] == (position + 1) / size ? NO_BLOCK : (float)blocks[i];
    }
    qsort(chosen, count, sizeof *chosen, by_block);
    for (size_t i = 0; i < count; i++)
        if (kept == 0 || chosen[i] != chosen[kept - 1])
            chosen[kept++] = chosen[i];
    while (kept < count)
        chosen[kept++] = NO_BLOCK;
    return GANDER_OK;
}

gander_status probe_chosen_blocks(ProbeCall *call, gander_error *err)
{
    Table table = table_create(call, 0);
    if (!call->values)
        return GANDER_OK;
    size_t count = plan_width(call->plan, call->op->out[0]);
    for (size_t row = 0; row < call->rows->count; row++) {
        int32_t *blocks = (int32_t *)table_cell(&table, row, 0);
        for (size_t i = 0; blocks && i < count; i++)
            blocks[i] = (int32_t)call->values[0][row * count + i];
    }
    TRY(table_show(&table, err));
    for (size_t row = 0; row < call->rows->count; row++)
        if (table_edit(&table, row, 0))
            TRY(follow_blocks(&table, row, call->values[0] + row * count, count, err));
    return GANDER_OK;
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
