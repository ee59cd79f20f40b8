/* Lists of layers, heads or positions, like 0,4-7. */
#include "cli.h"

#include <ctype.h>
#include <stdlib.h>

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
