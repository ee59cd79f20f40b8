/* Letter case, and the classes of characters. */
#include "jinja/builtins.h"
#include "text/unicode.h"

#include <utf8proc.h>

static bool in_categories(int32_t code, utf8proc_category_t first, utf8proc_category_t last)
{
    return code >= 0 && utf8proc_category(code) >= first && utf8proc_category(code) <= last;
}

static bool is_cased(int32_t code)
{
    return in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT);
}

/* Python's title() begins a word after any character without case, and Jinja's after these. */
static bool is_upper_after(int32_t previous, Case wanted)
{
    if (wanted == CASE_TITLE)
        return !is_cased(previous);
    if (wanted == CASE_TITLE_FILTER)
        return is_python_space(previous) ||
               (previous > 0 && previous < 0x80 && strchr("-({[<", previous));
    return wanted == CASE_UPPER;
}

String string_in_case(Render *r, String string, Case wanted)
{
    enum { SHARP_S = 0xdf };
    static const uint8_t all_own[LONGEST_CHARACTER] = {1, 1, 1, 1};
    Writer w = {0};
    bool upper = wanted != CASE_LOWER;
    for (size_t at = 0; at < string.text.length && !r->status;) {
        Character c = utf8_first(text_from(string.text, at));
        uint8_t bytes[LONGEST_CHARACTER];
        Text changed = text_slice(string.text, at, at + c.length);
        if (upper && c.code == SHARP_S) {
            changed = text_of("SS");
        } else if (c.code >= 0) {
            int32_t code = upper ? utf8proc_toupper(c.code) : utf8proc_tolower(c.code);
            changed = (Text){(const char *)bytes, (size_t)utf8proc_encode_char(code, bytes)};
        }
        write_string(r, &w, (String){changed, string.own && string.own[at] ? all_own : NULL});
        upper = is_upper_after(c.code, wanted);
        at += c.length;
    }
    return writer_string(&w);
}

bool text_has_case(Text text, Case wanted)
{
    utf8proc_category_t category =
        wanted == CASE_LOWER ? UTF8PROC_CATEGORY_LL : UTF8PROC_CATEGORY_LU;
    bool any = false;
    for (; text.length; text = text_from(text, utf8_first(text).length)) {
        int32_t code = utf8_first(text).code;
        if (is_cased(code) && utf8proc_category(code) != category)
            return false;
        any |= is_cased(code);
    }
    return any;
}

static Value change_case(Render *r, const Call *call)
{
    return STRING(string_in_case(r, call->self.string, (Case)call->variant));
}

static Value has_case(Render *r, const Call *call)
{
    (void)r;
    return BOOLEAN(text_has_case(call->self.string.text, (Case)call->variant));
}

enum { LETTERS = 1, DIGITS = 2, NUMERALS = 4, SPACES = 8 };

static int class_of(int32_t code)
{
    if (in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO))
        return LETTERS;
    if (in_categories(code, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO))
        return utf8proc_category(code) == UTF8PROC_CATEGORY_ND ? DIGITS : NUMERALS;
    return is_python_space(code) ? SPACES : 0;
}

static Value is_all(Render *r, const Call *call)
{
    Text text = call->self.string.text;
    while (text.length && render_spend(r, 1) && class_of(utf8_first(text).code) & call->variant)
        text = text_from(text, utf8_first(text).length);
    return BOOLEAN(call->self.string.text.length && !text.length);
}

const Builtin jinja_case_methods[] = {
    {"lower", change_case, "", CASE_LOWER},
    {"upper", change_case, "", CASE_UPPER},
    {"capitalize", change_case, "", CASE_CAPITAL},
    {"title", change_case, "", CASE_TITLE},
    {"islower", has_case, "", CASE_LOWER},
    {"isupper", has_case, "", CASE_UPPER},
    {"isalpha", is_all, "", LETTERS},
    {"isdigit", is_all, "", DIGITS},
    {"isdecimal", is_all, "", DIGITS},
    {"isnumeric", is_all, "", DIGITS | NUMERALS},
    {"isalnum", is_all, "", LETTERS | DIGITS | NUMERALS},
    {"isspace", is_all, "", SPACES},
    {0},
};
