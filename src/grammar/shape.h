/* A shape is a list of terms, all of which a value must fit. */
#ifndef GRAMMAR_SHAPE_H
#define GRAMMAR_SHAPE_H

#include "grammar/term.h"

enum { MAX_TERMS = 128 };

/* With no terms, it is any value. */
typedef struct Shape {
    const Term *terms[MAX_TERMS];
    uint8_t parents[MAX_TERMS]; /* The term that combines each, from 1; or 0. */
    size_t count;
} Shape;

/* A `term` of NULL adds nothing. False once the builder has failed. */
bool shape_add(Document *d, Shape *shape, const Term *term);
Limits shape_declared_limits(const Shape *shape);

/* Its `types` are those to write: with no "type", those that the other keywords speak of. */
Limits shape_limits(const Shape *shape);

/* The properties that an object's shape names, in the order in which they are written. */
typedef struct Properties {
    Interner names; /* A NUL follows each. */
    bool *is_required;
    Interner patterns;
} Properties;

Properties shape_properties(Document *d, const Shape *shape);
void properties_free(Properties *properties);

/* One key; or with a NULL name, those that are not named, and match just these patterns. */
typedef struct Key {
    const char *name;
    const Text *patterns;
    size_t n_patterns;
} Key;

bool key_has_pattern(Key key, Text pattern);

/* Adds what one term demands of a property. Returns whether any of its keywords applies. */
bool shape_add_property(Document *d, Shape *shape, const Term *term, Key key);

/* The terms for a property. They hold however the object's choices are made. */
Shape shape_of_property(Document *d, const Shape *object, Key key);

/* All the terms for a property or an item, of a shape whose choices are made. */
Shape shape_of_member(Document *d, const Shape *object, Key key);
Shape shape_of_item(Document *d, const Shape *array, size_t index);

/* The items from this index on have the same terms. */
size_t shape_n_first_items(const Shape *array);

/* The schema that "prefixItems" or "items" gives an item, or NULL. */
json_object *term_item(const Term *term, size_t index);

/* The values that are listed by enum or const, some of which may not be allowed after all. */
typedef struct Listing {
    const Term *term; /* NULL if none are. */
    size_t count;
} Listing;

Listing term_listing(const Term *term); /* The term may be NULL. */
Listing shape_listing(const Shape *shape);
json_object *listing_value(Listing listing, size_t index);
unsigned type_of_value(json_object *value);

/* Any value fits a NULL term. Once the builder has failed, results mean nothing. */
bool value_fits(Document *d, const Term *term, json_object *value);

/* For a value of the shape's listing. It leaves out the schemas that the terms combine, which the
 * shape's expansion has added. */
bool listed_value_fits(Document *d, const Shape *shape, json_object *value);

#endif
