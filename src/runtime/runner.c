/* A runner: it compiles plans, and runs steps and side plans on them. */
#include "runtime/runner.h"
#include "gander/weights.h"
#include "runtime/encoding.h"
#include "runtime/source.h"

#include <stdio.h>
#include <string.h>

static void side_program_free(SideProgram *side)
{
    program_free(side->program);
    side->program = NULL;
    plan_free(&side->plan);
}

static void drop_program(gander_runner *runner)
{
    program_free(runner->program);
    runner->program = NULL;
    plan_free(&runner->plan);
    side_program_free(&runner->encoder);
}

/* Returns whether the hooked points changed. New hooks are often at the same points as the last. */
static bool update_hooked(gander_runner *runner)
{
    bool changed = false;
    for (size_t point = 0, count; point < runner->model->plan.n_points; point++) {
        count = 0;
        if (runner->hooks.count)
            hooks_at(&runner->hooks, point, &count);
        changed |= runner->hooked[point] != (count > 0);
        runner->hooked[point] = count > 0;
    }
    return changed;
}

static gander_status compile_encoder(gander_runner *runner, gander_error *err)
{
    const gander_model *model = runner->model;
    SideProgram *encoder = &runner->encoder;
    TRY(network_plan_encoder(&model->network, runner->hooked, &encoder->plan, err));
    device_place_caches(&model->device, &encoder->plan);
    return model->device.backend->compile(&model->device, &encoder->plan, &encoder->program, err);
}

/* Records and compiles the plan for the current hooks, unless that is done already. */
static gander_status runner_compile(gander_runner *runner, gander_error *err)
{
    if (runner->hooks_changed && update_hooked(runner))
        drop_program(runner);
    runner->hooks_changed = false;
    if (runner->program)
        return GANDER_OK;
    const gander_model *model = runner->model;
    gander_status status = network_plan(&model->network, runner->hooked, &runner->plan, err);
    device_place_caches(&model->device, &runner->plan);
    if (status == GANDER_OK)
        status =
            model->device.backend->compile(&model->device, &runner->plan, &runner->program, err);
    if (status == GANDER_OK && has_encoder(model))
        status = compile_encoder(runner, err);
    if (status != GANDER_OK)
        drop_program(runner);
    return status;
}

gander_status gander_runner_create(const gander_model *model, gander_runner **out,
                                   gander_error *err)
{
    *out = NULL;
    if (!model->weights)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "this model was loaded with describe_only");
    gander_runner *runner = mem_alloc(1, sizeof *runner);
    if (!runner || !(runner->hooked = mem_alloc(model->plan.n_points, sizeof *runner->hooked))) {
        free(runner);
        return FAIL_MEMORY(err);
    }
    runner->model = model;
    runner->chunk = model->info.chunk;
    runner->hooks = hooks_create(&model->device, &model->plan);
    *out = runner;
    return GANDER_OK;
}

void gander_runner_free(gander_runner *runner)
{
    if (!runner)
        return;
    drop_program(runner);
    arena_free(&runner->batch_memory);
    hooks_free(&runner->hooks);
    for (size_t i = 0; i < MAX_SIDE_PLANS; i++)
        side_program_free(&runner->side_programs[i]);
    while (runner->n_images)
        gander_image_free(runner->images[--runner->n_images]);
    free((void *)runner->images);
    free(runner->hooked);
    free(runner->parts);
    free(runner->shift_scratch);
    free(runner);
}

void gander_runner_set_chunk(gander_runner *runner, size_t n_tokens)
{
    if (!runner->stepping)
        runner->chunk = n_tokens ? n_tokens : runner->model->info.chunk;
}

/* ---- Hooks ----
 *
 * These join the runner to src/hooks, which serves them. */

const gander_point *gander_hook_point(const gander_model *model, size_t index)
{
    return index < model->plan.n_points ? &model->plan.points[index] : NULL;
}

gander_status gander_hook_find(const gander_model *model, const char *name, size_t *index,
                               gander_error *err)
{
    return find_point(&model->plan, name, index, err);
}

gander_status gander_hook_attach(gander_runner *runner, const gander_hook_options *options,
                                 uint64_t *id, gander_error *err)
{
    gander_hook_options own;
    TRY(options_read(&own, sizeof own, options, err));
    if (runner->stepping || !own.hook)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "a hook must be a function, added between steps");
    TRY(hooks_attach(&runner->hooks, &own, id, err));
    runner->hooks_changed = true;
    return GANDER_OK;
}

gander_status gander_hook_add(gander_runner *runner, const char *pattern, gander_hook hook,
                              void *user, gander_error *err)
{
    gander_selection selection = {sizeof selection, pattern};
    gander_hook_options options = {sizeof options, &selection, hook, user};
    return gander_hook_attach(runner, &options, NULL, err);
}

void gander_hook_remove(gander_runner *runner, uint64_t id)
{
    if (id && !runner->stepping)
        runner->hooks_changed |= hooks_remove(&runner->hooks, id);
}

void gander_hooks_clear(gander_runner *runner)
{
    if (!runner->stepping)
        runner->hooks_changed |= hooks_remove(&runner->hooks, 0);
}

/* Gets the memory that hooks need for the running step, whose batches have at most `n_rows`. */
static gander_status reserve_for_hooks(gander_runner *runner, size_t n_rows, gander_error *err)
{
    const Part *end = END_OF(runner->parts, runner->n_parts);
    Extent extent = {n_rows, min_size(n_rows, runner->n_parts)};
    size_t n_tokens = 0;
    for (const Part *part = runner->parts; part != end; part++) {
        extent.keys = max_size(extent.keys, part->input.state->position + part->input.n_tokens);
        n_tokens += part->input.n_tokens;
    }
    if (has_encoder(runner->model))
        TRY(hooks_reserve(&runner->hooks, &runner->encoder.plan, extent, n_tokens, err));
    TRY(hooks_reserve(&runner->hooks, &runner->plan, extent, n_tokens, err));
    for (const Part *part = runner->parts; part != end; part++)
        TRY(hooks_reserve_histories(&runner->hooks, &runner->plan, &part->input.state->histories,
                                    part->input.n_tokens, err));
    return GANDER_OK;
}

/* This is Batch.on_tap, with the runner for its context. */
static bool call_hooks(void *context, const Op *tap, float *const values[MAX_OPERANDS])
{
    gander_runner *runner = context;
    SpanOwner *owners = runner->hooks.owners;
    for (size_t i = 0; i < runner->batch.n_spans; i++) {
        gander_state *state = runner->parts[runner->part_of_span[i]].input.state;
        size_t position = has_encoder(runner->model) ? state_cached(state) : state->position;
        owners[i] = (SpanOwner){runner->part_of_span[i], position, &state->histories, SIZE_MAX};
        owners[i].sequence = runner->parts[runner->part_of_span[i]].input.sequence;
    }
    const Plan *plan = runner->encodes ? &runner->encoder.plan : &runner->plan;
    bool go_on = hooks_serve(&runner->hooks, plan, &runner->batch, tap, values);
    /* A rewind cannot replay a hook's edit, so each state's mark must stop short of it. */
    for (size_t i = 0; i < runner->batch.n_spans; i++)
        mark_end_at(runner->parts[owners[i].input].input.state, owners[i].edited_at);
    return go_on;
}

/* ---- Images ----
 *
 * A step encodes those of its images that still have pixels, before it changes anything. */

gander_status gander_image_encode(gander_runner *runner, const gander_image *image,
                                  const gander_progress *progress, gander_image **out,
                                  gander_error *err)
{
    *out = NULL;
    if (!image || !image->info.pixels || runner->model != image->tower)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "encoding takes an image that has pixels, and a runner of its model's tower");
    if (runner->stepping)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "a hook cannot use its own runner; use another");
    runner->stepping = true;
    gander_status status = encode_image(image, runner->chunk, &runner->hooks, progress, out, err);
    runner->stepping = false;
    return status;
}

/* Appends the image with its embeddings to the runner's. */
static gander_status add_encoded(gander_runner *runner, const gander_image *image,
                                 const gander_progress *progress, gander_error *err)
{
    if (!RESERVE(runner->images, runner->image_capacity, runner->n_images + 1))
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < runner->n_images && !image->info.embeddings; i++)
        if (hashes_equal(runner->images[i]->info.hash, image->info.hash))
            image = runner->images[i];
    gander_image **added = &runner->images[runner->n_images];
    if (image->info.embeddings)
        *added = gander_image_hold(image);
    else
        TRY(encode_image(image, image->tower->info.chunk, NULL, progress, added, err));
    runner->n_images++;
    return GANDER_OK;
}

/* Notes the part's images in its state, beyond the tokens that it holds so far. */
static gander_status reserve_images(gander_runner *runner, Part *part, gander_error *err)
{
    const gander_input *input = &part->input;
    gander_state *state = input->state;
    gander_image_place places[GANDER_MAX_IMAGES];
    TRY(place_images(runner->model, &state->images, state->position, input, places, err));
    if (!sequence_images_extend(&state->images, state->tokens, state->position, input->tokens,
                                input->n_tokens, places, input->n_images))
        return FAIL_MEMORY(err);
    part->first_place = state->images.count - input->n_images;
    part->first_image = runner->n_images;
    for (size_t i = 0; i < input->n_images; i++)
        TRY(add_encoded(runner, input->images[i], NULL, err));
    return GANDER_OK;
}

/* Points the batch's rows of images at their embeddings, for the next `n_tokens` of a part. */
static void add_embeddings(gander_runner *runner, const Part *part, size_t n_tokens)
{
    const gander_state *state = part->input.state;
    const float **rows = runner->embeddings + runner->batch.rows[ROWS_ALL].count;
    size_t first = state->position, end = first + n_tokens, width = runner->model->info.width;
    memset((void *)rows, 0, n_tokens * sizeof *rows);
    for (size_t i = 0; i < part->input.n_images; i++) {
        const gander_image_place *place = &state->images.places[part->first_place + i];
        const float *embeddings = runner->images[part->first_image + i]->info.embeddings;
        for (size_t at = max_size(place->position, first); at < min_size(place_end(place), end);
             at++) {
            rows[at - first] = embeddings + (at - place->position) * width;
            runner->batch.embeddings = runner->embeddings;
        }
    }
}

static bool some_state_ends_within(const gander_runner *runner, const gander_image *image)
{
    for (const Part *part = runner->parts; part != END_OF(runner->parts, runner->n_parts); part++) {
        const gander_state *state = part->input.state;
        const gander_image_place *open = unfinished_image(&state->images, state->position);
        if (open && hashes_equal(open->hash, image->info.hash))
            return true;
    }
    return false;
}

static void release_images(gander_runner *runner)
{
    size_t n_kept = 0;
    for (size_t i = 0; i < runner->n_images; i++) {
        gander_image *image = runner->images[i];
        bool is_kept = some_state_ends_within(runner, image);
        for (size_t j = 0; is_kept && j < n_kept; j++)
            is_kept = runner->images[j] != image;
        if (is_kept)
            runner->images[n_kept++] = image;
        else
            gander_image_free(image);
    }
    runner->n_images = n_kept;
}

/* ---- Steps ----
 *
 * A step happens whole or not at all: it checks its inputs and gets its memory before it changes
 * anything. Then it passes their tokens through the model in ragged batches of at most a chunk. */

gander_status step_check_input(const gander_model *model, const gander_input *input,
                               gander_error *err)
{
    const gander_state *state = input->state;
    if (!state || state->model != model)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "an input needs a state of the runner's model");
    if (input->n_tokens && !input->tokens)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "an input has a length but no tokens");
    TRY(state_check_valid(state, err));
    TRY(source_check_input(input, err));
    size_t n_rows = input->n_tokens - only_encoded(source_in(input));
    if (n_rows > state_room(state) && !model->context_shift)
        return FAIL(err, GANDER_ERROR_CONTEXT,
                    "%zu tokens do not fit the context of %zu; shorten the prompt%s",
                    state_cached(state) + n_rows, model->info.context,
                    has_encoder(model) ? " or raise --context"
                                       : ", raise --context or use --context-shift");
    for (size_t i = 0; i < input->n_tokens; i++)
        if (input->tokens[i] < 0 || (size_t)input->tokens[i] >= model->info.vocabulary)
            return FAIL(err, GANDER_ERROR_ARGUMENT,
                        "token id %d is out of range: this model has ids 0 to %zu; use its own "
                        "tokenizer",
                        input->tokens[i], model->info.vocabulary - 1);
    gander_image_place places[GANDER_MAX_IMAGES];
    return place_images(model, &state->images, state->position, input, places, err);
}

static bool has_repeated_state(const gander_runner *runner)
{
    bool repeated = false;
    for (size_t i = 0; i < runner->n_parts; i++) {
        repeated |= runner->parts[i].input.state->in_step;
        runner->parts[i].input.state->in_step = true;
    }
    for (size_t i = 0; i < runner->n_parts; i++)
        runner->parts[i].input.state->in_step = false;
    return repeated;
}

static gander_status read_inputs(gander_runner *runner, const gander_input *inputs,
                                 DeviceSampler *const *samplers, size_t n_inputs, gander_error *err)
{
    if (!RESERVE(runner->parts, runner->part_capacity, n_inputs))
        return FAIL_MEMORY(err);
    for (runner->n_parts = 0; runner->n_parts < n_inputs; runner->n_parts++) {
        Part *part = &runner->parts[runner->n_parts];
        const void *given = (const uint8_t *)inputs + runner->n_parts * inputs->size;
        part->sampler = samplers ? samplers[runner->n_parts] : NULL;
        TRY(options_read(&part->input, sizeof part->input, given, err));
        TRY(step_check_input(runner->model, &part->input, err));
        part->input.source_length = source_in(&part->input);
        part->fed = only_encoded(part->input.source_length);
        if (part->input.all_logits || !part->input.skip_logits)
            TRY(check_has_head(runner->model, err));
    }
    if (has_repeated_state(runner))
        return FAIL(err, GANDER_ERROR_ARGUMENT, "a state is given twice in one step; fork it");
    return GANDER_OK;
}

static bool reserve_batch(gander_runner *runner, size_t n_rows)
{
    if (n_rows <= runner->row_capacity)
        return true;
    Arena *memory = &runner->batch_memory;
    arena_free(memory);
    runner->tokens = arena_alloc(memory, n_rows, sizeof *runner->tokens);
    runner->embeddings = (const float **)arena_alloc(memory, n_rows, sizeof *runner->embeddings);
    runner->part_of_span = arena_alloc(memory, n_rows, sizeof *runner->part_of_span);
    runner->batch = (Batch){.tokens = runner->tokens, .on_tap = call_hooks, .context = runner};
    bool complete = runner->tokens && runner->embeddings && runner->part_of_span;
    for (Rows *rows = runner->batch.rows; rows < runner->batch.rows + ROW_SET_COUNT; rows++) {
        rows->spans = arena_alloc(memory, n_rows, sizeof *rows->spans);
        rows->span_of_row = arena_alloc(memory, n_rows, sizeof *rows->span_of_row);
        complete = complete && rows->spans && rows->span_of_row;
    }
    runner->row_capacity = complete ? n_rows : 0;
    return complete;
}

/* How many of the next `n_tokens` of a part need logits. */
static size_t wanted_of(const Part *part, size_t n_tokens)
{
    if (part->input.all_logits)
        return n_tokens;
    return !part->input.skip_logits && part->fed + n_tokens == part->input.n_tokens;
}

/* A batch of the encoder has whole sources: as many as fit in a chunk, or else a single one. */
static gander_status reserve_sources(gander_runner *runner, size_t *n_rows, gander_error *err)
{
    for (const Part *part = runner->parts; part != END_OF(runner->parts, runner->n_parts); part++) {
        size_t n_tokens = part->input.source_length;
        if (!n_tokens)
            continue;
        TRY(source_reserve(part->input.state, n_tokens, err));
        if (!RESERVE(part->input.state->tokens, part->input.state->token_capacity,
                     part->input.n_tokens))
            return FAIL_MEMORY(err);
        TRY(source_reserve_on_devices(part->input.state, part->input.n_tokens, err));
        *n_rows =
            max_size(max_size(*n_rows, n_tokens), min_size(runner->chunk, *n_rows + n_tokens));
    }
    return GANDER_OK;
}

static gander_status reserve_step(gander_runner *runner, gander_error *err)
{
    size_t rows[ROW_SET_COUNT] = {0}, chunk = runner->chunk, source_rows = 0;
    TRY(reserve_sources(runner, &source_rows, err));
    for (Part *part = runner->parts; part != END_OF(runner->parts, runner->n_parts); part++) {
        size_t n_tokens = part->input.n_tokens - part->fed;
        TRY(reserve_images(runner, part, err));
        TRY(state_reserve_step(part->input.state, n_tokens, chunk, err));
        TRY(state_reserve_on_devices(part->input.state, part->input.n_tokens, err));
        rows[ROWS_ALL] = min_size(chunk, rows[ROWS_ALL] + n_tokens);
        rows[ROWS_WANTED] = min_size(chunk, rows[ROWS_WANTED] + wanted_of(part, n_tokens));
    }
    size_t most_rows = max_size(rows[ROWS_ALL], source_rows);
    if (!reserve_batch(runner, most_rows) || !RESERVE(runner->shift_scratch, runner->shift_capacity,
                                                      shift_scratch_floats(runner->model)))
        return FAIL_MEMORY(err);
    TRY(runner_compile(runner, err));
    if (runner->hooks.count)
        TRY(reserve_for_hooks(runner, most_rows, err));
    if (source_rows)
        TRY(program_reserve(runner->encoder.program, (size_t[ROW_SET_COUNT]){source_rows}, err));
    return program_reserve(runner->program, rows, err);
}

static void add_span(Rows *rows, size_t index, const gander_state *state, size_t position,
                     size_t n_rows)
{
    rows->spans[index] = (Span){rows->count, n_rows, position, state->slot, state->pages};
    rows->spans[index].source_pages = state->source.pages;
    rows->spans[index].source_length = source_length(state);
    rows->spans[index].earlier_tokens = state->tokens;
    rows->spans[index].n_earlier_tokens = state->position;
    rows->spans[index].images =
        state_image_positions(state, position + n_rows - state_cached(state));
    while (n_rows--)
        rows->span_of_row[rows->count++] = (uint32_t)index;
}

static bool fits_batch(const gander_runner *runner, const Part *part)
{
    return runner->batch.n_spans == 0 || !runner->model->device.separates_prefill ||
           runner->batch.prefills == is_prefill(part->input.n_tokens);
}

size_t inputs_for_one_step(const gander_runner *runner, const gander_input *inputs, size_t n_inputs)
{
    if (!runner->model->device.has_own_memory)
        return n_inputs;
    bool apart = runner->model->device.separates_prefill;
    size_t count = 1;
    for (size_t rows = inputs->n_tokens; count < n_inputs; count++)
        if ((rows += inputs[count].n_tokens) > runner->chunk ||
            (apart && is_prefill(inputs[count].n_tokens) != is_prefill(inputs->n_tokens)))
            break;
    return count;
}

/* Fills the batch with tokens from the parts in order, from *next on. It stays empty when none are
 * left. A context shifts exactly when it is full, so the result does not depend on how the tokens
 * are divided. */
static gander_status fill_batch(gander_runner *runner, size_t *next, gander_error *err)
{
    Batch *batch = &runner->batch;
    Rows *all = &batch->rows[ROWS_ALL], *wanted = &batch->rows[ROWS_WANTED];
    batch->n_spans = all->count = wanted->count = 0;
    batch->defers_logits = true;
    batch->embeddings = NULL;
    while (*next < runner->n_parts && all->count < runner->chunk) {
        Part *part = &runner->parts[*next];
        gander_state *state = part->input.state;
        size_t n = min_size(part->input.n_tokens - part->fed, runner->chunk - all->count);
        if (n == 0) {
            ++*next;
            continue;
        }
        if (!fits_batch(runner, part))
            break;
        batch->prefills = is_prefill(part->input.n_tokens);
        batch->defers_logits &= !part->input.all_logits;
        if (state_room(state) == 0)
            TRY(state_shift(state, runner->shift_scratch, err));
        bool fills_context = n > state_room(state);
        n = min_size(n, state_room(state));
        state_place_pages(state, n);
        size_t n_wanted = wanted_of(part, n), index = batch->n_spans++;
        memcpy(runner->tokens + all->count, part->input.tokens + part->fed, n * sizeof(int32_t));
        if (state->position < source_length(state))
            runner->tokens[all->count] = runner->model->network.start_token;
        add_embeddings(runner, part, n);
        add_span(all, index, state, state_cached(state), n);
        all->spans[index].n_journaled =
            min_size(n, mark_journal(state, &all->spans[index].journal));
        all->spans[index].slot_is_read_only = state->mark.kind == MARK_IN_PLACE;
        all->spans[index].sampler = part->sampler;
        add_span(wanted, index, state, state_cached(state) + n - n_wanted, n_wanted);
        runner->part_of_span[index] = *next;
        part->fed += n;
        if (fills_context)
            break;
    }
    return GANDER_OK;
}

static void finish_span(const gander_runner *runner, size_t index)
{
    const Part *part = &runner->parts[runner->part_of_span[index]];
    const Span *all = &runner->batch.rows[ROWS_ALL].spans[index];
    const Span *wanted = &runner->batch.rows[ROWS_WANTED].spans[index];
    gander_state *state = part->input.state;
    memcpy(state->tokens + state->position, part->input.tokens + part->fed - all->n_rows,
           all->n_rows * sizeof *state->tokens);
    state->position += all->n_rows;
    state_slide_windows(state);
    state->has_logits = wanted->n_rows > 0;
    state->slot_lent = state->cache_edited = false;
    state->sampled_for = part->sampler;
    size_t width = runner->model->info.vocabulary;
    size_t rows_fed = part->fed - only_encoded(part->input.source_length);
    for (size_t i = 0; i < wanted->n_rows; i++) {
        const float *logits =
            runner->model->device.backend->logits(runner->program, wanted->first_row + i);
        if (!logits) /* They stay on the device until someone asks for them. */
            return;
        if (part->input.all_logits)
            memcpy(part->input.all_logits + (rows_fed - wanted->n_rows + i) * width, logits,
                   width * sizeof *logits);
        if (i + 1 == wanted->n_rows)
            memcpy(state->logits, logits, width * sizeof *logits);
    }
}

/* Sets *changed once the states cannot be put back as they were. A source that was only encoded can
 * still be forgotten. */
static gander_status run_batch(gander_runner *runner, Program *program, bool *changed,
                               gander_error *err)
{
    program->batch = &runner->batch;
    runner->encodes = program == runner->encoder.program;
    bool finished = runner->model->device.backend->run(program);
    *changed |= !program->changed_nothing && !(finished && runner->encodes);
    if (finished)
        return GANDER_OK;
    const gander_error *why = program->failure.status ? &program->failure : &runner->hooks.failure;
    return error_is_failure(FAIL(err, why->status, "%s", why->message));
}

/* Fills the batch with sources from *next on. It stays empty when none are left. */
static void fill_batch_with_sources(gander_runner *runner, size_t *next)
{
    Batch *batch = &runner->batch;
    Rows *all = &batch->rows[ROWS_ALL], *wanted = &batch->rows[ROWS_WANTED];
    batch->n_spans = all->count = wanted->count = 0;
    batch->defers_logits = false;
    for (; *next < runner->n_parts; ++*next) {
        const Part *part = &runner->parts[*next];
        size_t n = part->input.source_length;
        if (n == 0)
            continue;
        if ((all->count && all->count + n > runner->chunk) || !fits_batch(runner, part))
            return;
        size_t index = batch->n_spans++;
        batch->prefills = is_prefill(part->input.n_tokens);
        memcpy(runner->tokens + all->count, part->input.tokens, n * sizeof(int32_t));
        add_span(all, index, part->input.state, 0, n);
        add_span(wanted, index, part->input.state, n, 0);
        all->spans[index].source_length = wanted->spans[index].source_length = n;
        runner->part_of_span[index] = *next;
    }
}

static gander_status encode_sources(gander_runner *runner, bool *changed, gander_error *err)
{
    for (size_t next = 0;;) {
        fill_batch_with_sources(runner, &next);
        if (runner->batch.n_spans == 0)
            return GANDER_OK;
        TRY(run_batch(runner, runner->encoder.program, changed, err));
        for (size_t i = 0; i < runner->batch.n_spans; i++) {
            const Part *part = &runner->parts[runner->part_of_span[i]];
            source_note_encoded(part->input.state, part->input.tokens, part->input.source_length);
        }
    }
}

static gander_status run_batches(gander_runner *runner, bool *changed, gander_error *err)
{
    TRY(encode_sources(runner, changed, err));
    for (size_t next = 0;;) {
        TRY(fill_batch(runner, &next, err));
        if (runner->batch.n_spans == 0)
            return GANDER_OK;
        TRY(run_batch(runner, runner->program, changed, err));
        for (size_t i = 0; i < runner->batch.n_spans; i++)
            finish_span(runner, i);
    }
}

gander_status step_and_sample(gander_runner *runner, const gander_input *inputs,
                              DeviceSampler *const *samplers, size_t n_inputs, gander_error *err)
{
    if (runner->stepping)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "a hook cannot step its own runner; use another");
    TRY(read_inputs(runner, inputs, samplers, n_inputs, err));
    TRY(gander_model_check_devices(runner->model, err));
    TRY(gander_model_check_files(runner->model, err));
    gander_status status = reserve_step(runner, err);
    bool changed = false;
    runner->stepping = true;
    if (status == GANDER_OK)
        status = run_batches(runner, &changed, err);
    runner->stepping = false;
    release_images(runner);
    for (size_t i = 0; i < runner->n_parts; i++)
        state_free_spares(runner->parts[i].input.state);
    if (status == GANDER_OK) /* The weights may have changed under the step. */
        status = gander_model_check_files(runner->model, err);
    for (size_t i = 0; status != GANDER_OK && !changed && i < runner->n_parts; i++)
        if (runner->parts[i].input.source_length)
            source_forget(runner->parts[i].input.state);
    for (size_t i = 0; status != GANDER_OK && changed && i < runner->n_parts; i++)
        runner->parts[i].input.state->invalid = true;
    return status;
}

gander_status gander_step(gander_runner *runner, const gander_input *inputs, size_t n_inputs,
                          gander_error *err)
{
    return step_and_sample(runner, inputs, NULL, n_inputs, err);
}

gander_status gander_feed(gander_runner *runner, const gander_input *input,
                          const gander_progress *progress, gander_error *err)
{
    const gander_model_info *info = &runner->model->info;
    gander_input whole;
    TRY(options_read(&whole, sizeof whole, input, err));
    TRY(step_check_input(runner->model, &whole, err));
    size_t chunk = awaits_source(whole.state) ? whole.n_tokens : runner->chunk;
    size_t start = whole.state->position;
    gander_image_place places[GANDER_MAX_IMAGES];
    TRY(place_images(runner->model, &whole.state->images, start, &whole, places, err));
    for (size_t done = 0; done < whole.n_tokens; done += chunk) {
        TRY(progress_report(progress, "reading the prompt", done, whole.n_tokens, err));
        size_t n = min_size(chunk, whole.n_tokens - done);
        gander_input piece = {sizeof piece, whole.state, whole.tokens + done, n};
        piece.all_logits = whole.all_logits ? whole.all_logits + done * info->vocabulary : NULL;
        piece.skip_logits = whole.skip_logits || done + n < whole.n_tokens;
        piece.source_length = whole.source_length;
        PlaceRange range = places_within(places, whole.n_images, start + done, start + done + n);
        piece.images = END_OF(whole.images, range.first);
        piece.n_images = range.count;
        for (size_t i = 0; i < piece.n_images && !runner->stepping; i++) /* With progress. */
            TRY(add_encoded(runner, piece.images[i], progress, err));
        TRY(gander_step(runner, &piece, 1, err));
    }
    return progress_report(progress, "reading the prompt", whole.n_tokens, whole.n_tokens, err);
}

/* ---- Profiles ---- */

typedef struct Row {
    char name[64];
    double seconds;
} Row;

gander_status gander_profile_start(gander_runner *runner, gander_error *err)
{
    if (runner->stepping)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "a profile must start between steps");
    TRY(runner_compile(runner, err));
    Program *program = runner->program;
    free(program->seconds);
    program->seconds =
        mem_alloc(runner->model->device.threads * runner->plan.n_ops, sizeof(double));
    return program->seconds ? GANDER_OK : FAIL_MEMORY(err);
}

/* Matmuls differ so much that each type and shape gets its own row. */
static Row row_for(const Op *op)
{
    Row row = {""};
    const char *name = op_traits(op)->name;
    const Weight *w = op_traits(op)->multiplies ? op->matmul.matrix : NULL;
    if (w)
        snprintf(row.name, sizeof row.name, "%s %s %zux%zu", name, type_info(w->type)->name,
                 w->rows, w->columns);
    else
        snprintf(row.name, sizeof row.name, "%s", name);
    return row;
}

static int longer_first(const void *a, const void *b)
{
    double x = ((const Row *)a)->seconds, y = ((const Row *)b)->seconds;
    return (x < y) - (x > y);
}

static size_t sum_rows(const gander_runner *runner, Row *rows)
{
    size_t n_rows = 0, n_ops = runner->plan.n_ops, threads = runner->model->device.threads;
    for (size_t i = 0; i < n_ops; i++) {
        rows[n_rows] = row_for(&runner->plan.ops[i]);
        Row *row = rows;
        while (strcmp(row->name, rows[n_rows].name) != 0)
            row++;
        n_rows += row == &rows[n_rows];
        for (size_t thread = 0; thread < threads; thread++)
            row->seconds += runner->program->seconds[thread * n_ops + i] / (double)threads;
    }
    qsort(rows, n_rows, sizeof *rows, longer_first);
    return n_rows;
}

gander_status gander_profile_stop(gander_runner *runner, gander_profile_row row, void *user,
                                  gander_error *err)
{
    if (runner->stepping || runner->hooks_changed || !runner->program || !runner->program->seconds)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "no profile can stop: start one, and leave the hooks as they are");
    Row *rows = mem_alloc(runner->plan.n_ops, sizeof *rows);
    if (!rows)
        return FAIL_MEMORY(err);
    size_t n_rows = sum_rows(runner, rows);
    free(runner->program->seconds);
    runner->program->seconds = NULL;
    for (size_t i = 0; row && i < n_rows && rows[i].seconds > 0; i++)
        row(user, rows[i].name, rows[i].seconds);
    free(rows);
    return GANDER_OK;
}

/* ---- Side plans ----
 *
 * These are a model's passes that are not a step of a sequence. */

enum { MOST_ROWS = 64 };

/* The rows that go through a side plan in one batch. */
typedef struct Pass {
    const Plan *plan;
    const NamedRows *rows;
    size_t first, count;
} Pass;

static const NamedRows *find_rows(const NamedRows *rows, const char *name)
{
    while (rows->name && strcmp(rows->name, name) != 0)
        rows++;
    return rows; /* The end of the list has neither `in` nor `out`. */
}

static bool copy_port(void *context, const Op *tap, float *const values[MAX_OPERANDS])
{
    const Pass *pass = context;
    const NamedRows *rows = find_rows(pass->rows, port_name(pass->plan, tap));
    size_t width = plan_width(pass->plan, tap->out[0]), bytes = pass->count * width * sizeof(float);
    if (!tap->tap.values[0])
        memcpy(values[0], rows->in + pass->first * width, bytes);
    else if (rows->out)
        memcpy(rows->out + pass->first * width, values[0], bytes);
    return true;
}

static gander_status run_pass(const gander_model *model, Program *program, const int32_t *tokens,
                              Pass *pass, gander_error *err)
{
    static const int32_t no_tokens[MOST_ROWS];
    uint32_t span_of_row[MOST_ROWS] = {0};
    Span span = {.n_rows = pass->count};
    Rows rows = {&span, span_of_row, pass->count};
    Batch batch = {1, {rows, rows}, tokens ? tokens + pass->first : no_tokens, copy_port, pass};
    TRY(program_reserve(program, (size_t[ROW_SET_COUNT]){pass->count, pass->count}, err));
    program->batch = &batch;
    bool finished = model->device.backend->run(program);
    float *logits = find_rows(pass->rows, "logits")->out;
    size_t width = plan_width(pass->plan, pass->plan->logits);
    for (size_t i = 0; finished && logits && width && i < pass->count; i++)
        memcpy(logits + (pass->first + i) * width, model->device.backend->logits(program, i),
               width * sizeof *logits);
    program->batch = NULL;
    if (!finished)
        return FAIL(err, program->failure.status, "%s", program->failure.message);
    return gander_model_check_files(model, err);
}

static gander_status compile_side_plan(const gander_model *model, Recorder record,
                                       SideProgram *side, gander_error *err)
{
    plan_begin(&side->plan, NULL);
    side->plan.logits = record(&side->plan, &model->network);
    gander_status status = plan_optimize(&side->plan, err);
    if (status == GANDER_OK)
        status = model->device.backend->compile(&model->device, &side->plan, &side->program, err);
    if (status != GANDER_OK)
        side_program_free(side);
    return status;
}

gander_status run_side_plan(gander_runner *runner, const char *name, const int32_t *tokens,
                            const NamedRows *rows, size_t n_rows, gander_error *err)
{
    const Network *network = &runner->model->network;
    size_t index = 0;
    while (index < network->n_side_plans && strcmp(network->side_plans[index].name, name) != 0)
        index++;
    if (index == network->n_side_plans)
        return FAIL(err, GANDER_ERROR_NOT_FOUND, "this model has no plan \"%s\"", name);
    if (runner->stepping)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "a hook cannot use its own runner; use another");
    SideProgram *side = &runner->side_programs[index];
    if (!side->program)
        TRY(compile_side_plan(runner->model, network->side_plans[index].record, side, err));
    const Plan *plan = &side->plan;
    for (const Op *op = plan->ops; n_rows && op != END_OF(plan->ops, plan->n_ops); op++)
        if (op->kind == OP_TAP && !op->tap.values[0] && !find_rows(rows, port_name(plan, op))->in)
            return FAIL(err, GANDER_ERROR_ARGUMENT, "plan \"%s\" needs the input \"%s\"", name,
                        port_name(plan, op));
    for (size_t first = 0; first < n_rows; first += MOST_ROWS) {
        Pass pass = {plan, rows, first, min_size(MOST_ROWS, n_rows - first)};
        TRY(run_pass(runner->model, side->program, tokens, &pass, err));
    }
    return GANDER_OK;
}

gander_status gander_unembed(gander_runner *runner, const float *residuals, size_t n_rows,
                             float *logits, gander_error *err)
{
    TRY(check_has_head(runner->model, err));
    const NamedRows rows[] = {{"residuals", .in = residuals}, {"logits", .out = logits}, {0}};
    return run_side_plan(runner, "unembed", NULL, rows, n_rows, err);
}
