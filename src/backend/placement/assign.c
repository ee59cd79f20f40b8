/* Which device gets which layers and weights. */
#include "backend/placement/placement.h"

#include <math.h>

gander_status assign_layers(Pipeline *pipeline, size_t n_layers, gander_error *err)
{
    Worker *end = pipeline->workers + pipeline->n_workers;
    double total = 0, before = 0;
    for (const Worker *worker = pipeline->workers; worker < end; worker++)
        total += worker->share;
    for (Worker *worker = pipeline->workers; worker < end; worker++) {
        worker->first_layer = (size_t)round((double)n_layers * (before / total));
        before += worker->share;
        worker->end_layer = (size_t)round((double)n_layers * (before / total));
        if (worker->first_layer == worker->end_layer)
            continue;
        pipeline->first = pipeline->first ? pipeline->first : worker;
        pipeline->last = worker;
    }
    if (!pipeline->first)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED, "a model with no layers cannot be divided");
    return GANDER_OK;
}

static Worker *worker_with_layer(const Pipeline *pipeline, size_t layer)
{
    Worker *worker = pipeline->first;
    while (worker < pipeline->last && layer >= worker->end_layer)
        worker++;
    return worker;
}

static bool needs_weight(const Pipeline *pipeline, const Worker *worker, const Weight *weight,
                         WeightUse use)
{
    if (weight->is_vector) /* They are small, and some serve every layer. */
        return !worker->gpu || worker->first_layer < worker->end_layer;
    if (use.layer == NO_LAYER)
        return (use.embeds && worker == pipeline->first) ||
               (use.is_head && worker == pipeline->last);
    return worker == (use.is_routed && pipeline->experts ? pipeline->experts
                                                         : worker_with_layer(pipeline, use.layer));
}

gander_status device_add_weight(const Device *device, Weight *weight, WeightUse use,
                                gander_error *err)
{
    Placement *placement = device->placement;
    if (!placement)
        return GANDER_OK;
    Replicas *replicas = arena_alloc(&placement->arena, 1, sizeof *replicas);
    if (!replicas)
        return FAIL_MEMORY(err);
    *replicas = (Replicas){.placement = placement, weight, placement->replicas};
    placement->replicas = weight->replicas = replicas;
    placement->has_experts |= use.is_routed;
    weight->device_only = !weight->is_vector;
    for (Worker *worker = placement->workers; worker < placement->workers + placement->n_workers;
         worker++) {
        if (!needs_weight(&placement->pipelines[worker->pipeline], worker, weight, use))
            continue;
        if (worker->gpu)
            weight->has_replica = replicas->on_gpu[worker->gpu->index] = true;
        else
            weight->device_only = false;
        worker->weight_bytes += gpu_weight_bytes(weight);
        worker->layer_bytes += use.layer == NO_LAYER ? 0 : gpu_weight_bytes(weight);
    }
    return GANDER_OK;
}

/* What lies between the experts' matrices stays with them, so that only a layer's input, its choice
 * and its sum cross. */
static bool is_routed(const Op *op, const bool *routed_values)
{
    bool follows = op->kind == OP_ACTIVATE || op->kind == OP_MULTIPLY || op->kind == OP_COMBINE;
    return op->kind == OP_EXPERTS || (follows && routed_values[op->inputs[0]]);
}

gander_status assign_ops(const Pipeline *pipeline, const Plan *plan, Worker **owners,
                         gander_error *err)
{
    bool *routed_values = mem_alloc(plan->n_values, sizeof *routed_values);
    if (!routed_values)
        return FAIL_MEMORY(err);
    Worker *latest = pipeline->first;
    for (size_t i = 0; i < plan->n_ops; i++) {
        const Op *op = &plan->ops[i];
        bool routed = pipeline->experts && is_routed(op, routed_values);
        routed_values[op->out[0]] = routed && op->kind != OP_COMBINE;
        if (op->layer != NO_LAYER)
            latest = worker_with_layer(pipeline, op->layer);
        else if (op->kind == OP_MATMUL)
            latest = pipeline->last;
        owners[i] = routed ? pipeline->experts : op->kind == OP_EMBED ? pipeline->first : latest;
    }
    free(routed_values);
    return GANDER_OK;
}

static gander_status make_shards(Placement *placement, const Plan *plan, Worker **owners,
                                 bool *runs, gander_error *err)
{
    FOR_EACH_GPU (worker, placement) {
        TRY(assign_ops(&placement->pipelines[worker->pipeline], plan, owners, err));
        for (size_t i = 0; i < plan->n_ops; i++)
            runs[i] = owners[i] == worker;
        worker->shard = (Shard){worker->gpu, &placement->host, plan};
        TRY(shard_init(&worker->shard, runs, err));
    }
    return GANDER_OK;
}

static void describe_worker(FILE *out, const Placement *placement, const Worker *worker)
{
    const Pipeline *pipeline = &placement->pipelines[worker->pipeline];
    fprintf(out, "%s", worker->gpu ? worker->gpu->name : placement->host.backend->name);
    if (placement->n_pipelines > 1)
        fputs(worker->pipeline == PIPELINE_PREFILL ? " reads prompts" : " decodes", out);
    if (worker->first_layer == worker->end_layer)
        fputs(": no layers", out);
    else if (worker->first_layer + 1 == worker->end_layer)
        fprintf(out, ": layer %zu", worker->first_layer);
    else
        fprintf(out, ": layers %zu to %zu", worker->first_layer, worker->end_layer - 1);
    fprintf(out, "%s%s%s; %.1f MiB of weights", worker == pipeline->first ? ", the embedding" : "",
            worker == pipeline->last ? ", the head" : "",
            worker == pipeline->experts && placement->has_experts ? ", the routed experts" : "",
            in_mebibytes(worker->weight_bytes));
    if (worker->gpu && worker->gpu->info.features[0])
        fprintf(out, "; %s", worker->gpu->info.features);
    if (worker->gpu && worker->gpu->info.notice[0])
        fprintf(out, "\n%s: %s", worker->gpu->name, worker->gpu->info.notice);
    fputc('\n', out);
}

static gander_status describe(Placement *placement, gander_error *err)
{
    size_t length;
    FILE *out = open_memstream(&placement->description, &length);
    if (!out)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < placement->n_workers; i++)
        describe_worker(out, placement, &placement->workers[i]);
    bool failed = ferror(out);
    return fclose(out) != 0 || failed || !placement->description ? FAIL_MEMORY(err) : GANDER_OK;
}

gander_status device_add_plan(const Device *device, const Plan *plan, gander_error *err)
{
    Placement *placement = device->placement;
    if (!placement)
        return GANDER_OK;
    Worker **owners = (Worker **)mem_alloc(plan->n_ops, sizeof(Worker *));
    bool *runs = mem_alloc(plan->n_ops, sizeof *runs);
    gander_status status =
        owners && runs ? make_shards(placement, plan, owners, runs, err) : FAIL_MEMORY(err);
    free((void *)owners);
    free(runs);
    return status == GANDER_OK ? describe(placement, err) : status;
}

/* For a GPU that was to hold the whole model: how many layers fit in it, if an eighth of its memory
 * is left for states and steps. */
static size_t layers_that_fit(const Worker *worker, uint64_t free_bytes)
{
    double room = 0.875 * (double)free_bytes - (double)(worker->weight_bytes - worker->layer_bytes);
    double layers = (double)worker->end_layer * room / (double)worker->layer_bytes;
    return layers >= 1 ? min_size((size_t)layers, worker->end_layer - 1) : 0;
}

static gander_status refuse_weights(const Placement *placement, const Worker *worker,
                                    uint64_t free_bytes, gander_error *err)
{
    const Pipeline *pipeline = &placement->pipelines[worker->pipeline];
    const char *option = worker->pipeline == PIPELINE_PREFILL ? "--prefill-device" : "--device";
    char division[128] = "a --split that gives it less";
    size_t fit = pipeline->first == pipeline->last ? layers_that_fit(worker, free_bytes) : 0;
    if (fit)
        snprintf(division, sizeof division, "%s %s,cpu --split %zu,%zu", option, worker->gpu->name,
                 fit, worker->end_layer - fit);
    else if (pipeline->first == pipeline->last)
        snprintf(division, sizeof division, "%s cpu", option);
    return FAIL(err, GANDER_ERROR_MEMORY,
                "%s has too little memory: its weights need %llu bytes (%.0f MiB), and %.0f MiB "
                "are free; use a smaller --type, %sor %s",
                worker->gpu->name, (unsigned long long)worker->weight_bytes,
                in_mebibytes(worker->weight_bytes), in_mebibytes(free_bytes),
                placement->has_experts && !pipeline->experts ? "--cpu-experts, " : "", division);
}

static gander_status allocate_weights(const Placement *placement, const Worker *worker,
                                      gander_error *err)
{
    size_t index = worker->gpu->index;
    for (Replicas *replicas = placement->replicas; replicas; replicas = replicas->next)
        if (replicas->on_gpu[index])
            TRY(gpu_weight_create(worker->gpu, replicas->weight, &replicas->gpu[index], err));
    return GANDER_OK;
}

/* Some drivers would grant more than there is, and then page it through the host. */
gander_status device_begin_weights(const Device *device, gander_error *err)
{
    const Placement *placement = device->placement;
    FOR_EACH_GPU (worker, placement) {
        uint64_t free_bytes = worker->gpu->driver->free_bytes(worker->gpu->device);
        gander_status status = worker->weight_bytes > free_bytes
                                   ? GANDER_ERROR_MEMORY
                                   : allocate_weights(placement, worker, err);
        TRY(status == GANDER_ERROR_MEMORY ? refuse_weights(placement, worker, free_bytes, err)
                                          : status);
    }
    return GANDER_OK;
}

gander_status device_end_weights(const Device *device, gander_error *err)
{
    const Placement *placement = device->placement;
    FOR_EACH_GPU (worker, placement) {
        if (worker->failure.status)
            return FAIL(err, worker->failure.status, "%s", worker->failure.message);
        for (const Replicas *replicas = placement->replicas; replicas; replicas = replicas->next) {
            const Weight *w = replicas->weight;
            if (w->is_vector && gpu_weight(worker->gpu, w))
                TRY(gpu_write(worker->gpu, gpu_weight(worker->gpu, w)->pieces[0]->address, w->data,
                              gpu_weight_bytes(w), err));
        }
        TRY(gpu_flush(worker->gpu, err));
    }
    return GANDER_OK;
}

gander_status device_repeat_rows(const Device *device, const Weight *stack, size_t n_rows,
                                 gander_error *err)
{
    FOR_EACH_GPU (worker, device->placement)
        if (gpu_weight(worker->gpu, stack))
            TRY(gpu_repeat_rows(worker->gpu, stack, n_rows, err));
    return GANDER_OK;
}
