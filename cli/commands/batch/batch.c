/* `run --batch`: the prompts of a JSON Lines file, and their results in another. A batch reads its
 * file three times, so that it need hold only the lines in progress. The first pass checks their
 * syntax, the second checks them against the model and any earlier results, and the third runs
 * them. */
#include "batch.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { WINDOW = 1024 }; /* The most results that can wait for an earlier one to be written. */

enum { HTTP_SUCCESS = 200, HTTP_SERVER_ERROR = 500, HTTP_BUSY = 503, HTTP_OVERLOADED = 529 };

typedef struct Batch Batch;

typedef struct Result {
    Batch *batch;
    size_t line_number;
    ResultPrefix prefix;
    RowKind kind;
    char *id;
    TextBuffer columns;
    JsonReply reply;
    ChatReply chat;
    ServerCall *call; /* Of a request, until it is answered. */
    char *url;
    TextBuffer body, response;
    int http_status;
    bool is_deferred; /* The server had no room for it beside the other requests. */
    bool is_alone;    /* It was posted again, without them. */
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
    Sequence start;      /* Its state is what every prompt follows. */
    uint64_t setup;      /* A hash of what decides every result. */
    uint64_t chat_setup; /* The same, with the options that only chats and requests use. */
    gander_scheduler *scheduler;
    Chats chats;
    Requests requests;
    bool needs_tokenizer, has_chats, has_requests;
    TextBuffer column_names; /* Those that have been seen, as far as they fit on a line or two. */
    bool has_unseeded;       /* Some prompt draws with no seed given. */
    size_t n_prompts, n_running, n_written;
    size_t n_posted; /* Those of the running rows that are requests. */
    size_t n_deferred, n_refused;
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
    bool is_prompt = row->kind == ROW_PROMPT;
    prepared->generate =
        generate_options(a, &prepared->sampling, is_prompt ? RUN_TOKENS : CHAT_TOKENS);
    prepared->generate.logprobs = true;
    prepared->generate.grammar = is_prompt ? b->grammar : NULL;
    if (b->results_file.version == 1)
        use_version_1_defaults(b, a, index, prepared);
    uint64_t key = hash_row(is_prompt ? b->setup : b->chat_setup, row, &prepared->generate);
    prepared->prefix = result_prefix(b->results_file.version, row->kind, index, key);
    gander_sampling *s = &prepared->sampling;
    prepared->prefix.seed = b->results_file.first_seed + index;
    if (row->kind != ROW_REQUEST && s->seed == GANDER_SEED_FRESH &&
        (s->temperature > 0 || s->xtc_probability > 0) && s->top_k != 1 && a->n_tokens != 0) {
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
        if (!(status = row_read(&b->lines, &b->schema, &row)))
            status = visit(b, &row, index);
        row_free(&row);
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
    gander_error err;
    if (event->kind == GANDER_EVENT_TOKEN && !b->status && result->chat.turn &&
        chat_reply_add(&result->chat, event->piece, &err))
        b->status = report(&err);
    if (event->kind != GANDER_EVENT_END)
        return !b->status;
    b->n_running--;
    result->reused_tokens = event->usage->reused_tokens;
    if (event->error && !b->status && !(result->failure = strdup(event->error->message)))
        b->status = out_of_memory();
    result->ended = !b->status;
    return true;
}

static void on_response(void *user, int http_status, Text body)
{
    Result *result = user;
    Batch *b = result->batch;
    b->n_running--;
    b->n_posted--;
    result->call = NULL;
    if ((http_status == HTTP_BUSY || http_status == HTTP_OVERLOADED) && !result->is_alone) {
        result->is_deferred = true;
        b->n_deferred++;
        return;
    }
    result->http_status = http_status;
    text_buffer_append(&result->response, body);
    if (result->response.failed && !b->status)
        b->status = out_of_memory();
    result->ended = !b->status;
}

static void result_clear(Result *result)
{
    chat_reply_free(&result->chat);
    text_buffer_free(&result->columns);
    text_buffer_free(&result->body);
    text_buffer_free(&result->response);
    free(result->url);
    json_reply_free(&result->reply);
    free(result->id);
    free(result->failure);
    *result = (Result){0};
}

static int print_reply(const Batch *b, const Result *result)
{
    print_prefix(&result->prefix);
    if (result->id)
        printf("\"id\": %s, ", result->id);
    JsonReply reply = result->reply;
    if (result->kind == ROW_CHAT)
        reply.text = result->chat.answer;
    CHECK(json_reply_print(&reply, result->prompt_tokens));
    if (result->kind == ROW_CHAT)
        CHECK(chat_reply_print(&result->chat));
    /* The count depends on what ran before, so a file omits it, or it would show where a run was
     * resumed. */
    if (!b->arguments->output)
        printf(", \"reused_tokens\": %zu", result->reused_tokens);
    return 0;
}

/* A request that is at fault gets its error as its result, as it would from OpenAI. Any other
 * failure may pass, so it ends the run, and the next run tries again. */
static int print_response(Batch *b, const Result *result, const Lines *line)
{
    enum { MOST_REPORTED = 10 };
    Text body = text_buffer_view(&result->response);
    if (result->http_status >= HTTP_SERVER_ERROR)
        return response_failure(line, body);
    if (result->http_status != HTTP_SUCCESS && b->n_refused++ < MOST_REPORTED)
        response_failure(line, body);
    print_prefix(&result->prefix);
    printf("\"custom_id\": %s", result->id);
    return response_print(result->prefix.key, result->http_status, body);
}

static int write_result(Batch *b, Result *result)
{
    if (is_terminal(stdout))
        erase_progress();
    Lines line = {.name = b->lines.name, .number = result->line_number};
    if (result->failure)
        return line_failure(&line, "%s", result->failure);
    CHECK(result->kind == ROW_REQUEST ? print_response(b, result, &line) : print_reply(b, result));
    CHECK(print_buffer(&result->columns));
    puts("}");
    b->prompt_tokens += result->prompt_tokens;
    b->reused_tokens += result->reused_tokens;
    b->n_written++;
    result_clear(result);
    return flush_output();
}

static int post(Batch *b, Result *result)
{
    result->call = server_post(b->requests.server, result->url, text_buffer_view(&result->body),
                               on_response, result);
    b->n_posted += result->call != NULL;
    return result->call ? 0 : out_of_memory();
}

static int post_first_deferred(Batch *b)
{
    size_t index = b->n_written;
    while (!b->results[index % WINDOW].is_deferred)
        index++;
    Result *result = &b->results[index % WINDOW];
    result->is_deferred = false;
    result->is_alone = true;
    b->n_deferred--;
    CHECK(post(b, result));
    b->n_running++;
    return 0;
}

/* A deferred request has the server to itself until it is answered. */
static int advance(Batch *b)
{
    if (b->n_deferred && !b->n_posted) {
        CHECK(post_first_deferred(b));
        while (b->n_posted && !interrupted())
            server_poll(b->requests.server, true);
    }
    bool has_own_work = b->n_running > b->n_posted;
    if (has_own_work)
        gander_scheduler_step(b->scheduler);
    if (b->n_posted)
        server_poll(b->requests.server, !has_own_work);
    while (b->results[b->n_written % WINDOW].ended)
        CHECK(write_result(b, &b->results[b->n_written % WINDOW]));
    CHECK(b->status);
    gander_progress bar = progress_bar();
    return bar.report(bar.user, "prompts", b->n_written, b->n_prompts) ? 0 : failure("interrupted");
}

/* The scheduler's request for a prompt or a chat. A chat's borrows from `chat`. */
static int make_request(const Batch *b, const Row *row, const Prepared *prepared, ChatReply *chat,
                        gander_request *request)
{
    *request = (gander_request){
        .size = sizeof *request,
        .tokens = row->prompt.tokens,
        .n_tokens = row->prompt.n_tokens,
        .generate = &prepared->generate,
        .listener = on_event,
        .start = b->arguments->load_state ? b->start.state : NULL,
        .prompt_only = row->arguments.n_tokens == 0,
    };
    gander_error err;
    if (row->kind == ROW_CHAT && chat_reply_begin(&b->chats, row, request, chat, &err))
        return line_failure(&b->lines, "%s", err.message);
    request->context_keep = size_or(b->arguments->keep, request->context_keep);
    return 0;
}

static int schedule(Batch *b, const Row *row, const Prepared *prepared, Result *result)
{
    gander_request request;
    CHECK(make_request(b, row, prepared, &result->chat, &request));
    request.user = result;
    result->prompt_tokens = request.n_tokens;
    gander_error err;
    if (gander_scheduler_submit(b->scheduler, &request, NULL, &err))
        return line_failure(&b->lines, "%s", err.message);
    return 0;
}

static int post_row(Batch *b, const Row *row, Result *result)
{
    text_buffer_join(&result->body, &row->body);
    result->url = strdup(row->url);
    return result->url && !result->body.failed ? post(b, result) : out_of_memory();
}

static int submit(Batch *b, Row *row, size_t index)
{
    Prepared prepared = {0};
    CHECK(prepare_row(b, row, index, &prepared));
    while (b->n_running == MOST_RUNNING || b->n_deferred || index - b->n_written == WINDOW)
        CHECK(advance(b));
    Result *result = &b->results[index % WINDOW];
    *result = (Result){b,
                       b->lines.number,
                       prepared.prefix,
                       row->kind,
                       row->id ? strdup(row->id) : NULL,
                       .reply.finish = GANDER_FINISH_LENGTH};
    text_buffer_join(&result->columns, &row->columns);
    if (row->id && !result->id)
        return out_of_memory();
    CHECK(row->kind == ROW_REQUEST ? post_row(b, row, result)
                                   : schedule(b, row, &prepared, result));
    b->n_running++;
    return 0;
}

static void cancel_requests(Batch *b)
{
    for (size_t i = 0; i < WINDOW; i++)
        if (b->results[i].call)
            server_cancel(b->results[i].call);
    while (b->n_posted)
        server_poll(b->requests.server, true);
}

static void summarize(const Batch *b)
{
    fprintf(stderr, "[%zu results, %zu of them new", b->n_written,
            b->n_written - b->results_file.n_results);
    if (!b->has_requests) /* Their responses have their own counts. */
        fprintf(stderr, "; %" PRIu64 " of %" PRIu64 " prompt tokens reused", b->reused_tokens,
                b->prompt_tokens);
    fputs("]\n", stderr);
}

static int run_missing(Batch *b)
{
    /* Without a limit, the cache would fill with replies that no later prompt continues. */
    gander_scheduler_options options = {sizeof options, .max_running = MOST_RUNNING,
                                        .cached_sequences = MOST_RUNNING};
    CHECK_CALL(gander_scheduler_create, b->start.runner, &options, &b->scheduler);
    b->n_written = b->results_file.n_results;
    int status = visit_rows(b, b->n_written, submit);
    while (!status && (b->n_running || b->n_deferred))
        status = advance(b);
    b->status = status; /* So that the cancellations that follow are not reported. */
    gander_scheduler_free(b->scheduler);
    cancel_requests(b);
    for (size_t i = 0; i < WINDOW; i++)
        result_clear(&b->results[i]);
    erase_progress();
    if (!status && (b->arguments->output || is_terminal(stderr)))
        summarize(b);
    if (!status && b->n_refused)
        return failure("%zu of the requests were refused; their results hold the errors",
                       b->n_refused);
    return status;
}

/* ---- Checking the file first ---- */

static int check_prompt(const Batch *b, const gander_request *prompt)
{
    const gander_model_info *info = gander_model_describe(b->start.model);
    const gander_state *start = b->start.state;
    if (follows_source(&b->start, prompt->n_tokens))
        return line_failure(&b->lines, FOLLOWS_SOURCE);
    if (!prompt->n_tokens && !gander_state_logits(start))
        return line_failure(&b->lines, "the prompt is empty, and nothing comes before it");
    for (size_t i = 0; i < prompt->n_tokens; i++)
        if (prompt->tokens[i] < 0 || (size_t)prompt->tokens[i] >= info->vocabulary)
            return line_failure(&b->lines, "token id %d is out of the model's range of 0 to %zu",
                                prompt->tokens[i], info->vocabulary - 1);
    size_t length = gander_state_position(start) - gander_state_dropped(start) + prompt->n_tokens;
    size_t reply = !info->has_encoder; /* A decoder has a context of its own for the reply. */
    if (info->context && length + reply > info->context && !b->arguments->context_shift)
        return line_failure(
            &b->lines, "%zu tokens leave no room in the context of %zu; shorten the prompt%s",
            length, info->context,
            info->has_encoder ? " or raise --context" : ", raise --context or use --context-shift");
    return 0;
}

static void note_columns(Batch *b, const Row *row)
{
    enum { LONGEST_NOTE = 200 };
    for (Text rest = text_buffer_view(&row->column_names); rest.length;) {
        Text name = text_take_line(&rest), noted = text_buffer_view(&b->column_names);
        if (noted.length + name.length <= LONGEST_NOTE && !text_search(noted, name))
            text_buffer_printf(&b->column_names, "%s%.*s", noted.length ? ", " : "", SPAN(name));
    }
}

static int survey(Batch *b, Row *row, size_t index)
{
    b->n_prompts = index + 1;
    b->has_chats |= row->kind == ROW_CHAT;
    b->has_requests |= row->kind == ROW_REQUEST;
    note_columns(b, row);
    if (row->kind == ROW_REQUEST)
        return check_request_options(b->arguments, &b->lines);
    b->needs_tokenizer |=
        b->has_chats || row->prompt.text || row->arguments.stops.count || b->grammar;
    if (b->grammar && (row->arguments.stops.count || row->arguments.ignore_eos))
        return line_failure(
            &b->lines, "--json-schema decides where the text ends; leave out stop and ignore_eos");
    return 0;
}

static int check_request(const Batch *b, const gander_request *request)
{
    CHECK(check_prompt(b, request));
    gander_generator *trial;
    gander_error err;
    if (gander_generator_create(b->start.runner, b->start.state, request->generate, &trial, &err))
        return line_failure(&b->lines, "%s", err.message);
    gander_generator_free(trial);
    return 0;
}

static int check(Batch *b, Row *row, size_t index)
{
    Prepared prepared = {0};
    CHECK(prepare_row(b, row, index, &prepared));
    b->has_unseeded |= prepared.prefix.seed_member != NULL;
    CHECK(result_file_match(&b->results_file, &prepared.prefix));
    if (index < b->results_file.n_results || row->kind == ROW_REQUEST)
        return 0;
    ChatReply chat = {0};
    gander_request request;
    int status = make_request(b, row, &prepared, &chat, &request);
    if (!status)
        status = check_request(b, &request);
    chat_reply_free(&chat);
    return status;
}

static int open_chats(Batch *b)
{
    if (!b->has_chats && !b->has_requests)
        return 0;
    b->chat_setup = b->setup;
    CHECK(chats_open(b->arguments, b->start.model, &b->chats));
    return hash_chat_setup(b->arguments, b->chats.system, &b->chat_setup);
}

static int check_and_run(Batch *b)
{
    const Arguments *a = b->arguments;
    gander_model_options options;
    CHECK(model_options(a, &options));
    CHECK(parse_sampling(a, &b->parsed));
    CHECK(think_option(a, &b->chats.thinking));
    CHECK(check_state_paths(a));
    CHECK(read_schema(a, &b->schema, &b->grammar));
    CHECK(lines_open(a->batch_file ? a->batch_file : a->file, &b->lines));
    CHECK(visit_rows(b, 0, survey));
    if (!b->n_prompts)
        return failure("%s has no prompts; put a JSON string or object on each line",
                       b->lines.name);
    if ((a->chat_template || a->think) && !b->has_chats && !b->has_requests)
        return failure("%s has no \"messages\"; leave out --think and --chat-template",
                       b->lines.name);
    options.tokenizer_need =
        b->needs_tokenizer ? GANDER_TOKENIZER_REQUIRED : GANDER_TOKENIZER_WANTED;
    CHECK(result_file_open(a->output, &b->results_file));
    CHECK(sequence_load(a, &options, &b->start));
    CHECK(hash_setup(a, &b->start, &b->schema, b->results_file.version, &b->setup));
    CHECK(open_chats(b));
    CHECK(visit_rows(b, 0, check));
    if (b->has_requests)
        CHECK(requests_open(a, b->start.model, &b->chats, &b->requests));
    CHECK(result_file_resume(&b->results_file));
    if (b->column_names.length) /* One may be a misspelt option. */
        fprintf(stderr, "[not options, and so copied to the results: %.*s]\n",
                SPAN(text_buffer_view(&b->column_names)));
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
    server_free(b->requests.server);
    chats_close(&b->chats);
    text_buffer_free(&b->column_names);
    sequence_close(&b->start);
    result_file_close(&b->results_file);
    lines_close(&b->lines);
    gander_grammar_free(b->grammar);
    return status;
}
