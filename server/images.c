#include "images.h"

#include "log.h"

/* A tower that cannot be loaded is no fault of the request, and the message may have a path. */
static gander_status load_tower(const Model *m, gander_error *err)
{
    const gander_model *tower;
    if (gander_model_tower(m->model, &tower, err) == GANDER_OK)
        return GANDER_OK;
    log_line("cannot load the vision tower of %s: %s", m->name, err->message);
    return FAIL(err, GANDER_ERROR_IO,
                "the model's vision tower cannot be loaded; the server's log says why");
}

void hide_tower_path(const gander_model *model, gander_error *err)
{
    enum { SURELY_QUOTED = 64 }; /* The end of a long reason is cut off. */
    gander_error why;
    if (gander_model_check_images(model, &why) == GANDER_OK || !strchr(why.message, '/'))
        return;
    const char *quote = text_search(
        text_of(err->message), (Text){why.message, min_size(strlen(why.message), SURELY_QUOTED)});
    if (!quote)
        return;
    log_line("cannot use the vision tower: %s", why.message);
    gander_error quoting = *err;
    error_set(err, err->status,
              "%.*sthe model's vision tower cannot be used; the server's log says why",
              (int)(quote - err->message), quoting.message);
}

/* A small file can take hundreds of MB while it is decoded, so only one is at a time. */
static gander_status decode(Exchange *x, Text file, gander_image **out, gander_error *err)
{
    mutex_lock(&x->server->decoding);
    gander_status status =
        atomic_load(&x->has_left)
            ? FAIL_CANCELLED(err)
            : gander_image_load(x->model->model, file.bytes, file.length, out, err);
    mutex_unlock(&x->server->decoding);
    x->server->n_decoded += status == GANDER_OK;
    return status;
}

static gander_status find_or_decode(const ImageLoader *loader, Text bytes, gander_image **out,
                                    gander_error *err)
{
    Exchange *x = loader->exchange;
    Text salt = json_text(json_member(x->json.value, "cache_salt"));
    ImageFile file = {x->model, tenant_salt(x->tenant, salt), bytes};
    if ((*out = decoded_images_find(&x->server->decoded, &file)))
        return GANDER_OK;
    TRY(decode(x, bytes, out, err));
    if (!x->server->options.scheduler.no_cache) {
        decoded_images_keep(&x->server->decoded, &file, *out, loader->began);
        models_divide_budget(&x->server->models);
    }
    return GANDER_OK;
}

gander_status load_request_image(void *loader, const void *bytes, size_t size, gander_image **out,
                                 gander_error *err)
{
    /* The body was charged as text, which is copied many times on its way to tokens. An image is
     * not, so for each byte of its file this much is refunded, and its pixels are charged. */
    enum { UNUSED_COPIES = 12 };
    Exchange *x = ((const ImageLoader *)loader)->exchange;
    TRY(load_tower(x->model, err));
    TRY(find_or_decode(loader, (Text){bytes, size}, out, err));
    uint64_t charge = x->charges.bytes[CHARGE_INPUT];
    charge -= min_size(charge, UNUSED_COPIES * size);
    if (exchange_charge(x, CHARGE_INPUT, charge + image_bytes(*out), &x->problem))
        return GANDER_OK;
    gander_image_free(*out);
    *out = NULL;
    return FAIL(err, GANDER_ERROR_BUSY, "%s", x->problem.error.message);
}

bool has_images_of(const gander_turn_prompt *prompt, const gander_state *state)
{
    const gander_image_place *place;
    for (size_t i = 0; (place = gander_state_image(state, i)); i++)
        if (i == prompt->n_images || memcmp(gander_image_describe(prompt->images[i])->hash,
                                            place->hash, sizeof place->hash) != 0)
            return false;
    return true;
}
