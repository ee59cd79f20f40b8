/* GBNF, llama.cpp's notation for grammars. */
#ifndef GRAMMAR_GBNF_H
#define GRAMMAR_GBNF_H

#include "grammar/grammar.h"

/* Builds all the rules of `source`, and returns the one named "root". */
NodeId gbnf_root(GrammarBuilder *b, Text source);

#endif
