/* A chat's requests to its scheduler, which it steps on the caller's thread. */
#include "chat/chat.h"
#include "schedule/scheduler.h"

enum { LEAST_MEMORY = 128 << 20, SNAPSHOTS = 12, COPIES_OF_PAGES = 3 };

gander_status chat_start_from(gander_chat *chat, const gander_state *origin, gander_error *err)
{
    gander_scheduler_options options = {sizeof options, .no_drafts = chat->options.no_drafts,
                                        .origin = origin};
    gander_scheduler *scheduler;
    TRY(gander_scheduler_create(chat->runner, &options, &scheduler, err));
    gander_scheduler_free(chat->scheduler);
    chat->scheduler = scheduler;
    chat->origin = scheduler->origin;
    return GANDER_OK;
}

/* One conversation needs only its recent snapshots, but those however long it grows. */
static void fit_budget(gander_chat *chat, size_t n_tokens)
{
    const gander_model_info *info = &chat->runner->model->info;
    chat->scheduler->options.memory =
        LEAST_MEMORY + SNAPSHOTS * (info->state_bytes + info->vocabulary * sizeof(float)) +
        COPIES_OF_PAGES * min_size(n_tokens, info->context) * info->cache_bytes_per_token;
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
    fit_budget(chat, usage->prompt_tokens + usage->reply_tokens);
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

/* What a chat's own start contributed is only in the origin, and cannot be computed again. */
static gander_status check_start(const gander_chat *chat, const gander_request *request,
                                 gander_error *err)
{
    const gander_state *origin = chat->origin;
    if (!chat->transcript.has_own_start ||
        common_prefix(origin->tokens, request->tokens,
                      min_size(origin->position, request->n_tokens)) == origin->position)
        return GANDER_OK;
    return FAIL(err, GANDER_ERROR_STATE,
                "the template no longer renders the start of the loaded conversation as it was "
                "saved; use the same template and --think as then");
}

gander_status submission_begin(gander_chat *chat, gander_request request, gander_error *err)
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
        fit_budget(chat, request.n_tokens);
        status = check_start(chat, &request, err);
    }
    if (status == GANDER_OK)
        status = gander_scheduler_submit(chat->scheduler, &request, &chat->submission.id, err);
    chat->submission.is_running = status == GANDER_OK;
    free(tokens);
    free(branches);
    return status;
}

gander_status submission_wait(gander_chat *chat, gander_error *err)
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

void submission_end(gander_chat *chat)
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
