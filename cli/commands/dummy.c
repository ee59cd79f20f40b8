#include "cli.h"

#include <string.h>

static bool is_architecture(const char *name)
{
    for (size_t i = 0; name && gander_architecture_name(i); i++)
        if (strcmp(name, gander_architecture_name(i)) == 0)
            return true;
    return false;
}

static int list_architectures(const Arguments *a)
{
    char names[512] = "";
    for (size_t i = 0; gander_architecture_name(i); i++) {
        size_t used = strlen(names);
        snprintf(names + used, sizeof names - used, i ? ", %s" : "%s", gander_architecture_name(i));
    }
    return a->model ? usage_error(a->command, "no architecture \"%s\": choose %s", a->model, names)
                    : usage_error(a->command, "dummy needs an ARCH: choose %s", names);
}

static int dummy(const Arguments *a)
{
    if (!is_architecture(a->model))
        return list_architectures(a);
    if (!a->output)
        return usage_error(a->command, "dummy needs -o OUT");
    gander_dummy_options options = {
        .size = sizeof options,
        .type = a->type,
        .config = a->config,
        .threads = size_or(a->threads, 0),
        .progress = progress_bar(),
    };
    int status = parse_seed(a, &options.seed);
    gander_error err;
    if (status || gander_dummy(a->model, a->output, &options, &err) == GANDER_OK)
        return status;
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
