#ifndef GRAMMAR_NOTATION_H
#define GRAMMAR_NOTATION_H

/* How values are written. */
typedef enum Notation {
    NOTATION_JSON,
    /* There is no white space, properties are sorted, keys are bare, and a string is raw text
     * between two GEMMA_QUOTEs, which must be the grammar's fence. */
    NOTATION_GEMMA,
    NOTATION_PYTHON,   /* JSON, or with single quotes around a value, True, False and None. */
    NOTATION_KEYWORDS, /* An object is (KEY=VALUE, ...). Only a call's outermost one is so. */
} Notation;

#define GEMMA_QUOTE "<|\"|>"
#define NOT_IN_BARE_KEY "\"',:<[\\]{}"

#endif
