#include "grammar/grammar.h"

enum {
    MAX_NODES = 1 << 21,
    MAX_STEPS = 1 << 24,
    /* A part counts as impossible if even its shortest text is longer or deeper than this. */
    MAX_SHORTEST = 32 << 10,
    MAX_NESTING = 64,
};

NodeId grammar_fail_memory(GrammarBuilder *b)
{
    if (!b->status)
        b->status = FAIL_MEMORY(b->err);
    return NEVER;
}

static NodeId fail_size(GrammarBuilder *b)
{
    return GRAMMAR_FAIL(b, GANDER_ERROR_UNSUPPORTED,
                        "%s is too large, or has too many combinations; simplify it", b->subject);
}

bool grammar_spend(GrammarBuilder *b, size_t n_steps)
{
    b->n_steps += n_steps;
    if (b->n_steps > MAX_STEPS)
        fail_size(b);
    return !b->status;
}

bool grammar_intern(GrammarBuilder *b, Interner *interner, const void *key, size_t size,
                    uint32_t *number)
{
    *number = 0;
    if (grammar_spend(b, 1 + size / 8) && !intern(interner, key, size, number))
        grammar_fail_memory(b);
    return !b->status;
}

bool memo_find(GrammarBuilder *b, Memo *memo, const void *key, size_t size, uint32_t *index)
{
    size_t n_known = memo->keys.count;
    if (!RESERVE(memo->values, memo->capacity, n_known + 1))
        grammar_fail_memory(b);
    if (!grammar_intern(b, &memo->keys, key, size, index))
        return false;
    if (*index == n_known)
        memset(&memo->values[n_known], 0, sizeof *memo->values);
    return true;
}

void memo_free(Memo *memo)
{
    interner_free(&memo->keys);
    free(memo->values);
}

static NodeId add(GrammarBuilder *b, GrammarNode node)
{
    gander_grammar *g = &b->grammar;
    if (b->status)
        return NEVER;
    if (g->n_nodes == MAX_NODES)
        return fail_size(b);
    if (!RESERVE(g->nodes, g->capacity, g->n_nodes + 1))
        return grammar_fail_memory(b);
    node.shortest = UNBOUNDED;
    g->nodes[g->n_nodes] = node;
    return (NodeId)g->n_nodes++;
}

void grammar_begin(GrammarBuilder *b, const char *subject, gander_error *err)
{
    *b = (GrammarBuilder){.subject = subject, .err = err};
    add(b, (GrammarNode){NODE_EITHER});
    add(b, (GrammarNode){NODE_DONE});
}

void grammar_rewind(GrammarBuilder *b, const GrammarBuilder *earlier)
{
    gander_grammar grown = b->grammar;
    *b = *earlier;
    b->grammar.nodes = grown.nodes;
    b->grammar.capacity = grown.capacity;
}

static NodeId add_byte(GrammarBuilder *b, uint8_t low, uint8_t high, uint8_t marks, NodeId next)
{
    return next && low <= high ? add(b, (GrammarNode){NODE_BYTE, low, high, marks, next}) : NEVER;
}

NodeId grammar_range(GrammarBuilder *b, uint8_t low, uint8_t high, NodeId next)
{
    return add_byte(b, low, high, 0, next);
}

NodeId grammar_marked(GrammarBuilder *b, Text text, uint8_t marks, NodeId next)
{
    for (size_t i = text.length; i-- > 0;)
        next = add_byte(b, (uint8_t)text.bytes[i], (uint8_t)text.bytes[i], marks, next);
    return next;
}

NodeId grammar_text(GrammarBuilder *b, const char *text, NodeId next)
{
    return grammar_marked(b, text_of(text), 0, next);
}

NodeId grammar_markup(GrammarBuilder *b, const char *text, NodeId next)
{
    return grammar_marked(b, text_of(text), MARK_MARKUP, next);
}

NodeId grammar_either(GrammarBuilder *b, NodeId one, NodeId other)
{
    if (!one || !other)
        return one ? one : other;
    return add(b, (GrammarNode){NODE_EITHER, .next = one, .other = other});
}

NodeId grammar_repeat(GrammarBuilder *b, NodeId rule, Count count, NodeId next)
{
    if (!next || count.least > count.most)
        return NEVER;
    if (!rule || !count.most)
        return count.least ? NEVER : next;
    return add(b, (GrammarNode){NODE_REPEAT, .next = next, .other = rule, .count = count});
}

NodeId grammar_call(GrammarBuilder *b, NodeId rule, NodeId next)
{
    return next == DONE ? rule : grammar_repeat(b, rule, (Count){1, 1}, next);
}

NodeId grammar_declare(GrammarBuilder *b)
{
    return add(b, (GrammarNode){NODE_EITHER});
}

void grammar_define(GrammarBuilder *b, NodeId declared, NodeId definition)
{
    if (!b->status)
        b->grammar.nodes[declared].next = definition;
}

uint32_t grammar_shortest(const gander_grammar *grammar, NodeId id, uint32_t n_done)
{
    const GrammarNode *node = &grammar->nodes[id];
    uint64_t length = grammar->nodes[node->next].shortest;
    uint64_t other = grammar->nodes[node->other].shortest;
    if (node->kind == NODE_DONE)
        length = 0;
    else if (node->kind == NODE_BYTE)
        length++;
    else if (node->kind == NODE_EITHER)
        length = other < length ? other : length;
    else if (n_done < node->count.least)
        length += other * (node->count.least - n_done);
    return length > MAX_SHORTEST ? UNBOUNDED : (uint32_t)length;
}

/* Only declared nodes point to later ones, so each pass settles one more level of nesting. */
void grammar_measure(gander_grammar *g)
{
    bool changed = true;
    for (size_t pass = 0; changed && pass < MAX_NESTING + 2; pass++) {
        changed = false;
        for (NodeId id = DONE; id < g->n_nodes; id++) {
            uint32_t shortest = grammar_shortest(g, id, 0);
            changed |= shortest != g->nodes[id].shortest;
            g->nodes[id].shortest = shortest;
        }
    }
}

gander_status grammar_finish(GrammarBuilder *b, NodeId root, gander_grammar **out)
{
    *out = NULL;
    b->grammar.root = root;
    if (!b->status) {
        grammar_measure(&b->grammar);
        if (b->grammar.nodes[root].shortest == UNBOUNDED)
            b->status = FAIL(b->err, GANDER_ERROR_ARGUMENT,
                             "no value satisfies %s, within %d KiB, %d levels and numbers "
                             "of 64 bits; loosen it",
                             b->subject, MAX_SHORTEST >> 10, MAX_NESTING);
    }
    if (!b->status && (*out = mem_alloc(1, sizeof **out))) {
        **out = b->grammar;
        return GANDER_OK;
    }
    grammar_fail_memory(b);
    free(b->grammar.nodes);
    return b->status;
}

void gander_grammar_free(gander_grammar *grammar)
{
    if (grammar)
        free(grammar->nodes);
    free(grammar);
}
