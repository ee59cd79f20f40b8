/* Each result has a key, which hashes everything that decides it. By that, a later run recognises
 * its own results. */
#include "batch.h"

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

/* Results do not depend on drafts, so a batch can be finished with or without them. */
static gander_status save_without_draft(const gander_state *state, void **bytes, size_t *size,
                                        gander_error *err)
{
    gander_state *copy = NULL;
    gander_status status = gander_state_fork(state, &copy, err);
    status = status ? status : gander_state_forget_draft(copy, err);
    status = status ? status : gander_state_save_buffer(copy, bytes, size, err);
    gander_state_free(copy);
    return status;
}

/* A saved state names its model too. Threads, chunk and ISA are left out, so that another machine
 * can finish a batch. */
int hash_setup(const Arguments *a, const Sequence *start, const Prompt *schema, int version,
               uint64_t *hash)
{
    void *bytes;
    size_t size;
    CHECK_CALL(save_without_draft, start->state, &bytes, &size);
    const gander_model_info *info = gander_model_describe(start->model);
    if (version == 1)
        make_state_of_version_1(bytes, size, info);
    *hash =
        HASH_NUMBERS(XXH3_64bits(bytes, size), info->precision, (double)info->context,
                     (double)(info->cache_bytes_per_token + info->window_bytes), a->context_shift,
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

int hash_chat_setup(const Arguments *a, const char *system, uint64_t *hash)
{
    if (system)
        *hash = hash_text(*hash, system);
    /* An image's own bytes are in its row. */
    if (a->mmproj)
        *hash = hash_text(*hash, a->mmproj);
    if (a->image_pixels)
        *hash = hash_text(*hash, a->image_pixels);
    *hash = hash_text(*hash, a->think);
    if (file_info(a->chat_template).kind != FILE_REGULAR) {
        *hash = hash_text(*hash, a->chat_template);
        return 0;
    }
    Prompt file;
    CHECK(read_file(a, a->chat_template, &file));
    *hash = XXH3_64bits_withSeed(file.text, file.length, *hash);
    return 0;
}

/* It adds nothing for an empty text, so that a row without one keeps the key that it always had. */
static uint64_t hash_buffer(uint64_t seed, const TextBuffer *text)
{
    return text->length ? XXH3_64bits_withSeed(text->bytes, text->length, seed) : seed;
}

/* A chat is hashed as its messages and not its tokens, since a template may write today's date. */
uint64_t hash_row(uint64_t setup, const Row *row, const gander_generate_options *generate)
{
    const gander_sampling *s = generate->sampling;
    const Prompt *prompt = &row->prompt;
    uint64_t hash = XXH3_64bits_withSeed(prompt->tokens, prompt->n_tokens * sizeof(int32_t), setup);
    hash = XXH3_64bits_withSeed(&s->seed, sizeof s->seed, hash_text(hash, row->id));
    hash = HASH_NUMBERS(hash, s->temperature, s->top_k, s->top_p, s->min_p, s->presence_penalty,
                        s->frequency_penalty, s->penalty_decay, (double)generate->max_tokens,
                        row->arguments.n_tokens == 0, generate->ignore_eos);
    /* These two add nothing when they are as in version 1, so that its keys come out the same. */
    if (s->repetition_penalty != 0)
        hash = HASH_NUMBERS(hash, s->repetition_penalty);
    if (generate->grammar && !generate->force_close)
        hash = hash_text(hash, "cut off");
    if (s->dry_multiplier != 0)
        hash = HASH_NUMBERS(hash, s->dry_multiplier, s->dry_base, s->dry_allowed_length,
                            s->dry_last_n);
    for (size_t i = 0; s->dry_multiplier != 0 && i < s->n_dry_breakers; i++)
        hash = hash_text(hash, s->dry_breakers[i]);
    if (s->xtc_probability != 0)
        hash = HASH_NUMBERS(hash, s->xtc_probability, s->xtc_threshold);
    for (size_t i = 0; i < s->n_biases; i++)
        hash = HASH_NUMBERS(hash, s->biases[i].token, s->biases[i].bias);
    for (size_t i = 0; i < generate->n_stops; i++)
        hash = hash_text(hash, generate->stops[i]);
    if (row->url)
        hash = hash_text(hash, row->url);
    return hash_buffer(hash_buffer(hash, &row->body), &row->columns);
}
