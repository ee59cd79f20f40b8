/* Reads a text of which more may yet come. A parser that never looked at the end has found what it
 * would find in any longer text, so it needs no state of its own: it is just run again. */
#ifndef BASE_TEXT_CURSOR_H
#define BASE_TEXT_CURSOR_H

#include "base/buffer.h"

typedef struct TextCursor {
    Text rest;
    bool met_end; /* More text could have made a difference. */
} TextCursor;

/* The next byte, or -1. */
static inline int next_byte(TextCursor *c)
{
    c->met_end |= c->rest.length == 0;
    return c->rest.length ? (uint8_t)c->rest.bytes[0] : -1;
}

static inline bool next_is_one_of(TextCursor *c, const char *bytes)
{
    return next_byte(c) > 0 && strchr(bytes, c->rest.bytes[0]);
}

static inline Text take_bytes(TextCursor *c, size_t count)
{
    Text taken = text_slice(c->rest, 0, count);
    c->rest = text_from(c->rest, count);
    return taken;
}

static inline Text taken_since(const TextCursor *c, Text earlier_rest)
{
    return text_slice(earlier_rest, 0, earlier_rest.length - c->rest.length);
}

/* These return whether they found what they take. */

static inline bool take_text(TextCursor *c, const char *string)
{
    Text text = text_of(string);
    bool found = text_starts_with(c->rest, text);
    c->met_end |= !found && text_starts_with(text, c->rest);
    take_bytes(c, found ? text.length : 0);
    return found;
}

static inline bool take_run(TextCursor *c, const char *bytes)
{
    bool found = false;
    for (; next_is_one_of(c, bytes); found = true)
        take_bytes(c, 1);
    return found;
}

static inline void skip_space(TextCursor *c)
{
    take_run(c, " \t\r\n");
}

static inline bool take_after_space(TextCursor *c, const char *string)
{
    skip_space(c);
    return take_text(c, string);
}

#endif
