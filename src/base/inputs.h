/* The files that some work has read, so that no output overwrites one under any name. A model is
 * read by many modules, from files that name other files, so file_map() itself records them. */
#ifndef BASE_INPUTS_H
#define BASE_INPUTS_H

#include "base/file.h"

typedef struct InputFile {
    FileStamp stamp;
    char *path;
} InputFile;

/* A zeroed Inputs is empty. */
typedef struct Inputs {
    InputFile *files;
    size_t count, capacity;
} Inputs;

/* Records in `inputs` each file that this thread maps from now on, or with NULL, stops recording.
 * Returns the previous Inputs, for the caller to restore. */
Inputs *inputs_collect(Inputs *inputs);

bool inputs_are_collected(void);
gander_status inputs_note(const char *path, FileStamp stamp, gander_error *err);

/* Fails if `path` leads to one of them. */
gander_status inputs_check_spared(const Inputs *inputs, const char *path, gander_error *err);
void inputs_free(Inputs *inputs);

#endif
