#include "models/range.h"

#include "quant/half.h"

#include <float.h>
#include <math.h>
#include <string.h>

static bool all_within(const float *values, size_t count, float limit)
{
    int outside = 0;
    for (size_t i = 0; i < count; i++)
        outside |= !(fabsf(values[i]) <= limit);
    return !outside;
}

/* Block formats keep their scales as F16. */
void range_check(RangeFaults *faults, const Binding *b, size_t entry, const float *values,
                 size_t n_rows, DataType type)
{
    size_t count = n_rows * b->weight.columns;
    bool holds_any = type == TYPE_F32 || type == TYPE_BF16 || binding_has_rows(b, type);
    if (all_within(values, count, holds_any ? FLT_MAX : F16_MAX))
        return;
    const char *name = b->sources ? binding_source(b, entry)->tensor->name : "rope_freqs.weight";
    if (all_within(values, count, FLT_MAX))
        faults->too_large = name;
    else
        faults->not_finite = name;
}

void range_check_codes(RangeFaults *faults, const Binding *b, size_t entry, const uint8_t *rows,
                       size_t n_rows)
{
    enum { NAN_CODE = 0x7f, SIGN = 0x80 };
    size_t count = n_rows * b->weight.columns;
    if (b->weight.type == TYPE_F8_E4M3 &&
        (memchr(rows, NAN_CODE, count) || memchr(rows, SIGN | NAN_CODE, count)))
        faults->not_finite = binding_source(b, entry)->tensor->name;
}

gander_status range_status(const RangeFaults *faults, const Network *network, DataType type,
                           gander_error *err)
{
    const char *model = checkpoint_name(network->checkpoint);
    const char *not_finite = faults->not_finite, *too_large = faults->too_large;
    if (not_finite)
        return FAIL_DAMAGED(err, "%s: tensor %s has values that are not finite", model, not_finite);
    if (too_large)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "%s: tensor %s has values beyond %d, too large for %s; choose BF16 or F32",
                    model, too_large, (int)F16_MAX, type_info(type)->name);
    return GANDER_OK;
}
