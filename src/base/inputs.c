#include "base/inputs.h"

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

gander_status inputs_note(const char *path, FileStamp stamp, gander_error *err)
{
    Inputs *inputs = collecting;
    if (!inputs)
        return GANDER_OK;
    char *copy = RESERVE(inputs->files, inputs->capacity, inputs->count + 1) ? strdup(path) : NULL;
    if (!copy)
        return FAIL_MEMORY(err);
    inputs->files[inputs->count++] = (InputFile){stamp, copy};
    return GANDER_OK;
}

/* A new file may reuse a deleted file's inode, so the inode alone is not enough. An input that was
 * renamed still has its stamp, and one that was touched still has its path. */
static bool is_input(const InputFile *input, FileStamp file)
{
    return is_same_file(input->stamp, file) &&
           (stamps_agree(input->stamp, file) || is_same_file(file_info(input->path).stamp, file));
}

gander_status inputs_check_spared(const Inputs *inputs, const char *path, gander_error *err)
{
    FileInfo output = file_info(path);
    for (size_t i = 0; output.kind != FILE_MISSING && i < inputs->count; i++)
        if (is_input(&inputs->files[i], output.stamp))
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
