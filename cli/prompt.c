/* The prompt, from -p, -f or --tokens; and the schema of its reply. */
#include "cli.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static int read_stream(FILE *stream, const char *path, Prompt *prompt)
{
    /* The extra byte shows if there is more. */
    for (size_t capacity = 4096 + 1;; capacity = 2 * capacity - 1) {
        char *text = realloc(prompt->text, capacity);
        if (!text)
            return out_of_memory();
        prompt->text = text;
        prompt->length += fread(text + prompt->length, 1, capacity - prompt->length, stream);
        if (ferror(stream))
            return failure("cannot read %s: %s", path, strerror(errno));
        if (prompt->length < capacity)
            return 0;
        if (prompt->length > LONGEST_INPUT)
            return failure("%s is longer than %d MiB; give a part of it", path,
                           LONGEST_INPUT >> 20);
    }
}

const char *input_name(const char *path)
{
    return strcmp(path, "-") == 0 ? "standard input" : path;
}

static int read_file(const char *path, Prompt *prompt)
{
    if (strcmp(path, "-") == 0)
        return read_stream(stdin, input_name(path), prompt);
    FILE *stream = fopen(path, "rb");
    if (!stream)
        return errno == ENOMEM
                   ? out_of_memory()
                   : failure("cannot open %s: %s; check the path", path, strerror(errno));
    int status = read_stream(stream, path, prompt);
    fclose(stream);
    return status;
}

/* Also takes the JSON list that `gander tokenize` prints. */
static int read_ids(const Arguments *arguments, Prompt *prompt)
{
    static const char separators[] = ", []\t\r\n";
    const char *at = arguments->tokens;
    prompt->tokens = calloc(strlen(at) / 2 + 1, sizeof *prompt->tokens);
    if (!prompt->tokens)
        return out_of_memory();
    for (at += strspn(at, separators); *at; at += strspn(at, separators)) {
        char *end;
        long long id = strtoll(at, &end, 10);
        int length = (int)strcspn(at, separators);
        if (end != at + length)
            return usage_error(arguments->command, "--tokens takes ids like 1,2,3, not \"%.*s\"",
                               length, at);
        if (id < INT32_MIN || id > INT32_MAX)
            return failure("token id %.*s is out of range for any model", length, at);
        prompt->tokens[prompt->n_tokens++] = (int32_t)id;
        at = end;
    }
    return prompt->n_tokens ? 0 : usage_error(arguments->command, "--tokens needs at least one id");
}

int prompt_read_bytes(const Arguments *arguments, Prompt *prompt)
{
    *prompt = (Prompt){0};
    int sources = !!arguments->prompt + !!arguments->file + !!arguments->tokens;
    if (sources == 0 && arguments->load_state)
        return 0;
    if (sources != 1)
        return usage_error(arguments->command, "give %s text, as with -p TEXT or -f FILE",
                           sources ? "only one" : "a");
    if (arguments->tokens)
        return read_ids(arguments, prompt);
    if (arguments->file)
        return read_file(arguments->file, prompt);
    prompt->text = strdup(arguments->prompt);
    prompt->length = strlen(arguments->prompt);
    return prompt->text ? 0 : out_of_memory();
}

int check_prompt_text(Text text, const char *name)
{
    gander_error err;
    size_t valid = utf8_valid_length(text);
    if (valid == text.length || !utf8_check(text, name, &err))
        return 0;
    /* A stray byte, as where a corpus was cut, does little harm. But a file that begins with one
     * and has NULs too is no text at all. */
    if (valid == 0 && memchr(text.bytes, '\0', text.length))
        return report(&err);
    warning("%s", err.message);
    return 0;
}

int prompt_read(const Arguments *arguments, Prompt *prompt)
{
    int status = prompt_read_bytes(arguments, prompt);
    if (status || !arguments->file)
        return status;
    Text text = utf8_skip_mark((Text){prompt->text, prompt->length});
    memmove(prompt->text, text.bytes, prompt->length = text.length);
    return check_prompt_text((Text){prompt->text, prompt->length}, input_name(arguments->file));
}

unsigned encode_flags(const Arguments *arguments, const gander_state *state)
{
    bool continues = state && gander_state_position(state) > 0;
    return arguments->no_bos || continues ? GANDER_ENCODE_NO_BOS : 0;
}

int prompt_encode(const Arguments *arguments, const gander_tokenizer *tokenizer,
                  const gander_state *state, Prompt *prompt)
{
    gander_error err;
    if (gander_encode(tokenizer, prompt->text, prompt->length, encode_flags(arguments, state),
                      &prompt->tokens, &prompt->n_tokens, &err))
        return report(&err);
    return 0;
}

int read_schema(const Arguments *arguments, Prompt *file, gander_grammar **out)
{
    *out = NULL;
    if (!arguments->json_schema)
        return 0;
    if (arguments->stops.count || arguments->ignore_eos)
        return usage_error(arguments->command,
                           "--json-schema decides where the text ends; leave out --%s",
                           arguments->ignore_eos ? "ignore-eos" : "stop");
    gander_error err;
    int status = read_file(arguments->json_schema, file);
    if (!status && gander_grammar_from_schema(file->text, file->length, out, &err))
        status = failure("%s: %s", arguments->json_schema, err.message);
    return status;
}

int read_grammar(const Arguments *arguments, gander_grammar **out)
{
    Prompt file = {0};
    int status = read_schema(arguments, &file, out);
    prompt_free(&file);
    return status;
}

void prompt_free(Prompt *prompt)
{
    if (prompt->text)
        gander_free(prompt->tokens);
    else
        free(prompt->tokens);
    free(prompt->text);
}
