/* The definitions of the recurrences, and of the ops that serve them. */
#include "backend/ref/ref.h"

#include <math.h>
#include <string.h>

void ref_convolve(const Call *c)
{
    size_t last = c->op->weight[0]->rows - 1;
    float *window = c->span->slot + c->op->slot; /* [last][width], oldest first */
    for (size_t i = 0; i < c->width; i++) {
        double sum = (double)c->vector[0][last * c->width + i] * c->in[0][i];
        for (size_t j = 0; j < last; j++) {
            float *seen = &window[j * c->width + i];
            sum += (double)c->vector[0][j * c->width + i] * *seen;
            *seen = j + 1 < last ? seen[c->width] : c->in[0][i];
        }
        c->out[0][i] =
            (float)ref_activate(c->op->activation, sum + (c->vector[1] ? c->vector[1][i] : 0));
    }
}

void ref_rwkv7_keys(const Call *c)
{
    size_t size = c->width / c->op->heads;
    const float *k = c->in[0], *a = c->in[1], *k_k = c->vector[0], *k_a = c->vector[1];
    for (size_t start = 0; start < c->width; start += size) {
        double squares = 0;
        for (size_t i = start; i < start + size; i++)
            squares += pow((double)k[i] * k_k[i], 2);
        for (size_t i = start; i < start + size; i++) {
            c->out[0][i] = (float)(k[i] * (1 + (a[i] - 1.0) * k_a[i]));
            c->out[1][i] = (float)((double)k[i] * k_k[i] / fmax(sqrt(squares), 1e-12));
        }
    }
}

/* With the state S as [key, value], and w = exp(log decay):
 *
 *     WKV-6        y = S^T r, and then S <- diag(w) S + k v^T
 *     WKV-7        S <- diag(w) S - (erase a) erase^T S + k v^T, and then y = S^T r
 *     delta rule   S <- w S - beta w k k^T S + beta k v^T, and then y = S^T r
 */
void ref_recur(const Call *c, size_t head)
{
    const Op *op = c->op;
    size_t keys = plan_width(c->program->base.plan, op->in[2]) / op->key_heads;
    size_t values = c->width / op->heads, at = head * op->key_heads / op->heads * keys;
    const float *r = c->in[0] + at, *k = c->in[2] + at, *v = c->in[3] + head * values;
    const float *erase = op->kind == OP_WKV7 ? c->in[5] + at : k;
    float *state = c->span->slot + op->slot + head * keys * values;
    double *decay = c->program->sums, *removal = decay + keys;
    double beta = op->kind == OP_DELTA_RULE ? c->in[4][head] : 1;
    for (size_t j = 0; j < keys; j++) {
        decay[j] = exp((double)c->in[1][op->kind == OP_DELTA_RULE ? head : at + j]);
        removal[j] = op->kind == OP_WKV6   ? 0
                     : op->kind == OP_WKV7 ? (double)erase[j] * c->in[4][at + j]
                                           : beta * decay[j] * k[j];
    }
    for (size_t i = 0; i < values; i++) {
        double recalled = 0, y = 0;
        for (size_t j = 0; j < keys; j++)
            recalled += (double)state[j * values + i] * erase[j];
        for (size_t j = 0; j < keys; j++) {
            float *s = &state[j * values + i], before = *s;
            *s = (float)(before * decay[j] - removal[j] * recalled + beta * k[j] * v[i]);
            y += (double)(op->kind == OP_WKV6 ? before : *s) * r[j];
        }
        c->out[0][head * values + i] = (float)y;
    }
}

void ref_wkv_bonus(const Call *c)
{
    size_t size = c->width / c->op->heads;
    for (size_t start = 0; start < c->width; start += size) {
        double sum = 0;
        for (size_t i = start; i < start + size; i++)
            sum += (double)c->in[0][i] * c->in[1][i] * c->vector[0][i];
        for (size_t i = start; i < start + size; i++)
            c->out[0][i] = (float)(sum * c->in[2][i]);
    }
}
