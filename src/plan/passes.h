/* What every backend wants done to a recorded plan. No pass changes a bit of any result. */
#ifndef PLAN_PASSES_H
#define PLAN_PASSES_H

#include "plan/plan.h"

/* Drops what nobody reads, folds bias, activation and residual into matmuls, narrows ops to the
 * wanted rows, and sorts the rest into stages. It also reports a failure while recording. */
gander_status plan_optimize(Plan *p, gander_error *err);

/* Finds the stages anew, after a change to an optimised plan. No op passes a tap. */
gander_status plan_restage(Plan *p, gander_error *err);

/* The buffers in use in one arena, by offset. The list has room for all that ever come. */
typedef struct LiveBuffer {
    size_t start, end, last_stage;
} LiveBuffer;

typedef struct LiveBuffers {
    LiveBuffer *list;
    size_t count;
} LiveBuffers;

/* Drops the buffers whose last reader ran before `stage`. Then it adds one of `size` bytes in the
 * first gap that is large enough, and returns its offset. */
size_t place_buffer(LiveBuffers *live, size_t stage, size_t size, size_t last_stage);

/* Sets each value's offset and the arenas' sizes, given the bytes that a backend needs for one row
 * of each value. Values whose stages do not overlap share memory. */
gander_status plan_assign_buffers(Plan *p, const size_t *row_bytes, gander_error *err);

#endif
