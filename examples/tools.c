/* A streamed conversation in which the model calls a tool:  tools MODEL "Is it warm in Oslo?" */
#include <gander/gander.h>

#include <stdio.h>
#include <string.h>

static const char tools[] =
    "[{\"type\": \"function\", \"function\": {\"name\": \"weather\", "
    "\"parameters\": {\"properties\": {\"city\": {\"enum\": [\"Oslo\", \"Rome\"]}}, "
    "\"required\": [\"city\"], \"additionalProperties\": false}}}]";

static bool show(void *out, const gander_chat_piece *piece)
{
    fwrite(piece->answer, 1, piece->answer_length, out);
    return fflush(out) == 0;
}

static gander_status converse(gander_chat *chat, const char *question, gander_error *err)
{
    gander_generate_options brief = {sizeof brief, .max_tokens = 200};
    gander_reply_options call = {sizeof call, GANDER_THINKING_OFF, &brief,
                                 .tool_choice = "weather"};
    gander_reply_options answer = {sizeof answer, GANDER_THINKING_OFF, &brief,
                                   .tool_choice = "none"};
    const gander_message *reply;
    gander_status status = gander_chat_say(chat, question, strlen(question), &call, err);
    while (!status && !(status = gander_chat_finish(chat, show, stdout, &reply, err)) &&
           reply->n_calls) {
        for (size_t i = 0; !status && i < reply->n_calls; i++) {
            const char *result = strstr(reply->calls[i].arguments, "Oslo") ? "4 C" : "19 C";
            printf("[%s %s: %s]\n", reply->calls[i].name, reply->calls[i].arguments, result);
            status = gander_chat_give_result(chat, result, strlen(result), &answer, err);
        }
    }
    return status;
}

int main(int argc, char **argv)
{
    gander_model_options load = {sizeof load, .tokenizer_need = GANDER_TOKENIZER_REQUIRED};
    gander_chat_options options = {sizeof options, .tools = tools};
    gander_model *model = NULL;
    gander_runner *runner = NULL;
    gander_chat *chat = NULL;
    gander_error err = {.message = "usage: tools MODEL QUESTION"};
    bool failed = argc != 3 || gander_model_load(argv[1], &load, &model, &err) ||
                  gander_runner_create(model, &runner, &err) ||
                  gander_chat_create(runner, NULL, &options, &chat, &err) ||
                  converse(chat, argv[2], &err);
    fprintf(failed ? stderr : stdout, "%s\n", failed ? err.message : "");
    gander_chat_free(chat);
    gander_runner_free(runner);
    gander_model_free(model);
    return failed;
}
