/* Where the prefix cache's files lie. */
#ifndef CACHE_PATHS_H
#define CACHE_PATHS_H

#include "cache/tree.h"
#include "runtime/state.h"

#include <limits.h>

typedef struct Path {
    char text[PATH_MAX];
} Path;

typedef struct FileName {
    Salt salt;
    uint64_t tokens; /* A hash of the tokens that the file is for. */
    bool is_segment;
} FileName;

#define EMPTY_HASH UINT64_C(0xcbf29ce484222325)

/* FNV-1a, a token at a time. Every file also holds its tokens, so a clash gives no wrong state. */
static inline uint64_t hash_tokens(uint64_t hash, const int32_t *tokens, size_t n_tokens)
{
    for (size_t i = 0; i < n_tokens; i++)
        hash = (hash ^ (uint32_t)tokens[i]) * 0x100000001b3u;
    return hash;
}

Path file_path(const Path *subfolder, FileName name);

/* Returns false for a name that the cache would not have given. */
bool file_name_parse(const char *text, FileName *out);

/* Makes the subfolder for this model and its options. It moves the files that format 1 of the cache
 * holds for this model into it, and gives them the salt `old_files_salt`. */
gander_status make_subfolder(const char *folder, const gander_model *model, Salt old_files_salt,
                             Path *out, gander_error *err);

#endif
