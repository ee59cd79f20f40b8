#include "cache/catalog.h"

/* Without memory for the note, the file stays until the next start counts it again. */
static void add_to_trash(Catalog *c, FileName name)
{
    if (RESERVE(c->trash, c->trash_capacity, c->n_trash + 1))
        c->trash[c->n_trash++] = name;
}

static int compare_names(FileName a, FileName b)
{
    const uint64_t x[] = {a.tokens, a.salt.high, a.salt.low};
    const uint64_t y[] = {b.tokens, b.salt.high, b.salt.low};
    return memcmp(x, y, sizeof x);
}

/* ---- Segments ---- */

/* Where the segment of this name is, or would go. */
static size_t place_of(const Catalog *c, FileName name)
{
    size_t low = 0, high = c->n_segments;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (compare_names(c->segments[middle]->name, name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

Segment *catalog_find_segment(const Catalog *c, FileName name)
{
    size_t at = place_of(c, name);
    return at < c->n_segments && !compare_names(c->segments[at]->name, name) ? c->segments[at]
                                                                             : NULL;
}

/* The hash of what comes before the first row. After a shift, row r is for token dropped + r. */
static uint64_t hash_start(const Sequence *s)
{
    const int32_t shifts[] = {(int32_t)s->dropped, s->dropped ? (int32_t)s->kept : 0};
    return hash_tokens(hash_tokens(EMPTY_HASH, shifts, COUNT_OF(shifts)), s->tokens, s->dropped);
}

FileName segment_name(const Sequence *s, size_t first)
{
    return (FileName){s->salt, hash_tokens(hash_start(s), s->tokens + s->dropped, first + 1), true};
}

Segment *catalog_add_segment(Catalog *c, const Sequence *s, size_t first, size_t end,
                             uint64_t bytes)
{
    FileName name = segment_name(s, first);
    if (catalog_find_segment(c, name) ||
        !RESERVE(c->segments, c->segment_capacity, c->n_segments + 1))
        return NULL;
    size_t token_bytes = (end - first) * sizeof *s->tokens;
    Segment *segment = mem_alloc(1, sizeof *segment + token_bytes);
    if (!segment)
        return NULL;
    *segment = (Segment){name, bytes, first, end, .is_listed = true};
    memcpy(segment->tokens, s->tokens + s->dropped + first, token_bytes);
    size_t at = place_of(c, name);
    for (size_t i = c->n_segments++; i > at; i--)
        c->segments[i] = c->segments[i - 1];
    c->bytes += bytes;
    return c->segments[at] = segment;
}

static void unlist(Catalog *c, Segment *segment)
{
    if (!segment->is_listed)
        return;
    size_t at = place_of(c, segment->name);
    for (c->n_segments--; at < c->n_segments; at++)
        c->segments[at] = c->segments[at + 1];
    segment->is_listed = false;
    c->bytes -= segment->bytes;
    add_to_trash(c, segment->name);
}

Segment *segment_hold(Segment *segment)
{
    if (segment)
        segment->n_holders++;
    return segment;
}

void catalog_release(Catalog *c, Segment *segment)
{
    while (segment && --segment->n_holders == 0) {
        Segment *parent = segment->parent;
        unlist(c, segment);
        free(segment);
        segment = parent;
    }
}

/* A segment's file does not name its parent, so it gets one when a chain first passes through. */
Chain catalog_follow(Catalog *c, const Sequence *s, size_t most_rows)
{
    Chain chain = {.can_grow = true};
    const int32_t *tokens = s->tokens + s->dropped;
    for (uint64_t hash = hash_start(s); chain.n_rows < most_rows;) {
        const int32_t *next = tokens + chain.n_rows;
        Segment *segment = catalog_find_segment(c, (FileName){s->salt, hash_tokens(hash, next, 1)});
        if (!segment)
            break;
        if (segment->first != chain.n_rows || segment->tokens[0] != *next) {
            chain.can_grow = false;
            break;
        }
        Segment *old_parent = segment->parent;
        segment->parent = segment_hold(chain.last);
        catalog_release(c, old_parent);
        size_t n_shared =
            common_prefix(segment->tokens, next, min_size(segment->end, most_rows) - chain.n_rows);
        hash = hash_tokens(hash, next, n_shared);
        chain = (Chain){segment, chain.n_rows + n_shared, chain.bytes + segment->bytes, true};
    }
    return chain;
}

/* ---- Snapshots ---- */

void catalog_retire(Catalog *c, CacheFile *file, bool deletes)
{
    if (file->status == FILE_GONE)
        return;
    if (file->status == FILE_STORED) {
        CacheFile **link = &c->stored;
        while (*link != file)
            link = &(*link)->next;
        *link = file->next;
        c->n_stored--;
    }
    if (deletes)
        add_to_trash(c, file->name);
    c->bytes -= file->bytes;
    catalog_release(c, file->segment);
    file->segment = NULL;
    file->status = FILE_GONE;
    file->next = c->gone;
    c->gone = file;
}

static bool is_whole(const Segment *chain)
{
    while (chain && chain->is_listed)
        chain = chain->parent;
    return !chain;
}

void catalog_condemn(Catalog *c, Segment *segment)
{
    unlist(c, segment_hold(segment));
    for (CacheFile *file = c->stored, *next; file; file = next) {
        next = file->next;
        if (!is_whole(file->segment))
            catalog_retire(c, file, true);
    }
    catalog_release(c, segment);
}

void catalog_store(Catalog *c, CacheFile *file)
{
    CacheFile *old = c->stored;
    while (old && compare_names(old->name, file->name))
        old = old->next;
    if (old)
        catalog_retire(c, old, false);
    if (!is_whole(file->segment)) { /* A segment proved damaged while the file was written. */
        catalog_retire(c, file, true);
        return;
    }
    file->next = c->stored;
    c->stored = file;
    c->n_stored++;
    file->status = FILE_STORED;
}

/* ---- Eviction ----
 *
 * As in memory, the first file to go spares the least prefill for its size, and has been unused
 * longest. Its size includes a share of its segments, each of which is divided among its holders.
 */

static double worth(const CacheFile *file, uint64_t now)
{
    enum { YOUTH = 8, MOST_SHARERS = 1024 };
    uint64_t bytes = file->bytes, n_sharers = 1;
    for (const Segment *s = file->segment; s && n_sharers < MOST_SHARERS; s = s->parent) {
        n_sharers *= s->n_holders;
        bytes += s->bytes / n_sharers;
    }
    double age = (double)(now - min_size(file->used, now) + YOUTH);
    return (double)file->saving / ((double)bytes * age * age);
}

static CacheFile *least_worth(const Catalog *c, uint64_t now)
{
    CacheFile *least = NULL;
    double lowest = 0;
    for (CacheFile *file = c->stored; file; file = file->next) {
        if (file->used > now)
            continue;
        double value = worth(file, now);
        if (!least || value < lowest) {
            least = file;
            lowest = value;
        }
    }
    return least;
}

/* A process that was killed may have left a segment without the snapshot that it was for. Releasing
 * one may take its parents off the list too. */
static void release_orphans(Catalog *c, uint64_t bytes)
{
    for (size_t i = c->n_segments; i-- > 0 && c->bytes + bytes > c->room;)
        if (i < c->n_segments && !c->segments[i]->n_holders)
            catalog_release(c, segment_hold(c->segments[i]));
}

bool catalog_make_room(Catalog *c, uint64_t bytes, uint64_t used)
{
    release_orphans(c, bytes);
    while (c->bytes + bytes > c->room) {
        CacheFile *victim = least_worth(c, used);
        if (!victim)
            return false;
        catalog_retire(c, victim, true);
    }
    return true;
}

static void free_files(CacheFile *list)
{
    for (CacheFile *next; list; list = next) {
        next = list->next;
        free(list);
    }
}

void catalog_free(Catalog *c)
{
    free_files(c->stored);
    free_files(c->gone);
    /* A segment that is not listed lives on only as the parent of one that is. */
    for (size_t i = 0; i < c->n_segments; i++) {
        Segment *s = c->segments[i]->parent;
        while (s && !s->is_listed && --s->n_holders == 0) {
            Segment *parent = s->parent;
            free(s);
            s = parent;
        }
    }
    for (size_t i = 0; i < c->n_segments; i++)
        free(c->segments[i]);
    free(c->segments);
    free(c->trash);
}
