/* Files and folders. A function that returns only a bool or a pointer leaves the cause of a failure
 * in errno. */
#ifndef BASE_FILE_H
#define BASE_FILE_H

#include "base/text.h"

#include <stdio.h>

/* Identifies a file under any name, and one version of it. Times are in nanoseconds. */
typedef struct FileStamp {
    uint64_t device, inode, size;
    int64_t modified; /* When its bytes last changed. A program can set this. */
    int64_t changed;  /* When its bytes, name or mode last changed. No program can set this. */
} FileStamp;

typedef enum FileKind { FILE_MISSING, FILE_REGULAR, FILE_FOLDER, FILE_PIPE, FILE_OTHER } FileKind;

typedef struct FileInfo {
    FileKind kind;
    FileStamp stamp; /* Zeroed for a missing file. */
} FileInfo;

FileInfo file_info(const char *path); /* It follows links. A NULL path is a missing file. */
FileInfo stream_info(FILE *stream);
FileInfo link_info(const char *path); /* A link is not followed, and is FILE_OTHER. */

struct stat;
FileInfo file_info_of(const struct stat *info); /* For os/ alone. */

static inline bool is_same_file(FileStamp a, FileStamp b)
{
    return a.device == b.device && a.inode == b.inode;
}

/* Whether they are of one file with the same bytes, though it may have been renamed. */
static inline bool stamps_agree(FileStamp a, FileStamp b)
{
    return is_same_file(a, b) && a.size == b.size && a.modified == b.modified;
}

/* Whether any further change would alter the stamp. A file system's clock moves in ticks, so a file
 * that changes twice within one tick keeps its stamp. */
bool stamp_is_settled(FileStamp stamp);

static inline bool path_exists(const char *path)
{
    return file_info(path).kind != FILE_MISSING;
}

static inline bool path_is_folder(const char *path)
{
    return file_info(path).kind == FILE_FOLDER;
}

bool path_is_readable(const char *path);
bool path_has_suffix(const char *path, const char *suffix);
const char *path_file_name(const char *path);

/* These two return NULL when out of memory. */
char *path_folder(const char *path); /* "." for a bare name. The caller frees it. */
const char *path_in(Arena *arena, const char *folder, const char *name);

bool folder_create(const char *path, unsigned mode);

/* Makes each missing folder that a '/' in `path` ends. */
gander_status path_make_folders(const char *path, unsigned mode, gander_error *err);

typedef struct FolderEntry {
    const char *path, *name;
    FileInfo info;
} FolderEntry;

/* Lists a folder in `arena`, sorted by name and without "." and "..". A zeroed entry comes last. */
gander_status folder_list(const char *folder, Arena *arena, const FolderEntry **out,
                          gander_error *err);

/* Replaces `link` by a symbolic link that reads `target`, and so leads to the file at `path`. On a
 * file system without links, it moves that file to `link` instead. */
gander_status file_link_or_move(const char *path, const char *target, const char *link,
                                gander_error *err);

/* Opens a file, unbuffered, for reading and writing. It keeps the contents and refuses a link. */
FILE *stream_open_or_create(const char *path, unsigned mode);

/* Locks the file until the stream is closed. Returns false if another process has the lock. On a
 * file system without locks, it returns true. */
bool stream_try_lock(FILE *stream);

bool stream_truncate(FILE *stream, uint64_t size);
bool stream_sync(FILE *stream);           /* Waits until the bytes are on the disk. */
uint64_t stream_free_space(FILE *stream); /* Of its disk, or UINT64_MAX if that is not known. */

typedef struct Watch Watch;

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

/* Whether the file has been written or truncated since it was mapped, so that what was read from it
 * cannot be trusted. */
bool file_has_changed(const Mapping *mapping);

/* Lets the system drop a range's pages from this process's memory. The range stays readable. */
void file_release(const Mapping *mapping, const void *from, size_t size);

/* Asks the system to start reading a range of a mapped file from its disk. */
void file_read_ahead(const void *from, size_t size);

/* Says that these mapped bytes are read in no order, so a page fault should fetch only its page. */
void file_expect_random(const void *from, size_t size);

/* Maps zeros, which take no memory until their first `size` bytes are made writable. */
bool mapping_of_zeros(size_t size, Mapping *out);
bool mapping_make_writable(const Mapping *zeros, size_t size);

/* A file that appears under its name only once it is complete, with the mode of any that it
 * replaces. A device or pipe is written directly. */
typedef struct OutputFile {
    FILE *stream;
    char *path;
    unsigned first_mode; /* What it is created with. */
    bool unnamed;
    char *temporary; /* Its name until it is complete, unless it is unnamed. */
} OutputFile;

gander_status output_open(OutputFile *file, const char *path, gander_error *err);
gander_status output_write(OutputFile *file, const void *bytes, size_t size, gander_error *err);

/* Keeps the file if `status`, the outcome of writing it, is GANDER_OK, and otherwise removes it.
 * Returns the first failure. */
gander_status output_close(OutputFile *file, gander_status status, gander_error *err);

#endif
