/* Cutting a plan into one for each worker of a pipeline. Values pass between them through taps. */
#ifndef BACKEND_PLACEMENT_PARTITION_H
#define BACKEND_PLACEMENT_PARTITION_H

#include "backend/placement/placement.h"

#define TRANSFER_TAP SIZE_MAX /* The `probe` of such a tap, which receives if it has no inputs. */

/* Some consecutive ops of one worker's plan, which it runs before another worker goes on. */
typedef struct Segment {
    size_t worker; /* Within the pipeline. */
    size_t first_op, end_op;
} Segment;

/* A value on its way between workers. */
typedef struct Transfer {
    bool crosses;
    float *rows;
    size_t capacity;
} Transfer;

typedef struct Partition {
    Plan plans[MAX_LISTED + 1]; /* They own only their ops and values. */
    Segment *segments;
    size_t n_segments, segment_capacity;
    Transfer *transfers; /* For each value of the whole plan. */
    size_t n_transfers;
} Partition;

/* `partition` is zeroed, and is passed to partition_free() even after a failure. */
gander_status partition_plan(const Pipeline *pipeline, const Plan *whole, Partition *partition,
                             gander_error *err);
void partition_free(Partition *partition);

#endif
