#include "generate/sections.h"

#include "grammar/grammar.h"

#include <string.h>

const gander_reply_format *reply_format_copy(const gander_reply_format *format, Arena *arena)
{
    gander_reply_format *copy = arena_alloc(arena, 1, sizeof *copy);
    if (!copy)
        return NULL;
    *copy = *format;
    if (!format->call_grammar)
        return copy;
    size_t n_nodes = format->call_grammar->n_nodes;
    gander_grammar *grammar = arena_alloc(arena, 1, sizeof *grammar);
    GrammarNode *nodes = arena_alloc(arena, n_nodes, sizeof *nodes);
    if (!grammar || !nodes)
        return NULL;
    *grammar = *format->call_grammar;
    grammar->nodes = memcpy(nodes, grammar->nodes, n_nodes * sizeof *nodes);
    copy->call_grammar = grammar;
    return copy;
}

Sections sections_begin(const gander_reply_format *format)
{
    return format ? (Sections){*format, format->first} : (Sections){0};
}

/* Enters `next` once `tag` is whole. A tag's first byte comes nowhere else in it. */
static void watch_for(Sections *s, const char *tag, char byte, Section next)
{
    s->n_matched = byte == tag[s->n_matched] ? s->n_matched + 1 : byte == tag[0];
    if (tag[s->n_matched] == '\0') {
        s->current = next;
        s->n_matched = 0;
        s->format.skips_space = true;
    }
}

bool sections_take(Sections *s, char byte)
{
    gander_reply_format *f = &s->format;
    const char *opening = thought_opening(f->thought_tags),
               *closing = thought_closing(f->thought_tags);
    bool is_space = byte && strchr(" \t\r\n", byte);
    bool is_skipped = (f->skips_bracket && byte == '>') || (f->skips_space && is_space);
    f->skips_bracket = false;
    if (is_skipped)
        return false;
    f->skips_space = false;
    if (s->current == SECTION_START) {
        if (is_space && s->n_matched == 0)
            return true;
        if (byte == opening[s->n_matched]) {
            watch_for(s, opening, byte, SECTION_THOUGHT);
            return false;
        }
        s->current = SECTION_ANSWER;
        if (!f->call_opening || strncmp(f->call_opening, opening, s->n_matched) != 0)
            s->n_matched = 0;
    }
    if (s->current == SECTION_ANSWER) {
        if (f->call_opening)
            watch_for(s, f->call_opening, byte, SECTION_CALL);
        return true;
    }
    watch_for(s, s->current == SECTION_THOUGHT ? closing : f->call_closing, byte, SECTION_ANSWER);
    return false;
}

bool sections_end_at(const Sections *s, const char *stop)
{
    return strstr(stop, thought_closing(s->format.thought_tags)) ||
           (s->format.call_closing && strstr(stop, s->format.call_closing));
}
