/* Reads tool calls as models write them. */
#ifndef CHAT_TOOLS_CALL_PARSER_H
#define CHAT_TOOLS_CALL_PARSER_H

#include "base/json_text.h"
#include "chat/tools/call_syntax.h"

typedef struct CallRules {
    CallFormat format;
    ToolList tools;
    bool single_call;   /* Calls after the first are dropped. */
    bool only_at_start; /* For an answer in JSON, whose strings may look like calls. */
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

#endif
