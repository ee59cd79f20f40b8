/* Reads tool calls as models write them, slips included. Where a slip leaves the arguments in
 * doubt, there is no call. */
#ifndef CHAT_TOOLS_CALL_PARSER_H
#define CHAT_TOOLS_CALL_PARSER_H

#include "base/json_text.h"
#include "chat/tools/call_syntax.h"

typedef struct CallRules {
    CallFormat format;
    ToolList tools;
    bool single_call;    /* Calls after the first are dropped. */
    bool only_at_start;  /* For an answer in JSON, whose strings may look like calls. */
    bool is_constrained; /* A grammar shaped the reply, so it has no slips to mend. */
    bool streams;        /* A call is listed as soon as its arguments begin. */
} CallRules;

typedef enum TextEnd {
    TEXT_OPEN,  /* More may come. */
    TEXT_ENDED, /* Its writer ended it. */
    TEXT_CUT,   /* Its writer had more to say. */
} TextEnd;

/* What comes before and after the place where a call may begin. */
typedef struct CallContext {
    TextEnd end;
    bool starts_line;
    bool in_fence; /* In Markdown's code, where a call that lacks its tags is only an example. */
    bool in_list;  /* The call before ended with a comma. take_call() updates this. */
} CallContext;

typedef enum CallState {
    CALL_BROKEN,  /* The text is no call. */
    CALL_PARTIAL, /* More text will tell. The arguments so far are certain, but are not closed. */
    CALL_WHOLE,
} CallState;

/* Its arguments, and then its name, begin at `start` in the list's text. */
typedef struct ParsedCall {
    size_t start, arguments_length, name_length;
    CallState state;
    size_t answer_length; /* How much of the answer comes before it. */
} ParsedCall;

/* A zeroed CallList is empty. Any failed allocation shows in `text`. */
typedef struct CallList {
    ParsedCall *items;
    size_t count, capacity;
    TextBuffer text;
} CallList;

/* Whether take_call() need be tried at a byte that is not white space. */
bool may_begin_call(char byte, const CallContext *context);

/* Takes the call at the cursor. It is appended to `calls` if it is whole, or if it has got far
 * enough to be shown as it grows. After CALL_BROKEN the cursor is at the fault, or has not moved if
 * nothing there looks like a call. */
CallState take_call(TextCursor *c, const CallRules *rules, CallContext *context, CallList *calls);

ToolCall call_list_get(const CallList *calls, size_t index); /* Without an id. */
void call_list_truncate(CallList *calls, size_t count);

#endif
