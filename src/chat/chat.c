#include "chat/chat.h"

#include "runtime/runner.h"
#include "text/unicode.h"

static gander_status check_utf8(Text text, const char *what, gander_error *err)
{
    size_t valid = utf8_valid_length(text);
    if (valid == text.length)
        return GANDER_OK;
    return FAIL(err, GANDER_ERROR_ARGUMENT, "byte %zu of the %s is not UTF-8; convert it to that",
                valid + 1, what);
}

gander_status gander_chat_create(gander_runner *runner, const gander_template *chat_template,
                                 const gander_chat_options *options, gander_chat **out,
                                 gander_error *err)
{
    *out = NULL;
    gander_chat_options o;
    TRY(options_read(&o, sizeof o, options, err));
    if (!runner)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "a chat needs a runner");
    TRY(check_utf8(text_of(o.system ? o.system : ""), "system message", err));
    gander_chat *chat = mem_alloc(1, sizeof *chat);
    if (!chat)
        return FAIL_MEMORY(err);
    *chat = (gander_chat){runner, o, .transcript.system = o.system ? strdup(o.system) : NULL};
    gander_status status = o.system && !chat->transcript.system
                               ? FAIL_MEMORY(err)
                               : gander_assistant_create(chat_template, &chat->assistant, err);
    if (status == GANDER_OK)
        status = chat_start_from(chat, NULL, err);
    if (status == GANDER_OK)
        *out = chat;
    else
        gander_chat_free(chat);
    return status;
}

static void end_reply(gander_chat *chat)
{
    errand_end(chat);
    gander_turn_free(chat->turn);
    chat->turn = NULL;
}

void gander_chat_free(gander_chat *chat)
{
    if (!chat)
        return;
    end_reply(chat);
    gander_scheduler_free(chat->scheduler);
    gander_assistant_free(chat->assistant);
    transcript_free(&chat->transcript);
    free(chat);
}

bool gander_chat_undo(gander_chat *chat)
{
    if (chat->transcript.count == chat->transcript.n_fixed)
        return false;
    end_reply(chat);
    transcript_drop_last(&chat->transcript);
    return true;
}

gander_status chat_make_turn(gander_chat *chat, size_t count, Text question, bool count_only,
                             gander_turn **out, gander_error *err)
{
    TextBuffer json = {0};
    gander_status status = transcript_write(&chat->transcript, count, &question, &json, err);
    gander_turn_options options = {sizeof options, json.bytes, json.length, chat->thinking,
                                   count_only};
    if (status == GANDER_OK)
        status = gander_turn_create(chat->assistant, &options, out, err);
    free(json.bytes);
    return status;
}

static gander_status request_reply(gander_chat *chat, const gander_generate_options *given,
                                   gander_error *err)
{
    const gander_turn_prompt *prompt = gander_turn_describe(chat->turn);
    gander_generate_options options;
    TRY(options_read(&options, sizeof options, given, err));
    if (options.n_stops && !options.stops)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "n_stops is set, but stops is NULL");
    size_t n_stops = options.n_stops + prompt->n_stops;
    const char **stops = mem_alloc(n_stops, sizeof *stops);
    if (!stops)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < n_stops; i++)
        stops[i] = i < options.n_stops ? options.stops[i] : prompt->stops[i - options.n_stops];
    options.size = sizeof options;
    options.stops = stops;
    options.n_stops = n_stops;
    gander_request request = {
        .size = sizeof request,
        .tokens = prompt->tokens,
        .n_tokens = prompt->n_tokens,
        .generate = &options,
        .branches = prompt->branches,
        .n_branches = prompt->n_branches,
        .context_keep = prompt->context_keep,
    };
    gander_status status = errand_begin(chat, request, err);
    free(stops);
    return status == GANDER_OK ? errand_wait(chat, err) : status;
}

static void note_usage(gander_chat *chat)
{
    const gander_usage *usage = &chat->errand.usage;
    size_t kept = state_kept(&(gander_state){chat->runner->model, .keep = chat->context_keep});
    bool keeps_too_few = usage->dropped_tokens && kept < chat->context_keep;
    chat->usage = (gander_chat_usage){usage->prompt_tokens, usage->reused_tokens,
                                      usage->dropped_tokens, keeps_too_few, usage->shifts > 0};
}

/* Begins the reply to the last exchange's message, which keeps its old reply if this fails. */
static gander_status begin_reply(gander_chat *chat, const gander_reply_options *given,
                                 gander_error *err)
{
    gander_reply_options options;
    TRY(options_read(&options, sizeof options, given, err));
    if ((unsigned)options.thinking > GANDER_THINKING_OFF)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "`thinking` is none of GANDER_THINKING_*");
    end_reply(chat);
    chat->thinking = options.thinking;
    size_t last = chat->transcript.count - 1;
    Exchange *exchange = &chat->transcript.exchanges[last];
    TRY(chat_make_turn(chat, last, text_buffer_view(&exchange->message), false, &chat->turn, err));
    gander_status status = request_reply(chat, options.generate, err);
    if (status != GANDER_OK) {
        end_reply(chat);
        return status;
    }
    exchange->thought.length = exchange->answer.length = 0;
    exchange->thought.failed = exchange->answer.failed = false;
    note_usage(chat);
    return GANDER_OK;
}

gander_status gander_chat_say(gander_chat *chat, const char *text, size_t length,
                              const gander_reply_options *options, gander_error *err)
{
    Text message = text ? (Text){text, length} : text_of("");
    TRY(check_utf8(message, "message", err));
    TRY(transcript_add(&chat->transcript, message, err));
    gander_status status = begin_reply(chat, options, err);
    if (status != GANDER_OK)
        transcript_drop_last(&chat->transcript);
    return status;
}

gander_status gander_chat_retry(gander_chat *chat, const gander_reply_options *options,
                                gander_error *err)
{
    if (chat->transcript.count == chat->transcript.n_fixed)
        return FAIL(err, GANDER_ERROR_NOT_FOUND, "there is no message to reply to yet");
    return begin_reply(chat, options, err);
}

gander_status gander_chat_next(gander_chat *chat, const gander_chat_piece **piece,
                               gander_error *err)
{
    *piece = NULL;
    Errand *errand = &chat->errand;
    TRY(errand_wait(chat, err));
    if (errand->n_unread == 0)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "no reply is under way");
    note_usage(chat);
    Unread next = errand->unread[errand->n_read++];
    gander_piece given = {next.token, .text = text_buffer_view(&errand->text).bytes + next.start,
                          .length = next.length, .finish = next.finish};
    TRY(gander_turn_read(chat->turn, &given, err));
    Exchange *exchange = &chat->transcript.exchanges[chat->transcript.count - 1];
    size_t thought_before = exchange->thought.length, answer_before = exchange->answer.length;
    for (const gander_delta *delta; (delta = gander_turn_next(chat->turn));)
        text_buffer_append(delta->kind == GANDER_DELTA_THOUGHT ? &exchange->thought
                                                               : &exchange->answer,
                           (Text){delta->text, delta->length});
    if (exchange->thought.failed || exchange->answer.failed)
        return FAIL_MEMORY(err);
    Text thought = text_from(text_buffer_view(&exchange->thought), thought_before);
    Text answer = text_from(text_buffer_view(&exchange->answer), answer_before);
    chat->piece = (gander_chat_piece){next.token,     thought.bytes, answer.bytes,
                                      thought.length, answer.length, next.finish};
    *piece = &chat->piece;
    return GANDER_OK;
}

bool gander_chat_prepare(gander_chat *chat)
{
    errand_end(chat);
    /* A turn knows neither of the chat's own start, nor of its own count to keep. */
    if (chat->turn && !chat->transcript.n_start_tokens && !chat->options.context_keep)
        gander_turn_prepare_next(chat->turn, chat->scheduler, NULL);
    end_reply(chat);
    return gander_scheduler_step(chat->scheduler);
}

const gander_chat_usage *gander_chat_describe(const gander_chat *chat)
{
    return &chat->usage;
}
