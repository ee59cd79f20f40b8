/* The page: a template, in which {{NAME}} is an embedded file and {{data}} the run's numbers. */
#include "embedded.h"
#include "inspect.h"

#include "base/base64.h"

#include <inttypes.h>
#include <string.h>

enum { DATA_VERSION = 1 };

/* Writes a JSON string in base64. Text from a user or a model is written this way too, so that none
 * can be read as markup. */
static void put_base64(TextBuffer *out, const void *data, size_t size)
{
    append_string(out, "\"");
    base64_write(out, data, size);
    append_string(out, "\"");
}

static void put_text(TextBuffer *out, const char *key, const char *text)
{
    text_buffer_printf(out, "\"%s\": ", key);
    put_base64(out, text, text ? strlen(text) : 0);
    append_string(out, ", ");
}

static void put_layer(TextBuffer *out, const Grid *grid)
{
    if (grid->layer == GANDER_NO_LAYER)
        append_string(out, "\"layer\": null, ");
    else
        text_buffer_printf(out, "\"layer\": %zu, ", grid->layer);
}

static size_t count_experts(const gander_model *model)
{
    const gander_point *router = NULL;
    for (size_t layer = 0; layer < gander_model_describe(model)->layers && !router; layer++)
        router = find_point(model, layer, "mlp.hook_router_logits");
    return router ? router->token.shape[0] : 0;
}

static void put_model(TextBuffer *out, const char *key, const char *name, const gander_model *model)
{
    const gander_model_info *info = gander_model_describe(model);
    text_buffer_printf(out, "\"%s\": {", key);
    put_text(out, "name", name);
    put_text(out, "architecture", info->architecture);
    put_text(out, "type", info->type);
    put_text(out, "device", info->device);
    put_text(out, "isa", info->isa);
    text_buffer_printf(
        out, "\"exact\": %s, \"layers\": %zu, \"experts\": %zu, \"parameters\": %" PRIu64 "},\n",
        info->precision == GANDER_PRECISION_EXACT ? "true" : "false", info->layers,
        count_experts(model), info->parameters);
}

static void put_scope(TextBuffer *out, const Inspection *inspection)
{
    const Scope *scope = &inspection->scope;
    text_buffer_printf(
        out,
        "\"start\": %zu, \"length\": %zu, \"first\": %zu, \"count\": %zu, \"mapStride\": %zu, "
        "\"heads\": [",
        inspection->start, inspection->sequence.prompt.n_tokens, scope->first, scope->n_tokens,
        scope->map_stride);
    for (size_t i = 0; i < scope->heads.count; i++)
        text_buffer_printf(out, "%s%zu", i ? ", " : "", scope->heads.items[i]);
    append_string(out, "],\n");
}

static void put_images(TextBuffer *out, const Inspection *inspection)
{
    const Sequence *s = &inspection->sequence;
    const Pictures *p = &inspection->pictures;
    append_string(out, "\"positions\": [");
    for (size_t i = 0; i < inspection->scope.n_tokens; i++)
        text_buffer_printf(out, "%s%zu", i ? ", " : "", inspection->scope.positions[i]);
    append_string(out, "],\n\"images\": [");
    for (size_t i = 0; i < s->n_images; i++)
        text_buffer_printf(out, "%s[%zu, %zu]", i ? ", " : "",
                           inspection->start + s->image_starts[i],
                           inspection->start + image_end(s, i));
    text_buffer_printf(out, "], \"firstObserved\": %zu, \"firstPictureRow\": %zu, \"pictures\": [",
                       first_observed(inspection), p->first_row);
    for (const Picture *picture = p->items; picture < p->items + p->count; picture++) {
        text_buffer_printf(
            out,
            "%s\n{\"index\": %zu, \"position\": %zu, \"rows\": %zu, \"columns\": %zu, "
            "\"width\": %zu, \"height\": %zu, \"pixels\": ",
            picture > p->items ? "," : "", picture->index, picture->position, picture->image->rows,
            picture->image->columns, picture->width, picture->height);
        put_base64(out, picture->pixels, 3 * picture->width * picture->height);
        append_string(out, "}");
    }
    append_string(out, "],\n");
}

static void put_mismatch(TextBuffer *out, const char *key, const Mismatch *mismatch)
{
    if (!mismatch->grid)
        return;
    text_buffer_printf(out, "\"%s\": {\"grid\": \"%s\", ", key, mismatch->grid->name);
    put_layer(out, mismatch->grid);
    put_text(out, "name", mismatch->name);
    /* As a string, since JSON has no infinity. */
    text_buffer_printf(out, "\"position\": %zu, \"token\": %d, \"error\": \"%.9g\"},\n",
                       mismatch->position, mismatch->token, mismatch->error);
}

static void put_comparison(TextBuffer *out, const Inspection *inspection)
{
    const Comparison *c = &inspection->comparison;
    const TextList *words = &inspection->arguments->references;
    put_model(out, "reference", c->name, c->reference.model);
    put_mismatch(out, "departure", &c->departure);
    put_mismatch(out, "difference", &c->difference);
    text_buffer_printf(out, "\"tolerance\": %.9g, \"span\": %zu, \"against\": [", c->tolerance,
                       c->span);
    for (size_t i = 0; i < words->count; i++) {
        append_string(out, i ? ", " : "");
        put_base64(out, words->items[i], strlen(words->items[i]));
    }
    append_string(out, "],\n");
}

static void put_grids(TextBuffer *out, const Grids *grids)
{
    static const char *const types[] = {
        [CELL_F32] = "f32", [CELL_BF16] = "bf16", [CELL_I32] = "i32", [CELL_TOKEN] = "i32"};
    append_string(out, "\"grids\": [");
    for (size_t i = 0; i < grids->count; i++) {
        const Grid *grid = &grids->items[i];
        text_buffer_printf(out, "%s\n{\"name\": \"%s\", ", i ? "," : "", grid->name);
        put_layer(out, grid);
        text_buffer_printf(out,
                           "\"type\": \"%s\", \"shape\": [%zu, %zu], \"data\": ", types[grid->cell],
                           grid->rows, grid->columns);
        put_base64(out, grid->data, grid_bytes(grid));
        append_string(out, "}");
    }
    append_string(out, "],\n");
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
static void put_vocabulary(TextBuffer *out, const Inspection *inspection)
{
    const gander_model *model = inspection->sequence.model;
    const gander_tokenizer *tokenizer = gander_model_tokenizer(model, NULL);
    size_t size = gander_model_describe(model)->vocabulary;
    bool *named = arena_alloc(inspection->arguments->arena, size, sizeof *named);
    out->failed |= !named;
    if (!named)
        return;
    mark_named_tokens(inspection, named);
    append_string(out, "\"vocabulary\": {");
    for (size_t token = 0, written = 0; tokenizer && token < size; token++) {
        if (!named[token])
            continue;
        size_t length;
        const char *bytes = gander_token_bytes(tokenizer, (int32_t)token, &length);
        text_buffer_printf(out, "%s\"%zu\": ", written++ ? ", " : "", token);
        put_base64(out, bytes, length);
    }
    append_string(out, "}");
}

static void put_data(TextBuffer *out, const Inspection *inspection)
{
    text_buffer_printf(out, "{\"version\": %d,\n", DATA_VERSION);
    put_model(out, "model", inspection->arguments->model, inspection->sequence.model);
    put_scope(out, inspection);
    put_images(out, inspection);
    if (inspection->comparison.reference.model)
        put_comparison(out, inspection);
    put_grids(out, &inspection->grids);
    put_vocabulary(out, inspection);
    append_string(out, "}");
}

/* Returns "" if no file has that name. */
static const char *embedded_text(Text name)
{
    for (size_t i = 0; gander_cli_files[i].name; i++)
        if (text_is(name, gander_cli_files[i].name))
            return (const char *)gander_cli_files[i].bytes;
    return "";
}

int page_save(const Inspection *inspection)
{
    TextBuffer page = {0};
    const char *rest = embedded_text(text_of("page.html"));
    for (const char *mark; (mark = strstr(rest, "{{"));) {
        text_buffer_add(&page, rest, (size_t)(mark - rest));
        Text name = {mark + strlen("{{"), strcspn(mark, "}") - strlen("{{")};
        if (text_is(name, "data"))
            put_data(&page, inspection);
        else
            append_string(&page, embedded_text(name));
        rest = name.bytes + name.length + strlen("}}");
    }
    append_string(&page, rest);
    int status = page.failed ? out_of_memory() : 0;
    gander_error err;
    if (!status && gander_file_save(inspection->arguments->output, page.bytes, page.length, &err))
        status = report(&err);
    text_buffer_free(&page);
    return status;
}
