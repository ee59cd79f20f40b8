#include "cli.h"

#include <string.h>

gander_status template_for_model(const Arguments *a, const gander_model *model,
                                 gander_template **out, gander_error *err)
{
    *out = NULL;
    if (gander_model_describe(model)->has_encoder)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "an encoder-decoder cannot chat; give it the task as a plain prompt");
    gander_template_options options = {sizeof options, gander_model_tokenizer(model, NULL),
                                       a->chat_template};
    gander_status status = gander_template_create(&options, out, err);
    bool is_rwkv = strncmp(gander_model_describe(model)->architecture, "rwkv", 4) == 0;
    if (status != GANDER_ERROR_NOT_FOUND || options.file || !is_rwkv)
        return status;
    options.text = GANDER_TEMPLATE_RWKV; /* Even where its vocabulary is not World's. */
    return gander_template_create(&options, out, err);
}

int think_option(const Arguments *a, gander_thinking *out)
{
    int is_off;
    CHECK(parse_word(a, "think", a->think, (const char *[]){"on", "off", NULL}, &is_off));
    *out = !a->think ? *out : is_off ? GANDER_THINKING_OFF : GANDER_THINKING_ON;
    return 0;
}

static bool names_a_template(const char *name)
{
    static const char *const endings[] = {".jinja", ".jinja2", ".j2", "chat_template.json"};
    for (size_t i = 0; i < COUNT_OF(endings); i++) {
        size_t length = strlen(endings[i]);
        if (strlen(name) >= length && caseless_equals(name + strlen(name) - length, endings[i]))
            return true;
    }
    return strcmp(name, GANDER_TEMPLATE_RWKV) == 0;
}

static gander_status print_text_of(const gander_template *chat_template,
                                   const gander_variables *variables, gander_error *err)
{
    char *text;
    size_t length;
    gander_status status = gander_template_render(chat_template, variables, &text, &length, err);
    if (status == GANDER_OK)
        print_text(stdout, text, length);
    gander_free(text);
    return status;
}

static gander_status print_ids_of(const gander_template *chat_template,
                                  const gander_variables *variables, gander_error *err)
{
    gander_prompt *prompt;
    gander_status status = gander_template_encode(chat_template, variables, &prompt, err);
    if (status == GANDER_OK)
        print_json_ids(prompt->tokens, prompt->n_tokens);
    gander_free(prompt);
    return status;
}

static int render(const Arguments *a)
{
    if (!a->file)
        return usage_error(a->command, "give the variables with -f VARIABLES.json");
    Prompt json;
    CHECK(read_file(a, a->file, &json));
    gander_variables variables = {sizeof variables, json.text, json.length, input_name(a->file)};
    gander_template_options options = {.size = sizeof options, .file = a->chat_template};
    const char *tokenizer_name = a->tokenizer;
    if (names_a_template(a->model))
        options.file = options.file ? options.file : a->model;
    else
        tokenizer_name = tokenizer_name ? tokenizer_name : a->model;
    if (a->show_ids && !tokenizer_name)
        return usage_error(a->command, "--ids needs a model, or --tokenizer FILE");
    gander_tokenizer *tokenizer = NULL;
    gander_progress progress = progress_bar();
    gander_error err;
    if (tokenizer_name)
        CHECK_CALL(gander_tokenizer_load, tokenizer_name, &progress, &tokenizer);
    options.tokenizer = tokenizer;
    gander_template *chat_template;
    bool failed = gander_template_create(&options, &chat_template, &err) ||
                  (a->show_ids ? print_ids_of : print_text_of)(chat_template, &variables, &err);
    gander_template_free(chat_template);
    gander_tokenizer_free(tokenizer);
    return failed ? report(&err) : 0;
}

const Command template_command = {
    "template",
    "MODEL -f VARIABLES.json [OPTIONS]",
    "Print what a chat template renders",
    "MODEL may be a .jinja file. The variables are a JSON object, such as\n"
    "{\"messages\": [{\"role\": \"user\", \"content\": \"Hi\"}], \"add_generation_prompt\": true}",
    "  gander template HuggingFaceTB/SmolLM2-135M-Instruct -f talk.json\n"
    "  gander template mine.jinja -f talk.json\n"
    "  gander template model.gguf -f talk.json --ids",
    FOR_TEMPLATE | TAKES_TOKENIZER,
    render,
};
