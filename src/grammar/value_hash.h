/* Hashes the text of a JSON value, so that equal values hash alike however they are spelled. */
#ifndef GRAMMAR_VALUE_HASH_H
#define GRAMMAR_VALUE_HASH_H

#include "base/text.h"

/* The text must be a value that a grammar has matched. False if it is nested too deeply. */
bool hash_value(Text json, uint64_t *hash);

#endif
