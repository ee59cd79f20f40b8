/* What a model's files are called. These work on names alone and never resolve a link, because in
 * a hub cache a file's neighbours are beside the link and not beside its target. */
#ifndef FORMAT_NAMES_H
#define FORMAT_NAMES_H

#include "base/file.h"

#define INDEX_SUFFIX ".index.json"

/* Whether `path` ends as a file of weights does. */
bool names_weights(const char *path);

/* The parts of a path like "folder/model-00002-of-00003.gguf". */
typedef struct ShardName {
    const char *path;
    int stem_length;      /* Of "folder/model". */
    size_t number, count; /* From 1. */
    const char *extension;
} ShardName;

bool shard_name_parse(const char *path, ShardName *out);

/* These make paths in `arena`, and return NULL when out of memory. */
const char *shard_path(Arena *arena, const ShardName *shard, size_t number);
const char *shard_index_path(Arena *arena, const ShardName *shard);
const char *folder_of(Arena *arena, const char *path);

/* The path of the model, or of its index or one of its shards, in a folder. */
gander_status folder_find_model(Arena *arena, const char *folder, const char **out,
                                gander_error *err);

#endif
