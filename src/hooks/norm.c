/* A norm's divisor, and its result before the gain. The tap has the result, and then the input. */
#include "hooks/table.h"

#include <math.h>

static float mean_of(const Op *op, const float *x, size_t width)
{
    double sum = 0;
    for (size_t i = 0; op->kind == OP_LAYER_NORM && i < width; i++)
        sum += x[i];
    return (float)(sum / (double)width);
}

static float scale_of(const Op *op, const float *x, size_t width)
{
    double squares = 0, mean = mean_of(op, x, width);
    for (size_t i = 0; i < width; i++)
        squares += (x[i] - mean) * (x[i] - mean);
    return (float)sqrt(squares / (double)width + op->norm.epsilon);
}

/* `given` is the divisor, if it is known. */
static void normalize(const Op *op, float *out, const float *x, const float *given, size_t width)
{
    float mean = mean_of(op, x, width), scale = given ? *given : scale_of(op, x, width);
    for (size_t i = 0; i < width; i++)
        out[i] = (x[i] - mean) / scale;
}

gander_status probe_norm(ProbeCall *call, gander_error *err)
{
    Table scales = table_create(call, NORM_SCALE), normalized = table_create(call, NORM_NORMALIZED);
    if (!call->values)
        return GANDER_OK;
    const Op *op = call->op;
    size_t width = plan_width(call->plan, op->norm.x), n_rows = call->rows->count;
    const float *x = call->values[1];
    float *cell;

    for (size_t row = 0; row < n_rows; row++)
        if ((cell = table_cell(&scales, row, 0)))
            *cell = scale_of(op, x + row * width, width);
    TRY(table_show(&scales, err));

    for (size_t row = 0; row < n_rows; row++)
        if ((cell = table_cell(&normalized, row, 0)))
            normalize(op, cell, x + row * width, table_cell(&scales, row, 0), width);
    TRY(table_show(&normalized, err));

    for (size_t row = 0; row < n_rows; row++) {
        float *y = call->values[0] + row * width, *scale = table_edit(&scales, row, 0);
        if (!(cell = table_edit(&normalized, row, 0)) && scale)
            normalize(op, cell = y, x + row * width, scale, width);
        if (cell)
            call->kernels->product(y, cell, op->norm.gain->data, width);
        if (cell && op->norm.bias)
            call->kernels->add(y, y, op->norm.bias->data, width);
    }
    return GANDER_OK;
}
