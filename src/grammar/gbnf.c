#include "grammar/gbnf.h"

#include "base/text_cursor.h"
#include "grammar/characters.h"
#include "text/unicode.h"

enum { MAX_SOURCE = 1 << 20, MAX_GROUP_DEPTH = 32 };

#define DIGITS "0123456789"
#define NAME_BYTES "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ-_" DIGITS

typedef struct Rule {
    NodeId node;         /* It is declared where the rule is first mentioned. */
    const char *mention; /* That place in the source. */
    bool is_defined;
} Rule;

/* One element of a sequence. */
typedef struct Element {
    Text literal; /* With NULL bytes, the element is `rule`. */
    NodeId rule;
    Count count;
} Element;

typedef struct Parser {
    GrammarBuilder *b;
    Text source;
    TextCursor c;
    Interner names;
    Rule *rules;
    size_t rules_capacity;
    Element *elements; /* Of the sequences that are open, since a grammar is built from its end. */
    size_t n_elements, elements_capacity;
    Arena arena;
} Parser;

static size_t line_of(const Parser *p, const char *place)
{
    return line_number_at(p->source.bytes, (size_t)(place - p->source.bytes));
}

static NodeId expect(Parser *p, const char *wanted)
{
    Text rest = p->c.rest, found = text_take_line(&rest);
    return GRAMMAR_FAIL(p->b, GANDER_ERROR_ARGUMENT,
                        "the grammar, line %zu: expected %s, but found \"%.*s\"",
                        line_of(p, p->c.rest.bytes), wanted, TEXT_SHOWN(found));
}

static NodeId fail_rule(Parser *p, size_t index, const char *place, const char *problem)
{
    return GRAMMAR_FAIL(p->b, GANDER_ERROR_ARGUMENT, "the grammar, line %zu: the rule \"%.*s\" %s",
                        line_of(p, place), TEXT_SHOWN(p->names.keys[index]), problem);
}

/* Skips white space and comments. */
static void skip_blank(TextCursor *c)
{
    for (skip_space(c); next_byte(c) == '#'; skip_space(c))
        text_take_line(&c->rest);
}

static Text take_word(TextCursor *c, const char *bytes)
{
    Text start = c->rest;
    take_run(c, bytes);
    Text word = taken_since(c, start);
    skip_blank(c);
    return word;
}

static bool take_sign(TextCursor *c, const char *sign)
{
    bool found = take_text(c, sign);
    skip_blank(c);
    return found;
}

/* NULL once the builder has failed. The pointer lasts until the next call. */
static Rule *rule_named(Parser *p, Text name)
{
    size_t n_known = p->names.count;
    uint32_t index;
    if (!RESERVE(p->rules, p->rules_capacity, n_known + 1))
        grammar_fail_memory(p->b);
    if (!grammar_intern(p->b, &p->names, name.bytes, name.length, &index))
        return NULL;
    if (index == n_known)
        p->rules[index] = (Rule){grammar_declare(p->b), name.bytes};
    return &p->rules[index];
}

static int32_t take_hex(Parser *p, size_t n_digits)
{
    uint32_t code;
    if (p->c.rest.length < n_digits ||
        !text_to_number(text_slice(p->c.rest, 0, n_digits), 16, &code) || code > LAST_CHARACTER)
        return (int32_t)expect(p, "a character's code in hexadecimal");
    take_bytes(&p->c, n_digits);
    return (int32_t)code;
}

/* A character of a literal or a class. `closing` names what ends that, for a message. */
static int32_t take_character(Parser *p, const char *closing)
{
    TextCursor *c = &p->c;
    if (take_text(c, "\\")) {
        size_t n_digits = take_text(c, "x") ? 2 : take_text(c, "u") ? 4 : take_text(c, "U") ? 8 : 0;
        if (n_digits)
            return take_hex(p, n_digits);
        int32_t control = take_text(c, "t")   ? '\t'
                          : take_text(c, "n") ? '\n'
                          : take_text(c, "r") ? '\r'
                                              : 0;
        if (control)
            return control;
        if (!next_is_one_of(c, "\\\"[]-^"))
            return (int32_t)expect(p, "an escape such as \\n or \\x41");
    }
    if (!c->rest.length)
        return (int32_t)expect(p, closing);
    Character character = utf8_first(c->rest);
    take_bytes(c, character.length);
    return character.code;
}

static Text take_literal(Parser *p)
{
    TextBuffer bytes = {0};
    while (!p->b->status && !take_text(&p->c, "\""))
        utf8_append(&bytes, take_character(p, "a closing quote"));
    Text view = text_buffer_view(&bytes);
    Text literal = {arena_string(&p->arena, view.bytes, view.length), view.length};
    if (bytes.failed || !literal.bytes)
        grammar_fail_memory(p->b);
    free(bytes.bytes);
    return literal;
}

static NodeId take_class(Parser *p)
{
    RangeList ranges = {0};
    bool is_negated = take_text(&p->c, "^");
    while (!p->b->status && !take_text(&p->c, "]")) {
        int32_t first = take_character(p, "\"]\""), last = first;
        if (!text_starts_with(p->c.rest, text_of("-]")) && take_text(&p->c, "-"))
            last = take_character(p, "\"]\"");
        range_list_add(p->b, &ranges, first, last);
    }
    CharacterSet set = {ranges.items, ranges.count, is_negated};
    NodeId rule = grammar_character(p->b, set, SPELL_RAW, DONE);
    free(ranges.items);
    return rule;
}

/* Takes *, +, ? or a count in braces, if there is one. */
static bool take_count(Parser *p, Count *count)
{
    TextCursor *c = &p->c;
    skip_blank(c);
    if (next_is_one_of(c, "*+?")) {
        char sign = *take_bytes(c, 1).bytes;
        *count = (Count){sign == '+', sign == '?' ? 1 : UNBOUNDED};
        return true;
    }
    if (!take_sign(c, "{"))
        return false;
    Text least = take_word(c, DIGITS), most = take_sign(c, ",") ? take_word(c, DIGITS) : least;
    *count = ANY_COUNT;
    if ((!least.length && !most.length) ||
        (least.length && !text_to_number(least, 10, &count->least)) ||
        (most.length && !text_to_number(most, 10, &count->most)) || count->least > count->most ||
        !take_text(c, "}"))
        return expect(p, "a count such as {2}, {2,} or {2,5}");
    return true;
}

static NodeId build_element(GrammarBuilder *b, Element element, NodeId next)
{
    bool is_once = element.count.least == 1 && element.count.most == 1;
    if (element.literal.bytes && is_once)
        return grammar_spelled(b, element.literal, SPELL_RAW, next);
    if (element.literal.bytes)
        element.rule = grammar_spelled(b, element.literal, SPELL_RAW, DONE);
    return is_once ? grammar_call(b, element.rule, next)
                   : grammar_repeat(b, element.rule, element.count, next);
}

static NodeId take_alternatives(Parser *p, size_t depth);

static NodeId take_group(Parser *p, size_t depth)
{
    if (depth == MAX_GROUP_DEPTH)
        return GRAMMAR_FAIL(
            p->b, GANDER_ERROR_UNSUPPORTED,
            "the grammar, line %zu: groups are more than %d deep; name some as rules",
            line_of(p, p->c.rest.bytes), MAX_GROUP_DEPTH);
    NodeId rule = take_alternatives(p, depth + 1);
    return take_text(&p->c, ")") ? rule : expect(p, "\")\"");
}

static Element take_element(Parser *p, size_t depth)
{
    Element element = {.count = {1, 1}};
    if (take_text(&p->c, "\"")) {
        element.literal = take_literal(p);
    } else if (take_text(&p->c, "[")) {
        element.rule = take_class(p);
    } else if (take_text(&p->c, ".")) {
        element.rule = grammar_character(p->b, ANY_CHARACTER, SPELL_RAW, DONE);
    } else if (take_sign(&p->c, "(")) {
        element.rule = take_group(p, depth);
    } else if (next_is_one_of(&p->c, NAME_BYTES)) {
        const Rule *rule = rule_named(p, take_word(&p->c, NAME_BYTES));
        element.rule = rule ? rule->node : NEVER;
    } else if (next_is_one_of(&p->c, "<!")) {
        element.rule = GRAMMAR_FAIL(p->b, GANDER_ERROR_UNSUPPORTED,
                                    "the grammar, line %zu: a token in angle brackets is not "
                                    "supported; write its text in quotes",
                                    line_of(p, p->c.rest.bytes));
    } else {
        expect(p, "a name, a literal, a class or a group");
    }
    Count count;
    for (bool is_first = true; !p->b->status && take_count(p, &count); is_first = false) {
        if (!is_first)
            element = (Element){.rule = build_element(p->b, element, DONE)};
        element.count = count;
    }
    return element;
}

/* A rule may span lines, and ends where the next begins. */
static bool ends_sequence(const Parser *p)
{
    TextCursor ahead = p->c;
    return p->b->status || !ahead.rest.length || next_is_one_of(&ahead, "|)") ||
           (take_word(&ahead, NAME_BYTES).length && take_text(&ahead, "::="));
}

static NodeId take_sequence(Parser *p, size_t depth)
{
    size_t first = p->n_elements;
    while (!ends_sequence(p)) {
        Element element = take_element(p, depth);
        if (RESERVE(p->elements, p->elements_capacity, p->n_elements + 1))
            p->elements[p->n_elements++] = element;
        else
            grammar_fail_memory(p->b);
    }
    NodeId start = DONE;
    while (p->n_elements > first)
        start = build_element(p->b, p->elements[--p->n_elements], start);
    return start;
}

static NodeId take_alternatives(Parser *p, size_t depth)
{
    NodeId any = take_sequence(p, depth);
    while (!p->b->status && take_sign(&p->c, "|"))
        any = grammar_either(p->b, any, take_sequence(p, depth));
    return any;
}

/* As in llama.cpp, a second definition of a name replaces the first. */
static void take_rule(Parser *p)
{
    Text name = take_word(&p->c, NAME_BYTES);
    if (!name.length || !take_sign(&p->c, "::=")) {
        expect(p, name.length ? "\"::=\"" : "the name of a rule");
        return;
    }
    NodeId definition = take_alternatives(p, 0);
    Rule *rule = rule_named(p, name);
    if (!rule)
        return;
    *rule = (Rule){rule->node, name.bytes, .is_defined = true};
    grammar_define(p->b, rule->node, definition);
}

/* ---- Left recursion, which would keep a matcher calling rules without ever reading a byte ---- */

/* The first or second node that can be reached from `id` without a byte, or NEVER. */
static NodeId reached_freely(const gander_grammar *g, NodeId id, bool is_second)
{
    const GrammarNode *node = &g->nodes[id];
    if (node->kind != NODE_EITHER && node->kind != NODE_REPEAT)
        return NEVER;
    if (!is_second)
        return node->other;
    return node->count.least && g->nodes[node->other].shortest ? NEVER : node->next;
}

typedef struct Visit {
    NodeId parent;
    uint8_t n_tried;
    bool is_open;
} Visit;

/* A depth-first search. It returns a node that closes a circle, or NEVER. */
static NodeId find_circle(const gander_grammar *g, NodeId start, Visit *visits)
{
    for (NodeId id = start; id;) {
        Visit *visit = &visits[id];
        visit->is_open = visit->n_tried < 2;
        if (!visit->is_open) {
            id = id == start ? NEVER : visit->parent;
            continue;
        }
        NodeId child = reached_freely(g, id, visit->n_tried++);
        if (visits[child].is_open)
            return id;
        if (child && !visits[child].n_tried) {
            visits[child].parent = id;
            id = child;
        }
    }
    return NEVER;
}

static void refuse_left_recursion(Parser *p)
{
    gander_grammar *g = &p->b->grammar;
    Visit *visits = mem_alloc(g->n_nodes, sizeof *visits);
    if (!visits) {
        grammar_fail_memory(p->b);
        return;
    }
    grammar_measure(g);
    NodeId id = NEVER;
    for (size_t i = 0; i < p->names.count && !id; i++)
        id = find_circle(g, p->rules[i].node, visits);
    /* The last rule that the search entered is on the circle. Only rules have no `other`. */
    while (id && (g->nodes[id].kind != NODE_EITHER || g->nodes[id].other))
        id = visits[id].parent;
    for (size_t i = 0; i < p->names.count; i++)
        if (p->rules[i].node == id)
            fail_rule(p, i, p->rules[i].mention, "can begin with itself; write it with * or +");
    free(visits);
}

static NodeId take_rules(Parser *p)
{
    for (skip_blank(&p->c); p->c.rest.length && !p->b->status;)
        take_rule(p);
    NodeId root = NEVER;
    for (size_t i = 0; i < p->names.count; i++) {
        if (!p->rules[i].is_defined)
            return fail_rule(p, i, p->rules[i].mention, "is not defined");
        if (text_is(p->names.keys[i], "root"))
            root = p->rules[i].node;
    }
    if (!root)
        return GRAMMAR_FAIL(p->b, GANDER_ERROR_ARGUMENT,
                            "the grammar has no rule \"root\", at which a reply starts; add one");
    if (!p->b->status)
        refuse_left_recursion(p);
    return root;
}

NodeId gbnf_root(GrammarBuilder *b, Text source)
{
    if (source.length > MAX_SOURCE)
        return GRAMMAR_FAIL(b, GANDER_ERROR_UNSUPPORTED,
                            "the grammar has %zu bytes, and the most is %d MiB; shorten it",
                            source.length, MAX_SOURCE >> 20);
    source = utf8_skip_mark(source);
    if (b->status || (b->status = utf8_check(source, "the grammar", b->err)))
        return NEVER;
    Parser p = {b, source, {source}};
    NodeId root = take_rules(&p);
    interner_free(&p.names);
    free(p.rules);
    free(p.elements);
    arena_free(&p.arena);
    return root;
}

gander_status gander_grammar_from_gbnf(const char *rules, size_t length, gander_grammar **out,
                                       gander_error *err)
{
    GrammarBuilder b;
    grammar_begin(&b, "the grammar", err);
    return grammar_finish(&b, gbnf_root(&b, rules ? (Text){rules, length} : text_of("")), out);
}
