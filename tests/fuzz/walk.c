#include "walk.h"

#include "fuzz.h"
#include "grammar/reader.h"

enum { LONGEST_START = 48, LONGEST_END = 256 };

/* Takes the first byte, from `wanted` on, that may follow. */
static bool read_near(Reader *reader, Bookmark *at, uint8_t wanted, TextBuffer *reply)
{
    matcher_settle(&reader->matcher, &at->position);
    for (unsigned i = 0; i <= UINT8_MAX; i++) {
        Text byte = {&(char){(char)(wanted + i)}, 1};
        Bookmark after = *at;
        if (reader_read(reader, &after, byte, false) && reader_can_go_on(reader, after)) {
            *at = after;
            text_buffer_append(reply, byte);
            return true;
        }
    }
    return false;
}

bool walk_grammar(const gander_grammar *grammar, Text steering, TextBuffer *reply)
{
    Reader reader = {0};
    Bookmark at = {matcher_init(&reader.matcher, grammar)};
    bool goes_on = at.position;
    for (size_t i = 0; goes_on && i < min_size(steering.length, LONGEST_START); i++)
        goes_on = read_near(&reader, &at, (uint8_t)steering.bytes[i], reply);
    bool is_complete = at.position && reader_complete(&reader, at, LONGEST_END, reply);
    succeeds(matcher_status(&reader.matcher, &why));
    reader_free(&reader);
    return is_complete;
}
