/* The keys of a tokenizer in GGUF. */
#ifndef TEXT_GGUF_KEYS_H
#define TEXT_GGUF_KEYS_H

#define KEY(name) "tokenizer.ggml." name

/* Ollama's list of the ends that a model's configs name. */
#define KEY_CONFIG_ENDS KEY("eos_token_ids")

/* The ids that are never to be generated. */
#define KEY_SUPPRESSED KEY("suppress_tokens")

/* The rest are gander's own, and other programs pass over them. Each is written only where the
 * usual keys would change what a tokenizer does. */

/* Every id that ends a text. With it, none is guessed from its spelling. */
#define KEY_ENDS "tokenizer.gander.end_token_ids"

/* What a template gets as bos_token and its like, in the order of named_token_keys; "" for none. */
#define KEY_NAMED_TOKENS "tokenizer.gander.named_tokens"

/* For each token, how it is looked for: a sum of the following. */
#define KEY_TOKEN_FLAGS "tokenizer.gander.token_flags"
enum { FLAG_LSTRIP = 1, FLAG_RSTRIP = 2, FLAG_SINGLE_WORD = 4, FLAG_NORMALIZED = 8 };

/* Pairs merge as in tiktoken, which the list of merges only comes close to. */
#define KEY_MERGES_BY_ID "tokenizer.gander.merges_by_id"

/* Takes the place of add_bos_token in a "gemma4" tokenizer, where readers ignore that. */
#define KEY_ADDS_BOS "tokenizer.gander.add_bos_token"

/* Whether decoding drops a space that begins the text. */
#define KEY_STRIPS_SPACE "tokenizer.gander.strips_space"

#endif
