#include "rig.h"

#include "backend/device.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* A GPU takes its weights once they are all known. */
typedef struct Stored {
    Weight *weight;
    const uint8_t *rows;
    struct Stored *next;
} Stored;

static void must(gander_status status, const gander_error *err)
{
    if (status != GANDER_OK) {
        printf("FAIL: %s\n", err->message);
        exit(1);
    }
}

static void *zeroed(Rig *rig, size_t count, size_t size)
{
    uint8_t *memory = must_have(arena_alloc(&rig->arena, 1, count * size + CACHE_LINE));
    return memory + -(uintptr_t)memory % CACHE_LINE;
}

void rig_open(Rig *rig, const Isa *isa, gander_precision precision, size_t threads, size_t n_tokens)
{
    *rig = (Rig){.n_tokens = n_tokens, .seed = 1};
    gander_model_options options = {.device = isa ? "cpu" : "ref", .threads = threads};
    options.precision = precision;
    gander_error err;
    must(device_open(&options, false, &rig->device, &err), &err);
    rig->device.own = isa ? isa_kernels(isa, precision) : NULL;
    plan_begin(&rig->plan, NULL);
    rig->plan.layer = 0;
}

void rig_open_gpu(Rig *rig, const char *device, gander_precision precision, size_t n_tokens)
{
    rig_open(rig, available_isa(0), precision, 1, n_tokens);
    rig->gpu = device;
}

static const Weight *keep_for_gpu(Rig *rig, Weight *weight, const uint8_t *rows)
{
    Stored *stored = zeroed(rig, 1, sizeof *stored);
    *stored = (Stored){weight, rows, rig->stored};
    rig->stored = stored;
    return weight;
}

void rig_close(Rig *rig)
{
    program_free(rig->program);
    device_close(&rig->device);
    plan_free(&rig->plan);
    arena_free(&rig->arena);
}

static float *random_values(Rig *rig, size_t count, float middle, float spread)
{
    float *values = zeroed(rig, count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = middle + spread * random_float(&rig->seed);
    return values;
}

const Weight *rig_vector(Rig *rig, size_t size, float middle, float spread)
{
    Weight *vector = zeroed(rig, 1, sizeof *vector);
    *vector = (Weight){1, size, TYPE_F32, true, random_values(rig, size, middle, spread)};
    return keep_for_gpu(rig, vector, NULL);
}

const Weight *rig_taps(Rig *rig, size_t n_taps, size_t width)
{
    Weight *taps = (Weight *)rig_vector(rig, n_taps * width, 0, 1);
    taps->rows = n_taps;
    taps->columns = width;
    return taps;
}

static void store_stack(const Rig *rig, const Weight *stack, const uint8_t *rows)
{
    size_t row_bytes = type_bytes(stack->type, stack->columns);
    for (size_t entry = 0; entry < stack->count; entry++, rows += stack->rows * row_bytes) {
        Weight matrix = weight_entry(stack, entry);
        for (size_t row = 0; row < stack->rows; row += WEIGHT_ROW_GROUP)
            rig->device.backend->store_rows(&matrix, row,
                                            min_size(WEIGHT_ROW_GROUP, stack->rows - row),
                                            rows + row * row_bytes);
    }
}

static const Weight *store(Rig *rig, Weight shape, const uint8_t *rows)
{
    Weight *stack = zeroed(rig, 1, sizeof *stack);
    *stack = shape;
    if (rig->gpu)
        return keep_for_gpu(rig, stack, rows);
    stack->stride = round_up(rig->device.backend->matrix_bytes(stack), CACHE_LINE);
    stack->data = zeroed(rig, stack->count, stack->stride);
    size_t row_bytes = type_bytes(shape.type, shape.columns);
    if (rig->maps_weights) {
        const uint8_t **entries = zeroed(rig, shape.count, sizeof *entries);
        for (size_t entry = 0; entry < shape.count; entry++)
            entries[entry] = rows + entry * shape.rows * row_bytes;
        stack->data = (void *)rows;
        stack->mapped = entries;
        return stack;
    }
    store_stack(rig, stack, rows);
    return stack;
}

/* Where a format has F16 scales, and roughly what its codes and groups multiply them by. */
typedef struct Scales {
    size_t offset, count;
    float gain;
} Scales;

#define SCALES(type, count, gain) [TYPE_##type] = {offsetof(Block##type, scale), count, gain}

static const Scales scales_of[TYPE_COUNT] = {
    SCALES(Q8_0, 1, 100), SCALES(Q4_0, 1, 10),         SCALES(Q4_1, 2, 10),
    SCALES(Q5_0, 1, 10),  SCALES(Q5_1, 2, 10),         SCALES(Q2_K, 2, 300),
    SCALES(Q3_K, 1, 300), SCALES(Q4_K, 2, 300),        SCALES(Q5_K, 2, 300),
    SCALES(Q6_K, 1, 300), SCALES(IQ4_NL, 1, 100),      SCALES(IQ4_XS, 1, 3000),
    SCALES(IQ1_S, 1, 10), SCALES(IQ2_XXS, 1, 60),      SCALES(IQ2_XS, 1, 60),
    SCALES(IQ2_S, 1, 60), SCALES(IQ3_XXS, 1, 150),     SCALES(IQ3_S, 1, 150),
    SCALES(TQ1_0, 1, 1),  SCALES(TQ2_0, 1, 1),         SCALES(Q1_0, 1, 1),
    SCALES(Q2_0, 1, 1),   [TYPE_IQ1_M] = {.gain = 10},
};

/* Gives a block scales that make its values about as large as `spread`. F32 would round the terms
 * of a constant block all one way, so its scales are powers of two, whose products add exactly. */
static void tame_scales(Rig *rig, uint8_t *block, DataType type, float spread, bool is_constant)
{
    const Scales *s = &scales_of[type];
    float *scales = random_values(rig, 2, 0, spread / fmaxf(s->gain, 1));
    for (size_t i = 0; is_constant && i < 2; i++)
        scales[i] = fmaxf(exp2f(logbf(scales[i])), 0x1p-24f); /* The least that F16 holds. */
    if (type == TYPE_MXFP4) {
        *block = (uint8_t)(120 + *block % 3);
    } else if (type == TYPE_NVFP4) { /* Subnormal and normal scales, and the NaN that means 0. */
        for (size_t g = 0; g < NVFP4_BLOCK / NARROW_GROUP; g++)
            block[g] = block[g] % 16 == 3 ? 0x7f : block[g] & 0x8f;
    } else if (type == TYPE_IQ1_M) {
        unsigned scale = f16_from_float(scales[0]);
        for (size_t at = offsetof(BlockIQ1_M, groups) + 1; at < sizeof(BlockIQ1_M); at += 2) {
            block[at] = (uint8_t)((block[at] & 15) | scale << 4);
            scale >>= 4;
        }
    } else {
        type_info(TYPE_F16)->encode(block + s->offset, scales, s->count);
    }
}

/* Random bits reach every code, and need no encoder. */
static void random_blocks(Rig *rig, uint8_t *bytes, size_t size, DataType type, float spread)
{
    for (size_t i = 0; i < size; i++)
        bytes[i] = (uint8_t)(128 + 127.99f * random_float(&rig->seed));
    if (type == TYPE_F8_E4M3) {
        for (size_t i = 0; i < size; i++)
            bytes[i] &= 0x9f; /* Under a quarter. */
        return;
    }
    /* The first block gets the largest sums that its codes can make. They grow with its length,
     * and must not hide the rest. */
    float faint = spread / (float)(2 * type_info(type)->block_values);
    size_t block_bytes = type_info(type)->block_bytes;
    memset(bytes, 0xff, block_bytes);
    for (size_t at = 0; at < size; at += block_bytes)
        tame_scales(rig, bytes + at, type, at ? spread : faint, at == 0);
}

const Weight *rig_stack(Rig *rig, size_t count, size_t rows, size_t columns, DataType type)
{
    size_t n = count * rows * columns;
    rig->has_halves |= type == TYPE_F16 || type == TYPE_BF16;
    float spread = 1 / sqrtf((float)columns), *values = random_values(rig, n, 0, spread);
    uint8_t *encoded = zeroed(rig, count * rows, type_bytes(type, columns));
    const TypeInfo *info = type_info(type);
    if (type == TYPE_Q8_0 || type == TYPE_Q4_0 || (info->block_values == 1 && info->encode))
        info->encode(encoded, values, n);
    else
        random_blocks(rig, encoded, type_bytes(type, n), type, spread);
    /* These get the largest sums too. No encoder writes -128. */
    if (type == TYPE_Q8_0 || type == TYPE_Q4_0)
        memset(encoded + sizeof(uint16_t), type == TYPE_Q8_0 ? 0x80 : 0xff,
               info->block_bytes - sizeof(uint16_t));
    Weight stack = {rows, columns, type, .count = count,
                    .scales = {rig->scaled_rows, rig->scaled_columns}};
    if (rig->scaled_rows)
        stack.scales.values = random_values(rig, count * scales_in_matrix(&stack), 1, 0.75f);
    return store(rig, stack, encoded);
}

const Weight *rig_matrix(Rig *rig, size_t rows, size_t columns, DataType type)
{
    return rig_stack(rig, 1, rows, columns, type);
}

static Value embed(Rig *rig, const float *values, size_t width)
{
    Weight shape = {SEQUENCES * rig->n_tokens, width, TYPE_F32, .count = 1};
    return op_embed(&rig->plan, store(rig, shape, (const uint8_t *)values));
}

Value rig_input(Rig *rig, size_t width, float middle, float spread)
{
    float *values = random_values(rig, SEQUENCES * rig->n_tokens * width, middle, spread);
    if (rig->nan_token)
        values[rig->nan_token * width + width / 2] = NAN;
    return embed(rig, values, width);
}

Value rig_whole_input(Rig *rig, size_t width)
{
    size_t count = SEQUENCES * rig->n_tokens * width;
    float *values = random_values(rig, count, 0, 127);
    for (size_t i = 0; i < count; i++) {
        /* Two rows are extreme throughout the first block of any format. */
        bool extreme = i % QUANT_BLOCK == 5 || (i < 2 * width && i % width < LARGEST_BLOCK);
        values[i] = !extreme ? rintf(values[i]) : i / width % 2 ? -127.0f : 127.0f;
    }
    return embed(rig, values, width);
}

static gander_status move_to_gpu(Rig *rig, gander_error *err)
{
    TRY(device_start(&rig->device, &(gander_model_options){.device = rig->gpu}, 1, err));
    if (!rig->device.has_own_memory)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "%s is no GPU", rig->gpu);
    for (Stored *s = rig->stored; s; s = s->next)
        TRY(device_add_weight(&rig->device, s->weight, (WeightUse){0}, err));
    TRY(device_add_plan(&rig->device, &rig->plan, err));
    TRY(device_begin_weights(&rig->device, err));
    for (Stored *s = rig->stored; s; s = s->next)
        if (s->rows)
            store_stack(rig, s->weight, s->rows);
    return device_end_weights(&rig->device, err);
}

void rig_compile(Rig *rig, Value result)
{
    gander_error err;
    rig->plan.logits = result;
    must(plan_optimize(&rig->plan, &err), &err);
    device_place_caches(&rig->device, &rig->plan);
    if (rig->gpu)
        must(move_to_gpu(rig, &err), &err);
    must(rig->device.backend->compile(&rig->device, &rig->plan, &rig->program, &err), &err);
    size_t rows[ROW_SET_COUNT] = {SEQUENCES * rig->n_tokens, SEQUENCES * rig->n_tokens};
    must(program_reserve(rig->program, rows, &err), &err);
}

static Span fresh_sequence(Rig *rig)
{
    const Plan *plan = &rig->plan;
    size_t n_pages = pages_for(plan, rig->n_tokens);
    uint8_t **pages = zeroed(rig, n_pages, sizeof *pages);
    for (size_t i = 0; i < n_pages; i++)
        pages[i] = must_have(block_create(&rig->device, plan, i % plan->n_cache_groups));
    size_t n_source_pages = divide_up(rig->n_tokens, PAGE_TOKENS);
    size_t source_bytes = group_page_bytes(plan, SOURCE_GROUP);
    uint8_t **source_pages = zeroed(rig, n_source_pages, sizeof *source_pages);
    for (size_t i = 0; source_bytes && i < n_source_pages; i++)
        source_pages[i] = must_have(block_create(&rig->device, plan, SOURCE_GROUP));
    return (Span){.slot = must_have(block_create(&rig->device, plan, SLOT_BLOCK)),
                  .pages = pages,
                  .source_pages = source_pages,
                  .source_length = rig->n_tokens};
}

static void end_sequences(const Rig *rig, const Span sequences[SEQUENCES])
{
    for (size_t i = 0; i < SEQUENCES; i++) {
        block_free(&rig->device, sequences[i].slot);
        for (size_t page = 0; page < pages_for(&rig->plan, rig->n_tokens); page++)
            block_free(&rig->device, sequences[i].pages[page]);
        for (size_t page = 0; page < divide_up(rig->n_tokens, PAGE_TOKENS); page++)
            block_free(&rig->device, sequences[i].source_pages[page]);
    }
}

/* Frees the pages that no later query sees, as the runtime does. */
static void free_unseen_pages(const Rig *rig, const Span *sequence)
{
    const Plan *plan = &rig->plan;
    uint8_t **pages = (uint8_t **)sequence->pages;
    for (size_t group = 0; group < plan->n_cache_groups; group++) {
        size_t first = sequence->position;
        for (const Cache *cache = plan->caches; cache < plan->caches + plan->n_caches; cache++)
            if (cache->group == group)
                first = min_size(
                    first,
                    keys_in_view(cache, &(AttentionOp){0}, sequence, sequence->position).first);
        for (size_t i = group; i < page_row(plan, first); i += plan->n_cache_groups) {
            block_free(&rig->device, pages[i]);
            pages[i] = NULL;
        }
    }
}

const float *rig_run(Rig *rig, const size_t strides[SEQUENCES])
{
    size_t width = plan_width(&rig->plan, rig->plan.logits);
    float *results = zeroed(rig, SEQUENCES * rig->n_tokens, width * sizeof *results);
    Span sequences[SEQUENCES], spans[SEQUENCES];
    for (size_t i = 0; i < SEQUENCES; i++)
        sequences[i] = fresh_sequence(rig);
    int32_t tokens[SEQUENCES * MOST_TOKENS]; /* A token's id is its row in the results. */
    uint32_t span_of_row[SEQUENCES * MOST_TOKENS];
    int32_t fed[SEQUENCES][MOST_TOKENS];
    for (;;) {
        Rows rows = {spans, span_of_row};
        Batch batch = {.tokens = tokens};
        for (size_t i = 0; i < SEQUENCES; i++) {
            Span *s = &sequences[i];
            free_unseen_pages(rig, s);
            s->earlier_tokens = fed[i];
            s->n_earlier_tokens = s->position;
            s->first_row = rows.count;
            s->n_rows = min_size(strides[i], rig->n_tokens - s->position);
            spans[batch.n_spans] = *s;
            for (size_t row = 0; row < s->n_rows; row++, rows.count++) {
                tokens[rows.count] = (int32_t)(i * rig->n_tokens + s->position);
                fed[i][s->position++] = tokens[rows.count];
                span_of_row[rows.count] = (uint32_t)batch.n_spans;
            }
            batch.n_spans += s->n_rows > 0;
        }
        if (rows.count == 0) {
            end_sequences(rig, sequences);
            return results;
        }
        batch.rows[ROWS_ALL] = batch.rows[ROWS_WANTED] = rows;
        rig->program->batch = &batch;
        if (!rig->device.backend->run(rig->program))
            must(GANDER_ERROR_DEVICE, &rig->program->failure);
        for (size_t row = 0; row < rows.count; row++)
            memcpy(results + (size_t)tokens[row] * width,
                   rig->device.backend->logits(rig->program, row), width * sizeof *results);
        rig->program->batch = NULL;
    }
}

const float *rig_define(Rig *ref, const Case *k)
{
    rig_open(ref, NULL, GANDER_PRECISION_EXACT, 1, k->n_tokens);
    rig_compile(ref, k->record(ref, k->shape));
    return rig_run(ref, (size_t[]){k->n_tokens, k->n_tokens});
}

double nmse(const float *got, const float *want, size_t n)
{
    double error = 0, total = 0;
    for (size_t i = 0; i < n; i++) {
        error += pow((double)got[i] - want[i], 2);
        total += pow(want[i], 2);
    }
    return error / total;
}
