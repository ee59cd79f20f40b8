/* How each format spells tool calls and their results. */
#ifndef CHAT_TOOLS_CALL_SYNTAX_H
#define CHAT_TOOLS_CALL_SYNTAX_H

#include "base/buffer.h"
#include "chat/tools/call_format.h"

enum { N_CALL_FORMATS = CALLS_MARKDOWN + 1 };

#define DEEPSEEK_CALLS_BEGIN "<｜tool▁calls▁begin｜>"
#define DEEPSEEK_CALLS_END "<｜tool▁calls▁end｜>"
#define DEEPSEEK_CALL_BEGIN "<｜tool▁call▁begin｜>"
#define DEEPSEEK_CALL_END "<｜tool▁call▁end｜>"
#define DEEPSEEK_SEPARATOR "<｜tool▁sep｜>"
#define DSML_OPEN "<｜DSML｜"
#define DSML_CLOSE "</｜DSML｜"
#define MARKDOWN_CALL "**Tool Call:**"
#define MARKDOWN_RESULT "### Tool Output"

typedef struct ToolCall {
    Text id, name;
    Text arguments; /* A JSON object. */
} ToolCall;

typedef struct CallSyntax {
    const char *trigger; /* No call begins without it. */
    /* A message's calls are `opening`, each call with `between` in between, and `closing`. */
    const char *opening, *before_name, *after_name, *after_arguments, *between, *closing;
    const char *parameter; /* An example of one; NULL where arguments are JSON. */
    const char *before_result, *after_result;
    const char *stop; /* Where the model would go on to make up the result; or NULL. */
} CallSyntax;

const CallSyntax *call_syntax(CallFormat format);

/* Whether a special token with this spelling is part of the syntax. */
bool is_call_marker(CallFormat format, Text spelling);

/* Whether every format can hold this as the name of a function. */
bool is_function_name(Text name);

#endif
