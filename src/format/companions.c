#include "format/companions.h"

#include "base/file.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

/* No model's name begins with one of these, though it may have them further on. */
static const char *const PREFIXES[] = {"mtp",     "dflash",    "dspark", "eagle3",
                                       "imatrix", "projector", "adapter"};

static const char *const WORDS[] = {"mtp",    "nextn",     "dflash",  "dspark",     "eagle",
                                    "medusa", "draft",     "drafter", "speculator", "lora",
                                    "vision", "projector", "adapter", "vit",        "clip"};

/* Whether `word`, and perhaps a version's digits, make up a whole word at `at`. */
static bool is_word_at(const char *at, const char *word)
{
    size_t length = strlen(word);
    if (strncasecmp(at, word, length) != 0)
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
    return strcasestr(name, "imatrix.gguf") || (has_word(name, "imatrix") && !is_quantised);
}

bool is_companion(const char *path)
{
    const char *name = path_file_name(path);
    for (size_t i = 0; i < COUNT_OF(PREFIXES); i++)
        if (is_word_at(name, PREFIXES[i]))
            return true;
    return strcasestr(name, "mmproj") || is_importance_matrix(name);
}

unsigned companion_words(const char *path)
{
    unsigned bits = 0;
    for (size_t i = 0; i < COUNT_OF(WORDS); i++)
        bits |= (unsigned)has_word(path, WORDS[i]) << i;
    return bits;
}
