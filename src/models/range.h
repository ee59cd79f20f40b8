/* Whether weights survive a change of type. An encoder would hide it if not: it takes NaN for 0,
 * and clips what is too large. */
#ifndef MODELS_RANGE_H
#define MODELS_RANGE_H

#include "models/binding.h"

/* The names of tensors at fault, or NULL. Threads may share one. */
typedef struct RangeFaults {
    const char *_Atomic not_finite, *_Atomic too_large;
} RangeFaults;

/* Looks at `n_rows` rows of an entry, which are to become `type`. */
void range_check(RangeFaults *faults, const Binding *b, size_t entry, const float *values,
                 size_t n_rows, DataType type);

/* The same for rows that stay as their file has them. Only FP8 is looked at, as that is cheap. */
void range_check_codes(RangeFaults *faults, const Binding *b, size_t entry, const uint8_t *rows,
                       size_t n_rows);

gander_status range_status(const RangeFaults *faults, const Network *network, DataType type,
                           gander_error *err);

#endif
