/* The input is a JSON Schema, and after a NUL some bytes that steer a reply. Whatever its grammar
 * lets that reply be must be JSON. */
#include "fuzz.h"

#include "base/json_text.h"
#include "walk.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    Text input = {(const char *)data, size}, source = take_part(&input);
    gander_grammar *grammar;
    if (!succeeds(gander_grammar_from_schema(source.bytes, source.length, &grammar, &why)))
        return 0;
    TextBuffer reply = {0};
    json_type type;
    if (walk_grammar(grammar, input, &reply))
        REQUIRE(json_text_type(text_buffer_view(&reply), &type));
    free(reply.bytes);
    gander_grammar_free(grammar);
    return 0;
}
