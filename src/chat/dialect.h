/* What a template does with tools and thoughts. It is found by trying, so it needs no model's name.
 */
#ifndef CHAT_DIALECT_H
#define CHAT_DIALECT_H

#include "chat/call_format.h"
#include "chat/template.h"

typedef struct Dialect {
    const gander_template *chat_template;
    CallFormat format;
    /* What it does not print is written into the text of the messages. */
    bool prints_tools, prints_calls, prints_calls_after_prose, prints_results;
    bool wants_string_arguments;
    bool wants_null_content; /* In a message that has only calls. */
    bool thinks_unasked;     /* The model opens its thought itself. */
    bool tokens_merge;       /* It has more than a vocabulary of bytes. */
} Dialect;

gander_status dialect_find(const gander_template *chat_template, Dialect *out, gander_error *err);

#endif
