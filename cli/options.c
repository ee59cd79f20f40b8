/* One table of options, from which the parser, the help, the man page and completion are made. */
#include "cli.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define AT(field) offsetof(Arguments, field)
#define MANY INT32_MAX
#define TYPES "f32, f16, bf16, q8_0, q6_k, q5_k_m, q4_k_m or q4_0"

/* clang-format off */
static const Option options[] = {
    {TAKES_TEXT, 'p', "prompt", "TEXT", TEXT, AT(prompt), "the prompt"},
    {TAKES_TEXT, 'f', "file", "FILE", TEXT, AT(file), "read the text from a file; - is standard input"},
    {TAKES_TOKENS, 0, "tokens", "1,2,3", TEXT, AT(tokens), "give token ids instead of a text"},
    {TAKES_IMAGES, 0, "image", "FILE", LIST, AT(images), "show the model this PNG, JPEG or WebP file; repeatable"},
    {TAKES_TEXT, 0, "no-bos", NULL, FLAG, AT(no_bos), "do not add a beginning-of-text token"},
    {TAKES_STATE, 0, "load-state", "FILE", TEXT, AT(load_state), "start from this saved state, or tuned RWKV state"},
    {TAKES_STATE, 0, "save-state", "FILE", TEXT, AT(save_state), "save the final state to FILE"},

    {FOR_SERVE, 0, "host", "HOST", TEXT, AT(host), "the address to listen on (127.0.0.1)"},
    {FOR_SERVE, 0, "port", "PORT", WHOLE, AT(port), "the port to listen on (8080); 0 picks a free one", 0, 65535},
    {FOR_SERVE, 0, "api-key", "KEY", LIST, AT(api_keys), "require this key (GANDER_API_KEY); repeat it for each user"},
    {FOR_SERVE, 0, "api-key-file", "FILE", TEXT, AT(api_key_file), "read API keys from FILE, one on each line"},
    {FOR_SERVE, 0, "allow-origin", "ORIGIN", LIST, AT(origins), "accept requests from this web origin; * is any; repeatable"},
    {FOR_SERVE, 0, "allow-host", "NAME", LIST, AT(hosts), "accept this name in the Host header; * is any; repeatable"},
    {FOR_SERVE, 0, "alias", "NAME[=MODEL]", LIST, AT(aliases), "list the model, or that one of several, under NAME; repeatable"},
    {FOR_SERVE, 0, "max-models", "N", WHOLE, AT(max_models), "the most models to keep loaded (as many as fit)", 1, MANY},
    {FOR_SERVE, 0, "unload-after", "SECONDS", WHOLE, AT(unload_after), "unload a model that is idle this long; 0 is never (600 if several)", 0, MANY},
    {FOR_SERVE, 0, "pooling", "last|mean|cls", TEXT, AT(pooling), "how /v1/embeddings pools tokens (as the model's files say)"},
    {FOR_SERVE, 0, "parallel", "N", WHOLE, AT(parallel), "the most replies to generate at once (32)", 1, 4096},
    {FOR_SERVE, 0, "queue", "N", WHOLE, AT(queue), "the most requests that may wait for their turn (256)", 1, 65536},
    {FOR_SERVE, 0, "memory", "SIZE", TEXT, AT(memory), "memory for states, requests and replies (1/4 of free, up to 8G)"},
    {FOR_SERVE, 0, "cache-dir", "FOLDER", TEXT, AT(cache_dir), "keep the prefix cache in FOLDER across restarts"},
    {FOR_SERVE, 0, "cache-dir-size", "SIZE", TEXT, AT(cache_dir_size), "the most disk space that --cache-dir may take (16G)"},
    {FOR_SERVE, 0, "no-cache", NULL, FLAG, AT(no_cache), "compute every prompt from its start"},
    {FOR_SERVE, 0, "match-text", NULL, FLAG, AT(match_text), "reuse cached text even if it was tokenized differently"},
    {FOR_SERVE, 0, "state-memory", "SIZE", TEXT, AT(state_memory), "memory for uploaded states, in addition to --memory (1G)"},
    {FOR_SERVE, 0, "max-body", "SIZE", TEXT, AT(max_body), "the largest request (32M plus one recurrent state)"},
    {FOR_SERVE, 0, "timeout", "SECONDS", WHOLE, AT(timeout), "drop a client that stalls for this long (60)", 1, 86400},
    {FOR_SERVE, 0, "quiet", NULL, FLAG, AT(quiet), "log only the requests that fail"},
    {FOR_SERVE, 'n', "max-tokens", "N", WHOLE, AT(n_tokens), "the most tokens in a chat reply, unless its request says (32768)", 1, MANY},

    {FOR_TEMPLATE, 'f', "file", "FILE", TEXT, AT(file), "the variables, as a JSON object; - is standard input"},
    {FOR_TEMPLATE, 0, "ids", NULL, FLAG, AT(show_ids), "print the token ids that the model would be given"},
    {FOR_TEMPLATE | FOR_CHAT | FOR_SERVE | FOR_RUN, 0, "chat-template", "FILE", TEXT, AT(chat_template), "use this Jinja template, not the model's"},
    {FOR_CHAT | FOR_SERVE, 0, "system", "TEXT", TEXT, AT(system), "the system message"},
    {FOR_CHAT | FOR_SERVE | FOR_RUN, 0, "think", "on|off", TEXT, AT(think), "whether the model thinks before it answers"},
    {FOR_CHAT, 'n', "max-tokens", "N", WHOLE, AT(n_tokens), "the most tokens in a reply (4096 if piped); -1 for no limit", -1, MANY},

    {FOR_RUN, 'n', "max-tokens", "N", WHOLE, AT(n_tokens), "the most new tokens (256); -1 for no limit", -1, MANY},
    {TAKES_SAMPLING | FOR_SERVE, 0, "temperature", "T", REAL, AT(temperature), "how random sampling is; 0 always takes the likeliest token", 0, 1000},
    {TAKES_SAMPLING | FOR_SERVE, 0, "top-k", "K", WHOLE, AT(top_k), "sample from the K likeliest tokens; 0 is off", 0, MANY},
    {TAKES_SAMPLING | FOR_SERVE, 0, "top-p", "P", REAL, AT(top_p), "sample from the likeliest tokens up to a total of P; 1 is off", 0, 1},
    {TAKES_SAMPLING | FOR_SERVE, 0, "min-p", "P", REAL, AT(min_p), "skip tokens under P times as likely as the likeliest; 0 is off", 0, 1},
    {TAKES_SAMPLING | FOR_SERVE, 0, "repetition-penalty", "X", REAL, AT(repetition_penalty), "divide the logits of tokens already in the text by X; 1 is off", 0, 1000},
    {TAKES_SAMPLING | FOR_SERVE, 0, "presence-penalty", "X", REAL, AT(presence_penalty), "subtract X from the logit of each token already generated", -1000, 1000},
    {TAKES_SAMPLING | FOR_SERVE, 0, "frequency-penalty", "X", REAL, AT(frequency_penalty), "subtract X from a token's logit each time it is generated", -1000, 1000},
    {TAKES_SAMPLING | FOR_SERVE, 0, "penalty-decay", "X", REAL, AT(penalty_decay), "multiply the frequency counts by X at each token; 1 is off", 0, 1},
    {TAKES_SAMPLING | FOR_SERVE, 0, "dry-multiplier", "X", REAL, AT(dry_multiplier), "subtract X from a token that extends a repeated run; 0 is off", 0, 1000},
    {TAKES_SAMPLING | FOR_SERVE, 0, "dry-base", "X", REAL, AT(dry_base), "multiply that by X for each further token of the run (1.75)", 1, 1000},
    {TAKES_SAMPLING | FOR_SERVE, 0, "dry-allowed-length", "N", WHOLE, AT(dry_allowed_length), "the longest run that may repeat with no penalty (2)", 0, MANY},
    {TAKES_SAMPLING | FOR_SERVE, 0, "dry-last-n", "N", WHOLE, AT(dry_last_n), "look for runs in the last N tokens; -1 is the most (-1)", -1, MANY},
    {TAKES_SAMPLING | FOR_SERVE, 0, "dry-breaker", "TEXT", LIST, AT(dry_breakers), "end a run at TEXT, not at the usual marks; repeatable"},
    {TAKES_SAMPLING | FOR_SERVE, 0, "xtc-probability", "P", REAL, AT(xtc_probability), "how often to leave out the likeliest tokens; 0 is off", 0, 1},
    {TAKES_SAMPLING | FOR_SERVE, 0, "xtc-threshold", "P", REAL, AT(xtc_threshold), "of the tokens this likely, keep only the least likely (0.1)", 0, 1},
    {TAKES_SAMPLING, 0, "logit-bias", "ID=X", LIST, AT(biases), "add X to a token's logit; -inf bans it; repeatable"},
    {TAKES_SAMPLING, 0, "seed", "S", TEXT, AT(seed), "the seed for sampling; -1 picks a new one each time"},
    {TAKES_SAMPLING, 0, "stop", "TEXT", LIST, AT(stops), "end the reply just before this text; repeatable"},
    {TAKES_SAMPLING | FOR_SERVE | FOR_TRACE | FOR_INFO, 0, "draft", "SOURCE", TEXT, AT(draft), "auto, head, ngram, a head's file, or a smaller model"},
    {TAKES_SAMPLING | FOR_SERVE | FOR_BENCH, 0, "draft-tokens", "K", WHOLE, AT(draft_tokens), "draft K tokens at a time (the fastest number)", 1, 15},
    {TAKES_SAMPLING | FOR_SERVE, 0, "no-draft", NULL, FLAG, AT(no_draft), "turn off speculative decoding, which changes only the speed"},
    {FOR_RUN, 0, "ignore-eos", NULL, FLAG, AT(ignore_eos), "keep generating after the end-of-text token"},
    {FOR_RUN, 0, "json-schema", "FILE", TEXT, AT(json_schema), "constrain the reply to the JSON Schema in FILE"},
    {FOR_RUN, 0, "regex", "PATTERN", TEXT, AT(regex), "constrain the whole reply to match PATTERN"},
    {FOR_RUN, 0, "grammar", "FILE", TEXT, AT(grammar), "constrain the reply to the GBNF grammar in FILE"},
    {FOR_RUN, 0, "force-close", NULL, FLAG, AT(force_close), "if tokens run out, finish the JSON with made-up values"},
    {FOR_RUN, 0, "batch", "FILE", TEXT, AT(batch_file), "run each prompt, chat or request of a JSON Lines file"},
    {FOR_RUN, 'o', "output", "OUT", TEXT, AT(output), "write a batch's results to OUT, computing only those it lacks"},

    {FOR_RUN | FOR_TRACE, 0, "edit", "POINT:EDIT", LIST, AT(edits), "zero, scale=X or add=FILE at a hook point; repeatable"},
    {FOR_TRACE, 0, "hook", "PATTERN", LIST, AT(hooks), "record the matching points; * is any text; repeatable"},
    {FOR_TRACE, 0, "draft-logits", NULL, FLAG, AT(draft_logits), "also record the draft head's logits"},
    {FOR_TRACE, 'o', "output", "OUT", TEXT, AT(output), "the safetensors file to write"},

    {FOR_INSPECT, 'o', "output", "OUT", TEXT, AT(output), "the HTML file to write"},
    {FOR_INSPECT, 0, "positions", "A-B", TEXT, AT(positions), "draw these tokens, counted from 0 (the last 128)"},
    {FOR_INSPECT, 0, "layers", "0,4-7", TEXT, AT(layers), "draw only these layers"},
    {FOR_INSPECT, 0, "heads", "0,4-7", TEXT, AT(heads), "draw only these heads"},
    {FOR_INSPECT, 0, "against", "WHAT", LIST, AT(references), "compare with this model, device, type or precision; repeatable"},
    {FOR_INSPECT, 0, "tolerance", "X", REAL, AT(tolerance), "runs differ where the relative squared error passes X (1e-5)", 0, 1000},

    {FOR_CONVERT, 0, "type", "TYPE", TEXT, AT(type), TYPES},
    {FOR_CONVERT, 0, "no-draft", NULL, FLAG, AT(no_draft), "leave out the model's draft head"},
    {FOR_CONVERT, 0, "mmproj", "FILE", TEXT, AT(mmproj), "the GGUF file of the vision tower (the one beside the model)"},
    {FOR_CONVERT, 0, "no-mmproj", NULL, FLAG, AT(no_mmproj), "leave out the model's vision tower"},
    {FOR_DUMMY, 0, "type", "TYPE", TEXT, AT(type), TYPES " (f32)"},
    {FOR_DUMMY, 0, "config", "FILE", TEXT, AT(config), "take the sizes from this config.json"},
    {FOR_DUMMY, 0, "seed", "S", TEXT, AT(seed), "the seed of the random weights (0)"},
    {FOR_CONVERT | FOR_DUMMY, 'o', "output", "OUT", TEXT, AT(output), "where to write the model"},

    {FOR_INFO, 0, "hooks", NULL, FLAG, AT(list_hooks), "list the hook points: shapes, modes and aliases"},
    {FOR_INFO, 0, "plan", NULL, FLAG, AT(show_plan), "list the operations of a step"},

    {FOR_BENCH, 'p', "prompt-tokens", "N", WHOLE, AT(prompt_tokens), "how many prompt tokens to time (512)", 0, MANY},
    {FOR_BENCH, 'n', "new-tokens", "N", WHOLE, AT(n_tokens), "how many generated tokens to time (64)", 0, MANY},
    {FOR_BENCH, 0, "batch", "B", WHOLE, AT(batch), "how many sequences to run at once (1)", 1, 65536},
    {FOR_BENCH, 0, "depth", "D", WHOLE, AT(depth), "how many tokens each sequence holds before timing (0)", 0, MANY},
    {FOR_BENCH, 'r', "repeat", "R", WHOLE, AT(repeat), "run R times, and report the median (1)", 1, 1000},
    {FOR_BENCH, 0, "draft", "SOURCE", TEXT, AT(draft), "decode with drafts from here, as `run` would (none)"},
    {FOR_BENCH, 0, "acceptance", "P", REAL, AT(acceptance), "accept each drafted token with chance P, whatever it is", 0, 1},
    {FOR_BENCH, 0, "no-limits", NULL, FLAG, AT(no_limits), "do not measure the machine's peak arithmetic and bandwidth"},
    {FOR_BENCH, 0, "profile", NULL, FLAG, AT(profile), "also show each operation's time, or a GPU's counts"},
    {FOR_BENCH, 0, "random", NULL, FLAG, AT(random_weights), "use random weights; MODEL is a config.json or a preset size"},

    {FOR_PERPLEXITY, 0, "against", "MODEL", TEXT, AT(against), "also compare the predictions with this model's"},
    {FOR_PERPLEXITY, 0, "windows", "N", WHOLE, AT(windows), "score only the first N windows", 1, MANY},

    {TAKES_JSON, 0, "json", NULL, FLAG, AT(json), "print the result as JSON"},

    {TAKES_MODEL_OPTIONS, 0, "device", "NAME", TEXT, AT(device), "auto, one from `gander devices`, or several with commas"},
    {TAKES_MODEL_OPTIONS, 0, "prefill-device", "NAME", TEXT, AT(prefill_device), "compute prompts on NAME, and generate on --device"},
    {TAKES_MODEL_OPTIONS, 0, "split", "2,2,1", TEXT, AT(split), "each device's share of the layers (by free memory)"},
    {TAKES_MODEL_OPTIONS, 0, "cpu-experts", NULL, FLAG, AT(cpu_experts), "keep routed experts in host memory"},
    {TAKES_MODEL_OPTIONS | FOR_CONVERT | FOR_DUMMY, 't', "threads", "N", WHOLE, AT(threads), "how many threads to use (one for each usable core)", 1, 1024},
    {TAKES_MODEL_OPTIONS, 0, "isa", "NAME", TEXT, AT(isa), "auto, or a CPU instruction set from `gander devices`"},
    {TAKES_MODEL_OPTIONS, 0, "precision", "MODE", TEXT, AT(precision), "fast (the default), or exact for F32 arithmetic"},
    {TAKES_MODEL_OPTIONS, 0, "type", "TYPE", TEXT, AT(type), "convert while loading: " TYPES},
    {TAKES_MODEL_OPTIONS, 0, "chunk", "N", WHOLE, AT(chunk), "the most tokens in a step (512)", 1, MANY},
    {TAKES_MODEL_OPTIONS, 0, "context", "N", WHOLE, AT(context), "the most tokens in a sequence (as trained)", 1, MANY},
    {TAKES_MODEL_OPTIONS, 0, "context-shift", NULL, FLAG, AT(context_shift), "when the context is full, drop old tokens and go on"},
    {TAKES_MODEL_OPTIONS, 0, "keep", "N", WHOLE, AT(keep), "how many first tokens a context shift keeps (4)", 1, MANY},
    {TAKES_MODEL_OPTIONS, 0, "mla", "FORM", TEXT, AT(mla), "DeepSeek's attention: latent (the default), expanded or auto"},
    {TAKES_MODEL_OPTIONS, 0, "cache-type", "TYPE", TEXT, AT(cache_type), "the KV cache's type: f32, f16 or q8_0 (f16; f32 at exact)"},
    {TAKES_MODEL_OPTIONS, 0, "weights", "WHERE", TEXT, AT(weights), "`memory` copies the weights; `file` maps them (auto)"},
    {TAKES_MODEL_OPTIONS, 0, "mmproj", "FILE", TEXT, AT(mmproj), "the GGUF file of the vision tower (the one beside the model)"},
    {TAKES_MODEL_OPTIONS, 0, "image-pixels", "MIN,MAX", TEXT, AT(image_pixels), "scale each image to an area in this range (up to 1024 tokens)"},
    {TAKES_TOKENIZER, 0, "tokenizer", "FILE", TEXT, AT(tokenizer), "use this tokenizer file, or another model's tokenizer"},
    {0},
};
/* clang-format on */

const Option *next_option(const Command *command, const Option *after)
{
    const Option *o = after ? after + 1 : options;
    while (o->name && !(o->sets & command->options))
        o++;
    return o->name ? o : NULL;
}

static void print_help(const Command *command)
{
    printf("Usage: gander %s%s%s\n\n%s.\n%s\n\nOptions:\n", command->name,
           *command->operands ? " " : "", command->operands, command->summary, command->details);
    for (const Option *o = NULL; (o = next_option(command, o));) {
        char spelling[64];
        snprintf(spelling, sizeof spelling, "--%s %s", o->name, o->value ? o->value : "");
        if (o->letter)
            printf("  -%c, %-22s %s\n", o->letter, spelling, o->help);
        else
            printf("      %-22s %s\n", spelling, o->help);
    }
    printf("  -h, %-22s %s\n\nExamples:\n%s\n", "--help", "show this help", command->examples);
}

bool parse_number(const char *text, const char **end, double *out)
{
    char *rest;
    *out = strtod(text, &rest);
    if (end)
        *end = rest;
    return rest != text && (end || !*rest) && !isnan(*out);
}

int parse_seed(const Arguments *a, uint64_t *seed)
{
    if (!a->seed || strcmp(a->seed, "-1") == 0)
        return 0;
    char *end;
    errno = 0;
    *seed = strtoull(a->seed, &end, 10);
    if (!isdigit((unsigned char)*a->seed) || *end || errno)
        return usage_error(a->command, "--seed takes a whole number below 2^64, not \"%s\"",
                           a->seed);
    return 0;
}

int parse_word(const Arguments *a, const char *option, const char *value, const char *const *words,
               int *index)
{
    char list[64] = "";
    for (*index = 0; words[*index]; ++*index) {
        if (!value || strcmp(value, words[*index]) == 0)
            return 0;
        const char *separator = *index == 0 ? "" : words[*index + 1] ? ", " : " or ";
        snprintf(list + strlen(list), sizeof list - strlen(list), "%s%s", separator, words[*index]);
    }
    return usage_error(a->command, "--%s is %s, not \"%s\"", option, list, value);
}

size_t size_or(double given, size_t fallback)
{
    return isnan(given) ? fallback : (size_t)given;
}

/* Takes -x, --name and --name=value. */
static const Option *find_option(const Command *command, const char *word, const char **value)
{
    size_t length = strcspn(word, "=");
    *value = word[length] ? word + length + 1 : NULL;
    for (const Option *o = NULL; (o = next_option(command, o));)
        if (word[1] == '-' ? text_is((Text){word + 2, length - 2}, o->name)
                           : length == 2 && word[1] == o->letter)
            return o;
    return NULL;
}

static const char *set_within_range(Arguments *arguments, const Option *o, double value,
                                    Range *range)
{
    if (value >= o->least && value <= o->most && (o->kind != WHOLE || value == floor(value))) {
        *(double *)((char *)arguments + o->field) = value;
        return NULL;
    }
    snprintf(range->text, sizeof range->text, "a %snumber from %.0f to %.0f",
             o->kind == WHOLE ? "whole " : "", o->least, o->most);
    return range->text;
}

const char *set_number(const Command *command, Arguments *arguments, const char *name, double value,
                       Range *range)
{
    for (const Option *o = NULL; (o = next_option(command, o));)
        if (strcmp(o->name, name) == 0)
            return set_within_range(arguments, o, value, range);
    return "nothing";
}

static int set_option(Arguments *arguments, const Option *o, const char *value, int argc)
{
    void *field = (char *)arguments + o->field;
    if (o->kind == FLAG) {
        *(bool *)field = true;
    } else if (o->kind == TEXT) {
        *(const char **)field = value;
    } else if (o->kind == LIST) {
        TextList *list = field;
        if (!list->items &&
            !(list->items = arena_alloc(arguments->arena, (size_t)argc, sizeof *list->items)))
            return out_of_memory();
        list->items[list->count++] = value;
    } else {
        double number;
        Range range;
        if (set_within_range(arguments, o, parse_number(value, NULL, &number) ? number : NAN,
                             &range))
            return usage_error(arguments->command, "--%s takes %s, not \"%s\"", o->name, range.text,
                               value);
    }
    return 0;
}

static int parse(const Command *command, int argc, char **argv, Arguments *arguments, bool *help)
{
    for (int i = 0; i < argc; i++) {
        const char *word = argv[i], *value;
        *help = strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0;
        if (*help)
            return 0;
        if (word[0] != '-' || !word[1]) {
            if (!*command->operands || (arguments->model && !strstr(command->operands, "...")))
                return usage_error(command->name, "unexpected argument \"%s\"", word);
            arguments->model = arguments->model ? arguments->model : word;
            CHECK(set_option(arguments, &(Option){.kind = LIST, .field = AT(models)}, word, argc));
            continue;
        }
        const Option *o = find_option(command, word, &value);
        if (!o)
            return usage_error(command->name, "%s has no option %s", command->name, word);
        if (o->kind != FLAG && !value && i + 1 < argc)
            value = argv[++i];
        if ((o->kind == FLAG) != !value)
            return usage_error(command->name, "--%s takes %s value", o->name, value ? "no" : "a");
        CHECK(set_option(arguments, o, value, argc));
    }
    if (strstr(command->operands, "MODEL") && !arguments->model)
        return usage_error(command->name, "%s needs a MODEL", command->name);
    return 0;
}

int run_command_line(const Command *command, int argc, char **argv)
{
    Arena arena = {0};
    Arguments arguments = {&arena, command->name};
    for (const Option *o = options; o->name; o++)
        if (o->kind == WHOLE || o->kind == REAL)
            *(double *)((char *)&arguments + o->field) = NAN;
    const char *unused;
    arguments.can_draft = find_option(command, "--draft", &unused);
    bool help = false;
    int status = parse(command, argc, argv, &arguments, &help);
    if (help)
        print_help(command);
    else if (!status && !(status = check_outputs(&arguments)))
        status = command->run(&arguments);
    arena_free(&arena);
    return status;
}
