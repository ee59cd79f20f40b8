/* The definition of every op, and the backend that runs a plan by those definitions. */
#include "backend/ref/ref.h"

#include <math.h>
#include <string.h>

typedef struct RefProgram {
    Program base;
    float *weight_row; /* Room for the widest row, decoded. */
    double *sums;      /* Room for three of the widest value. */
} RefProgram;

static float *ref_row(const RefProgram *program, Value x, size_t row)
{
    return (float *)program_buffer(&program->base, x) + row * plan_width(program->base.plan, x);
}

/* A page of a cache holds each position's keys and then its values, as floats. */
static size_t ref_entry_offset(const Cache *cache, size_t index)
{
    return cache->offset + index * entry_floats(cache) * sizeof(float);
}

/* One row of one op. */
typedef struct Call {
    const RefProgram *program;
    const Op *op;
    size_t row, position;
    const Span *span;
    float *out; /* The first result, which has `width` numbers. */
    size_t width;
} Call;

/* This row of a value, or NULL for NO_VALUE. */
static float *value_row(const Call *c, Value x)
{
    return x ? ref_row(c->program, x, c->row) : NULL;
}

static double sigmoid(double x)
{
    return 1 / (1 + exp(-x));
}

double ref_activate(Activation activation, double x)
{
    switch (activation) {
    case ACT_SIGMOID:
        return sigmoid(x);
    case ACT_TANH:
        return tanh(x);
    case ACT_SILU:
        return x * sigmoid(x);
    case ACT_RELU_SQUARED:
        return x < 0 ? 0 : x * x;
    case ACT_RWKV7_DECAY:
        return -exp(-0.5) * sigmoid(x);
    case ACT_NEGATIVE_EXP:
        return -exp(x);
    case ACT_SOFTPLUS:
        return x > 40 ? x : log1p(exp(x));
    case ACT_RELU:
        return x < 0 ? 0 : x;
    case ACT_GELU:
        return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case ACT_GELU_ERF:
        return x / 2 * erfc(-x / sqrt(2));
    case ACT_SIGNED_SQRT:
        return x > 0 ? sqrt(fmax(x, 1e-6)) : x < 0 ? -sqrt(fmax(-x, 1e-6)) : x;
    default:
        return x;
    }
}

double ref_dot(const float *a, const float *b, size_t n)
{
    double sum = 0;
    for (size_t i = 0; i < n; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

/* The result lasts until the next call. */
static const float *decode_row(const Call *c, const Weight *stack, size_t entry, size_t row)
{
    size_t row_bytes = type_bytes(stack->type, stack->columns);
    Weight matrix = weight_entry(stack, entry);
    const uint8_t *stored = (uint8_t *)matrix.data + row * row_bytes;
    type_info(stack->type)->decode(c->program->weight_row, stored, stack->columns);
    apply_row_scales(&matrix, row, c->program->weight_row);
    return c->program->weight_row;
}

static void lookup(const Call *c)
{
    const Weight *table = c->op->lookup.table;
    for (size_t head = 0; head < c->width / table->columns; head++) {
        size_t row = lookup_row(c->program->base.batch, c->op, c->row, head);
        memcpy(c->out + head * table->columns,
               decode_row(c, table, row / table->rows, row % table->rows),
               table->columns * sizeof(float));
    }
}

/* Rounds to F32 wherever the separate ops would, so that folding them in changes nothing. */
static void matmul(const Call *c)
{
    const MatmulOp *op = &c->op->matmul;
    const float *x = value_row(c, op->x), *residual = value_row(c, op->residual);
    for (size_t i = 0; i < op->matrix->rows; i++) {
        float y = (float)ref_dot(decode_row(c, op->matrix, 0, i), x, op->matrix->columns);
        if (op->bias)
            y += vector_floats(op->bias)[i];
        y = (float)ref_activate(op->activation, y);
        c->out[i] = residual ? y + residual[i] : y;
    }
}

static void norm(const Call *c)
{
    const NormOp *op = &c->op->norm;
    size_t size = c->width / op->heads, n_gains = op->gain ? op->gain->columns : size;
    const float *x = value_row(c, op->x), *gain = vector_floats(op->gain),
                *bias = vector_floats(op->bias);
    for (size_t start = 0; start < c->width; start += size) {
        double mean = 0, variance = 0;
        for (size_t i = start; i < start + size && c->op->kind == OP_LAYER_NORM; i++)
            mean += x[i] / (double)size;
        for (size_t i = start; i < start + size; i++)
            variance += (x[i] - mean) * (x[i] - mean) / (double)size;
        double scale = sqrt(variance + op->epsilon);
        for (size_t i = start; i < start + size; i++)
            c->out[i] = (float)((x[i] - mean) / scale * (gain ? gain[i % n_gains] : 1) +
                                (bias ? bias[i % n_gains] : 0));
    }
}

static void lerp(float *out, const float *from, const float *to, const float *fraction, size_t n)
{
    for (size_t i = 0; i < n; i++)
        out[i] = (float)(from[i] + fraction[i] * ((double)to[i] - from[i]));
}

static void shift_mix(const Call *c)
{
    const ShiftMixOp *op = &c->op->shift_mix;
    float *x = value_row(c, op->x), *previous = c->span->slot + c->op->slot.first;
    for (size_t i = 0; i < MAX_OPERANDS && c->op->out[i]; i++) {
        float *out = value_row(c, c->op->out[i]);
        if (op->mixes[i])
            lerp(out, x, previous, op->mixes[i]->data, c->width);
        else
            memcpy(out, previous, c->width * sizeof *previous);
    }
    memcpy(previous, x, c->width * sizeof *previous);
}

static void tile_heads(const Call *c)
{
    const TileHeadsOp *op = &c->op->tile_heads;
    size_t size = c->width / op->heads;
    for (size_t i = 0; i < c->width; i++)
        c->out[tiled_head(i / size, op->heads, op->key_heads) * size + i % size] =
            value_row(c, op->x)[i];
}

static float sum_of(const float *x, size_t n, size_t stride)
{
    double sum = 0;
    for (size_t i = 0; i < n; i++)
        sum += x[i * stride];
    return (float)sum;
}

static float elementwise(const Call *c, size_t i)
{
    const Op *op = c->op;
    const Plan *plan = c->program->base.plan;
    switch (op->kind) {
    case OP_GATHER:
        return vector_floats(op->by_vector.vector)[(size_t)value_row(c, op->by_vector.x)[i]];
    case OP_TIMES:
        return value_row(c, op->times.x)[i] * op->times.factor;
    case OP_SCALE_HEADS: {
        size_t head = i * plan_width(plan, op->scale_heads.factors) / c->width;
        return value_row(c, op->scale_heads.x)[i] * value_row(c, op->scale_heads.factors)[head];
    }
    case OP_SLICE:
        return value_row(c, op->slice.x)[op->slice.first + i % op->slice.count];
    case OP_SUM_HEADS: {
        size_t size = plan_width(plan, op->sum.x) / op->sum.count;
        return sum_of(value_row(c, op->sum.x) + i * size, size, 1);
    }
    case OP_SUM_PARTS:
        return sum_of(value_row(c, op->sum.x) + i, op->sum.count, c->width);
    case OP_BIAS:
        return value_row(c, op->by_vector.x)[i] + vector_floats(op->by_vector.vector)[i];
    case OP_SCALE:
        return value_row(c, op->by_vector.x)[i] * vector_floats(op->by_vector.vector)[i];
    case OP_ACTIVATE:
        return (float)ref_activate(op->activate.activation, value_row(c, op->activate.x)[i]);
    case OP_ADD:
        return value_row(c, op->binary.a)[i] + value_row(c, op->binary.b)[i];
    default:
        return value_row(c, op->binary.a)[i] * value_row(c, op->binary.b)[i];
    }
}

/* ---- RoPE, the cache and attention ---- */

static void ref_write_entry(const Device *device, const Cache *cache, uint8_t *page, size_t index,
                            const float *keys, const float *values)
{
    (void)device;
    float *entry = (float *)(page + ref_entry_offset(cache, index));
    memcpy(entry, keys, cache->heads * cache->key_size * sizeof *entry);
    if (cache->value_size)
        memcpy(entry + cache->heads * cache->key_size, values,
               cache->heads * cache->value_size * sizeof *entry);
}

static void angles(const Call *c)
{
    const AnglesOp *op = &c->op->angles;
    size_t pairs = c->width / 2;
    for (size_t i = 0; i < pairs; i++) {
        double position = rope_position(op, c->span, c->position, axis_of_pair(&op->sections, i));
        double angle = position * vector_floats(op->frequencies)[i];
        c->out[i] = (float)(op->amplitude * cos(angle));
        c->out[pairs + i] = (float)(op->amplitude * sin(angle));
    }
}

/* Dimensions beyond those that the angles cover pass unchanged. */
static void rope(const Call *c)
{
    const RopeOp *op = &c->op->rope;
    size_t size = c->width / op->heads, pairs = plan_width(c->program->base.plan, op->angles) / 2;
    const float *x = value_row(c, op->x), *cosine = value_row(c, op->angles),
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
    const uint8_t *page = span_page(c->program->base.plan, cache, c->span, position);
    return (const float *)(page + ref_entry_offset(cache, entry_index(cache, position)));
}

static void cache_write(const Call *c)
{
    const Program *program = &c->program->base;
    const CacheWriteOp *op = &c->op->cache_write;
    const Cache *cache = &program->plan->caches[op->cache];
    if (!writes_entry(cache, c->position))
        return;
    uint8_t *page = span_page(program->plan, cache, c->span, c->position);
    ref_write_entry(program->device, cache, page, entry_index(cache, c->position),
                    value_row(c, op->keys), value_row(c, op->values));
}

/* The best blocks so far stay in rising order, and a better one pushes out the worst of them. */
static void choose_blocks(const Call *c)
{
    const ChooseBlocksOp *op = &c->op->choose_blocks;
    const Cache *cache = &c->program->base.plan->caches[op->cache];
    double *scores = c->program->sums;
    size_t n = 0, size = cache->key_size;
    for (size_t block = 0; block < blocks_up_to(cache, c->position); block++) {
        const float *key = entry_at(c, cache, last_of_block(cache, block));
        double sum = 0;
        for (size_t head = 0; head < op->heads; head++)
            sum += fmax(ref_dot(value_row(c, op->queries) + head * size, key, size), 0);
        if (n == c->width) {
            size_t worst = 0;
            for (size_t i = 1; i < n; i++)
                worst = scores[i] <= scores[worst] ? i : worst;
            if (sum <= scores[worst])
                continue;
            n--;
            memmove(scores + worst, scores + worst + 1, (n - worst) * sizeof *scores);
            memmove(c->out + worst, c->out + worst + 1, (n - worst) * sizeof *c->out);
        }
        scores[n] = sum;
        c->out[n++] = (float)block;
    }
    while (n < c->width)
        c->out[n++] = NO_BLOCK;
}

/* A run of floats within each cached entry. */
typedef struct Field {
    size_t start, size;
} Field;

static bool is_chosen(const Call *c, size_t position)
{
    const AttentionOp *op = &c->op->attention;
    if (!op->chosen_blocks)
        return true;
    if (position < op->skipped_keys)
        return false;
    size_t block = (position - op->skipped_keys) / op->block_size;
    for (size_t i = 0; i < plan_width(c->program->base.plan, op->chosen_blocks); i++)
        if (value_row(c, op->chosen_blocks)[i] == (float)block)
            return true;
    return block == (c->position + 1 - op->skipped_keys) / op->block_size;
}

static double score(const Call *c, size_t head, const double *query, const float *key, size_t size,
                    size_t position)
{
    const AttentionOp *op = &c->op->attention;
    double sum = 0;
    for (size_t i = 0; i < size; i++)
        sum += query[i] * key[i];
    double bias = op->position_bias ? position_bias(op, head, c->position, position) : 0;
    return position < op->skipped_keys ? SKIPPED_SCORE : op->scale * sum + bias;
}

/* The mean of the values that the query sees, weighted by the softmax of their keys' scores. */
static void weighted_mean(const Call *c, size_t head, const double *query, Field key, Field value,
                          double *mean)
{
    const Cache *cache = &c->program->base.plan->caches[c->op->attention.cache];
    KeyRange keys = keys_in_view(cache, &c->op->attention, c->span, c->position);
    double highest = -INFINITY, total = 0;
    for (size_t t = keys.first; t < keys.end; t++)
        if (is_chosen(c, t))
            highest = fmax(highest,
                           score(c, head, query, entry_at(c, cache, t) + key.start, key.size, t));
    memset(mean, 0, value.size * sizeof *mean);
    for (size_t t = keys.first; t < keys.end; t++) {
        if (!is_chosen(c, t))
            continue;
        const float *entry = entry_at(c, cache, t);
        double share = exp(score(c, head, query, entry + key.start, key.size, t) - highest);
        total += share;
        for (size_t i = 0; i < value.size; i++)
            mean[i] += share * entry[value.start + i];
    }
    for (size_t i = 0; total != 0 && i < value.size; i++)
        mean[i] /= total;
}

static void attend(const Call *c, size_t head)
{
    const Cache *cache = &c->program->base.plan->caches[c->op->attention.cache];
    size_t kv_head = head * cache->heads / c->op->attention.heads;
    Field key = {kv_head * cache->key_size, cache->key_size};
    Field value = {cache->heads * key.size + kv_head * cache->value_size, cache->value_size};
    double *query = c->program->sums, *mean = query + key.size;
    for (size_t i = 0; i < key.size; i++)
        query[i] = value_row(c, c->op->attention.queries)[head * key.size + i];
    weighted_mean(c, head, query, key, value, mean);
    for (size_t i = 0; i < value.size; i++)
        c->out[head * value.size + i] = (float)mean[i];
}

/* Both maps are linear, so they can move from every key and value to the query and the mean. The
 * expanded form gives the same numbers, and needs no definition of its own. */
static void attend_to_latent(const Call *c, size_t head)
{
    const AttentionOp *op = &c->op->attention;
    const Weight *to_latent = op->to_latent, *to_value = op->to_value;
    size_t latent = to_latent->rows, size = to_latent->columns;
    size_t rotated = c->program->base.plan->caches[op->cache].value_size;
    double *query = c->program->sums, *mean = query + latent + rotated;
    for (size_t i = 0; i < latent; i++)
        query[i] = ref_dot(decode_row(c, to_latent, head, i),
                           value_row(c, op->queries) + head * size, size);
    for (size_t i = 0; i < rotated; i++)
        query[latent + i] = value_row(c, op->rotated_queries)[head * rotated + i];
    weighted_mean(c, head, query, (Field){0, latent + rotated}, (Field){0, latent}, mean);
    for (size_t i = 0; i < to_value->rows; i++) {
        const float *row = decode_row(c, to_value, head, i);
        double sum = 0;
        for (size_t j = 0; j < latent; j++)
            sum += row[j] * mean[j];
        c->out[head * to_value->rows + i] = (float)sum;
    }
}

/* ---- The recurrence, and the ops that serve it ---- */

static void convolve(const Call *c)
{
    const ConvolveOp *op = &c->op->convolve;
    const float *x = value_row(c, op->x), *taps = op->taps->data, *bias = vector_floats(op->bias);
    size_t last = op->taps->rows - 1, kept = last * op->dilation;
    float *window = c->span->slot + c->op->slot.first; /* [kept][width], oldest first */
    for (size_t i = 0; i < c->width; i++) {
        double sum = (double)taps[last * c->width + i] * x[i];
        for (size_t j = 0; j < kept; j++) {
            float *seen = &window[j * c->width + i];
            if (j % op->dilation == 0)
                sum += (double)taps[j / op->dilation * c->width + i] * *seen;
            *seen = j + 1 < kept ? seen[c->width] : x[i];
        }
        c->out[i] = (float)ref_activate(op->activation, bias ? sum + bias[i] : sum);
    }
}

void ref_rwkv7_keys(float *write_key, float *erase_key, const float *k, const float *rate,
                    const float *k_k, const float *k_a, size_t n)
{
    double squares = 0;
    for (size_t i = 0; i < n; i++)
        squares += pow((double)k[i] * k_k[i], 2);
    for (size_t i = 0; i < n; i++) {
        write_key[i] = (float)(k[i] * (1 + (rate[i] - 1.0) * k_a[i]));
        erase_key[i] = (float)((double)k[i] * k_k[i] / fmax(sqrt(squares), 1e-12));
    }
}

void ref_wkv_bonus(float *out, const float *r, const float *k, const float *v, const float *bonus,
                   size_t n)
{
    double sum = 0;
    for (size_t i = 0; i < n; i++)
        sum += (double)r[i] * k[i] * bonus[i];
    for (size_t i = 0; i < n; i++)
        out[i] = (float)(sum * v[i]);
}

/* Every RecurrenceRule is S <- diag(decay) S - removal erase^T S + beta k v^T. The delta rule
 * erases from the decayed state, so its `erase` is decay k. */
void ref_recur(const RecurrenceOp *op, const RecurrenceRow *x, float *states, size_t head,
               double *sums)
{
    size_t keys = op->key_size, values = op->value_size;
    size_t at = head * op->key_heads / op->heads * keys;
    const float *r = x->r + at, *k = x->k + at, *v = x->v + head * values;
    float *state = states + head * keys * values;
    const float *erase = op->rule & RULE_ERASE_KEY ? x->erase_key + at : k;
    double *decay = sums, *removal = decay + keys;
    double beta = op->rule & (RULE_ERASE_DELTA | RULE_WRITE_RATE) ? x->rate[head] : 1;
    for (size_t j = 0; j < keys; j++) {
        decay[j] = exp((double)x->log_decay[op->rule & RULE_DECAY_PER_HEAD ? head : at + j]);
        removal[j] = op->rule & RULE_ERASE_KEY     ? (double)erase[j] * x->rate[at + j]
                     : op->rule & RULE_ERASE_DELTA ? beta * k[j]
                                                   : 0;
    }
    for (size_t i = 0; i < values; i++) {
        double recalled = 0, y = 0;
        for (size_t j = 0; j < keys; j++)
            recalled += (double)state[j * values + i] * erase[j] *
                        (op->rule & RULE_ERASE_DELTA ? decay[j] : 1);
        for (size_t j = 0; j < keys; j++) {
            float *s = &state[j * values + i], before = *s;
            *s = (float)(before * decay[j] - removal[j] * recalled + beta * k[j] * v[i]);
            y += (double)(op->rule & RULE_READS_FIRST ? before : *s) * r[j];
        }
        x->out[head * values + i] = (float)y;
    }
}

static void rwkv7_keys(const Call *c)
{
    const Rwkv7KeysOp *op = &c->op->rwkv7_keys;
    for (size_t at = 0, size = c->width / op->heads; at < c->width; at += size)
        ref_rwkv7_keys(c->out + at, value_row(c, c->op->out[OUT_ERASE_KEY]) + at,
                       value_row(c, op->k) + at, value_row(c, op->rate) + at,
                       vector_floats(op->k_k) + at, vector_floats(op->k_a) + at, size);
}

static void wkv_bonus(const Call *c)
{
    const WkvBonusOp *op = &c->op->wkv_bonus;
    for (size_t at = 0, size = c->width / op->heads; at < c->width; at += size)
        ref_wkv_bonus(c->out + at, value_row(c, op->r) + at, value_row(c, op->k) + at,
                      value_row(c, op->v) + at, vector_floats(op->bonus) + at, size);
}

static void recur(const Call *c)
{
    const RecurrenceOp *op = &c->op->recurrence;
    const RefProgram *p = c->program;
    /* An operand that the rule does not use has no width, and is never read. */
    RecurrenceRow x = {ref_row(p, op->r, c->row),
                       ref_row(p, op->log_decay, c->row),
                       ref_row(p, op->k, c->row),
                       ref_row(p, op->v, c->row),
                       ref_row(p, op->rate, c->row),
                       ref_row(p, op->erase_key, c->row),
                       c->out};
    for (size_t head = 0; head < op->heads; head++)
        ref_recur(op, &x, c->span->slot + c->op->slot.first, head, c->program->sums);
}

/* ---- Routing and experts ---- */

/* How many of `n` values come before value i: those that are greater, or equal and earlier. */
static size_t rank_of(const double *values, size_t n, size_t i)
{
    size_t rank = 0;
    for (size_t j = 0; j < n; j++)
        rank += values[j] > values[i] || (values[j] == values[i] && j < i);
    return rank;
}

/* A group's merit is the sum of its `counted` best scores. */
static void drop_worse_groups(const Routing *routing, size_t counted, double *ranked,
                              size_t n_experts, double *merits)
{
    size_t size = n_experts / routing->groups;
    for (size_t group = 0; group < routing->groups; group++) {
        const double *members = ranked + group * size;
        merits[group] = 0;
        for (size_t i = 0; i < size; i++)
            merits[group] += rank_of(members, size, i) < counted ? members[i] : 0;
    }
    for (size_t group = 0; group < routing->groups; group++)
        if (rank_of(merits, routing->groups, group) >= routing->chosen_groups)
            for (size_t i = 0; i < size; i++)
                ranked[group * size + i] = -INFINITY;
}

void ref_route(const Routing *routing, const float *logits, const float *bias, size_t n_experts,
               float *chosen, float *shares, double *sums)
{
    double *scores = sums, *ranked = scores + n_experts, total = 1e-20;
    for (size_t e = 0; e < n_experts; e++) {
        double odds = 0;
        for (size_t other = 0; other < n_experts; other++)
            odds += exp((double)logits[other] - logits[e]);
        scores[e] = routing->sigmoid ? ref_activate(ACT_SIGMOID, logits[e]) : 1 / odds;
        ranked[e] = fmax(scores[e] + (bias ? bias[e] : 0), -1e30); /* No NaN. */
    }
    drop_worse_groups(routing, bias ? 2 : 1, ranked, n_experts, ranked + n_experts);
    for (size_t e = 0; e < n_experts; e++) {
        size_t rank = rank_of(ranked, n_experts, e);
        if (rank < routing->chosen) {
            chosen[rank] = (float)e;
            total += scores[e];
        }
    }
    for (size_t i = 0; i < routing->chosen; i++)
        shares[i] =
            (float)(routing->scale * scores[(size_t)chosen[i]] / (routing->normalize ? total : 1));
}

static void experts(const Call *c)
{
    const MatmulOp *op = &c->op->matmul;
    const Weight *stack = op->matrix;
    bool shared_input = plan_width(c->program->base.plan, op->x) == stack->columns;
    for (size_t i = 0; i < c->width; i++) {
        size_t part = i / stack->rows;
        const float *row =
            decode_row(c, stack, (size_t)value_row(c, op->chosen)[part], i % stack->rows);
        const float *x = value_row(c, op->x) + (shared_input ? 0 : part * stack->columns);
        c->out[i] = (float)ref_activate(op->activation, (float)ref_dot(row, x, stack->columns));
    }
}

static void combine(const Call *c)
{
    const CombineOp *op = &c->op->combine;
    const float *parts = value_row(c, op->parts), *shares = value_row(c, op->shares);
    size_t n_parts = plan_width(c->program->base.plan, op->shares);
    for (size_t i = 0; i < c->width; i++) {
        double sum = 0;
        for (size_t part = 0; part < n_parts; part++)
            sum += (double)shares[part] * parts[part * c->width + i];
        c->out[i] = (float)sum;
    }
}

/* Computes one row of an op. Rows come in order. */
static void ref_compute(const RefProgram *program, const Op *op, size_t row)
{
    const Batch *batch = program->base.batch;
    const Rows *rows = &batch->rows[op->rows];
    Call c = {program, op, row, position_of(rows, row), span_of(rows, row)};
    c.out = ref_row(program, op->out[0], row);
    c.width = plan_width(program->base.plan, op->out[0]);
    switch (op->kind) {
    case OP_EMBED:
        memcpy(c.out,
               given_embedding(batch, row)
                   ? given_embedding(batch, row)
                   : decode_row(&c, op->embed.table, 0, (size_t)batch->tokens[row]),
               c.width * sizeof(float));
        break;
    case OP_LOOKUP:
        lookup(&c);
        break;
    case OP_RMS_NORM:
    case OP_LAYER_NORM:
        norm(&c);
        break;
    case OP_SHIFT_MIX:
        shift_mix(&c);
        break;
    case OP_MATMUL:
        matmul(&c);
        break;
    case OP_LERP:
        lerp(c.out, value_row(&c, op->lerp.from), value_row(&c, op->lerp.to),
             value_row(&c, op->lerp.fraction), c.width);
        break;
    case OP_TILE_HEADS:
        tile_heads(&c);
        break;
    case OP_ANGLES:
        angles(&c);
        break;
    case OP_ROPE:
        rope(&c);
        break;
    case OP_CACHE_WRITE:
        cache_write(&c);
        break;
    case OP_CHOOSE_BLOCKS:
        choose_blocks(&c);
        break;
    case OP_ATTENTION:
    case OP_LATENT_ATTENTION:
        for (size_t head = 0; head < op->attention.heads; head++)
            (op->kind == OP_ATTENTION ? attend : attend_to_latent)(&c, head);
        break;
    case OP_CONVOLVE:
        convolve(&c);
        break;
    case OP_RWKV7_KEYS:
        rwkv7_keys(&c);
        break;
    case OP_WKV_BONUS:
        wkv_bonus(&c);
        break;
    case OP_RECURRENCE:
        recur(&c);
        break;
    case OP_ROUTE:
        ref_route(&op->route.routing, value_row(&c, op->route.logits),
                  vector_floats(op->route.bias), plan_width(program->base.plan, op->route.logits),
                  c.out, value_row(&c, op->out[OUT_SHARES]), program->sums);
        break;
    case OP_EXPERTS:
        experts(&c);
        break;
    case OP_COMBINE:
        combine(&c);
        break;
    case OP_SCALE:
    case OP_BIAS:
    case OP_ACTIVATE:
    case OP_ADD:
    case OP_MULTIPLY:
    case OP_GATHER:
    case OP_TIMES:
    case OP_SCALE_HEADS:
    case OP_SLICE:
    case OP_SUM_HEADS:
    case OP_SUM_PARTS:
        for (size_t i = 0; i < c.width; i++)
            c.out[i] = elementwise(&c, i);
        break;
    case OP_SELECT:
        memcpy(c.out, ref_row(program, op->select.x, source_of_wanted(batch, row)),
               c.width * sizeof(float));
        break;
    case OP_TAP:
        break; /* It takes all rows at once. */
    }
}

/* ---- The backend ---- */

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
static void replay_recurrence(const Replay *replay, const Op *op, void *scratch)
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
    journal_replay(replay, replay_recurrence, scratch);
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
