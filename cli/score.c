#include "score.h"

#include <math.h>

static void add_sample(Mean *mean, double sample)
{
    double deviation = sample - mean->value;
    mean->value += deviation / (double)++mean->count;
    mean->squared_deviations += deviation * (sample - mean->value);
}

double standard_error(const Mean *mean)
{
    return sqrt(mean->squared_deviations / (double)(mean->count - 1) / (double)mean->count);
}

Softmax softmax_of(const float *logits, size_t n)
{
    size_t likeliest = 0;
    for (size_t i = 1; i < n; i++)
        if (logits[i] > logits[likeliest])
            likeliest = i;
    double total = 0;
    for (size_t i = 0; i < n; i++)
        total += expf(logits[i] - logits[likeliest]);
    return (Softmax){likeliest, logits[likeliest] + log(total)};
}

bool score_token(Scores *scores, const float *logits, const float *reference, size_t vocabulary,
                 int32_t next)
{
    Softmax own = softmax_of(logits, vocabulary);
    add_sample(&scores->loss, own.log_total - logits[next]);
    if (!reference)
        return isfinite(scores->loss.value);
    Softmax wanted = softmax_of(reference, vocabulary);
    double divergence = 0;
    for (size_t i = 0; i < vocabulary; i++) {
        double log_wanted = reference[i] - wanted.log_total;
        divergence += expf((float)log_wanted) * (log_wanted - (logits[i] - own.log_total));
    }
    add_sample(&scores->reference_loss, wanted.log_total - reference[next]);
    add_sample(&scores->divergence, divergence);
    add_sample(&scores->agreement, own.likeliest == wanted.likeliest);
    return isfinite(divergence);
}
