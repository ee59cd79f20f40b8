/* For test_round_trips.py. Encodes each line of hex digits, and prints in hex the tokens' bytes, a
 * comma, and what a decoder makes of the tokens. */
#include "base/buffer.h"
#include "gander/tokenizer.h"

#include <stdio.h>

static gander_error err;

static void print_hex(const char *bytes, size_t length)
{
    for (size_t i = 0; i < length; i++)
        printf("%02x", (uint8_t)bytes[i]);
}

static gander_status print_decoded(const gander_tokenizer *tokenizer, const IdList *tokens)
{
    size_t length;
    for (size_t i = 0; i < tokens->count; i++) {
        const char *bytes = gander_token_bytes(tokenizer, tokens->ids[i], &length);
        print_hex(bytes, length);
    }
    putchar(',');
    gander_decoder *decoder;
    TRY(gander_decoder_create(tokenizer, true, &decoder, &err));
    for (size_t i = 0; i <= tokens->count; i++) {
        const char *text = i < tokens->count ? gander_decoder_push(decoder, tokens->ids[i], &length)
                                             : gander_decoder_flush(decoder, &length);
        print_hex(text, length);
    }
    putchar('\n');
    gander_decoder_free(decoder);
    return GANDER_OK;
}

static gander_status round_trip(const gander_tokenizer *tokenizer, char *line)
{
    size_t length = strlen(line) / 2;
    for (size_t i = 0; i < length; i++) {
        uint32_t byte = 0;
        text_to_number((Text){line + 2 * i, 2}, 16, &byte);
        line[i] = (char)byte;
    }
    IdList tokens = {0};
    TRY(gander_encode(tokenizer, line, length, GANDER_ENCODE_NO_BOS | GANDER_ENCODE_PLAIN_TEXT,
                      &tokens.ids, &tokens.count, &err));
    gander_status status = print_decoded(tokenizer, &tokens);
    gander_free(tokens.ids);
    return status;
}

int main(int argc, char **argv)
{
    gander_tokenizer *tokenizer;
    gander_status status = gander_tokenizer_load(argc > 1 ? argv[1] : NULL, NULL, &tokenizer, &err);
    char *line = NULL;
    size_t capacity;
    while (status == GANDER_OK && getline(&line, &capacity, stdin) > 0)
        status = round_trip(tokenizer, line);
    if (status != GANDER_OK)
        fprintf(stderr, "usage: check_round_trip TOKENIZER; %s\n", err.message);
    free(line);
    gander_tokenizer_free(tokenizer);
    return status != GANDER_OK;
}
