/* Hook points as the command line chooses them, like blocks.3.attn.hook_z:heads=0,2:positions=5-9.
 */
#include "edits.h"

#include <stdlib.h>
#include <string.h>

bool skip_prefix(const char **text, const char *prefix)
{
    bool found = strncmp(*text, prefix, strlen(prefix)) == 0;
    *text += found ? strlen(prefix) : 0;
    return found;
}

static char *take_part(const char **text)
{
    size_t length = strcspn(*text, ":");
    *text += length;
    return strndup(*text - length, length);
}

static int parse_list(const Arguments *a, const char *name, const char **text, gander_indices *out)
{
    char *list = take_part(text);
    indices_free(out);
    *out = (gander_indices){0};
    int status = list ? parse_indices(a, name, list, out) : out_of_memory();
    free(list);
    return status;
}

int selection_parse(const Arguments *a, const char *text, gander_selection *out, const char **rest)
{
    *out = (gander_selection){sizeof *out, take_part(&text)};
    int status = out->pattern ? 0 : out_of_memory();
    while (!status) {
        if (skip_prefix(&text, ":layers="))
            status = parse_list(a, ":layers=", &text, &out->layers);
        else if (skip_prefix(&text, ":heads="))
            status = parse_list(a, ":heads=", &text, &out->heads);
        else if (skip_prefix(&text, ":positions="))
            status = parse_list(a, ":positions=", &text, &out->positions);
        else
            break;
    }
    *rest = text;
    return status;
}

void selection_free(gander_selection *selection)
{
    free((void *)selection->pattern);
    indices_free(&selection->layers);
    indices_free(&selection->heads);
    indices_free(&selection->positions);
}
