#include "routes.h"

#include "guard.h"

#include <event2/http.h>
#include <string.h>

enum { GET = EVHTTP_REQ_GET | EVHTTP_REQ_HEAD, POST = EVHTTP_REQ_POST, DELETE = EVHTTP_REQ_DELETE };

enum {
    TAKES_JSON = 1 << 0,
    TAKES_NAME = 1 << 1, /* The route's path is a prefix, and the rest is Exchange.name. */
    NEEDS_NO_KEY = 1 << 2,
    WHILE_DRAINING = 1 << 3,
    USES_MODEL = 1 << 4, /* The one that "model" names, in the JSON or else in the query. */
    IS_INSTANT = 1 << 5, /* It runs on the event loop. */
};

typedef struct Route {
    unsigned methods;
    const char *path;
    Handler *handler;
    unsigned traits;
} Route;

static const Route routes[] = {
    {POST, "/v1/chat/completions", serve_chat, TAKES_JSON | USES_MODEL},
    {POST, "/v1/completions", serve_completions, TAKES_JSON | USES_MODEL},
    {POST, "/v1/embeddings", serve_embeddings, TAKES_JSON | USES_MODEL},
    {POST, "/v1/responses", serve_responses, TAKES_JSON | USES_MODEL},
    {POST, "/v1/responses/input_tokens", serve_input_tokens, TAKES_JSON | USES_MODEL},
    {GET, "/v1/responses/", serve_stored_response, TAKES_NAME},
    {DELETE, "/v1/responses/", serve_delete_response, TAKES_NAME},
    {POST, "/v1/messages", serve_messages, TAKES_JSON | USES_MODEL},
    {POST, "/v1/messages/count_tokens", serve_count_tokens, TAKES_JSON | USES_MODEL},
    {GET, "/v1/models", serve_models, IS_INSTANT},
    {GET, "/v1/models/", serve_model, TAKES_NAME | IS_INSTANT},
    {GET, "/v1/states", serve_states},
    {POST, "/v1/states", serve_upload, USES_MODEL},
    {GET, "/v1/states/", serve_export, TAKES_NAME},
    {DELETE, "/v1/states/", serve_delete, TAKES_NAME},
    {POST, "/tokenize", serve_tokenize, TAKES_JSON | USES_MODEL},
    {POST, "/detokenize", serve_detokenize, TAKES_JSON | USES_MODEL},
    {GET, "/tokenizer_info", serve_tokenizer_info, USES_MODEL},
    {GET, "/health", serve_health, NEEDS_NO_KEY | WHILE_DRAINING | IS_INSTANT},
    {GET, "/metrics", serve_metrics, WHILE_DRAINING | IS_INSTANT},
    {GET, "/", serve_page, NEEDS_NO_KEY | IS_INSTANT},
    {GET, "/page/", serve_page, TAKES_NAME | NEEDS_NO_KEY | IS_INSTANT},
};

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

/* Clients that are given a base URL without "/v1" leave it out, and others add it to every route.
 */
static const char *without_version(const char *path)
{
    return starts_with(path, "/v1/") && path[strlen("/v1/")] ? path + strlen("/v1") : path;
}

static const Route *find_route(Exchange *x, unsigned method)
{
    const char *path = x->path, *given = without_version(path);
    unsigned allowed = 0;
    for (const Route *r = routes; r < routes + COUNT_OF(routes); r++) {
        const char *own = without_version(r->path);
        if (r->traits & TAKES_NAME ? !starts_with(given, own) : strcmp(given, own) != 0)
            continue;
        x->name = given + strlen(own);
        x->logged_path = r->path;
        if (r->methods & method)
            return r;
        allowed |= r->methods;
    }
    if (!allowed) {
        refuse(&x->problem, PROBLEM_NOT_FOUND, "there is no route %.200s", path);
        return NULL;
    }
    const char *methods = allowed == POST    ? "POST"
                          : allowed & POST   ? "GET, POST"
                          : allowed & DELETE ? "GET, DELETE"
                                             : "GET";
    exchange_set_header(x, "Allow", methods);
    refuse(&x->problem, PROBLEM_METHOD, "%.200s takes only %s", path, methods);
    return NULL;
}

static json_object *parse_body(Exchange *x)
{
    enum { MAX_CONTAINERS = 1 << 18, MAX_VALUES = 1 << 22 };
    JsonCounts counts = json_count_values(x->body);
    size_t containers = counts.objects + counts.lists;
    if (containers > MAX_CONTAINERS || counts.values > MAX_VALUES)
        refuse(&x->problem, PROBLEM_TOO_LARGE,
               "the body has more than %d values, or %d lists and objects", MAX_VALUES,
               MAX_CONTAINERS);
    uint64_t bytes = parsed_bytes(x->body, counts);
    json_object *json = NULL;
    if (!has_problem(&x->problem) && exchange_charge(x, CHARGE_INPUT, bytes, &x->problem))
        json_parse_body(x->body, &json, &x->problem.error);
    exchange_drop_body(x);
    return json;
}

static void use_named_model(Exchange *x)
{
    Arena arena = {0};
    Text name = field_text(x->json, "model");
    const char *queried = name.bytes ? NULL : query_value(x, &arena, "model");
    if (!has_problem(&x->problem))
        exchange_use_model(
            x, models_find(&x->server->models, queried ? text_of(queried) : name, &x->problem));
    arena_free(&arena);
}

static void run_route(Exchange *x)
{
    const Route *route = x->route;
    json_object *json = NULL;
    if (route->methods != POST)
        exchange_drop_body(x);
    else if (exchange_read_body(x) && route->traits & TAKES_JSON)
        json = parse_body(x);
    x->json = (Field){json, &x->problem.error};
    if (route->traits & USES_MODEL)
        use_named_model(x);
    if (has_problem(&x->problem))
        exchange_refuse(x, &x->problem);
    else
        route->handler(x);
    json_object_put(json);
}

static void refuse_route(Exchange *x)
{
    exchange_refuse(x, &x->problem);
}

void route_request(struct evhttp_request *request, void *server)
{
    Exchange *x = exchange_open(server, request);
    if (!x)
        return;
    const char *path = without_version(x->path);
    bool is_anthropic = starts_with(path, "/messages") ||
                        (starts_with(path, "/models") && exchange_header(x, "anthropic-version"));
    x->api = is_anthropic ? API_ANTHROPIC : API_OPENAI;
    guard_host(x);
    guard_origin(x);
    unsigned method = evhttp_request_get_command(request);
    if (!has_problem(&x->problem) && method == EVHTTP_REQ_OPTIONS) {
        exchange_run(x, answer_preflight, false);
        return;
    }
    const Route *route = x->route = find_route(x, method);
    if (route && !(route->traits & NEEDS_NO_KEY))
        guard_key(x);
    if (route && atomic_load(&x->server->is_draining) && !(route->traits & WHILE_DRAINING))
        refuse(&x->problem, PROBLEM_BUSY, "the server is shutting down");
    if (!route || has_problem(&x->problem))
        exchange_run(x, refuse_route, false);
    else
        exchange_run(x, run_route, !(route->traits & IS_INSTANT));
}

/* ---- Requests from the program itself ---- */

static const Route *find_json_route(const char *path)
{
    for (const Route *r = routes; r < routes + COUNT_OF(routes); r++)
        if (r->traits & TAKES_JSON && strcmp(without_version(path), without_version(r->path)) == 0)
            return r;
    return NULL;
}

bool server_takes_post(const char *path)
{
    return find_json_route(path);
}

ServerCall *server_post(Server *server, const char *path, Text body, Answered *answered, void *user)
{
    const Route *route = find_json_route(path);
    Exchange *x = route ? exchange_open_direct(server, body, answered, user) : NULL;
    if (!x)
        return NULL;
    x->route = route;
    x->path = x->logged_path = route->path;
    x->name = "";
    x->api = starts_with(route->path, "/v1/messages") ? API_ANTHROPIC : API_OPENAI;
    x->tenant = server->tenants;
    exchange_run(x, run_route, true);
    return x;
}
