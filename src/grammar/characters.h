/* Characters as bytes of a grammar: always whole UTF-8, and escaped where JSON needs it. */
#ifndef GRAMMAR_CHARACTERS_H
#define GRAMMAR_CHARACTERS_H

#include "grammar/grammar.h"

enum { LAST_CHARACTER = 0x10ffff };

typedef enum Spelling {
    SPELL_RAW,
    SPELL_JSON,
    SPELL_BARE,   /* Raw, but without the characters that a key needs quotes for. */
    SPELL_PYTHON, /* Between single quotes. */
} Spelling;

typedef struct CodeRange {
    int32_t first, last;
} CodeRange;

/* The ranges may overlap, and come in any order. */
typedef struct CharacterSet {
    CodeRange *ranges;
    size_t count;
    bool is_negated;
} CharacterSet;

#define ANY_CHARACTER ((CharacterSet){.is_negated = true})

/* For a set whose ranges are sorted, and do not overlap. */
bool character_set_has(CharacterSet set, int32_t code);

/* Ranges that grow. A zeroed RangeList is empty; its `items` are released with free(). */
typedef struct RangeList {
    CodeRange *items;
    size_t count, capacity;
} RangeList;

/* An empty range adds nothing. A lack of memory fails the builder. */
void range_list_add(GrammarBuilder *b, RangeList *list, int32_t first, int32_t last);

/* Sorts the ranges, and joins those that touch. */
void range_list_merge(RangeList *list);

/* One character of `set`, whose ranges get sorted. Each has one spelling, and of the control
 * characters only tab, line feed and return have any. */
NodeId grammar_character(GrammarBuilder *b, CharacterSet set, Spelling spelling, NodeId next);

/* Exactly `text`, spelled likewise. NEVER if it is not UTF-8, or holds the fence. */
NodeId grammar_spelled(GrammarBuilder *b, Text text, Spelling spelling, NodeId next);

#endif
