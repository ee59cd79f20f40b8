#include "grammar/json_syntax.h"

#include "grammar/regex.h"
#include "text/unicode.h"

#include <float.h>
#include <math.h>
#include <stdio.h>

enum { MAX_AVOIDED_NAME = 512 };

long double number_value(json_object *number)
{
    if (json_object_is_type(number, json_type_double))
        return json_object_get_double(number);
    int64_t value = json_object_get_int64(number);
    return value < 0 ? (long double)value : (long double)json_object_get_uint64(number);
}

static bool is_gemma(const GrammarBuilder *b)
{
    return b->notation == NOTATION_GEMMA;
}

static bool is_keywords(const GrammarBuilder *b)
{
    return b->notation == NOTATION_KEYWORDS;
}

static bool has_bare_keys(const GrammarBuilder *b)
{
    return is_gemma(b) || is_keywords(b);
}

Spelling string_spelling(const GrammarBuilder *b)
{
    return is_gemma(b) ? SPELL_RAW : SPELL_JSON;
}

Spelling key_spelling(const GrammarBuilder *b)
{
    return has_bare_keys(b) ? SPELL_BARE : SPELL_JSON;
}

NodeId grammar_quote(GrammarBuilder *b, NodeId next)
{
    return is_gemma(b) ? grammar_markup(b, GEMMA_QUOTE, next) : grammar_text(b, "\"", next);
}

NodeId grammar_word(GrammarBuilder *b, const char *word, NodeId next)
{
    const char *python = *word == 't' ? "True" : *word == 'f' ? "False" : "None";
    return grammar_either(b, grammar_text(b, word, next),
                          b->notation == NOTATION_PYTHON ? grammar_text(b, python, next) : NEVER);
}

/* A bare key has no quote, so it starts at the brace or comma before it. */
static uint8_t before_key(const GrammarBuilder *b)
{
    return has_bare_keys(b) ? MARK_KEY_START : 0;
}

NodeId grammar_gap(GrammarBuilder *b, NodeId next)
{
    if (has_bare_keys(b))
        return next;
    if (!b->gap) {
        size_t first = b->grammar.n_nodes;
        b->gap = grammar_regex(b, "^( |\n( {0,64}|\t{1,16}))$", DONE);
        for (size_t id = first; id < b->grammar.n_nodes; id++)
            b->grammar.nodes[id].marks = MARK_GAP;
    }
    return grammar_repeat(b, b->gap, (Count){0, 1}, next);
}

NodeId grammar_open_object(GrammarBuilder *b, NodeId next)
{
    return grammar_marked(b, text_of(is_keywords(b) ? "(" : "{"), MARK_OPEN | before_key(b),
                          grammar_gap(b, next));
}

NodeId grammar_close_object(GrammarBuilder *b, NodeId next)
{
    return grammar_gap(b, grammar_marked(b, text_of(is_keywords(b) ? ")" : "}"), MARK_CLOSE, next));
}

NodeId grammar_comma(GrammarBuilder *b, NodeId next)
{
    return grammar_marked(b, text_of(is_keywords(b) ? ", " : ","), before_key(b),
                          grammar_gap(b, next));
}

#define HEX "[0-9a-fA-F]"

static NodeId any_json_character(GrammarBuilder *b)
{
    if (!b->json_character) { /* A surrogate comes only in a pair. */
        NodeId escape = grammar_regex(b,
                                      "^\\\\([/bf]|u([0-9a-cefA-CEF]" HEX "|[dD][0-7]|"
                                      "[dD][89abAB]" HEX HEX "\\\\u[dD][c-fC-F])" HEX HEX ")$",
                                      DONE);
        b->json_character =
            grammar_either(b, escape, grammar_character(b, ANY_CHARACTER, SPELL_JSON, DONE));
    }
    return b->json_character;
}

NodeId grammar_characters(GrammarBuilder *b, Count length, Spelling spelling, NodeId next)
{
    NodeId one = spelling == SPELL_JSON ? any_json_character(b)
                                        : grammar_character(b, ANY_CHARACTER, spelling, DONE);
    return grammar_repeat(b, one, length, next);
}

static NodeId grammar_string(GrammarBuilder *b, Text text, NodeId next)
{
    NodeId usual =
        grammar_quote(b, grammar_spelled(b, text, string_spelling(b), grammar_quote(b, next)));
    if (b->notation != NOTATION_PYTHON)
        return usual;
    NodeId contents = grammar_spelled(b, text, SPELL_PYTHON, grammar_text(b, "'", next));
    return grammar_either(b, usual, grammar_text(b, "'", contents));
}

NodeId grammar_start_key(GrammarBuilder *b, NodeId next)
{
    return has_bare_keys(b) ? next : grammar_marked(b, text_of("\""), MARK_KEY_START, next);
}

NodeId grammar_end_key(GrammarBuilder *b, NodeId next)
{
    if (has_bare_keys(b))
        return grammar_marked(b, text_of(is_keywords(b) ? "=" : ":"), MARK_KEY_END, next);
    NodeId space = grammar_marked(b, text_of(" "), MARK_GAP, next);
    NodeId colon = grammar_text(b, ":", grammar_either(b, next, space));
    return grammar_marked(b, text_of("\""), MARK_KEY_END, colon);
}

/* Whether a name is read back as it is from a key without quotes. */
static bool may_be_bare(Text name)
{
    for (size_t i = 0; i < name.length; i++)
        if ((uint8_t)name.bytes[i] < ' ' || strchr(NOT_IN_BARE_KEY, name.bytes[i]))
            return false;
    return !name.length || (name.bytes[0] != ' ' && name.bytes[name.length - 1] != ' ');
}

NodeId grammar_key(GrammarBuilder *b, Text name, NodeId next)
{
    NodeId end = grammar_end_key(b, next);
    if (is_keywords(b))
        return grammar_spelled(b, name, SPELL_BARE, end);
    if (is_gemma(b) && !may_be_bare(name))
        return grammar_string(b, name, end);
    return grammar_start_key(b, grammar_spelled(b, name, string_spelling(b), end));
}

/* The rest of a key that so far has the first `at` bytes of all these sorted names. It ends at
 * `end`, or goes on at `unbound` once it has left them all. */
static NodeId avoid(GrammarBuilder *b, const Text *names, size_t n_names, size_t at, NodeId end,
                    NodeId unbound)
{
    CharacterSet others = {mem_alloc(n_names, sizeof(CodeRange)), .is_negated = true};
    if (!others.ranges)
        return grammar_fail_memory(b);
    bool is_name = n_names && names[0].length == at;
    NodeId any = is_name ? NEVER : end;
    for (size_t first = is_name, last; first < n_names && !b->status; first = last) {
        Character c = utf8_first(text_from(names[first], at));
        Text prefix = text_slice(names[first], 0, at + c.length);
        for (last = first; last < n_names && text_starts_with(names[last], prefix);)
            last++;
        others.ranges[others.count++] = (CodeRange){c.code, c.code};
        if (at < MAX_AVOIDED_NAME) {
            NodeId rest = avoid(b, names + first, last - first, prefix.length, end, unbound);
            any = grammar_either(b, any,
                                 grammar_spelled(b, text_from(prefix, at), key_spelling(b), rest));
        }
    }
    any = grammar_either(b, any, grammar_character(b, others, key_spelling(b), unbound));
    free(others.ranges);
    return any;
}

static int by_bytes(const void *a, const void *b)
{
    return text_compare(*(const Text *)a, *(const Text *)b);
}

/* Such a key has one spelling, so keys whose bytes differ are different. */
NodeId grammar_other_key(GrammarBuilder *b, Text *names, size_t n_names, NodeId next)
{
    if (n_names)
        qsort(names, n_names, sizeof *names, by_bytes);
    NodeId end = grammar_end_key(b, next),
           one = grammar_character(b, ANY_CHARACTER, key_spelling(b), DONE);
    return grammar_start_key(
        b, avoid(b, names, n_names, 0, end, grammar_repeat(b, one, ANY_COUNT, end)));
}

static NodeId constant_number(GrammarBuilder *b, json_object *number, NodeId next)
{
    long double value = number_value(number);
    char text[48];
    if (json_object_is_type(number, json_type_int)) {
        snprintf(text, sizeof text, "%.0Lf", value);
        return value == INT64_MIN || value == UINT64_MAX ? NEVER : grammar_text(b, text, next);
    }
    for (int digits = DBL_DIG; digits <= DBL_DECIMAL_DIG; digits++) {
        snprintf(text, sizeof text, "%.*Lg", digits, value);
        if (strtod(text, NULL) == value)
            break;
    }
    char *comma = strchr(text, ','); /* The program may have set a locale. */
    if (comma)
        *comma = '.';
    return isfinite(value) ? grammar_text(b, text, next) : NEVER;
}

static NodeId constant_array(GrammarBuilder *b, json_object *array, NodeId next)
{
    next = grammar_gap(b, grammar_marked(b, text_of("]"), MARK_CLOSE, next));
    for (size_t i = json_object_array_length(array); i-- > 0;) {
        next = grammar_constant(b, json_object_array_get_idx(array, i), next);
        next = i ? grammar_comma(b, next) : grammar_gap(b, next);
    }
    return grammar_marked(b, text_of("["), MARK_OPEN, next);
}

static NodeId constant_object(GrammarBuilder *b, json_object *object, NodeId next)
{
    next = grammar_close_object(b, next);
    for (struct lh_entry *e = json_object_get_object(object)->tail; e; e = e->prev) {
        next = grammar_key(b, text_of(lh_entry_k(e)), grammar_constant(b, lh_entry_v(e), next));
        if (e->prev)
            next = grammar_comma(b, next);
    }
    return grammar_open_object(b, next);
}

NodeId grammar_constant(GrammarBuilder *b, json_object *value, NodeId next)
{
    if (!grammar_spend(b, 1) || is_keywords(b)) /* Its inner objects would be written so too. */
        return NEVER;
    switch (json_object_get_type(value)) {
    case json_type_null:
        return grammar_word(b, "null", next);
    case json_type_boolean:
        return grammar_word(b, json_object_get_boolean(value) ? "true" : "false", next);
    case json_type_string:
        return grammar_string(b, json_text(value), next);
    case json_type_array:
        return constant_array(b, value, next);
    case json_type_object:
        return constant_object(b, value, next);
    default:
        return constant_number(b, value, next);
    }
}
