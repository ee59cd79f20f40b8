#include "text/unicode.h"

#include <utf8proc.h>

void utf8_append(TextBuffer *buffer, int32_t code)
{
    uint8_t bytes[LONGEST_CHARACTER];
    size_t length = (size_t)utf8proc_encode_char(code, bytes);
    text_buffer_append(buffer, (Text){(const char *)bytes, length});
}

bool unicode_is_space(int32_t code)
{
    utf8proc_category_t category = utf8proc_category(code);
    return (code >= '\t' && code <= '\r') || code == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool unicode_is_word(int32_t code)
{
    enum { NON_JOINER = 0x200c, JOINER = 0x200d };
    utf8proc_category_t category = utf8proc_category(code);
    /* The range holds the letters, the marks, the digits and the numerals made of letters. */
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || code == NON_JOINER || code == JOINER;
}

Text text_trim_start(Text text)
{
    while (text.length && unicode_is_space(utf8_first(text).code))
        text = text_from(text, utf8_first(text).length);
    return text;
}

Text text_trim_end(Text text)
{
    while (text.length && unicode_is_space(utf8_last(text).code))
        text.length -= utf8_last(text).length;
    return text;
}

/* Normalising is decomposing, sorting the combining marks, and composing again. utf8proc_map()
 * does all three, but sorts by insertion, which is quadratic in a long run of marks. */

typedef struct Decomposed {
    int32_t *codes;
    size_t count, capacity;
} Decomposed;

static size_t combining_class(int32_t code)
{
    return (size_t)utf8proc_get_property(code)->combining_class;
}

/* A stable counting sort by class, through `spare`. */
static void sort_marks(int32_t *marks, size_t count, int32_t *spare)
{
    enum { CLASSES = 256 };
    size_t place[CLASSES + 1] = {0};
    for (size_t i = 0; i < count; i++)
        place[combining_class(marks[i]) + 1]++;
    for (size_t c = 1; c < CLASSES; c++)
        place[c] += place[c - 1];
    for (size_t i = 0; i < count; i++)
        spare[place[combining_class(marks[i])]++] = marks[i];
    memcpy(marks, spare, count * sizeof *marks);
}

static bool decompose(Decomposed *run, int32_t code, utf8proc_option_t options)
{
    enum { LONGEST_DECOMPOSITION = 18 }; /* That of U+FDFA. */
    /* Twice the room, because sorting borrows the second half. */
    if (!RESERVE(run->codes, run->capacity, 2 * (run->count + LONGEST_DECOMPOSITION)))
        return false;
    run->count += (size_t)utf8proc_decompose_char(code, run->codes + run->count,
                                                  LONGEST_DECOMPOSITION, options, NULL);
    return true;
}

/* Moves the run to `out`. */
static void recompose(Decomposed *run, utf8proc_option_t options, TextBuffer *out)
{
    if (run->count == 0)
        return;
    for (size_t start = 0, end = 0; start < run->count; start = ++end) {
        while (end < run->count && combining_class(run->codes[end]) != 0)
            end++;
        if (end - start > 1)
            sort_marks(run->codes + start, end - start, run->codes + run->count);
    }
    utf8proc_ssize_t length = utf8proc_reencode(run->codes, (utf8proc_ssize_t)run->count, options);
    text_buffer_append(out, (Text){(const char *)run->codes, (size_t)length});
    run->count = 0;
}

gander_status unicode_normalize(Text text, NormalForm form, TextBuffer *out, gander_error *err)
{
    enum { JAMO_O_YAE = 0x11a7 }; /* It joins nothing, but utf8proc 2.8 lets a syllable eat it. */
    utf8proc_option_t options = UTF8PROC_STABLE;
    options |= form == FORM_NFC || form == FORM_NFKC ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE;
    options |= form == FORM_NFKC || form == FORM_NFKD ? UTF8PROC_COMPAT : 0;
    Decomposed run = {0};
    for (size_t at = 0; at < text.length && !out->failed;) {
        Character next = utf8_first(text_from(text, at));
        if (next.code < 0x80 || next.code == JAMO_O_YAE) /* These never join what is before. */
            recompose(&run, options, out);
        if (next.code < 0)
            text_buffer_append_byte(out, (uint8_t)text.bytes[at]);
        else if (!decompose(&run, next.code, options))
            out->failed = true;
        at += next.length;
    }
    recompose(&run, options, out);
    free(run.codes);
    return text_buffer_status(out, err);
}
