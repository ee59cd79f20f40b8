/* Loading a model. A model never changes, so threads may share one. */
#ifndef GANDER_MODEL_H
#define GANDER_MODEL_H

#include "gander/device.h"
#include "gander/sampler.h"
#include "gander/tokenizer.h"

typedef struct gander_model gander_model;

typedef enum gander_precision {
    GANDER_PRECISION_FAST,  /* 8-bit activations against quantised weights; a 16-bit KV cache. */
    GANDER_PRECISION_EXACT, /* F32 arithmetic and caches, on the stored weights. */
} gander_precision;

/* How DeepSeek's attention is computed. Its cache holds the compressed latent either way. */
typedef enum gander_mla {
    GANDER_MLA_DEFAULT,  /* The same as GANDER_MLA_LATENT. */
    GANDER_MLA_LATENT,   /* On the latent itself: best for few tokens. */
    GANDER_MLA_EXPANDED, /* On heads that each step expands from the latent: best for many. */
    GANDER_MLA_AUTO, /* The cheaper for each sequence in each step, so the last bits can vary. */
} gander_mla;

/* Where the large matrices live. Results are the same bits either way. */
typedef enum gander_residence {
    GANDER_RESIDENCE_AUTO,   /* In memory if they fit. */
    GANDER_RESIDENCE_MEMORY, /* Copied and packed: the fastest. */
    /* Experts, the embedding and whatever does not fit are read from the mapped file at each use.
     * If that file then changes, steps fail. */
    GANDER_RESIDENCE_FILE,
} gander_residence;

typedef enum gander_tokenizer_need {
    GANDER_TOKENIZER_WANTED, /* Take it if it is at hand; gander_model_tokenizer() says why not. */
    GANDER_TOKENIZER_REQUIRED, /* Ask the hub if need be, and fail without one. */
    GANDER_TOKENIZER_UNUSED,   /* Look for none. One that the options name is still loaded. */
} gander_tokenizer_need;

typedef struct gander_model_options {
    size_t size;
    /* "auto", which is the CPU, or a name such as "vulkan" or "cuda:1". A list with commas divides
     * the layers among its devices. */
    const char *device;
    const char *isa;  /* "auto", or a gander_cpu_isa(). */
    const char *type; /* Converts the large matrices while loading: "q8_0", "q4_k_m", "f16"... */
    size_t threads;   /* For loading, and for each runner; gander_default_threads(). */
    size_t chunk;     /* The most tokens that pass through the weights at once. By default 512. */
    size_t context;   /* The most tokens in a KV cache. By default the trained length. */
    gander_precision precision;
    gander_tokenizer_need tokenizer_need;
    const char *tokenizer; /* Takes the tokenizer from this file or model instead. */
    const char *config;    /* The text of config.json, to load from a descriptor or memory. */
    gander_progress progress;
    bool describe_only; /* Checks the weights but reads none. Such a model cannot run. */
    gander_mla mla;
    /* When the context is full, keeps the first tokens, drops the older half of the rest from the
     * KV cache, and goes on. */
    bool context_shift;
    /* How many first tokens stay: by default 4, and at most 3/4 of the context. */
    size_t context_keep;
    const char *cache_type; /* "f32", "f16" or "q8_0". By default it follows the precision. */
    gander_residence residence;
    const char *prefill_device; /* Runs inputs of more than one token. By default, `device`. */
    /* Each listed device's share of the layers, as in "2,2,1". By default, by free memory. */
    const char *split;
    bool cpu_experts; /* Routed experts stay in host memory, and the CPU runs them. */
    /* For timing: `name` is a config.json or a gander_shape_name(), and no weights are read. */
    bool random_weights;
    char padding[6];
    /* Where a scheduler's drafts come from, which changes only the speed. "auto", the default,
     * loads the model's draft head if it has one, and chooses between that and n-grams as it goes.
     * "head" and "ngram" use one of the two, and "none" neither. Anything else names the file of a
     * head, or a smaller model with the same vocabulary. */
    const char *draft;
    size_t draft_tokens; /* Fixes a draft's length, up to 15. By default it follows what pays. */
    /* For embeddings: "last", "mean" or "cls". By default it is what the model's files name. */
    const char *pooling;
    /* The GGUF file of the vision tower. By default the tower is in the model's own files, or in an
     * mmproj file beside them. */
    const char *mmproj;
    /* Images are scaled to an area within these bounds. By default they are the model's own, but
     * with at most 1,024 tokens for an image. */
    size_t image_min_pixels, image_max_pixels;
} gander_model_options;

/* Checks the options without opening any file, as loading does first. An unknown device, ISA or
 * type is GANDER_ERROR_ARGUMENT. */
GANDER_API gander_status gander_model_check_options(const gander_model_options *options,
                                                    gander_error *err);

/* The published shapes that `random_weights` knows, such as "rwkv7-7.2b"; NULL after the last. */
GANDER_API const char *gander_shape_name(size_t index);

/* `name` is a file, a folder or a hub name, as for gander_pull(). */
GANDER_API gander_status gander_model_load(const char *name, const gander_model_options *options,
                                           gander_model **out, gander_error *err);

/* These load one GGUF, safetensors or PyTorch file: from part of a larger file, where a size of 0
 * runs to the end, or from memory. The descriptor may be closed, or the memory freed, as soon as
 * they return. */
GANDER_API gander_status gander_model_load_descriptor(int fd, uint64_t offset, uint64_t size,
                                                      const gander_model_options *options,
                                                      gander_model **out, gander_error *err);
GANDER_API gander_status gander_model_load_memory(const void *bytes, size_t size,
                                                  const gander_model_options *options,
                                                  gander_model **out, gander_error *err);

/* The caller must free the model's runners and states first. */
GANDER_API void gander_model_free(gander_model *model);

/* Later releases may append to this. */
typedef struct gander_model_info {
    const char *architecture; /* As GGUF names it: "rwkv7", "llama". */
    const char *layout;       /* How the file names its tensors: "GGUF", "fla"... */
    const char *type;         /* The type that most weights have, once loaded. */
    const char *device, *isa; /* `isa` is NULL on a device that has none. */
    gander_precision precision;
    size_t threads, chunk;
    size_t context; /* 0 for no limit. */
    size_t layers, width, vocabulary;
    uint64_t parameters, weight_bytes;
    uint64_t state_bytes;           /* The recurrent state of one sequence. */
    uint64_t cache_bytes_per_token; /* The KV cache of one sequence, without its windows. */
    uint64_t layer_parameters;      /* The weights that prefill multiplies for each token. */
    uint64_t decode_weight_bytes;   /* The bytes that decode reads for each token. */
    uint64_t mapped_bytes;          /* The part of weight_bytes that stays in the file. */
    /* A quick hash of the settings and a few rows of each weight, while gander_model_fingerprint()
     * covers every row. It is 0 with `describe_only`. */
    uint64_t fingerprint;
    float norm_epsilon;    /* Of the norms on the residual stream. */
    const char *placement; /* A line on what each device holds, or NULL for the CPU alone. */
    /* The weights of the draft head or the smaller model, or 0. `weight_bytes` leaves them out. */
    uint64_t draft_weight_bytes;
    bool has_draft_head;
    const char *pooling;       /* Of embeddings: "last", "mean" or "cls"; or NULL for none. */
    size_t embedding_size;     /* The dimensions of an embedding, unless fewer are asked for. */
    const char *system_prompt; /* The one that comes with a model in Ollama's store, or NULL. */
    bool has_encoder;          /* It is an encoder-decoder; see gander_step(). */
    int32_t start_token;       /* The first that such a model's decoder takes. */
    /* The sliding window, in tokens, and the KV cache that a sequence's windowed layers hold once
     * it is full. Both are 0 unless a window is shorter than the context. */
    size_t window;
    uint64_t window_bytes;
    size_t streams;       /* The residual is so many rows of `width`: 1, except in Qwen4. */
    uint64_t table_bytes; /* The part of mapped_bytes that is tables, which never load. */
    /* The file or folder that has its vision tower, or NULL if it cannot take images. No other
     * field counts the tower. */
    const char *tower;
    /* If it has one: the token that stands for an image, and those that go before and after it. */
    int32_t image_token, image_start_token, image_end_token;
} gander_model_info;

GANDER_API const gander_model_info *gander_model_describe(const gander_model *model);

/* A hash of the settings and of every weight, which is the same in any container and with any
 * options. The first call reads all weights, unless an earlier process has done so for the same
 * files. Any thread may ask. */
GANDER_API gander_status gander_model_fingerprint(const gander_model *model, uint64_t *out,
                                                  gander_error *err);

/* Whether `stored` is this model's fingerprint: either the full one, or that of
 * gander_model_info. */
GANDER_API gander_status gander_model_has_fingerprint(const gander_model *model, uint64_t stored,
                                                      bool *out, gander_error *err);

/* Fails if `path` leads to one of the files that the model came from, so that saving there would
 * destroy it. NULL passes. */
GANDER_API gander_status gander_model_check_output(const gander_model *model, const char *path,
                                                   gander_error *err);

/* Fails if weights are read from a file that has changed, as every step then does. Any thread may
 * call it. */
GANDER_API gander_status gander_model_check_files(const gander_model *model, gander_error *err);

/* Fails once one of the model's GPUs is lost, as every step then does. Any thread may ask. */
GANDER_API gander_status gander_model_check_devices(const gander_model *model, gander_error *err);

/* Fills `counts`, whose `size` the caller has set. All are 0 without a GPU. */
GANDER_API void gander_model_counts(const gander_model *model, gander_counts *counts);

/* The model's tokenizer, which it owns; or NULL, and `err` says why there is none. */
GANDER_API const gander_tokenizer *gander_model_tokenizer(const gander_model *model,
                                                          gander_error *err);

/* Fills `sampling`, whose `size` the caller has set, with the model's recommended settings. */
GANDER_API void gander_model_sampling(const gander_model *model, gander_sampling *sampling);

/* Fills in the settings that a user left out: a float that is NaN, or a negative `top_k` or
 * `dry_allowed_length`, gets the model's recommended value. As users expect, a temperature of 0
 * turns off the model's penalties too, and a `top_p` of 0 takes the likeliest token. The other
 * fields are left as they are. */
GANDER_API void gander_sampling_resolve(const gander_model *model, gander_sampling *sampling);

/* The operations that a step performs, one to a line. The caller frees *text with gander_free(). */
GANDER_API gander_status gander_model_plan(const gander_model *model, char **text,
                                           gander_error *err);

typedef struct gander_limits {
    size_t size;
    double bytes_per_second;      /* Reading memory far larger than the caches. */
    double operations_per_second; /* A multiply-add is two. */
    const char *instructions; /* The instructions that were timed, as this model's layers use. */
} gander_limits;

/* Measures the best bandwidth and arithmetic of the model's device, with the model's threads, in
 * about a second. It reads the weights, or a buffer of 224 MiB if they are smaller. For a
 * `describe_only` model, that buffer grows by the weights' size, up to 1 GiB. The caller sets
 * limits->size first. */
GANDER_API gander_status gander_measure_limits(const gander_model *model, gander_limits *limits,
                                               gander_error *err);

#endif
