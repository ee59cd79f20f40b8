#include "cli.h"

#include <string.h>

#define DRAFT_POINT "draft.hook_logits"

typedef struct Trace {
    gander_selection *selections;
    size_t n_selections;
    gander_recording *recording;
    float *logits;
} Trace;

static int read_selections(const Arguments *a, Trace *t)
{
    if (!(t->selections = arena_alloc(a->arena, a->hooks.count + 1, sizeof *t->selections)))
        return out_of_memory();
    while (t->n_selections < a->hooks.count) {
        const char *text = a->hooks.items[t->n_selections], *rest;
        CHECK(selection_parse(a, text, &t->selections[t->n_selections++], &rest));
        if (*rest)
            return usage_error(
                "trace", "a --hook takes :layers=, :heads= and :positions=, not \"%s\"", rest);
    }
    if (a->draft_logits)
        t->selections[t->n_selections++] =
            (gander_selection){sizeof(gander_selection), DRAFT_POINT};
    return 0;
}

/* The head has a row for each token but a sequence's first, whose row in the recording means
 * nothing. */
static gander_tensor as_draft_logits(gander_tensor recorded, bool has_first_token)
{
    size_t skipped = has_first_token && recorded.shape[0] > 0;
    recorded.name = "draft_logits";
    recorded.shape[0] -= skipped;
    recorded.data = (float *)recorded.data + skipped * recorded.shape[1];
    return recorded;
}

static int save(const Arguments *a, const Sequence *s, Trace *t)
{
    size_t count = 0, n_tokens = s->prompt.n_tokens;
    size_t vocabulary = gander_model_describe(s->model)->vocabulary;
    while (gander_recording_tensor(t->recording, count))
        count++;
    gander_tensor *tensors =
        arena_alloc(a->arena, count + 2 + gander_state_tensor_count(s->state), sizeof *tensors);
    if (!tensors)
        return out_of_memory();
    for (size_t i = 0; i < count; i++) {
        tensors[i] = *gander_recording_tensor(t->recording, i);
        if (a->draft_logits && strcmp(tensors[i].name, DRAFT_POINT) == 0)
            tensors[i] = as_draft_logits(tensors[i], gander_state_position(s->state) == n_tokens);
    }
    tensors[count++] = (gander_tensor){"tokens", GANDER_I32, 1, {n_tokens}, s->prompt.tokens};
    tensors[count++] = (gander_tensor){"logits", GANDER_F32, 2, {n_tokens, vocabulary}, t->logits};
    for (size_t i = 0; i < gander_state_tensor_count(s->state); i++) {
        CHECK_CALL(gander_state_tensor, s->state, i, &tensors[count]);
        count += strncmp(tensors[count].name, "state.", strlen("state.")) == 0;
    }
    gander_progress progress = progress_bar();
    CHECK_CALL(gander_tensors_save, a->output, tensors, count, &progress);
    return 0;
}

static int record(const Arguments *a, const Sequence *s, Trace *t)
{
    size_t n_tokens = s->prompt.n_tokens, vocabulary = gander_model_describe(s->model)->vocabulary;
    size_t bytes = n_tokens * vocabulary * sizeof *t->logits;
    if (bytes > gander_usable_memory())
        return failure("the logits of %zu tokens would take %zu MiB, and %zu MiB are free; trace a "
                       "shorter text",
                       n_tokens, bytes >> 20, (size_t)gander_usable_memory() >> 20);
    if (!(t->logits = arena_alloc(a->arena, bytes, 1)))
        return out_of_memory();
    gander_recording_options options = {sizeof options, t->selections, t->n_selections,
                                        .position = gander_state_position(s->state), n_tokens};
    gander_input input = {sizeof input, s->state, s->prompt.tokens, n_tokens, t->logits};
    gander_progress progress = progress_bar();
    CHECK_CALL(gander_recording_create, s->runner, &options, &t->recording);
    CHECK_CALL(gander_feed, s->runner, &input, &progress);
    return 0;
}

static int trace(const Arguments *a)
{
    if (!a->output)
        return usage_error("trace", "trace needs -o OUT");
    CHECK_CALL(gander_check_writable, a->output);
    Arguments with_head = *a; /* So that a model without one is refused, with the reason. */
    with_head.draft = a->draft_logits && !a->draft ? "head" : a->draft;
    Sequence s = {0};
    Trace t = {0};
    int status = read_selections(a, &t);
    status = status ? status : sequence_open(&with_head, GANDER_TOKENIZER_UNUSED, &s);
    status = status ? status : refuse_encoder(a, s.model);
    if (!status && a->draft_logits && !gander_model_describe(s.model)->has_draft_head)
        status = usage_error("trace", "--draft-logits needs a draft head, and --draft names none");
    status = status ? status : record(a, &s, &t);
    status = status ? status : save(a, &s, &t);
    status = status ? status : save_state(a, s.state);
    gander_recording_free(t.recording);
    sequence_close(&s);
    return status;
}

const Command trace_command = {
    "trace",
    "MODEL (-p TEXT | -f FILE | --tokens 1,2,3) [--hook PATTERN]... -o OUT [OPTIONS]",
    "Record what a model computes, as safetensors",
    "The file holds `tokens` [T], `logits` [T, vocabulary], each hooked value under its name, and\n"
    "the final `state.L` [heads, key, value] of each recurrent layer. `gander info --hooks` lists\n"
    "the points. To narrow a pattern, append :layers=0-3, :heads=1,4 or :positions=5.",
    "  gander trace model.gguf -p \"The goose is\" --hook 'blocks.*.hook_resid_post' -o "
    "out.safetensors\n"
    "  gander trace model.pth --tokens 1,2,3 --precision exact -o out.safetensors",
    TAKES_TEXT | TAKES_TOKENS | TAKES_STATE | TAKES_MODEL_OPTIONS | TAKES_TOKENIZER | FOR_TRACE,
    trace,
};
