/* One of the server's models, and all that running it takes while it is loaded. */
#ifndef SERVER_MODEL_H
#define SERVER_MODEL_H

#include "engine.h"
#include "server.h"

/* What is known of a model even while it is not loaded. */
typedef struct Listing {
    bool is_known, chats, takes_images;
    char architecture[32], type[16];
    const char *pooling; /* A static name, or NULL. */
    size_t context;
    uint64_t parameters, weight_bytes, state_bytes;
} Listing;

typedef enum ModelPhase {
    MODEL_UNLOADED,
    MODEL_LOADING,
    MODEL_READY,
    MODEL_LEAVING, /* It takes no new users, and is unloaded after the last. */
} ModelPhase;

typedef struct Model {
    const ModelSource *source;
    const char *name; /* In replies. */

    /* Under the lock of its Models. */
    Listing listing;
    ModelPhase phase;
    size_t n_users, n_uploads;
    double last_used;
    uint64_t memory,
        n_failed_writes; /* Its scheduler's budget, and the failures that are logged. */

    /* These stay as they are for as long as it has a user. */
    gander_model *model;
    const gander_model_info *info;
    const gander_tokenizer *tokenizer; /* Or NULL. */
    gander_template *chat_template;
    const char *why_no_chat;
    bool is_borrowed;
    gander_assistant **assistants; /* For each tenant, or NULL if it does not chat. */
    size_t n_assistants;
    gander_runner *runner;
    gander_scheduler *scheduler;
    Engine *engine;
} Model;

/* Reads only the file's header and tokenizer. */
gander_status model_describe(const Model *model, const Server *server, Listing *out,
                             gander_error *err);

/* A `memory` of 0 is the scheduler's default. After a failure, nothing is left loaded. */
gander_status model_load(Model *model, const Server *server, uint64_t memory, Listing *listing,
                         gander_error *err);
void model_unload(Model *model); /* It finishes writing the cache's folder. */

/* Returns NULL while the model works. Otherwise it names the fault, and `err` describes it. */
const char *model_fault(const Model *model, gander_error *err);

gander_scheduler_stats model_stats(const Model *model);

#endif
