/* /v1/models and /health. */
#include "http/routes.h"

#include <time.h>

/* Clients look for the context under several names. A model without a limit has null. */
static void write_context(const Exchange *x, const char *key, TextBuffer *out)
{
    if (x->server->info->context)
        json_printf(out, ",%s:%zu", key, x->server->info->context);
    else
        json_printf(out, ",%s:null", key);
}

static void write_model(const Exchange *x, TextBuffer *out)
{
    const Server *server = x->server;
    const char *name = server->options.model_name;
    if (x->api == API_ANTHROPIC) {
        char date[32];
        struct tm parts;
        strftime(date, sizeof date, "%FT%TZ", gmtime_r(&(time_t){(time_t)server->started}, &parts));
        json_printf(out, "{'id':%s,'type':'model','display_name':%s,'created_at':%s,", name, name,
                    date);
        json_printf(out, "'lifecycle':'active'");
        write_context(x, "max_input_tokens", out);
    } else {
        json_printf(out, "{'id':%s,'object':'model','created':%zu,'owned_by':'gander'", name,
                    server->started);
        write_context(x, "max_model_len", out);
        write_context(x, "context_length", out);
    }
    json_printf(out, ",'gander':{'architecture':%s,'type':%s,'parameters':%zu,'chat':%i}}",
                server->info->architecture, server->info->type, (size_t)server->info->parameters,
                server->options.chat_template != NULL);
}

void serve_models(Exchange *x)
{
    const char *name = x->server->options.model_name;
    TextBuffer out = {0};
    if (x->api == API_ANTHROPIC)
        json_printf(&out, "{'has_more':false,'first_id':%s,'last_id':%s,'data':[", name, name);
    else
        json_printf(&out, "{'object':'list','data':[");
    write_model(x, &out);
    json_printf(&out, "]}");
    exchange_answer(x, &out);
}

void serve_model(Exchange *x)
{
    TextBuffer out = {0};
    write_model(x, &out);
    exchange_answer(x, &out);
}

void serve_health(Exchange *x)
{
    bool is_draining = x->server->is_draining;
    gander_error err;
    const gander_model *model = x->server->options.model;
    const char *fault = gander_model_check_devices(model, &err) ? "device lost"
                        : gander_model_check_files(model, &err) ? "model changed"
                                                                : NULL;
    TextBuffer out = {0};
    if (fault)
        json_printf(&out, "{'status':%s,'error':%s}", fault, err.message);
    else
        json_printf(&out, "{'status':%s}", is_draining ? "draining" : "ok");
    exchange_send(x, is_draining || fault ? 503 : 200, JSON_TYPE, &out);
}
