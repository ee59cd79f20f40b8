/* Hook points as the command line chooses them, like blocks.3.attn.hook_z:heads=0,2:positions=5-9. */
#include "edits.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_INDICES = 1 << 22 };

static bool read_index(const char **at, size_t *out)
{
    if (!isdigit((unsigned char)**at))
        return false;
    char *end;
    unsigned long long index = strtoull(*at, &end, 10);
    *at = end;
    *out = (size_t)index;
    return index < MOST_INDICES;
}

/* Counts the indices, and stores them if there are `items`. Returns 0 for a wrong list. */
static size_t read_list(const char *at, size_t *items)
{
    for (size_t count = 0, least = 0;; at++) {
        size_t first, last;
        if (!read_index(&at, &first) || first < least)
            return 0;
        last = first;
        if (*at == '-' && (at++, !read_index(&at, &last) || last < first))
            return 0;
        for (least = first; least <= last; least++, count++)
            if (items)
                items[count] = least;
        if (*at != ',')
            return *at ? 0 : count;
    }
}

int parse_indices(const Arguments *arguments, const char *option, const char *text,
                  gander_indices *out)
{
    *out = (gander_indices){0};
    if (!text)
        return 0;
    size_t count = read_list(text, NULL);
    if (!count)
        return usage_error(arguments->command,
                           "%s takes rising numbers below %d, like 0,4-7, not \"%s\"", option,
                           MOST_INDICES, text);
    size_t *items = calloc(count, sizeof *items);
    if (!items)
        return out_of_memory();
    *out = (gander_indices){items, read_list(text, items)};
    return 0;
}

void indices_free(gander_indices *indices)
{
    free((void *)indices->items);
}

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
