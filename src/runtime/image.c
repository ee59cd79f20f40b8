/* Images as callers hold them, and the tower that the first one loads. */
#include "runtime/image.h"

#include "models/qwen_tower.h"

gander_status gander_model_check_images(const gander_model *model, gander_error *err)
{
    const TowerSource *source = model->tower;
    if (!source)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "this is a vision tower; make images for the model that it belongs to");
    if (!source->file)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED, "%s", source->missing.message);
    return GANDER_OK;
}

gander_status gander_model_tower(const gander_model *model, const gander_model **out,
                                 gander_error *err)
{
    *out = NULL;
    TRY(gander_model_check_images(model, err));
    TowerSource *source = model->tower;
    mutex_lock(&source->lock);
    gander_status status = source->loaded ? GANDER_OK : load_tower(model, &source->loaded, err);
    *out = source->loaded;
    mutex_unlock(&source->lock);
    return status;
}

/* Besides the pixels, the hash covers all that the model's own fingerprint does not. */
static gander_status hash_pixels(gander_image *image, gander_error *err)
{
    gander_image_info *info = &image->info;
    const gander_model *tower = image->tower;
    const uint32_t *sections = image->model->network.rope_sections.pairs;
    uint64_t settings[] = {0,
                           tower->main_type,
                           info->width,
                           info->height,
                           sections[AXIS_HEIGHT],
                           sections[AXIS_WIDTH]};
    TRY(gander_model_fingerprint(tower, &settings[0], err));
    return hash_with_settings(settings, sizeof settings, info->pixels,
                              info->width * info->height * COLOURS, info->hash, err);
}

/* It takes over the picture's pixels, even if it fails. */
static gander_status image_create(const gander_model *model, Picture picture, gander_image **out,
                                  gander_error *err)
{
    gander_image *image = mem_alloc(1, sizeof *image);
    if (!image) {
        free(picture.pixels);
        return FAIL_MEMORY(err);
    }
    Scaling scaling = model->tower->scaling;
    gander_image_info *info = &image->info;
    *image = (gander_image){{picture.width, picture.height}, model, .holders = 1};
    gander_status status = picture_scale(&picture, scaling, err);
    info->pixels = picture.pixels;
    if (status == GANDER_OK)
        status = gander_model_tower(model, &image->tower, err);
    if (status == GANDER_OK) {
        size_t token_side = tower_patching(&image->tower->network)->token_side;
        info->width = picture.width;
        info->height = picture.height;
        info->rows = picture.height / scaling.multiple;
        info->columns = picture.width / scaling.multiple;
        info->n_tokens = info->rows * info->columns;
        info->n_patches = info->n_tokens * token_side * token_side;
        status = hash_pixels(image, err);
    }
    if (status == GANDER_OK)
        *out = image;
    else
        gander_image_free(image);
    return status;
}

gander_status gander_image_load(const gander_model *model, const void *bytes, size_t size,
                                gander_image **out, gander_error *err)
{
    *out = NULL;
    TRY(gander_model_check_images(model, err));
    Picture picture;
    TRY(picture_decode(bytes, bytes ? size : 0, &picture, err));
    return image_create(model, picture, out, err);
}

gander_status gander_image_from_pixels(const gander_model *model, const uint8_t *pixels,
                                       size_t width, size_t height, size_t channels,
                                       gander_image **out, gander_error *err)
{
    *out = NULL;
    TRY(gander_model_check_images(model, err));
    Picture picture;
    TRY(picture_from_pixels(pixels, width, height, channels, &picture, err));
    return image_create(model, picture, out, err);
}

size_t image_embedding_bytes(const gander_image *image)
{
    return image->info.n_tokens * image->model->info.width * sizeof(float);
}

gander_status image_with_embeddings(const gander_image *source, float *embeddings, bool are_edited,
                                    gander_image **out, gander_error *err)
{
    gander_image *image = mem_alloc(1, sizeof *image);
    if (!image) {
        free(embeddings);
        return FAIL_MEMORY(err);
    }
    *image = (gander_image){source->info, source->model, source->tower, .holders = 1};
    image->info.pixels = NULL;
    image->info.embeddings = embeddings;
    gander_status status =
        are_edited ? hash_with_settings(source->info.hash, sizeof source->info.hash, embeddings,
                                        image_embedding_bytes(image), image->info.hash, err)
                   : GANDER_OK;
    if (status == GANDER_OK)
        *out = image;
    else
        gander_image_free(image);
    return status;
}

gander_image *gander_image_hold(const gander_image *image)
{
    gander_image *held = (gander_image *)image;
    if (held)
        atomic_fetch_add(&held->holders, 1);
    return held;
}

void gander_image_free(gander_image *image)
{
    if (!image || atomic_fetch_sub(&image->holders, 1) > 1)
        return;
    free((void *)image->info.pixels);
    free((void *)image->info.embeddings);
    free(image);
}

const gander_image_info *gander_image_describe(const gander_image *image)
{
    return &image->info;
}

gander_status check_image_list(const gander_model *model, const gander_image *const *images,
                               size_t n_images, gander_error *err)
{
    if (n_images > GANDER_MAX_IMAGES)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "image %d of %zu is one too many, as a prompt has at most %d; send fewer",
                    GANDER_MAX_IMAGES + 1, n_images, GANDER_MAX_IMAGES);
    for (size_t i = 0; i < n_images; i++)
        if (!images || !images[i] || images[i]->model != model)
            return FAIL(err, GANDER_ERROR_ARGUMENT,
                        "image %zu is missing, or was loaded for another model", i + 1);
    return GANDER_OK;
}

gander_status gander_image_expand(const gander_model *model, const int32_t *tokens, size_t n_tokens,
                                  const gander_image *const *images, size_t n_images, int32_t **out,
                                  size_t *n_out, gander_error *err)
{
    *out = NULL;
    *n_out = 0;
    TRY(check_image_list(model, images, n_images, err));
    int32_t image_token = n_images ? model->info.image_token : -1;
    size_t n_found = 0, length = n_tokens;
    for (size_t i = 0; n_images && i < n_tokens; i++)
        n_found += tokens[i] == image_token;
    if (n_found != n_images)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "the prompt has %zu image token%s for %zu image%s; give each image one",
                    n_found, n_found == 1 ? "" : "s", n_images, n_images == 1 ? "" : "s");
    for (size_t i = 0; i < n_images; i++)
        length += images[i]->info.n_tokens - 1;
    if (!(*out = mem_alloc(length, sizeof **out)))
        return FAIL_MEMORY(err);
    for (size_t i = 0, next = 0; i < n_tokens; i++) {
        bool is_image = next < n_images && tokens[i] == image_token;
        for (size_t left = is_image ? images[next++]->info.n_tokens : 1; left > 0; left--)
            (*out)[(*n_out)++] = tokens[i];
    }
    return GANDER_OK;
}
