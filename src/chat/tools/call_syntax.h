/* Tools and their calls, and how each format spells a call and its result. */
#ifndef CHAT_TOOLS_CALL_SYNTAX_H
#define CHAT_TOOLS_CALL_SYNTAX_H

#include "base/buffer.h"
#include "base/json.h"
#include "grammar/notation.h"

/* The ways in which models write a tool call. */
typedef enum CallFormat {
    CALLS_TAGGED_JSON,     /* Qwen2.5, Qwen3, Qwen3-Next: <tool_call>{"name", "arguments"} */
    CALLS_PARAMETERS,      /* Qwen3.5, Qwen3-Coder: <tool_call><function=NAME><parameter=KEY> */
    CALLS_DEEPSEEK_FENCED, /* V3 and R1: markers, the name, and fenced JSON */
    CALLS_DEEPSEEK_PLAIN,  /* V3.1: markers around the name and JSON */
    CALLS_DSML,            /* V3.2: invoke and parameter tags */
    CALLS_BARE_JSON,       /* Llama 3: {"name", "parameters"} */
    CALLS_TAGGED_LIST,     /* SmolLM2: <tool_call>[{"name", "arguments"}] */
    CALLS_MARKDOWN,        /* RWKV-7 G1: **Tool Call:** and fenced JSON */
    CALLS_FENCED_JSON,     /* RWKV-7's template of 2026: fenced JSON alone */
    CALLS_ARG_TAGS,        /* GLM-4.7: <tool_call>NAME<arg_key>KEY</arg_key><arg_value> */
    CALLS_ARG_LINES,       /* GLM-4.5: the same, on lines of their own */
    CALLS_NEMOTRON_LIST,   /* Nemotron Nano v2: <TOOLCALL>[{"name", "arguments"}] */
    CALLS_KIMI,            /* Kimi: markers around functions.NAME:NUMBER and JSON */
    CALLS_GEMMA,           /* Gemma 4: <|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>} */
    CALLS_PYTHONIC,        /* LFM2: markers around [NAME(KEY=VALUE)], or around a JSON list */
} CallFormat;

enum { N_CALL_FORMATS = CALLS_PYTHONIC + 1 };

#define TOOL_CALL "<tool_call>"
#define TOOL_CALL_END "</tool_call>"
#define PYTHONIC_BEGIN "<|tool_call_start|>"
#define PYTHONIC_END "<|tool_call_end|>"
#define DEEPSEEK_CALLS_BEGIN "<｜tool▁calls▁begin｜>"
#define DEEPSEEK_CALLS_END "<｜tool▁calls▁end｜>"
#define DEEPSEEK_CALL_BEGIN "<｜tool▁call▁begin｜>"
#define DEEPSEEK_CALL_END "<｜tool▁call▁end｜>"
#define DEEPSEEK_SEPARATOR "<｜tool▁sep｜>"
#define NEMOTRON_BEGIN "<TOOLCALL>"
#define NEMOTRON_END "</TOOLCALL>"
#define KIMI_CALLS_BEGIN "<|tool_calls_section_begin|>"
#define KIMI_CALLS_END "<|tool_calls_section_end|>"
#define KIMI_CALL_BEGIN "<|tool_call_begin|>"
#define KIMI_CALL_END "<|tool_call_end|>"
#define KIMI_ARGUMENTS "<|tool_call_argument_begin|>"
#define KIMI_PREFIX "functions."
#define GEMMA_BEGIN "<|tool_call>"
#define GEMMA_END "<tool_call|>"
#define GEMMA_PREFIX "call:"
#define DSML_OPEN "<｜DSML｜"
#define DSML_CLOSE "</｜DSML｜"
#define MARKDOWN_CALL "**Tool Call:**"
#define MARKDOWN_RESULT "### Tool Output"

typedef struct Tool {
    Text name;
    json_object *parameters; /* A JSON Schema, or NULL. */
    Text json;               /* The whole tool, as a template is shown it. */
    bool is_strict;          /* Its arguments must fit the schema, even if no call is demanded. */
} Tool;

typedef struct ToolList {
    const Tool *items;
    size_t count;
} ToolList;

const Tool *find_tool(ToolList tools, Text name); /* NULL if none has that name. */

typedef struct ToolCall {
    Text id, name;
    Text arguments; /* A JSON object. */
} ToolCall;

typedef struct CallSyntax {
    const char *trigger; /* What a well-formed call begins with. */
    /* A message's calls are `opening`, each call with `between` in between, and `closing`. */
    const char *opening, *before_name, *after_name, *after_arguments, *between, *closing;
    const char *parameter; /* An empty one, named KEY; NULL where arguments are JSON. */
    const char *before_result, *after_result;
    const char *stop; /* Where the model would go on to make up the result; or NULL. */
} CallSyntax;

const CallSyntax *call_syntax(CallFormat format);

/* How the format writes arguments that are one object. */
static inline Notation call_notation(CallFormat format)
{
    return format == CALLS_GEMMA ? NOTATION_GEMMA : NOTATION_JSON;
}

/* The tag that closes what the trigger opens. NULL if calls have no tags of their own. */
const char *call_closing_tag(CallFormat format);

/* Whether a special token with this spelling is part of the syntax. */
bool is_call_marker(CallFormat format, Text spelling);

/* Whether every format can hold this as the name of a function. */
bool is_function_name(Text name);

#endif
