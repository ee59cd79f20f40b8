/* The `inspect` command: its options, and the order of its steps. */
#include "inspect.h"

#include <math.h>
#include <string.h>

/* What --against asks for. The reference is the same run, but for what is named. */

static const struct Setting {
    const char *name;
    size_t field;
} settings[] = {
    {"device", offsetof(Arguments, device)},         {"type", offsetof(Arguments, type)},
    {"precision", offsetof(Arguments, precision)},   {"isa", offsetof(Arguments, isa)},
    {"cache-type", offsetof(Arguments, cache_type)}, {"mla", offsetof(Arguments, mla)},
};

static const char **setting_in(Arguments *arguments, const struct Setting *setting)
{
    return (const char **)((char *)arguments + setting->field);
}

static bool is_model(const char *word)
{
    return strpbrk(word, "/.") || path_exists(word);
}

static bool is_accepted(gander_model_options options)
{
    options.size = sizeof options;
    return gander_model_check_options(&options, NULL) != GANDER_ERROR_ARGUMENT;
}

/* Takes NAME=VALUE, or a value alone where it can belong to only one setting. */
static int apply_setting(const char *word, Arguments *reference)
{
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        size_t length = strlen(settings[i].name);
        if (strncmp(word, settings[i].name, length) == 0 && word[length] == '=') {
            *setting_in(reference, &settings[i]) = word + length + 1;
            return 0;
        }
    }
    if (strcmp(word, "fast") == 0 || strcmp(word, "exact") == 0)
        reference->precision = word;
    else if (*word && is_accepted((gander_model_options){.device = word}))
        reference->device = word;
    else if (*word && is_accepted((gander_model_options){.type = word}))
        reference->type = word;
    else
        return usage_error(reference->command,
                           "--against takes a model, a device that `gander devices` lists, a type, "
                           "a precision, isa=NAME, cache-type=TYPE or mla=FORM, not \"%s\"",
                           word);
    return 0;
}

static int reference_options(const Arguments *a, Arguments *reference,
                             gander_model_options *options)
{
    *reference = *a;
    const char *model = NULL;
    for (size_t i = 0; i < a->references.count; i++) {
        if (!is_model(a->references.items[i]))
            continue;
        if (model)
            return usage_error(a->command, "--against takes one model, not both %s and %s", model,
                               a->references.items[i]);
        /* As in `perplexity`, another checkpoint runs as it is stored. */
        reference->model = model = a->references.items[i];
        reference->type = reference->cache_type = reference->tokenizer = reference->mmproj = NULL;
    }
    for (size_t i = 0; i < a->references.count; i++)
        if (a->references.items[i] != model)
            CHECK(apply_setting(a->references.items[i], reference));
    if (reference->device != a->device) { /* It then runs there alone. */
        reference->prefill_device = reference->split = NULL;
        reference->cpu_experts = false;
    }
    return model_options(reference, options);
}

/* ---- The run ---- */

enum { MOST_GRIDS_IN_A_LAYER = 32 };

#define USUAL_TOLERANCE 1e-5

/* inspect refuses a context shift, after which a row of the KV cache no longer has its token's
 * position. */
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
    CHECK(sequence_open(inspection->arguments, GANDER_TOKENIZER_WANTED, s));
    CHECK(refuse_encoder(inspection->arguments, s->model));
    if (!s->prompt.n_tokens)
        return failure("there is nothing to draw after the state; give some text with -p");
    inspection->start = gander_state_position(s->state);
    CHECK(check_token_ids(s));
    CHECK(check_fits_context(s, inspection->start + s->prompt.n_tokens));
    CHECK(scope_fit(inspection));
    return pictures_choose(inspection);
}

/* The reference has scaled the images for its own tower, and is given the model's tokens. */
static int share_prompt(const Arguments *a, const Sequence *own, Comparison *c)
{
    for (size_t i = 0; i < own->n_images; i++) {
        const gander_image_info *ours = gander_image_describe(own->images[i]);
        const gander_image_info *theirs = gander_image_describe(c->reference.images[i]);
        if (ours->rows != theirs->rows || ours->columns != theirs->columns)
            return failure("%s takes %zu by %zu tokens in %s, but %zu by %zu in %s; give both one "
                           "size with --image-pixels",
                           input_name(a->images.items[i]), ours->columns, ours->rows, a->model,
                           theirs->columns, theirs->rows, c->name);
        c->reference.image_starts[i] = own->image_starts[i];
    }
    c->reference.prompt = own->prompt;
    return 0;
}

static int open_reference(Inspection *inspection, const Arguments *reference,
                          const gander_model_options *options)
{
    const Arguments *a = inspection->arguments;
    const Sequence *own = &inspection->sequence;
    Comparison *c = &inspection->comparison;
    c->name = reference->model;
    c->tolerance = isnan(a->tolerance) ? USUAL_TOLERANCE : a->tolerance;
    CHECK(sequence_load(reference, options, &c->reference));
    CHECK(check_same_vocabulary(a->model, own, c->name, c->reference.model));
    CHECK(check_fits_context(&c->reference, inspection->start + own->prompt.n_tokens));
    CHECK(share_prompt(a, own, c));
    return comparison_declare(inspection);
}

/* Declares and allocates the grids. "tokens" has those that are drawn and the one after, and
 * "compared_tokens" has the first of each column of the comparison. */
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
    CHECK(probes_declare(inspection));
    CHECK(grids_allocate(inspection->arguments->arena, grids));
    for (size_t i = 0; i < drawn->columns; i++) {
        size_t position = i < scope->n_tokens ? scope->positions[i] : scope->end;
        ((int32_t *)drawn->data)[i] = scope->tokens[position - scope->first];
    }
    for (size_t i = 0; compared && i < compared->columns; i++)
        ((int32_t *)compared->data)[i] = prompt->tokens[i * span];
    return 0;
}

/* Feeds the prompt up to a position. */
static int feed(const Inspection *inspection, size_t end)
{
    const Sequence *s = &inspection->sequence;
    size_t position = gander_state_position(s->state), n_tokens = end - position;
    gander_input input = prompt_input(s, position - inspection->start, n_tokens);
    gander_progress progress = progress_bar();
    gander_error err;
    return n_tokens && gander_feed(s->runner, &input, &progress, &err) ? report(&err) : 0;
}

/* The hooks are attached only now. So effective attention starts at the first drawn token or
 * picture, and all that came before counts as carried state. */
static int observe(Inspection *inspection)
{
    const Sequence *s = &inspection->sequence;
    const Scope *scope = &inspection->scope;
    gander_recording *residuals = NULL;
    int status = lens_record(inspection, &residuals);
    if (!status && !(status = probes_attach(inspection)) &&
        !(status = feed(inspection, scope->end)))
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
    CHECK(scope_read(a, &inspection->scope));
    if (compares)
        CHECK(reference_options(a, &reference, &options));
    CHECK_CALL(gander_check_writable, a->output);
    CHECK(open_model(inspection));
    size_t layers = gander_model_describe(inspection->sequence.model)->layers;
    inspection->grids.items =
        arena_alloc(a->arena, (layers + 1) * MOST_GRIDS_IN_A_LAYER, sizeof(Grid));
    if (!inspection->grids.items)
        return out_of_memory();
    if (compares)
        CHECK(open_reference(inspection, &reference, &options));
    return lay_out_grids(inspection);
}

static int draw(const Arguments *a, Inspection *inspection)
{
    const Sequence *s = &inspection->sequence;
    const Scope *scope = &inspection->scope;
    if (a->references.count)
        CHECK(comparison_run(inspection));
    CHECK(feed(inspection, first_observed(inspection)));
    CHECK(observe(inspection));
    CHECK(page_save(inspection));
    if (a->references.count)
        comparison_print(&inspection->comparison);
    if (!a->positions && scope->first > inspection->start)
        warning("the page draws the last %zu of %zu tokens; choose others with --positions",
                scope->end - scope->first, s->prompt.n_tokens);
    if (scope->map_stride > 1)
        warning("the page draws the attention of one layer in %zu; choose others with --layers",
                scope->map_stride);
    if (a->save_state)
        CHECK(feed(inspection, inspection->start + s->prompt.n_tokens));
    return save_state(a, s->state);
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
    sequence_close(&inspection.comparison.reference);
    sequence_close(&inspection.sequence);
    return status;
}

const Command inspect_command = {
    "inspect",
    "MODEL (-p TEXT | -f FILE | --tokens 1,2,3) -o OUT.html [--against WHAT]... [OPTIONS]",
    "Draw what happened inside a model, as one web page",
    "The page shows the logit lens, attention by head, the recurrent state and expert routing\n"
    "for the last 128 tokens. --against runs the whole prompt again with another model, device,\n"
    "type or precision, or with isa=, cache-type= or mla=, and names where the runs first differ.",
    "  gander inspect model.gguf -p \"The goose is\" -o goose.html\n"
    "  gander inspect model.gguf --image goose.jpg -p \"This is a\" -o goose.html\n"
    "  gander inspect model.gguf -f book.txt --positions 0-63 --layers 0,10-12 -o start.html\n"
    "  gander inspect model.gguf -p \"The goose is\" --against ref --against exact -o errors.html",
    TAKES_TEXT | TAKES_TOKENS | TAKES_STATE | TAKES_MODEL_OPTIONS | TAKES_TOKENIZER | TAKES_IMAGES |
        FOR_INSPECT,
    inspect,
};
