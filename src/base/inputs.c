#include "base/inputs.h"

#include "base/memory.h"

#include <string.h>

static _Thread_local Inputs *collecting;

Inputs *inputs_collect(Inputs *inputs)
{
    Inputs *before = collecting;
    collecting = inputs;
    return before;
}

bool inputs_are_collected(void)
{
    return collecting;
}

gander_status inputs_note(const char *path, const struct stat *info, gander_error *err)
{
    Inputs *inputs = collecting;
    if (!inputs)
        return GANDER_OK;
    char *copy = RESERVE(inputs->files, inputs->capacity, inputs->count + 1) ? strdup(path) : NULL;
    if (!copy)
        return FAIL_MEMORY(err);
    inputs->files[inputs->count++] = (InputFile){file_stamp(info), copy};
    return GANDER_OK;
}

/* A new file may get the inode of one that was deleted, so that alone does not tell. An input that
 * has moved is known by its stamp, and one that was touched by its path. */
static bool is_input(const InputFile *input, const FileStamp *file)
{
    return input->stamp.device == file->device && input->stamp.inode == file->inode &&
           (stamps_agree(&input->stamp, file) || path_leads_to(input->path, file));
}

gander_status inputs_check_spared(const Inputs *inputs, const char *path, gander_error *err)
{
    struct stat info;
    if (!path || stat(path, &info) != 0)
        return GANDER_OK;
    FileStamp output = file_stamp(&info);
    for (size_t i = 0; i < inputs->count; i++)
        if (is_input(&inputs->files[i], &output))
            return FAIL(err, GANDER_ERROR_IO,
                        "%s is one of the input's own files; write to another file", path);
    return GANDER_OK;
}

void inputs_free(Inputs *inputs)
{
    for (size_t i = 0; i < inputs->count; i++)
        free(inputs->files[i].path);
    free(inputs->files);
    *inputs = (Inputs){0};
}
