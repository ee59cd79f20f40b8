/* Only the library's public functions are called here: its inner names clash with the server's. */
#include "fuzz.h"

#include <ftw.h>
#include <json-c/json.h>
#include <utf8proc.h>

gander_error why;

void broken(const char *file, int line, const char *promise)
{
    fprintf(stderr, "%s:%d: not so: %s (the last error: %s)\n", file, line, promise, why.message);
    abort();
}

bool is_utf8(Text text)
{
    while (text.length) {
        int32_t code;
        ssize_t length = utf8proc_iterate((const uint8_t *)text.bytes, (ssize_t)text.length, &code);
        if (length < 0)
            return false;
        text = text_from(text, length);
    }
    return true;
}

bool succeeds(gander_status status)
{
    if (status == GANDER_OK)
        return true;
    Text message = text_of(why.message);
    REQUIRE(why.status == status && message.length && is_utf8(message));
    for (size_t i = 0; i < message.length; i++)
        REQUIRE((uint8_t)message.bytes[i] >= ' ');
    why.status = GANDER_OK;
    return false;
}

Text take_part(Text *input)
{
    Text part = {input->bytes, strnlen(input->bytes, input->length)};
    *input = text_from(*input, min_size(part.length + 1, input->length));
    return part;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static void remove_scratch_folder(void)
{
    nftw(scratch_folder(), remove_entry, 2, FTW_DEPTH | FTW_PHYS);
}

const char *scratch_folder(void)
{
    static char *folder;
    if (!folder) {
        const char *parent = getenv("TMPDIR");
        REQUIRE(asprintf(&folder, "%s/gander-fuzz-XXXXXX", parent ? parent : "/tmp") > 0);
        REQUIRE(mkdtemp(folder));
        atexit(remove_scratch_folder);
    }
    return folder;
}

static char *scratch_path(const char *name)
{
    char *path;
    REQUIRE(asprintf(&path, "%s/%s", scratch_folder(), name) > 0);
    return path;
}

void write_scratch_file(const char *name, Text text)
{
    char *path = scratch_path(name);
    remove(path);
    if (text.length) {
        FILE *file = fopen(path, "wb");
        REQUIRE(file && fwrite(text.bytes, text.length, 1, file) == 1 && fclose(file) == 0);
    }
    free(path);
}

static gander_model *dummy_model(const char *architecture, const char *config, size_t context)
{
    char *path = scratch_path("tiny.gguf");
    gander_dummy_options dummy = {sizeof dummy, .config = config, .threads = 1};
    gander_model_options options = {sizeof options,
                                    "cpu",
                                    .threads = 1,
                                    .context = context,
                                    .context_shift = strcmp(architecture, "t5") != 0,
                                    .image_max_pixels = 4096};
    gander_model *model;
    REQUIRE(succeeds(gander_dummy(architecture, path, &dummy, &why)));
    REQUIRE(succeeds(gander_model_load(path, &options, &model, &why)));
    free(path);
    return model;
}

gander_model *tiny_model(const char *architecture, size_t context)
{
    return dummy_model(architecture, TINY_CONFIG, context);
}

gander_model *tiny_model_with_tower(size_t context)
{
    char *path = scratch_path("config.json");
    json_object *config = json_object_from_file(TINY_CONFIG);
    json_object_object_add(
        config, "vision_config",
        json_tokener_parse("{\"depth\": 1, \"hidden_size\": 32, \"num_heads\": 2, "
                           "\"intermediate_size\": 32}"));
    REQUIRE(json_object_to_file(path, config) == 0);
    json_object_put(config);
    gander_model *model = dummy_model("qwen35", path, context);
    free(path);
    return model;
}
