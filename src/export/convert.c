#include "base/inputs.h"
#include "export/writer.h"
#include "gander/export.h"
#include "hub/pull.h"
#include "models/blocks/draft_head.h"
#include "models/loading/settings.h"
#include "runtime/tower_source.h"
#include "text/tokenizer.h"

typedef struct Conversion {
    gander_convert_options options;
    WriteOptions write;
    Inputs inputs;
    Checkpoint *checkpoint, *head_file;
    TowerSource *tower_source;
    char *tower_path;
    Network network, tower;
    Manifest manifest, tower_manifest;
    gander_tokenizer *tokenizer;
} Conversion;

const char *gander_type_name(size_t index)
{
    Mix mix;
    return mix_at(index, &mix) ? mix.name : NULL;
}

static void warn(const Conversion *c, const gander_error *warning)
{
    if (c->options.warn)
        c->options.warn(c->options.warn_user, warning->message);
}

/* Refuses to replace an input, or any file but a .gguf. The second rule guards the files that come
 * with a model but are not read. */
static gander_status check_replaceable(const Conversion *c, const char *path, gander_error *err)
{
    TRY(inputs_check_spared(&c->inputs, path, err));
    FileInfo info = file_info(path);
    if (info.kind == FILE_REGULAR && info.stamp.size > 0 && !path_has_suffix(path, ".gguf"))
        return FAIL(err, GANDER_ERROR_IO,
                    "%s exists, and only a .gguf file is replaced; write to another file", path);
    return GANDER_OK;
}

static void warn_of_second_rounding(const Conversion *c, const Network *network)
{
    for (const Binding *b = network->bindings; b; b = b->next) {
        DataType from = b->weight.type, to = mix_type(&c->write.mix, network, b);
        if (!type_is_quantised(from) || !type_is_quantised(to) || binding_has_rows(b, to))
            continue;
        gander_error warning;
        error_set(&warning, GANDER_OK,
                  "%s is already quantised (%s is %s), and quantising twice adds both errors; "
                  "convert the original weights if you have them",
                  checkpoint_name(network->checkpoint), b->sources->tensor->name,
                  type_info(from)->name);
        warn(c, &warning);
        return;
    }
}

static void warn_of_lost_pooling(const Conversion *c)
{
    const Pooling *pooling = &c->network.pooling;
    if (!pooling->is_stated || !pooling->refusal.status)
        return;
    gander_error warning;
    error_set(&warning, GANDER_OK, "the new file will name no pooling: %s",
              pooling->refusal.message);
    warn(c, &warning);
}

static gander_status find_tokenizer(Conversion *c, gander_error *err)
{
    const gander_progress *progress = &c->write.progress;
    if (c->options.tokenizer)
        return gander_tokenizer_load(c->options.tokenizer, progress, &c->tokenizer, err);
    if (is_gguf(&c->network))
        return GANDER_OK;
    gander_error why, warning;
    gander_status status =
        tokenizer_for_checkpoint(c->checkpoint, true, progress, &c->tokenizer, &why);
    if (status != GANDER_ERROR_NOT_FOUND)
        return status == GANDER_OK ? GANDER_OK : FAIL(err, status, "%s", why.message);
    error_set(&warning, GANDER_OK, "the new file will take only token ids: %s", why.message);
    warn(c, &warning);
    return GANDER_OK;
}

/* A model runs without its head, so one that does not fit is only left out. */
static gander_status find_draft_head(Conversion *c, gander_error *err)
{
    gander_error why, warning;
    gander_status status = draft_head_find(&c->network, &c->head_file, &why);
    if (status == GANDER_ERROR_MEMORY)
        return FAIL_MEMORY(err);
    if (status != GANDER_OK && status != GANDER_ERROR_NOT_FOUND) {
        error_set(&warning, GANDER_OK, "the new file will have no draft head: %s", why.message);
        warn(c, &warning);
    }
    return GANDER_OK;
}

/* Says why the new model gets no tower, unless it plainly has none. */
static void warn_of_no_tower(const Conversion *c)
{
    gander_error warning;
    if (c->tower_source->file)
        error_set(
            &warning, GANDER_OK,
            "the vision tower is left out; to get it too, write to a file that ends in .gguf");
    else if (c->tower_source->is_unfit || holds_own_tower(&c->network))
        error_set(&warning, GANDER_OK, "the vision tower is left out: %s",
                  c->tower_source->missing.message);
    else if (c->network.architecture->tower && path_exists(c->tower_path))
        error_set(&warning, GANDER_OK,
                  "the model has no vision tower, so it will take %s for its own; remove that if "
                  "it is another model's",
                  c->tower_path);
    else
        return;
    warn(c, &warning);
}

/* It is the tower that loading finds. Text needs none, so one that does not fit is only left out,
 * unless the caller named it. */
static gander_status find_tower(Conversion *c, const char *path, gander_error *err)
{
    const gander_model_options as_loaded = {sizeof as_loaded, .mmproj = c->options.mmproj};
    TRY(tower_source_find(&c->network, &as_loaded, true, &c->tower_source, err));
    if (!(c->tower_path = tower_path_beside(path)))
        return FAIL_MEMORY(err);
    if (!c->tower_source->file || !path_has_suffix(path, ".gguf")) {
        warn_of_no_tower(c);
        return GANDER_OK;
    }
    TRY(network_open_tower(&c->tower, &c->network, c->tower_source->file, err));
    return manifest_make(&c->tower_manifest, &c->tower, true, &c->write.mix, err);
}

static gander_status check_outline(Checkpoint *outline, const void *user, gander_error *err)
{
    (void)user;
    Network network;
    gander_status status = network_open(&network, outline, err);
    network_free(&network);
    checkpoint_close(outline);
    return status;
}

static gander_status convert(Conversion *c, const char *name, const char *path, gander_error *err)
{
    if (!name || !c->options.type)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "gander_convert() needs a model and a type");
    if (c->options.mmproj && c->options.no_mmproj)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "a vision tower is both named and left out; give --mmproj or --no-mmproj");
    TRY(write_options_make(&c->write, c->options.type, c->options.threads, c->options.progress,
                           err));
    TRY(gander_check_writable(path, err));
    gander_pull_options pull = {sizeof pull, c->write.progress, .prefer_cache = true};
    const PullChecks checks = {check_config, check_outline};
    TRY(pull_and_open(name, &pull, &checks, &c->checkpoint, err));
    TRY(error_at(err, network_open(&c->network, c->checkpoint, err),
                 checkpoint_name(c->checkpoint)));
    if (!c->options.no_draft_head)
        TRY(find_draft_head(c, err));
    TRY(manifest_make(&c->manifest, &c->network, true, &c->write.mix, err));
    if (!c->options.no_mmproj)
        TRY(find_tower(c, path, err));
    TRY(check_replaceable(c, path, err));
    TRY(find_tokenizer(c, err));
    TRY(inputs_check_spared(&c->inputs, path, err)); /* They now include the tokenizer's files. */
    if (c->tower_manifest.network)
        TRY(inputs_check_spared(&c->inputs, c->tower_path, err));
    warn_of_second_rounding(c, &c->network);
    warn_of_second_rounding(c, &c->tower);
    warn_of_lost_pooling(c);
    return write_gguf_files(&c->manifest, &c->tower_manifest, c->tokenizer, &c->write, path, err);
}

gander_status gander_convert(const char *name, const char *path,
                             const gander_convert_options *options, gander_error *err)
{
    Conversion c = {0};
    TRY(options_read(&c.options, sizeof c.options, options, err));
    Inputs *outer = inputs_collect(&c.inputs);
    gander_status status = convert(&c, name, path, err);
    inputs_collect(outer);
    inputs_free(&c.inputs);
    gander_tokenizer_free(c.tokenizer);
    manifest_free(&c.manifest);
    manifest_free(&c.tower_manifest);
    network_free(&c.network);
    network_free(&c.tower);
    tower_source_free(c.tower_source);
    free(c.tower_path);
    checkpoint_close(c.checkpoint);
    checkpoint_close(c.head_file);
    return status;
}
