/* The adjoints of the ops that keep their last few rows: convolutions and token shifts.
 *
 * Such an op reads one series of rows: its window from before the chunk, and then the chunk's own.
 * The end of that series is the window that it leaves. A task takes some of the channels. */
#include "gradient/backward.h"

enum { CHANNELS = 256 };

typedef struct Series {
    size_t first, n; /* Its channels. */
    size_t kept;     /* The rows of the window. */
    float *gradients;
} Series;

static float *d_series(Series s, size_t row)
{
    return s.gradients + row * CHANNELS;
}

static float *d_window(const Backward *b, const Op *op, Series s, size_t row)
{
    return b->d_slot + op->slot.first + row * width_of(b, op->inputs[0]) + s.first;
}

/* The series' gradient starts as that of the window which the later chunks read. */
static Series begin_series(const Backward *b, const Op *op, size_t task, float *scratch)
{
    Series s = {task * CHANNELS, min_size(CHANNELS, width_of(b, op->inputs[0]) - task * CHANNELS),
                window_rows(&b->plan, op), scratch};
    memset(scratch, 0, chunk_rows(b) * CHANNELS * sizeof *scratch);
    for (size_t i = 0; i < s.kept; i++)
        memcpy(d_series(s, chunk_rows(b) + i), d_window(b, op, s, i), s.n * sizeof(float));
    return s;
}

static void end_series(const Backward *b, const Op *op, Series s)
{
    for (size_t i = 0; i < s.kept; i++)
        memcpy(d_window(b, op, s, i), d_series(s, i), s.n * sizeof(float));
    for (size_t row = 0; row < chunk_rows(b); row++) {
        float *dx = gradient_row(b, op->inputs[0], row) + s.first;
        b->kernels->add(dx, dx, d_series(s, s.kept + row), s.n);
    }
}

static const float *series_row(const Backward *b, const Op *op, Series s, size_t row)
{
    Value x = op->inputs[0];
    return s.first + (row < s.kept
                          ? tape_checkpoint(&b->tape) + op->slot.first + row * width_of(b, x)
                          : forward_row(b, x, row - s.kept));
}

static void convolve_channels(const Backward *b, const Op *op, const void *context, size_t task,
                              float *scratch)
{
    (void)context;
    const ConvolveOp *c = &op->convolve;
    Series s = begin_series(b, op, task, scratch);
    const float *taps = vector_floats(c->taps) + s.first;
    size_t width = c->taps->columns;
    for (size_t row = chunk_rows(b); row-- > 0;) {
        float sums[CHANNELS] = {0}, d_sums[CHANNELS];
        if (c->bias)
            memcpy(sums, vector_floats(c->bias) + s.first, s.n * sizeof *sums);
        for (size_t j = 0; j < c->taps->rows; j++)
            add_product(sums, taps + j * width, series_row(b, op, s, row + j * c->dilation), s.n);
        activation_slopes(b->kernels, d_sums, sums, c->activation, s.n);
        b->kernels->product(d_sums, d_sums, gradient_row(b, op->out[0], row) + s.first, s.n);
        for (size_t j = 0; j < c->taps->rows; j++)
            add_product(d_series(s, row + j * c->dilation), taps + j * width, d_sums, s.n);
    }
    end_series(b, op, s);
}

static void shift_channels(const Backward *b, const Op *op, const void *context, size_t task,
                           float *scratch)
{
    (void)context;
    Series s = begin_series(b, op, task, scratch);
    for (size_t row = chunk_rows(b); row-- > 0;) {
        float *d_previous = d_series(s, row), *dx = d_series(s, row + 1);
        FOR_EACH_RESULT (out, op) {
            const float *mix = vector_floats(op->shift_mix.mixes[out - op->out]);
            const float *dy = gradient_row(b, *out, row) + s.first;
            for (size_t i = 0; i < s.n; i++) {
                float share = mix ? mix[s.first + i] : 1;
                d_previous[i] += dy[i] * share;
                dx[i] += dy[i] * (1 - share);
            }
        }
    }
    end_series(b, op, s);
}

static void back_through_window(const Backward *b, const Op *op)
{
    run_adjoint_tasks(b, op, divide_up(width_of(b, op->inputs[0]), CHANNELS),
                      op->kind == OP_CONVOLVE ? convolve_channels : shift_channels, NULL);
}

static Scratch window_scratch(const Backward *b, const Op *op)
{
    return (Scratch){.each = (window_rows(&b->plan, op) + b->tape.chunk) * CHANNELS};
}

const Adjoint convolve_adjoint = {.whole = back_through_window, window_scratch, READS_ALL};
const Adjoint shift_mix_adjoint = {.whole = back_through_window, window_scratch};
