/* The prefix cache's files. Each is a whole state file, so none depends on another. A background
 * thread writes them, so only an eviction waits for the disk. */
#ifndef CACHE_FOLDER_H
#define CACHE_FOLDER_H

#include "cache/tree.h"
#include "runtime/state.h"

typedef struct Folder Folder;

typedef struct FileName {
    Salt salt;
    uint64_t tokens; /* A hash of the sequence's tokens. */
} FileName;

typedef struct CacheFile CacheFile;
struct CacheFile {
    FileName name;
    uint64_t bytes; /* 0 if there is no file. */
    /* These belong to the folder's thread, until it has written the file or given up. */
    const gander_state *unwritten;
    CacheFile *next;
    bool failed;
};

/* Files that format 1 of the cache holds for this model get the salt `old_files_salt`. */
gander_status folder_open(const char *path, const gander_model *model, Salt old_files_salt,
                          Folder **out, gander_error *err);
void folder_close(Folder *folder); /* Writes what is left first. */

/* Shows each sound file to `found`, and removes the damaged ones. */
typedef gander_status FileFound(void *context, CacheFile file, const StateSummary *summary,
                                gander_error *err);
gander_status folder_scan(Folder *folder, FileFound *found, void *context, gander_error *err);

/* `file` and `state` must stay as they are until the file is flushed, removed or forgotten. */
void folder_write(Folder *folder, CacheFile *file, Salt salt, const gander_state *state);

/* Waits for the file to be written, and returns whether it was. */
bool folder_flush(Folder *folder, CacheFile *file);
bool folder_has_failed(Folder *folder, const CacheFile *file); /* It does not wait. */

/* Both cancel a write that has not begun. Removing deletes the file from the disk; forgetting
 * leaves it there, and zeroes `file`. */
void folder_remove(Folder *folder, CacheFile *file);
void folder_forget(Folder *folder, CacheFile *file);

gander_status folder_load(Folder *folder, const CacheFile *file, gander_state **out,
                          gander_error *err);

void folder_count(Folder *folder, size_t *unwritten, uint64_t *failures);

#endif
