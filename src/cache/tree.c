#include "cache/tree.h"

#include <string.h>

size_t common_prefix(const int32_t *a, const int32_t *b, size_t most)
{
    size_t count = 0;
    while (count < most && a[count] == b[count])
        count++;
    return count;
}

Node *tree_match(Tree *tree, const int32_t *tokens, size_t n_tokens, size_t *matched)
{
    Node *node = &tree->root;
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
    *node = (Node){parent, NULL, parent->child, copy, length, parent->depth + length};
    tree->bytes += sizeof *node + length * sizeof *copy;
    return parent->child = node;
}

static void detach(Node *node)
{
    Node **link = &node->parent->child;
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
    detach(node);
    node->tokens = tail;
    node->length = rest;
    node->parent = head;
    head->child = node;
    tree->bytes -= length * sizeof *tail;
    return head;
}

Node *tree_insert(Tree *tree, const int32_t *tokens, size_t n_tokens)
{
    size_t matched;
    Node *node = tree_match(tree, tokens, n_tokens, &matched);
    if (matched < node->depth)
        node = split(tree, node, node->length - (node->depth - matched));
    if (node && matched < n_tokens)
        node = add_child(tree, node, tokens + matched, n_tokens - matched);
    return node;
}

void tree_prune(Tree *tree, Node *node)
{
    while (node->parent && !node->entry && !node->child) {
        Node *parent = node->parent;
        detach(node);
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
