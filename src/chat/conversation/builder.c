#include "chat/conversation/builder.h"

#include "base/base64.h"
#include "base/json_text.h"
#include "base/utf8.h"

#include <stdarg.h>
#include <stdio.h>

enum { MAX_MESSAGES = 100000 };

#define UNSUPPORTED_TYPE "is \"%.*s\", which is not supported here"

void conversation_fail_for_memory(ConversationBuilder *b)
{
    if (!b->error.status)
        (void)FAIL_MEMORY(&b->error);
}

Text conversation_keep(ConversationBuilder *b, TextBuffer *buffer)
{
    Text text = text_buffer_view(buffer);
    char *kept = arena_alloc(&b->conversation->arena, text.length + 1, 1);
    if (kept)
        memcpy(kept, text.bytes, text.length);
    if (!kept || buffer->failed)
        conversation_fail_for_memory(b);
    text_buffer_free(buffer);
    return kept ? (Text){kept, text.length} : text_of("");
}

json_object *conversation_parse(ConversationBuilder *b, Text json, Field source)
{
    Conversation *c = b->conversation;
    json_object *value = NULL;
    if (b->error.status)
        return NULL;
    if (!RESERVE(c->parsed, c->parsed_capacity, c->n_parsed + 1) ||
        json_parse(json.bytes, json.length, "", &value, NULL) == GANDER_ERROR_MEMORY) {
        conversation_fail_for_memory(b);
        return NULL;
    }
    c->parsed[c->n_parsed++] = value;
    if (json_object_is_type(value, json_type_object))
        return value;
    field_expected(source, "a JSON object, or a string that holds one");
    return NULL;
}

static void close_message(ConversationBuilder *b)
{
    Conversation *c = b->conversation;
    Message *m = &b->message;
    m->content = conversation_keep(b, &b->content);
    if (b->thought.length || b->thought.failed)
        m->thought = conversation_keep(b, &b->thought);
    Text calls = conversation_keep(b, &b->calls);
    m->calls = (ToolCall *)calls.bytes;
    m->n_calls = calls.length / sizeof *m->calls;
    if (c->n_messages == MAX_MESSAGES)
        error_set(&b->error, GANDER_ERROR_ARGUMENT, "a request can have at most %d messages",
                  MAX_MESSAGES);
    else if (!RESERVE(c->messages, b->messages_capacity, c->n_messages + 1))
        conversation_fail_for_memory(b);
    else if (b->is_open)
        c->messages[c->n_messages++] = *m;
}

/* The system messages that lead the conversation become one. A later one becomes the user's, since
 * some templates refuse it, and others move it to the front, which would change the prefix. */
void conversation_open_message(ConversationBuilder *b, Role role, bool joins)
{
    if (b->is_open && role == ROLE_SYSTEM && b->message.role == ROLE_SYSTEM && !joins) {
        append_string(&b->content, b->content.length ? "\n\n" : "");
        b->is_at_gap = false;
    } else if (!b->is_open || !joins || role != b->role) {
        close_message(b);
        b->message = (Message){role == ROLE_SYSTEM && b->is_open ? ROLE_USER : role,
                               .first_image = b->conversation->n_images};
        b->role = role;
        b->is_open = true;
        b->unreadable.status = GANDER_OK;
    }
}

/* Claude Code's system prompt has a line that differs in every request. It means nothing to a
 * model, and would defeat the cache. */
void conversation_add_text(ConversationBuilder *b, Text text)
{
    if (text.length && b->is_at_gap) {
        append_string(&b->content, b->content.length ? "\n\n" : "");
        b->is_at_gap = false;
    }
    while (text.length) {
        const char *end = memchr(text.bytes, '\n', text.length);
        Text line = text_slice(text, 0, end ? (size_t)(end + 1 - text.bytes) : text.length);
        if (b->role != ROLE_SYSTEM ||
            !text_starts_with(line, text_of("x-anthropic-billing-header")))
            text_buffer_append(&b->content, line);
        text = text_from(text, line.length);
    }
}

void conversation_add_gap(ConversationBuilder *b)
{
    b->is_at_gap = true;
}

void conversation_add_note(ConversationBuilder *b, const char *format, ...)
{
    char note[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(note, sizeof note, format, arguments);
    va_end(arguments);
    conversation_add_gap(b);
    conversation_add_text(b, text_of("["));
    text_buffer_add(&b->content, note, utf8_valid_length(text_of(note)));
    append_string(&b->content, "]");
    conversation_add_gap(b);
}

void conversation_leave_out(ConversationBuilder *b, Field part, const char *why)
{
    Field type = field_member(part, "type");
    type.err = &b->unreadable;
    field_refuse(type, GANDER_ERROR_UNSUPPORTED, UNSUPPORTED_TYPE "; %s",
                 TEXT_SHOWN(json_text(type.value)), why);
    conversation_add_note(b, "Content of the type %.*s is left out, as you cannot read it.",
                          TEXT_SHOWN(json_text(type.value)));
}

void conversation_add_unreadable(ConversationBuilder *b, Field part)
{
    const gander_model *model = b->conversation->model;
    conversation_leave_out(b, part,
                           model && gander_model_describe(model)->tower
                               ? "this model reads only text and images"
                               : "this model reads only text");
}

void conversation_refuse_if_new(ConversationBuilder *b, Field field)
{
    field.err = &b->unreadable;
    field_refuse(field, GANDER_ERROR_UNSUPPORTED, "is not supported; leave it out");
}

void conversation_add_heading(ConversationBuilder *b, const char *label, Text text)
{
    if (!text.length)
        return;
    conversation_add_text(b, text_of(label));
    append_string(&b->content, ": ");
    text_buffer_append(&b->content, text);
    append_string(&b->content, "\n");
}

Text data_url_base64(Text url)
{
    static const char mark[] = ";base64,";
    const char *found =
        text_starts_with(url, text_of("data:")) ? text_search(url, text_of(mark)) : NULL;
    return found ? text_from(url, (size_t)(found - url.bytes) + strlen(mark)) : (Text){0};
}

/* Clients often name no media type or a wrong one, so the bytes decide. A PDF can be all ASCII. */
bool conversation_add_file(ConversationBuilder *b, Text name, Text data)
{
    Text within = data_url_base64(data);
    data = within.bytes ? within : data;
    TextBuffer decoded = {0};
    bool is_text = data.length && base64_read_forgiving(data, &decoded);
    Text text = text_buffer_view(&decoded);
    is_text = is_text && utf8_check(text, "", NULL) == GANDER_OK &&
              !text_starts_with(text, text_of("%PDF-"));
    if (is_text) {
        conversation_add_gap(b);
        conversation_add_heading(b, "Document", name);
        conversation_add_text(b, utf8_skip_mark(text));
        conversation_add_gap(b);
    }
    if (decoded.failed)
        conversation_fail_for_memory(b);
    text_buffer_free(&decoded);
    return is_text;
}

static void add_call(ConversationBuilder *b, ToolCall call)
{
    json_type type;
    if (!json_text_type(call.arguments, &type) || type != json_type_object)
        call.arguments = text_of("{\"error\": \"The arguments were not a valid JSON object.\"}");
    if (!is_function_name(call.name))
        call.name = text_of("invalid_name");
    text_buffer_add(&b->calls, &call, sizeof call);
}

void conversation_add_call(ConversationBuilder *b, Text id, Text name, json_object *arguments)
{
    Text text = json_text(arguments);
    if (arguments && !json_object_is_type(arguments, json_type_string)) {
        TextBuffer written = {0};
        json_write(&written, arguments);
        text = conversation_keep(b, &written);
    }
    add_call(b, (ToolCall){id, name, text.length ? text : text_of("{}")});
}

void conversation_add_custom_call(ConversationBuilder *b, Text id, Text name, Text input)
{
    TextBuffer arguments = {0};
    json_printf(&arguments, "{%s: %.*s}", GANDER_CUSTOM_INPUT, SPAN(input));
    add_call(b, (ToolCall){id, name, conversation_keep(b, &arguments)});
}

bool has_breakpoint(Field owner)
{
    return json_member(owner.value, "cache_control") ||
           json_member(owner.value, "prompt_cache_breakpoint");
}

/* Calls are rendered after the content, so the place after them begins the next message. */
void conversation_add_breakpoint(ConversationBuilder *b, Field owner)
{
    Conversation *c = b->conversation;
    if (!has_breakpoint(owner))
        return;
    Place place =
        b->calls.length ? (Place){c->n_messages + 1} : (Place){c->n_messages, b->content.length};
    for (const Place *known = c->breakpoints; known < c->breakpoints + c->n_breakpoints; known++)
        if (known->index == place.index && known->offset == place.offset)
            return;
    if (c->n_breakpoints == MAX_BREAKPOINTS)
        memmove(c->breakpoints, c->breakpoints + 1, --c->n_breakpoints * sizeof place);
    c->breakpoints[c->n_breakpoints++] = place;
}

int conversation_read_type(Field object, const char *const *types)
{
    Field type = field_optional(object, "type", json_type_string);
    for (int i = 0; type.value && types[i]; i++)
        if (text_is(json_text(type.value), types[i]))
            return i;
    if (type.value)
        field_refuse(type, GANDER_ERROR_UNSUPPORTED, UNSUPPORTED_TYPE "; use \"%s\"",
                     TEXT_SHOWN(json_text(type.value)), types[0]);
    return -1;
}

/* A user's message that directly follows a tool's result is not taken to be new: that is how
 * agents hand over an image that a tool made. */
void conversation_close(ConversationBuilder *b)
{
    const Conversation *c = b->conversation;
    bool follows_result = c->n_messages && c->messages[c->n_messages - 1].role == ROLE_TOOL;
    if (!b->error.status && b->unreadable.status && b->role == ROLE_USER && !follows_result)
        b->error = b->unreadable;
    close_message(b);
}

void conversation_extend_system(ConversationBuilder *b, Text text)
{
    Conversation *c = b->conversation;
    if (!c->n_messages || c->messages[0].role != ROLE_SYSTEM) {
        if (!RESERVE(c->messages, b->messages_capacity, c->n_messages + 1)) {
            conversation_fail_for_memory(b);
            return;
        }
        memmove(c->messages + 1, c->messages, c->n_messages++ * sizeof *c->messages);
        c->messages[0] = (Message){ROLE_SYSTEM};
        for (size_t i = 0; i < c->n_breakpoints; i++)
            c->breakpoints[i].index += !c->breakpoints[i].is_tool;
    }
    TextBuffer joined = {0};
    text_buffer_append(&joined, c->messages[0].content);
    append_string(&joined, joined.length ? "\n\n" : "");
    text_buffer_append(&joined, text);
    c->messages[0].content = conversation_keep(b, &joined);
}
