/* Writes a conversation in the shape that gander_turn_create() takes. The other APIs give a message
 * in several blocks or items, which gather here until the role changes. */
#ifndef SERVER_APIS_HISTORY_H
#define SERVER_APIS_HISTORY_H

#include "http/fields.h"

typedef struct History {
    TextBuffer json;
    const char *role; /* Of the message that is gathering, or NULL. */
    Text call_id;
    TextBuffer parts, thought, calls;
    bool is_marked;
} History;

History history_begin(void);

/* Ends the message before, unless it has this role. A tool's result, with `call_id`, always does.
 */
void history_speaker(History *history, const char *role, Text call_id);

/* Between two messages of the client's. Only the assistant's join, since they are one reply. */
void history_break(History *history);

/* With `is_marked`, later prompts are likely to share all up to there. */
void history_text(History *history, Text text, bool is_marked);
void history_thought(History *history, Text text);
void history_call(History *history, Text id, Text name, Text arguments);
void history_mark(History *history); /* The end of the message. */

/* Leaves the object open, for more members. The caller frees it. */
TextBuffer history_json(History *history);

/* Appends a tool to a list. `schema` may be NULL, and the tool's object is left open. */
void write_function(Problem *p, TextBuffer *out, json_object *tool, json_object *schema);
void write_forced_function(Problem *p, TextBuffer *out,
                           json_object *choice); /* As "tool_choice". */

/* Appends the member `key` of `object`, if it has one. */
void copy_member(TextBuffer *out, json_object *object, const char *key);

void refuse_part(Problem *p, Text type);

#endif
