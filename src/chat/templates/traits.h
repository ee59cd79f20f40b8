/* What a template does with tools and thoughts. It is found by trying, so it needs no model's name.
 */
#ifndef CHAT_TEMPLATES_TRAITS_H
#define CHAT_TEMPLATES_TRAITS_H

#include "chat/templates/template.h"
#include "chat/tools/call_format.h"

typedef struct TemplateTraits {
    const gander_template *chat_template;
    CallFormat format;
    /* What it does not print is written into the text of the messages. */
    bool prints_tools, prints_calls, prints_calls_after_prose, prints_results;
    bool wants_string_arguments;
    bool wants_null_content; /* In a message that has only calls. */
    bool thinks_unasked;     /* The model opens its thought itself. */
    bool tokens_merge;       /* It has more than a vocabulary of bytes. */
} TemplateTraits;

gander_status template_traits_find(const gander_template *chat_template, TemplateTraits *out,
                                   gander_error *err);

#endif
