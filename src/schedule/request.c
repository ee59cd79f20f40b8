#include "schedule/request.h"

#include "base/machine.h"
#include "runtime/image.h"
#include "runtime/runner.h"
#include "runtime/source.h"

const char *gander_gap_name(gander_gap gap)
{
    static const char *const names[] = {"none",    "new",      "diverged", "no_snapshot",
                                        "evicted", "logprobs", "uncached"};
    return (size_t)gap < COUNT_OF(names) ? names[gap] : "unknown";
}

static void *copy_of(Request *r, const void *items, size_t count, size_t size)
{
    void *copy = arena_alloc(&r->copies, count, size);
    return copy && count ? memcpy(copy, items, count * size) : copy;
}

/* Replaces a list of strings with a copy. */
static bool copy_strings(Request *r, const char *const **list, size_t count)
{
    const char **copy = copy_of(r, *list, count, sizeof *copy);
    for (size_t i = 0; copy && i < count; i++)
        if (!(copy[i] = copy_of(r, copy[i], strlen(copy[i]) + 1, 1)))
            return false;
    *list = copy;
    return copy != NULL;
}

static gander_status copy_options(Request *r, gander_error *err)
{
    gander_generate_options *options = arena_alloc(&r->copies, 1, sizeof *options);
    gander_sampling *sampling = arena_alloc(&r->copies, 1, sizeof *sampling);
    if (!options || !sampling)
        return FAIL_MEMORY(err);
    TRY(options_read(options, sizeof *options, r->given.generate, err));
    TRY(options_read(sampling, sizeof *sampling, options->sampling, err));
    options->size = sizeof *options;
    sampling->size = sizeof *sampling;
    sampling->biases = copy_of(r, sampling->biases, sampling->n_biases, sizeof *sampling->biases);
    options->stop_tokens =
        copy_of(r, options->stop_tokens, options->n_stop_tokens, sizeof *options->stop_tokens);
    if (!sampling->biases || !options->stop_tokens ||
        !copy_strings(r, &options->stops, options->n_stops) ||
        (sampling->dry_breakers &&
         !copy_strings(r, &sampling->dry_breakers, sampling->n_dry_breakers)) ||
        (options->format && !(options->format = reply_format_copy(options->format, &r->copies))))
        return FAIL_MEMORY(err);
    options->sampling = options->sampling ? sampling : NULL;
    r->given.generate = options;
    return GANDER_OK;
}

static gander_status check_request(const gander_model *model, const gander_request *given,
                                   gander_error *err)
{
    const gander_state *start = given->state ? given->state : given->start, empty = {model};
    gander_input input = {sizeof input, (gander_state *)(start ? start : &empty), given->tokens,
                          given->n_tokens};
    input.source_length = given->source_length;
    input.images = given->images;
    input.n_images = given->n_images;
    if (start && unfinished_image(&start->images, start->position))
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "the state ends within an image; feed it the rest with gander_step() first");
    TRY(step_check_input(model, &input, err));
    if (source_in(&input) &&
        (given->prompt_logprobs || (!given->source_length && (given->logits || given->logprobs))))
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "an encoder-decoder gives no logits or log-probabilities for its prompt; ask "
                    "only for those of the reply");
    if (given->n_tokens == 0 && !(start && (given->prompt_only || state_has_logits(start))))
        return FAIL(err, GANDER_ERROR_ARGUMENT, "there is nothing to continue%s; give a prompt",
                    start && start->position ? ": the state has no logits, as after an edit" : "");
    if ((given->n_branches && !given->branches) || (given->n_hooks && !given->hooks) ||
        (given->n_decode_hooks && !given->decode_hooks))
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "a request has a count of branches or hooks, but their list is NULL");
    if (given->state && (given->start || given->keep_state))
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "a request advances its `state` in place; leave out `start` and `keep_state`");
    if (given->when_idle &&
        (given->listener || start || given->keep_state || given->prompt_logprobs || given->logits ||
         given->logprobs || given->n_hooks || given->n_decode_hooks))
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "a request for idle time only fills the cache, so it has no listener, state, "
                    "hooks or results");
    if (given->when_idle || (given->prompt_only && !given->generate))
        return GANDER_OK;
    /* This continuation only checks the options. Its sampler is too large to keep in the queue. */
    Continuation trial = {0};
    gander_status status = continuation_init(&trial, model, given->generate, err);
    continuation_free(&trial);
    return status;
}

gander_status request_set_prompt(Request *r, const gander_model *model, IdList tokens,
                                 gander_error *err)
{
    free(r->tokens.ids);
    sequence_images_free(&r->sequence);
    r->tokens = tokens;
    r->usage.prompt_tokens = tokens.count;
    size_t n_images = r->given.n_images;
    gander_input input = {.tokens = tokens.ids, tokens.count, .images = r->given.images, n_images};
    gander_image_place places[GANDER_MAX_IMAGES];
    TRY(place_images(model, &r->sequence, 0, &input, places, err));
    if (n_images && place_end(&places[n_images - 1]) > tokens.count)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "the prompt ends within image %zu; see gander_image_expand()", n_images);
    return sequence_images_extend(&r->sequence, NULL, 0, tokens.ids, tokens.count, places, n_images)
               ? GANDER_OK
               : FAIL_MEMORY(err);
}

gander_status request_append_token(Request *r, int32_t token)
{
    if (!sequence_images_extend(&r->sequence, r->tokens.ids, r->tokens.count, &token, 1, NULL, 0))
        return FAIL_MEMORY(&r->error);
    return id_list_append(&r->tokens, token, &r->error);
}

uint64_t request_image_bytes(const Request *r)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < r->sequence.count; i++) {
        const gander_image_info *image = &r->given.images[i]->info;
        bytes += (image->pixels ? image->width * image->height * 3 : 0) +
                 (r->encoded[i] ? image_embedding_bytes(r->encoded[i]) : 0);
    }
    return bytes;
}

/* The request holds its images from when `encoded` is set. */
static gander_status hold_images(Request *r, gander_error *err)
{
    gander_request *given = &r->given;
    given->images = (const gander_image *const *)copy_of(r, (const void *)given->images,
                                                         given->n_images, sizeof(gander_image *));
    if (!given->images || !(r->encoded = (gander_image **)arena_alloc(&r->copies, given->n_images,
                                                                      sizeof(gander_image *))))
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < given->n_images; i++)
        gander_image_hold(given->images[i]);
    return GANDER_OK;
}

static gander_status copy_request(Request *r, const gander_model *model,
                                  const gander_request *submitted, gander_error *err)
{
    gander_request *given = &r->given;
    TRY(options_read(given, sizeof *given, submitted, err));
    TRY(check_request(model, given, err));
    given->prompt_only |= given->when_idle;
    given->lockstep &= !given->when_idle;
    given->generate = given->when_idle ? NULL : given->generate;
    if (!request_has_hooks(r)) /* All such requests are one group, whatever these fields held. */
        given->hooks = given->decode_hooks = NULL;
    TRY(copy_options(r, err));
    given->branches = copy_of(r, given->branches, given->n_branches, sizeof *given->branches);
    TRY(hold_images(r, err));
    IdList prompt = {.count = given->n_tokens};
    if (!given->branches || !RESERVE(prompt.ids, prompt.capacity, given->n_tokens + 1))
        return FAIL_MEMORY(err);
    if (given->n_tokens)
        memcpy(prompt.ids, given->tokens, given->n_tokens * sizeof *given->tokens);
    TRY(request_set_prompt(r, model, prompt, err));
    given->tokens = NULL;
    r->salt = salt_of(given->cache_salt);
    const gander_state *first = given->state ? given->state : given->start;
    if (has_encoder(model) && !given->source_length && (!first || awaits_source(first)))
        given->source_length = given->n_tokens;
    if (given->source_length)
        r->salt = salt_with_source(r->salt, r->tokens.ids, given->source_length);
    given->cache_salt = NULL;
    r->state = given->state;
    return given->start ? gander_state_fork(given->start, &r->state, err) : GANDER_OK;
}

gander_status request_create(const gander_model *model, const gander_request *given, Request **out,
                             gander_error *err)
{
    Request *r = mem_alloc(1, sizeof *r);
    if (!r)
        return FAIL_MEMORY(err);
    atomic_init(&r->cancelled, false);
    atomic_init(&r->paused, false);
    r->since = seconds_now();
    gander_status status = copy_request(r, model, given, err);
    if (status == GANDER_OK)
        *out = r;
    else
        request_free(r);
    return status;
}

void request_drop_state(Request *r)
{
    if (!r->given.state)
        gander_state_free(r->state);
    r->state = NULL;
}

void request_free(Request *r)
{
    if (!r)
        return;
    continuation_free(&r->reply);
    reply_drafts_free(&r->drafts);
    request_drop_state(r);
    gander_state_free(r->start);
    for (size_t i = 0; r->encoded && i < r->given.n_images; i++) {
        gander_image_free(r->encoded[i]);
        gander_image_free((gander_image *)r->given.images[i]);
    }
    sequence_images_free(&r->sequence);
    arena_free(&r->copies);
    free(r->snapshot_points);
    free(r->tokens.ids);
    free(r);
}

static void count_time(Request *r)
{
    gander_usage *usage = &r->usage;
    double now = seconds_now();
    *(r->phase == PHASE_WAITING   ? &usage->wait_seconds
      : r->phase == PHASE_PREFILL ? &usage->prompt_seconds
                                  : &usage->reply_seconds) += now - r->since;
    r->since = now;
}

void request_enter(Request *r, Phase phase)
{
    count_time(r);
    r->phase = phase;
}

void request_notify(Request *r, gander_event_kind kind, const gander_piece *piece)
{
    count_time(r);
    gander_event event = {kind, &r->usage, piece};
    if (r->given.listener && !r->given.listener(r->given.user, &event))
        atomic_store(&r->cancelled, true);
}

bool request_check(Request *r, gander_status status)
{
    if (status == GANDER_ERROR_NOT_FINITE && r->state && !r->given.state)
        r->state->invalid = true; /* So that the cache does not take it. */
    if (status != GANDER_OK)
        request_enter(r, PHASE_DONE);
    return status == GANDER_OK;
}

void request_apply_cancel(Request *r)
{
    if (r->phase > PHASE_DECODE || !atomic_load(&r->cancelled))
        return;
    error_set(&r->error, GANDER_ERROR_CANCELLED, "interrupted");
    bool lacks_token = r->phase == PHASE_DECODE && r->n_fed < r->tokens.count;
    request_enter(r, lacks_token && r->given.keep_state ? PHASE_LAST_TOKEN : PHASE_DONE);
}
