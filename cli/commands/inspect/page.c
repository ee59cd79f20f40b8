/* The page: a template, in which {{NAME}} is an embedded file and {{data}} the run's numbers. */
#include "inspect.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { DATA_VERSION = 1 };

static const struct {
    const char *name;
    const unsigned char *bytes;
    size_t size;
} files[] = {
#include "embedded.inc"
};

/* Every text from a user or a model is written like this too, so none can be read as markup. */
static void put_base64(FILE *out, const void *data, size_t size)
{
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    const unsigned char *bytes = data;
    putc('"', out);
    for (size_t at = 0; at < size; at += 3) {
        size_t n = smaller(3, size - at);
        uint32_t group = 0;
        for (size_t i = 0; i < n; i++)
            group |= (uint32_t)bytes[at + i] << (16 - 8 * i);
        for (size_t i = 0; i < 4; i++)
            putc_unlocked(i <= n ? digits[group >> (18 - 6 * i) & 63] : '=', out);
    }
    putc('"', out);
}

static void put_text(FILE *out, const char *key, const char *text)
{
    fprintf(out, "\"%s\": ", key);
    put_base64(out, text, text ? strlen(text) : 0);
    fputs(", ", out);
}

static void put_layer(FILE *out, const Grid *grid)
{
    if (grid->layer == GANDER_NO_LAYER)
        fputs("\"layer\": null, ", out);
    else
        fprintf(out, "\"layer\": %zu, ", grid->layer);
}

static size_t count_experts(const gander_model *model)
{
    const gander_point *router = NULL;
    for (size_t layer = 0; layer < gander_model_describe(model)->layers && !router; layer++)
        router = find_point(model, layer, "mlp.hook_router_logits");
    return router ? router->token.shape[0] : 0;
}

static void put_model(FILE *out, const char *key, const char *name, const gander_model *model)
{
    const gander_model_info *info = gander_model_describe(model);
    fprintf(out, "\"%s\": {", key);
    put_text(out, "name", name);
    put_text(out, "architecture", info->architecture);
    put_text(out, "type", info->type);
    put_text(out, "device", info->device);
    put_text(out, "isa", info->isa);
    fprintf(out,
            "\"exact\": %s, \"layers\": %zu, \"experts\": %zu, \"parameters\": %" PRIu64 "},\n",
            info->precision == GANDER_PRECISION_EXACT ? "true" : "false", info->layers,
            count_experts(model), info->parameters);
}

static void put_scope(FILE *out, const Inspection *inspection)
{
    const Scope *scope = &inspection->scope;
    fprintf(out,
            "\"start\": %zu, \"length\": %zu, \"first\": %zu, \"count\": %zu, \"mapStride\": %zu, "
            "\"heads\": [",
            inspection->start, inspection->sequence.prompt.n_tokens, scope->first, scope->n_tokens,
            scope->map_stride);
    for (size_t i = 0; i < scope->heads.count; i++)
        fprintf(out, "%s%zu", i ? ", " : "", scope->heads.items[i]);
    fputs("],\n", out);
}

static void put_place(FILE *out, const char *key, const Place *place)
{
    if (!place->grid)
        return;
    fprintf(out, "\"%s\": {\"grid\": \"%s\", ", key, place->grid->name);
    put_layer(out, place->grid);
    put_text(out, "name", place->name);
    /* As a string, since JSON has no infinity. */
    fprintf(out, "\"position\": %zu, \"token\": %d, \"error\": \"%.9g\"},\n", place->position,
            place->token, place->error);
}

static void put_comparison(FILE *out, const Inspection *inspection)
{
    const Comparison *c = &inspection->comparison;
    const TextList *words = &inspection->arguments->references;
    put_model(out, "reference", c->name, c->reference.model);
    put_place(out, "departure", &c->departure);
    put_place(out, "difference", &c->difference);
    fprintf(out, "\"tolerance\": %.9g, \"span\": %zu, \"against\": [", c->tolerance, c->span);
    for (size_t i = 0; i < words->count; i++) {
        fputs(i ? ", " : "", out);
        put_base64(out, words->items[i], strlen(words->items[i]));
    }
    fputs("],\n", out);
}

static void put_grids(FILE *out, const Grids *grids)
{
    static const char *const types[] = {
        [CELL_F32] = "f32", [CELL_BF16] = "bf16", [CELL_I32] = "i32", [CELL_TOKEN] = "i32"};
    fputs("\"grids\": [", out);
    for (size_t i = 0; i < grids->count; i++) {
        const Grid *grid = &grids->items[i];
        fprintf(out, "%s\n{\"name\": \"%s\", ", i ? "," : "", grid->name);
        put_layer(out, grid);
        fprintf(out, "\"type\": \"%s\", \"shape\": [%zu, %zu], \"data\": ", types[grid->cell],
                grid->rows, grid->columns);
        put_base64(out, grid->data, grid_bytes(grid));
        putc('}', out);
    }
    fputs("],\n", out);
}

static void mark_named_tokens(const Inspection *inspection, bool *named)
{
    for (size_t i = 0; i < inspection->grids.count; i++) {
        const Grid *grid = &inspection->grids.items[i];
        for (size_t j = 0; grid->cell == CELL_TOKEN && j < grid->rows * grid->columns; j++)
            named[((const int32_t *)grid->data)[j]] = true;
    }
    const Comparison *c = &inspection->comparison;
    named[c->departure.token] = named[c->difference.token] = true;
}

/* The bytes of each token that the page names. */
static bool put_vocabulary(FILE *out, const Inspection *inspection)
{
    const gander_model *model = inspection->sequence.model;
    const gander_tokenizer *tokenizer = gander_model_tokenizer(model, NULL);
    size_t size = gander_model_describe(model)->vocabulary;
    bool *named = calloc(size, sizeof *named);
    if (!named)
        return false;
    mark_named_tokens(inspection, named);
    fputs("\"vocabulary\": {", out);
    for (size_t token = 0, written = 0; tokenizer && token < size; token++) {
        if (!named[token])
            continue;
        size_t length;
        const char *bytes = gander_token_bytes(tokenizer, (int32_t)token, &length);
        fprintf(out, "%s\"%zu\": ", written++ ? ", " : "", token);
        put_base64(out, bytes, length);
    }
    putc('}', out);
    free(named);
    return true;
}

static bool put_data(FILE *out, const Inspection *inspection)
{
    fprintf(out, "{\"version\": %d,\n", DATA_VERSION);
    put_model(out, "model", inspection->arguments->model, inspection->sequence.model);
    put_scope(out, inspection);
    if (inspection->comparison.reference.model)
        put_comparison(out, inspection);
    put_grids(out, &inspection->grids);
    return put_vocabulary(out, inspection) && putc('}', out) != EOF;
}

static const char *embedded_text(const char *name, size_t length)
{
    for (size_t i = 0; i < sizeof files / sizeof *files; i++)
        if (strncmp(files[i].name, name, length) == 0 && !files[i].name[length])
            return (const char *)files[i].bytes;
    return NULL;
}

static bool put_page(FILE *out, const Inspection *inspection)
{
    const char *rest = embedded_text("page.html", strlen("page.html"));
    for (const char *mark; rest && (mark = strstr(rest, "{{"));) {
        fwrite(rest, 1, (size_t)(mark - rest), out);
        const char *name = mark + strlen("{{");
        size_t length = strcspn(name, "}");
        const char *file = embedded_text(name, length);
        if (file ? fputs(file, out) == EOF : !put_data(out, inspection))
            return false;
        rest = name + length + strlen("}}");
    }
    return rest && fputs(rest, out) != EOF && !ferror(out);
}

int page_save(const Inspection *inspection)
{
    char *page = NULL;
    size_t size;
    FILE *out = open_memstream(&page, &size);
    if (!out)
        return out_of_memory();
    bool whole = put_page(out, inspection);
    int status = fclose(out) == 0 && whole && page ? 0 : out_of_memory();
    gander_error err;
    if (!status && gander_file_save(inspection->arguments->output, page, size, &err))
        status = report(&err);
    free(page);
    return status;
}
