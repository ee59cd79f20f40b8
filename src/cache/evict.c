/* Eviction. The first snapshot to go is the one that spares the least prefill for its size, and has
 * been unused longest. So the snapshots along one sequence thin out as they age. */
#include "cache/cache.h"

enum {
    MOST_GHOSTS = 256,
    STEP_TOKENS = 64, /* Any hit also spares a step and the wait for it, worth this many tokens. */
    BRANCH_WORTH = 4,
    YOUTH = 8, /* Added to each age, so that the last few requests count about alike. */
};

typedef enum Tier { IN_MEMORY, IN_FOLDER, GHOSTS } Tier;

static bool is_in(const Entry *entry, Tier tier)
{
    if (!entry)
        return false;
    return tier == IN_MEMORY   ? entry->state != NULL
           : tier == IN_FOLDER ? entry->file.bytes != 0
                               : !entry->state && !entry->file.bytes;
}

static double worth(const PrefixCache *cache, const Entry *entry, Tier tier)
{
    double age = (double)(cache->clock - entry->used + YOUTH);
    if (tier == GHOSTS)
        return 1 / age;
    const Node *node = entry->node, *before = node->parent;
    while (before->parent && !is_in(before->entry, tier))
        before = before->parent;
    size_t spared = node->depth - before->depth;
    uint64_t own_pages = node->child ? 0 : spared * cache->model->info.cache_bytes_per_token;
    uint64_t bytes =
        tier == IN_FOLDER ? entry->file.bytes : state_own_bytes(entry->state) + own_pages;
    return (double)(spared + STEP_TOKENS) * (entry->is_branch ? BRANCH_WORTH : 1) /
           ((double)bytes * age * age);
}

static Entry *least_worth(const PrefixCache *cache, Tier tier)
{
    Entry *least = NULL;
    double lowest = 0;
    for (size_t i = 0; i < cache->n_entries; i++) {
        Entry *entry = cache->entries[i];
        if (!is_in(entry, tier))
            continue;
        double value = worth(cache, entry, tier);
        if (!least || value < lowest) {
            least = entry;
            lowest = value;
        }
    }
    return least;
}

void entry_forget_file(PrefixCache *cache, Entry *entry)
{
    if (!entry->file.bytes)
        return;
    cache->n_files--;
    cache->n_ghosts += !entry->state;
    cache->file_bytes -= entry->file.bytes;
    folder_forget(cache->folder, &entry->file);
}

void entry_drop_file(PrefixCache *cache, Entry *entry)
{
    if (entry->file.bytes)
        folder_remove(cache->folder, &entry->file);
    entry_forget_file(cache, entry);
}

static void free_state(PrefixCache *cache, Entry *entry)
{
    cache->n_states--;
    cache->n_ghosts += !entry->file.bytes;
    cache->state_bytes -= state_own_bytes(entry->state) + state_uncount_pages(entry->state);
    gander_state_free(entry->state);
    entry->state = NULL;
}

void entry_drop_state(PrefixCache *cache, Entry *entry)
{
    if (!entry->state)
        return;
    if (entry->file.bytes && !folder_flush(cache->folder, &entry->file))
        entry_forget_file(cache, entry);
    free_state(cache, entry);
}

void entry_free(PrefixCache *cache, Entry *entry)
{
    if (entry->state)
        free_state(cache, entry);
    cache->n_ghosts -= !entry->file.bytes;
    Entry *last = cache->entries[--cache->n_entries];
    cache->entries[last->index = entry->index] = last;
    entry->node->entry = NULL;
    tree_prune(&cache->tree, entry->node);
    free(entry);
}

uint64_t cache_bytes(const PrefixCache *cache)
{
    return cache->state_bytes + cache->tree.bytes + cache->n_entries * sizeof(Entry);
}

bool cache_make_room(PrefixCache *cache, uint64_t bytes)
{
    if (bytes > cache->room)
        return false;
    for (Entry *victim; cache_bytes(cache) + bytes > cache->room; cache->evictions++) {
        if (!(victim = least_worth(cache, IN_MEMORY)))
            return false;
        entry_drop_state(cache, victim);
    }
    return true;
}

bool cache_make_file_room(PrefixCache *cache, uint64_t bytes)
{
    if (bytes > cache->file_room)
        return false;
    /* Files that could not be written take no room, so no good one should make way for them. */
    for (size_t i = 0; i < cache->n_entries && cache->file_bytes + bytes > cache->file_room; i++)
        if (folder_has_failed(cache->folder, &cache->entries[i]->file))
            entry_forget_file(cache, cache->entries[i]);
    while (cache->file_bytes + bytes > cache->file_room)
        entry_drop_file(cache, least_worth(cache, IN_FOLDER));
    return true;
}

void cache_leave_devices(PrefixCache *cache)
{
    for (size_t i = 0; i < cache->n_entries; i++)
        if (cache->entries[i]->state)
            state_leave_devices(cache->entries[i]->state, NULL); /* What fails to leave stays. */
}

/* A ghost takes memory only for its tokens, but those must not crowd out snapshots. */
void cache_prune_ghosts(PrefixCache *cache)
{
    while (cache->n_ghosts > MOST_GHOSTS ||
           (cache->n_ghosts && cache->tree.bytes > cache->room / 8))
        entry_free(cache, least_worth(cache, GHOSTS));
}
