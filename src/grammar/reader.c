#include "grammar/reader.h"

#include "grammar/value_hash.h"

/* A key, an item, or the start of an object or array. Keys or items with one hash count as equal,
 * which errs on the safe side. */
typedef struct Seen {
    uint64_t hash;
    size_t end; /* In the reader's text, where the next item of a set begins. */
    uint32_t previous;
    uint8_t marks;
} Seen;

static bool remember(Reader *reader, Bookmark *at, uint8_t marks)
{
    if (!RESERVE(reader->seen, reader->capacity, at->n_seen + 1)) {
        reader->matcher.is_out_of_memory = true;
        return false;
    }
    reader->seen[at->n_seen++] = (Seen){at->hash, at->n_bytes, at->latest, marks};
    at->latest = at->n_seen;
    return true;
}

static bool record(Reader *reader, Bookmark *at, uint8_t byte)
{
    reader->text.length = at->n_bytes++;
    text_buffer_append_byte(&reader->text, byte);
    reader->matcher.is_out_of_memory |= reader->text.failed;
    return !reader->text.failed;
}

/* For the item before the byte that was just recorded. */
static bool hash_item(const Reader *reader, Bookmark *at)
{
    size_t start = reader->seen[at->latest - 1].end;
    return hash_value((Text){reader->text.bytes + start, at->n_bytes - 1 - start}, &at->hash);
}

static bool note_byte(Reader *reader, Bookmark *at, uint8_t byte, uint8_t marks)
{
    at->hash = marks & MARK_KEY_START ? EMPTY_HASH : hash_byte(at->hash, byte);
    if (at->n_sets && !record(reader, at, byte))
        return false;
    at->n_sets += (marks & MARK_SET_START) != 0;
    if (marks & MARK_OPEN)
        return remember(reader, at, marks);
    bool ends_one = marks & (MARK_KEY_END | MARK_ITEM_END);
    if (!ends_one && !(marks & MARK_CLOSE))
        return true;
    if (marks & MARK_ITEM_END && !hash_item(reader, at))
        return false;
    uint32_t seen = at->latest;
    for (; seen && !(reader->seen[seen - 1].marks & MARK_OPEN);
         seen = reader->seen[seen - 1].previous)
        if (ends_one && reader->seen[seen - 1].hash == at->hash)
            return false;
    if (!(marks & MARK_CLOSE))
        return remember(reader, at, marks);
    at->n_sets -= seen && reader->seen[seen - 1].marks & MARK_SET_START;
    at->latest = seen ? reader->seen[seen - 1].previous : 0;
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

/* ---- Looking ahead ----
 *
 * The shortest way to the end may repeat a key or an item, or complete the fence. So a depth-first
 * search looks for a way as far as the end of the next key or item, with more and more slack. */

enum {
    MAX_SLACK = 1 << 12,  /* In bytes beyond the shortest way. */
    MAX_VISITS = 1 << 12, /* For each slack, besides those of the way itself. */
    WORK_OF_VISIT = 64,
};

typedef struct Step {
    Bookmark at;
    unsigned n_tried;
    char byte; /* The last that was tried from here. */
} Step;

/* Whether nothing that has been read can still prove to be a repetition. */
static bool is_safe(const Reader *reader, Bookmark at)
{
    const PathSet *set = matcher_set(&reader->matcher, at.position);
    bool is_between_items = set->marks & MARK_ITEM_END && !(set->marks & MARK_CLOSE);
    return set->is_complete || (set->marks & (MARK_KEY_END | MARK_ITEM_END | MARK_CLOSE) &&
                                at.n_sets == is_between_items);
}

/* Tries the step's bytes, the nearest first, until one leaves at most `most` to go. It sets
 * *was_cut if that limit rules one out. */
static bool try_bytes(Reader *reader, Step *step, size_t most, Bookmark *after, bool *was_cut)
{
    Matcher *m = &reader->matcher;
    uint8_t nearest = matcher_set(m, step->at.position)->nearest;
    while (step->n_tried <= UINT8_MAX) {
        uint8_t byte = (uint8_t)(nearest + step->n_tried++);
        Position next = matcher_step(m, step->at.position, byte);
        if (!next || (byte != nearest && matcher_set(m, next)->marks == MARK_GAP))
            continue;
        bool is_too_long = matcher_set(m, next)->shortest > most;
        *was_cut |= is_too_long;
        *after = step->at;
        step->byte = (char)byte;
        if (!is_too_long && reader_read(reader, after, (Text){&step->byte, 1}, false))
            return true;
    }
    return false;
}

/* Returns how many of the reader's steps lead to a safe place, which it puts in *at; or 0. */
static size_t search(Reader *reader, Bookmark *at, size_t slack, bool *was_cut)
{
    Matcher *m = &reader->matcher;
    size_t most = matcher_set(m, at->position)->shortest + slack, depth = 0;
    Bookmark next = *at;
    for (size_t n_visits = 0; n_visits < MAX_VISITS + most; n_visits++) {
        if (!RESERVE(reader->steps, reader->steps_capacity, depth + 1))
            m->is_out_of_memory = true;
        m->work += WORK_OF_VISIT;
        if (matcher_status(m, NULL))
            return 0;
        reader->steps[depth++] = (Step){next};
        while (!try_bytes(reader, &reader->steps[depth - 1], most - depth, &next, was_cut))
            if (--depth == 0)
                return 0;
        if (is_safe(reader, next)) {
            *at = next;
            return depth;
        }
    }
    *was_cut = true;
    return 0;
}

/* For a text that is not complete. */
static size_t find_way(Reader *reader, Bookmark *at)
{
    size_t n_steps = 0;
    bool was_cut = true;
    for (size_t slack = 0; !n_steps && was_cut && slack <= MAX_SLACK; slack += slack ? slack : 1) {
        was_cut = false;
        n_steps = search(reader, at, slack, &was_cut);
    }
    return n_steps;
}

bool reader_can_go_on(Reader *reader, Bookmark at)
{
    const PathSet *set = matcher_set(&reader->matcher, at.position);
    return !reader->matcher.grammar->has_dead_ends || set->is_complete ||
           set->shortest == UNBOUNDED || find_way(reader, &at);
}

bool reader_complete(Reader *reader, Bookmark at, size_t most, TextBuffer *out)
{
    for (size_t length = 0;;) {
        const PathSet *set = matcher_set(&reader->matcher, at.position);
        if (length + set->shortest > most || set->shortest == UNBOUNDED)
            return false;
        if (set->is_complete)
            return true;
        size_t n_steps = find_way(reader, &at);
        if (!n_steps)
            return false;
        for (size_t i = 0; i < n_steps; i++, length++)
            text_buffer_append_byte(out, (uint8_t)reader->steps[i].byte);
    }
}

/* Where keys are free, a detour lengthens the open one by a character or two, at most once for each
 * key before it. */
size_t reader_completion_bound(const Reader *reader, Bookmark at)
{
    if (reader->matcher.grammar->has_dead_ends)
        return SIZE_MAX;
    return matcher_set(&reader->matcher, at.position)->shortest + 2 * ((size_t)at.n_seen + 1);
}

void reader_free(Reader *reader)
{
    matcher_free(&reader->matcher);
    free(reader->seen);
    free(reader->text.bytes);
    free(reader->steps);
}
