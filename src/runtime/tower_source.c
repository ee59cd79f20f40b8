#include "runtime/tower_source.h"

#include "base/text.h"
#include "format/names.h"
#include "models/loading/settings.h"
#include "models/qwen_tower.h"

/* The published limit is 16,384 tokens, which would take a CPU many minutes. */
enum { DEFAULT_MOST_TOKENS = 1024 };

gander_status check_image_options(const gander_model_options *options, gander_error *err)
{
    size_t least = options->image_min_pixels, most = options->image_max_pixels;
    if ((most && least > most) || max_size(least, most) > GANDER_MAX_IMAGE_PIXELS)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "an image cannot have from %zu to %zu pixels; give the smaller area first, and "
                    "neither above %d",
                    least, most, GANDER_MAX_IMAGE_PIXELS);
    return GANDER_OK;
}

/* A bound that the caller gives wins over the other's default. */
static Scaling choose_scaling(const Patching *patching, const gander_model_options *options)
{
    size_t side = patching->patch_side * patching->token_side;
    size_t most = min_size(patching->max_pixels, DEFAULT_MOST_TOKENS * side * side);
    most = options->image_max_pixels ? options->image_max_pixels
                                     : max_size(most, options->image_min_pixels);
    size_t least = options->image_min_pixels ? options->image_min_pixels
                                             : min_size(patching->min_pixels, most);
    return (Scaling){side, least, most};
}

/* A config.json gives the id, or leaves transformers' default. In a GGUF, the text finds it. */
static gander_status find_token(const Network *network, const char *key, size_t usual_id,
                                const char *text, int32_t *out, gander_error *err)
{
    size_t id = is_gguf(network) ? SIZE_MAX : usual_id;
    TRY(checkpoint_size(network->checkpoint, key, &id, err));
    const Setting *tokens = checkpoint_setting(network->checkpoint, "tokenizer.ggml.tokens");
    for (size_t i = tokens && tokens->kind == SETTING_LIST ? tokens->length : 0;
         id == SIZE_MAX && i-- > 0;)
        if (tokens->items[i].kind == SETTING_STRING && strcmp(tokens->items[i].string, text) == 0)
            id = i;
    if (id >= network->vocabulary)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "the model has no token %s (%s), so it cannot take images", text, key);
    *out = (int32_t)id;
    return GANDER_OK;
}

static gander_status find_tokens(const Network *network, ImageTokens *out, gander_error *err)
{
    TRY(find_token(network, "image_token_id", 248056, "<|image_pad|>", &out->image, err));
    TRY(find_token(network, "vision_start_token_id", 248053, "<|vision_start|>", &out->start, err));
    return find_token(network, "vision_end_token_id", 248054, "<|vision_end|>", &out->end, err);
}

static gander_status check_file(const Network *network, const gander_model_options *options,
                                TowerSource *source, gander_error *err)
{
    Network tower;
    gander_status status = network_open_tower(&tower, network, source->file, err);
    if (status == GANDER_OK && tower_patching(&tower)->out_width != network->width)
        status = FAIL(err, GANDER_ERROR_ARGUMENT,
                      "this tower is for a model of width %zu, but this model has %zu; use the one "
                      "that was published with it",
                      tower_patching(&tower)->out_width, network->width);
    if (status == GANDER_OK)
        source->scaling = choose_scaling(tower_patching(&tower), options);
    source->settings_hash = tower.settings_hash;
    network_free(&tower);
    TRY(error_at(err, status, checkpoint_name(source->file)));
    if (network->has_bad_rope_sections)
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "images need the model's setting %s to list three numbers; " CORRECT_SETTINGS,
                    is_gguf(network) ? "rope.dimension_sections" : "mrope_section");
    return find_tokens(network, &source->tokens, err);
}

/* Leaves *out NULL if the folder has no tower for the model, or cannot be read. */
static gander_status best_in(const char *folder, const char *model_name, Arena *arena,
                             const char **out, gander_error *err)
{
    const FolderEntry *entry;
    gander_status status = folder_list(folder, arena, &entry, NULL);
    if (status != GANDER_OK)
        return status == GANDER_ERROR_MEMORY ? FAIL_MEMORY(err) : GANDER_OK;
    for (size_t best = 0; entry->path; entry++) {
        size_t affinity = tower_affinity(model_name, entry->name);
        *out = affinity > best ? entry->path : *out;
        best = max_size(affinity, best);
    }
    return GANDER_OK;
}

static gander_status find_neighbour(const Checkpoint *model, Arena *arena, const char **out,
                                    gander_error *err)
{
    const char *folder = checkpoint_folder(model), *name = path_file_name(checkpoint_name(model));
    *out = checkpoint_tower_path(model);
    if (*out || !folder)
        return GANDER_OK;
    TRY(best_in(folder, name, arena, out, err));
    if (*out || !is_in_folder_of_its_type(checkpoint_name(model)))
        return GANDER_OK;
    const char *parent = arena_take(arena, path_folder(folder));
    return parent ? best_in(parent, name, arena, out, err) : FAIL_MEMORY(err);
}

static gander_status open_file(const Network *network, const gander_model_options *options,
                               bool can_stay_open, TowerSource *source, gander_error *err)
{
    if (!network->architecture->tower)
        return FAIL(
            err, GANDER_ERROR_UNSUPPORTED,
            "gander has no vision tower for %s models; to use images, choose Qwen3.5 or one "
            "of its successors",
            network->architecture->name);
    if (network->invented)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "random weights have no vision tower; write one with `gander dummy`");
    TRY(check_pictures_are_built(err));
    if (options->mmproj)
        return checkpoint_open(options->mmproj, &source->file, err);
    source->is_own = can_stay_open && holds_own_tower(network);
    if (source->is_own) {
        source->file = (Checkpoint *)network->checkpoint;
        return GANDER_OK;
    }
    const char *path;
    TRY(find_neighbour(network->checkpoint, &source->arena, &path, err));
    if (!path)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "images need this model's vision tower, which is a file such as "
                    "mmproj-F16.gguf; put that beside the model, name it with --mmproj, or get it "
                    "with `gander pull`");
    return checkpoint_open(path, &source->file, err);
}

static const char *keep_text(Arena *arena, const char *text, const char *ends, bool *has_room)
{
    const char *copy = text ? arena_string(arena, text, strcspn(text, ends)) : NULL;
    *has_room &= copy || !text;
    return copy;
}

/* The tower runs whole on the first of the devices that read prompts. */
static gander_status keep_options(const gander_model_options *given, TowerSource *source,
                                  gander_error *err)
{
    bool has_room = true;
    const char *devices = given->prefill_device ? given->prefill_device : given->device;
    source->options = (gander_model_options){
        sizeof source->options,
        .device = keep_text(&source->arena, devices, ",", &has_room),
        .isa = keep_text(&source->arena, given->isa, "", &has_room),
        .type = keep_text(&source->arena, given->type, "", &has_room),
        .threads = given->threads,
        .chunk = given->chunk,
        .precision = given->precision,
        .describe_only = given->describe_only,
        .residence = GANDER_RESIDENCE_MEMORY,
    };
    return has_room ? GANDER_OK : FAIL_MEMORY(err);
}

gander_status tower_source_find(const Network *network, const gander_model_options *options,
                                bool can_stay_open, TowerSource **out, gander_error *err)
{
    TowerSource *source = *out = mem_alloc(1, sizeof *source);
    if (!source)
        return FAIL_MEMORY(err);
    source->lock = (Mutex)MUTEX_INITIALIZER;
    gander_status status = open_file(network, options, can_stay_open, source, &source->missing);
    if (status == GANDER_OK)
        status = check_file(network, options, source, &source->missing);
    if (status == GANDER_OK)
        return keep_options(options, source, err);
    source->is_unfit = source->file || source->missing.status != GANDER_ERROR_UNSUPPORTED;
    if (!source->is_own)
        checkpoint_close(source->file);
    source->file = NULL;
    source->is_own = false;
    if (options->mmproj || status == GANDER_ERROR_MEMORY)
        return FAIL(err, status, "%s", source->missing.message);
    return GANDER_OK;
}

void tower_source_free(TowerSource *source)
{
    if (!source)
        return;
    if (!source->is_own)
        checkpoint_close(source->file);
    arena_free(&source->arena);
    free(source);
}
