/* A conversation in a state file: the state where the next message would begin, and the messages as
 * its note. */
#include "cache/tree.h"
#include "chat/chat.h"
#include "chat/turns/turn.h"
#include "runtime/runner.h"

static gander_status try_question(gander_chat *chat, const char *question, bool count_only,
                                  gander_turn **out, gander_error *err)
{
    Transcript *t = &chat->transcript;
    TRY(transcript_add(t, ROLE_USER, text_of(question), err));
    gander_status status = chat_make_turn(chat, t->count, NULL, count_only, out, err);
    transcript_truncate(t, t->count - 1);
    return status;
}

/* Computes what any next prompt shares, which two different messages show. */
static gander_status compute_shared(gander_chat *chat, gander_error *err)
{
    gander_turn *why = NULL, *how = NULL;
    gander_status status = try_question(chat, "Why", false, &why, err);
    if (status == GANDER_OK)
        status = try_question(chat, "How", true, &how, err);
    if (status == GANDER_OK) {
        const gander_turn_prompt *a = gander_turn_describe(why), *b = gander_turn_describe(how);
        size_t shared = common_prefix(a->tokens, b->tokens, min_size(a->n_tokens, b->n_tokens));
        gander_request request = {
            .size = sizeof request,
            .tokens = a->tokens,
            .n_tokens = before_merges(&chat->assistant->traits, a->tokens, shared),
            .context_keep = a->context_keep,
            .prompt_only = true,
            .keep_state = true,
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
    transcript_write(&chat->transcript, chat->transcript.count, &note);
    append_string(&note, "}");
    gander_status status = text_buffer_string(&note) ? GANDER_OK : FAIL_MEMORY(err);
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
    gander_status status = transcript_read(gander_state_note(state), out, err);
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
