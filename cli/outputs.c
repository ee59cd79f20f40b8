/* No output replaces an input, or another output, under any name. */
#include "cli.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Devices and pipes lose nothing by being written. "-" is standard input. */
static bool is_same_file(const char *input, const char *output)
{
    struct stat in, out;
    if (!input || !output || stat(output, &out) != 0 || !S_ISREG(out.st_mode))
        return false;
    int found = strcmp(input, "-") == 0 ? fstat(STDIN_FILENO, &in) : stat(input, &in);
    return found == 0 && in.st_dev == out.st_dev && in.st_ino == out.st_ino;
}

static int spare(const char *input, const char *option, const char *output)
{
    if (is_same_file(input, output))
        return failure("%s is the input of %s; write to another file", output, option);
    return 0;
}

int check_spares_inputs(const Arguments *a, const char *output)
{
    const struct {
        const char *path, *option;
    } inputs[] = {
        {a->file, "-f"},
        {a->batch_file, "--batch"},
        {a->json_schema, "--json-schema"},
        {a->chat_template, "--chat-template"},
        {a->config, "--config"},
        {"-", "a redirection"},
    };
    int status = 0;
    for (size_t i = 0; !status && i < sizeof inputs / sizeof *inputs; i++)
        status = spare(inputs[i].path, inputs[i].option, output);
    return status;
}

int check_input_spared(const Arguments *a, const char *input, const char *option)
{
    int status = spare(input, option, a->output);
    return status ? status : spare(input, option, a->save_state);
}

int check_model_spared(const Arguments *a, const gander_model *model)
{
    gander_error err;
    if (gander_model_check_output(model, a->output, &err) ||
        gander_model_check_output(model, a->save_state, &err))
        return report(&err);
    return 0;
}

/* Two names of a file that may not exist yet are one if their folders and last parts are. */
static bool is_same_place(const char *a, const char *b)
{
    struct stat folders[2];
    const char *paths[] = {a, b}, *names[2];
    for (size_t i = 0; i < 2; i++) {
        const char *slash = strrchr(paths[i], '/');
        names[i] = slash ? slash + 1 : paths[i];
        char *folder = slash ? strndup(paths[i], (size_t)(names[i] - paths[i])) : strdup(".");
        bool exists = folder && stat(folder, &folders[i]) == 0;
        free(folder);
        if (!exists)
            return false;
    }
    return strcmp(names[0], names[1]) == 0 && folders[0].st_dev == folders[1].st_dev &&
           folders[0].st_ino == folders[1].st_ino;
}

int check_outputs(const Arguments *a)
{
    if (a->output && a->save_state &&
        (access(a->output, F_OK) == 0 ? is_same_file(a->output, a->save_state)
                                      : is_same_place(a->output, a->save_state)))
        return failure("-o and --save-state both name %s; give each its own file", a->output);
    int status = spare(a->load_state, "--load-state", a->output);
    status = status ? status : check_spares_inputs(a, a->output);
    return status ? status : check_spares_inputs(a, a->save_state);
}
