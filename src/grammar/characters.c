#include "grammar/characters.h"

#include "base/json_write.h"
#include "text/unicode.h"

#include <utf8proc.h>

static NodeId spelled_byte(GrammarBuilder *b, char byte, Spelling spelling, NodeId next)
{
    if (spelling == SPELL_BARE && ((uint8_t)byte <= ' ' || strchr(NOT_IN_BARE_KEY "=()", byte)))
        return NEVER;
    if (spelling == SPELL_PYTHON && (byte == '\'' || byte == '"'))
        return grammar_text(b, byte == '"' ? "\"" : "\\'", next);
    if (spelling == SPELL_RAW || !json_needs_escape((uint8_t)byte))
        return grammar_range(b, (uint8_t)byte, (uint8_t)byte, next);
    return grammar_text(b, json_escape(byte, JSON_LETTERED).text, next);
}

NodeId grammar_spelled(GrammarBuilder *b, Text text, Spelling spelling, NodeId next)
{
    Text fence = b->grammar.fence;
    if (!grammar_spend(b, text.length) || utf8_valid_length(text) < text.length ||
        (fence.length && text_search(text, fence)))
        return NEVER;
    for (size_t i = text.length; i-- > 0;)
        next = spelled_byte(b, text.bytes[i], spelling, next);
    return next;
}

/* For characters of one length. The range is split until each byte varies on its own. */
static NodeId encoded_range(GrammarBuilder *b, int32_t first, int32_t last, NodeId next)
{
    uint8_t low[LONGEST_CHARACTER], high[LONGEST_CHARACTER];
    size_t length = (size_t)utf8proc_encode_char(first, low);
    utf8proc_encode_char(last, high);
    for (size_t i = 1; i < length; i++) {
        int32_t tail = (1 << 6 * i) - 1;
        if ((first | tail) == (last | tail) || (!(first & tail) && (last & tail) == tail))
            continue;
        int32_t split = first & tail ? (first | tail) + 1 : last & ~tail;
        NodeId below = encoded_range(b, first, split - 1, next);
        return grammar_either(b, below, encoded_range(b, split, last, next));
    }
    while (length-- > 0)
        next = grammar_range(b, low[length], high[length], next);
    return next;
}

static NodeId spelled_range(GrammarBuilder *b, CodeRange range, Spelling spelling, NodeId next)
{
    static const char apart[] = "\t\n\r\"'\\";
    static const CodeRange plain[] = {
        {' ', '"' - 1}, {'"' + 1, '\'' - 1}, {'\'' + 1, '\\' - 1}, {'\\' + 1, 0x7f},
        {0x80, 0x7ff},  {0x800, 0xd7ff},     {0xe000, 0xffff},     {0x10000, LAST_CHARACTER},
    };
    NodeId any = NEVER;
    for (; spelling == SPELL_BARE && range.first <= range.last && range.first < 0x80; range.first++)
        any = grammar_either(b, any, spelled_byte(b, (char)range.first, spelling, next));
    for (const char *c = apart; *c; c++)
        if (range.first <= *c && *c <= range.last)
            any = grammar_either(b, any, spelled_byte(b, *c, spelling, next));
    for (size_t i = 0; i < COUNT_OF(plain); i++) {
        int32_t first = range.first > plain[i].first ? range.first : plain[i].first;
        int32_t last = range.last < plain[i].last ? range.last : plain[i].last;
        if (first <= last)
            any = grammar_either(b, any, encoded_range(b, first, last, next));
    }
    return any;
}

static int by_first(const void *a, const void *b)
{
    return ((const CodeRange *)a)->first - ((const CodeRange *)b)->first;
}

bool character_set_has(CharacterSet set, int32_t code)
{
    size_t low = 0, high = set.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (set.ranges[middle].last < code)
            low = middle + 1;
        else
            high = middle;
    }
    return (low < set.count && set.ranges[low].first <= code) != set.is_negated;
}

void range_list_add(GrammarBuilder *b, RangeList *list, int32_t first, int32_t last)
{
    if (!RESERVE(list->items, list->capacity, list->count + 1))
        grammar_fail_memory(b);
    else if (first <= last)
        list->items[list->count++] = (CodeRange){first, last};
}

void range_list_merge(RangeList *list)
{
    if (!list->count)
        return;
    qsort(list->items, list->count, sizeof *list->items, by_first);
    CodeRange *kept = list->items;
    for (size_t i = 1; i < list->count; i++) {
        CodeRange range = list->items[i];
        if (range.first > kept->last + 1)
            *++kept = range;
        else if (range.last > kept->last)
            kept->last = range.last;
    }
    list->count = (size_t)(kept - list->items) + 1;
}

NodeId grammar_character(GrammarBuilder *b, CharacterSet set, Spelling spelling, NodeId next)
{
    if (!grammar_spend(b, set.count))
        return NEVER;
    if (set.count)
        qsort(set.ranges, set.count, sizeof *set.ranges, by_first);
    NodeId any = NEVER;
    int32_t unseen = 0;
    for (size_t i = 0; i < set.count; i++) {
        CodeRange range = set.ranges[i], before = {unseen, range.first - 1};
        any = grammar_either(b, any,
                             spelled_range(b, set.is_negated ? before : range, spelling, next));
        unseen = range.last < unseen ? unseen : range.last + 1;
    }
    if (!set.is_negated)
        return any;
    CodeRange rest = {unseen, LAST_CHARACTER};
    return grammar_either(b, any, spelled_range(b, rest, spelling, next));
}
