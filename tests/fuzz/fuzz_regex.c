/* The input is a regular expression, and after a NUL some bytes that steer a reply. That reply must
 * be UTF-8. */
#include "fuzz.h"

#include "base/utf8.h"
#include "walk.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    Text input = {(const char *)data, size}, source = take_part(&input);
    gander_grammar *grammar;
    if (!succeeds(gander_grammar_from_regex(source.bytes, source.length, &grammar, &why)))
        return 0;
    TextBuffer reply = {0};
    if (walk_grammar(grammar, input, &reply))
        REQUIRE(utf8_valid_length(text_buffer_view(&reply)) == reply.length);
    free(reply.bytes);
    gander_grammar_free(grammar);
    return 0;
}
