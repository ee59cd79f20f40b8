/* Choosing a reply's next token, and turning it into text. */
#include "generate/continuation.h"
#include "generate/sampler.h"
#include "grammar/lexicon.h"
#include "runtime/source.h"
#include "text/tokenizer.h"

#include <math.h>
#include <stdio.h>

enum { NO_TOKEN = -1 };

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

/* Draws a token, and sets `after` to the place that follows it. A token that would repeat a
 * key or an item is banned, and another is drawn. If *token is already one that the grammar allows,
 * it is kept. */
static gander_status draw(Constraint *c, gander_sampler *sampler, const float *logits,
                          int32_t *token, Bookmark *after, gander_error *err)
{
    TRY(update_allowed(c, err));
    *after = c->at;
    if (*token != NO_TOKEN && c->allowed[*token] &&
        lexicon_read(c->lexicon, &c->reader, after, *token))
        return GANDER_OK;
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

/* Chooses a token, which at most `n_left` may follow. On entry *token is the one to prefer, or
 * NO_TOKEN. After a failure, `c` can only be freed. */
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

/* ---- Calls of strict tools ----
 *
 * The reply is free until the model opens a call, and again once the call is whole. */

/* How much of `trigger` a text ends in, if it ended in `n_matched` bytes of it before `byte`. */
static size_t match_trigger(Text trigger, size_t n_matched, char byte)
{
    for (size_t n = min_size(n_matched + 1, trigger.length); n > 0; n--)
        if (trigger.bytes[n - 1] == byte &&
            memcmp(trigger.bytes, trigger.bytes + n_matched + 1 - n, n - 1) == 0)
            return n;
    return 0;
}

/* Follows a token through the trigger. If it completes that, `rest` is what it has after it. */
static bool opens_call(const Continuation *c, int32_t token, size_t *n_matched, Text *rest)
{
    Text trigger = text_of(c->sections.format.trigger), text;
    text.bytes = gander_token_bytes(c->model->tokenizer, token, &text.length);
    if (c->sections.current == SECTION_THOUGHT || model_is_end(c->model, token))
        text.length = *n_matched = 0;
    bool opens = false;
    for (size_t i = 0; i < text.length; i++) {
        *n_matched = match_trigger(trigger, *n_matched, text.bytes[i]);
        if (*n_matched == trigger.length && !opens) {
            *rest = text_from(text, i + 1);
            opens = true;
        }
    }
    return opens;
}

static void end_call(Continuation *c)
{
    constraint_free(c->call);
    c->call = NULL;
}

/* Sets c->call if the token opens a call. It does not `fit` if it also begins to spoil that. */
static gander_status try_opening(Continuation *c, int32_t token, bool *fits, gander_error *err)
{
    const gander_reply_format *format = &c->sections.format;
    Text rest;
    *fits = true;
    if (!opens_call(c, token, &(size_t){c->n_triggered}, &rest))
        return GANDER_OK;
    TRY(constraint_create(c->model, format->call_grammar, c->options.force_close, &c->call, err));
    *fits = reader_read(&c->call->reader, &c->call->at, text_of(format->trigger), false) &&
            reader_read(&c->call->reader, &c->call->at, rest, false);
    TRY(matcher_status(&c->call->reader.matcher, err));
    if (!*fits)
        end_call(c);
    return GANDER_OK;
}

/* Draws again for as long as *token opens a call that it spoils. `allowed` may be NULL. */
static gander_status open_call(Continuation *c, const float *logits, const bool *allowed,
                               int32_t *token, gander_error *err)
{
    bool fits;
    TRY(try_opening(c, *token, &fits, err));
    if (fits)
        return GANDER_OK;
    size_t n_logits = c->model->info.vocabulary;
    bool *left = mem_alloc(n_logits, sizeof *left);
    if (!left)
        return FAIL_MEMORY(err);
    for (size_t id = 0; id < n_logits; id++)
        left[id] = !allowed || allowed[id];
    gander_status status = GANDER_OK;
    for (uint64_t attempt = 1; status == GANDER_OK && !fits; attempt++) {
        left[*token] = false;
        status = sampler_propose(c->sampler, logits, left, attempt, token, err);
        if (status == GANDER_OK)
            status = try_opening(c, *token, &fits, err);
    }
    free(left);
    return status;
}

/* Call after each token. */
static void follow_calls(Continuation *c, int32_t token)
{
    opens_call(c, token, &c->n_triggered, &(Text){0});
    if (c->call && matcher_set(&c->call->reader.matcher, c->call->at.position)->is_complete)
        end_call(c);
}

/* ---- Continuations ---- */

/* Takes the caller's settings, and bans the tokens that the model's own settings suppress, and the
 * padding tokens, whose logits were never trained. */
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
        arena_alloc(&c->arena, sampling.n_biases + model->n_suppressed + n_padding, sizeof *biases);
    if (!biases)
        return FAIL_MEMORY(err);
    if (sampling.n_biases && !sampling.biases)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "n_biases is set, but biases is NULL");
    for (size_t i = 0; i < sampling.n_biases; i++)
        biases[i] = sampling.biases[i];
    for (size_t i = 0; i < model->n_suppressed; i++)
        biases[sampling.n_biases++] = (gander_logit_bias){model->suppressed[i], -INFINITY};
    for (size_t id = 0; n_padding && id < n_rows; id++)
        if (tokenizer_is_padding(model->tokenizer, (int32_t)id))
            biases[sampling.n_biases++] = (gander_logit_bias){(int32_t)id, -INFINITY};
    sampling.size = sizeof sampling;
    sampling.biases = biases;
    return sampler_create(&sampling, model->info.vocabulary, model->tokenizer, &c->sampler, err);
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
    TRY(stops_init(&c->stops, texts, count, longest_addition, &c->arena, err));
    for (size_t i = 0; i + c->sections.format.n_stops < n_given; i++)
        c->stops.is_for_answer[i] = !sections_end_at(&c->sections, c->stops.texts[i]);
    return GANDER_OK;
}

static gander_status init_stop_tokens(Continuation *c, gander_error *err)
{
    const gander_generate_options *o = &c->options;
    size_t n_logits = c->model->info.vocabulary;
    if (o->n_stop_tokens && !o->stop_tokens)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "n_stop_tokens is set, but stop_tokens is NULL");
    for (size_t i = 0; i < o->n_stop_tokens; i++)
        if (o->stop_tokens[i] < 0 || (size_t)o->stop_tokens[i] >= n_logits)
            return FAIL(err, GANDER_ERROR_ARGUMENT,
                        "a stop token is %d, but the model has tokens 0 to %zu", o->stop_tokens[i],
                        n_logits - 1);
    if (o->grammar || (!o->n_stop_tokens && !o->min_tokens))
        return GANDER_OK;
    if (!(c->goes_on = arena_alloc(&c->arena, n_logits, sizeof *c->goes_on)))
        return FAIL_MEMORY(err);
    for (size_t id = 0; id < n_logits; id++)
        c->goes_on[id] = o->ignore_eos || !model_is_end(c->model, (int32_t)id);
    for (size_t i = 0; i < o->n_stop_tokens; i++)
        c->goes_on[o->stop_tokens[i]] = false;
    return GANDER_OK;
}

static gander_status init_closing(Continuation *c, gander_error *err)
{
    if (!c->sections.format.thinking_budget || !c->model->tokenizer)
        return GANDER_OK;
    const char *tag = thought_closing(c->sections.format.thought_tags);
    char closing[32];
    snprintf(closing, sizeof closing, "\n%s", tag);
    TRY(tokenizer_encode_chat(c->model->tokenizer, text_of(closing), NULL, &c->closing, err));
    for (size_t i = 0; i < c->closing.count; i++)
        if ((size_t)c->closing.ids[i] >= c->model->info.vocabulary)
            return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                        "this model cannot write %s; give no thinking budget", tag);
    return GANDER_OK;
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
    const gander_reply_format *format = c->options.format;
    if (format && !(format = reply_format_copy(format, &c->arena)))
        return FAIL_MEMORY(err);
    c->sections = sections_begin(format);
    if (c->options.grammar || !model->tokenizer)
        c->sections.format.call_grammar = NULL;
    TRY(create_sampler(c, err));
    TRY(init_stop_tokens(c, err));
    TRY(init_closing(c, err));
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
    constraint_free(c->call);
    gander_decoder_free(c->decoder);
    free(c->closing.ids);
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
    if (c->goes_on)
        return !c->goes_on[c->piece.token];
    return (c->constraint || !c->options.ignore_eos) && model_is_end(c->model, c->piece.token);
}

static gander_finish finish_of(const Continuation *c, size_t room)
{
    if (c->constraint && c->constraint->finish)
        return c->constraint->finish;
    if (c->call && c->call->finish == GANDER_FINISH_LENGTH)
        return GANDER_FINISH_LENGTH;
    if (is_end_of_text(c))
        return GANDER_FINISH_EOS;
    if (c->n_generated == c->options.max_tokens)
        return GANDER_FINISH_LENGTH;
    return room == 0 ? GANDER_FINISH_CONTEXT : GANDER_FINISH_NONE;
}

/* After a lone BOS or a source, the reply begins a text. After anything else, its first space is
 * part of it. */
static bool begins_text(const Continuation *c, const gander_state *state)
{
    if (has_encoder(c->model))
        return c->n_generated == 1 && state->position == source_length(state);
    return c->n_generated == 1 && state->position == 1 &&
           state->tokens[0] == gander_tokenizer_bos(c->model->tokenizer);
}

static unsigned flags_of_next(Continuation *c, char byte)
{
    return (sections_take(&c->sections, byte) ? 0 : BYTE_NOT_ANSWER) |
           (c->n_generated <= c->options.min_tokens ? BYTE_NO_END : 0);
}

static void add_text(Continuation *c, const char *text, size_t length)
{
    for (size_t i = 0; i < length; i++)
        stops_add(&c->stops, text[i], flags_of_next(c, text[i]));
}

/* A special token adds nothing to the text. But it may be a tag, or part of a stop string. */
static void add_special_token(Continuation *c)
{
    Text spelling;
    spelling.bytes = gander_token_bytes(c->model->tokenizer, c->piece.token, &spelling.length);
    bool is_mentioned = stops_mention(&c->stops, spelling);
    for (size_t i = 0; i < spelling.length; i++) {
        unsigned flags = flags_of_next(c, spelling.bytes[i]) | (i ? BYTE_NO_START : 0);
        if (is_mentioned)
            stops_add(&c->stops, spelling.bytes[i], flags | BYTE_HIDDEN);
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
        add_text(c, text, length);
        if (tokenizer_is_special(c->model->tokenizer, piece->token))
            add_special_token(c);
    }
    if (c->decoder && piece->finish) {
        const char *text = gander_decoder_flush(c->decoder, &length);
        add_text(c, text, length);
    }
    if (stops_release(&c->stops, piece->finish, &piece->length)) {
        bool is_given = c->stops.matched < c->options.n_stops;
        piece->finish = is_given ? GANDER_FINISH_STOP : GANDER_FINISH_EOS;
        piece->stop = is_given ? c->stops.matched : 0;
    }
    piece->text = c->stops.released;
}

/* Whether the next token must not end the text. */
static bool is_too_short(const Continuation *c)
{
    return c->n_generated < c->options.min_tokens;
}

/* The next token of the tag that closes a thought whose budget is spent, or NO_TOKEN. The model
 * gets a few more tokens to finish a character, or a closing tag of its own. */
static int32_t closing_token(const Continuation *c)
{
    enum { GRACE_TOKENS = 8 };
    size_t budget = c->sections.format.thinking_budget;
    if (c->sections.current != SECTION_THOUGHT || c->n_closed == c->closing.count ||
        c->n_thought < budget)
        return NO_TOKEN;
    bool is_midway = c->sections.n_matched || decoder_is_waiting(c->decoder);
    if (c->n_closed == 0 && is_midway && c->n_thought - budget < GRACE_TOKENS)
        return NO_TOKEN;
    return c->closing.ids[c->n_closed];
}

DeviceSampler *continuation_device_sampler(Continuation *c)
{
    bool needs_logits = c->constraint || c->sections.format.call_grammar ||
                        c->options.top_logprobs || is_too_short(c) || closing_token(c) != NO_TOKEN;
    return c->device_sampler =
               c->model->device.can_sample && !needs_logits ? sampler_for_device(c->sampler) : NULL;
}

static gander_status choose_on_host(Continuation *c, const float *logits, size_t n_left,
                                    gander_error *err)
{
    int32_t closing = closing_token(c), token = closing;
    if (closing != NO_TOKEN)
        TRY(check_logits(logits, c->model->info.vocabulary, err));
    Constraint *constraint = c->constraint ? c->constraint : c->call;
    const bool *allowed = is_too_short(c) ? c->goes_on : NULL;
    if (constraint) {
        TRY(constraint_choose(constraint, c->sampler, logits, n_left, &token, err));
    } else {
        if (closing == NO_TOKEN)
            TRY(sampler_propose(c->sampler, logits, allowed, 0, &token, err));
        if (c->sections.format.call_grammar)
            TRY(open_call(c, logits, allowed, &token, err));
        sampler_accept(c->sampler, token);
    }
    if (c->sections.format.call_grammar)
        follow_calls(c, token);
    c->n_closed = token == closing ? c->n_closed + 1 : 0;
    c->piece.token = token;
    return GANDER_OK;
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
    TRY(choose_on_host(c, logits, n_left, err));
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
    size_t first = source_length(state); /* A decoder is not penalised for repeating its source. */
    if (c->n_generated == 0)
        gander_sampler_add_prompt(c->sampler, state->tokens + first,
                                  state->position - ahead - first);
    TRY(choose_token(c, state, logits, n_left, err));
    c->n_generated++;
    c->n_thought += c->sections.current == SECTION_THOUGHT;
    c->piece.finish = finish_of(c, room);
    write_text(c, state);
    return GANDER_OK;
}
