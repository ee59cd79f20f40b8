/* A batch reads its file three times, and keeps only the lines in progress: for their syntax, then
 * for what the model and an earlier run make of them, and last to run them. */
#include "batch.h"

#include "completion.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MOST_RUNNING = 32,
    WINDOW =
        1024, /* Prompts from the first unfinished one on. Results wait there for their turn. */
};

typedef struct Batch Batch;

typedef struct Result {
    Batch *batch;
    size_t line_number;
    Opening opening;
    char *id;
    Completion completion;
    size_t prompt_tokens, reused_tokens;
    bool ended;
} Result;

struct Batch {
    const Arguments *arguments;
    Choices choices;
    Prompt schema;
    gander_grammar *grammar;
    Lines lines;
    Earlier earlier;
    Sequence start; /* Its state is what every prompt follows. */
    uint64_t setup; /* A hash of what decides every result. */
    gander_scheduler *scheduler;
    bool needs_tokenizer;
    size_t longest; /* The most tokens that a prompt and its reply can have. */
    size_t n_prompts, n_running, n_written;
    uint64_t prompt_tokens, reused_tokens;
    int status; /* The first failure that a listener saw. */
    Result results[WINDOW];
};

/* A task in the library's terms. */
typedef struct Order {
    gander_sampling sampling;
    gander_generate_options generate;
    Opening opening;
} Order;

typedef int Visit(Batch *batch, Task *task, size_t index);

static int make_order(const Batch *b, Task *task, size_t index, Order *order)
{
    const Arguments *a = &task->arguments;
    Prompt *prompt = &task->prompt;
    gander_error err;
    if (prompt->text &&
        gander_encode(gander_model_tokenizer(b->start.model, NULL), prompt->text, prompt->length,
                      encode_flags(a, b->start.state), &prompt->tokens, &prompt->n_tokens, &err))
        return line_failure(&b->lines, "%s", err.message);
    order->sampling = choose_sampling(a, &task->choices, b->start.model);
    order->generate = completion_options(a, &order->sampling);
    order->generate.logprobs = true;
    order->generate.grammar = b->grammar;
    order->opening = result_opening(index, hash_task(b->setup, task, &order->generate));
    return 0;
}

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

static int survey(Batch *b, Task *task, size_t index)
{
    b->n_prompts = index + 1;
    b->needs_tokenizer |= task->prompt.text || task->arguments.stops.count || b->grammar;
    if (b->grammar && (task->arguments.stops.count || task->arguments.ignore_eos))
        return line_failure(
            &b->lines, "--json-schema decides where the text ends; leave out stop and ignore_eos");
    return 0;
}

static int check(Batch *b, Task *task, size_t index)
{
    Order order = {0};
    int status = make_order(b, task, index, &order);
    if (status || (status = earlier_match(&b->earlier, &order.opening)) ||
        index < b->earlier.n_results || (status = check_prompt(b, &task->prompt)))
        return status;
    gander_generator *trial;
    gander_error err;
    if (gander_generator_create(b->start.runner, b->start.state, &order.generate, &trial, &err))
        return line_failure(&b->lines, "%s", err.message);
    gander_generator_free(trial);
    size_t reply = order.generate.max_tokens ? order.generate.max_tokens : INT32_MAX;
    if (task->prompt.n_tokens + reply > b->longest)
        b->longest = task->prompt.n_tokens + reply;
    return 0;
}

static bool on_event(void *user, const gander_event *event)
{
    Result *result = user;
    Batch *b = result->batch;
    if (event->kind == GANDER_EVENT_TOKEN && !b->status &&
        !completion_add(&result->completion, event->piece))
        b->status = out_of_memory();
    if (event->kind != GANDER_EVENT_END)
        return !b->status;
    b->n_running--;
    result->ended = !event->error && !b->status;
    result->reused_tokens = event->usage->reused_tokens;
    if (event->error && !b->status)
        b->status = line_failure(&(Lines){.name = b->lines.name, .number = result->line_number},
                                 "%s", event->error->message);
    return true;
}

static void result_clear(Result *result)
{
    completion_free(&result->completion);
    free(result->id);
    *result = (Result){0};
}

static int write_result(Batch *b, Result *result)
{
    if (isatty(STDOUT_FILENO))
        erase_progress();
    fputs(result->opening.text, stdout);
    if (result->id)
        printf("\"id\": %s, ", result->id);
    completion_print(&result->completion, result->prompt_tokens);
    /* It depends on what ran before, and a file must not show where a run was resumed. */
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

static int submit(Batch *b, Task *task, size_t index)
{
    Order order = {0};
    int status = make_order(b, task, index, &order);
    while (!status && (b->n_running == MOST_RUNNING || index - b->n_written == WINDOW))
        status = advance(b);
    if (status)
        return status;
    Result *result = &b->results[index % WINDOW];
    *result = (Result){b,
                       b->lines.number,
                       order.opening,
                       task->id ? strdup(task->id) : NULL,
                       .completion.finish = GANDER_FINISH_LENGTH,
                       .prompt_tokens = task->prompt.n_tokens};
    if (task->id && !result->id)
        return out_of_memory();
    gander_request request = {
        .size = sizeof request,
        .tokens = task->prompt.tokens,
        .n_tokens = task->prompt.n_tokens,
        .generate = &order.generate,
        .listener = on_event,
        .user = result,
        .start = b->arguments->load_state ? b->start.state : NULL,
        .context_keep = size_or(b->arguments->keep, 0),
        .prompt_only = task->arguments.n_tokens == 0,
    };
    gander_error err;
    if (gander_scheduler_submit(b->scheduler, &request, NULL, &err))
        return line_failure(&b->lines, "%s", err.message);
    b->n_running++;
    return 0;
}

static int visit_tasks(Batch *b, size_t first, Visit *visit)
{
    int status = lines_rewind(&b->lines);
    for (size_t index = 0; !status && !(status = lines_next(&b->lines)) && b->lines.length;
         index++) {
        if (index < first)
            continue;
        Task task = {.arguments = *b->arguments, .choices = b->choices};
        if (!b->arguments->seed) /* Equal prompts then differ, and yet a batch can be resumed. */
            task.choices.seed = index;
        if (!(status = task_read(&b->lines, &task)))
            status = visit(b, &task, index);
        task_free(&task);
    }
    return status;
}

/* Left to itself, the cache would fill all that it may with ends that no later prompt continues. */
static uint64_t memory_worth_taking(const Batch *b)
{
    enum { LEAST = 256 << 20 };
    const gander_model_info *info = gander_model_describe(b->start.model);
    size_t length = gander_state_position(b->start.state) + b->longest;
    uint64_t each = info->state_bytes + info->vocabulary * sizeof(float) +
                    info->cache_bytes_per_token * (length < info->context ? length : info->context);
    return LEAST + 2 * MOST_RUNNING * each;
}

static gander_status create_scheduler(Batch *b, gander_error *err)
{
    gander_scheduler_options options = {sizeof options, .max_running = MOST_RUNNING,
                                        .no_drafts = b->arguments->no_draft};
    gander_status status = gander_scheduler_create(b->start.runner, &options, &b->scheduler, err);
    if (status)
        return status;
    gander_scheduler_stats by_default = {sizeof by_default};
    gander_scheduler_describe(b->scheduler, &by_default);
    options.memory = memory_worth_taking(b);
    if (options.memory >= by_default.memory)
        return GANDER_OK;
    gander_scheduler_free(b->scheduler);
    return gander_scheduler_create(b->start.runner, &options, &b->scheduler, err);
}

static int run_missing(Batch *b)
{
    gander_error err;
    if (create_scheduler(b, &err))
        return report(&err);
    b->n_written = b->earlier.n_results;
    int status = visit_tasks(b, b->n_written, submit);
    while (!status && b->n_running)
        status = advance(b);
    b->status = status; /* So that the cancellations that follow are not reported. */
    gander_scheduler_free(b->scheduler);
    erase_progress();
    if (!status && (b->arguments->output || isatty(STDERR_FILENO)))
        fprintf(stderr,
                "[%zu results, %zu of them new; %" PRIu64 " of %" PRIu64 " prompt tokens reused]\n",
                b->n_written, b->n_written - b->earlier.n_results, b->reused_tokens,
                b->prompt_tokens);
    return status;
}

static int check_and_run(Batch *b)
{
    const Arguments *a = b->arguments;
    gander_model_options options;
    int status = model_options(a, &options);
    if (status || (status = choices_read(a, &b->choices)) || (status = check_state_paths(a)) ||
        (status = read_schema(a, &b->schema, &b->grammar)) ||
        (status = lines_open(a->batch_file ? a->batch_file : a->file, &b->lines)) ||
        (status = visit_tasks(b, 0, survey)))
        return status;
    if (!b->n_prompts)
        return failure("%s has no prompts; put a JSON string or object on each line",
                       b->lines.name);
    options.tokenizer_need =
        b->needs_tokenizer ? GANDER_TOKENIZER_REQUIRED : GANDER_TOKENIZER_WANTED;
    if ((status = earlier_open(a->output, &b->earlier)) ||
        (status = sequence_load(a, &options, &b->start)) ||
        (status = hash_setup(a, &b->start, &b->schema, &b->setup)) ||
        (status = visit_tasks(b, 0, check)) || (status = earlier_continue(&b->earlier)))
        return status;
    return run_missing(b);
}

static bool has_batch_file(const Arguments *a)
{
    const char *suffix = a->file ? strrchr(a->file, '.') : NULL;
    return a->batch_file || (suffix && strcasecmp(suffix, ".jsonl") == 0);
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
    for (size_t i = 0; i < WINDOW; i++)
        result_clear(&b->results[i]);
    sequence_close(&b->start);
    earlier_close(&b->earlier);
    lines_close(&b->lines);
    gander_grammar_free(b->grammar);
    prompt_free(&b->schema);
    free(b->choices.biases);
    free(b);
    return status;
}
