/* An embedding: a hook adds up the final norm's output, and reading makes a vector of the sum. */
#include "gander/embedding.h"

#include "base/buffer.h"
#include "runtime/runner.h"
#include "text/tokenizer.h"

#include <float.h>
#include <math.h>

struct gander_embedding {
    const gander_model *model;
    int32_t *tokens;
    size_t n_tokens;
    size_t first, end; /* The positions that are pooled. */
    size_t n_seen;     /* The tokens that the hook has been shown so far. */
    size_t dimensions;
    bool normalizes;
    double sum[]; /* One for each of the model's columns. */
};

/* ---- From options to tokens ---- */

static gander_status refuse_prompt_name(const Pooling *pooling, const char *name, gander_error *err)
{
    TextBuffer names = {0};
    for (size_t i = 0; i < pooling->n_prompts; i++)
        text_buffer_printf(&names, i ? ", %s" : "%s", pooling->prompts[i].name);
    Text list = names.length ? text_buffer_view(&names) : text_of("none");
    error_set(err, GANDER_ERROR_ARGUMENT, "no prompt is named \"%.80s\": this model has %.*s", name,
              SPAN(list));
    text_buffer_free(&names);
    return GANDER_ERROR_ARGUMENT;
}

static gander_status choose_prompt(const Pooling *pooling, const gander_embedding_options *o,
                                   const char **out, gander_error *err)
{
    if (o->prompt && o->prompt_name)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "give a prompt or a prompt's name, but not both");
    const char *name = o->prompt_name ? o->prompt_name : pooling->default_prompt;
    *out = o->prompt ? o->prompt : "";
    if (o->prompt || !name)
        return GANDER_OK;
    for (size_t i = 0; i < pooling->n_prompts; i++) {
        if (strcmp(pooling->prompts[i].name, name) == 0) {
            *out = pooling->prompts[i].text;
            return GANDER_OK;
        }
    }
    return refuse_prompt_name(pooling, name, err);
}

/* As sentence-transformers counts them: the prompt is encoded alone, and any EOS is left out. */
static gander_status count_prompt_tokens(const gander_tokenizer *tokenizer, const char *prompt,
                                         size_t *out, gander_error *err)
{
    int32_t *tokens;
    TRY(gander_encode(tokenizer, prompt, strlen(prompt), 0, &tokens, out, err));
    *out -= *out && tokenizer_is_special(tokenizer, tokens[*out - 1]);
    free(tokens);
    return GANDER_OK;
}

static gander_status encode(gander_embedding *e, const gander_embedding_options *o,
                            gander_error *err)
{
    const Pooling *pooling = &e->model->network.pooling;
    const gander_tokenizer *tokenizer = gander_model_tokenizer(e->model, err);
    if (!tokenizer)
        return error_is_failure(e->model->no_tokenizer.status);
    const char *prompt;
    TRY(choose_prompt(pooling, o, &prompt, err));
    if (*prompt && pooling->excludes_prompt)
        TRY(count_prompt_tokens(tokenizer, prompt, &e->first, err));
    TextBuffer joined = {0};
    append_string(&joined, prompt);
    text_buffer_add(&joined, o->text, o->length);
    gander_status status = text_buffer_status(&joined, err);
    if (status == GANDER_OK)
        status =
            gander_encode(tokenizer, joined.bytes, joined.length, 0, &e->tokens, &e->n_tokens, err);
    text_buffer_free(&joined);
    return status;
}

static gander_status copy_tokens(gander_embedding *e, const gander_embedding_options *o,
                                 gander_error *err)
{
    if (o->prompt || o->prompt_name)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "a prompt goes with a text, and not with ids");
    if (!o->tokens || !o->n_tokens)
        return GANDER_OK;
    if (!(e->tokens = mem_alloc(o->n_tokens, sizeof *e->tokens)))
        return FAIL_MEMORY(err);
    memcpy(e->tokens, o->tokens, o->n_tokens * sizeof *e->tokens);
    e->n_tokens = o->n_tokens;
    return GANDER_OK;
}

static gander_status choose_pooling(const Pooling *pooling, const char *given, PoolingKind *out,
                                    gander_error *err)
{
    if (pooling->refusal.status)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED, "this model gives no embeddings: %s",
                    pooling->refusal.message);
    *out = pooling->kind;
    if (given)
        return pooling_named(given, out, err);
    if (*out == POOLING_NONE)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "this model's files name no pooling; use an embedding model, or give a pooling "
                    "of last, mean or cls");
    return GANDER_OK;
}

static gander_status set_up(gander_embedding *e, const gander_embedding_options *o,
                            gander_error *err)
{
    const gander_model_info *info = &e->model->info;
    const Pooling *pooling = &e->model->network.pooling;
    PoolingKind kind;
    TRY(choose_pooling(pooling, o->pooling, &kind, err));
    size_t most = pooling_outputs(pooling, info->width);
    if (o->dimensions > most)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "%zu dimensions are more than this model's %zu; ask for fewer", o->dimensions,
                    most);
    e->dimensions = o->dimensions ? o->dimensions : info->embedding_size;
    e->normalizes = o->normalize ? *o->normalize : pooling->normalizes;
    if (o->text && o->tokens)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "give a text or token ids, but not both");
    TRY(o->text ? encode(e, o, err) : copy_tokens(e, o, err));
    if (e->n_tokens <= e->first)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "the input has no token to pool; give some text");
    if (info->context && e->n_tokens > info->context)
        return FAIL(err, GANDER_ERROR_CONTEXT,
                    "the input (%zu tokens) exceeds the available context size (%zu tokens); "
                    "divide or shorten it",
                    e->n_tokens, info->context);
    e->first = kind == POOLING_LAST ? e->n_tokens - 1 : e->first;
    e->end = kind == POOLING_CLS ? e->first + 1 : e->n_tokens;
    gander_input input = {sizeof input, &(gander_state){e->model}, e->tokens, e->n_tokens};
    return step_check_input(e->model, &input, err);
}

gander_status gander_embedding_create(const gander_model *model,
                                      const gander_embedding_options *options,
                                      gander_embedding **out, gander_error *err)
{
    *out = NULL;
    gander_embedding_options own;
    TRY(options_read(&own, sizeof own, options, err));
    gander_embedding *e = mem_alloc(1, sizeof *e + model->info.width * sizeof *e->sum);
    if (!e)
        return FAIL_MEMORY(err);
    e->model = model;
    gander_status status = set_up(e, &own, err);
    if (status == GANDER_OK)
        *out = e;
    else
        gander_embedding_free(e);
    return status;
}

void gander_embedding_free(gander_embedding *e)
{
    if (e)
        free(e->tokens);
    free(e);
}

const int32_t *gander_embedding_tokens(const gander_embedding *e, size_t *n_tokens)
{
    *n_tokens = e->n_tokens;
    return e->tokens;
}

size_t gander_embedding_dimensions(const gander_embedding *e)
{
    return e->dimensions;
}

/* ---- Through the model ---- */

static const gander_selection final_norm_output = {sizeof final_norm_output, "ln_final.hook_out"};

/* Each token is added once and in order, so the sum does not depend on how the tokens are divided
 * among steps, nor on whether a step is tried again. */
bool gander_embedding_pool(void *embedding, const gander_activation *a)
{
    gander_embedding *e = embedding;
    size_t width = e->model->info.width;
    if (a->tensor.element != GANDER_F32 || a->tensor.rank != 2 || a->tensor.shape[1] != width)
        return false;
    for (size_t i = 0; i < a->n_tokens; i++) {
        if (a->positions[i] != e->n_seen)
            continue;
        const float *row = (const float *)a->tensor.data + i * width;
        if (e->n_seen >= e->first && e->n_seen < e->end)
            for (size_t column = 0; column < width; column++)
                e->sum[column] += row[column];
        e->n_seen++;
    }
    return true;
}

gander_status gander_embedding_compute(gander_embedding *e, gander_runner *runner,
                                       gander_error *err)
{
    gander_hook_options hook = {sizeof hook, &final_norm_output, gander_embedding_pool, e, true};
    gander_input input = {sizeof input, NULL, e->tokens, e->n_tokens, .skip_logits = true};
    uint64_t id = 0;
    gander_status status = gander_state_create(e->model, &input.state, err);
    if (status == GANDER_OK)
        status = gander_hook_attach(runner, &hook, &id, err);
    if (status == GANDER_OK)
        status = gander_step(runner, &input, 1, err);
    gander_hook_remove(runner, id);
    gander_state_free(input.state);
    return status;
}

/* Requests share a pass only if they have the very same hook, so its `user` cannot tell them apart.
 * Each one's `sequence` is the address of its embedding instead. */
static bool pool_request(void *user, const gander_activation *a)
{
    (void)user;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): see above. */
    return gander_embedding_pool((void *)a->sequence, a);
}

void gander_embedding_fill_request(gander_embedding *e, gander_request *request)
{
    static const gander_hook_options hook = {sizeof hook, &final_norm_output, pool_request,
                                             .reads_only = true};
    request->tokens = e->tokens;
    request->n_tokens = e->n_tokens;
    request->prompt_only = true;
    request->hooks = &hook;
    request->n_hooks = 1;
    request->sequence = (uintptr_t)e;
}

/* ---- From the sum to the vector ---- */

static void project(const Projection *p, const double *in, double *out)
{
    for (size_t row = 0; row < p->outputs; row++) {
        double sum = p->bias ? p->bias[row] : 0;
        for (size_t column = 0; column < p->inputs; column++)
            sum += p->weight[row * p->inputs + column] * in[column];
        out[row] = p->has_tanh ? tanh(sum) : sum;
    }
}

static gander_status write_vector(const gander_embedding *e, const double *vector, float *values,
                                  gander_error *err)
{
    const double least_length = 1e-12; /* As in PyTorch, so that a vector of zeros stays one. */
    double squares = 0;
    for (size_t i = 0; i < e->dimensions; i++)
        squares += vector[i] * vector[i];
    double length = e->normalizes ? fmax(sqrt(squares), least_length) : 1;
    if (!(sqrt(squares) / length <= FLT_MAX))
        return FAIL(err, GANDER_ERROR_NOT_FINITE,
                    "the model computed an embedding that is not finite; check its weights, or try "
                    "--precision exact");
    for (size_t i = 0; i < e->dimensions; i++)
        values[i] = (float)(vector[i] / length);
    return GANDER_OK;
}

gander_status gander_embedding_read(const gander_embedding *e, float *values, gander_error *err)
{
    if (e->n_seen != e->n_tokens)
        return FAIL(err, GANDER_ERROR_STATE,
                    "the model has read %zu of the input's %zu tokens; compute the embedding first",
                    e->n_seen, e->n_tokens);
    const Pooling *pooling = &e->model->network.pooling;
    size_t width = e->model->info.width, widest = width;
    for (size_t i = 0; i < pooling->n_projections; i++)
        widest = max_size(widest, pooling->projections[i].outputs);
    double *rows = mem_alloc(2 * widest, sizeof *rows); /* Each projection writes the other row. */
    if (!rows)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < width; i++)
        rows[i] = e->sum[i] / (double)(e->end - e->first);
    for (size_t i = 0; i < pooling->n_projections; i++)
        project(&pooling->projections[i], rows + i % 2 * widest, rows + (i + 1) % 2 * widest);
    gander_status status = write_vector(e, rows + pooling->n_projections % 2 * widest, values, err);
    free(rows);
    return status;
}
