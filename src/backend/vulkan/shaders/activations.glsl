/* Elementwise arithmetic. Built-in tanh() overflows on some drivers, and there is no log1p(). */

float sigmoid(float x)
{
    return 1 / (1 + exp(min(-x, 80)));
}

/* The chance that a standard normal is below x, to 1e-7 (Abramowitz and Stegun, 26.2.17). */
float normal_below(float x)
{
    float t = 1 / (1 + 0.2316419 * abs(x));
    float series =
        t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))));
    float tail = 0.39894228 * exp(-0.5 * min(x * x, 160)) * series;
    return x < 0 ? tail : 1 - tail;
}

float softplus(float x)
{
    float e = exp(-abs(x));
    float small = e < 0.03 ? e * (1 - e * (0.5 - e * (1.0 / 3 - e / 4))) : log(1 + e);
    return max(x, 0) + small;
}

float hyperbolic_tangent(float x)
{
    float square = x * x;
    return square < 0.01 ? x * (1 - square * (1.0 / 3 - square * (2.0 / 15)))
                         : 2 * sigmoid(2 * x) - 1;
}

float activate(uint activation, float x)
{
    if (activation == ACT_NONE || is_nan(x))
        return x;
    switch (activation) {
    case ACT_SIGMOID:
        return sigmoid(x);
    case ACT_TANH:
        return hyperbolic_tangent(x);
    case ACT_SILU:
        return x * sigmoid(x);
    case ACT_RELU_SQUARED:
        return x < 0 ? 0 : x * x;
    case ACT_RWKV7_DECAY:
        return -exp(-0.5) * sigmoid(x);
    case ACT_NEGATIVE_EXP:
        return -exp(x);
    case ACT_RELU:
        return max(x, 0);
    case ACT_GELU: /* (1 + tanh y) / 2 is sigmoid(2 y). */
        return x * sigmoid(x * (1.5957691216 + 0.07135481627 * x * x));
    case ACT_GELU_ERF:
        return x * normal_below(x);
    case ACT_SIGNED_SQRT:
        return sign(x) * sqrt(max(abs(x), 1e-6));
    default:
        return softplus(x);
    }
}

/* These two may run alone or folded into a product, and `precise` makes them round the same. */

vec4 normalised(vec4 x, vec2 mean_and_factor, vec4 gain, vec4 bias)
{
    precise vec4 y = (x - mean_and_factor.x) * mean_and_factor.y * gain + bias;
    return y;
}

vec4 blended(vec4 from, vec4 to, vec4 fraction)
{
    precise vec4 y = from + fraction * (to - from);
    return y;
}
