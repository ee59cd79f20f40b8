#include "text/steps.h"

#include "text/spelling.h"

typedef struct StepStage StepStage;

gander_status steps_add(Steps *steps, Step step, gander_error *err)
{
    if (steps->count == MAX_STEPS)
        return FAIL_UNSUPPORTED(err, "a sequence of more than %d steps", MAX_STEPS);
    step.text.bytes = arena_string(&steps->texts, step.text.bytes, step.text.length);
    if (!step.text.bytes)
        return FAIL_MEMORY(err);
    if (step.kind == STEP_REPLACE || step.kind == STEP_SPLIT)
        TRY(pattern_compile(step.source, step.is_literal, &step.pattern, err));
    step.source = (Text){0};
    steps->items[steps->count++] = step;
    return GANDER_OK;
}

gander_status steps_add_split(Steps *steps, const char *source, gander_error *err)
{
    return steps_add(steps, (Step){.kind = STEP_SPLIT, .source = text_of(source)}, err);
}

gander_status steps_add_leading_space(Steps *steps, gander_error *err)
{
    const Step step = {.kind = STEP_PREFIX, .text = text_of(" "), .unless_present = true};
    return steps_add(steps, step, err);
}

gander_status steps_add_nfc(Steps *steps, gander_error *err)
{
    return steps_add(steps, (Step){.kind = STEP_NORMALIZE, .form = FORM_NFC}, err);
}

void steps_free(Steps *steps)
{
    for (size_t i = 0; i < steps->count; i++)
        pcre2_code_free(steps->items[i].pattern);
    arena_free(&steps->texts);
    steps->count = 0;
}

/* Steps that each double a text would soon fill any memory. NFKC makes 11 bytes of one at most. */
enum { MOST_GROWTH = 32 };

static gander_status enter_chain(void *self, Piece piece, gander_error *err)
{
    StepChain *chain = self;
    chain->longest = MOST_GROWTH * piece.text.length;
    return chain->first.take(chain->first.self, piece, err);
}

static gander_status check_rewritten(const StepStage *stage, gander_error *err)
{
    if (stage->rewritten.length > stage->chain->longest)
        return FAIL_UNSUPPORTED(err, "a tokenizer that makes a text over %d times as long",
                            MOST_GROWTH);
    return text_buffer_status(&stage->rewritten, err);
}

/* Hands on what `piece` has been rewritten to, and clears the way for the next. */
static gander_status give_rewritten(StepStage *stage, Piece piece, gander_error *err)
{
    TRY(check_rewritten(stage, err));
    piece.text = text_buffer_view(&stage->rewritten);
    piece.own = NULL;
    stage->rewritten.length = 0;
    return stage_give(stage->next, piece, 0, piece.text.length, err);
}

static gander_status normalize(void *self, Piece piece, gander_error *err)
{
    StepStage *stage = self;
    TRY(unicode_normalize(piece.text, stage->step->form, &stage->rewritten, err));
    return give_rewritten(stage, piece, err);
}

static gander_status prefix(void *self, Piece piece, gander_error *err)
{
    StepStage *stage = self;
    const Step *step = stage->step;
    bool is_due = piece.is_first || !step->first_only;
    if (is_due && !(step->unless_present && text_starts_with(piece.text, step->text)))
        text_buffer_append(&stage->rewritten, step->text);
    text_buffer_append(&stage->rewritten, piece.text);
    return give_rewritten(stage, piece, err);
}

static gander_status replace(void *self, Piece piece, gander_error *err)
{
    StepStage *stage = self;
    TRY(search_start(&stage->search, stage->step->pattern, piece.text, err));
    Match match = {0};
    do {
        size_t done = match.end;
        TRY(search_next(&stage->search, &match, err));
        text_buffer_append(&stage->rewritten, text_slice(piece.text, done, match.start));
        if (match.found)
            text_buffer_append(&stage->rewritten, stage->step->text);
        TRY(check_rewritten(stage, err));
    } while (match.found);
    return give_rewritten(stage, piece, err);
}

/* A place in a piece's byte-level spelling, and the byte of the piece that it stands for. */
typedef struct ByteLevelCursor {
    size_t spelled, byte;
} ByteLevelCursor;

static size_t byte_at(Text spelled, size_t offset, ByteLevelCursor *cursor)
{
    for (; cursor->spelled < offset; cursor->byte++)
        cursor->spelled += utf8_first(text_from(spelled, cursor->spelled)).length;
    return cursor->byte;
}

/* Hands on the pieces that are complete once `match` is known. *done is where they end, and
 * `gap` is where the match before it ended. */
static gander_status cut(const StepStage *stage, Piece piece, size_t gap, Match match, size_t *done,
                         gander_error *err)
{
    size_t start = *done;
    switch (stage->step->behavior) {
    case SPLIT_ISOLATED:
        TRY(stage_give(stage->next, piece, gap, match.start, err));
        return stage_give(stage->next, piece, match.start, match.end, err);
    case SPLIT_ONLY_MATCHES:
        return stage_give(stage->next, piece, match.start, match.end, err);
    case SPLIT_REMOVED:
        return stage_give(stage->next, piece, gap, match.start, err);
    case SPLIT_WITH_PREVIOUS:
        return stage_give(stage->next, piece, gap, match.end, err);
    case SPLIT_WITH_NEXT:
        *done = match.start;
        return stage_give(stage->next, piece, start, match.start, err);
    case SPLIT_CONTIGUOUS:
        if (match.found && match.start == gap)
            break;
        *done = match.start;
        TRY(stage_give(stage->next, piece, start, gap, err));
        return stage_give(stage->next, piece, gap, match.start, err);
    }
    return GANDER_OK;
}

static gander_status split(void *self, Piece piece, gander_error *err)
{
    StepStage *stage = self;
    Text searched = piece.text;
    if (stage->step->on_byte_level) {
        stage->rewritten.length = 0;
        spelling_write_byte_level(piece.text, &stage->rewritten);
        TRY(text_buffer_status(&stage->rewritten, err));
        searched = text_buffer_view(&stage->rewritten);
    }
    TRY(search_start(&stage->search, stage->step->pattern, searched, err));
    ByteLevelCursor cursor = {0};
    Match match = {0};
    size_t done = 0;
    do {
        size_t gap = match.end;
        TRY(search_next(&stage->search, &match, err));
        if (stage->step->on_byte_level) {
            match.start = byte_at(searched, match.start, &cursor);
            match.end = byte_at(searched, match.end, &cursor);
        }
        TRY(cut(stage, piece, gap, match, &done, err));
    } while (match.found);
    return GANDER_OK;
}

Stage step_chain_start(StepChain *chain, const Steps *steps, Stage next)
{
    static gander_status (*const take[])(void *, Piece, gander_error *) = {
        [STEP_NORMALIZE] = normalize,
        [STEP_PREFIX] = prefix,
        [STEP_REPLACE] = replace,
        [STEP_SPLIT] = split,
    };
    chain->count = steps->count;
    for (size_t i = steps->count; i-- > 0;) {
        chain->stages[i] = (StepStage){.step = &steps->items[i], .chain = chain, .next = next};
        next = (Stage){take[steps->items[i].kind], &chain->stages[i]};
    }
    chain->first = next;
    return steps->count ? (Stage){enter_chain, chain} : next;
}

void step_chain_free(StepChain *chain)
{
    for (size_t i = 0; i < chain->count; i++) {
        free(chain->stages[i].rewritten.bytes);
        search_free(&chain->stages[i].search);
    }
    chain->count = 0;
}
