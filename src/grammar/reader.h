/* A matcher that also refuses a key that its JSON object already has, and an item that its set
 * already has. */
#ifndef GRAMMAR_READER_H
#define GRAMMAR_READER_H

#include "grammar/matcher.h"

/* Only `matcher` needs to be set at first. */
typedef struct Reader {
    Matcher matcher;
    struct Seen *seen;
    size_t capacity;
    TextBuffer text;    /* What was read within sets. */
    struct Step *steps; /* The way that a search has taken. */
    size_t steps_capacity;
} Reader;

/* How far the reader has come. To try a text, read it with a copy of the bookmark. That leaves the
 * original valid, but not any other copy that was advanced. */
typedef struct Bookmark {
    Position position;
    uint32_t n_seen;
    uint32_t latest; /* The last key or item of the innermost container, or its start; from 1. */
    uint32_t n_sets; /* That are open. */
    size_t n_bytes;  /* Of the reader's text. */
    uint64_t hash;   /* Of the key that is being read. */
} Bookmark;

/* False if the text cannot follow, which leaves the bookmark as it was. */
bool reader_read(Reader *reader, Bookmark *at, Text text, bool markup_only);

/* False if the key or item that has begun can only end as a repetition. */
bool reader_can_go_on(Reader *reader, Bookmark at);

/* Appends a short text that completes what was read. False if it finds none of `most` bytes. */
bool reader_complete(Reader *reader, Bookmark at, size_t most, TextBuffer *out);

/* That text is no longer than this. */
size_t reader_completion_bound(const Reader *reader, Bookmark at);
void reader_free(Reader *reader);

#endif
