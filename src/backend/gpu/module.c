/* Finding and loading a GPU's module, so that one package serves machines with and without one. */
#include "backend/gpu/gpu.h"

#include "base/machine.h"

#include <dlfcn.h>
#include <limits.h>
#include <unistd.h>

static bool look_in(const char *home, const char *folder, const char *name, char path[PATH_MAX])
{
    bool absolute = folder[0] == '/';
    int length = snprintf(path, PATH_MAX, "%s/%s/gander-%s.so", absolute ? "" : home,
                          folder + absolute, name);
    return length < PATH_MAX && access(path, F_OK) == 0;
}

static gander_status find(const char *name, char path[PATH_MAX], gander_error *err)
{
    static const char *const folders[] = {GANDER_MODULE_FOLDERS};
    const char *chosen = secure_getenv("GANDER_MODULES");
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

gander_status module_open(const char *name, Module *out, gander_error *err)
{
    char path[PATH_MAX];
    *out = (Module){0};
    TRY(find(name, path, err));
    /* Drivers leave threads and exit handlers behind, so their code must stay. */
    out->handle = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!out->handle)
        return FAIL(err, GANDER_ERROR_DEVICE, "cannot load %s", dlerror());
    const GpuDriver *(*entry)(void);
    void *symbol = dlsym(out->handle, "gander_gpu_driver");
    memcpy((void *)&entry, (const void *)&symbol, sizeof entry);
    out->driver = entry ? entry() : NULL;
    if (out->driver && out->driver->version == GPU_DRIVER_VERSION &&
        out->driver->launch_bytes == sizeof(GpuLaunch))
        return GANDER_OK;
    module_close(out);
    return FAIL(err, GANDER_ERROR_DEVICE, "%s belongs to another release of gander", path);
}

void module_close(Module *module)
{
    if (module->handle)
        dlclose(module->handle);
    *module = (Module){0};
}

static void list_kind(const char *kind, gander_gpu_row row, void *user)
{
    Module module;
    gander_error why;
    size_t count = 0;
    if (module_open(kind, &module, &why) || module.driver->count(&count, &why)) {
        row(user, kind, why.message, false);
        count = 0;
    }
    for (size_t i = 0; i < count; i++) {
        char name[32], text[256];
        snprintf(name, sizeof name, "%s:%zu", kind, i);
        bool usable = module.driver->describe(i, text, sizeof text, &why) == GANDER_OK;
        row(user, name, usable ? text : why.message, usable);
    }
    module_close(&module);
}

void gander_list_gpus(gander_gpu_row row, void *user)
{
    for (size_t i = 0; gpu_kind(i); i++)
        list_kind(gpu_kind(i), row, user);
}
