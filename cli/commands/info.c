#include "cli.h"

#include "base/json_write.h"

#include <inttypes.h>
#include <string.h>

static double mebibytes(uint64_t bytes)
{
    return (double)bytes / (1 << 20);
}

static void print_summary(const gander_model *model, const gander_sampling *s)
{
    const gander_model_info *info = gander_model_describe(model);
    printf("architecture  %s, in the %s layout\n", info->architecture, info->layout);
    printf("shape         %zu layers, width %zu, vocabulary %zu\n", info->layers, info->width,
           info->vocabulary);
    if (info->has_encoder)
        puts("              an encoder reads the prompt, and a decoder writes the reply");
    printf("weights       %.1f M parameters, mostly %s, %.1f MiB\n", (double)info->parameters / 1e6,
           info->type, mebibytes(info->weight_bytes));
    if (info->mapped_bytes)
        printf("              %.1f MiB of them stay in the file\n", mebibytes(info->mapped_bytes));
    if (info->draft_weight_bytes)
        printf("drafts        from %s, %.1f MiB more\n",
               info->has_draft_head ? "its head" : "a smaller model",
               mebibytes(info->draft_weight_bytes));
    if (info->context)
        printf("context       %zu tokens\n", info->context);
    else
        puts("context       no limit");
    if (info->state_bytes)
        printf("state         %.1f MiB for each sequence\n", mebibytes(info->state_bytes));
    if (info->cache_bytes_per_token)
        printf("KV cache      %.1f KiB for each token\n",
               (double)info->cache_bytes_per_token / 1024);
    if (info->window)
        printf("windows       %zu tokens, %.1f MiB for each sequence\n", info->window,
               mebibytes(info->window_bytes));
    if (info->pooling)
        printf("embeddings    %zu dimensions, with %s pooling\n", info->embedding_size,
               info->pooling);
    if (info->tower) {
        fputs("images        through the vision tower in ", stdout);
        print_text(stdout, info->tower, strlen(info->tower));
        putchar('\n');
    }
    gander_error err;
    const gander_tokenizer *tokenizer = gander_model_tokenizer(model, &err);
    if (tokenizer)
        printf("tokenizer     %s, %zu tokens\n", gander_tokenizer_kind(tokenizer),
               gander_tokenizer_size(tokenizer));
    else
        printf("tokenizer     none (%s)\n", err.message);
    printf("sampling      temperature %g, top-k %d, top-p %g, min-p %g\n", s->temperature, s->top_k,
           s->top_p, s->min_p);
    if (s->presence_penalty != 0 || s->frequency_penalty != 0)
        printf("penalties     presence %g, frequency %g, decay %g\n", s->presence_penalty,
               s->frequency_penalty, s->penalty_decay);
    if (s->repetition_penalty != 0 && s->repetition_penalty != 1)
        printf("repetition    penalty %g\n", s->repetition_penalty);
}

static int print_json(const gander_model *model, const gander_sampling *s)
{
    const gander_model_info *info = gander_model_describe(model);
    printf("{\"architecture\": \"%s\", \"layout\": \"%s\", \"type\": \"%s\", \"layers\": %zu, "
           "\"width\": %zu, \"vocabulary\": %zu, \"context\": %zu, \"parameters\": %" PRIu64
           ", \"weight_bytes\": %" PRIu64 ", \"state_bytes\": %" PRIu64
           ", \"cache_bytes_per_token\": %" PRIu64 ", \"mapped_bytes\": %" PRIu64,
           info->architecture, info->layout, info->type, info->layers, info->width,
           info->vocabulary, info->context, info->parameters, info->weight_bytes, info->state_bytes,
           info->cache_bytes_per_token, info->mapped_bytes);
    printf(", \"window\": %zu, \"window_bytes\": %" PRIu64, info->window, info->window_bytes);
    printf(", \"has_draft_head\": %s, \"draft_weight_bytes\": %" PRIu64,
           info->has_draft_head ? "true" : "false", info->draft_weight_bytes);
    if (info->has_encoder)
        fputs(", \"has_encoder\": true", stdout);
    if (info->tower) {
        TextBuffer tower = {0};
        json_printf(&tower, ", 'tower': %s", info->tower);
        CHECK(print_buffer(&tower));
    }
    if (info->pooling)
        printf(", \"pooling\": \"%s\", \"embedding_size\": %zu", info->pooling,
               info->embedding_size);
    const gander_tokenizer *tokenizer = gander_model_tokenizer(model, NULL);
    if (tokenizer)
        printf(", \"tokenizer\": \"%s\"", gander_tokenizer_kind(tokenizer));
    else
        fputs(", \"tokenizer\": null", stdout);
    printf(", \"sampling\": {\"temperature\": %g, \"top_k\": %d, \"top_p\": %g, \"min_p\": %g, "
           "\"presence_penalty\": %g, \"frequency_penalty\": %g, \"penalty_decay\": %g, "
           "\"repetition_penalty\": %g}}\n",
           s->temperature, s->top_k, s->top_p, s->min_p, s->presence_penalty, s->frequency_penalty,
           s->penalty_decay, s->repetition_penalty);
    return 0;
}

static void print_point(const gander_point *point)
{
    const gander_tensor *token = &point->token;
    int width = printf("%-48s [", token->name);
    width += point->heads_first ? printf("%zu, T", token->shape[0]) : printf("T");
    for (size_t axis = point->heads_first; axis < token->rank; axis++)
        width += token->shape[axis] ? printf(", %zu", token->shape[axis]) : printf(", keys");
    printf("]%*s %c%c", width < 68 ? 68 - width : 0, "", point->writable ? 'W' : 'R',
           point->on_request ? '*' : ' ');
    for (size_t i = 0; i < point->n_aliases; i++)
        printf(" %s", point->aliases[i]);
    putchar('\n');
}

static void print_hooks(const gander_model *model)
{
    for (size_t i = 0; gander_hook_point(model, i); i++)
        print_point(gander_hook_point(model, i));
}

static int print_all_hooks(const gander_model *model)
{
    const gander_model *tower = NULL;
    if (gander_model_describe(model)->tower)
        CHECK_CALL(gander_model_tower, model, &tower);
    print_hooks(model);
    if (tower)
        print_hooks(tower);
    return 0;
}

static int print_plan(const gander_model *model)
{
    char *text;
    CHECK_CALL(gander_model_plan, model, &text);
    printf("stage, rows, results = op, inputs\n%s", text);
    gander_free(text);
    return 0;
}

static int info(const Arguments *a)
{
    gander_model_options options;
    CHECK(model_options(a, &options));
    if (a->list_hooks + a->show_plan + a->json > 1)
        return usage_error("info", "give only one of --hooks, --plan and --json");
    options.describe_only = true;
    gander_model *model;
    CHECK_CALL(gander_model_load, a->model, &options, &model);
    print_load_notes(model);
    gander_sampling sampling = {.size = sizeof sampling};
    gander_model_sampling(model, &sampling);
    int status = 0;
    if (a->list_hooks)
        status = print_all_hooks(model);
    else if (a->show_plan)
        status = print_plan(model);
    else if (a->json)
        status = print_json(model, &sampling);
    else
        print_summary(model, &sampling);
    gander_model_free(model);
    return status;
}

const Command info_command = {
    "info",
    "MODEL [OPTIONS]",
    "Check a model and describe it, without loading its weights",
    "The sizes are what the model would take in memory with the options that you give.",
    "  gander info model.pth --type q4_0\n"
    "  gander info model.gguf --hooks",
    TAKES_MODEL_OPTIONS | TAKES_TOKENIZER | TAKES_JSON | FOR_INFO,
    info,
};
