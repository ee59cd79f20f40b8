/* Runs the prompts that have no result yet, and writes their results in order. */
#include "run.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A file of version 1 is finished under the defaults that it was begun with, so that it ends as it
 * would have: seeds by index, closed JSON, and no penalties but RWKV's, which alone decay. */
static void keep_first_defaults(const Batch *b, const Arguments *a, size_t index, Order *order)
{
    gander_sampling *s = &order->sampling, own = {.size = sizeof own};
    gander_model_sampling(b->start.model, &own);
    if (s->seed == GANDER_SEED_FRESH)
        s->seed = index;
    if (isnan(a->repetition_penalty))
        s->repetition_penalty = 0;
    if (isnan(a->presence_penalty) && own.penalty_decay == 0)
        s->presence_penalty = 0;
    if (isnan(a->frequency_penalty) && own.penalty_decay == 0)
        s->frequency_penalty = 0;
    order->generate.force_close = true;
}

int make_order(const Batch *b, Task *task, size_t index, Order *order)
{
    const Arguments *a = &task->arguments;
    Prompt *prompt = &task->prompt;
    gander_error err;
    if (prompt->text &&
        gander_encode(gander_model_tokenizer(b->start.model, NULL), prompt->text, prompt->length,
                      encode_flags(a, b->start.state), &prompt->tokens, &prompt->n_tokens, &err))
        return line_failure(&b->lines, "%s", err.message);
    order->sampling = choose_sampling(a, &task->choices, b->start.model);
    order->generate = generate_options(a, &order->sampling);
    order->generate.logprobs = true;
    order->generate.grammar = b->grammar;
    if (b->earlier.version == 1)
        keep_first_defaults(b, a, index, order);
    order->opening =
        result_opening(b->earlier.version, index, hash_task(b->setup, task, &order->generate));
    gander_sampling *s = &order->sampling;
    order->opening.seed = b->earlier.first_seed + index;
    if (s->seed == GANDER_SEED_FRESH && s->temperature > 0 && s->top_k != 1 && a->n_tokens != 0) {
        order->opening.seed_member = SEED_MEMBER;
        s->seed = order->opening.seed;
    } else if (index == 0 && b->draws_afresh) {
        order->opening.seed_member = BATCH_SEED_MEMBER;
    }
    return 0;
}

int visit_tasks(Batch *b, size_t first, Visit *visit)
{
    int status = lines_rewind(&b->lines);
    for (size_t index = 0; !status && !(status = lines_next(&b->lines)) && b->lines.text.length;
         index++) {
        if (index < first)
            continue;
        Task task = {.arguments = *b->arguments, .choices = b->choices};
        if (!(status = task_read(&b->lines, &task)))
            status = visit(b, &task, index);
        task_free(&task);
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
    print_opening(&result->opening);
    if (result->id)
        printf("\"id\": %s, ", result->id);
    int status = json_reply_print(&result->reply, result->prompt_tokens);
    if (status)
        return status;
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
                       .reply.finish = GANDER_FINISH_LENGTH,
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

int run_missing(Batch *b)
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
    for (size_t i = 0; i < WINDOW; i++)
        result_clear(&b->results[i]);
    erase_progress();
    if (!status && (b->arguments->output || is_terminal(stderr)))
        fprintf(stderr,
                "[%zu results, %zu of them new; %" PRIu64 " of %" PRIu64 " prompt tokens reused]\n",
                b->n_written, b->n_written - b->earlier.n_results, b->reused_tokens,
                b->prompt_tokens);
    return status;
}
