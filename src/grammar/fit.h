/* Validates the values that a schema itself lists, such as those of an enum. */
#ifndef GRAMMAR_FIT_H
#define GRAMMAR_FIT_H

#include "grammar/shape.h"

/* Any value fits a NULL term. Once the builder has failed, results mean nothing. */
bool value_fits(Document *d, const Term *term, json_object *value);

/* For a value of the shape's listing. It leaves out the schemas that the terms combine, which the
 * shape's expansion has added. */
bool listed_value_fits(Document *d, const Shape *shape, json_object *value);

#endif
