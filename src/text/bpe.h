/* Byte-pair encoding: a word starts as single symbols, and the best pair of neighbours is merged
 * until no pair makes a token. */
#ifndef TEXT_BPE_H
#define TEXT_BPE_H

#include "text/trie.h"
#include "text/vocabulary.h"

typedef struct Bpe {
    bool starts_from_bytes; /* Rather than from characters. */
    bool ignore_merges;     /* A word that is a token is taken whole. */

    /* The best pair is the earliest in a list of merges. With `by_score`, it is the pair that
     * spells the token with the highest score. */
    bool by_score;
    PairMap ranks; /* From two ids to their place in the list. */
    IdList merged; /* The token that each merge makes. */

    /* A symbol that is no token becomes the tokens of its bytes, or else `unknown`, or else
     * nothing. Each id is -1 where there is none. */
    int32_t byte_ids[256], unknown;
    bool fuse_unknown; /* A run of unknown symbols gives one token. */
} Bpe;

void bpe_init(Bpe *bpe);
void bpe_free(Bpe *bpe);

/* Appends a merge, given as the keys of its two halves, end to end. False in *is_valid if a half,
 * or the whole, is no token. */
gander_status bpe_add_merge(Bpe *bpe, const Vocabulary *vocabulary, Text joined, size_t left_length,
                            bool *is_valid, gander_error *err);

/* The stage that appends the tokens of each word to `out`, in time n log n. The fields after
 * `out` are scratch space, and start zeroed. */
typedef struct BpeStage {
    const Bpe *bpe;
    const Vocabulary *vocabulary;
    IdList *out;
    struct BpeSymbol *symbols;
    size_t n_symbols, symbols_capacity;
    struct BpeMerge *heap;
    size_t heap_size, heap_capacity;
} BpeStage;

gander_status bpe_stage_take(void *self, Piece piece, gander_error *err);
void bpe_stage_free(BpeStage *stage);

#endif
