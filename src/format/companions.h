/* Files that are published beside a model, in its format, and are no model: draft heads, vision
 * projectors, importance matrices and adapters. Until one is opened, only its name and size
 * tell. */
#ifndef FORMAT_COMPANIONS_H
#define FORMAT_COMPANIONS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Whether the file's name leaves no doubt, as "mmproj-F16.gguf" and "mtp-goose.gguf" do. */
bool is_companion(const char *path);

typedef enum Verdict {
    VERDICT_COMPANION,
    VERDICT_DOUBTFUL, /* Its name suggests a companion, but it is as large as a model. */
    VERDICT_MODEL,
} Verdict;

typedef struct Candidate {
    const char *path;
    uint64_t size; /* Of all its parts. */
    Verdict verdict;
    unsigned words, bits; /* For judge_candidates(). A sure companion has 0 bits. */
} Candidate;

/* Gives each its verdict, by comparing it with the others. "goose-MTP-Q8_0.gguf" is a draft head
 * beside "goose-Q8_0.gguf", but a model among others of its size that all say "MTP". A word in
 * `asked`, which may be NULL, counts against none. */
void judge_candidates(Candidate *candidates, size_t count, const char *asked);

/* The advice for a place that holds only companions. */
#define ONLY_COMPANIONS                                                                         \
    "a draft head, projector, importance matrix or adapter, which is no model by itself; name " \
    "the model that it belongs to, or one that the adapter is merged into"

#endif
