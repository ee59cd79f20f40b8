#include "chat/conversation/conversation.h"

#include "base/utf8.h"
#include "chat/conversation/constraint.h"
#include "chat/conversation/image_parts.h"
#include "chat/conversation/thinking.h"
#include "chat/conversation/toolset.h"
#include "text/tokenizer.h"

static void refuse_variable(Field variables, const char *key)
{
    if (json_object_object_get_ex(variables.value, key, NULL))
        field_refuse(variables, GANDER_ERROR_ARGUMENT, "cannot set \"%s\"; leave it out", key);
}

/* Every API takes vLLM's "chat_template_kwargs". */
static void read_variables(Conversation *c, Field request)
{
    static const char *const reserved[] = {"messages", "tools", "add_generation_prompt"};
    Field variables = field_optional(request, "chat_template_kwargs", json_type_object);
    for (size_t i = 0; i < COUNT_OF(reserved); i++)
        refuse_variable(variables, reserved[i]);
    for (size_t i = 0; i < N_NAMED_TOKENS; i++)
        refuse_variable(variables, named_token_keys[i]);
    c->variables = variables.value;
    if (field_optional(variables, "enable_thinking", json_type_boolean).value ||
        json_member(c->variables, "thinking"))
        c->thinking = GANDER_THINKING_DEFAULT;
}

static gander_status check_demands(const Conversation *c, gander_error *err)
{
    const Message *last = &c->messages[c->n_messages - 1];
    if (c->must_call && c->callable.count == 0)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "\"tool_choice\" demands a call, but there are no tools");
    if (c->continues && (last->role != ROLE_ASSISTANT || last->n_calls))
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "only a last message of the assistant, with no tool calls, can be continued");
    if (c->continues && (c->must_call || has_constraint(c)))
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "a message cannot be continued under a response_format or a forced "
                    "tool_choice; leave one of them out");
    return GANDER_OK;
}

static gander_status get_request(const gander_turn_options *o, json_object **out, gander_error *err)
{
    Text json = o->json ? (Text){o->json, o->length} : text_of("");
    size_t valid = utf8_valid_length(json);
    if (valid < json.length)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "byte %zu of the request is not UTF-8", valid + 1);
    if (o->parsed)
        *out = json_object_get(o->parsed);
    else if (json_parse(json.bytes, json.length, "", out, NULL) == GANDER_ERROR_MEMORY)
        return FAIL_MEMORY(err);
    if (!json_object_is_type(*out, json_type_object))
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "the request is not a JSON object, such as {\"messages\": [...]}");
    return GANDER_OK;
}

static gander_status report(const ConversationBuilder *b, gander_error *err)
{
    return b->error.status ? FAIL(err, b->error.status, "%s", b->error.message) : GANDER_OK;
}

static void complete_system(ConversationBuilder *b, const char *fallback)
{
    const Conversation *c = b->conversation;
    if (fallback && *fallback && c->messages[0].role != ROLE_SYSTEM)
        conversation_extend_system(b, text_of(fallback));
    if (c->style)
        conversation_extend_system(b, text_of(c->style));
}

gander_status conversation_read(const gander_turn_options *options, Conversation *out,
                                gander_error *err)
{
    static RequestReader *const readers[] = {
        [GANDER_API_CHAT_COMPLETIONS] = read_chat_completions_request,
        [GANDER_API_RESPONSES] = read_responses_request,
        [GANDER_API_MESSAGES] = read_messages_request,
    };
    *out = (Conversation){.thinking = options->thinking,
                          .model = options->model,
                          .context = options->context,
                          .reply_tokens = options->reply_tokens};
    if (options->system)
        TRY(utf8_check(text_of(options->system), "the system message", err));
    if ((unsigned)options->thinking > GANDER_THINKING_OFF)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "`thinking` is none of GANDER_THINKING_*");
    if ((unsigned)options->api >= COUNT_OF(readers))
        return FAIL(err, GANDER_ERROR_ARGUMENT, "`api` is none of GANDER_API_*");
    TRY(check_given_images(options, err));
    TRY(get_request(options, &out->request, err));
    ConversationBuilder builder = {out, .given = options->n_images ? options->images : NULL,
                                   .n_given = options->n_images};
    Field request = {out->request, &builder.error};
    thinking_read(out, request);
    readers[options->api](&builder, request);
    constraint_read(&builder, request);
    read_variables(out, request);
    conversation_close(&builder);
    if (out->n_messages == 0)
        field_refuse(
            field_member(request, options->api == GANDER_API_RESPONSES ? "input" : "messages"),
            GANDER_ERROR_ARGUMENT, "is empty");
    else
        complete_system(&builder, options->system);
    toolset_finish(&builder);
    TRY(report(&builder, err));
    if (builder.n_given)
        return FAIL(
            err, GANDER_ERROR_ARGUMENT,
            "image %zu has no place in the messages; add a part {\"type\": \"image\"} for it",
            options->n_images - builder.n_given + 1);
    thinking_drop_old(out);
    return check_demands(out, err);
}

gander_status conversation_read_constraint(const gander_turn_options *options, Conversation *out,
                                           gander_error *err)
{
    *out = (Conversation){0};
    TRY(get_request(options, &out->request, err));
    ConversationBuilder builder = {out};
    constraint_read(&builder, (Field){out->request, &builder.error});
    return report(&builder, err);
}

void conversation_free(Conversation *conversation)
{
    free(conversation->messages);
    for (size_t i = 0; i < conversation->n_images; i++)
        gander_image_free(conversation->images[i].image);
    free(conversation->images);
    json_object_put(conversation->request);
    for (size_t i = 0; i < conversation->n_parsed; i++)
        json_object_put(conversation->parsed[i]);
    free((void *)conversation->parsed);
    arena_free(&conversation->arena);
}
