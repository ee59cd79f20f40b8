#include "cache/tree.h"

#include <string.h>

size_t common_prefix(const int32_t *a, const int32_t *b, size_t most)
{
    size_t count = 0;
    while (count < most && a[count] == b[count])
        count++;
    return count;
}

Node *tree_root(Tree *tree, Salt salt)
{
    Node *root = tree->roots;
    while (root && !salts_equal(root->salt, salt))
        root = root->sibling;
    return root ? root : &tree->nothing;
}

Node *tree_match(Tree *tree, Salt salt, const int32_t *tokens, size_t n_tokens, size_t *matched)
{
    Node *node = tree_root(tree, salt);
    for (*matched = 0; *matched == node->depth && *matched < n_tokens;) {
        Node *child = node->child;
        while (child && child->tokens[0] != tokens[*matched])
            child = child->sibling;
        if (!child)
            break;
        node = child;
        *matched += common_prefix(node->tokens, tokens + *matched,
                                  min_size(node->length, n_tokens - *matched));
    }
    return node;
}

static Node *add_child(Tree *tree, Node *parent, const int32_t *tokens, size_t length)
{
    Node *node = mem_alloc(1, sizeof *node);
    int32_t *copy = mem_alloc(length, sizeof *copy);
    if (!node || !copy) {
        free(node);
        free(copy);
        return NULL;
    }
    memcpy(copy, tokens, length * sizeof *copy);
    *node = (Node){
        parent, NULL, parent->child, copy, length, parent->depth + length, .salt = parent->salt};
    tree->bytes += sizeof *node + length * sizeof *copy;
    return parent->child = node;
}

static Node *add_root(Tree *tree, Salt salt)
{
    Node *root = mem_alloc(1, sizeof *root);
    if (!root)
        return NULL;
    *root = (Node){.sibling = tree->roots, .salt = salt};
    tree->bytes += sizeof *root;
    return tree->roots = root;
}

static void detach(Tree *tree, Node *node)
{
    Node **link = node->parent ? &node->parent->child : &tree->roots;
    while (*link != node)
        link = &(*link)->sibling;
    *link = node->sibling;
    node->sibling = NULL;
}

/* Returns a new parent of `node`, which takes its first `length` tokens. */
static Node *split(Tree *tree, Node *node, size_t length)
{
    size_t rest = node->length - length;
    int32_t *tail = mem_alloc(rest, sizeof *tail);
    Node *head = tail ? add_child(tree, node->parent, node->tokens, length) : NULL;
    if (!head) {
        free(tail);
        return NULL;
    }
    memcpy(tail, node->tokens + length, rest * sizeof *tail);
    free(node->tokens);
    detach(tree, node);
    node->tokens = tail;
    node->length = rest;
    node->parent = head;
    head->child = node;
    tree->bytes -= length * sizeof *tail;
    return head;
}

Node *tree_insert(Tree *tree, Salt salt, const int32_t *tokens, size_t n_tokens)
{
    size_t matched;
    Node *node = tree_match(tree, salt, tokens, n_tokens, &matched);
    if (node == &tree->nothing)
        node = add_root(tree, salt);
    else if (matched < node->depth)
        node = split(tree, node, node->length - (node->depth - matched));
    if (!node || matched == n_tokens)
        return node;
    Node *leaf = add_child(tree, node, tokens + matched, n_tokens - matched);
    if (!leaf)
        tree_prune(tree, node);
    return leaf;
}

void tree_prune(Tree *tree, Node *node)
{
    while (node && !node->entry && !node->child) {
        Node *parent = node->parent;
        detach(tree, node);
        tree->bytes -= sizeof *node + node->length * sizeof *node->tokens;
        free(node->tokens);
        free(node);
        node = parent;
    }
}

Node *tree_next(const Node *top, const Node *node, bool descend)
{
    if (descend && node->child)
        return node->child;
    while (node != top && !node->sibling)
        node = node->parent;
    return node == top ? NULL : node->sibling;
}
