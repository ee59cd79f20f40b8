/* Has the part of the next prompt that is already known computed while the scheduler is idle. */
#include "chat/turns/turn.h"

typedef struct NextTurn {
    const gander_turn *turn;
    gander_scheduler *scheduler;
    Message reply;
    Rendering latest;
    gander_error *err;
} NextTurn;

/* Where the reply begins, for a client that edits it or asks for another. */
static gander_status find_reply(const NextTurn *f, Variation variation, const gander_prompt *known,
                                size_t *count)
{
    const Conversation *c = variation.conversation;
    Message pair[] = {variation.more[0], variation.more[1]};
    pair[0].thought = (Text){0};
    if (!c->continues)
        pair[0].content = text_of(text_starts_with(pair[0].content, text_of("Y")) ? "No" : "Yes");
    else
        pair[0].content = c->messages[c->n_messages - 1].content;
    variation.more = pair;
    TRY(count_shared(&variation, (RenderedPrompt){&f->latest, known}, count, f->err));
    *count = before_merges(variation.traits, known->tokens, *count);
    return GANDER_OK;
}

static gander_status submit(const NextTurn *f, const Variation *variation,
                            const gander_prompt *known)
{
    size_t count = before_merges(variation->traits, known->tokens, known->n_tokens), branch;
    TRY(find_reply(f, *variation, known, &branch));
    gander_request request = {sizeof request,
                              known->tokens,
                              count,
                              .branches = &branch,
                              .n_branches = branch > 0 && branch < count,
                              .context_keep = f->turn->input->branches.before_user,
                              .prompt_only = true,
                              .when_idle = true,
                              .cache_salt = f->turn->input->cache_salt};
    /* If it does not fit, the next request will hear of that. */
    if (count && gander_scheduler_submit(f->scheduler, &request, NULL, NULL) == GANDER_ERROR_MEMORY)
        return FAIL_MEMORY(f->err);
    return GANDER_OK;
}

/* Nothing is prepared of what the template refuses, or renders as it did the case before. */
static gander_status prepare_case(NextTurn *f, Role next, bool keeps_thought)
{
    const Conversation *c = &f->turn->input->conversation;
    const TemplateTraits *traits = &f->turn->assistant->traits;
    Message pair[] = {f->reply, {next, text_of("")}};
    if (!keeps_thought)
        pair[0].thought = (Text){0};
    if (next == ROLE_TOOL)
        pair[1].call_id = f->reply.calls[0].id;
    Position end = position_in_pair(c, 1);
    Variation variation = variation_going_on(traits, c, pair, &end);
    Rendering rendering = {0};
    gander_prompt *known = NULL;
    gander_status status = variation_render(&variation, &rendering, NULL);
    if (status == GANDER_OK &&
        !text_equals(text_buffer_view(&rendering.text), text_buffer_view(&f->latest.text)))
        status = prompt_encode(traits->chat_template, &rendering, &known, NULL);
    rendering_free(&f->latest);
    f->latest = rendering;
    if (status == GANDER_ERROR_MEMORY)
        return FAIL_MEMORY(f->err);
    status = known ? submit(f, &variation, known) : GANDER_OK;
    gander_free(known);
    return status;
}

/* Going by the last reply in the conversation. */
static bool seems_to_keep_thoughts(const Conversation *c)
{
    for (size_t i = c->n_messages; i-- > 0;)
        if (c->messages[i].role == ROLE_ASSISTANT)
            return c->messages[i].thought.bytes != NULL;
    return true;
}

/* The newest idle request runs first, so the likeliest case comes last. */
static gander_status prepare_cases(NextTurn *f, Role next)
{
    bool keeps = seems_to_keep_thoughts(&f->turn->input->conversation);
    if (f->reply.thought.bytes)
        TRY(prepare_case(f, next, !keeps));
    return prepare_case(f, next, keeps);
}

/* The reply as a client will send it back. */
static gander_status gather_reply(const gander_turn *turn, Arena *arena, TextBuffer *content,
                                  Message *out, gander_error *err)
{
    const Conversation *c = &turn->input->conversation;
    const Reply *reply = &turn->reply;
    *out = c->continues ? c->messages[c->n_messages - 1] : (Message){ROLE_ASSISTANT};
    text_buffer_append(content, out->content);
    text_buffer_append(content, text_buffer_view(&reply->answer));
    out->content = text_buffer_view(content);
    if (reply->thought.length)
        out->thought = text_buffer_view(&reply->thought);
    out->n_calls = turn->n_ids;
    if (out->n_calls && !(out->calls = arena_alloc(arena, out->n_calls, sizeof *out->calls)))
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < out->n_calls; i++) {
        out->calls[i] = call_list_get(&reply->calls, i);
        out->calls[i].id = text_of(turn->ids[i].text);
    }
    return text_buffer_status(content, err);
}

gander_status gander_turn_prepare_next(gander_turn *turn, gander_scheduler *scheduler,
                                       gander_error *err)
{
    if (!scheduler || turn->has_failed)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "preparing the next turn needs a scheduler, and a reply that was read whole");
    NextTurn f = {turn, scheduler, .err = err};
    Arena arena = {0};
    TextBuffer content = {0};
    gander_status status = gather_reply(turn, &arena, &content, &f.reply, err);
    if (status == GANDER_OK)
        status = prepare_cases(&f, ROLE_USER);
    if (status == GANDER_OK && f.reply.n_calls)
        status = prepare_cases(&f, ROLE_TOOL);
    rendering_free(&f.latest);
    free(content.bytes);
    arena_free(&arena);
    return status;
}
