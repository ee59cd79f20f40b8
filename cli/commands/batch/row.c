/* One line of a batch: a JSON string, an object whose keys are options of `run`, or a request in
 * the form of OpenAI's batch files. */
#include "batch.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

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
typedef struct Key {
    const char *name;
    Reader *read;
    const char *option;
} Key;

static const Key keys[] = {
    {"prompt", read_text},
    {"tokens", read_tokens},
    {"id", read_id},
    {"seed", read_seed},
    {"stop", read_stops},
    {"logit_bias", read_biases},
    {"ignore_eos", read_ignore_eos},
    {"no_bos", read_no_bos},
    {"max_tokens", .option = "max-tokens"},
    {"max_completion_tokens", .option = "max-tokens"},
    {"temperature", .option = "temperature"},
    {"top_k", .option = "top-k"},
    {"top_p", .option = "top-p"},
    {"min_p", .option = "min-p"},
    {"repetition_penalty", .option = "repetition-penalty"},
    {"presence_penalty", .option = "presence-penalty"},
    {"frequency_penalty", .option = "frequency-penalty"},
    {"penalty_decay", .option = "penalty-decay"},
    {"dry_multiplier", .option = "dry-multiplier"},
    {"dry_base", .option = "dry-base"},
    {"dry_allowed_length", .option = "dry-allowed-length"},
    {"dry_last_n", .option = "dry-last-n"},
    {"xtc_probability", .option = "xtc-probability"},
    {"xtc_threshold", .option = "xtc-threshold"},
    {0},
};

/* An unknown key gives the last row, which has no name. */
static const Key *find_key(const char *name)
{
    const Key *key = keys;
    while (key->name && strcmp(key->name, name) != 0)
        key++;
    return key;
}

static int read_member(const Lines *lines, Row *row, const char *name, json_object *value)
{
    const Key *key = find_key(name);
    if (!key->name || !value) /* Tables export null for a cell that a row lacks. */
        return 0;
    Range range;
    const char *expected =
        key->read ? key->read(row, value)
                  : set_number(&run_command, &row->arguments, key->option,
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

/* ---- Requests ---- */

static int read_request(const Lines *lines, Row *row)
{
    json_object *id = json_member(row->root, "custom_id"), *body = json_member(row->root, "body");
    json_object *method = json_member(row->root, "method");
    if (!id || read_id(row, id))
        return line_failure(lines,
                            "a line with a \"body\" needs a \"custom_id\", which is a string");
    if (method && !text_is(json_text(method), "POST"))
        return line_failure(lines, "\"method\" must be \"POST\"");
    row->url = json_member_string(row->root, "url");
    if (!row->url || !server_takes_post(row->url))
        return line_failure(lines,
                            "\"url\" must be a route of `gander serve` that takes JSON, such "
                            "as \"/v1/chat/completions\"");
    if (!json_object_is_type(body, json_type_object))
        return line_failure(lines, "\"body\" takes an object");
    if (json_member_bool(body, "stream", false))
        return line_failure(lines, "a batch cannot stream; leave out \"stream\"");
    append_string(&row->body, "{");
    json_write_members(&row->body, body, "seed");
    json_object *seed = json_member(body, "seed");
    if (seed)
        json_printf(&row->body, "'seed': %p", (void *)seed);
    else if (row->parsed.seed != GANDER_SEED_FRESH && !strstr(row->url, "embeddings"))
        text_buffer_printf(&row->body, "\"seed\": %" PRIu64, row->parsed.seed);
    json_write_end(&row->body, '}');
    return 0;
}

/* ---- Chats ---- */

/* A turn reads these as it reads them in a chat completion. */
static const char *const chat_keys[] = {"messages",
                                        "tools",
                                        "tool_choice",
                                        "parallel_tool_calls",
                                        "response_format",
                                        "reasoning_effort",
                                        "chat_template_kwargs",
                                        "continue_final_message",
                                        NULL};

/* The schema is given as the response's format, so that it binds the answer and not the thought. */
static void gather_chat(Row *row, const Prompt *schema)
{
    append_string(&row->body, "{");
    for (const char *const *key = chat_keys; *key; key++)
        if (json_member(row->root, *key))
            json_printf(&row->body, "%s: %p, ", *key, (void *)json_member(row->root, *key));
    if (schema->text && !json_member(row->root, "response_format")) {
        json_printf(&row->body, "'response_format': {'type': 'json_schema', "
                                "'json_schema': {'name': 'reply', 'schema': ");
        text_buffer_append(&row->body, utf8_skip_mark((Text){schema->text, schema->length}));
        append_string(&row->body, "}}");
    }
    json_write_end(&row->body, '}');
}

/* ---- Columns: the members that mean nothing here ---- */

static bool is_column(const Row *row, const char *name)
{
    static const char *const request_keys[] = {"custom_id", "method", "url", "body", NULL};
    if (row->kind == ROW_REQUEST)
        return !text_is_among(text_of(name), request_keys);
    bool is_chat_key = text_is_among(text_of(name), chat_keys);
    return !find_key(name)->name && !(is_chat_key && row->kind == ROW_CHAT);
}

static bool is_in_results(const Row *row, const char *name)
{
    static const char *const of_requests[] = {"id", "response", "error", "batch_seed", NULL};
    static const char *const of_others[] = {
        "index",   "key",        "batch_seed",    "logprobs",      "text", "finish",
        "thought", "tool_calls", "prompt_tokens", "reused_tokens", NULL};
    return text_is_among(text_of(name), row->kind == ROW_REQUEST ? of_requests : of_others);
}

static void add_column(Row *row, const char *given, Text value)
{
    const char *name = given;
    for (bool is_taken = is_in_results(row, name); is_taken;
         is_taken = name && json_object_object_get_ex(row->root, name, NULL))
        name = arena_take(row->arguments.arena, mem_printf("input_%s", name));
    row->columns.failed |= !name;
    json_printf(&row->columns, ", %s: ", name);
    text_buffer_append(&row->columns, value);
    json_printf(&row->column_names, "%s\n", given);
}

/* Takes the next key or value off what is left of a line that is known to be valid. */
static bool take_json(json_tokener *tokener, Text *rest, json_object **value, Text *source)
{
    *rest = text_from(*rest, strspn(rest->bytes, " \t"));
    if (!rest->length || rest->bytes[0] == '}')
        return false;
    *rest = text_from(*rest, 1 + strspn(rest->bytes + 1, " \t")); /* A brace, colon or comma. */
    json_tokener_reset(tokener);
    *value = json_tokener_parse_ex(tokener, rest->bytes, (int)rest->length);
    *source = text_slice(*rest, 0, json_tokener_get_parse_end(tokener));
    *rest = text_from(*rest, source->length);
    return json_tokener_get_error(tokener) == json_tokener_success;
}

/* A value is copied as it was written, since json-c would change a number of over 64 bits. */
static int copy_columns(const Lines *lines, Row *row)
{
    json_tokener *tokener = json_tokener_new();
    if (!tokener)
        return out_of_memory();
    Text rest = lines->text, source;
    for (bool has_member = true; has_member;) {
        json_object *name = NULL, *value = NULL;
        has_member =
            take_json(tokener, &rest, &name, &source) && take_json(tokener, &rest, &value, &source);
        if (has_member && is_column(row, json_text(name).bytes))
            add_column(row, json_text(name).bytes, source);
        json_object_put(name);
        json_object_put(value);
    }
    row->columns.failed |= json_tokener_get_error(tokener) != json_tokener_success;
    json_tokener_free(tokener);
    return 0;
}

/* ---- A whole line ---- */

static int read_kind(const Lines *lines, Row *row)
{
    bool has_messages = json_member(row->root, "messages");
    int count =
        has_messages + !!json_member(row->root, "prompt") + !!json_member(row->root, "tokens");
    if (count == 1)
        row->kind = has_messages ? ROW_CHAT : ROW_PROMPT;
    else if (count == 0 && json_member(row->root, "body"))
        row->kind = ROW_REQUEST;
    else
        return line_failure(lines, "give either \"prompt\", \"tokens\" or \"messages\"%s",
                            count ? ", and rename or remove the other"
                                  : ", or a request's \"custom_id\", \"url\" and \"body\"");
    return 0;
}

int row_read(const Lines *lines, const Prompt *schema, Row *row)
{
    CHECK(parse(lines, &row->root));
    if (json_object_is_type(row->root, json_type_string))
        return read_member(lines, row, "prompt", row->root);
    if (!json_object_is_type(row->root, json_type_object))
        return line_failure(lines, "expected a string or an object, but found a JSON %s",
                            json_type_to_name(json_object_get_type(row->root)));
    CHECK(read_kind(lines, row));
    bool has_columns = false;
    json_object_iter member;
    json_object_object_foreachC(row->root, member)
    {
        has_columns |= is_column(row, member.key);
        if (row->kind != ROW_REQUEST)
            CHECK(read_member(lines, row, member.key, member.val));
    }
    if (row->kind == ROW_CHAT)
        gather_chat(row, schema);
    if (row->kind == ROW_REQUEST)
        CHECK(read_request(lines, row));
    if (has_columns)
        CHECK(copy_columns(lines, row));
    return row->body.failed || row->columns.failed || row->column_names.failed ? out_of_memory()
                                                                               : 0;
}

void row_free(Row *row)
{
    json_object_put(row->root);
    text_buffer_free(&row->body);
    text_buffer_free(&row->columns);
    text_buffer_free(&row->column_names);
}
