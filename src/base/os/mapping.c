/* Mapping files, and noticing when a mapped file changes. Reading past the end of a file that has
 * shrunk would end the process with SIGBUS. So each mapping has a watch, and while any exists, a
 * signal handler makes such a read give zeros. */
#include "base/file.h"
#include "base/inputs.h"
#include "base/thread.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_WATCHES = 1 << 14 };

typedef struct Metadata {
    int64_t changed;
    mode_t mode;
    uid_t owner;
    gid_t group;
    nlink_t links;
} Metadata;

/* The signal handler can take no lock, so what it reads is atomic and is never freed. */
struct Watch {
    void *_Atomic pages; /* NULL while this is not in use. */
    atomic_size_t size;
    atomic_bool has_changed;
    int fd;
    char *path;
    Metadata seen; /* At the latest check. */
};

static Watch watches[MOST_WATCHES];
static struct sigaction displaced; /* What SIGBUS did before. */

static Mutex lock = MUTEX_INITIALIZER; /* It guards `seen`, taking a watch, and the next two. */
static size_t n_in_use;
static bool is_installed;

static Metadata metadata_of(const struct stat *info)
{
    return (Metadata){file_info_of(info).stamp.changed, info->st_mode, info->st_uid, info->st_gid,
                      info->st_nlink};
}

/* Returns false if the address is in no watched file. */
static bool replace_with_zeros(const void *address)
{
    for (Watch *w = watches; w < watches + MOST_WATCHES; w++) {
        void *pages = atomic_load(&w->pages);
        size_t size = atomic_load(&w->size);
        if (!pages || (uintptr_t)address - (uintptr_t)pages >= size)
            continue;
        atomic_store(&w->has_changed, true);
        return mmap(pages, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) ==
               pages;
    }
    return false;
}

/* When a handler returns, the instruction that failed runs again. */
static void on_bus_error(int number, siginfo_t *info, void *context)
{
    int saved = errno;
    bool is_mended = info->si_code == BUS_ADRERR && replace_with_zeros(info->si_addr);
    errno = saved;
    if (is_mended)
        return;
    if (displaced.sa_handler == SIG_DFL || displaced.sa_handler == SIG_IGN)
        sigaction(SIGBUS, &displaced, NULL);
    else if (displaced.sa_flags & SA_SIGINFO)
        displaced.sa_sigaction(number, info, context);
    else
        displaced.sa_handler(number);
}

static void install_handler(void)
{
    struct sigaction own = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    is_installed = sigaction(SIGBUS, &own, &displaced) == 0;
}

/* If the program has installed its own handler since, that may pass signals on to this one. Then
 * both stay. */
static void remove_handler(void)
{
    struct sigaction current;
    if (sigaction(SIGBUS, NULL, &current) == 0 && current.sa_sigaction == on_bus_error)
        is_installed = sigaction(SIGBUS, &displaced, NULL) != 0;
}

/* Takes over `fd` and `path`, unless too many files are watched. Then it returns NULL. */
static Watch *watch_begin(int fd, char *path, const struct stat *info, void *pages, size_t size)
{
    Watch *w = NULL;
    mutex_lock(&lock);
    if (n_in_use < MOST_WATCHES) {
        for (w = watches; atomic_load(&w->pages);)
            w++;
        w->fd = fd;
        w->path = path;
        w->seen = metadata_of(info);
        atomic_store(&w->has_changed, false);
        atomic_store(&w->size, size);
        atomic_store(&w->pages, pages);
        n_in_use++;
        if (!is_installed)
            install_handler();
    }
    mutex_unlock(&lock);
    return w;
}

static void watch_end(Watch *w)
{
    close(w->fd);
    free(w->path);
    mutex_lock(&lock);
    atomic_store(&w->pages, NULL);
    if (--n_in_use == 0)
        remove_handler();
    mutex_unlock(&lock);
}

/* A program that rewrites a file may put its time of modification back, as `cp -p` can. Then only
 * the time of change moves, with no new name, mode, owner or link to explain it. */
static bool hides_a_rewrite(const Watch *w, Metadata now, FileStamp stamp)
{
    const Metadata *seen = &w->seen;
    return now.changed != seen->changed && now.mode == seen->mode && now.owner == seen->owner &&
           now.group == seen->group && now.links == seen->links &&
           is_same_file(file_info(w->path).stamp, stamp);
}

bool file_has_changed(const Mapping *mapping)
{
    Watch *w = mapping->watch;
    if (!w)
        return false;
    struct stat info = {0};
    mutex_lock(&lock);
    FileStamp now = fstat(w->fd, &info) == 0 ? file_info_of(&info).stamp : (FileStamp){0};
    if (!stamps_agree(now, mapping->stamp) ||
        hides_a_rewrite(w, metadata_of(&info), mapping->stamp))
        atomic_store(&w->has_changed, true);
    w->seen = metadata_of(&info);
    mutex_unlock(&lock);
    return atomic_load(&w->has_changed);
}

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
    FileStamp stamp = file_info_of(&info).stamp;
    TRY(inputs_note(name, stamp, err));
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
    *out = (Mapping){pages + lead, size, pages, lead + size, stamp};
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

void file_release(const Mapping *mapping, const void *from, size_t size)
{
    size_t start = (uintptr_t)from - (uintptr_t)mapping->pages;
    if (!mapping->pages || start >= mapping->pages_size)
        return;
    size_t end = start + min_size(size, mapping->pages_size - start);
    start -= start % (size_t)sysconf(_SC_PAGESIZE);
    madvise((uint8_t *)mapping->pages + start, end - start, MADV_DONTNEED);
}

void file_read_ahead(const void *from, size_t size)
{
    enum { REQUEST = 128 << 10 }; /* Linux cuts a request to the disk's limit, often just this. */
    size_t lead = (uintptr_t)from % (size_t)sysconf(_SC_PAGESIZE);
    uint8_t *pages = (uint8_t *)from - lead;
    for (size_t at = 0; at < lead + size; at += REQUEST)
        madvise(pages + at, min_size(REQUEST, lead + size - at), MADV_WILLNEED);
}

void file_expect_random(const void *from, size_t size)
{
    size_t lead = (uintptr_t)from % (size_t)sysconf(_SC_PAGESIZE);
    madvise((uint8_t *)from - lead, lead + size, MADV_RANDOM);
}

bool mapping_of_zeros(size_t size, Mapping *out)
{
    void *pages = mmap(NULL, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *out = pages == MAP_FAILED ? (Mapping){0} : (Mapping){pages, size, pages, size};
    return out->pages;
}

bool mapping_make_writable(const Mapping *zeros, size_t size)
{
    return mprotect(zeros->pages, size, PROT_READ | PROT_WRITE) == 0;
}
