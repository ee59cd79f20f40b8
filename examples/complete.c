/* Continues a prompt, and streams the text:  complete MODEL "Geese fly south because" */
#include <gander/gander.h>

#include <stdio.h>
#include <string.h>

int main(int argc, char **argv)
{
    if (argc != 3) {
        fputs("usage: complete MODEL PROMPT\n", stderr);
        return 2;
    }
    gander_model_options load = {.size = sizeof load, .tokenizer_need = GANDER_TOKENIZER_REQUIRED};
    gander_generate_options reply = {.size = sizeof reply, .max_tokens = 64};
    gander_model *model = NULL;
    gander_runner *runner = NULL;
    gander_state *state = NULL;
    gander_generator *generator = NULL;
    int32_t *tokens = NULL;
    size_t n_tokens = 0;
    gander_error err;

    bool failed = gander_model_load(argv[1], &load, &model, &err) ||
                  gander_runner_create(model, &runner, &err) ||
                  gander_state_create(model, &state, &err) ||
                  gander_encode(gander_model_tokenizer(model, NULL), argv[2], strlen(argv[2]), 0,
                                &tokens, &n_tokens, &err);
    gander_input prompt = {sizeof prompt, state, tokens, n_tokens};
    failed = failed || gander_step(runner, &prompt, 1, &err) ||
             gander_generator_create(runner, state, &reply, &generator, &err);

    const gander_piece *piece = NULL;
    while (!failed && !(piece && piece->finish)) {
        failed = gander_generate(generator, &piece, &err);
        fputs(failed ? "" : piece->text, stdout);
        fflush(stdout);
    }
    fprintf(failed ? stderr : stdout, "%s\n", failed ? err.message : "");

    gander_generator_free(generator);
    gander_free(tokens);
    gander_state_free(state);
    gander_runner_free(runner);
    gander_model_free(model);
    return failed;
}
