#include "schedule/scheduler.h"

#include "base/machine.h"

enum {
    DEFAULT_RUNNING = 32,
    DEFAULT_WAITING = 256,
    DEFAULT_LOGIT_ROWS = 64,
    MOST_RUNNING = 1 << 16,
    MOST_LOGIT_ROWS = 1024,
    MOST_IDLE = 64,
};

static gander_status set_up(gander_scheduler *s, gander_runner *runner,
                            const gander_scheduler_options *given, gander_error *err)
{
    gander_scheduler_options *o = &s->options;
    s->running = (Running){runner->model};
    TRY(options_read(o, sizeof *o, given, err));
    if (o->no_cache && o->cache_folder)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "a cache folder needs the cache to be on");
    if (o->origin && (o->cache_folder || o->origin->model != runner->model || o->origin->invalid))
        return FAIL(
            err, GANDER_ERROR_ARGUMENT,
            "an origin is a valid state of the runner's model, and excludes a cache folder");
    if (o->origin) {
        TRY(gander_state_fork(o->origin, &s->origin, err));
        TRY(state_unshare(s->origin, err));
        o->origin = s->origin;
    }
    o->max_running = o->max_running ? min_size(o->max_running, MOST_RUNNING) : DEFAULT_RUNNING;
    o->max_waiting = o->max_waiting ? min_size(o->max_waiting, SIZE_MAX / 2) : DEFAULT_WAITING;
    o->logit_rows = o->logit_rows ? min_size(o->logit_rows, MOST_LOGIT_ROWS) : DEFAULT_LOGIT_ROWS;
    o->memory = o->memory ? o->memory : min_size(usable_memory() / 4, (size_t)8 << 30);
    s->totals.memory = o->memory;
    s->most_running = o->max_running;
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
    uint64_t running = running_bytes(&s->running);
    mutex_lock(&s->lock);
    s->published = s->totals;
    s->published.memory_used = running + cache_bytes(cache);
    s->published.snapshots = cache->n_states;
    s->published.files = cache->n_files;
    s->published.folder_used = cache->file_bytes;
    s->published.evictions = cache->evictions;
    s->published.idle_jobs = s->idle_request != NULL;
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

/* The caller holds the lock, for this and for enqueue(). */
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
    condition_broadcast(&s->has_work);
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
    for (size_t i = 0; i < s->queue.count; i++)
        if (s->queue.items[i]->id == id)
            atomic_store(&s->queue.items[i]->cancelled, true);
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
        cache_touch(&s->running.cache, r->salt, r->tokens.ids, r->tokens.count);
    return copy;
}

/* Sends the last event of a request that is no longer in any list, and frees it. */
static void end_request(gander_scheduler *s, Request *r)
{
    running_release(&s->running, r);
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

/* Takes a request out of the queue that is done, or that was cancelled while it waited. */
static Request *dequeue_ended(gander_scheduler *s)
{
    Running *running = &s->running;
    Request *ended = NULL;
    mutex_lock(&s->lock);
    for (size_t i = 0; !ended && i < s->queue.count; i++) {
        if (s->queue.items[i]->phase == PHASE_WAITING || i >= s->n_admitted)
            request_apply_cancel(s->queue.items[i]);
        if (s->queue.items[i]->phase != PHASE_DONE)
            continue;
        ended = dequeue(&s->queue, i);
        if (i < s->n_admitted)
            running->count = --s->n_admitted;
        else if (i < s->n_admitted + running->n_paused)
            running->n_paused--;
        else
            continue;
        memcpy(running->requests, s->queue.items,
               (running->count + running->n_paused) * sizeof(Request *));
        s->most_running = min_size(s->most_running + 1, s->options.max_running);
    }
    mutex_unlock(&s->lock);
    return ended;
}

/* Returns whether any request ended. */
static bool end_finished_requests(gander_scheduler *s)
{
    bool any = false;
    for (Request *r; (r = dequeue_ended(s)); any = true)
        end_request(s, r);
    return any;
}

static Request *take_idle_request(gander_scheduler *s)
{
    Request *r = s->idle_request;
    s->idle_request = NULL;
    s->running.count = 0;
    return r;
}

/* The idle request goes back to its queue if an ordinary request or a newer idle one has come. The
 * cache keeps what it has computed. */
static void preempt_idle_request(gander_scheduler *s)
{
    mutex_lock(&s->lock);
    bool yields = s->queue.count ||
                  (s->idle.count && s->idle.items[s->idle.count - 1]->id > s->idle_request->id);
    mutex_unlock(&s->lock);
    if (!yields)
        return;
    Request *r = take_idle_request(s);
    if (r->uses_cache)
        cache_adopt(running_fit_cache(&s->running), r->salt, r->state);
    else
        gander_state_free(r->state);
    r->state = NULL;
    r->n_fed = r->n_snapshot_points = 0;
    request_enter(r, PHASE_WAITING);
    mutex_lock(&s->lock);
    if (enqueue(s, r, NULL) != GANDER_OK)
        request_free(r);
    mutex_unlock(&s->lock);
}

/* The newest running request waits again, with its state in host memory. */
static void pause_newest_request(gander_scheduler *s)
{
    mutex_lock(&s->lock);
    s->most_running = s->running.count = --s->n_admitted;
    mutex_unlock(&s->lock);
    s->running.n_paused++;
    running_leave_devices(&s->running, s->running.count);
}

static bool may_start(gander_scheduler *s, const Request *r)
{
    const Running *running = &s->running;
    if (running->n_paused) /* Then `r` is the first of those, and is in the budget already. */
        return running->count < s->most_running;
    if (r->given.lockstep && running->count &&
        in_same_group(r, running->requests[running->count - 1]))
        return running_reserve(&s->running, running->count + 1);
    return running->count < s->most_running && running_has_room(running, r);
}

static void admit(gander_scheduler *s)
{
    Running *running = &s->running;
    mutex_lock(&s->lock);
    while (s->n_admitted < s->queue.count && may_start(s, s->queue.items[s->n_admitted])) {
        running->requests[running->count++] = s->queue.items[s->n_admitted++];
        running->n_paused -= running->n_paused > 0;
    }
    for (size_t i = 0; s->n_admitted && i < s->idle.count; i++)
        s->idle.items[i]->overtaken = true;
    if (s->n_admitted == 0 && s->idle.count) {
        s->idle_request = dequeue(&s->idle, s->idle.count - 1);
        running->requests[running->count++] = s->idle_request;
        s->published.idle_jobs = 1;
    }
    mutex_unlock(&s->lock);
}

bool gander_scheduler_step(gander_scheduler *s)
{
    if (s->idle_request)
        preempt_idle_request(s);
    bool any_ended = !s->idle_request && end_finished_requests(s);
    if (!s->idle_request)
        admit(s);
    if (s->running.count == 0)
        return any_ended;
    if (!running_step(&s->running))
        pause_newest_request(s);
    if (!s->idle_request)
        end_finished_requests(s);
    else if (s->idle_request->phase == PHASE_DONE)
        end_request(s, take_idle_request(s));
    publish(s);
    return true;
}

void gander_scheduler_wait(gander_scheduler *s)
{
    mutex_lock(&s->lock);
    while (!s->woken && !s->queue.count && !s->idle.count && !s->published.idle_jobs)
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
    now.running = s->n_admitted;
    now.waiting = s->queue.count - s->n_admitted;
    now.idle_jobs += s->idle.count;
    mutex_unlock(&s->lock);
    if (s->running.cache.folder)
        folder_count(s->running.cache.folder, &now.unwritten_files, &now.failed_writes);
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
