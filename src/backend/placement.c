/* A model on GPUs, or on several devices. This implements device.h.
 *
 * A pipeline is the workers that run the model's layers, one after the other. There is a second one
 * if prefill has devices of its own. The runtime sees one Backend, which uses the host's layouts
 * for whatever lies in host memory. */
#include "backend/gpu/program.h"
#include "base/buffer.h"
#include "base/machine.h"
#include "base/slabs.h"

#include <math.h>

enum { MAX_WORKERS = 2 * MAX_LISTED + 2 };
_Static_assert(2 * MAX_LISTED <= MAX_GPUS, "both lists may be all GPUs");

typedef enum PipelineKind { PIPELINE_DECODE, PIPELINE_PREFILL, PIPELINE_COUNT } PipelineKind;

/* A GPU, or the host. */
typedef struct Worker {
    Gpu *gpu;
    PipelineKind pipeline;
    double share; /* Of the layers, relative to the other workers'. */
    size_t first_layer, end_layer;
    uint64_t weight_bytes, layer_bytes; /* The latter without the embedding and the head. */
    Shard shard;
    gander_error failure; /* The first failure to store a weight's rows. */
} Worker;

typedef struct Pipeline {
    Worker *workers;
    size_t n_workers;
    Worker *first, *last; /* Of those that have layers. */
    Worker *experts;      /* The host, if it runs all routed experts. */
} Pipeline;

typedef struct Placement {
    Device host;
    Backend backend; /* It stands for all of the workers. */
    Worker workers[MAX_WORKERS];
    Pipeline pipelines[PIPELINE_COUNT];
    size_t n_workers, n_pipelines, n_gpus;
    bool has_experts;
    Replicas *replicas;
    char *name, *description;
    Arena arena;
} Placement;

/* The placement may be NULL, as it is for the host alone. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `worker` is declared here. */
#define FOR_EACH_GPU(worker, placement)                                              \
    for (Worker *worker = (placement) ? (Worker *)(placement)->workers : NULL;       \
         worker && worker < (placement)->workers + (placement)->n_workers; worker++) \
        if (worker->gpu)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline PipelineKind pipeline_for(const Placement *placement, bool prefills)
{
    return prefills && placement->n_pipelines > 1 ? PIPELINE_PREFILL : PIPELINE_DECODE;
}

/* ---- Which device gets which layers and weights ---- */

static gander_status assign_layers(Pipeline *pipeline, size_t n_layers, gander_error *err)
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
    if (use.layer == NO_LAYER) /* Products outside the layers run where the head does. */
        return (use.embeds && worker == pipeline->first) ||
               ((use.is_head || !use.embeds) && worker == pipeline->last);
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

/* The ops between the experts' matmuls run where those do, so that only a layer's input, its chosen
 * experts and their sum move between devices. */
static bool is_routed(const Op *op, const bool *routed_values)
{
    bool follows = op->kind == OP_ACTIVATE || op->kind == OP_MULTIPLY || op->kind == OP_COMBINE;
    return op->kind == OP_EXPERTS || (follows && routed_values[op->inputs[0]]);
}

/* The cache that an op reads or writes, or NULL. */
static const Cache *cache_used_by(const Plan *plan, const Op *op)
{
    switch (op->kind) {
    case OP_CACHE_WRITE:
        return &plan->caches[op->cache_write.cache];
    case OP_CHOOSE_BLOCKS:
        return &plan->caches[op->choose_blocks.cache];
    case OP_ATTENTION:
    case OP_LATENT_ATTENTION:
        return &plan->caches[op->attention.cache];
    case OP_TAP:
        return op->tap.access.reads_cache ? &plan->caches[op->tap.access.cache] : NULL;
    default:
        return NULL;
    }
}

/* Sets the worker that runs each of the plan's ops. */
static gander_status assign_ops(const Pipeline *pipeline, const Plan *plan, Worker **owners,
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
        /* A layer that shares an earlier one's cache sends its queries there. */
        const Cache *cache = cache_used_by(plan, op);
        if (cache)
            owners[i] = worker_with_layer(pipeline, cache->layer);
    }
    free(routed_values);
    return GANDER_OK;
}

static void describe_worker(TextBuffer *out, const Placement *placement, const Worker *worker)
{
    const Pipeline *pipeline = &placement->pipelines[worker->pipeline];
    text_buffer_printf(out, "%s", worker->gpu ? worker->gpu->name : placement->host.backend->name);
    if (placement->n_pipelines > 1)
        append_string(out, worker->pipeline == PIPELINE_PREFILL ? " reads prompts" : " decodes");
    if (worker->first_layer == worker->end_layer)
        append_string(out, ": no layers");
    else if (worker->first_layer + 1 == worker->end_layer)
        text_buffer_printf(out, ": layer %zu", worker->first_layer);
    else
        text_buffer_printf(out, ": layers %zu to %zu", worker->first_layer, worker->end_layer - 1);
    text_buffer_printf(
        out, "%s%s%s; %.1f MiB of weights", worker == pipeline->first ? ", the embedding" : "",
        worker == pipeline->last ? ", the head" : "",
        worker == pipeline->experts && placement->has_experts ? ", the routed experts" : "",
        in_mebibytes(worker->weight_bytes));
    if (worker->gpu && worker->gpu->info.features[0])
        text_buffer_printf(out, "; %s", worker->gpu->info.features);
    if (worker->gpu && worker->gpu->info.notice[0])
        text_buffer_printf(out, "\n%s: %s", worker->gpu->name, worker->gpu->info.notice);
    append_string(out, "\n");
}

static gander_status describe(Placement *placement, gander_error *err)
{
    TextBuffer out = {0};
    for (size_t i = 0; i < placement->n_workers; i++)
        describe_worker(&out, placement, &placement->workers[i]);
    placement->description = text_buffer_release(&out);
    return placement->description ? GANDER_OK : FAIL_MEMORY(err);
}

gander_status device_add_plan(const Device *device, const Plan *plan, gander_error *err)
{
    Placement *placement = device->placement;
    if (!placement)
        return GANDER_OK;
    Worker **owners = (Worker **)arena_alloc(&placement->arena, plan->n_ops, sizeof(Worker *));
    bool *runs = arena_alloc(&placement->arena, plan->n_ops, sizeof *runs);
    if (!owners || !runs)
        return FAIL_MEMORY(err);
    FOR_EACH_GPU (worker, placement) {
        TRY(assign_ops(&placement->pipelines[worker->pipeline], plan, owners, err));
        for (size_t i = 0; i < plan->n_ops; i++)
            runs[i] = owners[i] == worker;
        bool is_last =
            worker == placement->pipelines[worker->pipeline].last; /* Of a draft head too. */
        worker->shard = (Shard){worker->gpu, &placement->host, plan, worker->first_layer,
                                is_last ? SIZE_MAX : worker->end_layer};
        TRY(shard_init(&worker->shard, runs, err));
    }
    return describe(placement, err);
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

/* ---- Slots and pages ----
 *
 * A pipeline's workers hold different layers, so only the other pipeline, or the host acting for
 * the whole model, can make a mirror stale. */

_Static_assert(sizeof(BlockHeader) <= CACHE_LINE, "the header lies in one cache line");

/* Small blocks come from the heap, since a process may have only so many mappings. A large one that
 * stays on a GPU takes hardly any host memory if it is mapped. */
static bool is_mapped(const Device *device, size_t group, size_t bytes)
{
    return bytes >= (size_t)1 << 20 && (group == SLOT_BLOCK || device->placement);
}

/* Sparse attention on the CPU jumps about in all of a sequence's pages. */
static bool wants_huge_pages(const Device *device, const Plan *plan, size_t group)
{
    for (size_t i = 0; !device->placement && i < plan->n_caches; i++)
        if (plan->caches[i].group == group && plan->caches[i].sparse)
            return true;
    return false;
}

void *block_create(const Device *device, const Plan *plan, size_t group)
{
    size_t bytes =
        group == SLOT_BLOCK ? plan->slot_floats * sizeof(float) : group_page_bytes(plan, group);
    size_t size = CACHE_LINE + bytes;
    Slab *slab = NULL;
    BlockHeader *header = wants_huge_pages(device, plan, group) ? slab_take(size, &slab)
                          : is_mapped(device, group, bytes)     ? pages_alloc(size)
                                                                : mem_alloc_aligned(1, size);
    if (!header)
        return NULL;
    *header = (BlockHeader){group, bytes, slab, .holders = 1};
    void *block = (uint8_t *)header + CACHE_LINE;
    if (!device->placement ||
        (header->mirrors = mem_alloc(device->placement->n_gpus, sizeof(Mirror))))
        return block;
    block_free(device, block);
    return NULL;
}

static void release_with_lock(Gpu *gpu, GpuBuffer *buffer)
{
    if (!buffer)
        return;
    mutex_lock(&gpu->lock);
    gpu_release(gpu, buffer);
    mutex_unlock(&gpu->lock);
}

void block_free(const Device *device, void *block)
{
    if (!block)
        return;
    BlockHeader *header = block_header(block);
    FOR_EACH_GPU (worker, device->placement)
        if (header->mirrors)
            release_with_lock(worker->gpu, mirror_of(&worker->shard, block)->buffer);
    free(header->mirrors);
    if (header->slab)
        slab_give_back(header->slab, header);
    else if (is_mapped(device, header->group, header->bytes))
        pages_free(header, CACHE_LINE + header->bytes);
    else
        free(header);
}

typedef gander_status MirrorAction(const Shard *shard, void *block, gander_error *err);

static gander_status with_lock(const Worker *worker, MirrorAction *act, void *block,
                               gander_error *err)
{
    mutex_lock(&worker->gpu->lock);
    gander_status status = act(&worker->shard, block, err);
    mutex_unlock(&worker->gpu->lock);
    return status;
}

gander_status block_reserve(const Device *device, void *block, bool prefills, gander_error *err)
{
    FOR_EACH_GPU (worker, device->placement)
        if (worker->pipeline == pipeline_for(device->placement, prefills))
            TRY(with_lock(worker, mirror_reserve, block, err));
    return GANDER_OK;
}

gander_status block_fetch(const Device *device, void *block, gander_error *err)
{
    FOR_EACH_GPU (worker, device->placement)
        TRY(with_lock(worker, mirror_fetch, block, err));
    return GANDER_OK;
}

gander_status block_evict(const Device *device, void *block, gander_error *err)
{
    FOR_EACH_GPU (worker, device->placement)
        TRY(with_lock(worker, mirror_evict, block, err));
    return GANDER_OK;
}

void block_changed(const Device *device, void *block, bool to_zeros)
{
    FOR_EACH_GPU (worker, device->placement)
        mirror_of(&worker->shard, block)->freshness = to_zeros ? MIRROR_BLANK : MIRROR_STALE;
}

static gander_status hand_block(const Placement *placement, PipelineKind to, void *block,
                                bool written, gander_error *err)
{
    FOR_EACH_GPU (worker, placement) {
        if (worker->pipeline == to)
            continue;
        TRY(with_lock(worker, mirror_fetch, block, err));
        if (written)
            mirror_of(&worker->shard, block)->freshness = MIRROR_STALE;
    }
    return GANDER_OK;
}

/* Takes a step's sequences from the other pipeline. */
static gander_status hand_over(const Placement *placement, PipelineKind to, const Plan *plan,
                               const Batch *batch, gander_error *err)
{
    const Span *spans = batch->rows[ROWS_ALL].spans;
    for (const Span *span = spans; placement->n_pipelines > 1 && span < spans + batch->n_spans;
         span++) {
        if (span->slot)
            TRY(hand_block(placement, to, span->slot, true, err));
        size_t end = span->pages ? pages_for(plan, span->position + span->n_rows) : 0;
        for (size_t i = 0; i < end; i++)
            if (span->pages[i])
                TRY(hand_block(placement, to, span->pages[i], i >= page_row(plan, span->position),
                               err));
        for (size_t i = 0; i < source_pages_for(plan, span); i++)
            TRY(hand_block(placement, to, span->source_pages[i], writes_source(plan), err));
    }
    return GANDER_OK;
}

gander_status slot_copy_on_devices(const Device *device, float *to, float *from, gander_error *err)
{
    FOR_EACH_GPU (worker, device->placement) {
        mutex_lock(&worker->gpu->lock);
        gander_status status = mirror_copy(&worker->shard, to, from, err);
        mutex_unlock(&worker->gpu->lock);
        TRY(status);
    }
    return GANDER_OK;
}

gander_status slot_fetch_logits(const Device *device, float *slot, float *logits, gander_error *err)
{
    gander_status status = GANDER_OK;
    FOR_EACH_GPU (worker, device->placement) {
        const Shard *shard = &worker->shard;
        Mirror *mirror = mirror_of(shard, slot);
        mutex_lock(&worker->gpu->lock);
        if (mirror->has_logits) {
            status = gpu_read(worker->gpu, logits,
                              slot_address(shard, slot) + shard->end_float * sizeof *slot,
                              shard->n_logits * sizeof *logits, err);
            mirror->has_logits = status != GANDER_OK;
        }
        mutex_unlock(&worker->gpu->lock);
    }
    return status;
}

void slot_forget_logits(const Device *device, float *slot)
{
    FOR_EACH_GPU (worker, device->placement)
        mirror_of(&worker->shard, slot)->has_logits = false;
}

void device_sampler_release(DeviceSampler *sampler)
{
    release_with_lock(sampler->gpu, sampler->buffer);
    sampler->buffer = NULL;
}

/* ---- Cutting a plan into one for each worker ----
 *
 * Values pass between the workers through taps. */

#define TRANSFER_TAP SIZE_MAX /* The `probe` of such a tap, which receives if it has no inputs. */

/* Some consecutive ops of one worker's plan, which it runs before another worker goes on. */
typedef struct Segment {
    size_t worker; /* Within the pipeline. */
    size_t first_op, end_op;
} Segment;

/* A value on its way between workers. */
typedef struct Transfer {
    bool crosses;
    float *rows;
    size_t capacity;
} Transfer;

typedef struct Partition {
    Plan plans[MAX_LISTED + 1]; /* They own only their ops and values. */
    Segment *segments;
    size_t n_segments, segment_capacity;
    Transfer *transfers; /* For each value of the whole plan. */
    size_t n_transfers;
} Partition;

typedef struct Partitioner {
    const Pipeline *pipeline;
    const Plan *whole;
    Partition *partition;
    Worker **owners;   /* Of each op. */
    size_t *order;     /* The ops' indices, in the order that they run. */
    uint32_t *readers; /* Of each value: a bit for each worker. */
    uint32_t *holders; /* For each value, a bit for each worker that has it so far. */
    bool out_of_memory;
} Partitioner;

static uint32_t bit_of(const Partitioner *s, size_t op)
{
    return 1u << (s->owners[op] - s->pipeline->workers);
}

static bool is_ready(const Partitioner *s, const Op *op)
{
    FOR_EACH_INPUT (x, op)
        if (!s->holders[*x])
            return false;
    return true;
}

/* A worker does all that it can before the next one starts. No op moves past a tap. */
static void order_ops(Partitioner *s)
{
    const Plan *plan = s->whole;
    for (size_t i = 0; i < plan->n_ops; i++)
        s->order[i] = i;
    for (size_t done = 0; done < plan->n_ops;) {
        const Worker *worker = s->owners[s->order[done]];
        for (size_t i = done; i < plan->n_ops; i++) {
            size_t index = s->order[i];
            const Op *op = &plan->ops[index];
            bool goes = s->owners[index] == worker && is_ready(s, op);
            if (op->kind == OP_TAP && (!goes || i > done))
                break;
            if (!goes)
                continue;
            memmove(s->order + done + 1, s->order + done, (i - done) * sizeof *s->order);
            s->order[done++] = index;
            FOR_EACH_RESULT (x, op)
                s->holders[*x] = bit_of(s, index);
            FOR_EACH_INPUT (x, op)
                s->readers[*x] |= bit_of(s, index);
        }
    }
}

static void append(Partitioner *s, Plan *plan, const Op *op)
{
    s->out_of_memory |= !RESERVE(plan->ops, plan->op_capacity, plan->n_ops + 1);
    if (!s->out_of_memory)
        plan->ops[plan->n_ops++] = *op;
}

/* Values of one row set share a tap, if it is the plan's last op and has room. */
static void add_transfer(Partitioner *s, Plan *plan, size_t segment_start, Value x, bool leaves)
{
    Op *tap = plan->n_ops > segment_start ? &plan->ops[plan->n_ops - 1] : NULL;
    RowSet rows = plan->values[x].rows;
    if (!tap || tap->kind != OP_TAP || tap->tap.probe != TRANSFER_TAP || tap->rows != rows ||
        tap->out[MAX_OPERANDS - 1] || (tap->tap.values[0] != NO_VALUE) != leaves) {
        append(s, plan, &(Op){OP_TAP, .tap = {.probe = TRANSFER_TAP}, .rows = rows});
        if (s->out_of_memory)
            return;
        tap = &plan->ops[plan->n_ops - 1];
    }
    size_t i = 0;
    while (tap->out[i])
        i++;
    tap->tap.values[i] = leaves ? x : NO_VALUE;
    tap->out[i] = leaves ? plan_add_value(plan, plan_width(plan, x)) : x;
    plan->values[tap->out[i]].rows = rows;
    s->out_of_memory |= plan->out_of_memory;
    s->partition->transfers[x].crosses = true;
}

static void add_segment(Partitioner *s, size_t first, size_t end)
{
    Partition *partition = s->partition;
    size_t worker = (size_t)(s->owners[s->order[first]] - s->pipeline->workers);
    uint32_t bit = bit_of(s, s->order[first]);
    Plan *plan = &partition->plans[worker];
    size_t start = plan->n_ops;
    for (size_t i = first; i < end; i++) {
        const Op *op = &s->whole->ops[s->order[i]];
        FOR_EACH_INPUT (x, op) {
            if (!(s->holders[*x] & bit))
                add_transfer(s, plan, start, *x, false);
            s->holders[*x] |= bit;
        }
    }
    for (size_t i = first; i < end; i++)
        append(s, plan, &s->whole->ops[s->order[i]]);
    for (size_t i = first; i < end; i++) {
        const Op *op = &s->whole->ops[s->order[i]];
        FOR_EACH_RESULT (x, op) {
            if (s->readers[*x] & ~bit)
                add_transfer(s, plan, start, *x, true);
            plan->logits = *x == s->whole->logits ? *x : plan->logits;
        }
    }
    if (end < s->whole->n_ops && !s->out_of_memory && plan->ops[plan->n_ops - 1].kind != OP_TAP)
        append(s, plan,
               &(Op){OP_TAP, .tap = {.probe = TRANSFER_TAP}}); /* A GPU can stop only at a tap. */
    s->out_of_memory |=
        !RESERVE(partition->segments, partition->segment_capacity, partition->n_segments + 1);
    if (!s->out_of_memory)
        partition->segments[partition->n_segments++] = (Segment){worker, start, plan->n_ops};
}

static bool begin_plan(Plan *plan, const Plan *whole)
{
    *plan = *whole;
    plan->ops = NULL;
    plan->n_ops = plan->op_capacity = 0;
    plan->logits = NO_VALUE;
    plan->values = mem_alloc(plan->value_capacity = whole->n_values, sizeof *plan->values);
    /* A worker may get no ops, and the passes expect an array all the same. */
    return plan->values && RESERVE(plan->ops, plan->op_capacity, 1) &&
           memcpy(plan->values, whole->values, whole->n_values * sizeof *plan->values);
}

static gander_status cut_plan(Partitioner *s, gander_error *err)
{
    size_t n_ops = s->whole->n_ops;
    TRY(assign_ops(s->pipeline, s->whole, s->owners, err));
    for (size_t i = 0; i < s->pipeline->n_workers; i++)
        if (!begin_plan(&s->partition->plans[i], s->whole))
            return FAIL_MEMORY(err);
    order_ops(s);
    for (size_t first = 0, end = 0; first < n_ops && !s->out_of_memory; first = end) {
        while (end < n_ops && s->owners[s->order[end]] == s->owners[s->order[first]])
            end++;
        add_segment(s, first, end);
    }
    if (s->out_of_memory)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < s->pipeline->n_workers; i++)
        TRY(plan_restage(&s->partition->plans[i], err));
    return GANDER_OK;
}

/* `partition` starts zeroed, and is passed to partition_free() even after a failure. */
static gander_status partition_plan(const Pipeline *pipeline, const Plan *whole,
                                    Partition *partition, gander_error *err)
{
    Partitioner s = {pipeline,
                     whole,
                     partition,
                     (Worker **)mem_alloc(whole->n_ops, sizeof(Worker *)),
                     mem_alloc(whole->n_ops, sizeof *s.order),
                     mem_alloc(whole->n_values, sizeof *s.readers),
                     mem_alloc(whole->n_values, sizeof *s.holders)};
    partition->transfers = mem_alloc(whole->n_values, sizeof *partition->transfers);
    partition->n_transfers = partition->transfers ? whole->n_values : 0;
    gander_status status = s.owners && s.order && s.readers && s.holders && partition->transfers
                               ? cut_plan(&s, err)
                               : FAIL_MEMORY(err);
    free((void *)s.owners);
    free(s.order);
    free(s.readers);
    free(s.holders);
    return status;
}

static void partition_free(Partition *partition)
{
    for (size_t i = 0; i < COUNT_OF(partition->plans); i++) {
        free(partition->plans[i].ops);
        free(partition->plans[i].values);
    }
    for (size_t i = 0; i < partition->n_transfers; i++)
        free(partition->transfers[i].rows);
    free(partition->transfers);
    free(partition->segments);
}

/* ---- Running a step ----
 *
 * The workers take turns, each with its own part of the plan. */

typedef struct WorkerProgram {
    GpuProgram gpu;
    Program *host;
} WorkerProgram;

typedef struct PipelineProgram {
    Partition partition;
    WorkerProgram workers[MAX_LISTED + 1];
} PipelineProgram;

typedef struct PlacedProgram {
    Program base;
    PipelineProgram pipelines[PIPELINE_COUNT];
    PipelineProgram *current; /* The latest step's. */
    Batch batch;              /* A copy of the step's, whose taps go to on_tap() below. */
} PlacedProgram;

static gander_status compile_pipeline(const Placement *placement, const Pipeline *pipeline,
                                      const Plan *whole, PipelineProgram *part, gander_error *err)
{
    TRY(partition_plan(pipeline, whole, &part->partition, err));
    for (size_t i = 0; i < pipeline->n_workers; i++) {
        Plan *plan = &part->partition.plans[i];
        WorkerProgram *worker = &part->workers[i];
        if (plan->n_ops && pipeline->workers[i].gpu)
            TRY(gpu_program_init(&worker->gpu, &pipeline->workers[i].shard, plan, err));
        else if (plan->n_ops)
            TRY(placement->host.backend->compile(&placement->host, plan, &worker->host, err));
    }
    return GANDER_OK;
}

static gander_status placed_compile(const Device *device, Plan *plan, Program **out,
                                    gander_error *err)
{
    const Placement *placement = device->placement;
    PlacedProgram *program = mem_alloc(1, sizeof *program);
    if (!program)
        return FAIL_MEMORY(err);
    *out = &program->base;
    program->base = (Program){.device = device, .plan = plan};
    for (size_t i = 0; i < placement->n_pipelines; i++)
        TRY(compile_pipeline(placement, &placement->pipelines[i], plan, &program->pipelines[i],
                             err));
    return GANDER_OK;
}

static void placed_release(Program *base)
{
    PlacedProgram *program = (PlacedProgram *)base;
    for (PipelineProgram *part = program->pipelines; part < program->pipelines + PIPELINE_COUNT;
         part++) {
        for (size_t i = 0; i < COUNT_OF(part->workers); i++) {
            gpu_program_free(&part->workers[i].gpu);
            program_free(part->workers[i].host);
        }
        partition_free(&part->partition);
    }
    free(program);
}

static size_t floats_of(const PlacedProgram *program, Value x)
{
    const ValueInfo *value = &program->base.plan->values[x];
    return program->batch.rows[value->rows].count * value->width;
}

static bool on_tap(void *context, const Op *tap, float *const values[MAX_OPERANDS])
{
    const PlacedProgram *program = context;
    if (tap->tap.probe != TRANSFER_TAP)
        return program->base.batch->on_tap(program->base.batch->context, tap, values);
    for (size_t i = 0; i < MAX_OPERANDS && tap->out[i]; i++) {
        Value x = tap->tap.values[i] ? tap->tap.values[i] : tap->out[i];
        float *transfer = program->current->partition.transfers[x].rows;
        if (floats_of(program, x))
            memcpy(tap->tap.values[i] ? transfer : values[i],
                   tap->tap.values[i] ? values[i] : transfer,
                   floats_of(program, x) * sizeof *transfer);
    }
    return true;
}

static gander_status prepare(PlacedProgram *program, gander_error *err)
{
    const Placement *placement = program->base.device->placement;
    Batch *batch = &program->batch;
    *batch = *program->base.batch;
    batch->on_tap = on_tap;
    batch->context = program;
    PipelineKind pipeline = pipeline_for(placement, batch->prefills);
    PipelineProgram *current = program->current = &program->pipelines[pipeline];
    for (Value x = 0;
         placement->pipelines[pipeline].n_workers > 1 && x < current->partition.n_transfers; x++) {
        Transfer *transfer = &current->partition.transfers[x];
        if (transfer->crosses &&
            !RESERVE(transfer->rows, transfer->capacity, floats_of(program, x)))
            return FAIL_MEMORY(err);
    }
    TRY(hand_over(placement, pipeline, program->base.plan, batch, err));
    size_t rows[ROW_SET_COUNT] = {batch->rows[ROWS_ALL].count, batch->rows[ROWS_WANTED].count};
    for (WorkerProgram *r = current->workers; r < current->workers + COUNT_OF(current->workers);
         r++) {
        if (r->gpu.gpu)
            TRY(gpu_program_prepare(&r->gpu, batch, err));
        if (r->host)
            TRY(program_reserve(r->host, rows, err));
    }
    return GANDER_OK;
}

static gander_status run_segment(PlacedProgram *program, const Segment *segment, gander_error *err)
{
    WorkerProgram *worker = &program->current->workers[segment->worker];
    Program *host = worker->host;
    if (!host)
        return gpu_program_run(&worker->gpu, segment->end_op, err);
    host->batch = &program->batch;
    host->first_op = segment->first_op;
    host->ops_left_out = host->plan->n_ops - segment->end_op;
    return host->device->backend->run(host) ? GANDER_OK : GANDER_ERROR_CANCELLED;
}

static bool placed_run(Program *base)
{
    PlacedProgram *program = (PlacedProgram *)base;
    gander_error why;
    gander_status status = prepare(program, &why);
    base->changed_nothing = status != GANDER_OK;
    const Span *spans = base->batch->rows[ROWS_ALL].spans;
    for (size_t i = 0; status == GANDER_OK && i < base->batch->n_spans; i++)
        if (spans[i].slot)
            slot_forget_logits(base->device, spans[i].slot);
    for (size_t i = 0; status == GANDER_OK && i < program->current->partition.n_segments; i++)
        status = run_segment(program, &program->current->partition.segments[i], &why);
    base->failure.status = GANDER_OK;
    if (status != GANDER_OK && status != GANDER_ERROR_CANCELLED)
        base->failure = why;
    return status == GANDER_OK;
}

static const float *placed_logits(const Program *base, size_t wanted_row)
{
    const PipelineProgram *current = ((const PlacedProgram *)base)->current;
    size_t last = 0;
    while (!current->partition.plans[last].logits)
        last++;
    const WorkerProgram *worker = &current->workers[last];
    return worker->host ? worker->host->device->backend->logits(worker->host, wanted_row)
                        : gpu_program_logits(&worker->gpu, wanted_row);
}

/* ---- The Backend that stands for the devices, and what they report ---- */

static gander_status add_worker(Placement *placement, PipelineKind pipeline, const DeviceName *name,
                                gander_error *err)
{
    Worker *worker = &placement->workers[placement->n_workers++];
    worker->pipeline = pipeline;
    if (!name->is_gpu)
        return GANDER_OK;
    TRY(gpu_open(name->kind, name->number, placement->host.precision == GANDER_PRECISION_EXACT,
                 &worker->gpu, err));
    worker->gpu->index = placement->n_gpus++;
    return GANDER_OK;
}

static gander_status add_pipeline(Placement *placement, const DeviceList *list, bool cpu_experts,
                                  gander_error *err)
{
    PipelineKind kind = (PipelineKind)placement->n_pipelines++;
    Pipeline *pipeline = &placement->pipelines[kind];
    pipeline->workers = &placement->workers[placement->n_workers];
    for (size_t i = 0; i < list->count; i++) {
        TRY(add_worker(placement, kind, &list->names[i], err));
        Worker *worker = &pipeline->workers[pipeline->n_workers++];
        worker->share = list->has_shares ? list->names[i].share
                        : worker->gpu
                            ? (double)worker->gpu->driver->free_bytes(worker->gpu->device) + 1
                            : (double)usable_memory() + 1;
        pipeline->experts = cpu_experts && !worker->gpu ? worker : pipeline->experts;
    }
    if (cpu_experts && !pipeline->experts) {
        TRY(add_worker(placement, kind, &(DeviceName){0}, err));
        pipeline->experts = &pipeline->workers[pipeline->n_workers++];
    }
    return GANDER_OK;
}

static const Device *host_of(const Device *device)
{
    return device->placement ? &device->placement->host : device;
}

static void store_rows(const Weight *matrix, size_t first_row, size_t n_rows, const uint8_t *rows)
{
    const Placement *placement = matrix->replicas->placement;
    if (!matrix->device_only && !matrix->mapped)
        placement->host.backend->store_rows(matrix, first_row, n_rows, rows);
    FOR_EACH_GPU (worker, placement) {
        mutex_lock(&worker->gpu->lock);
        if (gpu_weight(worker->gpu, matrix) && !worker->failure.status)
            gpu_store_rows(worker->gpu, matrix, first_row, n_rows, rows, &worker->failure);
        mutex_unlock(&worker->gpu->lock);
    }
}

static gander_status read_rows(const Device *device, const Weight *matrix, size_t first_row,
                               size_t n_rows, float *rows, gander_error *err)
{
    FOR_EACH_GPU (worker, device->placement) {
        if (!matrix->device_only || !gpu_weight(worker->gpu, matrix))
            continue;
        mutex_lock(&worker->gpu->lock);
        gander_status status = gpu_read_rows(worker->gpu, matrix, first_row, n_rows, rows, err);
        mutex_unlock(&worker->gpu->lock);
        return status;
    }
    const Device *host = host_of(device);
    return host->backend->read_rows(host, matrix, first_row, n_rows, rows, err);
}

/* The host's backend still serves whatever lies in host memory: pages, and replaying a journal. */
static Backend placed_backend(Backend host)
{
    host.has_read_only_slots = false;
    host.store_rows = store_rows;
    host.read_rows = read_rows;
    host.compile = placed_compile;
    host.release = placed_release;
    host.run = placed_run;
    host.logits = placed_logits;
    return host;
}

gander_status device_start(Device *device, const gander_model_options *options, size_t n_layers,
                           gander_error *err)
{
    DeviceList decode, prefill;
    TRY(read_device_lists(options, &decode, &prefill, err));
    if (decode.count == 1 && !decode.names[0].is_gpu && prefill.count == 0)
        return GANDER_OK;
    Placement *placement = mem_alloc(1, sizeof *placement);
    if (!placement)
        return FAIL_MEMORY(err);
    placement->host = *device;
    device->placement = placement;
    placement->backend = placed_backend(*device->backend);
    device->backend = &placement->backend;
    device->has_own_memory = device->can_sample = true;
    device->separates_prefill = prefill.count > 0;
    placement->name =
        mem_printf("%s", options->device ? options->device : placement->host.backend->name);
    if (!placement->name)
        return FAIL_MEMORY(err);
    TRY(add_pipeline(placement, &decode, options->cpu_experts, err));
    if (prefill.count)
        TRY(add_pipeline(placement, &prefill, options->cpu_experts, err));
    for (size_t i = 0; i < placement->n_pipelines; i++)
        TRY(assign_layers(&placement->pipelines[i], n_layers, err));
    device->holds_whole_slots = !device->separates_prefill;
    for (const Worker *w = placement->workers; w < placement->workers + placement->n_workers; w++)
        device->holds_whole_slots &= w->gpu || w->first_layer == w->end_layer;
    return GANDER_OK;
}

void device_close(Device *device)
{
    Placement *placement = device->placement;
    if (!placement)
        return;
    FOR_EACH_GPU (worker, placement) {
        for (Replicas *replicas = placement->replicas; replicas; replicas = replicas->next)
            gpu_weight_free(worker->gpu, replicas->gpu[worker->gpu->index]);
        shard_free(&worker->shard);
        gpu_close(worker->gpu);
    }
    arena_free(&placement->arena);
    free(placement->name);
    free(placement->description);
    free(placement);
}

void device_describe(const Device *device, gander_model_info *info)
{
    const Placement *placement = device->placement;
    info->device = placement ? placement->name : device->backend->name;
    info->isa = !placement || placement->n_gpus < placement->n_workers ? device->isa : NULL;
    info->placement = placement ? placement->description : NULL;
}

void device_count(const Device *device, gander_counts *counts)
{
    FOR_EACH_GPU (worker, device->placement) {
        mutex_lock(&worker->gpu->lock);
        const gander_counts *own = &worker->gpu->counts;
        counts->dispatches += own->dispatches;
        counts->submits += own->submits;
        counts->recordings += own->recordings;
        counts->allocations += own->allocations;
        counts->refusals += own->refusals;
        counts->bytes_to_device += own->bytes_to_device;
        counts->bytes_from_device += own->bytes_from_device;
        counts->memory += own->memory;
        counts->largest_dispatch = max_size(counts->largest_dispatch, own->largest_dispatch);
        mutex_unlock(&worker->gpu->lock);
    }
}

/* It does not take the lock, because a step holds that for as long as it runs. */
gander_status device_check(const Device *device, gander_error *err)
{
    FOR_EACH_GPU (worker, device->placement)
        if (atomic_load(&worker->gpu->is_lost))
            return FAIL(err, GANDER_ERROR_DEVICE, "%s", worker->gpu->loss.message);
    return GANDER_OK;
}

static gander_status measure_host(const Device *host, DataType type, const void *weights,
                                  size_t size, gander_limits *limits, gander_error *err)
{
    /* A process may take 256 MiB beyond its weights, and needs a little of that for itself. */
    enum { SPARE = 224 << 20, BEYOND_CACHES = 1 << 30 };
    if (!host->backend->measure)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED, "device %s has no limits worth measuring",
                    host->backend->name);
    if (weights && size >= SPARE)
        return host->backend->measure(host, type, weights, size, limits, err);
    size = weights ? SPARE : min_size(size + SPARE, BEYOND_CACHES);
    uint8_t *memory = pages_alloc(size);
    if (!memory)
        return FAIL_MEMORY(err);
    memset(memory, 1, size); /* Untouched pages would all be the same one. */
    gander_status status = host->backend->measure(host, type, memory, size, limits, err);
    pages_free(memory, size);
    return status;
}

static gander_status measure_gpu(Gpu *gpu, gander_limits *limits, gander_error *err)
{
    mutex_lock(&gpu->lock);
    gander_status status = gpu_measure(gpu, limits, err);
    mutex_unlock(&gpu->lock);
    return status;
}

/* Bandwidth bounds decode and arithmetic bounds prefill, so each is measured on the first worker of
 * its own pipeline. */
gander_status device_measure(const Device *device, DataType type, const void *weights, size_t size,
                             gander_limits *limits, gander_error *err)
{
    const Placement *placement = device->placement;
    double bandwidth = 0;
    for (size_t i = 0; i < (placement ? placement->n_pipelines : 1); i++) {
        Gpu *gpu = placement ? placement->pipelines[i].first->gpu : NULL;
        TRY(gpu ? measure_gpu(gpu, limits, err)
                : measure_host(host_of(device), type, weights, size, limits, err));
        bandwidth = i == PIPELINE_DECODE ? limits->bytes_per_second : bandwidth;
    }
    limits->bytes_per_second = bandwidth;
    return GANDER_OK;
}
