/* The syntax of JSON, or of the builder's other notation for it, as parts of a grammar. */
#ifndef GRAMMAR_JSON_SYNTAX_H
#define GRAMMAR_JSON_SYNTAX_H

#include "base/json.h"
#include "grammar/characters.h"

/* How the builder's notation spells the characters of strings, and of keys. */
Spelling string_spelling(const GrammarBuilder *b);
Spelling key_spelling(const GrammarBuilder *b);

/* What begins or ends a string. */
NodeId grammar_quote(GrammarBuilder *b, NodeId next);

/* "true", "false" or "null", or what Python calls it. */
NodeId grammar_word(GrammarBuilder *b, const char *word, NodeId next);

/* Nothing, a space, or a new line and its indentation. */
NodeId grammar_gap(GrammarBuilder *b, NodeId next);

/* Each of these has a gap on its inner side, or after it. */
NodeId grammar_open_object(GrammarBuilder *b, NodeId next);
NodeId grammar_close_object(GrammarBuilder *b, NodeId next);
NodeId grammar_comma(GrammarBuilder *b, NodeId next);

/* Any text of `length` characters, without quotes. */
NodeId grammar_characters(GrammarBuilder *b, Count length, Spelling spelling, NodeId next);

/* The quote before a key, and the quote and colon after it. */
NodeId grammar_start_key(GrammarBuilder *b, NodeId next);
NodeId grammar_end_key(GrammarBuilder *b, NodeId next);

/* A key and its colon. */
NodeId grammar_key(GrammarBuilder *b, Text name, NodeId next);

/* The same for any key but `names`, which get sorted. */
NodeId grammar_other_key(GrammarBuilder *b, Text *names, size_t n_names, NodeId next);

/* Exactly `value`, with gaps. NEVER if it holds a number that json-c could not keep. */
NodeId grammar_constant(GrammarBuilder *b, json_object *value, NodeId next);

/* A JSON number's exact value. */
long double number_value(json_object *number);

#endif
