/* A chat keeps a transcript, makes a turn of it for each reply, and steps a scheduler of its own on
 * the caller's thread. */
#include "gander/chat.h"

#include "base/json_text.h"
#include "chat/transcript.h"
#include "chat/turns/turn.h"
#include "runtime/runner.h"
#include "schedule/scheduler.h"
#include "text/unicode.h"

/* A token of the reply that the caller has not asked for yet: one step may give several. */
typedef struct QueuedPiece {
    int32_t token;
    gander_finish finish;
    size_t start, length; /* Of its text. */
} QueuedPiece;

/* The request under way. */
typedef struct Submission {
    uint64_t id;
    bool is_running;
    gander_error error;
    gander_usage usage;
    gander_state *state;
    QueuedPiece *unread;
    size_t n_unread, n_read, capacity;
    TextBuffer text;
} Submission;

struct gander_chat {
    gander_runner *runner;
    gander_chat_options options;
    char *tools;                   /* Or NULL. */
    gander_template *own_template; /* NULL if the caller gave one. */
    gander_assistant *assistant;
    gander_scheduler *scheduler;
    const gander_state *origin; /* The scheduler's, or NULL. */
    Transcript transcript;
    gander_thinking thinking; /* Of the latest reply. */
    size_t context_keep;
    gander_turn *turn; /* Of the latest reply, while that can go on or be prepared for. */
    Submission submission;
    gander_chat_piece piece;
    gander_message message;
    gander_chat_usage usage;
};

/* Requests to the scheduler. */

/* Replaces the scheduler, and with it the cache. `origin` may be NULL. One conversation needs only
 * its recent snapshots, but it needs those however long it grows, so there is no fixed budget. */
static gander_status chat_start_from(gander_chat *chat, const gander_state *origin,
                                     gander_error *err)
{
    gander_scheduler_options options = {sizeof options, .memory = UINT64_MAX,
                                        .no_drafts = chat->options.no_drafts, .origin = origin,
                                        .cached_sequences = 2};
    gander_scheduler *scheduler;
    TRY(gander_scheduler_create(chat->runner, &options, &scheduler, err));
    gander_scheduler_free(chat->scheduler);
    chat->scheduler = scheduler;
    chat->origin = scheduler->origin;
    return GANDER_OK;
}

static bool keep_piece(Submission *submission, const gander_piece *piece)
{
    size_t start = submission->text.length;
    text_buffer_append(&submission->text, (Text){piece->text, piece->length});
    if (submission->text.failed ||
        !RESERVE(submission->unread, submission->capacity, submission->n_unread + 1))
        return false;
    submission->unread[submission->n_unread++] =
        (QueuedPiece){piece->token, piece->finish, start, piece->length};
    return true;
}

static bool listen(void *user, const gander_event *event)
{
    gander_chat *chat = user;
    Submission *submission = &chat->submission;
    const gander_usage *usage = event->usage;
    submission->usage = *usage;
    if (event->kind == GANDER_EVENT_PROGRESS && !submission->error.status)
        progress_report(&chat->options.progress, "reading the prompt",
                        usage->read_tokens - usage->reused_tokens,
                        usage->prompt_tokens - usage->reused_tokens, &submission->error);
    if (event->kind == GANDER_EVENT_TOKEN && !keep_piece(submission, event->piece))
        (void)FAIL_MEMORY(&submission->error);
    if (event->kind == GANDER_EVENT_END) {
        submission->is_running = false;
        submission->state = event->state;
        if (event->error && !submission->error.status)
            submission->error = *event->error;
    }
    return !submission->error.status;
}

/* How many of the origin's images are among the tokens that come before every prompt's. */
static size_t count_start_images(const gander_chat *chat)
{
    size_t count = 0;
    for (const gander_image_place *place;
         chat->origin && (place = gander_state_image(chat->origin, count)); count++)
        if (place->position >= chat->transcript.n_start_tokens)
            break;
    return count;
}

/* Whether the origin's other images are the request's first. */
static bool has_origins_images(const gander_chat *chat, const gander_request *request)
{
    const gander_image_place *place;
    for (size_t i = 0, first = count_start_images(chat);
         (place = gander_state_image(chat->origin, first + i)); i++)
        if (i == request->n_images || memcmp(gander_image_describe(request->images[i])->hash,
                                             place->hash, sizeof place->hash) != 0)
            return false;
    return true;
}

/* A chat that began from a state, such as a tuned one, cannot compute its origin again. So every
 * prompt must still begin with the origin's tokens and images. */
static gander_status check_start(const gander_chat *chat, const gander_request *request,
                                 gander_error *err)
{
    const gander_state *origin = chat->origin;
    if (!chat->transcript.has_own_start ||
        (common_prefix(origin->tokens, request->tokens,
                       min_size(origin->position, request->n_tokens)) == origin->position &&
         has_origins_images(chat, request)))
        return GANDER_OK;
    return FAIL(err, GANDER_ERROR_STATE,
                "the template no longer renders the start of the loaded conversation as it was "
                "saved; use the same template and options as then");
}

/* A request for the cache must bring every image among its tokens, but a state keeps no pixels. So
 * after a start that has images, requests follow the origin directly, and do without the cache. */
static void follow_origin(const gander_chat *chat, gander_request *request)
{
    const gander_state *origin = chat->origin;
    size_t n_held = origin->images.count - count_start_images(chat);
    request->start = origin;
    request->tokens += origin->position;
    request->n_tokens -= origin->position;
    request->images = END_OF(request->images, n_held);
    request->n_images -= n_held;
    request->n_branches = 0;
}

static void submission_end(gander_chat *chat)
{
    Submission *submission = &chat->submission;
    if (submission->is_running)
        gander_scheduler_cancel(chat->scheduler, submission->id);
    while (submission->is_running)
        gander_scheduler_step(chat->scheduler);
    gander_state_free(submission->state);
    free(submission->unread);
    free(submission->text.bytes);
    *submission = (Submission){0};
}

/* Submits the request of a turn, after the tokens of any state that the chat began from. */
static gander_status submission_begin(gander_chat *chat, gander_request request, gander_error *err)
{
    submission_end(chat);
    size_t n_first = chat->transcript.n_start_tokens;
    int32_t *tokens = mem_alloc(n_first + request.n_tokens, sizeof *tokens);
    size_t *branches = mem_alloc(request.n_branches, sizeof *branches);
    gander_status status = tokens && branches ? GANDER_OK : FAIL_MEMORY(err);
    if (status == GANDER_OK) {
        if (n_first)
            memcpy(tokens, chat->origin->tokens, n_first * sizeof *tokens);
        memcpy(tokens + n_first, request.tokens, request.n_tokens * sizeof *tokens);
        for (size_t i = 0; i < request.n_branches; i++)
            branches[i] = n_first + request.branches[i];
        request.tokens = tokens;
        request.n_tokens += n_first;
        request.branches = branches;
        request.context_keep = chat->context_keep = chat->options.context_keep
                                                        ? chat->options.context_keep
                                                        : n_first + request.context_keep;
        request.listener = listen;
        request.user = chat;
        status = check_start(chat, &request, err);
    }
    if (status == GANDER_OK && count_start_images(chat))
        follow_origin(chat, &request);
    if (status == GANDER_OK)
        status = gander_scheduler_submit(chat->scheduler, &request, &chat->submission.id, err);
    chat->submission.is_running = status == GANDER_OK;
    free(tokens);
    free(branches);
    return status;
}

/* Steps until there is a token to read, or the request has ended. */
static gander_status submission_wait(gander_chat *chat, gander_error *err)
{
    Submission *submission = &chat->submission;
    if (submission->n_read == submission->n_unread)
        submission->n_read = submission->n_unread = submission->text.length = 0;
    while (submission->is_running && submission->n_unread == 0)
        gander_scheduler_step(chat->scheduler);
    if (submission->n_unread || !submission->error.status)
        return GANDER_OK;
    return FAIL(err, submission->error.status, "%s", submission->error.message);
}

/* The conversation. */

static gander_status check_utf8(Text text, const char *what, gander_error *err)
{
    size_t valid = utf8_valid_length(text);
    if (valid == text.length)
        return GANDER_OK;
    return FAIL(err, GANDER_ERROR_ARGUMENT, "byte %zu of the %s is not UTF-8; convert it to that",
                valid + 1, what);
}

static gander_status copy_tools(const char *tools, char **out, gander_error *err)
{
    json_type type;
    TRY(check_utf8(text_of(tools), "tools", err));
    if (!json_text_type(text_of(tools), &type) || type != json_type_array)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "the tools are not a JSON list, such as "
                    "[{\"type\": \"function\", \"function\": {\"name\": ...}}]");
    return (*out = strdup(tools)) ? GANDER_OK : FAIL_MEMORY(err);
}

static gander_status equip(gander_chat *chat, const gander_template *chat_template,
                           gander_error *err)
{
    const gander_chat_options *o = &chat->options;
    if (o->system && !(chat->transcript.system = strdup(o->system)))
        return FAIL_MEMORY(err);
    if (o->tools)
        TRY(copy_tools(o->tools, &chat->tools, err));
    if (!chat_template) {
        gander_template_options own = {sizeof own,
                                       gander_model_tokenizer(chat->runner->model, err)};
        if (!own.tokenizer)
            return chat->runner->model->no_tokenizer.status;
        TRY(gander_template_create(&own, &chat->own_template, err));
        chat_template = chat->own_template;
    }
    TRY(gander_assistant_create(chat_template, &chat->assistant, err));
    return chat_start_from(chat, NULL, err);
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
    if (has_encoder(runner->model))
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "an encoder-decoder cannot chat; give it the task as a plain prompt");
    TRY(check_utf8(text_of(o.system ? o.system : ""), "system message", err));
    gander_chat *chat = mem_alloc(1, sizeof *chat);
    if (!chat)
        return FAIL_MEMORY(err);
    *chat = (gander_chat){runner, o};
    gander_status status = equip(chat, chat_template, err);
    if (status == GANDER_OK)
        *out = chat;
    else
        gander_chat_free(chat);
    return status;
}

static void end_reply(gander_chat *chat)
{
    submission_end(chat);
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
    gander_template_free(chat->own_template);
    transcript_free(&chat->transcript);
    free(chat->tools);
    free(chat);
}

/* How many entries there are up to and with the latest reply; 0 if that cannot be taken back. */
static size_t through_open_reply(const gander_chat *chat)
{
    size_t count = transcript_through_reply(&chat->transcript, chat->transcript.count);
    return count > chat->transcript.n_fixed ? count : 0;
}

bool gander_chat_undo(gander_chat *chat)
{
    size_t count = through_open_reply(chat);
    if (count == 0)
        return false;
    end_reply(chat);
    chat->piece = (gander_chat_piece){0};
    Transcript *t = &chat->transcript;
    transcript_truncate(t, max_size(transcript_through_reply(t, count - 1), t->n_fixed));
    return true;
}

/* Makes the turn that replies to the first `count` entries. `tool_choice` may be NULL. */
static gander_status chat_make_turn(gander_chat *chat, size_t count, const char *tool_choice,
                                    bool count_only, gander_turn **out, gander_error *err)
{
    TextBuffer json = {0}, images = {0};
    transcript_write(&chat->transcript, count, &json, &images);
    if (chat->tools)
        text_buffer_printf(&json, ", \"tools\": %s", chat->tools);
    if (!tool_choice ||
        text_is_among(text_of(tool_choice), (const char *[]){"auto", "none", "required", NULL}))
        json_printf(&json, ", 'tool_choice': %s}", tool_choice);
    else
        json_printf(&json, ", 'tool_choice': {'function': {'name': %s}}}", tool_choice);
    gander_turn_options options = {sizeof options,
                                   json.bytes,
                                   json.length,
                                   chat->thinking,
                                   count_only,
                                   .model = chat->runner->model,
                                   .images = (const gander_image *const *)images.bytes,
                                   .n_images = images.length / sizeof(gander_image *)};
    gander_status status = json.failed || images.failed ? FAIL_MEMORY(err) : GANDER_OK;
    if (status == GANDER_OK)
        status = gander_turn_create(chat->assistant, &options, out, err);
    text_buffer_free(&json);
    text_buffer_free(&images);
    return status;
}

static gander_status request_reply(gander_chat *chat, const gander_generate_options *generate,
                                   gander_error *err)
{
    gander_request request = {sizeof request, .generate = generate};
    TRY(gander_turn_fill_request(chat->turn, &request, err));
    TRY(submission_begin(chat, request, err));
    return submission_wait(chat, err);
}

static void note_usage(gander_chat *chat)
{
    const gander_usage *usage = &chat->submission.usage;
    size_t kept = state_kept(&(gander_state){chat->runner->model, .keep = chat->context_keep});
    bool keeps_too_few = usage->dropped_tokens && kept < chat->context_keep;
    size_t followed = count_start_images(chat) ? chat->origin->position : 0;
    chat->usage =
        (gander_chat_usage){followed + usage->prompt_tokens, followed + usage->reused_tokens,
                            usage->dropped_tokens, keeps_too_few, usage->shifts > 0};
}

/* Begins the reply that is to be entry `index`, and the last. A failure changes no entry. */
static gander_status begin_reply(gander_chat *chat, size_t index, const gander_reply_options *given,
                                 gander_error *err)
{
    gander_reply_options options;
    TRY(options_read(&options, sizeof options, given, err));
    if ((unsigned)options.thinking > GANDER_THINKING_OFF)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "`thinking` is none of GANDER_THINKING_*");
    end_reply(chat);
    chat->thinking = options.thinking;
    TRY(chat_make_turn(chat, index, options.tool_choice, false, &chat->turn, err));
    gander_status status = request_reply(chat, options.generate, err);
    if (status != GANDER_OK) {
        end_reply(chat);
        return status;
    }
    transcript_truncate(&chat->transcript, index + 1);
    entry_clear(&chat->transcript.entries[index]);
    chat->piece = (gander_chat_piece){0};
    note_usage(chat);
    return GANDER_OK;
}

static gander_status add_message(gander_chat *chat, Role role, Text text, bool wants_reply,
                                 const gander_reply_options *options, gander_error *err)
{
    Transcript *t = &chat->transcript;
    size_t before = t->count;
    text = text.bytes ? text : text_of("");
    TRY(check_utf8(text, role == ROLE_TOOL ? "result" : "message", err));
    gander_reply_options o;
    TRY(options_read(&o, sizeof o, options, err));
    if (o.n_images)
        TRY(gander_model_check_images(chat->runner->model, err));
    gander_status status = transcript_add(t, role, text, err);
    if (status == GANDER_OK)
        status = entry_add_images(&t->entries[before], o.images, o.n_images, err);
    if (status == GANDER_OK && wants_reply)
        status = transcript_add(t, ROLE_ASSISTANT, text_of(""), err);
    if (status == GANDER_OK && wants_reply)
        status = begin_reply(chat, t->count - 1, options, err);
    if (status != GANDER_OK)
        transcript_truncate(t, before);
    return status;
}

gander_status gander_chat_say(gander_chat *chat, const char *text, size_t length,
                              const gander_reply_options *options, gander_error *err)
{
    return add_message(chat, ROLE_USER, (Text){text, length}, true, options, err);
}

gander_status gander_chat_give_result(gander_chat *chat, const char *text, size_t length,
                                      const gander_reply_options *options, gander_error *err)
{
    const Transcript *t = &chat->transcript;
    size_t first = transcript_through_reply(t, t->count), n_results = t->count - first;
    size_t n_calls = first ? t->entries[first - 1].n_calls : 0;
    if (n_results >= n_calls)
        return FAIL(err, GANDER_ERROR_NOT_FOUND, "no tool call is waiting for a result");
    end_reply(chat); /* It must not grow once a message follows it. */
    return add_message(chat, ROLE_TOOL, (Text){text, length}, n_results + 1 == n_calls, options,
                       err);
}

gander_status gander_chat_retry(gander_chat *chat, const gander_reply_options *options,
                                gander_error *err)
{
    size_t count = through_open_reply(chat);
    if (count == 0)
        return FAIL(err, GANDER_ERROR_NOT_FOUND, "there is no message to reply to yet");
    return begin_reply(chat, count - 1, options, err);
}

gander_status gander_chat_next(gander_chat *chat, const gander_chat_piece **piece,
                               gander_error *err)
{
    *piece = NULL;
    Submission *submission = &chat->submission;
    TRY(submission_wait(chat, err));
    if (submission->n_unread == 0)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "no reply is under way");
    note_usage(chat);
    QueuedPiece next = submission->unread[submission->n_read++];
    gander_piece given = {next.token,
                          .text = text_buffer_view(&submission->text).bytes + next.start,
                          .length = next.length, .finish = next.finish};
    TRY(gander_turn_read(chat->turn, &given, err));
    ChatEntry *reply = &chat->transcript.entries[chat->transcript.count - 1];
    size_t thought_before = reply->thought.length, answer_before = reply->content.length;
    for (const gander_delta *delta; (delta = gander_turn_next(chat->turn));)
        TRY(entry_add_delta(reply, delta, err));
    Text thought = text_from(text_buffer_view(&reply->thought), thought_before);
    Text answer = text_from(text_buffer_view(&reply->content), answer_before);
    chat->piece = (gander_chat_piece){next.token,     thought.bytes, answer.bytes,
                                      thought.length, answer.length, next.finish};
    *piece = &chat->piece;
    return GANDER_OK;
}

gander_status gander_chat_finish(gander_chat *chat, gander_chat_listener listener, void *user,
                                 const gander_message **message, gander_error *err)
{
    *message = NULL;
    size_t count = transcript_through_reply(&chat->transcript, chat->transcript.count);
    if (count == 0)
        return FAIL(err, GANDER_ERROR_NOT_FOUND, "there is no reply yet");
    const Submission *submission = &chat->submission;
    while (!chat->piece.finish &&
           (submission->is_running || submission->n_read < submission->n_unread ||
            submission->error.status)) {
        const gander_chat_piece *piece;
        TRY(gander_chat_next(chat, &piece, err));
        if (listener && !listener(user, piece))
            submission_end(chat);
    }
    ChatEntry *reply = &chat->transcript.entries[count - 1];
    chat->message = (gander_message){text_buffer_string(&reply->thought),
                                     text_buffer_string(&reply->content),
                                     reply->thought.length,
                                     reply->content.length,
                                     reply->calls,
                                     reply->n_calls,
                                     chat->piece.finish};
    if (reply->thought.failed || reply->content.failed)
        return FAIL_MEMORY(err);
    *message = &chat->message;
    return GANDER_OK;
}

bool gander_chat_prepare(gander_chat *chat)
{
    submission_end(chat);
    /* A turn knows of neither the chat's starting tokens nor its context_keep, so with either it
     * would prepare the wrong prompt. */
    if (chat->turn && !chat->transcript.n_start_tokens && !chat->options.context_keep)
        gander_turn_prepare_next(chat->turn, chat->scheduler, NULL);
    end_reply(chat);
    return gander_scheduler_step(chat->scheduler);
}

const gander_chat_usage *gander_chat_describe(const gander_chat *chat)
{
    return &chat->usage;
}

/* A saved chat is a state file. Its state is the one from which the next message would go on, and
 * its note holds the messages. */

static gander_status try_question(gander_chat *chat, const char *question, bool count_only,
                                  gander_turn **out, gander_error *err)
{
    Transcript *t = &chat->transcript;
    TRY(transcript_add(t, ROLE_USER, text_of(question), err));
    gander_status status = chat_make_turn(chat, t->count, NULL, count_only, out, err);
    transcript_truncate(t, t->count - 1);
    return status;
}

/* Prefills what every next prompt will begin with. Two different next messages show how much. */
static gander_status compute_shared(gander_chat *chat, gander_error *err)
{
    gander_turn *why = NULL, *how = NULL;
    gander_status status = try_question(chat, "Why", false, &why, err);
    if (status == GANDER_OK)
        status = try_question(chat, "How", true, &how, err);
    if (status == GANDER_OK) {
        const gander_turn_prompt *a = gander_turn_describe(why);
        gander_request request = {
            .size = sizeof request,
            .tokens = a->tokens,
            .n_tokens = turns_shared_tokens(why, how),
            .context_keep = a->context_keep,
            .prompt_only = true,
            .keep_state = true,
            .images = a->images,
            .n_images = a->n_images,
        };
        if (request.n_tokens + chat->transcript.n_start_tokens)
            status = submission_begin(chat, request, err);
        else
            status = chat->origin
                         ? gander_state_fork(chat->origin, &chat->submission.state, err)
                         : gander_state_create(chat->runner->model, &chat->submission.state, err);
    }
    gander_turn_free(why);
    gander_turn_free(how);
    return status == GANDER_OK ? submission_wait(chat, err) : status;
}

gander_status gander_chat_save(gander_chat *chat, const char *path, gander_error *err)
{
    TRY(gander_check_writable(path, err));
    submission_end(chat);
    TextBuffer note = {0};
    gander_status status = transcript_write_note(&chat->transcript, &note, err);
    if (status == GANDER_OK && (status = compute_shared(chat, err)) == GANDER_OK &&
        (status = gander_state_set_note(chat->submission.state, note.bytes, err)) == GANDER_OK)
        status = gander_state_save(chat->submission.state, path, err);
    submission_end(chat);
    free(note.bytes);
    return status;
}

static gander_status read_conversation(const gander_chat *chat, const gander_state *state,
                                       Transcript *out, gander_error *err)
{
    gander_status status = transcript_read(gander_state_note(state), chat->runner->model, out, err);
    if (status == GANDER_OK && out->n_start_tokens > state->position)
        return FAIL(err, GANDER_ERROR_FORMAT, "its conversation begins after its last token");
    if (status != GANDER_ERROR_NOT_FOUND)
        return status;
    *out = (Transcript){.has_own_start = true, .n_start_tokens = state->position};
    const char *system = chat->transcript.system;
    return system && !(out->system = strdup(system)) ? FAIL_MEMORY(err) : GANDER_OK;
}

gander_status gander_chat_load(gander_chat *chat, const char *path, gander_error *err)
{
    submission_end(chat);
    gander_state *state;
    TRY(gander_state_create(chat->runner->model, &state, err));
    Transcript transcript = {0};
    gander_status status = gander_state_load(state, path, err);
    if (status == GANDER_OK)
        status = error_at(err, read_conversation(chat, state, &transcript, err), path);
    if (status == GANDER_OK)
        status = chat_start_from(chat, state, err);
    gander_state_free(state);
    if (status != GANDER_OK) {
        transcript_free(&transcript);
        return status;
    }
    gander_turn_free(chat->turn);
    chat->turn = NULL;
    chat->piece = (gander_chat_piece){0};
    transcript_free(&chat->transcript);
    chat->transcript = transcript;
    return GANDER_OK;
}
