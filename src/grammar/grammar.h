/* A grammar is a graph over bytes. A rule is a node from which paths lead to DONE, and rules may
 * call each other. Graphs are built from the end: each function takes the node that follows. */
#ifndef GRAMMAR_GRAMMAR_H
#define GRAMMAR_GRAMMAR_H

#include "base/buffer.h"
#include "gander/grammar.h"
#include "grammar/interner.h"
#include "grammar/notation.h"

typedef uint32_t NodeId;
enum { NEVER, DONE }; /* The node that matches nothing, and the end of every rule. */

#define UNBOUNDED UINT32_MAX

/* How many, with both ends included. */
typedef struct Count {
    uint32_t least, most;
} Count;

#define ANY_COUNT ((Count){0, UNBOUNDED})

static inline Count count_within(Count a, Count b)
{
    return (Count){a.least > b.least ? a.least : b.least, a.most < b.most ? a.most : b.most};
}

/* What is left of a count, whose `most` is at least `n`, after `n`. */
static inline Count count_after(Count count, uint32_t n)
{
    return (Count){count.least > n ? count.least - n : 0,
                   count.most == UNBOUNDED ? UNBOUNDED : count.most - n};
}

/* What a byte is part of. */
enum {
    MARK_MARKUP = 1, /* Syntax, not content. A special token may spell it. */
    MARK_GAP = 2,    /* White space that may be left out. */
    /* A grammar cannot forbid a repeated key or item, so a Reader does, with the help of these. */
    MARK_OPEN = 4, /* Of an object or an array. */
    MARK_CLOSE = 8,
    MARK_KEY_START = 16,
    MARK_KEY_END = 32,
    MARK_SET_START = 64, /* The bracket of an array whose items must differ... */
    MARK_ITEM_END = 128, /* ...and the comma or bracket after each of them. */
};

typedef enum NodeKind {
    NODE_EITHER, /* `other` or `next`. */
    NODE_BYTE,   /* One from `low` to `high`, and then `next`. */
    NODE_REPEAT, /* The rule `other`, `count` times, and then `next`. */
    NODE_DONE,
} NodeKind;

typedef struct GrammarNode {
    uint8_t kind, low, high, marks;
    NodeId next, other;
    Count count;
    uint32_t shortest; /* The fewest bytes from here to DONE; UNBOUNDED if there is no way. */
} GrammarNode;

struct gander_grammar {
    GrammarNode *nodes;
    size_t n_nodes, capacity;
    NodeId root;
    /* The tag that ends a raw string, such as </parameter>, or empty. A string must not contain it,
     * so only markup may spell it. Its first byte occurs in it once. */
    Text fence;
    /* It has sets or limited keys, so a text may begin what can only end as a repetition. */
    bool has_dead_ends;
};

/* It keeps its first failure, and makes only NEVER from then on. */
typedef struct GrammarBuilder {
    gander_grammar grammar;
    const char *subject; /* What messages call the source, such as "the schema". */
    size_t n_steps;
    Notation notation;          /* Of the values that are being built. */
    NodeId gap, json_character; /* Rules that json_syntax.c makes once. */
    gander_status status;
    gander_error *err;
} GrammarBuilder;

#define GRAMMAR_FAIL(b, ...) \
    ((b)->status = (b)->status ? (b)->status : FAIL((b)->err, __VA_ARGS__), NEVER)
NodeId grammar_fail_memory(GrammarBuilder *b);

void grammar_begin(GrammarBuilder *b, const char *subject, gander_error *err);

/* Takes back all that was built since `earlier` was copied from the builder, and any failure. */
void grammar_rewind(GrammarBuilder *b, const GrammarBuilder *earlier);

/* Sets each node's `shortest`, as grammar_finish() does too. */
void grammar_measure(gander_grammar *g);

/* Hands over the grammar, or the builder's failure. A root that matches nothing is one. */
gander_status grammar_finish(GrammarBuilder *b, NodeId root, gander_grammar **out);

/* Counts work that makes no nodes against a limit. False once the builder has failed. */
bool grammar_spend(GrammarBuilder *b, size_t n_steps);

/* As intern(), but a lack of memory fails the builder. False once the builder has failed. */
bool grammar_intern(GrammarBuilder *b, Interner *interner, const void *key, size_t size,
                    uint32_t *number);

/* Results by a key of bytes, so that each is worked out once. A zeroed Memo is empty. */
typedef struct Memo {
    Interner keys;
    union MemoValue {
        void *pointer;
        uint32_t number;
    } * values;
    size_t capacity;
} Memo;

/* Sets *index to the key's place in `values`, which may move, and which is zeroed for a new key.
 * False once the builder has failed. */
bool memo_find(GrammarBuilder *b, Memo *memo, const void *key, size_t size, uint32_t *index);
void memo_free(Memo *memo);

NodeId grammar_range(GrammarBuilder *b, uint8_t low, uint8_t high, NodeId next);
NodeId grammar_marked(GrammarBuilder *b, Text text, uint8_t marks, NodeId next);
NodeId grammar_text(GrammarBuilder *b, const char *text, NodeId next);
NodeId grammar_markup(GrammarBuilder *b, const char *text, NodeId next);
NodeId grammar_either(GrammarBuilder *b, NodeId one, NodeId other);
NodeId grammar_repeat(GrammarBuilder *b, NodeId rule, Count count, NodeId next);
NodeId grammar_call(GrammarBuilder *b, NodeId rule, NodeId next);

/* A node to be defined later, for cycles. Every cycle must pass a byte. */
NodeId grammar_declare(GrammarBuilder *b);
void grammar_define(GrammarBuilder *b, NodeId declared, NodeId definition);

/* The fewest bytes to DONE from a node, which if it repeats has done so `n_done` times. */
uint32_t grammar_shortest(const gander_grammar *grammar, NodeId id, uint32_t n_done);

#endif
