#include "grammar/derivative.h"

#include "base/utf8.h"

/* An expression is stored as its operator and then its operands. Those of a union or intersection
 * are sorted, and a union is never inside an intersection. So a pattern has finitely many
 * derivatives. */
enum { CONSTANT, UNION, INTERSECTION, COMPLEMENT, SEQUENCE };

/* `count` more of an item, the rest of its branch, and `then`. It has no padding. */
typedef struct Sequence {
    uint32_t kind;
    Language then;
    Count count;
    const RegexItem *item;
} Sequence;

static Language store(Languages *all, const void *expression, size_t size)
{
    Language language;
    grammar_intern(all->b, &all->expressions, expression, size, &language);
    return language;
}

static const uint32_t *words_of(const Languages *all, Language language)
{
    static const uint32_t constant[2] = {CONSTANT};
    return language <= EMPTY_TEXT ? constant
                                  : (const uint32_t *)all->expressions.keys[language].bytes;
}

typedef struct Operands {
    const Language *items;
    size_t count;
} Operands;

/* An expression of another kind is its own only operand. */
static Operands operands_of(const Languages *all, const Language *language, uint32_t kind)
{
    const uint32_t *words = words_of(all, *language);
    if (words[0] != kind)
        return (Operands){language, 1};
    return (Operands){words + 1, all->expressions.keys[*language].length / sizeof *words - 1};
}

static Language merge(Languages *all, uint32_t kind, Language one, Language other)
{
    Operands a = operands_of(all, &one, kind), b = operands_of(all, &other, kind);
    if (!RESERVE(all->scratch, all->capacity, 1 + a.count + b.count))
        return grammar_fail_memory(all->b);
    size_t count = 0;
    all->scratch[count++] = kind;
    for (size_t i = 0, k = 0; i < a.count || k < b.count;) {
        bool from_a = k == b.count || (i < a.count && a.items[i] <= b.items[k]);
        Language least = from_a ? a.items[i++] : b.items[k++];
        if (count == 1 || all->scratch[count - 1] != least)
            all->scratch[count++] = least;
    }
    return count == 2 ? all->scratch[1] : store(all, all->scratch, count * sizeof *all->scratch);
}

static Language either(Languages *all, Language one, Language other)
{
    if (one == NO_TEXT || other == ANY_TEXT)
        return other;
    return other == NO_TEXT || one == ANY_TEXT ? one : merge(all, UNION, one, other);
}

static Language both(Languages *all, Language one, Language other)
{
    if (one == ANY_TEXT || other == NO_TEXT)
        return other;
    if (other == ANY_TEXT || one == NO_TEXT)
        return one;
    Operands a = operands_of(all, &one, UNION), b = operands_of(all, &other, UNION);
    Language any = NO_TEXT;
    for (size_t i = 0; i < a.count; i++)
        for (size_t k = 0; k < b.count && !all->b->status; k++)
            any = either(all, any, merge(all, INTERSECTION, a.items[i], b.items[k]));
    return any;
}

static Language complement(Languages *all, Language language)
{
    if (language == NO_TEXT || language == ANY_TEXT)
        return language == NO_TEXT ? ANY_TEXT : NO_TEXT;
    const uint32_t words[] = {COMPLEMENT, language};
    return store(all, words, sizeof words);
}

static Language sequence(Languages *all, const RegexItem *item, Count count, Language then)
{
    while (item && !count.most)
        if ((item = item->next))
            count = item->count;
    if (!item)
        return then;
    bool takes_all = item->kind == ITEM_CHARACTER && item->set.is_negated && !item->set.count &&
                     !count.least && count.most == UNBOUNDED;
    if (takes_all && !item->next && then == EMPTY_TEXT)
        return ANY_TEXT;
    return store(all, &(Sequence){SEQUENCE, then, count, item}, sizeof(Sequence));
}

/* A part of a pattern can go two ways at a character. Each is given as what must follow that
 * character. */
typedef struct Ways {
    Language taking;  /* The part takes the character. */
    Language passing; /* The part matches the empty text before it. */
} Ways;

static Ways ways_of_items(Languages *all, const RegexItem *item, Count count, Language then);

static Ways ways_of_group(Languages *all, const RegexBranch *branch, Language then)
{
    Ways any = {NO_TEXT, NO_TEXT};
    for (; branch; branch = branch->next) {
        const RegexItem *first = branch->first;
        Ways ways = ways_of_items(all, first, first ? first->count : ANY_COUNT, then);
        any = (Ways){either(all, any.taking, ways.taking), either(all, any.passing, ways.passing)};
    }
    return any;
}

/* For one repetition of an item, after which `left` more remain. */
static Ways ways_of_item(Languages *all, const RegexItem *item, Count left, Language then)
{
    if (item->kind == ITEM_CHARACTER) {
        bool takes = all->next != TEXT_EDGE && character_set_has(item->set, all->next);
        return (Ways){takes ? sequence(all, item, left, then) : NO_TEXT, NO_TEXT};
    }
    if (item->kind == ITEM_GROUP)
        return ways_of_group(all, item->group, sequence(all, item, left, then));
    Language seen = NO_TEXT;
    if (item->kind == ITEM_LOOKAHEAD) {
        Ways ways = ways_of_group(all, item->group, ANY_TEXT);
        seen = either(all, ways.taking, ways.passing);
    } else if (all->before != TEXT_EDGE) {
        for (const RegexBranch *branch = item->group; branch; branch = branch->next)
            if (grammar_spend(all->b, 1) && character_set_has(branch->first->set, all->before))
                seen = ANY_TEXT;
    }
    return (Ways){NO_TEXT, item->is_negated ? complement(all, seen) : seen};
}

/* For `count` of an item, and the rest of its branch. */
static Ways ways_of_items(Languages *all, const RegexItem *item, Count count, Language then)
{
    Ways so_far = {NO_TEXT, ANY_TEXT};
    while (grammar_spend(all->b, 1) && item && so_far.passing) {
        Ways own = {NO_TEXT, NO_TEXT};
        if (count.most)
            own = ways_of_item(all, item, count_after(count, 1), then);
        if (own.passing && count.least > 1) { /* Empty repetitions may make up the count. */
            Ways later = ways_of_item(all, item, (Count){0, count_after(count, 1).most}, then);
            own.taking = either(all, own.taking, both(all, own.passing, later.taking));
        }
        so_far.taking = either(all, so_far.taking, both(all, so_far.passing, own.taking));
        if (count.least)
            so_far.passing = both(all, so_far.passing, own.passing);
        if ((item = item->next))
            count = item->count;
    }
    return so_far;
}

static Language derive(Languages *all, Language language)
{
    if (!grammar_spend(all->b, 1))
        return NO_TEXT;
    if (language == EMPTY_TEXT)
        return all->next == TEXT_EDGE ? ANY_TEXT : NO_TEXT;
    const uint32_t *words = words_of(all, language);
    if (words[0] == CONSTANT)
        return language;
    if (words[0] == COMPLEMENT)
        return complement(all, derive(all, words[1]));
    if (words[0] == SEQUENCE) {
        const Sequence *s = (const Sequence *)all->expressions.keys[language].bytes;
        Ways ways = ways_of_items(all, s->item, s->count, s->then);
        Language beyond = ways.passing ? derive(all, s->then) : NO_TEXT;
        return either(all, ways.taking, both(all, ways.passing, beyond));
    }
    Operands operands = operands_of(all, &language, words[0]);
    Language result = derive(all, operands.items[0]);
    for (size_t i = 1; i < operands.count; i++)
        result = (words[0] == UNION ? either : both)(all, result, derive(all, operands.items[i]));
    return result;
}

Language language_after(Languages *all, Language language, int32_t before, int32_t next)
{
    all->before = before;
    all->next = next;
    return derive(all, language);
}

Language language_of(Languages *all, const TextTest *tests, size_t n_tests)
{
    for (Language constant = NO_TEXT; constant <= EMPTY_TEXT; constant++)
        store(all, (const uint32_t[]){CONSTANT, constant}, 2 * sizeof(uint32_t));
    Language passing = ANY_TEXT;
    for (size_t i = 0; i < n_tests && !all->b->status; i++) {
        Language any = NO_TEXT;
        for (const RegexBranch *branch = tests[i].regex->branches; branch; branch = branch->next) {
            const RegexItem *first = branch->first;
            any = either(all, any,
                         first ? sequence(all, first, first->count, EMPTY_TEXT) : EMPTY_TEXT);
        }
        passing = both(all, passing, tests[i].is_negated ? complement(all, any) : any);
    }
    return passing;
}

void languages_free(Languages *all)
{
    interner_free(&all->expressions);
    free(all->scratch);
}

bool regex_accepts(GrammarBuilder *b, const Regex *regex, Text text)
{
    Languages all = {b};
    Language rest = language_of(&all, &(TextTest){regex}, 1);
    int32_t before = TEXT_EDGE;
    while (text.length && rest != NO_TEXT && rest != ANY_TEXT) {
        Character c = utf8_first(text);
        rest = c.code < 0 ? NO_TEXT : language_after(&all, rest, before, c.code);
        before = c.code;
        text = text_from(text, c.length);
    }
    rest = language_after(&all, rest, before, TEXT_EDGE);
    languages_free(&all);
    return rest == ANY_TEXT;
}
