/* The tensors that a network has in some layout, and which weights make up each. */
#ifndef EXPORT_MANIFEST_H
#define EXPORT_MANIFEST_H

#include "models/loading/mix.h"

/* A weight, and where it goes. */
typedef struct Part {
    const Binding *binding;
    View view;
} Part;

/* A tensor with no parts is all zeros. */
typedef struct Contents {
    const Part *parts[MAX_PARTS];
    size_t n_parts;
    size_t entry; /* The one that it holds, where each has a tensor. */
} Contents;

typedef struct Manifest {
    const Network *network;
    Tensor *tensors; /* Without data. */
    Contents *contents;
    size_t count, tensors_capacity, contents_capacity;
    Arena arena;
} Manifest;

/* Lists them as GGUF has them, or else in the network's own layout. Even after a failure, the
 * caller passes `manifest` to manifest_free(). */
gander_status manifest_make(Manifest *manifest, const Network *network, bool gguf, const Mix *mix,
                            gander_error *err);
void manifest_free(Manifest *manifest);

#endif
