/* Finding and loading a GPU's module, so that one package serves machines with and without one. */
#include "backend/gpu/gpu.h"
#include "base/file.h"

#include "base/machine.h"

#include <limits.h>

static bool look_in(const char *home, const char *folder, const char *name, char path[PATH_MAX])
{
    bool absolute = folder[0] == '/';
    int length = snprintf(path, PATH_MAX, "%s/%s/gander-%s.so", absolute ? "" : home,
                          folder + absolute, name);
    return length < PATH_MAX && path_exists(path);
}

static gander_status find(const char *name, char path[PATH_MAX], gander_error *err)
{
    static const char *const folders[] = {GANDER_MODULE_FOLDERS};
    const char *chosen = trusted_variable("GANDER_MODULES");
    if (chosen && *chosen)
        return look_in(".", chosen, name, path) ? GANDER_OK
                                                : FAIL(err, GANDER_ERROR_DEVICE,
                                                       "GANDER_MODULES names %s, which has no "
                                                       "gander-%s.so",
                                                       chosen, name);
    char home[PATH_MAX];
    bool has_home = own_folder(home, sizeof home);
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        if ((has_home || folders[i][0] == '/') && look_in(home, folders[i], name, path))
            return GANDER_OK;
    return FAIL(err, GANDER_ERROR_DEVICE, "this gander was built without gander-%s.so", name);
}

gander_status module_open(const char *name, const GpuDriver **out, gander_error *err)
{
    char path[PATH_MAX];
    Function *entry;
    TRY(find(name, path, err));
    TRY(library_load(path, "gander_gpu_driver", &entry, err));
    const GpuDriver *driver = entry ? ((const GpuDriver *(*)(void))entry)() : NULL;
    if (!driver || driver->version != GPU_DRIVER_VERSION ||
        driver->launch_bytes != sizeof(GpuLaunch))
        return FAIL(err, GANDER_ERROR_DEVICE, "%s belongs to another release of gander", path);
    *out = driver;
    return GANDER_OK;
}

static void list_kind(const char *kind, gander_gpu_row row, void *user)
{
    const GpuDriver *driver;
    gander_error why;
    size_t count = 0;
    if (module_open(kind, &driver, &why) || driver->count(&count, &why)) {
        row(user, kind, why.message, false);
        count = 0;
    }
    for (size_t i = 0; i < count; i++) {
        char name[32], text[256];
        snprintf(name, sizeof name, "%s:%zu", kind, i);
        bool usable = driver->describe(i, text, sizeof text, &why) == GANDER_OK;
        row(user, name, usable ? text : why.message, usable);
    }
}

void gander_list_gpus(gander_gpu_row row, void *user)
{
    for (size_t i = 0; gpu_kind(i); i++)
        list_kind(gpu_kind(i), row, user);
}
