/* Finding an architecture's weights in a checkpoint, and reading them. */
#ifndef MODELS_LOADING_BINDING_H
#define MODELS_LOADING_BINDING_H

#include "models/loading/view.h"

/* A tensor, and what its values are to be multiplied by. */
typedef struct Source {
    const Tensor *tensor;
    const Tensor *scales; /* NULL, or one for each block of each matrix, or one for all. */
    size_t block_rows, block_columns;
} Source;

typedef struct Binding {
    Weight weight; /* Of the file's type, and with no data, until it is loaded. */
    WeightRole role;
    Form form; /* With no spec for a computed vector. */
    View view;
    Source *sources; /* One, or one for each entry. They last as long as the checkpoint. */
    float *computed;
    size_t n_chosen;   /* For routed experts, how many a token passes through. Otherwise 0. */
    bool identifies;   /* It counts in the fingerprint, since it does not follow from the rest. */
    uint64_t sample;   /* A hash of a few rows, which tells it from the other weights. */
    bool is_verbatim;  /* A matrix that the model holds in the file's own numbers. */
    bool keeps_scales; /* They go to weight.scales, and are not multiplied into the values. */
    struct Binding *next;
} Binding;

/* Finds the tensor of each weight in the table, holds it to the sizes in `self`, and points the
 * weight's field at a new Binding. `self` must last as long as the network. */
gander_status bind_block(Network *network, const WeightTable *table, void *self, size_t layer,
                         gander_error *err);

/* Takes each size that is still 0 from the first of this layer's matrices that has it. */
void learn_sizes(Network *network, const WeightTable *table, void *self, size_t layer);

/* Once all blocks are bound, refuses a tensor that none of them took. */
gander_status check_tensors_used(const Network *network, gander_error *err);

/* A layer's tensor, by its names, or NULL. */
#define LAYER_TENSOR(network, layer, ...) \
    layer_tensor(network, layer, (const char *const[NAMING_COUNT]){__VA_ARGS__})
const Tensor *layer_tensor(const Network *network, size_t layer,
                           const char *const names[NAMING_COUNT]);

/* Adds a vector that is computed and not read, with every value `fill`, and returns its values. */
float *bind_computed(Network *network, size_t size, float fill, const Weight **out);

static inline Binding *binding_of(const Weight *weight)
{
    return (Binding *)weight;
}

static inline const Source *binding_source(const Binding *b, size_t entry)
{
    return &b->sources[b->view.tensor_per_entry ? entry : 0];
}

/* source.c. Whether the weight's rows can be taken from the file as they are, in `type`. */
bool binding_has_rows(const Binding *b, DataType type);
const uint8_t *binding_row(const Binding *b, size_t entry, size_t row);

/* Rows of a verbatim weight, one after another: in the file if they lie so, or else in `room`. */
const uint8_t *binding_rows(const Binding *b, size_t entry, size_t first_row, size_t n_rows,
                            uint8_t *room);

/* Lets the weight keep its file's blocks or FP8, with any scales beside them, and gives
 * weight.scales its sizes. False if WeightScales cannot express them, or the file has a transpose.
 */
bool binding_keep_scales(Binding *b);

/* Fills weight.scales, for a binding that keeps them. */
gander_status binding_load_scales(Binding *b, Network *network, gander_error *err);

/* Decodes rows of any weight: [n_rows][columns]. */
void binding_read(const Binding *b, size_t entry, size_t first_row, size_t n_rows, float *out);

/* Says that those rows have been copied, so the file's pages can go. */
void binding_release(const Binding *b, const Checkpoint *checkpoint, size_t entry, size_t first_row,
                     size_t n_rows);

#endif
