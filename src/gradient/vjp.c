/* The public face of gradients: checking what a caller asks for, and going through the chunks. */
#include "base/machine.h"
#include "base/text.h"
#include "gander/gradient.h"
#include "gradient/backward.h"

/* A chunk holds as many tokens as fit in CHUNK_BYTES, within these limits and the
 * model's own. Below the first, a pass
 * is bound by decoding the weights, and beyond the second it gains nothing. */
enum { FEWEST_TOKENS = 32, MOST_TOKENS = 256, MIB = 1 << 20, CHUNK_BYTES = 256 * MIB };

/* ---- What has a gradient ---- */

bool gander_point_has_gradient(const gander_point *point)
{
    const char *name = point->token.name;
    return point->token.element == GANDER_F32 && !pattern_matches("draft.*", name) &&
           (point->writable || pattern_matches("*.hook_result", name));
}

/* A hook point, or else one of the slot's tensors. */
typedef struct Subject {
    bool is_point;
    size_t index;
} Subject;

static gander_status find_subject(const gander_model *model, const char *name, Subject *out,
                                  gander_error *err)
{
    const Plan *plan = &model->plan;
    *out = (Subject){0};
    for (; name && out->index < trunk_slot_tensors(model); out->index++)
        if (strcmp(name, plan->slot_tensors[out->index].tensor.name) == 0)
            return GANDER_OK;
    if (name && pattern_matches("state.*", name))
        return FAIL(err, GANDER_ERROR_NOT_FOUND,
                    "this model has no \"%s\"; only a recurrent layer has a state", name);
    out->is_point = true;
    TRY(find_point(plan, name, &out->index, err));
    if (!gander_point_has_gradient(&plan->points[out->index]))
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "%s has no gradient; choose a point of the model's own pass whose numbers a "
                    "hook can edit",
                    name);
    return GANDER_OK;
}

static gander_tensor describe(const Plan *plan, Subject subject, size_t position, size_t n_tokens)
{
    if (!subject.is_point)
        return plan->slot_tensors[subject.index].tensor;
    const gander_point *point = &plan->points[subject.index];
    return point_tensor(point, n_tokens, point_heads(point), plus(position, n_tokens));
}

static gander_status check_model(const gander_model *model, gander_error *err)
{
    TRY(check_takes_tokens(model, err));
    if (has_encoder(model))
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "an encoder-decoder has no gradients; use a model that is only a decoder");
    if (model->device.backend != &cpu_backend && model->device.backend != &ref_backend)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "gradients are not computed on a GPU; load the model with the device cpu");
    return check_has_head(model, err);
}

gander_status gander_gradient_describe(const gander_model *model, const char *name, size_t position,
                                       size_t n_tokens, gander_tensor *out, gander_error *err)
{
    Subject subject;
    TRY(check_model(model, err));
    TRY(find_subject(model, name, &subject, err));
    *out = describe(&model->plan, subject, position, n_tokens);
    out->name = name;
    return GANDER_OK;
}

static size_t tensor_bytes(const gander_tensor *tensor)
{
    size_t bytes = sizeof(float);
    for (size_t i = 0; i < tensor->rank; i++)
        bytes = times(bytes, tensor->shape[i]);
    return bytes;
}

/* ---- One call ---- */

typedef struct Vjp {
    const gander_model *model;
    gander_vjp_options options;
    Subject *subjects; /* For each of `wrt`. */
    Backward backward;
    Carver memory;
} Vjp;

static gander_status check_input(const Vjp *v, gander_error *err)
{
    const gander_vjp_options *o = &v->options;
    if (!o->n_tokens || !o->n_wrt || !o->wrt)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "gradients need at least one token, and at least one tensor in wrt");
    if (o->n_added && !o->added)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "n_added is set, but added is NULL");
    if (!o->d_logits == !o->metric)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "gradients need either d_logits or a metric");
    gander_input input = {sizeof input, (gander_state *)o->state, o->tokens, o->n_tokens};
    if (o->state->model == v->model && o->n_tokens > state_room(o->state))
        return FAIL(err, GANDER_ERROR_CONTEXT,
                    "%zu tokens do not fit the context of %zu, and no gradient passes a context "
                    "shift; shorten the input, or load with a larger context",
                    plus(state_cached(o->state), o->n_tokens), v->model->info.context);
    return step_check_input(v->model, &input, err);
}

static gander_status read_tensor(const Vjp *v, const gander_tensor *given, Subject *subject,
                                 gander_error *err)
{
    const gander_vjp_options *o = &v->options;
    TRY(find_subject(v->model, given->name, subject, err));
    gander_tensor right = describe(&v->model->plan, *subject, o->state->position, o->n_tokens);
    if (!given->data || given->element != GANDER_F32 || given->rank != right.rank ||
        memcmp(given->shape, right.shape, right.rank * sizeof *right.shape) != 0)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "the tensor for %s has no data, or the wrong shape; get its shape from "
                    "gander_gradient_describe()",
                    given->name);
    return GANDER_OK;
}

static gander_status read_wrt(Vjp *v, bool *wanted_tensors, gander_error *err)
{
    for (size_t i = 0; i < v->options.n_wrt; i++) {
        Subject *subject = &v->subjects[i];
        TRY(read_tensor(v, &v->options.wrt[i], subject, err));
        if (subject->is_point)
            v->backward.wanted[subject->index] = v->options.wrt[i].data;
        else
            wanted_tensors[subject->index] = true;
    }
    return GANDER_OK;
}

static gander_status read_added(Vjp *v, gander_error *err)
{
    const float **added = v->backward.tape.added;
    for (size_t i = 0; i < v->options.n_added; i++) {
        const gander_tensor *given = &v->options.added[i];
        Subject subject;
        TRY(read_tensor(v, given, &subject, err));
        if (!subject.is_point || !v->model->plan.points[subject.index].writable)
            return FAIL(err, GANDER_ERROR_ARGUMENT,
                        "nothing can be added to %s; choose a point that a hook can edit",
                        given->name);
        if (added[subject.index])
            return FAIL(err, GANDER_ERROR_ARGUMENT, "two tensors are added to %s; give their sum",
                        given->name);
        added[subject.index] = given->data;
    }
    return GANDER_OK;
}

/* Chunks are about equal, since a short one costs nearly as much decoding as a long one. */
static size_t choose_chunk(const Vjp *v)
{
    const Backward *b = &v->backward;
    size_t n_tokens = v->options.n_tokens, most = v->model->info.chunk;
    size_t floats = b->row_floats + (v->options.metric ? v->model->info.vocabulary : 0);
    size_t fit = CHUNK_BYTES / (tape_row_bytes(&b->tape) + floats * sizeof(float));
    most = min_size(most, min_size(max_size(fit, FEWEST_TOKENS), MOST_TOKENS));
    return divide_up(n_tokens, divide_up(n_tokens, most));
}

static gander_status take_memory(Vjp *v, gander_error *err)
{
    Backward *b = &v->backward;
    b->tape.chunk = choose_chunk(v);
    backward_lay_out(b, &v->memory);
    size_t total = plus(v->memory.size, b->tape.chunk * tape_program_row_bytes(&b->tape));
    size_t usable = usable_memory();
    if (total > usable || !(v->memory.memory = pages_alloc(v->memory.size)))
        return FAIL(err, GANDER_ERROR_MEMORY,
                    "the gradients of %zu tokens would take %zu MiB, and %zu MiB are free; give "
                    "fewer tokens",
                    b->tape.n_tokens, total / MIB, usable / MIB);
    backward_lay_out(b, &(Carver){v->memory.memory});
    return tape_begin(&b->tape, v->options.tokens, err);
}

static gander_status prepare(Vjp *v, gander_error *err)
{
    Backward *b = &v->backward;
    const Plan *plan = &v->model->plan;
    TRY(check_input(v, err));
    b->tape.start = v->options.state;
    b->tape.n_tokens = v->options.n_tokens;
    b->tape.has_logits = v->options.metric != NULL;
    b->wanted = (float **)arena_alloc(&b->arena, plan->n_points, sizeof *b->wanted);
    b->tape.added = (const float **)arena_alloc(&b->arena, plan->n_points, sizeof *b->tape.added);
    v->subjects = arena_alloc(&b->arena, v->options.n_wrt, sizeof *v->subjects);
    bool *wanted_tensors = arena_alloc(&b->arena, plan->n_slot_tensors, sizeof *wanted_tensors);
    if (!b->wanted || !b->tape.added || !v->subjects || !wanted_tensors)
        return FAIL_MEMORY(err);
    TRY(read_wrt(v, wanted_tensors, err));
    TRY(read_added(v, err));
    TRY(backward_compile(b, wanted_tensors, err));
    return take_memory(v, err);
}

static gander_status ask_metric(const Vjp *v, gander_error *err)
{
    const Backward *b = &v->backward;
    const Tape *tape = &b->tape;
    size_t width = v->model->info.vocabulary;
    for (size_t row = chunk_rows(b); row-- > 0;) {
        float *d_logits = memset(b->d_logits + row * width, 0, width * sizeof(float));
        if (!v->options.metric(v->options.user, tape->first_token + row,
                               tape->device.backend->logits(tape->recorder.program, row), d_logits))
            return FAIL(err, GANDER_ERROR_CANCELLED, "the metric stopped the gradients");
    }
    return GANDER_OK;
}

/* All chunks but the last run forward twice, and all run backward once. Progress counts in tokens.
 */
static gander_status report(const Vjp *v, size_t passes_done, gander_error *err)
{
    size_t n_passes = 3 * tape_chunks(&v->backward.tape) - 1, n_tokens = v->options.n_tokens;
    return progress_report(&v->options.progress, "computing gradients",
                           passes_done * n_tokens / n_passes, n_tokens, err);
}

static gander_status run_chunks(Vjp *v, gander_error *err)
{
    const gander_vjp_options *o = &v->options;
    Backward *b = &v->backward;
    size_t n_chunks = tape_chunks(&b->tape), done = 0;
    for (size_t chunk = 0; chunk + 1 < n_chunks; chunk++) {
        TRY(report(v, done++, err));
        tape_advance(&b->tape, chunk);
    }
    for (size_t chunk = n_chunks; chunk-- > 0;) {
        TRY(report(v, done++, err));
        tape_record(&b->tape, chunk);
        if (o->metric)
            TRY(ask_metric(v, err));
        TRY(report(v, done++, err));
        backward_run(b, o->metric ? b->d_logits
                                  : o->d_logits + b->tape.first_token * v->model->info.vocabulary);
    }
    return report(v, done, err);
}

static gander_status compute(Vjp *v, gander_error *err)
{
    const gander_vjp_options *o = &v->options;
    const Backward *b = &v->backward;
    TRY(gander_model_check_files(v->model, err));
    TRY(prepare(v, err));
    for (size_t i = 0; i < o->n_wrt; i++) /* What does not reach the logits is never written. */
        memset(o->wrt[i].data, 0, tensor_bytes(&o->wrt[i]));
    TRY(run_chunks(v, err));
    for (size_t i = 0; i < o->n_wrt; i++) {
        size_t index = v->subjects[i].index;
        const float *found = v->subjects[i].is_point
                                 ? b->wanted[index]
                                 : b->d_slot + b->plan.slot_tensors[index].offset;
        if (found != o->wrt[i].data) /* It is a state's, or a point that was named twice. */
            memcpy(o->wrt[i].data, found, tensor_bytes(&o->wrt[i]));
    }
    return gander_model_check_files(v->model, err); /* The weights may have changed meanwhile. */
}

gander_status gander_vjp(const gander_model *model, const gander_vjp_options *options,
                         gander_error *err)
{
    Vjp v = {model};
    TRY(options_read(&v.options, sizeof v.options, options, err));
    TRY(check_model(model, err));
    if (!model->weights)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "this model was loaded with describe_only");
    gander_state *empty = NULL;
    if (!v.options.state) {
        TRY(gander_state_create(model, &empty, err));
        v.options.state = empty;
    }
    gander_status status = compute(&v, err);
    pages_free(v.memory.memory, v.memory.size);
    backward_free(&v.backward);
    gander_state_free(empty);
    return status;
}
