/* The prefix cache: a tree of token sequences for each salt, with states at some nodes. It serves
 * one thread. It never fails a request, since what it cannot keep or read is computed again. */
#ifndef CACHE_CACHE_H
#define CACHE_CACHE_H

#include "base/buffer.h"
#include "cache/folder.h"
#include "cache/tree.h"
#include "gander/scheduler.h"

/* What the cache knows of one sequence. Its snapshot may be in memory, in a file, or in both. With
 * neither, the entry is a ghost, which still shows where prompts have diverged. */
typedef struct Entry {
    Node *node;
    gander_state *state; /* It never changes. */
    CacheFile file;
    size_t shifted_at, kept; /* Once the context has shifted, `kept` is part of the key. */
    uint64_t used;           /* When it was last used, by the cache's clock. */
    uint64_t unreadable_in;  /* The lookup in which its file last failed to open. */
    size_t index;
    bool has_logits;
    bool is_branch; /* Prompts are known or expected to diverge here. */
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

/* The caller calls cache_close(), even after a failure. `folder` may be NULL.
 * `old_files_salt` is as for folder_open(). */
gander_status cache_open(PrefixCache *cache, const gander_model *model, const char *folder,
                         uint64_t file_room, Salt old_files_salt, gander_error *err);
void cache_close(PrefixCache *cache);

/* Keeps a snapshot of `state`, unless the cache has one as good, or the state is not finite. With
 * `with_mark`, the state's mark moves to the snapshot, which can then be rewound a few tokens. */
void cache_keep(PrefixCache *cache, Salt salt, gander_state *state, bool is_branch, bool with_mark);

/* As cache_keep(), but it takes over the state and its mark, and frees them if they are not
 * kept. */
void cache_adopt(PrefixCache *cache, Salt salt, gander_state *state);

/* Counts the entry for these tokens, if there is one, as a branch that has just been used. */
void cache_touch(PrefixCache *cache, Salt salt, const int32_t *tokens, size_t n_tokens);

uint64_t cache_bytes(const PrefixCache *cache);
bool cache_make_room(PrefixCache *cache, uint64_t bytes); /* Returns whether they now fit. */
void cache_leave_devices(PrefixCache *cache);             /* Its states stay, in host memory. */

typedef struct Query {
    Salt salt;
    const int32_t *tokens;
    size_t n_tokens;
    size_t kept; /* The first tokens that the request's context shifts will keep. */
    bool needs_logits;
} Query;

typedef struct Hit {
    gander_state *state; /* The caller's; NULL if nothing is reused. */
    size_t matched;
    gander_gap gap;
} Hit;

Hit cache_lookup(PrefixCache *cache, const Query *query);

/* A cached sequence may match more of a prompt's text than of its ids. If one does,
 * `out` gets the prompt with its first `*replaced` ids exchanged for those of that sequence.
 * Otherwise it stays empty. */
gander_status cache_match_text(PrefixCache *cache, Salt salt, const int32_t *tokens,
                               size_t n_tokens, IdList *out, size_t *replaced, gander_error *err);

#endif
