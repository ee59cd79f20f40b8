#include "base/file.h"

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

gander_status file_map_descriptor(int fd, uint64_t offset, uint64_t size, const char *name,
                                  Mapping *out, gander_error *err)
{
    *out = (Mapping){.data = (const uint8_t *)""};
    struct stat info;
    if (fstat(fd, &info) != 0)
        return FAIL_ERRNO(err, "read", name);
    if (!S_ISREG(info.st_mode))
        return FAIL(err, GANDER_ERROR_IO, "%s is not a regular file; name a file on disk", name);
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
    *out = (Mapping){pages + lead, size, pages, lead + size};
    return GANDER_OK;
}

void file_unmap(Mapping *mapping)
{
    if (mapping->pages)
        munmap(mapping->pages, mapping->pages_size);
    *mapping = (Mapping){0};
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

char *path_folder(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? strndup(path, slash == path ? 1 : (size_t)(slash - path)) : strdup(".");
}

static gander_status open_temporary(OutputFile *file, gander_error *err)
{
    for (unsigned attempt = 0; !file->stream; attempt++) {
        free(file->temporary);
        file->temporary = mem_printf("%s.%ld-%u.part", file->path, (long)getpid(), attempt);
        if (!file->temporary)
            return FAIL_MEMORY(err);
        file->stream = fopen(file->temporary, "wbxe");
        if (!file->stream && errno != EEXIST)
            return FAIL_ERRNO(err, "write", file->path);
    }
    return GANDER_OK;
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
        status = open_temporary(file, err);
    if (status != GANDER_OK) {
        free(file->path);
        free(file->temporary);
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
    if (status == GANDER_OK &&
        (fflush(file->stream) != 0 || (file->temporary && fsync(fileno(file->stream)) != 0)))
        status = FAIL_ERRNO(err, "write", file->path);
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
