/* The architectures, and how a checkpoint is matched to one. */
#include "base/pattern.h"
#include "models/binding.h"
#include "models/blocks/frame.h"
#include "models/screen.h"
#include "models/settings.h"
#include "plan/passes.h"

#include <stdio.h>
#include <string.h>

static const Architecture *const architectures[] = {
    &rwkv7_architecture,  &arwkv7_architecture,    &rwkv6_architecture,     &llama_architecture,
    &qwen2_architecture,  &qwen3_architecture,     &qwen3moe_architecture,  &qwen3next_architecture,
    &qwen35_architecture, &qwen35moe_architecture, &deepseek2_architecture,
};

/* Files that state no architecture, or that of a close relative, but that a tensor gives away. */
static const struct {
    const char *pattern, *what;
    bool unless_recognized; /* Some model that gander runs has that tensor too. */
} relatives[] = {
    {"*.ffn.s_emb*", "an RWKV-7a or 7b (DeepEmbed) model"},
    {"*.ffn.s1", "an RWKV-7a or 7b (DeepEmbed) model"},
    {"blocks.*.qkv.*", "an RWKV-7b model"},
    {"*.time_mix_k", "an RWKV-4 or 5 model", true},
    {"*.indexer.*", "DeepSeek V3.2"},
    {"*.nextn.eh_proj.weight", "a multi-token-prediction (MTP) head without its model", true},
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

static gander_status refuse_stated(const char *name, gander_error *err)
{
    bool sparse = strcmp(name, "deepseek_v32") == 0 || strcmp(name, "deepseek32") == 0;
    return refuse(sparse ? "gander cannot run DeepSeek V3.2" : "unknown architecture", name, err);
}

const Architecture *architecture_at(size_t index)
{
    return index < COUNT_OF(architectures) ? architectures[index] : NULL;
}

gander_status architecture_named(const char *name, const Architecture **out, gander_error *err)
{
    for (size_t i = 0; (*out = architecture_at(i)); i++)
        if (strcmp(name, (*out)->name) == 0)
            return GANDER_OK;
    return refuse_stated(name, err);
}

static const ModelType *find_model_type(const Architecture *a, const char *name)
{
    for (size_t i = 0; i < MAX_MODEL_TYPES && a->model_types[i].name; i++)
        if (strcmp(name, a->model_types[i].name) == 0)
            return &a->model_types[i];
    return NULL;
}

const Layout *layout_for_writing(const Architecture *a, bool gguf)
{
    const Layout *layout = a->layouts;
    while (gguf && layout->naming != NAMING_GGUF)
        layout++;
    return layout;
}

const Architecture *architecture_with_model_type(const char *model_type)
{
    for (size_t i = 0; i < COUNT_OF(architectures); i++)
        if (find_model_type(architectures[i], model_type))
            return architectures[i];
    return NULL;
}

gander_status check_model_type(const char *model_type, gander_error *err)
{
    return architecture_with_model_type(model_type) ? GANDER_OK : refuse_stated(model_type, err);
}

gander_status check_config(const Checkpoint *config, gander_error *err)
{
    const char *stated = NULL;
    TRY(screen_checkpoint(config, err));
    TRY(checkpoint_string(config, "model_type", &stated, err));
    return stated ? check_model_type(stated, err) : GANDER_OK;
}

static gander_status refuse_relatives(const Checkpoint *checkpoint, bool recognized,
                                      gander_error *err)
{
    size_t n_tensors;
    const Tensor *tensors = checkpoint_tensors(checkpoint, &n_tensors);
    for (size_t i = 0; i < COUNT_OF(relatives); i++) {
        for (const Tensor *tensor = tensors; tensor != END_OF(tensors, n_tensors); tensor++) {
            if ((recognized && relatives[i].unless_recognized) ||
                !pattern_matches(relatives[i].pattern, tensor->name))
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
        if (stated && !(gguf ? strcmp(stated, a->name) == 0 : find_model_type(a, stated) != NULL))
            continue;
        network->architecture = a;
        network->layout = find_layout(a, checkpoint);
        if (network->layout)
            return refuse_relatives(checkpoint, true, err);
    }
    if (stated && !network->architecture)
        return refuse_stated(stated, err);
    TRY(refuse_relatives(checkpoint, false, err));
    if (stated)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "it claims to be %s, but its tensors have none of that architecture's names; "
                    "check that the settings belong to these weights",
                    stated);
    return refuse("unknown architecture", "no config.json names it, and no tensor shows it", err);
}

void restore_quotes(char *config)
{
    for (char *quote = config; (quote = strchr(quote, '\''));)
        *quote = '"';
}

static gander_status open_defaults(Network *network, gander_error *err)
{
    const char *stated = "";
    if (!is_gguf(network))
        TRY(checkpoint_string(network->checkpoint, "model_type", &stated, err));
    const ModelType *type = find_model_type(network->architecture, stated);
    network->model_type = type ? type->name : "";
    if (!type || !type->defaults)
        return GANDER_OK;
    char *config = mem_printf("{%s}", type->defaults);
    if (!config)
        return FAIL_MEMORY(err);
    restore_quotes(config);
    gander_status status = checkpoint_open_config(config, type->name, &network->defaults, err);
    free(config);
    return status;
}

static gander_status assemble(Network *network, gander_error *err)
{
    TRY(open_defaults(network, err));
    TRY(network->architecture->configure(network, err));
    TRY(bind_weights(network, err));
    return network->architecture->complete(network, err);
}

gander_status network_open(Network *network, const Checkpoint *checkpoint, gander_error *err)
{
    *network = (Network){.checkpoint = checkpoint, .dims[DIM_ONE] = 1};
    TRY(screen_checkpoint(checkpoint, err));
    TRY(recognize(network, err));
    return assemble(network, err);
}

gander_status network_invent(Network *network, const Architecture *a, const Checkpoint *settings,
                             gander_error *err)
{
    *network = (Network){a, layout_for_writing(a, false), settings, true, .dims[DIM_ONE] = 1};
    const char *stated = a->model_types[0].name;
    TRY(checkpoint_string(settings, "model_type", &stated, err));
    if (!find_model_type(a, stated))
        return FAIL(err, GANDER_ERROR_ARGUMENT, "its model_type is \"%s\", but %s needs \"%s\"",
                    stated, a->name, a->model_types[0].name);
    return assemble(network, err);
}

void network_free(Network *network)
{
    checkpoint_close(network->defaults);
    arena_free(&network->arena);
}

gander_status network_check_context(const Network *network, size_t context, gander_error *err)
{
    const ContextLimit *limit = &network->limit;
    if (limit->length && limit->length < context)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "past %zu tokens, %s, which gander cannot do; --context %zu runs the model "
                    "within that",
                    limit->length, limit->cause, limit->length);
    return GANDER_OK;
}

gander_status network_plan(const Network *network, const bool *hooked, Plan *plan,
                           gander_error *err)
{
    plan_begin(plan, hooked);
    plan->logits = frame_record(plan, network);
    return plan_optimize(plan, err);
}
