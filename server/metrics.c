#include "metrics.h"

const double bucket_ends[N_BUCKETS] = {0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300};

void metrics_count_response(Metrics *metrics, int status)
{
    metrics->responses[status]++;
}

void metrics_count_reply(Metrics *metrics, const gander_usage *usage)
{
    double seconds = usage->wait_seconds + usage->prompt_seconds;
    metrics->replies++;
    if ((size_t)usage->gap < N_GAPS)
        metrics->gaps[usage->gap]++;
    for (size_t i = 0; i < N_BUCKETS; i++)
        metrics->first_token_buckets[i] += seconds <= bucket_ends[i];
    metrics->first_token_seconds += seconds;
    metrics->reply_seconds += usage->reply_seconds;
}
