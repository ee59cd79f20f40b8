#include "cache/image_cache.h"

#include "runtime/image.h"

static CachedImage take_out(ImageCache *cache, size_t index)
{
    CachedImage item = cache->items[index];
    memmove(cache->items + index, cache->items + index + 1, (--cache->count - index) * sizeof item);
    return item;
}

gander_image *image_cache_find(ImageCache *cache, Salt salt, const gander_image *image)
{
    for (size_t i = cache->count; i-- > 0;) {
        if (!salts_equal(cache->items[i].salt, salt) ||
            !hashes_equal(cache->items[i].image->info.hash, image->info.hash))
            continue;
        CachedImage item = take_out(cache, i);
        cache->items[cache->count++] = item;
        return gander_image_hold(item.image);
    }
    return NULL;
}

void image_cache_keep(ImageCache *cache, Salt salt, const gander_image *image)
{
    if (!RESERVE(cache->items, cache->capacity, cache->count + 1))
        return;
    cache->items[cache->count++] = (CachedImage){salt, gander_image_hold(image)};
    cache->bytes += image_embedding_bytes(image);
}

void image_cache_fit(ImageCache *cache, uint64_t room)
{
    while (cache->bytes > room) {
        gander_image *oldest = take_out(cache, 0).image;
        cache->bytes -= image_embedding_bytes(oldest);
        gander_image_free(oldest);
    }
}

void image_cache_free(ImageCache *cache)
{
    image_cache_fit(cache, 0);
    free(cache->items);
}
