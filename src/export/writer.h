/* Writing a network to a file, for `convert` and `dummy`. */
#ifndef EXPORT_WRITER_H
#define EXPORT_WRITER_H

#include "gander/tokenizer.h"
#include "models/loading/mix.h"

/* The tensors that a network has in some layout, and which weights make up each. */
typedef struct Manifest {
    const Network *network;
    Tensor *tensors; /* Without data, but for a pooling's projections. */
    struct Contents *contents;
    size_t count, tensors_capacity, contents_capacity;
    Arena arena;
} Manifest;

/* Lists them as GGUF has them, or else in the network's own layout. Even after a failure, the
 * caller passes `manifest` to manifest_free(). */
gander_status manifest_make(Manifest *manifest, const Network *network, bool gguf, const Mix *mix,
                            gander_error *err);
void manifest_free(Manifest *manifest);

typedef struct WriteOptions {
    Mix mix;
    uint64_t seed; /* For an invented network. */
    size_t threads;
    gander_progress progress;
} WriteOptions;

/* Checks the options, and fills in their defaults. */
gander_status write_options_make(WriteOptions *options, const char *type, size_t threads,
                                 gander_progress progress, gander_error *err);

/* Pads each tensor to `alignment`. Refuses values that are not finite, or would not stay so. */
gander_status stream_tensors(const Manifest *manifest, const WriteOptions *options,
                             size_t alignment, OutputFile *file, gander_error *err);

/* The path of the tower's file for the model at `path`. Released with free(); NULL when out of
 * memory. */
char *tower_path_beside(const char *path);

/* Writes a model, and beside it `tower` unless that is zeroed. Neither file gets its name until
 * both have been written. Without a `tokenizer`, a network from GGUF keeps that file's, and any
 * other has none. */
gander_status write_gguf_files(const Manifest *manifest, const Manifest *tower,
                               const gander_tokenizer *tokenizer, const WriteOptions *options,
                               const char *path, gander_error *err);

#endif
