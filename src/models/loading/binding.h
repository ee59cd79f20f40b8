/* Finding an architecture's weights in a checkpoint, and reading them. */
#ifndef MODELS_LOADING_BINDING_H
#define MODELS_LOADING_BINDING_H

#include "models/architecture.h"

/* ---- Where a layout keeps a weight ----
 *
 * That is in which tensor, and where within it. Reading and writing share this, so they cannot
 * disagree. */

enum { NAME_SIZE = 160 };

/* One way to store a weight: in its own tensor, or in one of its block's fusions. */
typedef struct Form {
    const WeightTable *table;
    const void *self; /* The block's struct, which has the sizes. */
    const WeightSpec *spec;
    const Fusion *fusion;
    size_t layer; /* NO_LAYER outside the layers. */
} Form;

static inline bool is_dead(const Form *form)
{
    return form->layer == 0 && form->spec->flags & WEIGHT_DEAD_IN_FIRST_LAYER;
}

/* Steps through the forms that the layout has names for, starting from a zero `cursor`. */
bool next_form(const Layout *layout, Form *form, size_t *cursor);

/* False if the layout has no name for the weight. */
bool choose_form_to_write(const Layout *layout, Form *form);

void spell_name(const Layout *layout, const char *const names[NAMING_COUNT], size_t layer,
                size_t entry, char out[NAME_SIZE]);
void form_name(const Layout *layout, const Form *form, size_t entry, char out[NAME_SIZE]);

typedef enum Coding { CODING_PLAIN, CODING_LESS_ONE, CODING_LOGARITHM } Coding;

/* A weight as a part of its tensor. The tensor is seen as rows, of which the weight has `rows` for
 * each of its entries. */
typedef struct View {
    size_t rows, columns;
    bool turned;   /* Those rows are the columns of the weight in memory. */
    Coding coding; /* Of each value. */

    size_t head_size, paired;           /* The first `paired` rows of each head are in pairs. */
    size_t tile_rows, key_heads, heads; /* No tile_rows: heads are in their usual order. */
    size_t tile_columns; /* If set, heads of this size are tiled in memory, but not here. */
    size_t first, run, run_stride; /* Runs of the weight's rows lie among other weights'. */
    size_t entry_rows;
    size_t first_column, row_length; /* Its columns may lie beside another weight's, too. */
    size_t column_run;               /* If set, runs of so many take turns with the other's. */
    bool tensor_per_entry;
    size_t transposed_rows; /* If set, the tensor holds the transposes of so many rows at a time. */

    size_t rank, shape[GANDER_MAX_RANK]; /* The tensor's, as it is written. */
} View;

View view_of(const Layout *layout, const Form *form);

/* The index of a value in its tensor. */
size_t view_index(const View *v, size_t entry, size_t row, size_t column);

/* How many values of a row in memory lie side by side in the tensor. */
static inline size_t view_run(const View *v)
{
    size_t part = v->tile_columns ? v->tile_columns : v->column_run;
    return v->turned || v->transposed_rows ? 1 : part ? part : v->columns;
}

/* ---- Bindings ---- */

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
    const Weight *picked_from; /* If set, `computed` holds indices into this earlier vector. */
    size_t table_rows; /* Of a ROLE_TABLE. Its entries are its shards, and the last may be short. */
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

/* Accepts the layer's tensors that match these patterns, although no weight needs them. */
#define SKIP_TENSORS(network, layer, ...) \
    skip_tensors(network, layer, (const char *const[NAMING_COUNT]){__VA_ARGS__})
void skip_tensors(Network *network, size_t layer, const char *const patterns[NAMING_COUNT]);

/* A layer's tensor, by its names, or NULL. */
#define LAYER_TENSOR(network, layer, ...) \
    layer_tensor(network, layer, (const char *const[NAMING_COUNT]){__VA_ARGS__})
const Tensor *layer_tensor(const Network *network, size_t layer,
                           const char *const names[NAMING_COUNT]);

/* Adds a vector that is computed and not read, with every value `fill`, and returns its values. */
float *bind_computed(Network *network, size_t size, float fill, const Weight **out);

/* Adds a vector whose values will be picked from the vector `from`, once that is loaded. Returns
 * the indices to pick, for the caller to fill in. */
float *bind_picked(Network *network, size_t size, const Weight *from, const Weight **out);

/* The same for a vector that has each number of `vector` so many times in a row. */
gander_status bind_repeated(Network *network, const Weight *vector, size_t times,
                            const Weight **out, gander_error *err);

/* Reads a layer's tensor of `count` 64-bit integers, which only Hugging Face's layouts have. A
 * network without tensors leaves `values` alone. They must last as long as the network. */
gander_status bind_integers(Network *network, size_t layer, const char *name, uint64_t *values,
                            size_t count, gander_error *err);

static inline size_t rows_in_entry(const Binding *b, size_t entry)
{
    size_t rows = b->weight.rows;
    return b->role == ROLE_TABLE ? min_size(rows, b->table_rows - entry * rows) : rows;
}

static inline Binding *binding_of(const Weight *weight)
{
    return (Binding *)weight;
}

static inline bool is_in_draft_head(const Network *network, const Binding *b)
{
    return b->form.spec && b->form.layer == network->n_layers;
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

/* Lets the weight keep its file's blocks or FP8, with any scales beside them, and sets the sizes of
 * weight.scales. Returns false if WeightScales cannot express them, or the file is transposed. */
bool binding_keep_scales(Binding *b);

/* Fills weight.scales, for a binding that keeps them. */
gander_status binding_load_scales(Binding *b, Network *network, gander_error *err);

/* Decodes rows of any weight: [n_rows][columns]. */
void binding_read(const Binding *b, size_t entry, size_t first_row, size_t n_rows, float *out);

/* Says that those rows have been copied, so the file's pages can go. */
void binding_release(const Binding *b, const Checkpoint *checkpoint, size_t entry, size_t first_row,
                     size_t n_rows);

#endif
