#include "format/companions.h"

#include "base/file.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

/* No model's name begins with one of these, though it may have them further on. */
static const char *const PREFIXES[] = {"mtp",     "dflash",    "dspark", "eagle3",
                                       "imatrix", "projector", "adapter"};

/* These may mark a companion, or be a part of a model's name. */
static const char *const WORDS[] = {
    "mtp",    "fastmtp", "nextn",      "dflash",    "dspark",    "eagle", "medusa",
    "draft",  "drafter", "speculator", "assistant", "head",      "lora",  "adapter",
    "vision", "visual",  "audio",      "encoder",   "projector", "vit",   "clip"};

/* Whether `word`, and perhaps a version's digits, make up a whole word at `at`. */
static bool is_word_at(const char *at, const char *word)
{
    size_t length = strlen(word);
    if (!caseless_starts_with(at, word))
        return false;
    return !isalpha((unsigned char)at[length + strspn(at + length, "0123456789")]);
}

static bool has_word(const char *text, const char *word)
{
    for (const char *at = text; *at; at++)
        if ((at == text || !isalnum((unsigned char)at[-1])) && is_word_at(at, word))
            return true;
    return false;
}

/* A model that was quantised with one often says so too, and then goes on to name its type. */
static bool is_importance_matrix(const char *name)
{
    bool is_quantised = has_word(name, "q") || has_word(name, "iq");
    return caseless_find(name, "imatrix.gguf") || (has_word(name, "imatrix") && !is_quantised);
}

bool is_companion(const char *path)
{
    const char *name = path_file_name(path);
    for (size_t i = 0; i < COUNT_OF(PREFIXES); i++)
        if (is_word_at(name, PREFIXES[i]))
            return true;
    return caseless_find(name, "mmproj") || is_importance_matrix(name);
}

static unsigned companion_words(const char *path)
{
    unsigned bits = 0;
    for (size_t i = 0; i < COUNT_OF(WORDS); i++)
        bits |= (unsigned)has_word(path, WORDS[i]) << i;
    return bits;
}

/* By the last type in a path, as 4 for "goose-IQ4_XS.gguf", or 16 if it names none. */
static unsigned nominal_bits(const char *path)
{
    static const char *const types[] = {"q", "iq", "tq", "f", "bf", "fp", "mxfp", "nvfp"};
    unsigned long bits = 0;
    for (const char *at = path; *at; at++) {
        if (at > path && isalnum((unsigned char)at[-1]))
            continue;
        for (size_t i = 0; i < COUNT_OF(types); i++)
            if (is_word_at(at, types[i]) && isdigit((unsigned char)at[strlen(types[i])]))
                bits = strtoul(at + strlen(types[i]), NULL, 10);
    }
    return bits && bits <= 32 ? (unsigned)bits : 16;
}

static Verdict verdict_beside(const Candidate *c, const Candidate *other)
{
    /* Scales add about half a bit. A wider type may hold tensors of a narrower one, and so need not
     * be larger. */
    double widening = (c->bits + 0.5) / (other->bits + 0.5);
    double expected = (double)other->size * widening, size = (double)c->size;
    double least = widening < 1 ? expected : (double)other->size;
    /* One model's mixes of a type differ in size too, so with the same words it takes more. */
    if (size < least * (c->words == other->words ? 0.5 : 0.75))
        return VERDICT_COMPANION;
    /* A name counts against a file only beside a plainer one. */
    bool is_plainer = c->words != other->words && !(other->words & ~c->words);
    if (!is_plainer)
        return VERDICT_MODEL;
    return size > 0.75 * expected && size < 1.35 * expected ? VERDICT_DOUBTFUL : VERDICT_COMPANION;
}

void judge_candidates(Candidate *candidates, size_t count, const char *asked)
{
    unsigned excused = asked ? companion_words(asked) : 0;
    for (size_t i = 0; i < count; i++) {
        Candidate *c = &candidates[i];
        c->verdict = is_companion(c->path) ? VERDICT_COMPANION : VERDICT_MODEL;
        c->words = companion_words(c->path) & ~excused;
        c->bits = c->verdict == VERDICT_MODEL ? nominal_bits(c->path) : 0;
    }
    for (size_t i = 0; i < count; i++) {
        Candidate *c = &candidates[i];
        for (size_t k = 0; k < count && c->words && c->verdict != VERDICT_COMPANION; k++) {
            Verdict verdict = candidates[k].bits ? verdict_beside(c, &candidates[k]) : c->verdict;
            c->verdict = verdict < c->verdict ? verdict : c->verdict;
        }
    }
}
