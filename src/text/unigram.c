#include "text/unigram.h"

#include "base/utf8.h"

#include <math.h>

enum {
    UNKNOWN_PENALTY = 10, /* Below the lowest score of any piece. */
    LONGEST_PIECE = 512,  /* Each character of a text may cost so many steps. */
};

gander_status unigram_index(Unigram *unigram, const Vocabulary *vocabulary, int32_t unknown,
                            const int32_t byte_ids[256], gander_error *err)
{
    if (vocabulary_kind(vocabulary, unknown) == TOKEN_PADDING)
        return FAIL_UNSUPPORTED(err, "a Unigram model without an unknown token");
    float lowest = 0;
    for (int32_t id = 0; (size_t)id < vocabulary->count; id++) {
        Text key = vocabulary_key(vocabulary, id), text = vocabulary_text(vocabulary, id);
        bool is_byte = text.length == 1 && byte_ids[(uint8_t)*text.bytes] == id;
        if (vocabulary_kind(vocabulary, id) != TOKEN_NORMAL || id == unknown || is_byte ||
            vocabulary_find(vocabulary, key) != id)
            continue;
        if (key.length > LONGEST_PIECE)
            return FAIL_UNSUPPORTED(err, "a Unigram piece of over %d bytes", LONGEST_PIECE);
        if (!isfinite(vocabulary->tokens[id].score))
            return FAIL_DAMAGED(err, "the piece \"%.*s\" has no finite score", TEXT_SHOWN(key));
        lowest = fminf(lowest, vocabulary->tokens[id].score);
        TRY(trie_insert(&unigram->pieces, key, id, err));
    }
    unigram->unknown = unknown;
    unigram->unknown_score = lowest - UNKNOWN_PENALTY;
    unigram->byte_ids = byte_ids;
    for (size_t byte = 0; byte <= UINT8_MAX; byte++)
        if (byte_ids[byte] < 0)
            unigram->byte_ids = NULL;
    return GANDER_OK;
}

/* The best split so far of the bytes before some place, and its last piece. Doubles hold sums of
 * the scores exactly, so that two splits into the same pieces tie. */
typedef struct BestPath {
    double score;
    int32_t id;
    uint32_t length; /* 0 where no split ends. */
} BestPath;

/* Of splits that tie, the first to be offered stays. */
static void offer(BestPath *from, size_t length, int32_t id, float score)
{
    BestPath *to = from + length;
    if (!to->length || from->score + score > to->score)
        *to = (BestPath){from->score + score, id, (uint32_t)length};
}

/* Viterbi's search, up to the first place that no piece spans, which every split must pass. Sets
 * *end to that place. */
static gander_status find_paths(UnigramStage *stage, Text text, size_t *end, gander_error *err)
{
    const Unigram *unigram = stage->unigram;
    size_t at = 0, n_cleared = 0;
    *end = 0;
    do {
        Text rest = text_from(text, at);
        TrieMatch matches[LONGEST_PIECE];
        size_t n_matches = trie_prefixes(&unigram->pieces, rest, matches);
        size_t character = utf8_first(rest).length;
        *end =
            max_size(*end, at + max_size(character, n_matches ? matches[n_matches - 1].length : 0));
        if (!RESERVE(stage->paths, stage->capacity, *end + 1))
            return FAIL_MEMORY(err);
        while (n_cleared <= *end)
            stage->paths[n_cleared++] = (BestPath){0};
        bool is_known = false;
        for (const TrieMatch *m = matches; m < matches + n_matches; m++) {
            offer(&stage->paths[at], m->length, m->value,
                  stage->vocabulary->tokens[m->value].score);
            is_known |= m->length == character;
        }
        if (!is_known)
            offer(&stage->paths[at], character, unigram->unknown, unigram->unknown_score);
        at += character;
    } while (at < *end);
    return GANDER_OK;
}

static gander_status append_best_path(const UnigramStage *stage, Text text, gander_error *err)
{
    const Unigram *unigram = stage->unigram;
    IdList *out = stage->out;
    size_t first = out->count;
    for (size_t at = text.length; at; at -= stage->paths[at].length) {
        const BestPath *path = &stage->paths[at];
        if (path->id == unigram->unknown && unigram->byte_ids)
            for (size_t i = 1; i <= path->length; i++)
                TRY(id_list_append(out, unigram->byte_ids[(uint8_t)text.bytes[at - i]], err));
        else
            TRY(id_list_append(out, path->id, err));
    }
    for (size_t low = first, high = out->count - 1; low < high; low++, high--) {
        int32_t id = out->ids[low];
        out->ids[low] = out->ids[high];
        out->ids[high] = id;
    }
    return GANDER_OK;
}

gander_status unigram_stage_take(void *self, Piece piece, gander_error *err)
{
    UnigramStage *stage = self;
    IdList *out = stage->out;
    size_t first = out->count, kept = first;
    for (size_t at = 0, length; at < piece.text.length; at += length) {
        TRY(find_paths(stage, text_from(piece.text, at), &length, err));
        TRY(append_best_path(stage, text_slice(piece.text, at, at + length), err));
    }
    for (size_t i = first; i < out->count; i++) /* Unknown neighbours become one. */
        if (i == first || out->ids[i] != stage->unigram->unknown ||
            out->ids[kept - 1] != out->ids[i])
            out->ids[kept++] = out->ids[i];
    out->count = kept;
    return GANDER_OK;
}
