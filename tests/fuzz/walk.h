/* Follows a grammar, for the targets that compile one. */
#ifndef FUZZ_WALK_H
#define FUZZ_WALK_H

#include "base/buffer.h"
#include "gander/grammar.h"

/* Appends a text whose first bytes are as near to `steering` as the grammar allows, and then its
 * shortest ending. False if that ending is long. */
bool walk_grammar(const gander_grammar *grammar, Text steering, TextBuffer *reply);

#endif
