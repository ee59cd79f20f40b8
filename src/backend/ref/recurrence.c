/* The definitions of the recurrence, and of the ops that serve it. */
#include "backend/ref/ref.h"

#include <math.h>

void ref_convolve(const Call *c)
{
    const ConvolveOp *op = &c->op->convolve;
    const float *x = ref_value(c, op->x), *taps = op->taps->data, *bias = vector_floats(op->bias);
    size_t last = op->taps->rows - 1;
    float *window = c->span->slot + c->op->slot.first; /* [last][width], oldest first */
    for (size_t i = 0; i < c->width; i++) {
        double sum = (double)taps[last * c->width + i] * x[i];
        for (size_t j = 0; j < last; j++) {
            float *seen = &window[j * c->width + i];
            sum += (double)taps[j * c->width + i] * *seen;
            *seen = j + 1 < last ? seen[c->width] : x[i];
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

/* Every RecurrenceRule is S <- diag(decay) S - removal erase^T S + beta k v^T. */
void ref_recur(const RecurrenceOp *op, const RecurrenceRow *x, float *states, size_t head,
               double *sums)
{
    size_t keys = op->key_size, values = op->value_size;
    size_t at = head * op->key_heads / op->heads * keys;
    const float *r = x->r + at, *k = x->k + at, *v = x->v + head * values;
    float *state = states + head * keys * values;
    const float *erase = op->rule & RULE_ERASE_KEY ? x->erase_key + at : k;
    double *decay = sums, *removal = decay + keys;
    double beta = op->rule & RULE_ERASE_DELTA ? x->rate[head] : 1;
    for (size_t j = 0; j < keys; j++) {
        decay[j] = exp((double)x->log_decay[op->rule & RULE_DECAY_PER_HEAD ? head : at + j]);
        removal[j] = op->rule & RULE_ERASE_KEY     ? (double)erase[j] * x->rate[at + j]
                     : op->rule & RULE_ERASE_DELTA ? beta * decay[j] * k[j]
                                                   : 0;
    }
    for (size_t i = 0; i < values; i++) {
        double recalled = 0, y = 0;
        for (size_t j = 0; j < keys; j++)
            recalled += (double)state[j * values + i] * erase[j];
        for (size_t j = 0; j < keys; j++) {
            float *s = &state[j * values + i], before = *s;
            *s = (float)(before * decay[j] - removal[j] * recalled + beta * k[j] * v[i]);
            y += (double)(op->rule & RULE_READS_FIRST ? before : *s) * r[j];
        }
        x->out[head * values + i] = (float)y;
    }
}
