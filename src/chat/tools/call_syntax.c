#include "chat/tools/call_syntax.h"

#define TAGGED_RESULT .before_result = "<tool_response>\n", .after_result = "\n</tool_response>"
#define DEEPSEEK_RESULT \
    .before_result = "<｜tool▁output▁begin｜>", .after_result = "<｜tool▁output▁end｜>"

static const CallSyntax syntaxes[N_CALL_FORMATS] = {
    [CALLS_TAGGED_JSON] = {"<tool_call>", "", "<tool_call>\n{\"name\": \"",
                           "\", \"arguments\": ", "}\n</tool_call>", "\n", "", TAGGED_RESULT},
    [CALLS_PARAMETERS] = {"<tool_call>", "", "<tool_call>\n<function=", ">\n",
                          "</function>\n</tool_call>", "\n", "",
                          "<parameter=KEY>\n\n</parameter>\n", TAGGED_RESULT},
    [CALLS_DEEPSEEK_FENCED] = {DEEPSEEK_CALLS_BEGIN, DEEPSEEK_CALLS_BEGIN,
                               DEEPSEEK_CALL_BEGIN "function" DEEPSEEK_SEPARATOR, "\n```json\n",
                               "\n```" DEEPSEEK_CALL_END, "\n", DEEPSEEK_CALLS_END,
                               DEEPSEEK_RESULT},
    [CALLS_DEEPSEEK_PLAIN] = {DEEPSEEK_CALLS_BEGIN, DEEPSEEK_CALLS_BEGIN, DEEPSEEK_CALL_BEGIN,
                              DEEPSEEK_SEPARATOR, DEEPSEEK_CALL_END, "", DEEPSEEK_CALLS_END,
                              DEEPSEEK_RESULT},
    [CALLS_DSML] = {DSML_OPEN "function_calls>", DSML_OPEN "function_calls>\n",
                    DSML_OPEN "invoke name=\"", "\">\n", DSML_CLOSE "invoke>\n", "",
                    DSML_CLOSE "function_calls>",
                    DSML_OPEN "parameter name=\"KEY\" string=\"true\">" DSML_CLOSE "parameter>\n",
                    "<result>", "</result>"},
    [CALLS_BARE_JSON] = {"{", "", "{\"name\": \"", "\", \"parameters\": ", "}", "\n", "",
                         TAGGED_RESULT},
    [CALLS_TAGGED_LIST] = {"<tool_call>", "<tool_call>[", "{\"name\": \"", "\", \"arguments\": ",
                           "}", ", ", "]</tool_call>", TAGGED_RESULT, .stop = "</tool_call>\n\n"},
    [CALLS_MARKDOWN] = {MARKDOWN_CALL, "", MARKDOWN_CALL "\n```json\n{\"name\": \"",
                        "\", \"arguments\": ", "}\n```", "\n", "", NULL, MARKDOWN_RESULT "\n", "",
                        "\n" MARKDOWN_RESULT},
    [CALLS_FENCED_JSON] = {"```json", "", "```json\n{\"name\": \"", "\", \"arguments\": ", "}\n```",
                           "\n ", "", NULL, "Function output:\n", ""},
    [CALLS_ARG_TAGS] = {TOOL_CALL, "", TOOL_CALL, "", TOOL_CALL_END, "", "",
                        "<arg_key>KEY</arg_key><arg_value></arg_value>", TAGGED_RESULT},
    [CALLS_ARG_LINES] = {TOOL_CALL, "", TOOL_CALL, "\n", TOOL_CALL_END, "\n", "",
                         "<arg_key>KEY</arg_key>\n<arg_value></arg_value>\n", TAGGED_RESULT},
    [CALLS_NEMOTRON_LIST] = {NEMOTRON_BEGIN, NEMOTRON_BEGIN "[", "{\"name\": \"",
                             "\", \"arguments\": ", "}", ", ", "]" NEMOTRON_END, NULL,
                             "<TOOL_RESPONSE>[", "]</TOOL_RESPONSE>"},
    /* A colon and the call's number in the conversation follow its name. */
    [CALLS_KIMI] = {KIMI_CALLS_BEGIN, KIMI_CALLS_BEGIN, KIMI_CALL_BEGIN KIMI_PREFIX, KIMI_ARGUMENTS,
                    KIMI_CALL_END, "", KIMI_CALLS_END, TAGGED_RESULT},
    [CALLS_GEMMA] = {GEMMA_BEGIN, "", GEMMA_BEGIN GEMMA_PREFIX, "", GEMMA_END, "", "", NULL,
                     "<|tool_response>", "<tool_response|>", "<|tool_response>"},
    /* LFM2 also knows calls in JSON, so gander writes those. */
    [CALLS_PYTHONIC] = {PYTHONIC_BEGIN, PYTHONIC_BEGIN "[", "{\"name\": \"",
                        "\", \"arguments\": ", "}", ", ", "]" PYTHONIC_END, NULL,
                        "<|tool_response_start|>", "<|tool_response_end|>"},
};

const CallSyntax *call_syntax(CallFormat format)
{
    return &syntaxes[format];
}

const char *call_closing_tag(CallFormat format)
{
    static const char *const pairs[][2] = {
        {TOOL_CALL, TOOL_CALL_END},
        {DEEPSEEK_CALLS_BEGIN, DEEPSEEK_CALLS_END},
        {DSML_OPEN "function_calls>", DSML_CLOSE "function_calls>"},
        {PYTHONIC_BEGIN, PYTHONIC_END},
        {NEMOTRON_BEGIN, NEMOTRON_END},
        {KIMI_CALLS_BEGIN, KIMI_CALLS_END},
        {GEMMA_BEGIN, GEMMA_END},
    };
    for (size_t i = 0; i < COUNT_OF(pairs); i++)
        if (strcmp(syntaxes[format].trigger, pairs[i][0]) == 0)
            return pairs[i][1];
    return NULL;
}

bool is_call_marker(CallFormat format, Text spelling)
{
    const CallSyntax *s = &syntaxes[format];
    const char *const parts[] = {s->opening,         s->before_name, s->after_name,
                                 s->after_arguments, s->closing,     s->parameter};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        if (parts[i] && text_search(text_of(parts[i]), spelling))
            return true;
    return format == CALLS_GEMMA && text_is(spelling, GEMMA_QUOTE);
}

bool is_function_name(Text name)
{
    enum { LONGEST_NAME = 1024 };
    for (size_t i = 0; i < name.length; i++)
        if ((uint8_t)name.bytes[i] < ' ' || strchr("\"\\<>", name.bytes[i]))
            return false;
    return name.length && name.length <= LONGEST_NAME;
}

const Tool *find_tool(ToolList tools, Text name)
{
    for (size_t i = 0; i < tools.count; i++)
        if (text_equals(tools.items[i].name, name))
            return &tools.items[i];
    return NULL;
}
