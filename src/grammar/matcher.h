/* Follows a grammar along every path at once. Each set of paths that it meets gets a number and a
 * table of where each byte leads, so that most steps are one lookup. */
#ifndef GRAMMAR_MATCHER_H
#define GRAMMAR_MATCHER_H

#include "grammar/grammar.h"
#include "grammar/interner.h"

typedef uint32_t Position;
enum { NOWHERE }; /* After a byte that the grammar does not allow. */

#define NOT_YET_KNOWN UINT32_MAX

/* A place in a rule. Paths that call a rule at once share it, and so never multiply. */
typedef struct Path {
    NodeId node;
    uint32_t n_done;  /* The repetitions so far, if the node repeats. */
    Position callers; /* The paths that go on when the rule is done; NOWHERE in the root. */
} Path;

/* A set of paths. Each waits for a byte, or else all wait for one rule. */
typedef struct PathSet {
    uint32_t shortest; /* The fewest bytes that complete the text... */
    uint8_t nearest;   /* ...and the first of them. */
    bool is_complete;
    uint8_t marks;        /* Of the byte that led here. */
    uint8_t fence_length; /* How much of the fence the text ends in. */
    Path paths[];
} PathSet;

typedef struct PathList {
    Path *paths;
    size_t count, capacity;
} PathList;

/* It keeps its first failure, after which steps lead NOWHERE. */
typedef struct Matcher {
    const gander_grammar *grammar;
    Interner sets;
    Position (*after)[256];
    size_t capacity, n_kept;
    size_t work; /* Since the last matcher_settle(). */
    bool is_out_of_memory;

    /* For one step. */
    PathList pending, waiting, calls;
    struct Visit *visits;
    size_t n_visits, visits_capacity;
    uint32_t *latest_visit; /* For each node. It is never cleared, but checked. */
    TextBuffer scratch;
} Matcher;

/* Returns the start. The caller calls matcher_free(), even after a failure. */
Position matcher_init(Matcher *m, const gander_grammar *grammar);
void matcher_free(Matcher *m);
gander_status matcher_status(const Matcher *m, gander_error *err);

/* Takes the byte only where it is markup, if so asked. */
Position matcher_compute(Matcher *m, Position from, uint8_t byte, bool markup_only);

static inline Position matcher_step(Matcher *m, Position from, uint8_t byte)
{
    Position known = m->after[from][byte];
    return known != NOT_YET_KNOWN ? known : matcher_compute(m, from, byte, false);
}

static inline const PathSet *matcher_set(const Matcher *m, Position position)
{
    return (const PathSet *)m->sets.keys[position].bytes;
}

static inline size_t matcher_n_paths(const Matcher *m, Position position)
{
    return (m->sets.keys[position].length - sizeof(PathSet)) / sizeof(Path);
}

/* Call between tokens: it renews the limit on work. If it returns true, it has forgotten all
 * positions but this one, which has a new number. */
bool matcher_settle(Matcher *m, Position *position);

#endif
