/* From the shapes of a schema to rules. For schema.c and parameters.c. */
#ifndef GRAMMAR_COMPILER_H
#define GRAMMAR_COMPILER_H

#include "grammar/shape.h"

/* Only `d` needs to be set at first. */
typedef struct Compiler {
    Document d;
    Interner keys; /* The terms of each rule, so that it is made once and may recur. */
    NodeId *rules;
    size_t capacity;
} Compiler;

/* A rule for the JSON values of `types` that fit a shape whose choices are all made. */
NodeId compile_shape(Compiler *c, const Shape *shape, unsigned types);

/* The same for all the shapes that some terms come to. */
NodeId compile_terms(Compiler *c, const Shape *terms, unsigned types);

/* Defines the rules that are still only declared, and frees the compiler. */
void compiler_finish(Compiler *c);

/* The listed value at `index`, unless the shape does not allow it. */
bool allowed_value(Document *d, const Shape *shape, size_t index, json_object **value);

/* The properties that an object's shape names, in the order in which they are written. */
typedef struct Properties {
    Interner names;
    bool *is_required;
} Properties;

Properties properties_of(Document *d, const Shape *shape);
void properties_free(Properties *properties);

#endif
