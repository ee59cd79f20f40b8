/* What a model's files say about generating with it. */
#include "hub/ollama.h"
#include "runtime/model.h"
#include "runtime/turn_end.h"
#include "text/gguf_keys.h"
#include "text/tokenizer.h"
#include "text/unicode.h"

#include <math.h>

/* A value out of range is ignored, since it is no reason to refuse a model. */
static void read_recommended(const Checkpoint *checkpoint, const char *gguf_key,
                             const char *config_key, double least, double most, float *out)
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
    s.dry_base = 1.75f; /* These are llama.cpp's, and matter only once DRY or XTC is turned on. */
    s.dry_allowed_length = 2;
    s.dry_last_n = -1;
    s.xtc_threshold = 0.1f;
    float top_k = (float)s.top_k;
    bool samples = true;
    read_recommended(c, "general.sampling.temp", "generation_config.temperature", 0, 100,
                     &s.temperature);
    read_recommended(c, "general.sampling.top_k", "generation_config.top_k", 0, 1 << 24, &top_k);
    read_recommended(c, "general.sampling.top_p", "generation_config.top_p", 0, 1, &s.top_p);
    read_recommended(c, "general.sampling.min_p", "generation_config.min_p", 0, 1, &s.min_p);
    read_recommended(c, "general.sampling.penalty_repeat", "generation_config.repetition_penalty",
                     0, 100, &s.repetition_penalty);
    read_recommended(c, "general.sampling.penalty_present", "generation_config.presence_penalty",
                     -100, 100, &s.presence_penalty);
    read_recommended(c, "general.sampling.penalty_freq", "generation_config.frequency_penalty",
                     -100, 100, &s.frequency_penalty);
    checkpoint_bool(c, "generation_config.do_sample", &samples, NULL);
    s.size = sizeof s;
    s.seed = GANDER_SEED_FRESH;
    s.top_k = (int32_t)top_k;
    s.temperature = samples ? s.temperature : 0;
    return s;
}

static size_t add_ends(const Setting *setting, int64_t ends[MAX_ENDS], size_t count)
{
    bool is_list = setting && setting->kind == SETTING_LIST;
    for (size_t i = 0; setting && i < (is_list ? setting->length : 1); i++) {
        const Setting *id = is_list ? &setting->items[i] : setting;
        if (id->kind == SETTING_INTEGER && id->integer >= 0 && id->integer <= INT32_MAX &&
            count < MAX_ENDS)
            ends[count++] = id->integer;
    }
    return count;
}

size_t read_stated_ends(const Network *network, int64_t ends[MAX_ENDS])
{
    static const char *const keys[] = {"eos_token_id", "text_config.eos_token_id",
                                       KEY("eos_token_id"), KEY("eot_token_id"), KEY_CONFIG_ENDS};
    const Checkpoint *c = network->checkpoint;
    if (network->architecture->ends_at_zero) {
        ends[0] = 0;
        return 1;
    }
    /* As in transformers, the generation config's ids replace those of config.json. */
    const Setting *own = checkpoint_setting(c, "generation_config.eos_token_id");
    size_t count = add_ends(own, ends, 0);
    for (size_t i = 0; !own && i < COUNT_OF(keys); i++)
        count = add_ends(checkpoint_setting(c, keys[i]), ends, count);
    return count;
}

size_t read_stated_stops(const Checkpoint *checkpoint, const char *stops[MAX_OWN_STOPS])
{
    enum { LONGEST = 1024 };
    const Setting *stated = checkpoint_setting(checkpoint, "generation_config.stop_strings");
    stated = stated ? stated : checkpoint_setting(checkpoint, KEY_STOP_STRINGS);
    bool is_list = stated && stated->kind == SETTING_LIST;
    size_t count = 0;
    for (size_t i = 0; stated && i < (is_list ? stated->length : 1) && count < MAX_OWN_STOPS; i++) {
        const Setting *stop = is_list ? &stated->items[i] : stated;
        if (stop->kind == SETTING_STRING && stop->length > 0 && stop->length <= LONGEST &&
            utf8_valid_length(text_of(stop->string)) == stop->length)
            stops[count++] = stop->string;
    }
    return count;
}

static gander_status keep_stops(gander_model *model, gander_error *err)
{
    Network *network = &model->network;
    model->n_stops = model->tokenizer ? read_stated_stops(network->checkpoint, model->stops) : 0;
    for (const char **stop = model->stops; stop < model->stops + model->n_stops; stop++)
        if (!(*stop = arena_string(&network->arena, *stop, strlen(*stop))))
            return FAIL_MEMORY(err);
    return GANDER_OK;
}

const Setting *read_stated_suppressed(const Checkpoint *checkpoint)
{
    const Setting *list = checkpoint_setting(checkpoint, "generation_config.suppress_tokens");
    list = list ? list : checkpoint_setting(checkpoint, KEY_SUPPRESSED);
    return list && list->kind == SETTING_LIST && list->length ? list : NULL;
}

/* As in transformers, an id that the model does not have is ignored. */
static gander_status keep_suppressed(gander_model *model, gander_error *err)
{
    Network *network = &model->network;
    const Setting *list = read_stated_suppressed(network->checkpoint);
    if (!list)
        return GANDER_OK;
    model->suppressed = arena_alloc(&network->arena, list->length, sizeof *model->suppressed);
    if (!model->suppressed)
        return FAIL_MEMORY(err);
    for (const Setting *id = list->items; id < list->items + list->length; id++)
        if (id->kind == SETTING_INTEGER && (uint64_t)id->integer < network->vocabulary)
            model->suppressed[model->n_suppressed++] = (int32_t)id->integer;
    return GANDER_OK;
}

static gander_status keep_system_prompt(gander_model *model, gander_error *err)
{
    const char *text = NULL;
    TRY(checkpoint_string(model->network.checkpoint, KEY_SYSTEM_PROMPT, &text, err));
    if (text && !(text = arena_string(&model->network.arena, text, strlen(text))))
        return FAIL_MEMORY(err);
    model->info.system_prompt = text;
    return GANDER_OK;
}

static gander_status find_turn_end(gander_model *model, gander_error *err)
{
    const gander_tokenizer *tokenizer = model->tokenizer;
    Text source = tokenizer ? tokenizer_chat_settings(tokenizer)->source : (Text){0};
    model->turn_end = -1;
    if (!source.bytes || tokenizer_is_world(tokenizer))
        return GANDER_OK;
    Jinja *chat_template;
    gander_status status = jinja_parse(source, &chat_template, NULL);
    if (status != GANDER_OK) /* Only chatting reports a broken template. */
        return status == GANDER_ERROR_MEMORY ? FAIL_MEMORY(err) : GANDER_OK;
    TurnEnd end;
    status = turn_end_find(chat_template, tokenizer, &end, err);
    jinja_free(chat_template);
    model->turn_end = end.token;
    return status;
}

gander_status read_generation_config(gander_model *model, gander_error *err)
{
    model->sampling = recommended_sampling(&model->network);
    model->n_ends = read_stated_ends(&model->network, model->ends);
    TRY(keep_stops(model, err));
    TRY(keep_suppressed(model, err));
    TRY(keep_system_prompt(model, err));
    return find_turn_end(model, err);
}

bool model_is_end(const gander_model *model, int32_t token)
{
    for (size_t i = 0; i < model->n_ends; i++)
        if (model->ends[i] == token)
            return true;
    return model->tokenizer &&
           (token == model->turn_end || tokenizer_is_end(model->tokenizer, token));
}
