/* The Jinja of chat templates, as transformers sets it up: sandboxed and immutable, with
 * trim_blocks, lstrip_blocks and loop controls. Failures name the template's line. */
#ifndef JINJA_JINJA_H
#define JINJA_JINJA_H

#include "base/buffer.h"
#include "base/json.h"

#include <time.h>

typedef struct Jinja Jinja; /* It never changes, so threads may share one. */

gander_status jinja_parse(Text source, Jinja **out, gander_error *err);
void jinja_free(Jinja *jinja);

typedef struct JinjaLimits {
    size_t steps;  /* Operations, where work on a long string or list counts as many. */
    size_t depth;  /* Statements, expressions and values within one another. */
    size_t output; /* Bytes of the result, and of any string on the way. */
} JinjaLimits;

typedef struct JinjaInput {
    json_object *data; /* Variables. */
    /* More variables, which `data` overrides. Their strings count as the template's own. */
    json_object *settings;
    const char *const *own_words; /* So do strings in `data` that equal one of these. NULL last. */
    time_t now;
    JinjaLimits limits;
} JinjaInput;

/* A text, and for each byte whether it is the template's own (1) or came from the data (0). */
typedef struct Rendering {
    TextBuffer text, own;
} Rendering;

/* Appends to `out`. */
gander_status jinja_render(const Jinja *jinja, const JinjaInput *input, Rendering *out,
                           gander_error *err);
void rendering_free(Rendering *rendering);

#endif
