/* The strings that fit a shape: their length, pattern and format. */
#ifndef GRAMMAR_STRING_SHAPES_H
#define GRAMMAR_STRING_SHAPES_H

#include "grammar/derivative.h"
#include "grammar/shape.h"

/* Without quotes. */
NodeId string_contents(Document *d, const Shape *shape, Spelling spelling, NodeId next);

/* A rule for the keys that fit the shape and pass the other tests. Each has one spelling. */
NodeId key_contents(Document *d, const Shape *shape, const TextTest *others, size_t n_others);

/* Whether only their length is limited. */
bool strings_are_free(const Shape *shape);
bool strings_have_pattern(const Shape *shape);

#endif
