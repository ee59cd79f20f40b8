#include "gander/chat.h"

#include "chat/template.h"
#include "chat/transcript.h"
#include "runtime/state.h"
#include "text/unicode.h"

struct gander_chat {
    Transcript transcript;
    Timeline timeline;
    gander_generator *generator; /* Of the last turn's reply; NULL if that cannot go on. */
    gander_chat_piece piece;
    gander_chat_usage usage;
};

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
    if (!runner || !chat_template || !chat_template->tokenizer)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "a chat needs a runner, and a template that has a tokenizer");
    TRY(check_utf8(text_of(o.system ? o.system : ""), "system message", err));
    gander_chat *chat = mem_alloc(1, sizeof *chat);
    char *system = o.system ? strdup(o.system) : NULL;
    if (!chat || (o.system && !system)) {
        free(chat);
        free(system);
        return FAIL_MEMORY(err);
    }
    chat->transcript = (Transcript){chat_template, system, time(NULL)};
    chat->timeline = (Timeline){runner, o.progress, o.context_keep};
    *out = chat;
    return GANDER_OK;
}

static void end_reply(gander_chat *chat)
{
    gander_generator_free(chat->generator);
    chat->generator = NULL;
}

bool gander_chat_undo(gander_chat *chat)
{
    Transcript *t = &chat->transcript;
    if (t->count == 0)
        return false;
    end_reply(chat);
    t->count--;
    free(t->turns[t->count].message.bytes);
    reply_free(&t->turns[t->count].reply);
    return true;
}

void gander_chat_free(gander_chat *chat)
{
    if (!chat)
        return;
    while (gander_chat_undo(chat))
        continue;
    timeline_free(&chat->timeline);
    free(chat->transcript.turns);
    free(chat->transcript.system);
    free(chat);
}

static gander_status create_generator(gander_chat *chat, const gander_prompt *prompt,
                                      const gander_generate_options *given, gander_error *err)
{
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
    gander_status status = gander_generator_create(chat->timeline.runner, chat->timeline.present,
                                                   &options, &chat->generator, err);
    free(stops);
    return status;
}

static void note_shifts(gander_chat *chat)
{
    const gander_state *state = chat->timeline.present;
    chat->usage.dropped_tokens = gander_state_dropped(state);
    chat->usage.shifted = chat->usage.dropped_tokens > chat->timeline.dropped_at_start;
    chat->usage.start_is_cut =
        chat->usage.dropped_tokens && state_kept(state) < chat->timeline.context_keep;
}

/* After "Assistant:" a reply starts with a space, which the template will write again. */
static bool format_owns_space(const gander_template *t, const gander_prompt *prompt)
{
    size_t length;
    const char *last =
        gander_token_bytes(t->tokenizer, prompt->tokens[prompt->n_tokens - 1], &length);
    return t->is_rwkv || (length && last[length - 1] == ':');
}

/* Makes the generator for a reply to `question`, and only then sets `reply`. */
static gander_status begin_reply(gander_chat *chat, Question question,
                                 const gander_reply_options *given, Reply *reply, gander_error *err)
{
    gander_reply_options options;
    TRY(options_read(&options, sizeof options, given, err));
    if ((unsigned)options.thinking > GANDER_THINKING_OFF)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "`thinking` is none of GANDER_THINKING_*");
    question.thinking = options.thinking;
    end_reply(chat);
    gander_prompt *prompt = NULL;
    Branches branches = {0};
    size_t reused = 0;
    gander_status status = transcript_prompt(&chat->transcript, question, &prompt, &branches, err);
    if (status == GANDER_OK && chat->timeline.context_keep == 0)
        chat->timeline.context_keep = branches.other_message;
    if (status == GANDER_OK)
        status = timeline_go_to(&chat->timeline, prompt, branches, &reused, err);
    if (status == GANDER_OK)
        status = create_generator(chat, prompt, options.generate, err);
    if (status == GANDER_OK) {
        chat->usage = (gander_chat_usage){prompt->n_tokens, reused};
        note_shifts(chat);
        reply_free(reply);
        *reply = reply_after(prompt, format_owns_space(chat->transcript.chat_template, prompt));
    }
    gander_free(prompt);
    return status;
}

gander_status gander_chat_say(gander_chat *chat, const char *text, size_t length,
                              const gander_reply_options *options, gander_error *err)
{
    Transcript *t = &chat->transcript;
    Text message = text ? (Text){text, length} : text_of("");
    TRY(check_utf8(message, "message", err));
    if (!RESERVE(t->turns, t->capacity, t->count + 1))
        return FAIL_MEMORY(err);
    Turn turn = {0};
    text_buffer_append(&turn.message, message);
    gander_status status = text_buffer_status(&turn.message, err);
    if (status == GANDER_OK)
        status = begin_reply(chat, (Question){t->count, message}, options, &turn.reply, err);
    if (status == GANDER_OK)
        t->turns[t->count++] = turn;
    else
        free(turn.message.bytes);
    return status;
}

gander_status gander_chat_retry(gander_chat *chat, const gander_reply_options *options,
                                gander_error *err)
{
    Transcript *t = &chat->transcript;
    if (t->count == 0)
        return FAIL(err, GANDER_ERROR_NOT_FOUND, "there is no message to reply to yet");
    Turn *turn = &t->turns[t->count - 1];
    Question question = {t->count - 1, text_buffer_view(&turn->message)};
    return begin_reply(chat, question, options, &turn->reply, err);
}

/* Some vocabularies make the tags of a thought special tokens, which decode to nothing. */
static gander_status add_piece(const gander_chat *chat, Reply *reply, const gander_piece *piece,
                               gander_error *err)
{
    Text text = {piece->text, piece->length}, spelling;
    spelling.bytes = gander_token_bytes(chat->transcript.chat_template->tokenizer, piece->token,
                                        &spelling.length);
    if (text.length == 0 && is_thought_tag(spelling) && piece->finish != GANDER_FINISH_STOP)
        text = spelling;
    return reply_add(reply, text, piece->finish, err);
}

gander_status gander_chat_next(gander_chat *chat, const gander_chat_piece **piece,
                               gander_error *err)
{
    *piece = NULL;
    if (!chat->generator)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "no reply is under way");
    Reply *reply = &chat->transcript.turns[chat->transcript.count - 1].reply;
    size_t thought_before = reply->thought.length, answer_before = reply->answer.length;
    const gander_piece *next;
    TRY(gander_generate(chat->generator, &next, err));
    note_shifts(chat);
    TRY(add_piece(chat, reply, next, err));
    Text thought = text_from(text_buffer_view(&reply->thought), thought_before);
    Text answer = text_from(text_buffer_view(&reply->answer), answer_before);
    chat->piece = (gander_chat_piece){next->token,    thought.bytes, answer.bytes,
                                      thought.length, answer.length, next->finish};
    *piece = &chat->piece;
    return GANDER_OK;
}

const gander_chat_usage *gander_chat_describe(const gander_chat *chat)
{
    return &chat->usage;
}
