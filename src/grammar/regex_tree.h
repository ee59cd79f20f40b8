/* Regular expressions, read into trees. */
#ifndef GRAMMAR_REGEX_TREE_H
#define GRAMMAR_REGEX_TREE_H

#include "grammar/characters.h"

/* Anchors and word boundaries are read as the lookaround that they stand for. */
typedef enum ItemKind {
    ITEM_CHARACTER,
    ITEM_GROUP,
    ITEM_LOOKAHEAD,
    ITEM_LOOKBEHIND, /* Each branch of its group is one character. */
} ItemKind;

typedef struct RegexItem {
    ItemKind kind;
    bool is_negated; /* For lookaround. */
    struct RegexBranch *group;
    CharacterSet set; /* Its ranges are sorted, and do not touch. */
    Count count;
    struct RegexItem *previous, *next;
} RegexItem;

typedef struct RegexBranch {
    RegexItem *first, *last;
    struct RegexBranch *next;
} RegexBranch;

/* It describes whole texts. */
typedef struct Regex {
    RegexBranch *branches;
    bool has_lookaround;
} Regex;

enum {
    /* Where the pattern has no anchor, any text may lie around the match. */
    REGEX_SEARCH = 1,
    /* Validators disagree on details, such as what \d and \w match beyond ASCII. A tree matches
     * what all of them would, or with this flag what any of them would. */
    REGEX_GENEROUS = 2,
};

/* The tree lives in `arena`. NULL means that the builder has failed, or else *lacking names what
 * the pattern would need. */
const Regex *regex_parse(GrammarBuilder *b, Text pattern, unsigned flags, Arena *arena,
                         const char **lacking);

/* The tree that matches exactly these texts. NULL once the builder has failed. */
const Regex *regex_of_texts(GrammarBuilder *b, const Text *texts, size_t n_texts, Arena *arena);

#endif
