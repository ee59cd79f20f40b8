/* Values as models write them: JSON, or Python's or Gemma 4's spelling of the same data. */
#ifndef CHAT_TOOLS_LITERAL_H
#define CHAT_TOOLS_LITERAL_H

#include "base/json_text.h"
#include "grammar/notation.h"

typedef struct LiteralReader {
    TextCursor *c;
    TextBuffer *out; /* NULL to skip the value. */
    /* More text may come, so nothing is written once the cursor has met the end. What was written
     * is then the start of what any longer text gives. */
    bool is_open;
    bool is_object; /* The outermost braces cannot be a set's. */
    Notation notation;
} LiteralReader;

/* Takes a value, after any white space, and writes it as strict JSON. Strict JSON stays as it is.
 * After a failure the cursor is at the fault. */
bool take_literal(LiteralReader r);

/* Writes the one value that all of `text` is, and gives its type. After a failure `out` is as it
 * was. With `unquotes`, a string is replaced by the value that it holds. */
bool write_literal(TextBuffer *out, Text text, bool unquotes, json_type *type);

/* Whether any object in `json`, which a reader wrote, has a key twice. Clients differ in which of
 * the two values they keep. */
bool has_repeated_key(Text json, bool *lacks_memory);

#endif
