/* Python's methods of strings. */
#include "jinja/builtins.h"
#include "text/unicode.h"

#include <utf8proc.h>

/* ---- Letter case, and classes of characters ---- */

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

/* ---- Searching, cutting and joining ---- */

enum { LEFT = 1, RIGHT = 2, MUST_FIND = 4 };

/* The first place of `part` from the LEFT or the RIGHT, or SIZE_MAX. */
static size_t find_from(Render *r, Text text, Text part, int side)
{
    if (side & LEFT)
        return text_find(text, part, 0);
    for (size_t end = text.length + 1; end-- > part.length && render_scan(r, part);)
        if (text_starts_with(text_from(text, end - part.length), part))
            return end - part.length;
    return SIZE_MAX;
}

static Value strip(Render *r, const Call *call)
{
    return STRING(string_strip(r, call->self.string, call->at[0], call->variant & LEFT,
                               call->variant & RIGHT));
}

/* The part of the string between the `start` and `end` arguments. */
static Text searched(Render *r, const Call *call)
{
    if (!call->given[1] && !call->given[2])
        return call->self.string.text;
    Value start = call->given[1] ? call->at[1] : NONE, end = call->given[2] ? call->at[2] : NONE;
    return expect_string(r, value_slice(r, call->self, start, end, NONE)).text;
}

static bool has_at_side(Text text, Text part, int side)
{
    return part.length <= text.length &&
           text_starts_with(text_from(text, side == LEFT ? 0 : text.length - part.length), part);
}

static Value has_affix(Render *r, const Call *call)
{
    Text text = searched(r, call);
    if (call->at[0].flavour != FLAVOUR_TUPLE)
        return BOOLEAN(has_at_side(text, expect_string(r, call->at[0]).text, call->variant));
    FOR_ITEMS (r, affix, call->at[0].list)
        if (render_scan(r, text) && has_at_side(text, expect_string(r, *affix).text, call->variant))
            return BOOLEAN(true);
    return BOOLEAN(false);
}

static Value remove_affix(Render *r, const Call *call)
{
    String string = call->self.string;
    Text affix = expect_string(r, call->at[0]).text;
    if (!has_at_side(string.text, affix, call->variant))
        return call->self;
    size_t start = call->variant == LEFT ? affix.length : 0;
    return STRING(string_slice(string, start, start + string.text.length - affix.length));
}

static Value find(Render *r, const Call *call)
{
    Text whole = call->self.string.text, text = searched(r, call);
    Text part = expect_string(r, call->at[0]).text;
    size_t at = r->status ? SIZE_MAX : find_from(r, text, part, call->variant);
    if (at != SIZE_MAX)
        return INTEGER(
            text_count_characters(text_slice(whole, 0, (size_t)(text.bytes - whole.bytes) + at)));
    if (call->variant & MUST_FIND)
        return render_fail(r, "the string does not hold \"%.*s\"", TEXT_SHOWN(part));
    return INTEGER(-1);
}

static Value count(Render *r, const Call *call)
{
    Text text = searched(r, call), part = expect_string(r, call->at[0]).text;
    if (part.length == 0)
        return INTEGER(text_count_characters(text) + 1);
    size_t n = 0;
    for (size_t at = 0; (at = text_find(text, part, at)) != SIZE_MAX; at += part.length)
        n++;
    return INTEGER(n);
}

typedef struct Cut {
    String piece, separator, rest;
} Cut;

static size_t find_space(Text text, int side, size_t *length)
{
    for (size_t done = 0; done < text.length; done += *length) {
        Character c = side == LEFT ? utf8_first(text_from(text, done))
                                   : utf8_last(text_slice(text, 0, text.length - done));
        *length = c.length;
        if (is_python_space(c.code))
            return side == LEFT ? done : text.length - done - c.length;
    }
    return SIZE_MAX;
}

/* Cuts a piece off one side, at `separator` or, if that is none, at white space. */
static bool cut_piece(Render *r, String string, Value separator, int side, Cut *out)
{
    size_t at, length = 0;
    if (separator.kind <= KIND_NONE) {
        at = find_space(string.text, side, &length);
    } else {
        Text part = expect_string(r, separator).text;
        if ((length = part.length) == 0)
            render_fail(r, "cannot split at an empty separator");
        at = find_from(r, string.text, part, side);
    }
    if (at == SIZE_MAX || r->status)
        return false;
    String left = string_slice(string, 0, at);
    String right = string_slice(string, at + length, string.text.length);
    *out = (Cut){side == LEFT ? left : right, string_slice(string, at, at + length),
                 side == LEFT ? right : left};
    return true;
}

static Value split(Render *r, const Call *call)
{
    int side = call->variant;
    bool at_spaces = call->at[0].kind <= KIND_NONE;
    int64_t most = integer_argument(r, call, 1, -1);
    List pieces = {0};
    Cut cut = {.rest = call->self.string};
    for (;;) {
        if (at_spaces)
            cut.rest = string_strip(r, cut.rest, NONE, side == LEFT, side == RIGHT);
        if ((int64_t)pieces.count == most || !cut_piece(r, cut.rest, call->at[0], side, &cut))
            break;
        list_append(r, &pieces, STRING(cut.piece));
    }
    if (!at_spaces || cut.rest.text.length)
        list_append(r, &pieces, STRING(cut.rest));
    return LIST(side == LEFT ? pieces : list_reversed(r, pieces), FLAVOUR_PLAIN);
}

static Value partition(Render *r, const Call *call)
{
    Cut cut = {call->self.string, {text_of("")}, {text_of("")}};
    cut_piece(r, cut.piece, STRING(expect_string(r, call->at[0])), call->variant, &cut);
    List parts = value_pair(r, STRING(cut.piece), STRING(cut.separator)).list;
    list_append(r, &parts, STRING(cut.rest));
    return LIST(call->variant == LEFT ? parts : list_reversed(r, parts), FLAVOUR_TUPLE);
}

static bool is_line_break(int32_t code)
{
    return (code >= '\n' && code <= '\r') || (code >= 0x1c && code <= 0x1e) || code == 0x85 ||
           code == 0x2028 || code == 0x2029;
}

List string_lines(Render *r, String string, bool keep_ends)
{
    List lines = {0};
    size_t start = 0;
    for (size_t at = 0, next; at < string.text.length && !r->status; at = next) {
        Text rest = text_from(string.text, at);
        next = at + (text_starts_with(rest, text_of("\r\n")) ? 2 : utf8_first(rest).length);
        if (is_line_break(utf8_first(rest).code)) {
            list_append(r, &lines, STRING(string_slice(string, start, keep_ends ? next : at)));
            start = next;
        }
    }
    if (start < string.text.length)
        list_append(r, &lines, STRING(string_slice(string, start, string.text.length)));
    return lines;
}

static Value split_lines(Render *r, const Call *call)
{
    return LIST(string_lines(r, call->self.string, value_is_true(call->at[0])), FLAVOUR_PLAIN);
}

String string_replace(Render *r, String string, String old, String with, int64_t most)
{
    Writer w = {0};
    size_t done = 0, from = 0, length = string.text.length;
    for (int64_t n = 0; n != most && from <= length && !r->status; n++) {
        size_t at = text_find(string.text, old.text, from);
        if (at == SIZE_MAX)
            break;
        write_string(r, &w, string_slice(string, done, at));
        write_string(r, &w, with);
        from = done = at + old.text.length;
        if (old.text.length == 0) /* It is found before every character, and at the end. */
            from += at < length ? utf8_first(text_from(string.text, at)).length : 1;
    }
    write_string(r, &w, string_slice(string, done, length));
    return writer_string(&w);
}

static Value replace(Render *r, const Call *call)
{
    return STRING(string_replace(r, call->self.string, expect_string(r, call->at[0]),
                                 expect_string(r, call->at[1]), integer_argument(r, call, 2, -1)));
}

static Value join(Render *r, const Call *call)
{
    List items = expect_iterable(r, call->at[0]);
    Writer w = {0};
    FOR_ITEMS (r, item, items) {
        write_repeated(r, &w, call->self.string, item != items.items);
        write_string(r, &w, expect_string(r, *item));
    }
    return STRING(writer_string(&w));
}

/* The variant names the sides that are filled. */
static Value pad(Render *r, const Call *call)
{
    int64_t width = expect_integer(r, call->at[0]);
    int64_t length = (int64_t)text_count_characters(call->self.string.text);
    int64_t room = width > length ? width - length : 0;
    int64_t before = call->variant == LEFT    ? room
                     : call->variant == RIGHT ? 0
                                              : room / 2 + (room & width & 1);
    String fill = call->given[1] ? expect_string(r, call->at[1]) : (String){text_of(" ")};
    Writer w = {0};
    write_repeated(r, &w, fill, before);
    write_string(r, &w, call->self.string);
    write_repeated(r, &w, fill, room - before);
    return STRING(writer_string(&w));
}

static Value fill_with_zeros(Render *r, const Call *call)
{
    String string = call->self.string;
    int64_t width = expect_integer(r, call->at[0]);
    size_t sign = string.text.length && (*string.text.bytes == '-' || *string.text.bytes == '+');
    Writer w = {0};
    write_string(r, &w, string_slice(string, 0, sign));
    for (int64_t n = (int64_t)text_count_characters(string.text); n < width && !r->status; n++)
        write_own(r, &w, "0");
    write_string(r, &w, string_slice(string, sign, string.text.length));
    return STRING(writer_string(&w));
}

const Builtin jinja_string_methods[] = {
    {"strip", strip, "chars", LEFT | RIGHT},
    {"lstrip", strip, "chars", LEFT},
    {"rstrip", strip, "chars", RIGHT},
    {"startswith", has_affix, "prefix start end", LEFT},
    {"endswith", has_affix, "suffix start end", RIGHT},
    {"removeprefix", remove_affix, "prefix", LEFT},
    {"removesuffix", remove_affix, "suffix", RIGHT},
    {"find", find, "sub start end", LEFT},
    {"rfind", find, "sub start end", RIGHT},
    {"index", find, "sub start end", LEFT | MUST_FIND},
    {"rindex", find, "sub start end", RIGHT | MUST_FIND},
    {"count", count, "sub start end"},
    {"split", split, "sep maxsplit", LEFT},
    {"rsplit", split, "sep maxsplit", RIGHT},
    {"partition", partition, "sep", LEFT},
    {"rpartition", partition, "sep", RIGHT},
    {"splitlines", split_lines, "keepends"},
    {"replace", replace, "old new count"},
    {"join", join, "iterable"},
    {"format", format_with_braces, "*"},
    {"rjust", pad, "width fillchar", LEFT},
    {"ljust", pad, "width fillchar", RIGHT},
    {"center", pad, "width fillchar", LEFT | RIGHT},
    {"zfill", fill_with_zeros, "width"},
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
