/* The rows that are requests from one of OpenAI's batch files. The server's own routes answer them,
 * with no socket, so a body means here just what it means to `gander serve`. */
#include "batch.h"

#include <inttypes.h>

enum { MOST_CHOICES = 128 }; /* That a request may ask for. */

int check_request_options(const Arguments *a, const Lines *lines)
{
    const char *option = a->load_state      ? "load-state"
                         : a->edits.count   ? "edit"
                         : a->json_schema   ? "json-schema"
                         : a->stops.count   ? "stop"
                         : a->biases.count  ? "logit-bias"
                         : a->ignore_eos    ? "ignore-eos"
                         : a->force_close   ? "force-close"
                         : a->no_bos        ? "no-bos"
                         : a->n_tokens == 0 ? "max-tokens 0"
                                            : NULL;
    if (option)
        return line_failure(lines, "--%s does not apply to a line with a \"body\"; leave it out",
                            option);
    return 0;
}

static gander_status lend_model(const void *user, const char *location, bool describe_only,
                                OpenedModel *out, gander_error *err)
{
    (void)location, (void)describe_only, (void)err;
    *out = ((const Requests *)user)->model;
    return GANDER_OK;
}

int requests_open(const Arguments *a, gander_model *model, const Chats *chats, Requests *requests)
{
    requests->source = (ModelSource){a->model, a->model};
    requests->model = (OpenedModel){model, chats->chat_template, chats->why_not.message, true};
    ServerOptions options = {
        .models = &requests->source,
        .n_models = 1,
        .open_model = lend_model,
        .user = requests,
        .shifts_context = a->context_shift,
        .most_loaded = 1,
        .timeout = 60,
        .sampling = given_sampling(a),
        .thinking = chats->thinking,
        .max_tokens = a->n_tokens < 0 ? INT32_MAX : size_or(a->n_tokens, CHAT_TOKENS),
        .scheduler = {sizeof options.scheduler, .max_running = MOST_RUNNING,
                      .max_waiting = (size_t)MOST_RUNNING * MOST_CHOICES,
                      .cached_sequences = MOST_RUNNING},
    };
    CHECK_CALL(server_create, &options, &requests->server);
    return 0;
}

int response_print(uint64_t key, int status, Text body)
{
    TextBuffer json = {0};
    json_printf(&json, ", 'response': {'status_code': %d, 'request_id': ", status);
    text_buffer_printf(&json, "\"req_%016" PRIx64 "\", \"body\": ", key);
    text_buffer_append(&json, text_take_line(&body));
    json_printf(&json, "}, 'error': null");
    return print_buffer(&json);
}

int response_failure(const Lines *lines, Text body)
{
    json_object *response = NULL;
    gander_error err;
    json_parse_body(body, &response, &err);
    const char *message = json_member_string(json_member(response, "error"), "message");
    int status = line_failure(lines, "%s", message ? message : "out of memory");
    json_object_put(response);
    return status;
}
