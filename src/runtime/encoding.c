#include "runtime/encoding.h"

#include "quant/half.h"
#include "runtime/patches.h"

struct Encoding {
    gander_image *image;
    const gander_model *tower;
    Patches patches;
    size_t chunk;
    Hooks *hooks;
    bool *hooked; /* By hook point, or NULL. */

    uint8_t **pages; /* Of the two caches. */
    size_t n_pages;
    float *residuals, *queries, *embeddings;

    size_t pass, n_done; /* So many rows have been through this pass. */
    Plan plan;           /* This pass alone. */
    Program *program;
    Batch batch;
    uint32_t *zeros; /* For each row of a chunk, as its span and as its token. */
};

static bool is_last_pass(const Encoding *e)
{
    return e->pass == e->tower->plan.pass;
}

static size_t rows_in_pass(const Encoding *e)
{
    return is_last_pass(e) ? e->image->info.n_tokens : e->image->info.n_patches;
}

/* This is Batch.on_tap. */
static bool serve_tap(void *context, const Op *tap, float *const values[MAX_OPERANDS])
{
    Encoding *e = context;
    const char *port = port_name(&e->plan, tap);
    if (!port) {
        e->hooks->owners[0] = (SpanOwner){.position = e->n_done, .edited_at = SIZE_MAX};
        return hooks_serve(e->hooks, &e->plan, &e->batch, tap, values);
    }
    size_t width = plan_width(&e->plan, tap->out[0]), n_rows = e->batch.rows[ROWS_ALL].count;
    float *kept = strcmp(port, PORT_RESIDUAL) == 0     ? e->residuals
                  : strcmp(port, PORT_QUERIES) == 0    ? e->queries
                  : strcmp(port, PORT_EMBEDDINGS) == 0 ? e->embeddings
                                                       : NULL;
    if (!kept)
        patches_fill(&e->patches, port, e->n_done, n_rows, values[0]);
    else if (tap->tap.values[0])
        memcpy(kept + e->n_done * width, values[0], n_rows * width * sizeof *kept);
    else
        memcpy(values[0], kept + e->n_done * width, n_rows * width * sizeof *kept);
    return true;
}

static void drop_program(Encoding *e)
{
    program_free(e->program);
    plan_free(&e->plan);
    e->program = NULL;
}

/* Compiles e->pass in place of the last one, whose working memory it takes over, as new pages are
 * slow to get. */
static gander_status begin_pass(Encoding *e, gander_error *err)
{
    const Device *device = &e->tower->device;
    size_t n_rows = min_size(e->chunk, rows_in_pass(e));
    uint8_t *arena = e->program ? e->program->arenas[ROWS_ALL] : NULL;
    size_t arena_size = arena ? e->program->arena_sizes[ROWS_ALL] : 0;
    if (arena)
        e->program->arenas[ROWS_ALL] = NULL;
    drop_program(e);
    gander_status status = network_plan_pass(&e->tower->network, e->hooked, e->pass, &e->plan, err);
    device_place_caches(device, &e->plan);
    if (status == GANDER_OK)
        status = device->backend->compile(device, &e->plan, &e->program, err);
    if (status != GANDER_OK) {
        pages_free(arena, arena_size);
        return status;
    }
    e->program->arenas[ROWS_ALL] = arena;
    e->program->arena_sizes[ROWS_ALL] = arena_size;
    if (e->hooked)
        TRY(hooks_reserve(e->hooks, &e->plan, (Extent){n_rows, 1, e->image->info.n_patches}, n_rows,
                          err));
    return program_reserve(e->program, (size_t[ROW_SET_COUNT]){n_rows}, err);
}

static gander_status run_chunk(Encoding *e, gander_error *err)
{
    size_t n_rows = min_size(e->chunk, rows_in_pass(e) - e->n_done);
    Span all = {0, n_rows, e->n_done, .source_pages = e->pages, e->image->info.n_patches};
    Span none = all; /* No row has logits. */
    none.position += n_rows;
    none.n_rows = 0;
    e->batch = (Batch){1,
                       {{&all, e->zeros, n_rows}, {&none, e->zeros, 0}},
                       (const int32_t *)e->zeros,
                       serve_tap,
                       e,
                       .prefills = true};
    e->program->batch = &e->batch;
    bool finished = e->tower->device.backend->run(e->program);
    e->batch = (Batch){0};
    e->n_done += n_rows;
    if (finished)
        return GANDER_OK;
    const gander_error *why =
        e->program->failure.status || !e->hooks ? &e->program->failure : &e->hooks->failure;
    return error_is_failure(FAIL(err, why->status, "%s", why->message));
}

static bool may_have_edited(const Hooks *hooks)
{
    for (size_t i = 0; hooks && i < hooks->count; i++)
        if (!hooks->list[i].attachment->reads_only)
            return true;
    return false;
}

gander_status encoding_advance(Encoding *e, gander_image **out, gander_error *err)
{
    *out = NULL;
    TRY(gander_model_check_devices(e->tower, err));
    if (e->n_done == 0)
        TRY(begin_pass(e, err));
    TRY(run_chunk(e, err));
    if (e->n_done < rows_in_pass(e))
        return GANDER_OK;
    if (!is_last_pass(e)) {
        e->pass++;
        e->n_done = 0;
        return GANDER_OK;
    }
    if (!all_finite(e->embeddings, image_embedding_bytes(e->image) / sizeof(float)))
        return FAIL(err, GANDER_ERROR_NOT_FINITE,
                    "the vision tower has computed a NaN or an infinity; check its weights and any "
                    "edits, or try --precision exact");
    float *embeddings = e->embeddings;
    e->embeddings = NULL;
    return image_with_embeddings(e->image, embeddings, may_have_edited(e->hooks), out, err);
}

static gander_status create_pages(Encoding *e, gander_error *err)
{
    const Device *device = &e->tower->device;
    size_t n_pages = divide_up(e->image->info.n_patches, PAGE_TOKENS);
    if (!(e->pages = mem_alloc(n_pages, sizeof *e->pages)))
        return FAIL_MEMORY(err);
    while (e->n_pages < n_pages) {
        uint8_t *page = block_create(device, &e->tower->plan, SOURCE_GROUP);
        if (!page)
            return FAIL_MEMORY(err);
        e->pages[e->n_pages++] = page;
        TRY(block_reserve(device, page, true, err));
    }
    return GANDER_OK;
}

static gander_status reserve(Encoding *e, gander_error *err)
{
    size_t n_patches = e->image->info.n_patches, row_bytes = e->tower->info.width * sizeof(float);
    size_t n_points = e->hooks && e->hooks->count ? e->tower->plan.n_points : 0;
    e->residuals = mem_alloc(n_patches, row_bytes);
    e->queries = mem_alloc(n_patches, row_bytes);
    e->embeddings = mem_alloc(1, image_embedding_bytes(e->image));
    e->zeros = mem_alloc(min_size(e->chunk, n_patches), sizeof *e->zeros);
    if (!e->residuals || !e->queries || !e->embeddings || !e->zeros ||
        (n_points && !(e->hooked = mem_alloc(n_points, sizeof *e->hooked))))
        return FAIL_MEMORY(err);
    for (size_t point = 0, count; point < n_points; point++) {
        hooks_at(e->hooks, point, &count);
        e->hooked[point] = count > 0;
    }
    TRY(create_pages(e, err));
    return patches_open(&e->patches, e->image, err);
}

gander_status encoding_begin(const gander_image *image, size_t chunk, Hooks *hooks, Encoding **out,
                             gander_error *err)
{
    *out = NULL;
    Encoding *e = mem_alloc(1, sizeof *e);
    if (!e)
        return FAIL_MEMORY(err);
    *e = (Encoding){gander_image_hold(image), image->tower, .chunk = chunk, hooks};
    gander_status status = reserve(e, err);
    if (status == GANDER_OK)
        *out = e;
    else
        encoding_free(e);
    if (status == GANDER_ERROR_MEMORY)
        return FAIL(err, status,
                    "out of memory for an image of %zu tokens; free some, or lower --image-pixels",
                    image->info.n_tokens);
    return status;
}

void encoding_free(Encoding *e)
{
    if (!e)
        return;
    drop_program(e);
    while (e->n_pages)
        block_free(&e->tower->device, e->pages[--e->n_pages]);
    patches_close(&e->patches);
    gander_image_free(e->image);
    free(e->pages);
    free(e->residuals);
    free(e->queries);
    free(e->embeddings);
    free(e->hooked);
    free(e->zeros);
    free(e);
}

gander_status encode_image(const gander_image *image, size_t chunk, Hooks *hooks,
                           const gander_progress *progress, gander_image **out, gander_error *err)
{
    *out = NULL;
    Encoding *e;
    TRY(encoding_begin(image, chunk, hooks, &e, err));
    size_t n_passes = e->tower->plan.pass + 1, n_patches = image->info.n_patches;
    gander_status status = GANDER_OK;
    while (status == GANDER_OK && !*out) {
        size_t n_done = (e->pass * n_patches + e->n_done) / n_passes;
        status = progress_report(progress, "reading the image", n_done, n_patches, err);
        if (status == GANDER_OK)
            status = encoding_advance(e, out, err);
    }
    encoding_free(e);
    if (status == GANDER_OK) /* It is too late to cancel. */
        progress_report(progress, "reading the image", n_patches, n_patches, NULL);
    return status;
}

const gander_image *encoding_image(const Encoding *e)
{
    return e->image;
}

uint64_t encoding_bytes(const Encoding *e)
{
    if (!e)
        return 0;
    return 2 * e->image->info.n_patches * e->tower->info.width * sizeof(float) +
           e->n_pages * group_page_bytes(&e->tower->plan, SOURCE_GROUP) +
           image_embedding_bytes(e->image) + (e->program ? e->program->arena_sizes[ROWS_ALL] : 0);
}
