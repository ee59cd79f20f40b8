/* A batch's file of results, which a later run can resume. */
#include "batch.h"
#include "edits.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* Each result has a key, which hashes everything that decides it. By that, a later run recognises its own results. */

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
    for (size_t i = 0; i < s->n_biases; i++)
        hash = HASH_NUMBERS(hash, s->biases[i].token, s->biases[i].bias);
    for (size_t i = 0; i < generate->n_stops; i++)
        hash = hash_text(hash, generate->stops[i]);
    return hash;
}

/* ---- Resuming ---- */

ResultPrefix result_prefix(int version, size_t index, uint64_t key)
{
    ResultPrefix prefix = {0};
    snprintf(prefix.text, sizeof prefix.text,
             "{\"index\": %zu, \"key\": \"v%d-%016" PRIx64 "\", ", index, version, key);
    return prefix;
}

void print_prefix(const ResultPrefix *prefix)
{
    fputs(prefix->text, stdout);
    if (prefix->seed_member)
        printf("%s%" PRIu64 ", ", prefix->seed_member, prefix->seed);
}

static int cannot_write(const ResultFile *file)
{
    return failure("cannot write %s: %s; write elsewhere", file->path, strerror(errno));
}

static int open_locked(ResultFile *file, const char *mode)
{
    if (!(file->stream = fopen(file->path, mode)))
        return cannot_write(file);
    if (!stream_try_lock(file->stream))
        return failure("another run is writing %s; wait for it, or write elsewhere", file->path);
    return 0;
}

static int read_version(ResultFile *file)
{
    static const char first[] = "{\"index\": 0, \"key\": \"v1";
    char start[sizeof first] = "";
    if (fgets(start, sizeof start, file->stream) && strcmp(start, first) == 0)
        file->version = 1;
    return fseek(file->stream, 0, SEEK_SET) == 0 ? 0 : cannot_write(file);
}

int result_file_open(const char *path, ResultFile *file)
{
    *file = (ResultFile){path, .version = RESULTS_VERSION, .first_seed = gander_fresh_seed(),
                         .is_read = true};
    if (file_info(path).kind == FILE_REGULAR) {
        file->is_read = false;
        int status = open_locked(file, "r+be");
        return status ? status : read_version(file);
    }
    gander_error err;
    return path && gander_check_writable(path, &err) ? report(&err) : 0;
}

/* Recovers the seed of the earlier run, so that the missing results are sampled as it would have sampled them. */
static void recover_seed(ResultFile *file, const char *members, const char *name)
{
    char *end;
    if (strncmp(members, name, strlen(name)) != 0)
        return;
    uint64_t seed = strtoull(members + strlen(name), &end, 10);
    if (*end == ',')
        file->first_seed = seed - file->n_results;
}

int result_file_match(ResultFile *file, const ResultPrefix *prefix)
{
    if (file->is_read)
        return 0;
    const char *expected = prefix->text;
    int c = getc(file->stream);
    for (; *expected && c == *expected; expected++)
        c = getc(file->stream);
    char members[48] = "";
    for (size_t n = 0; !*expected && c != EOF && c != '\n' && c != '\0'; n++) {
        if (n + 1 < sizeof members)
            members[n] = (char)c;
        c = getc(file->stream);
    }
    recover_seed(file, members, SEED_MEMBER);
    recover_seed(file, members, BATCH_SEED_MEMBER);
    while (c == '\0') /* What a power cut leaves where data had not reached the disk. */
        c = getc(file->stream);
    if (ferror(file->stream))
        return failure("cannot read %s: %s", file->path, strerror(errno));
    file->is_read = c == EOF;
    if (file->is_read)
        return 0;
    if (*expected || c != '\n')
        return failure("%s, line %zu: this is not the result of that prompt with this model and "
                       "these options; remove the file, or write elsewhere",
                       file->path, file->n_results + 1);
    file->n_results++;
    file->size = ftell(file->stream);
    return 0;
}

int result_file_resume(ResultFile *file)
{
    if (!file->path)
        return 0;
    if (!file->is_read && getc(file->stream) != EOF)
        return failure("%s has more lines than there are prompts; remove it, or write elsewhere",
                       file->path);
    if (file->stream && !stream_truncate(file->stream, file->size))
        return cannot_write(file);
    int status = file->stream ? 0 : open_locked(file, "abe");
    if (status)
        return status;
    return freopen(file->path, "ab", stdout) ? 0 : cannot_write(file);
}

void result_file_close(ResultFile *file)
{
    if (file->stream)
        fclose(file->stream);
}
