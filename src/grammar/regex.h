/* Regular expressions without backreferences or lookaround, as parts of a grammar. */
#ifndef GRAMMAR_REGEX_H
#define GRAMMAR_REGEX_H

#include "grammar/characters.h"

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

/* Reads a pattern that, where it has no anchor, matches any text around itself. NULL is a failure
 * of the builder, or else *lacking names what the pattern would need. */
RegexBranch *regex_parse(GrammarBuilder *b, Text pattern, Arena *arena, const char **lacking);

/* The matches that have `length` characters. If it sets *lacking, they could not be built. */
NodeId regex_matches(GrammarBuilder *b, Text pattern, Count length, Spelling spelling, NodeId next,
                     const char **lacking);

/* The same, for gander's own patterns. */
NodeId grammar_regex(GrammarBuilder *b, const char *pattern, NodeId next);

#endif
