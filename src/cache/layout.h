/* Where the cache's files lie within the folder that the user names. */
#ifndef CACHE_LAYOUT_H
#define CACHE_LAYOUT_H

#include "cache/salt.h"
#include "runtime/state.h"

#include <limits.h>

typedef struct Path {
    char text[PATH_MAX];
} Path;

/* Makes the subfolder for this model and its options. Files that format 1 of the cache holds for
 * them move into it, and get the salt `old_files_salt`. */
gander_status make_subfolder(const char *folder, const gander_model *model, Salt old_files_salt,
                             Path *out, gander_error *err);

typedef struct FileName {
    Salt salt;
    uint64_t tokens; /* A hash of them. */
} FileName;

FileName file_name_of(Salt salt, const gander_state *state);
Path file_path(const Path *subfolder, FileName name);

/* Returns false for a name that the cache would not have given. */
bool file_name_parse(const char *text, FileName *out);

#endif
