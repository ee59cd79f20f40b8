/* Putting states in the cache. */
#include "cache/cache.h"

static Entry *find_entry(PrefixCache *cache, Salt salt, const int32_t *tokens, size_t n_tokens)
{
    size_t matched;
    const Node *node = tree_match(&cache->tree, salt, tokens, n_tokens, &matched);
    return matched == n_tokens && node->depth == n_tokens ? node->entry : NULL;
}

/* A new entry is a ghost. NULL when out of memory. */
static Entry *entry_for(PrefixCache *cache, Salt salt, const int32_t *tokens, size_t n_tokens)
{
    Entry *entry = find_entry(cache, salt, tokens, n_tokens);
    if (entry || !RESERVE(cache->entries, cache->capacity, cache->n_entries + 1) ||
        !(entry = mem_alloc(1, sizeof *entry)))
        return entry;
    if (!(entry->node = tree_insert(&cache->tree, salt, tokens, n_tokens))) {
        free(entry);
        return NULL;
    }
    entry->index = cache->n_entries++;
    cache->n_ghosts++;
    return entry->node->entry = cache->entries[entry->index] = entry;
}

static gander_status add_file(void *context, CacheFile file, const StateSummary *summary,
                              gander_error *err)
{
    PrefixCache *cache = context;
    if (summary->position == 0 ||
        find_entry(cache, file.name.salt, summary->tokens, summary->position))
        return GANDER_OK;
    Entry *entry = entry_for(cache, file.name.salt, summary->tokens, summary->position);
    if (!entry)
        return FAIL_MEMORY(err);
    entry->file = file;
    entry->has_logits = summary->has_logits;
    entry->shifted_at = summary->shifted_at;
    entry->kept = state_kept(&(gander_state){cache->model, .keep = summary->keep});
    cache->n_ghosts--;
    cache->n_files++;
    cache->file_bytes += file.bytes;
    return GANDER_OK;
}

gander_status cache_open(PrefixCache *cache, const gander_model *model, const char *folder,
                         uint64_t file_room, Salt old_files_salt, gander_error *err)
{
    *cache = (PrefixCache){model, .file_room = file_room};
    if (!folder)
        return GANDER_OK;
    TRY(folder_open(folder, model, old_files_salt, &cache->folder, err));
    TRY(folder_scan(cache->folder, add_file, cache, err));
    cache_make_file_room(cache, 0);
    return GANDER_OK;
}

void cache_close(PrefixCache *cache)
{
    folder_close(cache->folder);
    while (cache->n_entries)
        entry_free(cache, cache->entries[cache->n_entries - 1]);
    free(cache->entries);
    *cache = (PrefixCache){0};
}

/* Whether the entry's snapshot can serve every lookup that `state` could, leaving marks aside. */
static bool covers(const Entry *entry, const gander_state *state)
{
    return (entry->has_logits || !state->has_logits) &&
           (!state->shifted_at || entry->kept == state_kept(state));
}

static void write_file(PrefixCache *cache, Entry *entry, const gander_state *state)
{
    if (!cache->folder || entry->file.bytes ||
        !cache_make_file_room(cache, state_file_bytes(state)))
        return;
    folder_write(cache->folder, &entry->file, entry->node->salt, state);
    cache->n_ghosts -= !entry->state;
    cache->n_files++;
    cache->file_bytes += entry->file.bytes;
}

/* A state on a GPU is not checked, as it would have to be copied to the host. There a NaN is found
 * only when a token is drawn. */
static bool has_nan(const gander_state *state)
{
    return !state->model->device.has_own_memory && !state_is_finite(state);
}

/* Returns the entry that is to hold `state`, with room made for it. It returns NULL if the cache
 * has a snapshot as good, or has no room in memory; in that case the state still goes to the
 * folder. */
static Entry *prepare_entry(PrefixCache *cache, Salt salt, const gander_state *state,
                            uint64_t bytes, bool is_branch, bool with_mark)
{
    cache_prune_ghosts(cache);
    Entry *entry = state->position && !state->invalid && !has_nan(state)
                       ? entry_for(cache, salt, state->tokens, state->position)
                       : NULL;
    if (!entry)
        return NULL;
    entry->used = cache->clock;
    entry->is_branch |= is_branch;
    bool adds_mark = with_mark && entry->state && !entry->state->mark.is_set &&
                     (state->has_logits || !entry->has_logits);
    if (entry->state && covers(entry, state) && !adds_mark)
        return NULL;
    if (!covers(entry, state)) /* The new file will take its place, if it can be written. */
        entry_forget_file(cache, entry);
    entry_drop_state(cache, entry);
    entry->has_logits = state->has_logits || (entry->file.bytes && entry->has_logits);
    entry->shifted_at = state->shifted_at;
    entry->kept = state_kept(state);
    if (entry->has_logits && !state->has_logits)
        return NULL; /* The entry's file has logits, which this state lacks. */
    if (cache_make_room(cache, bytes))
        return entry;
    write_file(cache, entry, state);
    if (entry->file.bytes && !folder_flush(cache->folder, &entry->file))
        entry_forget_file(cache, entry);
    return NULL;
}

static void fill_entry(PrefixCache *cache, Entry *entry, gander_state *state)
{
    cache->n_ghosts -= !entry->file.bytes;
    cache->n_states++;
    cache->state_bytes += state_own_bytes(state) + state_count_pages(state);
    entry->state = state;
    write_file(cache, entry, state);
}

void cache_keep(PrefixCache *cache, Salt salt, gander_state *state, bool is_branch, bool with_mark)
{
    with_mark &= state->mark.is_set;
    /* The pages are shared with a running request, and are counted in the budget as its own. */
    uint64_t bytes = state_own_bytes(state) - mark_bytes(state);
    Entry *entry = prepare_entry(cache, salt, state, bytes, is_branch, with_mark);
    gander_state *copy;
    if (!entry || gander_state_fork(state, &copy, NULL) != GANDER_OK)
        return;
    if (with_mark) {
        copy->mark = state->mark;
        state->mark = (Mark){0};
    }
    fill_entry(cache, entry, copy);
}

void cache_adopt(PrefixCache *cache, Salt salt, gander_state *state)
{
    if (!state->mark.is_set)
        gander_state_unmark(state);
    uint64_t bytes = state_own_bytes(state) + state_uncounted_bytes(state);
    Entry *entry = prepare_entry(cache, salt, state, bytes, false, state->mark.is_set);
    if (entry)
        fill_entry(cache, entry, state);
    else
        gander_state_free(state);
}

void cache_touch(PrefixCache *cache, Salt salt, const int32_t *tokens, size_t n_tokens)
{
    Entry *entry = find_entry(cache, salt, tokens, n_tokens);
    if (entry) {
        entry->used = cache->clock;
        entry->is_branch = true;
    }
}

static bool is_state_of(PrefixCache *cache, const Entry *entry, const gander_state *state)
{
    return find_entry(cache, entry->node->salt, state->tokens, state->position) == entry &&
           state->has_logits == entry->has_logits && state->shifted_at == entry->shifted_at &&
           covers(entry, state);
}

gander_state *cache_read_file(PrefixCache *cache, Entry *entry)
{
    cache_make_room(cache, entry->file.bytes);
    if (!entry->file.bytes)
        return NULL;
    gander_state *state = NULL;
    gander_status status = folder_load(cache->folder, &entry->file, &state, NULL);
    if (status == GANDER_OK && is_state_of(cache, entry, state))
        return state;
    gander_state_free(state);
    if (status == GANDER_ERROR_FORMAT)
        entry_drop_file(cache, entry);
    else if (status == GANDER_ERROR_IO || status == GANDER_ERROR_MEMORY)
        entry->unreadable_in = cache->n_lookups; /* Such a shortage may pass. */
    else
        entry_forget_file(cache, entry); /* It is gone, or another process has put another there. */
    return NULL;
}
