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

int read_file(const Arguments *a, const char *path, Prompt *out)
{
    bool is_stdin = strcmp(path, "-") == 0;
    FILE *stream = is_stdin ? stdin : fopen(path, "rb");
    if (!stream)
        return errno == ENOMEM
                   ? out_of_memory()
                   : failure("cannot open %s: %s; check the path", path, strerror(errno));
    Prompt read = {0};
    int status = read_stream(stream, input_name(path), &read);
    *out = (Prompt){status ? NULL : arena_string(a->arena, read.text, read.length), read.length};
    free(read.text);
    if (!is_stdin)
        fclose(stream);
    return status || out->text ? status : out_of_memory();
}

/* Also takes the JSON list that `gander tokenize` prints. */
static int read_ids(const Arguments *arguments, Prompt *prompt)
{
    static const char separators[] = ", []\t\r\n";
    const char *at = arguments->tokens;
    prompt->tokens = arena_alloc(arguments->arena, strlen(at) / 2 + 1, sizeof *prompt->tokens);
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
        return read_file(arguments, arguments->file, prompt);
    prompt->length = strlen(arguments->prompt);
    prompt->text = arena_string(arguments->arena, arguments->prompt, prompt->length);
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

int prompt_read(const Arguments *a, Prompt *prompt)
{
    CHECK(prompt_read_bytes(a, prompt));
    if (!a->file)
        return 0;
    Text text = utf8_skip_mark((Text){prompt->text, prompt->length});
    *prompt = (Prompt){prompt->text + (prompt->length - text.length), text.length};
    return check_prompt_text(text, input_name(a->file));
}

gander_status prompt_encode(const Arguments *a, const gander_tokenizer *tokenizer,
                            const gander_state *state, Prompt *prompt, gander_error *err)
{
    bool omits_bos = a->no_bos || (state && gander_state_position(state) > 0);
    int32_t *tokens;
    TRY(gander_encode(tokenizer, prompt->text, prompt->length, omits_bos ? GANDER_ENCODE_NO_BOS : 0,
                      &tokens, &prompt->n_tokens, err));
    if ((prompt->tokens = arena_alloc(a->arena, prompt->n_tokens, sizeof *tokens)))
        memcpy(prompt->tokens, tokens, prompt->n_tokens * sizeof *tokens);
    gander_free(tokens);
    return prompt->tokens ? GANDER_OK : FAIL_MEMORY(err);
}

int read_schema(const Arguments *arguments, Prompt *file, gander_grammar **out)
{
    const struct {
        const char *option, *value;
        gander_status (*compile)(const char *, size_t, gander_grammar **, gander_error *);
    } kinds[] =
        {
            {"--json-schema", arguments->json_schema, gander_grammar_from_schema},
            {"--grammar", arguments->grammar, gander_grammar_from_gbnf},
            {"--regex", arguments->regex, gander_grammar_from_regex},
        },
      *given = NULL;
    *out = NULL;
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (kinds[i].value && given)
            return usage_error(arguments->command, "give only one of %s and %s", given->option,
                               kinds[i].option);
        if (kinds[i].value)
            given = &kinds[i];
    }
    if (!given)
        return 0;
    if (arguments->stops.count || arguments->ignore_eos)
        return usage_error(arguments->command, "%s decides where the text ends; leave out --%s",
                           given->option, arguments->ignore_eos ? "ignore-eos" : "stop");
    if (arguments->regex) {
        size_t length = strlen(given->value);
        *file = (Prompt){arena_string(arguments->arena, given->value, length), length};
        if (!file->text)
            return out_of_memory();
    } else {
        CHECK(read_file(arguments, given->value, file));
    }
    gander_error err;
    if (given->compile(file->text, file->length, out, &err))
        return failure("%s: %s", arguments->regex ? given->option : given->value, err.message);
    return 0;
}
