/* What a template does with tools and thoughts. gander finds out by rendering a sample
 * conversation, so it needs no list of models. */
#ifndef CHAT_TEMPLATES_TRAITS_H
#define CHAT_TEMPLATES_TRAITS_H

#include "chat/templates/template.h"
#include "chat/tools/call_syntax.h"

typedef struct TemplateTraits {
    const gander_template *chat_template;
    CallFormat format;
    /* Whatever the template does not print, gander writes into the content of the messages. */
    bool prints_tools, prints_calls, prints_calls_after_prose, prints_results;
    bool folds_results; /* It takes results as "tool_responses" of the message with the calls. */
    bool wants_string_arguments;
    bool wants_null_content; /* In a message that has only calls. */
    bool thinks_unasked;     /* The model opens its thought itself. */
    bool tokens_merge;       /* Some tokens are longer than a byte. */
    EffortSet efforts;       /* The levels that it knows. */
} TemplateTraits;

gander_status template_traits_find(const gander_template *chat_template, TemplateTraits *out,
                                   gander_error *err);

#endif
