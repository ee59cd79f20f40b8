#include "base/inputs.h"

#include "base/memory.h"

static _Thread_local Inputs *collecting;

Inputs *inputs_collect(Inputs *inputs)
{
    Inputs *before = collecting;
    collecting = inputs;
    return before;
}

gander_status inputs_note(const struct stat *info, gander_error *err)
{
    Inputs *inputs = collecting;
    if (!inputs)
        return GANDER_OK;
    if (!RESERVE(inputs->files, inputs->capacity, inputs->count + 1))
        return FAIL_MEMORY(err);
    inputs->files[inputs->count++] = file_stamp(info);
    return GANDER_OK;
}

/* The whole stamp is compared, since a new file may get the inode of one that was deleted. */
gander_status inputs_check_spared(const Inputs *inputs, const char *path, gander_error *err)
{
    struct stat info;
    if (!path || stat(path, &info) != 0)
        return GANDER_OK;
    FileStamp output = file_stamp(&info);
    for (size_t i = 0; i < inputs->count; i++)
        if (stamps_agree(&inputs->files[i], &output))
            return FAIL(err, GANDER_ERROR_IO,
                        "%s is one of the input's own files; write to another file", path);
    return GANDER_OK;
}

void inputs_free(Inputs *inputs)
{
    free(inputs->files);
    *inputs = (Inputs){0};
}
