/* The architectures, and how a checkpoint is matched to one or refused. */
#include "base/buffer.h"
#include "base/text.h"
#include "models/loading/binding.h"
#include "models/loading/settings.h"

#include <stdio.h>
#include <string.h>

/* X(name) stands for the name_architecture that a family's file defines. */
/* clang-format off */
#define ARCHITECTURES(X) \
    X(rwkv7) X(arwkv7) \
    X(rwkv6) \
    X(llama) X(qwen2) X(qwen3) X(qwen3moe) \
    X(qwen3next) X(qwen35) X(qwen35moe) \
    X(qwen4exp) X(qwen4) X(qwen4moe) \
    X(deepseek2) X(kimi_linear) \
    X(nemotron_h) X(nemotron_h_moe) X(granite) X(granitehybrid) \
    X(gemma4) \
    X(lfm2) X(lfm2moe) X(lfm3) \
    X(t5)
/* clang-format on */

#define DECLARE(name) extern const Architecture name##_architecture;
#define ADDRESS(name) &name##_architecture,
ARCHITECTURES(DECLARE)
static const Architecture *const architectures[] = {ARCHITECTURES(ADDRESS)};

#define DRAFT_HEAD "this is a draft head"
#define PROJECTOR "this is a vision or audio projector"
#define OWN_MODEL ", which is no model by itself; name the model that it belongs to"
#define ADAPTER                                                                            \
    "this is an adapter, which is no model by itself; merge it into its model, as PEFT's " \
    "merge_and_unload() and llama-export-lora do, and name the result"
#define NON_CAUSAL(setting) \
    "setting " setting " gives attention to later tokens; gander runs only causal models"
#define LONE_ENCODER "this is a T5 encoder without its decoder; use the whole model"
#define PLAIN_WEIGHTS                                                                        \
    "; use a GGUF file of this model, such as its Q4_K_M, or its original BF16, F16 or FP8 " \
    "weights"
#define PACKED(how) "its weights are quantised with " how ", which gander cannot read" PLAIN_WEIGHTS

/* Settings that show that gander cannot run a checkpoint. With no `value`, any but false counts. */
static const struct {
    const char *key, *value, *message;
} refused_settings[] = {
    {"general.type", "adapter", ADAPTER},
    {"general.type", "imatrix", "this is an importance matrix" OWN_MODEL},
    {"general.type", "mmproj", PROJECTOR OWN_MODEL},
    {"general.architecture", "clip", PROJECTOR OWN_MODEL},
    {"general.architecture", "eagle*", DRAFT_HEAD OWN_MODEL},
    {"general.architecture", "dflash*", DRAFT_HEAD OWN_MODEL},
    {"general.architecture", "*-assistant", DRAFT_HEAD OWN_MODEL},
    {"architectures", "*Eagle*", DRAFT_HEAD OWN_MODEL},
    {"architectures", "*Draft*", DRAFT_HEAD OWN_MODEL},
    {"architectures", "*Medusa*", DRAFT_HEAD OWN_MODEL},
    {"architectures", "*NextN", DRAFT_HEAD OWN_MODEL},
    {"architectures", "*Bidirectional*", NON_CAUSAL("architectures")},
    {"architectures", "*BiModel", NON_CAUSAL("architectures")},
    {"use_bidirectional_attention", NULL, NON_CAUSAL("use_bidirectional_attention")},
    {"architectures", "*T5EncoderModel", LONE_ENCODER},
    {"general.architecture", "t5encoder", LONE_ENCODER},
    {"speculators_model_type", NULL, DRAFT_HEAD OWN_MODEL},
    {"prism.hadamard.version", NULL,
     "its weights are in a rotated basis (prism.hadamard), which gander cannot read" PLAIN_WEIGHTS},
    {"quantization.bits", NULL, PACKED("MLX")},
    {"quantization_config.load_in_4bit", NULL, PACKED("bitsandbytes")},
    {"quantization_config.load_in_8bit", NULL, PACKED("bitsandbytes")},
};

/* Tensors that show the same. Older tools state their method in a separate file, or nowhere. */
static const struct {
    const char *pattern, *message;
} refused_tensors[] = {
    {"*.lora_A*", ADAPTER},
    {"*.lora_a", ADAPTER},
    {"*.qweight", PACKED("AWQ or GPTQ")},
    {"*.q_weight", PACKED("EXL2")},
    {"*.trellis", PACKED("EXL3")},
    {"*.weight_packed", PACKED("compressed-tensors")},
    {"*.weight_scale_2", PACKED("ModelOpt")},
    {"*.weight.absmax", PACKED("bitsandbytes")},
};

/* A multimodal config may keep the setting with those of its text. */
static const Setting *find(const Checkpoint *checkpoint, const char *key)
{
    char nested[128];
    snprintf(nested, sizeof nested, "text_config.%s", key);
    const Setting *setting = checkpoint_setting(checkpoint, nested);
    return setting ? setting : checkpoint_setting(checkpoint, key);
}

/* A string, or the first of a list of them. Anything else reads as empty. */
static const char *string_or_empty(const Setting *setting)
{
    if (setting->kind == SETTING_LIST && setting->length > 0)
        setting = setting->items;
    return setting->kind == SETTING_STRING ? setting->string : "";
}

/* What a setting turns on only for "vision" is off for text. */
static bool is_false(const Setting *setting)
{
    return (setting->kind == SETTING_BOOL && !setting->integer) ||
           strcmp(string_or_empty(setting), "vision") == 0;
}

static gander_status require_coding(const Checkpoint *checkpoint, const char *key,
                                    const char *readable, gander_error *err)
{
    const Setting *setting = find(checkpoint, key);
    if (setting && strcmp(string_or_empty(setting), readable) != 0)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED, PACKED("\"%s\" (%s)"), string_or_empty(setting),
                    key);
    return GANDER_OK;
}

/* Each tool has its own name for plain FP8. The tensors' types are checked in any case. */
static bool states_fp8(const Checkpoint *checkpoint)
{
    static const struct {
        const char *key, *value;
    } labels[] = {
        {"quantization_config.quant_method", "fbgemm_fp8"},
        {"quantization_config.format", "float-quantized"},
        {"quantization_config.format", "naive-quantized"},
        {"quantization_config.quant_algo", "FP8"},
    };
    for (size_t i = 0; i < COUNT_OF(labels); i++) {
        const Setting *setting = find(checkpoint, labels[i].key);
        if (setting && strcmp(string_or_empty(setting), labels[i].value) == 0)
            return true;
    }
    return false;
}

/* Refuses a model's companion, such as a draft head, and weights in a quantisation that gander
 * cannot decode, whichever architecture they state. The checkpoint may be a config.json alone. */
static gander_status screen_checkpoint(const Checkpoint *checkpoint, gander_error *err)
{
    if (!states_fp8(checkpoint))
        TRY(require_coding(checkpoint, "quantization_config.quant_method", "fp8", err));
    TRY(require_coding(checkpoint, "quantization_config.fmt", "e4m3", err));
    for (size_t i = 0; i < COUNT_OF(refused_settings); i++) {
        const Setting *setting = find(checkpoint, refused_settings[i].key);
        const char *value = refused_settings[i].value;
        if (setting &&
            (value ? pattern_matches(value, string_or_empty(setting)) : !is_false(setting)))
            return FAIL(err, GANDER_ERROR_UNSUPPORTED, "%s", refused_settings[i].message);
    }
    size_t n_tensors;
    const Tensor *tensors = checkpoint_tensors(checkpoint, &n_tensors);
    for (size_t i = 0; i < COUNT_OF(refused_tensors); i++)
        for (size_t t = 0; t < n_tensors; t++)
            if (pattern_matches(refused_tensors[i].pattern, tensors[t].name))
                return FAIL(err, GANDER_ERROR_UNSUPPORTED, "%s", refused_tensors[i].message);
    return GANDER_OK;
}

/* Related models that state no architecture, or a supported one, and are known only by a tensor. */
static const struct {
    const char *pattern, *what;
    bool unless_recognized; /* Some model that gander runs has that tensor too. */
    const char *except;     /* Or only the architectures that match this pattern have. */
} relatives[] = {
    {"*.ffn.s_emb*", "an RWKV-7a or 7b (DeepEmbed) model"},
    {"*.ffn.s1", "an RWKV-7a or 7b (DeepEmbed) model"},
    {"blocks.*.qkv.*", "an RWKV-7b model"},
    {"*.time_mix_k", "an RWKV-4 or 5 model", true},
    {"*.indexer.*", "DeepSeek V3.2", .except = "qwen4*"},
    {"*.nextn.eh_proj.weight", "a multi-token-prediction (MTP) head without its model", true},
    {"*.att.time_state", "a tuned RWKV state, or a model that holds one"},
};

static gander_status refuse(const char *what, const char *detail, gander_error *err)
{
    TextBuffer known = {0};
    for (size_t i = 0; i < COUNT_OF(architectures); i++)
        text_buffer_printf(&known, i ? ", %s" : "%s", architectures[i]->name);
    Text names = text_buffer_view(&known);
    gander_status status =
        FAIL(err, GANDER_ERROR_UNSUPPORTED, "%s (%s); choose a model of one of these: %.*s", what,
             detail, SPAN(names));
    text_buffer_free(&known);
    return status;
}

static gander_status refuse_stated(const char *name, gander_error *err)
{
    if (pattern_matches("*_assistant", name))
        return FAIL(err, GANDER_ERROR_UNSUPPORTED, DRAFT_HEAD " (%s)" OWN_MODEL, name);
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

static gander_status refuse_relatives(const Checkpoint *checkpoint, const Architecture *recognized,
                                      gander_error *err)
{
    size_t n_tensors;
    const Tensor *tensors = checkpoint_tensors(checkpoint, &n_tensors);
    for (size_t i = 0; i < COUNT_OF(relatives); i++) {
        const char *except = relatives[i].except;
        if (recognized && except && pattern_matches(except, recognized->name))
            continue;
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
        const Layout *layout = find_layout(a, checkpoint);
        if (layout) {
            network->layout = *layout;
            return refuse_relatives(checkpoint, a, err);
        }
    }
    if (stated && !network->architecture)
        return refuse_stated(stated, err);
    TRY(refuse_relatives(checkpoint, NULL, err));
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

static gander_status begin_network(Network *network, gander_error *err)
{
    size_t n_tensors;
    checkpoint_tensors(network->checkpoint, &n_tensors);
    network->tensor_is_used = arena_alloc(&network->arena, n_tensors, sizeof(bool));
    if (!network->tensor_is_used)
        return FAIL_MEMORY(err);
    network->streams = 1;
    settle_architecture(network, network->architecture);
    return open_defaults(network, err);
}

static gander_status assemble(Network *network, gander_error *err)
{
    const Architecture *a = network->architecture;
    TRY(begin_network(network, err));
    TRY(pooling_read(network, err));
    TRY(a->load(network, err));
    if (a->encode)
        error_set(&network->pooling.refusal, GANDER_ERROR_UNSUPPORTED,
                  "it is an encoder-decoder; use an embedding model");
    pooling_fit(network);
    return check_tensors_used(network, err);
}

gander_status network_open(Network *network, const Checkpoint *checkpoint, gander_error *err)
{
    *network = (Network){.checkpoint = checkpoint};
    TRY(screen_checkpoint(checkpoint, err));
    TRY(recognize(network, err));
    return assemble(network, err);
}

bool holds_own_tower(const Network *model)
{
    const Architecture *tower = model->architecture->tower;
    return tower && !is_gguf(model) && find_layout(tower, model->checkpoint);
}

gander_status network_open_tower(Network *tower, const Network *model, const Checkpoint *checkpoint,
                                 gander_error *err)
{
    const Architecture *a = model->architecture->tower;
    *tower =
        (Network){a, .lacks_head = true, .checkpoint = checkpoint, .invented = model->invented};
    const Layout *layout = tower->invented ? a->layouts : find_layout(a, checkpoint);
    if (!layout)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "it holds no vision tower for %s models; use the mmproj file that was "
                    "published with the model",
                    model->architecture->name);
    tower->layout = *layout;
    error_set(&tower->pooling.refusal, GANDER_ERROR_UNSUPPORTED, "it is a vision tower");
    TRY(begin_network(tower, err));
    return a->load(tower, err);
}

gander_status network_invent(Network *network, const Architecture *a, const Checkpoint *settings,
                             gander_error *err)
{
    bool has_tower = a->tower && checkpoint_setting(settings, "vision_config.depth");
    *network =
        (Network){a, .checkpoint = settings, .layout = a->layouts[has_tower], .invented = true};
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

static void record_encoder(const Network *network, Plan *plan)
{
    plan->in_encoder = true;
    network->architecture->encode(plan, network);
}

gander_status network_plan_encoder(const Network *network, const bool *hooked, Plan *plan,
                                   gander_error *err)
{
    plan_begin(plan, hooked);
    record_encoder(network, plan);
    return plan_optimize(plan, err);
}

gander_status network_plan_pass(const Network *network, const bool *hooked, size_t pass, Plan *plan,
                                gander_error *err)
{
    plan_begin(plan, hooked);
    network->architecture->forward(plan, network);
    plan_keep_pass(plan, pass);
    return plan_optimize(plan, err);
}

gander_status network_plan(const Network *network, const bool *hooked, Plan *plan,
                           gander_error *err)
{
    plan_begin(plan, hooked);
    if (network->architecture->encode) {
        record_encoder(network, plan);
        plan_keep_only_points(plan);
    }
    plan->logits = network->architecture->forward(plan, network);
    return plan_optimize(plan, err);
}
