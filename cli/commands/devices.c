#include "cli.h"

#include <string.h>

static void print_gpu(void *user, const char *name, const char *text, bool usable)
{
    (void)user;
    printf("%-8s %s%s\n", name, usable ? "" : "not available: ", text);
}

static int devices(const Arguments *a)
{
    (void)a;
    const char *name;
    for (size_t i = 0; (name = gander_device_name(i)); i++) {
        printf("%-8s %s\n", name, gander_device_description(i));
        if (strcmp(name, "cpu") != 0)
            continue;
        printf("%-8s threads: %zu\n%-8s isa:", "", gander_default_threads(), "");
        for (size_t j = 0; gander_cpu_isa(j); j++)
            printf(" %s", gander_cpu_isa(j));
        putchar('\n');
    }
    gander_list_gpus(print_gpu, NULL);
    return 0;
}

const Command devices_command = {
    "devices",
    "",
    "List what this machine can run a model on",
    "The first device, and the first instruction set, are what `auto` chooses. A GPU is used only\n"
    "when --device names it.",
    "  gander devices",
    0,
    devices,
};
