/* The prefix cache: evicting, storing and finding snapshots. */
#include "cache/cache.h"
#include "text/tokenizer.h"

/* ---- Eviction ----
 *
 * The first snapshot to go is the one that spares the least prefill for its size, and has been
 * unused longest. So the snapshots along one sequence thin out as they age. */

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

/* The file stays on disk. */
static void entry_forget_file(PrefixCache *cache, Entry *entry)
{
    if (!entry->file.bytes)
        return;
    cache->n_files--;
    cache->n_ghosts += !entry->state;
    cache->file_bytes -= entry->file.bytes;
    folder_forget(cache->folder, &entry->file);
}

static void entry_drop_file(PrefixCache *cache, Entry *entry)
{
    if (entry->file.bytes)
        folder_remove(cache->folder, &entry->file);
    entry_forget_file(cache, entry);
}

static void free_state(PrefixCache *cache, Entry *entry)
{
    cache->n_states--;
    cache->n_ghosts += !entry->file.bytes;
    cache->state_bytes -= state_own_bytes(entry->state) + state_count_pages(entry->state, -1);
    gander_state_free(entry->state);
    entry->state = NULL;
}

static void entry_drop_state(PrefixCache *cache, Entry *entry)
{
    if (!entry->state)
        return;
    if (entry->file.bytes && !folder_flush(cache->folder, &entry->file))
        entry_forget_file(cache, entry);
    free_state(cache, entry);
}

static void entry_free(PrefixCache *cache, Entry *entry)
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

static bool cache_make_file_room(PrefixCache *cache, uint64_t bytes)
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

/* A ghost takes memory only for its tokens, but those must not crowd out snapshots. No other
 * eviction frees entries or nodes. */
static void cache_prune_ghosts(PrefixCache *cache)
{
    while (cache->n_ghosts > MOST_GHOSTS ||
           (cache->n_ghosts && cache->tree.bytes > cache->room / 8))
        entry_free(cache, least_worth(cache, GHOSTS));
}

/* ---- Storing ---- */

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
    cache->state_bytes += state_own_bytes(state) + state_count_pages(state, 1);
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
    uint64_t bytes = state_own_bytes(state) + state_count_pages(state, 0);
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

/* Reads an entry's file, and returns the state, which the caller passes to cache_adopt(). After a
 * failure, the current lookup passes over the entry. */
static gander_state *cache_read_file(PrefixCache *cache, Entry *entry)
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
        entry->unreadable_in = cache->n_lookups; /* The failure may be temporary. */
    else
        entry_forget_file(cache, entry); /* It is gone, or another process has put another there. */
    return NULL;
}

/* ---- Finding the longest cached prefix ----
 *
 * A snapshot serves its own position, and any earlier one that it can be rewound to. */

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

static gander_gap gap_reason(const Node *node, size_t reused, size_t matched, size_t n_tokens)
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
    hit.gap = gap_reason(node, position, hit.matched, query->n_tokens);
    if (from_file)
        cache_adopt(cache, query->salt, from_file);
    return hit;
}

/* ---- Matching on text ----
 *
 * A model may sample other tokens than the tokenizer makes of the same text. */

/* A prompt as symbols: one for each byte, and for a special token one that no text matches. */
typedef struct PromptText {
    const gander_tokenizer *tokenizer;
    int32_t *symbols;
    size_t *tokens_before; /* At a boundary between tokens, how many precede it; elsewhere 0. */
    size_t length;
} PromptText;

/* Returns no bytes for a special token, which is a symbol by itself. */
static Text bytes_of(const gander_tokenizer *tokenizer, int32_t token)
{
    Text text;
    text.bytes = gander_token_bytes(tokenizer, token, &text.length);
    text.length = tokenizer_is_special(tokenizer, token) ? 0 : text.length;
    return text;
}

static int32_t symbol_of(Text text, int32_t token, size_t index)
{
    return text.length ? (uint8_t)text.bytes[index] : -1 - token;
}

static bool expand_to_text(PromptText *s, const int32_t *tokens, size_t n_tokens)
{
    size_t length = 0;
    for (size_t i = 0; i < n_tokens; i++)
        length += max_size(bytes_of(s->tokenizer, tokens[i]).length, 1);
    s->symbols = mem_alloc(length, sizeof *s->symbols);
    s->tokens_before = mem_alloc(length + 1, sizeof *s->tokens_before);
    if (!s->symbols || !s->tokens_before)
        return false;
    for (size_t i = 0; i < n_tokens; i++) {
        Text text = bytes_of(s->tokenizer, tokens[i]);
        for (size_t j = 0; j < max_size(text.length, 1); j++)
            s->symbols[s->length++] = symbol_of(text, tokens[i], j);
        s->tokens_before[s->length] = i + 1;
    }
    return true;
}

static bool follow(const PromptText *s, int32_t token, size_t *at)
{
    Text text = bytes_of(s->tokenizer, token);
    for (size_t j = 0; j < max_size(text.length, 1); j++, ++*at)
        if (*at == s->length || s->symbols[*at] != symbol_of(text, token, j))
            return false;
    return true;
}

/* The first `depth` tokens on the path to `node` have the same text as the prompt's first
 * `replaced` tokens. */
typedef struct TextMatch {
    const Node *node;
    size_t depth, replaced;
} TextMatch;

static TextMatch longest_match(const Node *root, const PromptText *s, size_t to_beat)
{
    TextMatch best = {.replaced = to_beat};
    bool whole = true;
    for (Node *node = root->child; node; node = tree_next(root, node, whole)) {
        node->text_offset = node->parent->text_offset;
        size_t i = 0;
        for (; i < node->length && follow(s, node->tokens[i], &node->text_offset); i++)
            if (s->tokens_before[node->text_offset] > best.replaced)
                best = (TextMatch){node, node->parent->depth + i + 1,
                                   s->tokens_before[node->text_offset]};
        whole = i == node->length;
    }
    return best;
}

gander_status cache_match_text(PrefixCache *cache, Salt salt, const int32_t *tokens,
                               size_t n_tokens, IdList *out, size_t *replaced, gander_error *err)
{
    size_t matched;
    tree_match(&cache->tree, salt, tokens, n_tokens, &matched);
    PromptText prompt = {cache->model->tokenizer};
    bool has_text = expand_to_text(&prompt, tokens, n_tokens);
    TextMatch match =
        has_text ? longest_match(tree_root(&cache->tree, salt), &prompt, matched) : (TextMatch){0};
    free(prompt.symbols);
    free(prompt.tokens_before);
    if (!match.node)
        return has_text ? GANDER_OK : FAIL_MEMORY(err);
    size_t rest = n_tokens - match.replaced;
    if (!RESERVE(out->ids, out->capacity, match.depth + rest))
        return FAIL_MEMORY(err);
    for (const Node *node = match.node; node->parent; node = node->parent)
        memcpy(out->ids + node->parent->depth, node->tokens,
               (min_size(node->depth, match.depth) - node->parent->depth) * sizeof *out->ids);
    memcpy(out->ids + match.depth, tokens + match.replaced, rest * sizeof *tokens);
    out->count = match.depth + rest;
    *replaced = match.replaced;
    return GANDER_OK;
}
