/* A batch reads its file three times, and keeps only the lines in progress: for their syntax, then
 * for what the model and an earlier run make of them, and last to run them. */
#include "batch_run.h"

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
    order->generate = completion_options(a, &order->sampling);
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
    b->draws_afresh |= order.opening.seed_member != NULL;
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
        (status = hash_setup(a, &b->start, &b->schema, b->earlier.version, &b->setup)) ||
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
    sequence_close(&b->start);
    earlier_close(&b->earlier);
    lines_close(&b->lines);
    gander_grammar_free(b->grammar);
    prompt_free(&b->schema);
    free(b->choices.biases);
    free(b);
    return status;
}
