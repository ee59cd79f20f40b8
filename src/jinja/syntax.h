/* From a template's text to tokens, and from those to a tree. */
#ifndef JINJA_SYNTAX_H
#define JINJA_SYNTAX_H

#include "jinja/value.h"

typedef enum LexemeKind {
    LEXEME_END,
    LEXEME_TEXT,     /* What lies between tags. */
    LEXEME_CONSTANT, /* A string or a number. */
    LEXEME_NAME,
    LEXEME_SYMBOL, /* An operator, a bracket, or one of {{ }} {% %}. */
} LexemeKind;

typedef struct Lexeme {
    LexemeKind kind;
    size_t line;
    Text spelling;
    Value value; /* Of a text or a constant. */
} Lexeme;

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

/* The parser shares a Render's arena, limits and sticky failure. After one it sees only the end. */
typedef struct Parser {
    Render *r;
    const Lexeme *at;
    size_t n_loops; /* That enclose this place. */
    Node spare;     /* Stands in for a node that could not be allocated. */
} Parser;

/* lexer.c. The result ends with LEXEME_END, even after a failure, unless it is NULL. It points into
 * `source`, and is released with free(). */
Lexeme *jinja_lex(Render *r, Text source);

/* literals.c. Each reads the constant at the start of `text`, and returns its length. */
size_t lex_string(Render *r, Text text, Value *out);
size_t lex_number(Render *r, Text text, Value *out);
Value own_string(Render *r, Text text);

/* parser.c */
const Lexeme *parser_peek(const Parser *p, size_t ahead);
bool parser_sees(const Parser *p, size_t ahead, const char *word); /* A name or a symbol. */
bool parser_takes(Parser *p, const char *word);
void parser_expect(Parser *p, const char *word);
Text parser_expect_name(Parser *p);
void parser_fail(Parser *p, const char *expected);
Node *parser_node(Parser *p, NodeKind kind, Node *subject);
Node **nodes_append(Node **end, Node *node); /* Returns the new end. */

/* parse_expression.c */
Node *parse_expression(Parser *p);
Node *parse_disjunction(Parser *p); /* An expression that leaves a following `if` alone. */
Node *parse_tuple(Parser *p, Node *(*parse_item)(Parser *p));
Node *parse_filter(Parser *p, Node *subject);
Node *parse_arguments(Parser *p); /* None, unless a parenthesis follows. */

/* parse_statement.c */
Node *parse_template(Parser *p);

#endif
