/* The architectures, and how a checkpoint is matched to one. */
#include "base/pattern.h"
#include "models/binding.h"
#include "plan/passes.h"

#include <stdio.h>
#include <string.h>

static const Architecture *const architectures[] = {&rwkv7_architecture, &llama_architecture};

/* Files that state no architecture, or that of a close relative, but that a tensor gives away. */
static const struct {
    const char *pattern, *what;
} relatives[] = {
    {"*.ffn.s_emb*", "an RWKV-7a or 7b (DeepEmbed) model"},
    {"*.ffn.s1", "an RWKV-7a or 7b (DeepEmbed) model"},
    {"blocks.*.qkv.*", "an RWKV-7b model"},
    {"*.time_maa_x", "an RWKV-6 model"},
    {"*.time_mix_k", "an RWKV-4, 5 or 6 model"},
    {"*.att.time_state", "a tuned RWKV state, or a model that holds one"},
};

static gander_status refuse(const char *what, const char *detail, gander_error *err)
{
    char known[256] = "";
    for (size_t i = 0, at = 0; i < COUNT_OF(architectures); i++)
        at += (size_t)snprintf(known + at, sizeof known - at, i ? ", %s" : "%s",
                               architectures[i]->name);
    return FAIL(err, GANDER_ERROR_UNSUPPORTED, "%s (%s); choose a model of one of these: %s", what,
                detail, known);
}

gander_status check_model_type(const char *model_type, gander_error *err)
{
    for (size_t i = 0; i < COUNT_OF(architectures); i++)
        if (strcmp(model_type, architectures[i]->model_type) == 0)
            return GANDER_OK;
    return refuse("unknown architecture", model_type, err);
}

static gander_status refuse_relatives(const Checkpoint *checkpoint, gander_error *err)
{
    size_t n_tensors;
    const Tensor *tensors = checkpoint_tensors(checkpoint, &n_tensors);
    for (size_t i = 0; i < COUNT_OF(relatives); i++) {
        for (const Tensor *tensor = tensors; tensor < tensors + n_tensors; tensor++) {
            if (!pattern_matches(relatives[i].pattern, tensor->name))
                continue;
            char what[128];
            snprintf(what, sizeof what, "gander cannot run %s", relatives[i].what);
            return refuse(what, tensor->name, err);
        }
    }
    return GANDER_OK;
}

static const Layout *find_layout(const Architecture *a, const Checkpoint *checkpoint)
{
    for (const Layout *layout = a->layouts; layout < a->layouts + a->n_layouts; layout++)
        if (checkpoint_tensor(checkpoint, layout->marker) &&
            (!layout->confirm || layout->confirm(checkpoint)))
            return layout;
    return NULL;
}

/* A stated architecture is believed. Without one, the tensors' names decide. */
static gander_status recognize(Network *network, gander_error *err)
{
    const Checkpoint *checkpoint = network->checkpoint;
    bool gguf = checkpoint_container(checkpoint) == CONTAINER_GGUF;
    const char *stated = NULL;
    TRY(checkpoint_string(checkpoint, gguf ? "general.architecture" : "model_type", &stated, err));
    if (gguf && !stated)
        return refuse("unknown architecture", "general.architecture is missing", err);
    for (size_t i = 0; i < COUNT_OF(architectures); i++) {
        const Architecture *a = architectures[i];
        if (stated && strcmp(stated, gguf ? a->name : a->model_type) != 0)
            continue;
        network->architecture = a;
        network->layout = find_layout(a, checkpoint);
        if (network->layout)
            return refuse_relatives(checkpoint, err);
    }
    if (stated && !network->architecture)
        return refuse("unknown architecture", stated, err);
    TRY(refuse_relatives(checkpoint, err));
    if (stated)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "it claims to be %s, but its tensors have none of that architecture's names; "
                    "download or convert it again",
                    stated);
    return refuse("unknown architecture", "no config.json names it, and no tensor shows it", err);
}

gander_status network_open(Network *network, const Checkpoint *checkpoint, gander_error *err)
{
    *network = (Network){.checkpoint = checkpoint, .dims[DIM_ONE] = 1};
    if (checkpoint_setting(checkpoint, "prism.hadamard.version"))
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "its weights are in a rotated basis (prism.hadamard); use a plain file");
    TRY(recognize(network, err));
    network->own = arena_alloc(&network->arena, 1, network->architecture->own_size);
    if (!network->own)
        return FAIL_MEMORY(err);
    TRY(network->architecture->configure(network, err));
    TRY(bind_weights(network, err));
    return network->architecture->complete(network, err);
}

void network_free(Network *network)
{
    arena_free(&network->arena);
}

gander_status network_plan(const Network *network, const bool *hooked, Plan *plan,
                           gander_error *err)
{
    plan_begin(plan, hooked);
    plan->logits = network->architecture->record(plan, network);
    return plan_optimize(plan, err);
}
