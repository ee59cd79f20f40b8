/* Completion scripts for bash, zsh and fish, from the tables of commands and options. */
#include "cli.h"

#include <string.h>

/* What to offer for a value. Its placeholder's name decides. */
typedef enum Offer { OFFER_NOTHING, OFFER_FILES, OFFER_FOLDERS, OFFER_WORDS } Offer;

static Offer offer_for(const char *placeholder)
{
    if (strncmp(placeholder, "MODEL", strlen("MODEL")) == 0 || strcmp(placeholder, "FILE") == 0 ||
        strncmp(placeholder, "OUT", strlen("OUT")) == 0)
        return OFFER_FILES;
    if (strcmp(placeholder, "FOLDER") == 0)
        return OFFER_FOLDERS;
    return strchr(placeholder, '|') && !strchr(placeholder, ' ') ? OFFER_WORDS : OFFER_NOTHING;
}

/* Prints a shell's own form of the offer. In it, '@' stands for the words of "on|off". */
static void print_offer(const char *const forms[], const char *placeholder)
{
    for (const char *form = forms[offer_for(placeholder)]; *form; form++) {
        if (*form != '@')
            putchar(*form);
        for (const char *c = placeholder; *form == '@' && *c; c++)
            putchar(*c == '|' ? ' ' : *c);
    }
}

/* Prints text that stands between single quotes, with a backslash before each of `special`. */
static void print_quoted(const char *text, const char *special)
{
    for (; *text; text++)
        if (*text == '\'')
            fputs("'\\''", stdout);
        else
            printf("%s%c", strchr(special, *text) ? "\\" : "", *text);
}

static void print_bash_command(const Command *command)
{
    static const char *const forms[] = {"offer=", "offer=default", "offer=dirnames",
                                        "offer= words='@'"};
    printf("    %s)\n        case $previous in\n", command->name);
    for (const Option *o = NULL; (o = next_option(command, o));) {
        if (!o->value)
            continue;
        printf("        --%s", o->name);
        if (o->letter)
            printf(" | -%c", o->letter);
        fputs(") ", stdout);
        print_offer(forms, o->value);
        puts(" ;;");
    }
    fputs("        *) if [[ $word == -* ]]; then words='--help", stdout);
    for (const Option *o = NULL; (o = next_option(command, o));)
        printf(" --%s", o->name);
    fputs("'; else ", stdout);
    print_offer(forms, command->operands);
    puts("; fi ;;\n        esac ;;");
}

static void print_bash(void)
{
    fputs("_gander() {\n"
          "    local word=$2 previous=$3 command=${COMP_WORDS[1]} offer= words=\n"
          "    [[ $previous == = ]] && previous=${COMP_WORDS[COMP_CWORD - 2]}\n"
          "    ((COMP_CWORD == 1)) && command=\n"
          "    case $command in\n"
          "    '') words='--help --version",
          stdout);
    for (const Command *const *command = commands; *command; command++)
        printf(" %s", (*command)->name);
    puts("' ;;");
    for (const Command *const *command = commands; *command; command++)
        print_bash_command(*command);
    puts("    esac\n"
         "    mapfile -t COMPREPLY < <(compgen -W \"$words\" -- \"$word\")\n"
         "    [[ -z $offer ]] || compopt -o \"$offer\"\n"
         "}\n"
         "complete -F _gander gander");
}

static void print_zsh_command(const Command *command)
{
    static const char *const forms[] = {" ", "_files", "_files -/", "(@)"};
    printf("%s) _arguments '--help[show the options]'", command->name);
    for (const Option *o = NULL; (o = next_option(command, o));) {
        const char *repeats = o->kind == LIST ? "'*'" : "", *equals = o->value ? "=" : "";
        if (o->letter)
            printf(" \\\n    %s{-%c,--%s%s}'[", repeats, o->letter, o->name, equals);
        else
            printf(" \\\n    %s'--%s%s[", repeats, o->name, equals);
        print_quoted(o->help, "[]:\\");
        putchar(']');
        if (o->value) {
            putchar(':');
            print_quoted(o->value, ":\\");
            putchar(':');
            print_offer(forms, o->value);
        }
        putchar('\'');
    }
    if (*command->operands) {
        printf(" \\\n    '%s:%.*s:", strstr(command->operands, "...") ? "*" : "1",
               (int)strcspn(command->operands, " "), command->operands);
        print_offer(forms, command->operands);
        putchar('\'');
    }
    puts(" ;;");
}

static void print_zsh(void)
{
    puts("#compdef gander\nlocal -a subcommands=(");
    for (const Command *const *command = commands; *command; command++) {
        printf("    '%s:", (*command)->name);
        print_quoted((*command)->summary, "\\");
        puts("'");
    }
    puts(")\n"
         "if ((CURRENT == 2)); then\n"
         "    _describe command subcommands\n"
         "    return\n"
         "fi\n"
         "shift words\n"
         "((CURRENT--))\n"
         "case $words[1] in");
    for (const Command *const *command = commands; *command; command++)
        print_zsh_command(*command);
    puts("esac");
}

static void print_fish_command(const Command *command)
{
    static const char *const forms[] = {"", " -F", " -a '(__fish_complete_directories)'",
                                        " -a '@'"};
    printf("complete -c gander -n __fish_use_subcommand -a %s -d '", command->name);
    print_quoted(command->summary, "\\");
    printf("'\ncomplete -c gander -n '__gander_is %s'", command->name);
    print_offer(forms, command->operands);
    for (const Option *o = NULL; (o = next_option(command, o));) {
        printf("\ncomplete -c gander -n '__gander_is %s' -l %s", command->name, o->name);
        if (o->letter)
            printf(" -s %c", o->letter);
        if (o->value) {
            fputs(offer_for(o->value) == OFFER_FILES ? " -r" : " -x", stdout);
            print_offer(forms, o->value);
        }
        fputs(" -d '", stdout);
        print_quoted(o->help, "\\");
        putchar('\'');
    }
    putchar('\n');
}

static void print_fish(void)
{
    puts("function __gander_is\n"
         "    contains -- $argv[1] (commandline -opc)[2]\n"
         "end\n"
         "complete -c gander -f\n"
         "complete -c gander -l help -d 'show the options'");
    for (const Command *const *command = commands; *command; command++)
        print_fish_command(*command);
}

static int print_script(const Arguments *a)
{
    static const struct {
        const char *name;
        void (*print)(void);
    } shells[] = {{"bash", print_bash}, {"zsh", print_zsh}, {"fish", print_fish}};
    for (size_t i = 0; a->model && i < COUNT_OF(shells); i++) {
        if (strcmp(a->model, shells[i].name) == 0) {
            shells[i].print();
            return 0;
        }
    }
    return usage_error(a->command, "name a shell: bash, zsh or fish");
}

const Command shell_completion_command = {
    "completion",
    "bash|zsh|fish",
    "Print a shell's completion script",
    "`make install` installs the scripts for all three shells.",
    "  source <(gander completion bash)\n"
    "  gander completion zsh > ~/.zfunc/_gander\n"
    "  gander completion fish | source",
    0,
    print_script,
};
