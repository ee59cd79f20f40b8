/* Sums and maxima over teams: runs of `lanes` threads, a power of two. Every thread of the
 * workgroup makes the call, and all of a team get the same result. */

shared vec4 exchanged[THREADS];

vec4 combine(bool highest, vec4 a, vec4 b)
{
    return highest ? max(a, b) : a + b;
}

vec4 team_reduce(bool highest, vec4 x, uint lanes)
{
#if SUBGROUPS
    if (lanes >= SUBGROUP_SIZE) {
        x = highest ? subgroupMax(x) : subgroupAdd(x);
    } else {
        UNROLLED(bit, 6)
            if (2 << bit < SUBGROUP_SIZE && 1 << bit < lanes)
                x = combine(highest, x, subgroupShuffleXor(x, 1 << bit));
    }
#endif
    /* Beyond the subgroup, each round joins eight results through shared memory. */
    for (uint stride = SUBGROUP_SIZE; stride < lanes; stride *= 8) {
        uint joined = min(8, lanes / stride), first = THREAD & ~((joined - 1) * stride);
        barrier();
        exchanged[THREAD] = x;
        barrier();
        x = exchanged[first];
        for (uint i = 1; i < joined; i++)
            x = combine(highest, x, exchanged[first + i * stride]);
    }
    return x;
}

vec4 team_sum(vec4 x, uint lanes)
{
    return team_reduce(false, x, lanes);
}

float team_sum(float x, uint lanes)
{
    return team_reduce(false, vec4(x, 0, 0, 0), lanes).x;
}

float team_max(float x, uint lanes)
{
    return team_reduce(true, vec4(x, 0, 0, 0), lanes).x;
}

/* The mean that a norm takes off `size` floats, or 0, and the factor that follows. */
vec2 norm_of(Floats x, uint size, bool centred, float epsilon, uint lanes)
{
    float mean = 0, squares = 0;
    if (centred) {
        for (uint i = THREAD % lanes; i < size; i += lanes)
            mean += x.at[i];
        mean = team_sum(mean, lanes) / size;
    }
    for (uint i = THREAD % lanes; i < size; i += lanes)
        squares += (x.at[i] - mean) * (x.at[i] - mean);
    return vec2(mean, inversesqrt(team_sum(squares, lanes) / size + epsilon));
}
