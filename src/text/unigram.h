/* SentencePiece's Unigram model, which splits a text into the pieces whose scores add up to the
 * most. */
#ifndef TEXT_UNIGRAM_H
#define TEXT_UNIGRAM_H

#include "text/trie.h"
#include "text/vocabulary.h"

/* A zeroed Unigram is not in use. */
typedef struct Unigram {
    bool is_used;
    Trie pieces;
    int32_t unknown; /* It stands for a run of characters that no piece has. */
    float unknown_score;
    const int32_t *byte_ids; /* With byte fallback, these spell such characters. Otherwise NULL. */
} Unigram;

/* Call it once the vocabulary is complete. `byte_ids` has each byte's token, or -1, and must
 * outlive the Unigram. */
gander_status unigram_index(Unigram *unigram, const Vocabulary *vocabulary, int32_t unknown,
                            const int32_t byte_ids[256], gander_error *err);

/* The last stage of encoding. The caller sets the first three members, and frees `paths`. */
typedef struct UnigramStage {
    const Unigram *unigram;
    const Vocabulary *vocabulary;
    IdList *out;
    struct BestPath *paths;
    size_t capacity;
} UnigramStage;

gander_status unigram_stage_take(void *self, Piece piece, gander_error *err);

#endif
