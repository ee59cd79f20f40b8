/* What the commands share. They reach the engine through its public headers alone. */
#ifndef CLI_CLI_H
#define CLI_CLI_H

#include "base/buffer.h"
#include "base/file.h"
#include "base/machine.h"
#include "base/program.h"
#include "base/utf8.h"
#include "gander/gander.h"

#include <stdio.h>

/* A command returns its exit status: one of these, 0, or 128 plus the signal that stopped it. */
enum { EXIT_FAILED = 1, EXIT_USAGE = 2 };
enum { LONGEST_INPUT = 256 << 20, LONGEST_LINE = 64 << 20 }; /* A stream may never end. */

/* Returns from the caller if `call` gives an exit status other than 0. */
#define CHECK(call)            \
    do {                       \
        int checked_ = (call); \
        if (checked_)          \
            return checked_;   \
    } while (0)

/* Calls a function of the library, with a gander_error as its last argument. If it fails, this
 * reports the error and returns from the caller. */
#define CHECK_CALL(function, ...)                      \
    do {                                               \
        gander_error err_;                             \
        if (function(__VA_ARGS__, &err_) != GANDER_OK) \
            return report(&err_);                      \
    } while (0)

typedef struct TextList {
    const char **items;
    size_t count;
} TextList;

/* The command line. A number that was not given is NAN. */
typedef struct Arguments {
    Arena *arena; /* For whatever lasts until the command ends. */
    const char *command, *model;
    TextList models; /* All of the operands, of which `model` is the first. */
    const char *prompt, *file, *tokens, *output;
    const char *device, *isa, *precision, *type, *tokenizer;
    const char *mla, *cache_type, *weights, *pooling;
    const char *prefill_device, *split, *mmproj, *image_pixels;
    TextList images;
    bool cpu_experts, random_weights;
    const char *against, *json_schema, *regex, *grammar;
    const char *load_state, *save_state, *batch_file;
    double windows;
    bool context_shift;
    double threads, chunk, context, keep;
    double n_tokens, temperature, top_k, top_p, min_p;
    double repetition_penalty, presence_penalty, frequency_penalty, penalty_decay;
    double dry_multiplier, dry_base, dry_allowed_length, dry_last_n, xtc_probability, xtc_threshold;
    TextList dry_breakers;
    double prompt_tokens, batch, depth, repeat;
    const char *seed, *config;
    const char *chat_template, *system, *think;
    bool show_ids;
    const char *draft;
    double draft_tokens, acceptance;
    bool no_draft, no_mmproj, draft_logits;
    bool can_draft; /* The command has --draft. Others need not load a draft head. */
    TextList hooks, edits, stops, biases;
    bool json, no_bos, ignore_eos, force_close, list_hooks, show_plan, no_limits, profile;
    const char *host, *api_key_file, *memory, *cache_dir, *cache_dir_size, *state_memory, *max_body;
    double port, parallel, queue, timeout, max_models, unload_after;
    TextList api_keys, origins, hosts, aliases;
    bool no_cache, match_text, quiet;
    const char *layers, *heads, *positions;
    TextList references;
    double tolerance;
} Arguments;

/* Sets of options. */
enum {
    TAKES_TEXT = 1 << 0,
    TAKES_TOKENS = 1 << 1,
    TAKES_MODEL_OPTIONS = 1 << 2,
    TAKES_TOKENIZER = 1 << 3,
    TAKES_JSON = 1 << 4,
    FOR_RUN = 1 << 5,
    FOR_TRACE = 1 << 6,
    FOR_INFO = 1 << 7,
    FOR_BENCH = 1 << 8,
    TAKES_SAMPLING = 1 << 9,
    FOR_CHAT = 1 << 10,
    FOR_TEMPLATE = 1 << 11,
    TAKES_STATE = 1 << 12,
    FOR_PERPLEXITY = 1 << 13,
    FOR_CONVERT = 1 << 14,
    FOR_DUMMY = 1 << 15,
    FOR_SERVE = 1 << 16,
    FOR_INSPECT = 1 << 17,
    TAKES_IMAGES = 1 << 18,
};

typedef struct Command {
    const char *name, *operands, *summary; /* With operands, the first is MODEL or ARCH. */
    const char *details, *examples;
    unsigned options;
    int (*run)(const Arguments *arguments);
} Command;

extern const Command run_command, trace_command, tokenize_command, info_command, pull_command,
    devices_command, bench_command, chat_command, template_command, convert_command, dummy_command,
    perplexity_command, serve_command, inspect_command, list_command, rm_command;

/* options.c */
int run_command_line(const Command *command, int argc, char **argv);
bool parse_number(const char *text, const char **end, double *out);
/* Leaves *seed alone if --seed is absent or -1. */
int parse_seed(const Arguments *arguments, uint64_t *seed);
size_t size_or(double given, size_t fallback);

/* Gives the index of an option's value among `words`, which end with NULL. It is 0 for no value. */
int parse_word(const Arguments *arguments, const char *option, const char *value,
               const char *const *words, int *index);

typedef struct Range {
    char text[64];
} Range;

/* Sets the command's numeric option of that name, and returns NULL. If the value is out of range,
 * it returns a description of the range, which it writes in `range`. */
const char *set_number(const Command *command, Arguments *arguments, const char *name, double value,
                       Range *range);

typedef enum Kind { FLAG, TEXT, LIST, WHOLE, REAL } Kind;

typedef struct Option {
    unsigned sets;
    char letter;
    const char *name, *value;
    Kind kind;
    size_t field;
    const char *help;
    double least, most;
} Option;

extern const Command *const commands[]; /* Ends with NULL. */
extern const Command manual_command, shell_completion_command;

/* The command's option that follows `after`, its first after NULL, and NULL after its last. */
const Option *next_option(const Command *command, const Option *after);

/* outputs.c. The outputs are -o and --save-state. Each check fails if a file would be lost. */
int check_outputs(const Arguments *arguments); /* Against each other and the input files. */
int check_input_spared(const Arguments *arguments, const char *input, const char *option);
int check_spares_inputs(const Arguments *arguments, const char *output); /* For any other output. */

/* selection.c: reads the value of `option`. Without `text` the list is empty, which means all. */
int parse_indices(const Arguments *arguments, const char *option, const char *text,
                  gander_indices *out);

/* Reads PATTERN[:layers=…][:heads=…][:positions=…], and leaves *rest at what follows. */
int selection_parse(const Arguments *arguments, const char *text, gander_selection *out,
                    const char **rest);
bool skip_prefix(const char **text, const char *prefix);

/* terminal.c */
void catch_signals(void);
bool forget_ctrl_c(void); /* Returns false if another signal asks the program to end. */
bool interrupted(void);
void end_if_interrupted(void);      /* Raises the signal that was caught, if any. */
gander_progress progress_bar(void); /* Draws on standard error, and cancels on Ctrl-C. */
void erase_progress(void);
void set_dim(FILE *out, bool dim);
void notice(const char *format, ...) PRINTF_LIKE(1); /* The program's own note in a chat. */
void warning(const char *format, ...) PRINTF_LIKE(1);
int report(const gander_error *err); /* Each of these prints one line and gives the exit status. */
int failure(const char *format, ...) PRINTF_LIKE(1);
int usage_error(const char *command, const char *format, ...) PRINTF_LIKE(2);
int out_of_memory(void);
int flush_output(void);
int print_buffer(TextBuffer *text); /* It frees the buffer. */
void print_json_ids(const int32_t *ids, size_t count);

/* template.c: what --chat-template and --think ask for. */
gander_status template_for_model(const Arguments *arguments, const gander_model *model,
                                 gander_template **out, gander_error *err);
int think_option(const Arguments *arguments, gander_thinking *out);

/* prompt.c */
int check_prompt_text(Text text, const char *name); /* Warns or fails unless it is UTF-8. */

/* Its text and tokens are in the arguments' arena. */
typedef struct Prompt {
    char *text; /* It ends in NUL. NULL if ids were given. */
    size_t length;
    int32_t *tokens;
    size_t n_tokens;
} Prompt;

int read_file(const Arguments *arguments, const char *path, Prompt *out); /* "-" is stdin. */
int prompt_read(const Arguments *arguments, Prompt *prompt);       /* It drops a byte order mark. */
int prompt_read_bytes(const Arguments *arguments, Prompt *prompt); /* It keeps every byte. */
const char *input_name(const char *path);                          /* For messages. */

/* The prompt is to follow `state`, which may be NULL. It gets no BOS if that holds tokens. */
gander_status prompt_encode(const Arguments *arguments, const gander_tokenizer *tokenizer,
                            const gander_state *state, Prompt *prompt, gander_error *err);

/* Compiles --json-schema, --regex or --grammar, and leaves its source in `file`. Without any of
 * them, *out is NULL. */
int read_schema(const Arguments *arguments, Prompt *file, gander_grammar **out);

/* sequence.c */
typedef struct Sequence {
    Prompt prompt;
    gander_model *model;
    gander_runner *runner;
    gander_state *state;
    struct Edit *edits;
    size_t n_edits;
    gander_image *images[GANDER_MAX_IMAGES];
    size_t image_starts[GANDER_MAX_IMAGES]; /* Among the prompt's tokens. */
    size_t n_images;
    const gander_model *tower; /* These two are NULL unless the tower has hooks. */
    gander_runner *tower_runner;
} Sequence;

int model_options(const Arguments *arguments, gander_model_options *options);
void print_placement(const gander_model *model);
void print_load_notes(const gander_model *model); /* That, and any doubt about the tokenizer. */

/* Fails, before any long work, if --load-state cannot be read or --save-state cannot be written. */
int check_state_paths(const Arguments *arguments);
int save_state(const Arguments *arguments, const gander_state *state); /* If it is asked for. */

/* Gives a zeroed sequence its model, runner and empty state. */
int sequence_create(const char *model, const gander_model_options *options, Sequence *sequence);

/* The same for the command's own model. It also applies --image, --edit and --load-state. */
int sequence_load(const Arguments *arguments, const gander_model_options *options,
                  Sequence *sequence);

/* Reads the prompt, loads the model and makes a state, empty or from --load-state. The prompt has
 * no tokens only if that state has logits. `need` is what the command wants of a tokenizer when it
 * is given no text. Even after a failure, the caller calls sequence_close(). */
int refuse_encoder(const Arguments *arguments, const gander_model *model);

/* Whether a prompt would go to the decoder of a state that has its encoder's input already. */
bool follows_source(const Sequence *sequence, size_t n_tokens);
#define FOLLOWS_SOURCE                                                                        \
    "an encoder-decoder reads its prompt whole, and the loaded state has one; leave out the " \
    "prompt to go on with its reply, or else the state"

int sequence_open(const Arguments *arguments, gander_tokenizer_need need, Sequence *sequence);

void sequence_close(Sequence *sequence);
int check_token_ids(const Sequence *sequence);
int check_same_vocabulary(const char *name, const Sequence *own, const char *reference_name,
                          const gander_model *reference);

/* images.c */
int check_image_paths(const Arguments *arguments); /* Before any long work. */

/* "-" is standard input. The caller frees *out with gander_image_free(). */
int image_read(const gander_model *model, const char *path, gander_image **out);
int images_read(const Arguments *arguments, Sequence *sequence);

/* Gives each image its tokens in the prompt: at the next image token, or else before the text. */
int images_expand(const Arguments *arguments, Sequence *sequence);
size_t image_end(const Sequence *sequence, size_t index); /* Just after its last token. */

/* Some of the prompt's tokens and the images among them, for the sequence's state. */
gander_input prompt_input(const Sequence *sequence, size_t first, size_t n_tokens);

bool names_tower(const char *pattern);
int tower_open(Sequence *sequence, const char *pattern); /* `pattern` is what asks for it. */

/* Runs an image through the open tower, whose hooks a step would not call. */
int image_encode(Sequence *sequence, size_t index);

typedef struct Vector {
    float *values;
    size_t count;
} Vector;

/* edits.c. Each --edit makes a value into value * scale + vector * times. */
typedef struct Edit {
    const char *text;
    gander_selection selection;
    float scale, times;
    Vector vector;
    const gander_model *model;
} Edit;

/* Reads them before any long work. */
int edits_read(const Arguments *arguments, Sequence *sequence);
int edits_attach(Sequence *sequence);

/* generation.c: the sampling options, and showing what a model says. */
typedef struct ParsedSampling {
    uint64_t seed;
    gander_logit_bias *biases;
} ParsedSampling;

int parse_sampling(const Arguments *arguments, ParsedSampling *parsed);
gander_sampling given_sampling(const Arguments *arguments); /* Before gander_sampling_resolve(). */
gander_sampling choose_sampling(const Arguments *arguments, const ParsedSampling *parsed,
                                const gander_model *model);
void print_text(FILE *out, const char *text, size_t length);
const char *finish_name(gander_finish finish);

typedef struct Softmax {
    size_t likeliest;
    double log_total; /* A logit less this is a log-probability. */
} Softmax;

Softmax softmax_of(const float *logits, size_t n);

/* A reply that is gathered whole, to be printed as JSON. A zeroed one is empty. */
typedef struct JsonReply {
    IdList tokens;
    TextBuffer text, logprobs; /* The second holds JSON numbers. */
    gander_finish finish;
} JsonReply;

enum { RUN_TOKENS = 256 }; /* The default of `run --max-tokens`. */

/* What the command line asks for. The result points to `sampling`. */
gander_generate_options generate_options(const Arguments *arguments,
                                         const gander_sampling *sampling, size_t usual_tokens);

bool json_reply_add(JsonReply *reply, const gander_piece *piece); /* False without memory. */

/* Prints the members of `run --json`'s object, without its braces. */
int json_reply_print(const JsonReply *reply, size_t prompt_tokens);
void json_reply_free(JsonReply *reply);

/* commands/batch/ */
bool is_batch(const Arguments *arguments);
int run_batch(const Arguments *arguments);

#endif
