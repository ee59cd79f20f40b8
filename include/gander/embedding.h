/* Text embeddings: one vector for a whole input, pooled from the final norm's output. On the CPU it
 * is the same bits alone or in a batch. */
#ifndef GANDER_EMBEDDING_H
#define GANDER_EMBEDDING_H

#include "gander/scheduler.h"

/* One input, on its way to a vector. It serves one thread at a time. */
typedef struct gander_embedding gander_embedding;

/* gander_embedding_create() copies all of it. What is left out follows the model's files. */
typedef struct gander_embedding_options {
    size_t size;
    /* Either a text, which gets the prompt and the tokenizer's BOS and EOS, or else token ids,
     * which are taken as they are. */
    const char *text;
    size_t length;
    const int32_t *tokens;
    size_t n_tokens;
    const char *prompt_name; /* One of the model's prompts, such as "query". */
    const char *prompt;      /* Or any other text to put before the input. */
    const char *pooling;     /* "last", "mean" or "cls". */
    size_t dimensions;       /* Keeps only this many first values, before they are normalised. */
    const bool *normalize;   /* Whether the vector is scaled to a length of 1. */
} gander_embedding_options;

/* Tokenises and checks an input. A model that names no pooling, or one whose files ask for what
 * gander cannot compute, is GANDER_ERROR_UNSUPPORTED. An input is never cut short: one that does
 * not fit is GANDER_ERROR_CONTEXT. The model must outlive the embedding. */
GANDER_API gander_status gander_embedding_create(const gander_model *model,
                                                 const gander_embedding_options *options,
                                                 gander_embedding **out, gander_error *err);
GANDER_API void gander_embedding_free(gander_embedding *embedding);

/* The tokens that the model will read, which belong to the embedding. */
GANDER_API const int32_t *gander_embedding_tokens(const gander_embedding *embedding,
                                                  size_t *n_tokens);
GANDER_API size_t gander_embedding_dimensions(const gander_embedding *embedding);

/* There are three ways to pass the tokens through the model. The first uses a runner directly. */
GANDER_API gander_status gander_embedding_compute(gander_embedding *embedding,
                                                  gander_runner *runner, gander_error *err);

/* The second sets the tokens, `prompt_only`, the hooks and `sequence` of a request for a scheduler.
 * All such requests share their passes through the weights. Do not use or free the embedding until
 * the request has ended. */
GANDER_API void gander_embedding_fill_request(gander_embedding *embedding, gander_request *request);

/* The third is for a caller with hooks of its own, who feeds the tokens to an empty state. This is
 * a hook for "ln_final.hook_out" that only reads, and its `user` is the embedding. */
GANDER_API bool gander_embedding_pool(void *embedding, const gander_activation *activation);

/* Writes the vector, once the model has read every token. `values` has room for its dimensions. */
GANDER_API gander_status gander_embedding_read(const gander_embedding *embedding, float *values,
                                               gander_error *err);

#endif
