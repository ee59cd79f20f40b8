/* Checks that a prompt's ids mean something to a model, and the same to its reference. */
#include "cli.h"

#include <string.h>

int check_token_ids(const Sequence *s)
{
    size_t vocabulary = gander_model_describe(s->model)->vocabulary;
    const int32_t *tokens = s->prompt.tokens;
    for (size_t i = 0; i < s->prompt.n_tokens; i++)
        if (tokens[i] < 0 || (size_t)tokens[i] >= vocabulary)
            return failure("the text has token %d, but the model's ids are 0 to %zu; use the "
                           "model's own tokenizer",
                           tokens[i], vocabulary - 1);
    return 0;
}

static bool spell_alike(const gander_tokenizer *one, const gander_tokenizer *other, int32_t token)
{
    size_t length, other_length;
    const char *bytes = gander_token_bytes(one, token, &length);
    const char *other_bytes = gander_token_bytes(other, token, &other_length);
    /* Formats differ in whether a control token has a text at all. */
    return !length || !other_length ||
           (length == other_length && memcmp(bytes, other_bytes, length) == 0);
}

/* Only the text's own tokens are compared, since formats name the padding differently. */
int check_same_vocabulary(const char *name, const Sequence *own, const char *reference_name,
                          const gander_model *reference)
{
    size_t size = gander_model_describe(own->model)->vocabulary;
    size_t reference_size = gander_model_describe(reference)->vocabulary;
    if (size != reference_size)
        return failure("%s has a vocabulary of %zu tokens, but %s has %zu; compare models that "
                       "share a vocabulary",
                       name, size, reference_name, reference_size);
    const gander_tokenizer *ours = gander_model_tokenizer(own->model, NULL);
    const gander_tokenizer *theirs = gander_model_tokenizer(reference, NULL);
    for (size_t i = 0; ours && theirs && i < own->prompt.n_tokens; i++)
        if (!spell_alike(ours, theirs, own->prompt.tokens[i]))
            return failure("token %d has one text in %s and another in %s; compare models that "
                           "share a vocabulary",
                           own->prompt.tokens[i], name, reference_name);
    return 0;
}
