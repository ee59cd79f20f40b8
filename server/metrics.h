/* What the server counts, besides what the scheduler does. */
#ifndef SERVER_METRICS_H
#define SERVER_METRICS_H

#include "base/thread.h"
#include "gander/scheduler.h"

enum { N_STATUSES = 600, N_GAPS = GANDER_GAP_UNCACHED + 1, N_BUCKETS = 10 };

typedef struct Metrics {
    uint64_t responses[N_STATUSES], abandoned; /* These belong to the event loop. */
    Mutex lock;                                /* For the rest. */
    uint64_t replies, gaps[N_GAPS];
    uint64_t first_token_buckets[N_BUCKETS];
    double first_token_seconds, reply_seconds;
} Metrics;

void metrics_count_reply(Metrics *metrics, const gander_usage *usage);

#endif
