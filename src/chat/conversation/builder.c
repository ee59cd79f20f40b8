#include "chat/conversation/builder.h"

#include "base/json_text.h"

enum { MAX_TOOLS = 4096, MAX_MESSAGES = 100000 };

static void fail_for_memory(ConversationBuilder *b)
{
    if (!b->error.status)
        (void)FAIL_MEMORY(&b->error);
}

/* Moves a buffer's bytes to the conversation's arena. */
static Text keep(ConversationBuilder *b, TextBuffer *buffer)
{
    Text text = text_buffer_view(buffer);
    char *kept = arena_alloc(&b->conversation->arena, text.length + 1, 1);
    if (kept)
        memcpy(kept, text.bytes, text.length);
    if (!kept || buffer->failed)
        fail_for_memory(b);
    text_buffer_free(buffer);
    return kept ? (Text){kept, text.length} : text_of("");
}

static void close_message(ConversationBuilder *b)
{
    Conversation *c = b->conversation;
    Message *m = &b->message;
    m->content = keep(b, &b->content);
    if (b->thought.length || b->thought.failed)
        m->thought = keep(b, &b->thought);
    Text calls = keep(b, &b->calls);
    m->calls = (ToolCall *)calls.bytes;
    m->n_calls = calls.length / sizeof *m->calls;
    if (c->n_messages == MAX_MESSAGES)
        error_set(&b->error, GANDER_ERROR_ARGUMENT, "a request can have at most %d messages",
                  MAX_MESSAGES);
    else if (!RESERVE(c->messages, b->messages_capacity, c->n_messages + 1))
        fail_for_memory(b);
    else if (b->is_open)
        c->messages[c->n_messages++] = *m;
}

/* The system messages that lead the conversation become one. A later one becomes the user's, since
 * some templates refuse it, and others move it to the front, which would change the prefix. */
void conversation_open_message(ConversationBuilder *b, Role role, bool joins)
{
    if (b->is_open && role == ROLE_SYSTEM && b->message.role == ROLE_SYSTEM && !joins) {
        append_string(&b->content, b->content.length ? "\n\n" : "");
    } else if (!b->is_open || !joins || role != b->role) {
        close_message(b);
        b->message = (Message){role == ROLE_SYSTEM && b->is_open ? ROLE_USER : role};
        b->role = role;
        b->is_open = true;
    }
}

/* Claude Code's system prompt has a line that differs in every request. It means nothing to a
 * model, and would defeat the cache. */
void conversation_add_text(ConversationBuilder *b, Text text)
{
    while (text.length) {
        const char *end = memchr(text.bytes, '\n', text.length);
        Text line = text_slice(text, 0, end ? (size_t)(end + 1 - text.bytes) : text.length);
        if (b->role != ROLE_SYSTEM ||
            !text_starts_with(line, text_of("x-anthropic-billing-header")))
            text_buffer_append(&b->content, line);
        text = text_from(text, line.length);
    }
}

static Text read_function_name(Field field)
{
    Text name = json_text(field.value);
    if (!is_function_name(name))
        field_expected(field, "a short name on one line, with none of \" \\ < >");
    return name;
}

void conversation_add_call(ConversationBuilder *b, Text id, Field name, Field arguments)
{
    ToolCall call = {id, read_function_name(name), json_text(arguments.value)};
    if (arguments.value && !json_object_is_type(arguments.value, json_type_string)) {
        TextBuffer written = {0};
        json_write(&written, arguments.value);
        call.arguments = keep(b, &written);
    }
    if (call.arguments.length == 0)
        call.arguments = text_of("{}");
    json_type type;
    if (!json_text_type(call.arguments, &type) || type != json_type_object)
        field_expected(arguments, "a JSON object, or a string that holds one");
    text_buffer_add(&b->calls, &call, sizeof call);
}

static void add_breakpoint(Conversation *c, Field owner, Place place)
{
    if (!json_member(owner.value, "cache_control"))
        return;
    for (const Place *known = c->breakpoints; known < c->breakpoints + c->n_breakpoints; known++)
        if (known->index == place.index && known->offset == place.offset &&
            known->is_tool == place.is_tool)
            return;
    if (c->n_breakpoints == MAX_BREAKPOINTS)
        memmove(c->breakpoints, c->breakpoints + 1, --c->n_breakpoints * sizeof place);
    c->breakpoints[c->n_breakpoints++] = place;
}

/* Calls are rendered after the content, so the place after them is the start of the next message.
 */
void conversation_add_breakpoint(ConversationBuilder *b, Field owner)
{
    size_t index = b->conversation->n_messages;
    add_breakpoint(b->conversation, owner,
                   b->calls.length ? (Place){index + 1} : (Place){index, b->content.length});
}

Tool conversation_make_tool(ConversationBuilder *b, Field function, const char *schema_key,
                            json_object *original)
{
    Tool tool = {read_function_name(field_required(function, "name", json_type_string)),
                 field_optional(function, schema_key, json_type_object).value};
    Text description = field_text(function, "description");
    TextBuffer json = {0};
    append_string(&json, "{");
    if (original) {
        json_write_members(&json, original, "cache_control");
    } else {
        json_printf(&json, "'type': 'function', 'function': {'name': %.*s, ", SPAN(tool.name));
        if (description.bytes)
            json_write_member(&json, "description", description);
        if (tool.parameters)
            json_printf(&json, "'parameters': %p, ", (void *)tool.parameters);
        if (json_member(function.value, "strict"))
            json_printf(&json, "'strict': %p", (void *)json_member(function.value, "strict"));
        json_write_end(&json, '}');
    }
    json_write_end(&json, '}');
    tool.json = keep(b, &json);
    return tool;
}

void conversation_read_tools(ConversationBuilder *b, Field request,
                             Tool (*read)(ConversationBuilder *b, Field tool))
{
    Conversation *c = b->conversation;
    Field list = field_optional(request, "tools", json_type_array);
    if (field_count(list) > MAX_TOOLS)
        field_refuse(list, GANDER_ERROR_ARGUMENT, "has %zu items, but can have at most %d",
                     field_count(list), MAX_TOOLS);
    Tool *tools = arena_alloc(&c->arena, field_count(list) + 1, sizeof *tools);
    if (!tools)
        fail_for_memory(b);
    size_t count = 0;
    for (size_t i = 0; tools && i < field_count(list); i++) {
        Field item = field_object_at(list, i);
        tools[count] = read(b, item);
        if (tools[count].name.bytes)
            add_breakpoint(c, item, (Place){count++, .is_tool = true});
    }
    c->tools = c->callable = (ToolList){tools, count};
}

void conversation_force_tool(ConversationBuilder *b, Field choice)
{
    Conversation *c = b->conversation;
    Field name = field_required(choice, "name", json_type_string);
    const Tool *tool = find_tool(c->tools, json_text(name.value));
    if (!tool)
        field_expected(name, "the name of one of the tools");
    c->callable = (ToolList){tool, tool != NULL};
    c->must_call = c->single_call = true;
}

int conversation_read_type(Field object, const char *const *types)
{
    Field type = field_optional(object, "type", json_type_string);
    for (int i = 0; type.value && types[i]; i++)
        if (text_is(json_text(type.value), types[i]))
            return i;
    if (type.value)
        field_refuse(type, GANDER_ERROR_UNSUPPORTED,
                     "is \"%.*s\", which is not supported here; use \"%s\"",
                     TEXT_SHOWN(json_text(type.value)), types[0]);
    return -1;
}

gander_status conversation_finish(ConversationBuilder *b, gander_error *err)
{
    close_message(b);
    return b->error.status ? FAIL(err, b->error.status, "%s", b->error.message) : GANDER_OK;
}
