/* Runs of bytes. */
#ifndef BASE_TEXT_H
#define BASE_TEXT_H

#include "base/memory.h"

#include <string.h>

/* Borrowed bytes, which need not be UTF-8 or end in NUL. */
typedef struct Text {
    const char *bytes;
    size_t length;
} Text;

/* The two arguments for "%.*s". */
#define SPAN(text) (int)(text).length, (text).bytes

/* The same, cut to the whole characters that fit in a message. */
#define TEXT_SHOWN(text) text_shown_length(text), (text).bytes
int text_shown_length(Text text);

static inline Text text_of(const char *string)
{
    return (Text){string, strlen(string)};
}

static inline Text text_slice(Text text, size_t start, size_t end)
{
    return (Text){END_OF(text.bytes, start), end - start};
}

static inline Text text_from(Text text, size_t start)
{
    return text_slice(text, start, text.length);
}

static inline bool text_starts_with(Text text, Text prefix)
{
    return text.length >= prefix.length &&
           (prefix.length == 0 || memcmp(text.bytes, prefix.bytes, prefix.length) == 0);
}

static inline bool text_equals(Text a, Text b)
{
    return a.length == b.length && text_starts_with(a, b);
}

/* False for a Text whose bytes are NULL, which stands for one that is absent. */
static inline bool text_is(Text text, const char *string)
{
    return text.bytes && text_equals(text, text_of(string));
}

bool text_is_among(Text text, const char *const *strings); /* The list ends with NULL. */

/* Orders by bytes, as strcmp() does. */
static inline int text_compare(Text a, Text b)
{
    int order = memcmp(a.bytes, b.bytes, min_size(a.length, b.length));
    return order ? order : (a.length > b.length) - (a.length < b.length);
}

/* The first place of `part` in `text`, or NULL. It takes linear time. */
const char *text_search(Text text, Text part);

/* These ignore the case of ASCII letters, whatever the locale. */
bool caseless_equals(const char *a, const char *b);
bool caseless_starts_with(const char *string, const char *prefix);
const char *caseless_find(const char *string, const char *part); /* NULL if it is absent. */

/* Whether all of `text` matches `pattern`, in which `*` stands for any text. */
bool pattern_matches(const char *pattern, const char *text);

/* Fails for a text that is too long to parse, since parsing takes many times its size in memory. A
 * large tokenizer.json has some tens of MiB. */
enum { LONGEST_TEXT = 256 << 20 };
gander_status check_text_length(size_t length, const char *name, gander_error *err);

/* Takes the first line off `rest`, and returns it without its line break: LF, CRLF or CR. */
Text text_take_line(Text *rest);

/* Reads all of `text` as 1 to 8 digits, in base 10 or 16. */
bool text_to_number(Text text, unsigned base, uint32_t *out);

#endif
