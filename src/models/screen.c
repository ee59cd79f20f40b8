#include "models/screen.h"

#include "base/pattern.h"

#include <stdio.h>
#include <string.h>

#define DRAFT_HEAD "this is a draft head"
#define PROJECTOR "this is a vision or audio projector"
#define OWN_MODEL ", which is no model by itself; name the model that it belongs to"
#define ADAPTER                                                                            \
    "this is an adapter, which is no model by itself; merge it into its model, as PEFT's " \
    "merge_and_unload() and llama-export-lora do, and name the result"
#define PLAIN_WEIGHTS                                                                        \
    "; use a GGUF file of this model, such as its Q4_K_M, or its original BF16, F16 or FP8 " \
    "weights"
#define PACKED(how) "its weights are quantised with " how ", which gander cannot read" PLAIN_WEIGHTS

/* A setting that gives a checkpoint away. With no `value`, any but false does. */
static const struct {
    const char *key, *value, *message;
} telling_settings[] = {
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
    {"speculators_model_type", NULL, DRAFT_HEAD OWN_MODEL},
    {"prism.hadamard.version", NULL,
     "its weights are in a rotated basis (prism.hadamard), which gander cannot read" PLAIN_WEIGHTS},
    {"quantization.bits", NULL, PACKED("MLX")},
    {"quantization_config.load_in_4bit", NULL, PACKED("bitsandbytes")},
    {"quantization_config.load_in_8bit", NULL, PACKED("bitsandbytes")},
};

/* Older tools state their method in a file of their own, or nowhere. */
static const struct {
    const char *pattern, *message;
} telling_tensors[] = {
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
static const char *text_of(const Setting *setting)
{
    if (setting->kind == SETTING_LIST && setting->length > 0)
        setting = setting->items;
    return setting->kind == SETTING_STRING ? setting->string : "";
}

static bool is_false(const Setting *setting)
{
    return setting->kind == SETTING_BOOL && !setting->integer;
}

static gander_status require_coding(const Checkpoint *checkpoint, const char *key,
                                    const char *readable, gander_error *err)
{
    const Setting *setting = find(checkpoint, key);
    if (setting && strcmp(text_of(setting), readable) != 0)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED, PACKED("\"%s\" (%s)"), text_of(setting), key);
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
        if (setting && strcmp(text_of(setting), labels[i].value) == 0)
            return true;
    }
    return false;
}

gander_status screen_checkpoint(const Checkpoint *checkpoint, gander_error *err)
{
    if (!states_fp8(checkpoint))
        TRY(require_coding(checkpoint, "quantization_config.quant_method", "fp8", err));
    TRY(require_coding(checkpoint, "quantization_config.fmt", "e4m3", err));
    for (size_t i = 0; i < COUNT_OF(telling_settings); i++) {
        const Setting *setting = find(checkpoint, telling_settings[i].key);
        const char *value = telling_settings[i].value;
        if (setting && (value ? pattern_matches(value, text_of(setting)) : !is_false(setting)))
            return FAIL(err, GANDER_ERROR_UNSUPPORTED, "%s", telling_settings[i].message);
    }
    size_t n_tensors;
    const Tensor *tensors = checkpoint_tensors(checkpoint, &n_tensors);
    for (size_t i = 0; i < COUNT_OF(telling_tensors); i++)
        for (size_t t = 0; t < n_tensors; t++)
            if (pattern_matches(telling_tensors[i].pattern, tensors[t].name))
                return FAIL(err, GANDER_ERROR_UNSUPPORTED, "%s", telling_tensors[i].message);
    return GANDER_OK;
}
