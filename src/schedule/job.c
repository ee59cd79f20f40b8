#include "schedule/job.h"

#include "base/machine.h"
#include "runtime/runner.h"

const char *gander_gap_name(gander_gap gap)
{
    static const char *const names[] = {"none",    "new",      "diverged", "no_snapshot",
                                        "evicted", "logprobs", "uncached"};
    return (size_t)gap < COUNT_OF(names) ? names[gap] : "unknown";
}

static void *copy_of(Job *job, const void *items, size_t count, size_t size)
{
    void *copy = arena_alloc(&job->copies, count, size);
    return copy && count ? memcpy(copy, items, count * size) : copy;
}

static gander_status copy_options(Job *job, gander_error *err)
{
    gander_generate_options *options = arena_alloc(&job->copies, 1, sizeof *options);
    gander_sampling *sampling = arena_alloc(&job->copies, 1, sizeof *sampling);
    if (!options || !sampling)
        return FAIL_MEMORY(err);
    TRY(options_read(options, sizeof *options, job->request.generate, err));
    TRY(options_read(sampling, sizeof *sampling, options->sampling, err));
    options->size = sizeof *options;
    sampling->size = sizeof *sampling;
    const char **stops = copy_of(job, options->stops, options->n_stops, sizeof *stops);
    sampling->biases = copy_of(job, sampling->biases, sampling->n_biases, sizeof *sampling->biases);
    if (!stops || !sampling->biases)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < options->n_stops; i++)
        if (!(stops[i] = copy_of(job, stops[i], strlen(stops[i]) + 1, 1)))
            return FAIL_MEMORY(err);
    options->stops = stops;
    options->sampling = options->sampling ? sampling : NULL;
    job->request.generate = options;
    return GANDER_OK;
}

static gander_status check_request(const gander_model *model, const gander_request *r,
                                   gander_error *err)
{
    gander_state empty = {model};
    gander_input input = {sizeof input, r->start ? (gander_state *)r->start : &empty, r->tokens,
                          r->n_tokens};
    TRY(step_check_input(model, &input, err));
    if (r->n_tokens == 0 && !(r->start && (r->prompt_only || state_has_logits(r->start))))
        return FAIL(err, GANDER_ERROR_ARGUMENT, "there is nothing to continue; give a prompt");
    if (r->n_branches && !r->branches)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "n_branches is set, but branches is NULL");
    if (r->when_idle && (r->listener || r->start || r->keep_state || r->prompt_logprobs))
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "a request for idle time only fills the cache, so it has no listener or start");
    /* Tried now and made again later, as a sampler is too large for every request that waits. */
    Continuation trial = {0};
    gander_status status =
        r->when_idle ? GANDER_OK : continuation_init(&trial, model, r->generate, err);
    continuation_free(&trial);
    return status;
}

static gander_status copy_request(Job *job, const gander_model *model, const gander_request *given,
                                  gander_error *err)
{
    gander_request *r = &job->request;
    TRY(options_read(r, sizeof *r, given, err));
    TRY(check_request(model, r, err));
    r->prompt_only |= r->when_idle;
    r->generate = r->when_idle ? NULL : r->generate;
    TRY(copy_options(job, err));
    r->branches = copy_of(job, r->branches, r->n_branches, sizeof *r->branches);
    if (!r->branches || !RESERVE(job->tokens.ids, job->tokens.capacity, r->n_tokens + 1))
        return FAIL_MEMORY(err);
    if (r->n_tokens)
        memcpy(job->tokens.ids, r->tokens, r->n_tokens * sizeof *r->tokens);
    job->usage.prompt_tokens = job->tokens.count = r->n_tokens;
    r->tokens = NULL;
    job->salt = salt_of(r->cache_salt);
    r->cache_salt = NULL;
    if (r->start) {
        TRY(gander_state_fork(r->start, &job->state, err));
        job->start_position = job->state->position;
    }
    return GANDER_OK;
}

gander_status job_create(const gander_model *model, const gander_request *request, Job **out,
                         gander_error *err)
{
    Job *job = mem_alloc(1, sizeof *job);
    if (!job)
        return FAIL_MEMORY(err);
    atomic_init(&job->cancelled, false);
    job->since = seconds_now();
    gander_status status = copy_request(job, model, request, err);
    if (status == GANDER_OK)
        *out = job;
    else
        job_free(job);
    return status;
}

void job_free(Job *job)
{
    if (!job)
        return;
    continuation_free(&job->reply);
    drafter_free(&job->drafter);
    gander_state_free(job->state);
    arena_free(&job->copies);
    free(job->halts);
    free(job->tokens.ids);
    free(job);
}

void job_add_halt(Job *job, size_t position, unsigned flags)
{
    size_t at = job->n_halts;
    while (at > 0 && job->halts[at - 1].position < position)
        at--;
    if (at > 0 && job->halts[at - 1].position == position) {
        job->halts[at - 1].flags |= flags;
    } else if (RESERVE(job->halts, job->halt_capacity, job->n_halts + 1)) {
        memmove(job->halts + at + 1, job->halts + at, (job->n_halts++ - at) * sizeof *job->halts);
        job->halts[at] = (Halt){position, flags};
    }
}

static void count_time(Job *job)
{
    gander_usage *usage = &job->usage;
    double now = seconds_now();
    *(job->phase == PHASE_WAITING   ? &usage->wait_seconds
      : job->phase == PHASE_READING ? &usage->prompt_seconds
                                    : &usage->reply_seconds) += now - job->since;
    job->since = now;
}

void job_enter(Job *job, Phase phase)
{
    count_time(job);
    job->phase = phase;
}

void job_tell(Job *job, gander_event_kind kind, const gander_piece *piece)
{
    count_time(job);
    gander_event event = {kind, &job->usage, piece};
    if (job->request.listener && !job->request.listener(job->request.user, &event))
        atomic_store(&job->cancelled, true);
}

bool job_check(Job *job, gander_status status)
{
    if (status == GANDER_ERROR_NOT_FINITE && job->state)
        job->state->invalid = true; /* So the cache does not take it. */
    if (status != GANDER_OK)
        job_enter(job, PHASE_DONE);
    return status == GANDER_OK;
}

void job_heed_cancellation(Job *job)
{
    if (job->phase > PHASE_REPLYING || !atomic_load(&job->cancelled))
        return;
    error_set(&job->error, GANDER_ERROR_CANCELLED, "interrupted");
    bool lacks_token = job->phase == PHASE_REPLYING && job_fed(job) < job->tokens.count;
    job_enter(job, lacks_token && job->request.keep_state ? PHASE_CLOSING : PHASE_DONE);
}
