/* Writing models: converted ones, and random ones for tests and benchmarks. The output appears
 * whole or not at all. Writing takes about as much memory as the largest tensor. */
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
    /* Is called before the long work, for each thing that will make the file worse than it could
     * be. */
    void (*warn)(void *user, const char *message);
    void *warn_user;
    bool no_draft_head; /* Leaves out the draft head that the model may have. */
    bool no_mmproj;     /* Leaves out the vision tower. */
    char padding[6];
    const char *mmproj; /* The tower's file, if it is not the one that loading finds. */
} gander_convert_options;

/* Writes the model `name`, which is as for gander_model_load(), as the GGUF file `path`. The file
 * has the same weights as loading with that type gives. A vision tower goes beside NAME.gguf, as
 * mmproj-NAME.gguf. The call never replaces a file that it reads, or one whose name does not end in
 * .gguf. */
GANDER_API gander_status gander_convert(const char *name, const char *path,
                                        const gander_convert_options *options, gander_error *err);

typedef struct gander_dummy_options {
    size_t size;
    const char *type;   /* By default "f32". A folder can also be "f16" or "bf16". */
    const char *config; /* A config.json that gives the sizes. By default they are small. */
    uint64_t seed;      /* The same seed gives the same weights, in GGUF or a folder. */
    size_t threads;
    gander_progress progress;
} gander_dummy_options;

/* Writes a model with random weights, a byte vocabulary and a chat template: as GGUF if `path` ends
 * in .gguf, and otherwise as a Hugging Face folder. A folder that exists must be empty, or hold
 * only an earlier dummy. If the config has a vision_config, a family that takes images gets a
 * tower too, which for GGUF goes where gander_convert() puts it. */
GANDER_API gander_status gander_dummy(const char *architecture, const char *path,
                                      const gander_dummy_options *options, gander_error *err);

#endif
