/* A model's tokens, arranged so that a grammar can try them all at once. */
#ifndef GRAMMAR_LEXICON_H
#define GRAMMAR_LEXICON_H

#include "gander/model.h"
#include "grammar/reader.h"

typedef struct Lexicon Lexicon;

/* Made at the first call, and kept by the model, which needs a tokenizer. Threads may share it. */
gander_status lexicon_of(const gander_model *model, const Lexicon **out, gander_error *err);

/* Sets `allowed`, which has an entry for each logit, to the tokens that the grammar allows next.
 * Only lexicon_read() notices one that repeats a key or item. False if there are none. */
bool lexicon_allow(const Lexicon *lexicon, Reader *reader, Bookmark at, bool *allowed);

/* As reader_read(), for a token that is allowed and does not end the text. */
bool lexicon_read(const Lexicon *lexicon, Reader *reader, Bookmark *at, int32_t token);

/* Sets `tokens` to the fewest that spell a shortest completion, last first. False if it takes more
 * than `most`. */
bool lexicon_complete(const Lexicon *lexicon, Reader *reader, Bookmark at, size_t most,
                      IdList *tokens);

#endif
