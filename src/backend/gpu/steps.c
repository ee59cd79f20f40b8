/* Row-wise ops become steps, and a step joins the open chain wherever a workgroup would only read
 * what it wrote itself. */
#include "backend/gpu/lower.h"

enum { NARROWEST_SLICE = 256 };

/* How much of an input a step's workgroup reads. */
typedef enum Extent { OWN_SLICE, WHOLE_ROW, OTHER_ROWS } Extent;

typedef struct Step {
    GpuStep block;
    RowSet rows;
    BufferId in[MAX_OPERANDS], out[2];
    Extent extent[MAX_OPERANDS];
    size_t grain; /* The slices must divide it; the width unless set. */
    bool heavy;   /* It needs a workgroup for each part of its grain to be quick. */
    bool leads;   /* It must start a chain. */
    size_t slot_floats;
    const GpuMatrix *table;
    const GpuCache *cache;
} Step;

static size_t gcd(size_t a, size_t b)
{
    while (b) {
        size_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

static bool can_join(const Lowering *l, const Step *s)
{
    if (!l->open || l->open->kernel != GPU_CHAIN || !l->gpu->fuses || s->leads)
        return false;
    const GpuChain *chain = &l->open->chain;
    size_t grain = gcd(l->grain, s->grain);
    if (l->open_rows != row_set(l, s->rows) || chain->n_steps == GPU_MAX_STEPS ||
        grain < l->least_slices || (s->heavy && grain < s->grain) ||
        (s->table && chain->table.data) ||
        (s->cache && chain->cache.heads && chain->cache.offset != s->cache->offset))
        return false;
    for (size_t i = 0; i < MAX_OPERANDS; i++) {
        const Buffer *input = buffer_of(l, s->in[i]);
        if (s->in[i] && input->writer == l->n_launches &&
            (s->extent[i] == OTHER_ROWS || (s->extent[i] == WHOLE_ROW && grain > 1)))
            return false;
    }
    return true;
}

void choose_slices(Lowering *l)
{
    size_t slices = min_size(l->grain, max_size(l->widest / NARROWEST_SLICE, l->least_slices));
    while (l->grain % slices)
        slices--;
    l->open->chain.slices = (uint32_t)slices;
}

static void add_step(Lowering *l, Step s)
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
    bool only_reads = s.block.kind == GPU_STEP_SHIFT || s.block.kind == GPU_STEP_CONVOLVE;
    touches(l, SPACE_SLOT, s.block.slot, s.slot_floats, !only_reads);
    GpuChain *chain = &l->open->chain;
    chain->table = s.table ? *s.table : chain->table;
    chain->cache = s.cache ? *s.cache : chain->cache;
    chain->steps[chain->n_steps++] = s.block;
}

/* With the op's operands where most steps want them. */
static Step step_for(const Lowering *l, const Op *op, GpuStepKind kind)
{
    Step s = {{.kind = kind,
               .width = width_of(l, op->out[0]),
               .heads = (uint32_t)op->heads,
               .slot = (uint32_t)op->slot,
               .activation = op->activation,
               .scalar = op->scalar},
              op->rows,
              .out = {op->out[0], op->out[1]},
              .grain = op->heads};
    memcpy(s.in, op->in, sizeof s.in);
    for (size_t i = 0; i < COUNT_OF(s.block.vector); i++)
        if (op->weight[i] && op->weight[i]->is_vector)
            s.block.vector[i] = vector_address(l, op->weight[i]);
    return s;
}

static Step norm_step(const Lowering *l, const Op *op)
{
    Step s = step_for(l, op, op->kind == OP_RMS_NORM ? GPU_STEP_RMS_NORM : GPU_STEP_LAYER_NORM);
    s.block.count = (uint32_t)op->weight[0]->columns;
    return s;
}

static void lower_embed(Lowering *l, const Op *op)
{
    const GpuWeight *table = gpu_weight(l->gpu, op->weight[0]);
    for (size_t i = 0; i < table->n_pieces; i++) {
        GpuMatrix piece = gpu_matrix(l->gpu, op->weight[0], i);
        Step s = step_for(l, op, GPU_STEP_EMBED);
        s.block.first = (uint32_t)(i * table->piece_rows);
        s.table = &piece;
        add_step(l, s);
    }
}

static void lower_cache_write(Lowering *l, const Op *op)
{
    const GpuCache *cache = &l->holding->caches[op->slot];
    for (uint32_t i = 0; i < 2; i++) {
        add_step(l, (Step){{.kind = GPU_STEP_CACHE,
                            .width = width_of(l, op->in[i]),
                            .heads = cache->heads,
                            .count = i},
                           op->rows,
                           {op->in[i]},
                           .grain = cache->heads,
                           .cache = cache});
        touches(l, SPACE_CACHE, op->slot, 1, true);
    }
}

/* In a longer span, other rows' workgroups read the window that the last row replaces. */
void lower_keep(Lowering *l, RowSet set, BufferId x, size_t width, size_t slot, size_t count)
{
    if (count)
        add_step(l, (Step){{.kind = GPU_STEP_KEEP,
                            .width = (uint32_t)width,
                            .count = (uint32_t)count,
                            .slot = (uint32_t)slot},
                           set,
                           {x},
                           .leads = l->shape.longest[set] > 1,
                           .slot_floats = count * width});
}

/* A token shift, or a convolution. */
static void lower_window(Lowering *l, const Op *op)
{
    size_t width = width_of(l, op->in[0]);
    size_t length = op->kind == OP_CONVOLVE ? op->weight[0]->rows - 1 : 1;
    for (size_t i = 0; i < MAX_OPERANDS && op->out[i]; i++) {
        Step s = step_for(l, op, op->kind == OP_CONVOLVE ? GPU_STEP_CONVOLVE : GPU_STEP_SHIFT);
        s.block.vector[0] = vector_address(l, op->weight[i]);
        s.block.vector[1] = op->kind == OP_CONVOLVE ? s.block.vector[1] : 0;
        s.out[1] = NO_VALUE;
        s.block.count = (uint32_t)length;
        s.out[0] = op->out[i];
        s.extent[0] = l->shape.longest[ROWS_ALL] > 1 ? OTHER_ROWS : OWN_SLICE;
        s.slot_floats = length * width;
        add_step(l, s);
    }
    lower_keep(l, op->rows, op->in[0], width, op->slot, length);
}

/* For a folded shift that no later product can end. */
void lower_unkept(Lowering *l)
{
    const Op *shift = l->unkept;
    const ValueSource *source = &l->sources[shift->in[0]];
    if (source->folded)
        add_step(l, norm_step(l, source->producer));
    lower_keep(l, shift->rows, shift->in[0], width_of(l, shift->in[0]), shift->slot, 1);
    l->unkept = NULL;
}

void lower_journal(Lowering *l, const Op *op)
{
    size_t offset = op->journal;
    for (size_t i = 0; i < MAX_OPERANDS && op->in[i]; offset += width_of(l, op->in[i++])) {
        add_step(l, (Step){{.kind = GPU_STEP_JOURNAL,
                            .width = width_of(l, op->in[i]),
                            .count = (uint32_t)l->plan->journal_floats,
                            .slot = (uint32_t)offset},
                           op->rows,
                           {op->in[i]}});
        writes(l, l->journal);
    }
}

void lower_merge(Lowering *l, const Op *op, const GpuAttend *attend, BufferId sums,
                 BufferId weights, BufferId out)
{
    uint32_t size = attend->cache.latent ? attend->cache.key_size : attend->cache.value_size;
    add_step(l, (Step){{.kind = GPU_STEP_MERGE,
                        .width = attend->heads * size,
                        .heads = attend->heads,
                        .count = attend->n_splits},
                       op->rows,
                       {sums, weights},
                       {out},
                       .grain = attend->heads,
                       .heavy = attend->n_splits > 1});
}

void lower_recurrence(Lowering *l, const Op *op)
{
    GpuStepKind kind = op->kind == OP_WKV6   ? GPU_STEP_WKV6
                       : op->kind == OP_WKV7 ? GPU_STEP_WKV7
                                             : GPU_STEP_DELTA_RULE;
    uint32_t heads = (uint32_t)op->heads, key_heads = (uint32_t)op->key_heads;
    uint32_t key_size = width_of(l, op->in[2]) / key_heads;
    size_t longest = l->shape.longest[ROWS_ALL], floats = op_slot_floats(l->plan, op);
    if (longest == 1 && l->gpu->fuses) {
        Step s = step_for(l, op, kind);
        s.grain = s.block.count = key_heads;
        s.block.first = key_size;
        s.heavy = true;
        s.slot_floats = floats;
        add_step(l, s);
        return;
    }
    bool chunked = longest > 1 && longest >= l->gpu->info.chunked_from;
    GpuScan *scan = &begin_launch(l, chunked ? GPU_SCAN_CHUNKED : GPU_SCAN)->scan;
    *scan =
        (GpuScan){rows_table(l, op->rows),         .kind = kind,      heads, key_heads, key_size,
                  width_of(l, op->out[0]) / heads, (uint32_t)op->slot};
    for (size_t i = 0; i < MAX_OPERANDS; i++)
        scan->in[i] = reads(l, op->in[i]);
    scan->out = writes(l, op->out[0]);
    touches(l, SPACE_SLOT, op->slot, floats, true);
    l->open_work += 4 * floats * scan->rows.n_rows;
}

static Step plain_step(const Lowering *l, const Op *op)
{
    static const GpuStepKind kinds[] = {
        [OP_BIAS] = GPU_STEP_ADD,
        [OP_ADD] = GPU_STEP_ADD,
        [OP_SCALE] = GPU_STEP_MULTIPLY,
        [OP_MULTIPLY] = GPU_STEP_MULTIPLY,
        [OP_ACTIVATE] = GPU_STEP_ACTIVATE,
        [OP_LERP] = GPU_STEP_LERP,
        [OP_ANGLES] = GPU_STEP_ANGLES,
        [OP_ROPE] = GPU_STEP_ROPE,
        [OP_COMBINE] = GPU_STEP_COMBINE,
        [OP_TILE_HEADS] = GPU_STEP_TILE_HEADS,
        [OP_WKV_BONUS] = GPU_STEP_WKV_BONUS,
        [OP_RWKV7_KEYS] = GPU_STEP_RWKV7_KEYS,
        [OP_SELECT] = GPU_STEP_SELECT,
    };
    Step s = step_for(l, op, kinds[op->kind]);
    if (op->kind == OP_ANGLES) {
        s.block.vector[0] = l->turns;
        s.grain = 1;
    } else if (op->kind == OP_ROPE) {
        s.block.count = width_of(l, op->in[1]) / 2;
        s.extent[1] = WHOLE_ROW;
    } else if (op->kind == OP_COMBINE) {
        s.block.count = width_of(l, op->in[1]);
        s.extent[0] = s.extent[1] = WHOLE_ROW;
    } else if (op->kind == OP_TILE_HEADS) {
        s.block.count = (uint32_t)op->key_heads;
        s.extent[0] = WHOLE_ROW;
    } else if (op->kind == OP_SELECT) {
        s.extent[0] = OTHER_ROWS;
    }
    return s;
}

void lower_row_wise(Lowering *l, const Op *op)
{
    switch (op->kind) {
    case OP_EMBED:
        lower_embed(l, op);
        break;
    case OP_RMS_NORM:
    case OP_LAYER_NORM:
        add_step(l, norm_step(l, op));
        break;
    case OP_CACHE_WRITE:
        lower_cache_write(l, op);
        break;
    case OP_SHIFT_MIX:
    case OP_CONVOLVE:
        lower_window(l, op);
        break;
    default:
        add_step(l, plain_step(l, op));
    }
}
