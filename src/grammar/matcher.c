#include "grammar/matcher.h"

enum {
    /* For one token, in paths looked at. It bounds both time and the memory for new sets. */
    MAX_WORK = 1 << 27,
    WORK_OF_SET = 1024,
    WORK_OF_VISIT = 16,
    SPARE_SETS = 4096, /* Kept for their tables, though the text has left them behind. */
};

typedef struct Visit {
    Path path;
    uint32_t earlier; /* The visit to the same node before this one, plus one. */
} Visit;

static bool has_failed(const Matcher *m)
{
    return m->is_out_of_memory || m->work > MAX_WORK;
}

gander_status matcher_status(const Matcher *m, gander_error *err)
{
    if (m->is_out_of_memory)
        return FAIL_MEMORY(err);
    if (m->work > MAX_WORK)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "the grammar can match this reply in too many ways; simplify its patterns");
    return GANDER_OK;
}

static void append(Matcher *m, PathList *list, Path path)
{
    if (RESERVE(list->paths, list->capacity, list->count + 1))
        list->paths[list->count++] = path;
    else
        m->is_out_of_memory = true;
}

static int compare(uint32_t a, uint32_t b)
{
    return (a > b) - (a < b);
}

static int by_place(const void *first, const void *second)
{
    const Path *a = first, *b = second;
    return a->node != b->node       ? compare(a->node, b->node)
           : a->n_done != b->n_done ? compare(a->n_done, b->n_done)
                                    : compare(a->callers, b->callers);
}

/* The paths must be sorted. */
static Position number_set(Matcher *m, const PathSet *head, const Path *paths, size_t count)
{
    size_t n_known = m->sets.count;
    Position position;
    m->scratch.length = 0;
    text_buffer_append(&m->scratch, (Text){(const char *)head, sizeof *head});
    if (count)
        text_buffer_append(&m->scratch, (Text){(const char *)paths, count * sizeof *paths});
    if (m->scratch.failed || !RESERVE(m->after, m->capacity, n_known + 1) ||
        !intern(&m->sets, m->scratch.bytes, m->scratch.length, &position)) {
        m->is_out_of_memory = true;
        return NOWHERE;
    }
    if (position == n_known) {
        memset(m->after[position], 0xff, sizeof *m->after);
        m->work += WORK_OF_SET;
    }
    return position;
}

static Position make_set(Matcher *m, PathSet *head, Path *paths, size_t count)
{
    if (count)
        qsort(paths, count, sizeof *paths, by_place);
    head->shortest = head->is_complete ? 0 : UNBOUNDED;
    for (const Path *path = paths; path != END_OF(paths, count); path++) {
        uint64_t length = (uint64_t)grammar_shortest(m->grammar, path->node, path->n_done) +
                          matcher_set(m, path->callers)->shortest;
        if (length < head->shortest) {
            head->shortest = (uint32_t)length;
            head->nearest = m->grammar->nodes[path->node].low;
        }
    }
    return number_set(m, head, paths, count);
}

static bool is_first_visit(Matcher *m, Path path)
{
    uint32_t latest = m->latest_visit[path.node];
    if (!latest || latest > m->n_visits || m->visits[latest - 1].path.node != path.node)
        latest = 0;
    m->work += WORK_OF_VISIT;
    for (uint32_t at = latest; at; at = m->visits[at - 1].earlier, m->work++)
        if (by_place(&m->visits[at - 1].path, &path) == 0)
            return false;
    if (!RESERVE(m->visits, m->visits_capacity, m->n_visits + 1)) {
        m->is_out_of_memory = true;
        return false;
    }
    m->visits[m->n_visits++] = (Visit){path, latest};
    m->latest_visit[path.node] = (uint32_t)m->n_visits;
    return true;
}

/* Moves a path on by a node that takes no byte. */
static void follow(Matcher *m, Path path, PathSet *head)
{
    const GrammarNode *node = &m->grammar->nodes[path.node];
    if (node->shortest == UNBOUNDED || !is_first_visit(m, path))
        return;
    switch ((NodeKind)node->kind) {
    case NODE_BYTE:
        append(m, &m->waiting, path);
        break;
    case NODE_EITHER:
        append(m, &m->pending, (Path){node->next, 0, path.callers});
        append(m, &m->pending, (Path){node->other, 0, path.callers});
        break;
    case NODE_REPEAT:
        if (path.n_done >= node->count.least)
            append(m, &m->pending, (Path){node->next, 0, path.callers});
        if (path.n_done < node->count.most) {
            /* Counting stops once it cannot matter, so that positions recur. */
            path.n_done += path.n_done < node->count.least || node->count.most != UNBOUNDED;
            append(m, &m->calls, path);
        }
        break;
    case NODE_DONE:
        head->is_complete |= path.callers == NOWHERE;
        for (size_t i = 0; i < matcher_n_paths(m, path.callers); i++)
            append(m, &m->pending, matcher_set(m, path.callers)->paths[i]);
        break;
    }
}

static int by_rule(const void *a, const void *b, void *nodes)
{
    const GrammarNode *all = nodes;
    return compare(all[((const Path *)a)->node].other, all[((const Path *)b)->node].other);
}

/* Starts each called rule once, for all of its callers. */
static void enter_rules(Matcher *m)
{
    GrammarNode *nodes = m->grammar->nodes;
    Path *calls = m->calls.paths;
    sort_with(calls, m->calls.count, sizeof *calls, by_rule, nodes);
    for (size_t first = 0, end = 0; first < m->calls.count; first = end) {
        NodeId rule = nodes[calls[first].node].other;
        while (end < m->calls.count && nodes[calls[end].node].other == rule)
            end++;
        Position callers = make_set(m, &(PathSet){0}, calls + first, end - first);
        append(m, &m->pending, (Path){rule, 0, callers});
    }
    m->calls.count = 0;
}

/* Where the pending paths come to wait for a byte. */
static Position arrive(Matcher *m, PathSet *head)
{
    m->n_visits = m->waiting.count = m->calls.count = 0;
    while (!has_failed(m) && (m->pending.count || m->calls.count)) {
        if (m->pending.count)
            follow(m, m->pending.paths[--m->pending.count], head);
        else
            enter_rules(m);
    }
    if (has_failed(m) || (!m->waiting.count && !head->is_complete))
        return NOWHERE;
    return make_set(m, head, m->waiting.paths, m->waiting.count);
}

/* Narrows a run of bytes around `byte`, so that it lies all inside or all outside a range. */
static void keep_alike(int run[2], int byte, int low, int high)
{
    const int cuts[] = {low, high + 1};
    for (size_t i = 0; i < COUNT_OF(cuts); i++) {
        if (cuts[i] <= byte && cuts[i] > run[0])
            run[0] = cuts[i];
        if (cuts[i] > byte && cuts[i] <= run[1])
            run[1] = cuts[i] - 1;
    }
}

Position matcher_compute(Matcher *m, Position from, uint8_t byte, bool markup_only)
{
    if (has_failed(m))
        return NOWHERE;
    const PathSet *set = matcher_set(m, from);
    PathSet head = {0};
    int alike[2] = {0, UINT8_MAX}; /* The bytes that lead where this one does. */
    Text fence = m->grammar->fence;
    bool ends_fence = false;
    if (fence.length) {
        uint8_t first = (uint8_t)fence.bytes[0], next = (uint8_t)fence.bytes[set->fence_length];
        keep_alike(alike, byte, first, first);
        keep_alike(alike, byte, next, next);
        size_t length = byte == next ? set->fence_length + 1u : byte == first;
        ends_fence = length == fence.length;
        head.fence_length = ends_fence ? 0 : (uint8_t)length;
    }
    size_t count = matcher_n_paths(m, from);
    m->work += count;
    m->pending.count = 0;
    for (size_t i = 0; i < count; i++) {
        const GrammarNode *node = &m->grammar->nodes[set->paths[i].node];
        keep_alike(alike, byte, node->low, node->high);
        if (byte < node->low || byte > node->high ||
            ((markup_only || ends_fence) && !(node->marks & MARK_MARKUP)))
            continue;
        head.marks |= node->marks;
        append(m, &m->pending, (Path){node->next, 0, set->paths[i].callers});
    }
    Position to = arrive(m, &head);
    for (int other = alike[0]; other <= alike[1] && !markup_only; other++)
        m->after[from][other] = to;
    return to;
}

Position matcher_init(Matcher *m, const gander_grammar *grammar)
{
    *m = (Matcher){grammar, .latest_visit = mem_alloc(grammar->n_nodes, sizeof(uint32_t))};
    m->is_out_of_memory = !m->latest_visit;
    number_set(m, &(PathSet){0}, NULL, 0); /* NOWHERE */
    append(m, &m->pending, (Path){grammar->root});
    return arrive(m, &(PathSet){0});
}

/* A set refers only to earlier ones, so one pass finds those in use, and one copies them. */
bool matcher_settle(Matcher *m, Position *position)
{
    m->work = 0;
    if (m->sets.count < 2 * m->n_kept + SPARE_SETS)
        return false;
    Position *renamed = mem_alloc(m->sets.count, sizeof *renamed);
    if (!renamed) {
        m->is_out_of_memory = true;
        return false;
    }
    const Matcher old = *m;
    renamed[NOWHERE] = renamed[*position] = true;
    for (Position set = *position; set > NOWHERE; set--)
        for (size_t i = 0; renamed[set] && i < matcher_n_paths(&old, set); i++)
            renamed[matcher_set(&old, set)->paths[i].callers] = true;
    Interner forgotten = m->sets;
    m->sets = (Interner){0};
    for (Position set = NOWHERE; set <= *position; set++) {
        m->waiting.count = 0;
        for (size_t i = 0; renamed[set] && i < matcher_n_paths(&old, set); i++) {
            Path path = matcher_set(&old, set)->paths[i];
            append(m, &m->waiting, (Path){path.node, path.n_done, renamed[path.callers]});
        }
        if (renamed[set])
            renamed[set] =
                number_set(m, matcher_set(&old, set), m->waiting.paths, m->waiting.count);
    }
    *position = renamed[*position];
    m->n_kept = m->sets.count;
    m->work = 0;
    interner_free(&forgotten);
    free(renamed);
    return true;
}

void matcher_free(Matcher *m)
{
    interner_free(&m->sets);
    free(m->after);
    free(m->pending.paths);
    free(m->waiting.paths);
    free(m->calls.paths);
    free(m->visits);
    free(m->latest_visit);
    free(m->scratch.bytes);
}
