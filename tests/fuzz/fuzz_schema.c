/* The input is a JSON Schema, and after a NUL some bytes that steer a reply. Whatever its grammar
 * lets that reply be must be JSON. */
#include "fuzz.h"

#include "base/json_text.h"
#include "grammar/reader.h"

enum { LONGEST_START = 48, LONGEST_END = 256 };

/* Takes the first byte, from `wanted` on, that may follow. */
static bool read_near(Reader *reader, Bookmark *at, uint8_t wanted, TextBuffer *reply)
{
    matcher_settle(&reader->matcher, &at->position);
    for (unsigned i = 0; i <= UINT8_MAX; i++) {
        Text byte = {&(char){(char)(wanted + i)}, 1};
        if (reader_read(reader, at, byte, false)) {
            text_buffer_append(reply, byte);
            return true;
        }
    }
    return false;
}

static void follow(const gander_grammar *grammar, Text steering)
{
    Reader reader = {0};
    TextBuffer reply = {0};
    Bookmark at = {matcher_init(&reader.matcher, grammar)};
    bool goes_on = at.position;
    for (size_t i = 0; goes_on && i < min_size(steering.length, LONGEST_START); i++)
        goes_on = read_near(&reader, &at, (uint8_t)steering.bytes[i], &reply);
    json_type type;
    if (at.position && reader_complete(&reader, at, LONGEST_END, &reply))
        REQUIRE(json_text_type(text_buffer_view(&reply), &type));
    succeeds(matcher_status(&reader.matcher, &why));
    reader_free(&reader);
    free(reply.bytes);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    Text input = {(const char *)data, size}, schema = take_part(&input);
    gander_grammar *grammar;
    if (succeeds(gander_grammar_from_schema(schema.bytes, schema.length, &grammar, &why))) {
        follow(grammar, input);
        gander_grammar_free(grammar);
    }
    return 0;
}
