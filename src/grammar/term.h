/* A term is one object of a JSON Schema, with its keywords checked and read once. It only points to
 * the schemas that it combines or contains, each of which is a term of its own. */
#ifndef GRAMMAR_TERM_H
#define GRAMMAR_TERM_H

#include "base/json.h"
#include "grammar/interner.h"
#include "grammar/numbers.h"
#include "grammar/reference.h"
#include "grammar/regex_tree.h"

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
    Count length, n_items, n_properties;
} Limits;

extern const Limits no_limits;
void limits_narrow(Limits *limits, const Limits *by);

enum { N_DEPENDENCY_KEYWORDS = 3 };

/* Validators disagree on details, such as a keyword from another draft. So a schema is read in two
 * ways: a strict term allows what all of them would, and a lenient one what any of them would. A
 * reply must fit strict terms, and must not fit lenient ones.
 *
 * A keyword that is absent is NULL. */
typedef struct Term {
    json_object *schema; /* NULL for a derived term. */
    uint32_t number;
    bool is_lenient;
    bool constrains; /* It rules out some values, even without the schemas it combines. */
    bool combines;
    bool lists_values, has_constant, is_set;
    Limits limits;
    json_object *values, *constant;
    json_object *target, *all_of, *any_of, *one_of, *negated, *condition, *then, *otherwise;
    json_object *dependencies[N_DEPENDENCY_KEYWORDS];
    const char *tag; /* The property that OpenAPI's "discriminator" names. */
    json_object *divisor, *pattern, *format;
    json_object *properties, *required, *pattern_properties, *other_properties, *names;
    json_object *first_items, *other_items, *contained;
    Count n_contained;
    json_object *unevaluated_properties, *unevaluated_items;

    /* Only derived terms have these. */
    const struct Term *avoided; /* The value must not fit this, in ways that are yet to be found. */
    const struct Term *unfit;   /* The same, where this term or the shape lists its values. */
    json_object *unmatched;     /* A pattern that a string must not match. */
    const char *name;           /* A property, which must fit `member` if there is one. */
    bool needs_name;
    const struct Term *member;
    uint32_t index; /* The item that must fit `item`, or UNBOUNDED for all. */
    const struct Term *item;
} Term;

/* A whole schema. Only `b` and `root` need to be set at first. */
typedef struct Document {
    GrammarBuilder *b;
    json_object *root;
    const char *name; /* Of the function whose parameters it describes, or NULL. */
    References references;
    Memo terms; /* By their numbers. */
    Memo patterns, strings, verdicts;
    Interner names;
    size_t depth; /* Of the calls that follow references. */
    Arena arena;
} Document;

/* These return NULL for a NULL schema, and once the builder has failed. */
const Term *document_term(Document *d, json_object *schema, bool is_lenient);

static inline const Term *term_within(Document *d, const Term *outer, json_object *schema)
{
    return document_term(d, schema, outer->is_lenient);
}

/* For a schema that a value of `outer` must not fit. */
static inline const Term *term_against(Document *d, const Term *outer, json_object *schema)
{
    return document_term(d, schema, !outer->is_lenient);
}

/* Terms that no schema spells out. Most are one way not to fit the `rival`. */
typedef enum DemandKind {
    DEMAND_TYPES, /* One of the types in `number`. */
    DEMAND_AVOID,
    DEMAND_UNFIT,
    DEMAND_UNMATCHED,
    DEMAND_BELOW,   /* For the type in `number`: a value or size under the rival's least... */
    DEMAND_ABOVE,   /* ...or over its most. */
    DEMAND_ABSENT,  /* Of the property `name`. */
    DEMAND_PRESENT, /* Likewise, with a value that does not fit the rival if there is one. */
    DEMAND_ITEM,    /* An item at `number` that does not fit the rival. UNBOUNDED is every item. */
} DemandKind;

typedef struct Demand {
    uint32_t kind, number;
    const Term *rival;
    const char *name;
} Demand;

/* Equal demands give the same term. NULL once the builder has failed. */
const Term *document_derive(Document *d, Demand demand);

/* The tree of a pattern in `term`, with REGEX_GENEROUS if so asked. If the pattern cannot be read,
 * it returns NULL, and for a strict term it also fails the builder. */
const Regex *document_regex(Document *d, const Term *term, Text pattern, bool is_generous);

/* Counts a level of recursion in `depth`, which the caller takes back. False if it is too deep. */
bool document_descend(Document *d, const Term *term);
void document_free(Document *d);

/* Fails the builder with a message that begins with the path of `schema`. Returns NEVER. */
NodeId document_fail(Document *d, json_object *schema, gander_status status, const char *format,
                     ...) PRINTF_LIKE(4);

/* The length of an array that may be NULL. */
static inline size_t json_count(const json_object *array)
{
    return array ? json_object_array_length(array) : 0;
}

/* The first member of an object that may be NULL. */
static inline struct lh_entry *json_first(const json_object *object)
{
    return object ? json_object_get_object(object)->head : NULL;
}

static inline const char *json_name_at(const json_object *names, size_t index)
{
    return json_object_get_string(json_object_array_get_idx(names, index));
}

#endif
