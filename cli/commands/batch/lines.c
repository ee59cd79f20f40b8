/* The lines of a batch's input, which can be read again from the start. */
#include "batch.h"

#include <errno.h>
#include <stdarg.h>
#include <string.h>

int line_failure(const Lines *lines, const char *format, ...)
{
    char cause[sizeof(gander_error)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    return failure("%s, line %zu: %s", lines->name, lines->number, cause);
}

static int cannot_read(const Lines *lines)
{
    return failure("cannot read %s: %s", lines->name, strerror(errno));
}

/* A pipe can be read only once, so its bytes go to a file with no name. */
static int spool(Lines *lines)
{
    FILE *pipe = lines->stream;
    lines->stream = tmpfile();
    bool copied = lines->stream;
    char block[BUFSIZ];
    for (size_t n; copied && (n = fread(block, 1, sizeof block, pipe));)
        copied = fwrite(block, 1, n, lines->stream) == n && !interrupted();
    int status = ferror(pipe) ? cannot_read(lines) : 0;
    if (!status && (!copied || fflush(lines->stream) != 0))
        status = failure("cannot keep a copy of %s: %s; give a file", lines->name, strerror(errno));
    fclose(pipe);
    return status;
}

int lines_open(const char *path, Lines *lines)
{
    bool is_stdin = strcmp(path, "-") == 0;
    *lines = (Lines){is_stdin ? stdin : fopen(path, "rbe"), input_name(path)};
    if (!lines->stream)
        return failure("cannot open %s: %s; check the path", path, strerror(errno));
    return is_stdin || fseek(lines->stream, 0, SEEK_SET) != 0 ? spool(lines) : 0;
}

int lines_rewind(Lines *lines)
{
    lines->number = 0;
    return fseek(lines->stream, 0, SEEK_SET) == 0 ? 0 : cannot_read(lines);
}

/* It ends at LF, CRLF or CR, none of which a JSON string can hold. */
static int read_line(Lines *lines)
{
    lines->number++;
    TextBuffer *line = &lines->buffer;
    line->length = 0;
    int c;
    while ((c = getc(lines->stream)) != EOF && c != '\n' && c != '\r') {
        if (line->length == LONGEST_LINE)
            return line_failure(lines, "it is longer than %d MiB", LONGEST_LINE >> 20);
        text_buffer_append_byte(line, (uint8_t)c);
    }
    if (c == '\r' && (c = getc(lines->stream)) != '\n')
        ungetc(c, lines->stream);
    text_buffer_append_byte(line, '\0');
    if (line->failed)
        return out_of_memory();
    Text text = {line->bytes, line->length - 1};
    lines->text = lines->number == 1 ? utf8_skip_mark(text) : text;
    if (strspn(lines->text.bytes, " \t") == lines->text.length)
        lines->text.length = 0;
    return ferror(lines->stream) ? cannot_read(lines) : 0;
}

int lines_next(Lines *lines)
{
    int status;
    do
        status = interrupted() ? failure("interrupted") : read_line(lines);
    while (!status && !lines->text.length && !feof(lines->stream));
    return status;
}

void lines_close(Lines *lines)
{
    if (lines->stream)
        fclose(lines->stream);
    text_buffer_free(&lines->buffer);
}
