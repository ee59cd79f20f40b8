#include "grammar/regex.h"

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
