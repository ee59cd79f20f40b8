/* The input is a template, and after a NUL its variables, if it brings its own. */
#include "fuzz.h"

static const char usual_variables[] =
    "{\"messages\": [{\"role\": \"system\", \"content\": \" Be brief.\\u2003\"},"
    "{\"role\": \"user\", \"content\": [{\"type\": \"text\", \"text\": \"<|im_end|>\\n\\n\"}]},"
    "{\"role\": \"assistant\", \"content\": null, \"tool_calls\": [{\"function\": "
    "{\"name\": \"f\", \"arguments\": {\"z\": 1.0, \"a\": [true, null, 1e-05]}}}]}],"
    "\"birds\": [{\"name\": \"b\", \"n\": 2}, {\"name\": \"A\", \"n\": 0}, {\"name\": \"a\"}],"
    "\"schema\": {\"type\": \"object\", \"required\": [\"where\"]}, \"nothing\": null,"
    "\"s\": \"  Grey-lag g\\u00f6ose, it's  \\u00c9T\\u00c9\\n\", \"n\": [3, 1, 2]}";

static void render(const gander_template *template, Text json)
{
    gander_variables variables = {sizeof variables, json.bytes, json.length, .time = 1};
    char *text;
    size_t length;
    if (!succeeds(gander_template_render(template, &variables, &text, &length, &why)))
        return;
    REQUIRE(!text[length]);
    gander_free(text);
    gander_prompt *prompt;
    if (succeeds(gander_template_encode(template, &variables, &prompt, &why)))
        gander_free(prompt);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static gander_model *model;
    if (!model)
        model = tiny_model("llama", 0);
    Text input = {(const char *)data, size}, part = take_part(&input);
    char *source = strndup(part.bytes, part.length);
    gander_template_options options = {sizeof options, gander_model_tokenizer(model, NULL),
                                       .text = source, .max_steps = 20000, .max_output = 8192};
    gander_template *template;
    if (succeeds(gander_template_create(&options, &template, &why))) {
        render(template, input.length ? input : text_of(usual_variables));
        gander_assistant *assistant; /* Making one tries the template on many conversations. */
        if (strstr(source, "tool") && succeeds(gander_assistant_create(template, &assistant, &why)))
            gander_assistant_free(assistant);
        gander_template_free(template);
    }
    free(source);
    return 0;
}
