#include "grammar/regex.h"

#include "text/unicode.h"

/* A group, or else a character, some number of times. Lists run backwards, as grammars do. */
typedef struct RegexItem {
    struct RegexBranch *group;
    CharacterSet set;
    Count count;
    struct RegexItem *previous;
} RegexItem;

typedef struct RegexBranch {
    RegexItem *last;
    struct RegexBranch *previous;
} RegexBranch;

/* Parsing. Validators disagree on what \d, \w and \s match beyond ASCII, so this matches only what
 * they all would. */

enum { MAX_PATTERN = 16 << 10, MAX_GROUP_DEPTH = 32, NO_CHARACTER = -1 };

typedef struct Parser {
    GrammarBuilder *b;
    Text rest;
    Arena *arena;
    CodeRange *ranges; /* Of the set that is being read. */
    size_t n_ranges, capacity;
    const char *lacking;
} Parser;

static bool has_failed(const Parser *p)
{
    return p->lacking || p->b->status;
}

static void lack(Parser *p, const char *what)
{
    if (!p->lacking)
        p->lacking = what;
}

static void *allocate(Parser *p, size_t count, size_t size)
{
    void *memory = arena_alloc(p->arena, count, size);
    if (!memory)
        grammar_fail_memory(p->b);
    return memory;
}

static bool sees(const Parser *p, const char *text)
{
    return text_starts_with(p->rest, text_of(text));
}

static bool take(Parser *p, const char *text)
{
    bool found = sees(p, text);
    if (found)
        p->rest = text_from(p->rest, strlen(text));
    return found;
}

static int32_t take_character(Parser *p)
{
    Character c = p->rest.length ? utf8_first(p->rest) : (Character){CHARACTER_INVALID};
    if (c.code < 0)
        lack(p, "an unfinished class, escape or character");
    p->rest = text_from(p->rest, c.length);
    return c.code < 0 ? 0 : c.code;
}

static void add_range(Parser *p, int32_t first, int32_t last)
{
    if (!RESERVE(p->ranges, p->capacity, p->n_ranges + 1))
        grammar_fail_memory(p->b);
    else if (first <= last)
        p->ranges[p->n_ranges++] = (CodeRange){first, last};
}

/* Each list is sorted, and ends in zeros. */
static const struct {
    char letter, opposite;
    CodeRange surely[5], possibly[12];
} classes[] = {
    {'d', 'D', {{'0', '9'}}, {{'0', '9'}, {0x80, LAST_CHARACTER}}},
    {'w',
     'W',
     {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}},
     {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}, {0x80, LAST_CHARACTER}}},
    {'s',
     'S',
     {{'\t', '\r'}, {' ', ' '}},
     {{'\t', '\r'},
      {0x1c, ' '},
      {0x85, 0x85},
      {0xa0, 0xa0},
      {0x1680, 0x1680},
      {0x2000, 0x200a},
      {0x2028, 0x2029},
      {0x202f, 0x202f},
      {0x205f, 0x205f},
      {0x3000, 0x3000},
      {0xfeff, 0xfeff}}},
};

static bool add_class(Parser *p, int32_t letter, bool in_negation)
{
    for (size_t i = 0; i < COUNT_OF(classes); i++) {
        bool is_opposite = letter == classes[i].opposite;
        if (letter != classes[i].letter && !is_opposite)
            continue;
        const CodeRange *r = is_opposite == in_negation ? classes[i].surely : classes[i].possibly;
        int32_t unseen = 0;
        for (; r->last; unseen = r++->last + 1)
            add_range(p, is_opposite ? unseen : r->first, is_opposite ? r->first - 1 : r->last);
        if (is_opposite)
            add_range(p, unseen, LAST_CHARACTER);
        return true;
    }
    return false;
}

static int32_t take_hex(Parser *p, size_t n_digits)
{
    uint32_t code = 0;
    if (p->rest.length < n_digits || !text_to_number(text_slice(p->rest, 0, n_digits), 16, &code) ||
        (code >= 0xd800 && code < 0xe000))
        lack(p, "an escape that is not one character");
    else
        p->rest = text_from(p->rest, n_digits);
    return (int32_t)code;
}

/* Returns a character, or adds a class such as \d and returns NO_CHARACTER. */
static int32_t take_member(Parser *p, bool in_negation)
{
    static const char letters[] = "tnvfr";
    if (!take(p, "\\"))
        return take_character(p);
    int32_t c = take_character(p);
    if (add_class(p, c, in_negation))
        return NO_CHARACTER;
    if (c == 'x' || c == 'u')
        return take_hex(p, c == 'x' ? 2 : 4);
    const char *control = c > 0 && c < 0x80 ? strchr(letters, c) : NULL;
    if (control)
        return '\t' + (int32_t)(control - letters);
    if (c != '_' && unicode_is_word(c))
        lack(p, "a backreference, a word boundary or a Unicode property");
    return c;
}

static void take_bracketed(Parser *p, bool is_negated)
{
    if (sees(p, "]"))
        lack(p, "an empty class");
    while (!has_failed(p) && !take(p, "]")) {
        int32_t first = take_member(p, is_negated), last = first;
        if (first == NO_CHARACTER)
            continue;
        if (!sees(p, "-]") && take(p, "-"))
            last = take_member(p, is_negated);
        if (last < first)
            lack(p, "a range that is out of order");
        add_range(p, first, last);
    }
}

static CharacterSet take_set(Parser *p)
{
    CharacterSet set = {.is_negated = sees(p, ".") || sees(p, "[^")};
    p->n_ranges = 0;
    if (take(p, ".")) {
        add_range(p, '\n', '\n');
        add_range(p, '\r', '\r');
        add_range(p, 0x2028, 0x2029);
    } else if (take(p, "[^") || take(p, "[")) {
        take_bracketed(p, set.is_negated);
    } else {
        int32_t c = take_member(p, false);
        if (c != NO_CHARACTER)
            add_range(p, c, c);
    }
    if (p->n_ranges && (set.ranges = allocate(p, p->n_ranges, sizeof *set.ranges))) {
        set.count = p->n_ranges;
        memcpy(set.ranges, p->ranges, set.count * sizeof *set.ranges);
    }
    return set;
}

static bool take_number(Parser *p, uint32_t *number)
{
    size_t n = 0;
    while (n < p->rest.length && p->rest.bytes[n] >= '0' && p->rest.bytes[n] <= '9')
        n++;
    if (!text_to_number(text_slice(p->rest, 0, n), 10, number))
        return false;
    p->rest = text_from(p->rest, n);
    return true;
}

static Count take_count(Parser *p)
{
    Count count = ANY_COUNT;
    if (take(p, "+")) {
        count.least = 1;
    } else if (take(p, "?")) {
        count.most = 1;
    } else if (take(p, "{")) {
        bool has_least = take_number(p, &count.least);
        if (!take(p, ","))
            count.most = count.least;
        else if (!take_number(p, &count.most))
            count.most = UNBOUNDED;
        if (!has_least || !take(p, "}") || count.least > count.most)
            lack(p, "a brace that is not a count");
    } else if (!take(p, "*")) {
        return (Count){1, 1};
    }
    take(p, "?"); /* Laziness changes which match is found, but not whether one is. */
    return count;
}

static void append(Parser *p, RegexBranch *branch, RegexItem item)
{
    item.previous = branch->last;
    if ((branch->last = allocate(p, 1, sizeof item)))
        *branch->last = item;
}

static RegexBranch *take_branches(Parser *p, size_t depth);

static RegexItem take_item(Parser *p, size_t depth)
{
    RegexItem item = {0};
    if (sees(p, "^") || sees(p, "$"))
        lack(p, "an anchor that is not at an end");
    else if (sees(p, "*") || sees(p, "+") || sees(p, "?") || sees(p, "{"))
        lack(p, "a count with nothing to repeat");
    else if (sees(p, "(?") && !sees(p, "(?:"))
        lack(p, "lookaround, flags or a named group");
    else if (!take(p, "(?:") && !take(p, "("))
        item.set = take_set(p);
    else if (depth == MAX_GROUP_DEPTH)
        lack(p, "groups more than 32 deep");
    else if ((item.group = take_branches(p, depth + 1)) && !take(p, ")"))
        lack(p, "an unclosed group");
    item.count = take_count(p);
    return item;
}

static bool ends_branch(const Parser *p)
{
    return !p->rest.length || sees(p, "|") || sees(p, ")");
}

static void take_branch(Parser *p, RegexBranch *branch, size_t depth)
{
    const RegexItem anything = {.set = ANY_CHARACTER, .count = ANY_COUNT};
    if (depth == 0 && !take(p, "^"))
        append(p, branch, anything);
    while (!has_failed(p) && !ends_branch(p) && !(depth == 0 && sees(p, "$")))
        append(p, branch, take_item(p, depth));
    if (depth == 0 && !take(p, "$"))
        append(p, branch, anything);
    if (!ends_branch(p))
        lack(p, "an anchor that is not at an end");
}

static RegexBranch *take_branches(Parser *p, size_t depth)
{
    RegexBranch *last = NULL;
    do {
        RegexBranch *branch = allocate(p, 1, sizeof *branch);
        if (!branch)
            return NULL;
        branch->previous = last;
        take_branch(p, last = branch, depth);
    } while (!has_failed(p) && take(p, "|"));
    return last;
}

/* Reads a pattern that, where it has no anchor, matches any text around itself. NULL is a failure
 * of the builder, or else *lacking names what the pattern would need. */
static RegexBranch *regex_parse(GrammarBuilder *b, Text pattern, Arena *arena, const char **lacking)
{
    Parser p = {b, pattern, arena};
    if (pattern.length > MAX_PATTERN)
        lack(&p, "more than 16 KiB");
    RegexBranch *branches = take_branches(&p, 0);
    if (p.rest.length)
        lack(&p, "an unopened group");
    free(p.ranges);
    *lacking = p.lacking;
    return has_failed(&p) ? NULL : branches;
}

/* From the parsed pattern to nodes. */

static uint32_t saturated(uint64_t n)
{
    return n < UNBOUNDED ? (uint32_t)n : UNBOUNDED;
}

static Count branch_length(const RegexBranch *branch);

/* Of one repetition. */
static Count item_length(const RegexItem *item)
{
    Count all = item->group ? (Count){UNBOUNDED, 0} : (Count){1, 1};
    for (const RegexBranch *branch = item->group; branch; branch = branch->previous) {
        Count length = branch_length(branch);
        all.least = length.least < all.least ? length.least : all.least;
        all.most = length.most > all.most ? length.most : all.most;
    }
    return all;
}

static Count branch_length(const RegexBranch *branch)
{
    Count sum = {0, 0};
    for (const RegexItem *item = branch->last; item; item = item->previous) {
        Count length = item_length(item);
        sum.least = saturated(sum.least + (uint64_t)length.least * item->count.least);
        sum.most = saturated(sum.most + (uint64_t)length.most * item->count.most);
    }
    return sum;
}

/* Keeps a branch to `wanted` characters. That can be done where one count decides its length. */
static bool fit_length(RegexBranch *branch, Count wanted)
{
    Count length = branch_length(branch);
    if (length.least >= wanted.least && length.most <= wanted.most)
        return true;
    if (length.least > wanted.most || length.most < wanted.least) {
        if (branch->last)
            branch->last->count = (Count){1, 0};
        return branch->last;
    }
    RegexItem *varying = NULL;
    for (RegexItem *item = branch->last; item; item = item->previous) {
        Count each = item_length(item);
        if (each.least == each.most && item->count.least == item->count.most)
            continue;
        if (varying || each.least != 1 || each.most != 1)
            return false;
        varying = item;
    }
    if (!varying)
        return false;
    Count left = count_after(wanted, length.least - varying->count.least);
    varying->count = count_within(varying->count, left);
    return true;
}

static NodeId build(GrammarBuilder *b, const RegexBranch *branch, Spelling spelling, NodeId next)
{
    NodeId any = NEVER;
    for (; branch; branch = branch->previous) {
        NodeId start = next;
        for (const RegexItem *item = branch->last; item; item = item->previous) {
            bool is_once = item->count.least == 1 && item->count.most == 1;
            NodeId end = is_once ? start : DONE;
            NodeId once = item->group ? build(b, item->group, spelling, end)
                                      : grammar_character(b, item->set, spelling, end);
            start = is_once ? once : grammar_repeat(b, once, item->count, start);
        }
        any = grammar_either(b, any, start);
    }
    return any;
}

NodeId regex_matches(GrammarBuilder *b, Text pattern, Count length, Spelling spelling, NodeId next,
                     const char **lacking)
{
    Arena arena = {0};
    *lacking = NULL;
    RegexBranch *branches =
        grammar_spend(b, pattern.length) ? regex_parse(b, pattern, &arena, lacking) : NULL;
    for (RegexBranch *branch = branches; branch; branch = branch->previous)
        if (!fit_length(branch, length))
            *lacking = "several parts of varying length, beside minLength or maxLength";
    NodeId start = *lacking ? NEVER : build(b, branches, spelling, next);
    arena_free(&arena);
    return start;
}

NodeId grammar_regex(GrammarBuilder *b, const char *pattern, NodeId next)
{
    const char *lacking;
    return regex_matches(b, text_of(pattern), ANY_COUNT, SPELL_RAW, next, &lacking);
}
