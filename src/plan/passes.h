/* What every backend wants done to a recorded plan. No pass changes a bit of any result. */
#ifndef PLAN_PASSES_H
#define PLAN_PASSES_H

#include "plan/plan.h"

/* Drops what nobody reads, folds bias, activation and residual into matmuls, narrows ops to the
 * wanted rows, and sorts the rest into stages. It also reports a failure while recording. */
gander_status plan_optimize(Plan *p, gander_error *err);

/* Sets each value's offset and the arenas' sizes, given the bytes that a backend needs for one row
 * of each value. Values whose stages do not overlap share memory. */
gander_status plan_assign_buffers(Plan *p, const size_t *row_bytes, gander_error *err);

#endif
