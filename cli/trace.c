#include "cli.h"

#include <stdlib.h>
#include <string.h>

/* The file's tensors: one place for each hook point, and after them the logits, tokens and states.
 */
typedef struct Trace {
    gander_tensor *tensors;
    size_t n_points, n_tokens;
    size_t start; /* The tokens of a loaded state, which are not traced. */
    bool out_of_memory;
} Trace;

static bool record(void *user, const gander_activation *seen)
{
    Trace *trace = user;
    gander_tensor *kept = &trace->tensors[seen->point];
    size_t width = 1;
    for (size_t i = 1; i < seen->tensor.rank; i++)
        width *= seen->tensor.shape[i];
    if (!kept->data) {
        *kept = seen->tensor;
        kept->shape[0] = trace->n_tokens;
        kept->data = calloc(trace->n_tokens, width * sizeof(float));
    }
    trace->out_of_memory = !kept->data;
    if (kept->data)
        memcpy((float *)kept->data + (seen->position - trace->start) * width, seen->tensor.data,
               seen->tensor.shape[0] * width * sizeof(float));
    return kept->data;
}

/* Appends to `tensors`, which has room. */
static int save(const char *path, const Sequence *s, gander_tensor *tensors, size_t count,
                float *logits)
{
    size_t n_tokens = s->prompt.n_tokens, vocabulary = gander_model_describe(s->model)->vocabulary;
    tensors[count++] = (gander_tensor){"tokens", GANDER_I32, 1, {n_tokens}, s->prompt.tokens};
    tensors[count++] = (gander_tensor){"logits", GANDER_F32, 2, {n_tokens, vocabulary}, logits};
    gander_error err;
    for (size_t i = 0; i < gander_state_tensor_count(s->state); i++) {
        if (gander_state_tensor(s->state, i, &tensors[count], &err))
            return report(&err);
        count += strncmp(tensors[count].name, "state.", strlen("state.")) == 0;
    }
    gander_progress progress = progress_bar();
    return gander_tensors_save(path, tensors, count, &progress, &err) ? report(&err) : 0;
}

static int run_hooked(const Arguments *a, const Sequence *s, Trace *trace, float *logits)
{
    gander_error err;
    for (size_t i = 0; i < a->hooks.count; i++)
        if (gander_hook_add(s->runner, a->hooks.items[i], record, trace, &err))
            return report(&err);
    if (sequence_feed_prompt(s, logits, &err))
        return trace->out_of_memory ? out_of_memory() : report(&err);
    return 0;
}

static int trace_sequence(const Arguments *a, const Sequence *s)
{
    Trace trace = {.n_tokens = s->prompt.n_tokens, .start = gander_state_position(s->state)};
    while (gander_hook_point(s->model, trace.n_points))
        trace.n_points++;
    trace.tensors =
        calloc(trace.n_points + 2 + gander_state_tensor_count(s->state), sizeof *trace.tensors);
    if (!trace.tensors)
        return out_of_memory();
    float *logits =
        calloc(trace.n_tokens, gander_model_describe(s->model)->vocabulary * sizeof *logits);
    int status = logits ? run_hooked(a, s, &trace, logits) : out_of_memory();
    size_t n_recorded = 0;
    for (size_t i = 0; i < trace.n_points; i++)
        if (trace.tensors[i].data)
            trace.tensors[n_recorded++] = trace.tensors[i];
    if (!status)
        status = save(a->output, s, trace.tensors, n_recorded, logits);
    while (n_recorded)
        free(trace.tensors[--n_recorded].data);
    free(trace.tensors);
    free(logits);
    return status;
}

static int trace(const Arguments *a)
{
    if (!a->output)
        return usage_error("trace", "trace needs -o OUT");
    gander_error err;
    if (gander_check_writable(a->output, &err))
        return report(&err);
    Sequence s;
    int status = sequence_open(a, GANDER_TOKENIZER_UNUSED, &s);
    if (!status)
        status = trace_sequence(a, &s);
    if (!status)
        status = save_state(a, s.state);
    sequence_close(&s);
    return status;
}

const Command trace_command = {
    "trace",
    "MODEL (-p TEXT | -f FILE | --tokens 1,2,3) [--hook PATTERN]... -o OUT [OPTIONS]",
    "Record what a model computes, as safetensors",
    "The file holds `tokens` [T], `logits` [T, vocabulary], each hooked value under its name, and\n"
    "the final `state.L` [heads, key, value] of each recurrent layer. `gander info --hooks` lists\n"
    "the points.",
    "  gander trace model.gguf -p \"The goose is\" --hook 'blocks.*.hook_resid_post' -o "
    "out.safetensors\n"
    "  gander trace model.pth --tokens 1,2,3 --precision exact -o out.safetensors",
    TAKES_TEXT | TAKES_TOKENS | TAKES_STATE | TAKES_MODEL_OPTIONS | TAKES_TOKENIZER | FOR_TRACE,
    trace,
};
