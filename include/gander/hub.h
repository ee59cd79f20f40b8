/* Model names to local files, through the Hugging Face cache or Ollama's store. */
#ifndef GANDER_HUB_H
#define GANDER_HUB_H

#include "gander/base.h"

typedef struct gander_pull_options {
    size_t size;
    gander_progress progress;
    bool tokenizer_only; /* Download no weights, unless the tokenizer is inside them. */
    bool offline;        /* Use the cache alone, as HF_HUB_OFFLINE=1 does. */
    bool prefer_cache;   /* If the model is cached whole, do not ask the hub for a newer one. */
    char padding[5];
} gander_pull_options;

/* Gives the local file or folder for `name`, downloading what the cache lacks. `name` is a path
 * that exists, which is returned as it is, or `org/repo`, `org/repo:Q8_0`, `org/repo/file`,
 * `org/repo@revision` or a link to the hub. The caller frees *path with gander_free(). An
 * interrupted download resumes at the next call. If the hub does not answer, a model that is cached
 * whole is used. A name such as `qwen3:0.6b` gives that model's GGUF file in Ollama's store. */
GANDER_API gander_status gander_pull(const char *name, const gander_pull_options *options,
                                     char **path, gander_error *err);

/* Finds the models in a local folder, and in its folders down to two levels. A model is a file, the
 * first of its shards, or a folder; draft heads, projectors and adapters are left out. *paths gets
 * their paths, each with its NUL, and then an empty one. The caller frees it with gander_free(). */
GANDER_API gander_status gander_find_models(const char *folder, char **paths, gander_error *err);

/* It lasts until the visitor returns. Later releases may append to it. */
typedef struct gander_stored_model {
    const char *name;  /* As gander_pull() takes it. */
    const char *store; /* "hub" or "ollama". */
    const char *path;  /* Its file or folder. */
    uint64_t bytes;    /* Of its files, even if other models share them. */
} gander_stored_model;

typedef bool (*gander_model_visitor)(void *user, const gander_stored_model *model);

/* Shows `visit` each model in the Hugging Face cache, and then each in Ollama's store. It asks no
 * server, and opens no weights. Returning false cancels. */
GANDER_API gander_status gander_list_models(gander_model_visitor visit, void *user,
                                            gander_error *err);

/* Deletes from the Hugging Face cache: a whole repository, or only the revision, tag, file or
 * folder that `name` has. Content that another name still uses stays, and so does whatever a link
 * leads to outside the cache. During a download it is GANDER_ERROR_BUSY, and nothing is deleted.
 * `freed`, unless NULL, gets the number of bytes. */
GANDER_API gander_status gander_remove_model(const char *name, uint64_t *freed, gander_error *err);

#endif
