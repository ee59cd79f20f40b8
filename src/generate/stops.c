#include "generate/stops.h"

#include <string.h>

gander_status stops_init(Stops *stops, const char *const *texts, size_t count,
                         size_t longest_addition, Arena *arena, gander_error *err)
{
    *stops = (Stops){.texts = arena_alloc(arena, count, sizeof *stops->texts), .count = count};
    stops->is_for_answer = arena_alloc(arena, count, sizeof *stops->is_for_answer);
    if (!stops->texts || !stops->is_for_answer)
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
    stops->flags = arena_alloc(arena, longest + longest_addition, 1);
    return stops->held && stops->released && stops->flags ? GANDER_OK : FAIL_MEMORY(err);
}

void stops_add(Stops *stops, char byte, unsigned flags)
{
    stops->held[stops->n_held] = byte;
    stops->flags[stops->n_held++] = (uint8_t)flags;
}

bool stops_mention(const Stops *stops, Text spelling)
{
    for (size_t i = 0; spelling.length && i < stops->count; i++) {
        Text stop = text_of(stops->texts[i]);
        if (text_search(stop, spelling) || text_starts_with(spelling, stop))
            return true;
    }
    return false;
}

/* The first place where a stop string lies whole, or where the text ends with the start of one. */
static size_t first_match(Stops *stops, bool whole)
{
    for (size_t at = 0; at < stops->n_held; at++) {
        for (size_t i = 0; !(stops->flags[at] & BYTE_NO_START) && i < stops->count; i++) {
            size_t length = strlen(stops->texts[i]), room = stops->n_held - at;
            unsigned barred = BYTE_NO_END | (stops->is_for_answer[i] ? BYTE_NOT_ANSWER : 0);
            if ((length <= room) == whole &&
                memcmp(stops->held + at, stops->texts[i], min_size(length, room)) == 0 &&
                !(whole && (stops->flags[at + length - 1] & barred))) {
                stops->matched = i;
                return at;
            }
        }
    }
    return stops->n_held;
}

bool stops_release(Stops *stops, bool at_end, size_t *length)
{
    size_t end = first_match(stops, true);
    bool stopped = end < stops->n_held;
    if (!stopped && !at_end)
        end = first_match(stops, false);
    *length = 0;
    for (size_t i = 0; i < end; i++)
        if (!(stops->flags[i] & BYTE_HIDDEN))
            stops->released[(*length)++] = stops->held[i];
    stops->released[*length] = '\0';
    stops->n_held -= end;
    memmove(stops->held, stops->held + end, stops->n_held);
    memmove(stops->flags, stops->flags + end, stops->n_held);
    return stopped;
}
