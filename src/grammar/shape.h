/* A schema in disjunctive normal form. References, allOf, anyOf and oneOf are multiplied out, so
 * that a value fits a schema if it fits any of its shapes, and a shape if it fits all of its terms.
 */
#ifndef GRAMMAR_SHAPE_H
#define GRAMMAR_SHAPE_H

#include "grammar/term.h"

enum { MAX_TERMS = 64 };

/* With no terms, it is any value. */
typedef struct Shape {
    const Term *terms[MAX_TERMS];
    size_t count;
} Shape;

/* A `schema` of NULL adds nothing. False once the builder has failed. */
bool shape_add(Document *d, Shape *shape, json_object *schema);

/* Calls `visit` with each shape that the terms of `start` come to. A oneOf is refused unless its
 * branches are seen to exclude each other. */
typedef void ShapeVisitor(Document *d, const Shape *shape, void *user);
void shape_expand(Document *d, const Shape *start, ShapeVisitor *visit, void *user);

/* Its `types` are those to write: with no "type", those that the other keywords speak of. */
Limits shape_limits(const Shape *shape);

/* The terms for a property, or with a NULL name for any that is not declared; and for an item. */
Shape shape_of_property(Document *d, const Shape *object, const char *name);
Shape shape_of_item(Document *d, const Shape *array, size_t index);

/* The values that a shape lists by enum or const, some of which it may not allow after all. */
typedef struct Listing {
    const Term *term; /* NULL if it lists none. */
    size_t count;
} Listing;

Listing shape_listing(const Shape *shape);
json_object *listing_value(Listing listing, size_t index);
unsigned type_of_value(json_object *value);

/* For a value of the listing. It is unknown where a pattern, or the schemas of items or properties,
 * would decide. */
typedef enum Fit { FIT_NO, FIT_UNKNOWN, FIT_YES } Fit;
Fit shape_fit(Document *d, const Shape *shape, json_object *value);

#endif
