/* Reads tool calls as models write them. */
#ifndef CHAT_TOOLS_CALL_PARSER_H
#define CHAT_TOOLS_CALL_PARSER_H

#include "chat/tools/call_syntax.h"
#include "chat/tools/json_text.h"

typedef struct CallRules {
    CallFormat format;
    json_object *tools; /* As OpenAI has them. */
    bool single_call;   /* Any after the first are dropped. */
    bool only_at_start; /* The answer is otherwise JSON, whose strings may hold anything. */
} CallRules;

/* Its name, and then its arguments, begin at `start` in the list's text. */
typedef struct ParsedCall {
    size_t start, name_length, arguments_length;
    size_t answer_length; /* How much of the answer comes before it. */
} ParsedCall;

/* A zeroed CallList is empty. Any failed allocation shows in `text`. */
typedef struct CallList {
    ParsedCall *items;
    size_t count, capacity;
    TextBuffer text;
} CallList;

/* Takes the calls that begin with the format's trigger at the cursor, and appends them. After a
 * failure the cursor is past the trigger, at the fault, and the list may hold some of them. */
bool take_calls(TextCursor *c, const CallRules *rules, CallList *calls);

ToolCall call_list_get(const CallList *calls, size_t index); /* Without an id. */
void call_list_truncate(CallList *calls, size_t count);

/* The "function" of the tool that has this name, or NULL. */
json_object *find_function(json_object *tools, Text name);

#endif
