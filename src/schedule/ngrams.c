#include "schedule/ngrams.h"

enum {
    GRAM = 3, /* The fewest tokens that must match. */
    HASH_BITS = 14,
    MOST_CANDIDATES = 16,
    LONGEST_MATCH = 32, /* A match of this length is good enough to end the search. */
};

static const float LEARNING_RATE = 0.125f;

static size_t class_of(size_t match)
{
    return match < 4 ? 0 : match < 6 ? 1 : match < 8 ? 2 : match < 12 ? 3 : 4;
}

static float chance_of(const NgramIndex *index, size_t match)
{
    static const float expected[N_MATCH_CLASSES] = {0.25f, 0.4f, 0.55f, 0.7f, 0.85f};
    return expected[class_of(match)] + index->surprise[class_of(match)];
}

static size_t hash_before(const int32_t *tokens, size_t end)
{
    uint32_t hash = 0;
    for (size_t i = end - GRAM; i < end; i++)
        hash = (hash + (uint32_t)tokens[i]) * 0x9e3779b1u;
    return hash >> (32 - HASH_BITS);
}

static size_t match_length(const int32_t *tokens, size_t source, size_t end)
{
    size_t length = 0;
    while (length < min_size(source, LONGEST_MATCH) &&
           tokens[source - 1 - length] == tokens[end - 1 - length])
        length++;
    return length;
}

/* Looks for a longer match than the current one. Among equals, the latest wins. */
static void find_source(NgramIndex *index, const int32_t *tokens, size_t end)
{
    size_t candidate = index->earlier[end];
    for (size_t i = 0; candidate && i < MOST_CANDIDATES && index->match < LONGEST_MATCH; i++) {
        size_t length = match_length(tokens, candidate, end);
        if (length >= GRAM && length > index->match) {
            index->source = candidate;
            index->match = length;
        }
        candidate = index->earlier[candidate];
    }
}

static void learn(NgramIndex *index, const int32_t *tokens, size_t position)
{
    bool right = tokens[index->source] == tokens[position];
    index->surprise[class_of(index->match)] +=
        LEARNING_RATE * ((float)right - chance_of(index, index->match));
    index->source++;
    index->match = right ? index->match + 1 : 0;
}

/* Indexes the new tokens. Repetition within a prompt says little about repetition in its reply, so
 * only the reply's tokens adjust the chances. */
static void catch_up(NgramIndex *index, const int32_t *tokens, size_t n_tokens)
{
    bool is_prompt = index->n_seen == 0;
    while (index->n_seen < n_tokens) {
        if (index->match)
            learn(index, tokens, index->n_seen);
        size_t end = ++index->n_seen;
        if (end < GRAM)
            continue;
        uint32_t *latest = &index->latest[hash_before(tokens, end)];
        index->earlier[end] = *latest;
        *latest = (uint32_t)end;
        if (!is_prompt || end == n_tokens)
            find_source(index, tokens, end);
    }
}

DraftTokens ngrams_propose(NgramIndex *index, const int32_t *tokens, size_t n_tokens)
{
    DraftTokens draft = {0};
    if (n_tokens >= UINT32_MAX || !RESERVE(index->earlier, index->capacity, n_tokens + 1) ||
        (!index->latest &&
         !(index->latest = mem_alloc((size_t)1 << HASH_BITS, sizeof *index->latest))))
        return draft;
    catch_up(index, tokens, n_tokens);
    for (float chance = 1; index->match && draft.count < LONGEST_DRAFT; draft.count++) {
        size_t from = index->source + draft.count; /* In a short cycle, this lies in the draft. */
        draft.tokens[draft.count] = from < n_tokens ? tokens[from] : draft.tokens[from - n_tokens];
        draft.chances[draft.count] = chance *= chance_of(index, index->match + draft.count);
    }
    return draft;
}

void ngrams_free(NgramIndex *index)
{
    free(index->latest);
    free(index->earlier);
    *index = (NgramIndex){0};
}
