/* What --against asks for. The reference is the same run, but for what is named. */
#include "inspect.h"

#include <string.h>

static const struct Setting {
    const char *name;
    size_t field;
} settings[] = {
    {"device", offsetof(Arguments, device)},         {"type", offsetof(Arguments, type)},
    {"precision", offsetof(Arguments, precision)},   {"isa", offsetof(Arguments, isa)},
    {"cache-type", offsetof(Arguments, cache_type)}, {"mla", offsetof(Arguments, mla)},
};

static const char **setting_in(Arguments *arguments, const struct Setting *setting)
{
    return (const char **)((char *)arguments + setting->field);
}

static bool is_model(const char *word)
{
    return strpbrk(word, "/.") || path_exists(word);
}

static bool is_accepted(gander_model_options options)
{
    options.size = sizeof options;
    return gander_model_check_options(&options, NULL) != GANDER_ERROR_ARGUMENT;
}

/* Takes NAME=VALUE, or a value alone where it can belong to only one setting. */
static int apply_setting(const char *word, Arguments *reference)
{
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++) {
        size_t length = strlen(settings[i].name);
        if (strncmp(word, settings[i].name, length) == 0 && word[length] == '=') {
            *setting_in(reference, &settings[i]) = word + length + 1;
            return 0;
        }
    }
    if (strcmp(word, "fast") == 0 || strcmp(word, "exact") == 0)
        reference->precision = word;
    else if (*word && is_accepted((gander_model_options){.device = word}))
        reference->device = word;
    else if (*word && is_accepted((gander_model_options){.type = word}))
        reference->type = word;
    else
        return usage_error(reference->command,
                           "--against takes a model, a device that `gander devices` lists, a type, "
                           "a precision, isa=NAME, cache-type=TYPE or mla=FORM, not \"%s\"",
                           word);
    return 0;
}

int reference_options(const Arguments *a, Arguments *reference, gander_model_options *options)
{
    *reference = *a;
    const char *model = NULL;
    for (size_t i = 0; i < a->references.count; i++) {
        if (!is_model(a->references.items[i]))
            continue;
        if (model)
            return usage_error(a->command, "--against takes one model, not both %s and %s", model,
                               a->references.items[i]);
        /* As in `perplexity`, another checkpoint runs as it is stored. */
        reference->model = model = a->references.items[i];
        reference->type = reference->cache_type = reference->tokenizer = NULL;
    }
    int status = 0;
    for (size_t i = 0; i < a->references.count && !status; i++)
        if (a->references.items[i] != model)
            status = apply_setting(a->references.items[i], reference);
    if (reference->device != a->device) { /* It then runs there alone. */
        reference->prefill_device = reference->split = NULL;
        reference->cpu_experts = false;
    }
    return status ? status : model_options(reference, options);
}
