/* Paths, folders, and what the file system knows about a file. */
#include "base/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

static const int64_t SECOND = 1000000000;

static int64_t nanoseconds(struct timespec time)
{
    return (int64_t)((uint64_t)time.tv_sec * SECOND + (uint64_t)time.tv_nsec);
}

FileInfo file_info_of(const struct stat *info)
{
    FileKind kind = S_ISREG(info->st_mode)    ? FILE_REGULAR
                    : S_ISDIR(info->st_mode)  ? FILE_FOLDER
                    : S_ISFIFO(info->st_mode) ? FILE_PIPE
                                              : FILE_OTHER;
    return (FileInfo){kind,
                      {info->st_dev, info->st_ino, (uint64_t)info->st_size,
                       nanoseconds(info->st_mtim), nanoseconds(info->st_ctim)}};
}

FileInfo file_info(const char *path)
{
    struct stat info;
    return path && stat(path, &info) == 0 ? file_info_of(&info) : (FileInfo){FILE_MISSING};
}

FileInfo link_info(const char *path)
{
    struct stat info;
    return lstat(path, &info) == 0 ? file_info_of(&info) : (FileInfo){FILE_MISSING};
}

FileInfo stream_info(FILE *stream)
{
    struct stat info;
    return fstat(fileno(stream), &info) == 0 ? file_info_of(&info) : (FileInfo){FILE_MISSING};
}

/* Where a time has no fraction, the file system's clock may tick only every two seconds. */
bool stamp_is_settled(FileStamp stamp)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME_COARSE, &now);
    return stamp.changed < nanoseconds(now) - (stamp.changed % SECOND ? SECOND / 100 : 2 * SECOND);
}

bool path_is_readable(const char *path)
{
    return access(path, R_OK) == 0;
}

bool path_has_suffix(const char *path, const char *suffix)
{
    size_t length = strlen(path), tail = strlen(suffix);
    return length >= tail && strcmp(path + length - tail, suffix) == 0;
}

const char *path_file_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

char *path_folder(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? strndup(path, slash == path ? 1 : (size_t)(slash - path)) : strdup(".");
}

const char *path_in(Arena *arena, const char *folder, const char *name)
{
    return arena_take(arena,
                      mem_printf("%s%s%s", folder, path_has_suffix(folder, "/") ? "" : "/", name));
}

bool folder_create(const char *path, unsigned mode)
{
    return mkdir(path, mode) == 0;
}

gander_status path_make_folders(const char *path, unsigned mode, gander_error *err)
{
    for (const char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        char *folder = strndup(path, (size_t)(slash - path));
        if (!folder)
            return FAIL_MEMORY(err);
        bool exists = folder_create(folder, mode) || errno == EEXIST;
        gander_status status = exists ? GANDER_OK : FAIL_ERRNO(err, "create", folder);
        if (exists && !path_exists(folder) && errno == ENOENT)
            status =
                FAIL(err, GANDER_ERROR_IO,
                     "%s is a link to nothing; mount or make its target, or remove it", folder);
        free(folder);
        TRY(status);
    }
    return GANDER_OK;
}

static int is_member(const struct dirent *entry)
{
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

gander_status folder_list(const char *folder, Arena *arena, const FolderEntry **out,
                          gander_error *err)
{
    struct dirent **found;
    int count = scandir(folder, &found, is_member, alphasort);
    if (count < 0)
        return FAIL_ERRNO(err, "list", folder);
    FolderEntry *entries = arena_alloc(arena, (size_t)count + 1, sizeof *entries);
    for (int i = 0; i < count; i++) {
        const char *path = entries ? path_in(arena, folder, found[i]->d_name) : NULL;
        if (path)
            entries[i] = (FolderEntry){path, path_file_name(path), file_info(path)};
        else
            entries = NULL;
        free(found[i]);
    }
    free(found);
    *out = entries;
    return entries ? GANDER_OK : FAIL_MEMORY(err);
}

gander_status file_link_or_move(const char *path, const char *target, const char *link,
                                gander_error *err)
{
    unlink(link);
    if (symlink(target, link) == 0)
        return GANDER_OK;
    bool has_no_links = errno == EPERM || errno == EOPNOTSUPP || errno == ENOSYS;
    return has_no_links && rename(path, link) == 0 ? GANDER_OK : FAIL_ERRNO(err, "create", link);
}

FILE *stream_open_or_create(const char *path, unsigned mode)
{
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, mode);
    FILE *stream = fd < 0 ? NULL : fdopen(fd, "r+b");
    if (stream)
        setvbuf(stream, NULL, _IONBF, 0);
    else if (fd >= 0)
        close(fd);
    return stream;
}

bool stream_try_lock(FILE *stream)
{
    if (flock(fileno(stream), LOCK_EX | LOCK_NB) != 0)
        return errno != EWOULDBLOCK && errno != EINTR;
    /* Some holders delete the file as they leave, and a lock on a deleted file excludes nobody. */
    struct stat info;
    return fstat(fileno(stream), &info) != 0 || info.st_nlink > 0;
}

bool stream_truncate(FILE *stream, uint64_t size)
{
    return ftruncate(fileno(stream), (off_t)size) == 0;
}

bool stream_sync(FILE *stream)
{
    return fflush(stream) == 0 && fsync(fileno(stream)) == 0;
}

uint64_t stream_free_space(FILE *stream)
{
    struct statvfs disk;
    bool is_known = fstatvfs(fileno(stream), &disk) == 0 && disk.f_blocks > 0;
    return is_known ? (uint64_t)disk.f_bavail * disk.f_frsize : UINT64_MAX;
}
