/* The definitions of RoPE, the cache and attention. */
#include "backend/ref/ref.h"

#include <math.h>
#include <string.h>

void ref_angles(const Call *c)
{
    const AnglesOp *op = &c->op->angles;
    size_t pairs = c->width / 2;
    for (size_t i = 0; i < pairs; i++) {
        double angle = (double)c->position * vector_floats(op->frequencies)[i];
        c->out[i] = (float)(op->amplitude * cos(angle));
        c->out[pairs + i] = (float)(op->amplitude * sin(angle));
    }
}

/* Dimensions beyond those that the angles cover pass unchanged. */
void ref_rope(const Call *c)
{
    const RopeOp *op = &c->op->rope;
    size_t size = c->width / op->heads, pairs = plan_width(c->program->base.plan, op->angles) / 2;
    const float *x = ref_value(c, op->x), *cosine = ref_value(c, op->angles),
                *sine = cosine + pairs;
    memcpy(c->out, x, c->width * sizeof(float));
    for (size_t start = 0; start < c->width; start += size) {
        for (size_t i = 0; i < pairs; i++) {
            double a = x[start + i], b = x[start + pairs + i];
            c->out[start + i] = (float)(a * cosine[i] - b * sine[i]);
            c->out[start + pairs + i] = (float)(b * cosine[i] + a * sine[i]);
        }
    }
}

static const float *entry_at(const Call *c, const Cache *cache, size_t position)
{
    const uint8_t *page = c->span->pages[position / PAGE_TOKENS];
    return (const float *)(page + ref_entry_offset(cache, position % PAGE_TOKENS));
}

void ref_cache_write(const Call *c)
{
    const Program *program = &c->program->base;
    const CacheWriteOp *op = &c->op->cache_write;
    ref_backend.write_entry(program->device, &program->plan->caches[op->cache],
                            c->span->pages[c->position / PAGE_TOKENS], c->position % PAGE_TOKENS,
                            ref_value(c, op->keys), ref_value(c, op->values));
}

/* A run of floats within each cached entry. */
typedef struct Field {
    size_t start, size;
} Field;

static double score(const Call *c, const double *query, const float *key, size_t size)
{
    double sum = 0;
    for (size_t i = 0; i < size; i++)
        sum += query[i] * key[i];
    return c->op->attention.scale * sum;
}

/* The mean of the values so far, weighted by the softmax of their keys' scores. */
static void weigh(const Call *c, const double *query, Field key, Field value, double *mean)
{
    const Cache *cache = &c->program->base.plan->caches[c->op->attention.cache];
    double highest = -INFINITY, total = 0;
    for (size_t t = 0; t <= c->position; t++)
        highest = fmax(highest, score(c, query, entry_at(c, cache, t) + key.start, key.size));
    memset(mean, 0, value.size * sizeof *mean);
    for (size_t t = 0; t <= c->position; t++) {
        const float *entry = entry_at(c, cache, t);
        double share = exp(score(c, query, entry + key.start, key.size) - highest);
        total += share;
        for (size_t i = 0; i < value.size; i++)
            mean[i] += share * entry[value.start + i];
    }
    for (size_t i = 0; i < value.size; i++)
        mean[i] /= total;
}

void ref_attend(const Call *c, size_t head)
{
    const Cache *cache = &c->program->base.plan->caches[c->op->attention.cache];
    size_t kv_head = head * cache->heads / c->op->attention.heads;
    Field key = {kv_head * cache->key_size, cache->key_size};
    Field value = {cache->heads * key.size + kv_head * cache->value_size, cache->value_size};
    double *query = c->program->sums, *mean = query + key.size;
    for (size_t i = 0; i < key.size; i++)
        query[i] = ref_value(c, c->op->attention.queries)[head * key.size + i];
    weigh(c, query, key, value, mean);
    for (size_t i = 0; i < value.size; i++)
        c->out[head * value.size + i] = (float)mean[i];
}

/* Both maps are linear, so they can move from every key and value to the query and the mean. The
 * expanded form gives the same numbers, and needs no definition of its own. */
void ref_attend_to_latent(const Call *c, size_t head)
{
    const AttentionOp *op = &c->op->attention;
    const Weight *to_latent = op->to_latent, *to_value = op->to_value;
    size_t latent = to_latent->rows, size = to_latent->columns;
    size_t rotated = c->program->base.plan->caches[op->cache].value_size;
    double *query = c->program->sums, *mean = query + latent + rotated;
    for (size_t i = 0; i < latent; i++)
        query[i] = ref_dot(ref_weight_row(c, to_latent, head, i),
                           ref_value(c, op->queries) + head * size, size);
    for (size_t i = 0; i < rotated; i++)
        query[latent + i] = ref_value(c, op->rotated_queries)[head * rotated + i];
    weigh(c, query, (Field){0, latent + rotated}, (Field){0, latent}, mean);
    for (size_t i = 0; i < to_value->rows; i++) {
        const float *row = ref_weight_row(c, to_value, head, i);
        double sum = 0;
        for (size_t j = 0; j < latent; j++)
            sum += row[j] * mean[j];
        c->out[head * to_value->rows + i] = (float)sum;
    }
}
