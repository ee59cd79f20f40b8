#include "schedule/decode.h"

/* What one more token adds to the time of a step, as a share of the time to read the weights. With
 * routed experts it adds more, because it needs weights of its own. */
static const float TOKEN_COST = 0.2f, ROUTED_TOKEN_COST = 0.5f;
/* What a mark and a rewind add, on a recurrent model. */
static const float MARK_COST = 0.25f;
/* A draft must promise this many times its cost, since its chances are only estimates. */
static const float CAUTION = 2.5f;

/* A token is usually drawn as soon as its logits exist, and fed by the next step. But a caller who
 * watches the state or the hooks between steps must find there every token that was reported. Such
 * a request draws each token at the start of the step that feeds it, and has no drafts. */
static bool draws_before_step(const Request *r)
{
    return r->given.state || r->given.lockstep;
}

/* Draws a token from `logits`, which follow all but the state's last `ahead` tokens. */
static void draw_token(Request *r, const float *logits, size_t ahead)
{
    const gander_piece *piece = &r->reply.piece;
    if (!request_check(r, continuation_choose(&r->reply, r->state, ahead, logits, &r->error)) ||
        !request_check(r, id_list_append(&r->tokens, piece->token, &r->error)))
        return;
    r->usage.reply_tokens++;
    r->totals->reply_tokens++;
    request_notify(r, GANDER_EVENT_TOKEN, piece);
    if (piece->finish)
        request_enter(r, r->given.keep_state || r->given.state ? PHASE_LAST_TOKEN : PHASE_DONE);
}

void decode_begin(Request *r)
{
    request_enter(r, r->given.prompt_only ? PHASE_DONE : PHASE_DECODE);
    if (r->phase != PHASE_DECODE || atomic_load(&r->cancelled))
        return;
    if (request_check(
            r, continuation_init(&r->reply, r->state->model, r->given.generate, &r->error)) &&
        !draws_before_step(r))
        draw_token(r, NULL, 0);
}

/* How many of the draft's tokens are likely to save more time than checking them takes. The more
 * replies share a step, the less a token is worth. */
static size_t worthwhile(const gander_model *model, const DraftTokens *draft, size_t most,
                         size_t n_decoding)
{
    float cost = model->network.has_experts ? ROUTED_TOKEN_COST : TOKEN_COST;
    float token_worth = 1 / (float)n_decoding + cost, gain = 0;
    size_t count = 0;
    for (; count < min_size(draft->count, most); count++) {
        if (draft->chances[count] * token_worth < CAUTION * cost)
            break;
        gain += draft->chances[count] * token_worth - cost;
    }
    return model->info.state_bytes && gain < 2 * MARK_COST ? 0 : count;
}

/* A draft stops short of the reply's end, and of a context shift, which cannot be rewound. */
static size_t longest_draft(const StepInputs *inputs, const Request *r)
{
    size_t most = min_size(state_room(r->state), free_logit_rows(inputs));
    size_t max_tokens = r->reply.options.max_tokens;
    most = max_tokens ? min_size(most, max_tokens - r->reply.n_generated) : most;
    return most ? most - 1 : 0;
}

/* A recurrent state needs a mark so that a wrong draft can be rewound. It also needs one while text
 * is held back: if that text becomes a stop string, the cache can then serve the reply without it.
 * Returns whether a draft may run. */
static bool mark_if_needed(Request *r, size_t n_drafted)
{
    gander_state *state = r->state;
    bool holds_text = r->uses_cache && r->reply.stops.n_held > 0;
    float *journal;
    if (state->model->info.state_bytes == 0 ||
        (holds_text && mark_journal(state, &journal) > n_drafted))
        return true;
    state->mark.is_set = false;
    return (n_drafted || holds_text) && gander_state_mark(state, MARK_REACH, NULL) == GANDER_OK;
}

/* The caller may have done anything to a state of its own since the last step. */
static gander_status check_state(Request *r)
{
    if (r->state->position < r->position)
        return FAIL(&r->error, GANDER_ERROR_STATE,
                    "the state of a reply went back from token %zu to %zu; start a new reply there",
                    r->position, r->state->position);
    return continuation_check_state(&r->reply, r->state, &r->error);
}

void decode_plan(StepInputs *inputs, Request *r, size_t n_decoding, bool may_draft)
{
    const gander_model *model = r->state->model;
    if (r->n_fed == r->tokens.count && request_check(r, check_state(r)))
        draw_token(r, NULL, 0);
    if (r->phase == PHASE_LAST_TOKEN && state_room(r->state) == 0 && !model->context_shift)
        request_enter(r, PHASE_DONE); /* The last token does not fit. */
    if (r->phase == PHASE_DONE)
        return;
    DraftTokens draft = {0};
    if (r->phase == PHASE_DECODE && !draws_before_step(r)) {
        if (may_draft)
            draft = drafter_propose(&r->drafter, r->tokens.ids, r->tokens.count);
        draft.count = worthwhile(model, &draft, longest_draft(inputs, r), n_decoding);
        draft.count = mark_if_needed(r, draft.count) ? draft.count : 0;
    }
    r->decode_input[0] = r->tokens.ids[r->tokens.count - 1];
    memcpy(r->decode_input + 1, draft.tokens, draft.count * sizeof *draft.tokens);
    gander_input input = {.tokens = r->decode_input, .n_tokens = 1 + draft.count};
    input.all_logits = draft.count ? take_logit_rows(inputs, input.n_tokens) : NULL;
    add_input(inputs, r, input,
              r->phase == PHASE_DECODE && !draft.count ? continuation_draw(&r->reply) : NULL);
}

void decode_finish(Request *r, const gander_input *input)
{
    if (r->phase == PHASE_LAST_TOKEN)
        request_enter(r, PHASE_DONE);
    if (r->phase == PHASE_DONE || draws_before_step(r))
        return;
    size_t n_drafted = input->n_tokens - 1, n_accepted = 0;
    r->usage.drafted_tokens += n_drafted;
    r->totals->drafted_tokens += n_drafted;
    size_t width = r->state->model->info.vocabulary;
    for (;; n_accepted++, r->usage.accepted_tokens++, r->totals->accepted_tokens++) {
        draw_token(r, n_drafted ? input->all_logits + n_accepted * width : NULL,
                   n_drafted - n_accepted);
        if (n_accepted == n_drafted || r->phase != PHASE_DECODE || atomic_load(&r->cancelled) ||
            r->reply.piece.token != input->tokens[1 + n_accepted])
            break;
    }
    if (r->state->invalid) /* Rewinding would make it valid again. */
        return;
    r->n_fed -= n_drafted - n_accepted;
    r->position -= n_drafted - n_accepted;
    request_check(r, gander_state_rewind(r->state, r->position, &r->error));
}
