/* A model with one sequence, as `run` and `trace` set it up. */
#include "edits.h"

#include <errno.h>
#include <math.h>
#include <string.h>

/* The index of `given` among `choices`, of which the first is the default; or -1. */
static int choice_of(const char *given, const char *const *choices)
{
    for (int i = 0; choices[i]; i++)
        if (!given || strcmp(given, choices[i]) == 0)
            return i;
    return -1;
}

int model_options(const Arguments *arguments, gander_model_options *options)
{
    int precision = choice_of(arguments->precision, (const char *[]){"fast", "exact", NULL});
    int mla = choice_of(arguments->mla, (const char *[]){"latent", "expanded", "auto", NULL});
    int residence = choice_of(arguments->weights, (const char *[]){"auto", "memory", "file", NULL});
    *options = (gander_model_options){
        .size = sizeof *options,
        .device = arguments->device,
        .isa = arguments->isa,
        .type = arguments->type,
        .threads = size_or(arguments->threads, 0),
        .chunk = size_or(arguments->chunk, 0),
        .context = size_or(arguments->context, 0),
        .precision = (gander_precision)precision,
        .tokenizer = arguments->tokenizer,
        .progress = progress_bar(),
        .mla = (gander_mla)(GANDER_MLA_LATENT + mla),
        .residence = (gander_residence)residence,
        .cache_type = arguments->cache_type,
        .context_shift = arguments->context_shift,
        .context_keep = size_or(arguments->keep, 0),
        .prefill_device = arguments->prefill_device,
        .split = arguments->split,
        .cpu_experts = arguments->cpu_experts,
        .random_weights = arguments->random_weights,
    };
    if (precision < 0)
        return usage_error(arguments->command, "--precision is fast or exact, not \"%s\"",
                           arguments->precision);
    if (residence < 0)
        return usage_error(arguments->command, "--weights is auto, memory or file, not \"%s\"",
                           arguments->weights);
    if (mla < 0)
        return usage_error(arguments->command, "--mla is latent, expanded or auto, not \"%s\"",
                           arguments->mla);
    gander_error err;
    gander_status status = gander_model_check_options(options, &err);
    if (status == GANDER_ERROR_ARGUMENT)
        return usage_error(arguments->command, "%s", err.message);
    return status ? report(&err) : 0;
}

void print_placement(const gander_model *model)
{
    const char *placement = gander_model_describe(model)->placement;
    if (!placement)
        return;
    erase_progress();
    fputs(placement, stderr);
}

void warn_of_wrong_tokenizer(const gander_model *model)
{
    enum { MOST_PADDING = 2048 }; /* Published models round their vocabulary up by less. */
    const gander_tokenizer *tokenizer = gander_model_tokenizer(model, NULL);
    if (!tokenizer)
        return;
    size_t tokens = gander_tokenizer_size(tokenizer);
    size_t rows = gander_model_describe(model)->vocabulary;
    if (tokens > rows || tokens + MOST_PADDING < rows)
        warning(
            "the tokenizer has %zu tokens, but the model's vocabulary has %zu; if it is another "
            "model's, pass the right one with --tokenizer",
            tokens, rows);
}

int check_state_paths(const Arguments *a)
{
    if (a->load_state && !path_is_readable(a->load_state))
        return failure("cannot open %s: %s; check the path", a->load_state, strerror(errno));
    gander_error err;
    return a->save_state && gander_check_writable(a->save_state, &err) ? report(&err) : 0;
}

int load_state(const Arguments *a, gander_state *state)
{
    gander_error err;
    if (a->load_state && gander_state_load(state, a->load_state, &err))
        return report(&err);
    if (a->load_state && !isnan(a->keep))
        gander_state_keep(state, (size_t)a->keep);
    return 0;
}

int save_state(const Arguments *a, const gander_state *state)
{
    gander_error err;
    return a->save_state && gander_state_save(state, a->save_state, &err) ? report(&err) : 0;
}

int sequence_load(const Arguments *arguments, const gander_model_options *options, Sequence *s)
{
    int status = edits_read(arguments, s);
    if (status)
        return status;
    gander_error err;
    if (gander_model_load(arguments->model, options, &s->model, &err) ||
        gander_runner_create(s->model, &s->runner, &err) ||
        gander_state_create(s->model, &s->state, &err))
        return report(&err);
    if ((status = check_model_spared(arguments, s->model)))
        return status;
    print_placement(s->model);
    warn_of_wrong_tokenizer(s->model);
    status = edits_attach(s);
    return status ? status : load_state(arguments, s->state);
}

static int check_has_start(const Arguments *a, const Sequence *s)
{
    if (s->prompt.n_tokens || gander_state_logits(s->state))
        return 0;
    if (a->load_state)
        return failure("%s has no logits to go on from; give some text with -p", a->load_state);
    return failure("the prompt is empty, and this model puts no token before it; give some text");
}

int sequence_open(const Arguments *arguments, gander_tokenizer_need need, Sequence *s)
{
    *s = (Sequence){0};
    gander_model_options options;
    int status = model_options(arguments, &options);
    if (status || (status = prompt_read(arguments, &s->prompt)) ||
        (status = check_state_paths(arguments)))
        return status;
    options.tokenizer_need = s->prompt.text ? GANDER_TOKENIZER_REQUIRED : need;
    status = sequence_load(arguments, &options, s);
    if (!status && s->prompt.text)
        status =
            prompt_encode(arguments, gander_model_tokenizer(s->model, NULL), s->state, &s->prompt);
    return status ? status : check_has_start(arguments, s);
}

gander_status sequence_feed_prompt(const Sequence *s, float *all_logits, gander_error *err)
{
    gander_input input = {sizeof input, s->state, s->prompt.tokens, s->prompt.n_tokens, all_logits};
    gander_progress progress = progress_bar();
    return gander_feed(s->runner, &input, &progress, err);
}

void sequence_close(Sequence *s)
{
    gander_state_free(s->state);
    gander_runner_free(s->runner);
    gander_model_free(s->model);
    edits_free(s);
    prompt_free(&s->prompt);
}

/* Checks that a prompt's ids mean something to a model, and the same to its reference. */

int check_token_ids(const Sequence *s)
{
    size_t vocabulary = gander_model_describe(s->model)->vocabulary;
    const int32_t *tokens = s->prompt.tokens;
    for (size_t i = 0; i < s->prompt.n_tokens; i++)
        if (tokens[i] < 0 || (size_t)tokens[i] >= vocabulary)
            return failure("the text has token %d, but the model's ids are 0 to %zu; use the "
                           "model's own tokenizer",
                           tokens[i], vocabulary - 1);
    return 0;
}

static bool spell_alike(const gander_tokenizer *one, const gander_tokenizer *other, int32_t token)
{
    size_t length, other_length;
    const char *bytes = gander_token_bytes(one, token, &length);
    const char *other_bytes = gander_token_bytes(other, token, &other_length);
    /* Formats differ in whether a control token has a text at all. */
    return !length || !other_length ||
           (length == other_length && memcmp(bytes, other_bytes, length) == 0);
}

/* Only the text's own tokens are compared, since formats name the padding differently. */
int check_same_vocabulary(const char *name, const Sequence *own, const char *reference_name,
                          const gander_model *reference)
{
    size_t size = gander_model_describe(own->model)->vocabulary;
    size_t reference_size = gander_model_describe(reference)->vocabulary;
    if (size != reference_size)
        return failure("%s has a vocabulary of %zu tokens, but %s has %zu; compare models that "
                       "share a vocabulary",
                       name, size, reference_name, reference_size);
    const gander_tokenizer *ours = gander_model_tokenizer(own->model, NULL);
    const gander_tokenizer *theirs = gander_model_tokenizer(reference, NULL);
    for (size_t i = 0; ours && theirs && i < own->prompt.n_tokens; i++)
        if (!spell_alike(ours, theirs, own->prompt.tokens[i]))
            return failure("token %d has one text in %s and another in %s; compare models that "
                           "share a vocabulary",
                           own->prompt.tokens[i], name, reference_name);
    return 0;
}
