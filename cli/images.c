/* The images of a prompt, from --image, and the tower's runner, on which their hooks go. */
#include "cli.h"

#include <errno.h>
#include <string.h>

int check_image_paths(const Arguments *a)
{
    if (a->images.count > GANDER_MAX_IMAGES)
        return usage_error(a->command, "a prompt takes at most %d images, not %zu",
                           GANDER_MAX_IMAGES, a->images.count);
    for (size_t i = 0; i < a->images.count; i++) {
        const char *path = a->images.items[i];
        if (strcmp(path, "-") != 0 && !path_is_readable(path))
            return failure("cannot open %s: %s; check the path", path, strerror(errno));
    }
    return 0;
}

int image_read(const gander_model *model, const char *path, gander_image **out)
{
    *out = NULL;
    CHECK_CALL(gander_model_check_images, model);
    Arena scratch = {0}; /* A file's bytes are of no use once they are decoded. */
    Prompt file;
    gander_error err;
    int status = read_file(&(Arguments){&scratch}, path, &file);
    if (!status && gander_image_load(model, file.text, file.length, out, &err))
        status = err.status == GANDER_ERROR_CANCELLED
                     ? report(&err)
                     : failure("%s: %s", input_name(path), err.message);
    arena_free(&scratch);
    return status;
}

int images_read(const Arguments *a, Sequence *s)
{
    for (; s->n_images < a->images.count; s->n_images++)
        CHECK(image_read(s->model, a->images.items[s->n_images], &s->images[s->n_images]));
    return 0;
}

static size_t count_token(const Prompt *prompt, int32_t token)
{
    size_t count = 0;
    for (size_t i = 0; i < prompt->n_tokens; i++)
        count += prompt->tokens[i] == token;
    return count;
}

/* Writes before the text what a chat template writes for each image. */
static int put_images_first(Arena *arena, Sequence *s)
{
    const gander_model_info *info = gander_model_describe(s->model);
    const gander_tokenizer *tokenizer = gander_model_tokenizer(s->model, NULL);
    const int32_t marks[] = {info->image_start_token, info->image_token, info->image_end_token};
    Prompt *prompt = &s->prompt;
    size_t added = s->n_images * COUNT_OF(marks);
    size_t bos =
        tokenizer && prompt->n_tokens && prompt->tokens[0] == gander_tokenizer_bos(tokenizer);
    int32_t *tokens = arena_alloc(arena, prompt->n_tokens + added, sizeof *tokens);
    if (!tokens)
        return out_of_memory();
    for (size_t i = 0; i < prompt->n_tokens; i++)
        tokens[i < bos ? i : i + added] = prompt->tokens[i];
    for (size_t i = 0; i < added; i++)
        tokens[bos + i] = marks[i % COUNT_OF(marks)];
    prompt->tokens = tokens;
    prompt->n_tokens += added;
    return 0;
}

int images_expand(const Arguments *a, Sequence *s)
{
    if (!s->n_images)
        return 0;
    Prompt *prompt = &s->prompt;
    int32_t image_token = gander_model_describe(s->model)->image_token, *expanded;
    if (!count_token(prompt, image_token))
        CHECK(put_images_first(a->arena, s));
    CHECK_CALL(gander_image_expand, s->model, prompt->tokens, prompt->n_tokens,
               (const gander_image *const *)s->images, s->n_images, &expanded, &prompt->n_tokens);
    if ((prompt->tokens = arena_alloc(a->arena, prompt->n_tokens, sizeof *expanded)))
        memcpy(prompt->tokens, expanded, prompt->n_tokens * sizeof *expanded);
    gander_free(expanded);
    if (!prompt->tokens)
        return out_of_memory();
    for (size_t i = 0, at = 0; i < s->n_images; i++) {
        while (prompt->tokens[at] != image_token)
            at++;
        s->image_starts[i] = at;
        at = image_end(s, i);
    }
    return 0;
}

size_t image_end(const Sequence *s, size_t index)
{
    return s->image_starts[index] + gander_image_describe(s->images[index])->n_tokens;
}

gander_input prompt_input(const Sequence *s, size_t first, size_t n_tokens)
{
    gander_input input = {sizeof input, s->state, .n_tokens = n_tokens};
    if (n_tokens) /* An empty list may be NULL, to which C allows no offset. */
        input.tokens = s->prompt.tokens + first;
    size_t begin = 0;
    while (begin < s->n_images && image_end(s, begin) <= first)
        begin++;
    if (s->n_images)
        input.images = (const gander_image *const *)s->images + begin;
    for (size_t i = begin; i < s->n_images && s->image_starts[i] < first + n_tokens; i++)
        input.n_images++;
    return input;
}

bool names_tower(const char *pattern)
{
    return skip_prefix(&pattern, "visual.");
}

int tower_open(Sequence *s, const char *pattern)
{
    if (!s->n_images)
        return failure("%s is in the vision tower, which runs only for an --image", pattern);
    if (s->tower_runner)
        return 0;
    CHECK_CALL(gander_model_tower, s->model, &s->tower);
    CHECK_CALL(gander_runner_create, s->tower, &s->tower_runner);
    return 0;
}

int image_encode(Sequence *s, size_t index)
{
    gander_progress progress = progress_bar();
    gander_image *encoded;
    CHECK_CALL(gander_image_encode, s->tower_runner, s->images[index], &progress, &encoded);
    gander_image_free(s->images[index]);
    s->images[index] = encoded;
    return 0;
}
