/* `run --batch`: the prompts of a JSON Lines file, and their results in another. A batch reads its
 * file three times, so that it need hold only the lines in progress. The first pass checks their
 * syntax, the second checks them against the model and any earlier results, and the third runs
 * them. */
#include "cli.h"

#include "base/json.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

typedef struct Lines {
    FILE *stream;
    const char *name;
    size_t number; /* Of the latest line, from 1. */
    Text text;     /* That line, with a NUL after it. */
    TextBuffer buffer;
} Lines;

/* One line's prompt, and the command line's options as that line overrides them. */
typedef struct Row {
    struct json_object *root;
    Arguments arguments; /* They have an arena of the row's own. */
    ParsedSampling parsed;
    Prompt prompt;
    const char *id; /* As JSON, or NULL. */
} Row;

enum { RESULTS_VERSION = 2 };

/* A result that was sampled with no given seed records the seed that it got. If the first result
 * was not sampled that way, it records the seed that it would have got. So any prefix of the file
 * determines the rest. */
#define SEED_MEMBER "\"seed\": "
#define BATCH_SEED_MEMBER "\"batch_seed\": "

/* Each result begins with its index and its row's hash. */
typedef struct ResultPrefix {
    char text[80];
    const char *seed_member; /* SEED_MEMBER or BATCH_SEED_MEMBER, if a seed follows. */
    uint64_t seed;
} ResultPrefix;

/* What an earlier run left in the output file. */
typedef struct ResultFile {
    const char *path;
    FILE *stream;        /* NULL if there is no such file. It is locked while open. */
    int version;         /* A resumed file keeps the version that it began with. */
    uint64_t first_seed; /* With no seed given, a prompt's is this plus its index. */
    bool is_read;
    size_t n_results;
    long long size; /* The bytes of those results. */
} ResultFile;

/* ---- Reading the file of prompts ---- */

PRINTF_LIKE(2) static int line_failure(const Lines *lines, const char *format, ...)
{
    char cause[sizeof(gander_error)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    return failure("%s, line %zu: %s", lines->name, lines->number, cause);
}

static int cannot_read(const Lines *lines)
{
    return failure("cannot read %s: %s", lines->name, strerror(errno));
}

/* A pipe can be read only once, so its bytes go to a file with no name. */
static int spool(Lines *lines)
{
    FILE *pipe = lines->stream;
    lines->stream = tmpfile();
    bool copied = lines->stream;
    char block[BUFSIZ];
    for (size_t n; copied && (n = fread(block, 1, sizeof block, pipe));)
        copied = fwrite(block, 1, n, lines->stream) == n && !interrupted();
    int status = ferror(pipe) ? cannot_read(lines) : 0;
    if (!status && (!copied || fflush(lines->stream) != 0))
        status = failure("cannot keep a copy of %s: %s; give a file", lines->name, strerror(errno));
    fclose(pipe);
    return status;
}

/* Even after a failure, the caller calls lines_close(). */
static int lines_open(const char *path, Lines *lines)
{
    bool is_stdin = strcmp(path, "-") == 0;
    *lines = (Lines){is_stdin ? stdin : fopen(path, "rbe"), input_name(path)};
    if (!lines->stream)
        return failure("cannot open %s: %s; check the path", path, strerror(errno));
    return is_stdin || fseek(lines->stream, 0, SEEK_SET) != 0 ? spool(lines) : 0;
}

static int lines_rewind(Lines *lines)
{
    lines->number = 0;
    return fseek(lines->stream, 0, SEEK_SET) == 0 ? 0 : cannot_read(lines);
}

/* It ends at LF, CRLF or CR, none of which a JSON string can hold. */
static int read_line(Lines *lines)
{
    lines->number++;
    TextBuffer *line = &lines->buffer;
    line->length = 0;
    int c;
    while ((c = getc(lines->stream)) != EOF && c != '\n' && c != '\r') {
        if (line->length == LONGEST_LINE)
            return line_failure(lines, "it is longer than %d MiB", LONGEST_LINE >> 20);
        text_buffer_append_byte(line, (uint8_t)c);
    }
    if (c == '\r' && (c = getc(lines->stream)) != '\n')
        ungetc(c, lines->stream);
    text_buffer_append_byte(line, '\0');
    if (line->failed)
        return out_of_memory();
    Text text = {line->bytes, line->length - 1};
    lines->text = lines->number == 1 ? utf8_skip_mark(text) : text;
    if (strspn(lines->text.bytes, " \t") == lines->text.length)
        lines->text.length = 0;
    return ferror(lines->stream) ? cannot_read(lines) : 0;
}

/* Reads the next line that is not blank. At the end of the file, its length is 0. */
static int lines_next(Lines *lines)
{
    int status;
    do
        status = interrupted() ? failure("interrupted") : read_line(lines);
    while (!status && !lines->text.length && !feof(lines->stream));
    return status;
}

static void lines_close(Lines *lines)
{
    if (lines->stream)
        fclose(lines->stream);
    text_buffer_free(&lines->buffer);
}

/* One line of a batch: a JSON string, or an object whose keys are options of `run`. */

/* A reader returns NULL if the value suits it, and otherwise what it expected. */
typedef const char *Reader(Row *row, json_object *value);

static const char no_memory[] = "more memory than there is";

static bool is_number(const json_object *value)
{
    return json_object_is_type(value, json_type_int) ||
           json_object_is_type(value, json_type_double);
}

/* json-c turns a larger number into the nearest limit, so the limits themselves are suspect. */
static bool is_exact_integer(const json_object *value)
{
    return json_object_is_type(value, json_type_int) && json_object_get_int64(value) != INT64_MIN &&
           json_object_get_uint64(value) != UINT64_MAX;
}

static const char *read_text(Row *row, json_object *value)
{
    if (!json_object_is_type(value, json_type_string))
        return "a string";
    Text text = json_text(value);
    row->prompt =
        (Prompt){arena_string(row->arguments.arena, text.bytes, text.length), text.length};
    return row->prompt.text ? NULL : no_memory;
}

static const char *read_tokens(Row *row, json_object *value)
{
    static const char expected[] = "a list of token ids";
    if (!json_object_is_type(value, json_type_array))
        return expected;
    Prompt *prompt = &row->prompt;
    prompt->n_tokens = json_object_array_length(value);
    if (!(prompt->tokens =
              arena_alloc(row->arguments.arena, prompt->n_tokens + 1, sizeof *prompt->tokens)))
        return no_memory;
    for (size_t i = 0; i < prompt->n_tokens; i++) {
        const json_object *item = json_object_array_get_idx(value, i);
        prompt->tokens[i] = json_object_get_int(item);
        if (!is_number(item) || prompt->tokens[i] != json_object_get_double(item))
            return expected;
    }
    return NULL;
}

static const char *read_id(Row *row, json_object *value)
{
    if (!json_object_is_type(value, json_type_string) && !is_exact_integer(value))
        return "a string, or a whole number of up to 64 bits";
    row->id = json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE);
    return row->id ? NULL : no_memory;
}

static const char *read_seed(Row *row, json_object *value)
{
    int64_t seed = json_object_get_int64(value);
    row->parsed.seed = seed < 0 ? GANDER_SEED_FRESH : json_object_get_uint64(value);
    return is_exact_integer(value) && seed >= -1 ? NULL : "a whole number from -1 to 2^64 - 2";
}

static const char *read_stops(Row *row, json_object *value)
{
    bool is_list = json_object_is_type(value, json_type_array);
    size_t count = is_list ? json_object_array_length(value) : 1;
    const char **stops = arena_alloc(row->arguments.arena, count, sizeof *stops);
    if (!stops)
        return no_memory;
    row->arguments.stops = (TextList){stops, count};
    for (size_t i = 0; i < count; i++) {
        json_object *item = is_list ? json_object_array_get_idx(value, i) : value;
        if (!json_object_is_type(item, json_type_string) ||
            strlen(json_object_get_string(item)) != (size_t)json_object_get_string_len(item))
            return "a string with no NUL, or a list of such";
        stops[i] = json_object_get_string(item);
    }
    return NULL;
}

static const char *read_biases(Row *row, json_object *value)
{
    static const char expected[] = "an object like {\"13\": -2.5}";
    if (!json_object_is_type(value, json_type_object))
        return expected;
    size_t count = (size_t)json_object_object_length(value);
    if (!(row->parsed.biases =
              arena_alloc(row->arguments.arena, count, sizeof *row->parsed.biases)))
        return no_memory;
    row->arguments.biases = (TextList){0};
    json_object_iter member;
    json_object_object_foreachC(value, member)
    {
        double id;
        if (!parse_number(member.key, NULL, &id) || id != floor(id) || fabs(id) > INT32_MAX ||
            !is_number(member.val))
            return expected;
        row->parsed.biases[row->arguments.biases.count++] =
            (gander_logit_bias){(int32_t)id, (float)json_object_get_double(member.val)};
    }
    return NULL;
}

static const char *read_flag(bool *flag, const json_object *value)
{
    *flag = json_object_get_boolean(value);
    return json_object_is_type(value, json_type_boolean) ? NULL : "true or false";
}

static const char *read_ignore_eos(Row *row, json_object *value)
{
    return read_flag(&row->arguments.ignore_eos, value);
}

static const char *read_no_bos(Row *row, json_object *value)
{
    return read_flag(&row->arguments.no_bos, value);
}

/* A key with no reader is a number, and has the range of its option. */
static const struct {
    const char *name;
    Reader *read;
    const char *option;
} keys[] = {
    {"prompt", read_text},
    {"tokens", read_tokens},
    {"id", read_id},
    {"seed", read_seed},
    {"stop", read_stops},
    {"logit_bias", read_biases},
    {"ignore_eos", read_ignore_eos},
    {"no_bos", read_no_bos},
    {"max_tokens", .option = "max-tokens"},
    {"temperature", .option = "temperature"},
    {"top_k", .option = "top-k"},
    {"top_p", .option = "top-p"},
    {"min_p", .option = "min-p"},
    {"repetition_penalty", .option = "repetition-penalty"},
    {"presence_penalty", .option = "presence-penalty"},
    {"frequency_penalty", .option = "frequency-penalty"},
    {"penalty_decay", .option = "penalty-decay"},
    {0},
};

static int read_member(const Lines *lines, Row *row, const char *name, json_object *value)
{
    size_t i = 0;
    while (keys[i].name && strcmp(keys[i].name, name) != 0)
        i++;
    if (!keys[i].name)
        return line_failure(lines,
                            "unknown key \"%.64s\"; a line takes prompt or tokens, id, and options "
                            "of run such as max_tokens",
                            name);
    if (!value) /* Tables export null for a cell that a row lacks. */
        return 0;
    Range range;
    const char *expected =
        keys[i].read ? keys[i].read(row, value)
                     : set_number(&run_command, &row->arguments, keys[i].option,
                                  is_number(value) ? json_object_get_double(value) : NAN, &range);
    return expected ? line_failure(lines, "\"%s\" takes %s", name, expected) : 0;
}

/* json-c takes up to 800 bytes for an object and 80 for a number, however short their text, so
 * their counts are limited. No real prompt has that many brackets or commas, so those within
 * strings are counted too. */
static int check_counts(const Lines *lines)
{
    enum { MOST_BRACKETS = 1 << 18, MOST_COMMAS = 1 << 22 };
    size_t n_brackets = 0, n_commas = 0;
    for (const char *c = lines->text.bytes; c < lines->text.bytes + lines->text.length; c++) {
        n_brackets += *c == '{' || *c == '[';
        n_commas += *c == ',';
    }
    if (n_brackets > MOST_BRACKETS || n_commas > MOST_COMMAS)
        return line_failure(lines, "it has more than %d opening brackets or %d commas",
                            MOST_BRACKETS, MOST_COMMAS);
    return 0;
}

static int parse(const Lines *lines, json_object **root)
{
    if (utf8_check(lines->text, lines->name, NULL))
        return line_failure(lines, "it is not UTF-8 text; save the file as UTF-8");
    CHECK(check_counts(lines));
    json_tokener *tokener = json_tokener_new();
    if (!tokener)
        return out_of_memory();
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
    *root = json_tokener_parse_ex(tokener, lines->text.bytes, (int)lines->text.length + 1);
    enum json_tokener_error code = json_tokener_get_error(tokener);
    size_t end = json_tokener_get_parse_end(tokener);
    json_tokener_free(tokener);
    if (code == json_tokener_success)
        return 0;
    return line_failure(lines, "invalid JSON at byte %zu: %s; each line is one string or object",
                        end + 1, json_tokener_error_desc(code));
}

/* Reads the latest line, whose members override the options that `row` holds. */
static int row_read(const Lines *lines, Row *row)
{
    CHECK(parse(lines, &row->root));
    if (json_object_is_type(row->root, json_type_string))
        return read_member(lines, row, "prompt", row->root);
    if (!json_object_is_type(row->root, json_type_object))
        return line_failure(lines, "expected a string or an object, but found a JSON %s",
                            json_type_to_name(json_object_get_type(row->root)));
    if (!json_object_object_get(row->root, "prompt") ==
        !json_object_object_get(row->root, "tokens"))
        return line_failure(lines, "give either \"prompt\" or \"tokens\"");
    json_object_iter member;
    json_object_object_foreachC(row->root, member)
    {
        CHECK(read_member(lines, row, member.key, member.val));
    }
    return 0;
}

/* Each result has a key, which hashes everything that decides it. By that, a later run recognises
 * its own results. */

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
static int hash_setup(const Arguments *a, const Sequence *start, const Prompt *schema, int version,
                      uint64_t *hash)
{
    void *bytes;
    size_t size;
    CHECK_CALL(save_without_draft, start->state, &bytes, &size);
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

static uint64_t hash_row(uint64_t setup, const Row *row, const gander_generate_options *generate)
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
    return hash;
}

/* ---- Resuming ---- */

static ResultPrefix result_prefix(int version, size_t index, uint64_t key)
{
    ResultPrefix prefix = {0};
    snprintf(prefix.text, sizeof prefix.text, "{\"index\": %zu, \"key\": \"v%d-%016" PRIx64 "\", ",
             index, version, key);
    return prefix;
}

static void print_prefix(const ResultPrefix *prefix)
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

static int result_file_open(const char *path, ResultFile *file)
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

/* Checks that the file's next line, if it is whole, is the result that begins with `prefix`. */
static int result_file_match(ResultFile *file, const ResultPrefix *prefix)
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

/* Removes an incomplete last line, and sends standard output to the end of the file. */
static int result_file_resume(ResultFile *file)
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

static void result_file_close(ResultFile *file)
{
    if (file->stream)
        fclose(file->stream);
}

enum {
    MOST_RUNNING = 32,
    WINDOW = 1024, /* The most results that can wait for an earlier one to be written. */
};

typedef struct Batch Batch;

typedef struct Result {
    Batch *batch;
    size_t line_number;
    ResultPrefix prefix;
    char *id;
    JsonReply reply;
    size_t prompt_tokens, reused_tokens;
    bool ended;
    char *failure; /* It is reported after the results before it have been written. */
} Result;

struct Batch {
    const Arguments *arguments;
    ParsedSampling parsed;
    Prompt schema;
    gander_grammar *grammar;
    Lines lines;
    ResultFile results_file;
    Sequence start; /* Its state is what every prompt follows. */
    uint64_t setup; /* A hash of what decides every result. */
    gander_scheduler *scheduler;
    bool needs_tokenizer;
    bool has_unseeded; /* Some prompt draws with no seed given. */
    size_t n_prompts, n_running, n_written;
    uint64_t prompt_tokens, reused_tokens;
    int status; /* The first failure that a listener saw. */
    Result results[WINDOW];
};

/* A row, as the options that the library takes. */
typedef struct Prepared {
    gander_sampling sampling;
    gander_generate_options generate;
    ResultPrefix prefix;
} Prepared;

typedef int Visit(Batch *batch, Row *row, size_t index);

/* ---- Running the prompts that have no result yet ---- */

/* A file of version 1 is finished under the defaults that it began with, so that it ends as it
 * would have. Each prompt's seed is its index, unfinished JSON is closed, and only RWKV has
 * penalties, which are the only ones that decay. */
static void use_version_1_defaults(const Batch *b, const Arguments *a, size_t index,
                                   Prepared *prepared)
{
    gander_sampling *s = &prepared->sampling, own = {.size = sizeof own};
    gander_model_sampling(b->start.model, &own);
    if (s->seed == GANDER_SEED_FRESH)
        s->seed = index;
    if (isnan(a->repetition_penalty))
        s->repetition_penalty = 0;
    if (isnan(a->presence_penalty) && own.penalty_decay == 0)
        s->presence_penalty = 0;
    if (isnan(a->frequency_penalty) && own.penalty_decay == 0)
        s->frequency_penalty = 0;
    prepared->generate.force_close = true;
}

static int prepare_row(const Batch *b, Row *row, size_t index, Prepared *prepared)
{
    const Arguments *a = &row->arguments;
    const gander_tokenizer *tokenizer = gander_model_tokenizer(b->start.model, NULL);
    gander_error err;
    if (row->prompt.text && prompt_encode(a, tokenizer, b->start.state, &row->prompt, &err))
        return line_failure(&b->lines, "%s", err.message);
    prepared->sampling = choose_sampling(a, &row->parsed, b->start.model);
    prepared->generate = generate_options(a, &prepared->sampling, RUN_TOKENS);
    prepared->generate.logprobs = true;
    prepared->generate.grammar = b->grammar;
    if (b->results_file.version == 1)
        use_version_1_defaults(b, a, index, prepared);
    prepared->prefix =
        result_prefix(b->results_file.version, index, hash_row(b->setup, row, &prepared->generate));
    gander_sampling *s = &prepared->sampling;
    prepared->prefix.seed = b->results_file.first_seed + index;
    if (s->seed == GANDER_SEED_FRESH && (s->temperature > 0 || s->xtc_probability > 0) &&
        s->top_k != 1 && a->n_tokens != 0) {
        prepared->prefix.seed_member = SEED_MEMBER;
        s->seed = prepared->prefix.seed;
    } else if (index == 0 && b->has_unseeded) {
        prepared->prefix.seed_member = BATCH_SEED_MEMBER;
    }
    return 0;
}

static int visit_rows(Batch *b, size_t first, Visit *visit)
{
    int status = lines_rewind(&b->lines);
    for (size_t index = 0; !status && !(status = lines_next(&b->lines)) && b->lines.text.length;
         index++) {
        if (index < first)
            continue;
        Arena arena = {0};
        Row row = {.arguments = *b->arguments, .parsed = b->parsed};
        row.arguments.arena = &arena;
        if (!(status = row_read(&b->lines, &row)))
            status = visit(b, &row, index);
        json_object_put(row.root);
        arena_free(&arena);
    }
    return status;
}

static bool on_event(void *user, const gander_event *event)
{
    Result *result = user;
    Batch *b = result->batch;
    if (event->kind == GANDER_EVENT_TOKEN && !b->status &&
        !json_reply_add(&result->reply, event->piece))
        b->status = out_of_memory();
    if (event->kind != GANDER_EVENT_END)
        return !b->status;
    b->n_running--;
    result->reused_tokens = event->usage->reused_tokens;
    if (event->error && !b->status && !(result->failure = strdup(event->error->message)))
        b->status = out_of_memory();
    result->ended = !b->status;
    return true;
}

static void result_clear(Result *result)
{
    json_reply_free(&result->reply);
    free(result->id);
    free(result->failure);
    *result = (Result){0};
}

static int write_result(Batch *b, Result *result)
{
    if (is_terminal(stdout))
        erase_progress();
    if (result->failure)
        return line_failure(&(Lines){.name = b->lines.name, .number = result->line_number}, "%s",
                            result->failure);
    print_prefix(&result->prefix);
    if (result->id)
        printf("\"id\": %s, ", result->id);
    CHECK(json_reply_print(&result->reply, result->prompt_tokens));
    /* The count depends on what ran before, so a file omits it, or it would show where a run was
     * resumed. */
    if (!b->arguments->output)
        printf(", \"reused_tokens\": %zu", result->reused_tokens);
    puts("}");
    b->prompt_tokens += result->prompt_tokens;
    b->reused_tokens += result->reused_tokens;
    b->n_written++;
    result_clear(result);
    return flush_output();
}

static int advance(Batch *b)
{
    gander_scheduler_step(b->scheduler);
    while (b->results[b->n_written % WINDOW].ended)
        CHECK(write_result(b, &b->results[b->n_written % WINDOW]));
    CHECK(b->status);
    gander_progress bar = progress_bar();
    return bar.report(bar.user, "prompts", b->n_written, b->n_prompts) ? 0 : failure("interrupted");
}

static int submit(Batch *b, Row *row, size_t index)
{
    Prepared prepared = {0};
    CHECK(prepare_row(b, row, index, &prepared));
    while (b->n_running == MOST_RUNNING || index - b->n_written == WINDOW)
        CHECK(advance(b));
    Result *result = &b->results[index % WINDOW];
    *result = (Result){b,
                       b->lines.number,
                       prepared.prefix,
                       row->id ? strdup(row->id) : NULL,
                       .reply.finish = GANDER_FINISH_LENGTH,
                       .prompt_tokens = row->prompt.n_tokens};
    if (row->id && !result->id)
        return out_of_memory();
    gander_request request = {
        .size = sizeof request,
        .tokens = row->prompt.tokens,
        .n_tokens = row->prompt.n_tokens,
        .generate = &prepared.generate,
        .listener = on_event,
        .user = result,
        .start = b->arguments->load_state ? b->start.state : NULL,
        .context_keep = size_or(b->arguments->keep, 0),
        .prompt_only = row->arguments.n_tokens == 0,
    };
    gander_error err;
    if (gander_scheduler_submit(b->scheduler, &request, NULL, &err))
        return line_failure(&b->lines, "%s", err.message);
    b->n_running++;
    return 0;
}

static int run_missing(Batch *b)
{
    /* Without a limit, the cache would fill with replies that no later prompt continues. */
    gander_scheduler_options options = {sizeof options, .max_running = MOST_RUNNING,
                                        .cached_sequences = MOST_RUNNING};
    CHECK_CALL(gander_scheduler_create, b->start.runner, &options, &b->scheduler);
    b->n_written = b->results_file.n_results;
    int status = visit_rows(b, b->n_written, submit);
    while (!status && b->n_running)
        status = advance(b);
    b->status = status; /* So that the cancellations that follow are not reported. */
    gander_scheduler_free(b->scheduler);
    for (size_t i = 0; i < WINDOW; i++)
        result_clear(&b->results[i]);
    erase_progress();
    if (!status && (b->arguments->output || is_terminal(stderr)))
        fprintf(stderr,
                "[%zu results, %zu of them new; %" PRIu64 " of %" PRIu64 " prompt tokens reused]\n",
                b->n_written, b->n_written - b->results_file.n_results, b->reused_tokens,
                b->prompt_tokens);
    return status;
}

/* ---- Checking the file first ---- */

static int check_prompt(const Batch *b, const Prompt *prompt)
{
    const gander_model_info *info = gander_model_describe(b->start.model);
    const gander_state *start = b->start.state;
    if (!prompt->n_tokens && !gander_state_logits(start))
        return line_failure(&b->lines, "the prompt is empty, and nothing comes before it");
    for (size_t i = 0; i < prompt->n_tokens; i++)
        if (prompt->tokens[i] < 0 || (size_t)prompt->tokens[i] >= info->vocabulary)
            return line_failure(&b->lines, "token id %d is out of the model's range of 0 to %zu",
                                prompt->tokens[i], info->vocabulary - 1);
    size_t length = gander_state_position(start) - gander_state_dropped(start) + prompt->n_tokens;
    if (info->context && length >= info->context && !b->arguments->context_shift)
        return line_failure(&b->lines,
                            "%zu tokens leave no room in the context of %zu; shorten the prompt, "
                            "raise --context or use --context-shift",
                            length, info->context);
    return 0;
}

static int survey(Batch *b, Row *row, size_t index)
{
    b->n_prompts = index + 1;
    b->needs_tokenizer |= row->prompt.text || row->arguments.stops.count || b->grammar;
    if (b->grammar && (row->arguments.stops.count || row->arguments.ignore_eos))
        return line_failure(
            &b->lines, "--json-schema decides where the text ends; leave out stop and ignore_eos");
    return 0;
}

static int check(Batch *b, Row *row, size_t index)
{
    Prepared prepared = {0};
    CHECK(prepare_row(b, row, index, &prepared));
    b->has_unseeded |= prepared.prefix.seed_member != NULL;
    CHECK(result_file_match(&b->results_file, &prepared.prefix));
    if (index < b->results_file.n_results)
        return 0;
    CHECK(check_prompt(b, &row->prompt));
    gander_generator *trial;
    gander_error err;
    if (gander_generator_create(b->start.runner, b->start.state, &prepared.generate, &trial, &err))
        return line_failure(&b->lines, "%s", err.message);
    gander_generator_free(trial);
    return 0;
}

static int check_and_run(Batch *b)
{
    const Arguments *a = b->arguments;
    gander_model_options options;
    CHECK(model_options(a, &options));
    CHECK(parse_sampling(a, &b->parsed));
    CHECK(check_state_paths(a));
    CHECK(read_schema(a, &b->schema, &b->grammar));
    CHECK(lines_open(a->batch_file ? a->batch_file : a->file, &b->lines));
    CHECK(visit_rows(b, 0, survey));
    if (!b->n_prompts)
        return failure("%s has no prompts; put a JSON string or object on each line",
                       b->lines.name);
    options.tokenizer_need =
        b->needs_tokenizer ? GANDER_TOKENIZER_REQUIRED : GANDER_TOKENIZER_WANTED;
    CHECK(result_file_open(a->output, &b->results_file));
    CHECK(sequence_load(a, &options, &b->start));
    CHECK(hash_setup(a, &b->start, &b->schema, b->results_file.version, &b->setup));
    CHECK(visit_rows(b, 0, check));
    CHECK(result_file_resume(&b->results_file));
    return run_missing(b);
}

static bool has_batch_file(const Arguments *a)
{
    const char *suffix = a->file ? strrchr(a->file, '.') : NULL;
    return a->batch_file || (suffix && caseless_equals(suffix, ".jsonl"));
}

bool is_batch(const Arguments *a)
{
    return has_batch_file(a) || a->output;
}

int run_batch(const Arguments *a)
{
    if (!has_batch_file(a))
        return usage_error(a->command, "-o takes the results of --batch FILE");
    if (a->prompt || a->tokens || (a->file && a->batch_file))
        return usage_error(a->command, "a batch takes all its prompts from one file");
    if (a->save_state)
        return usage_error(a->command, "a batch has many states, so --save-state cannot save it");
    Batch *b = arena_alloc(a->arena, 1, sizeof *b);
    if (!b)
        return out_of_memory();
    b->arguments = a;
    int status = check_and_run(b);
    sequence_close(&b->start);
    result_file_close(&b->results_file);
    lines_close(&b->lines);
    gander_grammar_free(b->grammar);
    return status;
}
