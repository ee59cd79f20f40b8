/* GGUF does not store how a byte-level tokenizer finds words. It stores a name for that, in
 * tokenizer.ggml.pre, and this table says what each name means. */
#ifndef TEXT_PRESETS_H
#define TEXT_PRESETS_H

#include "text/steps.h"

enum { PRESET_NAMES = 10, PRESET_SPLITS = 6 };

/* Each list ends at its first NULL, or when it is full. */
typedef struct SplitPreset {
    const char *names[PRESET_NAMES];   /* The first is written. */
    const char *splits[PRESET_SPLITS]; /* Each cuts up the pieces that the one before left. */
    bool nfc, add_bos;                 /* Where the file does not say. */
    bool ignore_merges;
} SplitPreset;

/* NULL after the last. */
const SplitPreset *split_preset_at(size_t index);

/* NULL for an unknown name. */
const SplitPreset *split_preset_find(const char *name);

/* Appends the preset's pre-tokenizer. */
gander_status split_preset_add_steps(const SplitPreset *preset, bool leading_space, Steps *steps,
                                     gander_error *err);

#endif
