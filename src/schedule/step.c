#include "schedule/step.h"

#include "runtime/runner.h"
#include "schedule/decode.h"
#include "schedule/prefill.h"

enum {
    PREFILL_BESIDE_DECODE = 128, /* Enough for an efficient GEMM, and a short delay for replies. */
    IDLE_TOKENS = 32, /* A request that arrives waits for no more idle work than these tokens. */
};

/* The running requests that are in_same_group() as `oldest`. */
typedef struct Group {
    Stepper *stepper;
    Running *running;
    Request *oldest;
    gander_runner *runner;
    size_t n_prefilling, n_decoding;
} Group;

static size_t logit_bytes(const StepInputs *inputs)
{
    return inputs->most_logit_rows * inputs->vocabulary * sizeof *inputs->logits;
}

bool stepper_open(Stepper *stepper, gander_runner *runner, size_t most_logit_rows)
{
    *stepper = (Stepper){runner, .inputs.most_logit_rows = most_logit_rows,
                         .inputs.vocabulary = runner->model->info.vocabulary};
    return (stepper->inputs.logits = pages_alloc(logit_bytes(&stepper->inputs)));
}

void stepper_close(Stepper *stepper)
{
    gander_runner_free(stepper->spare);
    pages_free(stepper->inputs.logits, logit_bytes(&stepper->inputs));
    free(stepper->inputs.items);
    free(stepper->inputs.draws);
    free(stepper->inputs.requests);
}

bool stepper_reserve(Stepper *stepper, size_t n_requests)
{
    StepInputs *inputs = &stepper->inputs;
    size_t of_items = inputs->capacity, of_draws = inputs->capacity;
    return RESERVE(inputs->items, of_items, n_requests) &&
           RESERVE(inputs->draws, of_draws, n_requests) &&
           RESERVE(inputs->requests, inputs->capacity, n_requests);
}

static void drop_spare(Stepper *stepper)
{
    gander_runner_free(stepper->spare);
    stepper->spare = NULL;
}

void stepper_release(Stepper *stepper, Request *r)
{
    gander_runner *runner = r->hooked_runner;
    r->hooked_runner = NULL;
    /* After a pass of more than a chunk, it would hold on to too much working memory. */
    if (runner && !stepper->spare && runner->chunk <= runner->model->info.chunk) {
        gander_hooks_clear(runner);
        stepper->spare = runner;
    } else {
        gander_runner_free(runner);
    }
}

static bool is_prefilling(const Group *g, const Request *r)
{
    return r->phase == PHASE_PREFILL && in_same_group(r, g->oldest);
}

static bool is_decoding(const Group *g, const Request *r)
{
    return (r->phase == PHASE_DECODE || r->phase == PHASE_LAST_TOKEN) &&
           in_same_group(r, g->oldest);
}

/* Hooks on requests in lockstep see all of a step's tokens at once. */
static bool takes_one_pass(const Group *g)
{
    return g->oldest->given.lockstep && request_has_hooks(g->oldest);
}

/* Gives a hooked group a runner that has the hooks for this step. */
static gander_status attach_hooks(Group *g, gander_error *err)
{
    Request *r = g->oldest;
    bool decodes = r->given.decode_hooks && !g->n_prefilling;
    if (r->hooked_runner && r->has_decode_hooks == decodes)
        return GANDER_OK;
    if (!r->hooked_runner) {
        r->hooked_runner = g->stepper->spare;
        g->stepper->spare = NULL;
    }
    if (!r->hooked_runner)
        TRY(gander_runner_create(g->running->model, &r->hooked_runner, err));
    gander_hooks_clear(r->hooked_runner);
    r->has_decode_hooks = decodes;
    const gander_hook_options *hooks = decodes ? r->given.decode_hooks : r->given.hooks;
    for (size_t i = 0; i < (decodes ? r->given.n_decode_hooks : r->given.n_hooks); i++) {
        const void *hook = (const uint8_t *)hooks + i * hooks->size;
        gander_status status = gander_hook_attach(r->hooked_runner, hook, NULL, err);
        if (status != GANDER_OK) {
            stepper_release(g->stepper, r);
            return status;
        }
    }
    return GANDER_OK;
}

/* Short prompts go first, with up to half of the tokens, so that they do not wait for a long one.
 * The rest goes to the oldest, since a prompt is of use only once it is whole. */
static void plan_prefill(Group *g, size_t most)
{
    StepInputs *inputs = &g->stepper->inputs;
    Request **requests = g->running->requests;
    size_t taken = 0;
    for (size_t i = 0; i < g->running->count; i++)
        if (is_prefilling(g, requests[i]) && taken + prefill_tokens_ahead(requests[i]) <= most / 2)
            taken += prefill_plan(inputs, requests[i], most);
    for (size_t i = 0; i < g->running->count; i++)
        if (is_prefilling(g, requests[i]) && !requests[i]->has_input)
            taken += prefill_plan(inputs, requests[i], most - taken);
}

/* On a GPU, marking a recurrent state copies it to the host. And with a device for prefill, a draft
 * would be sent there like a prompt. */
static bool drafts_pay(const gander_model *model)
{
    const Device *device = &model->device;
    return !device->separates_prefill && !(device->has_own_memory && model->info.state_bytes);
}

static void plan(Group *g)
{
    const Running *running = g->running;
    const gander_request *given = &g->oldest->given;
    StepInputs *inputs = &g->stepper->inputs;
    /* Beside a prompt, the step is bound by arithmetic, and a draft has nothing to gain. */
    bool may_draft = !running->options->no_drafts && !request_has_hooks(g->oldest) &&
                     !g->stepper->runner->hooks.count && !g->n_prefilling &&
                     drafts_pay(running->model);
    bool decode_waits = g->n_prefilling && (given->decode_hooks || given->lockstep);
    inputs->count = inputs->n_logit_rows = 0;
    for (size_t i = 0; !decode_waits && i < running->count; i++)
        if (is_decoding(g, running->requests[i]))
            decode_plan(inputs, running->requests[i], g->n_decoding, may_draft);
    size_t chunk = running->model->info.chunk;
    plan_prefill(g, takes_one_pass(g)  ? SIZE_MAX
                    : given->when_idle ? min_size(chunk, IDLE_TOKENS)
                    : inputs->count    ? min_size(chunk, PREFILL_BESIDE_DECODE)
                                       : chunk);
}

/* Ends the requests of the inputs from index `first` on. */
static void fail_inputs(StepInputs *inputs, size_t first, const gander_error *err)
{
    while (inputs->count > first) {
        Request *r = inputs->requests[--inputs->count];
        r->error = *err;
        request_check(r, err->status);
    }
}

/* When the system has less memory than the budget, the cache goes first, and then the last request.
 * Requests in lockstep go all together. */
static void make_host_room(Group *g, size_t n_done, const gander_error *err)
{
    PrefixCache *cache = &g->running->cache;
    StepInputs *inputs = &g->stepper->inputs;
    if (cache->n_states) {
        cache->room = 0;
        cache_make_room(cache, 0);
        return;
    }
    Request *last = inputs->requests[inputs->count - 1];
    fail_inputs(inputs, last->given.lockstep ? n_done : inputs->count - 1, err);
    request_drop_state(last); /* Now, or the others would find no more room than before. */
}

static uint64_t device_refusals(const gander_model *model)
{
    gander_counts counts = {sizeof counts};
    gander_model_counts(model, &counts);
    return counts.refusals;
}

/* Runs the inputs. On a GPU each call of the runner is a single batch, so that a lack of memory
 * leaves every state as it was, and can be answered in stages. First the cache moves to the host.
 * Next the newest request must pause there, for which this returns false. A request that is alone
 * moves out and in again instead, which packs its memory. */
static bool run(Group *g)
{
    Running *running = g->running;
    StepInputs *inputs = &g->stepper->inputs;
    for (size_t done = 0, n_moves = 0; done < inputs->count;) {
        size_t count = inputs_for_one_step(g->runner, inputs->items + done, inputs->count - done);
        uint64_t refusals = device_refusals(running->model);
        gander_error err;
        gander_status status =
            step_and_draw(g->runner, inputs->items + done, inputs->draws + done, count, &err);
        if (status == GANDER_OK) {
            done += count;
        } else if (status == GANDER_ERROR_MEMORY && g->stepper->spare) {
            drop_spare(g->stepper);
        } else if (status == GANDER_ERROR_MEMORY && device_refusals(running->model) == refusals) {
            make_host_room(g, done, &err);
        } else if (status != GANDER_ERROR_MEMORY || n_moves == 2) {
            fail_inputs(inputs, done, &err);
        } else if (n_moves == 0 || running->count == 1 || g->oldest->given.lockstep) {
            running_leave_devices(running, n_moves++ ? 0 : running->count);
        } else {
            inputs->count = done;
            return false;
        }
    }
    return true;
}

static void finish(Group *g)
{
    const StepInputs *inputs = &g->stepper->inputs;
    g->oldest->totals->steps += inputs->count > 0;
    for (size_t i = 0; i < inputs->count; i++) {
        Request *r = inputs->requests[i];
        r->n_fed += inputs->items[i].n_tokens;
        r->position = r->state->position;
        r->usage.shifts += r->state->dropped > r->usage.dropped_tokens;
        r->usage.dropped_tokens = r->state->dropped;
        if (r->phase == PHASE_PREFILL)
            prefill_finish(g->running, r, &inputs->items[i]);
        else
            decode_finish(r, &inputs->items[i]);
    }
}

static bool step_group(Group *g)
{
    for (size_t i = 0; i < g->running->count; i++) {
        Request *r = g->running->requests[i];
        r->has_stepped |= in_same_group(r, g->oldest);
        g->n_prefilling += is_prefilling(g, r);
        g->n_decoding += is_decoding(g, r);
    }
    plan(g);
    StepInputs *inputs = &g->stepper->inputs;
    if (inputs->count && request_has_hooks(g->oldest)) {
        gander_error err;
        if (attach_hooks(g, &err) != GANDER_OK)
            fail_inputs(inputs, 0, &err);
        g->runner = g->oldest->hooked_runner;
    }
    size_t n_tokens = 0;
    for (size_t i = 0; takes_one_pass(g) && i < inputs->count; i++)
        n_tokens += inputs->items[i].n_tokens;
    if (n_tokens && n_tokens > g->runner->chunk)
        gander_runner_set_chunk(g->runner, n_tokens);
    running_fit_cache(g->running);
    bool has_room = run(g);
    finish(g);
    return has_room;
}

bool stepper_run(Stepper *stepper, Running *running)
{
    Request **requests = running->requests;
    for (size_t i = 0; i < running->count; i++) {
        Request *r = requests[i];
        r->has_stepped = r->has_input = false;
        if (r->phase == PHASE_WAITING)
            r->uses_cache = !running->options->no_cache && !r->state && !request_has_hooks(r);
        if (stepper->runner->hooks.count) /* They may have come after the request began. */
            r->uses_cache = false;
        if (r->uses_cache)
            running->longest = max_size(running->longest, r->tokens.count);
    }
    for (size_t i = 0; i < running->count; i++)
        if (requests[i]->phase == PHASE_WAITING)
            prefill_begin(running, requests[i]);
    for (size_t i = 0; i < running->count; i++)
        request_apply_cancel(requests[i]);
    for (size_t i = 0; i < running->count; i++)
        if (!requests[i]->has_stepped &&
            !step_group(&(Group){stepper, running, requests[i], stepper->runner}))
            return false;
    return true;
}
