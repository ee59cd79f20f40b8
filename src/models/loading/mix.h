/* A mix gives each weight a type, by its role. Loading with a type and converting to it share
 * this, so they make the same model. */
#ifndef MODELS_LOADING_MIX_H
#define MODELS_LOADING_MIX_H

#include "models/loading/binding.h"

typedef struct Mix {
    const char *name;
    DataType base; /* Of most matrices. */
    bool favours;  /* WEIGHT_FAVOURED matrices get more bits, in about half of the layers. */
    int file_type; /* GGUF's general.file_type, or -1. */
} Mix;

/* The named mixes, then one for each other type that can be encoded. False after the last. */
bool mix_at(size_t index, Mix *out);

/* Takes either letter case. */
gander_status mix_named(const char *name, Mix *out, gander_error *err);

DataType mix_type(const Mix *mix, const Network *network, const Binding *b);

/* The weight's type in its file if it can keep that, and otherwise `widened`. */
DataType own_type(const Binding *b, DataType widened);

static inline bool type_is_quantised(DataType type)
{
    return type_info(type)->block_values > 1;
}

/* Whether `a` takes fewer bits for each value than `b`. */
static inline bool type_is_narrower(DataType a, DataType b)
{
    return type_bytes(a, LARGEST_BLOCK) < type_bytes(b, LARGEST_BLOCK);
}

/* The names of tensors that do not survive a change of type, or NULL. An encoder would hide that,
 * since it takes NaN for 0 and clips what is too large. Threads may share one of these. */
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
