#include "schedule/drafts.h"

#include "base/machine.h"
#include "base/random.h"
#include "cache/tree.h"
#include "runtime/runner.h"
#include "text/tokenizer.h"

#include <math.h>

static float clamp(float x, float least, float most)
{
    return fminf(fmaxf(x, least), most);
}

/* ---- Costs ----
 *
 * A step's time also changes with the context and the machine's load. So only two steps in a row
 * are compared, which tells what their difference in rows costs. */

enum {
    PLAIN_STEP_PERIOD = 32,   /* One step in so many has no draft, so that there is a comparison. */
    FORGETTING_PERIOD = 1024, /* A length that once seemed dear would never be tried again. */
};

/* What one more row adds to a step: a first guess, and the most that a measurement may claim. With
 * routed experts it adds more, because it needs weights of its own. */
static float row_cost(const Drafts *d)
{
    return d->model->network.has_experts ? 0.35f : 0.15f;
}

static float most_row_cost(const Drafts *d)
{
    return d->model->network.has_experts ? 0.7f : 0.4f;
}

static float step_cost(const Drafts *d, size_t n_rows)
{
    size_t known = min_size(n_rows, MOST_TIMED_ROWS);
    while (known > 1 && d->costs.step[known] == 0)
        known--;
    return (known > 1 ? d->costs.step[known] : 1) + row_cost(d) * (float)(n_rows - known);
}

static float pass_cost(const Drafts *d)
{
    const gander_model *small = d->model->draft.model;
    if (d->costs.pass > 0)
        return d->costs.pass;
    return small
               ? (float)small->info.decode_weight_bytes / (float)d->model->info.decode_weight_bytes
               : 0.08f;
}

/* Moves an estimate toward a measurement, but never far, since one step may have been disturbed. */
static float approach(float estimate, float measured)
{
    return estimate + (clamp(measured, estimate / 2, estimate * 1.5f) - estimate) / 3;
}

/* The steps of a tiny model are too short to time, so it keeps the first guesses. */
static bool measures_costs(const Drafts *d)
{
    return d->model->info.decode_weight_bytes >= 32 << 20;
}

void drafts_note_time(Drafts *d, size_t n_rows, double seconds)
{
    Costs *c = &d->costs;
    if (!measures_costs(d))
        return;
    if (++c->n_steps % FORGETTING_PERIOD == 0)
        memset(c->step, 0, sizeof c->step);
    size_t fewer = min_size(n_rows, c->last_rows), more = max_size(n_rows, c->last_rows);
    if (fewer > 0 && fewer < more && more <= MOST_TIMED_ROWS && seconds > 0 &&
        c->last_seconds > 0) {
        double ratio = more == n_rows ? seconds / c->last_seconds : c->last_seconds / seconds;
        float cost = approach(step_cost(d, more), step_cost(d, fewer) * (float)ratio);
        c->step[more] = clamp(cost, 1, 1 + most_row_cost(d) * (float)(more - 1));
    }
    c->last_rows = n_rows;
    c->last_seconds = seconds;
}

static void note_pass_time(Drafts *d, double seconds)
{
    Costs *c = &d->costs;
    if (c->last_seconds > 0)
        c->pass =
            approach(pass_cost(d), step_cost(d, c->last_rows) * (float)(seconds / c->last_seconds));
}

/* ---- Acceptance ---- */

static float chance_of(Tally tally, float expected)
{
    static const float weight = 2; /* The expectation counts as so many trials. */
    return (tally.hits + weight * expected) / (tally.trials + weight);
}

static float overall_chance(const ReplyDrafts *r)
{
    return chance_of(r->acceptance.overall, 0.7f);
}

/* A guess's confidence is its probability by the proposer's own logits, in one of a few classes. */
static const float least_probability[N_CONFIDENCES] = {0, 0.3f, 0.6f, 0.85f};
static const float expected_chance[N_CONFIDENCES] = {0.3f, 0.5f, 0.75f, 0.93f};

static void count_trial(Tally *tally, bool is_hit)
{
    static const float fading = 0.97f;
    *tally = (Tally){tally->hits * fading + (float)is_hit, tally->trials * fading + 1};
}

static bool draw_forced(Drafts *d)
{
    return (float)(nth_random(0, d->n_forced++) >> 40) * 0x1p-24f < d->forced_acceptance;
}

void drafts_force(Drafts *d, float *logits, int32_t token)
{
    if (d->is_forced)
        logits[token] = draw_forced(d) ? 1e4f : -1e4f;
}

/* The first guess that was not checked can be compared with the next token at no cost. So the
 * chances adapt even while no draft is used. */
void drafts_note_outcome(Drafts *d, ReplyDrafts *r, size_t n_accepted, int32_t next)
{
    for (size_t i = 0; i < r->n_proposed && i <= n_accepted; i++) {
        bool is_hit =
            i < n_accepted ||
            (d->is_forced && i == r->draft.count ? draw_forced(d) : next == r->draft.tokens[i]);
        count_trial(&r->acceptance.overall, is_hit);
        count_trial(&r->acceptance.by_confidence[r->confidences[i]], is_hit);
        d->acceptance = r->acceptance;
    }
    r->n_proposed = r->draft.count = 0;
}

/* ---- The length of a draft ---- */

typedef struct Length {
    size_t count;
    float rate; /* The tokens that it promises for a unit of time. */
} Length;

/* Tries each length up to `longest`, as if every reply in the step drafted alike. The first
 * `n_known` chances are the draft's own, and each later guess is right with `later_chance`. Making
 * a guess takes the time `pass`, whether or not it is then checked. */
static Length best_length(const Drafts *d, const DraftTokens *draft, size_t n_known, size_t longest,
                          float later_chance, float pass)
{
    Length best = {0};
    float tokens = 1, chance = 1;
    for (size_t count = 0;; count++) {
        float time =
            step_cost(d, d->n_decoding * (1 + count)) + pass * (float)max_size(count, n_known);
        if (tokens / time > best.rate)
            best = (Length){count, tokens / time};
        if (count == longest)
            return best;
        chance = count < n_known ? draft->chances[count] : chance * later_chance;
        tokens += chance;
    }
}

static Length proposer_length(const Drafts *d, const ReplyDrafts *r, size_t longest)
{
    if (d->model->draft.n_tokens)
        return (Length){min_size(d->model->draft.n_tokens, longest), INFINITY};
    return best_length(d, &r->draft, r->n_proposed, longest, overall_chance(r), pass_cost(d));
}

/* An n-gram's chances are rough, so its draft must promise a clear gain. */
static Length ngram_length(const Drafts *d, const DraftTokens *draft, size_t longest)
{
    static const float least_gain = 1.25f;
    longest = min_size(longest, draft->count);
    if (d->model->draft.n_tokens)
        return (Length){min_size(d->model->draft.n_tokens, longest), INFINITY};
    Length best = best_length(d, draft, draft->count, longest, 0, 0);
    return best.rate * step_cost(d, d->n_decoding) >= least_gain ? best : (Length){0};
}

/* ---- The proposers ---- */

/* Adds the likeliest token to the reply's guesses. Logits with a NaN give a guess of no use. */
static void add_guess(ReplyDrafts *r, const float *logits, size_t n_logits)
{
    size_t best = 0;
    for (size_t i = 1; i < n_logits; i++)
        best = logits[i] > logits[best] ? i : best;
    float total = 0, negligible = logits[best] - 8;
    for (size_t i = 0; i < n_logits; i++)
        total += logits[i] > negligible ? expf(logits[i] - logits[best]) : 0;
    uint8_t confidence = N_CONFIDENCES - 1;
    while (confidence > 0 && !(total > 0 && 1 / total >= least_probability[confidence]))
        confidence--;
    size_t at = r->n_proposed++;
    r->draft.tokens[at] = (int32_t)best;
    r->confidences[at] = confidence;
    r->draft.chances[at] =
        (at ? r->draft.chances[at - 1] : 1) *
        chance_of(r->acceptance.by_confidence[confidence], expected_chance[confidence]);
}

static int32_t token_to_follow(const ReplyDrafts *r)
{
    return r->n_proposed ? r->draft.tokens[r->n_proposed - 1]
                         : r->tokens->ids[r->tokens->count - 1];
}

/* How many first ids the head must score, so that they include nearly all of the latest tokens. A
 * chat's markup is left aside, since it is rare and its ids come last. A benchmark's tokens are
 * random, so it takes the size that a text in English would. */
static size_t logits_needed(const Drafts *d, const ReplyDrafts *r)
{
    enum { LATEST = 128, ONE_MISS_IN = 20, BENCHMARK_ID = 60000 };
    const gander_tokenizer *tokenizer = d->model->tokenizer;
    if (d->is_forced)
        return head_logits_for(d->model, BENCHMARK_ID);
    size_t count = min_size(r->tokens->count, LATEST), size = head_logits_for(d->model, 0);
    const int32_t *latest = r->tokens->ids + r->tokens->count - count;
    for (; size < d->model->info.vocabulary; size = head_logits_for(d->model, (int32_t)size)) {
        size_t misses = 0;
        for (size_t i = 0; i < count; i++)
            misses += (size_t)latest[i] >= size &&
                      !(tokenizer && tokenizer_is_added(tokenizer, latest[i]));
        if (misses <= count / ONE_MISS_IN)
            break;
    }
    return size;
}

static bool run_head(Drafts *d, ReplyDrafts **replies, size_t count)
{
    if ((!d->head && head_runner_create(d->model, &d->head, NULL)) ||
        !RESERVE(d->head_inputs, d->head_capacity, count))
        return false;
    size_t n_logits = 0;
    for (size_t i = 0; i < count; i++) {
        ReplyDrafts *r = replies[i];
        if (!r->hidden && !(r->hidden = mem_alloc(head_floats(d->model), sizeof *r->hidden)))
            return false;
        d->head_inputs[i] = (HeadInput){r->state, r->n_proposed, token_to_follow(r), r->hidden};
        n_logits = max_size(n_logits, logits_needed(d, r));
    }
    if (head_run(d->head, d->head_inputs, count, n_logits, NULL))
        return false;
    for (size_t i = 0; i < count; i++)
        add_guess(replies[i], d->head_inputs[i].logits, n_logits);
    return true;
}

/* Brings the smaller model's state to within a few tokens of the reply's. A long prompt takes
 * several calls, so that no stream waits for all of it. Returns whether it is there. */
static bool catch_up(Drafts *d, ReplyDrafts *r)
{
    enum { TOKENS_AT_A_TIME = 128 };
    const gander_model *small = d->model->draft.model;
    if (!r->small_state) {
        r->small_state = d->spare_state;
        d->spare_state = NULL;
    }
    if ((!d->small_runner && gander_runner_create(small, &d->small_runner, NULL)) ||
        (!r->small_state && gander_state_create(small, &r->small_state, NULL)))
        return false;
    gander_state *own = r->small_state;
    const int32_t *tokens = r->state->tokens;
    size_t length = r->state->position, shared = min_size(own->position, length);
    r->n_agreed +=
        common_prefix(own->tokens + r->n_agreed, tokens + r->n_agreed, shared - r->n_agreed);
    if (gander_state_rewind(own, r->n_agreed, NULL)) {
        gander_state_reset(own);
        r->n_agreed = 0;
    }
    if (length - own->position > LONGEST_DRAFT) {
        gander_input input = {sizeof input, own, tokens + own->position,
                              min_size(length - own->position, TOKENS_AT_A_TIME),
                              .skip_logits = true};
        r->has_failed = gander_step(d->small_runner, &input, 1, NULL) != GANDER_OK;
    }
    return !r->has_failed && length - own->position <= LONGEST_DRAFT;
}

/* The first pass feeds all that the smaller model lacks of the reply. A recurrent one is marked
 * after that, so that it can take its wrong guesses back. */
static gander_input small_input(const Drafts *d, ReplyDrafts *r)
{
    gander_state *own = r->small_state;
    size_t n_missing = r->n_proposed ? 0 : r->state->position - own->position;
    if (n_missing)
        memcpy(r->unfed, r->state->tokens + own->position, n_missing * sizeof *r->unfed);
    r->unfed[n_missing] = token_to_follow(r);
    if (r->n_proposed == 1 && d->model->draft.model->info.state_bytes)
        gander_state_mark(own, LONGEST_DRAFT, NULL); /* Without a mark, it starts again. */
    return (gander_input){sizeof(gander_input), own, r->unfed, n_missing + 1};
}

static bool run_small_model(Drafts *d, ReplyDrafts **replies, size_t count)
{
    const gander_model *small = d->model->draft.model;
    if (!RESERVE(d->small_inputs, d->small_capacity, count))
        return false;
    bool fits = true;
    for (size_t i = 0; i < count; i++) {
        d->small_inputs[i] = small_input(d, replies[i]);
        /* Its context may be shorter than the model's, or it may lack a token. */
        replies[i]->has_failed = step_check_input(small, &d->small_inputs[i], NULL) != GANDER_OK;
        fits &= !replies[i]->has_failed;
    }
    if (!fits || gander_step(d->small_runner, d->small_inputs, count, NULL))
        return false;
    for (size_t i = 0; i < count; i++) {
        const float *logits = gander_state_logits(replies[i]->small_state);
        if (!logits)
            return false;
        add_guess(replies[i], logits, min_size(small->info.vocabulary, d->model->info.vocabulary));
    }
    return true;
}

/* ---- A round ---- */

/* Sets an n-gram draft if that promises most. Returns whether the proposer is to run instead. While
 * its drafts do not pay, it still makes one guess now and then, to notice when they would. */
static bool choose_source(Drafts *d, ReplyDrafts *r)
{
    enum { PROBING_PERIOD = 24 };
    const gander_model *model = d->model;
    bool has_proposer = (model->network.draft_head || model->draft.model) && !r->has_failed;
    r->acceptance = r->has_begun ? r->acceptance : d->acceptance;
    r->has_begun = true;
    r->n_proposed = r->draft.count = 0;
    Length proposed = has_proposer ? proposer_length(d, r, r->longest) : (Length){0};
    if (model->draft.uses_ngrams) {
        DraftTokens copied = ngrams_propose(&r->ngrams, r->tokens->ids, r->tokens->count);
        Length length = ngram_length(d, &copied, r->longest);
        if (length.count && length.rate > proposed.rate) {
            r->draft = copied;
            r->draft.count = length.count;
            return false;
        }
    }
    if (!has_proposer || !r->longest || (!proposed.count && ++r->n_rounds_without < PROBING_PERIOD))
        return false;
    r->n_rounds_without = 0;
    return !model->draft.model || catch_up(d, r);
}

void drafts_propose(Drafts *d, ReplyDrafts **replies, size_t n_replies, size_t n_decoding)
{
    if (!d->model->draft.n_tokens && d->costs.n_steps % PLAIN_STEP_PERIOD == 1)
        return;
    d->n_decoding = n_decoding;
    size_t count = 0; /* The replies that want another guess move to the front. */
    for (size_t i = 0; i < n_replies; i++)
        if (choose_source(d, replies[i]))
            replies[count++] = replies[i];
    while (count > 0) {
        double start = seconds_now();
        if (!(d->model->draft.model ? run_small_model : run_head)(d, replies, count))
            return;
        note_pass_time(d, seconds_now() - start);
        size_t n_ran = count;
        count = 0;
        for (size_t i = 0; i < n_ran; i++) {
            ReplyDrafts *r = replies[i];
            r->draft.count = proposer_length(d, r, r->n_proposed).count;
            if (proposer_length(d, r, r->longest).count > r->n_proposed)
                replies[count++] = r;
        }
    }
}

static uint64_t bytes_of(gander_state *state)
{
    return state ? state_own_bytes(state) + state_count_pages(state, 0) : 0;
}

uint64_t drafts_bytes(const Drafts *d)
{
    return bytes_of(d->spare_state);
}

uint64_t reply_drafts_bytes(const ReplyDrafts *r)
{
    return bytes_of(r->small_state);
}

void drafts_end_reply(Drafts *d, ReplyDrafts *r)
{
    if (!r->small_state)
        return;
    gander_state_free(d->spare_state);
    d->spare_state = r->small_state;
    r->small_state = NULL;
}

void reply_drafts_drop_state(ReplyDrafts *r)
{
    gander_state_free(r->small_state);
    r->small_state = NULL;
    r->n_agreed = r->n_proposed = r->draft.count = 0;
}

void reply_drafts_free(ReplyDrafts *r)
{
    ngrams_free(&r->ngrams);
    free(r->hidden);
    gander_state_free(r->small_state);
}

void drafts_free(Drafts *d)
{
    head_runner_free(d->head);
    gander_state_free(d->spare_state);
    gander_runner_free(d->small_runner);
    free(d->head_inputs);
    free(d->small_inputs);
}
