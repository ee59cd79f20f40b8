/* `list` and `rm`: the models that are stored on this machine. */
#include "base/json_write.h"
#include "cli.h"

static void write_size(TextBuffer *out, int width, uint64_t bytes)
{
    static const char *const units[] = {"KiB", "MiB", "GiB", "TiB"};
    size_t unit = 0;
    double size = (double)bytes / 1024;
    for (; size >= 1000 && unit + 1 < COUNT_OF(units); unit++)
        size /= 1024;
    text_buffer_printf(out, "%*.1f %s", width, size, units[unit]);
}

static bool write_row(void *out, const gander_stored_model *model)
{
    gander_error name; /* A file's name must not drive the terminal, and a message never does. */
    error_set(&name, GANDER_OK, "%s", model->name);
    write_size(out, 5, model->bytes);
    text_buffer_printf(out, "  %-6s  %s\n", model->store, name.message);
    return !interrupted();
}

static bool write_object(void *out, const gander_stored_model *model)
{
    json_separate(out);
    json_printf(out, "{'name': %s, 'store': %s, 'bytes': %zu, 'path': %s}", model->name,
                model->store, (size_t)model->bytes, model->path);
    return !interrupted();
}

static int list(const Arguments *a)
{
    TextBuffer out = {0};
    gander_error err;
    append_string(&out, a->json ? "[" : "");
    if (gander_list_models(a->json ? write_object : write_row, &out, &err) != GANDER_OK) {
        text_buffer_free(&out);
        return report(&err);
    }
    append_string(&out, a->json ? "]\n" : "");
    return print_buffer(&out);
}

const Command list_command = {
    "list",
    "",
    "List the models in the Hugging Face cache and in Ollama's store",
    "Each line gives a model's size on disk, its store, and a name that any command takes.",
    "  gander list\n"
    "  gander list --json",
    TAKES_JSON,
    list,
};

static int remove_models(const Arguments *a)
{
    for (size_t i = 0; i < a->models.count && !interrupted(); i++) {
        uint64_t freed;
        CHECK_CALL(gander_remove_model, a->models.items[i], &freed);
        TextBuffer out = {0};
        text_buffer_printf(&out, "removed %s, which frees ", a->models.items[i]);
        write_size(&out, 0, freed);
        append_string(&out, "\n");
        CHECK(print_buffer(&out));
    }
    return 0;
}

const Command rm_command = {
    "rm",
    "MODEL...",
    "Remove models from the Hugging Face cache",
    "org/repo removes all that is cached of a repository. With a tag, a file or a revision, only\n"
    "that goes. Ollama's store is never changed.",
    "  gander rm org/repo\n"
    "  gander rm org/repo-GGUF:Q8_0\n"
    "  gander rm org/repo@v1",
    0,
    remove_models,
};
