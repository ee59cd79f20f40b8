/* Finds stop strings in a stream of text, holding back what may yet become one. */
#ifndef GENERATE_STOPS_H
#define GENERATE_STOPS_H

#include "base/text.h"

/* What is known of a byte of the stream. */
enum {
    BYTE_HIDDEN = 1,     /* It spells a special token, and is never released. */
    BYTE_NO_START = 2,   /* No stop string begins here. */
    BYTE_NO_END = 4,     /* No stop string ends here. */
    BYTE_NOT_ANSWER = 8, /* No stop string that is only for the answer ends here. */
};

typedef struct Stops {
    const char **texts;
    bool *is_for_answer; /* Of each text. They start out false. */
    size_t count;
    char *held, *released;
    uint8_t *flags; /* Of each byte that is held. */
    size_t n_held;
    size_t matched; /* Which text was found. */
} Stops;

/* Copies the texts into `arena`. At most `longest_addition` bytes are added between releases. */
gander_status stops_init(Stops *stops, const char *const *texts, size_t count,
                         size_t longest_addition, Arena *arena, gander_error *err);

void stops_add(Stops *stops, char byte, unsigned flags);

/* Whether a stop string holds the spelling of a special token, or is the start of it. */
bool stops_mention(const Stops *stops, Text spelling);

/* Moves the text that is certain to stops->released, ends it with NUL, and gives its length. That
 * is the text before a whole or possible stop string; `at_end`, a possible one is released too.
 * Returns whether a stop string is complete. */
bool stops_release(Stops *stops, bool at_end, size_t *length);

#endif
