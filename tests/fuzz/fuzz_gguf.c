/* The input is a GGUF file: as it is, and then with zeros for the weights that it lacks. */
#include "fuzz.h"

#include "text/tokenizer.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    Text input = {(const char *)data, size};
    Checkpoint *checkpoint = open_checkpoint(input);
    gander_tokenizer *tokenizer;
    if (checkpoint &&
        succeeds(tokenizer_for_checkpoint(checkpoint, false, NULL, &tokenizer, &why))) {
        exercise_tokenizer(tokenizer, input);
        gander_tokenizer_free(tokenizer);
    }
    checkpoint_close(checkpoint);
    exercise_model(with_zeros(input), NULL);
    return 0;
}
