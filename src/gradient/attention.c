/* The adjoints of attention and of its cache. The pattern is computed again, one head at a time.
 *
 * Latent attention is ordinary attention to the latent, between two maps for each head. Skipped
 * keys, position biases and unmasked attention occur only outside a decoder's own pass. */
#include "gradient/backward.h"

#include <math.h>

/* A run of floats within each cached entry. */
typedef struct Field {
    size_t start, size;
} Field;

typedef struct Head {
    const Cache *cache;
    size_t index;
    Field key, value;
    KeyRange keys;  /* All that some row of the chunk sees. */
    float *entries; /* For each of those. */
    /* For each row. */
    float *queries, *d_means;    /* As they meet the cache. */
    float *patterns, *d_scores;  /* Over `keys`. The scores are those before their scale. */
    float *to_latent, *to_value; /* The head's maps, decoded. */
} Head;

static size_t n_keys(const Head *h)
{
    return h->keys.end - h->keys.first;
}

static Head lay_out_head(const Backward *b, const Op *op, KeyRange keys, Carver *carver)
{
    const AttentionOp *a = &op->attention;
    const Cache *cache = &b->plan.caches[a->cache];
    Head h = {cache, .key.size = cache->latent ? entry_floats(cache) : cache->key_size,
              .value.size = cache->latent ? cache->key_size : cache->value_size, .keys = keys};
    size_t column = b->tape.chunk * sizeof(float);
    h.entries = carve_out(carver, n_keys(&h), entry_floats(cache) * sizeof(float));
    h.queries = carve_out(carver, h.key.size, column);
    h.d_means = carve_out(carver, h.value.size, column);
    h.patterns = carve_out(carver, n_keys(&h), column);
    h.d_scores = carve_out(carver, n_keys(&h), column);
    if (cache->latent) {
        h.to_latent = carve_out(carver, a->to_latent->rows * a->to_latent->columns, sizeof(float));
        h.to_value = carve_out(carver, a->to_value->rows * a->to_value->columns, sizeof(float));
    }
    return h;
}

static bool is_chosen(const Backward *b, const AttentionOp *a, size_t row, size_t key)
{
    if (!a->chosen_blocks)
        return true;
    size_t block = key / a->block_size, low = 0, high = width_of(b, a->chosen_blocks);
    const float *chosen = forward_row(b, a->chosen_blocks, row);
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (chosen[middle] == (float)block)
            return true;
        if (chosen[middle] != NO_BLOCK && chosen[middle] < (float)block)
            low = middle + 1;
        else
            high = middle;
    }
    return block == (b->tape.spans->position + row + 1) / a->block_size;
}

/* Brings a row's query, and the gradient of its result, into the space of the cache. */
static void enter_cache_space(const Backward *b, const Op *op, const Head *h, size_t row)
{
    const AttentionOp *a = &op->attention;
    size_t q_size = width_of(b, a->queries) / a->heads, y_size = width_of(b, op->out[0]) / a->heads;
    const float *q = forward_row(b, a->queries, row) + h->index * q_size,
                *dy = gradient_row(b, op->out[0], row) + h->index * y_size;
    float *query = h->queries + row * h->key.size, *d_mean = h->d_means + row * h->value.size;
    if (!h->cache->latent) {
        memcpy(query, q, q_size * sizeof *q);
        memcpy(d_mean, dy, y_size * sizeof *dy);
        return;
    }
    size_t latent = h->cache->key_size, rotated = h->cache->value_size;
    apply(query, h->to_latent, q, latent, q_size);
    memcpy(query + latent, forward_row(b, a->rotated_queries, row) + h->index * rotated,
           rotated * sizeof *query);
    apply_transposed(b->kernels, d_mean, h->to_value, dy, y_size, latent);
}

static void leave_cache_space(const Backward *b, const Op *op, const Head *h, size_t row,
                              const float *d_query)
{
    const AttentionOp *a = &op->attention;
    size_t size = width_of(b, a->queries) / a->heads;
    float *dq = gradient_row(b, a->queries, row) + h->index * size;
    if (!h->cache->latent) {
        b->kernels->add(dq, dq, d_query, size);
        return;
    }
    size_t latent = h->cache->key_size, rotated = h->cache->value_size;
    b->kernels->add_rows(dq, (Plain){h->to_latent, latent, size, size}, d_query, 1);
    float *d_rotated = gradient_row(b, a->rotated_queries, row) + h->index * rotated;
    b->kernels->add(d_rotated, d_rotated, d_query + latent, rotated);
}

static Plain entries_in(const Head *h, KeyRange keys, Field field)
{
    size_t stride = entry_floats(h->cache);
    return (Plain){h->entries + (keys.first - h->keys.first) * stride + field.start,
                   keys.end - keys.first, field.size, stride};
}

static void report(const Backward *b, const Op *op, size_t which, const Head *h, size_t row,
                   const float *gradients)
{
    float *cell = inner_cell(b, op, which, row, h->index);
    if (cell)
        memcpy(cell + h->keys.first, gradients, n_keys(h) * sizeof *cell);
}

/* With p the pattern: dp = d_mean . value, d_score = p (dp - p . dp), and d_query sums the keys by
 * their d_score. Keys that the row does not see have 0 in all of these. */
static void back_to_query(const Backward *b, const Op *op, const void *context, size_t row,
                          float *d_query)
{
    const Head *h = context;
    const AttentionOp *a = &op->attention;
    enter_cache_space(b, op, h, row);
    const float *query = h->queries + row * h->key.size, *d_mean = h->d_means + row * h->value.size;
    KeyRange view = keys_in_view(h->cache, a, b->tape.spans, b->tape.spans->position + row);
    size_t n = n_keys(h), skipped = view.first - h->keys.first;
    float *p = h->patterns + row * n, *d = h->d_scores + row * n, highest = -INFINITY, total = 0;
    b->kernels->dot_rows(p + skipped, entries_in(h, view, h->key), query, 0);
    b->kernels->dot_rows(d + skipped, entries_in(h, view, h->value), d_mean, 0);
    for (size_t i = 0, key = h->keys.first; i < n; i++, key++) {
        bool is_seen = key >= view.first && key < view.end && is_chosen(b, a, row, key);
        p[i] = is_seen ? a->scale * p[i] : -INFINITY;
        d[i] = is_seen ? d[i] : 0;
        highest = p[i] > highest ? p[i] : highest;
    }
    for (size_t i = 0; i < n; i++)
        total += p[i] = p[i] == -INFINITY ? 0 : expf(p[i] - highest);
    b->kernels->scale(p, p, total > 0 ? 1 / total : 0, n);
    report(b, op, ATTENTION_PATTERN, h, row, d);
    float mean = dot(p, d, n);
    for (size_t i = 0; i < n; i++)
        d[i] = p[i] * (d[i] - mean);
    report(b, op, ATTENTION_SCORES, h, row, d);
    b->kernels->scale(d, d, a->scale, n);
    memset(d_query, 0, h->key.size * sizeof *d_query);
    b->kernels->add_rows(d_query, entries_in(h, view, h->key), d + skipped, 1);
    leave_cache_space(b, op, h, row, d_query);
}

/* The first key that a new token wrote. The starting state's own keys get no gradient. */
static size_t first_new_key(const Backward *b, const Head *h)
{
    return max_size(h->keys.first, state_cached(b->tape.start));
}

static void back_to_entry(const Backward *b, const Op *op, const void *context, size_t task,
                          float *scratch)
{
    (void)scratch;
    const Head *h = context;
    size_t key = first_new_key(b, h) + task, token = key - state_cached(b->tape.start);
    float *d_entry = b->d_caches[op->attention.cache] + token * entry_floats(h->cache);
    size_t first = key - min_size(key, b->tape.spans->position), n_rows = chunk_rows(b) - first;
    size_t at = first * n_keys(h) + key - h->keys.first; /* Earlier rows do not see the key. */
    Plain queries = {h->queries + first * h->key.size, n_rows, h->key.size, h->key.size};
    Plain d_means = {h->d_means + first * h->value.size, n_rows, h->value.size, h->value.size};
    b->kernels->add_rows(d_entry + h->key.start, queries, h->d_scores + at, n_keys(h));
    b->kernels->add_rows(d_entry + h->value.start, d_means, h->patterns + at, n_keys(h));
}

static void read_entry(const Backward *b, const Op *op, const void *context, size_t task,
                       float *scratch)
{
    (void)scratch;
    const Head *h = context;
    tape_read_entry(&b->tape, op->attention.cache, h->keys.first + task,
                    h->entries + task * entry_floats(h->cache));
}

/* The host's backends cannot fail to read. */
static void read_map(const Backward *b, const Weight *stack, size_t head, float *rows)
{
    Weight matrix = weight_entry(stack, head);
    b->tape.device.backend->read_rows(&b->tape.device, &matrix, 0, matrix.rows, rows, NULL);
}

static void attend(const Backward *b, const Op *op)
{
    const AttentionOp *a = &op->attention;
    const Cache *cache = &b->plan.caches[a->cache];
    const Span *span = b->tape.spans;
    KeyRange keys = {keys_in_view(cache, a, span, span->position).first,
                     span->position + span->n_rows};
    Head h = lay_out_head(b, op, keys, &(Carver){(uint8_t *)b->shared});
    run_adjoint_tasks(b, op, n_keys(&h), read_entry, &h);
    for (; h.index < a->heads; h.index++) {
        size_t kv_head = h.index * cache->heads / a->heads;
        if (cache->latent) {
            read_map(b, a->to_latent, h.index, h.to_latent);
            read_map(b, a->to_value, h.index, h.to_value);
        } else {
            h.key.start = kv_head * cache->key_size;
            h.value.start = entry_key_floats(cache) + kv_head * cache->value_size;
        }
        run_adjoint_tasks(b, op, chunk_rows(b), back_to_query, &h);
        run_adjoint_tasks(b, op, keys.end - first_new_key(b, &h), back_to_entry, &h);
    }
}

static Scratch attention_scratch(const Backward *b, const Op *op)
{
    Carver carver = {0};
    KeyRange all = {0, state_cached(b->tape.start) + b->tape.n_tokens};
    size_t key_size = lay_out_head(b, op, all, &carver).key.size;
    return (Scratch){carver.size / sizeof(float), key_size};
}

/* By now every query that sees this row's entry has added to the entry's gradient. */
static void cache_write(const Backward *b, const Op *op, size_t row, float *scratch)
{
    (void)scratch;
    const float *d_entry =
        b->d_caches[op->cache_write.cache] +
        (b->tape.first_token + row) * entry_floats(&b->plan.caches[op->cache_write.cache]);
    FOR_EACH_INPUT (in, op) {
        float *dx = gradient_row(b, *in, row);
        b->kernels->add(dx, dx, d_entry, width_of(b, *in));
        d_entry += width_of(b, *in);
    }
}

const Adjoint attention_adjoint = {.whole = attend, attention_scratch, READS_ALL};
const Adjoint cache_write_adjoint = {cache_write};
