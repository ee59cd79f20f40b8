/* What an architecture is made of: a table of weights, its settings, and a function that records
 * its plan. A new one is a file like llama.c, and a line in registry.c. */
#ifndef MODELS_ARCHITECTURE_H
#define MODELS_ARCHITECTURE_H

#include "format/checkpoint.h"
#include "gander/sampler.h"
#include "plan/ops.h"

#include <stddef.h>

enum { MAX_NAMINGS = 3, MAX_DIMS = 16, MAX_RENAMES = 6 };

/* The sizes that shapes are written in. An architecture's own follow DIM_OWN. One that its settings
 * leave at 0 is taken from the first matrix that has it. */
enum { DIM_ONE, DIM_VOCABULARY, DIM_WIDTH, DIM_FFN, DIM_OWN };

typedef enum WeightRole {
    ROLE_VECTOR,
    ROLE_MATRIX,
    ROLE_LOW_RANK, /* Small and sensitive: never requantised. Some layouts transpose it. */
    ROLE_EMBEDDING,
    ROLE_HEAD, /* The embedding stands in for it in a tied model. */
} WeightRole;

enum {
    WEIGHT_OPTIONAL = 1,
    WEIGHT_DEAD_IN_FIRST_LAYER = 2, /* Whatever a file holds there is ignored. */
    WEIGHT_ROTATED = 4,             /* Its rows are heads that RoPE turns. */
};

/* One weight. A name that holds '#' belongs to each layer, and to the layer's struct. */
typedef struct WeightSpec {
    size_t field; /* The offset of its `const Weight *`. */
    WeightRole role;
    int rows, columns; /* DIM_*. A vector has one row. */
    const char *names[MAX_NAMINGS];
    /* A tensor that may hold it instead, after the weights of earlier rows that name it too. */
    const char *fused[MAX_NAMINGS];
    unsigned flags;
} WeightSpec;

/* One way in which files spell the weights. */
typedef struct Layout {
    const char *name;
    const char *marker;                            /* A tensor that tells it from those after it. */
    bool (*confirm)(const Checkpoint *checkpoint); /* A further test, or NULL. */
    size_t naming;                                 /* Which of WeightSpec.names it starts from. */
    const char *renames[MAX_RENAMES][2];           /* Parts of those names to replace, in turn. */
    bool transposes_low_rank;
    bool interleaves_rotation; /* RoPE's pairs are adjacent rows; gander wants them in halves. */
} Layout;

/* Where a weight's values lie in the checkpoint. */
typedef struct Binding {
    Weight weight; /* Of the file's type, and with no data, until it is loaded. */
    WeightRole role;
    const uint8_t *source;
    DataType source_type;
    bool transposed;
    size_t head_size, interleaved; /* The first `interleaved` rows of each head are in pairs. */
    struct Binding *next;
} Binding;

typedef struct Architecture Architecture;

/* An architecture with one checkpoint's sizes and weights. */
typedef struct Network {
    const Architecture *architecture;
    const Layout *layout;
    const Checkpoint *checkpoint; /* While loading. */
    size_t dims[MAX_DIMS];
    size_t n_layers, context;  /* A context of 0 has no limit. */
    size_t head_size, rotated; /* For WEIGHT_ROTATED. */
    bool tied;                 /* The head may be the embedding. */
    void *own, *layers;        /* The architecture's structs. */
    Binding *bindings, *last_binding;
    Arena arena;
} Network;

struct Architecture {
    const char *name;       /* GGUF's general.architecture */
    const char *model_type; /* config.json's */
    const Layout *layouts;
    const WeightSpec *weights;
    size_t n_layouts, n_weights;
    size_t own_size, layer_size;
    const char *const *ignored; /* Patterns of tensors that change no result; ends with NULL. */
    gander_sampling sampling;   /* For files that recommend none. */
    bool ends_at_zero;          /* Id 0 ends a text, whatever the settings say. */

    gander_status (*configure)(Network *network, gander_error *err); /* Before binding. */
    gander_status (*complete)(Network *network, gander_error *err);  /* After it. */
    Value (*record)(Plan *p, const Network *network);                /* Returns the logits. */
};

extern const Architecture llama_architecture, rwkv7_architecture;

/* Fails if no architecture has this model_type of config.json. */
gander_status check_model_type(const char *model_type, gander_error *err);

/* Recognises the checkpoint and binds every weight, reading none. It refuses a tensor that it does
 * not understand. Even after a failure, the caller passes `network` to network_free(). */
gander_status network_open(Network *network, const Checkpoint *checkpoint, gander_error *err);
void network_free(Network *network);

/* Records and optimises the plan. Even after a failure, the caller passes it to plan_free(). */
gander_status network_plan(const Network *network, const bool *hooked, Plan *plan,
                           gander_error *err);

#endif
