/* The weights at a model's ends, and a pass through the last of them alone. */
#include "gander/weights.h"
#include "models/blocks/decoder.h"
#include "plan/passes.h"
#include "runtime/runner.h"

#include <string.h>

enum { MOST_ROWS = 64 };

static gander_status find_weight(const gander_model *model, const char *name, const Weight **weight,
                                 gander_tensor *out, gander_error *err)
{
    const Network *n = &model->network;
    const char *const names[] = {"embed.weight", "unembed.weight", "ln_final.weight",
                                 "ln_final.bias"};
    const Weight *const weights[] = {n->embedding, n->head, n->final_norm.gain, n->final_norm.bias};
    for (size_t i = 0; name && i < COUNT_OF(names); i++) {
        if (!weights[i] || strcmp(name, names[i]) != 0)
            continue;
        const Weight *w = *weight = weights[i];
        *out = w->is_vector ? (gander_tensor){names[i], GANDER_F32, 1, {w->columns}}
                            : (gander_tensor){names[i], GANDER_F32, 2, {w->rows, w->columns}};
        return GANDER_OK;
    }
    return FAIL(
        err, GANDER_ERROR_NOT_FOUND,
        "no weight \"%s\": choose embed.weight, unembed.weight, ln_final.weight, or after a "
        "layer norm ln_final.bias",
        name ? name : "");
}

gander_status gander_weight_describe(const gander_model *model, const char *name,
                                     gander_tensor *out, gander_error *err)
{
    const Weight *weight;
    return find_weight(model, name, &weight, out, err);
}

gander_status gander_weight_read(const gander_model *model, const char *name, size_t first_row,
                                 size_t n_rows, float *values, gander_error *err)
{
    const Weight *weight;
    gander_tensor shape;
    TRY(find_weight(model, name, &weight, &shape, err));
    if (!model->weights)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "this model was loaded with describe_only");
    if (first_row > weight->rows || n_rows > weight->rows - first_row)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "%s has %zu rows, so not %zu from row %zu on", name,
                    weight->rows, n_rows, first_row);
    if (n_rows == 0)
        return GANDER_OK;
    if (weight->is_vector) {
        memcpy(values, weight->data, weight->columns * sizeof *values);
        return GANDER_OK;
    }
    Weight matrix = weight_entry(weight, 0);
    TRY(model->device.backend->read_rows(&model->device, &matrix, first_row, n_rows, values, err));
    return gander_model_check_files(model, err);
}

typedef struct Residuals {
    const float *values;
    size_t count;
} Residuals;

static bool insert(void *context, const Op *tap, float *const values[MAX_OPERANDS])
{
    (void)tap;
    const Residuals *residuals = context;
    memcpy(values[0], residuals->values, residuals->count * sizeof(float));
    return true;
}

void lens_free(Lens *lens)
{
    program_free(lens->program);
    lens->program = NULL;
    plan_free(&lens->plan);
}

static gander_status compile(const gander_model *model, Lens *lens, gander_error *err)
{
    static const bool hooked = true;
    plan_begin(&lens->plan, &hooked);
    const Network *n = &model->network;
    Plan *p = &lens->plan;
    Value x = tap(p, "ln_final.hook_in", op_embed(p, n->embedding));
    p->logits = op_matmul(p, n->head, normalize(p, n->final_norm, n->epsilon, x));
    TRY(plan_optimize(&lens->plan, err));
    return model->device.backend->compile(&model->device, &lens->plan, &lens->program, err);
}

static gander_status pass(const gander_model *model, Program *program, const float *residuals,
                          size_t n_rows, float *logits, gander_error *err)
{
    static const int32_t tokens[MOST_ROWS];
    uint32_t span_of_row[MOST_ROWS] = {0};
    Span span = {.n_rows = n_rows};
    Rows rows = {&span, span_of_row, n_rows};
    Residuals given = {residuals, n_rows * model->info.width};
    Batch batch = {1, {rows, rows}, tokens, insert, &given};
    TRY(program_reserve(program, (size_t[ROW_SET_COUNT]){n_rows, n_rows}, err));
    program->batch = &batch;
    if (!model->device.backend->run(program))
        return FAIL(err, program->failure.status, "%s", program->failure.message);
    for (size_t i = 0, width = model->info.vocabulary; i < n_rows; i++)
        memcpy(logits + i * width, model->device.backend->logits(program, i),
               width * sizeof *logits);
    program->batch = NULL;
    return gander_model_check_files(model, err);
}

gander_status gander_unembed(gander_runner *runner, const float *residuals, size_t n_rows,
                             float *logits, gander_error *err)
{
    const gander_model *model = runner->model;
    if (runner->stepping)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "a hook cannot use its own runner; use another");
    gander_status status = runner->lens.program ? GANDER_OK : compile(model, &runner->lens, err);
    if (status != GANDER_OK)
        lens_free(&runner->lens);
    for (size_t row = 0; status == GANDER_OK && row < n_rows; row += MOST_ROWS)
        status =
            pass(model, runner->lens.program, residuals + row * model->info.width,
                 min_size(MOST_ROWS, n_rows - row), logits + row * model->info.vocabulary, err);
    return status;
}
