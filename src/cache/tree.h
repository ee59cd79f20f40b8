/* A radix tree of token sequences, with a root for each salt. Requests share cached states only if
 * their salts are equal. */
#ifndef CACHE_TREE_H
#define CACHE_TREE_H

#include "base/memory.h"

#include <string.h>
#include <xxhash.h>

/* A hash of a request's `cache_salt`; all zeros for none. */
typedef struct Salt {
    uint64_t high, low;
} Salt;

static inline Salt salt_of(const char *text)
{
    if (!text || !*text)
        return (Salt){0};
    XXH128_hash_t hash = XXH3_128bits(text, strlen(text));
    return (Salt){hash.high64, hash.low64};
}

/* Every key of an encoder depends on all of its source, so each source has a tree of its own. The
 * tree compares the tokens, and the salt holds their exact count, so no collision of the hash can
 * make two sources share a state. */
static inline Salt salt_with_source(Salt salt, const int32_t *tokens, size_t n_tokens)
{
    return (Salt){salt.high ^ XXH3_64bits(tokens, n_tokens * sizeof *tokens), salt.low ^ n_tokens};
}

static inline bool salts_equal(Salt a, Salt b)
{
    return a.high == b.high && a.low == b.low;
}

typedef struct Node Node;
struct Node {
    Node *parent, *child, *sibling;
    int32_t *tokens; /* Those that lead here from the parent. */
    size_t length, depth;
    struct Entry *entry; /* What is known of the sequence that ends here, or NULL. */
    Salt salt;
    size_t text_offset; /* Scratch for cache_match_text(). */
};

/* A zeroed Tree is empty. */
typedef struct Tree {
    Node *roots;  /* Siblings of each other, with no parent and no tokens. */
    Node nothing; /* Stands for the root of a salt that has no sequences. */
    size_t bytes;
} Tree;

Node *tree_root(Tree *tree, Salt salt);

/* Follows `tokens` as far as the tree does. Returns the node that holds the last one matched. */
Node *tree_match(Tree *tree, Salt salt, const int32_t *tokens, size_t n_tokens, size_t *matched);

/* The node at which exactly these tokens end. NULL when out of memory. */
Node *tree_insert(Tree *tree, Salt salt, const int32_t *tokens, size_t n_tokens);

/* Removes `node` and its ancestors, for as long as they have no entry and no child. */
void tree_prune(Tree *tree, Node *node);

/* The node after `node` in a walk of all below `top`, or NULL. `descend` includes its children. */
Node *tree_next(const Node *top, const Node *node, bool descend);

size_t common_prefix(const int32_t *a, const int32_t *b, size_t most);

#endif
