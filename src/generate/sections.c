#include "generate/sections.h"

#include <string.h>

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
    bool is_space = byte && strchr(" \t\r\n", byte);
    bool is_skipped = (f->skips_bracket && byte == '>') || (f->skips_space && is_space);
    f->skips_bracket = false;
    if (is_skipped)
        return false;
    f->skips_space = false;
    if (s->current == SECTION_START) {
        if (is_space && s->n_matched == 0)
            return true;
        if (byte == THOUGHT_OPENING[s->n_matched]) {
            watch_for(s, THOUGHT_OPENING, byte, SECTION_THOUGHT);
            return false;
        }
        s->current = SECTION_ANSWER;
        if (!f->call_opening || strncmp(f->call_opening, THOUGHT_OPENING, s->n_matched) != 0)
            s->n_matched = 0;
    }
    if (s->current == SECTION_ANSWER) {
        if (f->call_opening)
            watch_for(s, f->call_opening, byte, SECTION_CALL);
        return true;
    }
    watch_for(s, s->current == SECTION_THOUGHT ? THOUGHT_CLOSING : f->call_closing, byte,
              SECTION_ANSWER);
    return false;
}

bool sections_end_at(const Sections *s, const char *stop)
{
    return strstr(stop, THOUGHT_CLOSING) ||
           (s->format.call_closing && strstr(stop, s->format.call_closing));
}
