#include "grammar/regex_tree.h"

#include "grammar/unicode_property.h"
#include "text/unicode.h"

#include <utf8proc.h>

enum { MAX_PATTERN = 16 << 10, MAX_GROUP_DEPTH = 32, NO_CHARACTER = -1 };

/* The flags that hold from a point of the pattern to the end of its group. */
typedef struct Modes {
    bool ignores_case, dot_is_any, is_multiline, ignores_space;
    bool is_generous; /* As REGEX_GENEROUS. Negative lookaround inverts it. */
} Modes;

typedef struct Parser {
    GrammarBuilder *b;
    Text rest;
    Arena *arena;
    bool searches, has_lookaround;
    bool has_anchored_branch; /* One of the outermost begins with an anchor. */
    Modes modes;
    RangeList ranges; /* Of the set that is being read. */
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

/* ---- Sets of characters ---- */

static void add_range(Parser *p, int32_t first, int32_t last)
{
    range_list_add(p->b, &p->ranges, first, last);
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

static bool add_class(Parser *p, int32_t letter, bool is_generous)
{
    for (size_t i = 0; i < COUNT_OF(classes); i++) {
        bool is_opposite = letter == classes[i].opposite;
        if (letter != classes[i].letter && !is_opposite)
            continue;
        const CodeRange *r = is_opposite == is_generous ? classes[i].surely : classes[i].possibly;
        int32_t unseen = 0;
        for (; r->last; unseen = r++->last + 1)
            add_range(p, is_opposite ? unseen : r->first, is_opposite ? r->first - 1 : r->last);
        if (is_opposite)
            add_range(p, unseen, LAST_CHARACTER);
        return true;
    }
    return false;
}

/* Takes "{...}", and returns what is inside. */
static Text take_braced(Parser *p)
{
    const char *end = sees(p, "{") ? memchr(p->rest.bytes, '}', p->rest.length) : NULL;
    if (!end) {
        lack(p, "an unfinished class, escape or character");
        return text_of("");
    }
    Text inside = text_slice(p->rest, 1, (size_t)(end - p->rest.bytes));
    p->rest = text_from(p->rest, inside.length + 2);
    return inside;
}

static Text take_some(Parser *p, size_t length)
{
    Text taken = text_slice(p->rest, 0, p->rest.length < length ? 0 : length);
    p->rest = text_from(p->rest, taken.length);
    return taken;
}

static int32_t take_hex(Parser *p, size_t n_digits)
{
    uint32_t code = 0;
    Text digits = sees(p, "{") ? take_braced(p) : take_some(p, n_digits);
    if (text_to_number(digits, 16, &code) && code <= LAST_CHARACTER)
        return (int32_t)code;
    lack(p, "an escape that is not one character");
    return 0;
}

static bool sees_one_of(const Parser *p, const char *bytes)
{
    return p->rest.length && p->rest.bytes[0] && strchr(bytes, p->rest.bytes[0]);
}

/* Returns a character, or adds a class such as \d and returns NO_CHARACTER. */
static int32_t take_member(Parser *p, bool is_generous)
{
    static const char letters[] = "btnvfr"; /* Only within brackets does \b come here. */
    if (!take(p, "\\"))
        return take_character(p);
    int32_t c = take_character(p);
    if (add_class(p, c, is_generous))
        return NO_CHARACTER;
    if (c == 'p' || c == 'P') {
        Text name = sees(p, "{") ? take_braced(p) : take_some(p, 1);
        if (!unicode_property_add(p->b, name, c == 'P', is_generous, &p->ranges))
            lack(p, "an unknown Unicode property");
        return NO_CHARACTER;
    }
    if (c == 'x' || c == 'u' || c == 'U')
        return take_hex(p, c == 'x' ? 2 : c == 'u' ? 4 : 8);
    if (c == '0' && !sees_one_of(p, "0123456789"))
        return 0;
    const char *control = c > 0 && c < 0x80 ? strchr(letters, c) : NULL;
    if (control)
        return '\b' + (int32_t)(control - letters);
    if (c < 0x80 && c != '_' && unicode_is_word(c))
        lack(p, "a backreference, or an unknown escape");
    return c;
}

static void take_bracketed(Parser *p, bool is_generous)
{
    while (!has_failed(p) && !take(p, "]")) {
        int32_t first = take_member(p, is_generous), last = first;
        if (first == NO_CHARACTER)
            continue;
        if (!sees(p, "-]") && take(p, "-"))
            last = take_member(p, is_generous);
        if (last == NO_CHARACTER) { /* Before a class, as in [+-\d], a hyphen is itself. */
            add_range(p, '-', '-');
            last = first;
        }
        if (last < first)
            lack(p, "a range that is out of order");
        add_range(p, first, last);
    }
}

/* Validators agree on the letters that come in simple pairs. Of the others, only a few match a
 * letter of ASCII, as the Kelvin sign matches k. */
static void add_other_cases(Parser *p, bool is_generous)
{
    enum { LAST_PAIRED = 0x58f }; /* The end of Latin, Greek, Cyrillic and Armenian. */
    static const int32_t odd[] = {0x130, 0x131, 0x17f, 0x212a};
    bool leaves_ascii = false;
    for (size_t i = 0, count = p->ranges.count; i < count; i++) {
        CodeRange range = p->ranges.items[i];
        leaves_ascii |= range.last >= 0x80;
        for (int32_t c = range.first; c <= range.last && c <= LAST_PAIRED && grammar_spend(p->b, 1);
             c++) {
            int32_t upper = utf8proc_toupper(c), lower = utf8proc_tolower(c);
            if (upper != lower && utf8proc_tolower(upper) == lower &&
                utf8proc_toupper(lower) == upper && (c == upper || c == lower))
                add_range(p, upper + lower - c, upper + lower - c);
        }
    }
    for (size_t i = 0; is_generous && i < COUNT_OF(odd); i++)
        add_range(p, odd[i], odd[i]);
    if (!is_generous || !leaves_ascii)
        return;
    add_range(p, 0x80, LAST_CHARACTER);
    for (const char *c = "iksIKS"; *c; c++)
        add_range(p, *c, *c);
}

/* Moves the ranges that were read into the arena. */
static CharacterSet finish_set(Parser *p, bool is_negated)
{
    CharacterSet set = {.is_negated = is_negated};
    range_list_merge(&p->ranges);
    if (p->ranges.count && (set.ranges = allocate(p, p->ranges.count, sizeof *set.ranges))) {
        set.count = p->ranges.count;
        memcpy(set.ranges, p->ranges.items, set.count * sizeof *set.ranges);
    }
    p->ranges.count = 0;
    return set;
}

static CharacterSet take_dot(Parser *p)
{
    if (p->modes.dot_is_any)
        return ANY_CHARACTER;
    add_range(p, '\n', '\n');
    if (!p->modes.is_generous) {
        add_range(p, '\r', '\r');
        add_range(p, 0x2028, 0x2029);
    }
    return finish_set(p, true);
}

static CharacterSet take_set(Parser *p)
{
    if (take(p, "."))
        return take_dot(p);
    if (take(p, "[^]"))
        return ANY_CHARACTER;
    bool is_negated = take(p, "[^"), is_generous = p->modes.is_generous != is_negated;
    if (is_negated || take(p, "[")) {
        if (sees(p, "]"))
            lack(p, "an empty class");
        take_bracketed(p, is_generous);
    } else {
        int32_t c = take_member(p, is_generous);
        if (c != NO_CHARACTER)
            add_range(p, c, c);
    }
    if (p->modes.ignores_case)
        add_other_cases(p, is_generous);
    return finish_set(p, is_negated);
}

/* ---- Items and branches ---- */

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

/* A brace that no digit or comma follows is an ordinary character. */
static bool sees_count(const Parser *p)
{
    Parser ahead = *p;
    return sees_one_of(p, "*+?") || (take(&ahead, "{") && sees_one_of(&ahead, "0123456789,"));
}

static void skip_ignored(Parser *p)
{
    while (p->modes.ignores_space && sees_one_of(p, " \t\r\n#")) {
        if (sees(p, "#"))
            text_take_line(&p->rest);
        else
            take_some(p, 1);
    }
}

static Count take_count(Parser *p)
{
    skip_ignored(p);
    if (!sees_count(p))
        return (Count){1, 1};
    Count count = ANY_COUNT;
    if (take(p, "{")) {
        bool has_least = take_number(p, &count.least);
        if (!take(p, ","))
            count.most = count.least;
        else if (!take_number(p, &count.most))
            count.most = UNBOUNDED;
        if (!has_least || !take(p, "}") || count.least > count.most)
            lack(p, "a brace that is not a count");
    } else {
        count = (Count){sees(p, "+"), sees(p, "?") ? 1 : UNBOUNDED};
        take_some(p, 1);
    }
    take(p, "?"); /* Laziness changes which match is found, but not whether one is. */
    return count;
}

static void append(Parser *p, RegexBranch *branch, RegexItem item)
{
    RegexItem *added = allocate(p, 1, sizeof item);
    if (!added)
        return;
    *added = item;
    added->previous = branch->last;
    *(branch->last ? &branch->last->next : &branch->first) = added;
    branch->last = added;
}

/* Takes flags such as "(?i" or "(?s-i" together with `end`, or else nothing. */
static bool take_modes(Parser *p, const char *end)
{
    Parser ahead = *p;
    if (!take(&ahead, "(?"))
        return false;
    for (bool on = true; !take(&ahead, end);) {
        if (take(&ahead, "-"))
            on = false;
        else if (take(&ahead, "i"))
            ahead.modes.ignores_case = on;
        else if (take(&ahead, "s"))
            ahead.modes.dot_is_any = on;
        else if (take(&ahead, "m"))
            ahead.modes.is_multiline = on;
        else if (take(&ahead, "x"))
            ahead.modes.ignores_space = on;
        else if (!take(&ahead, "u"))
            return false;
    }
    *p = ahead;
    return true;
}

/* Takes all that comes before a group's branches. */
static void take_opening(Parser *p, RegexItem *item)
{
    item->is_negated = sees(p, "(?!") || sees(p, "(?<!");
    p->modes.is_generous ^= item->is_negated;
    item->kind = take(p, "(?=") || take(p, "(?!")     ? ITEM_LOOKAHEAD
                 : take(p, "(?<=") || take(p, "(?<!") ? ITEM_LOOKBEHIND
                                                      : ITEM_GROUP;
    p->has_lookaround |= item->kind != ITEM_GROUP;
    if (item->kind != ITEM_GROUP || take_modes(p, ":"))
        return;
    if (take(p, "(?<") || take(p, "(?P<")) {
        while (!has_failed(p) && !take(p, ">"))
            take_character(p);
    } else if (take(p, "(") && sees(p, "?")) {
        lack(p, "an atomic group, a condition or an unknown flag");
    }
}

static bool are_single_characters(const RegexBranch *branch)
{
    for (; branch; branch = branch->next) {
        const RegexItem *item = branch->first;
        if (!item || item->next || item->kind != ITEM_CHARACTER || item->count.least != 1 ||
            item->count.most != 1)
            return false;
    }
    return true;
}

static RegexBranch *take_branches(Parser *p, size_t depth);

static RegexItem take_group(Parser *p, size_t depth)
{
    RegexItem item = {0};
    Modes outer = p->modes;
    take_opening(p, &item);
    if (depth == MAX_GROUP_DEPTH)
        lack(p, "groups more than 32 deep");
    else if ((item.group = take_branches(p, depth + 1)) && !take(p, ")"))
        lack(p, "an unclosed group");
    if (item.kind == ITEM_LOOKBEHIND && !are_single_characters(item.group))
        lack(p, "a lookbehind of more than one character");
    p->modes = outer;
    return item;
}

/* Takes an anchor or a word boundary, if there is one, and returns a group that means the same. */
static const char *take_anchor(Parser *p)
{
    bool is_generous = p->modes.is_generous;
    if (p->modes.is_multiline && take(p, "^"))
        return is_generous ? "(?<![^\\n\\r\\u2028\\u2029])" : "(?<![^\\n])";
    if (p->modes.is_multiline && take(p, "$"))
        return is_generous ? "(?![^\\n\\r\\u2028\\u2029])" : "(?![^\\n])";
    if (take(p, "^") || take(p, "\\A"))
        return "(?<![^])";
    if (take(p, "$") || take(p, "\\z") || take(p, "\\Z"))
        return is_generous ? "(?=\\n?(?![^]))" : "(?![^])";
    if (take(p, "\\b"))
        return "((?<=\\w)(?!\\w)|(?<!\\w)(?=\\w))";
    return take(p, "\\B") ? "((?<=\\w)(?=\\w)|(?<!\\w)(?!\\w)((?<=[^])|(?=[^])))" : NULL;
}

static RegexItem take_item(Parser *p, size_t depth)
{
    RegexItem item = {0};
    const char *meaning = take_anchor(p);
    if (meaning) {
        Text rest = p->rest;
        p->rest = text_of(meaning);
        item = take_group(p, 0);
        p->rest = rest;
    } else if (sees_count(p)) {
        lack(p, "a count with nothing to repeat");
    } else if (sees(p, "(")) {
        item = take_group(p, depth);
    } else {
        item.set = take_set(p);
    }
    item.count = take_count(p);
    return item;
}

/* Skips flags and ignored space, and says whether the branch has another item. */
static bool goes_on(Parser *p)
{
    do
        skip_ignored(p);
    while (take_modes(p, ")"));
    return !has_failed(p) && p->rest.length && !sees_one_of(p, "|)");
}

/* An anchor at an end of the whole pattern needs no lookaround, which keeps its grammar small. */
static bool take_outer_anchor(Parser *p, const char *anchor)
{
    Parser ahead = *p;
    if (p->modes.is_multiline || !take(&ahead, anchor) || sees_count(&ahead) ||
        (*anchor == '$' && goes_on(&ahead)))
        return false;
    *p = ahead;
    return true;
}

static void take_branch(Parser *p, RegexBranch *branch, size_t depth)
{
    /* In "^yes|no$", any text may come before "no", though the author hardly meant that. A model
     * that strays there might never find the end, so the lead is kept short. */
    enum { MAX_STRAY_LEAD = 100 };
    const RegexItem anything = {.set = ANY_CHARACTER, .count = ANY_COUNT};
    RegexItem lead = anything;
    if (p->has_anchored_branch && !p->modes.is_generous)
        lead.count.most = MAX_STRAY_LEAD;
    bool is_open = depth == 0 && p->searches;
    if (depth == 0 && goes_on(p) && take_outer_anchor(p, "^"))
        p->has_anchored_branch = true;
    else if (is_open)
        append(p, branch, lead);
    while (goes_on(p)) {
        if (depth > 0 || !take_outer_anchor(p, "$")) {
            append(p, branch, take_item(p, depth));
            continue;
        }
        is_open = false;
        if (p->modes.is_generous) { /* Python's $ also matches before a last line feed. */
            add_range(p, '\n', '\n');
            append(p, branch, (RegexItem){.set = finish_set(p, false), .count = {0, 1}});
        }
    }
    if (is_open)
        append(p, branch, anything);
}

static RegexBranch *take_branches(Parser *p, size_t depth)
{
    RegexBranch *branches = NULL;
    do {
        RegexBranch *branch = allocate(p, 1, sizeof *branch);
        if (!branch)
            return NULL;
        branch->next = branches;
        take_branch(p, branches = branch, depth);
    } while (!has_failed(p) && take(p, "|"));
    return branches;
}

static const Regex *finish(Parser *p, RegexBranch *branches)
{
    free(p->ranges.items);
    Regex *regex = has_failed(p) ? NULL : allocate(p, 1, sizeof *regex);
    if (regex)
        *regex = (Regex){branches, p->has_lookaround};
    return regex;
}

const Regex *regex_parse(GrammarBuilder *b, Text pattern, unsigned flags, Arena *arena,
                         const char **lacking)
{
    Parser p = {b, pattern, arena, flags & REGEX_SEARCH,
                .modes.is_generous = flags & REGEX_GENEROUS};
    if (pattern.length > MAX_PATTERN)
        lack(&p, "more than 16 KiB");
    else
        grammar_spend(b, 8 * pattern.length);
    RegexBranch *branches = take_branches(&p, 0);
    if (p.rest.length)
        lack(&p, "an unopened group");
    *lacking = b->status ? NULL : p.lacking;
    return finish(&p, branches);
}

const Regex *regex_of_texts(GrammarBuilder *b, const Text *texts, size_t n_texts, Arena *arena)
{
    Parser p = {b, .arena = arena};
    RegexBranch *branches = NULL;
    for (size_t i = 0; i < n_texts && grammar_spend(b, 8 * (texts[i].length + 1)); i++) {
        RegexBranch *branch = allocate(&p, 1, sizeof *branch);
        if (!branch)
            break;
        branch->next = branches;
        branches = branch;
        for (p.rest = texts[i]; p.rest.length;) {
            Character c = utf8_first(p.rest);
            p.rest = text_from(p.rest, c.length);
            add_range(&p, c.code < 0 ? 0 : c.code, c.code);
            append(&p, branch, (RegexItem){.set = finish_set(&p, false), .count = {1, 1}});
        }
    }
    return finish(&p, branches);
}
