/* Writing a file whole or not at all. */
#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct DescriptorPath {
    char text[32];
} DescriptorPath;

static DescriptorPath descriptor_path(int fd)
{
    DescriptorPath path;
    snprintf(path.text, sizeof path.text, "/proc/self/fd/%d", fd);
    return path;
}

/* Opens a file with no name, which vanishes however the process ends. Returns NULL if the file
 * system has no such files, or if /proc, which is needed to name one later, is missing. */
static FILE *open_unnamed(const char *beside, unsigned mode)
{
    char *folder = path_folder(beside);
    int fd = folder ? open(folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, mode) : -1;
    free(folder);
    if (fd < 0)
        return NULL;
    DescriptorPath self = descriptor_path(fd);
    FILE *stream = path_exists(self.text) ? fdopen(fd, "wb") : NULL;
    if (!stream)
        close(fd);
    return stream;
}

static bool link_unnamed(OutputFile *file, const char *name)
{
    DescriptorPath self = descriptor_path(fileno(file->stream));
    return linkat(AT_FDCWD, self.text, AT_FDCWD, name, AT_SYMLINK_FOLLOW) == 0;
}

static bool create_named(OutputFile *file, const char *name)
{
    int fd = open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, file->first_mode);
    if (fd >= 0 && !(file->stream = fdopen(fd, "wb"))) {
        close(fd);
        unlink(name);
        errno = ENOMEM;
    }
    return file->stream;
}

/* Sets file->temporary to the first unused name beside the path. `take` creates the file under a
 * name, and fails with EEXIST if that is in use. */
static gander_status take_temporary_name(OutputFile *file, bool (*take)(OutputFile *, const char *),
                                         gander_error *err)
{
    gander_status status = GANDER_OK;
    for (unsigned attempt = 0; status == GANDER_OK; attempt++) {
        char *name = mem_printf("%s.%ld-%u.part", file->path, (long)getpid(), attempt);
        if (!name)
            return FAIL_MEMORY(err);
        if (take(file, name)) {
            file->temporary = name;
            return GANDER_OK;
        }
        if (errno != EEXIST)
            status = FAIL_ERRNO(err, "write", file->path);
        free(name);
    }
    return status;
}

/* Copies the old file's owner, group and mode. Only root may change an owner, so the group is also
 * tried alone. If the group cannot be kept, its rights are dropped, so that no other group gains
 * them. */
static void inherit_access(int fd, const struct stat *old)
{
    bool keeps_group =
        fchown(fd, old->st_uid, old->st_gid) == 0 || fchown(fd, (uid_t)-1, old->st_gid) == 0;
    fchmod(fd, old->st_mode & (keeps_group ? 0777 : 0707));
}

/* `old` is the file that will be replaced, or NULL. The new file is private until it has been given
 * the old one's mode. */
static gander_status open_temporary(OutputFile *file, const struct stat *old, gander_error *err)
{
    file->first_mode = old ? 0600 : 0666;
    file->stream = open_unnamed(file->path, file->first_mode);
    file->unnamed = file->stream;
    if (!file->unnamed)
        TRY(take_temporary_name(file, create_named, err));
    if (old)
        inherit_access(fileno(file->stream), old);
    return GANDER_OK;
}

/* linkat() cannot replace a file. If one is in the way, the new file gets a temporary name, and is
 * then renamed over it. */
static gander_status give_name(OutputFile *file, gander_error *err)
{
    if (link_unnamed(file, file->path))
        return GANDER_OK;
    return take_temporary_name(file, link_unnamed, err);
}

gander_status output_open(OutputFile *file, const char *path, gander_error *err)
{
    struct stat info;
    bool exists = stat(path, &info) == 0, direct = exists && !S_ISREG(info.st_mode);
    /* A link stays a link: the file behind it is replaced. */
    *file = (OutputFile){.path = exists && !direct ? realpath(path, NULL) : strdup(path)};
    if (file->path && direct)
        file->stream = fopen(path, "wbe");
    gander_status status = GANDER_OK;
    if (!file->path || (direct && !file->stream))
        status = FAIL_ERRNO(err, "write", path);
    else if (!direct)
        status = open_temporary(file, exists ? &info : NULL, err);
    if (status != GANDER_OK) {
        free(file->path);
        *file = (OutputFile){0};
    }
    return status;
}

gander_status output_write(OutputFile *file, const void *bytes, size_t size, gander_error *err)
{
    if (size && fwrite(bytes, 1, size, file->stream) != size)
        return FAIL_ERRNO(err, "write", file->path);
    return GANDER_OK;
}

gander_status output_close(OutputFile *file, gander_status status, gander_error *err)
{
    if (!file->stream)
        return status;
    bool on_disk = file->unnamed || file->temporary;
    if (status == GANDER_OK && !(on_disk ? stream_sync(file->stream) : fflush(file->stream) == 0))
        status = FAIL_ERRNO(err, "write", file->path);
    if (status == GANDER_OK && file->unnamed)
        status = give_name(file, err);
    if (fclose(file->stream) != 0 && status == GANDER_OK)
        status = FAIL_ERRNO(err, "write", file->path);
    if (file->temporary && status == GANDER_OK && rename(file->temporary, file->path) != 0)
        status = FAIL_ERRNO(err, "write", file->path);
    if (file->temporary && status != GANDER_OK)
        unlink(file->temporary);
    free(file->path);
    free(file->temporary);
    *file = (OutputFile){0};
    return status;
}

static gander_status check_named(const char *path, gander_error *err)
{
    if (!path || !*path)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "the file to write has no name; give a path");
    return GANDER_OK;
}

gander_status gander_file_save(const char *path, const void *bytes, size_t size, gander_error *err)
{
    TRY(check_named(path, err));
    OutputFile file;
    TRY(output_open(&file, path, err));
    return output_close(&file, output_write(&file, bytes, size, err), err);
}

gander_status gander_check_writable(const char *path, gander_error *err)
{
    TRY(check_named(path, err));
    /* Opening and closing a pipe would end its reader's input. */
    if (file_info(path).kind == FILE_PIPE)
        return access(path, W_OK) == 0 ? GANDER_OK : FAIL_ERRNO(err, "write", path);
    OutputFile file;
    TRY(output_open(&file, path, err));
    output_close(&file, GANDER_ERROR_CANCELLED, NULL);
    return GANDER_OK;
}
