#include "models/loading/mix.h"

#include "base/text.h"
#include "quant/half.h"

#include <float.h>
#include <math.h>
#include <string.h>

#define MIX_NAMES "F32, F16, BF16, Q8_0, Q6_K, Q5_K_M, Q4_K_M or Q4_0"

static const Mix mixes[] = {
    {"F32", TYPE_F32, .file_type = 0},
    {"F16", TYPE_F16, .file_type = 1},
    {"BF16", TYPE_BF16, .file_type = 32},
    {"Q8_0", TYPE_Q8_0, .file_type = 7},
    {"Q6_K", TYPE_Q6_K, .file_type = 18},
    {"Q5_K_M", TYPE_Q5_K, .favours = true, .file_type = 17},
    {"Q4_K_M", TYPE_Q4_K, .favours = true, .file_type = 15},
    {"Q4_0", TYPE_Q4_0, .file_type = 2},
};

static bool lacks_mix(uint32_t type)
{
    for (size_t i = 0; i < COUNT_OF(mixes); i++)
        if (mixes[i].base == type && !mixes[i].favours)
            return false;
    return type_info(type) && type_info(type)->encode;
}

bool mix_at(size_t index, Mix *out)
{
    if (index < COUNT_OF(mixes)) {
        *out = mixes[index];
        return true;
    }
    index -= COUNT_OF(mixes);
    for (uint32_t type = 0; type < GGUF_TYPE_COUNT; type++) {
        if (lacks_mix(type) && index-- == 0) {
            *out = (Mix){type_info(type)->name, (DataType)type, .file_type = -1};
            return true;
        }
    }
    return false;
}

gander_status mix_named(const char *name, Mix *out, gander_error *err)
{
    for (size_t i = 0; mix_at(i, out); i++)
        if (caseless_equals(name, out->name))
            return GANDER_OK;
    for (uint32_t type = 0; type < GGUF_TYPE_COUNT; type++) {
        const TypeInfo *info = type_info(type);
        if (info && info->decode && caseless_equals(name, info->name))
            return FAIL(err, GANDER_ERROR_ARGUMENT,
                        "gander runs files in %s but cannot write it: choose " MIX_NAMES,
                        info->name);
    }
    return FAIL(err, GANDER_ERROR_ARGUMENT, "no weight type \"%s\": choose " MIX_NAMES, name);
}

/* A weight that cannot be used as it is stored is widened, so it is never quantised twice. */
DataType own_type(const Binding *b, DataType widened)
{
    DataType type = b->weight.type;
    if (!b->sources || b->weight.is_vector)
        return type;
    for (size_t entry = 0; entry < b->weight.count; entry++) {
        const Source *source = binding_source(b, entry);
        if (source->tensor->type != type || source->scales || type == TYPE_F8_E4M3)
            return widened;
    }
    return !type_is_quantised(type) || binding_has_rows(b, type) ? type : widened;
}

/* The first and last eighths, and every third layer between: the choice that files called Q4_K_M
 * are expected to make, and to take their size from. */
static bool is_favoured_layer(size_t layer, size_t n_layers)
{
    return layer < n_layers / 8 || layer >= 7 * n_layers / 8 || (layer - n_layers / 8) % 3 == 2;
}

/* The fewest bits that a matrix should have. */
static DataType least_type(const Mix *mix, const Network *network, const Binding *b)
{
    if (b->role == ROLE_SENSITIVE || b->form.spec->flags & WEIGHT_PRECISE)
        return TYPE_Q8_0;
    bool favoured = mix->favours && b->form.spec->flags & WEIGHT_FAVOURED &&
                    is_favoured_layer(b->form.layer, network->n_layers);
    /* The head's error reaches the logits undamped. */
    return favoured || b->role == ROLE_HEAD ? TYPE_Q6_K : mix->base;
}

/* For rows that are not whole super-blocks: a type with small blocks that is no coarser. */
static DataType with_small_blocks(DataType type)
{
    return type_is_narrower(type, TYPE_Q5_K)   ? TYPE_Q5_0
           : type_is_narrower(type, TYPE_Q6_K) ? TYPE_Q5_1
                                               : TYPE_Q8_0;
}

DataType mix_type(const Mix *mix, const Network *network, const Binding *b)
{
    if (b->role == ROLE_VECTOR || b->role == ROLE_UNQUANTISED || mix->base == TYPE_F32)
        return TYPE_F32;
    if (b->role == ROLE_LOW_RANK)
        return own_type(b, TYPE_F32);
    if (binding_has_rows(b, mix->base)) /* It is stored in that type, so more bits gain nothing. */
        return mix->base;
    DataType least = least_type(mix, network, b);
    DataType type = type_is_narrower(mix->base, least) ? least : mix->base;
    if (b->weight.columns % type_info(type)->block_values == 0)
        return type;
    if (b->weight.columns % QUANT_BLOCK == 0)
        return with_small_blocks(type);
    return own_type(b, TYPE_F16) == TYPE_BF16 ? TYPE_BF16 : TYPE_F16;
}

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
