/* Reading a batch's file of prompts. */
#include "batch.h"

#include <errno.h>
#include <json-c/json.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

/* ---- Its lines, which can be read more than once ---- */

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

int line_failure(const Lines *lines, const char *format, ...)
{
    char cause[sizeof(gander_error)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    return failure("%s, line %zu: %s", lines->name, lines->number, cause);
}

/* One line of a batch: a JSON string, or an object whose keys are options of `run`. */

/* A reader returns NULL if the value suits it, and otherwise what it expected. */
typedef const char *Reader(Row *row, json_object *value);

static const char no_memory[] = "more memory than there is";

static bool is_number(const json_object *value)
{
    return json_object_is_type(value, json_type_int) ||
           json_object_is_type(value, json_type_double);
}

/* json-c turns a larger number into the nearest limit, so the limits themselves are suspect. */
static bool is_exact_integer(const json_object *value)
{
    return json_object_is_type(value, json_type_int) && json_object_get_int64(value) != INT64_MIN &&
           json_object_get_uint64(value) != UINT64_MAX;
}

static const char *read_text(Row *row, json_object *value)
{
    if (!json_object_is_type(value, json_type_string))
        return "a string";
    Prompt *prompt = &row->prompt;
    prompt->length = (size_t)json_object_get_string_len(value);
    if (!(prompt->text = malloc(prompt->length + 1)))
        return no_memory;
    memcpy(prompt->text, json_object_get_string(value), prompt->length + 1);
    return NULL;
}

static const char *read_tokens(Row *row, json_object *value)
{
    static const char expected[] = "a list of token ids";
    if (!json_object_is_type(value, json_type_array))
        return expected;
    Prompt *prompt = &row->prompt;
    prompt->n_tokens = json_object_array_length(value);
    if (!(prompt->tokens = calloc(prompt->n_tokens + 1, sizeof *prompt->tokens)))
        return no_memory;
    for (size_t i = 0; i < prompt->n_tokens; i++) {
        const json_object *item = json_object_array_get_idx(value, i);
        prompt->tokens[i] = json_object_get_int(item);
        if (!is_number(item) || prompt->tokens[i] != json_object_get_double(item))
            return expected;
    }
    return NULL;
}

static const char *read_id(Row *row, json_object *value)
{
    if (!json_object_is_type(value, json_type_string) && !is_exact_integer(value))
        return "a string, or a whole number of up to 64 bits";
    row->id = json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE);
    return row->id ? NULL : no_memory;
}

static const char *read_seed(Row *row, json_object *value)
{
    int64_t seed = json_object_get_int64(value);
    row->parsed.seed = seed < 0 ? GANDER_SEED_FRESH : json_object_get_uint64(value);
    return is_exact_integer(value) && seed >= -1 ? NULL : "a whole number from -1 to 2^64 - 2";
}

static const char *read_stops(Row *row, json_object *value)
{
    bool is_list = json_object_is_type(value, json_type_array);
    size_t count = is_list ? json_object_array_length(value) : 1;
    if (!(row->own_stops = calloc(count + 1, sizeof *row->own_stops)))
        return no_memory;
    row->arguments.stops = (TextList){row->own_stops, count};
    for (size_t i = 0; i < count; i++) {
        json_object *item = is_list ? json_object_array_get_idx(value, i) : value;
        if (!json_object_is_type(item, json_type_string) ||
            strlen(json_object_get_string(item)) != (size_t)json_object_get_string_len(item))
            return "a string with no NUL, or a list of such";
        row->own_stops[i] = json_object_get_string(item);
    }
    return NULL;
}

static const char *read_biases(Row *row, json_object *value)
{
    static const char expected[] = "an object like {\"13\": -2.5}";
    if (!json_object_is_type(value, json_type_object))
        return expected;
    row->own_biases =
        calloc((size_t)json_object_object_length(value) + 1, sizeof *row->own_biases);
    if (!(row->parsed.biases = row->own_biases))
        return no_memory;
    row->arguments.biases = (TextList){0};
    json_object_iter member;
    json_object_object_foreachC(value, member)
    {
        double id;
        if (!parse_number(member.key, NULL, &id) || id != floor(id) || fabs(id) > INT32_MAX ||
            !is_number(member.val))
            return expected;
        row->own_biases[row->arguments.biases.count++] =
            (gander_logit_bias){(int32_t)id, (float)json_object_get_double(member.val)};
    }
    return NULL;
}

static const char *read_flag(bool *flag, const json_object *value)
{
    *flag = json_object_get_boolean(value);
    return json_object_is_type(value, json_type_boolean) ? NULL : "true or false";
}

static const char *read_ignore_eos(Row *row, json_object *value)
{
    return read_flag(&row->arguments.ignore_eos, value);
}

static const char *read_no_bos(Row *row, json_object *value)
{
    return read_flag(&row->arguments.no_bos, value);
}

/* A key with no reader is a number, and has the range of its option. */
static const struct {
    const char *name;
    Reader *read;
    const char *option;
} keys[] = {
    {"prompt", read_text},
    {"tokens", read_tokens},
    {"id", read_id},
    {"seed", read_seed},
    {"stop", read_stops},
    {"logit_bias", read_biases},
    {"ignore_eos", read_ignore_eos},
    {"no_bos", read_no_bos},
    {"max_tokens", .option = "max-tokens"},
    {"temperature", .option = "temperature"},
    {"top_k", .option = "top-k"},
    {"top_p", .option = "top-p"},
    {"min_p", .option = "min-p"},
    {"repetition_penalty", .option = "repetition-penalty"},
    {"presence_penalty", .option = "presence-penalty"},
    {"frequency_penalty", .option = "frequency-penalty"},
    {"penalty_decay", .option = "penalty-decay"},
    {0},
};

static int read_member(const Lines *lines, Row *row, const char *name, json_object *value)
{
    size_t i = 0;
    while (keys[i].name && strcmp(keys[i].name, name) != 0)
        i++;
    if (!keys[i].name)
        return line_failure(lines,
                            "unknown key \"%.64s\"; a line takes prompt or tokens, id, and options "
                            "of run such as max_tokens",
                            name);
    if (!value) /* Tables export null for a cell that a row lacks. */
        return 0;
    Range range;
    const char *expected =
        keys[i].read ? keys[i].read(row, value)
                     : set_number(&run_command, &row->arguments, keys[i].option,
                                  is_number(value) ? json_object_get_double(value) : NAN, &range);
    return expected ? line_failure(lines, "\"%s\" takes %s", name, expected) : 0;
}

/* json-c takes up to 800 bytes for an object and 80 for a number, however short their text, so their counts are limited. No real prompt has that many brackets or commas, so those within strings are counted too. */
static int check_counts(const Lines *lines)
{
    enum { MOST_BRACKETS = 1 << 18, MOST_COMMAS = 1 << 22 };
    size_t n_brackets = 0, n_commas = 0;
    for (const char *c = lines->text.bytes; c < lines->text.bytes + lines->text.length; c++) {
        n_brackets += *c == '{' || *c == '[';
        n_commas += *c == ',';
    }
    if (n_brackets > MOST_BRACKETS || n_commas > MOST_COMMAS)
        return line_failure(lines, "it has more than %d opening brackets or %d commas",
                            MOST_BRACKETS, MOST_COMMAS);
    return 0;
}

static int parse(const Lines *lines, json_object **root)
{
    if (utf8_check(lines->text, lines->name, NULL))
        return line_failure(lines, "it is not UTF-8 text; save the file as UTF-8");
    if (check_counts(lines))
        return EXIT_FAILED;
    json_tokener *tokener = json_tokener_new();
    if (!tokener)
        return out_of_memory();
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
    *root = json_tokener_parse_ex(tokener, lines->text.bytes, (int)lines->text.length + 1);
    enum json_tokener_error code = json_tokener_get_error(tokener);
    size_t end = json_tokener_get_parse_end(tokener);
    json_tokener_free(tokener);
    if (code == json_tokener_success)
        return 0;
    return line_failure(lines, "invalid JSON at byte %zu: %s; each line is one string or object",
                        end + 1, json_tokener_error_desc(code));
}

int row_read(const Lines *lines, Row *row)
{
    int status = parse(lines, &row->root);
    if (status)
        return status;
    if (json_object_is_type(row->root, json_type_string))
        return read_member(lines, row, "prompt", row->root);
    if (!json_object_is_type(row->root, json_type_object))
        return line_failure(lines, "expected a string or an object, but found a JSON %s",
                            json_type_to_name(json_object_get_type(row->root)));
    if (!json_object_object_get(row->root, "prompt") ==
        !json_object_object_get(row->root, "tokens"))
        return line_failure(lines, "give either \"prompt\" or \"tokens\"");
    json_object_iter member;
    json_object_object_foreachC(row->root, member)
    {
        if ((status = read_member(lines, row, member.key, member.val)))
            break;
    }
    return status;
}

void row_free(Row *row)
{
    prompt_free(&row->prompt);
    free(row->own_stops);
    free(row->own_biases);
    json_object_put(row->root);
}
