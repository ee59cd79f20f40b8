#include "generate/stops.h"

#include <string.h>

gander_status stops_init(Stops *stops, const char *const *texts, size_t count,
                         size_t longest_addition, Arena *arena, gander_error *err)
{
    *stops = (Stops){arena_alloc(arena, count, sizeof *stops->texts), count};
    if (!stops->texts)
        return FAIL_MEMORY(err);
    size_t longest = 0;
    for (size_t i = 0; i < count; i++) {
        /* One that began inside a character would cut it. */
        if (!texts[i] || !*texts[i] || (*texts[i] & 0xc0) == 0x80)
            return FAIL(err, GANDER_ERROR_ARGUMENT, "a stop string must be UTF-8, and not empty");
        stops->texts[i] = arena_string(arena, texts[i], strlen(texts[i]));
        if (!stops->texts[i])
            return FAIL_MEMORY(err);
        longest = max_size(longest, strlen(texts[i]));
    }
    stops->held = arena_alloc(arena, longest + longest_addition, 1);
    stops->released = arena_alloc(arena, longest + longest_addition + 1, 1);
    return stops->held && stops->released ? GANDER_OK : FAIL_MEMORY(err);
}

void stops_add(Stops *stops, const char *text, size_t length)
{
    memcpy(stops->held + stops->n_held, text, length);
    stops->n_held += length;
}

/* The first place where a stop string lies whole, or where the text ends with the start of one. */
static size_t first_match(Stops *stops, bool whole)
{
    for (size_t at = 0; at < stops->n_held; at++) {
        for (size_t i = 0; i < stops->count; i++) {
            size_t length = strlen(stops->texts[i]), room = stops->n_held - at;
            if ((length <= room) == whole &&
                memcmp(stops->held + at, stops->texts[i], min_size(length, room)) == 0) {
                stops->matched = i;
                return at;
            }
        }
    }
    return stops->n_held;
}

bool stops_release(Stops *stops, bool at_end, size_t *length)
{
    *length = first_match(stops, true);
    bool stopped = *length < stops->n_held;
    if (!stopped && !at_end)
        *length = first_match(stops, false);
    memcpy(stops->released, stops->held, *length);
    stops->released[*length] = '\0';
    stops->n_held -= *length;
    memmove(stops->held, stops->held + *length, stops->n_held);
    return stopped;
}
