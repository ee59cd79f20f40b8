/* PCRE2 has the tables, but does not export them. So it is run over a text of all characters. */
#include "grammar/unicode_property.h"

#include "text/unicode.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdio.h>

enum {
    LONGEST_NAME = 64,
    LAST_ASSIGNED = 0x33fff, /* Beyond it are only tags, selectors and private use. */
    STEPS_OF_SCAN = 1 << 16,
};

/* PCRE2 knows the general categories only by their short names. */
static Text short_name(Text name)
{
    static const char *const prefixes[] = {"General_Category=", "gc="};
    static const char *const names[][2] = {
        {"Letter", "L"},
        {"Uppercase_Letter", "Lu"},
        {"Lowercase_Letter", "Ll"},
        {"Mark", "M"},
        {"Number", "N"},
        {"Decimal_Number", "Nd"},
        {"Symbol", "S"},
        {"Currency_Symbol", "Sc"},
        {"Punctuation", "P"},
        {"Control", "Cc"},
        {"Separator", "Z"},
        {"Space_Separator", "Zs"},
    };
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (text_starts_with(name, text_of(prefixes[i])))
            name = text_from(name, strlen(prefixes[i]));
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (text_is(name, names[i][0]))
            return text_of(names[i][1]);
    return name;
}

/* A pattern for a run of the wanted characters. Alone, the name of a script would also match the
 * characters that it shares with others, which other validators leave out. */
static pcre2_code *compile_run(Text name, bool is_negated, bool is_generous)
{
    pcre2_code *code = NULL;
    for (int as_script = 1; as_script >= 0 && !code; as_script--) {
        char pattern[LONGEST_NAME + 32];
        /* Without `is_generous` the class is negated, and so must name the opposite property. */
        snprintf(pattern, sizeof pattern, "[%s\\%c{%s%.*s}\\p{Cn}]++", is_generous ? "" : "^",
                 is_negated == is_generous ? 'P' : 'p', as_script ? "sc:" : "", SPAN(name));
        int error;
        PCRE2_SIZE offset;
        code = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_UTF, &error, &offset,
                             NULL);
    }
    return code;
}

static void add_runs(GrammarBuilder *b, const pcre2_code *code, RangeList *ranges)
{
    TextBuffer all = {0};
    for (int32_t c = 0; c <= LAST_ASSIGNED; c = c == 0xd7ff ? 0xe000 : c + 1)
        utf8_append(&all, c);
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    int result = match && !all.failed ? 0 : PCRE2_ERROR_NOMEMORY;
    for (size_t at = 0; result >= 0;) {
        result = pcre2_match(code, (PCRE2_SPTR)all.bytes, all.length, at, PCRE2_NO_UTF_CHECK, match,
                             NULL);
        if (result < 0)
            break;
        const PCRE2_SIZE *ends = pcre2_get_ovector_pointer(match);
        Text run = text_slice(text_buffer_view(&all), ends[0], ends[1]);
        range_list_add(b, ranges, utf8_first(run).code, utf8_last(run).code);
        at = ends[1];
    }
    if (result != PCRE2_ERROR_NOMATCH)
        grammar_fail_memory(b);
    pcre2_match_data_free(match);
    free(all.bytes);
}

bool unicode_property_add(GrammarBuilder *b, Text name, bool is_negated, bool is_generous,
                          RangeList *ranges)
{
    name = short_name(name);
    if (name.length > LONGEST_NAME || !grammar_spend(b, STEPS_OF_SCAN))
        return false;
    pcre2_code *code = compile_run(name, is_negated, is_generous);
    if (!code)
        return false;
    add_runs(b, code, ranges);
    if (is_generous)
        range_list_add(b, ranges, LAST_ASSIGNED + 1, LAST_CHARACTER);
    pcre2_code_free(code);
    return true;
}
