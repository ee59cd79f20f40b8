/* Lowering: a plan's ops become a GPU's launches, for steps of one shape. */
#include "backend/gpu/lower.h"

enum {
    IO_ALIGNMENT = 16,
    NARROWEST_SLICE = 256,
    SPLIT_KEYS = 256,     /* Fewer are not worth a workgroup. */
    MOST_SPLITS = 32,     /* Merging reads them all. */
    ENOUGH_GROUPS = 2048, /* To fill any GPU. */
};

/* ---- Buffers and launches ---- */

/* Where every row is wanted, the two sets are one. */
static RowSet row_set(const Lowering *l, RowSet set)
{
    return l->shape.n_rows[ROWS_WANTED] == l->shape.n_rows[ROWS_ALL] ? ROWS_ALL : set;
}

static uint32_t width_of(const Lowering *l, Value x)
{
    return (uint32_t)plan_width(l->plan, x);
}

static BufferId add_buffer(Lowering *l, uint64_t bytes)
{
    l->out_of_memory |= !RESERVE(l->buffers, l->buffer_capacity, l->n_buffers + 1);
    if (l->out_of_memory)
        return NO_VALUE;
    Buffer *buffer = &l->buffers[l->n_buffers];
    *buffer = (Buffer){bytes, .address = l->placed ? buffer->address : GPU_ALIGNMENT};
    return (BufferId)l->n_buffers++;
}

Buffer *buffer_of(const Lowering *l, BufferId x)
{
    return &l->buffers[x < l->plan->n_values ? l->sources[x].same : x];
}

/* Notes what the latest launch touches, as do reads() and writes(). */
static void touches(Lowering *l, Space space, uint64_t start, uint64_t count, bool changes)
{
    l->out_of_memory |= !RESERVE(l->accesses, l->access_capacity, l->n_accesses + 1);
    if (!l->out_of_memory)
        l->accesses[l->n_accesses++] =
            (Access){l->n_launches - 1, space, start, start + count, changes};
}

static GpuAddress use(Lowering *l, BufferId x, bool changes)
{
    if (x == NO_VALUE || l->out_of_memory)
        return 0;
    Buffer *buffer = buffer_of(l, x);
    buffer->first = buffer->first ? buffer->first : l->n_launches;
    buffer->last = l->n_launches;
    buffer->writer = changes ? l->n_launches : buffer->writer;
    touches(l, SPACE_MEMORY, buffer->address, buffer->bytes, changes);
    return buffer->address;
}

static GpuAddress reads(Lowering *l, BufferId x)
{
    return use(l, x, false);
}

static GpuAddress writes(Lowering *l, BufferId x)
{
    return use(l, x, true);
}

static GpuAddress vector_address(const Lowering *l, const Weight *vector)
{
    return vector ? gpu_weight(l->gpu, vector)->pieces[0]->address : 0;
}

static const GpuCache *cache_layout(const Lowering *l, size_t index)
{
    return &l->shard->caches[shard_cache(l->shard, l->plan, index)];
}

static GpuRows rows_table(Lowering *l, RowSet set)
{
    GpuAddress tables = reads(l, l->tables);
    set = row_set(l, set);
    return (GpuRows){tables + l->io.rows[set], tables + l->io.spans[set],
                     (uint32_t)l->shape.n_rows[set], (uint32_t)l->shape.n_spans,
                     (uint32_t)l->shape.longest[set]};
}

static void choose_slices(Lowering *l)
{
    size_t slices = min_size(l->grain, max_size(l->widest / NARROWEST_SLICE, l->least_slices));
    while (l->grain % slices)
        slices--;
    l->open->chain.slices = (uint32_t)slices;
}

static void end_launch(Lowering *l)
{
    if (!l->open)
        return;
    if (l->open->kernel == GPU_CHAIN)
        choose_slices(l);
    uint64_t bytes = l->gpu->driver->scratch_bytes(l->gpu->device, l->open);
    l->open->scratch = bytes ? writes(l, add_buffer(l, bytes)) : 0;
    l->list.commands.largest_launch = max_size(l->list.commands.largest_launch, l->open_work);
    l->work += l->open_work;
    l->open_work = 0;
    l->open = NULL;
}

static GpuLaunch *append_launch(Lowering *l, GpuKernel kernel)
{
    l->out_of_memory |= !RESERVE(l->launches, l->launch_capacity, l->n_launches + 1);
    GpuLaunch *launch = l->out_of_memory ? &l->spare : &l->launches[l->n_launches++];
    memset(launch, 0, sizeof *launch);
    launch->kernel = kernel;
    return launch;
}

static void end_list(Lowering *l, const Op *tap)
{
    end_launch(l);
    l->list.end = l->n_launches;
    l->list.tap = tap;
    l->out_of_memory |= !RESERVE(l->submits, l->submit_capacity, l->n_submits + 1);
    if (!l->out_of_memory)
        l->submits[l->n_submits++] = l->list;
    l->list = (Submit){0};
    l->work = 0;
}

static void add_copy(Lowering *l, BufferId buffer, size_t io_offset, uint64_t bytes, bool to_device)
{
    end_launch(l);
    if (bytes == 0)
        return;
    GpuAddress host = l->host + io_offset;
    GpuLaunch *launch = append_launch(l, GPU_COPY);
    launch->copy = to_device ? (GpuCopy){writes(l, buffer), host, bytes}
                             : (GpuCopy){host, reads(l, buffer), bytes};
    touches(l, SPACE_MEMORY, host, bytes, !to_device);
    *(to_device ? &l->list.commands.bytes_to_device : &l->list.commands.bytes_from_device) += bytes;
}

static GpuLaunch *begin_launch(Lowering *l, GpuKernel kernel)
{
    end_launch(l);
    uint64_t most = l->gpu->info.submit_work;
    if (most && l->work > most && l->shape.n_rows[ROWS_ALL] > GPU_GEMV_ROWS)
        end_list(l, NULL);
    if (!l->has_tables)
        add_copy(l, l->tables, 0, l->io.tables_bytes, l->has_tables = true);
    return l->open = append_launch(l, kernel);
}

static int earlier_first(const void *a, const void *b)
{
    const Buffer *x = *(Buffer *const *)a, *y = *(Buffer *const *)b;
    return x->first != y->first ? (x->first > y->first) - (x->first < y->first) : (x > y) - (x < y);
}

gander_status pack_buffers(Lowering *l, uint64_t *bytes, gander_error *err)
{
    Buffer **order = (Buffer **)mem_alloc(l->n_buffers, sizeof(Buffer *));
    LiveBuffers arena = {mem_alloc(l->n_buffers, sizeof *arena.list)};
    bool has_room = order && arena.list;
    size_t n_used = 0;
    for (size_t i = 0; has_room && i < l->n_buffers; i++)
        if (l->buffers[i].first)
            order[n_used++] = &l->buffers[i];
    if (has_room)
        qsort((void *)order, n_used, sizeof(Buffer *), earlier_first);
    *bytes = 0;
    for (size_t i = 0; i < n_used; i++) {
        size_t size = round_up(order[i]->bytes, GPU_ALIGNMENT);
        order[i]->address = place_buffer(&arena, order[i]->first, size, order[i]->last);
        *bytes = max_size(*bytes, order[i]->address + size);
    }
    free((void *)order);
    free(arena.list);
    return has_room ? GANDER_OK : FAIL_MEMORY(err);
}

static bool conflict(const Access *a, const Access *b)
{
    return a->space == b->space && (a->writes || b->writes) && a->start < a->end &&
           b->start < b->end && a->start < b->end && b->start < a->end;
}

void place_barriers(GpuLaunch *launches, const Access *accesses, size_t n_accesses)
{
    size_t unordered = 0, own = 0; /* The first since the last barrier, and of this launch. */
    for (size_t i = 0; i < n_accesses; i++) {
        if (accesses[i].launch != accesses[own].launch)
            own = i;
        for (size_t earlier = unordered; earlier < own; earlier++) {
            if (conflict(&accesses[earlier], &accesses[i])) {
                launches[accesses[i].launch].barrier = true;
                unordered = own;
                break;
            }
        }
    }
}

/* ---- Chains ----
 *
 * Row-wise ops become GpuOps. Each joins the open chain wherever a workgroup would read only
 * what it wrote itself. */

/* How much of an input a chain's workgroup reads. */
typedef enum Extent { OWN_SLICE, WHOLE_ROW, OTHER_ROWS } Extent;

typedef struct ChainOp {
    GpuOp block;
    RowSet rows;
    BufferId in[MAX_OPERANDS], out[2];
    Extent extent[MAX_OPERANDS];
    size_t grain; /* The slices must divide it; the width unless set. */
    bool heavy;   /* It needs a workgroup for each part of its grain to be quick. */
    bool leads;   /* It must start a chain. */
    size_t slot_floats;
    const GpuMatrix *table;
    const GpuCache *cache;
} ChainOp;

static size_t gcd(size_t a, size_t b)
{
    while (b) {
        size_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

static bool can_join(const Lowering *l, const ChainOp *s)
{
    if (!l->open || l->open->kernel != GPU_CHAIN || !l->gpu->fuses || s->leads)
        return false;
    const GpuChain *chain = &l->open->chain;
    size_t grain = gcd(l->grain, s->grain);
    if (l->open_rows != row_set(l, s->rows) || chain->n_ops == GPU_MAX_OPS ||
        grain < l->least_slices || (s->heavy && grain < s->grain) ||
        (s->table && chain->table.data) ||
        (s->cache && chain->cache.heads && memcmp(&chain->cache, s->cache, sizeof *s->cache) != 0))
        return false;
    for (size_t i = 0; i < MAX_OPERANDS; i++) {
        const Buffer *input = buffer_of(l, s->in[i]);
        if (s->in[i] && input->writer == l->n_launches &&
            (s->extent[i] == OTHER_ROWS || (s->extent[i] == WHOLE_ROW && grain > 1)))
            return false;
    }
    return true;
}

static void add_to_chain(Lowering *l, ChainOp s)
{
    s.grain = s.grain ? s.grain : s.block.width;
    if (!can_join(l, &s)) {
        GpuChain *chain = &begin_launch(l, GPU_CHAIN)->chain;
        chain->rows = rows_table(l, s.rows);
        l->open_rows = row_set(l, s.rows);
        l->grain = l->widest = 0;
        l->least_slices = 1;
    }
    l->grain = gcd(l->grain, s.grain);
    l->least_slices = s.heavy ? s.grain : l->least_slices;
    l->widest = max_size(l->widest, s.block.width);
    for (size_t i = 0; i < MAX_OPERANDS; i++)
        s.block.in[i] = reads(l, s.in[i]);
    for (size_t i = 0; i < COUNT_OF(s.out); i++)
        s.block.out[i] = writes(l, s.out[i]);
    bool only_reads = s.block.kind == GPU_OP_SHIFT || s.block.kind == GPU_OP_CONVOLVE;
    touches(l, SPACE_SLOT, s.block.slot, s.slot_floats, !only_reads);
    GpuChain *chain = &l->open->chain;
    chain->table = s.table ? *s.table : chain->table;
    chain->cache = s.cache ? *s.cache : chain->cache;
    chain->ops[chain->n_ops++] = s.block;
}

/* Makes a ChainOp that takes the op's inputs and results in their order. */
static ChainOp chain_op(const Lowering *l, const Op *op, GpuOpKind kind)
{
    ChainOp s = {{.kind = kind, .width = width_of(l, op->out[0])},
                 op->rows,
                 .out = {op->out[0], op->out[1]}};
    memcpy(s.in, op->inputs, op_traits(op)->n_inputs * sizeof *s.in);
    return s;
}

/* The same, with the vectors u and v, for an op whose slices are whole heads. */
static ChainOp op_by_heads(const Lowering *l, const Op *op, GpuOpKind kind, size_t heads,
                           const Weight *u, const Weight *v)
{
    ChainOp s = chain_op(l, op, kind);
    s.grain = s.block.heads = (uint32_t)heads;
    s.block.vector[0] = vector_address(l, u);
    s.block.vector[1] = vector_address(l, v);
    return s;
}

static ChainOp chain_norm(const Lowering *l, const Op *op)
{
    GpuOpKind kind = op->kind == OP_RMS_NORM ? GPU_OP_RMS_NORM : GPU_OP_LAYER_NORM;
    ChainOp s = op_by_heads(l, op, kind, op->norm.heads, op->norm.gain, op->norm.bias);
    s.block.count = op->norm.gain ? (uint32_t)op->norm.gain->columns : s.block.width;
    s.block.scalar = op->norm.epsilon;
    return s;
}

static void lower_supplied(Lowering *l, const Op *op)
{
    add_copy(l, op->out[0], l->io.supplied + supplied_offset(l->plan, &l->shape, op),
             buffer_of(l, op->out[0])->bytes, true);
}

/* An image's rows come from the host, and have a token that no piece of the table holds. */
static void lower_embed(Lowering *l, const Op *op)
{
    if (is_supplied(&l->shape, op))
        lower_supplied(l, op);
    const GpuWeight *table = gpu_weight(l->gpu, op->embed.table);
    for (size_t i = 0; i < table->n_pieces; i++) {
        GpuMatrix piece = gpu_matrix(l->gpu, op->embed.table, i);
        ChainOp s = chain_op(l, op, GPU_OP_EMBED);
        s.block.first = (uint32_t)(i * table->piece_rows);
        s.table = &piece;
        add_to_chain(l, s);
    }
}

static void lower_cache_write(Lowering *l, const Op *op)
{
    const GpuCache *cache = cache_layout(l, op->cache_write.cache);
    const Value halves[] = {op->cache_write.keys, op->cache_write.values};
    for (uint32_t i = 0; i < 2 && halves[i]; i++) {
        add_to_chain(l, (ChainOp){{.kind = GPU_OP_CACHE,
                                   .width = width_of(l, halves[i]),
                                   .heads = cache->heads,
                                   .count = i},
                                  op->rows,
                                  {halves[i]},
                                  .grain = cache->heads,
                                  .cache = cache});
        touches(l, SPACE_CACHE, op->cache_write.cache, 1, true);
    }
}

/* In a longer span, other rows' workgroups read the window that the last row replaces. */
static void lower_keep(Lowering *l, RowSet set, BufferId x, size_t width, size_t slot, size_t count)
{
    if (count)
        add_to_chain(l, (ChainOp){{.kind = GPU_OP_KEEP,
                                   .width = (uint32_t)width,
                                   .count = (uint32_t)count,
                                   .slot = (uint32_t)slot},
                                  set,
                                  {x},
                                  .leads = l->shape.longest[set] > 1,
                                  .slot_floats = count * width});
}

/* Adds a ChainOp that reads the op's window. */
static void add_with_window(Lowering *l, const Op *op, ChainOp s)
{
    s.block.count = (uint32_t)window_rows(l->plan, op);
    s.block.slot = (uint32_t)op->slot.first;
    s.slot_floats = op->slot.count;
    s.extent[0] = l->shape.longest[ROWS_ALL] > 1 ? OTHER_ROWS : OWN_SLICE;
    add_to_chain(l, s);
}

static void keep_window(Lowering *l, const Op *op)
{
    Value x = op->inputs[0];
    lower_keep(l, op->rows, x, width_of(l, x), op->slot.first, window_rows(l->plan, op));
}

static void lower_shift(Lowering *l, const Op *op)
{
    for (size_t i = 0; i < MAX_OPERANDS && op->out[i]; i++) {
        ChainOp s = chain_op(l, op, GPU_OP_SHIFT);
        s.block.vector[0] = vector_address(l, op->shift_mix.mixes[i]);
        s.out[0] = op->out[i];
        s.out[1] = NO_VALUE;
        add_with_window(l, op, s);
    }
    keep_window(l, op);
}

static void lower_convolution(Lowering *l, const Op *op)
{
    ChainOp s = chain_op(l, op, GPU_OP_CONVOLVE);
    s.block.vector[0] = vector_address(l, op->convolve.taps);
    s.block.vector[1] = vector_address(l, op->convolve.bias);
    s.block.activation = op->convolve.activation;
    s.block.first = (uint32_t)op->convolve.dilation;
    add_with_window(l, op, s);
    keep_window(l, op);
}

/* Stores the token of a folded shift, where no later GEMV can do that. */
static void lower_unkept(Lowering *l)
{
    const Op *shift = l->unkept;
    const ValueSource *source = &l->sources[shift->shift_mix.x];
    if (source->folded)
        add_to_chain(l, chain_norm(l, source->producer));
    keep_window(l, shift);
    l->unkept = NULL;
}

static void lower_journal(Lowering *l, const Op *op)
{
    size_t offset = op->journal;
    FOR_EACH_INPUT (x, op) {
        add_to_chain(l, (ChainOp){{.kind = GPU_OP_JOURNAL,
                                   .width = width_of(l, *x),
                                   .count = (uint32_t)l->plan->journal_floats,
                                   .slot = (uint32_t)offset},
                                  op->rows,
                                  {*x}});
        offset += width_of(l, *x);
        writes(l, l->journal);
    }
}

static void lower_merge(Lowering *l, const Op *op, const GpuAttend *attend, BufferId sums,
                        BufferId weights, BufferId out)
{
    uint32_t size = attend->cache.latent ? attend->cache.key_size : attend->cache.value_size;
    add_to_chain(l, (ChainOp){{.kind = GPU_OP_MERGE,
                               .width = attend->heads * size,
                               .heads = attend->heads,
                               .count = attend->n_splits},
                              op->rows,
                              {sums, weights},
                              {out},
                              .grain = attend->heads,
                              .heavy = attend->n_splits > 1});
}

static void lower_recurrence(Lowering *l, const Op *op)
{
    const RecurrenceOp *r = &op->recurrence;
    GpuOpKind kind = r->rule == RULE_WKV6     ? GPU_OP_WKV6
                     : r->rule == RULE_WKV7   ? GPU_OP_WKV7
                     : r->rule == RULE_KDA    ? GPU_OP_KDA
                     : r->rule == RULE_MAMBA2 ? GPU_OP_MAMBA2
                                              : GPU_OP_DELTA_RULE;
    size_t longest = l->shape.longest[ROWS_ALL];
    if (longest == 1 && l->gpu->fuses) {
        ChainOp s = op_by_heads(l, op, kind, r->heads, NULL, NULL);
        s.grain = s.block.count = (uint32_t)r->key_heads;
        s.block.first = (uint32_t)r->key_size;
        s.block.slot = (uint32_t)op->slot.first;
        s.slot_floats = op->slot.count;
        s.heavy = true;
        add_to_chain(l, s);
        return;
    }
    bool chunked = longest > 1 && longest >= l->gpu->info.chunked_from;
    GpuScan *scan = &begin_launch(l, chunked ? GPU_SCAN_CHUNKED : GPU_SCAN)->scan;
    *scan = (GpuScan){rows_table(l, op->rows), .kind = kind,          (uint32_t)r->heads,
                      (uint32_t)r->key_heads,  (uint32_t)r->key_size, (uint32_t)r->value_size,
                      (uint32_t)op->slot.first};
    for (size_t i = 0; i < COUNT_OF(scan->in); i++)
        scan->in[i] = reads(l, op->inputs[i]);
    scan->out = writes(l, op->out[0]);
    touches(l, SPACE_SLOT, op->slot.first, op->slot.count, true);
    l->open_work += 4 * op->slot.count * scan->rows.n_rows;
}

/* Lowers an op that becomes exactly one ChainOp. */
static ChainOp single_op(const Lowering *l, const Op *op)
{
    ChainOp s;
    switch (op->kind) {
    case OP_RMS_NORM:
    case OP_LAYER_NORM:
        return chain_norm(l, op);
    case OP_BIAS:
    case OP_SCALE:
        s = chain_op(l, op, op->kind == OP_BIAS ? GPU_OP_ADD : GPU_OP_MULTIPLY);
        s.block.vector[0] = vector_address(l, op->by_vector.vector);
        return s;
    case OP_ADD:
    case OP_MULTIPLY:
        return chain_op(l, op, op->kind == OP_ADD ? GPU_OP_ADD : GPU_OP_MULTIPLY);
    case OP_ACTIVATE:
        s = chain_op(l, op, GPU_OP_ACTIVATE);
        s.block.activation = op->activate.activation;
        return s;
    case OP_GATHER:
        s = chain_op(l, op, GPU_OP_GATHER);
        s.block.vector[0] = vector_address(l, op->by_vector.vector);
        return s;
    case OP_TIMES:
        s = chain_op(l, op, GPU_OP_TIMES);
        s.block.scalar = op->times.factor;
        return s;
    case OP_SCALE_HEADS:
        return op_by_heads(l, op, GPU_OP_SCALE_HEADS, width_of(l, op->scale_heads.factors), NULL,
                           NULL);
    case OP_SLICE:
        s = chain_op(l, op, GPU_OP_SLICE);
        s.block.first = (uint32_t)op->slice.first;
        s.block.count = (uint32_t)op->slice.count;
        s.block.slot = width_of(l, op->slice.x);
        s.extent[0] = WHOLE_ROW;
        return s;
    case OP_SUM_HEADS:
        s = op_by_heads(l, op, GPU_OP_SUM_HEADS, op->sum.count, NULL, NULL);
        s.block.width = width_of(l, op->sum.x);
        return s;
    case OP_SUM_PARTS:
        s = chain_op(l, op, GPU_OP_SUM_PARTS);
        s.block.count = (uint32_t)op->sum.count;
        s.extent[0] = WHOLE_ROW;
        return s;
    case OP_LERP:
        return chain_op(l, op, GPU_OP_LERP);
    case OP_ANGLES:
        s = chain_op(l, op, GPU_OP_ANGLES);
        s.block.vector[0] = l->turns + turns_offset(l->plan, op);
        s.block.scalar = op->angles.amplitude;
        s.block.first = op->angles.lag;
        s.grain = 1;
        return s;
    case OP_ROPE:
        s = op_by_heads(l, op, GPU_OP_ROPE, op->rope.heads, NULL, NULL);
        s.block.count = width_of(l, op->rope.angles) / 2;
        s.extent[1] = WHOLE_ROW;
        return s;
    case OP_COMBINE:
        s = chain_op(l, op, GPU_OP_COMBINE);
        s.block.count = width_of(l, op->combine.shares);
        s.extent[0] = s.extent[1] = WHOLE_ROW;
        return s;
    case OP_TILE_HEADS:
        s = op_by_heads(l, op, GPU_OP_TILE_HEADS, op->tile_heads.heads, NULL, NULL);
        s.block.count = (uint32_t)op->tile_heads.key_heads;
        s.extent[0] = WHOLE_ROW;
        return s;
    case OP_RWKV7_KEYS:
        return op_by_heads(l, op, GPU_OP_RWKV7_KEYS, op->rwkv7_keys.heads, op->rwkv7_keys.k_k,
                           op->rwkv7_keys.k_a);
    case OP_WKV_BONUS:
        return op_by_heads(l, op, GPU_OP_WKV_BONUS, op->wkv_bonus.heads, op->wkv_bonus.bonus, NULL);
    default:
        s = chain_op(l, op, GPU_OP_SELECT);
        s.extent[0] = OTHER_ROWS;
        return s;
    }
}

/* ---- Matmuls, experts and attention ----
 *
 * For a few rows, products share launches, and take on the norm and the token shift before them. */

/* The choice goes by all of the step's rows, not the op's. A hook can widen an op to all rows, and
 * must not change its kernel, since GEMV and GEMM sum in different orders. */
static bool takes_gemv(const Lowering *l)
{
    return l->shape.n_rows[ROWS_ALL] <= GPU_GEMV_ROWS;
}

static bool only_multiplied(const Lowering *l, Value x)
{
    return l->sources[x].n_products && l->sources[x].n_products == l->sources[x].n_readers;
}

static const Op *last_product_of(const Lowering *l, const Op *shift)
{
    const Op *last = shift;
    for (size_t i = 0; i < MAX_OPERANDS && shift->out[i]; i++)
        if (l->sources[shift->out[i]].last_reader > last)
            last = l->sources[shift->out[i]].last_reader;
    return last;
}

static bool can_fold_shift(const Lowering *l, const Op *shift)
{
    if (l->shape.longest[ROWS_ALL] > 1 || l->shape.n_journaled)
        return false;
    for (size_t i = 0; i < MAX_OPERANDS && shift->out[i]; i++)
        if (!shift->shift_mix.mixes[i] || !only_multiplied(l, shift->out[i]))
            return false;
    /* Until its products are done the slot holds the old token, which nobody else may look for. */
    for (const Op *op = shift + 1, *last = last_product_of(l, shift); op < last; op++)
        if (op->kind == OP_SHIFT_MIX ||
            (op->kind == OP_TAP && (op->tap.access.slot.count || op->tap.access.reads_cache)))
            return false;
    return true;
}

static bool can_fold_norm(const Lowering *l, const Op *norm)
{
    const ValueSource *result = &l->sources[norm->out[0]];
    bool shifted = result->n_readers == 1 && result->last_reader &&
                   result->last_reader->kind == OP_SHIFT_MIX &&
                   l->sources[result->last_reader->out[0]].folded;
    return norm->norm.heads == 1 && norm->norm.gain &&
           norm->norm.gain->columns == width_of(l, norm->out[0]) &&
           (shifted || only_multiplied(l, norm->out[0]));
}

static void choose_folds(Lowering *l)
{
    for (size_t index = l->plan->n_ops; l->gpu->fuses && index-- > 0;) {
        const Op *op = &l->plan->ops[index];
        bool is_norm = op->kind == OP_RMS_NORM || op->kind == OP_LAYER_NORM;
        bool folds = takes_gemv(l) && (is_norm ? can_fold_norm(l, op)
                                               : op->kind == OP_SHIFT_MIX && can_fold_shift(l, op));
        for (size_t i = 0; folds && i < MAX_OPERANDS && op->out[i]; i++)
            l->sources[op->out[i]].folded = true;
    }
}

static const Op *folded_op(const Lowering *l, BufferId x)
{
    const ValueSource *source = x < l->plan->n_values ? &l->sources[l->sources[x].same] : NULL;
    return source && source->folded ? source->producer : NULL;
}

static GpuInput read_input(Lowering *l, BufferId x, size_t width)
{
    GpuInput input = {.width = (uint32_t)width};
    const Op *op = folded_op(l, x);
    if (op && op->kind == OP_SHIFT_MIX) {
        for (size_t i = 0; i < MAX_OPERANDS; i++)
            if (op->out[i] == l->sources[x].same)
                input.mix = vector_address(l, op->shift_mix.mixes[i]);
        input.slot = (uint32_t)op->slot.first;
        touches(l, SPACE_SLOT, op->slot.first, width, false);
        op = folded_op(l, x = op->shift_mix.x);
    }
    if (op) {
        input.norm = op->kind == OP_RMS_NORM ? GPU_NORM_RMS : GPU_NORM_LAYER;
        input.gain = vector_address(l, op->norm.gain);
        input.bias = vector_address(l, op->norm.bias);
        input.epsilon = op->norm.epsilon;
        x = op->norm.x;
    }
    input.x = reads(l, x);
    return input;
}

/* A stack's product, before it is cut into pieces. */
typedef struct Product {
    const Op *op;
    const Weight *stack, *bias;
    BufferId x, out, residual, chosen;
    size_t parts;
    bool shares_input; /* All parts multiply the same input. */
    Activation activation;
} Product;

static GpuProduct piece_of(Lowering *l, const Product *p, size_t piece)
{
    const Weight *stack = p->stack;
    size_t skipped = piece * gpu_weight(l->gpu, stack)->piece_rows * sizeof(float);
    GpuProduct block = {
        gpu_matrix(l->gpu, stack, piece),
        .parts = (uint32_t)p->parts,
        .in_step = p->shares_input ? 0 : (uint32_t)stack->columns,
        .out_step = (uint32_t)stack->rows,
        .out_width = (uint32_t)(p->parts * stack->rows),
        .activation = p->activation,
        .entries = (uint32_t)stack->count,
    };
    block.input = read_input(l, p->x, (p->shares_input ? 1 : p->parts) * stack->columns);
    block.chosen = reads(l, p->chosen);
    block.bias = p->bias ? vector_address(l, p->bias) + skipped : 0;
    block.residual = p->residual ? reads(l, p->residual) + skipped : 0;
    block.out = writes(l, p->out) + skipped;
    l->open_work +=
        l->shape.n_rows[p->op->rows] * p->parts * block.matrix.rows * block.matrix.columns;
    return block;
}

static GpuGemv *join_gemv(Lowering *l, const Product *p)
{
    const Op *op = p->op, *shift = l->unkept;
    if (l->open && l->open->kernel == GPU_GEMV && l->gpu->fuses && l->open_stage == op->stage &&
        l->open_rows == row_set(l, op->rows) && l->open->gemv.n_products < GPU_MAX_PRODUCTS &&
        buffer_of(l, p->x)->writer != l->n_launches)
        return &l->open->gemv;
    GpuGemv *gemv = &begin_launch(l, GPU_GEMV)->gemv;
    gemv->rows = rows_table(l, op->rows);
    l->open_rows = row_set(l, op->rows);
    l->open_stage = op->stage;
    if (shift && last_product_of(l, shift)->stage < op->stage && l->open_rows == ROWS_ALL) {
        gemv->keep = read_input(l, shift->shift_mix.x, width_of(l, shift->shift_mix.x));
        gemv->keep.slot = (uint32_t)shift->slot.first;
        touches(l, SPACE_SLOT, shift->slot.first, gemv->keep.width, true);
        l->unkept = NULL;
    }
    return gemv;
}

/* Each expert's last tile may be partly empty. */
static uint32_t group_pairs(Lowering *l, const Product *p, BufferId *order, BufferId *tiles)
{
    size_t n_pairs = l->shape.n_rows[p->op->rows] * p->parts, size = l->gpu->info.tile_pairs;
    size_t n_tiles = n_pairs / size + min_size(p->stack->count, n_pairs);
    GpuGroup *group = &begin_launch(l, GPU_GROUP)->group;
    *group = (GpuGroup){reads(l, p->chosen), .n_pairs = (uint32_t)n_pairs,
                        (uint32_t)p->stack->count, (uint32_t)n_tiles, (uint32_t)size};
    group->order = writes(l, *order = add_buffer(l, n_pairs * sizeof(uint32_t)));
    group->tiles = writes(l, *tiles = add_buffer(l, n_tiles * sizeof(GpuTile)));
    return (uint32_t)n_tiles;
}

static void add_product(Lowering *l, Product p)
{
    bool few = takes_gemv(l);
    ValueSource *choice = &l->sources[p.chosen];
    if (!few && p.chosen && !choice->n_tiles) /* Gate, up and down share their tiles. */
        choice->n_tiles = group_pairs(l, &p, &choice->order, &choice->tiles);
    for (size_t i = 0; i < gpu_weight(l->gpu, p.stack)->n_pieces; i++) {
        if (few) {
            GpuGemv *gemv = join_gemv(l, &p);
            gemv->products[gemv->n_products++] = piece_of(l, &p, i);
            continue;
        }
        GpuGemm *gemm = &begin_launch(l, GPU_GEMM)->gemm;
        gemm->product = piece_of(l, &p, i);
        gemm->order = reads(l, choice->order);
        gemm->tiles = reads(l, choice->tiles);
        gemm->n_rows = (uint32_t)l->shape.n_rows[p.op->rows];
        gemm->n_tiles = choice->n_tiles;
    }
}

static void lower_product(Lowering *l, const Op *op)
{
    const MatmulOp *m = &op->matmul;
    add_product(l,
                (Product){op, m->matrix, m->bias, m->x, op->out[0], m->residual, m->chosen,
                          .parts = m->chosen ? width_of(l, m->chosen) : 1,
                          .shares_input = width_of(l, m->x) == m->matrix->columns, m->activation});
}

static void lower_route(Lowering *l, const Op *op)
{
    const Routing *r = &op->route.routing;
    GpuRoute *route = &begin_launch(l, GPU_ROUTE)->route;
    *route = (GpuRoute){reads(l, op->route.logits),
                        vector_address(l, op->route.bias),
                        .n_rows = (uint32_t)l->shape.n_rows[op->rows],
                        width_of(l, op->route.logits),
                        (uint32_t)r->chosen,
                        (uint32_t)r->groups,
                        (uint32_t)r->chosen_groups,
                        r->sigmoid,
                        r->normalize,
                        r->scale};
    route->chosen = writes(l, op->out[OUT_CHOSEN]);
    route->shares = writes(l, op->out[OUT_SHARES]);
}

static void lower_choose_blocks(Lowering *l, const Op *op)
{
    const ChooseBlocksOp *c = &op->choose_blocks;
    const GpuCache *cache = cache_layout(l, c->cache);
    size_t n_rows = l->shape.n_rows[op->rows];
    GpuChoose block = {.cache = *cache,
                       .heads = (uint32_t)c->heads,
                       width_of(l, op->out[0]),
                       (uint32_t)divide_up(l->shape.n_keys, cache->block_size)};
    block.n_blocks = (uint32_t)min_size(block.most_blocks, MOST_SPLITS * l->gpu->info.split_keys);
    BufferId scores = add_buffer(l, n_rows * block.most_blocks * sizeof(float));
    for (; block.first_block < block.most_blocks; block.first_block += block.n_blocks) {
        GpuLaunch *launch = begin_launch(l, GPU_SCORE_BLOCKS);
        block.rows = rows_table(l, op->rows);
        block.queries = reads(l, c->queries);
        block.scores = writes(l, scores);
        touches(l, SPACE_CACHE, c->cache, 1, false);
        launch->choose = block;
        l->open_work += n_rows * block.n_blocks * c->heads * cache->key_size;
    }
    GpuLaunch *launch = begin_launch(l, GPU_CHOOSE_BLOCKS);
    block.rows = rows_table(l, op->rows);
    block.scores = reads(l, scores);
    block.chosen = writes(l, op->out[0]);
    launch->choose = block;
}

/* A bound on the numbers that GpuAttend gives to a row's keys. */
static size_t most_keys(const Lowering *l, const Op *op)
{
    const AttentionOp *a = &op->attention;
    const Cache *cache = &l->plan->caches[a->cache];
    size_t all = cache->group == SOURCE_GROUP ? l->shape.n_source_keys : l->shape.n_keys;
    if (a->chosen_blocks)
        return (min_size(width_of(l, a->chosen_blocks), divide_up(all, a->block_size)) + 1) *
               a->block_size;
    if (cache->window && cache->window < all)
        return min_size(all, PAGE_TOKENS + cache->window + l->shape.longest[op->rows]);
    return all;
}

/* Few queries split their keys over workgroups. No launch walks more than a bounded run of keys. */
static void attend(Lowering *l, const Op *op, BufferId queries, BufferId out)
{
    const GpuCache *cache = cache_layout(l, op->attention.cache);
    size_t n_queries = l->shape.n_rows[op->rows] * op->attention.heads, n_keys = most_keys(l, op);
    size_t n_splits = min_size(divide_up(n_keys, SPLIT_KEYS),
                               min_size(MOST_SPLITS, divide_up(ENOUGH_GROUPS, n_queries)));
    size_t split_keys =
        min_size(round_up(divide_up(n_keys, n_splits), PAGE_TOKENS), l->gpu->info.split_keys);
    size_t size = cache->latent ? cache->key_size : cache->value_size;
    BufferId sums = add_buffer(l, n_queries * n_splits * size * sizeof(float));
    BufferId weights = add_buffer(l, n_queries * n_splits * 2 * sizeof(float));
    const Weight *bias = op->attention.position_bias;
    GpuAttend block = {
        .cache = *cache,
        .heads = (uint32_t)op->attention.heads,
        (uint32_t)n_splits,
        .split_keys = (uint32_t)split_keys,
        op->attention.scale,
        (uint32_t)op->attention.skipped_keys,
        (uint32_t)min_size(l->plan->caches[op->attention.cache].window, INT32_MAX),
        op->attention.unmasked,
        vector_address(l, bias),
        .reach = bias ? (uint32_t)(bias->rows * bias->columns / op->attention.heads / 2) : 0,
        width_of(l, op->attention.chosen_blocks),
        (uint32_t)op->attention.block_size};
    /* Rows that choose their own blocks have no keys in common for a tile to share. */
    bool tiled = !block.n_chosen && l->shape.longest[op->rows] >= l->gpu->info.tiled_from;
    for (; block.first_key < n_keys; block.first_key += block.n_splits * block.split_keys) {
        GpuLaunch *launch = begin_launch(l, tiled ? GPU_ATTEND_TILED : GPU_ATTEND);
        block.rows = rows_table(l, op->rows);
        block.queries = reads(l, queries);
        block.rotated_queries = reads(l, op->attention.rotated_queries);
        block.chosen = reads(l, op->attention.chosen_blocks);
        block.sums = writes(l, sums);
        block.weights = writes(l, weights);
        touches(l, SPACE_CACHE, op->attention.cache, 1, false);
        launch->attend = block;
        l->open_work += n_queries * n_splits * split_keys * (cache->key_size + size);
    }
    lower_merge(l, op, &block, sums, weights, out);
}

static void lower_attention(Lowering *l, const Op *op)
{
    if (op->kind == OP_ATTENTION) {
        attend(l, op, op->attention.queries, op->out[0]);
        return;
    }
    size_t bytes = l->shape.n_rows[op->rows] * op->attention.heads * op->attention.to_latent->rows *
                   sizeof(float);
    BufferId queries = add_buffer(l, bytes), means = add_buffer(l, bytes);
    add_product(l, (Product){op, op->attention.to_latent, NULL, op->attention.queries, queries,
                             .parts = op->attention.heads});
    attend(l, op, queries, means);
    add_product(l, (Product){op, op->attention.to_value, NULL, means, op->out[0],
                             .parts = op->attention.heads});
}

/* Whether a folded shift has yet to store its token, and no op from `before` on reads the old
 * one. */
static bool can_keep(const Lowering *l, const Op *before)
{
    return l->unkept && (!before || last_product_of(l, l->unkept) < before);
}

/* ---- The whole step ---- */

static size_t take(size_t *end, size_t bytes)
{
    size_t start = *end;
    *end += round_up(bytes, IO_ALIGNMENT);
    return start;
}

static size_t logit_bytes(const Lowering *l)
{
    return l->shape.n_rows[ROWS_WANTED] * width_of(l, l->plan->logits) * sizeof(float);
}

static size_t journal_bytes(const Lowering *l)
{
    return l->shape.n_journaled * l->plan->journal_floats * sizeof(float);
}

static IoLayout lay_out_io(const Lowering *l)
{
    const StepShape *shape = &l->shape;
    IoLayout m = {0};
    for (RowSet set = 0; set < ROW_SET_COUNT; set++) {
        bool own = row_set(l, set) == set;
        m.spans[set] = own ? take(&m.bytes, shape->n_spans * sizeof(GpuSpan)) : m.spans[ROWS_ALL];
        m.rows[set] = own ? take(&m.bytes, shape->n_rows[set] * sizeof(GpuRow)) : m.rows[ROWS_ALL];
    }
    m.draws = take(&m.bytes, shape->draws ? shape->n_spans * sizeof(GpuSampler) : 0);
    m.pages = take(&m.bytes, shape->n_pages * sizeof(GpuAddress));
    m.tables_bytes = m.bytes;
    m.drawn = take(&m.bytes, shape->n_spans * sizeof(GpuSampled));
    m.journal = take(&m.bytes, journal_bytes(l));
    m.supplied = take(&m.bytes, supplied_offset(l->plan, shape, l->plan->ops + l->plan->n_ops));
    size_t most = shape->keeps_logits ? 0 : logit_bytes(l);
    for (const Op *op = l->plan->ops; op < l->plan->ops + l->plan->n_ops; op++) {
        size_t bytes = 0;
        for (size_t i = 0; op->kind == OP_TAP && i < MAX_OPERANDS; i++)
            bytes += tap_value_bytes(l->plan, shape, op, i);
        most = max_size(most, bytes);
    }
    m.values = take(&m.bytes, most);
    return m;
}

static bool selects_all(const Lowering *l, const Op *op)
{
    return op->kind == OP_SELECT && row_set(l, ROWS_WANTED) == ROWS_ALL;
}

static void find_sources(Lowering *l)
{
    const Plan *plan = l->plan;
    for (Value x = 0; x < plan->n_values; x++) {
        l->sources[x] = (ValueSource){x};
        add_buffer(l, l->shape.n_rows[plan->values[x].rows] * plan_width(plan, x) * sizeof(float));
    }
    for (const Op *op = plan->ops; op < plan->ops + plan->n_ops; op++) {
        if (selects_all(l, op)) {
            l->sources[op->out[0]].same = op->select.x;
            continue;
        }
        FOR_EACH_INPUT (x, op) {
            ValueSource *input = &l->sources[l->sources[*x].same];
            input->n_readers++;
            input->n_products += op->kind == OP_MATMUL && x == &op->matmul.x;
            input->last_reader = op;
        }
        FOR_EACH_RESULT (x, op)
            l->sources[*x].producer = op;
    }
    l->sources[l->sources[plan->logits].same].n_readers++;
}

static void lower_tap(Lowering *l, const Op *tap)
{
    size_t offset = l->io.values;
    for (size_t i = 0; i < MAX_OPERANDS; i++) {
        size_t bytes = tap_value_bytes(l->plan, &l->shape, tap, i);
        add_copy(l, tap->tap.values[i], offset, tap->tap.values[i] ? bytes : 0, false);
        offset += bytes;
    }
    end_list(l, tap);
    offset = l->io.values;
    for (size_t i = 0; i < MAX_OPERANDS; i++) {
        size_t bytes = tap_value_bytes(l->plan, &l->shape, tap, i);
        add_copy(l, tap->out[i], offset, l->sources[tap->out[i]].n_readers ? bytes : 0, true);
        offset += bytes;
    }
}

static void lower_op(Lowering *l, const Op *op)
{
    if ((op->kind == OP_TAP || op->kind == OP_SHIFT_MIX) && can_keep(l, op))
        lower_unkept(l);
    if (op->kind == OP_TAP) {
        lower_tap(l, op);
        return;
    }
    if (l->shape.n_rows[op->rows] == 0 || selects_all(l, op))
        return;
    if (l->shape.n_journaled && op_writes_slot(op))
        lower_journal(l, op);
    if (l->sources[op->out[0]].folded)
        l->unkept = op->kind == OP_SHIFT_MIX ? op : l->unkept;
    else if (op_traits(op)->multiplies)
        lower_product(l, op);
    else if (op->kind == OP_ATTENTION || op->kind == OP_LATENT_ATTENTION)
        lower_attention(l, op);
    else if (op->kind == OP_RECURRENCE)
        lower_recurrence(l, op);
    else if (op->kind == OP_ROUTE)
        lower_route(l, op);
    else if (op->kind == OP_EMBED)
        lower_embed(l, op);
    else if (is_supplied(&l->shape, op))
        lower_supplied(l, op);
    else if (op->kind == OP_CHOOSE_BLOCKS)
        lower_choose_blocks(l, op);
    else if (op->kind == OP_CACHE_WRITE)
        lower_cache_write(l, op);
    else if (op->kind == OP_SHIFT_MIX)
        lower_shift(l, op);
    else if (op->kind == OP_CONVOLVE)
        lower_convolution(l, op);
    else
        add_to_chain(l, single_op(l, op));
}

/* A stage's products go last and together. The rest may then join the chain before them. */
static void lower_stage(Lowering *l, const Op *first, const Op *end)
{
    for (int products = 0; products < 2; products++)
        for (const Op *op = first; op < end && !l->out_of_memory; op++)
            if (op_traits(op)->multiplies == products)
                lower_op(l, op);
}

static void lower_sampling(Lowering *l)
{
    size_t n_draws = l->shape.n_spans, vocabulary = width_of(l, l->plan->logits);
    BufferId drawn = add_buffer(l, n_draws * sizeof(GpuSampled));
    GpuSample *sample = &begin_launch(l, GPU_SAMPLE)->sample;
    *sample = (GpuSample){reads(l, l->tables) + l->io.draws, .n_draws = (uint32_t)n_draws,
                          (uint32_t)vocabulary};
    reads(l, l->plan->logits);
    sample->drawn = writes(l, drawn);
    sample->scores = writes(l, add_buffer(l, n_draws * vocabulary * sizeof(float)));
    add_copy(l, drawn, l->io.drawn, n_draws * sizeof(GpuSampled), false);
}

static void lower_results(Lowering *l)
{
    Value logits = l->plan->logits;
    if (can_keep(l, NULL))
        lower_unkept(l);
    if (l->shape.keeps_logits)
        lower_keep(l, ROWS_WANTED, logits, width_of(l, logits), l->shard->end_float, 1);
    else
        add_copy(l, logits, l->io.values, logit_bytes(l), false);
    if (l->shape.draws)
        lower_sampling(l);
    add_copy(l, l->journal, l->io.journal, journal_bytes(l), false);
    end_list(l, NULL);
}

gander_status lower(Lowering *l, gander_error *err)
{
    const Plan *plan = l->plan;
    if (!l->sources && !(l->sources = mem_alloc(plan->n_values, sizeof *l->sources)))
        return FAIL_MEMORY(err);
    l->n_buffers = l->n_launches = l->n_accesses = l->n_submits = 0;
    l->has_tables = false;
    l->io = lay_out_io(l);
    find_sources(l);
    l->tables = add_buffer(l, l->io.tables_bytes);
    l->journal = add_buffer(l, journal_bytes(l));
    if (l->out_of_memory)
        return FAIL_MEMORY(err);
    choose_folds(l);
    const Op *last = plan->ops + plan->n_ops;
    for (const Op *first = plan->ops, *end = first; first < last; first = end) {
        while (end < last && end->stage == first->stage)
            end++;
        lower_stage(l, first, end);
    }
    lower_results(l);
    if (l->out_of_memory)
        return FAIL_MEMORY(err);
    if (l->placed)
        place_barriers(l->launches, l->accesses, l->n_accesses);
    return GANDER_OK;
}

void lowering_free(Lowering *l)
{
    free(l->sources);
    free(l->buffers);
    free(l->launches);
    free(l->accesses);
    free(l->submits);
}
