/* Puts a schema in disjunctive normal form. References, choices and conditions are multiplied out,
 * so that a value fits the schema if it fits any of its shapes. A schema that the value must not
 * fit, such as another branch of a oneOf, becomes a choice among the ways to break it. */
#ifndef GRAMMAR_EXPANSION_H
#define GRAMMAR_EXPANSION_H

#include "grammar/shape.h"

/* Calls `visit` with each shape that the terms of `start` come to. The visitor may write only
 * values of `types`. The shapes may leave out values that fit, but allow none that does not. */
typedef void ShapeVisitor(Document *d, const Shape *shape, void *user);
void shape_expand(Document *d, const Shape *start, unsigned types, ShapeVisitor *visit, void *user);

#endif
