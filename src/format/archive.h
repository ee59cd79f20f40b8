/* The zip archive that torch.save() writes: uncompressed entries under one top folder. */
#ifndef FORMAT_ARCHIVE_H
#define FORMAT_ARCHIVE_H

#include "base/file.h"

typedef struct Archive {
    const Mapping *file;
    struct zip *zip;
    struct zip_source *source; /* Belongs to `zip`. */
    const char *top;           /* Begins with the top folder's name and its slash. */
    int top_length;
} Archive;

/* A view into the archive's file. */
typedef struct Entry {
    const uint8_t *data;
    size_t size;
} Entry;

gander_status archive_open(Archive *archive, const Mapping *file, gander_error *err);
void archive_close(Archive *archive);

/* Finds `folder` + `name` under the top folder. out->data is NULL if there is no such entry. */
gander_status archive_find(const Archive *archive, const char *folder, const char *name, Entry *out,
                           gander_error *err);

#endif
