#include "grammar/automaton.h"

enum {
    MAX_STATES = 1 << 12,
    MAX_EXPLORING_STEPS = 1 << 21,
    MAX_COUNTED_STATES = 1 << 14, /* Pairs of a state and a length. */
};

/* A run of characters that no set of the patterns divides. It ends where the next begins. */
typedef struct Interval {
    int32_t first;
    /* Each of these is the first interval that the patterns cannot tell from this one: as the next
     * character, and as the previous one. */
    uint32_t ahead, behind;
    uint32_t target; /* Where it leads from the state that is being explored, or UNBOUNDED. */
} Interval;

typedef struct StateKey {
    Language rest;
    int32_t before;
} StateKey;

typedef struct State {
    size_t first_edge, end_edge;
    bool accepts;
    uint32_t distance; /* The fewest characters to a state that accepts, or UNBOUNDED. */
    uint32_t layer;    /* The last layer that lists it, plus one. */
    NodeId node, earlier_node;
} State;

typedef struct Edge {
    NodeId character; /* A rule. */
    uint32_t target;
} Edge;

typedef struct Automaton {
    GrammarBuilder *b;
    Spelling spelling;
    Languages languages;
    Interval *intervals;
    size_t n_intervals, intervals_capacity;
    Interner keys; /* Of the states. */
    State *states;
    size_t states_capacity;
    Edge *edges;
    size_t n_edges, edges_capacity;
    Interner sets; /* The ranges of each rule in `rules`. */
    NodeId *rules;
    size_t rules_capacity;
    RangeList ranges;
} Automaton;

/* ---- The alphabet ---- */

typedef void SetVisitor(Automaton *a, CharacterSet set, bool is_behind);

static void visit_sets(Automaton *a, const RegexBranch *branch, bool is_behind, SetVisitor *visit)
{
    for (; branch; branch = branch->next)
        for (const RegexItem *item = branch->first; item && !a->b->status; item = item->next) {
            if (item->kind == ITEM_CHARACTER)
                visit(a, item->set, is_behind);
            else
                visit_sets(a, item->group, item->kind == ITEM_LOOKBEHIND, visit);
        }
}

static void cut_at(Automaton *a, int32_t first)
{
    if (!RESERVE(a->intervals, a->intervals_capacity, a->n_intervals + 1))
        grammar_fail_memory(a->b);
    else if (first <= LAST_CHARACTER && grammar_spend(a->b, 1))
        a->intervals[a->n_intervals++] = (Interval){first};
}

static void cut_around(Automaton *a, CharacterSet set, bool is_behind)
{
    (void)is_behind;
    for (size_t i = 0; i < set.count; i++) {
        cut_at(a, set.ranges[i].first);
        cut_at(a, set.ranges[i].last + 1);
    }
}

/* Splits each class of intervals into those inside the set and those outside. An interval that
 * differs from the first of its class joins the class that `target` of that first one holds. */
static void split_classes(Automaton *a, CharacterSet set, bool is_behind)
{
    if (!grammar_spend(a->b, 1 + a->n_intervals / 4))
        return;
    for (uint32_t i = 0; i < a->n_intervals; i++) {
        Interval *interval = &a->intervals[i];
        uint32_t *first = is_behind ? &interval->behind : &interval->ahead;
        Interval *leader = &a->intervals[*first];
        interval->target = UNBOUNDED;
        if (character_set_has(set, interval->first) == character_set_has(set, leader->first))
            continue;
        if (leader->target == UNBOUNDED)
            leader->target = i;
        *first = leader->target;
    }
}

static void refine(Automaton *a, CharacterSet set, bool is_behind)
{
    split_classes(a, set, false);
    if (is_behind)
        split_classes(a, set, true);
}

static int by_first(const void *a, const void *b)
{
    return ((const Interval *)a)->first - ((const Interval *)b)->first;
}

static void make_alphabet(Automaton *a, const TextTest *tests, size_t n_tests)
{
    cut_at(a, 0);
    for (size_t i = 0; i < n_tests; i++)
        visit_sets(a, tests[i].regex->branches, false, cut_around);
    if (!a->n_intervals)
        return;
    qsort(a->intervals, a->n_intervals, sizeof *a->intervals, by_first);
    size_t n_kept = 1;
    for (size_t i = 1; i < a->n_intervals; i++)
        if (a->intervals[i].first != a->intervals[n_kept - 1].first)
            a->intervals[n_kept++] = a->intervals[i];
    a->n_intervals = n_kept;
    for (size_t i = 0; i < n_tests; i++)
        visit_sets(a, tests[i].regex->branches, false, refine);
}

/* ---- States and edges ---- */

static uint32_t state_of(Automaton *a, StateKey key)
{
    size_t n_known = a->keys.count;
    uint32_t state;
    if (!RESERVE(a->states, a->states_capacity, n_known + 1))
        grammar_fail_memory(a->b);
    if (key.rest == NO_TEXT || !grammar_intern(a->b, &a->keys, &key, sizeof key, &state))
        return UNBOUNDED;
    if (state == n_known) {
        bool accepts = language_after(&a->languages, key.rest, key.before, TEXT_EDGE) == ANY_TEXT;
        a->states[state] = (State){.accepts = accepts, .distance = accepts ? 0 : UNBOUNDED};
    }
    return state;
}

/* A rule for the intervals that lead where `first` does. It marks them as leading nowhere. */
static NodeId take_characters(Automaton *a, size_t first)
{
    uint32_t target = a->intervals[first].target, index;
    a->ranges.count = 0;
    for (size_t i = first; i < a->n_intervals; i++) {
        if (a->intervals[i].target != target)
            continue;
        a->intervals[i].target = UNBOUNDED;
        range_list_add(a->b, &a->ranges, a->intervals[i].first,
                       i + 1 < a->n_intervals ? a->intervals[i + 1].first - 1 : LAST_CHARACTER);
    }
    range_list_merge(&a->ranges);
    size_t n_known = a->sets.count;
    if (!RESERVE(a->rules, a->rules_capacity, n_known + 1))
        return grammar_fail_memory(a->b);
    if (!grammar_spend(a->b, a->n_intervals / 16) ||
        !grammar_intern(a->b, &a->sets, a->ranges.items, a->ranges.count * sizeof(CodeRange),
                        &index))
        return NEVER;
    if (index == n_known)
        a->rules[index] = grammar_character(a->b, (CharacterSet){a->ranges.items, a->ranges.count},
                                            a->spelling, DONE);
    return a->rules[index];
}

static void explore(Automaton *a, size_t state)
{
    StateKey key = *(const StateKey *)a->keys.keys[state].bytes;
    for (size_t i = 0; i < a->n_intervals; i++) {
        Interval *interval = &a->intervals[i];
        if (interval->ahead != i) {
            interval->target = a->intervals[interval->ahead].target;
            continue;
        }
        Language rest = language_after(&a->languages, key.rest, key.before, interval->first);
        interval->target = state_of(a, (StateKey){rest, a->intervals[interval->behind].first});
    }
    a->states[state].first_edge = a->n_edges;
    for (size_t i = 0; i < a->n_intervals && !a->b->status; i++) {
        Edge edge = {.target = a->intervals[i].target};
        if (edge.target == UNBOUNDED || !(edge.character = take_characters(a, i)))
            continue;
        if (RESERVE(a->edges, a->edges_capacity, a->n_edges + 1))
            a->edges[a->n_edges++] = edge;
        else
            grammar_fail_memory(a->b);
    }
    a->states[state].end_edge = a->n_edges;
}

/* Most edges lead to later states, so a backward pass settles most distances. */
static void measure_distances(Automaton *a)
{
    for (bool changed = true; changed && grammar_spend(a->b, a->n_edges / 8);) {
        changed = false;
        for (size_t i = a->keys.count; i-- > 0;) {
            State *state = &a->states[i];
            for (size_t e = state->first_edge; e < state->end_edge; e++) {
                uint32_t beyond = a->states[a->edges[e].target].distance;
                if (beyond != UNBOUNDED && beyond + 1 < state->distance) {
                    state->distance = beyond + 1;
                    changed = true;
                }
            }
        }
    }
}

/* ---- From states to nodes ---- */

/* Each edge goes on at the `node` of its target. */
static NodeId state_node(Automaton *a, const State *state, NodeId end)
{
    NodeId any = state->accepts ? end : NEVER;
    for (size_t e = state->first_edge; e < state->end_edge; e++) {
        Edge edge = a->edges[e];
        any = grammar_either(a->b, any,
                             grammar_call(a->b, edge.character, a->states[edge.target].node));
    }
    return any;
}

static int by_distance(const void *first, const void *second, void *states)
{
    const State *all = states;
    uint32_t a = all[*(const uint32_t *)first].distance,
             b = all[*(const uint32_t *)second].distance;
    return (a > b) - (a < b);
}

/* Gives each state a node for texts of any length. The states nearest to the end come first, so
 * that a shortest way never passes a declared node, which would count as a level of nesting. */
static void build_cycles(Automaton *a, NodeId next)
{
    uint32_t *order = mem_alloc(a->keys.count, sizeof *order);
    if (!order) {
        grammar_fail_memory(a->b);
        return;
    }
    size_t count = 0;
    for (uint32_t i = 0; i < a->keys.count; i++)
        if (a->states[i].distance != UNBOUNDED) {
            a->states[i].node = grammar_declare(a->b);
            order[count++] = i;
        }
    sort_with(order, count, sizeof *order, by_distance, a->states);
    for (size_t i = 0; i < count; i++) {
        State *state = &a->states[order[i]];
        NodeId node = state_node(a, state, next);
        grammar_define(a->b, state->node, node);
        state->node = node;
    }
    free(order);
}

enum { END_OF_LAYER = -1 };

static void list_state(Automaton *a, IdList *layers, int32_t state)
{
    if (grammar_spend(a->b, 1) && id_list_append(layers, state, NULL))
        grammar_fail_memory(a->b);
}

/* Lists the states that texts of each length reach, for as long as the length matters. Returns the
 * last length. */
static uint32_t list_layers(Automaton *a, Count length, IdList *layers)
{
    uint32_t last = length.most == UNBOUNDED ? length.least : length.most, layer = 0;
    list_state(a, layers, 0);
    for (size_t start = 0; layer < last && start < layers->count && !a->b->status; layer++) {
        size_t end = layers->count;
        if (layer > length.least && end > MAX_COUNTED_STATES)
            break;
        list_state(a, layers, END_OF_LAYER);
        for (; start < end; start++) {
            const State *state = &a->states[layers->ids[start]];
            for (size_t e = state->first_edge; e < state->end_edge; e++) {
                State *target = &a->states[a->edges[e].target];
                if (target->layer == layer + 1 || target->distance >= length.most - layer)
                    continue;
                target->layer = layer + 1;
                list_state(a, layers, (int32_t)a->edges[e].target);
            }
        }
        start++;
    }
    return layer;
}

/* Builds the layers from the last to the first. Only the states of the layer that follows have a
 * `node`. */
static NodeId build_layers(Automaton *a, Count length, NodeId next)
{
    IdList layers = {0};
    uint32_t layer = list_layers(a, length, &layers);
    bool is_open = length.most == UNBOUNDED;
    if (is_open)
        build_cycles(a, next);
    for (size_t end = layers.count; !a->b->status; layer--, is_open = false) {
        size_t start = end;
        for (; start > 0 && layers.ids[start - 1] != END_OF_LAYER; start--) {
            State *state = &a->states[layers.ids[start - 1]];
            state->earlier_node =
                is_open ? state->node : state_node(a, state, layer >= length.least ? next : NEVER);
        }
        grammar_spend(a->b, a->keys.count / 64);
        for (size_t i = 0; i < a->keys.count; i++) {
            a->states[i].node = a->states[i].earlier_node;
            a->states[i].earlier_node = NEVER;
        }
        if (start == 0)
            break;
        end = start - 1;
    }
    free(layers.ids);
    return a->states[0].node;
}

NodeId automaton_texts(GrammarBuilder *b, const TextTest *tests, size_t n_tests, Count length,
                       Spelling spelling, NodeId next)
{
    Automaton a = {b, spelling, {b}};
    make_alphabet(&a, tests, n_tests);
    state_of(&a, (StateKey){language_of(&a.languages, tests, n_tests), TEXT_EDGE});
    /* The search is breadth first, so the states that it leaves without edges are the farthest. */
    size_t most_steps = b->n_steps + MAX_EXPLORING_STEPS;
    for (size_t i = 0;
         i < min_size(a.keys.count, MAX_STATES) && b->n_steps < most_steps && !b->status; i++)
        explore(&a, i);
    measure_distances(&a);
    NodeId start = a.keys.count && !b->status ? build_layers(&a, length, next) : NEVER;
    languages_free(&a.languages);
    interner_free(&a.keys);
    interner_free(&a.sets);
    free(a.intervals);
    free(a.states);
    free(a.edges);
    free(a.rules);
    free(a.ranges.items);
    return start;
}
