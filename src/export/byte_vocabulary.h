/* A dummy's tokenizer: a token for each byte, a few special ones, and one that reads "<N>" for
 * each further row N of the model. */
#ifndef EXPORT_BYTE_VOCABULARY_H
#define EXPORT_BYTE_VOCABULARY_H

#include "base/buffer.h"

typedef struct ByteVocabulary {
    bool is_world;
    size_t first_byte, first_special, n_specials;
    const char *specials[3]; /* The first ends a text. */
    const char *chat_template;
} ByteVocabulary;

extern const ByteVocabulary world_vocabulary, chatml_vocabulary;

/* Append the text of tokenizer.json, and of tokenizer_config.json. */
gander_status byte_vocabulary_tokenizer(const ByteVocabulary *v, size_t rows, TextBuffer *out,
                                        gander_error *err);
gander_status byte_vocabulary_config(const ByteVocabulary *v, TextBuffer *out, gander_error *err);

#endif
