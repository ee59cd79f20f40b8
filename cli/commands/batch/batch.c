/* A batch reads its file three times, and keeps only the lines in progress: for their syntax, then
 * for what the model and an earlier run make of them, and last to run them. */
#include "run.h"

#include <stdlib.h>
#include <string.h>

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
    earlier_close(&b->earlier);
    lines_close(&b->lines);
    gander_grammar_free(b->grammar);
    prompt_free(&b->schema);
    free(b->choices.biases);
    free(b);
    return status;
}
