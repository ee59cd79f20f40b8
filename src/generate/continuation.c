/* Choosing a reply's next token, and turning it into text. */
#include "generate/continuation.h"
#include "generate/sampler.h"
#include "grammar/lexicon.h"
#include "text/tokenizer.h"

#include <math.h>

/* ---- Constraints ----
 *
 * A constraint keeps a reply within a grammar. If asked, it also brings the reply to a valid end
 * before its tokens run out. */

typedef enum Mode {
    MODE_FREE,     /* The model chooses, and is cut off if tokens run out. */
    MODE_CLOSABLE, /* The model chooses, for as long as the text can still be completed. */
    MODE_FORCED,   /* The remaining tokens are those of `ending`. */
} Mode;

struct Constraint {
    const gander_model *model;
    const Lexicon *lexicon;
    Reader reader;
    Bookmark at;
    Mode mode;
    IdList ending;        /* Its last token comes first. */
    gander_finish finish; /* It is GANDER_FINISH_LENGTH if the ending was forced. */
    /* Within a string, most tokens lead back to the same position, so its mask can be reused. */
    Position allowed_at;
    bool allowed[];
};

static void constraint_free(Constraint *c)
{
    if (!c)
        return;
    reader_free(&c->reader);
    free(c->ending.ids);
    free(c);
}

/* If *out is set, even by a failure, the caller frees it. */
static gander_status constraint_create(const gander_model *model, const gander_grammar *grammar,
                                       bool force_close, Constraint **out, gander_error *err)
{
    if (!model->tokenizer)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "a schema needs a tokenizer: %s",
                    model->no_tokenizer.message);
    const Lexicon *lexicon;
    TRY(lexicon_of(model, &lexicon, err));
    Constraint *c = mem_alloc(1, sizeof *c + model->info.vocabulary);
    if (!c)
        return FAIL_MEMORY(err);
    c->model = model;
    c->lexicon = lexicon;
    c->mode = force_close ? MODE_CLOSABLE : MODE_FREE;
    c->at.position = matcher_init(&c->reader.matcher, grammar);
    *out = c;
    return matcher_status(&c->reader.matcher, err);
}

static gander_status update_allowed(Constraint *c, gander_error *err)
{
    Matcher *matcher = &c->reader.matcher;
    if (matcher_settle(matcher, &c->at.position))
        c->allowed_at = NOWHERE;
    TRY(matcher_status(matcher, err));
    if (c->allowed_at == c->at.position)
        return GANDER_OK;
    bool has_any = lexicon_allow(c->lexicon, &c->reader, c->at, c->allowed);
    TRY(matcher_status(matcher, err));
    if (!has_any)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "this model has no token for what the schema needs next; loosen the schema");
    c->allowed_at = c->at.position;
    return GANDER_OK;
}

/* Draws a token, and sets `after` to the place that follows it. A token that would repeat an
 * object's key is banned, and another is drawn. */
static gander_status draw(Constraint *c, gander_sampler *sampler, const float *logits,
                          int32_t *token, Bookmark *after, gander_error *err)
{
    TRY(update_allowed(c, err));
    *after = c->at;
    for (uint64_t attempt = 0;; attempt++) {
        TRY(sampler_propose(sampler, logits, c->allowed, attempt, token, err));
        if (model_is_end(c->model, *token) || lexicon_read(c->lexicon, &c->reader, after, *token))
            return GANDER_OK;
        TRY(matcher_status(&c->reader.matcher, err));
        c->allowed[*token] = false;
        c->allowed_at = NOWHERE;
    }
}

static bool can_complete(Constraint *c, Bookmark at, size_t n_tokens)
{
    return reader_completion_bound(&c->reader, at) <= n_tokens ||
           lexicon_complete(c->lexicon, &c->reader, at, n_tokens, &c->ending);
}

/* Finds an ending of 1 to `n_tokens`. A text that is complete already needs a token to say so. */
static bool plan_ending(Constraint *c, size_t n_tokens)
{
    if (!lexicon_complete(c->lexicon, &c->reader, c->at, n_tokens, &c->ending))
        return false;
    for (int32_t token = 0; !c->ending.count && (size_t)token < c->model->info.vocabulary; token++)
        if (model_is_end(c->model, token) && id_list_append(&c->ending, token, NULL))
            c->reader.matcher.is_out_of_memory = true;
    return c->ending.count;
}

/* Keeps the model's token, unless the text must be closed and could no longer be closed in time
 * after it. Then an ending is forced instead. */
static gander_status choose_freely(Constraint *c, gander_sampler *sampler, const float *logits,
                                   size_t n_left, int32_t *token, gander_error *err)
{
    Bookmark after;
    TRY(draw(c, sampler, logits, token, &after, err));
    if (c->mode == MODE_CLOSABLE && !can_complete(c, after, n_left))
        c->mode = plan_ending(c, n_left + 1) ? MODE_FORCED : MODE_FREE;
    if (c->mode != MODE_FORCED && (model_is_end(c->model, *token) ||
                                   (lexicon_read(c->lexicon, &c->reader, &c->at, *token) &&
                                    matcher_n_paths(&c->reader.matcher, c->at.position) == 0)))
        c->finish = GANDER_FINISH_EOS;
    return matcher_status(&c->reader.matcher, err);
}

/* Chooses a token, which at most `n_left` may follow. After a failure, `c` can only be freed. */
static gander_status constraint_choose(Constraint *c, gander_sampler *sampler, const float *logits,
                                       size_t n_left, int32_t *token, gander_error *err)
{
    if (c->mode != MODE_FORCED)
        TRY(choose_freely(c, sampler, logits, n_left, token, err));
    if (c->mode == MODE_FORCED) {
        *token = c->ending.ids[--c->ending.count];
        c->finish = c->ending.count ? GANDER_FINISH_NONE : GANDER_FINISH_LENGTH;
    }
    sampler_accept(sampler, *token);
    return GANDER_OK;
}

/* ---- Continuations ---- */

/* Takes the caller's settings, and bans the padding tokens, whose logits were never trained. */
static gander_status create_sampler(Continuation *c, gander_error *err)
{
    const gander_model *model = c->model;
    gander_sampling sampling = model->sampling;
    if (c->options.sampling)
        TRY(options_read(&sampling, sizeof sampling, c->options.sampling, err));
    size_t n_rows = model->tokenizer ? model->info.vocabulary : 0, n_padding = 0;
    for (size_t id = 0; id < n_rows; id++)
        n_padding += tokenizer_is_padding(model->tokenizer, (int32_t)id);
    gander_logit_bias *biases =
        arena_alloc(&c->arena, sampling.n_biases + n_padding, sizeof *biases);
    if (!biases)
        return FAIL_MEMORY(err);
    if (sampling.n_biases && !sampling.biases)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "n_biases is set, but biases is NULL");
    for (size_t i = 0; i < sampling.n_biases; i++)
        biases[i] = sampling.biases[i];
    for (size_t id = 0; n_padding && id < n_rows; id++)
        if (tokenizer_is_padding(model->tokenizer, (int32_t)id))
            biases[sampling.n_biases++] = (gander_logit_bias){(int32_t)id, -INFINITY};
    sampling.size = sizeof sampling;
    sampling.biases = biases;
    return gander_sampler_create(&sampling, model->info.vocabulary, &c->sampler, err);
}

/* The model's own stop strings follow the caller's. */
static gander_status init_stops(Continuation *c, size_t longest_addition, gander_error *err)
{
    size_t n_given = c->options.n_stops;
    size_t count = n_given + (c->constraint || c->options.ignore_eos ? 0 : c->model->n_stops);
    const char **texts = arena_alloc(&c->arena, count, sizeof *texts);
    if (!texts)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < count; i++)
        texts[i] = i < n_given ? c->options.stops[i] : c->model->stops[i - n_given];
    return stops_init(&c->stops, texts, count, longest_addition, &c->arena, err);
}

gander_status continuation_init(Continuation *c, const gander_model *model,
                                const gander_generate_options *options, gander_error *err)
{
    *c = (Continuation){model};
    TRY(options_read(&c->options, sizeof c->options, options, err));
    if (c->options.n_stops && !c->options.stops)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "n_stops is set, but stops is NULL");
    if (c->options.n_stops && !model->tokenizer)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "stop strings need a tokenizer: %s",
                    model->no_tokenizer.message);
    if (c->options.top_logprobs > GANDER_MAX_TOP)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "top_logprobs is %zu; ask for at most %d",
                    c->options.top_logprobs, GANDER_MAX_TOP);
    TRY(create_sampler(c, err));
    if (c->options.grammar) {
        TRY(constraint_create(model, c->options.grammar, c->options.force_close, &c->constraint,
                              err));
        c->options.n_stops = 0; /* Only the grammar knows where its text may end. */
    }
    size_t longest = 0;
    if (model->tokenizer) {
        TRY(gander_decoder_create(model->tokenizer, false, &c->decoder, err));
        longest = 2 * tokenizer_longest_text(model->tokenizer); /* One token, and then a flush. */
    }
    return init_stops(c, longest, err);
}

void continuation_free(Continuation *c)
{
    gander_sampler_free(c->sampler);
    constraint_free(c->constraint);
    gander_decoder_free(c->decoder);
    arena_free(&c->arena);
    *c = (Continuation){0};
}

void score_piece(gander_piece *piece, const float *logits, size_t n_logits, gander_candidate *top,
                 size_t n_top)
{
    size_t count = 0;
    for (size_t id = 0; n_top && id < n_logits; id++) {
        if (count == n_top && !(logits[id] > logits[top[count - 1].token]))
            continue;
        size_t at = count < n_top ? count++ : count - 1;
        for (; at > 0 && logits[id] > logits[top[at - 1].token]; at--)
            top[at] = top[at - 1];
        top[at].token = (int32_t)id;
    }
    /* One normaliser for all, so that the token's own entry equals its logprob exactly. */
    int32_t anchor = count ? top[0].token : piece->token;
    double offset = (double)gander_logprob(logits, n_logits, anchor);
    for (size_t i = 0; i < count; i++)
        top[i].logprob = (float)((double)logits[top[i].token] - logits[anchor] + offset);
    piece->logprob = piece->token == anchor
                         ? (float)offset
                         : (float)((double)logits[piece->token] - logits[anchor] + offset);
    piece->top = top;
    piece->n_top = count;
}

static bool is_end_of_text(const Continuation *c)
{
    return (c->constraint || !c->options.ignore_eos) && model_is_end(c->model, c->piece.token);
}

static gander_finish finish_of(const Continuation *c, size_t room)
{
    if (c->constraint && c->constraint->finish)
        return c->constraint->finish;
    if (is_end_of_text(c))
        return GANDER_FINISH_EOS;
    if (c->n_generated == c->options.max_tokens)
        return GANDER_FINISH_LENGTH;
    return room == 0 ? GANDER_FINISH_CONTEXT : GANDER_FINISH_NONE;
}

/* After a lone BOS the reply begins a text. After anything else, its first space is part of it. */
static bool begins_text(const Continuation *c, const gander_state *state)
{
    return c->n_generated == 1 && state->position == 1 &&
           state->tokens[0] == gander_tokenizer_bos(c->model->tokenizer);
}

/* A special token adds nothing to the text, so a stop string can only be all of its spelling. */
static void add_special_stop(Continuation *c)
{
    Text spelling;
    spelling.bytes = gander_token_bytes(c->model->tokenizer, c->piece.token, &spelling.length);
    for (size_t i = 0; i < c->stops.count; i++)
        if (text_equals(spelling, text_of(c->stops.texts[i]))) {
            stops_add(&c->stops, spelling.bytes, spelling.length);
            return;
        }
}

static void write_text(Continuation *c, const gander_state *state)
{
    gander_piece *piece = &c->piece;
    if (c->decoder && begins_text(c, state))
        decoder_begin_text(c->decoder);
    size_t length;
    if (c->decoder && !is_end_of_text(c)) {
        const char *text = gander_decoder_push(c->decoder, piece->token, &length);
        stops_add(&c->stops, text, length);
        if (tokenizer_is_special(c->model->tokenizer, piece->token))
            add_special_stop(c);
    }
    if (c->decoder && piece->finish) {
        const char *text = gander_decoder_flush(c->decoder, &length);
        stops_add(&c->stops, text, length);
    }
    if (stops_release(&c->stops, piece->finish, &piece->length)) {
        bool is_given = c->stops.matched < c->options.n_stops;
        piece->finish = is_given ? GANDER_FINISH_STOP : GANDER_FINISH_EOS;
        piece->stop = is_given ? c->stops.matched : 0;
    }
    piece->text = c->stops.released;
}

DeviceSampler *continuation_device_sampler(Continuation *c)
{
    bool needs_logits = c->constraint || c->options.top_logprobs;
    return c->device_sampler =
               c->model->device.can_sample && !needs_logits ? sampler_for_device(c->sampler) : NULL;
}

static gander_status choose_token(Continuation *c, const gander_state *state, const float *logits,
                                  size_t n_left, gander_error *err)
{
    const DeviceSampler *device_sampler = c->device_sampler;
    c->device_sampler = NULL;
    if (!logits && device_sampler && device_sampler == state->sampled_for &&
        device_sampler->token >= 0) {
        sampler_accept(c->sampler, c->piece.token = device_sampler->token);
        if (c->options.logprobs) {
            c->piece.logprob = device_sampler->logprob;
            c->piece.top = c->top;
        }
        return GANDER_OK;
    }
    if (!logits) {
        TRY(state_fetch_logits(state, err));
        logits = state->logits;
    }
    TRY(c->constraint
            ? constraint_choose(c->constraint, c->sampler, logits, n_left, &c->piece.token, err)
            : gander_sample(c->sampler, logits, &c->piece.token, err));
    if (c->options.logprobs || c->options.top_logprobs)
        score_piece(&c->piece, logits, c->model->info.vocabulary, c->top, c->options.top_logprobs);
    return GANDER_OK;
}

gander_status continuation_check_state(const Continuation *c, const gander_state *state,
                                       gander_error *err)
{
    TRY(state_check_valid(state, err));
    /* Within a reply, the logits from before an edit still serve. So an edit shows from the next
     * token that is fed, whether it was made before or after the latest was fed. */
    if (!(c->n_generated ? state->has_logits : state_has_logits(state)))
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "there is nothing to continue; feed a prompt first, and a token after an edit");
    return GANDER_OK;
}

gander_status continuation_choose(Continuation *c, const gander_state *state, size_t ahead,
                                  const float *logits, gander_error *err)
{
    const gander_model *model = c->model;
    /* How many more tokens fit in the context. The reply may have one more, which is never fed. */
    size_t room =
        model->info.context && !model->context_shift ? state_room(state) + ahead : SIZE_MAX;
    size_t n_left =
        c->options.max_tokens ? min_size(room, c->options.max_tokens - c->n_generated - 1) : room;
    if (c->n_generated == 0)
        gander_sampler_add_prompt(c->sampler, state->tokens, state->position - ahead);
    TRY(choose_token(c, state, logits, n_left, err));
    c->n_generated++;
    c->piece.finish = finish_of(c, room);
    write_text(c, state);
    return GANDER_OK;
}
