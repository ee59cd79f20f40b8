#include "base/machine.h"
#include "jinja/interpret.h"

struct Jinja {
    Arena arena;
    const Node *body;
};

/* Numbers and dates must not follow the locale of the program that embeds the library. */
static void *enter_c_locale(Render *r)
{
    void *previous = locale_enter_c();
    if (!previous)
        r->status = FAIL_MEMORY(r->err);
    return previous;
}

/* Every line break becomes \n, and one that ends the template is dropped. */
static Text copy_source(Render *r, Text source)
{
    char *copy = render_alloc(r, source.length + 1, 1);
    size_t length = 0;
    if (!copy)
        return text_of("");
    for (size_t at = 0; at < source.length; at++)
        if (!text_starts_with(text_from(source, at), text_of("\r\n")))
            copy[length++] = (char)(source.bytes[at] == '\r' ? '\n' : source.bytes[at]);
    return (Text){copy, length - (length && copy[length - 1] == '\n')};
}

gander_status jinja_parse(Text source, Jinja **out, gander_error *err)
{
    enum { LONGEST_SOURCE = 1 << 20, DEEPEST_SOURCE = 200 };
    *out = NULL;
    if (source.length > LONGEST_SOURCE)
        return FAIL(err, GANDER_ERROR_FORMAT, "%zu bytes is too long for a chat template",
                    source.length);
    Render r = {.limits = {SIZE_MAX, DEEPEST_SOURCE, LONGEST_SOURCE}, .err = err};
    void *locale = enter_c_locale(&r);
    Jinja *jinja = render_alloc(&r, 1, sizeof *jinja);
    Lexeme *lexemes = jinja_lex(&r, copy_source(&r, source));
    Parser parser = {&r, lexemes};
    const Node *body = lexemes ? parse_template(&parser) : NULL;
    free(lexemes);
    locale_leave_c(locale);
    if (r.status == GANDER_OK) {
        *jinja = (Jinja){r.arena, body};
        *out = jinja;
        return GANDER_OK;
    }
    arena_free(&r.arena);
    if (r.status == GANDER_ERROR_MEMORY)
        return r.status;
    if (err)
        err->status = GANDER_ERROR_FORMAT;
    return GANDER_ERROR_FORMAT;
}

void jinja_free(Jinja *jinja)
{
    if (jinja) {
        Arena arena = jinja->arena; /* It holds `jinja` itself. */
        arena_free(&arena);
    }
}

static Scope scope_of(Value variables, Scope *outer)
{
    return (Scope){variables.kind == KIND_DICT ? variables.dict : (Dict){0}, outer};
}

gander_status jinja_render(const Jinja *jinja, const JinjaInput *input, Rendering *out,
                           gander_error *err)
{
    Render r = {.limits = input->limits, .now = input->now, .err = err};
    void *locale = enter_c_locale(&r);
    Scope settings = scope_of(value_from_json(&r, input->settings, NULL, true), NULL);
    Scope data = scope_of(value_from_json(&r, input->data, input->own_words, false), &settings);
    String result = jinja_capture(&r, &data, jinja->body).string;
    locale_leave_c(locale);
    if (r.status == GANDER_OK && result.text.length) {
        text_buffer_append(&out->text, result.text);
        text_buffer_append(&out->own, (Text){(const char *)result.own, result.text.length});
    }
    arena_free(&r.arena);
    TRY(r.status);
    TRY(text_buffer_status(&out->text, err));
    return text_buffer_status(&out->own, err);
}

void rendering_free(Rendering *rendering)
{
    free(rendering->text.bytes);
    free(rendering->own.bytes);
    *rendering = (Rendering){0};
}
