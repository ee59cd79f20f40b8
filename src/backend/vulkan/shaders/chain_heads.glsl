/* The ops of a chain that sum over a head. A team takes each head. */

struct Head {
    uint lanes, first, size; /* The size is 0 for a team that has no head in this round. */
};

/* All threads go round together, since a team's sum is the whole workgroup's call. */
bool next_head(inout uint done, out Head h)
{
    uint size = s.width / s.heads, n_heads = (end - first) / size;
    h.lanes = s.heads == 1 ? THREADS : 32; /* Not by the slice, so that sums keep their order. */
    uint own = done + THREAD / h.lanes;
    h.first = first + own * size;
    h.size = own < n_heads ? size : 0;
    bool more = done < n_heads;
    done += THREADS / h.lanes;
    return more;
}

#define EACH_OF(h, i) for (uint i = h.first + THREAD % h.lanes; i < h.first + h.size; i += h.lanes)

void norm()
{
    Head h;
    for (uint done = 0; next_head(done, h);) {
        vec2 n = norm_of(Floats(place(s.in_[0], row_index, s.width, h.first)), h.size,
                         op_is(GPU_OP_LAYER_NORM), s.scalar, h.lanes);
        EACH_OF(h, i) {
            float gain = s.vector[0] != 0 ? Floats(s.vector[0]).at[i % s.count] : 1;
            float bias = s.vector[1] != 0 ? Floats(s.vector[1]).at[i % s.count] : 0;
            own_row(s.out_[0], s.width).at[i] = normalised(x(i).xxxx, n, gain.xxxx, bias.xxxx).x;
        }
    }
}

void sum_heads()
{
    Head h;
    for (uint done = 0; next_head(done, h);) {
        float sum = 0;
        EACH_OF(h, i)
            sum += x(i);
        sum = team_sum(sum, h.lanes);
        if (h.size != 0 && THREAD % h.lanes == 0)
            own_row(s.out_[0], s.heads).at[h.first / h.size] = sum;
    }
}

void rwkv7_keys()
{
    Floats k_k = Floats(s.vector[0]), k_a = Floats(s.vector[1]);
    Head h;
    for (uint done = 0; next_head(done, h);) {
        float squares = 0;
        EACH_OF(h, i) {
            float erase = x(i) * k_k.at[i];
            squares += erase * erase;
        }
        float factor = inversesqrt(max(team_sum(squares, h.lanes), 1e-24));
        EACH_OF(h, i) {
            float k = x(i), rate = own_row(s.in_[1], s.width).at[i];
            own_row(s.out_[0], s.width).at[i] = k * (1 + (rate - 1) * k_a.at[i]);
            own_row(s.out_[1], s.width).at[i] = k * k_k.at[i] * factor;
        }
    }
}

void wkv_bonus()
{
    Head h;
    for (uint done = 0; next_head(done, h);) {
        float sum = 0;
        EACH_OF(h, i)
            sum += x(i) * own_row(s.in_[1], s.width).at[i] * Floats(s.vector[0]).at[i];
        sum = team_sum(sum, h.lanes);
        EACH_OF(h, i)
            own_row(s.out_[0], s.width).at[i] = sum * own_row(s.in_[2], s.width).at[i];
    }
}
