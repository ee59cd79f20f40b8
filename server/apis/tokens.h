/* Between text and token ids. */
#ifndef SERVER_APIS_TOKENS_H
#define SERVER_APIS_TOKENS_H

#include "http/exchange.h"

Text token_text(const Server *server, int32_t token); /* Empty without a tokenizer. */

/* Appends the ids as int32_t, or records the exchange's problem. */
void encode_text(Exchange *x, Text text, unsigned flags, TextBuffer *out);

/* Appends the text, in which special tokens are spelled out. */
void spell_tokens(const Server *server, const int32_t *tokens, size_t n_tokens, TextBuffer *out);

void write_tokens(TextBuffer *out, const int32_t *tokens, size_t n_tokens); /* As a JSON list. */

#endif
