/* An architecture is two functions. One reads a model's settings into its blocks and binds their
 * weights, and the other records its forward pass. A new one is a file like llama.c, and a line in
 * registry.c. */
#ifndef MODELS_ARCHITECTURE_H
#define MODELS_ARCHITECTURE_H

#include "format/checkpoint.h"
#include "gander/sampler.h"
#include "models/block.h"
#include "models/pooling.h"

#include <string.h>

enum { MAX_RENAMES = 12, MAX_MODEL_TYPES = 4, MAX_NOTES = 64, MAX_SIDE_PLANS = 4 };

/* One way in which files spell the weights. */
typedef struct Layout {
    const char *name;
    const char *marker; /* A tensor that this layout has, and the later ones lack. */
    Naming naming;
    bool transposes_low_rank;
    bool interleaves_rotation; /* RoPE's pairs are adjacent rows; gander wants them in halves. */
    bool centers_gains;        /* See WEIGHT_CENTERED. */
    bool tiles_heads;          /* See WEIGHT_TILED. */
    bool repeats_tied_head;    /* llama.cpp needs a head in it, even if that is the embedding. */
    bool may_lack_head;        /* It is how a class without a head saves its weights. */
    bool (*confirm)(const Checkpoint *checkpoint); /* A further test, or NULL. */
    const char *renames[MAX_RENAMES][2];           /* Parts of the names to replace, in turn. */
} Layout;

/* transformers' base classes, which have no head, save their tensors without "model.". The
 * arguments are further renames. */
#define BASE_MODEL_LAYOUT(...)                                                 \
    "Hugging Face (base model)", "layers.0.input_layernorm.weight", NAMING_HF, \
        .may_lack_head = true, .renames = {{"model.", ""}, __VA_ARGS__}

/* A block whose weights have been bound. A network lists them in the order of its files. */
typedef struct BoundBlock {
    const WeightTable *table;
    const void *self;
    size_t layer; /* NO_LAYER outside the layers. */
    struct BoundBlock *next;
} BoundBlock;

/* A setting as it was read, under its GGUF key, for `convert` to write. */
typedef struct Note {
    const char *key;
    Setting value;
    bool is_wide; /* It is a list of integers that are written in 64 bits. */
} Note;

/* Settings that safetensors hold as a tensor of 64-bit integers, for `dummy` to write. */
typedef struct IntegerTensor {
    const char *name;
    const uint64_t *values;
    size_t count;
    struct IntegerTensor *next;
} IntegerTensor;

/* A model_type of config.json. Several can share an architecture, and differ in what transformers
 * assumes for a key that the config leaves out. */
typedef struct ModelType {
    const char *name;
    const char *defaults; /* Members of a JSON object, with ' for "; or NULL. */
} ModelType;

/* Past this many tokens, the model needs something that gander lacks. */
typedef struct ContextLimit {
    size_t length;     /* 0 for no limit. */
    const char *cause; /* The setting, and what it would do there. */
} ContextLimit;

typedef struct Architecture Architecture;
typedef struct Network Network;
typedef struct DraftHead DraftHead; /* These two are in blocks/draft_head.h. */
typedef struct DraftLayer DraftLayer;

/* Records a pass through a model, and returns its logits, or NO_VALUE if it makes none. */
typedef Value (*Recorder)(Plan *p, const Network *network);

/* A pass other than the architecture's forward(), and one that keeps no state. It may embed tokens,
 * and it names its other inputs and outputs with plan_input() and plan_output(). */
typedef struct SidePlan {
    const char *name;
    Recorder record;
} SidePlan;

/* An architecture with one checkpoint's sizes and weights. */
struct Network {
    const Architecture *architecture;
    void *model; /* The architecture's own struct, which holds its blocks. */
    SidePlan side_plans[MAX_SIDE_PLANS];
    size_t n_side_plans;
    const DraftHead *draft_head; /* Or NULL. Its weights are bound as layer n_layers. */

    /* What the public API shows of every model. */
    size_t vocabulary, width, n_layers;
    size_t streams; /* The residual is so many rows of `width`. */
    size_t context; /* 0 for no limit. */
    ContextLimit limit;
    size_t window; /* The sliding window if every layer has it, and otherwise 0. */
    float epsilon; /* Of the norms on the residual stream. */
    const Weight *embedding, *head;
    bool lacks_head; /* It cannot give logits. The embedding only stands in for `head` in plans. */
    /* The factor of the embedding's rows, and the divisor of the head's results. 0 means none. */
    float embedding_scale, logit_divisor;
    Norm final_norm;
    int32_t start_token;                   /* The first that an encoder-decoder's decoder takes. */
    const struct StreamMixer *final_mixer; /* With several streams, it takes the norm's place. */
    Pooling pooling;
    RopeSections rope_sections; /* If it can take images. */
    bool has_bad_rope_sections; /* That stops only images. */
    bool has_experts;
    uint64_t settings_hash; /* The settings' part in the fingerprint; see HASH_SETTINGS(). */

    /* How the checkpoint holds it. */
    const Checkpoint *checkpoint; /* While loading. */
    Layout layout;          /* An architecture amends this copy where a file departs from it. */
    bool invented;          /* The checkpoint has settings, but no tensors. */
    const char *model_type; /* Empty for GGUF, and for weights without a config. */
    Checkpoint *defaults;   /* The model type's, or NULL. */
    bool tied;              /* The head may be the embedding. */
    size_t n_draft_layers;  /* These follow the layers in the file. Only a draft head uses one. */
    bool *tensor_is_used;
    const char *beyond_gguf; /* Something that it has and GGUF cannot hold, or NULL. */

    BoundBlock *blocks, *last_block;
    struct Binding *bindings, *last_binding;
    Note notes[MAX_NOTES];
    size_t n_notes;
    IntegerTensor *integer_tensors;
    Arena arena;
};

/* It replaces any plan of the same name. */
static inline gander_status network_add_plan(Network *n, const char *name, Recorder record,
                                             gander_error *err)
{
    size_t at = 0;
    while (at < n->n_side_plans && strcmp(n->side_plans[at].name, name) != 0)
        at++;
    if (at == MAX_SIDE_PLANS)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED, "a model has more than %d side plans",
                    MAX_SIDE_PLANS);
    n->side_plans[at] = (SidePlan){name, record};
    n->n_side_plans = max_size(n->n_side_plans, at + 1);
    return GANDER_OK;
}

/* Allocates a network's `model`, a struct that ends in an array of `layers`, and points `m` at
 * it. */
#define NEW_MODEL(network, m)              \
    ((m) = (network)->model = arena_alloc( \
         &(network)->arena, 1, sizeof *(m) + (network)->n_layers * sizeof *(m)->layers))

struct Architecture {
    const char *name; /* GGUF's general.architecture */
    /* A folder is written with the first type and layout, or the second if it has a tower. */
    ModelType model_types[MAX_MODEL_TYPES];
    const Layout *layouts;
    size_t n_layouts;
    gander_status (*load)(Network *network, gander_error *err);
    Recorder forward; /* From token ids to logits. */

    const char *dummy_config;      /* A small model's config.json, with ' for ". */
    gander_sampling sampling;      /* For files that recommend none. */
    bool ends_at_zero;             /* Id 0 ends a text, whatever the settings say. */
    const DraftLayer *draft_layer; /* NULL if the family has no draft heads. */
    /* For an encoder-decoder: from the prompt's ids to the caches of SOURCE_GROUP. */
    Recorder encode;
    const Architecture *tower; /* The network that turns its images into embeddings, or NULL. */
    bool is_tower;             /* It is such a network, and takes no tokens. */
};

static inline const Layout *gguf_layout(const Architecture *architecture)
{
    const Layout *layout = architecture->layouts;
    while (layout->naming != NAMING_GGUF)
        layout++;
    return layout;
}

/* NULL after the last. */
const Architecture *architecture_at(size_t index);
gander_status architecture_named(const char *name, const Architecture **out, gander_error *err);
const Architecture *architecture_with_model_type(const char *model_type); /* Or NULL. */

/* Turns each ' of a config that is written in this source into ". */
void restore_quotes(char *config);

/* Fails if no architecture has this model_type of config.json. */
gander_status check_model_type(const char *model_type, gander_error *err);

/* Fails where a config.json alone shows that network_open() would. */
gander_status check_config(const Checkpoint *config, gander_error *err);

/* Recognises the checkpoint and binds every weight, reading none. It refuses a tensor that it does
 * not understand. Even after a failure, the caller passes `network` to network_free(). */
gander_status network_open(Network *network, const Checkpoint *checkpoint, gander_error *err);

/* The same for the vision tower of `model`, whose family has one. `checkpoint` is an mmproj file,
 * or the model's own if holds_own_tower(). If the model is invented, so is the tower. */
gander_status network_open_tower(Network *tower, const Network *model, const Checkpoint *checkpoint,
                                 gander_error *err);
bool holds_own_tower(const Network *model);

/* Makes a network from settings alone, as for a dummy. Its weights have shapes, but no tensors. */
gander_status network_invent(Network *network, const Architecture *architecture,
                             const Checkpoint *settings, gander_error *err);
void network_free(Network *network);

/* Refuses a context in which the model's results would be wrong. */
gander_status network_check_context(const Network *network, size_t context, gander_error *err);

/* Records and optimises forward(). Even after a failure, the caller passes it to plan_free(). */
gander_status network_plan(const Network *network, const bool *hooked, Plan *plan,
                           gander_error *err);

/* The same for one pass of a forward() that has several. */
gander_status network_plan_pass(const Network *network, const bool *hooked, size_t pass, Plan *plan,
                                gander_error *err);

/* The same for encode(). Its hook points are also the first of the other plan's. */
gander_status network_plan_encoder(const Network *network, const bool *hooked, Plan *plan,
                                   gander_error *err);

#endif
