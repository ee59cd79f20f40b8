/* The prefix cache's folder. One thread writes and deletes its files, and another reads them, so
 * once it is open, only folder_wait() and folder_close() wait for the disk. */
#ifndef CACHE_FOLDER_H
#define CACHE_FOLDER_H

#include "cache/catalog.h"
#include "gander/scheduler.h"

typedef struct Folder Folder;

typedef struct FolderOptions {
    const char *path;
    uint64_t room;
    Salt old_files_salt; /* As for make_subfolder(). */
    /* It is shown each sound snapshot that the folder holds already. */
    gander_status (*found)(void *context, CacheFile *file, const StateSummary *summary,
                           gander_error *err);
    void *context;
} FolderOptions;

/* The caller calls folder_close(), even after a failure. Files that are damaged are deleted. */
gander_status folder_open(const FolderOptions *options, const gander_model *model, Folder **out,
                          gander_error *err);

/* Deletes what passes the size limit, and starts the threads. The files must have been ranked. */
gander_status folder_start(Folder *folder, gander_error *err);
void folder_close(Folder *folder); /* Writes what is left first, and frees every CacheFile. */

/* Returns the file that `state` is to go in, or NULL when out of memory. The newest is written
 * first. `state` must stay as it is while the file is FILE_UNWRITTEN. */
CacheFile *folder_write(Folder *folder, Salt salt, gander_state *state, uint64_t used,
                        uint64_t saving);

/* Gives up writing the file, unless it is written. Returns true if the folder has taken over the
 * state, which it frees as soon as the writer has let go of it. */
bool folder_cancel_write(Folder *folder, CacheFile *file);

/* Starts to read a stored file. One is read at a time, until folder_collect() has reported it. */
void folder_read(Folder *folder, CacheFile *file);

typedef struct FolderNews {
    CacheFile *gone;     /* A list of the files that are no more. The caller frees each. */
    CacheFile *read;     /* The file whose reading has ended, or NULL. */
    gander_state *state; /* What it held, which is the caller's; or NULL after a failure. */
} FolderNews;

FolderNews folder_collect(Folder *folder);

/* Takes a file off the books that proved to hold another state. It stays on the disk. */
void folder_disown(Folder *folder, CacheFile *file);

/* Sleeps until a file has been read or written, or until `deadline`, a time of seconds_now(). */
void folder_wait(Folder *folder, double deadline);

/* Any thread may call these two. The second fills in the fields that concern the folder. */
bool folder_has_unwritten(const Folder *folder);
void folder_describe(Folder *folder, gander_scheduler_stats *stats);

#endif
