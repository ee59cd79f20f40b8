/* The input is the note of a saved chat. One that is accepted must be so again once it is written.
 */
#include "fuzz.h"

#include "chat/transcript.h"

/* Empty if the note is refused. */
static TextBuffer rewritten(const char *note)
{
    static gander_model *model;
    model = model ? model : tiny_model_with_tower(0);
    Transcript transcript;
    TextBuffer out = {0};
    if (transcript_read(note, model, &transcript, &why) == GANDER_OK)
        REQUIRE(succeeds(transcript_write_note(&transcript, &out, &why)));
    transcript_free(&transcript);
    return out;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *note = strndup((const char *)data, size);
    TextBuffer once = rewritten(note), twice = rewritten(once.bytes);
    REQUIRE(!once.length == !twice.length);
    text_buffer_free(&once);
    text_buffer_free(&twice);
    free(note);
    return 0;
}
