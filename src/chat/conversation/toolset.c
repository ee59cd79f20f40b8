#include "chat/conversation/toolset.h"

#include "base/json_write.h"

enum { MAX_TOOLS = 4096 };

typedef enum ToolState { SHOWN, DEFERRED, REMOVED } ToolState;

typedef struct DefinedTool {
    Tool tool;
    gander_tool_identity identity;
    ToolState state;
    bool is_allowed, has_breakpoint;
} DefinedTool;

Field toolset_list(Field owner, const char *key)
{
    Field list = field_optional(owner, key, json_type_array);
    if (field_count(list) > MAX_TOOLS)
        field_refuse(list, GANDER_ERROR_ARGUMENT, "has %zu items, but can have at most %d",
                     field_count(list), MAX_TOOLS);
    return list;
}

Text toolset_full_name(ConversationBuilder *b, Text space, Text name)
{
    if (!space.length)
        return name;
    TextBuffer joined = {0};
    text_buffer_append(&joined, space);
    append_string(&joined, space.bytes[space.length - 1] == '_' ? "" : "__");
    text_buffer_append(&joined, name);
    return conversation_keep(b, &joined);
}

static DefinedTool *find_defined(const Toolset *set, Text name)
{
    json_object *index = is_function_name(name) ? json_member(set->indices, name.bytes) : NULL;
    return index ? &set->items[json_object_get_int(index)] : NULL;
}

/* Defining a tool. */

static void add_paragraph(TextBuffer *out, Text text)
{
    append_string(out, out->length && text.length ? "\n\n" : "");
    text_buffer_append(out, text);
}

/* The grammar of a custom tool's input. Chat completions wrap it once more than responses do. */
static Field input_grammar(Field tool)
{
    Field format = field_optional(tool, "format", json_type_object);
    Field inner = field_optional(format, "grammar", json_type_object);
    return inner.value ? inner : format;
}

static void write_description(const ToolDefinition *d, TextBuffer *out)
{
    add_paragraph(out, d->preface);
    add_paragraph(out, field_text(d->tool, "description"));
    Field grammar = d->kind == GANDER_TOOL_CUSTOM ? input_grammar(d->tool) : (Field){0};
    if (json_member(grammar.value, "definition")) {
        int syntax = field_choice(field_required(grammar, "syntax", json_type_string),
                                  (const char *[]){"lark", "regex", NULL});
        add_paragraph(out, text_of(syntax ? "The input must match this regular expression:\n"
                                          : "The input must follow this Lark grammar:\n"));
        text_buffer_append(out, field_text(grammar, "definition"));
    }
    Field examples = field_optional(d->tool, "input_examples", json_type_array);
    if (field_count(examples)) {
        add_paragraph(out, text_of("Examples of arguments: "));
        json_write(out, examples.value);
    }
}

static json_object *make_custom_schema(ConversationBuilder *b, Field tool)
{
    Field grammar = input_grammar(tool);
    TextBuffer json = {0}, pattern = {0};
    json_printf(&json, "{'type': 'object', 'properties': {%s: {'type': 'string'",
                GANDER_CUSTOM_INPUT);
    if (text_is(field_text(grammar, "syntax"), "regex")) {
        append_string(&pattern, "^(?:");
        text_buffer_append(&pattern, field_required_text(grammar, "definition"));
        append_string(&pattern, ")$");
        Text anchored = conversation_keep(b, &pattern);
        json_printf(&json, ", 'pattern': %.*s", SPAN(anchored));
    }
    json_printf(&json, "}}, 'required': [%s], 'additionalProperties': false}", GANDER_CUSTOM_INPUT);
    if (json.failed)
        conversation_fail_for_memory(b);
    json_object *schema = conversation_parse(b, text_buffer_view(&json), tool);
    text_buffer_free(&json);
    return schema;
}

static Text write_tool(ConversationBuilder *b, const ToolDefinition *d, const Tool *tool)
{
    TextBuffer json = {0}, description = {0};
    write_description(d, &description);
    append_string(&json, "{");
    if (d->original) {
        json_write_members(&json, d->original, "cache_control");
    } else {
        json_object *strict = json_member(d->tool.value, "strict");
        json_printf(&json, "'type': 'function', 'function': {'name': %.*s, ", SPAN(tool->name));
        if (description.length || json_member(d->tool.value, "description"))
            json_write_member(&json, "description", text_buffer_view(&description));
        if (tool->parameters)
            json_printf(&json, "'parameters': %p, ", (void *)tool->parameters);
        if (strict)
            json_printf(&json, "'strict': %p", (void *)strict);
        json_write_end(&json, '}');
    }
    json_write_end(&json, '}');
    json.failed |= description.failed;
    text_buffer_free(&description);
    return conversation_keep(b, &json);
}

static DefinedTool *add_defined(ConversationBuilder *b, Text name)
{
    Toolset *set = &b->toolset;
    if (set->count == MAX_TOOLS) {
        error_set(&b->error, GANDER_ERROR_ARGUMENT, "a request can have at most %d tools",
                  MAX_TOOLS);
        return NULL;
    }
    if (!set->indices)
        set->indices = json_object_new_object();
    json_object *index = json_object_new_int((int)set->count);
    if (set->indices && index && RESERVE(set->items, set->capacity, set->count + 1) &&
        json_set_member(set->indices, name.bytes, index))
        return &set->items[set->count++];
    json_object_put(index);
    conversation_fail_for_memory(b);
    return NULL;
}

void toolset_define(ConversationBuilder *b, const ToolDefinition *d)
{
    Field field = field_member(d->tool, "name");
    Text name =
        d->kind == GANDER_TOOL_SEARCH ? text_of(TOOL_SEARCH) : field_required_text(d->tool, "name");
    Tool tool = {toolset_full_name(b, d->space, name)};
    if (!name.length || !is_function_name(tool.name))
        field_expected(field, "a short name on one line, with none of \" \\ < >");
    tool.parameters = d->kind == GANDER_TOOL_CUSTOM
                          ? make_custom_schema(b, d->tool)
                          : field_optional(d->tool, d->schema_key, json_type_object).value;
    tool.is_strict =
        json_object_get_boolean(field_optional(d->tool, "strict", json_type_boolean).value);
    if (b->error.status)
        return;
    tool.json = write_tool(b, d, &tool);
    DefinedTool *defined = find_defined(&b->toolset, tool.name);
    if (defined && !text_is(name, defined->identity.name))
        field_refuse(field, GANDER_ERROR_ARGUMENT,
                     "makes the name \"%.*s\", which a tool of another namespace has",
                     TEXT_SHOWN(tool.name));
    if (!defined && !b->error.status)
        defined = add_defined(b, tool.name);
    if (defined)
        *defined = (DefinedTool){tool,
                                 {d->kind, name.bytes, d->space.length ? d->space.bytes : NULL},
                                 d->is_deferred ? DEFERRED : SHOWN,
                                 .has_breakpoint = d->has_breakpoint};
}

/* Changing which tools are offered. */

static void apply(DefinedTool *defined, ToolChange change)
{
    defined->state = change == TOOL_REMOVE ? REMOVED : SHOWN;
    defined->is_allowed |= change == TOOL_ALLOW;
}

bool toolset_change(ConversationBuilder *b, Text name, ToolChange change)
{
    DefinedTool *defined = find_defined(&b->toolset, name);
    if (defined)
        apply(defined, change);
    return defined;
}

void toolset_change_all(ConversationBuilder *b, Text space, ToolChange change)
{
    Toolset *set = &b->toolset;
    if (++set->n_sweeps > MAX_TOOLS && !b->error.status)
        error_set(&b->error, GANDER_ERROR_ARGUMENT,
                  "a request can change whole sets of tools at most %d times", MAX_TOOLS);
    for (size_t i = 0; i < set->count; i++) {
        const char *own = set->items[i].identity.space;
        if (!space.bytes || (own && text_is(space, own)))
            apply(&set->items[i], change);
    }
}

/* A reference need not give the namespace of a tool whose own name is unique. */
static bool allow_by_own_name(ConversationBuilder *b, Text name)
{
    DefinedTool *found = NULL;
    size_t n_found = 0;
    for (size_t i = 0; i < b->toolset.count; i++)
        if (text_is(name, b->toolset.items[i].identity.name)) {
            found = &b->toolset.items[i];
            n_found++;
        }
    if (n_found == 1)
        apply(found, TOOL_ALLOW);
    return n_found == 1;
}

void toolset_allow(ConversationBuilder *b, Field reference)
{
    Field name = field_required(reference, "name", json_type_string);
    Text space = field_text(reference, "namespace"), own = json_text(name.value);
    if (!toolset_change(b, toolset_full_name(b, space, own), TOOL_ALLOW) &&
        (space.length || !allow_by_own_name(b, own)))
        field_expected(name, "the name of one of the tools");
}

void toolset_force(ConversationBuilder *b, Field choice)
{
    toolset_allow(b, choice);
    b->toolset.allows_only_some = true;
    b->conversation->must_call = b->conversation->single_call = true;
}

/* The lists of the conversation. */

/* With no tool shown, the model has no way to find a deferred one, so then all are shown. */
static void load_deferred(ConversationBuilder *b)
{
    const Conversation *c = b->conversation;
    Toolset *set = &b->toolset;
    bool shows_any = false;
    for (size_t i = 0; i < set->count; i++)
        shows_any |= set->items[i].state != DEFERRED;
    for (size_t i = 0; i < set->count && (set->shows_deferred || !shows_any); i++)
        if (set->items[i].state == DEFERRED)
            set->items[i].state = SHOWN;
    for (const Message *m = c->messages; m != END_OF(c->messages, c->n_messages); m++)
        for (size_t i = 0; i < m->n_calls; i++) {
            DefinedTool *called = find_defined(set, m->calls[i].name);
            if (called && called->state == DEFERRED)
                called->state = SHOWN;
        }
}

/* Where a call is demanded, a grammar keeps the reply to the allowed tools, so the prompt can
 * describe them all and stay cached. Otherwise only leaving the others out keeps the model off
 * them.
 */
static void list_tools(ConversationBuilder *b)
{
    Conversation *c = b->conversation;
    const Toolset *set = &b->toolset;
    Tool *shown = arena_alloc(&c->arena, 2 * set->count, sizeof *shown);
    gander_tool_identity *identities = arena_alloc(&c->arena, set->count, sizeof *identities);
    if (!shown || !identities) {
        conversation_fail_for_memory(b);
        return;
    }
    Tool *callable = shown + set->count;
    c->tools.items = shown;
    c->callable.items = callable;
    c->identities = identities;
    for (const DefinedTool *d = set->items; d < set->items + set->count; d++) {
        bool is_allowed = d->is_allowed || !set->allows_only_some;
        if (d->state != SHOWN || (!is_allowed && !c->must_call))
            continue;
        if (d->has_breakpoint && c->n_breakpoints < MAX_BREAKPOINTS)
            c->breakpoints[c->n_breakpoints++] = (Place){c->tools.count, .is_tool = true};
        identities[c->tools.count] = d->identity;
        shown[c->tools.count++] = d->tool;
        if (is_allowed && !set->allows_none)
            callable[c->callable.count++] = d->tool;
    }
}

void toolset_finish(ConversationBuilder *b)
{
    if (!b->error.status && b->toolset.count) {
        load_deferred(b);
        list_tools(b);
    }
    free(b->toolset.items);
    json_object_put(b->toolset.indices);
}
