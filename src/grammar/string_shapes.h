/* The strings that fit a shape: their length, pattern and format. */
#ifndef GRAMMAR_STRING_SHAPES_H
#define GRAMMAR_STRING_SHAPES_H

#include "grammar/characters.h"
#include "grammar/shape.h"

/* Without quotes. */
NodeId string_contents(Document *d, const Shape *shape, Spelling spelling, NodeId next);

/* Whether only their length is limited. */
bool strings_are_free(const Shape *shape);
bool strings_have_pattern(const Shape *shape);

#endif
