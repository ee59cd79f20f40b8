/* Hashes of all that decides a result, by which a later run knows it for its own. */
#include "batch.h"
#include "edits.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>
#include <xxhash.h>

#define HASH_NUMBERS(seed, ...) \
    XXH3_64bits_withSeed((double[]){__VA_ARGS__}, sizeof((double[]){__VA_ARGS__}), seed)

static uint64_t hash_text(uint64_t seed, const char *text)
{
    return XXH3_64bits_withSeed(text, text ? strlen(text) : 0, seed);
}

static void overwrite_fact(char *bytes, size_t size, const char *key, const char *value)
{
    char *found = (char *)text_search((Text){bytes, size}, text_of(key));
    for (size_t i = 0; found && value[i]; i++)
        found[strlen(key) + i] = value[i];
}

/* Keys of version 1 hash a state file of version 1, which differs only in these two facts and in
 * its checksum. */
static void make_state_of_version_1(char *bytes, size_t size, const gander_model_info *info)
{
    char fingerprint[2 * sizeof info->fingerprint + 1];
    snprintf(fingerprint, sizeof fingerprint, "%016" PRIx64, info->fingerprint);
    overwrite_fact(bytes, size, "\"version\":\"", "1");
    overwrite_fact(bytes, size, "\"fingerprint\":\"", fingerprint);
    XXH64_canonical_t checksum;
    XXH64_canonicalFromHash(&checksum, XXH3_64bits(bytes, size - sizeof checksum));
    memcpy(bytes + size - sizeof checksum, &checksum, sizeof checksum);
}

/* A saved state names its model too. Threads, chunk and ISA are left out, so that another machine
 * can finish a batch. */
int hash_setup(const Arguments *a, const Sequence *start, const Prompt *schema, int version,
               uint64_t *hash)
{
    void *bytes;
    size_t size;
    gander_error err;
    if (gander_state_save_buffer(start->state, &bytes, &size, &err))
        return report(&err);
    const gander_model_info *info = gander_model_describe(start->model);
    if (version == 1)
        make_state_of_version_1(bytes, size, info);
    *hash = HASH_NUMBERS(XXH3_64bits(bytes, size), info->precision, (double)info->context,
                         (double)info->cache_bytes_per_token, a->context_shift,
                         (double)size_or(a->keep, 0), !gander_model_tokenizer(start->model, NULL));
    for (const char *c = a->type; c && *c; c++)
        *hash = HASH_NUMBERS(*hash, tolower((unsigned char)*c));
    *hash = XXH3_64bits_withSeed(schema->text, schema->length, *hash);
    for (size_t i = 0; i < start->n_edits; i++) {
        const Vector *vector = &start->edits[i].vector;
        *hash = XXH3_64bits_withSeed(vector->values, vector->count * sizeof *vector->values,
                                     hash_text(*hash, start->edits[i].text));
    }
    gander_free(bytes);
    return 0;
}

uint64_t hash_task(uint64_t setup, const Task *task, const gander_generate_options *generate)
{
    const gander_sampling *s = generate->sampling;
    const Prompt *prompt = &task->prompt;
    uint64_t hash = XXH3_64bits_withSeed(prompt->tokens, prompt->n_tokens * sizeof(int32_t), setup);
    hash = XXH3_64bits_withSeed(&s->seed, sizeof s->seed, hash_text(hash, task->id));
    hash = HASH_NUMBERS(hash, s->temperature, s->top_k, s->top_p, s->min_p, s->presence_penalty,
                        s->frequency_penalty, s->penalty_decay, (double)generate->max_tokens,
                        task->arguments.n_tokens == 0, generate->ignore_eos);
    /* These two add nothing when they are as in version 1, so that its keys come out the same. */
    if (s->repetition_penalty != 0)
        hash = HASH_NUMBERS(hash, s->repetition_penalty);
    if (generate->grammar && !generate->force_close)
        hash = hash_text(hash, "cut off");
    for (size_t i = 0; i < s->n_biases; i++)
        hash = HASH_NUMBERS(hash, s->biases[i].token, s->biases[i].bias);
    for (size_t i = 0; i < generate->n_stops; i++)
        hash = hash_text(hash, generate->stops[i]);
    return hash;
}
