/* Reading files by mapping them, and writing them whole or not at all. */
#ifndef BASE_FILE_H
#define BASE_FILE_H

#include "base/watch.h"

#include <stdio.h>

/* Read-only bytes. `pages` is NULL where they are borrowed and not mapped. */
typedef struct Mapping {
    const uint8_t *data;
    size_t size;
    void *pages;
    size_t pages_size;
    FileStamp stamp; /* As it was mapped. */
    Watch *watch;    /* Set if `pages` is. */
} Mapping;

gander_status file_map(const char *path, Mapping *out, gander_error *err);

/* Maps `size` bytes from any `offset`; a size of 0 runs to the end. `fd` stays the caller's. */
gander_status file_map_descriptor(int fd, uint64_t offset, uint64_t size, const char *name,
                                  Mapping *out, gander_error *err);
void file_unmap(Mapping *mapping);

/* Whether the file has been written or cut since it was mapped, so that what was read is void. */
bool file_has_changed(const Mapping *mapping);

/* Stops a range that has been read from counting as this process's memory. It stays readable. */
void file_release(const Mapping *mapping, const void *from, size_t size);

/* Fails for a text that is too long to parse, which takes many times its
 * size in memory. A large tokenizer.json has some tens of MiB. */
enum { LONGEST_TEXT = 256 << 20 };
gander_status check_text_length(size_t length, const char *name, gander_error *err);

bool path_exists(const char *path);
bool path_is_folder(const char *path);
bool path_has_suffix(const char *path, const char *suffix);
const char *path_file_name(const char *path);
char *path_folder(const char *path); /* "." for a bare name; NULL when out of memory. */

/* Makes each missing folder that a '/' in `path` ends. */
gander_status path_make_folders(const char *path, unsigned mode, gander_error *err);

/* A file that appears under its name only once it is complete, with the mode of any that it
 * replaces. A device or pipe is written directly. */
typedef struct OutputFile {
    FILE *stream;
    char *path;
    unsigned first_mode; /* What it is created with. */
    bool unnamed;
    char *temporary; /* Its name until then, where it must have one. */
} OutputFile;

gander_status output_open(OutputFile *file, const char *path, gander_error *err);
gander_status output_write(OutputFile *file, const void *bytes, size_t size, gander_error *err);

/* Keeps the file if `status`, the outcome of writing it, is GANDER_OK, and otherwise removes it.
 * Returns the first failure. */
gander_status output_close(OutputFile *file, gander_status status, gander_error *err);

#endif
