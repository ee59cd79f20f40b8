#include "cli.h"

#include <string.h>

static int devices(const Arguments *a)
{
    (void)a;
    const char *name;
    for (size_t i = 0; (name = gander_device_name(i)); i++) {
        printf("%-6s %s\n", name, gander_device_description(i));
        if (strcmp(name, "cpu") != 0)
            continue;
        printf("%-6s threads: %zu\n%-6s isa:", "", gander_default_threads(), "");
        for (size_t j = 0; gander_cpu_isa(j); j++)
            printf(" %s", gander_cpu_isa(j));
        putchar('\n');
    }
    return 0;
}

const Command devices_command = {
    "devices",
    "",
    "List what this machine can run a model on",
    "The first device, and the first instruction set, are what `auto` chooses.",
    "  gander devices",
    0,
    devices,
};
