/* Writing models: converted ones, and random ones for tests and benchmarks. Either appears whole
 * or not at all, and takes about as much memory as its largest tensor. */
#ifndef GANDER_EXPORT_H
#define GANDER_EXPORT_H

#include "gander/base.h"

/* Each of these lists ends where its function returns NULL. */
GANDER_API const char *gander_architecture_name(size_t index); /* As GGUF names them. */
GANDER_API const char *gander_type_name(size_t index);         /* What a `type` option takes. */

typedef struct gander_convert_options {
    size_t size;
    const char *type;      /* Required: "f16", "q8_0", "q4_k_m"... */
    const char *tokenizer; /* Takes the tokenizer from this file or model instead. */
    size_t threads;
    gander_progress progress;
    /* Hears, before the long work, of what will make the file worse than it could be. */
    void (*warn)(void *user, const char *message);
    void *warn_user;
} gander_convert_options;

/* Writes the model `name`, which is as for gander_model_load(), as the GGUF file `path`. That has
 * the weights which loading with the same type gives. It replaces no file that it reads, and
 * none whose name does not end in .gguf. */
GANDER_API gander_status gander_convert(const char *name, const char *path,
                                        const gander_convert_options *options, gander_error *err);

typedef struct gander_dummy_options {
    size_t size;
    const char *type;   /* "f32". A folder takes only that, "f16" and "bf16". */
    const char *config; /* The path of a config.json that gives the sizes; small ones. */
    uint64_t seed;      /* The same seed gives the same weights, in either container. */
    size_t threads;
    gander_progress progress;
} gander_dummy_options;

/* Writes a model with random weights, a byte vocabulary and a chat template: as GGUF if `path` ends
 * in .gguf, and otherwise as a Hugging Face folder. A folder that exists must be empty, or hold
 * only an earlier dummy. */
GANDER_API gander_status gander_dummy(const char *architecture, const char *path,
                                      const gander_dummy_options *options, gander_error *err);

#endif
