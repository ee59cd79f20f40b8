/* Strings, whose every byte remembers whether the template or the data supplied it. */
#include "jinja/value.h"

#include "text/unicode.h"

Value string_of_data(Text text)
{
    return STRING((String){text});
}

size_t text_count_characters(Text text)
{
    size_t count = 0;
    for (; text.length; count++)
        text = text_from(text, utf8_first(text).length);
    return count;
}

size_t text_find(Text text, Text part, size_t from)
{
    const char *found = text_search(text_from(text, from), part);
    return found ? (size_t)(found - text.bytes) : SIZE_MAX;
}

bool is_python_space(int32_t code)
{
    return (code >= 0x1c && code <= 0x1f) || (code >= 0 && unicode_is_space(code));
}

static bool is_stripped(Render *r, Text character, Value characters)
{
    if (characters.kind <= KIND_NONE)
        return render_spend(r, 1) && is_python_space(utf8_first(character).code);
    Text set = expect_string(r, characters).text;
    return render_scan(r, set) && text_find(set, character, 0) != SIZE_MAX;
}

String string_strip(Render *r, String string, Value characters, bool left, bool right)
{
    Text text = string.text;
    size_t start = 0, end = text.length;
    for (size_t next; left && start < end; start = next) {
        next = start + utf8_first(text_from(text, start)).length;
        if (!is_stripped(r, text_slice(text, start, next), characters))
            break;
    }
    for (size_t next; right && start < end; end = next) {
        next = end - utf8_last(text_slice(text, start, end)).length;
        if (!is_stripped(r, text_slice(text, next, end), characters))
            break;
    }
    return string_slice(string, start, end);
}

/* Appends `text` and returns the place for its marks, or NULL. Strings that were taken from the
 * writer stay valid, since the arena frees nothing. */
static uint8_t *write_text(Render *r, Writer *w, Text text)
{
    if (text.length > r->limits.output - w->length)
        render_fail(r, "the template makes more than %zu bytes; does it loop without end?",
                    r->limits.output);
    if (!render_scan(r, text) || text.length == 0)
        return NULL;
    size_t length = w->length + text.length;
    if (length > w->capacity) {
        size_t capacity = max_size(length, 2 * w->capacity) + 16;
        char *bytes = render_alloc(r, capacity, 2);
        if (!bytes)
            return NULL;
        if (w->length) {
            memcpy(bytes, w->bytes, w->length);
            memcpy(bytes + capacity, w->own, w->length);
        }
        *w = (Writer){bytes, (uint8_t *)bytes + capacity, w->length, capacity};
    }
    memcpy(w->bytes + w->length, text.bytes, text.length);
    w->length = length;
    return w->own + length - text.length;
}

void write_string(Render *r, Writer *w, String string)
{
    uint8_t *own = write_text(r, w, string.text);
    if (own && string.own) /* New room is zeroed, which marks it as data. */
        memcpy(own, string.own, string.text.length);
}

void write_own(Render *r, Writer *w, const char *text)
{
    uint8_t *own = write_text(r, w, text_of(text));
    if (own)
        memset(own, 1, strlen(text));
}

void write_repeated(Render *r, Writer *w, String string, int64_t times)
{
    for (; times > 0 && string.text.length && !r->status; times--)
        write_string(r, w, string);
}

void write_spaces(Render *r, Writer *w, int64_t count)
{
    write_repeated(r, w, (String){text_of(" ")}, count);
}

String writer_string(const Writer *w)
{
    return (String){{w->length ? w->bytes : "", w->length}, w->own};
}

/* Templates build long texts by adding to one string again and again. That stays linear because
 * the sum goes on in the place of `a`, unless something else has already done so. */
String string_join(Render *r, String a, String b)
{
    Writer *home = a.home;
    if (!home || home->length != a.text.length) {
        if (!(home = render_alloc(r, 1, sizeof *home)))
            return a;
        write_string(r, home, a);
    }
    write_string(r, home, b);
    String sum = writer_string(home);
    sum.home = home;
    return sum;
}
