/* No output replaces an input, or another output, under any name. */
#include "cli.h"

#include <stdlib.h>
#include <string.h>

/* Devices and pipes lose nothing by being written. "-" is standard input. */
static bool would_overwrite(const char *input, const char *output)
{
    FileInfo in = input && strcmp(input, "-") == 0 ? stream_info(stdin) : file_info(input);
    return in.kind == FILE_REGULAR && is_same_file(in.stamp, file_info(output).stamp);
}

static int spare(const char *input, const char *option, const char *output)
{
    if (would_overwrite(input, output))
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
        {a->grammar, "--grammar"},
        {a->chat_template, "--chat-template"},
        {a->config, "--config"},
        {a->mmproj, "--mmproj"},
        {"-", "a redirection"},
    };
    for (size_t i = 0; i < COUNT_OF(inputs); i++)
        CHECK(spare(inputs[i].path, inputs[i].option, output));
    for (size_t i = 0; i < a->images.count; i++)
        CHECK(spare(a->images.items[i], "--image", output));
    return 0;
}

int check_input_spared(const Arguments *a, const char *input, const char *option)
{
    CHECK(spare(input, option, a->output));
    return spare(input, option, a->save_state);
}

/* Whether two paths name one file that may not exist yet, by their folders and last parts. */
static bool is_same_place(const char *a, const char *b)
{
    char *folders[] = {path_folder(a), path_folder(b)};
    FileInfo first = file_info(folders[0]), second = file_info(folders[1]);
    free(folders[0]);
    free(folders[1]);
    return first.kind != FILE_MISSING && is_same_file(first.stamp, second.stamp) &&
           strcmp(path_file_name(a), path_file_name(b)) == 0;
}

int check_outputs(const Arguments *a)
{
    if (a->output && a->save_state &&
        (path_exists(a->output) ? would_overwrite(a->output, a->save_state)
                                : is_same_place(a->output, a->save_state)))
        return failure("-o and --save-state both name %s; give each its own file", a->output);
    CHECK(spare(a->load_state, "--load-state", a->output));
    CHECK(check_spares_inputs(a, a->output));
    return check_spares_inputs(a, a->save_state);
}
