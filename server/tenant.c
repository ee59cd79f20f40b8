#include "tenant.h"

#include <inttypes.h>
#include <stdio.h>
#include <xxhash.h>

void tenant_init(Tenant *tenant, const ServerOptions *o, size_t index, Models *models)
{
    size_t n_keys = o->api_keys.count;
    *tenant = (Tenant){n_keys ? o->api_keys.items[index] : NULL};
    store_init(&tenant->store, n_keys ? o->state_memory / n_keys : o->state_memory, models);
    response_store_init(&tenant->responses);
}

void tenant_free(Tenant *tenant)
{
    store_free(&tenant->store);
    response_store_free(&tenant->responses);
}

CacheSalt tenant_salt(const Tenant *tenant, Text cache_salt)
{
    CacheSalt salt = {""};
    if (!tenant->key && !cache_salt.length)
        return salt;
    Text key = text_of(tenant->key ? tenant->key : "");
    XXH128_hash_t outer = XXH3_128bits(key.bytes, key.length);
    XXH128_hash_t inner = XXH3_128bits(cache_salt.bytes, cache_salt.length);
    snprintf(salt.text, sizeof salt.text, "%016" PRIx64 "%016" PRIx64 "%016" PRIx64 "%016" PRIx64,
             outer.high64, outer.low64, inner.high64, inner.low64);
    return salt;
}
