#include "log.h"
#include "service.h"

#include "base/program.h"

#include <stdio.h>
#include <stdlib.h>

static Listing listing_of(const OpenedModel *opened)
{
    const gander_model_info *info = gander_model_describe(opened->model);
    Listing listing = {true,
                       opened->chat_template != NULL,
                       info->tower != NULL,
                       .pooling = info->pooling,
                       .context = info->context,
                       .parameters = info->parameters,
                       .state_bytes = info->state_bytes + info->window_bytes,
                       .weight_bytes =
                           info->weight_bytes - info->table_bytes + info->draft_weight_bytes};
    snprintf(listing.architecture, sizeof listing.architecture, "%s", info->architecture);
    snprintf(listing.type, sizeof listing.type, "%s", info->type);
    return listing;
}

gander_status model_describe(const Model *m, const Server *server, Listing *out, gander_error *err)
{
    const ServerOptions *o = &server->options;
    OpenedModel opened = {0};
    gander_status status = o->open_model(o->user, m->source->location, true, &opened, err);
    if (status == GANDER_OK)
        *out = listing_of(&opened);
    gander_template_free(opened.chat_template);
    gander_model_free(opened.model);
    return status;
}

static gander_status create_assistants(Model *m, size_t count, gander_error *err)
{
    if (!(m->assistants = (gander_assistant **)calloc(count, sizeof(gander_assistant *))))
        return FAIL_MEMORY(err);
    for (; m->n_assistants < count; m->n_assistants++)
        TRY(gander_assistant_create(m->chat_template, &m->assistants[m->n_assistants], err));
    return GANDER_OK;
}

static gander_status create_scheduler(Model *m, const Server *server, uint64_t memory,
                                      gander_error *err)
{
    gander_scheduler_options options = server->options.scheduler;
    options.memory = memory;
    gander_status status = gander_scheduler_create(m->runner, &options, &m->scheduler, err);
    /* A folder that fails at the start ends the program. Later, the disk may just be full. */
    if (status != GANDER_ERROR_IO || !options.cache_folder || !server->models.has_keeper)
        return status;
    log_line("serving %s without the cache's folder: %s", m->name, err->message);
    options.cache_folder = NULL;
    return gander_scheduler_create(m->runner, &options, &m->scheduler, err);
}

static gander_status load(Model *m, const Server *server, uint64_t memory, Listing *listing,
                          gander_error *err)
{
    const ServerOptions *o = &server->options;
    OpenedModel opened = {0};
    gander_status status = o->open_model(o->user, m->source->location, false, &opened, err);
    m->model = opened.model;
    m->chat_template = opened.chat_template;
    m->why_no_chat = opened.why_no_chat;
    m->is_borrowed = opened.is_borrowed;
    TRY(status);
    *listing = listing_of(&opened);
    m->info = gander_model_describe(m->model);
    m->tokenizer = gander_model_tokenizer(m->model, NULL);
    if (m->chat_template)
        TRY(create_assistants(m, server->n_tenants, err));
    TRY(gander_runner_create(m->model, &m->runner, err));
    TRY(create_scheduler(m, server, memory, err));
    if (!(m->engine = engine_start(m->scheduler)))
        return FAIL(err, GANDER_ERROR_MEMORY, "cannot start the model's thread");
    return GANDER_OK;
}

gander_status model_load(Model *m, const Server *server, uint64_t memory, Listing *listing,
                         gander_error *err)
{
    gander_status status = load(m, server, memory, listing, err);
    if (status != GANDER_OK)
        model_unload(m);
    return status;
}

void model_unload(Model *m)
{
    engine_stop(m->engine);
    gander_scheduler_free(m->scheduler);
    gander_runner_free(m->runner);
    while (m->n_assistants)
        gander_assistant_free(m->assistants[--m->n_assistants]);
    free((void *)m->assistants);
    if (!m->is_borrowed) {
        gander_template_free(m->chat_template);
        gander_model_free(m->model);
    }
    m->engine = NULL;
    m->scheduler = NULL;
    m->runner = NULL;
    m->assistants = NULL;
    m->chat_template = NULL;
    m->model = NULL;
    return_free_memory();
}

const char *model_fault(const Model *m, gander_error *err)
{
    return gander_model_check_devices(m->model, err) ? "device lost"
           : gander_model_check_files(m->model, err) ? "model changed"
                                                     : NULL;
}

gander_scheduler_stats model_stats(const Model *m)
{
    gander_scheduler_stats stats = {.size = sizeof stats};
    gander_scheduler_describe(m->scheduler, &stats);
    return stats;
}
