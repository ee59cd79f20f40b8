/* A tokenizer as GGUF's keys. */
#ifndef TEXT_WRITE_GGUF_H
#define TEXT_WRITE_GGUF_H

#include "format/gguf_save.h"
#include "gander/tokenizer.h"

/* Pads the vocabulary to a model's `rows`. Refuses, by name, what GGUF cannot express. */
gander_status write_gguf_tokenizer(GgufHeader *header, const gander_tokenizer *tokenizer,
                                   size_t rows, gander_error *err);

#endif
