#include "schedule/running.h"

#include "runtime/runner.h"
#include "runtime/source.h"

bool running_reserve(Running *running, size_t n_requests)
{
    StepInputs *inputs = &running->inputs;
    /* These arrays share one capacity, which only the last RESERVE may update. */
    size_t item_capacity = inputs->capacity, sampler_capacity = inputs->capacity;
    size_t drafting_capacity = inputs->capacity;
    return RESERVE(running->requests, running->capacity, n_requests) &&
           RESERVE(running->drafting, drafting_capacity, n_requests) &&
           RESERVE(inputs->items, item_capacity, n_requests) &&
           RESERVE(inputs->samplers, sampler_capacity, n_requests) &&
           RESERVE(inputs->requests, inputs->capacity, n_requests);
}

/* ---- Memory ----
 *
 * The requests and the prefix cache share one budget. The requests take what they need, and the
 * cache has the rest. */

enum {
    SAMPLER_BYTES_PER_LOGIT = 24,
    SNAPSHOTS_PER_SEQUENCE = 6,
    LEAST_CACHE_BYTES = 128 << 20,
    IMAGE_CACHE_SHARE = 8, /* Cached embeddings take at most an eighth of the budget. */
    /* So much working memory is not counted, and states that wait for the disk may pass the budget
     * by as much again. Otherwise a small budget would leave room for nothing at all. */
    ALLOWANCE = 12 << 20,
};

/* The activations and the rows of logits. Both stay as large as a step has ever needed them. */
static uint64_t working_bytes(const Running *running)
{
    const Program *program = running->runner->program, *encoder = running->runner->encoder.program;
    uint64_t bytes = running->inputs.n_touched_rows * running->inputs.vocabulary * sizeof(float);
    for (size_t set = 0; program && set < ROW_SET_COUNT; set++)
        bytes += program->arena_sizes[set] + (encoder ? encoder->arena_sizes[set] : 0);
    return bytes;
}

static uint64_t minus(uint64_t bytes, uint64_t taken)
{
    return bytes > taken ? bytes - taken : 0;
}

static uint64_t image_bytes(const Running *running)
{
    return running->image_cache.bytes + encoding_bytes(running->encoding);
}

/* At least an eighth of the budget is left for working memory, and for the program's own. */
static uint64_t state_budget(const Running *running)
{
    uint64_t memory = running->options->memory;
    uint64_t working = max_size(memory / 8, minus(working_bytes(running), ALLOWANCE));
    return minus(memory, working + drafts_bytes(&running->drafts) + image_bytes(running));
}

/* The model that drafts for this request, if that is a smaller one with a state of its own. */
static const gander_model *small_model_of(const Running *running, const Request *r)
{
    bool drafts = !running->options->no_drafts && !r->given.prompt_only && !request_has_hooks(r);
    return drafts ? running->model->draft.model : NULL;
}

/* The last page may be nearly empty. */
static uint64_t new_page_bytes(const gander_model *model, size_t n_tokens)
{
    return kv_bytes(model, min_size(n_tokens, model->info.context)) + model->page_bytes;
}

/* A state that the caller lends is not counted, and so is read only by a step that feeds it. A page
 * counts for the first request in `visit` that holds it. */
static Footprint measure(const Running *running, const Request *r, uint64_t visit)
{
    const gander_model *model = running->model, *small = small_model_of(running, r);
    Footprint f = {request_image_bytes(r)};
    if (!r->given.prompt_only)
        *(r->reply.sampler ? &f.own : &f.coming) +=
            SAMPLER_BYTES_PER_LOGIT * model->info.vocabulary;
    if (r->given.state)
        return f;
    if (r->start)
        f.own += state_own_bytes(r->start);
    *(r->state ? &f.own : &f.coming) +=
        state_own_bytes(r->state ? r->state : &(gander_state){model});
    if (r->state && r->phase != PHASE_WAITING)
        state_visit_pages(r->state, visit, &f.own, &f.cached);
    size_t n_source = r->n_fed ? 0 : r->given.source_length;
    f.coming += source_bytes(model, n_source) +
                new_page_bytes(model, minus(r->tokens.count, r->n_fed + n_source));
    if (small) {
        uint64_t has = reply_drafts_bytes(&r->drafts);
        f.own += has;
        f.coming += minus(
            state_own_bytes(&(gander_state){small}) + new_page_bytes(small, r->tokens.count), has);
    }
    return f;
}

/* What a request takes of the budget, as long as it runs or does not as it does now. */
static uint64_t demand_of(const Request *r)
{
    return r->footprint.own + r->footprint.cached + (r->is_running ? r->footprint.coming : 0);
}

void running_forget(Running *running, Request *r)
{
    running->total.own -= r->counted.own;
    running->total.coming -= r->counted.coming;
    r->counted = (Footprint){0};
}

/* A request that has no state yet may find its pages in the cache, so they must not push it out. */
static void count_in(Running *running, Request *r)
{
    r->counted = r->footprint;
    r->counted.coming = r->is_running && r->state ? r->footprint.coming : 0;
    running->total.own += r->counted.own;
    running->total.coming += r->counted.coming;
    running->largest = max_size(running->largest, demand_of(r));
}

void running_recount(Running *running, Request *r)
{
    running_forget(running, r);
    r->footprint = measure(running, r, ++running->n_visits);
    count_in(running, r);
}

uint64_t running_bytes(const Running *running)
{
    return running->total.own + running->total.coming + drafts_bytes(&running->drafts) +
           image_bytes(running);
}

static uint64_t cache_limit(const Running *running)
{
    const gander_model_info *info = &running->model->info;
    uint64_t snapshot = info->state_bytes + info->window_bytes + info->vocabulary * sizeof(float);
    uint64_t pages = kv_bytes(running->model, min_size(running->longest, info->context));
    size_t count = min_size(running->options->cached_sequences, UINT16_MAX);
    return count ? LEAST_CACHE_BYTES + count * (SNAPSHOTS_PER_SEQUENCE * snapshot + pages)
                 : UINT64_MAX;
}

/* States that wait for the disk may also use the memory that prompts have yet to fill. And since
 * one request runs whatever its size, its state may stay until it is written. */
PrefixCache *running_fit_cache(Running *running)
{
    PrefixCache *cache = &running->cache;
    uint64_t for_images = running->options->memory / IMAGE_CACHE_SHARE;
    image_cache_fit(&running->image_cache, running->options->cached_sequences
                                               ? min_size(for_images, LEAST_CACHE_BYTES)
                                               : for_images);
    uint64_t budget = state_budget(running);
    Footprint total = running->total;
    cache->room = min_size(minus(budget, total.own + total.coming), cache_limit(running));
    cache->room_to_write = minus(max_size(budget, running->largest) + ALLOWANCE, total.own);
    cache_fit(cache);
    return cache;
}

bool running_drop_caches(Running *running)
{
    bool had_any = running->cache.n_states || running->image_cache.count;
    cache_drop_states(&running->cache);
    image_cache_fit(&running->image_cache, 0);
    return had_any;
}

uint64_t device_refusals(const gander_model *model)
{
    gander_counts counts = {sizeof counts};
    gander_model_counts(model, &counts);
    return counts.refusals;
}

static bool must_leave(const Request *r, bool takes_all)
{
    return r->state && r->is_admitted && (takes_all || !r->is_running);
}

/* A KV page leaves the GPU only if state_count_pages() has counted every state that holds it. The
 * cache's states always are, so counting these requests meanwhile frees the pages they share. */
void running_leave_devices(Running *running, bool takes_all)
{
    Request **begin = running->known.items, **end = begin + running->known.count;
    for (Request **r = begin; r < end; r++)
        if (must_leave(*r, takes_all))
            state_count_pages((*r)->state, 1);
    cache_leave_devices(&running->cache);
    for (Request **r = begin; r < end; r++)
        if (must_leave(*r, takes_all))
            state_leave_devices((*r)->state, NULL); /* What cannot leave stays, and is valid. */
    for (Request **r = begin; r < end; r++)
        if (must_leave(*r, takes_all))
            state_count_pages((*r)->state, -1);
}

/* ---- Preemption ----
 *
 * A preempted request gives up its state, and keeps its tokens and its sampler. Once it is admitted
 * again, it prefills what the cache no longer has, and goes on as if nothing had happened. */

/* Hooks must not see a token twice, and they may have edited the state. A cancelled request is
 * about to end anyway. */
static bool can_recompute(const Request *r)
{
    return !r->given.state && !r->given.lockstep && !r->was_hooked &&
           (!r->given.start || r->start) && !atomic_load(&r->cancelled);
}

static void give_up_state(Running *running, Request *r)
{
    gander_state *state = r->state;
    r->state = NULL;
    r->n_to_recompute = max_size(r->n_to_recompute, r->n_fed);
    r->n_fed = 0;
    r->totals->preemptions++;
    reply_drafts_drop_state(&r->drafts);
    running_recount(running, r);
    gander_state_unmark(state);
    if (r->uses_cache)
        cache_adopt(running_fit_cache(running), r->salt, state);
    else
        gander_state_free(state);
}

/* A request that cannot be recomputed only stops growing. Returns the bytes that are gained. */
static uint64_t preempt(Running *running, Request *r)
{
    uint64_t before = demand_of(r);
    bool holds_state = r->state && r->phase != PHASE_WAITING;
    r->is_running = false;
    r->is_admitted = holds_state && !can_recompute(r);
    if (holds_state && !r->is_admitted) {
        give_up_state(running, r);
    } else {
        running_forget(running, r);
        count_in(running, r);
    }
    return minus(before, demand_of(r));
}

/* ---- Choosing ----
 *
 * Older requests come first, and each pass over the known ones is linear. */

/* A request is admitted only if every reply can then grow by this much, so that it is not preempted
 * again at once. */
enum { HEADROOM_TOKENS = 256 };

typedef struct Choosing {
    Running *running;
    uint64_t budget, demand;
    size_t count;       /* Of the requests that are to run. */
    size_t next_paused; /* No paused request from this index on has anything to give up. */
} Choosing;

static uint64_t headroom_of(const Running *running, const Request *r)
{
    if (r->given.prompt_only || r->given.state)
        return 0;
    const gander_model *small = small_model_of(running, r);
    size_t most = r->given.generate->max_tokens;
    size_t left = most ? most - min_size(most, r->usage.reply_tokens) : SIZE_MAX;
    left = min_size(left, HEADROOM_TOKENS);
    return kv_bytes(running->model, left) + (small ? kv_bytes(small, left) : 0);
}

/* Requests in lockstep pass every limit together, once the first of them runs. */
static bool follows_in_lockstep(const Request *r, const Request *previous)
{
    return r->given.lockstep && previous && in_same_group(r, previous);
}

static void keep_admitted(Choosing *c)
{
    Running *running = c->running;
    uint64_t visit = ++running->n_visits;
    const Request *previous = NULL;
    running->total = (Footprint){0};
    for (size_t i = 0; i < running->known.count; i++) {
        Request *r = running->known.items[i];
        r->is_paused = request_is_paused(r);
        r->is_running = r->is_admitted && !r->is_paused &&
                        (c->count < running->most_running || follows_in_lockstep(r, previous));
        bool holds_nothing = !r->is_admitted && !r->state && r->phase == PHASE_WAITING;
        r->footprint = holds_nothing ? (Footprint){0} : measure(running, r, visit);
        count_in(running, r);
        c->demand += demand_of(r);
        c->count += r->is_running;
        previous = r->is_running ? r : previous;
    }
}

/* Preempts paused requests, newest first, until `bytes` more fit. Returns whether they do. */
static bool take_from_paused(Choosing *c, uint64_t bytes)
{
    while (c->demand + bytes > c->budget && c->next_paused > 0) {
        Request *r = c->running->known.items[--c->next_paused];
        if (r->is_paused && r->is_admitted)
            c->demand -= preempt(c->running, r);
    }
    return c->demand + bytes <= c->budget;
}

/* One request always runs, whatever its size. */
static void preempt_newest(Choosing *c)
{
    const RequestQueue *known = &c->running->known;
    for (size_t i = known->count; i-- > 0 && c->demand > c->budget;) {
        Request *r = known->items[i];
        bool must_stay = r->given.lockstep || r->given.state || (r->is_running && c->count == 1);
        if (!r->is_admitted || must_stay)
            continue;
        c->count -= r->is_running;
        c->demand -= preempt(c->running, r);
    }
}

/* No request overtakes an older one that waits for memory. */
static void admit(Choosing *c)
{
    Running *running = c->running;
    uint64_t headroom = 0;
    for (size_t i = 0; i < running->known.count; i++)
        if (running->known.items[i]->is_running)
            headroom += headroom_of(running, running->known.items[i]);
    const Request *previous = NULL;
    for (size_t i = 0; i < running->known.count; i++) {
        Request *r = running->known.items[i];
        previous = r->is_running ? r : previous;
        if (r->is_admitted || r->is_paused)
            continue;
        bool follows = follows_in_lockstep(r, previous);
        if (follows ? !running_reserve(running, c->count + 1) : c->count >= running->most_running)
            return;
        uint64_t coming = measure(running, r, 0).coming;
        headroom += headroom_of(running, r);
        if (!take_from_paused(c, coming + headroom) && c->count && !follows)
            return;
        r->is_admitted = r->is_running = true;
        running_recount(running, r);
        c->demand += coming;
        c->count++;
        previous = r;
    }
}

void running_choose(Running *running)
{
    Choosing c = {running, state_budget(running), .next_paused = running->known.count};
    if (!cache_has_unwritten(&running->cache))
        running->largest = 0;
    keep_admitted(&c);
    if (!take_from_paused(&c, 0))
        preempt_newest(&c);
    admit(&c);
    running->count = 0;
    for (size_t i = 0; i < running->known.count; i++) {
        Request *r = running->known.items[i];
        r->is_running = r->is_running && running_reserve(running, running->count + 1);
        if (r->is_running)
            running->requests[running->count++] = r;
    }
}

bool running_may_idle(const Running *running, const Request *r)
{
    if (running->count || !running->total.own)
        return !running->count;
    Footprint f = measure(running, r, 0);
    return running->total.own + f.own + f.cached + f.coming <= state_budget(running);
}

void running_add_idle(Running *running, Request *r)
{
    running->known.items[running->known.count++] = running->requests[running->count++] = r;
    r->is_admitted = r->is_running = true;
    r->counted = (Footprint){0};
    running_recount(running, r);
}
