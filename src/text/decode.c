/* Ids to text, as a stream. A token may end inside a character, so its last bytes may wait. */
#include "text/tokenizer_parts.h"

#define REPLACEMENT "\xef\xbf\xbd" /* U+FFFD */

struct gander_decoder {
    const gander_tokenizer *tokenizer;
    bool strips_space; /* Until the first text. */
    char waiting[LONGEST_CHARACTER];
    size_t n_waiting;
    size_t length;
    char text[]; /* What the latest call returned. */
};

size_t tokenizer_longest_text(const gander_tokenizer *tokenizer)
{
    /* At worst every byte is replaced, and so is a character that was waiting. */
    return (tokenizer->vocabulary.longest_text + 1) * strlen(REPLACEMENT);
}

gander_status gander_decoder_create(const gander_tokenizer *tokenizer, bool at_start,
                                    gander_decoder **out, gander_error *err)
{
    *out = NULL;
    if (!tokenizer)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "gander_decoder_create() needs a tokenizer");
    *out = mem_alloc(1, sizeof **out + tokenizer_longest_text(tokenizer) + 1);
    if (!*out)
        return FAIL_MEMORY(err);
    (*out)->tokenizer = tokenizer;
    (*out)->strips_space = at_start && tokenizer->strips_space;
    return GANDER_OK;
}

void decoder_begin_text(gander_decoder *decoder)
{
    decoder->strips_space = decoder->tokenizer->strips_space;
}

bool decoder_is_waiting(const gander_decoder *decoder)
{
    return decoder->n_waiting > 0;
}

void gander_decoder_free(gander_decoder *decoder)
{
    free(decoder);
}

/* Writes `text` in place of the bytes that were waiting. */
static void release(gander_decoder *decoder, Text text)
{
    memcpy(decoder->text + decoder->length, text.bytes, text.length);
    decoder->length += text.length;
    decoder->n_waiting = 0;
}

/* False if `byte` only broke off the character before it, and must be offered again. */
static bool take_byte(gander_decoder *decoder, char byte)
{
    decoder->waiting[decoder->n_waiting++] = byte;
    Text waiting = {decoder->waiting, decoder->n_waiting};
    int32_t code = utf8_first(waiting).code;
    if (code != CHARACTER_UNFINISHED)
        release(decoder, code == CHARACTER_INVALID ? text_of(REPLACEMENT) : waiting);
    return code != CHARACTER_INVALID || waiting.length == 1;
}

static const char *hand_over(gander_decoder *decoder, size_t *length)
{
    decoder->text[decoder->length] = '\0';
    *length = decoder->length;
    decoder->length = 0;
    return decoder->text;
}

const char *gander_decoder_push(gander_decoder *decoder, int32_t token, size_t *length)
{
    const Vocabulary *vocabulary = &decoder->tokenizer->vocabulary;
    Text text = vocabulary_text(vocabulary, token);
    if (text.length && vocabulary_kind(vocabulary, token) != TOKEN_SPECIAL) {
        size_t at = decoder->strips_space && text.bytes[0] == ' ' ? 1 : 0;
        decoder->strips_space = false;
        while (at < text.length)
            if (take_byte(decoder, text.bytes[at]))
                at++;
    }
    return hand_over(decoder, length);
}

const char *gander_decoder_flush(gander_decoder *decoder, size_t *length)
{
    if (decoder->n_waiting)
        release(decoder, text_of(REPLACEMENT));
    return hand_over(decoder, length);
}
