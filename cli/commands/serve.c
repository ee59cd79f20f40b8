#include "cli.h"
#include "server.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* API keys come from --api-key and --api-key-file, or else from GANDER_API_KEY. */

enum { MOST_KEYS = 1024 };

static int add_key(TextList *keys, const char *key)
{
    for (size_t i = 0; i < keys->count; i++)
        if (strcmp(keys->items[i], key) == 0)
            return 0;
    if (keys->count == MOST_KEYS)
        return failure("there are more than %d API keys; give fewer", MOST_KEYS);
    keys->items[keys->count++] = key;
    return 0;
}

/* An empty key is refused, as it usually comes from a shell variable that was never set. */
static int add_given(const Arguments *a, TextList *keys, const char *key, const char *source)
{
    return *key ? add_key(keys, key)
                : usage_error(a->command, "%s is empty; give a key, or leave it out", source);
}

/* A file has a key on each line. A word that starts with # begins a comment, so a line can say
 * whose key it holds. */
static int add_file(const Arguments *a, TextList *keys)
{
    static const char blanks[] = " \t";
    const char *name = input_name(a->api_key_file);
    Prompt file;
    CHECK(prompt_read(&(Arguments){a->arena, a->command, .file = a->api_key_file}, &file));
    Text rest = {file.text, file.length};
    CHECK_CALL(utf8_check, rest, name);
    bool has_any = false;
    while (rest.length) {
        char *line = file.text + (file.length - rest.length);
        line[text_take_line(&rest).length] = '\0';
        const char *key = strtok(line, blanks), *more = strtok(NULL, blanks);
        if (!key || *key == '#')
            continue;
        if (more && *more != '#')
            return failure("%s has a line of several words; put one key on each line, and a # "
                           "before a comment",
                           name);
        CHECK(add_key(keys, key));
        has_any = true;
    }
    return has_any ? 0 : failure("%s has no key; put one on each line", name);
}

static int keys_read(const Arguments *a, Names *out)
{
    TextList keys = {arena_alloc(a->arena, MOST_KEYS, sizeof *keys.items)};
    if (!keys.items)
        return out_of_memory();
    for (size_t i = 0; i < a->api_keys.count; i++)
        CHECK(add_given(a, &keys, a->api_keys.items[i], "--api-key"));
    if (a->api_key_file)
        CHECK(add_file(a, &keys));
    const char *inherited = getenv("GANDER_API_KEY");
    if (!keys.count && inherited)
        CHECK(add_given(a, &keys, inherited, "GANDER_API_KEY"));
    *out = (Names){keys.items, keys.count};
    return 0;
}

/* ---- The models ---- */

typedef struct Sources {
    ModelSource *items;
    size_t count, capacity;
} Sources;

static int add_source(const Arguments *a, Sources *sources, const char *location, Text name)
{
    const char **aliases = (const char **)arena_alloc(a->arena, a->aliases.count, sizeof *aliases);
    ModelSource source = {arena_string(a->arena, location, strlen(location)),
                          arena_string(a->arena, name.bytes, name.length),
                          {aliases}};
    if (!aliases || !source.location || !source.name ||
        !RESERVE(sources->items, sources->capacity, sources->count + 1))
        return out_of_memory();
    sources->items[sources->count++] = source;
    return 0;
}

/* A model's name for clients is its hub name, or else only the last part of its path, since the
 * rest is private. */
static Text name_of(const char *given)
{
    bool is_path = path_exists(given) || *given == '/' || *given == '.';
    size_t end = strlen(given), start = 0;
    while (end > 1 && given[end - 1] == '/')
        end--;
    for (size_t i = 0; is_path && i + 1 < end; i++)
        start = given[i] == '/' ? i + 1 : start;
    return (Text){given + start, end - start};
}

/* The models of a folder that has several are named by their paths within it. */
static int add_operand(const Arguments *a, Sources *sources, const char *given)
{
    if (!path_is_folder(given))
        return add_source(a, sources, given, name_of(given));
    char *paths;
    CHECK_CALL(gander_find_models, given, &paths);
    int status = 0;
    if (!*paths || !paths[strlen(paths) + 1])
        status = add_source(a, sources, *paths ? paths : given, name_of(given));
    else
        for (const char *path = paths; *path && !status; path += strlen(path) + 1) {
            const char *within = path + strlen(given);
            status = add_source(a, sources, path, text_of(within + strspn(within, "/")));
        }
    gander_free(paths);
    return status;
}

static int add_alias(const Arguments *a, Sources *sources, const char *given)
{
    size_t length = strcspn(given, "=");
    const char *model = given[length] ? given + length + 1 : NULL;
    ModelSource *found = !model && sources->count == 1 ? sources->items : NULL;
    for (ModelSource *s = sources->items; model && s < sources->items + sources->count; s++)
        if (strcmp(s->location, model) == 0 || (!found && strcmp(s->name, model) == 0))
            found = s;
    if (!found || !length)
        return usage_error(a->command,
                           "--alias takes NAME=MODEL, with one of the models to serve, not \"%s\"",
                           given);
    const char *name = arena_string(a->arena, given, length);
    ((const char **)found->aliases.items)[found->aliases.count++] = name;
    return name ? 0 : out_of_memory();
}

static const char *shared_name(const ModelSource *one, const ModelSource *other)
{
    Names own = source_names(one), others = source_names(other);
    for (size_t i = 0; i < own.count; i++)
        for (size_t j = 0; j < others.count; j++)
            if (strcmp(own.items[i], others.items[j]) == 0)
                return own.items[i];
    return NULL;
}

static int read_sources(const Arguments *a, Sources *sources)
{
    for (size_t i = 0; i < a->models.count; i++)
        CHECK(add_operand(a, sources, a->models.items[i]));
    for (size_t i = 0; i < a->aliases.count; i++)
        CHECK(add_alias(a, sources, a->aliases.items[i]));
    for (const ModelSource *s = sources->items; s < sources->items + sources->count; s++)
        for (const ModelSource *earlier = sources->items; earlier < s; earlier++)
            if (shared_name(earlier, s))
                return usage_error(
                    a->command,
                    "%s and %s are both named %s; give one another name with --alias "
                    "NAME=MODEL",
                    earlier->location, s->location, shared_name(earlier, s));
    return 0;
}

/* ---- The server ---- */

enum { DEFAULT_STATE_MEMORY = 1 << 30, DEFAULT_IDLE_SECONDS = 600 };

typedef struct Service {
    const Arguments *arguments;
    ServerOptions options;
    gander_model_options model_options;
    Sources sources;
    Server *server;
} Service;

/* A number of bytes, or of KiB, MiB, GiB or TiB: 512M, 1.5G, 2GiB. Leaves *out without `text`. */
static int read_size(const char *option, const char *text, uint64_t *out)
{
    static const char units[] = "KMGT";
    const char *rest;
    double size;
    if (!text)
        return 0;
    bool is_number = parse_number(text, &rest, &size);
    const char *unit = *rest ? strchr(units, toupper((unsigned char)*rest)) : NULL;
    if (unit) {
        size = ldexp(size, 10 * (int)(unit - units + 1));
        rest += rest[1] == 'i' ? 2 : 1;
    }
    if (!is_number || (*rest && !caseless_equals(rest, "B")) || size < 1 || size > 0x1p60)
        return usage_error("serve", "--%s takes a size such as 512M or 2G, not \"%s\"", option,
                           text);
    *out = (uint64_t)size;
    return 0;
}

static int read_access(const Arguments *a, ServerOptions *o)
{
    for (size_t i = 0; i < a->origins.count; i++) {
        const char *origin = a->origins.items[i], *host = strstr(origin, "://");
        if (strcmp(origin, "*") != 0 && (!host || strchr(host + 3, '/')))
            return usage_error(a->command,
                               "--allow-origin takes * or an origin such as "
                               "http://localhost:3000, with no path, not \"%s\"",
                               origin);
    }
    o->origins = (Names){a->origins.items, a->origins.count};
    o->hosts = (Names){a->hosts.items, a->hosts.count};
    return 0;
}

static int read_options(const Arguments *a, ServerOptions *o)
{
    *o = (ServerOptions){
        .host = a->host ? a->host : "127.0.0.1",
        .port = (uint16_t)size_or(a->port, 8080),
        .timeout = (unsigned)size_or(a->timeout, 60),
        .max_tokens = size_or(a->n_tokens, 32768),
        .logs_only_failures = a->quiet,
        .most_loaded = size_or(a->max_models, SIZE_MAX),
        .sampling = given_sampling(a),
        .system = a->system,
        .shifts_context = a->context_shift,
        .state_memory = DEFAULT_STATE_MEMORY,
        .scheduler = {.size = sizeof o->scheduler,
                      .max_running = size_or(a->parallel, 32),
                      .max_waiting = size_or(a->queue, 256),
                      .no_cache = a->no_cache,
                      .cache_folder = a->cache_dir,
                      .match_text = a->match_text},
    };
    if (a->no_cache && a->cache_dir)
        return usage_error(a->command, "--no-cache and --cache-dir exclude each other");
    if (think_option(a, &o->thinking) || read_access(a, o) ||
        read_size("memory", a->memory, &o->scheduler.memory) ||
        read_size("cache-dir-size", a->cache_dir_size, &o->scheduler.folder_bytes) ||
        read_size("state-memory", a->state_memory, &o->state_memory) ||
        read_size("max-body", a->max_body, &o->max_body))
        return EXIT_USAGE;
    return 0;
}

/* A model that cannot chat still completes. But a template that was asked for must load. */
static gander_status open_model(const void *user, const char *location, bool describe_only,
                                OpenedModel *out, gander_error *err)
{
    const Service *s = user;
    gander_model_options options = s->model_options;
    options.describe_only = describe_only;
    gander_status status = gander_model_load(location, &options, &out->model, err);
    erase_progress();
    TRY(status);
    if (!describe_only)
        print_load_notes(out->model);
    gander_error no_chat;
    bool has_tokenizer = gander_model_tokenizer(out->model, &no_chat) != NULL;
    if (has_tokenizer &&
        !template_for_model(s->arguments, out->model, &out->chat_template, &no_chat))
        return GANDER_OK;
    if (s->arguments->chat_template) {
        *err = no_chat;
        return no_chat.status;
    }
    if (!describe_only)
        warning("serving no chat: %s", no_chat.message);
    out->why_no_chat = gander_model_describe(out->model)->has_encoder
                           ? "an encoder-decoder cannot chat; use /v1/completions"
                       : has_tokenizer
                           ? "this model has no chat template; use /v1/completions, or start "
                             "the server with --chat-template FILE"
                           : "this model has no tokenizer; send token ids to "
                             "/v1/completions, or start the server with --tokenizer FILE";
    return GANDER_OK;
}

static int open_service(const Arguments *a, Service *s)
{
    ServerOptions *o = &s->options;
    CHECK(read_options(a, o));
    CHECK(keys_read(a, &o->api_keys));
    CHECK(model_options(a, &s->model_options));
    CHECK(read_sources(a, &s->sources));
    o->models = s->sources.items;
    o->n_models = s->sources.count;
    o->open_model = open_model;
    o->user = s;
    o->idle_seconds =
        (unsigned)size_or(a->unload_after, o->n_models > 1 ? DEFAULT_IDLE_SECONDS : 0);
    CHECK_CALL(server_create, o, &s->server);
    return interrupted() ? failure("interrupted") : 0;
}

static void announce(const Service *s)
{
    const char *host = s->options.host;
    if (!server_is_local(s->server) && !s->options.api_keys.count)
        warning("whoever can reach %s can use this server; consider --api-key", host);
    erase_progress();
    fprintf(stderr,
            strchr(host, ':') ? "listening on http://[%s]:%u\n" : "listening on http://%s:%u\n",
            host, server_port(s->server));
}

static int serve(const Arguments *a)
{
    Service s = {a};
    return_large_blocks(); /* Or the gaps between freed KV pages would pass --memory. */
    int status = open_service(a, &s);
    if (!status) {
        announce(&s);
        server_run(s.server);
    }
    server_free(s.server);
    free(s.sources.items);
    return status;
}

const Command serve_command = {
    "serve",
    "MODEL... [OPTIONS]",
    "Serve OpenAI's and Anthropic's APIs, and a chat page",
    "Several models, or a folder of them, are loaded as requests name them. One model\n"
    "answers to any name. SIGTERM or Ctrl-C lets the running replies finish, and a\n"
    "second one stops at once. A SIZE is bytes, or a number with K, M, G or T.",
    "  gander serve HuggingFaceTB/SmolLM2-135M-Instruct\n"
    "  gander serve ~/models --alias coder=Qwen3.5-9B-Q4_K_M.gguf\n"
    "  gander serve model.gguf --memory 4G --cache-dir ~/.cache/gander\n"
    "  GANDER_API_KEY=secret gander serve model.gguf --host 0.0.0.0 --allow-host goose.example",
    FOR_SERVE | TAKES_MODEL_OPTIONS | TAKES_TOKENIZER,
    serve,
};
