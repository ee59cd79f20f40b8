/* The files that some work has read, so that its outputs can spare them under any name. A model is
 * read by many modules, from files that name other files, so file_map() itself takes the notes. */
#ifndef BASE_INPUTS_H
#define BASE_INPUTS_H

#include "base/watch.h"

typedef struct InputFile {
    FileStamp stamp;
    char *path;
} InputFile;

/* A zeroed Inputs is empty. */
typedef struct Inputs {
    InputFile *files;
    size_t count, capacity;
} Inputs;

/* From now on, `inputs` gets each file that this thread maps. NULL ends that. Returns the one that
 * got them until now. */
Inputs *inputs_collect(Inputs *inputs);

bool inputs_are_collected(void);
gander_status inputs_note(const char *path, const struct stat *info, gander_error *err);

/* Fails if `path` leads to one of them. */
gander_status inputs_check_spared(const Inputs *inputs, const char *path, gander_error *err);
void inputs_free(Inputs *inputs);

#endif
