/* One step for all running jobs: every reply gets a token, and prompts get what is left. */
#include "schedule/scheduler.h"

enum {
    PROMPT_BESIDE_REPLIES = 128, /* Enough for an efficient GEMM, and a short pause for them. */
    IDLE_TOKENS = 32,            /* A request that arrives waits for no more than these. */
};

float *take_logit_rows(gander_scheduler *s, size_t count)
{
    s->n_logit_rows += count;
    return s->logits + (s->n_logit_rows - count) * s->model->info.vocabulary;
}

void add_share(gander_scheduler *s, Job *job, gander_input input)
{
    input.size = sizeof input;
    input.state = job->state;
    s->shares[s->n_inputs].job = job;
    s->draws[s->n_inputs] = NULL;
    s->inputs[s->n_inputs++] = input;
}

static bool is_replying(const Job *job)
{
    return job->phase == PHASE_REPLYING || job->phase == PHASE_CLOSING;
}

static bool has_share(const gander_scheduler *s, const Job *job)
{
    for (size_t i = 0; i < s->n_inputs; i++)
        if (s->shares[i].job == job)
            return true;
    return false;
}

/* Short pieces go first, with up to half of the tokens, so that they do not wait for a long prompt.
 * The rest goes by age, since a prompt is of use only once it is whole. */
static void plan_prompts(gander_scheduler *s, size_t most)
{
    size_t taken = 0;
    for (size_t i = 0; i < s->n_running; i++) {
        Job *job = s->running[i];
        if (job->phase == PHASE_READING && taken + tokens_to_halt(job) <= most / 2)
            taken += plan_reading(s, job, most);
    }
    for (size_t i = 0; i < s->n_running; i++)
        if (s->running[i]->phase == PHASE_READING && !has_share(s, s->running[i]))
            taken += plan_reading(s, s->running[i], most - taken);
}

/* On a GPU, marking a recurrent state copies it to the host. And a draft would count as a prompt.
 */
static bool drafts_pay(const gander_model *model)
{
    const Device *device = &model->device;
    return !device->separates_prefill && !(device->has_own_memory && model->info.state_bytes);
}

static void plan(gander_scheduler *s)
{
    size_t n_replying = 0, n_reading = 0, chunk = s->model->info.chunk;
    for (size_t i = 0; i < s->n_running; i++) {
        n_replying += is_replying(s->running[i]);
        n_reading += s->running[i]->phase == PHASE_READING;
    }
    /* Beside a prompt, the step is bound by arithmetic, and a draft has nothing to gain. */
    bool may_draft =
        !s->options.no_drafts && !s->runner->hooks.count && n_reading == 0 && drafts_pay(s->model);
    s->n_inputs = s->n_logit_rows = 0;
    for (size_t i = 0; i < s->n_running; i++)
        if (is_replying(s->running[i]))
            plan_replying(s, s->running[i], n_replying, may_draft);
    plan_prompts(s, min_size(chunk, s->idle_job  ? IDLE_TOKENS
                                    : n_replying ? PROMPT_BESIDE_REPLIES
                                                 : chunk));
}

/* A full GPU loses nothing. The cache moves to the host; then the newest job must wait there, for
 * which this returns false; and a job alone moves out and in again, which packs its memory. Each
 * call on a GPU is one batch, so that a lack of memory leaves every state as it was. */
static bool run(gander_scheduler *s)
{
    for (size_t done = 0, n_clearings = 0; done < s->n_inputs;) {
        size_t count = inputs_for_one_step(s->runner, s->inputs + done, s->n_inputs - done);
        uint64_t refusals = device_refusals(s);
        gander_error err;
        gander_status status =
            step_and_draw(s->runner, s->inputs + done, s->draws + done, count, &err);
        if (status == GANDER_OK) {
            done += count;
        } else if (status == GANDER_ERROR_MEMORY && device_refusals(s) == refusals) {
            make_host_room(s, &err);
        } else if (status != GANDER_ERROR_MEMORY || n_clearings == 2) {
            fail_inputs(s, done, &err);
        } else if (n_clearings == 0 || s->n_running == 1) {
            leave_devices(s, n_clearings++ ? 0 : s->n_running);
        } else {
            s->n_inputs = done;
            return false;
        }
    }
    return true;
}

void step_jobs(gander_scheduler *s)
{
    for (size_t i = 0; s->runner->hooks.count && i < s->n_running; i++)
        s->running[i]->uses_cache = false; /* A hook may have come since the job began. */
    for (size_t i = 0; i < s->n_running; i++)
        if (s->running[i]->phase == PHASE_WAITING)
            begin_reading(s, s->running[i]);
    for (size_t i = 0; i < s->n_running; i++)
        job_heed_cancellation(s->running[i]);
    plan(s);
    fit_cache(s);
    bool has_room = run(s);
    s->totals.steps += s->n_inputs > 0;
    for (size_t i = 0; i < s->n_inputs; i++) {
        Job *job = s->shares[i].job;
        job->usage.shifts += job->state->dropped > job->usage.dropped_tokens;
        job->usage.dropped_tokens = job->state->dropped;
        (job->phase == PHASE_READING ? take_reading : take_replying)(s, job, &s->inputs[i]);
    }
    if (!has_room)
        pause_newest_job(s);
}
