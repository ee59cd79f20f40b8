/* Finds stop strings in a stream of text, holding back what may yet become one. */
#ifndef GENERATE_STOPS_H
#define GENERATE_STOPS_H

#include "base/memory.h"

typedef struct Stops {
    const char **texts;
    size_t count;
    char *held, *released;
    size_t n_held;
    size_t matched; /* Which text was found. */
} Stops;

/* Copies the texts into `arena`. At most `longest_addition` bytes are added between releases. */
gander_status stops_init(Stops *stops, const char *const *texts, size_t count,
                         size_t longest_addition, Arena *arena, gander_error *err);

void stops_add(Stops *stops, const char *text, size_t length);

/* Moves the text that is certain to stops->released, ends it with NUL, and gives its length. That
 * is the text before a whole or possible stop string; `at_end`, a possible one is released too.
 * Returns whether a stop string is complete. */
bool stops_release(Stops *stops, bool at_end, size_t *length);

#endif
