/* The parser's cursor over the lexemes. */
#include "jinja/syntax.h"

#include <stdio.h>

const Lexeme *parser_peek(const Parser *p, size_t ahead)
{
    static const Lexeme end = {LEXEME_END};
    const Lexeme *lexeme = p->r->status ? &end : p->at;
    for (; ahead && lexeme->kind != LEXEME_END; ahead--)
        lexeme++;
    return lexeme;
}

bool parser_sees(const Parser *p, size_t ahead, const char *word)
{
    const Lexeme *lexeme = parser_peek(p, ahead);
    return lexeme->kind >= LEXEME_NAME && text_is(lexeme->spelling, word);
}

bool parser_takes(Parser *p, const char *word)
{
    if (!parser_sees(p, 0, word))
        return false;
    p->r->line = p->at++->line;
    return true;
}

void parser_fail(Parser *p, const char *expected)
{
    p->r->line = p->at->line;
    if (p->at->kind == LEXEME_END)
        render_fail(p->r, "expected %s, but the template ends", expected);
    else
        render_fail(p->r, "expected %s, but found \"%.*s\"", expected, TEXT_SHOWN(p->at->spelling));
}

void parser_expect(Parser *p, const char *word)
{
    char quoted[32];
    if (!parser_takes(p, word)) {
        snprintf(quoted, sizeof quoted, "\"%s\"", word);
        parser_fail(p, quoted);
    }
}

Text parser_expect_name(Parser *p)
{
    if (parser_peek(p, 0)->kind == LEXEME_NAME)
        return p->at++->spelling;
    parser_fail(p, "a name");
    return text_of("");
}

Node *parser_node(Parser *p, NodeKind kind, Node *subject)
{
    Node *node = render_alloc(p->r, 1, sizeof *node);
    if (!node)
        node = &p->spare;
    *node = (Node){kind, .line = p->at->line, .subject = subject};
    return node;
}

Node **nodes_append(Node **end, Node *node)
{
    *end = node;
    return &node->next;
}
