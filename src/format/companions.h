/* Files that are published beside a model, in its format, and are no model: draft heads, vision
 * projectors, importance matrices and adapters. Until one is opened, only its name tells. */
#ifndef FORMAT_COMPANIONS_H
#define FORMAT_COMPANIONS_H

#include <stdbool.h>

/* Whether the file's name leaves no doubt, as "mmproj-F16.gguf" and "mtp-goose.gguf" do. */
bool is_companion(const char *path);

/* A bit for each word of `path` that may mark a companion. "goose-MTP-Q8_0.gguf" is a draft head
 * beside "goose-Q8_0.gguf", but a model among others that all say "MTP". So a file is passed over
 * only for a word that another candidate lacks. */
unsigned companion_words(const char *path);

/* The advice for a place that holds only companions. */
#define ONLY_COMPANIONS                                                                         \
    "a draft head, projector, importance matrix or adapter, which is no model by itself; name " \
    "the model that it belongs to, or one that the adapter is merged into"

#endif
