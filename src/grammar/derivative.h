/* Follows regular expressions through a text by Brzozowski's derivatives. Unlike a grammar's paths,
 * these can be intersected and negated, which lookahead and several patterns for one text need. */
#ifndef GRAMMAR_DERIVATIVE_H
#define GRAMMAR_DERIVATIVE_H

#include "grammar/regex_tree.h"

/* A text passes if it matches, or with `is_negated` if it does not. */
typedef struct TextTest {
    const Regex *regex;
    bool is_negated;
} TextTest;

/* A set of texts: those that may still follow. Equal expressions have equal numbers. */
typedef uint32_t Language;
enum { NO_TEXT, ANY_TEXT, EMPTY_TEXT };

enum { TEXT_EDGE = -1 }; /* In place of the character before a text, or after it. */

/* Only `b` needs to be set at first. Once the builder has failed, results mean nothing. */
typedef struct Languages {
    GrammarBuilder *b;
    Interner expressions;
    uint32_t *scratch;
    size_t capacity;
    int32_t before, next; /* The characters on both sides of the place of this step. */
} Languages;

/* The texts that pass all the tests. */
Language language_of(Languages *all, const TextTest *tests, size_t n_tests);

/* What may follow the character `next`. For TEXT_EDGE, it is ANY_TEXT if the text may end here, and
 * otherwise NO_TEXT. */
Language language_after(Languages *all, Language language, int32_t before, int32_t next);
void languages_free(Languages *all);

bool regex_accepts(GrammarBuilder *b, const Regex *regex, Text text);

#endif
