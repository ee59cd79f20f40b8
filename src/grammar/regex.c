#include "grammar/regex.h"

#include "base/utf8.h"

/* A tree without lookaround becomes nodes directly, and the matcher does its counting. */

static uint32_t saturated(uint64_t n)
{
    return n < UNBOUNDED ? (uint32_t)n : UNBOUNDED;
}

static Count branch_length(const RegexBranch *branch);

/* Of one repetition. */
static Count item_length(const RegexItem *item)
{
    Count all = item->group ? (Count){UNBOUNDED, 0} : (Count){1, 1};
    for (const RegexBranch *branch = item->group; branch; branch = branch->next) {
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

/* A count that replaces an item's own. */
typedef struct Recount {
    const RegexItem *item;
    Count count;
} Recount;

/* Keeps a branch to `wanted` characters. That can be done where one count decides its length. */
static bool fit_length(const RegexBranch *branch, Count wanted, Recount *recount)
{
    Count length = branch_length(branch);
    *recount = (Recount){0};
    if (length.least >= wanted.least && length.most <= wanted.most)
        return true;
    if (length.least > wanted.most || length.most < wanted.least) {
        *recount = (Recount){branch->last, {1, 0}};
        return branch->last;
    }
    const RegexItem *varying = NULL;
    for (const RegexItem *item = branch->last; item; item = item->previous) {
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
    *recount = (Recount){varying, count_within(varying->count, left)};
    return true;
}

static NodeId build(GrammarBuilder *b, const RegexBranch *branch, Count length, Spelling spelling,
                    NodeId next)
{
    NodeId any = NEVER;
    for (; branch; branch = branch->next) {
        NodeId start = next;
        Recount recount;
        fit_length(branch, length, &recount);
        for (const RegexItem *item = branch->last; item; item = item->previous) {
            Count count = item == recount.item ? recount.count : item->count;
            bool is_once = count.least == 1 && count.most == 1;
            NodeId end = is_once ? start : DONE;
            NodeId once = item->group ? build(b, item->group, ANY_COUNT, spelling, end)
                                      : grammar_character(b, item->set, spelling, end);
            start = is_once ? once : grammar_repeat(b, once, count, start);
        }
        any = grammar_either(b, any, start);
    }
    return any;
}

bool regex_is_direct(const Regex *regex, Count length)
{
    Recount recount;
    for (const RegexBranch *branch = regex->branches; branch; branch = branch->next)
        if (regex->has_lookaround || !fit_length(branch, length, &recount))
            return false;
    return true;
}

NodeId regex_texts(GrammarBuilder *b, const TextTest *tests, size_t n_tests, Count length,
                   Spelling spelling, NodeId next)
{
    if (b->status || length.least > length.most)
        return NEVER;
    if (n_tests == 1 && !tests->is_negated && regex_is_direct(tests->regex, length))
        return build(b, tests->regex->branches, length, spelling, next);
    return automaton_texts(b, tests, n_tests, length, spelling, next);
}

NodeId regex_whole(GrammarBuilder *b, Text pattern, NodeId next)
{
    Arena arena = {0};
    const char *lacking;
    TextTest test = {regex_parse(b, pattern, 0, &arena, &lacking)};
    NodeId start = test.regex ? regex_texts(b, &test, 1, ANY_COUNT, SPELL_RAW, next) : NEVER;
    arena_free(&arena);
    if (lacking)
        return GRAMMAR_FAIL(b, GANDER_ERROR_UNSUPPORTED,
                            "a regex with %s is not supported; simplify it", lacking);
    return start;
}

NodeId grammar_regex(GrammarBuilder *b, const char *pattern, NodeId next)
{
    return regex_whole(b, text_of(pattern), next);
}

gander_status gander_grammar_from_regex(const char *pattern, size_t length, gander_grammar **out,
                                        gander_error *err)
{
    *out = NULL;
    Text text = pattern ? (Text){pattern, length} : text_of("");
    TRY(utf8_check(text, "the regex", err));
    GrammarBuilder b;
    grammar_begin(&b, "the regex", err);
    return grammar_finish(&b, regex_whole(&b, text, DONE), out);
}
