/* One step for all running requests: each reply gets a token, and prompts get what is left. Start
 * reading at running_step(), at the end. */
#include "schedule/step.h"
#include "base/machine.h"
#include "generate/sampler.h"
#include "runtime/runner.h"
#include "runtime/source.h"
#include "schedule/images.h"

#include <math.h>

/* ---- The inputs of the next step ----
 *
 * Prefill and decode each add theirs. */

static size_t free_logit_rows(const StepInputs *inputs)
{
    return inputs->most_logit_rows - inputs->n_logit_rows;
}

static float *take_logit_rows(StepInputs *inputs, size_t count)
{
    inputs->n_logit_rows += count;
    inputs->n_touched_rows = max_size(inputs->n_touched_rows, inputs->n_logit_rows);
    return inputs->logits + (inputs->n_logit_rows - count) * inputs->vocabulary;
}

static void add_input(StepInputs *inputs, Request *r, gander_input input, DeviceSampler *sampler)
{
    input.size = sizeof input;
    input.state = r->state;
    input.sequence = r->given.sequence;
    r->has_input = true;
    inputs->n_tokens += input.n_tokens;
    inputs->requests[inputs->count] = r;
    inputs->samplers[inputs->count] = sampler;
    inputs->items[inputs->count++] = input;
}

/* ---- Decode ----
 *
 * Every token is drawn from the model's own logits, in order, just as without a draft. A draft only
 * supplies those logits early, for as long as it was right. */

/* How many tokens the scheduler's marks cover. A window goes back as far without one. */
enum { MARK_REACH = WINDOW_SLACK };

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
        !request_check(r, request_append_token(r, piece->token)))
        return;
    r->usage.reply_tokens++;
    r->totals->reply_tokens++;
    request_notify(r, GANDER_EVENT_TOKEN, piece);
    if (piece->finish)
        request_enter(r, r->given.keep_state || r->given.state ? PHASE_LAST_TOKEN : PHASE_DONE);
}

/* Starts the reply, once the state holds the whole prompt. */
static void decode_begin(Request *r)
{
    request_enter(r, r->given.prompt_only ? PHASE_DONE : PHASE_DECODE);
    if (r->phase != PHASE_DECODE || atomic_load(&r->cancelled))
        return;
    if (request_check(
            r, continuation_init(&r->reply, r->state->model, r->given.generate, &r->error)) &&
        !draws_before_step(r))
        draw_token(r, NULL, 0);
}

/* A draft stops short of the reply's end, and of a context shift, which cannot be rewound. */
static size_t longest_draft(const Request *r)
{
    size_t most = min_size(state_room(r->state), 1 + LONGEST_DRAFT);
    size_t max_tokens = r->reply.options.max_tokens;
    most = max_tokens ? min_size(most, max_tokens - r->reply.n_generated) : most;
    return most ? most - 1 : 0;
}

static bool holds_back_text(const Request *r)
{
    return r->uses_cache && r->state->model->info.state_bytes &&
           (r->reply.stops.n_held > 0 || r->reply.piece.finish == GANDER_FINISH_STOP);
}

/* A recurrent state needs a mark so that a wrong draft can be rewound. It also needs one while text
 * is held back: if that text becomes a stop string, the cache can then serve the reply without it.
 * Returns whether a draft may run. */
static bool mark_if_needed(Request *r, size_t n_drafted, bool is_one_batch)
{
    gander_state *state = r->state;
    const gander_model *model = state->model;
    bool holds_text = holds_back_text(r);
    float *journal;
    if (slot_bytes(model) == 0 || (holds_text && mark_journal(state, &journal) > n_drafted))
        return true;
    state->mark.is_set = false;
    if (n_drafted && !holds_text && is_one_batch && can_mark_for_draft(model))
        return state_mark_for_draft(state, MARK_REACH);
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

/* Adds the request's input, unless it ends here. */
static void decode_add_input(Running *running, Request *r)
{
    const gander_model *model = running->model;
    StepInputs *inputs = &running->inputs;
    if (r->n_fed == r->tokens.count && request_check(r, check_state(r)))
        draw_token(r, NULL, 0);
    if (r->phase == PHASE_LAST_TOKEN && state_room(r->state) == 0 && !model->context_shift)
        request_enter(r, PHASE_DONE); /* The last token does not fit. */
    if (r->phase == PHASE_DONE)
        return;
    DraftTokens *draft = &r->drafts.draft; /* It is empty unless propose_drafts() has just run. */
    if (r->phase == PHASE_DECODE && !draws_before_step(r)) {
        draft->count = min_size(draft->count, max_size(free_logit_rows(inputs), 1) - 1);
        bool is_one_batch = inputs->n_tokens + 1 + draft->count <= running->runner->chunk;
        draft->count = mark_if_needed(r, draft->count, is_one_batch) ? draft->count : 0;
    }
    r->decode_input[0] = r->tokens.ids[r->tokens.count - 1];
    memcpy(r->decode_input + 1, draft->tokens, draft->count * sizeof *draft->tokens);
    gander_input input = {.tokens = r->decode_input, .n_tokens = 1 + draft->count};
    input.all_logits = draft->count ? take_logit_rows(inputs, input.n_tokens) : NULL;
    add_input(inputs, r, input,
              r->phase == PHASE_DECODE && !draft->count ? continuation_device_sampler(&r->reply)
                                                        : NULL);
}

/* After the step, draws the next tokens, and rewinds the part of a draft that was wrong. Returns
 * the seconds that rewinding took. */
static double decode_finish(Running *running, Request *r, const gander_input *input)
{
    if (r->phase == PHASE_LAST_TOKEN)
        request_enter(r, PHASE_DONE);
    if (r->phase == PHASE_DONE || draws_before_step(r))
        return 0;
    size_t n_drafted = input->n_tokens - 1, n_accepted = 0;
    r->usage.drafted_tokens += n_drafted;
    r->totals->drafted_tokens += n_drafted;
    size_t width = r->state->model->info.vocabulary;
    for (;; n_accepted++, r->usage.accepted_tokens++, r->totals->accepted_tokens++) {
        float *logits = n_drafted ? input->all_logits + n_accepted * width : NULL;
        if (n_accepted < n_drafted)
            drafts_force(&running->drafts, logits, input->tokens[1 + n_accepted]);
        draw_token(r, logits, n_drafted - n_accepted);
        if (n_accepted == n_drafted || r->phase != PHASE_DECODE || atomic_load(&r->cancelled) ||
            r->reply.piece.token != input->tokens[1 + n_accepted])
            break;
    }
    drafts_note_outcome(&running->drafts, &r->drafts, n_accepted, r->reply.piece.token);
    if (r->state->invalid) { /* Rewinding would make it valid again. */
        state_abandon_draft(r->state);
        return 0;
    }
    r->n_fed -= n_drafted - n_accepted;
    r->position -= n_drafted - n_accepted;
    if (holds_back_text(r))
        state_keep_draft_mark(r->state);
    double start = seconds_now();
    request_check(
        r, rewind_draft(&running->replayer, running->runner, r->state, r->position, &r->error));
    return seconds_now() - start;
}

/* ---- Prefill ----
 *
 * A prompt starts from the longest prefix that the cache has, and ends a step at each point where
 * the cache should get a snapshot. */

enum {
    WORTH_SHARING = 16, /* A shorter prefix is computed again rather than waited for. */
    GRID_TOKENS = 1024, /* A long prompt gets snapshots at multiples of this. */
    MOST_GRID_POINTS = 16,
    MOST_COMPARED = 32,
};

/* The latest requests whose prefill a new one might share. Comparing each with all of the others
 * would take quadratic time, and prompts that share much tend to come together. */
typedef struct Prefills {
    Request *ring[MOST_COMPARED];
    size_t n_added;
} Prefills;

static void note_prefill(Prefills *prefills, Request *r)
{
    if (r->phase == PHASE_PREFILL && r->uses_cache && r->state && !request_is_recomputing(r))
        prefills->ring[prefills->n_added++ % MOST_COMPARED] = r;
}

static void keep_snapshot(Running *running, Request *r, bool is_branch, bool with_mark)
{
    running_recount(running, r);
    cache_keep(running_fit_cache(running), r->salt, r->state, is_branch, with_mark);
    running_recount(running, r); /* The cache now counts its pages. */
}

/* Without memory for it, the point is left out, which costs only a later hit in the cache. */
static void add_snapshot_point(Request *r, size_t position, unsigned flags)
{
    size_t at = r->n_snapshot_points;
    while (at > 0 && r->snapshot_points[at - 1].position < position)
        at--;
    if (at > 0 && r->snapshot_points[at - 1].position == position) {
        r->snapshot_points[at - 1].flags |= flags;
    } else if (RESERVE(r->snapshot_points, r->snapshot_point_capacity, r->n_snapshot_points + 1)) {
        SnapshotPoint *point = r->snapshot_points + at;
        memmove(point + 1, point, (r->n_snapshot_points++ - at) * sizeof *point);
        *point = (SnapshotPoint){position, flags};
    }
}

/* The flags of the next snapshot point, if it is at `position`. */
static unsigned snapshot_flags_at(const Request *r, size_t position)
{
    size_t count = r->n_snapshot_points;
    bool is_next = count && r->snapshot_points[count - 1].position == position;
    return is_next ? r->snapshot_points[count - 1].flags : 0;
}

/* If another request is about to compute a prefix of this one, it gets a snapshot point there. */
static bool waits_for_another(Running *running, const Prefills *prefills, const Request *r)
{
    size_t length = r->usage.prompt_tokens;
    for (size_t i = 0; i < min_size(prefills->n_added, MOST_COMPARED); i++) {
        Request *other = prefills->ring[i];
        if (!salts_equal(other->salt, r->salt))
            continue;
        size_t shared = common_prefix(request_keys(r), request_keys(other),
                                      min_size(length, other->usage.prompt_tokens));
        if (shared < length &&
            (has_encoder(running->model) || shared < other->usage.reused_tokens + WORTH_SHARING))
            continue;
        if (shared > other->n_fed) {
            unsigned logits = shared == length ? SNAPSHOT_WITH_LOGITS : 0;
            add_snapshot_point(other, shared, SNAPSHOT_KEEP | SNAPSHOT_BRANCH | logits);
            return true;
        }
        size_t known;
        tree_match(&running->cache.tree, r->salt, request_keys(r), length, &known);
        if (known < shared) /* The other is past the shared part, but the cache has not seen it. */
            keep_snapshot(running, other, false, false);
    }
    return false;
}

/* For `match_text`: takes the cache's tokens for the start of the prompt, and moves the branches to
 * where their text now lies. Returns whether the request goes on. */
static bool match_text(Running *running, Request *r)
{
    IdList other = {0};
    size_t replaced, length = r->tokens.count, context = running->model->info.context;
    if (cache_match_text(&running->cache, r->salt, request_keys(r), length, &other, &replaced,
                         NULL) ||
        !other.count || (context && other.count > context)) {
        free(other.ids);
        return true;
    }
    size_t *branches = (size_t *)r->given.branches;
    for (size_t i = 0; i < r->given.n_branches; i++)
        if (branches[i] >= replaced)
            branches[i] = branches[i] + other.count - length;
        else if (common_prefix(other.ids, request_keys(r), min_size(branches[i], other.count)) <
                 branches[i])
            branches[i] = 0;
    for (size_t i = 0; i < other.count; i++) /* These are keys. */
        other.ids[i] = other.ids[i] < 0 ? running->model->info.image_token : other.ids[i];
    return request_check(r, request_set_prompt(r, running->model, other, &r->error));
}

static bool needs_last_logits(const Request *r)
{
    return !r->given.prompt_only || r->given.keep_state || r->given.state;
}

static bool needs_all_logits(const Request *r)
{
    return r->given.prompt_logprobs || r->given.logits || r->given.logprobs;
}

/* Gives the request the cache's best state for its first `n_tokens`, if there is one. */
static Hit take_cached(Running *running, Request *r, size_t n_tokens, bool needs_logits)
{
    size_t kept = state_kept(&(gander_state){running->model, .keep = r->given.context_keep});
    Query query = {r->salt, request_keys(r), n_tokens, kept, needs_logits, &r->sequence};
    Hit hit = cache_lookup(running_fit_cache(running), &query, &r->lookup);
    r->state = hit.state;
    return hit;
}

/* Returns false while a file is being read for the request, or if it has ended. */
static bool look_up(Running *running, Request *r)
{
    gander_usage *usage = &r->usage;
    bool is_first = !r->lookup.awaited_read;
    running->cache.clock += is_first && !r->given.when_idle;
    if (needs_all_logits(r)) {
        tree_match(&running->cache.tree, r->salt, request_keys(r), usage->prompt_tokens,
                   &usage->matched_tokens);
        usage->gap = GANDER_GAP_LOGPROBS;
        return true;
    }
    if (is_first && running->options->match_text && running->model->tokenizer &&
        !r->given.keep_state && !r->given.source_length && !match_text(running, r))
        return false;
    Hit hit = take_cached(running, r, usage->prompt_tokens, needs_last_logits(r));
    usage->matched_tokens = hit.matched;
    usage->reused_tokens = hit.state ? hit.state->position : 0;
    usage->gap = hit.gap;
    return !r->lookup.awaited_read;
}

static gander_status start_from_origin(const gander_state *origin, Request *r)
{
    gander_usage *usage = &r->usage;
    r->follows_origin =
        origin && origin->position <= usage->prompt_tokens &&
        common_prefix(origin->tokens, r->tokens.ids, origin->position) == origin->position &&
        same_images_before(&origin->images, &r->sequence, origin->position);
    if (!origin || !r->follows_origin || (r->state && r->state->position >= origin->position))
        return GANDER_OK;
    if ((origin->position == usage->prompt_tokens && needs_last_logits(r) && !origin->has_logits) ||
        (origin->position && needs_all_logits(r))) {
        /* It must start from an empty state, and later prompts must not take its snapshots for
         * continuations of the origin. */
        r->uses_cache = r->follows_origin = false;
        return GANDER_OK;
    }
    gander_state_free(r->state);
    usage->reused_tokens = origin->position;
    usage->matched_tokens = max_size(usage->matched_tokens, origin->position);
    return gander_state_fork(origin, &r->state, &r->error);
}

/* A KV cache can be cut at any token until it shifts. So snapshots within the prompt are needed
 * only for recurrent state, for a window that the prompt passes, or for a prompt that overflows the
 * context. */
static void plan_snapshot_points(Running *running, Request *r)
{
    const gander_request *given = &r->given;
    size_t reused = r->usage.reused_tokens, matched = r->usage.matched_tokens;
    size_t length = r->usage.prompt_tokens;
    if (given->source_length)
        return;
    if (can_truncate(running->model, length) && length <= running->model->info.context)
        return;
    size_t spacing = round_up(divide_up(length, MOST_GRID_POINTS), GRID_TOKENS);
    for (size_t at = (length - 1) / spacing * spacing; at > reused; at -= spacing)
        if (at - reused >= spacing / 2 && length - at >= spacing / 2)
            add_snapshot_point(r, at, SNAPSHOT_KEEP);
    for (size_t i = given->n_branches; i-- > 0;)
        if (given->branches[i] > reused && given->branches[i] <= length)
            add_snapshot_point(r, given->branches[i], SNAPSHOT_KEEP | SNAPSHOT_BRANCH);
        else if (given->branches[i] <= length)
            cache_touch(&running->cache, r->salt, request_keys(r), given->branches[i]);
    if (!given->when_idle && matched > reused && !needs_all_logits(r)) {
        /* Two prompts may agree a little further, by chance, than a third will. With a mark, the
         * snapshot also serves a prompt that diverges a few tokens earlier. */
        add_snapshot_point(r, matched - min_size(MARK_REACH, matched - reused), SNAPSHOT_SET_MARK);
        add_snapshot_point(r, matched, SNAPSHOT_KEEP | SNAPSHOT_BRANCH | SNAPSHOT_WITH_MARK);
    }
}

/* Where the results for one of the prompt's tokens go. Those of a source begin with its last. */
static size_t decoder_row(const Request *r, size_t index)
{
    return index - only_encoded(r->given.source_length);
}

/* `logits` are those before the token, or NULL. Returns whether the request goes on. */
static bool score_token(Request *r, size_t index, const float *logits)
{
    gander_piece piece = {r->tokens.ids[index], NAN, ""};
    size_t n_logits = r->state->model->info.vocabulary;
    if (r->given.logprobs)
        r->given.logprobs[decoder_row(r, index)] =
            logits ? gander_logprob(logits, n_logits, piece.token) : NAN;
    if (!r->given.prompt_logprobs)
        return true;
    if (logits && !request_check(r, check_logits(logits, n_logits, &r->error)))
        return false;
    gander_candidate top[GANDER_MAX_TOP];
    if (logits)
        score_piece(&piece, logits, n_logits, top, r->given.generate->top_logprobs);
    request_notify(r, GANDER_EVENT_PROMPT_TOKEN, &piece);
    return true;
}

/* Does what is due at the position that the prefill has reached. */
static void reach_position(Running *running, Request *r)
{
    unsigned flags = snapshot_flags_at(r, r->n_fed);
    r->n_snapshot_points -= flags != 0;
    r->usage.read_tokens = r->n_fed;
    request_notify(r, GANDER_EVENT_PROGRESS, NULL);
    if (r->n_fed == r->usage.prompt_tokens) {
        /* A request without a reply ends now, and the cache then takes its state with no copy. */
        flags |= r->given.prompt_only ? 0 : SNAPSHOT_KEEP;
        decode_begin(r); /* Before the snapshot, so that the first token does not wait for it. */
    }
    if (r->uses_cache && (flags & SNAPSHOT_KEEP))
        keep_snapshot(running, r, (flags & SNAPSHOT_BRANCH) || r->given.when_idle,
                      flags & SNAPSHOT_WITH_MARK);
    if (flags & SNAPSHOT_WITH_MARK)
        gander_state_unmark(r->state);
    if (flags & SNAPSHOT_SET_MARK)
        gander_state_mark(r->state, MARK_REACH, NULL);
}

/* Gives a request that brought no state the best one to start from. Returns whether it goes on. */
static bool find_start(Running *running, Request *r)
{
    if (!request_check(r, start_from_origin(running->options->origin, r)))
        return false;
    if (r->uses_cache)
        plan_snapshot_points(running, r);
    /* An idle request is too late if a real one has since computed all of its prompt. */
    bool is_stale = r->overtaken && r->usage.matched_tokens == r->usage.prompt_tokens;
    if (r->given.when_idle && (is_stale || !r->uses_cache)) {
        request_drop_state(r);
        request_enter(r, PHASE_DONE);
        return false;
    }
    if (!r->state && !request_check(r, gander_state_create(running->model, &r->state, &r->error)))
        return false;
    gander_state_keep(r->state, r->given.context_keep);
    r->n_fed = r->state->position;
    return true;
}

/* A request that brought a state to start from keeps a copy, so that it can be preempted. That
 * gains nothing without a KV cache, and on a GPU the copy would keep pages from moving to the host.
 */
static void keep_start(Request *r)
{
    const gander_model *model = r->state->model;
    if (r->given.start && model->page_bytes && !model->device.has_own_memory)
        gander_state_fork(r->state, &r->start, NULL);
}

static size_t shifted_out(const gander_state *state)
{
    return source_length(state) ? 0 : state->dropped;
}

/* The request stays waiting if another one is about to compute a prefix that the two share, or
 * while the cache reads a file for it. */
static void prefill_begin(Running *running, const Prefills *prefills, Request *r)
{
    r->usage.gap = GANDER_GAP_UNCACHED;
    if (r->uses_cache &&
        (cache_is_reading_for(&running->cache, &r->lookup) ||
         (!needs_all_logits(r) && waits_for_another(running, prefills, r)) || !look_up(running, r)))
        return;
    request_enter(r, PHASE_PREFILL);
    if (!r->given.state && !r->given.start && !find_start(running, r))
        return;
    if (r->given.context_keep)
        gander_state_keep(r->state, r->given.context_keep);
    keep_start(r);
    running_recount(running, r);
    r->position = r->state->position;
    r->usage.dropped_tokens = shifted_out(r->state);
    if (!r->given.when_idle) {
        r->totals->prompt_tokens += r->usage.prompt_tokens;
        r->totals->reused_tokens += r->usage.reused_tokens;
    }
    if ((r->given.prompt_logprobs || r->given.logprobs) && r->usage.prompt_tokens &&
        !(request_check(r, state_fetch_logits(r->state, &r->error)) &&
          score_token(r, only_encoded(r->given.source_length), gander_state_logits(r->state))))
        return;
    reach_position(running, r);
}

/* Gives a preempted request the best state from which to recompute the one that it gave up. */
static void recompute_begin(Running *running, Request *r)
{
    if (r->uses_cache && r->n_to_recompute && !cache_is_reading_for(&running->cache, &r->lookup))
        take_cached(running, r, r->n_to_recompute, r->given.keep_state);
    if (r->uses_cache && r->lookup.awaited_read)
        return;
    const gander_state *first = r->follows_origin ? running->options->origin : r->start;
    if (first && r->state && r->state->position < first->position)
        request_drop_state(r);
    if (!r->state &&
        !request_check(r, first ? gander_state_fork(first, &r->state, &r->error)
                                : gander_state_create(running->model, &r->state, &r->error)))
        return;
    if (!r->start) /* The tokens of a start are not among the request's. */
        r->n_fed = r->state->position;
    gander_state_keep(r->state, r->start ? r->start->keep : r->given.context_keep);
    r->position = r->state->position;
    running_recount(running, r);
}

/* Counts the tokens up to where a step must end: what was fed before a preemption, the next
 * snapshot point, or the end of the prompt. */
static size_t prefill_tokens_ahead(const Request *r)
{
    if (request_is_recomputing(r))
        return r->n_to_recompute - r->n_fed;
    size_t count = r->n_snapshot_points;
    return (count ? r->snapshot_points[count - 1].position : r->usage.prompt_tokens) - r->n_fed;
}

/* Adds an input of at most `most` tokens, besides a source, which cannot be divided. Returns how
 * many of `most` it takes. */
static size_t prefill_add_input(StepInputs *inputs, Request *r, size_t most)
{
    bool is_new = !request_is_recomputing(r);
    bool borrows_rows = is_new && needs_all_logits(r) && !r->given.logits;
    size_t n_source = r->n_fed ? 0 : r->given.source_length, n_hidden = only_encoded(n_source);
    size_t count = min_size(prefill_tokens_ahead(r) - n_hidden, most);
    count = borrows_rows ? min_size(count, free_logit_rows(inputs)) : count;
    /* On a GPU each step must be a single batch, and a context shift would begin another. */
    if (r->state->model->device.has_own_memory)
        count = min_size(count, max_size(state_room(r->state), 1));
    count = tokens_with_embeddings(r, count);
    if (count == 0)
        return 0;
    size_t end = r->n_fed + n_hidden + count;
    gander_input input = {
        .tokens = r->tokens.ids + r->n_fed, .n_tokens = end - r->n_fed, .source_length = n_source};
    add_input_images(r, &input);
    if (is_new) {
        size_t row = r->n_fed ? decoder_row(r, r->n_fed) : 0;
        input.all_logits = borrows_rows      ? take_logit_rows(inputs, count)
                           : r->given.logits ? r->given.logits + row * inputs->vocabulary
                                             : NULL;
        input.skip_logits = !(end == r->usage.prompt_tokens && needs_last_logits(r)) &&
                            !(snapshot_flags_at(r, end) & SNAPSHOT_WITH_LOGITS);
    } else { /* A kept state needs its logits, and no further token may fit in the context. */
        input.skip_logits = !(end == r->n_to_recompute && r->given.keep_state);
    }
    input.skip_logits &= end != n_source; /* The cache cannot go back a token to get these. */
    add_input(inputs, r, input, NULL);
    return min_size(input.n_tokens, most);
}

/* After the step, scores its tokens, takes a snapshot if one is due, and at the end of the prompt
 * starts decode. */
static void prefill_finish(Running *running, Request *r, const gander_input *input)
{
    size_t n_rows = input->n_tokens - only_encoded(input->source_length);
    size_t first = r->n_fed - n_rows + 1, width = running->model->info.vocabulary;
    for (size_t i = 0; input->all_logits && i < n_rows; i++)
        if (first + i < r->usage.prompt_tokens &&
            !score_token(r, first + i, input->all_logits + i * width))
            return;
    r->totals->idle_tokens += r->given.when_idle ? input->n_tokens : 0;
    reach_position(running, r);
}

/* ---- Steps ----
 *
 * Requests with the same hooks form a group, and each group has its own pass through the weights.
 * So a hook never sees, slows or stops the pass of another request. */

enum {
    PREFILL_BESIDE_DECODE = 128, /* Enough for an efficient GEMM, and a short delay for replies. */
    IDLE_TOKENS = 32, /* A request that arrives waits for no more idle work than these tokens. */
};

/* The running requests that are in_same_group() as `oldest`. */
typedef struct Group {
    Running *running;
    Request *oldest;
    gander_runner *runner;
    size_t n_prefilling, n_decoding;
} Group;

static size_t logit_bytes(const StepInputs *inputs)
{
    return inputs->most_logit_rows * inputs->vocabulary * sizeof *inputs->logits;
}

bool running_open(Running *running, gander_runner *runner, const gander_scheduler_options *options)
{
    StepInputs *inputs = &running->inputs;
    inputs->most_logit_rows = options->logit_rows;
    inputs->vocabulary = runner->model->info.vocabulary;
    running->options = options;
    running->runner = runner;
    running->most_running = options->max_running;
    running->drafts = (Drafts){runner->model, .is_forced = options->forced_acceptance != NULL};
    if (options->forced_acceptance)
        running->drafts.forced_acceptance = *options->forced_acceptance;
    inputs->logits = pages_alloc(logit_bytes(inputs));
    return inputs->logits && running_reserve(running, options->max_running) &&
           RESERVE(running->known.items, running->known.capacity, options->max_running + 1);
}

void running_close(Running *running)
{
    cache_close(&running->cache);
    image_cache_free(&running->image_cache);
    encoding_free(running->encoding);
    gander_runner_free(running->spare);
    drafts_free(&running->drafts);
    replayer_free(&running->replayer);
    free(running->drafting);
    pages_free(running->inputs.logits, logit_bytes(&running->inputs));
    free(running->inputs.items);
    free(running->inputs.samplers);
    free(running->inputs.requests);
    free(running->requests);
    free(running->known.items);
}

void running_release(Running *running, Request *r)
{
    drafts_end_reply(&running->drafts, &r->drafts);
    stop_encoding_for(running, r);
    gander_runner *runner = r->hooked_runner;
    r->hooked_runner = NULL;
    /* After a pass of more than a chunk, it would hold on to too much working memory. */
    if (runner && !running->spare && runner->chunk <= runner->model->info.chunk) {
        gander_hooks_clear(runner);
        running->spare = runner;
    } else {
        gander_runner_free(runner);
    }
}

static bool takes_part(const Group *g, const Request *r)
{
    return r->state && r->phase != PHASE_WAITING && r->phase != PHASE_DONE &&
           in_same_group(r, g->oldest);
}

static bool is_prefilling(const Group *g, const Request *r)
{
    return takes_part(g, r) && (r->phase == PHASE_PREFILL || request_is_recomputing(r));
}

static bool is_decoding(const Group *g, const Request *r)
{
    return takes_part(g, r) && !is_prefilling(g, r);
}

/* Hooks on requests in lockstep see all of a step's tokens at once. */
static bool takes_one_pass(const Group *g)
{
    return g->oldest->given.lockstep && request_has_hooks(g->oldest);
}

/* Gives a hooked group a runner that has the hooks for this step. */
static gander_status attach_hooks(Group *g, gander_error *err)
{
    Request *r = g->oldest;
    bool decodes = r->given.decode_hooks && !g->n_prefilling;
    if (r->hooked_runner && r->has_decode_hooks == decodes)
        return GANDER_OK;
    if (!r->hooked_runner) {
        r->hooked_runner = g->running->spare;
        g->running->spare = NULL;
    }
    if (!r->hooked_runner)
        TRY(gander_runner_create(g->running->model, &r->hooked_runner, err));
    gander_hooks_clear(r->hooked_runner);
    r->has_decode_hooks = decodes;
    const gander_hook_options *hooks = decodes ? r->given.decode_hooks : r->given.hooks;
    for (size_t i = 0; i < (decodes ? r->given.n_decode_hooks : r->given.n_hooks); i++) {
        const void *hook = (const uint8_t *)hooks + i * hooks->size;
        gander_status status = gander_hook_attach(r->hooked_runner, hook, NULL, err);
        if (status != GANDER_OK) {
            running_release(g->running, r);
            return status;
        }
    }
    return GANDER_OK;
}

/* Short prompts go first, with up to half of the tokens, so that they do not wait for a long one.
 * The rest goes to the oldest, since a prompt is of use only once it is whole. */
static void schedule_prefill(Group *g, size_t most)
{
    StepInputs *inputs = &g->running->inputs;
    Request **requests = g->running->requests;
    size_t taken = 0;
    for (size_t i = 0; i < g->running->count; i++)
        if (is_prefilling(g, requests[i]) && taken + prefill_tokens_ahead(requests[i]) <= most / 2)
            taken += prefill_add_input(inputs, requests[i], most);
    for (size_t i = 0; i < g->running->count; i++)
        if (is_prefilling(g, requests[i]) && !requests[i]->has_input)
            taken += prefill_add_input(inputs, requests[i], most - taken);
}

/* With some layers on a GPU and some on the host, marking a recurrent state copies it to the host.
 * So then it drafts only if the user has fixed a length. And with a device for prefill, a draft
 * would be sent there like a prompt. */
static bool drafts_pay(const gander_model *model)
{
    const Device *device = &model->device;
    bool marks_cross = device->has_own_memory && !device->holds_whole_slots && slot_bytes(model);
    return !device->separates_prefill && (model->draft.n_tokens || !marks_cross);
}

/* Beside a prompt, the step is bound by arithmetic, and a draft has nothing to gain. */
static bool may_draft(const Group *g)
{
    const Running *running = g->running;
    return !running->options->no_drafts && !request_has_hooks(g->oldest) &&
           !running->runner->hooks.count && !g->n_prefilling && drafts_pay(running->model);
}

static void propose_drafts(const Group *g)
{
    Running *running = g->running;
    size_t count = 0,
           rows_each = max_size(running->inputs.most_logit_rows / max_size(g->n_decoding, 1), 2);
    for (size_t i = 0; i < running->count; i++) {
        Request *r = running->requests[i];
        if (!is_decoding(g, r) || r->phase != PHASE_DECODE || draws_before_step(r))
            continue;
        r->drafts.state = r->state;
        r->drafts.tokens = &r->tokens;
        r->drafts.longest = min_size(longest_draft(r), rows_each - 1);
        running->drafting[count++] = &r->drafts;
    }
    drafts_propose(&running->drafts, running->drafting, count, g->n_decoding);
}

static void schedule_inputs(Group *g)
{
    const Running *running = g->running;
    const gander_request *given = &g->oldest->given;
    StepInputs *inputs = &g->running->inputs;
    bool decode_waits = g->n_prefilling && (given->decode_hooks || given->lockstep);
    inputs->count = inputs->n_tokens = inputs->n_logit_rows = 0;
    if (may_draft(g))
        propose_drafts(g);
    for (size_t i = 0; !decode_waits && i < running->count; i++)
        if (is_decoding(g, running->requests[i]))
            decode_add_input(g->running, running->requests[i]);
    size_t chunk = running->model->info.chunk;
    schedule_prefill(g, takes_one_pass(g)  ? SIZE_MAX
                        : given->when_idle ? min_size(chunk, IDLE_TOKENS)
                        : inputs->count    ? min_size(chunk, PREFILL_BESIDE_DECODE)
                                           : chunk);
}

/* Ends the requests of the inputs from index `first` on. */
static void fail_inputs(StepInputs *inputs, size_t first, const gander_error *err)
{
    while (inputs->count > first) {
        Request *r = inputs->requests[--inputs->count];
        state_abandon_draft(r->state);
        r->error = *err;
        request_check(r, err->status);
    }
}

/* When the system has less memory than the budget, the caches go first, then the image in the
 * tower, and then the last request. Requests in lockstep go all together. */
static void make_host_room(Group *g, size_t n_done, const gander_error *err)
{
    StepInputs *inputs = &g->running->inputs;
    if (running_drop_caches(g->running) || stop_encoding(g->running))
        return;
    Request *last = inputs->requests[inputs->count - 1];
    fail_inputs(inputs, last->given.lockstep ? n_done : inputs->count - 1, err);
    request_drop_state(last); /* Now, or the others would find no more room than before. */
}

/* Runs the inputs. On a GPU each call of the runner is a single batch, so that a lack of memory
 * leaves every state as it was, and can be answered in stages. First the cache moves to the host.
 * Next the newest request must wait there, for which this returns false. A request that is alone
 * moves out and in again instead, which packs its memory. Last, the image in the tower must start
 * again. */
static bool run_inputs(Group *g)
{
    Running *running = g->running;
    StepInputs *inputs = &g->running->inputs;
    for (size_t done = 0, n_moves = 0; done < inputs->count;) {
        size_t count = inputs_for_one_step(g->runner, inputs->items + done, inputs->count - done);
        uint64_t refusals = device_refusals(running->model);
        gander_error err;
        gander_status status =
            step_and_sample(g->runner, inputs->items + done, inputs->samplers + done, count, &err);
        if (status == GANDER_OK) {
            done += count;
        } else if (status == GANDER_ERROR_MEMORY && g->running->spare) {
            gander_runner_free(running->spare);
            running->spare = NULL;
        } else if (status == GANDER_ERROR_MEMORY && device_refusals(running->model) == refusals) {
            make_host_room(g, done, &err);
        } else if (status != GANDER_ERROR_MEMORY || n_moves == 2) {
            if (status != GANDER_ERROR_MEMORY || !stop_encoding(running))
                fail_inputs(inputs, done, &err);
        } else if (n_moves == 0 || running->count == 1 || g->oldest->given.lockstep) {
            /* The first move spares the running requests, and the second takes them too. */
            running_leave_devices(running, n_moves++ > 0);
        } else {
            while (inputs->count > done)
                state_abandon_draft(inputs->requests[--inputs->count]->state);
            return false;
        }
    }
    return true;
}

/* Returns the seconds that went into rewinding drafts. */
static double finish_inputs(Group *g)
{
    const StepInputs *inputs = &g->running->inputs;
    double seconds = 0;
    g->oldest->totals->steps += inputs->count > 0;
    for (size_t i = 0; i < inputs->count; i++) {
        Request *r = inputs->requests[i];
        bool has_recomputed = request_is_recomputing(r);
        r->n_fed += inputs->items[i].n_tokens;
        r->position = r->state->position;
        if (has_recomputed)
            continue;
        r->usage.shifts += shifted_out(r->state) > r->usage.dropped_tokens;
        r->usage.dropped_tokens = shifted_out(r->state);
        if (r->phase == PHASE_PREFILL)
            prefill_finish(g->running, r, &inputs->items[i]);
        else
            seconds += decode_finish(g->running, r, &inputs->items[i]);
    }
    return seconds;
}

static bool step_group(Group *g)
{
    for (size_t i = 0; i < g->running->count; i++) {
        Request *r = g->running->requests[i];
        r->has_stepped |= in_same_group(r, g->oldest);
        g->n_prefilling += is_prefilling(g, r);
        g->n_decoding += is_decoding(g, r);
    }
    schedule_inputs(g);
    StepInputs *inputs = &g->running->inputs;
    if (inputs->count && request_has_hooks(g->oldest)) {
        gander_error err;
        if (attach_hooks(g, &err) != GANDER_OK)
            fail_inputs(inputs, 0, &err);
        else
            g->runner = g->oldest->hooked_runner;
    }
    if (inputs->count && takes_one_pass(g) && inputs->n_tokens > g->runner->chunk)
        gander_runner_set_chunk(g->runner, inputs->n_tokens);
    running_fit_cache(g->running);
    double start = seconds_now();
    bool has_room = run_inputs(g);
    double seconds = seconds_now() - start;
    seconds += finish_inputs(g);
    if (inputs->count && may_draft(g))
        drafts_note_time(&g->running->drafts, inputs->n_tokens, seconds);
    return has_room;
}

/* Gives a state to each request that lacks one, unless it must wait for that. */
static void begin_requests(Running *running)
{
    Prefills prefills = {0};
    for (size_t i = 0; i < running->count; i++)
        note_prefill(&prefills, running->requests[i]);
    for (size_t i = 0; i < running->count; i++) {
        Request *r = running->requests[i];
        if (r->phase == PHASE_WAITING) {
            prefill_begin(running, &prefills, r);
            note_prefill(&prefills, r);
        } else if (!r->state && r->phase != PHASE_DONE) {
            recompute_begin(running, r);
        }
    }
}

bool running_step(Running *running)
{
    Request **requests = running->requests;
    for (size_t i = 0; i < running->count; i++) {
        Request *r = requests[i];
        r->has_stepped = r->has_input = false;
        /* The runner's hooks may have come after the request began. */
        r->was_hooked |= request_has_hooks(r) || running->runner->hooks.count;
        if (r->phase == PHASE_WAITING)
            r->uses_cache = !running->options->no_cache && !r->state;
        r->uses_cache &= !r->was_hooked;
        if (r->uses_cache)
            running->longest = max_size(running->longest, r->tokens.count);
    }
    begin_requests(running);
    if (!encode_images(running, running->step_seconds)) /* So the tower gets half of the time. */
        return false;
    double start = seconds_now();
    for (size_t i = 0; i < running->count; i++)
        request_apply_cancel(requests[i]);
    for (size_t i = 0; i < running->count; i++)
        if (!requests[i]->has_stepped &&
            !step_group(&(Group){running, requests[i], running->runner}))
            return false;
    running->step_seconds = seconds_now() - start;
    return true;
}
