/* A model with one sequence, as `run` and `trace` set it up. */
#include "cli.h"

#include <errno.h>
#include <math.h>
#include <string.h>

static bool read_area(const char *text, const char **end, size_t *out)
{
    double area;
    if (!parse_number(text, end, &area) || area < 1 || area > INT32_MAX || area != floor(area))
        return false;
    *out = (size_t)area;
    return true;
}

static int parse_image_pixels(const Arguments *a, gander_model_options *options)
{
    const char *rest;
    if (!a->image_pixels ||
        (read_area(a->image_pixels, &rest, &options->image_min_pixels) && skip_prefix(&rest, ",") &&
         read_area(rest, NULL, &options->image_max_pixels) &&
         options->image_min_pixels <= options->image_max_pixels))
        return 0;
    return usage_error(a->command,
                       "--image-pixels takes the least and the most pixels of an image, like "
                       "65536,1048576, not \"%s\"",
                       a->image_pixels);
}

int model_options(const Arguments *arguments, gander_model_options *options)
{
    static const char *const precisions[] = {"fast", "exact", NULL};
    static const char *const residences[] = {"auto", "memory", "file", NULL};
    static const char *const mla_forms[] = {"latent", "expanded", "auto", NULL};
    int precision, residence, mla;
    CHECK(parse_word(arguments, "precision", arguments->precision, precisions, &precision));
    CHECK(parse_word(arguments, "weights", arguments->weights, residences, &residence));
    CHECK(parse_word(arguments, "mla", arguments->mla, mla_forms, &mla));
    if (arguments->no_draft && (arguments->draft || !isnan(arguments->draft_tokens)))
        return usage_error(arguments->command,
                           "--no-draft cannot go with --draft or --draft-tokens");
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
        .draft = arguments->no_draft || !arguments->can_draft ? "none" : arguments->draft,
        .draft_tokens = size_or(arguments->draft_tokens, 0),
        .pooling = arguments->pooling,
        .mmproj = arguments->mmproj,
    };
    CHECK(parse_image_pixels(arguments, options));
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

void print_load_notes(const gander_model *model)
{
    enum { MOST_PADDING = 2048 }; /* Published models round their vocabulary up by less. */
    print_placement(model);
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

int save_state(const Arguments *a, const gander_state *state)
{
    gander_error err;
    return a->save_state && gander_state_save(state, a->save_state, &err) ? report(&err) : 0;
}

int sequence_create(const char *model, const gander_model_options *options, Sequence *s)
{
    CHECK_CALL(gander_model_load, model, options, &s->model);
    CHECK_CALL(gander_runner_create, s->model, &s->runner);
    CHECK_CALL(gander_state_create, s->model, &s->state);
    return 0;
}

int sequence_load(const Arguments *a, const gander_model_options *options, Sequence *s)
{
    CHECK(edits_read(a, s));
    CHECK(check_image_paths(a));
    CHECK(sequence_create(a->model, options, s));
    CHECK_CALL(gander_model_check_output, s->model, a->output);
    CHECK_CALL(gander_model_check_output, s->model, a->save_state);
    print_load_notes(s->model);
    CHECK(images_read(a, s));
    CHECK(edits_attach(s));
    if (a->load_state)
        CHECK_CALL(gander_state_load, s->state, a->load_state);
    if (a->load_state && !isnan(a->keep))
        gander_state_keep(s->state, (size_t)a->keep);
    return 0;
}

int refuse_encoder(const Arguments *a, const gander_model *model)
{
    if (gander_model_describe(model)->has_encoder)
        return failure(
            "%s needs logits for each token of a text, which an encoder-decoder does not "
            "give; use `gander run`, or Python's decoder_input",
            a->command);
    return 0;
}

bool follows_source(const Sequence *s, size_t n_tokens)
{
    return gander_model_describe(s->model)->has_encoder && gander_state_position(s->state) &&
           n_tokens;
}

static int check_has_start(const Arguments *a, const Sequence *s)
{
    if (follows_source(s, s->prompt.n_tokens))
        return failure(FOLLOWS_SOURCE);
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
    CHECK(model_options(arguments, &options));
    CHECK(prompt_read(arguments, &s->prompt));
    CHECK(check_state_paths(arguments));
    options.tokenizer_need = s->prompt.text ? GANDER_TOKENIZER_REQUIRED : need;
    CHECK(sequence_load(arguments, &options, s));
    if (s->prompt.text)
        CHECK_CALL(prompt_encode, arguments, gander_model_tokenizer(s->model, NULL), s->state,
                   &s->prompt);
    CHECK(images_expand(arguments, s));
    return check_has_start(arguments, s);
}

void sequence_close(Sequence *s)
{
    gander_state_free(s->state);
    gander_runner_free(s->runner);
    gander_runner_free(s->tower_runner);
    for (size_t i = 0; i < s->n_images; i++)
        gander_image_free(s->images[i]);
    gander_model_free(s->model);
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
