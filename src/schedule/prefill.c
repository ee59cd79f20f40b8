#include "schedule/prefill.h"

#include "generate/sampler.h"
#include "schedule/decode.h"

#include <math.h>

enum {
    WORTH_SHARING = 16, /* A shorter prefix is computed again rather than waited for. */
    GRID_TOKENS = 1024, /* A long prompt gets snapshots at multiples of this. */
    MOST_GRID_POINTS = 16,
};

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
static bool waits_for_another(Running *running, const Request *r)
{
    size_t length = r->usage.prompt_tokens;
    for (size_t i = 0; i < running->count; i++) {
        Request *other = running->requests[i];
        if (other->phase != PHASE_PREFILL || !other->uses_cache ||
            !salts_equal(other->salt, r->salt))
            continue;
        size_t shared = common_prefix(r->tokens.ids, other->tokens.ids,
                                      min_size(length, other->usage.prompt_tokens));
        if (shared < length && shared < other->usage.reused_tokens + WORTH_SHARING)
            continue;
        if (shared > other->n_fed) {
            unsigned logits = shared == length ? SNAPSHOT_WITH_LOGITS : 0;
            add_snapshot_point(other, shared, SNAPSHOT_KEEP | SNAPSHOT_BRANCH | logits);
            return true;
        }
        size_t known;
        tree_match(&running->cache.tree, r->salt, r->tokens.ids, length, &known);
        if (known < shared) /* The other is past the shared part, but the cache has not seen it. */
            cache_keep(running_fit_cache(running), r->salt, other->state, false, false);
    }
    return false;
}

/* For `match_text`: takes the cache's tokens for the start of the prompt, and moves the branches to
 * where their text now lies. */
static void respell(Running *running, Request *r)
{
    IdList other = {0};
    size_t replaced, length = r->tokens.count, context = running->model->info.context;
    if (cache_respell(&running->cache, r->salt, r->tokens.ids, length, &other, &replaced, NULL) ||
        !other.count || (context && other.count > context)) {
        free(other.ids);
        return;
    }
    size_t *branches = (size_t *)r->given.branches;
    for (size_t i = 0; i < r->given.n_branches; i++)
        if (branches[i] >= replaced)
            branches[i] = branches[i] + other.count - length;
        else if (common_prefix(other.ids, r->tokens.ids, min_size(branches[i], other.count)) <
                 branches[i])
            branches[i] = 0;
    free(r->tokens.ids);
    r->tokens = other;
    r->usage.prompt_tokens = other.count;
}

static bool needs_last_logits(const Request *r)
{
    return !r->given.prompt_only || r->given.keep_state || r->given.state;
}

static bool needs_all_logits(const Request *r)
{
    return r->given.prompt_logprobs || r->given.logits || r->given.logprobs;
}

static void look_up(Running *running, Request *r)
{
    gander_usage *usage = &r->usage;
    if (needs_all_logits(r)) {
        tree_match(&running->cache.tree, r->salt, r->tokens.ids, usage->prompt_tokens,
                   &usage->matched_tokens);
        usage->gap = GANDER_GAP_LOGPROBS;
        return;
    }
    if (running->options->match_text && running->model->tokenizer && !r->given.keep_state)
        respell(running, r);
    size_t kept = state_kept(&(gander_state){running->model, .keep = r->given.context_keep});
    Query query = {r->salt, r->tokens.ids, usage->prompt_tokens, kept, needs_last_logits(r)};
    Hit hit = cache_lookup(running_fit_cache(running), &query);
    r->state = hit.state;
    usage->matched_tokens = hit.matched;
    usage->reused_tokens = hit.state ? hit.state->position : 0;
    usage->gap = hit.gap;
}

static gander_status start_from_origin(const gander_state *origin, Request *r)
{
    gander_usage *usage = &r->usage;
    if (!origin || (r->state && r->state->position >= origin->position) ||
        origin->position > usage->prompt_tokens ||
        common_prefix(origin->tokens, r->tokens.ids, origin->position) < origin->position)
        return GANDER_OK;
    if ((origin->position == usage->prompt_tokens && needs_last_logits(r) && !origin->has_logits) ||
        (origin->position && needs_all_logits(r))) {
        /* It must start from an empty state, and later prompts must not take its snapshots for
         * continuations of the origin. */
        r->uses_cache = false;
        return GANDER_OK;
    }
    gander_state_free(r->state);
    usage->reused_tokens = origin->position;
    usage->matched_tokens = max_size(usage->matched_tokens, origin->position);
    return gander_state_fork(origin, &r->state, &r->error);
}

/* A KV cache can be cut at any token until it shifts. So snapshots within the prompt are needed
 * only for recurrent state, or for a prompt that overflows the context. */
static void plan_snapshot_points(Running *running, Request *r)
{
    const gander_request *given = &r->given;
    size_t reused = r->usage.reused_tokens, matched = r->usage.matched_tokens;
    size_t length = r->usage.prompt_tokens;
    if (running->model->info.state_bytes == 0 && length <= running->model->info.context)
        return;
    size_t spacing = round_up(divide_up(length, MOST_GRID_POINTS), GRID_TOKENS);
    for (size_t at = (length - 1) / spacing * spacing; at > reused; at -= spacing)
        if (at - reused >= spacing / 2 && length - at >= spacing / 2)
            add_snapshot_point(r, at, SNAPSHOT_KEEP);
    for (size_t i = given->n_branches; i-- > 0;)
        if (given->branches[i] > reused && given->branches[i] <= length)
            add_snapshot_point(r, given->branches[i], SNAPSHOT_KEEP | SNAPSHOT_BRANCH);
        else if (given->branches[i] <= length)
            cache_touch(&running->cache, r->salt, r->tokens.ids, given->branches[i]);
    if (!given->when_idle && matched > reused && !needs_all_logits(r)) {
        /* Two prompts may agree a little further, by chance, than a third will. With a mark, the
         * snapshot also serves a prompt that diverges a few tokens earlier. */
        add_snapshot_point(r, matched - min_size(MARK_REACH, matched - reused), SNAPSHOT_SET_MARK);
        add_snapshot_point(r, matched, SNAPSHOT_KEEP | SNAPSHOT_BRANCH | SNAPSHOT_WITH_MARK);
    }
}

/* `logits` are those before the token, or NULL. Returns whether the request goes on. */
static bool score_token(Request *r, size_t index, const float *logits)
{
    gander_piece piece = {r->tokens.ids[index], NAN, ""};
    size_t n_logits = r->state->model->info.vocabulary;
    if (r->given.logprobs)
        r->given.logprobs[index] = logits ? gander_logprob(logits, n_logits, piece.token) : NAN;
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
        cache_keep(running_fit_cache(running), r->salt, r->state,
                   (flags & SNAPSHOT_BRANCH) || r->given.when_idle, flags & SNAPSHOT_WITH_MARK);
    if (flags & SNAPSHOT_WITH_MARK)
        gander_state_unmark(r->state);
    if (flags & SNAPSHOT_SET_MARK)
        gander_state_mark(r->state, MARK_REACH, NULL);
}

/* Gives a request that brought no state the best one to start from. Returns whether it goes on. */
static bool find_start(Running *running, Request *r)
{
    if (r->uses_cache) {
        running->cache.clock += !r->given.when_idle;
        look_up(running, r);
    }
    if (!request_check(r, start_from_origin(running->options->origin, r)))
        return false;
    if (r->uses_cache)
        plan_snapshot_points(running, r);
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

void prefill_begin(Running *running, Request *r)
{
    if (r->uses_cache && !needs_all_logits(r) && waits_for_another(running, r))
        return;
    request_enter(r, PHASE_PREFILL);
    r->usage.gap = GANDER_GAP_UNCACHED;
    if (!r->state && !find_start(running, r))
        return;
    if (r->given.context_keep)
        gander_state_keep(r->state, r->given.context_keep);
    r->position = r->state->position;
    r->usage.dropped_tokens = r->state->dropped;
    if (!r->given.when_idle) {
        r->totals->prompt_tokens += r->usage.prompt_tokens;
        r->totals->reused_tokens += r->usage.reused_tokens;
    }
    if ((r->given.prompt_logprobs || r->given.logprobs) && r->usage.prompt_tokens &&
        !(request_check(r, state_fetch_logits(r->state, &r->error)) &&
          score_token(r, 0, gander_state_logits(r->state))))
        return;
    reach_position(running, r);
}

size_t prefill_tokens_ahead(const Request *r)
{
    size_t count = r->n_snapshot_points;
    return (count ? r->snapshot_points[count - 1].position : r->usage.prompt_tokens) - r->n_fed;
}

size_t prefill_plan(StepInputs *inputs, Request *r, size_t most)
{
    bool borrows_rows = needs_all_logits(r) && !r->given.logits;
    size_t count = min_size(prefill_tokens_ahead(r), most);
    count = borrows_rows ? min_size(count, free_logit_rows(inputs)) : count;
    /* On a GPU each step must be a single batch, and a context shift would begin another. */
    if (r->state->model->device.has_own_memory)
        count = min_size(count, max_size(state_room(r->state), 1));
    if (count == 0)
        return 0;
    size_t end = r->n_fed + count;
    gander_input input = {.tokens = r->tokens.ids + r->n_fed, .n_tokens = count};
    input.all_logits = borrows_rows      ? take_logit_rows(inputs, count)
                       : r->given.logits ? r->given.logits + r->n_fed * inputs->vocabulary
                                         : NULL;
    input.skip_logits = !(end == r->usage.prompt_tokens && needs_last_logits(r)) &&
                        !(snapshot_flags_at(r, end) & SNAPSHOT_WITH_LOGITS);
    add_input(inputs, r, input, NULL);
    return count;
}

void prefill_finish(Running *running, Request *r, const gander_input *input)
{
    size_t first = r->n_fed - input->n_tokens + 1, width = running->model->info.vocabulary;
    for (size_t i = 0; input->all_logits && i < input->n_tokens; i++)
        if (first + i < r->usage.prompt_tokens &&
            !score_token(r, first + i, input->all_logits + i * width))
            return;
    r->totals->idle_tokens += r->given.when_idle ? input->n_tokens : 0;
    reach_position(running, r);
}
