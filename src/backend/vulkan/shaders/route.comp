/* GPU_ROUTE. A workgroup takes a row, and each thread finds its experts' ranks by counting. */
#version 450
#include "base.glsl"
#include "activations.glsl"
#include "team.glsl"

PARAMETERS(GpuRoute)
layout(constant_id = CONSTANT_A) const uint EXPERTS = 64;

/* The experts' merits, and then their groups'. */
shared float merits[2 * EXPERTS];
shared uint ranks[EXPERTS];

/* How many of `n` merits from `first` come before the one at `own`. */
uint rank_of(uint first, uint n, uint own)
{
    uint rank = 0;
    for (uint i = first; i < first + n; i++)
        rank += uint(merits[i] > merits[own] || (merits[i] == merits[own] && i < own));
    return rank;
}

void drop_worse_groups(GpuRoute r)
{
    uint size = EXPERTS / r.groups;
    for (uint group = THREAD; group < r.groups; group += THREADS) {
        vec2 best = vec2(LOWEST);
        for (uint e = group * size; e < (group + 1) * size; e++)
            best = max(best, vec2(merits[e], min(best.x, merits[e])));
        merits[EXPERTS + group] = r.bias != 0 && size > 1 ? best.x + best.y : best.x;
    }
    barrier();
    for (uint e = THREAD; e < EXPERTS; e += THREADS)
        if (rank_of(EXPERTS, r.groups, EXPERTS + e / size) >= r.chosen_groups)
            merits[e] = LOWEST;
    barrier();
}

/* `softmax` holds the highest logit, and the total of the exponentials. */
float score_of(GpuRoute r, float logit, vec2 softmax)
{
    return r.sigmoid != 0 ? activate(ACT_SIGMOID, logit) : exp(logit - softmax.x) / softmax.y;
}

void main()
{
    uint row = WORKGROUP_INDEX;
    if (row >= push.n_groups)
        return;
    GpuRoute r = PARAMS;
    Floats logits = Floats(place(r.logits, row, EXPERTS, 0));
    vec2 softmax = vec2(LOWEST, 0);
    for (uint e = THREAD; e < EXPERTS; e += THREADS)
        softmax.x = max(softmax.x, logits.at[e]);
    softmax.x = team_max(softmax.x, THREADS);
    for (uint e = THREAD; e < EXPERTS; e += THREADS)
        softmax.y += exp(logits.at[e] - softmax.x);
    softmax.y = team_sum(softmax.y, THREADS);

    /* Without a bias, logits rank as scores do, and never round to a tie. */
    for (uint e = THREAD; e < EXPERTS; e += THREADS) {
        float merit = logits.at[e];
        if (r.bias != 0)
            merit = score_of(r, merit, softmax) + Floats(r.bias).at[e];
        merits[e] = is_nan(merit) ? -1e30 : clamp(merit, -1e30, 1e30);
    }
    barrier();
    if (r.chosen_groups < r.groups)
        drop_worse_groups(r);

    float chosen_total = 0;
    for (uint e = THREAD; e < EXPERTS; e += THREADS) {
        ranks[e] = rank_of(0, EXPERTS, e);
        chosen_total += ranks[e] < r.n_chosen ? score_of(r, logits.at[e], softmax) : 0;
    }
    chosen_total = team_sum(chosen_total, THREADS) + 1e-20;
    for (uint e = THREAD; e < EXPERTS; e += THREADS) {
        if (ranks[e] >= r.n_chosen)
            continue;
        Floats(place(r.chosen, row, r.n_chosen, ranks[e])).at[0] = e;
        Floats(place(r.shares, row, r.n_chosen, ranks[e])).at[0] =
            r.scale * score_of(r, logits.at[e], softmax) / (r.normalize != 0 ? chosen_total : 1);
    }
}
