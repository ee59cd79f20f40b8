/* Where a layout keeps a weight: in which tensor, and where within it. Reading and writing share
 * this, so they cannot disagree. */
#ifndef MODELS_LOADING_VIEW_H
#define MODELS_LOADING_VIEW_H

#include "models/architecture.h"

enum { NAME_SIZE = 160 };

/* A weight, in its own tensor or in one of its block's fusions. */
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
    return v->turned || v->transposed_rows ? 1 : v->tile_columns ? v->tile_columns : v->columns;
}

#endif
