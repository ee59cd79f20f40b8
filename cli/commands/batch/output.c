/* Taking up a file of results where an earlier run left it. */
#include "batch.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

Opening result_opening(int version, size_t index, uint64_t key)
{
    Opening opening = {0};
    snprintf(opening.text, sizeof opening.text,
             "{\"index\": %zu, \"key\": \"v%d-%016" PRIx64 "\", ", index, version, key);
    return opening;
}

void print_opening(const Opening *opening)
{
    fputs(opening->text, stdout);
    if (opening->seed_member)
        printf("%s%" PRIu64 ", ", opening->seed_member, opening->seed);
}

static int cannot_write(const Earlier *earlier)
{
    return failure("cannot write %s: %s; write elsewhere", earlier->path, strerror(errno));
}

static int open_locked(Earlier *earlier, const char *mode)
{
    if (!(earlier->stream = fopen(earlier->path, mode)))
        return cannot_write(earlier);
    if (!stream_try_lock(earlier->stream))
        return failure("another run is writing %s; wait for it, or write elsewhere", earlier->path);
    return 0;
}

static int read_version(Earlier *earlier)
{
    static const char first[] = "{\"index\": 0, \"key\": \"v1";
    char start[sizeof first] = "";
    if (fgets(start, sizeof start, earlier->stream) && strcmp(start, first) == 0)
        earlier->version = 1;
    return fseek(earlier->stream, 0, SEEK_SET) == 0 ? 0 : cannot_write(earlier);
}

int earlier_open(const char *path, Earlier *earlier)
{
    *earlier = (Earlier){path, .version = RESULTS_VERSION, .first_seed = gander_fresh_seed(),
                         .is_read = true};
    if (file_info(path).kind == FILE_REGULAR) {
        earlier->is_read = false;
        int status = open_locked(earlier, "r+be");
        return status ? status : read_version(earlier);
    }
    gander_error err;
    return path && gander_check_writable(path, &err) ? report(&err) : 0;
}

/* So the missing results are drawn as the earlier run would have drawn them. */
static void take_up_seed(Earlier *earlier, const char *members, const char *name)
{
    char *end;
    if (strncmp(members, name, strlen(name)) != 0)
        return;
    uint64_t seed = strtoull(members + strlen(name), &end, 10);
    if (*end == ',')
        earlier->first_seed = seed - earlier->n_results;
}

int earlier_match(Earlier *earlier, const Opening *opening)
{
    if (earlier->is_read)
        return 0;
    const char *expected = opening->text;
    int c = getc(earlier->stream);
    for (; *expected && c == *expected; expected++)
        c = getc(earlier->stream);
    char members[48] = "";
    for (size_t n = 0; !*expected && c != EOF && c != '\n' && c != '\0'; n++) {
        if (n + 1 < sizeof members)
            members[n] = (char)c;
        c = getc(earlier->stream);
    }
    take_up_seed(earlier, members, SEED_MEMBER);
    take_up_seed(earlier, members, BATCH_SEED_MEMBER);
    while (c == '\0') /* What a power cut leaves where data had not reached the disk. */
        c = getc(earlier->stream);
    if (ferror(earlier->stream))
        return failure("cannot read %s: %s", earlier->path, strerror(errno));
    earlier->is_read = c == EOF;
    if (earlier->is_read)
        return 0;
    if (*expected || c != '\n')
        return failure("%s, line %zu: this is not the result of that prompt with this model and "
                       "these options; remove the file, or write elsewhere",
                       earlier->path, earlier->n_results + 1);
    earlier->n_results++;
    earlier->size = ftell(earlier->stream);
    return 0;
}

int earlier_continue(Earlier *earlier)
{
    if (!earlier->path)
        return 0;
    if (!earlier->is_read && getc(earlier->stream) != EOF)
        return failure("%s has more lines than there are prompts; remove it, or write elsewhere",
                       earlier->path);
    if (earlier->stream && !stream_truncate(earlier->stream, earlier->size))
        return cannot_write(earlier);
    int status = earlier->stream ? 0 : open_locked(earlier, "abe");
    if (status)
        return status;
    return freopen(earlier->path, "ab", stdout) ? 0 : cannot_write(earlier);
}

void earlier_close(Earlier *earlier)
{
    if (earlier->stream)
        fclose(earlier->stream);
}
