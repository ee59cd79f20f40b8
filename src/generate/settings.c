/* The settings of a sampler: their defaults, and which values are allowed. */
#include "gander/model.h"
#include "generate/sampler.h"
#include "generate/weigh.h"

static void fill_in(float *setting, float fallback)
{
    if (isnan(*setting))
        *setting = fallback;
}

void gander_sampling_resolve(const gander_model *model, gander_sampling *sampling)
{
    gander_sampling s = {0}, own = {sizeof own};
    memcpy(&s, sampling, min_size(sampling->size, sizeof s));
    gander_model_sampling(model, &own);
    if (s.temperature ==
        0) /* With penalties, greedy decoding would not take the likeliest token. */
        own.repetition_penalty = own.presence_penalty = own.frequency_penalty = 0;
    /* To the sampler, a top_p of 0 means that it is off. */
    s.top_k = s.top_p == 0 ? 1 : s.top_k < 0 ? own.top_k : s.top_k;
    fill_in(&s.temperature, own.temperature);
    fill_in(&s.top_p, own.top_p);
    fill_in(&s.min_p, own.min_p);
    fill_in(&s.repetition_penalty, own.repetition_penalty);
    fill_in(&s.presence_penalty, own.presence_penalty);
    fill_in(&s.frequency_penalty, own.frequency_penalty);
    fill_in(&s.penalty_decay, own.penalty_decay);
    options_write(sampling, &s, sizeof s);
}

static gander_status check_biases(const gander_sampling *settings, size_t n_logits,
                                  gander_error *err)
{
    if (settings->n_biases > 0 && !settings->biases)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "n_biases is %zu, but biases is NULL",
                    settings->n_biases);
    for (size_t i = 0; i < settings->n_biases; i++) {
        gander_logit_bias bias = settings->biases[i];
        if (bias.token < 0 || (size_t)bias.token >= n_logits)
            return FAIL(err, GANDER_ERROR_ARGUMENT,
                        "a logit bias names token %d, but the model has tokens 0 to %zu",
                        bias.token, n_logits - 1);
        if (has_nan_or_infinity(&bias.bias, 1))
            return FAIL(err, GANDER_ERROR_ARGUMENT,
                        "the logit bias of token %d is %g; give a finite number, or -inf to ban it",
                        bias.token, bias.bias);
    }
    return GANDER_OK;
}

gander_status sampling_check(const gander_sampling *settings, size_t n_logits, gander_error *err)
{
    if (n_logits == 0 || n_logits > INT32_MAX)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "a sampler needs from 1 to %d logits, not %zu",
                    INT32_MAX, n_logits);
    const struct {
        const char *name;
        double value, least, most;
        const char *wanted;
    } ranges[] = {
        {"temperature", settings->temperature, 0, FLT_MAX, "a finite number, 0 or more"},
        {"top-k", settings->top_k, 0, INT32_MAX, "0 or more"},
        {"top-p", settings->top_p, 0, 1, "a number from 0 to 1"},
        {"min-p", settings->min_p, 0, 1, "a number from 0 to 1"},
        {"the repetition penalty", settings->repetition_penalty, 0, FLT_MAX,
         "a finite number, 0 or more"},
        {"the presence penalty", settings->presence_penalty, -FLT_MAX, FLT_MAX, "a finite number"},
        {"the frequency penalty", settings->frequency_penalty, -FLT_MAX, FLT_MAX,
         "a finite number"},
        {"the penalty decay", settings->penalty_decay, 0, 1, "a number from 0 to 1"},
    };
    for (size_t i = 0; i < COUNT_OF(ranges); i++)
        if (!(ranges[i].value >= ranges[i].least && ranges[i].value <= ranges[i].most))
            return FAIL(err, GANDER_ERROR_ARGUMENT, "%s is %g; give %s", ranges[i].name,
                        ranges[i].value, ranges[i].wanted);
    return check_biases(settings, n_logits, err);
}
