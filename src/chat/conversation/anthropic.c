/* Reads a request of Anthropic's Messages API. */
#include "chat/conversation/image_parts.h"
#include "chat/conversation/thinking.h"
#include "chat/conversation/toolset.h"

/* Tools. */

/* gander runs no search of its own. So where a request asks for one, deferred tools are shown. */
static void read_tool(ConversationBuilder *b, Field tool, bool may_defer)
{
    if (text_starts_with(field_text(tool, "type"), text_of("tool_search_tool_"))) {
        b->toolset.shows_deferred = true;
        return;
    }
    conversation_read_type(tool, (const char *[]){"custom", NULL});
    field_required(tool, "input_schema", json_type_object);
    toolset_define(
        b, &(ToolDefinition){tool, GANDER_TOOL_FUNCTION, "input_schema",
                             .is_deferred = may_defer && field_flag(tool, "defer_loading", false),
                             .has_breakpoint = may_defer && has_breakpoint(tool)});
}

static void change_tool(ConversationBuilder *b, Text name, ToolChange change)
{
    bool is_available = toolset_change(b, name, change) && change == TOOL_LOAD;
    conversation_add_note(b, "The tool %.*s is %s available.", TEXT_SHOWN(name),
                          is_available ? "now" : "not");
}

/* A definition of one of Anthropic's own tools, or a reference to an MCP server, has no schema. */
static void read_tool_change(ConversationBuilder *b, Field block)
{
    bool adds = text_is(field_text(block, "type"), "tool_addition");
    Field tool = field_required(block, "tool", json_type_object);
    Field definition = field_optional(tool, "definition", json_type_object);
    if (adds && json_member(definition.value, "input_schema")) {
        read_tool(b, definition, false);
        change_tool(b, field_text(definition, "name"), TOOL_LOAD);
    } else if (text_is(field_text(tool, "type"), "tool_reference")) {
        change_tool(b, field_required_text(tool, "name"), adds ? TOOL_LOAD : TOOL_REMOVE);
    } else {
        conversation_add_unreadable(b, block);
    }
}

static void read_tool_choice(ConversationBuilder *b, Field choice)
{
    enum { AUTO, ANY, TOOL, NONE };
    Conversation *c = b->conversation;
    if (!choice.value)
        return;
    int type = field_choice(field_required(choice, "type", json_type_string),
                            (const char *[]){"auto", "any", "tool", "none", NULL});
    c->must_call = type == ANY;
    c->single_call |= field_flag(choice, "disable_parallel_tool_use", false);
    b->toolset.allows_none = type == NONE;
    if (type == TOOL)
        toolset_force(b, choice);
}

/* Blocks. */

typedef void BlockReader(ConversationBuilder *b, Field block);

/* The member `key` is a string, or a list of blocks. */
static void read_blocks(ConversationBuilder *b, Field owner, const char *key, BlockReader *read)
{
    Text text = json_string_text(json_member(owner.value, key));
    conversation_add_text(b, text);
    Field blocks = text.bytes ? (Field){0} : field_optional(owner, key, json_type_array);
    for (size_t i = 0; i < field_count(blocks); i++) {
        read(b, field_object_at(blocks, i));
        conversation_add_breakpoint(b, field_object_at(blocks, i));
    }
}

/* Each block within a document or a search result is a paragraph. */
static void read_paragraph(ConversationBuilder *b, Field block)
{
    Text type = field_required_text(block, "type");
    if (text_is(type, "text"))
        conversation_add_text(b, field_required_text(block, "text"));
    else if (text_is(type, "image"))
        conversation_add_image(b, block);
    else
        conversation_add_unreadable(b, block);
    conversation_add_gap(b);
}

static void read_document(ConversationBuilder *b, Field block, bool is_search_result)
{
    Field citations = field_optional(block, "citations", json_type_object);
    if (field_flag(citations, "enabled", false))
        conversation_refuse_if_new(b, citations);
    conversation_add_gap(b);
    conversation_add_heading(b, "Document", field_text(block, "title"));
    conversation_add_heading(b, "Context", field_text(block, "context"));
    if (is_search_result) {
        conversation_add_heading(b, "Source", field_text(block, "source"));
        read_blocks(b, block, "content", read_paragraph);
    } else {
        Field source = field_required(block, "source", json_type_object);
        Text type = field_text(source, "type");
        if (text_is(type, "text"))
            conversation_add_text(b, field_required_text(source, "data"));
        else if (text_is(type, "content"))
            read_blocks(b, source, "content", read_paragraph);
        else if (!conversation_add_file(b, (Text){0}, field_text(source, "data")))
            conversation_add_unreadable(b, block);
    }
    conversation_add_gap(b);
}

/* The summary of a conversation that another server compacted. */
static void read_compaction(ConversationBuilder *b, Field block)
{
    Field changes = toolset_list(block, "tool_changes");
    conversation_add_gap(b);
    conversation_add_text(b, field_text(block, "content"));
    conversation_add_gap(b);
    for (size_t i = 0; i < field_count(changes); i++)
        read_tool_change(b, field_object_at(changes, i));
}

/* Reads the blocks that may be anywhere. A redacted thought is skipped, since only its maker can
 * read it, and so is the mark of a change of models. */
static void read_content(ConversationBuilder *b, Field block)
{
    Text type = field_required_text(block, "type");
    if (text_is(type, "text"))
        conversation_add_text(b, field_required_text(block, "text"));
    else if (text_is(type, "image"))
        conversation_add_image(b, block);
    else if (text_is(type, "document") || text_is(type, "search_result"))
        read_document(b, block, text_is(type, "search_result"));
    else if (text_is(type, "tool_reference"))
        change_tool(b, field_required_text(block, "tool_name"), TOOL_LOAD);
    else if (text_is(type, "tool_addition") || text_is(type, "tool_removal"))
        read_tool_change(b, block);
    else if (text_is(type, "compaction"))
        read_compaction(b, block);
    else if (!text_is(type, "redacted_thinking") && !text_is(type, "fallback"))
        conversation_add_unreadable(b, block);
}

static void read_result(ConversationBuilder *b, Field block)
{
    b->message.call_id = field_required_text(block, "tool_use_id");
    if (field_flag(block, "is_error", false) || text_is(field_text(block, "status"), "failed"))
        conversation_add_note(b, "The tool failed.");
    read_blocks(b, block, "content", read_content);
}

/* Each tool result is a message of its own. */
static void read_block(ConversationBuilder *b, Role role, bool joins, Field block)
{
    Text type = field_required_text(block, "type");
    bool is_result = role != ROLE_ASSISTANT && text_is(type, "tool_result");
    conversation_open_message(b, is_result ? ROLE_TOOL : role, joins && !is_result);
    if (is_result) {
        read_result(b, block);
    } else if (role == ROLE_ASSISTANT && text_is(type, "thinking")) {
        text_buffer_append(&b->thought, field_required_text(block, "thinking"));
    } else if (role == ROLE_ASSISTANT && text_is(type, "tool_use")) {
        Text id = field_required_text(block, "id"), name = field_required_text(block, "name");
        conversation_add_call(b, id, name, json_member(block.value, "input"));
    } else {
        read_content(b, block);
    }
    conversation_add_breakpoint(b, block);
}

/* Messages. */

/* Consecutive messages of the assistant are one reply, and join. A system message may hold only
 * settings, or may ask that its text be cleared once the user has spoken again. */
static void read_message(ConversationBuilder *b, Field message, bool has_later_user)
{
    static const char *const roles[] = {"system", "user", "assistant", NULL};
    int index = field_choice(field_required(message, "role", json_type_string), roles);
    Role role = index < 0 ? ROLE_USER : (Role)index;
    if (role == ROLE_SYSTEM)
        thinking_read_config(b->conversation, message);
    if (role == ROLE_SYSTEM && !json_member(message.value, "content"))
        return;
    bool is_cleared = role == ROLE_SYSTEM && has_later_user &&
                      text_is(field_text(message, "clear_at"), "next_user_message");
    Text text = json_string_text(json_member(message.value, "content"));
    Field blocks = text.bytes ? (Field){0} : field_required(message, "content", json_type_array);
    if (field_count(blocks) == 0 && !is_cleared) {
        conversation_open_message(b, role, role == ROLE_ASSISTANT);
        conversation_add_text(b, text);
    }
    bool joins = role == ROLE_ASSISTANT;
    for (size_t i = 0; i < field_count(blocks); i++) {
        Field block = field_object_at(blocks, i);
        if (is_cleared && text_is(field_text(block, "type"), "text"))
            continue;
        read_block(b, role, joins, block);
        joins = true;
    }
}

static void read_messages(ConversationBuilder *b, Field messages)
{
    size_t last_user = 0;
    if (field_count(messages) == 0)
        field_refuse(messages, GANDER_ERROR_ARGUMENT, "is empty");
    for (size_t i = 0; i < field_count(messages); i++)
        if (text_is(field_text(field_object_at(messages, i), "role"), "user"))
            last_user = i;
    for (size_t i = 0; i < field_count(messages); i++)
        read_message(b, field_object_at(messages, i), i < last_user);
}

/* Settings. */

/* Of the edits to a history, gander makes the one that Claude Code asks for. Anthropic counts the
 * earlier turns whose thoughts stay, and the conversation counts the current one too. */
static void read_context_management(Conversation *c, Field request)
{
    Field management = field_optional(request, "context_management", json_type_object);
    Field edits = field_optional(management, "edits", json_type_array);
    for (size_t i = 0; i < field_count(edits); i++) {
        Field edit = field_object_at(edits, i), keep = field_member(edit, "keep");
        conversation_read_type(edit, (const char *[]){"clear_thinking_20251015", NULL});
        bool keeps_all =
            text_is(json_text(keep.value), "all") || text_is(field_text(keep, "type"), "all");
        c->thinking_turns = keeps_all ? ALL_THINKING_TURNS
                                      : 1 + (size_t)field_integer(keep, "value", 1, INT32_MAX, 1);
    }
}

void read_messages_request(ConversationBuilder *b, Field request)
{
    field_refuse_unsupported(request, (const char *[]){"container", "mcp_servers", NULL});
    Field tools = toolset_list(request, "tools"), system = field_member(request, "system");
    for (size_t i = 0; i < field_count(tools); i++)
        read_tool(b, field_object_at(tools, i), true);
    if (json_text(system.value).length || field_count(system))
        conversation_open_message(b, ROLE_SYSTEM, false);
    read_blocks(b, request, "system", read_content);
    read_messages(b, field_required(request, "messages", json_type_array));
    b->conversation->continues = b->role == ROLE_ASSISTANT;
    b->conversation->single_call = !field_flag(request, "parallel_tool_calls", true);
    read_tool_choice(b, field_optional(request, "tool_choice", json_type_object));
    read_context_management(b->conversation, request);
}
