/* Chat templates: from messages and tools to a prompt. A template never changes, so threads may
 * share one. */
#ifndef GANDER_TEMPLATE_H
#define GANDER_TEMPLATE_H

#include "gander/tokenizer.h"

typedef struct gander_template gander_template;

/* In place of a file or a text, this names the format of RWKV World and G1 models. */
#define GANDER_TEMPLATE_RWKV "rwkv-world"

typedef struct gander_template_options {
    size_t size;
    /* Supplies bos_token and its like, and the template unless one is given below. It must outlive
     * the template. Without it, a template can render but not encode. */
    const gander_tokenizer *tokenizer;
    const char *file; /* Jinja, or a JSON file with a "chat_template". */
    const char *text; /* Jinja. */

    /* Rendering fails beyond these, whatever the template does. */
    size_t max_steps;  /* 20 million. */
    size_t max_depth;  /* 1000. Each level can take 1 KiB of stack. */
    size_t max_output; /* 16 MiB. Working memory is at most 64 MiB plus 12 times this. */
} gander_template_options;

/* GANDER_ERROR_NOT_FOUND means that there is no such file, or that the model has no template. */
GANDER_API gander_status gander_template_create(const gander_template_options *options,
                                                gander_template **out, gander_error *err);
GANDER_API void gander_template_free(gander_template *chat_template);

typedef struct gander_variables {
    size_t size;
    /* A JSON object: "messages", "tools", "add_generation_prompt", and whatever else the template
     * reads. As in transformers, "tools" and "documents" are none unless given. */
    const char *json;
    size_t length;
    const char *name; /* What errors call it. */
    int64_t time;     /* For strftime_now, in seconds since 1970; the present. */
} gander_variables;

/* Gives exactly what the template renders, and a NUL. The caller frees *text with gander_free().
 * A template that refuses the variables, or passes a limit, gives GANDER_ERROR_ARGUMENT. */
GANDER_API gander_status gander_template_render(const gander_template *chat_template,
                                                const gander_variables *variables, char **text,
                                                size_t *length, gander_error *err);

/* Later releases may append to this. */
typedef struct gander_prompt {
    const int32_t *tokens;
    size_t n_tokens;
    bool opens_thought; /* The reply begins within a thought, and has no <think> of its own. */
    bool ends_in_tag;   /* The prompt leaves the ">" of <think> or </think> to the model. */
    const char *const *stops; /* Texts that end a reply in this format. */
    size_t n_stops;
} gander_prompt;

/* Renders a prompt for the model. Only the template's own text can spell a special token: in the
 * variables, such a spelling stays text. Otherwise the ids are transformers', except that:
 *
 * - For RWKV, messages are trimmed, and lose their blank lines unless they are the assistant's.
 * - If "enable_thinking" is false and the template opens a thought anyway, it is closed.
 *
 * The caller frees *out, and with it all that it points to, with gander_free(). */
GANDER_API gander_status gander_template_encode(const gander_template *chat_template,
                                                const gander_variables *variables,
                                                gander_prompt **out, gander_error *err);

#endif
