/* A matcher that also refuses a key that its JSON object already has. */
#ifndef GRAMMAR_READER_H
#define GRAMMAR_READER_H

#include "grammar/matcher.h"

/* Only `matcher` needs to be set at first. */
typedef struct Reader {
    Matcher matcher;
    struct SeenKey *keys;
    size_t capacity;
} Reader;

/* How far the reader has come. To try a text, read it with a copy of the bookmark. That leaves the
 * original valid, but not any other copy that was advanced. */
typedef struct Bookmark {
    Position position;
    uint32_t n_keys;
    uint32_t latest; /* The last key of the innermost object, or its start; from 1. */
    uint64_t hash;   /* Of the key that is being read. */
} Bookmark;

/* False if the text cannot follow, which leaves the bookmark as it was. */
bool reader_read(Reader *reader, Bookmark *at, Text text, bool markup_only);

/* Appends a shortest text that completes what was read. False if it finds none of `most` bytes. */
bool reader_complete(Reader *reader, Bookmark at, size_t most, TextBuffer *out);

/* That text is no longer than this. */
size_t reader_completion_bound(const Reader *reader, Bookmark at);
void reader_free(Reader *reader);

#endif
