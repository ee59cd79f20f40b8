/* All that belongs to the clients of one API key. Those of another can neither read nor list
 * it. A server without keys has one tenant. */
#ifndef SERVER_TENANT_H
#define SERVER_TENANT_H

#include "response_store.h"
#include "server.h"
#include "store.h"

typedef struct Tenant {
    const char *key; /* Or NULL. */
    Store store;
    ResponseStore responses;
} Tenant;

void tenant_init(Tenant *tenant, const ServerOptions *options, size_t index, Models *models);
void tenant_free(Tenant *tenant);

/* The scheduler's salt for a request with this `cache_salt`, which may be empty. It follows from
 * the key itself, so a cache folder serves the same clients however the keys are listed. */
CacheSalt tenant_salt(const Tenant *tenant, Text cache_salt);

#endif
