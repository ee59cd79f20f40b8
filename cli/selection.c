/* Hook points on the command line, like blocks.3.attn.hook_z:heads=0,2:positions=5-9. */
#include "cli.h"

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
    size_t *items = arena_alloc(arguments->arena, count, sizeof *items);
    if (!items)
        return out_of_memory();
    *out = (gander_indices){items, read_list(text, items)};
    return 0;
}

bool skip_prefix(const char **text, const char *prefix)
{
    bool found = strncmp(*text, prefix, strlen(prefix)) == 0;
    *text += found ? strlen(prefix) : 0;
    return found;
}

static char *take_part(const Arguments *a, const char **text)
{
    size_t length = strcspn(*text, ":");
    *text += length;
    return arena_string(a->arena, *text - length, length);
}

int selection_parse(const Arguments *a, const char *text, gander_selection *out, const char **rest)
{
    *out = (gander_selection){sizeof *out, take_part(a, &text)};
    while (out->pattern) {
        const char *start = *rest = text;
        gander_indices *indices = skip_prefix(&text, ":layers=")      ? &out->layers
                                  : skip_prefix(&text, ":heads=")     ? &out->heads
                                  : skip_prefix(&text, ":positions=") ? &out->positions
                                                                      : NULL;
        if (!indices)
            return 0;
        const char *name = arena_string(a->arena, start, (size_t)(text - start));
        const char *list = take_part(a, &text);
        CHECK(name && list ? parse_indices(a, name, list, indices) : out_of_memory());
    }
    return out_of_memory();
}
