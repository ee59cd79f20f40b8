/* GGUF stores no normaliser or pre-tokenizer, only a choice among known ones. This finds the choice
 * that does what a tokenizer does. */
#ifndef TEXT_RECOGNIZE_H
#define TEXT_RECOGNIZE_H

#include "text/presets.h"
#include "text/read/builder.h"

typedef struct Pipeline {
    bool nfc;
    const SplitPreset *preset; /* For a byte-level tokenizer, */
    bool leading_space;
    SpaceRules spaces; /* and these for SentencePiece. */
} Pipeline;

gander_status recognize_pipeline(const gander_tokenizer *tokenizer, Pipeline *out,
                                 gander_error *err);

#endif
