/* Looking things up in an open checkpoint. */
#include "format/catalog.h"

#include <math.h>

Container checkpoint_container(const Checkpoint *checkpoint)
{
    return checkpoint->container;
}

const char *checkpoint_name(const Checkpoint *checkpoint)
{
    return checkpoint->name;
}

const char *checkpoint_folder(const Checkpoint *checkpoint)
{
    return checkpoint->folder;
}

gander_status checkpoint_check_unchanged(const Checkpoint *checkpoint, gander_error *err)
{
    for (size_t i = 0; i < checkpoint->n_files; i++)
        if (file_has_changed(&checkpoint->files[i]))
            return FAIL(err, GANDER_ERROR_IO,
                        "%s has changed on disk while in use; load it again, and replace such a "
                        "file only by renaming another over it",
                        path_file_name(checkpoint->name));
    return GANDER_OK;
}

const Tensor *checkpoint_tensors(const Checkpoint *checkpoint, size_t *count)
{
    *count = checkpoint->n_tensors;
    return checkpoint->tensors;
}

const Tensor *checkpoint_tensor(const Checkpoint *checkpoint, const char *name)
{
    return find_by_name(name, checkpoint->tensors, checkpoint->n_tensors, sizeof(Tensor));
}

const Setting *checkpoint_setting(const Checkpoint *checkpoint, const char *key)
{
    const NamedSetting *found =
        find_by_name(key, checkpoint->settings, checkpoint->n_settings, sizeof *found);
    return found ? &found->value : NULL;
}

static gander_status wrong_kind(const char *key, const char *expected, gander_error *err)
{
    return FAIL(err, GANDER_ERROR_FORMAT, "setting %s is not %s; " CORRECT_IT, key, expected);
}

gander_status checkpoint_size(const Checkpoint *checkpoint, const char *key, size_t *out,
                              gander_error *err)
{
    const Setting *setting = checkpoint_setting(checkpoint, key);
    if (!setting)
        return GANDER_OK;
    double value = setting->kind == SETTING_INTEGER ? (double)setting->integer
                   : setting->kind == SETTING_REAL  ? setting->real /* As in 32768.0. */
                                                    : -1;
    if (value != floor(value) || value < 0 || value > INT32_MAX)
        return wrong_kind(key, "a whole number from 0 to 2147483647", err);
    *out = (size_t)value;
    return GANDER_OK;
}

gander_status checkpoint_real(const Checkpoint *checkpoint, const char *key, double *out,
                              gander_error *err)
{
    const Setting *setting = checkpoint_setting(checkpoint, key);
    if (!setting)
        return GANDER_OK;
    if (setting->kind == SETTING_INTEGER)
        *out = (double)setting->integer;
    else if (setting->kind == SETTING_REAL && isfinite(setting->real))
        *out = setting->real;
    else
        return wrong_kind(key, "a finite number", err);
    return GANDER_OK;
}

gander_status checkpoint_bool(const Checkpoint *checkpoint, const char *key, bool *out,
                              gander_error *err)
{
    const Setting *setting = checkpoint_setting(checkpoint, key);
    if (!setting)
        return GANDER_OK;
    if (setting->kind != SETTING_BOOL)
        return wrong_kind(key, "true or false", err);
    *out = setting->integer;
    return GANDER_OK;
}

gander_status checkpoint_string(const Checkpoint *checkpoint, const char *key, const char **out,
                                gander_error *err)
{
    const Setting *setting = checkpoint_setting(checkpoint, key);
    if (!setting)
        return GANDER_OK;
    if (setting->kind != SETTING_STRING)
        return wrong_kind(key, "a string", err);
    *out = setting->string;
    return GANDER_OK;
}

void checkpoint_release(const Checkpoint *checkpoint, const void *from, size_t size)
{
    for (size_t i = 0; i < checkpoint->n_files; i++) /* Files that do not hold it do nothing. */
        file_release(&checkpoint->files[i], from, size);
}
