#include "cli.h"

#include <string.h>

const Command *const commands[] = {
    &run_command,
    &chat_command,
    &serve_command,
    &trace_command,
    &inspect_command,
    &tokenize_command,
    &template_command,
    &convert_command,
    &dummy_command,
    &info_command,
    &pull_command,
    &list_command,
    &rm_command,
    &devices_command,
    &bench_command,
    &perplexity_command,
    &manual_command,
    &shell_completion_command,
    NULL,
};

static void print_overview(FILE *out)
{
    fputs("gander runs language models.\n\nUsage: gander COMMAND [MODEL] [OPTIONS]\n\n", out);
    for (const Command *const *command = commands; *command; command++)
        fprintf(out, "  %-10s %s\n", (*command)->name, (*command)->summary);
    fputs("\nMODEL is a file, a folder, a hub name (org/repo, org/repo:Q8_0 or org/repo/file), or\n"
          "the name of a model in Ollama's store.\n"
          "`gander COMMAND --help` gives a command's options.\n\nExample:\n"
          "  gander run HuggingFaceTB/SmolLM2-135M-Instruct -p \"Geese fly south because\"\n",
          out);
}

static int dispatch(int argc, char **argv)
{
    if (argc < 2) {
        print_overview(stderr);
        return EXIT_USAGE;
    }
    if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0 ||
        strcmp(argv[1], "help") == 0) {
        print_overview(stdout);
        return 0;
    }
    if (strcmp(argv[1], "--version") == 0) {
        printf("gander %s\n", gander_version());
        return 0;
    }
    for (const Command *const *command = commands; *command; command++)
        if (strcmp(argv[1], (*command)->name) == 0)
            return run_command_line(*command, argc - 2, argv + 2);
    return usage_error(NULL, "no command \"%s\"", argv[1]);
}

int main(int argc, char **argv)
{
    catch_signals();
    int status = dispatch(argc, argv);
    erase_progress();
    status = status ? status : flush_output();
    end_if_interrupted();
    return status;
}
