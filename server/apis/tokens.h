/* Between text and token ids. */
#ifndef SERVER_APIS_TOKENS_H
#define SERVER_APIS_TOKENS_H

#include "http/exchange.h"

Text token_text(const Model *model, int32_t token); /* Empty without a tokenizer. */

bool has_tokenizer(Exchange *x); /* Otherwise it records the exchange's problem. */

/* These append ids as int32_t, or record the exchange's problem. `key` names the JSON list. */
void encode_text(Exchange *x, Text text, unsigned flags, TextBuffer *out);
void read_tokens(Exchange *x, json_object *list, const char *key, TextBuffer *out);

/* Appends the text, in which special tokens are spelled out. */
void spell_tokens(const Model *model, const int32_t *tokens, size_t n_tokens, TextBuffer *out);

void write_tokens(TextBuffer *out, const int32_t *tokens, size_t n_tokens); /* As a JSON list. */

#endif
