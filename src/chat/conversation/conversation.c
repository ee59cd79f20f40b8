#include "chat/conversation/conversation.h"

#include "chat/conversation/messages.h"
#include "text/chat_settings.h"
#include "text/unicode.h"

static gander_status refuse_variable(const Field *variables, const char *key, gander_error *err)
{
    if (!json_object_object_get_ex(variables->value, key, NULL))
        return GANDER_OK;
    return FAIL(err, GANDER_ERROR_ARGUMENT, "%s cannot set \"%s\"; leave it out", variables->path,
                key);
}

static gander_status read_variables(Conversation *c, const Field *request, gander_error *err)
{
    static const char *const reserved[] = {"messages", "tools", "add_generation_prompt"};
    Field variables, thinking;
    TRY(field_optional(request, "chat_template_kwargs", json_type_object, &variables, err));
    for (size_t i = 0; i < COUNT_OF(reserved); i++)
        TRY(refuse_variable(&variables, reserved[i], err));
    for (size_t i = 0; i < N_NAMED_TOKENS; i++)
        TRY(refuse_variable(&variables, named_token_keys[i], err));
    c->variables = variables.value;
    TRY(field_optional(&variables, "enable_thinking", json_type_boolean, &thinking, err));
    if (thinking.value || json_member(c->variables, "thinking"))
        c->thinking = GANDER_THINKING_DEFAULT;
    return GANDER_OK;
}

static gander_status read_continuation(Conversation *c, const Field *request, gander_error *err)
{
    Field field;
    TRY(field_optional(request, "continue_final_message", json_type_boolean, &field, err));
    c->continues = json_object_get_boolean(field.value);
    const Message *last = &c->messages[c->n_messages - 1];
    if (c->continues && (last->role != ROLE_ASSISTANT || last->n_calls))
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "only a last message of the assistant, with no tool calls, can be continued");
    return GANDER_OK;
}

static gander_status parse_request(Text json, json_object **out, gander_error *err)
{
    size_t valid = utf8_valid_length(json);
    if (valid < json.length)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "byte %zu of the request is not UTF-8", valid + 1);
    if (json_parse(json.bytes, json.length, "", out, NULL) == GANDER_ERROR_MEMORY)
        return FAIL_MEMORY(err);
    if (!json_object_is_type(*out, json_type_object))
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "the request is not a JSON object, such as {\"messages\": [...]}");
    return GANDER_OK;
}

gander_status conversation_read(Text json, gander_thinking thinking, Conversation *out,
                                gander_error *err)
{
    *out = (Conversation){.thinking = thinking};
    if ((unsigned)thinking > GANDER_THINKING_OFF)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "`thinking` is none of GANDER_THINKING_*");
    TRY(parse_request(json, &out->request, err));
    Field request = {out->request};
    TRY(read_tools(out, &request, err));
    TRY(read_messages(out, &request, err));
    TRY(read_variables(out, &request, err));
    return read_continuation(out, &request, err);
}

void conversation_free(Conversation *conversation)
{
    json_object_put(conversation->request);
    arena_free(&conversation->arena);
}
