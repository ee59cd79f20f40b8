#include "routes.h"

#include "fingerprint.h"
#include "guard.h"

#include <event2/buffer.h>
#include <event2/http.h>
#include <string.h>

enum { GET = EVHTTP_REQ_GET | EVHTTP_REQ_HEAD, POST = EVHTTP_REQ_POST, DELETE = EVHTTP_REQ_DELETE };

enum {
    TAKES_JSON = 1 << 0,
    TAKES_NAME = 1 << 1, /* The route's path is a prefix, and the rest is Exchange.name. */
    NEEDS_NO_KEY = 1 << 2,
    WHILE_DRAINING = 1 << 3,
    NEEDS_FINGERPRINT = 1 << 4,
};

typedef struct Route {
    unsigned methods;
    const char *path;
    Handler *handler;
    unsigned traits;
} Route;

static const Route routes[] = {
    {POST, "/v1/chat/completions", serve_chat, TAKES_JSON},
    {POST, "/v1/completions", serve_completions, TAKES_JSON},
    {POST, "/v1/responses", serve_responses, TAKES_JSON},
    {POST, "/v1/messages", serve_messages, TAKES_JSON},
    {POST, "/v1/messages/count_tokens", serve_count_tokens, TAKES_JSON},
    {GET, "/v1/models", serve_models},
    {GET, "/v1/models/", serve_model, TAKES_NAME},
    {GET, "/v1/states", serve_states},
    {POST, "/v1/states", serve_upload, NEEDS_FINGERPRINT},
    {GET, "/v1/states/", serve_export, TAKES_NAME | NEEDS_FINGERPRINT},
    {DELETE, "/v1/states/", serve_delete, TAKES_NAME},
    {POST, "/tokenize", serve_tokenize, TAKES_JSON},
    {POST, "/detokenize", serve_detokenize, TAKES_JSON},
    {GET, "/tokenizer_info", serve_tokenizer_info},
    {GET, "/health", serve_health, NEEDS_NO_KEY | WHILE_DRAINING},
    {GET, "/metrics", serve_metrics, WHILE_DRAINING},
    {GET, "/", serve_page, NEEDS_NO_KEY},
    {GET, "/page/", serve_page, TAKES_NAME | NEEDS_NO_KEY},
};

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

static const Route *find_route(Exchange *x, const char *path)
{
    unsigned allowed = 0;
    for (const Route *r = routes; r < routes + COUNT_OF(routes); r++) {
        if (r->traits & TAKES_NAME ? !starts_with(path, r->path) : strcmp(path, r->path) != 0)
            continue;
        x->name = path + strlen(r->path);
        if (r->methods & evhttp_request_get_command(x->request))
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
    if (counts.objects + counts.lists > MAX_CONTAINERS || counts.values > MAX_VALUES)
        refuse(&x->problem, PROBLEM_TOO_LARGE,
               "the body has more than %d values, or %d lists and objects", MAX_VALUES,
               MAX_CONTAINERS);
    json_object *json = NULL;
    if (!has_problem(&x->problem))
        json_parse_body(x->body, &json, &x->problem.error);
    x->json = (Field){json, &x->problem.error};
    return json;
}

static void run_handler(Exchange *x, const void *user)
{
    const Route *route = user;
    struct evbuffer *input = evhttp_request_get_input_buffer(x->request);
    size_t length = evbuffer_get_length(input);
    x->body = (Text){length ? (const char *)evbuffer_pullup(input, -1) : "", length};
    json_object *json = NULL;
    if (!x->body.bytes)
        refuse_for_memory(&x->problem);
    else if (route->traits & TAKES_JSON)
        json = parse_body(x);
    if (has_problem(&x->problem))
        exchange_refuse(x, &x->problem);
    else
        route->handler(x);
    json_object_put(json);
}

void route_request(struct evhttp_request *request, void *server)
{
    Exchange *x = exchange_open(server, request);
    if (!x)
        return;
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    path = path ? path : "";
    bool is_anthropic =
        starts_with(path, "/v1/messages") ||
        (starts_with(path, "/v1/models") && exchange_header(x, "anthropic-version"));
    x->api = is_anthropic ? API_ANTHROPIC : API_OPENAI;
    guard_host(x);
    guard_origin(x);
    if (!has_problem(&x->problem) && evhttp_request_get_command(request) == EVHTTP_REQ_OPTIONS) {
        answer_preflight(x);
        return;
    }
    const Route *route = find_route(x, path);
    if (route && !(route->traits & NEEDS_NO_KEY))
        guard_key(x);
    if (route && x->server->is_draining && !(route->traits & WHILE_DRAINING))
        refuse(&x->problem, PROBLEM_BUSY, "the server is shutting down");
    if (!route || has_problem(&x->problem))
        exchange_refuse(x, &x->problem);
    else if (route->traits & NEEDS_FINGERPRINT)
        await_fingerprint(x, run_handler, route);
    else
        run_handler(x, route);
}
