/* A mix gives each weight a type, by its role. Loading with a type and converting to it share
 * this, so they make the same model. */
#ifndef MODELS_MIX_H
#define MODELS_MIX_H

#include "models/binding.h"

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

#endif
