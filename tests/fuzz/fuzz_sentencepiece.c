/* The input is a tokenizer.model. */
#include "fuzz.h"

#include "text/tokenizer_parts.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    Text input = {(const char *)data, size};
    gander_tokenizer *tokenizer;
    if (succeeds(tokenizer_from_text(input, "input", &tokenizer, &why))) {
        exercise_tokenizer(tokenizer, input);
        gander_tokenizer_free(tokenizer);
    }
    return 0;
}
