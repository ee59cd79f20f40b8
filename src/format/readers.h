/* The readers, each of which adds one file's contents to a checkpoint. Their messages leave it to
 * the caller to name the file. */
#ifndef FORMAT_READERS_H
#define FORMAT_READERS_H

#include "base/json.h"
#include "format/catalog.h"

/* Tells the container from a file's first bytes. This message does name the file. */
gander_status detect_container(const Mapping *file, const char *name, Container *out,
                               gander_error *err);

/* A GGUF file's place among the shards of its model. A whole model has a count of 0 or 1. */
typedef struct GgufSplit {
    size_t index, count;
    size_t n_tensors; /* In all shards together. */
} GgufSplit;

/* Only the first shard's settings are kept. */
gander_status gguf_read(Checkpoint *checkpoint, const Mapping *file, GgufSplit *split,
                        gander_error *err);
gander_status safetensors_read(Checkpoint *checkpoint, const Mapping *file, gander_error *err);
gander_status pytorch_read(Checkpoint *checkpoint, const Mapping *file, gander_error *err);

/* Adds the leaves of a JSON object as settings, with `prefix` before each key. */
gander_status config_read(Checkpoint *checkpoint, json_object *config, const char *prefix,
                          gander_error *err);

#endif
