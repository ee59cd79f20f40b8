/* Generating, with drafts. Every token is drawn from the model's own logits, in order, just as
 * without a draft. A draft only supplies those logits early, for as long as it was right. */
#include "schedule/scheduler.h"

/* What a token more adds to a step, as a share of reading the weights. With routed experts it
 * brings weights of its own. */
static const float TOKEN_COST = 0.2f, ROUTED_TOKEN_COST = 0.5f;
/* What a mark and a rewind add, on a recurrent model. */
static const float MARK_COST = 0.25f;
/* A draft must promise this many times its cost, since its chances are only estimates. */
static const float CAUTION = 2.5f;

/* Draws a token from the logits that follow all but the state's last `ahead` tokens. */
static void give_token(gander_scheduler *s, Job *job, const float *logits, size_t ahead)
{
    const gander_piece *piece = &job->reply.piece;
    if (!job_check(job, continuation_choose(&job->reply, job->state, ahead, logits, &job->error)) ||
        !job_check(job, id_list_append(&job->tokens, piece->token, &job->error)))
        return;
    job->usage.reply_tokens++;
    s->totals.reply_tokens++;
    job_tell(job, GANDER_EVENT_TOKEN, piece);
    if (piece->finish)
        job_enter(job, job->request.keep_state ? PHASE_CLOSING : PHASE_DONE);
}

void begin_replying(gander_scheduler *s, Job *job)
{
    job_enter(job, job->request.prompt_only ? PHASE_DONE : PHASE_REPLYING);
    if (job->phase == PHASE_REPLYING && !atomic_load(&job->cancelled) &&
        job_check(job,
                  continuation_init(&job->reply, s->model, job->request.generate, &job->error)))
        give_token(s, job, NULL, 0);
}

/* How many of the draft's tokens are likely to save more time than checking them takes. The more
 * replies share a step, the less a token is worth. */
static size_t worthwhile(const gander_model *model, const Guess *draft, size_t most,
                         size_t n_replying)
{
    float cost = model->network.has_experts ? ROUTED_TOKEN_COST : TOKEN_COST;
    float token_worth = 1 / (float)n_replying + cost, gain = 0;
    size_t count = 0;
    for (; count < min_size(draft->count, most); count++) {
        if (draft->chances[count] * token_worth < CAUTION * cost)
            break;
        gain += draft->chances[count] * token_worth - cost;
    }
    return model->info.state_bytes && gain < 2 * MARK_COST ? 0 : count;
}

/* A draft stops short of the reply's end, and of a context shift, which cannot be rewound. */
static size_t longest_draft(const gander_scheduler *s, const Job *job)
{
    size_t most = min_size(state_room(job->state), LOGIT_ROWS - s->n_logit_rows);
    size_t max_tokens = job->reply.options.max_tokens;
    most = max_tokens ? min_size(most, max_tokens - job->reply.n_generated) : most;
    return most ? most - 1 : 0;
}

/* A recurrent state is marked for a draft, and while text is held back: if that turns out to be a
 * stop string, the cache can then serve the reply without it. Returns whether a draft may run. */
static bool mark_if_needed(Job *job, size_t n_drafted)
{
    gander_state *state = job->state;
    bool holds_text = job->uses_cache && job->reply.stops.n_held > 0;
    float *journal;
    if (state->model->info.state_bytes == 0 ||
        (holds_text && mark_journal(state, &journal) > n_drafted))
        return true;
    state->mark.is_set = false;
    return (n_drafted || holds_text) && gander_state_mark(state, MARK_REACH, NULL) == GANDER_OK;
}

void plan_replying(gander_scheduler *s, Job *job, size_t n_replying, bool may_draft)
{
    Guess draft = {0};
    if (job->phase == PHASE_CLOSING && state_room(job->state) == 0 && !s->model->context_shift) {
        job_enter(job, PHASE_DONE); /* The last token does not fit. */
        return;
    }
    if (job->phase == PHASE_REPLYING) {
        if (may_draft)
            draft = drafter_guess(&job->drafter, job->tokens.ids, job->tokens.count);
        draft.count = worthwhile(s->model, &draft, longest_draft(s, job), n_replying);
        draft.count = mark_if_needed(job, draft.count) ? draft.count : 0;
    }
    Share *share = &s->shares[s->n_inputs];
    share->tokens[0] = job->tokens.ids[job->tokens.count - 1];
    memcpy(share->tokens + 1, draft.tokens, draft.count * sizeof *draft.tokens);
    add_share(
        s, job,
        (gander_input){.tokens = share->tokens,
                       .n_tokens = 1 + draft.count,
                       .all_logits = draft.count ? take_logit_rows(s, 1 + draft.count) : NULL});
    if (job->phase == PHASE_REPLYING && !draft.count)
        s->draws[s->n_inputs - 1] = continuation_draw(&job->reply);
}

void take_replying(gander_scheduler *s, Job *job, const gander_input *input)
{
    if (job->phase == PHASE_CLOSING) {
        job_enter(job, PHASE_DONE);
        return;
    }
    size_t n_drafted = input->n_tokens - 1, right = 0;
    job->usage.drafted_tokens += n_drafted;
    s->totals.drafted_tokens += n_drafted;
    size_t width = s->model->info.vocabulary;
    for (;; right++, job->usage.accepted_tokens++, s->totals.accepted_tokens++) {
        give_token(s, job, n_drafted ? input->all_logits + right * width : NULL, n_drafted - right);
        if (right == n_drafted || job->phase != PHASE_REPLYING || atomic_load(&job->cancelled) ||
            job->reply.piece.token != input->tokens[1 + right])
            break;
    }
    if (job->state->invalid) /* Rewinding would make it valid. */
        return;
    size_t position = job->state->position - (n_drafted - right);
    job_check(job, gander_state_rewind(job->state, position, &job->error));
}
