/* The input is a tokenizer's file of any form, and then the files beside it, each after a
 * NUL. */
#include "fuzz.h"

static const char *const names[] = {
    "tokenizer.json", "tokenizer_config.json",  "special_tokens_map.json", "added_tokens.json",
    "config.json",    "generation_config.json", "chat_template.json",      "merges.txt",
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    Text input = {(const char *)data, size}, rest = input;
    for (size_t i = 0; i < COUNT_OF(names); i++)
        write_scratch_file(names[i], take_part(&rest));
    gander_tokenizer *tokenizer;
    if (succeeds(gander_tokenizer_load(scratch_folder(), NULL, &tokenizer, &why))) {
        exercise_tokenizer(tokenizer, input);
        gander_tokenizer_free(tokenizer);
    }
    return 0;
}
