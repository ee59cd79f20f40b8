#include "inspect.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define USUAL_TOLERANCE 1e-5

/* A shift would leave the cache's rows apart from the positions that they came from. */
static int check_fits_context(const Sequence *s, size_t end)
{
    size_t context = gander_model_describe(s->model)->context;
    if (gander_state_dropped(s->state))
        return failure("the state has been through a context shift, which inspect cannot follow; "
                       "give the text instead");
    if (context && end > context)
        return failure("the prompt ends at %zu tokens, but the context holds %zu; shorten it, or "
                       "raise --context",
                       end, context);
    return 0;
}

static int open_model(Inspection *inspection)
{
    Sequence *s = &inspection->sequence;
    int status = sequence_open(inspection->arguments, GANDER_TOKENIZER_WANTED, s);
    if (status)
        return status;
    if (!s->prompt.n_tokens)
        return failure("there is nothing to draw after the state; give some text with -p");
    inspection->start = gander_state_position(s->state);
    if ((status = check_token_ids(s)) ||
        (status = check_fits_context(s, inspection->start + s->prompt.n_tokens)))
        return status;
    return scope_fit(inspection);
}

static int open_reference(Inspection *inspection, const Arguments *reference,
                          const gander_model_options *options)
{
    const Arguments *a = inspection->arguments;
    const Sequence *own = &inspection->sequence;
    Comparison *c = &inspection->comparison;
    c->name = reference->model;
    c->tolerance = isnan(a->tolerance) ? USUAL_TOLERANCE : a->tolerance;
    int status = sequence_load(reference, options, &c->reference);
    if (status || (status = check_same_vocabulary(a->model, own, c->name, c->reference.model)) ||
        (status = check_fits_context(&c->reference, inspection->start + own->prompt.n_tokens)))
        return status;
    return comparison_declare(inspection);
}

/* The tokens that are drawn and the one after; and with a reference, the first of each column. */
static int lay_out_grids(Inspection *inspection)
{
    const Scope *scope = &inspection->scope;
    const Prompt *prompt = &inspection->sequence.prompt;
    size_t span = inspection->comparison.span;
    Grids *grids = &inspection->grids;
    Grid *drawn = grid_declare(grids, "tokens", GANDER_NO_LAYER, CELL_TOKEN, 1,
                               scope->n_tokens + (scope->n_later > 0));
    Grid *compared = span ? grid_declare(grids, "compared_tokens", GANDER_NO_LAYER, CELL_TOKEN, 1,
                                         (prompt->n_tokens + span - 1) / span)
                          : NULL;
    lens_declare(inspection);
    int status = probes_declare(inspection);
    if (status || (status = grids_allocate(grids)))
        return status;
    memcpy(drawn->data, scope->tokens, grid_bytes(drawn));
    for (size_t i = 0; compared && i < compared->columns; i++)
        ((int32_t *)compared->data)[i] = prompt->tokens[i * span];
    return 0;
}

static int feed(const Sequence *s, const int32_t *tokens, size_t n_tokens)
{
    gander_input input = {sizeof input, s->state, tokens, n_tokens};
    gander_progress progress = progress_bar();
    gander_error err;
    return n_tokens && gander_feed(s->runner, &input, &progress, &err) ? report(&err) : 0;
}

/* The hooks go on only now, so effective attention starts here, and the rest is carried. */
static int observe(Inspection *inspection)
{
    const Sequence *s = &inspection->sequence;
    const Scope *scope = &inspection->scope;
    gander_recording *residuals = NULL;
    int status = lens_record(inspection, &residuals);
    if (!status && !(status = probes_attach(inspection)) &&
        !(status = feed(s, scope->tokens, scope->n_tokens)))
        status = lens_compute(inspection, residuals);
    gander_recording_free(residuals);
    gander_hooks_clear(s->runner);
    return status;
}

static int prepare(const Arguments *a, Inspection *inspection)
{
    Arguments reference;
    gander_model_options options;
    bool compares = a->references.count;
    int status = scope_read(a, &inspection->scope);
    if (status || (compares && (status = reference_options(a, &reference, &options))))
        return status;
    gander_error err;
    if (gander_check_writable(a->output, &err))
        return report(&err);
    if ((status = open_model(inspection)) ||
        (status = grids_create(&inspection->grids,
                               gander_model_describe(inspection->sequence.model)->layers)) ||
        (compares && (status = open_reference(inspection, &reference, &options))))
        return status;
    return lay_out_grids(inspection);
}

static int draw(const Arguments *a, Inspection *inspection)
{
    const Sequence *s = &inspection->sequence;
    const Scope *scope = &inspection->scope;
    int status = a->references.count ? comparison_run(inspection) : 0;
    if (status || (status = feed(s, s->prompt.tokens, scope->first - inspection->start)) ||
        (status = observe(inspection)) || (status = page_save(inspection)))
        return status;
    if (a->references.count)
        comparison_print(&inspection->comparison);
    if (!a->positions && scope->n_tokens < s->prompt.n_tokens)
        warning("the page draws the last %zu of %zu tokens; choose others with --positions",
                scope->n_tokens, s->prompt.n_tokens);
    if (scope->map_stride > 1)
        warning("the page draws the attention of one layer in %zu; choose others with --layers",
                scope->map_stride);
    if (a->save_state && !(status = feed(s, scope->tokens + scope->n_tokens, scope->n_later)))
        status = save_state(a, s->state);
    return status;
}

static int inspect(const Arguments *a)
{
    if (!a->output)
        return usage_error(a->command, "inspect needs -o OUT.html");
    if (!isnan(a->tolerance) && !a->references.count)
        return usage_error(a->command, "--tolerance needs --against");
    Inspection inspection = {a};
    int status = prepare(a, &inspection);
    if (!status)
        status = draw(a, &inspection);
    free(inspection.probes);
    free(inspection.comparison.series);
    grids_free(&inspection.grids);
    scope_free(&inspection.scope);
    sequence_close(&inspection.comparison.reference);
    sequence_close(&inspection.sequence);
    return status;
}

const Command inspect_command = {
    "inspect",
    "MODEL (-p TEXT | -f FILE | --tokens 1,2,3) -o OUT.html [--against WHAT]... [OPTIONS]",
    "Draw what happened inside a model, as one web page",
    "The page shows the logit lens, attention by head, the recurrent state and expert routing, "
    "for\n"
    "the last 128 tokens. --against runs the whole prompt again with another model, device, type\n"
    "or precision, or with isa=, cache-type= or mla=, and names the first place that departs.",
    "  gander inspect model.gguf -p \"The goose is\" -o goose.html\n"
    "  gander inspect model.gguf -f book.txt --positions 0-63 --layers 0,10-12 -o start.html\n"
    "  gander inspect model.gguf -p \"The goose is\" --against ref --against exact -o errors.html",
    TAKES_TEXT | TAKES_TOKENS | TAKES_STATE | TAKES_MODEL_OPTIONS | TAKES_TOKENIZER | FOR_INSPECT,
    inspect,
};
