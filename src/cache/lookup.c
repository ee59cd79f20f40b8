/* Finding the longest prefix of a prompt that the cache can supply. A snapshot serves its own
 * position, and any earlier one that it can be rewound to. */
#include "cache/cache.h"

/* A file is worth reading only for a prefix of at least 1/LEAST_FILE_SHARE of its tokens. */
enum { LEAST_FILE_SHARE = 64 };

static bool serves(const PrefixCache *cache, const Entry *entry, const Query *query,
                   size_t position)
{
    if (!entry || (entry->shifted_at && entry->kept != query->kept))
        return false;
    size_t depth = entry->node->depth;
    if (position == query->n_tokens && query->needs_logits &&
        !(depth == position && entry->has_logits))
        return false;
    if (entry->state)
        return state_reaches(entry->state, position);
    bool can_be_cut = cache->model->info.state_bytes == 0 && position >= entry->shifted_at &&
                      position * LEAST_FILE_SHARE >= depth;
    return entry->file.bytes && entry->unreadable_in != cache->n_lookups &&
           (depth == position || can_be_cut);
}

/* An entry at or below `top`, but not below `searched`; one in memory if there is one. */
static Entry *search(const PrefixCache *cache, Node *top, const Node *searched, const Query *query,
                     size_t position)
{
    Entry *in_file = NULL;
    for (Node *node = top; node; node = tree_next(top, node, node != searched)) {
        if (!serves(cache, node->entry, query, position))
            continue;
        if (node->entry->state)
            return node->entry;
        in_file = in_file ? in_file : node->entry;
    }
    return in_file;
}

static Entry *latest_entry(const PrefixCache *cache, Node *node, const Query *query,
                           size_t *position)
{
    if (*position == query->n_tokens && query->needs_logits) {
        if (serves(cache, node->entry, query, *position))
            return node->entry;
        --*position; /* The last token is fed again, for its logits. */
    }
    for (const Node *searched = NULL; node->parent && *position; node = node->parent) {
        *position = min_size(*position, node->depth);
        Entry *entry = search(cache, node, searched, query, *position);
        if (entry)
            return entry;
        searched = node;
    }
    *position = 0;
    return NULL;
}

static gander_gap explain(const Node *node, size_t reused, size_t matched, size_t n_tokens)
{
    if (reused == n_tokens)
        return GANDER_GAP_NONE;
    if (reused == matched)
        return matched && (matched < node->depth || node->child) ? GANDER_GAP_DIVERGED
                                                                 : GANDER_GAP_NEW;
    for (; node->depth > reused; node = node->parent) {
        const Entry *entry = node->entry;
        if (entry && node->depth <= matched && !entry->state && !entry->file.bytes)
            return GANDER_GAP_EVICTED;
    }
    return GANDER_GAP_NO_SNAPSHOT;
}

Hit cache_lookup(PrefixCache *cache, const Query *query)
{
    Hit hit = {0};
    cache->n_lookups++;
    Node *node =
        tree_match(&cache->tree, query->salt, query->tokens, query->n_tokens, &hit.matched);
    gander_state *from_file = NULL;
    size_t position;
    Entry *entry;
    do { /* If a file fails, the next best is tried. */
        position = hit.matched;
        entry = latest_entry(cache, node, query, &position);
    } while (entry && !entry->state && !(from_file = cache_read_file(cache, entry)));
    if (entry) {
        entry->used = cache->clock;
        if (state_fork_at(from_file ? from_file : entry->state, position, &hit.state, NULL))
            position = 0;
    }
    hit.gap = explain(node, position, hit.matched, query->n_tokens);
    if (from_file)
        cache_adopt(cache, query->salt, from_file);
    return hit;
}
