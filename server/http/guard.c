#include "guard.h"

#include "base/program.h"

#include <event2/http.h>
#include <stdio.h>
#include <string.h>

static bool is_listed(Names names, const char *name)
{
    for (size_t i = 0; i < names.count; i++)
        if (strcmp(names.items[i], "*") == 0 || caseless_equals(names.items[i], name))
            return true;
    return false;
}

/* Takes the name out of NAME, NAME:PORT or [NAME]:PORT. */
static bool read_host(const char *header, char *name, size_t size)
{
    bool bracketed = *header == '[';
    const char *start = header + bracketed;
    size_t length = strcspn(start, bracketed ? "]" : ":");
    const char *rest = start + length;
    if (length >= size || (bracketed && *rest++ != ']'))
        return false;
    snprintf(name, size, "%.*s", (int)length, start);
    return !*rest || (*rest == ':' && !rest[1 + strspn(rest + 1, "0123456789")]);
}

/* Nobody can point an address elsewhere, and behind NAT a server does not know its own. */
static bool is_own_address(const Server *server, const char *name)
{
    AddressKind kind = address_kind(name);
    return kind == ADDRESS_LOOPBACK || (kind == ADDRESS_OTHER && !server->is_local);
}

void guard_host(Exchange *x)
{
    const ServerOptions *o = &x->server->options;
    const char *header = exchange_header(x, "Host");
    char name[256];
    if (!header) /* No browser leaves it out. */
        return;
    if (!read_host(header, name, sizeof name) ||
        !(caseless_equals(name, "localhost") || caseless_equals(name, o->host) ||
          is_own_address(x->server, name) || is_listed(o->hosts, name) ||
          is_listed(o->hosts, header)))
        refuse(&x->problem, PROBLEM_FOREIGN,
               "the host \"%.200s\" is not this server's; allow it with --allow-host", header);
}

static bool is_own_origin(const char *origin, const char *host)
{
    static const char *const schemes[] = {"http://", "https://"}; /* A proxy may add TLS. */
    for (size_t i = 0; host && i < COUNT_OF(schemes); i++)
        if (strncmp(origin, schemes[i], strlen(schemes[i])) == 0)
            return caseless_equals(origin + strlen(schemes[i]), host);
    return false;
}

void guard_origin(Exchange *x)
{
    const char *origin = exchange_header(x, "Origin");
    if (!origin || is_own_origin(origin, exchange_header(x, "Host")))
        return;
    if (is_listed(x->server->options.origins, origin)) {
        exchange_set_header(x, "Access-Control-Allow-Origin", origin);
        exchange_set_header(x, "Vary", "Origin");
    } else {
        refuse(&x->problem, PROBLEM_FOREIGN,
               "the origin \"%.200s\" is not this server's; allow it with --allow-origin", origin);
    }
}

/* Its time does not tell how much of the key is right. */
static bool is_key(const char *given, const char *key)
{
    if (!given)
        return false;
    size_t length = strlen(given), key_length = strlen(key);
    volatile size_t difference = length ^ key_length;
    for (size_t i = 0; i < length; i++)
        difference |= (unsigned char)(given[i] ^ key[i % key_length]);
    return !difference;
}

static const char *bearer_token(const char *header)
{
    static const char scheme[] = "Bearer ";
    if (!header || !caseless_starts_with(header, scheme))
        return NULL;
    return header + strlen(scheme) + strspn(header + strlen(scheme), " ");
}

static Tenant *find_tenant(const Server *server, const char *given)
{
    Tenant *found = NULL;
    for (Tenant *t = server->tenants; t < server->tenants + server->n_tenants; t++)
        if (!t->key || is_key(given, t->key))
            found = t;
    return found;
}

void guard_key(Exchange *x)
{
    const Server *server = x->server;
    const char *bearer = bearer_token(exchange_header(x, "Authorization"));
    const char *plain = exchange_header(x, "x-api-key");
    x->tenant = find_tenant(server, bearer);
    if (!x->tenant)
        x->tenant = find_tenant(server, plain);
    if (!x->tenant)
        refuse(&x->problem, PROBLEM_KEY, "%s",
               bearer || plain ? "the API key is wrong"
                               : "an API key is needed, as \"Authorization: Bearer KEY\" or "
                                 "\"x-api-key: KEY\"");
}

void answer_preflight(Exchange *x)
{
    const char *headers = exchange_header(x, "Access-Control-Request-Headers");
    if (headers)
        exchange_set_header(x, "Access-Control-Allow-Headers", headers);
    exchange_set_header(x, "Access-Control-Allow-Methods", "GET, POST, DELETE");
    exchange_set_header(x, "Access-Control-Max-Age", "600");
    exchange_send(x, HTTP_NOCONTENT, NULL, &(TextBuffer){0});
}
