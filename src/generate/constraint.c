#include "generate/constraint.h"

#include "generate/sampler.h"
#include "grammar/lexicon.h"
#include "runtime/model.h"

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
    IdList ending; /* Its last token comes first. */
    gander_finish finish;
    /* Within a string most tokens lead back to one position, so its mask serves again. */
    Position allowed_at;
    bool allowed[];
};

gander_status constraint_create(const gander_model *model, const gander_grammar *grammar,
                                bool force_close, Constraint **out, gander_error *err)
{
    *out = NULL;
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
    gander_status status = matcher_status(&c->reader.matcher, err);
    if (status == GANDER_OK)
        *out = c;
    else
        constraint_free(c);
    return status;
}

void constraint_free(Constraint *c)
{
    if (!c)
        return;
    reader_free(&c->reader);
    free(c->ending.ids);
    free(c);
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

/* Draws a token, and reads it with `after`. One that would repeat a key is drawn again. */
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

gander_status constraint_choose(Constraint *c, gander_sampler *sampler, const float *logits,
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

gander_finish constraint_finish(const Constraint *c)
{
    return c->finish;
}
