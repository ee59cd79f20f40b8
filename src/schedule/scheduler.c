#include "schedule/scheduler.h"

#include "base/machine.h"

enum {
    DEFAULT_RUNNING = 32,
    DEFAULT_WAITING = 256,
    DEFAULT_LOGIT_ROWS = 64,
    MOST_RUNNING = 1 << 16,
    MOST_LOGIT_ROWS = 1024,
    MOST_IDLE = 64,
    WORTH_TRIMMING = 16 << 20,
};

/* A step with nothing to compute waits this long for the disk, and then looks for new requests. */
static const double DISK_WAIT_SECONDS = 0.002;

/* Logits may take a sixteenth of the budget. Fewer rows only mean more steps. */
static size_t logit_rows_for(const gander_scheduler_options *o, const gander_model *model)
{
    enum { ALWAYS_AFFORDABLE = 8 << 20 };
    size_t wanted = o->logit_rows ? min_size(o->logit_rows, MOST_LOGIT_ROWS) : DEFAULT_LOGIT_ROWS;
    size_t row_bytes = model->info.vocabulary * sizeof(float);
    return min_size(wanted, divide_up(max_size(o->memory / 16, ALWAYS_AFFORDABLE), row_bytes));
}

static gander_status set_up(gander_scheduler *s, gander_runner *runner,
                            const gander_scheduler_options *given, gander_error *err)
{
    gander_scheduler_options *o = &s->options;
    s->running = (Running){runner->model};
    TRY(check_takes_tokens(runner->model, err));
    TRY(options_read(o, sizeof *o, given, err));
    if (o->no_cache && o->cache_folder)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "a cache folder needs the cache to be on");
    if (o->origin && (o->cache_folder || o->origin->model != runner->model || o->origin->invalid))
        return FAIL(
            err, GANDER_ERROR_ARGUMENT,
            "an origin is a valid state of the runner's model, and excludes a cache folder");
    if (o->origin && has_encoder(runner->model))
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "an encoder-decoder reads each prompt whole, so prompts cannot start from a "
                    "saved state; leave it out");
    if (o->origin) {
        TRY(gander_state_fork(o->origin, &s->origin, err));
        TRY(state_unshare(s->origin, err));
        o->origin = s->origin;
    }
    o->max_running = o->max_running ? min_size(o->max_running, MOST_RUNNING) : DEFAULT_RUNNING;
    o->max_waiting = o->max_waiting ? min_size(o->max_waiting, SIZE_MAX / 2) : DEFAULT_WAITING;
    o->memory = o->memory ? o->memory : min_size(usable_memory() / 4 + 1, (size_t)8 << 30);
    o->logit_rows = logit_rows_for(o, runner->model);
    s->memory = o->memory;
    if (!running_open(&s->running, runner, o))
        return FAIL_MEMORY(err);
    return cache_open(&s->running.cache, runner->model, o->cache_folder,
                      o->folder_bytes ? o->folder_bytes : (uint64_t)16 << 30,
                      salt_of(o->inheriting_salt), err);
}

/* Shows the stepping thread's counts to the other threads. */
static void publish(gander_scheduler *s)
{
    const PrefixCache *cache = &s->running.cache;
    s->totals.memory_used = running_bytes(&s->running) + cache_bytes(cache);
    s->totals.snapshots = cache->n_states;
    s->totals.evictions = cache->evictions;
    s->totals.idle_jobs = s->idle_request != NULL;
    mutex_lock(&s->lock);
    s->published = s->totals;
    mutex_unlock(&s->lock);
}

gander_status gander_scheduler_create(gander_runner *runner,
                                      const gander_scheduler_options *options,
                                      gander_scheduler **out, gander_error *err)
{
    *out = NULL;
    gander_scheduler *s = mem_alloc(1, sizeof *s);
    if (!s)
        return FAIL_MEMORY(err);
    *s = (gander_scheduler){.lock = MUTEX_INITIALIZER, .has_work = CONDITION_INITIALIZER};
    gander_status status = set_up(s, runner, options, err);
    if (status != GANDER_OK) {
        gander_scheduler_free(s);
        return status;
    }
    publish(s);
    *out = s;
    return GANDER_OK;
}

/* The caller holds the lock, for this and for the next three functions. */
static void announce_work(gander_scheduler *s)
{
    s->may_step = true;
    condition_broadcast(&s->has_work);
}

static Request *find_request(const gander_scheduler *s, uint64_t id)
{
    size_t low = 0, high = s->queue.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (s->queue.items[middle]->id < id)
            low = middle + 1;
        else
            high = middle;
    }
    return low < s->queue.count && s->queue.items[low]->id == id ? s->queue.items[low] : NULL;
}

static Request *dequeue(RequestQueue *queue, size_t index)
{
    Request **at = queue->items + index, *r = *at;
    memmove(at, at + 1, (--queue->count - index) * sizeof(Request *));
    return r;
}

static gander_status enqueue(gander_scheduler *s, Request *r, gander_error *err)
{
    RequestQueue *queue = r->given.when_idle ? &s->idle : &s->queue;
    if (queue == &s->queue && queue->count >= s->options.max_running + s->options.max_waiting)
        return FAIL(err, GANDER_ERROR_BUSY, "the queue is full, with %zu requests; try again later",
                    queue->count);
    if (!RESERVE(queue->items, queue->capacity, queue->count + 1))
        return FAIL_MEMORY(err);
    if (queue == &s->idle && queue->count == MOST_IDLE)
        request_free(dequeue(queue, 0));
    size_t at = queue->count++;
    for (; at > 0 && queue->items[at - 1]->id > r->id; at--) /* A preempted one keeps its place. */
        queue->items[at] = queue->items[at - 1];
    queue->items[at] = r;
    announce_work(s);
    return GANDER_OK;
}

gander_status gander_scheduler_submit(gander_scheduler *s, const gander_request *request,
                                      uint64_t *id, gander_error *err)
{
    Request *r;
    TRY(gander_model_check_devices(s->running.model, err));
    TRY(gander_model_check_files(s->running.model, err));
    TRY(request_create(s->running.model, request, &r, err));
    r->totals = &s->totals;
    mutex_lock(&s->lock);
    r->id = ++s->last_id;
    if (id)
        *id = r->id;
    gander_status status = enqueue(s, r, err);
    mutex_unlock(&s->lock);
    if (status != GANDER_OK)
        request_free(r);
    return status;
}

void gander_scheduler_cancel(gander_scheduler *s, uint64_t id)
{
    mutex_lock(&s->lock);
    Request *r = find_request(s, id);
    if (r) {
        atomic_store(&r->cancelled, true);
        announce_work(s);
    }
    mutex_unlock(&s->lock);
}

void gander_scheduler_pause(gander_scheduler *s, uint64_t id, bool is_paused)
{
    mutex_lock(&s->lock);
    Request *r = find_request(s, id);
    if (r && atomic_exchange(&r->paused, is_paused) != is_paused)
        announce_work(s);
    mutex_unlock(&s->lock);
}

void gander_scheduler_set_memory(gander_scheduler *s, uint64_t bytes)
{
    mutex_lock(&s->lock);
    s->memory = bytes;
    announce_work(s);
    mutex_unlock(&s->lock);
}

/* Gives the request's state to the cache. Returns it, or a copy, if the listener asked for it. */
static gander_state *hand_over_state(gander_scheduler *s, Request *r)
{
    gander_state *state = r->state, *copy = NULL;
    bool is_wanted = state && r->given.keep_state &&
                     r->usage.read_tokens == r->usage.prompt_tokens &&
                     (!r->error.status || r->error.status == GANDER_ERROR_CANCELLED);
    if (is_wanted && !r->uses_cache && !state->invalid) {
        r->state = NULL;
        gander_state_unmark(state);
        return state;
    }
    if (!state || !r->uses_cache) {
        request_drop_state(r);
        return NULL;
    }
    r->state = NULL;
    if (is_wanted)
        gander_state_fork(state, &copy, &r->error);
    /* The mark is worth its memory only if it lets the cache go back to before a stop string. */
    state->mark.is_set &= r->reply.piece.finish == GANDER_FINISH_STOP;
    cache_adopt(running_fit_cache(&s->running), r->salt, state);
    if (r->given.when_idle && !r->error.status)
        cache_touch(&s->running.cache, r->salt, request_keys(r), r->tokens.count);
    return copy;
}

/* Sends the last event of a request that is no longer in any list, and frees it. */
static void end_request(gander_scheduler *s, Request *r)
{
    running_release(&s->running, r);
    running_forget(&s->running, r);
    gander_event event = {GANDER_EVENT_END, &r->usage, .state = hand_over_state(s, r)};
    event.error = r->error.status ? &r->error : NULL;
    s->totals.requests += !r->given.when_idle;
    publish(s); /* First, so that a client that has its reply finds it counted. */
    if (r->given.listener)
        r->given.listener(r->given.user, &event);
    else
        gander_state_free(event.state);
    request_free(r);
}

static void count_request(gander_scheduler_stats *counts, const Request *r)
{
    counts->paused += r->is_paused;
    counts->running += r->is_running || (r->is_paused && r->phase != PHASE_WAITING);
}

/* Takes the requests out of the queue that are done, or that were cancelled while they did not run.
 * Returns them as a list, oldest first. */
static Request *dequeue_ended(gander_scheduler *s)
{
    Request *ended = NULL, **link = &ended;
    size_t n_left = 0;
    s->totals.running = s->totals.paused = 0;
    mutex_lock(&s->lock);
    for (size_t i = 0; i < s->queue.count; i++) {
        Request *r = s->queue.items[i];
        if (r->phase == PHASE_WAITING || !r->is_running)
            request_apply_cancel(r);
        if (r->phase == PHASE_DONE) {
            *link = r;
            link = &r->next_ended;
        } else {
            s->queue.items[n_left++] = r;
            count_request(&s->totals, r);
        }
    }
    s->queue.count = n_left;
    s->published.running = s->totals.running;
    mutex_unlock(&s->lock);
    return ended;
}

/* Returns whether any request ended. */
static bool end_finished_requests(gander_scheduler *s)
{
    Running *running = &s->running;
    Request *ended = dequeue_ended(s);
    bool any = ended;
    while (ended) {
        Request *r = ended;
        ended = r->next_ended;
        if (r->is_admitted && running->most_running < s->options.max_running)
            running->most_running++;
        end_request(s, r);
    }
    return any;
}

static Request *take_idle_request(gander_scheduler *s)
{
    Request *r = s->idle_request;
    s->idle_request = NULL;
    return r;
}

/* The idle request goes back to its queue, and the cache keeps what it has computed. */
static void preempt_idle_request(gander_scheduler *s)
{
    Request *r = take_idle_request(s);
    running_release(&s->running, r);
    if (r->state && r->uses_cache)
        cache_adopt(running_fit_cache(&s->running), r->salt, r->state);
    else
        gander_state_free(r->state);
    r->state = NULL;
    r->n_fed = r->n_snapshot_points = 0;
    r->lookup = (LookupProgress){0};
    request_enter(r, PHASE_WAITING);
    mutex_lock(&s->lock);
    if (enqueue(s, r, NULL) != GANDER_OK)
        request_free(r);
    mutex_unlock(&s->lock);
}

/* The newest idle request runs, if no ordinary one does. */
static void choose_idle_request(gander_scheduler *s)
{
    bool is_busy = s->running.count > 0;
    mutex_lock(&s->lock);
    uint64_t newest = s->idle.count ? s->idle.items[s->idle.count - 1]->id : 0;
    mutex_unlock(&s->lock);
    if (s->idle_request &&
        (newest > s->idle_request->id || !running_may_idle(&s->running, s->idle_request)))
        preempt_idle_request(s);
    mutex_lock(&s->lock);
    for (size_t i = 0; is_busy && i < s->idle.count; i++)
        s->idle.items[i]->overtaken = true;
    if (!s->idle_request && s->idle.count &&
        running_may_idle(&s->running, s->idle.items[s->idle.count - 1])) {
        s->idle_request = dequeue(&s->idle, s->idle.count - 1);
        s->published.idle_jobs = 1;
    }
    mutex_unlock(&s->lock);
    if (s->idle_request)
        running_add_idle(&s->running, s->idle_request);
}

/* The choice is made from a copy of the queue, so that other threads need not wait for it. Without
 * memory for a longer copy, the newest requests wait. One place is left for an idle request. */
static void choose_requests(gander_scheduler *s)
{
    RequestQueue *known = &s->running.known;
    mutex_lock(&s->lock);
    s->options.memory = s->memory;
    RESERVE(known->items, known->capacity, s->queue.count + 1);
    known->count = min_size(s->queue.count, known->capacity - 1);
    if (known->count)
        memcpy((void *)known->items, (void *)s->queue.items, known->count * sizeof(Request *));
    mutex_unlock(&s->lock);
    running_choose(&s->running);
    s->totals.running = s->totals.paused = 0;
    for (size_t i = 0; i < known->count; i++)
        count_request(&s->totals, known->items[i]);
    choose_idle_request(s);
}

/* After a GPU has run out of memory, the newest request waits, with its state in host memory. */
static void suspend_newest_request(Running *running)
{
    running->most_running = max_size(min_size(running->most_running, running->count) - 1, 1);
    running->requests[--running->count]->is_running = false;
    running_leave_devices(running, false);
}

/* Memory that the budget no longer covers must reach the system, so that others can have it. */
static void fit_to_budget(gander_scheduler *s, uint64_t old_budget)
{
    uint64_t before = s->totals.memory_used;
    running_fit_cache(&s->running);
    publish(s);
    if (s->options.memory < old_budget && before >= s->totals.memory_used + WORTH_TRIMMING)
        mem_trim();
}

bool gander_scheduler_step(gander_scheduler *s)
{
    Running *running = &s->running;
    uint64_t old_budget = s->options.memory, old_steps = s->totals.steps;
    mutex_lock(&s->lock);
    s->may_step = false;
    mutex_unlock(&s->lock);
    bool has_worked = end_finished_requests(s);
    cache_collect(&running->cache);
    choose_requests(s);
    fit_to_budget(s, old_budget);
    if (running->count) {
        has_worked = true;
        if (!running_step(running))
            suspend_newest_request(running);
        end_finished_requests(s);
        if (s->idle_request && s->idle_request->phase == PHASE_DONE)
            end_request(s, take_idle_request(s));
        publish(s);
    }
    bool awaits_disk = cache_awaits_disk(&running->cache);
    if (awaits_disk && s->totals.steps == old_steps)
        cache_wait(&running->cache, seconds_now() + DISK_WAIT_SECONDS);
    mutex_lock(&s->lock);
    s->may_step |=
        awaits_disk || (has_worked && (s->queue.count || s->idle.count || s->idle_request));
    mutex_unlock(&s->lock);
    return has_worked || awaits_disk;
}

void gander_scheduler_wait(gander_scheduler *s)
{
    mutex_lock(&s->lock);
    while (!s->woken && !s->may_step)
        condition_wait(&s->has_work, &s->lock);
    s->woken = false;
    mutex_unlock(&s->lock);
}

void gander_scheduler_wake(gander_scheduler *s)
{
    mutex_lock(&s->lock);
    s->woken = true;
    condition_broadcast(&s->has_work);
    mutex_unlock(&s->lock);
}

void gander_scheduler_describe(gander_scheduler *s, gander_scheduler_stats *stats)
{
    mutex_lock(&s->lock);
    gander_scheduler_stats now = s->published;
    now.memory = s->memory;
    now.waiting = s->queue.count - now.running;
    now.idle_jobs += s->idle.count;
    mutex_unlock(&s->lock);
    if (s->running.cache.folder)
        folder_describe(s->running.cache.folder, &now);
    options_write(stats, &now, sizeof now);
}

static void cancel_all(gander_scheduler *s)
{
    if (s->idle_request) {
        request_check(s->idle_request, FAIL_CANCELLED(&s->idle_request->error));
        end_request(s, take_idle_request(s));
    }
    while (s->queue.count) { /* A listener may submit more as its request ends. */
        for (size_t i = 0; i < s->queue.count; i++) {
            s->queue.items[i]->given.keep_state = false;
            request_check(s->queue.items[i], FAIL_CANCELLED(&s->queue.items[i]->error));
        }
        end_finished_requests(s);
    }
    while (s->idle.count)
        request_free(s->idle.items[--s->idle.count]);
}

void gander_scheduler_free(gander_scheduler *s)
{
    if (!s)
        return;
    cancel_all(s);
    running_close(&s->running);
    gander_state_free(s->origin);
    free(s->queue.items);
    free(s->idle.items);
    free(s);
}
