/* GPU_ATTEND and GPU_ATTEND_TILED, on ordinary and latent caches. A workgroup takes QUERIES queries
 * that share a cached head through one split, WORKGROUP keys at a time, with a running maximum and
 * total. Its queries are the heads of one row, or when tiled, of consecutive rows. */
#version 450
#include "base.glsl"
#include "bytes.glsl"
#include "cache.glsl"
#include "team.glsl"

PARAMETERS(GpuAttend)
layout(constant_id = CONSTANT_A) const uint QUERIES = 8;      /* A power of two, up to 16. */
layout(constant_id = CONSTANT_B) const uint QUERY_QUADS = 32; /* With any rotated part. */
layout(constant_id = CONSTANT_C) const uint VALUE_LANES = 32; /* Quads summed, as a power of two. */

/* Threads lie along the values. Those left over take other keys, and too few go round again. */
const uint VALUE_ROUNDS = (VALUE_LANES + WORKGROUP - 1) / WORKGROUP;
const uint KEY_STEP = (WORKGROUP + VALUE_LANES - 1) / VALUE_LANES;
const uint TEAM = WORKGROUP / QUERIES; /* For each query's softmax. */
const uint NO_KEY = ~0u;

shared vec4 queries[QUERIES * QUERY_QUADS];
shared float shares[QUERIES * WORKGROUP], fadings[QUERIES];
shared uint positions[WORKGROUP]; /* Of the keys in hand, or NO_KEY. */
vec4 sums[VALUE_ROUNDS * QUERIES];

/* Queries of one span, numbered by row and then by head among the `sharing` of a cached head. */
struct Task {
    GpuAttend a;
    uint cached_head, sharing, split, summed;
    uint first, count;
    GpuSpan span;
};

uint row_of(Task task, uint q)
{
    return (task.first + min(q, task.count - 1)) / task.sharing;
}

/* Among all rows' heads. */
uint head_of(Task task, uint q)
{
    uint within = (task.first + min(q, task.count - 1)) % task.sharing;
    return row_of(task, q) * task.a.heads + task.cached_head * task.sharing + within;
}

uint64_t result_of(Task task, uint64_t results, uint q, uint size)
{
    return place(results, head_of(task, q) * task.a.n_splits + task.split, size, 0);
}

uint position_of(Task task, uint q)
{
    return task.span.position + row_of(task, q) - task.span.first_row;
}

/* The first position that a query at `position` sees, and the one after its last. */
uvec2 view_from(Task task, uint position)
{
    if (task.a.cache.of_source != 0)
        return uvec2(0, task.span.source_length);
    uint end = position + 1, window = task.a.window;
    return uvec2(window != 0 && end > window ? end - window : 0,
                 task.a.unmasked != 0 ? task.span.position + task.span.n_rows : end);
}

bool sees(uvec2 view, uint position)
{
    return position >= view.x && position < view.y;
}

/* The position of key number `key` of a row that has chosen blocks. */
uint chosen_position(Task task, uint key)
{
    uint size = task.a.block_size, start = task.a.skipped_keys;
    uint tail = (position_of(task, 0) + 1 - start) / size, run = key / size;
    if (run == 0)
        return start + tail * size + key;
    float block = Floats(place(task.a.chosen, row_of(task, 0), task.a.n_chosen, 0)).at[run - 1];
    return block >= 0 && block < tail ? start + uint(block) * size + key % size : NO_KEY;
}

uint64_t run_at(Task task, uint position, bool is_value)
{
    GpuCache cache = task.a.cache;
    return cached_run(cache, page_table(cache, task.span), position, task.cached_head, is_value);
}

void stage_queries(Task task)
{
    GpuCache cache = task.a.cache;
    uint key_quads = divide_up(cache.key_size, 4);
    for (uint i = THREAD; i < QUERIES * QUERY_QUADS; i += WORKGROUP) {
        uint head = head_of(task, i / QUERY_QUADS), quad = i % QUERY_QUADS;
        bool rotated = quad >= key_quads;
        uint size = rotated ? cache.value_size : cache.key_size;
        uint64_t query = place(rotated ? task.a.rotated_queries : task.a.queries, head, size, 0);
        queries[i] = task.a.scale * load_floats(query, rotated ? quad - key_quads : quad, size);
    }
}

/* Each thread scores one key. */
void score(Task task, uint position)
{
    GpuCache cache = task.a.cache;
    float scores[QUERIES];
    UNROLLED(q, QUERIES)
        scores[q] = 0;
    uint at = 0;
    for (uint part = 0; part <= cache.latent; part++) {
        uint64_t run = run_at(task, position, part == 1);
        uint size = part == 1 ? cache.value_size : cache.key_size;
        for (uint quad = 0; 4 * quad < size; quad++, at++) {
            vec4 key = load_cached(run, quad, size);
            UNROLLED(q, QUERIES)
                scores[q] += dot(key, queries[q * QUERY_QUADS + at]);
        }
    }
    UNROLLED(q, QUERIES)
        shares[q * WORKGROUP + THREAD] = scores[q];
}

float position_bias(Task task, uint q, uint position)
{
    int reach = int(task.a.reach), ahead = clamp(int(position - position_of(task, q)), -reach, reach);
    uint head = head_of(task, q) % task.a.heads;
    return Floats(task.a.position_bias).at[head * (2 * reach + 1) + reach + ahead];
}

/* Turns the scores of the keys that the team's query sees into shares, and the rest into 0. */
void weigh(Task task, inout vec2 weight)
{
    uint q = THREAD / TEAM, lane = THREAD % TEAM;
    uvec2 view = view_from(task, position_of(task, q));
    float highest = weight.y != 0 ? weight.x : LOWEST, added = 0;
    for (uint key = lane; key < WORKGROUP; key += TEAM) {
        uint position = positions[key];
        if (sees(view, position)) {
            float score = shares[q * WORKGROUP + key];
            if (task.a.position_bias != 0)
                score += position_bias(task, q, position);
            score = position < task.a.skipped_keys ? -1e30 : score;
            shares[q * WORKGROUP + key] = score;
            highest = max(highest, score);
        }
    }
    highest = team_max(highest, TEAM);
    for (uint key = lane; key < WORKGROUP; key += TEAM) {
        float share = sees(view, positions[key]) ? exp(shares[q * WORKGROUP + key] - highest) : 0;
        shares[q * WORKGROUP + key] = share;
        added += share;
    }
    float fading = weight.y != 0 ? exp(weight.x - highest) : 0;
    weight.y = weight.y * fading + team_sum(added, TEAM);
    weight.x = weight.y != 0 ? highest : 0;
    if (lane == 0)
        fadings[q] = fading;
}

uint value_quad(uint turn)
{
    return THREAD % VALUE_LANES + turn * WORKGROUP;
}

void add_values(Task task, uint n_keys)
{
    UNROLLED(i, VALUE_ROUNDS * QUERIES)
        sums[i] *= fadings[i % QUERIES];
    for (uint key = THREAD / VALUE_LANES; key < n_keys; key += KEY_STEP) {
        uint position = positions[key];
        uint64_t run = 0;
        if (position != NO_KEY)
            run = run_at(task, position, task.a.cache.latent == 0);
        UNROLLED(turn, VALUE_ROUNDS) {
            vec4 value = vec4(0);
            if (position != NO_KEY && 4 * value_quad(turn) < task.summed)
                value = load_cached(run, value_quad(turn), task.summed);
            UNROLLED(q, QUERIES) {
                /* A key out of view has a share of 0, which would not stop a NaN in its value. */
                float share = shares[q * WORKGROUP + key];
                if (share != 0)
                    sums[turn * QUERIES + q] += share * value;
            }
        }
    }
}

/* Joins the threads that took different keys, and adds what an earlier launch left, faded. */
void store_sum(Task task, uint q, uint quad)
{
    uint64_t result = result_of(task, task.a.sums, q, task.summed);
    vec4 sum = vec4(0);
    if (task.a.first_key != 0)
        sum = fadings[q] * load_floats(result, quad, task.summed);
    for (uint other = THREAD; other < WORKGROUP; other += VALUE_LANES)
        sum += exchanged[other];
    store_floats(result, quad, task.summed, sum);
}

void store_sums(Task task)
{
    for (uint i = 0; i < VALUE_ROUNDS * QUERIES; i++) {
        uint q = i % QUERIES, quad = value_quad(i / QUERIES);
        barrier();
        exchanged[THREAD] = sums[0];
        barrier();
        UNROLLED(later, VALUE_ROUNDS * QUERIES - 1) /* So that no index is computed. */
            sums[later] = sums[later + 1];
        /* Not a `continue`, after which a subgroup need not be whole at the next barrier. */
        if (q < task.count && THREAD < VALUE_LANES)
            store_sum(task, q, quad);
    }
}

void attend(Task task)
{
    /* What any of the queries sees, as positions and then as the numbers of keys. */
    uvec2 view = uvec2(view_from(task, position_of(task, 0)).x,
                       view_from(task, position_of(task, QUERIES)).y);
    uint base = view_from(task, task.span.position).x / GPU_PAGE_TOKENS * GPU_PAGE_TOKENS;
    uvec2 keys = view - base;
    if (task.a.chosen != 0) {
        uint size = task.a.block_size;
        keys = uvec2(0, (min((position_of(task, 0) + 1) / size, task.a.n_chosen) + 1) * size);
    }
    uint start = task.a.first_key + task.split * task.a.split_keys;
    uint end = min(start + task.a.split_keys, keys.y), q = THREAD / TEAM;
    Floats stored = Floats(result_of(task, task.a.weights, q, 2));
    vec2 earlier = vec2(0);
    if (task.a.first_key != 0)
        earlier = vec2(stored.at[0], stored.at[1]);

    vec2 weight = earlier;
    UNROLLED(i, VALUE_ROUNDS * QUERIES)
        sums[i] = vec4(0);
    stage_queries(task);
    for (uint first = max(start, keys.x); first < end; first += WORKGROUP) {
        uint n_keys = min(WORKGROUP, end - first), position = NO_KEY;
        if (THREAD < n_keys)
            position = task.a.chosen != 0 ? chosen_position(task, first + THREAD)
                                          : base + first + THREAD;
        barrier();
        positions[THREAD] = sees(view, position) ? position : NO_KEY;
        if (sees(view, position))
            score(task, position);
        barrier();
        weigh(task, weight);
        barrier();
        add_values(task, n_keys);
    }
    meet();
    if (THREAD % TEAM == 0 && q < task.count) {
        fadings[q] = earlier.y != 0 ? exp(earlier.x - weight.x) : 0;
        stored.at[0] = weight.x;
        stored.at[1] = weight.y;
    }
    store_sums(task);
}

void main()
{
    uint index = WORKGROUP_INDEX;
    if (index >= push.n_groups)
        return;
    Task task;
    GpuAttend a = task.a = PARAMS;
    task.sharing = a.heads / a.cache.heads;
    task.summed = a.cache.latent != 0 ? a.cache.key_size : a.cache.value_size;

    /* No workgroup crosses a multiple of push.count queries: those of one row, or of all. */
    uint within = take(index, divide_up(push.count, QUERIES)) * QUERIES;
    task.cached_head = take(index, a.cache.heads);
    task.split = take(index, a.n_splits);
    task.first = index * push.count + within;
    uint end = task.first + min(QUERIES, push.count - within);
    /* Tested last: lavapipe 26 runs a body once more with no lanes, and follows its addresses. */
    do {
        GpuSpan span = Spans(a.rows.spans).at[Rows(a.rows.rows).at[task.first / task.sharing].span];
        task.count = min(end, (span.first_row + span.n_rows) * task.sharing) - task.first;
        task.span = span;
        attend(task);
        task.first += task.count;
    } while (task.first < end);
}
