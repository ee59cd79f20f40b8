/* The file of results, and resuming one that an earlier run began. */
#include "batch.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* A line of OpenAI's has no place for these but its id. */
ResultPrefix result_prefix(int version, RowKind kind, size_t index, uint64_t key)
{
    ResultPrefix prefix = {.key = key};
    snprintf(prefix.text, sizeof prefix.text,
             kind == ROW_REQUEST ? "{\"id\": \"batch_req_%zu_v%d_%016" PRIx64 "\", "
                                 : "{\"index\": %zu, \"key\": \"v%d-%016" PRIx64 "\", ",
             index, version, key);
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
        CHECK(open_locked(file, "r+be"));
        return read_version(file);
    }
    gander_error err;
    return path && gander_check_writable(path, &err) ? report(&err) : 0;
}

/* Recovers the seed of the earlier run, so that the missing results are sampled as it would have
 * sampled them. */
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
    if (!file->stream)
        CHECK(open_locked(file, "abe"));
    return freopen(file->path, "ab", stdout) ? 0 : cannot_write(file);
}

void result_file_close(ResultFile *file)
{
    if (file->stream)
        fclose(file->stream);
}
