#include "chat/turns/constraints.h"

#include "chat/conversation/messages.h"
#include "chat/tools/call_parser.h"
#include "chat/turns/reply_grammar.h"

static gander_status read_named_choice(const Field *choice, json_object *tools, Constraints *out,
                                       gander_error *err)
{
    Field function;
    Text name;
    TRY(read_function(choice, &function, &name, err));
    out->must_call = out->single_call = true;
    if (!(out->function = find_function(tools, name)))
        return FAIL(err, GANDER_ERROR_ARGUMENT, "tool_choice: none of the tools is named \"%.*s\"",
                    TEXT_SHOWN(name));
    return GANDER_OK;
}

static gander_status read_choice(const Field *request, json_object *tools, Constraints *out,
                                 gander_error *err)
{
    Field choice = field_member(request, "tool_choice"), parallel;
    TRY(field_optional(request, "parallel_tool_calls", json_type_boolean, &parallel, err));
    out->single_call = parallel.value && !json_object_get_boolean(parallel.value);
    out->may_call = tools && !field_equals(&choice, "none");
    out->must_call = field_equals(&choice, "required");
    if (json_object_is_type(choice.value, json_type_object))
        return read_named_choice(&choice, tools, out, err);
    if (out->must_call && !tools)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "tool_choice is \"required\", but there are no tools");
    if (choice.value && !out->must_call && !field_equals(&choice, "none") &&
        !field_equals(&choice, "auto"))
        return FAIL_FIELD(err, &choice, "none, auto, required or a function");
    return GANDER_OK;
}

static gander_status read_format(const Field *request, Constraints *out, gander_error *err)
{
    Field format, named;
    TRY(field_optional(request, "response_format", json_type_object, &format, err));
    Field type = field_member(&format, "type");
    if (!format.value || field_equals(&type, "text"))
        return GANDER_OK;
    out->wants_json = true;
    if (field_equals(&type, "json_object"))
        return GANDER_OK;
    if (!field_equals(&type, "json_schema"))
        return FAIL_FIELD(err, &type, "text, json_object or json_schema");
    Field schema;
    TRY(field_required(&format, "json_schema", json_type_object, &named, err));
    TRY(field_optional(&named, "schema", json_type_object, &schema, err));
    out->schema = schema.value;
    return GANDER_OK;
}

gander_status constraints_read(const Conversation *c, Constraints *out, gander_error *err)
{
    Field request = {c->request};
    *out = (Constraints){0};
    TRY(read_choice(&request, c->tools, out, err));
    TRY(read_format(&request, out, err));
    if (c->continues && (out->must_call || out->wants_json))
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "a message cannot be continued under a response_format or a forced "
                    "tool_choice; leave one of them out");
    return GANDER_OK;
}

/* Writes {"any": a schema for every object, "functions": those that may be called}. */
static void write_rules(TextBuffer *json, const Constraints *constraints, json_object *tools)
{
    append_string(json, "{\"any\": {\"type\": \"object\"}, \"functions\": [");
    for (size_t i = 0; constraints->may_call && i < json_object_array_length(tools); i++) {
        json_object *function = json_member(json_object_array_get_idx(tools, i), "function");
        json_object *parameters = json_member(function, "parameters");
        if (constraints->function && function != constraints->function)
            continue;
        append_string(json, "{");
        json_write_member(json, "name", json_string_text(json_member(function, "name")));
        append_string(json, "\"parameters\": ");
        if (parameters)
            json_write(json, parameters);
        else
            append_string(json, "{\"type\": \"object\", \"additionalProperties\": false}");
        append_string(json, "}, ");
    }
    json_write_end(json, ']');
    append_string(json, "}");
}

static bool may_think(const TemplateTraits *traits, const Conversation *c)
{
    return traits->thinks_unasked &&
           json_member_bool(c->variables, "enable_thinking", c->thinking != GANDER_THINKING_OFF);
}

gander_status constraints_grammar(const Constraints *constraints, const TemplateTraits *traits,
                                  const Conversation *c, const gander_prompt *prompt,
                                  gander_grammar **out, gander_error *err)
{
    *out = NULL;
    if (!constraints->must_call && !constraints->wants_json)
        return GANDER_OK;
    TextBuffer json = {0};
    json_object *parts = NULL;
    write_rules(&json, constraints, c->tools);
    gander_status status = text_buffer_status(&json, err);
    if (status == GANDER_OK)
        status = json_parse(json.bytes, json.length, "the tools", &parts, err);
    free(json.bytes);
    TRY(status);
    ReplyRules rules = {prompt, may_think(traits, c), .format = traits->format,
                        .single_call = constraints->single_call};
    if (!constraints->must_call)
        rules.schema = constraints->schema ? constraints->schema : json_member(parts, "any");
    if (constraints->may_call)
        rules.functions = json_member(parts, "functions");
    status = reply_grammar(&rules, out, err);
    json_object_put(parts);
    return status;
}
