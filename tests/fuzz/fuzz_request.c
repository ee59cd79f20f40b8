/* The input is "METHOD PATH" and any headers, each on a line, then a NUL and the body. It goes to a
 * server in this process, on loopback. */
#include "fuzz.h"

#include "server.h"

#include <errno.h>
#include <json-c/json.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

/* A client leaves a long reply, which the server must survive too. */
enum { PATIENCE_MS = 100, LONGEST_RESPONSE = 64 << 10, DEEPEST_RESPONSE = 128, FOR_EVER = -1 };

static gander_model *model;
static gander_template *template;
static Server *server;
static pthread_t thread;

static void *run(void *unused)
{
    server_run(server);
    return unused;
}

static void stop_server(void)
{
    raise(SIGTERM);
    pthread_join(thread, NULL);
    server_free(server);
    gander_template_free(template);
    gander_model_free(model);
}

static gander_status lend_model(const void *user, const char *location, bool describe_only,
                                OpenedModel *out, gander_error *err)
{
    (void)user, (void)location, (void)describe_only, (void)err;
    *out = (OpenedModel){model, template, .is_borrowed = true};
    return GANDER_OK;
}

static void start_server(void)
{
    static const ModelSource source = {.name = "tiny"};
    model = tiny_model_with_tower(128);
    gander_template_options chat = {sizeof chat, gander_model_tokenizer(model, NULL)};
    REQUIRE(succeeds(gander_template_create(&chat, &template, &why)));
    ServerOptions options = {
        .host = "127.0.0.1",
        .max_body = 1 << 20,
        .timeout = 60,
        .logs_only_failures = true,
        .models = &source,
        .n_models = 1,
        .open_model = lend_model,
        .most_loaded = 1,
        .sampling = {sizeof options.sampling},
        .max_tokens = 4,
        .state_memory = 1 << 16,
        .scheduler = {sizeof options.scheduler, .max_running = 2, .max_waiting = 4,
                      .memory = 1 << 20},
    };
    REQUIRE(succeeds(server_create(&options, &server, &why)));
    REQUIRE(pthread_create(&thread, NULL, run, NULL) == 0);
    atexit(stop_server);
}

static void send_request(int fd, Text input)
{
    Text head = take_part(&input);
    const char *line_end = memchr(head.bytes, '\n', head.length);
    int first_line = (int)(line_end ? (size_t)(line_end - head.bytes) : head.length);
    dprintf(fd, "%.*s HTTP/1.1\nConnection: close\nContent-Length: %zu%.*s\n\n", first_line,
            head.bytes, input.length, (int)head.length - first_line, head.bytes + first_line);
    send(fd, input.bytes, input.length, MSG_NOSIGNAL);
}

/* Empty if the client left before the server closed the connection. */
static Text receive(int fd, int patience)
{
    static char bytes[LONGEST_RESPONSE];
    for (size_t length = 0; length < sizeof bytes;) {
        int ready = poll(&(struct pollfd){fd, POLLIN}, 1, patience);
        if (ready < 0 && errno == EINTR)
            continue;
        ssize_t count = ready > 0 ? read(fd, bytes + length, sizeof bytes - length) : -1;
        if (count <= 0)
            return (Text){bytes, count ? 0 : length};
        length += count;
    }
    return text_of("");
}

static Text exchange(Text input, int patience)
{
    struct sockaddr_in address = {AF_INET, htons(server_port(server)), {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    /* Closing resets the connection, or those that linger would use up the ports. */
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){true, 0}, sizeof(struct linger));
    while (connect(fd, (struct sockaddr *)&address, sizeof address) && errno != EISCONN)
        REQUIRE(errno == EINTR || errno == EALREADY);
    send_request(fd, input);
    Text response = receive(fd, patience);
    close(fd);
    return response;
}

static bool is_json(Text text)
{
    json_tokener *tokener = json_tokener_new_ex(DEEPEST_RESPONSE);
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
    json_object *value = json_tokener_parse_ex(tokener, text.bytes, (int)text.length);
    json_tokener_free(tokener);
    return json_object_put(value) && is_utf8(text);
}

static const char *find(Text text, const char *wanted)
{
    return memmem(text.bytes, text.length, wanted, strlen(wanted));
}

static void check(Text response)
{
    REQUIRE(!text_starts_with(response, text_of("HTTP/1.1 500")));
    const char *blank_line = find(response, "\r\n\r\n");
    if (!blank_line)
        return;
    Text head = text_slice(response, 0, blank_line - response.bytes);
    Text body = text_from(response, head.length + 4);
    if (body.length && find(head, "\nContent-Type: application/json"))
        REQUIRE(is_json(body));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!server)
        start_server();
    Text response = exchange((Text){(const char *)data, size}, PATIENCE_MS);
    if (response.length)
        check(response);
    else
        REQUIRE(find(exchange(text_of("GET /health"), FOR_EVER), "HTTP/1.1 200"));
    return 0;
}
