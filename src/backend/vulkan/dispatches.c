/* Which shader serves a launch, with what constants, on how many workgroups. */
#include "backend/vulkan/vulkan.h"
#include "quant/quant.h"

enum {
    BUSY_GROUPS = 128,      /* Fewer workgroups than this leave much of a large card idle. */
    SCAN_TOKENS = 1024,     /* The most in one dispatch. */
    QUERY_BYTES = 18 << 10, /* Attention's queries in shared memory. */
};

static Dispatch dispatch_of(const GpuDevice *device, const char *shader, size_t n_groups)
{
    uint32_t subgroup_size = device->gpu.fast.subgroup_size;
    return (Dispatch){{shader,
                       subgroup_size ? WITH_SUBGROUPS : 0,
                       {[CONSTANT_THREADS] = WORKGROUP, [CONSTANT_SUBGROUP_SIZE] = subgroup_size}},
                      {.n_groups = (uint32_t)n_groups}};
}

static bool is_blocks(uint32_t type)
{
    return type != TYPE_F32 && type != TYPE_F16 && type != TYPE_BF16 && type != TYPE_F8_E4M3;
}

static void note_type(Dispatch *d, uint32_t type)
{
    d->variant.constants[CONSTANT_TYPES_LOW + type / 32] |= 1u << type % 32;
    d->variant.features |= is_blocks(type) ? WITH_BLOCKS : 0;
}

/* `floats` is an OR of sizes and offsets. */
static void note_floats(Dispatch *d, uint64_t floats)
{
    d->variant.constants[CONSTANT_RAGGED] |= floats % 4 != 0;
}

static void note_input(Dispatch *d, const GpuProduct *p)
{
    note_floats(d, p->matrix.columns | p->in_step | p->input.width | p->input.x / sizeof(float));
}

static uint32_t key_lanes(uint32_t key_size)
{
    return power_of_two_from(divide_up(key_size, LANE_KEYS));
}

static void note_recurrence(Dispatch *d, uint32_t kind, uint32_t key_size, uint32_t value_size)
{
    d->variant.constants[CONSTANT_B] = kind;
    d->variant.constants[CONSTANT_C] = key_lanes(key_size);
    note_floats(d, key_size | value_size);
}

static Dispatch chain(const GpuDevice *device, const GpuChain *c)
{
    Dispatch d = dispatch_of(device, "chain", (size_t)c->rows.n_rows * c->slices);
    note_recurrence(&d, GPU_OP_WKV7, LANE_KEYS, 0);
    for (const GpuOp *op = c->ops; op < c->ops + c->n_ops; op++) {
        d.variant.constants[CONSTANT_A] |= 1u << op->kind;
        if (op->kind == GPU_OP_EMBED) {
            note_type(&d, c->table.type);
        } else if (op->kind == GPU_OP_CACHE) {
            d.variant.constants[CONSTANT_D] = c->cache.type;
            note_floats(&d, op->width / op->heads);
        } else if (op->kind >= GPU_OP_WKV6 && op->kind <= GPU_OP_MAMBA2) {
            note_recurrence(&d, op->kind, op->first, op->width / op->heads);
        }
    }
    return d;
}

/* Enough lanes to read whole cache lines, and more for long rows, of which there are fewer. */
static uint32_t gemv_lanes(const GpuMatrix *matrix, uint32_t tokens)
{
    size_t piece = is_blocks(matrix->type) ? GROUP : 8;
    size_t lanes = max_size(min_size(matrix->columns / piece, 32), matrix->columns / 128);
    return power_of_two_from(min_size(min_size(lanes, WORKGROUP), GEMV_STAGED / tokens / piece));
}

static Dispatch gemv(const GpuDevice *device, const GpuGemv *g)
{
    Dispatch d = dispatch_of(device, "gemv", 0);
    uint32_t n_rows = g->rows.n_rows, tokens = n_rows == 1 ? 1 : n_rows <= 4 ? 4 : GPU_GEMV_ROWS;
    d.variant.constants[CONSTANT_A] = 1;
    for (size_t i = 0; i < g->n_products; i++) {
        const GpuProduct *p = &g->products[i];
        note_type(&d, p->matrix.type);
        note_input(&d, p);
        if (!p->chosen)
            d.variant.constants[CONSTANT_A] = tokens;
        d.variant.constants[CONSTANT_B] |= p->input.norm != GPU_NORM_NONE || p->input.mix;
        if (device->gpu.fast.int8_dot && is_blocks(p->matrix.type))
            d.variant.features |= WITH_INT8_DOT;
        d.push.lanes[i] = gemv_lanes(&p->matrix, tokens);
        size_t blocks = divide_up(p->matrix.rows, WORKGROUP / d.push.lanes[i] * GEMV_TEAM_ROWS);
        d.push.ends[i] = d.push.n_groups += (uint32_t)blocks * p->parts * (p->chosen ? n_rows : 1);
    }
    if (g->keep.x) {
        d.variant.constants[CONSTANT_C] = true;
        d.push.n_groups += n_rows;
        note_floats(&d, g->keep.width);
    }
    return d;
}

/* How a GEMM multiplies: WITH_MATRICES, WITH_INT8_DOT, or 0 for F32. A model keeps in F32 only the
 * weights that need it. */
static uint32_t gemm_form(const GpuDevice *device, const GpuGemm *g)
{
    uint32_t type = g->product.matrix.type;
    if (device->gpu.fast.matrices.m && type != TYPE_F32)
        return WITH_MATRICES;
    return device->gpu.fast.int8_dot && is_blocks(type) ? WITH_INT8_DOT : 0;
}

static size_t gemm_inputs(const GpuGemm *g)
{
    return (size_t)g->n_rows * (g->product.in_step ? g->product.parts : 1);
}

static Dispatch pack(const GpuDevice *device, const GpuGemm *g)
{
    Dispatch d = dispatch_of(device, "pack", gemm_inputs(g));
    note_input(&d, &g->product);
    if (gemm_form(device, g) == WITH_INT8_DOT)
        d.variant.features = WITH_INT8_DOT;
    return d;
}

static Dispatch gemm(const GpuDevice *device, const GpuGemm *g)
{
    const GpuProduct *p = &g->product;
    size_t row_tiles = divide_up(p->matrix.rows, WORKGROUP), wide = 2 * TILE_PAIRS;
    bool is_wide = !p->chosen && row_tiles * p->parts * (g->n_rows / wide) >= BUSY_GROUPS;
    size_t pairs = is_wide ? wide : TILE_PAIRS;
    size_t tiles = p->chosen ? g->n_tiles : divide_up(g->n_rows, pairs) * p->parts;
    Dispatch d = dispatch_of(device, "gemm", row_tiles * tiles);
    d.variant.features = gemm_form(device, g);
    note_type(&d, p->matrix.type);
    note_input(&d, p);
    d.variant.constants[CONSTANT_A] = (uint32_t)pairs;
    if (d.variant.features & WITH_MATRICES) {
        d.variant.features |= WITH_SUBGROUPS;
        d.variant.constants[CONSTANT_B] = device->gpu.fast.matrices.m;
        d.variant.constants[CONSTANT_C] = device->gpu.fast.matrices.n;
        d.variant.constants[CONSTANT_D] = device->gpu.fast.matrices.k;
    }
    return d;
}

static Dispatch group(const GpuDevice *device, const GpuGroup *g)
{
    Dispatch d = dispatch_of(device, "group", 1);
    d.variant.features = 0;
    d.variant.constants[CONSTANT_A] = g->entries;
    return d;
}

static Dispatch route(const GpuDevice *device, const GpuRoute *r)
{
    Dispatch d = dispatch_of(device, "route", r->n_rows);
    d.variant.constants[CONSTANT_A] = r->experts;
    return d;
}

static Dispatch attend(const GpuDevice *device, const GpuAttend *a, bool tiled)
{
    const GpuCache *cache = &a->cache;
    size_t key_quads = divide_up(cache->key_size, 4), value_quads = divide_up(cache->value_size, 4);
    size_t query_quads = key_quads + (cache->latent ? value_quads : 0);
    size_t run = (size_t)a->heads / cache->heads * (tiled ? a->rows.n_rows : 1);
    uint32_t queries = power_of_two_from(min_size(run, 16));
    while (queries * query_quads * 4 * sizeof(float) > QUERY_BYTES)
        queries /= 2;
    size_t n_runs = tiled ? 1 : a->rows.n_rows;
    Dispatch d = dispatch_of(device, "attend",
                             divide_up(run, queries) * cache->heads * a->n_splits * n_runs);
    d.push.count = (uint32_t)run;
    note_floats(&d, cache->key_size | cache->value_size);
    d.variant.constants[CONSTANT_A] = queries;
    d.variant.constants[CONSTANT_B] = (uint32_t)query_quads;
    d.variant.constants[CONSTANT_C] = power_of_two_from(cache->latent ? key_quads : value_quads);
    d.variant.constants[CONSTANT_D] = cache->type;
    return d;
}

static Dispatch score_blocks(const GpuDevice *device, const GpuChoose *c)
{
    Dispatch d =
        dispatch_of(device, "score_blocks", c->rows.n_rows * divide_up(c->n_blocks, WORKGROUP));
    d.variant.features = 0;
    note_floats(&d, c->cache.key_size);
    d.variant.constants[CONSTANT_D] = c->cache.type;
    return d;
}

static bool is_chunked(const GpuDevice *device, const GpuLaunch *launch)
{
    return launch->kernel == GPU_SCAN_CHUNKED && device->chunks &&
           launch->scan.rows.longest >= CHUNK;
}

static size_t chunk_count(const GpuScan *s)
{
    return (size_t)s->rows.n_rows / CHUNK * s->heads;
}

static bool scan(const GpuDevice *device, const GpuLaunch *launch, uint32_t index, Dispatch *d)
{
    const GpuScan *s = &launch->scan;
    bool chunked = is_chunked(device, launch);
    if (chunked && index == 0) {
        *d = dispatch_of(device, "chunks", chunk_count(s));
    } else {
        size_t strips = divide_up(s->value_size, WORKGROUP / key_lanes(s->key_size) * 4);
        *d = dispatch_of(device, "scan", strips * s->heads * s->rows.n_spans);
        d->variant.constants[CONSTANT_A] = chunked;
        d->push.first = (index - chunked) * SCAN_TOKENS;
        d->push.count = SCAN_TOKENS;
    }
    note_recurrence(d, s->kind, s->key_size, s->value_size);
    return d->push.first < s->rows.longest;
}

/* One workgroup walks a whole vocabulary, so it is as large as it may be. */
static Dispatch sample(const GpuDevice *device, const GpuSample *s)
{
    const VkPhysicalDeviceLimits *limits = &device->gpu.properties.limits;
    size_t most =
        min_size(limits->maxComputeWorkGroupInvocations, limits->maxComputeWorkGroupSize[0]);
    uint32_t threads = WORKGROUP;
    while (2 * threads <= min_size(most, 1024) && 32 * threads < s->vocabulary)
        threads *= 2;
    Dispatch d = dispatch_of(device, "sample", s->n_draws);
    d.variant.features = 0;
    d.variant.constants[CONSTANT_THREADS] = threads;
    return d;
}

bool launch_dispatch(const GpuDevice *device, const GpuLaunch *launch, uint32_t index,
                     Dispatch *out)
{
    switch ((GpuKernel)launch->kernel) {
    case GPU_SCAN:
    case GPU_SCAN_CHUNKED:
        return scan(device, launch, index, out);
    case GPU_GEMM: {
        bool packs = gemm_form(device, &launch->gemm) != 0;
        *out = packs && index == 0 ? pack(device, &launch->gemm) : gemm(device, &launch->gemm);
        return index <= packs;
    }
    case GPU_CHAIN:
        *out = chain(device, &launch->chain);
        break;
    case GPU_GEMV:
        *out = gemv(device, &launch->gemv);
        break;
    case GPU_GROUP:
        *out = group(device, &launch->group);
        break;
    case GPU_ROUTE:
        *out = route(device, &launch->route);
        break;
    case GPU_ATTEND:
    case GPU_ATTEND_TILED:
        *out = attend(device, &launch->attend, launch->kernel == GPU_ATTEND_TILED);
        break;
    case GPU_SCORE_BLOCKS:
        *out = score_blocks(device, &launch->choose);
        break;
    case GPU_CHOOSE_BLOCKS:
        *out = dispatch_of(device, "choose_blocks", launch->choose.rows.n_rows);
        break;
    case GPU_SAMPLE:
        *out = sample(device, &launch->sample);
        break;
    case GPU_COPY:
    case GPU_KERNEL_COUNT:
        return false;
    }
    return index == 0;
}

/* shaders/packed.glsl and shaders/chunk.glsl lay these out. */
uint64_t launch_scratch_bytes(GpuDevice *device, const GpuLaunch *launch)
{
    if (launch->kernel == GPU_GEMM && gemm_form(device, &launch->gemm)) {
        size_t groups = divide_up(launch->gemm.product.matrix.columns, GROUP);
        bool bytes = gemm_form(device, &launch->gemm) == WITH_INT8_DOT;
        return gemm_inputs(&launch->gemm) *
               (bytes ? groups * PACKED_BYTES : groups * PACKED_HALVES + 16);
    }
    if (!is_chunked(device, launch))
        return 0;
    const GpuScan *s = &launch->scan;
    size_t keys = (size_t)key_lanes(s->key_size) * LANE_KEYS;
    return chunk_count(s) * ((4 * CHUNK + 1) * keys + CHUNK * round_up(s->value_size, 4)) *
           sizeof(float);
}
