#include "base/watch.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_WATCHES = 1 << 14 };

typedef struct Metadata {
    int64_t changed;
    mode_t mode;
    uid_t owner;
    gid_t group;
    nlink_t links;
} Metadata;

/* The handler can take no lock, so what it reads is atomic and is never freed. */
struct Watch {
    void *_Atomic pages; /* NULL while this is not in use. */
    atomic_size_t size;
    atomic_bool has_changed;
    int fd;
    char *path;
    Metadata seen; /* At the latest look. */
};

static Watch watches[MOST_WATCHES];
static struct sigaction displaced; /* What SIGBUS did before. */

static pthread_mutex_t lock =
    PTHREAD_MUTEX_INITIALIZER; /* For `seen`, taking a watch, and these. */
static size_t n_in_use;
static bool is_installed;

static int64_t nanoseconds(struct timespec time)
{
    return (int64_t)((uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec);
}

FileStamp file_stamp(const struct stat *info)
{
    return (FileStamp){info->st_dev, info->st_ino, (uint64_t)info->st_size,
                       nanoseconds(info->st_mtim), nanoseconds(info->st_ctim)};
}

bool stamps_agree(const FileStamp *a, const FileStamp *b)
{
    return a->device == b->device && a->inode == b->inode && a->size == b->size &&
           a->modified == b->modified;
}

bool path_leads_to(const char *path, const FileStamp *file)
{
    struct stat info;
    return stat(path, &info) == 0 && info.st_dev == file->device && info.st_ino == file->inode;
}

static Metadata metadata_of(const struct stat *info)
{
    return (Metadata){nanoseconds(info->st_ctim), info->st_mode, info->st_uid, info->st_gid,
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

/* A handler that the program has installed since may pass signals on to this one, so both stay. */
static void remove_handler(void)
{
    struct sigaction current;
    if (sigaction(SIGBUS, NULL, &current) == 0 && current.sa_sigaction == on_bus_error)
        is_installed = sigaction(SIGBUS, &displaced, NULL) != 0;
}

Watch *watch_begin(int fd, char *path, const struct stat *info, void *pages, size_t size)
{
    Watch *w = NULL;
    pthread_mutex_lock(&lock);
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
    pthread_mutex_unlock(&lock);
    return w;
}

void watch_end(Watch *w)
{
    close(w->fd);
    free(w->path);
    pthread_mutex_lock(&lock);
    atomic_store(&w->pages, NULL);
    if (--n_in_use == 0)
        remove_handler();
    pthread_mutex_unlock(&lock);
}

/* A program that rewrites a file may put its time of modification back, as `cp -p` can. Then only
 * the time of change moves, with no new name, mode, owner or link to explain it. */
static bool hides_a_rewrite(const Watch *w, Metadata now, const FileStamp *stamp)
{
    const Metadata *seen = &w->seen;
    return now.changed != seen->changed && now.mode == seen->mode && now.owner == seen->owner &&
           now.group == seen->group && now.links == seen->links && path_leads_to(w->path, stamp);
}

bool watch_sees_change(Watch *w, const FileStamp *stamp)
{
    struct stat info = {0};
    pthread_mutex_lock(&lock);
    FileStamp now = fstat(w->fd, &info) == 0 ? file_stamp(&info) : (FileStamp){0};
    if (!stamps_agree(&now, stamp) || hides_a_rewrite(w, metadata_of(&info), stamp))
        atomic_store(&w->has_changed, true);
    w->seen = metadata_of(&info);
    pthread_mutex_unlock(&lock);
    return atomic_load(&w->has_changed);
}
