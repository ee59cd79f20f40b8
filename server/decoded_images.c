#include "decoded_images.h"

#include "base/machine.h"

enum { MAX_ENTRIES = 1024, BUDGET_SHARE = 8 };

typedef struct DecodedImage {
    TAILQ_ENTRY(DecodedImage) link;
    ImageFile file; /* Its bytes are `copy`. Comparing them whole is as fast as hashing them. */
    gander_image *image;
    double used; /* When it was last found or kept. */
    char copy[];
} DecodedImage;

void decoded_images_init(DecodedImages *d, Budget *budget)
{
    *d = (DecodedImages){budget, MUTEX_INITIALIZER};
    TAILQ_INIT(&d->entries);
}

static uint64_t entry_bytes(const ImageFile *file, const gander_image *image)
{
    return file->bytes.length + image_bytes(image);
}

static DecodedImage *evict(DecodedImages *d, DecodedImage *entry) /* Returns the next. */
{
    DecodedImage *next = TAILQ_NEXT(entry, link);
    TAILQ_REMOVE(&d->entries, entry, link);
    d->count--;
    d->bytes -= entry_bytes(&entry->file, entry->image);
    gander_image_free(entry->image);
    free(entry);
    return next;
}

static DecodedImage *find(const DecodedImages *d, const ImageFile *file)
{
    DecodedImage *e = TAILQ_FIRST(&d->entries);
    while (e && !(e->file.model == file->model && strcmp(e->file.salt.text, file->salt.text) == 0 &&
                  text_equals(e->file.bytes, file->bytes)))
        e = TAILQ_NEXT(e, link);
    return e;
}

gander_image *decoded_images_find(DecodedImages *d, const ImageFile *file)
{
    mutex_lock(&d->lock);
    DecodedImage *entry = find(d, file);
    if (entry) {
        entry->used = seconds_now();
        TAILQ_REMOVE(&d->entries, entry, link);
        TAILQ_INSERT_TAIL(&d->entries, entry, link);
    }
    gander_image *image = entry ? gander_image_hold(entry->image) : NULL;
    mutex_unlock(&d->lock);
    return image;
}

static bool make_room(DecodedImages *d, uint64_t bytes, double since)
{
    uint64_t most = budget_use(d->budget).total / BUDGET_SHARE;
    DecodedImage *oldest = TAILQ_FIRST(&d->entries);
    while (d->count == MAX_ENTRIES || d->bytes + bytes > most) {
        if (bytes > most || !oldest || oldest->used >= since)
            return false;
        oldest = evict(d, oldest);
    }
    return true;
}

void decoded_images_keep(DecodedImages *d, const ImageFile *file, const gander_image *image,
                         double since)
{
    uint64_t bytes = entry_bytes(file, image);
    mutex_lock(&d->lock);
    bool has_room = !find(d, file) && make_room(d, bytes, since);
    DecodedImage *entry = has_room ? malloc(sizeof *entry + file->bytes.length) : NULL;
    if (entry) {
        *entry = (DecodedImage){.file = *file, gander_image_hold(image), seconds_now()};
        entry->file.bytes.bytes = memcpy(entry->copy, file->bytes.bytes, file->bytes.length);
        TAILQ_INSERT_TAIL(&d->entries, entry, link);
        d->count++;
        d->bytes += bytes;
    }
    budget_set_images(d->budget, d->bytes);
    mutex_unlock(&d->lock);
}

void decoded_images_forget(DecodedImages *d, const Model *model)
{
    mutex_lock(&d->lock);
    for (DecodedImage *e = TAILQ_FIRST(&d->entries); e;)
        e = !model || e->file.model == model ? evict(d, e) : TAILQ_NEXT(e, link);
    budget_set_images(d->budget, d->bytes);
    mutex_unlock(&d->lock);
}
