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

static bool has_file(const Entry *entry, FileStatus status)
{
    return entry->file && entry->file->status == status;
}

static bool is_in(const Entry *entry, Tier tier)
{
    if (!entry)
        return false;
    return tier == IN_MEMORY   ? entry->state != NULL
           : tier == IN_FOLDER ? entry->file != NULL
                               : !entry->state && !entry->file;
}

/* The tokens since the last snapshot before this one in the same tier. */
static size_t tokens_spared(const Entry *entry, Tier tier)
{
    const Node *before = entry->node->parent;
    while (before->parent && !is_in(before->entry, tier))
        before = before->parent;
    return entry->node->depth - before->depth;
}

static uint64_t saving(const Entry *entry, size_t n_spared)
{
    return (n_spared + STEP_TOKENS) * (entry->is_branch ? BRANCH_WORTH : 1);
}

/* The folder evicts its own files, by what this tells it. */
static void rank_file(const Entry *entry)
{
    if (!entry->file)
        return;
    entry->file->used = entry->used;
    entry->file->saving = saving(entry, tokens_spared(entry, IN_FOLDER));
}

static void rank_files(const PrefixCache *cache)
{
    for (size_t i = 0; i < cache->n_entries; i++)
        rank_file(cache->entries[i]);
}

static void entry_use(const PrefixCache *cache, Entry *entry, bool is_branch)
{
    entry->used = cache->clock;
    entry->is_branch |= is_branch;
    rank_file(entry);
}

static double worth(const PrefixCache *cache, const Entry *entry, Tier tier)
{
    double age = (double)(cache->clock - entry->used + YOUTH);
    if (tier == GHOSTS)
        return 1 / age;
    size_t spared = tokens_spared(entry, tier);
    const gander_model_info *info = &cache->model->info;
    uint64_t own_pages = entry->node->child ? 0 : spared * info->cache_bytes_per_token;
    if (info->window) /* Later snapshots do not share the rows that their windows have passed. */
        own_pages += min_size(spared, info->window) * (info->window_bytes / info->window);
    return (double)saving(entry, spared) /
           ((double)(state_own_bytes(entry->state) + own_pages) * age * age);
}

static Entry *least_worth(const PrefixCache *cache, Tier tier)
{
    Entry *least = NULL;
    double lowest = 0;
    for (size_t i = 0; i < cache->n_entries; i++) {
        Entry *entry = cache->entries[i];
        if (!is_in(entry, tier) || entry == cache->just_read)
            continue;
        double value = worth(cache, entry, tier);
        if (!least || value < lowest) {
            least = entry;
            lowest = value;
        }
    }
    return least;
}

/* If the file is on the disk, it is the first to make way there. */
static void entry_forget_file(PrefixCache *cache, Entry *entry)
{
    if (!entry->file)
        return;
    cache->n_ghosts += !entry->state;
    entry->file->saving = 0;
    entry->file->entry = NULL;
    entry->file = NULL;
}

/* Nothing waits for the disk, so a file that is not yet written is given up. */
static void entry_drop_state(PrefixCache *cache, Entry *entry)
{
    gander_state *state = entry->state;
    if (!state)
        return;
    cache->n_states--;
    cache->n_ghosts += !entry->file;
    cache->state_bytes -= state_own_bytes(state) + state_count_pages(state, -1);
    cache->just_read = entry == cache->just_read ? NULL : cache->just_read;
    entry->state = NULL;
    if (!(has_file(entry, FILE_UNWRITTEN) && folder_cancel_write(cache->folder, entry->file)))
        gander_state_free(state);
    if (has_file(entry, FILE_GONE))
        entry_forget_file(cache, entry);
}

/* The entry has no file. */
static void entry_free(PrefixCache *cache, Entry *entry)
{
    entry_drop_state(cache, entry);
    cache->n_ghosts--;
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

/* Returns whether `bytes` more now fit. If the state that is next to go is still unwritten, the
 * cache stays too large for as long as it may, and a later call finishes the work. */
static bool cache_make_room(PrefixCache *cache, uint64_t bytes, bool is_to_write)
{
    uint64_t most = is_to_write ? max_size(cache->room, cache->room_to_write) : cache->room;
    if (bytes > most)
        return false;
    for (Entry *victim; cache_bytes(cache) + bytes > cache->room; cache->evictions++) {
        if (!(victim = least_worth(cache, IN_MEMORY)))
            return cache_bytes(cache) + bytes <= most;
        if (has_file(victim, FILE_UNWRITTEN) && cache_bytes(cache) + bytes <= cache->room_to_write)
            break;
        entry_drop_state(cache, victim);
    }
    return true;
}

void cache_fit(PrefixCache *cache)
{
    cache_make_room(cache, 0, false);
}

void cache_drop_states(PrefixCache *cache)
{
    cache->evictions += cache->n_states;
    for (size_t i = 0; i < cache->n_entries; i++)
        entry_drop_state(cache, cache->entries[i]);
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

static gander_status add_file(void *context, CacheFile *file, const StateSummary *summary,
                              gander_error *err)
{
    PrefixCache *cache = context;
    if (summary->position == 0 ||
        find_entry(cache, file->name.salt, summary_keys(summary), summary->position))
        return GANDER_OK;
    Entry *entry = entry_for(cache, file->name.salt, summary_keys(summary), summary->position);
    if (!entry)
        return FAIL_MEMORY(err);
    entry->file = file;
    file->entry = entry;
    entry->has_logits = summary->has_logits;
    entry->shifted_at = summary->shifted_at;
    entry->kept = state_kept(&(gander_state){cache->model, .keep = summary->keep});
    cache->n_ghosts--;
    return GANDER_OK;
}

gander_status cache_open(PrefixCache *cache, const gander_model *model, const char *folder,
                         uint64_t file_room, Salt old_files_salt, gander_error *err)
{
    *cache = (PrefixCache){model};
    if (!folder)
        return GANDER_OK;
    FolderOptions options = {folder, file_room, old_files_salt, add_file, cache};
    TRY(folder_open(&options, model, &cache->folder, err));
    rank_files(cache);
    return folder_start(cache->folder, err);
}

void cache_close(PrefixCache *cache)
{
    folder_close(cache->folder);
    while (cache->n_entries) {
        Entry *entry = cache->entries[cache->n_entries - 1];
        entry->file = NULL;
        entry_free(cache, entry);
    }
    free(cache->entries);
    *cache = (PrefixCache){0};
}

/* Whether the entry's snapshot can serve every lookup that `state` could, leaving marks aside. */
static bool covers(const Entry *entry, const gander_state *state)
{
    return (entry->has_logits || !state->has_logits) &&
           (!state->shifted_at || entry->kept == state_kept(state));
}

static void write_file(PrefixCache *cache, Entry *entry)
{
    if (!cache->folder || entry->file)
        return;
    entry->file = folder_write(cache->folder, entry->node->salt, entry->state, entry->used,
                               saving(entry, tokens_spared(entry, IN_FOLDER)));
    if (entry->file)
        entry->file->entry = entry;
}

/* A state on a GPU is not checked, as it would have to be copied to the host. There a NaN is found
 * only when a token is drawn. */
static bool has_nan(const gander_state *state)
{
    return !state->model->device.has_own_memory && !state_is_finite(state);
}

/* Returns the entry that is to hold `state`, with room made for it. It returns NULL if the cache
 * has a snapshot as good, or has no room for it, not even until it is written. */
static Entry *prepare_entry(PrefixCache *cache, Salt salt, const gander_state *state,
                            uint64_t bytes, bool is_branch, bool with_mark)
{
    cache_prune_ghosts(cache);
    Entry *entry = state->position && !state->invalid && !has_nan(state)
                       ? entry_for(cache, salt, state_keys(state), state->position)
                       : NULL;
    if (!entry)
        return NULL;
    entry_use(cache, entry, is_branch);
    bool adds_mark = with_mark && entry->state && !entry->state->mark.is_set &&
                     (state->has_logits || !entry->has_logits);
    if (entry->state && covers(entry, state) && !adds_mark)
        return NULL;
    entry_drop_state(cache, entry);
    /* The new file will take the place of one that serves less, if it can be written. */
    if (!covers(entry, state) || !has_file(entry, FILE_STORED))
        entry_forget_file(cache, entry);
    entry->has_logits = state->has_logits || (entry->file && entry->has_logits);
    entry->shifted_at = state->shifted_at;
    entry->kept = state_kept(state);
    if (entry->has_logits && !state->has_logits)
        return NULL; /* The entry's file has logits, which this state lacks. */
    return cache_make_room(cache, bytes, cache->folder && !entry->file) ? entry : NULL;
}

static void fill_entry(PrefixCache *cache, Entry *entry, gander_state *state)
{
    cache->n_ghosts -= !entry->file;
    cache->n_states++;
    cache->state_bytes += state_own_bytes(state) + state_count_pages(state, 1);
    entry->state = state;
    write_file(cache, entry);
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
    if (with_mark)
        state_move_mark(state, copy);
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
    if (entry)
        entry_use(cache, entry, true);
}

/* ---- The folder's work ---- */

static bool is_state_of(PrefixCache *cache, const Entry *entry, const gander_state *state)
{
    return find_entry(cache, entry->node->salt, state_keys(state), state->position) == entry &&
           state->has_logits == entry->has_logits && state->shifted_at == entry->shifted_at &&
           covers(entry, state);
}

/* A state that was read goes into memory whatever its size, since a request is about to take it. */
static void finish_read(PrefixCache *cache, CacheFile *file, gander_state *state)
{
    Entry *entry = file->entry;
    cache->is_reading = false;
    cache->n_reads++;
    if (entry && !entry->state && state && is_state_of(cache, entry, state)) {
        fill_entry(cache, cache->just_read = entry, state);
        return;
    }
    if (entry && !entry->state) {
        entry->failed_read = cache->n_reads;
        if (state) /* Another process has put another state there. */
            folder_disown(cache->folder, file);
    }
    gander_state_free(state);
}

void cache_collect(PrefixCache *cache)
{
    if (!cache->folder)
        return;
    cache->just_read = NULL;
    FolderNews news = folder_collect(cache->folder);
    if (news.read)
        finish_read(cache, news.read, news.state);
    for (CacheFile *file = news.gone, *next; file; file = next) {
        next = file->next;
        if (file->entry)
            entry_forget_file(cache, file->entry);
        free(file);
    }
    if (news.gone)
        rank_files(cache);
}

bool cache_has_unwritten(const PrefixCache *cache)
{
    return cache->folder && folder_has_unwritten(cache->folder);
}

bool cache_awaits_disk(const PrefixCache *cache)
{
    return cache->is_reading ||
           (cache->folder && cache->n_states && cache_bytes(cache) > cache->room);
}

void cache_wait(PrefixCache *cache, double deadline)
{
    folder_wait(cache->folder, deadline);
}

/* Only one file is read at a time. A lookup that finds the reader busy waits for it too. */
static void await_read(PrefixCache *cache, Entry *entry, LookupProgress *progress)
{
    const gander_model *model = cache->model;
    progress->awaited_read = cache->n_reads + 1;
    if (cache->is_reading)
        return;
    size_t n_rows = min_size(entry->node->depth, model->info.context);
    cache_make_room(cache, state_own_bytes(&(gander_state){model}) + kv_bytes(model, n_rows),
                    false);
    cache->is_reading = true;
    folder_read(cache->folder, entry->file);
}

/* ---- Finding the longest cached prefix ----
 *
 * A snapshot serves its own position, and any earlier one that it can be rewound to. */

/* A file is worth reading only for a prefix of at least 1/LEAST_FILE_SHARE of its tokens. */
enum { LEAST_FILE_SHARE = 64 };

typedef struct Lookup {
    const PrefixCache *cache;
    const Query *query;
    uint64_t reads_before;
} Lookup;

static bool serves(const Lookup *lookup, const Entry *entry, size_t position)
{
    const Query *query = lookup->query;
    if (!entry || (entry->shifted_at && entry->kept != query->kept))
        return false;
    size_t depth = entry->node->depth;
    if (position == query->n_tokens && query->needs_logits &&
        !(depth == position && entry->has_logits))
        return false;
    if (entry->state)
        return state_reaches(entry->state, position);
    bool can_be_cut = can_truncate(lookup->cache->model, depth) && position >= entry->shifted_at &&
                      position * LEAST_FILE_SHARE >= depth;
    return has_file(entry, FILE_STORED) && entry->failed_read <= lookup->reads_before &&
           (depth == position || can_be_cut);
}

/* An entry at or below `top`, but not below `searched`; one in memory if there is one. */
static Entry *search(const Lookup *lookup, Node *top, const Node *searched, size_t position)
{
    Entry *in_file = NULL;
    for (Node *node = top; node; node = tree_next(top, node, node != searched)) {
        if (!serves(lookup, node->entry, position))
            continue;
        if (node->entry->state)
            return node->entry;
        in_file = in_file ? in_file : node->entry;
    }
    return in_file;
}

static Entry *latest_entry(const Lookup *lookup, Node *node, size_t *position)
{
    const Query *query = lookup->query;
    if (*position == query->n_tokens && query->needs_logits) {
        if (serves(lookup, node->entry, *position))
            return node->entry;
        --*position; /* The last token is fed again, for its logits. */
    }
    for (const Node *searched = NULL; node->parent && *position; node = node->parent) {
        *position = min_size(*position, node->depth);
        Entry *entry = search(lookup, node, searched, *position);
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
        if (entry && node->depth <= matched && !entry->state && !has_file(entry, FILE_STORED))
            return GANDER_GAP_EVICTED;
    }
    return GANDER_GAP_NO_SNAPSHOT;
}

/* If a file fails, the next call tries the next best. */
Hit cache_lookup(PrefixCache *cache, const Query *query, LookupProgress *progress)
{
    if (!progress->awaited_read)
        progress->reads_before = cache->n_reads;
    progress->awaited_read = 0;
    Hit hit = {0};
    Node *node =
        tree_match(&cache->tree, query->salt, query->tokens, query->n_tokens, &hit.matched);
    size_t position = hit.matched;
    Entry *entry = latest_entry(&(Lookup){cache, query, progress->reads_before}, node, &position);
    if (entry)
        entry_use(cache, entry, false);
    if (entry && !entry->state) {
        await_read(cache, entry, progress);
        return (Hit){0};
    }
    if (entry && (!same_images_before(&entry->state->images, query->images, position) ||
                  state_fork_at(entry->state, position, &hit.state, NULL)))
        position = 0;
    hit.gap = gap_reason(node, position, hit.matched, query->n_tokens);
    return hit;
}

/* ---- Matching on text ----
 *
 * A model may sample other tokens than the tokenizer makes of the same text. */

/* A prompt as symbols: one for each byte, and for a special token or an image's one that no text
 * matches. */
typedef struct PromptText {
    const gander_tokenizer *tokenizer;
    int64_t *symbols;
    size_t *tokens_before; /* At a boundary between tokens, how many precede it; elsewhere 0. */
    size_t length;
} PromptText;

/* Returns no bytes for a token that is a symbol by itself. */
static Text bytes_of(const gander_tokenizer *tokenizer, int32_t token)
{
    Text text = {0};
    if (token < 0)
        return text;
    text.bytes = gander_token_bytes(tokenizer, token, &text.length);
    text.length = tokenizer_is_special(tokenizer, token) ? 0 : text.length;
    return text;
}

static int64_t symbol_of(Text text, int32_t token, size_t index)
{
    return text.length ? (uint8_t)text.bytes[index] : -1 - (int64_t)(uint32_t)token;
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
