/* The man page, in roff, from the tables of commands and options. */
#include "cli.h"

static const char opening[] =
    ".SH NAME\n"
    "gander \\- run recurrent, hybrid and latent-attention language models\n"
    ".SH SYNOPSIS\n"
    ".B gander\n"
    ".I COMMAND\n"
    ".RI [ MODEL ]\n"
    ".RI [ OPTIONS ]\n"
    ".br\n"
    ".B gander\n"
    ".RI [ COMMAND ]\n"
    ".B \\-\\-help\n"
    ".br\n"
    ".B gander \\-\\-version\n"
    ".SH DESCRIPTION\n"
    "MODEL is a GGUF, safetensors or PyTorch file, a folder, or a name on the\n"
    "Hugging Face hub: org/repo, org/repo:Q8_0 or org/repo/file.\n"
    "Results go to standard output, and progress to standard error.\n"
    "An option's default is in parentheses.\n"
    ".SH COMMANDS\n";

static const char closing[] = ".SH EXIT STATUS\n"
                              ".TP\n0\nDone.\n"
                              ".TP\n1\nA failure, told in one line on standard error.\n"
                              ".TP\n2\nWrong usage.\n";

/* Escapes the characters that roff would turn into typographic ones, so that commands can be copied
 * from the page. */
static void print_roff(const char *text)
{
    static const char *const escapes[128] = {
        ['\\'] = "\\e",  ['-'] = "\\-",   ['\''] = "\\(aq", ['"'] = "\\(dq",
        ['`'] = "\\(ga", ['~'] = "\\(ti", ['^'] = "\\(ha",
    };
    for (const char *at = text; *at; at++) {
        unsigned char c = (unsigned char)*at;
        if (c == '.' && (at == text || at[-1] == '\n'))
            fputs("\\&", stdout);
        if (c < 128 && escapes[c])
            fputs(escapes[c], stdout);
        else
            putchar(c);
    }
}

static void print_between(const char *before, const char *text, const char *after)
{
    fputs(before, stdout);
    print_roff(text);
    fputs(after, stdout);
}

static void print_option(const Option *o)
{
    puts(".TP");
    if (o->letter)
        printf("\\fB\\-%c\\fR, ", o->letter);
    print_between("\\fB\\-\\-", o->name, "\\fR");
    if (o->value)
        print_between(" \\fI", o->value, "\\fR");
    print_between("\n", o->help, "\n");
}

static void print_command(const Command *command)
{
    print_between(".SS gander ", command->name, *command->operands ? " " : "");
    print_between("", command->operands, "\n");
    print_between("", command->summary, ".\n");
    print_between("", command->details, "\n");
    for (const Option *o = NULL; (o = next_option(command, o));)
        print_option(o);
    print_between(".PP\nExamples:\n.EX\n", command->examples, "\n.EE\n");
}

static int print_manual(const Arguments *a)
{
    (void)a;
    printf(".TH GANDER 1 \"\" \"gander %s\" \"User Commands\"\n%s", gander_version(), opening);
    for (const Command *const *command = commands; *command; command++)
        print_command(*command);
    fputs(closing, stdout);
    return 0;
}

const Command manual_command = {
    "manual",
    "",
    "Print the man page",
    "It has every command and option. `make install` installs it as `man gander`.",
    "  gander manual | man -l -",
    0,
    print_manual,
};
