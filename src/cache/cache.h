/* The prefix cache: one tree of the sequences of each salt, with states at some of its nodes. It
 * serves one thread. It never fails a request: what it cannot keep or read is only computed again.
 */
#ifndef CACHE_CACHE_H
#define CACHE_CACHE_H

#include "base/buffer.h"
#include "cache/folder.h"
#include "cache/tree.h"
#include "gander/scheduler.h"

/* With neither a state nor a file it is a ghost, which still shows where prompts branch. */
typedef struct Entry {
    Node *node;
    gander_state *state; /* It never changes. */
    CacheFile file;
    size_t shifted_at, kept; /* Once the context has shifted, `kept` is part of the key. */
    uint64_t used;           /* By the cache's clock. */
    uint64_t unreadable_in;  /* The lookup in which its file last failed to open. */
    size_t index;
    bool has_logits;
    bool is_branch; /* Prompts are known or said to part here. */
} Entry;

typedef struct PrefixCache {
    const gander_model *model;
    Tree tree;
    Entry **entries;
    size_t n_entries, capacity;
    size_t n_states, n_files, n_ghosts;
    uint64_t state_bytes, file_bytes;
    uint64_t room, file_room;
    Folder *folder; /* Or NULL. */
    uint64_t clock; /* Counts requests. */
    uint64_t n_lookups, evictions;
} PrefixCache;

/* store.c. The caller calls cache_close(), even after a failure. `folder` may be NULL.
 * `heir` is as for make_subfolder(). */
gander_status cache_open(PrefixCache *cache, const gander_model *model, const char *folder,
                         uint64_t file_room, Salt heir, gander_error *err);
void cache_close(PrefixCache *cache);

/* Keeps a copy of `state`, unless it has one as good or this one is not finite. A state that is
 * marked gives its mark to the copy if `with_mark`, so that the copy serves the last few positions
 * too. */
void cache_keep(PrefixCache *cache, Salt salt, gander_state *state, bool is_branch, bool with_mark);

/* The same for a state that the caller is done with, mark and all. */
void cache_adopt(PrefixCache *cache, Salt salt, gander_state *state);

/* Notes that the entry for these tokens, if there is one, is still a wanted branch. */
void cache_touch(PrefixCache *cache, Salt salt, const int32_t *tokens, size_t n_tokens);

/* Reads an entry's file, and returns the state. The caller passes it to cache_adopt(). After a
 * failure, the entry serves this lookup no more. */
gander_state *cache_read_file(PrefixCache *cache, Entry *entry);

/* evict.c */
uint64_t cache_bytes(const PrefixCache *cache);
bool cache_make_room(PrefixCache *cache, uint64_t bytes); /* Returns whether they now fit. */
bool cache_make_file_room(PrefixCache *cache, uint64_t bytes);
void cache_leave_devices(PrefixCache *cache); /* Its states stay, in host memory. */
void cache_bury_ghosts(PrefixCache *cache);   /* This alone frees entries and nodes. */
void entry_drop_state(PrefixCache *cache, Entry *entry);
void entry_drop_file(PrefixCache *cache, Entry *entry);
void entry_forget_file(PrefixCache *cache, Entry *entry); /* It stays on disk. */
void entry_free(PrefixCache *cache, Entry *entry);

/* lookup.c */
typedef struct Query {
    Salt salt;
    const int32_t *tokens;
    size_t n_tokens;
    size_t kept; /* What state_kept() will be. */
    bool needs_logits;
} Query;

typedef struct Hit {
    gander_state *state; /* The caller's; NULL if nothing is reused. */
    size_t matched;
    gander_gap gap;
} Hit;

Hit cache_lookup(PrefixCache *cache, const Query *query);

/* respell.c. Where the tree spells more of a prompt's text than it has of its ids, `out` gets the
 * prompt with its first `*replaced` ids in the tree's spelling. Otherwise it stays empty. */
gander_status cache_respell(PrefixCache *cache, Salt salt, const int32_t *tokens, size_t n_tokens,
                            IdList *out, size_t *replaced, gander_error *err);

#endif
