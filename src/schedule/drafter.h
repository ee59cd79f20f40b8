/* Guesses a sequence's next tokens, so that one step can check several. The guesses come from an
 * earlier place where the same last tokens stood. Another source, such as a model's own draft head,
 * need only give tokens and their chances: checking them does not depend on where they came from.
 */
#ifndef SCHEDULE_DRAFTER_H
#define SCHEDULE_DRAFTER_H

#include "base/memory.h"

enum { LONGEST_DRAFT = 15, N_MATCH_CLASSES = 5 };

typedef struct Guess {
    int32_t tokens[LONGEST_DRAFT];
    float chances[LONGEST_DRAFT]; /* That this token and all before it are right. */
    size_t count;
} Guess;

/* A zeroed Drafter has seen nothing. */
typedef struct Drafter {
    uint32_t *latest;  /* By the hash of some tokens: the position after their last occurrence. */
    uint32_t *earlier; /* By position: the one before it with the same hash. */
    size_t capacity, n_seen;
    size_t source, match; /* The last `match` tokens also come before position `source`. */
    float surprise[N_MATCH_CLASSES]; /* How much more often than expected such matches went on. */
} Drafter;

/* `tokens` is the whole sequence, which only grows. Every token shows whether it would have been
 * guessed, so the chances follow the text even while no draft is used. */
Guess drafter_guess(Drafter *drafter, const int32_t *tokens, size_t n_tokens);
void drafter_free(Drafter *drafter);

#endif
