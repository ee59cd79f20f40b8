/* All recurrences, as one:
 *
 *     S <- diag(w) S + restore (probe^T S) + k v^T
 *
 * and y = S^T r, which WKV-6 reads before the update and the others after it. WKV-6 and Mamba-2
 * have no middle term.
 *
 * Value channels are independent, so a workgroup takes a strip of them. A team holds four columns
 * of the state in registers, LANE_KEYS rows to each lane. */

layout(constant_id = CONSTANT_B) const uint RECURRENCE = GPU_OP_WKV7;
layout(constant_id = CONSTANT_C) const uint KEY_LANES = 8;

const bool READS_FIRST = RECURRENCE == GPU_OP_WKV6;
const bool ERASES = !READS_FIRST && RECURRENCE != GPU_OP_MAMBA2;
const uint STRIP = THREADS / KEY_LANES; /* Quads of values. */

/* Four keys' part in one token. */
struct Terms {
    vec4 r, w, k, probe, restore;
};

/* A decay near 1 compounds over thousands of tokens, so there exp() is not accurate enough. */
vec4 decay_of(vec4 x)
{
    vec4 series = 1 + x * (1 + x * (0.5 + x * (1.0 / 6 + x * (1.0 / 24))));
    return mix(exp(x), series, lessThan(abs(x), vec4(0.05)));
}

vec4 load_keyed(GpuScan s, uint operand, uint row, uint head, uint quad)
{
    uint first = head * s.key_heads / s.heads * s.key_size;
    return load_floats(place(s.in_[operand], row, s.key_heads * s.key_size, first), quad,
                       s.key_size);
}

float load_of_head(GpuScan s, uint operand, uint row, uint head)
{
    return Floats(place(s.in_[operand], row, s.heads, head)).at[0];
}

Terms load_terms(GpuScan s, uint row, uint head, uint quad)
{
    Terms t = Terms(load_keyed(s, GPU_IN_R, row, head, quad), vec4(0),
                    load_keyed(s, GPU_IN_K, row, head, quad), vec4(0), vec4(0));
    if (RECURRENCE == GPU_OP_DELTA_RULE || RECURRENCE == GPU_OP_MAMBA2)
        t.w = decay_of(vec4(load_of_head(s, GPU_IN_LOG_DECAY, row, head)));
    else
        t.w = decay_of(load_keyed(s, GPU_IN_LOG_DECAY, row, head, quad));
    if (RECURRENCE == GPU_OP_DELTA_RULE || RECURRENCE == GPU_OP_KDA) {
        t.probe = -t.w * t.k;
        t.k *= load_of_head(s, GPU_IN_RATE, row, head);
        t.restore = t.k;
    } else if (RECURRENCE == GPU_OP_MAMBA2) {
        t.k *= load_of_head(s, GPU_IN_RATE, row, head);
    } else if (RECURRENCE == GPU_OP_WKV7) {
        t.probe = -load_keyed(s, GPU_IN_ERASE_KEY, row, head, quad);
        t.restore = -t.probe * load_keyed(s, GPU_IN_RATE, row, head, quad);
    }
    return t;
}

/* A head's run in a row of values or of results. */
uint64_t values_of(GpuScan s, uint64_t rows, uint row, uint head)
{
    return place(rows, row, s.heads * s.value_size, head * s.value_size);
}

/* One thread's part of a head. Each matrix has four keys for columns. */
struct StateTile {
    uint head, quad;
    mat4 state[LANE_KEYS / 4];
};

uint key_quad(uint i)
{
    return THREAD % KEY_LANES + i * KEY_LANES;
}

uint64_t state_row(GpuScan s, uint64_t slot, uint head, uint key)
{
    return place(slot, head * s.key_size + key, s.value_size, s.slot);
}

StateTile load_state(GpuScan s, uint64_t slot, uint head, uint strip)
{
    StateTile h;
    h.head = head;
    h.quad = strip * STRIP + THREAD / KEY_LANES;
    UNROLLED(j, LANE_KEYS) {
        uint key = 4 * key_quad(j / 4) + j % 4;
        h.state[j / 4][j % 4] =
            load_floats(state_row(s, slot, head, key), h.quad, key < s.key_size ? s.value_size : 0);
    }
    return h;
}

void store_state(GpuScan s, uint64_t slot, StateTile h)
{
    UNROLLED(j, LANE_KEYS) {
        uint key = 4 * key_quad(j / 4) + j % 4;
        store_floats(state_row(s, slot, h.head, key), h.quad, key < s.key_size ? s.value_size : 0,
                     h.state[j / 4][j % 4]);
    }
}

mat4 decayed(mat4 state, vec4 w)
{
    return mat4(state[0] * w.x, state[1] * w.y, state[2] * w.z, state[3] * w.w);
}

void advance(GpuScan s, uint row, inout StateTile h)
{
    Terms t[LANE_KEYS / 4];
    vec4 v = load_floats(values_of(s, s.in_[GPU_IN_V], row, h.head), h.quad, s.value_size);
    vec4 recalled = vec4(0), y = vec4(0);
    UNROLLED(i, LANE_KEYS / 4) {
        t[i] = load_terms(s, row, h.head, key_quad(i));
        recalled += h.state[i] * (ERASES ? t[i].probe : t[i].r);
    }
    if (ERASES || READS_FIRST)
        recalled = team_sum(recalled, KEY_LANES);
    UNROLLED(i, LANE_KEYS / 4) {
        h.state[i] = decayed(h.state[i], t[i].w) + outerProduct(v, t[i].k);
        if (ERASES)
            h.state[i] += outerProduct(recalled, t[i].restore);
        y += h.state[i] * t[i].r;
    }
    y = READS_FIRST ? recalled : team_sum(y, KEY_LANES);
    if (THREAD % KEY_LANES == 0)
        store_floats(values_of(s, s.out_, row, h.head), h.quad, s.value_size, y);
}
