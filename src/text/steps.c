#include "text/steps.h"
#include "text/character_map.h"
#include "text/spelling.h"

#include <stdio.h>

/* Regular expressions, as tokenizer files write them. PCRE2 runs them over text that need not be
 * valid UTF-8. */

/* Unicode's white space. PCRE2's own \s also takes U+180E, which left that set in 2013. */
#define SPACES "\\t-\\r\\x85\\p{Z}"

/* If `source` begins with a script, as in \p{Han}, appends it and returns its length. Since 10.40,
 * PCRE2 takes a bare name to include the punctuation that is used with the script, and has "sc:"
 * for the script alone. Only PCRE2 knows which names are scripts. */
static size_t translate_script(Text source, TextBuffer *out)
{
    enum { OPENING = sizeof "\\p{" - 1, LONGEST = 40 };
    const char *close = memchr(source.bytes, '}', min_size(source.length, LONGEST));
    if (!close ||
        !(text_starts_with(source, text_of("\\p{")) || text_starts_with(source, text_of("\\P{"))))
        return 0;
    size_t length = (size_t)(close - source.bytes) + 1, offset;
    char strict[LONGEST + 8];
    snprintf(strict, sizeof strict, "%.*ssc:%.*s", OPENING, source.bytes, (int)(length - OPENING),
             source.bytes + OPENING);
    int code;
    Pattern *trial =
        pcre2_compile((PCRE2_SPTR)strict, PCRE2_ZERO_TERMINATED, PCRE2_UTF, &code, &offset, NULL);
    out->failed |= !trial && code == PCRE2_ERROR_HEAP_FAILED;
    if (!trial)
        return 0;
    pcre2_code_free(trial);
    append_string(out, strict);
    return length;
}

static void open_group_at(TextBuffer *out, size_t at)
{
    const Text opening = text_of("(?:");
    size_t moved = out->length - at;
    text_buffer_append(out, opening);
    if (out->failed)
        return;
    memmove(out->bytes + at + opening.length, out->bytes + at, moved);
    memcpy(out->bytes + at, opening.bytes, opening.length);
}

/* Rewrites what the two dialects read differently. A class that ends by subtracting another,
 * [A&&[^B]], becomes a look behind: (?:[A](?<![B])). False where PCRE2 has no equivalent: other
 * nested classes, and \h, which is a hex digit in one and a blank in the other. */
static bool translate(Text source, TextBuffer *out)
{
    enum { OUTSIDE, IN_CLASS, IN_SUBTRACTED } place = OUTSIDE;
    size_t class_start = 0;
    while (source.length) {
        size_t taken = translate_script(source, out);
        if (taken) {
            source = text_from(source, taken);
            continue;
        }
        taken = source.bytes[0] == '\\' && source.length > 1 ? 2 : 1;
        Text item = text_slice(source, 0, taken);
        if (place == IN_CLASS && text_starts_with(source, text_of("&&[^"))) {
            open_group_at(out, class_start);
            item = text_of("](?<![");
            taken = 4;
            place = IN_SUBTRACTED;
        } else if (place == IN_SUBTRACTED && text_starts_with(source, text_of("]]"))) {
            item = text_of("]))");
            taken = 2;
            place = OUTSIDE;
        } else if (text_is(item, "\\h") || text_is(item, "\\H") ||
                   (place == IN_SUBTRACTED && item.bytes[0] == ']') ||
                   (place != OUTSIDE &&
                    (item.bytes[0] == '[' || text_starts_with(source, text_of("&&"))))) {
            return false;
        } else if (item.bytes[0] == '[' || item.bytes[0] == ']') {
            place = item.bytes[0] == '[' ? IN_CLASS : OUTSIDE;
            class_start = out->length;
        } else if (text_is(item, "\\s")) {
            item = text_of(place != OUTSIDE ? SPACES : "[" SPACES "]");
        } else if (text_is(item, "\\S") && place == OUTSIDE) {
            item = text_of("[^" SPACES "]");
        }
        source = text_from(source, taken);
        text_buffer_append(out, item);
    }
    return true;
}

/* `written` is the pattern as its file has it, for messages. */
static gander_status compile(Text source, Text written, uint32_t options, Pattern **out,
                             gander_error *err)
{
    int code;
    size_t offset;
    *out = pcre2_compile((PCRE2_SPTR)source.bytes, source.length, options | PCRE2_UTF, &code,
                         &offset, NULL);
    if (*out) {
        pcre2_jit_compile(*out, PCRE2_JIT_COMPLETE); /* If this fails, PCRE2 interprets. */
        return GANDER_OK;
    }
    if (code == PCRE2_ERROR_HEAP_FAILED)
        return FAIL_MEMORY(err);
    PCRE2_UCHAR cause[128];
    pcre2_get_error_message(code, cause, sizeof cause);
    return FAIL_UNSUPPORTED(err, "the pattern \"%.*s\" (%s)", TEXT_SHOWN(written),
                            (const char *)cause);
}

/* `source` is in the dialect of Oniguruma, which the `tokenizers` package uses, or with
 * `is_literal` it is plain text. */
static gander_status pattern_compile(Text source, bool is_literal, Pattern **out, gander_error *err)
{
    /* In Oniguruma, ^ and $ match at every line. */
    const uint32_t options =
        PCRE2_UCP | PCRE2_MULTILINE | PCRE2_DOLLAR_ENDONLY | PCRE2_NEVER_BACKSLASH_C;
    *out = NULL;
    if (is_literal)
        return compile(source, source, PCRE2_LITERAL, out, err);
    TextBuffer translated = {0};
    gander_status status = translate(source, &translated)
                               ? text_buffer_status(&translated, err)
                               : FAIL_UNSUPPORTED(err, "a character class in the pattern \"%.*s\"",
                                                  TEXT_SHOWN(source));
    if (status == GANDER_OK)
        status = compile(text_buffer_view(&translated), source, options, out, err);
    free(translated.bytes);
    return status;
}

typedef struct Match {
    size_t start, end;
    bool found;
} Match;

/* Each run is validated here, once. Left to PCRE2, every match would validate all the rest. */
static void enter_run(Search *search, size_t start)
{
    search->at = search->run_start = start;
    search->run_end = start + utf8_valid_length(text_from(search->text, start));
}

static gander_status search_start(Search *search, const Pattern *pattern, Text text,
                                  gander_error *err)
{
    enum { BASE_STEPS = 10000000, STEPS_PER_BYTE = 16 };
    if (!search->match)
        search->match = pcre2_match_data_create(1, NULL);
    if (!search->limits)
        search->limits = pcre2_match_context_create(NULL);
    if (!search->match || !search->limits)
        return FAIL_MEMORY(err);
    /* Enough to back out of a text that is all spaces, too little for a pattern that runs away. */
    size_t steps = BASE_STEPS + STEPS_PER_BYTE * text.length;
    pcre2_set_match_limit(search->limits, (uint32_t)min_size(steps, UINT32_MAX));
    search->pattern = pattern;
    search->text = text;
    enter_run(search, 0);
    return GANDER_OK;
}

static gander_status search_run(Search *search, Match *out, gander_error *err)
{
    Text run = text_slice(search->text, search->run_start, search->run_end);
    uint32_t options = PCRE2_NO_UTF_CHECK | (search->run_start > 0 ? PCRE2_NOTBOL : 0) |
                       (search->run_end < search->text.length ? PCRE2_NOTEOL : 0);
    int code = pcre2_match(search->pattern, (PCRE2_SPTR)run.bytes, run.length,
                           search->at - search->run_start, options, search->match, search->limits);
    if (code == PCRE2_ERROR_JIT_STACKLIMIT) /* A repeated group in a long word needs the heap. */
        code = pcre2_match(search->pattern, (PCRE2_SPTR)run.bytes, run.length,
                           search->at - search->run_start, options | PCRE2_NO_JIT, search->match,
                           search->limits);
    if (code == PCRE2_ERROR_NOMATCH)
        return GANDER_OK;
    if (code == PCRE2_ERROR_NOMEMORY)
        return FAIL_MEMORY(err);
    if (code < 0)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "the tokenizer's pattern backtracks too far in this text; encode it in parts");
    const size_t *range = pcre2_get_ovector_pointer(search->match);
    *out = (Match){search->run_start + range[0], search->run_start + range[1], true};
    search->at = out->end;
    if (out->start == out->end && out->end < search->run_end) /* Or it would match here forever. */
        search->at += utf8_first(text_from(search->text, out->end)).length;
    return GANDER_OK;
}

/* No match holds a byte that is not UTF-8. Past the last match, it gives the empty range at the end
 * of the text. */
static gander_status search_next(Search *search, Match *out, gander_error *err)
{
    *out = (Match){search->text.length, search->text.length, false};
    for (;;) {
        if (search->at < search->run_end)
            TRY(search_run(search, out, err));
        if (out->found || search->run_end == search->text.length)
            return GANDER_OK;
        enter_run(search, search->run_end + 1);
    }
}

static void search_free(Search *search)
{
    pcre2_match_data_free(search->match);
    pcre2_match_context_free(search->limits);
    *search = (Search){0};
}

/* ---- Steps ---- */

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

gander_status steps_add_map(Steps *steps, Text map, gander_error *err)
{
    if (map.length == 0)
        return GANDER_OK;
    TRY(character_map_check(map, err));
    return steps_add(steps, (Step){.kind = STEP_MAP, .text = map}, err);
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

static gander_status map_characters(void *self, Piece piece, gander_error *err)
{
    StepStage *stage = self;
    for (Text rest = piece.text; rest.length;) {
        rest = text_from(rest, character_map_apply(stage->step->text, rest, &stage->rewritten));
        TRY(check_rewritten(stage, err));
    }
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
        [STEP_NORMALIZE] = normalize, [STEP_MAP] = map_characters, [STEP_PREFIX] = prefix,
        [STEP_REPLACE] = replace,     [STEP_SPLIT] = split,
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
