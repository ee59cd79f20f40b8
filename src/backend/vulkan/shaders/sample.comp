/* GPU_SAMPLE. A workgroup takes a draw. Nothing is sorted: each cut, and the draw itself, is found
 * four bits at a time, from the weight that lies under each value of those bits.
 *
 * A thread keeps to its own tokens throughout, so it reads only scores that it wrote. */
#version 450
#include "base.glsl"
#include "team.glsl"

PARAMETERS(GpuSample)
ARRAY(Draws, GpuSampler, 8)
ARRAY(Results, GpuSampled, 4)

#define EACH_TOKEN(id) for (uint id = THREAD; id < vocabulary; id += THREADS)

const uint INFINITY_BITS = 0x7f800000, SIGN = 0x80000000;

GpuSampler draw;
Floats scores;
uint vocabulary, id_bits;
float best;
uint64_t cut = 0; /* Tokens that rank below this are dropped, */
float least = 0;  /* and those that weigh less than this. */

float score_of(uint id)
{
    float score = Floats(draw.logits).at[id];
    if (draw.biases != 0)
        score += Floats(draw.biases).at[id];
    if (draw.counts == 0)
        return score;
    float count = Floats(draw.counts).at[id];
    if (draw.counted >= 0) {
        count = count >= 0 ? count * draw.penalty_decay : count;
        count = id == draw.counted ? max(count, 0) + 1 : count;
        Floats(draw.counts).at[id] = count;
    }
    return count >= 0 ? score - (draw.presence_penalty + count * draw.frequency_penalty) : score;
}

/* Higher for a higher score, and then for a lower id. */
uint64_t rank_of(float score, uint id)
{
    uint bits = floatBitsToUint(score);
    uint ordered = bits > SIGN ? ~bits : bits | SIGN;
    return uint64_t(ordered) << id_bits | vocabulary - 1 - id;
}

float weight_of(uint id)
{
    float score = scores.at[id], exponent = (score - best) / draw.temperature;
    float weight = score == best ? 1 : exponent >= -40 ? exp(exponent) : 0;
    return weight >= least && rank_of(score, id) >= cut ? weight : 0;
}

float total_weight()
{
    float sum = 0;
    EACH_TOKEN(id)
        sum += weight_of(id);
    return team_sum(sum, THREADS);
}

const uint TOP_K = 0, TOP_P = 1, DRAW = 2;

/* What the tokens whose rank begins with `prefix` count for, by their digit at bit `shift`. */
mat4 histogram(uint stage, uint64_t prefix, uint shift)
{
    mat4 sums = mat4(0);
    EACH_TOKEN(id) {
        uint64_t rank = stage == DRAW ? vocabulary - 1 - id : rank_of(scores.at[id], id);
        if (rank >> shift >> 4 != prefix)
            continue;
        float weight = weight_of(id), measure = stage == TOP_K ? sign(weight) : weight;
        uvec4 digit = uvec4(uint(rank >> shift) & 15);
        UNROLLED(i, 4)
            sums[i] += measure * vec4(equal(digit, 4 * i + uvec4(0, 1, 2, 3)));
    }
    UNROLLED(i, 4)
        sums[i] = team_sum(sums[i], THREADS);
    return sums;
}

/* The rank, going down, at which the running measure reaches `wanted`, or for a draw passes it; or
 * else the last that has any. */
uint64_t find(uint stage, float wanted)
{
    uint64_t prefix = 0;
    for (uint bits = id_bits + (stage == DRAW ? 0 : 32); bits > 0; bits -= 4) {
        mat4 sums = histogram(stage, prefix, bits - 4);
        uint digit = 0;
        float left = wanted;
        bool found = false;
        UNROLLED(down, 16) {
            float sum = sums[3 - down / 4][3 - down % 4];
            if (!found && sum > 0) {
                digit = 15 - down;
                wanted = left;
                found = stage == DRAW ? sum > left : sum >= left;
                left -= sum;
            }
        }
        prefix = prefix << 4 | digit;
    }
    return prefix;
}

uint choose()
{
    if (draw.temperature == 0) {
        float lowest_id = LOWEST;
        EACH_TOKEN(id)
            lowest_id = scores.at[id] == best ? max(lowest_id, -float(id)) : lowest_id;
        return uint(-team_max(lowest_id, THREADS));
    }
    uint64_t found = 0;
    [[dont_unroll]] for (uint stage = TOP_K; stage <= DRAW; stage++) {
        if (stage == TOP_K ? draw.top_k == 0
                           : stage == TOP_P && (draw.top_p == 0 || draw.top_p >= 1))
            continue;
        least = stage == DRAW ? draw.min_p : 0;
        float fraction = stage == TOP_P ? draw.top_p : draw.uniform_;
        cut = found = find(stage, stage == TOP_K ? draw.top_k : fraction * total_weight());
    }
    return vocabulary - 1 - uint(found);
}

void main()
{
    uint index = WORKGROUP_INDEX;
    if (index >= push.n_groups)
        return;
    draw = Draws(PARAMS.draws).at[index];
    if (draw.logits == 0)
        return;
    vocabulary = PARAMS.vocabulary;
    id_bits = divide_up(findMSB(vocabulary) + 1, 4) * 4;
    scores = Floats(place(PARAMS.scores, index, vocabulary, 0));

    /* The best score, the highest logit, whether any score is invalid, and if any is finite. */
    vec4 peaks = vec4(LOWEST, LOWEST, 0, 0);
    EACH_TOKEN(id) {
        float score = scores.at[id] = score_of(id);
        uint bits = floatBitsToUint(score);
        peaks = max(peaks, vec4(score, Floats(draw.logits).at[id],
                                is_nan(score) || bits == INFINITY_BITS,
                                (bits & ~SIGN) < INFINITY_BITS));
    }
    peaks = team_reduce(true, peaks, THREADS);
    best = peaks.x;

    GpuSampled drawn = GpuSampled(-1, 0);
    if (peaks.z == 0 && peaks.w != 0) {
        float sum = 0;
        EACH_TOKEN(id)
            sum += exp(Floats(draw.logits).at[id] - peaks.y);
        drawn.token = int(choose());
        drawn.logprob =
            Floats(draw.logits).at[drawn.token] - peaks.y - log(team_sum(sum, THREADS));
    }
    if (THREAD == 0)
        Results(PARAMS.drawn).at[index] = drawn;
}
