/* The zip archive that torch.save() writes: uncompressed entries under one top folder. */
#ifndef FORMAT_ARCHIVE_H
#define FORMAT_ARCHIVE_H

#include "base/file.h"
#include "base/memory.h"

/* A view into the archive's file. */
typedef struct Entry {
    const char *name; /* Without the top folder, whose name is arbitrary. */
    const uint8_t *data;
    size_t size;
} Entry;

typedef struct Archive {
    Entry *entries;
    size_t n_entries;
} Archive;

/* Lists the entries, in `arena`. */
gander_status archive_read(const Mapping *file, Arena *arena, Archive *out, gander_error *err);

/* NULL when absent. */
const Entry *archive_find(const Archive *archive, const char *name);

#endif
