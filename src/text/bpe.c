#include "text/bpe.h"

#include "text/unicode.h"

enum { NONE = -1 };

/* A word is a linked list of these, so that a merge costs the same anywhere in it. */
typedef struct BpeSymbol {
    uint32_t start, end; /* Its bytes in the word. */
    int32_t id;          /* NONE if it is no token. */
    int32_t previous, next;
} BpeSymbol;

/* A merge that was possible when it was queued. */
typedef struct BpeMerge {
    float rank;   /* The lowest goes first. */
    int32_t left; /* The symbol that would swallow its neighbour. */
    uint32_t end; /* That neighbour's end. It no longer matches once either has merged. */
    int32_t id;
} BpeMerge;

void bpe_init(Bpe *bpe)
{
    *bpe = (Bpe){.unknown = NONE};
    for (size_t byte = 0; byte < COUNT_OF(bpe->byte_ids); byte++)
        bpe->byte_ids[byte] = NONE;
}

void bpe_free(Bpe *bpe)
{
    pair_map_free(&bpe->ranks);
    free(bpe->merged.ids);
}

gander_status bpe_add_merge(Bpe *bpe, const Vocabulary *vocabulary, Text joined, size_t left_length,
                            bool *is_valid, gander_error *err)
{
    int32_t left = vocabulary_find(vocabulary, text_slice(joined, 0, left_length));
    int32_t right = vocabulary_find(vocabulary, text_from(joined, left_length));
    int32_t whole = vocabulary_find(vocabulary, joined);
    *is_valid = left != NONE && right != NONE && whole != NONE;
    if (!*is_valid)
        return GANDER_OK;
    if (!pair_map_put(&bpe->ranks, left, right, (int32_t)bpe->merged.count))
        return FAIL_MEMORY(err);
    return id_list_append(&bpe->merged, whole, err);
}

/* The queue of merges is a binary heap. */

static bool goes_before(const BpeMerge *a, const BpeMerge *b)
{
    return a->rank < b->rank || (a->rank == b->rank && a->left < b->left);
}

static void heap_push(BpeStage *stage, BpeMerge merge)
{
    size_t at = stage->heap_size++;
    for (; at > 0 && goes_before(&merge, &stage->heap[(at - 1) / 2]); at = (at - 1) / 2)
        stage->heap[at] = stage->heap[(at - 1) / 2];
    stage->heap[at] = merge;
}

static BpeMerge heap_pop(BpeStage *stage)
{
    BpeMerge *heap = stage->heap, best = heap[0], last = heap[--stage->heap_size];
    size_t at = 0;
    for (size_t child = 1; child < stage->heap_size; at = child, child = 2 * at + 1) {
        if (child + 1 < stage->heap_size && goes_before(&heap[child + 1], &heap[child]))
            child++;
        if (!goes_before(&heap[child], &last))
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return best;
}

/* Words never make a special token, or plain text could pose as one. */
static int32_t unless_special(const BpeStage *stage, int32_t id)
{
    return vocabulary_kind(stage->vocabulary, id) == TOKEN_SPECIAL ? NONE : id;
}

static int32_t find_token(const BpeStage *stage, Text key)
{
    return unless_special(stage, vocabulary_find(stage->vocabulary, key));
}

/* Queues the merge of symbol `left` with the next, if there is one. */
static void queue_merge(BpeStage *stage, Text word, int32_t left)
{
    if (left == NONE || stage->symbols[left].next == NONE)
        return;
    const BpeSymbol *first = &stage->symbols[left], *second = &stage->symbols[first->next];
    BpeMerge merge = {.left = left, .end = second->end, .id = NONE};
    if (stage->bpe->by_score) {
        merge.id = find_token(stage, text_slice(word, first->start, second->end));
        if (merge.id != NONE)
            merge.rank = -stage->vocabulary->tokens[merge.id].score;
    } else {
        int32_t rank = pair_map_get(&stage->bpe->ranks, first->id, second->id);
        if (rank != NONE)
            merge.id = unless_special(stage, stage->bpe->merged.ids[rank]);
        merge.rank = (float)rank;
    }
    if (merge.id != NONE)
        heap_push(stage, merge);
}

static void merge_symbols(BpeStage *stage, Text word)
{
    for (size_t i = 0; i < stage->n_symbols; i++)
        queue_merge(stage, word, (int32_t)i);
    while (stage->heap_size) {
        BpeMerge merge = heap_pop(stage);
        BpeSymbol *left = &stage->symbols[merge.left];
        if (left->next == NONE || stage->symbols[left->next].end != merge.end)
            continue;
        BpeSymbol *right = &stage->symbols[left->next];
        *left = (BpeSymbol){left->start, right->end, merge.id, left->previous, right->next};
        if (right->next != NONE)
            stage->symbols[right->next].previous = merge.left;
        right->next = NONE; /* This invalidates the merges that are queued for it. */
        queue_merge(stage, word, left->previous);
        queue_merge(stage, word, merge.left);
    }
}

static bool has_byte_tokens(const Bpe *bpe, Text text)
{
    for (size_t i = 0; i < text.length; i++)
        if (bpe->byte_ids[(uint8_t)text.bytes[i]] == NONE)
            return false;
    return true;
}

/* A character that the vocabulary cannot express at all is left out, as the `tokenizers` package
 * leaves it out. No such rule covers a byte that is not UTF-8, so that is an error. */
static gander_status make_symbols(BpeStage *stage, Text word, gander_error *err)
{
    const Bpe *bpe = stage->bpe;
    int32_t count = 0;
    size_t character_end = 0;
    bool is_utf8 = true;
    for (size_t start = 0, end; start < word.length; start = end) {
        if (start == character_end) {
            Character character = utf8_first(text_from(word, start));
            character_end += character.length;
            is_utf8 = character.code >= 0;
        }
        end = bpe->starts_from_bytes ? start + 1 : character_end;
        Text text = text_slice(word, start, end);
        int32_t id = find_token(stage, text);
        if (id != NONE || bpe->unknown != NONE || has_byte_tokens(bpe, text)) {
            stage->symbols[count] =
                (BpeSymbol){(uint32_t)start, (uint32_t)end, id, count - 1, count + 1};
            count++;
        } else if (!is_utf8) {
            return FAIL(err, GANDER_ERROR_ARGUMENT,
                        "the text has the byte 0x%02x, which is not UTF-8 and has no token; "
                        "convert the text to UTF-8",
                        (uint8_t)text.bytes[0]);
        }
    }
    if (count)
        stage->symbols[count - 1].next = NONE;
    stage->n_symbols = (size_t)count;
    return GANDER_OK;
}

static gander_status write_ids(const BpeStage *stage, Text word, gander_error *err)
{
    const Bpe *bpe = stage->bpe;
    bool after_unknown = false;
    for (int32_t i = stage->n_symbols ? 0 : NONE; i != NONE; i = stage->symbols[i].next) {
        const BpeSymbol *symbol = &stage->symbols[i];
        Text text = text_slice(word, symbol->start, symbol->end);
        bool is_unknown = symbol->id == NONE && !has_byte_tokens(bpe, text);
        if (symbol->id != NONE) {
            TRY(id_list_append(stage->out, symbol->id, err));
        } else if (!is_unknown) {
            for (size_t at = 0; at < text.length; at++)
                TRY(id_list_append(stage->out, bpe->byte_ids[(uint8_t)text.bytes[at]], err));
        } else if (!(bpe->fuse_unknown && after_unknown)) {
            TRY(id_list_append(stage->out, bpe->unknown, err));
        }
        after_unknown = is_unknown;
    }
    return GANDER_OK;
}

gander_status bpe_stage_take(void *self, Piece piece, gander_error *err)
{
    BpeStage *stage = self;
    const Text word = piece.text;
    int32_t whole = stage->bpe->ignore_merges ? find_token(stage, word) : NONE;
    if (whole != NONE)
        return id_list_append(stage->out, whole, err);
    if (word.length > INT32_MAX)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "the text is over 2 GiB; encode it in parts");
    /* The heap starts with a merge per symbol at most, and each one done adds one net. */
    if (!RESERVE(stage->symbols, stage->symbols_capacity, word.length) ||
        !RESERVE(stage->heap, stage->heap_capacity, 2 * word.length))
        return FAIL_MEMORY(err);
    TRY(make_symbols(stage, word, err));
    merge_symbols(stage, word);
    return write_ids(stage, word, err);
}

void bpe_stage_free(BpeStage *stage)
{
    free(stage->symbols);
    free(stage->heap);
}
