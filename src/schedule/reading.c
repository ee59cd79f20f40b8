/* Reading a prompt: from the cache's latest state, halting wherever the cache should get one. */
#include "generate/sampler.h"
#include "schedule/scheduler.h"

#include <math.h>

enum {
    WORTH_SHARING = 16, /* Fewer tokens are computed again rather than waited for. */
    GRID_TOKENS = 1024,
    MOST_GRID_HALTS = 16,
};

/* If a running job is about to compute what `job` shares with it, has it halt there. */
static bool waits_for_another(gander_scheduler *s, const Job *job)
{
    size_t length = job->usage.prompt_tokens;
    for (size_t i = 0; i < s->n_running; i++) {
        Job *other = s->running[i];
        if (other->phase != PHASE_READING || !other->uses_cache ||
            !salts_equal(other->salt, job->salt))
            continue;
        size_t shared = common_prefix(job->tokens.ids, other->tokens.ids,
                                      min_size(length, other->usage.prompt_tokens));
        if (shared < length && shared < other->usage.reused_tokens + WORTH_SHARING)
            continue;
        if (shared > job_fed(other)) {
            job_add_halt(other, shared,
                         HALT_KEEPS | HALT_AT_BRANCH | (shared == length ? HALT_HAS_LOGITS : 0));
            return true;
        }
        size_t known;
        tree_match(&s->cache.tree, job->salt, job->tokens.ids, length, &known);
        if (known < shared) /* It has passed the branch, and the tree does not show that yet. */
            cache_keep(fit_cache(s), job->salt, other->state, false, false);
    }
    return false;
}

static void respell(gander_scheduler *s, Job *job)
{
    IdList other = {0};
    size_t replaced, length = job->tokens.count, context = s->model->info.context;
    if (cache_respell(&s->cache, job->salt, job->tokens.ids, length, &other, &replaced, NULL) ||
        !other.count || (context && other.count > context)) {
        free(other.ids);
        return;
    }
    size_t *branches = (size_t *)job->request.branches;
    for (size_t i = 0; i < job->request.n_branches; i++)
        if (branches[i] >= replaced)
            branches[i] = branches[i] + other.count - length;
        else if (common_prefix(other.ids, job->tokens.ids, min_size(branches[i], other.count)) <
                 branches[i])
            branches[i] = 0;
    free(job->tokens.ids);
    job->tokens = other;
    job->usage.prompt_tokens = other.count;
}

static bool needs_logits(const Job *job)
{
    return !job->request.prompt_only || job->request.keep_state;
}

static void look_up(gander_scheduler *s, Job *job)
{
    gander_usage *usage = &job->usage;
    if (job->request.prompt_logprobs) {
        tree_match(&s->cache.tree, job->salt, job->tokens.ids, usage->prompt_tokens,
                   &usage->matched_tokens);
        usage->gap = GANDER_GAP_LOGPROBS;
        return;
    }
    if (s->options.match_text && s->model->tokenizer && !job->request.keep_state)
        respell(s, job);
    size_t kept = state_kept(&(gander_state){s->model, .keep = job->request.context_keep});
    Query query = {job->salt, job->tokens.ids, usage->prompt_tokens, kept, needs_logits(job)};
    Hit hit = cache_lookup(fit_cache(s), &query);
    job->state = hit.state;
    usage->matched_tokens = hit.matched;
    usage->reused_tokens = hit.state ? hit.state->position : 0;
    usage->gap = hit.gap;
}

static gander_status start_from_origin(const gander_scheduler *s, Job *job)
{
    const gander_state *origin = s->origin;
    gander_usage *usage = &job->usage;
    if (!origin || job->request.start || (job->state && job->state->position >= origin->position) ||
        origin->position > usage->prompt_tokens ||
        common_prefix(origin->tokens, job->tokens.ids, origin->position) < origin->position)
        return GANDER_OK;
    if ((origin->position == usage->prompt_tokens && needs_logits(job) && !origin->has_logits) ||
        (origin->position && job->request.prompt_logprobs)) {
        job->uses_cache = false; /* Or its states would be taken for the origin's. */
        return GANDER_OK;
    }
    gander_state_free(job->state);
    usage->reused_tokens = origin->position;
    usage->matched_tokens = max_size(usage->matched_tokens, origin->position);
    return gander_state_fork(origin, &job->state, &job->error);
}

/* A KV cache can be cut anywhere until it shifts, so only other models need halts on the way. */
static void plan_halts(gander_scheduler *s, Job *job)
{
    const gander_request *r = &job->request;
    size_t reused = job->usage.reused_tokens, matched = job->usage.matched_tokens;
    size_t length = job->usage.prompt_tokens;
    if (s->model->info.state_bytes == 0 && length <= s->model->info.context)
        return;
    size_t spacing = round_up(divide_up(length, MOST_GRID_HALTS), GRID_TOKENS);
    for (size_t at = (length - 1) / spacing * spacing; at > reused; at -= spacing)
        if (at - reused >= spacing / 2 && length - at >= spacing / 2)
            job_add_halt(job, at, HALT_KEEPS);
    for (size_t i = r->n_branches; i-- > 0;)
        if (r->branches[i] > reused && r->branches[i] <= length)
            job_add_halt(job, r->branches[i], HALT_KEEPS | HALT_AT_BRANCH);
        else if (r->branches[i] <= length)
            cache_touch(&s->cache, job->salt, job->tokens.ids, r->branches[i]);
    if (r->when_idle)
        return;
    if (matched > reused && !r->prompt_logprobs) {
        /* Two prompts may agree a little further, by chance, than a third will. */
        job_add_halt(job, matched - min_size(MARK_REACH, matched - reused), HALT_MARKS);
        job_add_halt(job, matched, HALT_KEEPS | HALT_AT_BRANCH | HALT_GIVES_MARK);
    }
}

/* Returns whether the job goes on. */
static bool score_prompt_token(Job *job, size_t index, const float *logits)
{
    gander_piece piece = {job->tokens.ids[index], NAN, ""};
    gander_candidate top[GANDER_MAX_TOP];
    size_t n_logits = job->state->model->info.vocabulary;
    if (logits && !job_check(job, check_logits(logits, n_logits, &job->error)))
        return false;
    if (logits)
        score_piece(&piece, logits, n_logits, top, job->request.generate->top_logprobs);
    job_tell(job, GANDER_EVENT_PROMPT_TOKEN, &piece);
    return true;
}

/* Does what is due at the place that the job has reached. */
static void arrive(gander_scheduler *s, Job *job)
{
    size_t fed = job->usage.read_tokens = job_fed(job);
    unsigned flags = 0;
    if (job->n_halts && job->halts[job->n_halts - 1].position == fed)
        flags = job->halts[--job->n_halts].flags;
    job_tell(job, GANDER_EVENT_PROGRESS, NULL);
    if (fed == job->usage.prompt_tokens) {
        flags |= job->request.prompt_only ? 0 : HALT_KEEPS; /* Or it is kept as the job ends. */
        begin_replying(s, job); /* First, so that the first token does not wait for the copy. */
    }
    if (job->uses_cache && (flags & HALT_KEEPS))
        cache_keep(fit_cache(s), job->salt, job->state,
                   (flags & HALT_AT_BRANCH) || job->request.when_idle, flags & HALT_GIVES_MARK);
    if (flags & HALT_GIVES_MARK)
        gander_state_unmark(job->state);
    if (flags & HALT_MARKS)
        gander_state_mark(job->state, MARK_REACH, NULL);
}

void begin_reading(gander_scheduler *s, Job *job)
{
    const gander_request *r = &job->request;
    job->uses_cache = !s->options.no_cache && !r->start && !s->runner->hooks.count;
    if (job->uses_cache && !r->prompt_logprobs && waits_for_another(s, job))
        return;
    job_enter(job, PHASE_READING);
    job->usage.gap = GANDER_GAP_UNCACHED;
    if (job->uses_cache) {
        s->cache.clock += !r->when_idle;
        look_up(s, job);
    }
    if (!job_check(job, start_from_origin(s, job)))
        return;
    if (job->uses_cache)
        plan_halts(s, job);
    bool is_stale = job->overtaken && job->usage.matched_tokens == job->usage.prompt_tokens;
    if (r->when_idle && (is_stale || !job->uses_cache)) {
        gander_state_free(job->state);
        job->state = NULL;
        job_enter(job, PHASE_DONE);
        return;
    }
    if (!job->state && !job_check(job, gander_state_create(s->model, &job->state, &job->error)))
        return;
    if (r->context_keep || !r->start)
        gander_state_keep(job->state, r->context_keep);
    job->usage.dropped_tokens = job->state->dropped;
    if (!r->when_idle) {
        s->totals.prompt_tokens += job->usage.prompt_tokens;
        s->totals.reused_tokens += job->usage.reused_tokens;
    }
    if (r->prompt_logprobs && job->usage.prompt_tokens &&
        !(job_check(job, state_fetch_logits(job->state, &job->error)) &&
          score_prompt_token(job, 0, gander_state_logits(job->state))))
        return;
    arrive(s, job);
}

size_t tokens_to_halt(const Job *job)
{
    size_t end = job->n_halts ? job->halts[job->n_halts - 1].position : job->usage.prompt_tokens;
    return end - job_fed(job);
}

size_t plan_reading(gander_scheduler *s, Job *job, size_t most)
{
    bool scores = job->request.prompt_logprobs;
    size_t fed = job_fed(job), count = min_size(tokens_to_halt(job), most);
    count = scores ? min_size(count, LOGIT_ROWS - s->n_logit_rows) : count;
    if (s->model->device.has_own_memory) /* A context that fills would end the batch. See step.c. */
        count = min_size(count, max_size(state_room(job->state), 1));
    if (count == 0)
        return 0;
    const Halt *halt = job->n_halts ? &job->halts[job->n_halts - 1] : NULL;
    bool wants_logits = (fed + count == job->usage.prompt_tokens && needs_logits(job)) ||
                        (halt && halt->position == fed + count && (halt->flags & HALT_HAS_LOGITS));
    add_share(s, job,
              (gander_input){.tokens = job->tokens.ids + fed,
                             .n_tokens = count,
                             .all_logits = scores ? take_logit_rows(s, count) : NULL,
                             .skip_logits = !wants_logits});
    return count;
}

void take_reading(gander_scheduler *s, Job *job, const gander_input *input)
{
    size_t first = job_fed(job) - input->n_tokens + 1;
    for (size_t i = 0; input->all_logits && i < input->n_tokens; i++)
        if (first + i < job->usage.prompt_tokens &&
            !score_prompt_token(job, first + i, input->all_logits + i * s->model->info.vocabulary))
            return;
    s->totals.idle_tokens += job->request.when_idle ? input->n_tokens : 0;
    arrive(s, job);
}
