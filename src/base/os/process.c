/* The clock, the environment, shared libraries, and the C library's extensions. */
#include "base/machine.h"
#include "base/text.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <link.h>
#include <locale.h>
#include <pwd.h>
#include <time.h>
#include <unistd.h>

gander_status error_from_errno(gander_error *err, const char *verb, const char *path)
{
    int code = errno;
    gander_status status = GANDER_ERROR_IO;
    const char *advice = "";
    if (code == ENOENT) {
        status = GANDER_ERROR_NOT_FOUND;
        advice = "; check the path";
    } else if (code == ENOMEM) {
        status = GANDER_ERROR_MEMORY;
        advice = "; free some memory";
    } else if (code == ENOSPC || code == EDQUOT || code == EFBIG) {
        advice = "; free some space, or write elsewhere";
    } else if (code == EACCES || code == EROFS) {
        advice = "; check its permissions";
    }
    char buffer[128];
    return FAIL(err, status, "cannot %s %s: %s%s", verb, path,
                strerror_r(code, buffer, sizeof buffer), advice);
}

const char *text_search(Text text, Text part)
{
    return memmem(text.bytes, text.length, part.bytes, part.length);
}

void sort_with(void *items, size_t count, size_t size,
               int (*compare)(const void *a, const void *b, void *context), void *context)
{
    qsort_r(items, count, size, compare, context);
}

double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

gander_status progress_wait(double seconds, const gander_progress *progress, const char *task,
                            gander_error *err)
{
    const struct timespec nap = {.tv_nsec = 50 * 1000 * 1000};
    for (double end = seconds_now() + seconds; seconds_now() < end;) {
        TRY(progress_report(progress, task, 0, 0, err));
        nanosleep(&nap, NULL);
    }
    return GANDER_OK;
}

bool random_bytes(void *bytes, size_t size)
{
    return getentropy(bytes, size) == 0;
}

const char *trusted_variable(const char *name)
{
    return secure_getenv(name);
}

const char *home_folder(char *room, size_t size)
{
    const char *home = getenv("HOME");
    if (home && *home)
        return home;
    struct passwd entry, *user = NULL;
    return getpwuid_r(getuid(), &entry, room, size, &user) == 0 && user ? user->pw_dir : NULL;
}

bool own_folder(char *path, size_t size)
{
    static const char anchor = 0;
    Dl_info info;
    struct link_map *object = NULL;
    if (!dladdr1(&anchor, &info, (void **)&object, RTLD_DL_LINKMAP) || size < PATH_MAX)
        return false;
    /* The loader gives the program itself no name. */
    char *slash = realpath(*object->l_name ? object->l_name : "/proc/self/exe", path)
                      ? strrchr(path, '/')
                      : NULL;
    if (slash)
        *slash = '\0';
    return slash;
}

gander_status library_load(const char *path, const char *name, Function **out, gander_error *err)
{
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!library)
        return FAIL(err, GANDER_ERROR_DEVICE, "cannot load %s", dlerror());
    void *symbol = dlsym(library, name);
    memcpy((void *)out, (const void *)&symbol, sizeof *out);
    dlclose(library);
    return GANDER_OK;
}

void *locale_enter_c(void)
{
    locale_t c = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    return c ? uselocale(c) : NULL;
}

void locale_leave_c(void *previous)
{
    if (previous)
        freelocale(uselocale(previous));
}
