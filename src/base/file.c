#include "base/file.h"

#include "base/inputs.h"
#include "base/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

gander_status file_map(const char *path, Mapping *out, gander_error *err)
{
    *out = (Mapping){0};
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* A pipe must not hang us. */
    if (fd < 0)
        return FAIL_ERRNO(err, "open", path);
    gander_status status = file_map_descriptor(fd, 0, 0, path, out, err);
    close(fd);
    return status;
}

/* The watch has a descriptor of its own, since a path may come to name another file. */
static gander_status watch_mapping(Mapping *mapping, int fd, const char *name,
                                   const struct stat *info, gander_error *err)
{
    int own = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (own < 0)
        return FAIL_ERRNO(err, "open", name);
    char *path = strdup(name);
    if (path &&
        (mapping->watch = watch_begin(own, path, info, mapping->pages, mapping->pages_size)))
        return GANDER_OK;
    close(own);
    if (!path)
        return FAIL_MEMORY(err);
    free(path);
    return FAIL(err, GANDER_ERROR_IO, "cannot map %s: too many files are mapped; free a model",
                name);
}

gander_status file_map_descriptor(int fd, uint64_t offset, uint64_t size, const char *name,
                                  Mapping *out, gander_error *err)
{
    *out = (Mapping){.data = (const uint8_t *)""};
    struct stat info;
    if (fstat(fd, &info) != 0)
        return FAIL_ERRNO(err, "read", name);
    if (!S_ISREG(info.st_mode))
        return FAIL(err, GANDER_ERROR_IO, "%s is not a regular file; name a file on disk", name);
    TRY(inputs_note(name, &info, err));
    uint64_t length = (uint64_t)info.st_size;
    if (offset > length || size > length - offset)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "%s has %" PRIu64 " bytes, too few for %" PRIu64 " at offset %" PRIu64, name,
                    length, size, offset);
    if (size == 0)
        size = length - offset;
    if (size == 0)
        return GANDER_OK;
    size_t lead = offset % (size_t)sysconf(_SC_PAGESIZE);
    uint8_t *pages = mmap(NULL, lead + size, PROT_READ, MAP_PRIVATE, fd, (off_t)(offset - lead));
    if (pages == MAP_FAILED)
        return FAIL_ERRNO(err, "map", name);
    *out = (Mapping){pages + lead, size, pages, lead + size, file_stamp(&info)};
    gander_status status = watch_mapping(out, fd, name, &info, err);
    if (status != GANDER_OK)
        file_unmap(out);
    return status;
}

void file_unmap(Mapping *mapping)
{
    if (mapping->watch)
        watch_end(mapping->watch);
    if (mapping->pages)
        munmap(mapping->pages, mapping->pages_size);
    *mapping = (Mapping){0};
}

bool file_has_changed(const Mapping *mapping)
{
    return mapping->watch && watch_sees_change(mapping->watch, &mapping->stamp);
}

void file_release(const Mapping *mapping, const void *from, size_t size)
{
    size_t start = (uintptr_t)from - (uintptr_t)mapping->pages;
    if (!mapping->pages || start >= mapping->pages_size)
        return;
    size_t end = start + min_size(size, mapping->pages_size - start);
    start -= start % (size_t)sysconf(_SC_PAGESIZE);
    madvise((uint8_t *)mapping->pages + start, end - start, MADV_DONTNEED);
}

gander_status check_text_length(size_t length, const char *name, gander_error *err)
{
    if (length > LONGEST_TEXT)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "%s: it has %zu bytes, but gander reads up to %d MiB of text; check that it is "
                    "the right file",
                    name, length, LONGEST_TEXT >> 20);
    return GANDER_OK;
}

bool path_exists(const char *path)
{
    return access(path, F_OK) == 0;
}

bool path_is_folder(const char *path)
{
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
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

gander_status path_make_folders(const char *path, unsigned mode, gander_error *err)
{
    for (const char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        char *folder = strndup(path, (size_t)(slash - path));
        if (!folder)
            return FAIL_MEMORY(err);
        bool exists = mkdir(folder, mode) == 0 || errno == EEXIST;
        gander_status status = exists ? GANDER_OK : FAIL_ERRNO(err, "create", folder);
        if (exists && access(folder, F_OK) != 0 && errno == ENOENT)
            status =
                FAIL(err, GANDER_ERROR_IO,
                     "%s is a link to nothing; mount or make its target, or remove it", folder);
        free(folder);
        TRY(status);
    }
    return GANDER_OK;
}

char *path_folder(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? strndup(path, slash == path ? 1 : (size_t)(slash - path)) : strdup(".");
}

typedef struct DescriptorPath {
    char text[32];
} DescriptorPath;

static DescriptorPath descriptor_path(int fd)
{
    DescriptorPath path;
    snprintf(path.text, sizeof path.text, "/proc/self/fd/%d", fd);
    return path;
}

/* A file with no name is gone with the process, however that ends. NULL if the file system has no
 * such files, or there is no /proc to name one through. */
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

/* Sets file->temporary to the first free name beside the path, which `take` brings into being. */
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

/* Only root may give a file away, so its group is tried by itself. A group that cannot be kept
 * must not pass its rights on to another. */
static void inherit_access(int fd, const struct stat *old)
{
    bool keeps_group =
        fchown(fd, old->st_uid, old->st_gid) == 0 || fchown(fd, (uid_t)-1, old->st_gid) == 0;
    fchmod(fd, old->st_mode & (keeps_group ? 0777 : 0707));
}

/* `old` is the file that it will replace, or NULL. Until it has that one's mode, it is private. */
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

/* A link cannot replace a file, so then it gets a name of its own for the moment until the rename.
 */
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
    if (status == GANDER_OK &&
        (fflush(file->stream) != 0 || (on_disk && fsync(fileno(file->stream)) != 0)))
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
    struct stat info;
    /* To open and close a pipe would end its reader's input. */
    if (stat(path, &info) == 0 && S_ISFIFO(info.st_mode))
        return access(path, W_OK) == 0 ? GANDER_OK : FAIL_ERRNO(err, "write", path);
    OutputFile file;
    TRY(output_open(&file, path, err));
    output_close(&file, GANDER_ERROR_CANCELLED, NULL);
    return GANDER_OK;
}
