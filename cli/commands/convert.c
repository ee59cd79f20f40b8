#include "cli.h"

static void pass_on(void *user, const char *message)
{
    (void)user;
    warning("%s", message);
}

static int convert(const Arguments *a)
{
    if (!a->type || !a->output)
        return usage_error(a->command, "convert needs %s", a->type ? "-o OUT.gguf" : "--type TYPE");
    gander_error err;
    gander_model_options as_loaded = {.size = sizeof as_loaded, .type = a->type};
    if (gander_model_check_options(&as_loaded, &err))
        return usage_error(a->command, "%s", err.message);
    gander_convert_options options = {
        .size = sizeof options,
        .type = a->type,
        .tokenizer = a->tokenizer,
        .threads = size_or(a->threads, 0),
        .progress = progress_bar(),
        .warn = pass_on,
        .no_draft_head = a->no_draft,
        .no_mmproj = a->no_mmproj,
        .mmproj = a->mmproj,
    };
    CHECK_CALL(gander_convert, a->model, a->output, &options);
    return 0;
}

const Command convert_command = {
    "convert",
    "MODEL --type TYPE -o OUT.gguf",
    "Convert and quantise a model to GGUF",
    "The file holds the tokenizer and chat template too, and appears only once it is whole.\n"
    "A vision tower goes beside it, as mmproj-OUT.gguf.",
    "  gander convert HuggingFaceTB/SmolLM2-135M-Instruct --type q4_k_m -o smollm2.gguf\n"
    "  gander convert rwkv7.pth --type q8_0 -o rwkv7.gguf",
    FOR_CONVERT | TAKES_TOKENIZER,
    convert,
};
