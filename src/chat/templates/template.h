#ifndef CHAT_TEMPLATES_TEMPLATE_H
#define CHAT_TEMPLATES_TEMPLATE_H

#include "chat/templates/effort.h"
#include "chat/templates/rwkv.h"
#include "gander/template.h"
#include "generate/sections.h"
#include "runtime/turn_end.h"

struct gander_template {
    const gander_tokenizer *tokenizer; /* Or NULL. */
    char *name;                        /* For messages. */
    Jinja *usual, *for_tools;          /* Few models have a second template for tools. */
    json_object *settings;             /* Defaults for variables, such as bos_token. */
    JinjaLimits limits;
    EffortSet quoted_efforts; /* The levels whose names its source has as strings. */
    ThoughtTags thought_tags;
    bool names_thought;       /* Its source has the tag that closes a thought. */
    bool joins_empty_thought; /* Its source has an empty thought, with no line break in it. */
    bool is_rwkv;             /* Turns end at a blank line, and not at a token. */
    TurnEnd stop; /* Its text ends a turn. It is empty where the model knows that end itself. */
};

/* Parsed variables. The caller releases `json` with json_object_put(). */
typedef struct Variables {
    json_object *json;
    time_t now;
} Variables;

/* The two halves of gander_template_encode(). The first may change the variables, and its caller
 * frees `out` even after a failure. */
gander_status prompt_render(const gander_template *chat_template, Variables variables,
                            Rendering *out, gander_error *err);
gander_status prompt_encode(const gander_template *chat_template, const Rendering *rendering,
                            gander_prompt **out, gander_error *err);

#endif
