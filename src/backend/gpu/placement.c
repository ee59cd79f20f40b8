/* Which device gets which layers and weights. */
#include "backend/gpu/members.h"

#include <math.h>

gander_status spread_divide(Spread *spread, size_t n_layers, gander_error *err)
{
    for (Team *team = spread->teams; team < spread->teams + spread->n_teams; team++) {
        double total = 0, before = 0;
        for (size_t i = 0; i < team->n_members; i++)
            total += team->members[i].share;
        for (Member *m = team->members; m < team->members + team->n_members; m++) {
            m->first_layer = (size_t)round((double)n_layers * (before / total));
            before += m->share;
            m->end_layer = (size_t)round((double)n_layers * (before / total));
            if (m->first_layer == m->end_layer)
                continue;
            team->first = team->first ? team->first : m;
            team->last = m;
        }
        if (!team->first)
            return FAIL(err, GANDER_ERROR_UNSUPPORTED, "a model with no layers cannot be divided");
    }
    return GANDER_OK;
}

Member *member_with_layer(const Team *team, size_t layer)
{
    Member *m = team->first;
    while (m < team->last && layer >= m->end_layer)
        m++;
    return m;
}

static bool needs_weight(const Team *team, const Member *m, const Weight *weight, Site site)
{
    if (weight->is_vector) /* They are small, and some serve every layer. */
        return !m->gpu || m->first_layer < m->end_layer;
    if (site.layer == NO_LAYER)
        return (site.embeds && m == team->first) || (site.is_head && m == team->last);
    return m ==
           (site.is_routed && team->experts ? team->experts : member_with_layer(team, site.layer));
}

gander_status spread_place(Spread *spread, Weight *weight, Site site, gander_error *err)
{
    Copies *copies = arena_alloc(&spread->arena, 1, sizeof *copies);
    if (!copies)
        return FAIL_MEMORY(err);
    *copies = (Copies){.spread = spread, weight, spread->copies};
    spread->copies = weight->copies = copies;
    spread->has_experts |= site.is_routed;
    weight->away = !weight->is_vector;
    for (Member *m = spread->members; m < spread->members + spread->n_members; m++) {
        if (!needs_weight(&spread->teams[m->team], m, weight, site))
            continue;
        if (m->gpu)
            copies->on_gpu[m->gpu->index] = true;
        else
            weight->away = false;
        m->weight_bytes += gpu_weight_bytes(weight);
        m->layer_bytes += site.layer == NO_LAYER ? 0 : gpu_weight_bytes(weight);
    }
    return GANDER_OK;
}

bool spread_has_copy(const Weight *weight)
{
    return memchr(weight->copies->on_gpu, true, sizeof weight->copies->on_gpu);
}

/* What lies between the experts' matrices stays with them, so that only a layer's input, its choice
 * and its sum cross. */
static bool is_routed(const Op *op, const bool *routed_values)
{
    bool follows = op->kind == OP_ACTIVATE || op->kind == OP_MULTIPLY || op->kind == OP_COMBINE;
    return op->kind == OP_EXPERTS || (follows && routed_values[op->inputs[0]]);
}

gander_status assign_ops(const Team *team, const Plan *plan, Member **runners, gander_error *err)
{
    bool *routed_values = mem_alloc(plan->n_values, sizeof *routed_values);
    if (!routed_values)
        return FAIL_MEMORY(err);
    Member *latest = team->first;
    for (size_t i = 0; i < plan->n_ops; i++) {
        const Op *op = &plan->ops[i];
        bool routed = team->experts && is_routed(op, routed_values);
        routed_values[op->out[0]] = routed && op->kind != OP_COMBINE;
        if (op->layer != NO_LAYER)
            latest = member_with_layer(team, op->layer);
        else if (op->kind == OP_MATMUL)
            latest = team->last;
        runners[i] = routed ? team->experts : op->kind == OP_EMBED ? team->first : latest;
    }
    free(routed_values);
    return GANDER_OK;
}

static gander_status hold(Spread *spread, const Plan *plan, Member **runners, bool *runs,
                          gander_error *err)
{
    FOR_EACH_GPU (m, spread) {
        TRY(assign_ops(&spread->teams[m->team], plan, runners, err));
        for (size_t i = 0; i < plan->n_ops; i++)
            runs[i] = runners[i] == m;
        m->holding = (Holding){m->gpu, &spread->host, plan};
        TRY(holding_init(&m->holding, runs, err));
    }
    return GANDER_OK;
}

static void describe_member(FILE *out, const Spread *spread, const Member *m)
{
    const Team *team = &spread->teams[m->team];
    fprintf(out, "%s", m->gpu ? m->gpu->name : spread->host.backend->name);
    if (spread->n_teams > 1)
        fputs(m->team == TEAM_PREFILL ? " reads prompts" : " decodes", out);
    if (m->first_layer == m->end_layer)
        fputs(": no layers", out);
    else if (m->first_layer + 1 == m->end_layer)
        fprintf(out, ": layer %zu", m->first_layer);
    else
        fprintf(out, ": layers %zu to %zu", m->first_layer, m->end_layer - 1);
    fprintf(out, "%s%s%s; %.1f MiB of weights", m == team->first ? ", the embedding" : "",
            m == team->last ? ", the head" : "",
            m == team->experts && spread->has_experts ? ", the routed experts" : "",
            in_mebibytes(m->weight_bytes));
    if (m->gpu && m->gpu->info.features[0])
        fprintf(out, "; %s", m->gpu->info.features);
    if (m->gpu && m->gpu->info.notice[0])
        fprintf(out, "\n%s: %s", m->gpu->name, m->gpu->info.notice);
    fputc('\n', out);
}

static gander_status describe(Spread *spread, gander_error *err)
{
    size_t length;
    FILE *out = open_memstream(&spread->placement, &length);
    if (!out)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < spread->n_members; i++)
        describe_member(out, spread, &spread->members[i]);
    bool failed = ferror(out);
    return fclose(out) != 0 || failed || !spread->placement ? FAIL_MEMORY(err) : GANDER_OK;
}

gander_status spread_hold(Spread *spread, const Plan *plan, gander_error *err)
{
    spread->has_pages = plan->n_caches > 0;
    Member **runners = (Member **)mem_alloc(plan->n_ops, sizeof(Member *));
    bool *runs = mem_alloc(plan->n_ops, sizeof *runs);
    gander_status status =
        runners && runs ? hold(spread, plan, runners, runs, err) : FAIL_MEMORY(err);
    free((void *)runners);
    free(runs);
    return status == GANDER_OK ? describe(spread, err) : status;
}

const char *spread_placement(const Spread *spread)
{
    return spread->placement;
}

/* Of a model that it was to hold alone, with an eighth of its memory left for states and steps. */
static size_t layers_that_fit(const Member *m, uint64_t free_bytes)
{
    double room = 0.875 * (double)free_bytes - (double)(m->weight_bytes - m->layer_bytes);
    double layers = (double)m->end_layer * room / (double)m->layer_bytes;
    return layers >= 1 ? min_size((size_t)layers, m->end_layer - 1) : 0;
}

static gander_status refuse_weights(const Spread *spread, const Member *m, uint64_t free_bytes,
                                    gander_error *err)
{
    const Team *team = &spread->teams[m->team];
    const char *option = m->team == TEAM_PREFILL ? "--prefill-device" : "--device";
    char division[128] = "a --split that gives it less";
    size_t fit = team->first == team->last ? layers_that_fit(m, free_bytes) : 0;
    if (fit)
        snprintf(division, sizeof division, "%s %s,cpu --split %zu,%zu", option, m->gpu->name, fit,
                 m->end_layer - fit);
    else if (team->first == team->last)
        snprintf(division, sizeof division, "%s cpu", option);
    return FAIL(err, GANDER_ERROR_MEMORY,
                "%s has too little memory: its weights need %llu bytes (%.0f MiB), and %.0f MiB "
                "are free; use a smaller --type, %sor %s",
                m->gpu->name, (unsigned long long)m->weight_bytes, in_mebibytes(m->weight_bytes),
                in_mebibytes(free_bytes),
                spread->has_experts && !team->experts ? "--cpu-experts, " : "", division);
}

static gander_status allocate_weights(const Spread *spread, const Member *m, gander_error *err)
{
    size_t index = m->gpu->index;
    for (Copies *copies = spread->copies; copies; copies = copies->next)
        if (copies->on_gpu[index])
            TRY(gpu_weight_create(m->gpu, copies->weight, &copies->gpu[index], err));
    return GANDER_OK;
}

/* Some drivers would grant more than there is, and then page it through the host. */
gander_status spread_allocate(Spread *spread, gander_error *err)
{
    FOR_EACH_GPU (m, spread) {
        uint64_t free_bytes = m->gpu->driver->free_bytes(m->gpu->device);
        gander_status status =
            m->weight_bytes > free_bytes ? GANDER_ERROR_MEMORY : allocate_weights(spread, m, err);
        TRY(status == GANDER_ERROR_MEMORY ? refuse_weights(spread, m, free_bytes, err) : status);
    }
    return GANDER_OK;
}

gander_status spread_finish(Spread *spread, gander_error *err)
{
    FOR_EACH_GPU (m, spread) {
        if (m->failure.status)
            return FAIL(err, m->failure.status, "%s", m->failure.message);
        for (const Copies *copies = spread->copies; copies; copies = copies->next) {
            const Weight *w = copies->weight;
            if (w->is_vector && gpu_weight(m->gpu, w))
                TRY(gpu_write(m->gpu, gpu_weight(m->gpu, w)->pieces[0]->address, w->data,
                              gpu_weight_bytes(w), err));
        }
        TRY(gpu_flush(m->gpu, err));
    }
    return GANDER_OK;
}

gander_status spread_repeat_rows(Spread *spread, const Weight *stack, size_t n_rows,
                                 gander_error *err)
{
    FOR_EACH_GPU (m, spread)
        if (gpu_weight(m->gpu, stack))
            TRY(gpu_repeat_rows(m->gpu, stack, n_rows, err));
    return GANDER_OK;
}
