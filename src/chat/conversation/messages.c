#include "chat/conversation/messages.h"

enum { MOST_TOOLS = 4096, MOST_MESSAGES = 100000 };

typedef struct MessageReader {
    Conversation *conversation;
    TextBuffer text; /* Of the message at hand. */
    gander_error *err;
} MessageReader;

static void mark(Conversation *c, Position position)
{
    if (c->n_marks == MOST_MARKS)
        memmove(c->marks, c->marks + 1, --c->n_marks * sizeof *c->marks);
    c->marks[c->n_marks++] = position;
}

static bool is_marked(const Field *field)
{
    return json_member(field->value, "cache_control") != NULL;
}

gander_status read_function(const Field *parent, Field *function, Text *name, gander_error *err)
{
    Field field;
    TRY(field_expect(parent, json_type_object, err));
    TRY(field_optional(parent, "type", json_type_string, &field, err));
    if (field.value && !field_equals(&field, "function"))
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "%s: \"%.*s\" is not supported; only \"function\" is", field.path,
                    TEXT_SHOWN(json_string_text(field.value)));
    TRY(field_required(parent, "function", json_type_object, function, err));
    TRY(field_required(function, "name", json_type_string, &field, err));
    *name = json_string_text(field.value);
    if (!is_function_name(*name))
        return FAIL_FIELD(err, &field, "a short name on one line, with none of \" \\ < >");
    return GANDER_OK;
}

gander_status read_tools(Conversation *c, const Field *request, gander_error *err)
{
    Field tools, function, field;
    TRY(field_optional(request, "tools", json_type_array, &tools, err));
    if (field_count(&tools) > MOST_TOOLS)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "tools: there are %zu, but at most %d can be",
                    field_count(&tools), MOST_TOOLS);
    for (size_t i = 0; i < field_count(&tools); i++) {
        Field tool = field_item(&tools, i);
        Text name;
        TRY(read_function(&tool, &function, &name, err));
        TRY(field_optional(&function, "description", json_type_string, &field, err));
        TRY(field_optional(&function, "parameters", json_type_object, &field, err));
        if (is_marked(&tool))
            mark(c, (Position){i, .is_tool = true});
        c->tools = tools.value;
    }
    return GANDER_OK;
}

static gander_status read_role(const Field *message, Role *role, gander_error *err)
{
    static const struct {
        const char *name;
        Role role;
    } roles[] = {{"system", ROLE_SYSTEM}, {"developer", ROLE_SYSTEM},
                 {"user", ROLE_USER},     {"assistant", ROLE_ASSISTANT},
                 {"tool", ROLE_TOOL},     {"function", ROLE_TOOL}};
    Field field = field_member(message, "role");
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        if (field_equals(&field, roles[i].name)) {
            *role = roles[i].role;
            return GANDER_OK;
        }
    return FAIL_FIELD(err, &field, "system, developer, user, assistant or tool");
}

/* Claude Code begins with a line that differs in every request, and means nothing to a model. */
static void add_text(MessageReader *r, Role role, Text text)
{
    while (text.length) {
        const char *end = role == ROLE_SYSTEM ? memchr(text.bytes, '\n', text.length) : NULL;
        Text line = text_slice(text, 0, end ? (size_t)(end + 1 - text.bytes) : text.length);
        if (role != ROLE_SYSTEM || !text_starts_with(line, text_of("x-anthropic-billing-header")))
            text_buffer_append(&r->text, line);
        text = text_from(text, line.length);
    }
}

static void mark_text(MessageReader *r)
{
    mark(r->conversation, (Position){r->conversation->n_messages, r->text.length});
}

static gander_status read_part(MessageReader *r, Role role, const Field *part)
{
    Field type, text;
    TRY(field_expect(part, json_type_object, r->err));
    TRY(field_required(part, "type", json_type_string, &type, r->err));
    bool is_refusal = field_equals(&type, "refusal");
    if (!is_refusal && !field_equals(&type, "text"))
        return FAIL(r->err, GANDER_ERROR_UNSUPPORTED,
                    "%s: a part of type \"%.*s\" is not supported; send only text", part->path,
                    TEXT_SHOWN(json_string_text(type.value)));
    TRY(field_required(part, is_refusal ? "refusal" : "text", json_type_string, &text, r->err));
    add_text(r, role, json_string_text(text.value));
    if (is_marked(part))
        mark_text(r);
    return GANDER_OK;
}

static gander_status read_content(MessageReader *r, Role role, const Field *message)
{
    Field content = field_member(message, "content");
    bool may_be_null = role == ROLE_ASSISTANT || role == ROLE_TOOL;
    if (json_object_is_type(content.value, json_type_string))
        add_text(r, role, json_string_text(content.value));
    else if (content.value ? !json_object_is_type(content.value, json_type_array) : !may_be_null)
        return FAIL_FIELD(r->err, &content, "a string or a list of parts");
    for (size_t i = 0; i < field_count(&content); i++) {
        Field part = field_item(&content, i);
        TRY(read_part(r, role, &part));
    }
    return GANDER_OK;
}

/* Moves the reader's text to where it lasts. */
static gander_status keep_text(MessageReader *r, Text *out)
{
    Text text = text_buffer_view(&r->text);
    *out = (Text){arena_string(&r->conversation->arena, text.bytes, text.length), text.length};
    r->text.length = 0;
    return out->bytes && !r->text.failed ? GANDER_OK : FAIL_MEMORY(r->err);
}

static gander_status read_string(const Field *object, const char *key, Text *out, gander_error *err)
{
    Field field;
    TRY(field_optional(object, key, json_type_string, &field, err));
    if (field.value)
        *out = json_string_text(field.value);
    return GANDER_OK;
}

static gander_status read_call(MessageReader *r, const Field *call, ToolCall *out)
{
    Field function;
    TRY(read_function(call, &function, &out->name, r->err));
    TRY(read_string(call, "id", &out->id, r->err));
    Field arguments = field_member(&function, "arguments");
    out->arguments = json_string_text(arguments.value);
    if (arguments.value && !out->arguments.bytes) {
        json_write(&r->text, arguments.value);
        TRY(keep_text(r, &out->arguments));
    }
    if (out->arguments.length == 0)
        out->arguments = text_of("{}");
    json_type type;
    if (!json_text_type(out->arguments, &type) || type != json_type_object)
        return FAIL_FIELD(r->err, &arguments, "a JSON object, or a string that holds one");
    return GANDER_OK;
}

static gander_status read_reply(MessageReader *r, const Field *message, Message *out)
{
    TRY(read_string(message, "reasoning", &out->thought, r->err));
    TRY(read_string(message, "reasoning_content", &out->thought, r->err));
    Field calls;
    TRY(field_optional(message, "tool_calls", json_type_array, &calls, r->err));
    out->n_calls = field_count(&calls);
    if (!out->n_calls)
        return GANDER_OK;
    if (!(out->calls = arena_alloc(&r->conversation->arena, out->n_calls, sizeof *out->calls)))
        return FAIL_MEMORY(r->err);
    bool has_mark = is_marked(message);
    for (size_t i = 0; i < out->n_calls; i++) {
        Field call = field_item(&calls, i);
        TRY(read_call(r, &call, &out->calls[i]));
        has_mark |= is_marked(&call);
    }
    if (has_mark) /* Calls follow the content. */
        mark(r->conversation, (Position){r->conversation->n_messages + 1});
    return GANDER_OK;
}

/* Some templates refuse a later system message, and others hoist it, which changes the prefix. */
static gander_status read_message(MessageReader *r, Role role, const Field *message)
{
    Conversation *c = r->conversation;
    Message *out = &c->messages[c->n_messages];
    out->role = role == ROLE_SYSTEM ? ROLE_USER : role;
    TRY(read_content(r, role, message));
    TRY(keep_text(r, &out->content));
    TRY(read_string(message, "name", &out->name, r->err));
    TRY(read_string(message, "tool_call_id", &out->call_id, r->err));
    if (role == ROLE_ASSISTANT)
        TRY(read_reply(r, message, out));
    if (is_marked(message) && !out->n_calls)
        mark(c, (Position){c->n_messages, out->content.length});
    c->n_messages++;
    return GANDER_OK;
}

static gander_status read_item(const Field *list, size_t index, Field *message, Role *role,
                               gander_error *err)
{
    *message = field_item(list, index);
    TRY(field_expect(message, json_type_object, err));
    return read_role(message, role, err);
}

/* Makes one message of the system's that lead the list, and counts them. */
static gander_status read_system(MessageReader *r, const Field *list, size_t *count)
{
    for (*count = 0; *count < field_count(list); ++*count) {
        Field message;
        Role role;
        TRY(read_item(list, *count, &message, &role, r->err));
        if (role != ROLE_SYSTEM)
            break;
        if (r->text.length)
            append_string(&r->text, "\n\n");
        TRY(read_content(r, role, &message));
        if (is_marked(&message))
            mark_text(r);
    }
    Conversation *c = r->conversation;
    return *count ? keep_text(r, &c->messages[c->n_messages++].content) : GANDER_OK;
}

static gander_status read_list(MessageReader *r, const Field *list)
{
    size_t first;
    TRY(read_system(r, list, &first));
    for (size_t i = first; i < field_count(list); i++) {
        Field message;
        Role role;
        TRY(read_item(list, i, &message, &role, r->err));
        TRY(read_message(r, role, &message));
    }
    return GANDER_OK;
}

gander_status read_messages(Conversation *c, const Field *request, gander_error *err)
{
    Field list;
    TRY(field_required(request, "messages", json_type_array, &list, err));
    size_t count = field_count(&list);
    if (count == 0 || count > MOST_MESSAGES)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "messages: expected from 1 to %d, but found %zu",
                    MOST_MESSAGES, count);
    if (!(c->messages = arena_alloc(&c->arena, count, sizeof *c->messages)))
        return FAIL_MEMORY(err);
    MessageReader reader = {c, .err = err};
    gander_status status = read_list(&reader, &list);
    free(reader.text.bytes);
    return status;
}
