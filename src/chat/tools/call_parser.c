#include "chat/tools/call_parser.h"

#include "chat/tools/parameter.h"

typedef struct CallParser {
    TextCursor *c;
    const CallRules *rules;
    CallList *calls;
} CallParser;

ToolCall call_list_get(const CallList *calls, size_t index)
{
    const ParsedCall *call = &calls->items[index];
    const char *name = text_buffer_view(&calls->text).bytes + call->start;
    return (ToolCall){.name = {name, call->name_length},
                      .arguments = {name + call->name_length, call->arguments_length}};
}

void call_list_truncate(CallList *calls, size_t count)
{
    calls->count = min_size(count, calls->count);
    const ParsedCall *last = calls->count ? &calls->items[calls->count - 1] : &(ParsedCall){0};
    if (!calls->text.failed)
        calls->text.length = last->start + last->name_length + last->arguments_length;
}

/* Lists the call whose name and arguments are the list's text from `start` on. */
static bool end_call(CallList *calls, size_t start, Text name)
{
    calls->text.failed |= !RESERVE(calls->items, calls->capacity, calls->count + 1);
    if (calls->text.failed)
        return false;
    calls->items[calls->count++] =
        (ParsedCall){start, name.length, calls->text.length - start - name.length};
    return true;
}

static bool add_call(CallParser *p, Text name, Text arguments)
{
    if (!is_function_name(name) || !text_starts_with(arguments, text_of("{")))
        return false;
    size_t start = p->calls->text.length;
    text_buffer_append(&p->calls->text, name);
    text_buffer_append(&p->calls->text, arguments);
    return end_call(p->calls, start, name);
}

/* Models often end the reply as soon as the arguments are whole. */
static bool take_closing(TextCursor *c, const char *marker)
{
    return take_after_space(c, marker) || c->rest.length == 0;
}

/* A name or key, which ends at `end`, on the same line. */
static bool take_word(TextCursor *c, const char *end, Text *word)
{
    Text start = c->rest;
    while (next_byte(c) >= ' ' && !text_starts_with(c->rest, text_of(end)))
        take_bytes(c, 1);
    *word = taken_since(c, start);
    return take_text(c, end);
}

static bool take_through(TextCursor *c, const char *end, Text *before)
{
    const char *found = text_search(c->rest, text_of(end));
    *before = take_bytes(c, found ? (size_t)(found - c->rest.bytes) : c->rest.length);
    return take_text(c, end);
}

static size_t count_members(Text object)
{
    TextCursor c = {text_from(object, 1)};
    size_t count = 0;
    for (Text part; json_take_value(&c, &part); take_after_space(&c, ","))
        count += take_after_space(&c, ":") && json_take_value(&c, &part);
    return count;
}

/* {"name": ..., "arguments": ...}, in either order. */
static bool take_call_object(CallParser *p)
{
    Text object;
    if (!json_take_value(p->c, &object))
        return false;
    Text name = json_text_member(object, "name");
    if (!text_starts_with(name, text_of("\"")))
        return false;
    name = text_slice(name, 1, name.length - 1);
    /* With no marker, only the name tells a call from an answer in JSON. */
    bool is_bare = p->rules->format == CALLS_BARE_JSON;
    if (is_bare && !find_tool(p->rules->tools, name))
        return false;
    Text arguments = json_text_member(object, "arguments");
    if (arguments.length == 0)
        arguments = json_text_member(object, "parameters");
    if (arguments.length == 0 && !is_bare && count_members(object) == 1)
        arguments = text_of("{}");
    return add_call(p, name, arguments);
}

/* One such object, or a list of them. */
static bool take_call_objects(CallParser *p)
{
    if (!take_after_space(p->c, "["))
        return take_call_object(p);
    do {
        if (!take_call_object(p))
            return false;
    } while (take_after_space(p->c, ","));
    return take_text(p->c, "]");
}

static bool take_fence(TextCursor *c)
{
    return take_after_space(c, "```json") || take_text(c, "```");
}

static bool take_deepseek_call(CallParser *p)
{
    TextCursor *c = p->c;
    Text name, arguments;
    bool is_fenced = p->rules->format == CALLS_DEEPSEEK_FENCED;
    if (!take_word(c, DEEPSEEK_SEPARATOR, &name))
        return false;
    /* In the fenced format that word was the call's type, and the name follows the separator. */
    if (is_fenced && !(take_word(c, "\n", &name) && take_fence(c)))
        return false;
    return json_take_value(c, &arguments) && (!is_fenced || take_closing(c, "```")) &&
           take_closing(c, DEEPSEEK_CALL_END) && add_call(p, name, arguments);
}

static Text without_framing(Text value)
{
    value = text_from(value, text_starts_with(value, text_of("\n")));
    value.length -= value.length && value.bytes[value.length - 1] == '\n';
    return value;
}

static bool take_qwen_parameter(CallParser *p, json_object *schema)
{
    Text key, value;
    if (!take_word(p->c, ">", &key) || !take_through(p->c, "</parameter>", &value))
        return false;
    json_write_key(&p->calls->text, key);
    write_parameter(&p->calls->text, schema, key, without_framing(value));
    return true;
}

static bool take_dsml_parameter(CallParser *p, json_object *schema)
{
    (void)schema;
    Text key, is_string, value;
    if (!take_word(p->c, "\"", &key) || !take_after_space(p->c, "string=\"") ||
        !take_word(p->c, "\">", &is_string) || !take_through(p->c, DSML_CLOSE "parameter>", &value))
        return false;
    json_type type;
    json_write_key(&p->calls->text, key);
    if (!text_equals(is_string, text_of("true")) && json_text_type(value, &type))
        text_buffer_append(&p->calls->text, value);
    else
        json_write_string(&p->calls->text, value);
    return true;
}

typedef struct TaggedSyntax {
    const char *after_name, *before_parameter, *after_parameters;
    bool (*take_parameter)(CallParser *p, json_object *schema);
} TaggedSyntax;

/* A name, and then each argument between tags of its own. */
static bool take_tagged_call(CallParser *p, const TaggedSyntax *syntax)
{
    Text name;
    if (!take_word(p->c, syntax->after_name, &name) || !is_function_name(name))
        return false;
    const Tool *tool = find_tool(p->rules->tools, name);
    json_object *schema = tool ? tool->parameters : NULL;
    TextBuffer *out = &p->calls->text;
    size_t start = out->length;
    text_buffer_append(out, name);
    append_string(out, "{");
    while (take_after_space(p->c, syntax->before_parameter)) {
        if (!syntax->take_parameter(p, schema))
            return false;
        append_string(out, ", ");
    }
    json_write_end(out, '}');
    return take_text(p->c, syntax->after_parameters) && end_call(p->calls, start, name);
}

static bool take_qwen_call(CallParser *p)
{
    static const TaggedSyntax qwen = {">", "<parameter=", "</function>", take_qwen_parameter};
    return take_tagged_call(p, &qwen);
}

static bool take_dsml_call(CallParser *p)
{
    static const TaggedSyntax dsml = {"\">", DSML_OPEN "parameter name=\"", DSML_CLOSE "invoke>",
                                      take_dsml_parameter};
    return take_tagged_call(p, &dsml);
}

/* One call or more, each after `before_each`. */
static bool take_group(CallParser *p, const char *before_each, bool (*take_call)(CallParser *),
                       const char *closing)
{
    bool found = false;
    for (; take_after_space(p->c, before_each); found = true)
        if (!take_call(p))
            return false;
    return found && take_closing(p->c, closing);
}

bool take_calls(TextCursor *c, const CallRules *rules, CallList *calls)
{
    CallParser p = {c, rules, calls};
    if (rules->format != CALLS_BARE_JSON) /* Its trigger is part of the JSON. */
        take_text(c, call_syntax(rules->format)->trigger);
    switch (rules->format) {
    case CALLS_TAGGED_JSON:
    case CALLS_TAGGED_LIST:
        return take_call_objects(&p) && take_closing(c, "</tool_call>");
    case CALLS_PARAMETERS:
        return take_group(&p, "<function=", take_qwen_call, "</tool_call>");
    case CALLS_DEEPSEEK_FENCED:
    case CALLS_DEEPSEEK_PLAIN:
        return take_group(&p, DEEPSEEK_CALL_BEGIN, take_deepseek_call, DEEPSEEK_CALLS_END);
    case CALLS_DSML:
        return take_group(&p, DSML_OPEN "invoke name=\"", take_dsml_call,
                          DSML_CLOSE "function_calls>");
    case CALLS_BARE_JSON:
        return take_call_object(&p);
    case CALLS_MARKDOWN:
        return take_fence(c) && take_call_objects(&p) && take_closing(c, "```");
    }
    return false;
}
