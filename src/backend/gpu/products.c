/* Matmuls, experts and attention. For a few rows, products share launches, and take on the norm and
 * the token shift before them. */
#include "backend/gpu/lower.h"

enum {
    SPLIT_KEYS = 256,     /* Fewer are not worth a workgroup. */
    MOST_SPLITS = 32,     /* Merging reads them all. */
    ENOUGH_GROUPS = 2048, /* To fill any GPU. */
};

/* By all of the step's rows, since a hook can widen an op to them, and the two kernels sum in
 * different orders. */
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
        if (!shift->weight[i] || !only_multiplied(l, shift->out[i]))
            return false;
    /* Until its products are done the slot holds the old token, which nobody else may look for. */
    for (const Op *op = shift + 1, *last = last_product_of(l, shift); op < last; op++)
        if (op->kind == OP_SHIFT_MIX || (op->kind == OP_TAP && op->reach.kind != REACH_NOTHING))
            return false;
    return true;
}

static bool can_fold_norm(const Lowering *l, const Op *norm)
{
    const ValueSource *result = &l->sources[norm->out[0]];
    bool shifted = result->n_readers == 1 && result->last_reader &&
                   result->last_reader->kind == OP_SHIFT_MIX &&
                   l->sources[result->last_reader->out[0]].folded;
    return norm->heads == 1 && norm->weight[0]->columns == width_of(l, norm->out[0]) &&
           (shifted || only_multiplied(l, norm->out[0]));
}

void choose_folds(Lowering *l)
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
                input.mix = vector_address(l, op->weight[i]);
        input.slot = (uint32_t)op->slot;
        touches(l, SPACE_SLOT, op->slot, width, false);
        op = folded_op(l, x = op->in[0]);
    }
    if (op) {
        input.norm = op->kind == OP_RMS_NORM ? GPU_NORM_RMS : GPU_NORM_LAYER;
        input.gain = vector_address(l, op->weight[0]);
        input.bias = vector_address(l, op->weight[1]);
        input.epsilon = op->scalar;
        x = op->in[0];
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
    bool shares_input; /* Among the parts. */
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
        gemv->keep = read_input(l, shift->in[0], width_of(l, shift->in[0]));
        gemv->keep.slot = (uint32_t)shift->slot;
        touches(l, SPACE_SLOT, shift->slot, gemv->keep.width, true);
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

void lower_product(Lowering *l, const Op *op)
{
    const Weight *stack = op->weight[0];
    Product p = {op,
                 stack,
                 op->weight[1],
                 op->in[0],
                 op->out[0],
                 .parts = 1,
                 .shares_input = width_of(l, op->in[0]) == stack->columns,
                 op->activation};
    if (op->kind == OP_EXPERTS)
        p.parts = width_of(l, p.chosen = op->in[1]);
    else
        p.residual = op->in[1];
    add_product(l, p);
}

void lower_route(Lowering *l, const Op *op)
{
    const Routing *r = &op->routing;
    GpuRoute *route = &begin_launch(l, GPU_ROUTE)->route;
    *route = (GpuRoute){reads(l, op->in[0]),
                        vector_address(l, op->weight[0]),
                        .n_rows = (uint32_t)l->shape.n_rows[op->rows],
                        width_of(l, op->in[0]),
                        (uint32_t)r->chosen,
                        (uint32_t)r->groups,
                        (uint32_t)r->chosen_groups,
                        r->sigmoid,
                        r->normalize,
                        r->scale};
    route->chosen = writes(l, op->out[0]);
    route->shares = writes(l, op->out[1]);
}

/* Few queries split their keys over workgroups. No launch walks more than a bounded run of keys. */
static void attend(Lowering *l, const Op *op, BufferId queries, BufferId out)
{
    const GpuCache *cache = &l->holding->caches[op->slot];
    size_t n_queries = l->shape.n_rows[op->rows] * op->heads, n_keys = l->shape.n_keys;
    size_t n_splits = min_size(divide_up(n_keys, SPLIT_KEYS),
                               min_size(MOST_SPLITS, divide_up(ENOUGH_GROUPS, n_queries)));
    size_t split_keys =
        min_size(round_up(divide_up(n_keys, n_splits), PAGE_TOKENS), l->gpu->info.split_keys);
    size_t size = cache->latent ? cache->key_size : cache->value_size;
    BufferId sums = add_buffer(l, n_queries * n_splits * size * sizeof(float));
    BufferId weights = add_buffer(l, n_queries * n_splits * 2 * sizeof(float));
    GpuAttend block = {.cache = *cache,
                       .heads = (uint32_t)op->heads,
                       (uint32_t)n_splits,
                       .split_keys = (uint32_t)split_keys,
                       op->scalar};
    bool tiled = l->shape.longest[op->rows] >= l->gpu->info.tiled_from;
    for (; block.first_key < n_keys; block.first_key += block.n_splits * block.split_keys) {
        GpuLaunch *launch = begin_launch(l, tiled ? GPU_ATTEND_TILED : GPU_ATTEND);
        block.rows = rows_table(l, op->rows);
        block.queries = reads(l, queries);
        block.rotated_queries = reads(l, op->in[2]);
        block.sums = writes(l, sums);
        block.weights = writes(l, weights);
        touches(l, SPACE_CACHE, op->slot, 1, false);
        launch->attend = block;
        l->open_work += n_queries * n_splits * split_keys * (cache->key_size + size);
    }
    lower_merge(l, op, &block, sums, weights, out);
}

void lower_attention(Lowering *l, const Op *op)
{
    if (op->kind == OP_ATTENTION) {
        attend(l, op, op->in[0], op->out[0]);
        return;
    }
    size_t bytes = l->shape.n_rows[op->rows] * op->heads * op->weight[0]->rows * sizeof(float);
    BufferId queries = add_buffer(l, bytes), means = add_buffer(l, bytes);
    add_product(l, (Product){op, op->weight[0], NULL, op->in[0], queries, .parts = op->heads});
    attend(l, op, queries, means);
    add_product(l, (Product){op, op->weight[1], NULL, means, op->out[0], .parts = op->heads});
}

bool can_keep(const Lowering *l, const Op *before)
{
    return l->unkept && (!before || last_product_of(l, l->unkept) < before);
}
