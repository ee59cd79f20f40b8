#include "log.h"
#include "service.h"

#include "base/machine.h"

#include <stdlib.h>
#include <string.h>

enum { SPARE_BYTES = 256 << 20 }; /* What loading a model should leave free. */

static const double POLLING_SECONDS = 0.25, KEEPING_SECONDS = 1;

/* ---- Names ---- */

static bool is_listed_as(const Model *m, Text name)
{
    Names names = source_names(m->source);
    for (size_t i = 0; i < names.count; i++)
        if (text_is(name, names.items[i]))
            return true;
    return false;
}

static Text without_latest(Text name)
{
    size_t length = name.length - min_size(name.length, strlen(":latest"));
    return text_is(text_from(name, length), ":latest") ? text_slice(name, 0, length) : name;
}

/* An alias does not take a model's own name away. That may go without its ".gguf", and with or
 * without Ollama's default tag. */
static bool is_own_name(const Model *m, Text name)
{
    Text own = text_of(m->source->name);
    return text_equals(without_latest(own), without_latest(name)) ||
           (text_starts_with(own, name) && text_is(text_from(own, name.length), ".gguf"));
}

static void refuse_name(const Models *models, Text name, Problem *p)
{
    enum { LONGEST_LIST = 700 };
    TextBuffer list = {0};
    for (size_t i = 0; i < models->count; i++) {
        const char *own = models->items[i].name;
        if (list.length + strlen(own) > LONGEST_LIST) {
            text_buffer_printf(&list, ", and %zu more that /v1/models lists", models->count - i);
            break;
        }
        text_buffer_printf(&list, i ? ", %s" : "%s", own);
    }
    Text names = text_buffer_view(&list);
    if (name.bytes)
        refuse(p, PROBLEM_NO_MODEL, "\"model\" is \"%.*s\", but this server's models are: %.*s",
               TEXT_SHOWN(name), SPAN(names));
    else
        refuse(p, PROBLEM_NO_MODEL, "\"model\" must name one of this server's models: %.*s",
               SPAN(names));
    text_buffer_free(&list);
}

Model *models_find(const Models *models, Text name, Problem *p)
{
    if (models->count == 1)
        return models->items;
    for (size_t i = 0; name.bytes && i < models->count; i++)
        if (is_listed_as(&models->items[i], name))
            return &models->items[i];
    for (size_t i = 0; name.bytes && i < models->count; i++)
        if (is_own_name(&models->items[i], name))
            return &models->items[i];
    refuse_name(models, name, p);
    return NULL;
}

/* ---- Counts ---- */

static bool is_loaded(const Model *m)
{
    return m->phase == MODEL_READY || m->phase == MODEL_LEAVING;
}

/* The caller holds the lock, for this and for every other static function below. */
static size_t count_loaded(const Models *models)
{
    size_t count = 0;
    for (size_t i = 0; i < models->count; i++)
        count += is_loaded(&models->items[i]);
    return count;
}

static void add_totals(gander_scheduler_stats *sum, const gander_scheduler_stats *s)
{
    sum->requests += s->requests;
    sum->steps += s->steps;
    sum->prompt_tokens += s->prompt_tokens;
    sum->reused_tokens += s->reused_tokens;
    sum->reply_tokens += s->reply_tokens;
    sum->idle_tokens += s->idle_tokens;
    sum->drafted_tokens += s->drafted_tokens;
    sum->accepted_tokens += s->accepted_tokens;
    sum->encoded_images += s->encoded_images;
    sum->preemptions += s->preemptions;
    sum->evictions += s->evictions;
    sum->failed_writes += s->failed_writes;
}

gander_scheduler_stats models_stats(Models *models, size_t *n_loaded)
{
    mutex_lock(&models->lock);
    gander_scheduler_stats sum = models->past;
    for (const Model *m = models->items; m < models->items + models->count; m++) {
        gander_scheduler_stats s = is_loaded(m) ? model_stats(m) : (gander_scheduler_stats){0};
        add_totals(&sum, &s);
        sum.running += s.running;
        sum.waiting += s.waiting;
        sum.paused += s.paused;
        sum.idle_jobs += s.idle_jobs;
        sum.memory_used += s.memory_used;
        sum.snapshots += s.snapshots;
        sum.files += s.files;
        sum.unwritten_files += s.unwritten_files;
        sum.folder_used += s.folder_used;
    }
    *n_loaded = count_loaded(models);
    mutex_unlock(&models->lock);
    return sum;
}

static void log_failed_writes(Model *m)
{
    gander_scheduler_stats stats = model_stats(m);
    if (stats.failed_writes > m->n_failed_writes)
        log_line("%zu of the cache's files for %s could not be written, and serving goes on: %s",
                 (size_t)(stats.failed_writes - m->n_failed_writes), m->name,
                 stats.write_error.message);
    m->n_failed_writes = stats.failed_writes;
}

static void divide_budget(Models *models)
{
    uint64_t left = budget_use(&models->server->budget).for_schedulers;
    uint64_t share = max_size(left / max_size(count_loaded(models), 1), 1);
    for (Model *m = models->items; m < models->items + models->count; m++) {
        if (is_loaded(m) && m->memory != share) {
            m->memory = share;
            gander_scheduler_set_memory(m->scheduler, share);
        }
    }
}

void models_divide_budget(Models *models)
{
    mutex_lock(&models->lock);
    divide_budget(models);
    mutex_unlock(&models->lock);
}

/* ---- Loading and unloading ----
 *
 * These take seconds, so they let go of the lock meanwhile. Their caller has set `is_changing`. */

static void end_change(Models *models)
{
    models->is_changing = false;
    divide_budget(models);
    condition_broadcast(&models->has_changed);
}

/* The model has no users. */
static void unload(Models *models, Model *m, const char *why)
{
    m->phase = MODEL_UNLOADED;
    log_failed_writes(m);
    gander_scheduler_stats stats = model_stats(m);
    add_totals(&models->past, &stats);
    mutex_unlock(&models->lock);
    models->before_unload(models->server, m);
    model_unload(m);
    log_line("unloaded %s, %s", m->name, why);
    mutex_lock(&models->lock);
}

/* An idle model goes before a busy one, and otherwise the one that was used longest ago. */
static Model *choose_to_unload(const Models *models)
{
    Model *best = NULL;
    for (Model *m = models->items; m < models->items + models->count; m++) {
        if (m->phase != MODEL_READY || m->n_uploads)
            continue;
        if (!best || (!m->n_users != !best->n_users ? !m->n_users : m->last_used < best->last_used))
            best = m;
    }
    return best;
}

/* Waits for the model's users to finish. It stays if one of them uploads a state, or if the client
 * that wanted its place leaves. */
static void displace(Models *models, Model *m, const char *why, const atomic_bool *has_left)
{
    m->phase = MODEL_LEAVING;
    while (m->n_users && !atomic_load(has_left))
        condition_wait_until(&models->has_changed, &models->lock, seconds_now() + POLLING_SECONDS);
    m->phase = MODEL_READY;
    if (!m->n_users && !m->n_uploads)
        unload(models, m, why);
}

static void make_room(Models *models, const Model *newcomer, const atomic_bool *has_left)
{
    const ServerOptions *o = &models->server->options;
    for (Model *m; !atomic_load(has_left) && (m = choose_to_unload(models));) {
        if (count_loaded(models) >= o->most_loaded)
            displace(models, m, "for --max-models", has_left);
        else if (usable_memory() < newcomer->listing.weight_bytes + SPARE_BYTES)
            displace(models, m, "as memory is short", has_left);
        else
            return;
    }
}

static gander_status load(Models *models, Model *m, gander_error *err)
{
    Server *server = models->server;
    Listing listing = m->listing;
    m->phase = MODEL_LOADING;
    mutex_unlock(&models->lock);
    double start = seconds_now();
    gander_status status = model_load(m, server, server->options.scheduler.memory, &listing, err);
    /* By default, the budget follows from the memory that the weights have left. */
    if (status == GANDER_OK)
        budget_set_total(&server->budget, model_stats(m).memory);
    if (status == GANDER_OK && models->has_keeper)
        log_line("loaded %s in %.1f s", m->name, seconds_now() - start);
    mutex_lock(&models->lock);
    m->phase = status == GANDER_OK ? MODEL_READY : MODEL_UNLOADED;
    m->listing = listing;
    m->memory = m->n_failed_writes = 0;
    m->last_used = seconds_now();
    return status;
}

/* The header is read first, so that a model that is gone or damaged displaces no other. */
static gander_status load_on_demand(Models *models, Model *m, const atomic_bool *has_left,
                                    gander_error *err)
{
    if (count_loaded(models)) {
        Listing listing;
        mutex_unlock(&models->lock);
        gander_status status = model_describe(m, models->server, &listing, err);
        mutex_lock(&models->lock);
        TRY(status);
        m->listing = listing;
        make_room(models, m, has_left);
    }
    return atomic_load(has_left) ? GANDER_OK : load(models, m, err);
}

bool models_acquire(Models *models, Model *m, const atomic_bool *has_left, Problem *p)
{
    mutex_lock(&models->lock);
    while (m->phase != MODEL_READY && models->is_changing && !atomic_load(has_left))
        condition_wait_until(&models->has_changed, &models->lock, seconds_now() + POLLING_SECONDS);
    gander_error err = {0};
    if (m->phase != MODEL_READY && !atomic_load(has_left)) {
        models->is_changing = true;
        load_on_demand(models, m, has_left, &err);
        end_change(models);
    }
    bool is_ready = m->phase == MODEL_READY;
    m->n_users += is_ready;
    mutex_unlock(&models->lock);
    if (!is_ready && err.status) /* The message may have a path, which is not for clients. */
        log_line("cannot load %s: %s", m->name, err.message);
    if (!is_ready)
        refuse(p, PROBLEM_INTERNAL, "the model %s cannot be loaded; the server's log says why",
               m->name);
    return is_ready;
}

void models_release(Models *models, Model *m)
{
    mutex_lock(&models->lock);
    m->last_used = seconds_now();
    if (--m->n_users == 0)
        condition_broadcast(&models->has_changed);
    mutex_unlock(&models->lock);
}

void models_count_upload(Models *models, Model *m, int change)
{
    mutex_lock(&models->lock);
    m->n_uploads += (size_t)change;
    mutex_unlock(&models->lock);
}

/* ---- The keeper ---- */

/* Among several models, one with a fault is unloaded, so that the next request loads it afresh. */
static const char *reason_to_unload(const Models *models, const Model *m)
{
    unsigned idle_seconds = models->server->options.idle_seconds;
    gander_error err;
    if (m->n_users || m->n_uploads)
        return NULL;
    if (idle_seconds && seconds_now() > m->last_used + idle_seconds)
        return "as it was idle";
    return models->count > 1 ? model_fault(m, &err) : NULL;
}

static void *keep(void *user)
{
    Models *models = user;
    mutex_lock(&models->lock);
    while (!models->is_stopping) {
        condition_wait_until(&models->stop, &models->lock, seconds_now() + KEEPING_SECONDS);
        divide_budget(models);
        for (Model *m = models->items; m < models->items + models->count; m++) {
            if (m->phase != MODEL_READY)
                continue;
            log_failed_writes(m);
            const char *why = models->is_changing ? NULL : reason_to_unload(models, m);
            if (why) {
                models->is_changing = true;
                unload(models, m, why);
                end_change(models);
            }
        }
    }
    mutex_unlock(&models->lock);
    return NULL;
}

/* A model that cannot be read stays on the list, since its file may yet be mended. */
static gander_status describe_all(Models *models, gander_error *err)
{
    bool has_any = false;
    for (Model *m = models->items; m < models->items + models->count; m++) {
        gander_status status = model_describe(m, models->server, &m->listing, err);
        if (status == GANDER_ERROR_CANCELLED)
            return status;
        if (status != GANDER_OK)
            log_line("cannot load %s: %s", m->name, err->message);
        has_any |= status == GANDER_OK;
    }
    return has_any ? GANDER_OK : FAIL(err, GANDER_ERROR_FORMAT, "none of the models can be loaded");
}

gander_status models_open(Models *models, Server *server, BeforeUnload *before_unload,
                          gander_error *err)
{
    const ServerOptions *o = &server->options;
    *models = (Models){server,
                       calloc(o->n_models, sizeof(Model)),
                       .lock = MUTEX_INITIALIZER,
                       .has_changed = CONDITION_INITIALIZER,
                       .stop = CONDITION_INITIALIZER,
                       .before_unload = before_unload};
    if (!models->items)
        return FAIL_MEMORY(err);
    for (; models->count < o->n_models; models->count++) {
        Model *m = &models->items[models->count];
        m->source = &o->models[models->count];
        m->name = source_names(m->source).items[0];
    }
    mutex_lock(&models->lock);
    gander_status status =
        models->count == 1 ? load(models, models->items, err) : describe_all(models, err);
    if (status == GANDER_OK && !(models->has_keeper = thread_start(&models->keeper, keep, models)))
        status = FAIL(err, GANDER_ERROR_MEMORY, "cannot start the server's thread");
    mutex_unlock(&models->lock);
    return status;
}

void models_close(Models *models)
{
    if (models->has_keeper) {
        mutex_lock(&models->lock);
        models->is_stopping = true;
        condition_broadcast(&models->stop);
        mutex_unlock(&models->lock);
        thread_join(models->keeper);
    }
    for (Model *m = models->items; m < models->items + models->count; m++) {
        if (is_loaded(m))
            log_failed_writes(m);
        model_unload(m);
    }
    free(models->items);
}
