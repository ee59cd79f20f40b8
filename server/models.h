/* The server's models: choosing one by name, loading it on demand, and unloading it again. */
#ifndef SERVER_MODELS_H
#define SERVER_MODELS_H

#include "budget.h"
#include "http/problem.h"
#include "model.h"

/* Lets go of whatever must not outlive the model. It is not called by models_close(). */
typedef void BeforeUnload(Server *server, const Model *model);

typedef struct Models {
    Server *server;
    Model *items;
    size_t count;
    Thread keeper; /* It looks over the loaded models once a second. */
    bool has_keeper;
    BeforeUnload *before_unload;

    Mutex lock; /* For the rest, and for part of each Model. */
    Condition has_changed, stop;
    bool is_changing; /* One thread at a time loads or unloads. */
    bool is_stopping;
    gander_scheduler_stats past; /* The totals of the schedulers that are gone. */
} Models;

/* Loads a lone model, or describes several. Even after a failure, the caller calls models_close().
 */
gander_status models_open(Models *models, Server *server, BeforeUnload *before_unload,
                          gander_error *err);
void models_close(Models *models);

/* A lone model has any name, or none. Otherwise `p` may get a problem that lists the models. */
Model *models_find(const Models *models, Text name, Problem *p);

/* Makes the caller a user of the model, once it is loaded. It gives up if *has_left is set. */
bool models_acquire(Models *models, Model *model, const atomic_bool *has_left, Problem *p);
void models_release(Models *models, Model *model);

/* A state belongs to its loaded model, so a model with uploads is never unloaded. The caller is one
 * of its users. */
void models_count_upload(Models *models, Model *model, int change);

/* Gives each scheduler its share of what requests leave of the budget. */
void models_divide_budget(Models *models);

/* The sums over all schedulers, with the totals of earlier ones. */
gander_scheduler_stats models_stats(Models *models, size_t *n_loaded);

#endif
