/* /metrics, in Prometheus's text format. */
#include "http/routes.h"

#include <event2/http.h>
#include <inttypes.h>

/* In seconds to the first token. */
static const double bucket_ends[N_BUCKETS] = {0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300};

void metrics_count_reply(Metrics *metrics, const gander_usage *usage)
{
    double seconds = usage->wait_seconds + usage->prompt_seconds;
    mutex_lock(&metrics->lock);
    metrics->replies++;
    if ((size_t)usage->gap < N_GAPS)
        metrics->gaps[usage->gap]++;
    for (size_t i = 0; i < N_BUCKETS; i++)
        metrics->first_token_buckets[i] += seconds <= bucket_ends[i];
    metrics->first_token_seconds += seconds;
    metrics->reply_seconds += usage->reply_seconds;
    mutex_unlock(&metrics->lock);
}

static void declare(TextBuffer *out, const char *name, const char *type, const char *help)
{
    text_buffer_printf(out, "# HELP gander_%s %s\n# TYPE gander_%s %s\n", name, help, name, type);
}

static void gauge(TextBuffer *out, const char *name, uint64_t value, const char *help)
{
    declare(out, name, "gauge", help);
    text_buffer_printf(out, "gander_%s %" PRIu64 "\n", name, value);
}

static void counter(TextBuffer *out, const char *name, uint64_t value, const char *help)
{
    declare(out, name, "counter", help);
    text_buffer_printf(out, "gander_%s %" PRIu64 "\n", name, value);
}

static void write_schedulers(TextBuffer *out, Server *server)
{
    size_t n_loaded;
    gander_scheduler_stats s = models_stats(&server->models, &n_loaded);
    BudgetUse budget = budget_use(&server->budget);
    gauge(out, "models_loaded", n_loaded, "Models in memory.");
    gauge(out, "requests_running", s.running, "Sequences that share the steps.");
    gauge(out, "requests_waiting", s.waiting, "Sequences in the queue.");
    gauge(out, "idle_jobs", s.idle_jobs, "Next turns to prepare when there is time.");
    gauge(out, "memory_budget_bytes", budget.total, "The budget for states, requests and output.");
    gauge(out, "memory_used_bytes", s.memory_used, "What running and cached states take of it.");
    gauge(out, "memory_requests_bytes", budget.charged, "What requests and their output take.");
    gauge(out, "memory_bodies_bytes", budget.bodies,
          "What large bodies take until they are parsed.");
    gauge(out, "memory_images_bytes", budget.images, "What recently decoded images take.");
    gauge(out, "cache_snapshots", s.snapshots, "States in the cache.");
    gauge(out, "cache_files", s.files, "States in the cache's folder.");
    gauge(out, "cache_unwritten_files", s.unwritten_files, "States on their way there.");
    gauge(out, "cache_folder_bytes", s.folder_used, "What the files take.");
    counter(out, "requests_total", s.requests, "Sequences accepted.");
    counter(out, "steps_total", s.steps, "Steps of the model.");
    counter(out, "prompt_tokens_total", s.prompt_tokens, "Tokens of prompts.");
    counter(out, "reused_tokens_total", s.reused_tokens, "Those that came from the cache.");
    counter(out, "reply_tokens_total", s.reply_tokens, "Tokens generated.");
    counter(out, "idle_tokens_total", s.idle_tokens, "Tokens computed ahead, while idle.");
    counter(out, "drafted_tokens_total", s.drafted_tokens, "Tokens drafted.");
    counter(out, "accepted_tokens_total", s.accepted_tokens, "Those that were right.");
    counter(out, "decoded_images_total", server->n_decoded, "Image files that were decoded.");
    counter(out, "encoded_images_total", s.encoded_images, "Images that a vision tower encoded.");
    counter(out, "cache_evictions_total", s.evictions, "States evicted.");
    counter(out, "cache_failed_writes_total", s.failed_writes, "Files that could not be written.");
}

static void write_replies(TextBuffer *out, const Metrics *m)
{
    declare(out, "replies_total", "counter", "Replies, by why their prompt was not all reused.");
    for (int gap = 0; gap < N_GAPS; gap++)
        text_buffer_printf(out, "gander_replies_total{gap=\"%s\"} %" PRIu64 "\n",
                           gander_gap_name((gander_gap)gap), m->gaps[gap]);
    declare(out, "reply_seconds_total", "counter", "Time spent generating, summed over replies.");
    text_buffer_printf(out, "gander_reply_seconds_total %f\n", m->reply_seconds);
    declare(out, "first_token_seconds", "histogram", "Time in the queue and on the prompt.");
    for (size_t i = 0; i < N_BUCKETS; i++)
        text_buffer_printf(out, "gander_first_token_seconds_bucket{le=\"%g\"} %" PRIu64 "\n",
                           bucket_ends[i], m->first_token_buckets[i]);
    text_buffer_printf(out,
                       "gander_first_token_seconds_bucket{le=\"+Inf\"} %" PRIu64 "\n"
                       "gander_first_token_seconds_sum %f\n"
                       "gander_first_token_seconds_count %" PRIu64 "\n",
                       m->replies, m->first_token_seconds, m->replies);
}

void serve_metrics(Exchange *x)
{
    Metrics *m = &x->server->metrics;
    Store *store = &x->tenant->store;
    TextBuffer out = {0};
    write_schedulers(&out, x->server);
    mutex_lock(&m->lock);
    write_replies(&out, m);
    mutex_unlock(&m->lock);
    mutex_lock(&store->lock);
    gauge(&out, "uploaded_bytes", store->upload_bytes, "What this key's uploads take.");
    mutex_unlock(&store->lock);
    counter(&out, "abandoned_total", m->abandoned, "Requests whose client left or stalled.");
    declare(&out, "http_responses_total", "counter", "Responses, by status.");
    for (int status = 0; status < N_STATUSES; status++)
        if (m->responses[status])
            text_buffer_printf(&out, "gander_http_responses_total{status=\"%d\"} %" PRIu64 "\n",
                               status, m->responses[status]);
    exchange_send(x, HTTP_OK, "text/plain; version=0.0.4; charset=utf-8", &out);
}
