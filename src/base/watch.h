/* Noticing that a mapped file has changed. Reading past the end of one that has shrunk would end
 * the process with SIGBUS, so while any file is watched, a handler gives such a read zeros. */
#ifndef BASE_WATCH_H
#define BASE_WATCH_H

#include "base/error.h"

#include <sys/stat.h>

/* Which file it is under any name, and which version of it. Times are in nanoseconds. */
typedef struct FileStamp {
    uint64_t device, inode, size;
    int64_t modified; /* Its bytes. A program can set this. */
    int64_t changed;  /* Its bytes, name or mode. No program can set this. */
} FileStamp;

FileStamp file_stamp(const struct stat *info);

/* Whether they are of one file with the same bytes, though it may have been renamed. */
bool stamps_agree(const FileStamp *a, const FileStamp *b);

bool path_leads_to(const char *path, const FileStamp *file);

typedef struct Watch Watch;

/* Takes over `fd` and `path`, unless it returns NULL, which means that too many files are watched.
 */
Watch *watch_begin(int fd, char *path, const struct stat *info, void *pages, size_t size);
void watch_end(Watch *watch); /* Before the pages are unmapped. */

/* Whether the file is, or ever was found to be, other than `stamp` says. */
bool watch_sees_change(Watch *watch, const FileStamp *stamp);

#endif
