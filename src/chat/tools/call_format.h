/* The ways in which models write a tool call. */
#ifndef CHAT_TOOLS_CALL_FORMAT_H
#define CHAT_TOOLS_CALL_FORMAT_H

typedef enum CallFormat {
    CALLS_TAGGED_JSON,     /* Qwen2.5, Qwen3, Qwen3-Next: <tool_call>{"name", "arguments"} */
    CALLS_PARAMETERS,      /* Qwen3.5, Qwen3-Coder: <tool_call><function=NAME><parameter=KEY> */
    CALLS_DEEPSEEK_FENCED, /* V3 and R1: markers, the name, and fenced JSON */
    CALLS_DEEPSEEK_PLAIN,  /* V3.1: markers around the name and JSON */
    CALLS_DSML,            /* V3.2: invoke and parameter tags */
    CALLS_BARE_JSON,       /* Llama 3: {"name", "parameters"} */
    CALLS_TAGGED_LIST,     /* SmolLM2: <tool_call>[{"name", "arguments"}] */
    CALLS_MARKDOWN,        /* RWKV-7 G1: **Tool Call:** and fenced JSON */
} CallFormat;

#endif
