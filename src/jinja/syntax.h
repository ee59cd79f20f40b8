/* The tree of a template. */
#ifndef JINJA_SYNTAX_H
#define JINJA_SYNTAX_H

#include "jinja/value.h"

/* Each is shown with the fields that it uses. */
typedef enum NodeKind {
    NODE_CONSTANT,  /* value */
    NODE_NAME,      /* name */
    NODE_LIST,      /* [items] */
    NODE_TUPLE,     /* (items) */
    NODE_DICT,      /* {items}, each of which is subject: operand */
    NODE_ATTRIBUTE, /* subject.name */
    NODE_ITEM,      /* subject[operand] */
    NODE_SLICE,     /* subject[items], always three */
    NODE_CALL,      /* subject(items) */
    NODE_FILTER,    /* subject | name(items) */
    NODE_TEST,      /* subject is name(items) */
    NODE_KEYWORD,   /* name=operand, among arguments or parameters */
    NODE_SPREAD,    /* *operand or **operand, among arguments; op tells which */
    NODE_NOT,       /* not subject */
    NODE_SIGN,      /* op subject */
    NODE_AND,       /* subject and operand */
    NODE_OR,        /* subject or operand */
    NODE_BINARY,    /* subject op operand */
    NODE_COMPARE,   /* subject items, each of which is op operand */
    NODE_CHOICE,    /* subject if condition else otherwise */
    NODE_CAPTURE,   /* What body writes, as a string. */
    NODE_MACRO,     /* name(items) body */

    NODE_OUTPUT, /* {{ subject }} */
    NODE_IF,     /* if condition: body, else otherwise */
    NODE_FOR,    /* for target in subject if condition: body, else otherwise */
    NODE_SET,    /* set target = subject */
    NODE_WITH,   /* body, in a scope that begins with items, each a NODE_SET */
    NODE_BREAK,
    NODE_CONTINUE,
} NodeKind;

struct Node {
    NodeKind kind;
    Operator op;
    bool is_recursive; /* Of a loop. */
    size_t line;
    Text name;
    Value value;
    Node *subject, *operand, *condition, *target, *otherwise;
    Node *items, *body; /* The first of each; `next` leads to the rest. */
    Node *next;
};

/* The tree points into `source`. It is NULL after a failure. */
Node *parse_template(Render *r, Text source);

#endif
