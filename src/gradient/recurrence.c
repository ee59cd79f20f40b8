/* The adjoint of a recurrence. Every rule of ref_recur() is
 *
 *     S' = diag(decay) S + k written^T + removal recalled^T,   where recalled = S^T erase.
 *
 * `written` is beta v. The delta rule has no `removal`, and writes beta (v - recalled) instead.
 *
 * Going back needs each token's state. A task has one head: it runs forward once to leave a
 * checkpoint every few tokens, and then computes the states of one stretch at a time again. */
#include "gradient/backward.h"

#include <math.h>

enum { STRETCH = 16 };

/* The order of Op.inputs. */
enum { IN_R, IN_LOG_DECAY, IN_K, IN_V, IN_RATE, IN_ERASE_KEY };

/* One head's operands for one token, and room to work. */
typedef struct Token {
    const float *r, *k, *v, *rate, *erase_key;
    float beta;
    float *decay, *erase, *removal, *d_decay, *d_erase, *d_removal; /* By key. */
    float *recalled, *written, *d_recalled, *d_written;             /* By value. */
} Token;

typedef struct Scanner {
    const Backward *b;
    const Op *op;
    size_t head, keys, values;
    bool erases;
    float *checkpoints, *states;
    Token token;
} Scanner;

/* How many numbers of an input belong to one head. */
static size_t head_size(const Backward *b, const Op *op, size_t input)
{
    const RecurrenceOp *r = &op->recurrence;
    bool is_number = (input == IN_LOG_DECAY && r->rule & RULE_DECAY_PER_HEAD) ||
                     (input == IN_RATE && !(r->rule & RULE_ERASE_KEY));
    return !width_of(b, op->inputs[input]) ? 0
           : is_number                     ? 1
           : input == IN_V                 ? r->value_size
                                           : r->key_size;
}

/* Where a head's numbers begin in a row of an input. */
static size_t head_start(const Backward *b, const Op *op, size_t input, size_t head)
{
    size_t size = head_size(b, op, input);
    return head * (width_of(b, op->inputs[input]) / size) / op->recurrence.heads * size;
}

static const float *operand(const Scanner *s, size_t input, size_t row)
{
    Value x = s->op->inputs[input];
    return x ? forward_row(s->b, x, row) + head_start(s->b, s->op, input, s->head) : NULL;
}

/* Heads that share an input run on different threads. So each writes its gradients to a place of
 * its own, and add_heads() sums those afterwards. */
static size_t own_offset(const Backward *b, const Op *op, size_t input)
{
    size_t offset = 0;
    for (size_t i = 0; i < input; i++)
        offset += head_size(b, op, i);
    return offset;
}

static float *own_gradient(const Backward *b, const Op *op, size_t input, size_t row, size_t head)
{
    return b->shared + (head * b->tape.chunk + row) * own_offset(b, op, MAX_OPERANDS) +
           own_offset(b, op, input);
}

static Scanner lay_out_scanner(const Backward *b, const Op *op, Carver *carver)
{
    const RecurrenceOp *r = &op->recurrence;
    Scanner s = {
        b, op, 0, r->key_size, r->value_size, r->rule & (RULE_ERASE_KEY | RULE_ERASE_DELTA)};
    size_t state_bytes = s.keys * s.values * sizeof(float);
    s.checkpoints = carve_out(carver, divide_up(b->tape.chunk, STRETCH), state_bytes);
    s.states = carve_out(carver, STRETCH + 1, state_bytes);
    Token *t = &s.token;
    float **rows[] = {&t->decay,     &t->erase,    &t->removal, &t->d_decay,    &t->d_erase,
                      &t->d_removal, &t->recalled, &t->written, &t->d_recalled, &t->d_written};
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        *rows[i] = carve_out(carver, max_size(s.keys, s.values), sizeof(float));
    return s;
}

static Plain as_matrix(const Scanner *s, const float *state)
{
    return (Plain){state, s->keys, s->values, s->values};
}

/* out = state^T x */
static void read_at(const Scanner *s, float *out, const float *state, const float *x)
{
    memset(out, 0, s->values * sizeof *out);
    s->b->kernels->add_rows(out, as_matrix(s, state), x, 1);
}

/* `state` is the one before the token. */
static void read_token(Scanner *s, size_t row, const float *state)
{
    RecurrenceRule rule = s->op->recurrence.rule;
    Token *t = &s->token;
    t->r = operand(s, IN_R, row);
    t->k = operand(s, IN_K, row);
    t->v = operand(s, IN_V, row);
    t->rate = operand(s, IN_RATE, row);
    t->erase_key = operand(s, IN_ERASE_KEY, row);
    t->beta = rule & (RULE_ERASE_DELTA | RULE_WRITE_RATE) ? *t->rate : 1;
    const float *log_decay = operand(s, IN_LOG_DECAY, row);
    for (size_t j = 0; j < s->keys; j++) {
        t->decay[j] = j && rule & RULE_DECAY_PER_HEAD ? t->decay[0] : expf(log_decay[j]);
        t->erase[j] = rule & RULE_ERASE_KEY ? t->erase_key[j] : t->decay[j] * t->k[j];
        t->removal[j] = rule & RULE_ERASE_KEY ? -t->erase_key[j] * t->rate[j] : 0;
    }
    if (s->erases)
        read_at(s, t->recalled, state, t->erase);
    for (size_t i = 0; i < s->values; i++)
        t->written[i] = t->beta * (rule & RULE_ERASE_DELTA ? t->v[i] - t->recalled[i] : t->v[i]);
}

/* `after` may be `before`. */
static void advance(Scanner *s, size_t row, const float *before, float *after)
{
    const Token *t = &s->token;
    read_token(s, row, before);
    s->b->kernels->add_outer(after, as_matrix(s, before), t->decay, t->k, t->written);
    if (s->op->recurrence.rule & RULE_ERASE_KEY)
        s->b->kernels->add_outer(after, as_matrix(s, after), NULL, t->removal, t->recalled);
}

/* y = S^T r */
static void back_through_read(const Scanner *s, size_t row, const float *state, float *d_state)
{
    const Backward *b = s->b;
    const float *dy = gradient_row(b, s->op->out[0], row) + s->head * s->values;
    b->kernels->dot_rows(own_gradient(b, s->op, IN_R, row, s->head), as_matrix(s, state), dy, 0);
    b->kernels->add_outer(d_state, as_matrix(s, d_state), NULL, s->token.r, dy);
    float *cell = inner_cell(b, s->op, SCAN_READ_STATE, row, s->head);
    if (cell)
        outer(b->kernels, cell, s->token.r, dy, s->keys, s->values);
}

/* Gives the gradients of v, of beta, and of k as the key that is written at. */
static void back_through_write(const Scanner *s, size_t row, const float *d_state,
                               float *const d[MAX_OPERANDS])
{
    const Token *t = &s->token;
    RecurrenceRule rule = s->op->recurrence.rule;
    read_at(s, t->d_written, d_state, t->k);
    float *cell = inner_cell(s->b, s->op, SCAN_DELTA, row, s->head);
    if (cell)
        memcpy(cell, t->d_written, s->values * sizeof *cell);
    s->b->kernels->dot_rows(d[IN_K], as_matrix(s, d_state), t->written, 0);
    s->b->kernels->scale(d[IN_V], t->d_written, t->beta, s->values);
    if (rule & (RULE_ERASE_DELTA | RULE_WRITE_RATE))
        *d[IN_RATE] = dot(t->d_written, t->v, s->values) -
                      (s->erases ? dot(t->d_written, t->recalled, s->values) : 0);
}

/* Gives d_recalled, and passes it on to whatever the key that recalls is made of. */
static void back_through_erase(const Scanner *s, const float *state, const float *d_state,
                               float *const d[MAX_OPERANDS])
{
    const Kernels *kernels = s->b->kernels;
    const Token *t = &s->token;
    if (s->op->recurrence.rule & RULE_ERASE_DELTA) {
        kernels->scale(t->d_recalled, t->d_written, -t->beta, s->values);
        kernels->dot_rows(t->d_erase, as_matrix(s, state), t->d_recalled, 0);
        add_product(d[IN_K], t->d_erase, t->decay, s->keys);
        add_product(t->d_decay, t->d_erase, t->k, s->keys);
        return;
    }
    read_at(s, t->d_recalled, d_state, t->removal);
    kernels->dot_rows(t->d_erase, as_matrix(s, state), t->d_recalled, 0);
    kernels->dot_rows(t->d_removal, as_matrix(s, d_state), t->recalled, 0);
    for (size_t j = 0; j < s->keys; j++) {
        d[IN_ERASE_KEY][j] = t->d_erase[j] - t->d_removal[j] * t->rate[j];
        d[IN_RATE][j] = -t->d_removal[j] * t->erase_key[j];
    }
}

/* Turns the gradient of the state after the token into that of `state`, which is before it. */
static void back_through_update(const Scanner *s, size_t row, const float *state, float *d_state)
{
    const Kernels *kernels = s->b->kernels;
    const Token *t = &s->token;
    float *d[MAX_OPERANDS], *cell = inner_cell(s->b, s->op, SCAN_STATE, row, s->head);
    if (cell)
        memcpy(cell, d_state, s->keys * s->values * sizeof *cell);
    for (size_t input = 0; input < MAX_OPERANDS; input++)
        d[input] = own_gradient(s->b, s->op, input, row, s->head);

    kernels->dot_rows(t->d_decay, as_matrix(s, d_state), state, s->values);
    back_through_write(s, row, d_state, d);
    if (s->erases)
        back_through_erase(s, state, d_state, d);
    else
        memset(t->d_recalled, 0, s->values * sizeof(float));
    if (s->op->recurrence.rule & RULE_DECAY_PER_HEAD)
        *d[IN_LOG_DECAY] = dot(t->d_decay, t->decay, s->keys);
    else
        kernels->product(d[IN_LOG_DECAY], t->d_decay, t->decay, s->keys);
    kernels->add_outer(d_state, as_matrix(s, d_state), t->decay, t->erase, t->d_recalled);
}

static void back_through_stretch(Scanner *s, size_t first, size_t count, float *d_state)
{
    size_t size = s->keys * s->values;
    bool reads_first = s->op->recurrence.rule & RULE_READS_FIRST;
    memcpy(s->states, s->checkpoints + first / STRETCH * size, size * sizeof(float));
    for (size_t i = 0; i < count; i++)
        advance(s, first + i, s->states + i * size, s->states + (i + 1) * size);
    for (size_t i = count; i-- > 0;) {
        const float *before = s->states + i * size;
        read_token(s, first + i, before);
        if (!reads_first)
            back_through_read(s, first + i, before + size, d_state);
        back_through_update(s, first + i, before, d_state);
        if (reads_first)
            back_through_read(s, first + i, before, d_state);
    }
}

static void back_through_head(const Backward *b, const Op *op, const void *context, size_t head,
                              float *scratch)
{
    (void)context;
    Scanner s = lay_out_scanner(b, op, &(Carver){(uint8_t *)scratch});
    s.head = head;
    size_t size = s.keys * s.values, at = op->slot.first + head * size, n_rows = chunk_rows(b);
    size_t n_stretches = divide_up(n_rows, STRETCH);
    memcpy(s.checkpoints, tape_checkpoint(&b->tape) + at, size * sizeof(float));
    for (size_t row = 0; row < (n_stretches - 1) * STRETCH; row++) {
        float *next = s.checkpoints + (row / STRETCH + 1) * size;
        advance(&s, row, row % STRETCH ? next : next - size, next);
    }
    for (size_t i = n_stretches; i-- > 0;)
        back_through_stretch(&s, i * STRETCH, min_size(STRETCH, n_rows - i * STRETCH),
                             b->d_slot + at);
}

static void add_heads(const Backward *b, const Op *op, const void *context, size_t row,
                      float *scratch)
{
    (void)context, (void)scratch;
    FOR_EACH_INPUT (in, op) {
        size_t input = (size_t)(in - op->inputs);
        for (size_t head = 0; head < op->recurrence.heads; head++) {
            float *dx = gradient_row(b, *in, row) + head_start(b, op, input, head);
            b->kernels->add(dx, dx, own_gradient(b, op, input, row, head), head_size(b, op, input));
        }
    }
}

static void recur(const Backward *b, const Op *op)
{
    run_adjoint_tasks(b, op, op->recurrence.heads, back_through_head, NULL);
    run_adjoint_tasks(b, op, chunk_rows(b), add_heads, NULL);
}

static Scratch recurrence_scratch(const Backward *b, const Op *op)
{
    Carver carver = {0};
    lay_out_scanner(b, op, &carver);
    return (Scratch){op->recurrence.heads * b->tape.chunk * own_offset(b, op, MAX_OPERANDS),
                     carver.size / sizeof(float)};
}

const Adjoint recurrence_adjoint = {.whole = recur, recurrence_scratch, READS_ALL};
