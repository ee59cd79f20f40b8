/* The World vocabulary file. Each line is an id, a Python literal and its length in bytes:
 *
 *     129 b'\x80' 1
 *     261 '\n\n' 2
 */
#include "text/read/builder.h"

static bool is_blank(char c)
{
    return c == ' ' || c == '\t';
}

static Text trimmed(Text text)
{
    while (text.length && is_blank(text.bytes[0]))
        text = text_from(text, 1);
    while (text.length && is_blank(text.bytes[text.length - 1]))
        text.length--;
    return text;
}

static bool read_literal(Text literal, TextBuffer *out)
{
    bool is_bytes = text_starts_with(literal, text_of("b"));
    if (is_bytes)
        literal = text_from(literal, 1);
    if (literal.length < 2)
        return false;
    char quote = literal.bytes[0];
    return (quote == '\'' || quote == '"') && literal.bytes[literal.length - 1] == quote &&
           spelling_read_python(text_slice(literal, 1, literal.length - 1), is_bytes, out);
}

static gander_status read_line(Builder *builder, Text line, size_t line_number)
{
    /* The literal may hold spaces, so the numbers are taken from the two ends. */
    size_t start = 0, end = line.length;
    while (start < end && !is_blank(line.bytes[start]))
        start++;
    while (end > start && !is_blank(line.bytes[end - 1]))
        end--;
    uint32_t id, length;
    builder->scratch.length = 0;
    if (!text_to_number(text_slice(line, 0, start), 10, &id) ||
        !text_to_number(text_from(line, end), 10, &length) ||
        !read_literal(trimmed(text_slice(line, start, end)), &builder->scratch))
        return FAIL_MISWRITTEN(builder->err, "line %zu is not an id, a quoted token and a length",
                               line_number);
    TRY(text_buffer_status(&builder->scratch, builder->err));
    Text token = text_buffer_view(&builder->scratch);
    if (token.length != length)
        return FAIL_MISWRITTEN(builder->err, "line %zu has a token of %zu bytes, but says %u",
                               line_number, token.length, length);
    if (id == 0) /* Some copies give it a line, but it has no text. */
        return GANDER_OK;
    return vocabulary_add(&builder->tokenizer->vocabulary, id, token, token, builder->err);
}

gander_status read_world_file(Builder *builder, Text file)
{
    TRY(builder_start_world(builder));
    for (size_t line_number = 1; file.length; line_number++) {
        Text line = trimmed(text_take_line(&file));
        if (line.length)
            TRY(read_line(builder, line, line_number));
    }
    return GANDER_OK;
}
