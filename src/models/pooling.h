/* How a model makes one vector of a whole text: a pooling of its tokens, then any dense layers, and
 * then perhaps a normalisation. loading/pooling.c reads it from the model's files. */
#ifndef MODELS_POOLING_H
#define MODELS_POOLING_H

#include "format/checkpoint.h"

enum { MAX_PROJECTIONS = 4, MAX_PROMPTS = 256 };

/* The numbers are those of GGUF's pooling_type. */
typedef enum PoolingKind { POOLING_NONE, POOLING_MEAN, POOLING_CLS, POOLING_LAST } PoolingKind;

/* A Dense module of sentence-transformers. It runs once for a text, so it stays on the host. */
typedef struct Projection {
    size_t inputs, outputs;
    const float *weight, *bias; /* [outputs, inputs], and [outputs] or NULL. */
    bool has_tanh;
} Projection;

typedef struct NamedPrompt {
    const char *name, *text;
} NamedPrompt;

/* What it points to is in the network's arena. */
typedef struct Pooling {
    PoolingKind kind;
    bool is_stated;       /* The files describe an embedding model, whether or not it can run. */
    bool normalizes;      /* To a length of 1. */
    bool excludes_prompt; /* The prompt's tokens are read, but not pooled. */
    size_t dimensions;    /* How many first values are kept by default, or 0 for all. */
    Projection projections[MAX_PROJECTIONS];
    size_t n_projections;
    NamedPrompt *prompts;
    size_t n_prompts;
    const char *default_prompt; /* Its name, or NULL. */
    gander_error refusal; /* Why it cannot be computed. The model still loads for other uses. */
} Pooling;

/* The keys in GGUF. These two follow the architecture's name, as llama.cpp and Ollama have them. */
#define KEY_POOLING_TYPE "pooling_type"
#define KEY_NORMALIZES "normalize_embeddings"

/* The rest are gander's own. */
#define KEY_LACKS_HEAD "gander.lacks_output_head"
#define KEY_EXCLUDES_PROMPT "gander.embedding.excludes_prompt"
#define KEY_DIMENSIONS "gander.embedding.dimensions"
#define KEY_PROMPTS "gander.embedding.prompts" /* Each name, followed by its text. */
#define KEY_DEFAULT_PROMPT "gander.embedding.default_prompt"
#define KEY_ACTIVATIONS "gander.embedding.dense_activations" /* "Tanh" or "Identity" for each. */

/* The name in GGUF of a projection's "weight" or "bias". llama.cpp numbers them from 2. */
typedef struct ProjectionName {
    char text[48];
} ProjectionName;

ProjectionName projection_name(size_t index, const char *part);

const char *pooling_name(PoolingKind kind); /* NULL for POOLING_NONE. */
gander_status pooling_named(const char *name, PoolingKind *out, gander_error *err);

/* The size of a vector after the projections, for a model of this width. */
static inline size_t pooling_outputs(const Pooling *pooling, size_t width)
{
    size_t count = pooling->n_projections;
    return count ? pooling->projections[count - 1].outputs : width;
}

/* pooling_read() comes before an architecture loads, and fails only for a lack of memory.
 * pooling_fit() comes after, when the network has its sizes. */
struct Network;
gander_status pooling_read(struct Network *network, gander_error *err);
void pooling_fit(struct Network *network);

#endif
