/* Follows a chat's reply through its thought, answer and tool calls, as far as the generator must
 * know them: the caller's stop strings apply only to the answer, and a thought may have a budget.
 */
#ifndef GENERATE_SECTIONS_H
#define GENERATE_SECTIONS_H

#include "base/buffer.h"
#include "gander/generate.h"

#define THINK_OPENING "<think>"
#define THINK_CLOSING "</think>"
#define CHANNEL_MARKER "<|channel>"
#define CHANNEL_OPENING CHANNEL_MARKER "thought"
#define CHANNEL_CLOSING "<channel|>"

/* What a thought lies between. Gemma 4 writes it in a channel. */
typedef enum ThoughtTags { THOUGHT_THINK, THOUGHT_CHANNEL } ThoughtTags;

static inline const char *thought_opening(ThoughtTags tags)
{
    return tags == THOUGHT_CHANNEL ? CHANNEL_OPENING : THINK_OPENING;
}

static inline const char *thought_closing(ThoughtTags tags)
{
    return tags == THOUGHT_CHANNEL ? CHANNEL_CLOSING : THINK_CLOSING;
}

typedef enum Section {
    SECTION_ANSWER,
    SECTION_START, /* The reply may yet open a thought. */
    SECTION_THOUGHT,
    SECTION_CALL,
} Section;

/* Its strings are constants. A zeroed one stands for a reply that is all answer. */
struct gander_reply_format {
    Section first;
    ThoughtTags thought_tags;
    bool skips_bracket;     /* A leading ">" ends the prompt's unfinished tag. */
    bool skips_space;       /* Leading white space is not part of the answer. */
    size_t thinking_budget; /* In tokens; 0 for none. */
    size_t n_stops;         /* This many of the last stop strings are the format's own. */
    const char *call_opening, *call_closing; /* NULL unless calls lie between two tags. */
    /* With strict tools: from the `trigger` on, the reply follows `call_grammar` until that is
     * complete. The grammar begins with the trigger. */
    const char *trigger;
    const gander_grammar *call_grammar;
};

/* A copy that may outlive the turn that made the format. NULL when out of memory. */
const gander_reply_format *reply_format_copy(const gander_reply_format *format, Arena *arena);

typedef struct Sections {
    gander_reply_format format; /* Its `skips_` fields are kept up to date. */
    Section current;
    size_t n_matched; /* How many bytes have come of the tag that ends the current section. */
} Sections;

Sections sections_begin(const gander_reply_format *format); /* `format` may be NULL. */

/* Takes the reply's next byte, and returns whether it belongs to the answer. */
bool sections_take(Sections *sections, char byte);

/* Whether a stop string names the tag that ends a thought or a call, and so is meant for those. */
bool sections_end_at(const Sections *sections, const char *stop);

#endif
