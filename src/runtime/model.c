/* Loading a model, and what it reports of itself. */
#include "runtime/model.h"

#include "base/text.h"
#include "hooks/hooks.h"
#include "hub/pull.h"
#include "models/blocks/draft_head.h"
#include "models/loading/binding.h"
#include "text/tokenizer.h"

#include <stdio.h>
#include <string.h>

enum { DEFAULT_CHUNK = 512, MAX_CHUNK = 1 << 20 };

/* The caller's options, which are checked before any file is touched. */
typedef struct LoadOptions {
    gander_model_options options;
    bool is_for_tower;
    Device device;
    Mix mix;
    PoolingKind pooling;
    Checkpoint *draft_file, *head_file; /* As for choose_draft_source(). */
} LoadOptions;

static gander_status check_options(const gander_model_options *options, LoadOptions *r,
                                   gander_error *err)
{
    TRY(options_read(&r->options, sizeof r->options, options, err));
    if (r->options.type)
        TRY(mix_named(r->options.type, &r->mix, err));
    if (r->options.pooling)
        TRY(pooling_named(r->options.pooling, &r->pooling, err));
    if ((unsigned)r->options.residence > GANDER_RESIDENCE_FILE)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "no residence %d: choose auto, memory or file",
                    (int)r->options.residence);
    if (r->options.random_weights) { /* There is no file. */
        r->options.residence = GANDER_RESIDENCE_MEMORY;
        r->options.tokenizer_need = GANDER_TOKENIZER_UNUSED;
    }
    TRY(check_draft_options(&r->options, err));
    TRY(check_image_options(&r->options, err));
    return device_open(&r->options, r->is_for_tower, &r->device, err);
}

gander_status gander_model_check_options(const gander_model_options *options, gander_error *err)
{
    LoadOptions r = {0};
    return check_options(options, &r, err);
}

static void describe_caches(gander_model *model)
{
    gander_model_info *info = &model->info;
    model->block_tokens = 1;
    for (size_t i = 0; i < trunk_caches(model); i++) {
        const Cache *cache = &model->plan.caches[i];
        size_t window = sliding_window(model, cache), token_bytes = cache->bytes / PAGE_TOKENS;
        if (window)
            info->window = info->window ? min_size(info->window, window) : window;
        else
            info->cache_bytes_per_token += token_bytes;
        info->window_bytes += (uint64_t)window * token_bytes;
        for (size_t step = model->block_tokens; model->block_tokens % tokens_per_entry(cache);)
            model->block_tokens += step;
    }
}

static void describe_table(gander_model *model, const Binding *table)
{
    const Weight *w = &table->weight;
    size_t bytes =
        model->network.invented ? w->stride : table->table_rows * type_bytes(w->type, w->columns);
    model->info.parameters += table->table_rows * w->columns;
    model->info.weight_bytes += bytes;
    if (!model->network.invented && !model->is_from_memory) {
        model->info.mapped_bytes += bytes;
        model->info.table_bytes += bytes;
    }
}

/* A draft head is recorded last, and begins with its hidden row. */
static void count_head_tensors(gander_model *model)
{
    const Plan *plan = &model->plan;
    for (size_t i = 0; i < plan->n_caches; i++)
        model->draft.n_caches += plan->caches[i].layer == model->network.n_layers;
    for (size_t i = 0; i < plan->n_slot_tensors; i++)
        if (pattern_matches(DRAFT_HIDDEN ".*", plan->slot_tensors[i].tensor.name))
            model->draft.n_slot_tensors = plan->n_slot_tensors - i;
}

/* A prompt's tokens stop before the last layers, if those keep nothing for later tokens. */
static size_t layers_in_prefill(const Plan *plan)
{
    size_t count = 0;
    for (const Op *op = plan->ops; op < plan->ops + plan->n_ops; op++)
        if (op_traits(op)->multiplies && op->rows == ROWS_ALL && op->layer != NO_LAYER)
            count = max_size(count, op->layer + 1);
    return count;
}

static void describe(gander_model *model, const gander_model_options *options)
{
    const Network *network = &model->network;
    const Pooling *pooling = &network->pooling;
    gander_model_info *info = &model->info;
    *info = (gander_model_info){
        .architecture = network->architecture->name,
        .layout = network->layout.name,
        .type = type_info(model->main_type)->name,
        .precision = model->device.precision,
        .threads = model->device.threads,
        .chunk = options->chunk ? min_size(options->chunk, MAX_CHUNK) : DEFAULT_CHUNK,
        .context = !model->page_bytes ? 0
                   : options->context ? options->context
                                      : network->context,
        .layers = network->n_layers,
        .width = network->width,
        .vocabulary = network->vocabulary,
        .state_bytes = slot_bytes(model),
        .streams = network->streams,
        .norm_epsilon = network->epsilon,
        .has_draft_head = network->draft_head != NULL,
        .has_encoder = has_encoder(model),
        .image_token = -1,
        .image_start_token = -1,
        .image_end_token = -1,
        .start_token = network->start_token,
        .pooling = pooling->refusal.status ? NULL : pooling_name(pooling->kind),
        .embedding_size =
            pooling->dimensions ? pooling->dimensions : pooling_outputs(pooling, network->width),
    };
    if (network->draft_head)
        info->state_bytes =
            model->plan.slot_tensors[trunk_slot_tensors(model)].offset * sizeof(float);
    describe_caches(model);
    size_t n_prefilled = layers_in_prefill(&model->plan);
    for (const Binding *b = network->bindings; b; b = b->next) {
        const Weight *w = &b->weight;
        if (b->role == ROLE_TABLE) {
            describe_table(model, b);
            continue;
        }
        bool in_layer = !w->is_vector && b->form.layer < n_prefilled;
        size_t values = w->rows * w->columns, used = b->n_chosen ? b->n_chosen : w->count;
        size_t bytes = w->count * (w->stride + scales_in_matrix(w) * sizeof(float));
        model->weights_size += w->mapped || w->device_only ? 0 : w->count * w->stride;
        info->mapped_bytes += w->mapped ? w->count * w->stride : 0;
        if (is_in_draft_head(network, b)) {
            info->draft_weight_bytes += bytes;
            continue;
        }
        info->parameters += b->computed ? 0 : w->count * values;
        info->weight_bytes += bytes;
        info->layer_parameters += in_layer ? used * values : 0;
        info->decode_weight_bytes += b->role == ROLE_EMBEDDING ? 0 : used * w->stride;
    }
    device_describe(&model->device, info);
    model->context_shift = options->context_shift;
    model->context_keep = options->context_keep;
}

static gander_status find_tokenizer(gander_model *model, const gander_model_options *options,
                                    gander_error *err)
{
    if (options->tokenizer)
        return gander_tokenizer_load(options->tokenizer, &options->progress, &model->tokenizer,
                                     err);
    gander_error *why = &model->no_tokenizer;
    if (options->tokenizer_need == GANDER_TOKENIZER_UNUSED) {
        error_set(why, GANDER_ERROR_ARGUMENT, "the model was loaded without its tokenizer");
        return GANDER_OK;
    }
    bool required = options->tokenizer_need == GANDER_TOKENIZER_REQUIRED;
    gander_status status = tokenizer_for_checkpoint(model->network.checkpoint, required,
                                                    &options->progress, &model->tokenizer, why);
    if (status == GANDER_OK || (!required && status != GANDER_ERROR_MEMORY))
        return GANDER_OK;
    return FAIL(err, status, "%s", why->message);
}

/* A matrix state is the product of two sizes, so a small file can ask for any amount. */
static gander_status check_state_size(const gander_model *model, gander_error *err)
{
    enum { MOST_MIB = 2048 };
    if (model->info.state_bytes > (uint64_t)MOST_MIB << 20)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "a sequence's recurrent state would take %zu MiB, but gander allows %d; check "
                    "the sizes of its heads",
                    (size_t)(model->info.state_bytes >> 20), MOST_MIB);
    return GANDER_OK;
}

static gander_status check_encoder_options(const gander_model *model, const LoadOptions *r,
                                           gander_error *err)
{
    if (has_encoder(model) && r->options.context_shift)
        return FAIL(
            err, GANDER_ERROR_UNSUPPORTED,
            "an encoder-decoder reads its prompt whole, so it can neither shift its context nor "
            "chat; use a plain `gander run`");
    if (has_encoder(model) && r->draft_file)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "an encoder-decoder drafts only from n-grams; leave out --draft");
    return GANDER_OK;
}

/* Gives the network's weights, ops and caches their places on the devices. */
static gander_status lay_out(gander_model *model, const LoadOptions *r, gander_error *err)
{
    TRY(lay_out_weights(model, &r->options, r->options.type ? &r->mix : NULL, err));
    TRY(network_plan(&model->network, NULL, &model->plan, err));
    if (model->network.draft_head)
        count_head_tensors(model);
    TRY(add_aliases(&model->plan, err));
    model->page_bytes = device_place_caches(&model->device, &model->plan);
    for (size_t i = 0; i < model->plan.n_caches; i++)
        model->n_source_caches += model->plan.caches[i].group == SOURCE_GROUP;
    TRY(device_add_plan(&model->device, &model->plan, err));
    describe(model, &r->options);
    return GANDER_OK;
}

static gander_status read_weights(gander_model *model, const gander_model_options *options,
                                  gander_error *err)
{
    if (options->describe_only)
        return GANDER_OK;
    TRY(fingerprint_begin(model, err));
    gander_status status = load_weights(model, &options->progress, err);
    /* A changed file would explain a failure too. */
    TRY(checkpoint_check_unchanged(model->network.checkpoint, err));
    return status;
}

static gander_status find_tower(gander_model *model, const gander_model_options *options,
                                gander_error *err)
{
    TRY(tower_source_find(&model->network, options, !model->is_from_memory, &model->tower, err));
    const TowerSource *source = model->tower;
    if (!source->file)
        return GANDER_OK;
    model->info.tower = checkpoint_name(source->file);
    model->info.image_token = source->tokens.image;
    model->info.image_start_token = source->tokens.start;
    model->info.image_end_token = source->tokens.end;
    return GANDER_OK;
}

static gander_status build(gander_model *model, const Checkpoint *checkpoint, LoadOptions *r,
                           gander_error *err)
{
    model->device = r->device;
    gander_status status = (r->options.random_weights ? invent_network : network_open)(
        &model->network, checkpoint, err);
    TRY(error_at(err, status, checkpoint_name(checkpoint)));
    TRY(check_encoder_options(model, r, err));
    if (r->pooling)
        model->network.pooling.kind = r->pooling;
    TRY(choose_draft_source(model, &r->options, r->draft_file, &r->head_file, err));
    TRY(lay_out(model, r, err));
    TRY(find_tower(model, &r->options, err));
    TRY(error_at(err, network_check_context(&model->network, model->info.context, err),
                 checkpoint_name(checkpoint)));
    TRY(error_at(err, check_state_size(model, err), checkpoint_name(checkpoint)));
    /* Before the weights, to lower the peak of memory. */
    TRY(find_tokenizer(model, &r->options, err));
    TRY(note_unread_files(checkpoint, err));
    TRY(read_generation_config(model, err));
    return read_weights(model, &r->options, err);
}

/* The file stays open, and reading it has left some of its pages in memory. */
static void release_tower_file(const gander_model *model)
{
    const TowerSource *source = model->tower;
    if (source->file && !(source->is_own && model->info.mapped_bytes))
        checkpoint_release_all(source->file);
}

static gander_status build_tower(gander_model *tower, const gander_model *model,
                                 const gander_model_options *options, gander_error *err)
{
    const Checkpoint *file = model->tower->file;
    LoadOptions r = {.is_for_tower = true};
    TRY(checkpoint_check_unchanged(file, err));
    TRY(check_options(options, &r, err));
    tower->device = r.device;
    error_set(&tower->no_tokenizer, GANDER_ERROR_ARGUMENT, "a vision tower has no tokenizer");
    TRY(error_at(err, network_open_tower(&tower->network, &model->network, file, err),
                 checkpoint_name(file)));
    if (tower->network.settings_hash != model->tower->settings_hash)
        return FAIL(err, GANDER_ERROR_IO,
                    "the image processor's settings in %s have changed or moved since the model "
                    "was loaded; load it again",
                    checkpoint_name(file));
    TRY(lay_out(tower, &r, err));
    return read_weights(tower, &r.options, err);
}

/* The tower comes long after the model has filled its GPU. If no room is left there, it takes the
 * CPU. */
gander_status load_tower(const gander_model *model, gander_model **out, gander_error *err)
{
    for (gander_model_options options = model->tower->options;; options.device = "cpu") {
        gander_model *tower = mem_alloc(1, sizeof *tower);
        gander_status status = tower ? build_tower(tower, model, &options, err) : FAIL_MEMORY(err);
        if (status == GANDER_OK) {
            release_tower_file(model);
            *out = tower;
            return GANDER_OK;
        }
        bool was_on_gpu = tower && tower->device.has_own_memory;
        gander_model_free(tower);
        if (status != GANDER_ERROR_MEMORY || !was_on_gpu)
            return status;
    }
}

/* Where a model is loaded from. */
typedef struct ModelSource {
    enum { FROM_NAME, FROM_DESCRIPTOR, FROM_MEMORY, FROM_CHECKPOINT } kind;
    const char *name;
    int fd;
    uint64_t offset, size;
    const void *bytes;
    Checkpoint *checkpoint; /* One that is open already. Loading closes it. */
} ModelSource;

static gander_status load(ModelSource source, const gander_model_options *options,
                          gander_model **out, gander_error *err);

/* Before a download, loads the model as far as that needs no weights, and so refuses just what
 * loading would. */
static gander_status check_outline(Checkpoint *outline, const void *user, gander_error *err)
{
    const gander_model_options *asked = user;
    const gander_model_options options = {
        sizeof options,
        .context = asked->context,
        .context_shift = asked->context_shift,
        .tokenizer_need = asked->tokenizer ? GANDER_TOKENIZER_UNUSED : asked->tokenizer_need,
        .progress = asked->progress,
        .describe_only = true,
        .draft = "none"};
    gander_model *model;
    gander_status status =
        load((ModelSource){FROM_CHECKPOINT, .checkpoint = outline}, &options, &model, err);
    gander_model_free(model);
    return status;
}

static gander_status open_by_name(const char *name, const gander_model_options *options,
                                  Checkpoint **out, gander_error *err)
{
    if (options->random_weights)
        return open_shape(name, out, err);
    gander_pull_options pull = {sizeof pull, options->progress, .prefer_cache = true};
    const PullChecks screen = {check_config, check_outline, options};
    return pull_and_open(name, &pull, &screen, out, err);
}

static gander_status open_source(const ModelSource *source, gander_model_options *options,
                                 Checkpoint **out, gander_error *err)
{
    if (source->kind == FROM_NAME)
        return open_by_name(source->name, options, out, err);
    if (source->kind == FROM_DESCRIPTOR) {
        char name[32];
        snprintf(name, sizeof name, "descriptor %d", source->fd);
        Mapping bytes;
        TRY(file_map_descriptor(source->fd, source->offset, source->size, name, &bytes, err));
        return checkpoint_open_bytes(bytes, name, options->config, out, err);
    }
    if (options->residence == GANDER_RESIDENCE_FILE)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "a model in memory has no file to stay in; load it by path or descriptor");
    options->residence = GANDER_RESIDENCE_MEMORY;
    return checkpoint_open_bytes((Mapping){source->bytes, source->size}, "the model in memory",
                                 options->config, out, err);
}

static gander_status open_draft_file(LoadOptions *r, gander_error *err)
{
    static const char *const words[] = {"auto", "head", "ngram", "none", NULL};
    const char *name = r->options.draft;
    if (!name || text_is_among(text_of(name), words))
        return GANDER_OK;
    char *path;
    gander_pull_options pull = {sizeof pull, r->options.progress, .prefer_cache = true};
    gander_status status = gander_pull(name, &pull, &path, err);
    if (status == GANDER_OK)
        status = checkpoint_open(path, &r->draft_file, err);
    free(path);
    return error_at(err, status, "the draft");
}

/* The smaller model runs where the model does, in the same type and precision. */
/* NOLINTNEXTLINE(misc-no-recursion): it has no draft of its own. */
static gander_status load_draft_model(gander_model *model, LoadOptions *r, gander_error *err)
{
    gander_model_options options = r->options;
    options.draft = "none";
    options.tokenizer = options.prefill_device = options.mmproj = NULL;
    options.tokenizer_need = model->tokenizer ? GANDER_TOKENIZER_WANTED : GANDER_TOKENIZER_UNUSED;
    options.context_shift = options.random_weights = false;
    ModelSource source = {FROM_CHECKPOINT, .checkpoint = r->draft_file};
    r->draft_file = NULL;
    TRY(load(source, &options, &model->draft.model, err));
    model->info.draft_weight_bytes = model->draft.model->info.weight_bytes;
    return error_at(err, check_draft_model(model, model->draft.model, err), r->options.draft);
}

/* NOLINTNEXTLINE(misc-no-recursion): see load_draft_model(). */
static gander_status load(ModelSource source, const gander_model_options *options,
                          gander_model **out, gander_error *err)
{
    *out = NULL;
    Checkpoint *checkpoint = source.checkpoint;
    gander_model *model = mem_alloc(1, sizeof *model);
    if (!model) {
        checkpoint_close(checkpoint);
        return FAIL_MEMORY(err);
    }
    LoadOptions r = {0};
    model->is_from_memory = source.kind == FROM_MEMORY;
    Inputs *outer = inputs_collect(&model->inputs);
    gander_status status = check_options(options, &r, err);
    if (status == GANDER_OK && source.kind != FROM_CHECKPOINT)
        status = open_source(&source, &r.options, &checkpoint, err);
    if (status == GANDER_OK)
        status = open_draft_file(&r, err);
    if (status == GANDER_OK)
        status = build(model, checkpoint, &r, err);
    if (status == GANDER_OK && r.draft_file && !model->network.draft_head)
        status = load_draft_model(model, &r, err);
    inputs_collect(outer);
    checkpoint_close(r.draft_file);
    checkpoint_close(r.head_file);
    if (status == GANDER_OK && (model->info.mapped_bytes || model->tower->is_own))
        model->file = checkpoint;
    else
        checkpoint_close(checkpoint);
    if (status != GANDER_OK) {
        gander_model_free(model);
        return status;
    }
    model->network.checkpoint = NULL;
    release_tower_file(model);
    if (model->fingerprint)
        fingerprint_end_load(model);
    *out = model;
    return GANDER_OK;
}

gander_status gander_model_load(const char *name, const gander_model_options *options,
                                gander_model **out, gander_error *err)
{
    return load((ModelSource){FROM_NAME, name}, options, out, err);
}

gander_status gander_model_load_descriptor(int fd, uint64_t offset, uint64_t size,
                                           const gander_model_options *options, gander_model **out,
                                           gander_error *err)
{
    return load((ModelSource){FROM_DESCRIPTOR, .fd = fd, offset, size}, options, out, err);
}

gander_status gander_model_load_memory(const void *bytes, size_t size,
                                       const gander_model_options *options, gander_model **out,
                                       gander_error *err)
{
    return load((ModelSource){FROM_MEMORY, .size = size, bytes}, options, out, err);
}

/* NOLINTNEXTLINE(misc-no-recursion): see load_draft_model(). */
void gander_model_free(gander_model *model)
{
    if (!model)
        return;
    gander_model_free(model->draft.model);
    gander_model_free(model->tower ? model->tower->loaded : NULL);
    tower_source_free(model->tower);
    free(model->lexicon);
    gander_tokenizer_free(model->tokenizer);
    device_close(&model->device);
    pages_free(model->weights, model->weights_size);
    checkpoint_close(model->file);
    fingerprint_free(model->fingerprint);
    inputs_free(&model->inputs);
    plan_free(&model->plan);
    network_free(&model->network);
    free(model);
}

const gander_model_info *gander_model_describe(const gander_model *model)
{
    return &model->info;
}

const gander_tokenizer *gander_model_tokenizer(const gander_model *model, gander_error *err)
{
    if (!model->tokenizer && err)
        *err = model->no_tokenizer;
    return model->tokenizer;
}

void gander_model_sampling(const gander_model *model, gander_sampling *sampling)
{
    options_write(sampling, &model->sampling, sizeof model->sampling);
}

static gander_status prepend_encoder(const gander_model *model, char **text, gander_error *err)
{
    Plan plan;
    char *decoder = *text;
    char *encoder =
        network_plan_encoder(&model->network, NULL, &plan, err) ? NULL : plan_print(&plan);
    *text = encoder ? mem_printf("encoder\n%sdecoder\n%s", encoder, decoder) : NULL;
    plan_free(&plan);
    free(encoder);
    free(decoder);
    return *text ? GANDER_OK : FAIL_MEMORY(err);
}

gander_status gander_model_plan(const gander_model *model, char **text, gander_error *err)
{
    *text = plan_print(&model->plan);
    if (*text && has_encoder(model))
        return prepend_encoder(model, text, err);
    return *text ? GANDER_OK : FAIL_MEMORY(err);
}

gander_status gander_model_check_devices(const gander_model *model, gander_error *err)
{
    return device_check(&model->device, err);
}

void gander_model_counts(const gander_model *model, gander_counts *counts)
{
    gander_counts own = {0};
    device_count(&model->device, &own);
    options_write(counts, &own, sizeof own);
}

gander_status gander_measure_limits(const gander_model *model, gander_limits *limits,
                                    gander_error *err)
{
    gander_limits found = {0};
    size_t size =
        model->weights ? model->weights_size : model->info.weight_bytes - model->info.table_bytes;
    TRY(device_measure(&model->device, model->main_type, model->weights, size, &found, err));
    options_write(limits, &found, sizeof found);
    return GANDER_OK;
}
