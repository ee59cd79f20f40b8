/* A batch reads its file three times, so that it need hold only the lines in progress. The first pass checks their syntax, the second checks them against the model and any earlier results, and the third runs them. */
#include "batch.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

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

/* A file of version 1 is finished under the defaults that it began with, so that it ends as it would have. Each prompt's seed is its index, unfinished JSON is closed, and only RWKV has penalties, which are the only ones that decay. */
static void use_version_1_defaults(const Batch *b, const Arguments *a, size_t index, Prepared *prepared)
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
    Prompt *prompt = &row->prompt;
    gander_error err;
    if (prompt->text &&
        gander_encode(gander_model_tokenizer(b->start.model, NULL), prompt->text, prompt->length,
                      encode_flags(a, b->start.state), &prompt->tokens, &prompt->n_tokens, &err))
        return line_failure(&b->lines, "%s", err.message);
    prepared->sampling = choose_sampling(a, &row->parsed, b->start.model);
    prepared->generate = generate_options(a, &prepared->sampling);
    prepared->generate.logprobs = true;
    prepared->generate.grammar = b->grammar;
    if (b->results_file.version == 1)
        use_version_1_defaults(b, a, index, prepared);
    prepared->prefix =
        result_prefix(b->results_file.version, index, hash_row(b->setup, row, &prepared->generate));
    gander_sampling *s = &prepared->sampling;
    prepared->prefix.seed = b->results_file.first_seed + index;
    if (s->seed == GANDER_SEED_FRESH && s->temperature > 0 && s->top_k != 1 && a->n_tokens != 0) {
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
        Row row = {.arguments = *b->arguments, .parsed = b->parsed};
        if (!(status = row_read(&b->lines, &row)))
            status = visit(b, &row, index);
        row_free(&row);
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
    int status = json_reply_print(&result->reply, result->prompt_tokens);
    if (status)
        return status;
    /* The count depends on what ran before, so a file omits it, or it would show where a run was resumed. */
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
    int status = 0;
    while (!status && b->results[b->n_written % WINDOW].ended)
        status = write_result(b, &b->results[b->n_written % WINDOW]);
    gander_progress bar = progress_bar();
    if (!status && !b->status && !bar.report(bar.user, "prompts", b->n_written, b->n_prompts))
        status = failure("interrupted");
    return status ? status : b->status;
}

static int submit(Batch *b, Row *row, size_t index)
{
    Prepared prepared = {0};
    int status = prepare_row(b, row, index, &prepared);
    while (!status && (b->n_running == MOST_RUNNING || index - b->n_written == WINDOW))
        status = advance(b);
    if (status)
        return status;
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
    /* Without a limit, the cache would fill with finished replies that no later prompt continues. */
    gander_scheduler_options options = {sizeof options, .max_running = MOST_RUNNING, .no_drafts = b->arguments->no_draft, .cached_sequences = MOST_RUNNING};
    gander_error err;
    if (gander_scheduler_create(b->start.runner, &options, &b->scheduler, &err))
        return report(&err);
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
    int status = prepare_row(b, row, index, &prepared);
    b->has_unseeded |= prepared.prefix.seed_member != NULL;
    if (status || (status = result_file_match(&b->results_file, &prepared.prefix)) ||
        index < b->results_file.n_results || (status = check_prompt(b, &row->prompt)))
        return status;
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
    int status = model_options(a, &options);
    if (status || (status = parse_sampling(a, &b->parsed)) || (status = check_state_paths(a)) ||
        (status = read_schema(a, &b->schema, &b->grammar)) ||
        (status = lines_open(a->batch_file ? a->batch_file : a->file, &b->lines)) ||
        (status = visit_rows(b, 0, survey)))
        return status;
    if (!b->n_prompts)
        return failure("%s has no prompts; put a JSON string or object on each line",
                       b->lines.name);
    options.tokenizer_need =
        b->needs_tokenizer ? GANDER_TOKENIZER_REQUIRED : GANDER_TOKENIZER_WANTED;
    if ((status = result_file_open(a->output, &b->results_file)) ||
        (status = sequence_load(a, &options, &b->start)) ||
        (status = hash_setup(a, &b->start, &b->schema, b->results_file.version, &b->setup)) ||
        (status = visit_rows(b, 0, check)) || (status = result_file_resume(&b->results_file)))
        return status;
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
    Batch *b = calloc(1, sizeof *b);
    if (!b)
        return out_of_memory();
    b->arguments = a;
    int status = check_and_run(b);
    sequence_close(&b->start);
    result_file_close(&b->results_file);
    lines_close(&b->lines);
    gander_grammar_free(b->grammar);
    prompt_free(&b->schema);
    free(b->parsed.biases);
    free(b);
    return status;
}
