/* Finds the schema that a "$ref" names, within the same document. */
#ifndef GRAMMAR_REFERENCE_H
#define GRAMMAR_REFERENCE_H

#include "base/json.h"
#include "grammar/grammar.h"

/* A schema that names no draft is read as the latest. */
typedef enum Draft {
    DRAFT_3,
    DRAFT_4,
    DRAFT_6,
    DRAFT_7,
    DRAFT_2019,
    DRAFT_2020,
    DRAFT_UNNAMED,
} Draft;

Draft draft_of(json_object *root);

/* It is zeroed at first, and filled when the first reference is followed. */
typedef struct References {
    Memo schemas; /* By the URIs that ids and anchors give them. */
    Memo bases;   /* For the address of a schema with a "$ref", the URI that it is relative to. */
    Arena arena;
} References;

/* False if the "$ref" of `schema` names another document. *out is NULL if it leads nowhere. */
bool reference_follow(GrammarBuilder *b, References *references, json_object *root,
                      json_object *schema, json_object **out);
void references_free(References *references);

#endif
