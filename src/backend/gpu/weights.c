/* A model's weights on a GPU. */
#include "backend/gpu/gpu.h"

#include "quant/codebooks.h"

enum { SPARE_BYTES = 16 }; /* After a matrix, for wide loads. */

static size_t codes_bytes_of(const Weight *weight)
{
    size_t dense = type_bytes(weight->type, weight->columns);
    return weight->is_vector ? dense : round_up(dense, GPU_ROW_ALIGNMENT);
}

static size_t row_bytes_of(const Weight *weight)
{
    return codes_bytes_of(weight) +
           round_up(scales_in_row(weight) * sizeof(float), GPU_ROW_ALIGNMENT);
}

static size_t entries_of(const Weight *weight)
{
    return weight->is_vector ? 1 : weight->count;
}

uint64_t gpu_weight_bytes(const Weight *weight)
{
    return entries_of(weight) * weight->rows * row_bytes_of(weight);
}

static size_t rows_in_piece(const Weight *weight, const GpuWeight *own, size_t piece)
{
    return min_size(own->piece_rows, weight->rows - piece * own->piece_rows);
}

static bool has_codebook(DataType type)
{
    return type == TYPE_IQ1_S || type == TYPE_IQ1_M || type == TYPE_IQ2_XXS ||
           type == TYPE_IQ2_XS || type == TYPE_IQ2_S || type == TYPE_IQ3_XXS || type == TYPE_IQ3_S;
}

static gander_status upload_codebooks(Gpu *gpu, gander_error *err)
{
    TRY(gpu_allocate(gpu, sizeof codebook_words, &gpu->codebooks, err));
    return gpu_write(gpu, gpu->codebooks->address, codebook_words, sizeof codebook_words, err);
}

gander_status gpu_weight_create(Gpu *gpu, const Weight *weight, GpuWeight **out, gander_error *err)
{
    size_t across = entries_of(weight) * row_bytes_of(weight), piece_rows = weight->rows;
    if (!weight->is_vector && gpu_weight_bytes(weight) > gpu->largest_matrix)
        piece_rows =
            max_size(gpu->largest_matrix / across / WEIGHT_ROW_GROUP, 1) * WEIGHT_ROW_GROUP;
    size_t n_pieces = divide_up(weight->rows, piece_rows);
    GpuWeight *own = *out = mem_alloc(1, sizeof *own + n_pieces * sizeof(GpuBuffer *));
    if (!own)
        return FAIL_MEMORY(err);
    own->piece_rows = piece_rows;
    for (; own->n_pieces < n_pieces; own->n_pieces++) {
        size_t bytes = rows_in_piece(weight, own, own->n_pieces) * across;
        TRY(gpu_allocate(gpu, bytes + (weight->is_vector ? 0 : SPARE_BYTES),
                         &own->pieces[own->n_pieces], err));
    }
    return has_codebook(weight->type) && !gpu->codebooks ? upload_codebooks(gpu, err) : GANDER_OK;
}

void gpu_weight_free(Gpu *gpu, GpuWeight *weight)
{
    for (size_t i = 0; weight && i < weight->n_pieces; i++)
        gpu_release(gpu, weight->pieces[i]);
    free(weight);
}

GpuMatrix gpu_matrix(const Gpu *gpu, const Weight *stack, size_t piece)
{
    const GpuWeight *own = gpu_weight(gpu, stack);
    size_t rows = rows_in_piece(stack, own, piece), row_bytes = row_bytes_of(stack);
    GpuMatrix m = {own->pieces[piece]->address, rows * row_bytes,   stack->type, (uint32_t)rows,
                   (uint32_t)stack->columns,    (uint32_t)row_bytes};
    m.codebooks = gpu->codebooks ? gpu->codebooks->address : 0;
    m.scales_at = scales_in_row(stack) ? (uint32_t)codes_bytes_of(stack) : 0;
    while (m.scales_at && (size_t)1 << m.scale_shift < stack->scales.columns)
        m.scale_shift++;
    return m;
}

/* Finds row `first`, and returns how many of `most` rows can cross with it in one copy. */
static size_t locate_rows(const Gpu *gpu, const Weight *matrix, size_t first, size_t most,
                          GpuAddress *address)
{
    size_t piece_rows = gpu_weight(gpu, matrix)->piece_rows, within = first % piece_rows;
    GpuMatrix piece = gpu_matrix(gpu, matrix, first / piece_rows);
    *address = piece.data + matrix->entry * piece.entry_bytes + within * piece.row_bytes;
    return min_size(min_size(most, piece.rows - within), STAGING_BYTES / piece.row_bytes);
}

static gander_status check_row(const Gpu *gpu, const Weight *matrix, gander_error *err)
{
    if (row_bytes_of(matrix) > STAGING_BYTES)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "rows of %zu numbers are too long for %s; use --device cpu", matrix->columns,
                    gpu->name);
    return GANDER_OK;
}

gander_status gpu_store_rows(Gpu *gpu, const Weight *matrix, size_t first_row, size_t n_rows,
                             const uint8_t *rows, gander_error *err)
{
    TRY(check_row(gpu, matrix, err));
    size_t dense = type_bytes(matrix->type, matrix->columns), padded = row_bytes_of(matrix);
    for (size_t done = 0, n; done < n_rows; done += n) {
        GpuAddress address;
        uint8_t *to;
        n = locate_rows(gpu, matrix, first_row + done, n_rows - done, &address);
        TRY(gpu_stage(gpu, address, n * padded, &to, err));
        memset(to, 0, n * padded);
        for (size_t i = 0; i < n; i++, to += padded, rows += dense) {
            memcpy(to, rows, dense);
            if (matrix->scales.values)
                memcpy(to + codes_bytes_of(matrix), row_scales(matrix, first_row + done + i),
                       scales_in_row(matrix) * sizeof(float));
        }
    }
    return GANDER_OK;
}

gander_status gpu_read_rows(Gpu *gpu, const Weight *matrix, size_t first_row, size_t n_rows,
                            float *rows, gander_error *err)
{
    size_t padded = row_bytes_of(matrix);
    for (size_t done = 0, n; done < n_rows; done += n) {
        GpuAddress address;
        const uint8_t *from;
        n = locate_rows(gpu, matrix, first_row + done, n_rows - done, &address);
        TRY(gpu_view(gpu, address, n * padded, &from, err));
        for (size_t i = 0; i < n; i++, from += padded, rows += matrix->columns) {
            type_info(matrix->type)->decode(rows, from, matrix->columns);
            apply_row_scales(matrix, first_row + done + i, rows);
        }
    }
    return GANDER_OK;
}

gander_status gpu_repeat_rows(Gpu *gpu, const Weight *stack, size_t n_rows, gander_error *err)
{
    GpuMatrix first = gpu_matrix(gpu, stack, 0);
    uint64_t seed = min_size(n_rows, first.rows) * first.row_bytes;
    for (size_t i = 0; i < gpu_weight(gpu, stack)->n_pieces; i++) {
        GpuMatrix piece = gpu_matrix(gpu, stack, i);
        uint64_t total = stack->count * piece.entry_bytes;
        if (i > 0)
            TRY(gpu_copy(gpu, piece.data, first.data, min_size(seed, total), err));
        for (uint64_t done = seed; done < total; done *= 2)
            TRY(gpu_copy(gpu, piece.data + done, piece.data, min_size(done, total - done), err));
    }
    return GANDER_OK;
}
