#include "cli.h"

#include <string.h>

static int check_architecture(const Arguments *a)
{
    char names[512] = "";
    for (size_t i = 0; gander_architecture_name(i); i++) {
        if (a->model && strcmp(a->model, gander_architecture_name(i)) == 0)
            return 0;
        size_t used = strlen(names);
        snprintf(names + used, sizeof names - used, i ? ", %s" : "%s", gander_architecture_name(i));
    }
    return a->model ? usage_error(a->command, "no architecture \"%s\": choose %s", a->model, names)
                    : usage_error(a->command, "dummy needs an ARCH: choose %s", names);
}

static int dummy(const Arguments *a)
{
    CHECK(check_architecture(a));
    if (!a->output)
        return usage_error(a->command, "dummy needs -o OUT");
    gander_dummy_options options = {
        .size = sizeof options,
        .type = a->type,
        .config = a->config,
        .threads = size_or(a->threads, 0),
        .progress = progress_bar(),
    };
    CHECK(parse_seed(a, &options.seed));
    gander_error err;
    if (gander_dummy(a->model, a->output, &options, &err) == GANDER_OK)
        return 0;
    return err.status == GANDER_ERROR_ARGUMENT ? usage_error(a->command, "%s", err.message)
                                               : report(&err);
}

const Command dummy_command = {
    "dummy",
    "ARCH -o OUT",
    "Make a model with random weights, for tests and benchmarks",
    "OUT is a GGUF file if it ends in .gguf, and otherwise a Hugging Face folder. The model has a\n"
    "byte vocabulary and a chat template. `gander dummy` alone lists the architectures.",
    "  gander dummy rwkv7 -o goose.gguf\n"
    "  gander dummy qwen35 --config config.json --type q4_0 -o full-size.gguf",
    FOR_DUMMY,
    dummy,
};
