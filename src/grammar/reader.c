#include "grammar/reader.h"

/* A key, or the start of an object. Keys with one hash count as equal, which errs on the safe
 * side. */
typedef struct SeenKey {
    uint64_t hash;
    uint32_t previous;
    bool is_start;
} SeenKey;

static bool remember(Reader *reader, Bookmark *at, bool is_start)
{
    if (!RESERVE(reader->keys, reader->capacity, at->n_keys + 1)) {
        reader->matcher.is_out_of_memory = true;
        return false;
    }
    reader->keys[at->n_keys++] = (SeenKey){at->hash, at->latest, is_start};
    at->latest = at->n_keys;
    return true;
}

static bool note_byte(Reader *reader, Bookmark *at, uint8_t byte, unsigned marks)
{
    at->hash = marks & MARK_KEY_START ? EMPTY_HASH : hash_byte(at->hash, byte);
    if (marks & MARK_OBJECT_START)
        return remember(reader, at, true);
    if (!(marks & (MARK_KEY_END | MARK_OBJECT_END)))
        return true;
    uint32_t key = at->latest;
    for (; key && !reader->keys[key - 1].is_start; key = reader->keys[key - 1].previous)
        if (marks & MARK_KEY_END && reader->keys[key - 1].hash == at->hash)
            return false;
    if (marks & MARK_KEY_END)
        return remember(reader, at, false);
    at->latest = key ? reader->keys[key - 1].previous : 0;
    return true;
}

bool reader_read(Reader *reader, Bookmark *at, Text text, bool markup_only)
{
    Matcher *m = &reader->matcher;
    Bookmark moved = *at;
    for (size_t i = 0; i < text.length; i++) {
        uint8_t byte = (uint8_t)text.bytes[i];
        moved.position = markup_only ? matcher_compute(m, moved.position, byte, true)
                                     : matcher_step(m, moved.position, byte);
        if (!moved.position ||
            !note_byte(reader, &moved, byte, matcher_set(m, moved.position)->marks))
            return false;
    }
    *at = moved;
    return true;
}

/* For when the shortest way would repeat a key, or complete the fence. */
static bool find_detour(Reader *reader, Bookmark at, char *best)
{
    uint32_t shortest = UNBOUNDED;
    for (int code = ' '; code <= UINT8_MAX; code++) {
        Bookmark tried = at;
        char byte = (char)code;
        if (reader_read(reader, &tried, (Text){&byte, 1}, false) &&
            matcher_set(&reader->matcher, tried.position)->shortest < shortest) {
            shortest = matcher_set(&reader->matcher, tried.position)->shortest;
            *best = byte;
        }
    }
    return shortest < UNBOUNDED;
}

bool reader_complete(Reader *reader, Bookmark at, size_t most, TextBuffer *out)
{
    for (size_t length = 0;; length++) {
        const PathSet *set = matcher_set(&reader->matcher, at.position);
        if (set->is_complete || length + set->shortest > most)
            return set->is_complete;
        char byte = (char)set->nearest;
        if (!reader_read(reader, &at, (Text){&byte, 1}, false) &&
            !(find_detour(reader, at, &byte) && reader_read(reader, &at, (Text){&byte, 1}, false)))
            return false;
        text_buffer_append_byte(out, (uint8_t)byte);
    }
}

/* A detour lengthens the open key by a character or two, at most once for each key before it. */
size_t reader_completion_bound(const Reader *reader, Bookmark at)
{
    return matcher_set(&reader->matcher, at.position)->shortest + 2 * ((size_t)at.n_keys + 1);
}

void reader_free(Reader *reader)
{
    matcher_free(&reader->matcher);
    free(reader->keys);
}
