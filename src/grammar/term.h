/* A term is one object of a JSON Schema, with its keywords checked and read once. It only points to
 * the schemas that it combines or contains, each of which is a term of its own. */
#ifndef GRAMMAR_TERM_H
#define GRAMMAR_TERM_H

#include "base/json.h"
#include "grammar/interner.h"
#include "grammar/numbers.h"

enum {
    TYPE_NULL = 1,
    TYPE_BOOLEAN = 2,
    TYPE_INTEGER = 4,
    TYPE_FRACTION = 8,
    TYPE_STRING = 16,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
    TYPE_ANY = 127,
};

/* What can be said of a value without looking inside it. */
typedef struct Limits {
    unsigned types;
    unsigned described; /* The types that keywords other than "type" speak of. */
    Bound low, high;
    Count length, n_items;
} Limits;

extern const Limits no_limits;
void limits_narrow(Limits *limits, const Limits *by);

/* A keyword that is absent is NULL. */
typedef struct Term {
    json_object *schema;
    uint32_t number;
    bool constrains; /* It rules out some values, even without the schemas it combines. */
    bool lists_values;
    Limits limits;
    json_object *target, *all_of, *any_of, *one_of;
    json_object *pattern, *format;
    json_object *properties, *required, *other_properties;
    json_object *first_items, *other_items;
} Term;

/* A whole schema. Only `b` and `root` need to be set at first. */
typedef struct Document {
    GrammarBuilder *b;
    json_object *root;
    const char *name; /* Of the function whose parameters it describes, or NULL. */
    Interner addresses;
    const Term **terms;
    size_t capacity;
    Arena arena;
} Document;

/* NULL once the builder has failed. */
const Term *document_term(Document *d, json_object *schema);
void document_free(Document *d);

/* Fails the builder with a message that begins with the path of `schema`. Returns NEVER. */
NodeId document_fail(Document *d, json_object *schema, gander_status status, const char *format,
                     ...) PRINTF_LIKE(4);

/* The length of an array that may be NULL. */
static inline size_t json_count(const json_object *array)
{
    return array ? json_object_array_length(array) : 0;
}

#endif
