/* The files in the cache's folder: which there are, which needs which, and which go first. This
 * neither locks nor touches the disk, which folder.c does.
 *
 * A snapshot's file holds a state, but of its KV cache only the last few rows. The others are in a
 * chain of segments, which snapshots with a common prefix share. A segment is named by the tokens
 * up to its first row's, so a sequence's tokens alone lead to its chain. A chain may leave a
 * segment before its end, where the two sequences diverge. */
#ifndef CACHE_CATALOG_H
#define CACHE_CATALOG_H

#include "cache/paths.h"

#include <stdatomic.h>

typedef struct Segment Segment;
struct Segment {
    FileName name;
    uint64_t bytes;
    size_t first, end; /* Its rows of the KV cache. */
    Segment *parent;   /* The one before it in every chain, which it holds. */
    size_t n_holders;  /* It is deleted when the last lets go. */
    bool is_listed;    /* In the catalog. Otherwise no chain with it is of any use. */
    int32_t tokens[];  /* One for each row. */
};

typedef enum FileStatus { FILE_UNWRITTEN, FILE_STORED, FILE_GONE } FileStatus;

/* A snapshot's file. */
typedef struct CacheFile CacheFile;
struct CacheFile {
    FileName name;
    _Atomic FileStatus status;
    uint64_t bytes;   /* Without its segments. */
    size_t first_row; /* The rows before it are in the chain. */
    Segment *segment; /* The last of the chain, which it holds; or NULL. */
    /* The cache sets these two, to say when it last used the file and how much that spares. */
    _Atomic uint64_t used, saving;
    gander_state *state; /* While it is unwritten. */
    CacheFile *next;
    struct Entry *entry; /* Whose it is, or NULL. Only the cache's thread uses this. */
};

typedef struct Catalog {
    uint64_t bytes, room;
    CacheFile *stored, *gone; /* The cache takes the second list, and frees its files. */
    size_t n_stored;
    Segment **segments; /* Sorted by name. */
    size_t n_segments, segment_capacity;
    FileName *trash; /* What is no longer counted, and must be deleted before the next write. */
    size_t n_trash, trash_capacity;
} Catalog;

void catalog_free(Catalog *catalog);

/* What decides the rows of a sequence's KV cache. */
typedef struct Sequence {
    Salt salt;
    const int32_t *tokens;
    size_t dropped, kept; /* By context shifts. */
} Sequence;

typedef struct Chain {
    Segment *last; /* Or NULL. */
    size_t n_rows;
    uint64_t bytes;
    bool can_grow; /* It cannot if another sequence's segment has the next one's name. */
} Chain;

/* Follows segments for as many of the sequence's first `most_rows` as they hold. */
Chain catalog_follow(Catalog *catalog, const Sequence *sequence, size_t most_rows);

/* Lists and counts a segment, which nobody holds yet. NULL when out of memory, or if its name is
 * taken. */
Segment *catalog_add_segment(Catalog *catalog, const Sequence *sequence, size_t first, size_t end,
                             uint64_t bytes);
Segment *catalog_find_segment(const Catalog *catalog, FileName name);
FileName segment_name(const Sequence *sequence, size_t first);

/* Both take NULL. The first returns its argument. */
Segment *segment_hold(Segment *segment);
void catalog_release(Catalog *catalog, Segment *segment);

/* Deletes a segment that is damaged or missing, and the snapshots that need it. */
void catalog_condemn(Catalog *catalog, Segment *segment);

/* Lists a file whose bytes are counted, in place of any with its name. */
void catalog_store(Catalog *catalog, CacheFile *file);

/* Moves a file, stored or not, to the list of those that are gone. */
void catalog_retire(Catalog *catalog, CacheFile *file, bool deletes);

/* Deletes files until `bytes` more fit, and returns whether they do. It spares every file that was
 * used later than `used`. */
bool catalog_make_room(Catalog *catalog, uint64_t bytes, uint64_t used);

#endif
