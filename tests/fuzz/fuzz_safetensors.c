/* The input is a safetensors file; or else the JSON of its header, a NUL, and a config.json. */
#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    Text input = {(const char *)data, size};
    checkpoint_close(open_checkpoint(input));
    Text header = take_part(&input);
    char *config = input.length ? strndup(input.bytes, input.length) : NULL;
    exercise_model(safetensors_file(header, text_of("")), config);
    free(config);
    return 0;
}
