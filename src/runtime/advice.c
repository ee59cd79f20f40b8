/* What a model's files say about generating with it. */
#include "runtime/model.h"
#include "text/tokenizer.h"

#include <math.h>

/* Advice that makes no sense is passed over: it is no reason to refuse a model. */
static void take_advice(const Checkpoint *checkpoint, const char *gguf_key, const char *config_key,
                        double least, double most, float *out)
{
    double value = NAN;
    checkpoint_real(checkpoint, gguf_key, &value, NULL);
    checkpoint_real(checkpoint, config_key, &value, NULL);
    if (value >= least && value <= most)
        *out = (float)value;
}

static gander_sampling recommended_sampling(const Network *network)
{
    const Checkpoint *c = network->checkpoint;
    gander_sampling s = network->architecture->sampling;
    float top_k = (float)s.top_k;
    bool samples = true;
    take_advice(c, "general.sampling.temp", "generation_config.temperature", 0, 100,
                &s.temperature);
    take_advice(c, "general.sampling.top_k", "generation_config.top_k", 0, 1 << 24, &top_k);
    take_advice(c, "general.sampling.top_p", "generation_config.top_p", 0, 1, &s.top_p);
    take_advice(c, "general.sampling.min_p", "generation_config.min_p", 0, 1, &s.min_p);
    take_advice(c, "general.sampling.penalty_repeat", "generation_config.repetition_penalty", 0,
                100, &s.repetition_penalty);
    take_advice(c, "general.sampling.penalty_present", "generation_config.presence_penalty", -100,
                100, &s.presence_penalty);
    take_advice(c, "general.sampling.penalty_freq", "generation_config.frequency_penalty", -100,
                100, &s.frequency_penalty);
    checkpoint_bool(c, "generation_config.do_sample", &samples, NULL);
    s.size = sizeof s;
    s.seed = GANDER_SEED_FRESH;
    s.top_k = (int32_t)top_k;
    s.temperature = samples ? s.temperature : 0;
    return s;
}

static void add_ends(gander_model *model, const Setting *setting)
{
    bool is_list = setting && setting->kind == SETTING_LIST;
    for (size_t i = 0; setting && i < (is_list ? setting->length : 1); i++) {
        const Setting *id = is_list ? &setting->items[i] : setting;
        if (id->kind == SETTING_INTEGER && model->n_ends < MAX_ENDS)
            model->ends[model->n_ends++] = id->integer;
    }
}

void read_advice(gander_model *model)
{
    static const char *const keys[] = {"generation_config.eos_token_id", "eos_token_id",
                                       "text_config.eos_token_id", "tokenizer.ggml.eos_token_id",
                                       "tokenizer.ggml.eot_token_id"};
    const Network *network = &model->network;
    model->sampling = recommended_sampling(network);
    if (network->architecture->ends_at_zero)
        model->ends[model->n_ends++] = 0;
    else
        for (size_t i = 0; i < COUNT_OF(keys); i++)
            add_ends(model, checkpoint_setting(network->checkpoint, keys[i]));
}

bool model_is_end(const gander_model *model, int32_t token)
{
    for (size_t i = 0; i < model->n_ends; i++)
        if (model->ends[i] == token)
            return true;
    return model->tokenizer && tokenizer_is_end(model->tokenizer, token);
}
