/* The rows that have "messages". A turn makes the prompt, and sorts the reply. */
#include "batch.h"

int chats_open(const Arguments *a, const gander_model *model, Chats *chats)
{
    chats->model = model;
    chats->system = gander_model_describe(model)->system_prompt;
    if (!gander_model_tokenizer(model, &chats->why_not) ||
        template_for_model(a, model, &chats->chat_template, &chats->why_not))
        return a->chat_template ? report(&chats->why_not) : 0;
    CHECK_CALL(gander_assistant_create, chats->chat_template, &chats->assistant);
    return 0;
}

void chats_close(Chats *chats)
{
    gander_assistant_free(chats->assistant);
    gander_template_free(chats->chat_template);
}

gander_status chat_reply_begin(const Chats *chats, const Row *row, gander_request *request,
                               ChatReply *reply, gander_error *err)
{
    if (!chats->assistant) {
        *err = chats->why_not;
        return err->status;
    }
    gander_turn_options options = {sizeof options,  row->body.bytes,         row->body.length,
                                   chats->thinking, .system = chats->system, .model = chats->model};
    TRY(gander_turn_create(chats->assistant, &options, &reply->turn, err));
    TRY(gander_turn_fill_request(reply->turn, request, err));
    if (request->start) /* Its prompts share nothing else. */
        request->n_branches = 0;
    return GANDER_OK;
}

static void close_call(const ChatReply *reply, TextBuffer *out)
{
    if (reply->calls.length)
        json_printf(out, "%.*s}", SPAN(text_buffer_view(&reply->arguments)));
}

/* A call's id is left out. It is random, and a resumed file must match an uninterrupted one. */
static void begin_call(ChatReply *reply, const char *name)
{
    close_call(reply, &reply->calls);
    append_string(&reply->calls, reply->calls.length ? ", " : "");
    json_printf(&reply->calls, "{'name': %s, 'arguments': ", name);
    reply->arguments.length = 0;
}

gander_status chat_reply_add(ChatReply *reply, const gander_piece *piece, gander_error *err)
{
    TRY(gander_turn_read(reply->turn, piece, err));
    for (const gander_delta *delta; (delta = gander_turn_next(reply->turn));) {
        if (delta->kind == GANDER_DELTA_THOUGHT)
            text_buffer_add(&reply->thought, delta->text, delta->length);
        else if (delta->kind == GANDER_DELTA_ANSWER)
            text_buffer_add(&reply->answer, delta->text, delta->length);
        else if (delta->kind == GANDER_DELTA_CALL)
            begin_call(reply, delta->text);
        else if (delta->kind == GANDER_DELTA_ARGUMENTS)
            text_buffer_add(&reply->arguments, delta->text, delta->length);
    }
    bool has_failed = reply->thought.failed || reply->answer.failed || reply->calls.failed ||
                      reply->arguments.failed;
    return has_failed ? FAIL_MEMORY(err) : GANDER_OK;
}

int chat_reply_print(const ChatReply *reply)
{
    TextBuffer json = {0};
    json_printf(&json, ", 'thought': %.*s, 'tool_calls': [",
                SPAN(text_buffer_view(&reply->thought)));
    text_buffer_join(&json, &reply->calls);
    close_call(reply, &json);
    append_string(&json, "]");
    return print_buffer(&json);
}

void chat_reply_free(ChatReply *reply)
{
    gander_turn_free(reply->turn);
    text_buffer_free(&reply->thought);
    text_buffer_free(&reply->answer);
    text_buffer_free(&reply->calls);
    text_buffer_free(&reply->arguments);
}
