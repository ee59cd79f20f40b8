/* /v1/models and /health. */
#include "http/routes.h"

#include <event2/http.h>
#include <stdlib.h>
#include <time.h>

/* Clients look for the context under several names. A model without a limit has null. */
static void write_context(const Listing *listing, const char *key, TextBuffer *out)
{
    if (listing->context)
        json_printf(out, ",%s:%zu", key, listing->context);
    else
        json_printf(out, ",%s:null", key);
}

static void write_model(const Exchange *x, const Model *model, const char *name, TextBuffer *out)
{
    Server *server = x->server;
    mutex_lock(&server->models.lock);
    Listing listing = model->listing;
    bool is_loaded = model->phase == MODEL_READY;
    mutex_unlock(&server->models.lock);
    json_separate(out);
    if (x->api == API_ANTHROPIC) {
        char date[32];
        struct tm parts;
        strftime(date, sizeof date, "%FT%TZ", gmtime_r(&(time_t){(time_t)server->started}, &parts));
        json_printf(out, "{'id':%s,'type':'model','display_name':%s,'created_at':%s,", name, name,
                    date);
        json_printf(out, "'lifecycle':'active'");
        write_context(&listing, "max_input_tokens", out);
    } else {
        json_printf(out, "{'id':%s,'object':'model','created':%zu,'owned_by':'gander'", name,
                    server->started);
        write_context(&listing, "max_model_len", out);
        write_context(&listing, "context_length", out);
    }
    /* As llama-server has it. */
    json_printf(out, ",'architecture':{'input_modalities':['text'");
    if (listing.takes_images)
        json_printf(out, ",'image'");
    json_printf(out, "],'output_modalities':['text']}");
    json_printf(out,
                ",'gander':{'architecture':%s,'type':%s,'parameters':%zu,'chat':%i,'pooling':%s,'"
                "loaded':%i}}",
                listing.is_known ? listing.architecture : NULL,
                listing.is_known ? listing.type : NULL, (size_t)listing.parameters, listing.chats,
                listing.pooling, is_loaded);
}

void serve_models(Exchange *x)
{
    const Models *models = &x->server->models;
    Names last = source_names(models->items[models->count - 1].source);
    TextBuffer out = {0};
    if (x->api == API_ANTHROPIC)
        json_printf(&out, "{'has_more':false,'first_id':%s,'last_id':%s,'data':[",
                    models->items->name, last.items[last.count - 1]);
    else
        json_printf(&out, "{'object':'list','data':[");
    for (const Model *m = models->items; m < models->items + models->count; m++)
        for (size_t i = 0; i < source_names(m->source).count; i++)
            write_model(x, m, source_names(m->source).items[i], &out);
    json_printf(&out, "]}");
    exchange_send(x, HTTP_OK, JSON_TYPE, &out);
}

void serve_model(Exchange *x)
{
    size_t length = 0;
    char *name = evhttp_uridecode(x->name, false, &length);
    const Model *model = models_find(&x->server->models, (Text){name, length}, &x->problem);
    TextBuffer out = {0};
    if (model)
        write_model(x, model, model->name, &out);
    free(name);
    exchange_answer(x, &out);
}

/* Among several models, one's fault is not the server's. */
void serve_health(Exchange *x)
{
    Models *models = &x->server->models;
    bool is_draining = atomic_load(&x->server->is_draining);
    gander_error err;
    mutex_lock(&models->lock);
    const char *fault = models->count == 1 && models->items->phase == MODEL_READY
                            ? model_fault(models->items, &err)
                            : NULL;
    mutex_unlock(&models->lock);
    TextBuffer out = {0};
    if (fault)
        json_printf(&out, "{'status':%s,'error':%s}", fault, err.message);
    else
        json_printf(&out, "{'status':%s}", is_draining ? "draining" : "ok");
    exchange_send(x, is_draining || fault ? 503 : 200, JSON_TYPE, &out);
}
