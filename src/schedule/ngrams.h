/* N-gram drafts. Where a sequence's last tokens have occurred before, the tokens that followed them
 * then are proposed, so that one step can check several. */
#ifndef SCHEDULE_NGRAMS_H
#define SCHEDULE_NGRAMS_H

#include "runtime/model.h"

enum { N_MATCH_CLASSES = 5 };

typedef struct DraftTokens {
    int32_t tokens[LONGEST_DRAFT];
    float chances[LONGEST_DRAFT]; /* The chance that this token and all before it are right. */
    size_t count;
} DraftTokens;

/* A zeroed NgramIndex has seen nothing. */
typedef struct NgramIndex {
    uint32_t *latest;  /* For an n-gram's hash, the position after its last occurrence. */
    uint32_t *earlier; /* For a position, the previous one whose n-gram has the same hash. */
    size_t capacity, n_seen;
    size_t source, match; /* The last `match` tokens also come before position `source`. */
    /* For each class of match lengths, how much more often than expected the next token agreed. */
    float surprise[N_MATCH_CLASSES];
} NgramIndex;

/* `tokens` is the whole sequence, which only grows. Each new token is compared with what would have
 * been proposed, so the chances adapt to the text even while no draft is used. */
DraftTokens ngrams_propose(NgramIndex *index, const int32_t *tokens, size_t n_tokens);
void ngrams_free(NgramIndex *index);

#endif
