/* What happens to a text before it is made into tokens. Every normaliser and pre-tokenizer is a
 * list of a few kinds of step, each of which rewrites a piece or cuts it up. */
#ifndef TEXT_STEPS_H
#define TEXT_STEPS_H

#include "text/stage.h"
#include "text/unicode.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

typedef pcre2_code Pattern; /* Released with pcre2_code_free(). */

/* Walks over the matches in a text. Zeroed, it is ready to start; it may start many times. */
typedef struct Search {
    const Pattern *pattern;
    Text text;
    size_t run_start, run_end; /* The stretch of valid UTF-8 that is being searched. */
    size_t at;
    pcre2_match_data *match;
    pcre2_match_context *limits;
} Search;

enum { MAX_STEPS = 16 };

/* How GPT-2 finds words. */
#define GPT2_WORDS \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

typedef enum StepKind {
    STEP_NORMALIZE, /* To `form`. */
    STEP_MAP,       /* Through the character map `text`. */
    STEP_PREFIX,    /* Puts `text` before a piece. */
    STEP_REPLACE,   /* Each match of `source` by `text`. */
    STEP_SPLIT,     /* At the matches of `source`, as `behavior` says. */
} StepKind;

/* What a split makes of the matches. The gaps between them become pieces. */
typedef enum SplitBehavior {
    SPLIT_ISOLATED,      /* Each is a piece. */
    SPLIT_CONTIGUOUS,    /* Those that touch are one piece. */
    SPLIT_WITH_PREVIOUS, /* Each ends the gap before it. */
    SPLIT_WITH_NEXT,     /* Each begins the gap after it. */
    SPLIT_REMOVED,       /* They are dropped. */
    SPLIT_ONLY_MATCHES,  /* Each is a piece, and the gaps are dropped instead. */
} SplitBehavior;

typedef struct Step {
    StepKind kind;
    NormalForm form;
    SplitBehavior behavior;
    Text text, source;
    bool on_byte_level;  /* A split sees GPT-2's printable character for each byte. */
    bool is_literal;     /* `source` is plain text, and no regular expression. */
    bool first_only;     /* Only the first piece of a text gets the prefix. */
    bool unless_present; /* A piece that begins with the prefix gets no second one. */
    Pattern *pattern;    /* Made from `source` by steps_add(). */
} Step;

/* A zeroed Steps does nothing. */
typedef struct Steps {
    Step items[MAX_STEPS];
    size_t count;
    Arena texts;
} Steps;

/* The step's texts need last only for the call. */
gander_status steps_add(Steps *steps, Step step, gander_error *err);
gander_status steps_add_split(Steps *steps, const char *source, gander_error *err);
gander_status steps_add_leading_space(Steps *steps, gander_error *err); /* Unless there is one. */
gander_status steps_add_nfc(Steps *steps, gander_error *err);
gander_status steps_add_map(Steps *steps, Text map, gander_error *err); /* Unless it is empty. */
void steps_free(Steps *steps);

/* Steps at work on one text, each with its own scratch space. */
typedef struct StepChain {
    struct StepStage {
        const Step *step;
        const struct StepChain *chain;
        Stage next;
        TextBuffer rewritten;
        Search search;
    } stages[MAX_STEPS];
    size_t count;
    Stage first;
    size_t longest; /* The most bytes that a step may make of the current piece. */
} StepChain;

/* Returns a stage that takes pieces through all of `steps`, and then to `next`. */
Stage step_chain_start(StepChain *chain, const Steps *steps, Stage next);
void step_chain_free(StepChain *chain);

#endif
