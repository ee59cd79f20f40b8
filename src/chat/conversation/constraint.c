#include "chat/conversation/constraint.h"

/* Chat completions put the schema within a "json_schema", and the other APIs beside the type. */
void constraint_read_format(ConversationBuilder *b, Field format)
{
    enum { TEXT, JSON_OBJECT, JSON_SCHEMA };
    Conversation *c = b->conversation;
    if (!format.value)
        return;
    int type = field_choice(field_required(format, "type", json_type_string),
                            (const char *[]){"text", "json_object", "json_schema", NULL});
    if (json_member(format.value, "json_schema") ||
        (type == JSON_SCHEMA && !json_member(format.value, "schema")))
        format = field_required(format, "json_schema", json_type_object);
    c->wants_json = type != TEXT;
    c->schema = c->wants_json ? field_optional(format, "schema", json_type_object).value : NULL;
}

/* Each of these reads one field, which is present. */
typedef void ConstraintReader(ConversationBuilder *b, Field field);

static void read_any_object(ConversationBuilder *b, Field field)
{
    (void)field;
    b->conversation->wants_json = true;
}

static void read_schema(ConversationBuilder *b, Field field)
{
    b->conversation->wants_json = true;
    b->conversation->schema = json_object_is_type(field.value, json_type_object)
                                  ? field.value
                                  : conversation_parse(b, json_text(field.value), field);
}

static Text read_string(Field field)
{
    if (!json_object_is_type(field.value, json_type_string))
        field_expected(field, "a string");
    return json_text(field.value);
}

static void read_regex(ConversationBuilder *b, Field field)
{
    b->conversation->regex = read_string(field);
}

static void read_gbnf(ConversationBuilder *b, Field field)
{
    b->conversation->gbnf = read_string(field);
}

static void read_choices(ConversationBuilder *b, Field list)
{
    TextBuffer gbnf = {0};
    if (!field_count(list))
        field_expected(list, "a list of strings");
    for (size_t i = 0; i < field_count(list); i++) {
        json_object *item = json_object_array_get_idx(list.value, i);
        Text choice = json_text(item);
        if (!json_object_is_type(item, json_type_string))
            field_refuse(list, GANDER_ERROR_ARGUMENT, "must hold only strings");
        append_string(&gbnf, i ? " | \"" : "root ::= \"");
        for (size_t at = 0; at < choice.length; at++) {
            uint8_t byte = (uint8_t)choice.bytes[at];
            if (byte < ' ' || byte == '"' || byte == '\\')
                text_buffer_printf(&gbnf, "\\x%02x", byte);
            else
                text_buffer_append_byte(&gbnf, byte);
        }
        append_string(&gbnf, "\"");
    }
    b->conversation->gbnf = conversation_keep(b, &gbnf);
}

static bool is_first(const ConversationBuilder *b, Field field)
{
    if (has_constraint(b->conversation))
        field_refuse(field, GANDER_ERROR_ARGUMENT,
                     "is a second constraint on the reply; give only one");
    return !b->error.status;
}

/* Some clients send every field, and an empty string or false for those that they do not use. */
static void read_if_given(ConversationBuilder *b, Field field, ConstraintReader *read)
{
    bool is_unused = text_is(json_string_text(field.value), "") ||
                     (json_object_is_type(field.value, json_type_boolean) &&
                      !json_object_get_boolean(field.value));
    if (field.value && !is_unused && is_first(b, field))
        read(b, field);
}

/* Anthropic's form. "output_format" is its older spelling. */
static void read_output_config(ConversationBuilder *b, Field request)
{
    Field config = field_optional(request, "output_config", json_type_object);
    field_refuse_unsupported(config, (const char *[]){"task_budget", NULL});
    Field format = field_optional(config, "format", json_type_object);
    if (!format.value)
        format = field_optional(request, "output_format", json_type_object);
    if (format.value && is_first(b, format)) {
        b->conversation->wants_json = true;
        b->conversation->schema = field_required(format, "schema", json_type_object).value;
    }
}

void constraint_read(ConversationBuilder *b, Field request)
{
    static const struct {
        const char *key;
        ConstraintReader *read;
        bool is_structured; /* It is a member of vLLM's "structured_outputs". */
    } fields[] = {
        {"json_schema", read_schema},
        {"guided_json", read_schema},
        {"regex", read_regex},
        {"guided_regex", read_regex},
        {"grammar", read_gbnf},
        {"guided_grammar", read_gbnf},
        {"ebnf", read_gbnf},
        {"guided_choice", read_choices},
        {"json", read_schema, true},
        {"json_object", read_any_object, true},
        {"regex", read_regex, true},
        {"grammar", read_gbnf, true},
        {"choice", read_choices, true},
    };
    read_output_config(b, request);
    Field format = field_optional(request, "response_format", json_type_object);
    if (format.value && !text_is(field_text(format, "type"), "text") && is_first(b, format))
        constraint_read_format(b, format);
    Field structured = field_optional(request, "structured_outputs", json_type_object);
    field_refuse_unsupported(structured, (const char *[]){"structural_tag", "whitespace_pattern",
                                                          "disable_any_whitespace",
                                                          "disable_additional_properties", NULL});
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        read_if_given(b,
                      field_member(fields[i].is_structured ? structured : request, fields[i].key),
                      fields[i].read);
}
