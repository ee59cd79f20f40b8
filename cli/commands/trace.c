#include "cli.h"

#include <string.h>

#define DRAFT_POINT "draft.hook_logits"

typedef struct Trace {
    gander_selection *selections, *tower_selections;
    size_t n_selections, n_tower_selections;
    gander_recording *recording, *tower_recording;
    gander_tensor *tower_tensors;
    size_t n_tower_tensors;
    float *logits;
} Trace;

static int read_selections(const Arguments *a, Trace *t)
{
    t->selections = arena_alloc(a->arena, a->hooks.count + 1, sizeof *t->selections);
    t->tower_selections = arena_alloc(a->arena, a->hooks.count + 1, sizeof *t->selections);
    if (!t->selections || !t->tower_selections)
        return out_of_memory();
    for (size_t i = 0; i < a->hooks.count; i++) {
        const char *text = a->hooks.items[i], *rest;
        gander_selection *selection = names_tower(text)
                                          ? &t->tower_selections[t->n_tower_selections++]
                                          : &t->selections[t->n_selections++];
        CHECK(selection_parse(a, text, selection, &rest));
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

static size_t count_tensors(const gander_recording *recording)
{
    size_t count = 0;
    while (gander_recording_tensor(recording, count))
        count++;
    return count;
}

static int save(const Arguments *a, const Sequence *s, Trace *t)
{
    size_t count = count_tensors(t->recording), n_tokens = s->prompt.n_tokens;
    size_t vocabulary = gander_model_describe(s->model)->vocabulary;
    gander_tensor *tensors =
        arena_alloc(a->arena, count + t->n_tower_tensors + 2 + gander_state_tensor_count(s->state),
                    sizeof *tensors);
    if (!tensors)
        return out_of_memory();
    for (size_t i = 0; i < count; i++) {
        tensors[i] = *gander_recording_tensor(t->recording, i);
        if (a->draft_logits && strcmp(tensors[i].name, DRAFT_POINT) == 0)
            tensors[i] = as_draft_logits(tensors[i], gander_state_position(s->state) == n_tokens);
    }
    for (size_t i = 0; i < t->n_tower_tensors; i++)
        tensors[count++] = t->tower_tensors[i];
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

/* Images differ in size, so each has its own tensors. Those of several images are numbered, and
 * are copied, since a recording that stayed would record the next image too. */
static int keep_tower_tensors(Arena *arena, size_t image, size_t n_images, Trace *t)
{
    size_t count = count_tensors(t->tower_recording);
    if (!image && !(t->tower_tensors = arena_alloc(arena, n_images * count, sizeof(gander_tensor))))
        return out_of_memory();
    for (size_t i = 0; i < count; i++) {
        gander_tensor *kept = &t->tower_tensors[t->n_tower_tensors++];
        *kept = *gander_recording_tensor(t->tower_recording, i);
        if (n_images == 1)
            continue;
        char name[128];
        snprintf(name, sizeof name, "%s.%zu", kept->name, image);
        size_t bytes = sizeof(float);
        for (size_t axis = 0; axis < kept->rank; axis++)
            bytes *= kept->shape[axis];
        void *copy = bytes < gander_usable_memory() ? arena_alloc(arena, bytes, 1) : NULL;
        if (!copy || !(kept->name = arena_string(arena, name, strlen(name))))
            return out_of_memory();
        kept->data = memcpy(copy, kept->data, bytes);
    }
    return 0;
}

/* Encodes the images ahead of the prompt, if the tower has edits or hooks. */
static int record_tower(Arena *arena, Sequence *s, Trace *t)
{
    if (t->n_tower_selections)
        CHECK(tower_open(s, t->tower_selections[0].pattern));
    for (size_t i = 0; s->tower && i < s->n_images; i++) {
        gander_recording_options options = {
            sizeof options, t->tower_selections, t->n_tower_selections,
            .n_tokens = gander_image_describe(s->images[i])->n_patches};
        gander_recording_free(t->tower_recording);
        CHECK_CALL(gander_recording_create, s->tower_runner, &options, &t->tower_recording);
        CHECK(image_encode(s, i));
        CHECK(keep_tower_tensors(arena, i, s->n_images, t));
    }
    return 0;
}

static int record(const Arguments *a, Sequence *s, Trace *t)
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
    gander_input input = prompt_input(s, 0, n_tokens);
    input.all_logits = t->logits;
    gander_progress progress = progress_bar();
    CHECK_CALL(gander_recording_create, s->runner, &options, &t->recording);
    CHECK(record_tower(a->arena, s, t));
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
    gander_recording_free(t.tower_recording);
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
    "  gander trace model.gguf --image goose.jpg -p \"A\" --hook 'visual.*.hook_resid_post' -o "
    "out.safetensors\n"
    "  gander trace model.pth --tokens 1,2,3 --precision exact -o out.safetensors",
    TAKES_TEXT | TAKES_TOKENS | TAKES_STATE | TAKES_MODEL_OPTIONS | TAKES_TOKENIZER | TAKES_IMAGES |
        FOR_TRACE,
    trace,
};
