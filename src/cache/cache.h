/* The prefix cache: a tree of token sequences for each salt, with states at some nodes. It serves
 * one thread. It never fails a request, since what it cannot keep or read is computed again. Its
 * tokens are the keys of runtime/sequence_images.h, which tell images apart. */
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
    gander_state *state;     /* It never changes. */
    CacheFile *file;         /* Or NULL. It may be unwritten, or gone since cache_collect(). */
    size_t shifted_at, kept; /* Once the context has shifted, `kept` is part of the key. */
    uint64_t used;           /* When it was last used, by the cache's clock. */
    uint64_t failed_read;    /* The number of the read in which its file last failed. */
    size_t index;
    bool has_logits;
    bool is_branch; /* Prompts are known or expected to diverge here. */
} Entry;

typedef struct PrefixCache {
    const gander_model *model;
    Tree tree;
    Entry **entries;
    size_t n_entries, capacity;
    size_t n_states, n_ghosts;
    uint64_t state_bytes, room;
    uint64_t room_to_write; /* States that are not yet written may stay while they fit in this. */
    Folder *folder;         /* Or NULL. */
    uint64_t clock;         /* Counts requests. */
    uint64_t evictions;
    uint64_t n_reads; /* Of files, that have ended. */
    bool is_reading;
    Entry *just_read; /* It is not evicted before the lookup that wants it has had its turn. */
} PrefixCache;

/* The caller calls cache_close(), even after a failure. `folder` may be NULL.
 * `old_files_salt` is as for make_subfolder(). */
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
void cache_fit(PrefixCache *cache);           /* Evicts what its rooms no longer hold. */
void cache_drop_states(PrefixCache *cache);   /* Evicts all, written or not. */
void cache_leave_devices(PrefixCache *cache); /* Its states stay, in host memory. */

/* Takes in what the folder's threads have done. The caller calls it before each step. */
void cache_collect(PrefixCache *cache);
bool cache_has_unwritten(const PrefixCache *cache);

/* Whether a file is being read, or must be written before the cache fits its room. */
bool cache_awaits_disk(const PrefixCache *cache);
void cache_wait(PrefixCache *cache, double deadline); /* As folder_wait(). */

typedef struct Query {
    Salt salt;
    const int32_t *tokens;
    size_t n_tokens;
    size_t kept; /* The first tokens that the request's context shifts will keep. */
    bool needs_logits;
    const SequenceImages *images;
} Query;

typedef struct Hit {
    gander_state *state; /* The caller's; NULL if nothing is reused. */
    size_t matched;
    gander_gap gap;
} Hit;

/* A lookup that needs a file takes several calls. A zeroed LookupProgress has had none. */
typedef struct LookupProgress {
    uint64_t awaited_read; /* The number of the read that must end before the next call, or 0. */
    uint64_t reads_before; /* A file that has failed since is not tried again. */
} LookupProgress;

/* If it leaves `progress->awaited_read` set, the hit is empty, and the caller must ask again. */
Hit cache_lookup(PrefixCache *cache, const Query *query, LookupProgress *progress);

static inline bool cache_is_reading_for(const PrefixCache *cache, const LookupProgress *progress)
{
    return progress->awaited_read > cache->n_reads;
}

/* A cached sequence may match more of a prompt's text than of its ids. If one does,
 * `out` gets the prompt with its first `*replaced` ids exchanged for those of that sequence.
 * Otherwise it stays empty. */
gander_status cache_match_text(PrefixCache *cache, Salt salt, const int32_t *tokens,
                               size_t n_tokens, IdList *out, size_t *replaced, gander_error *err);

#endif
