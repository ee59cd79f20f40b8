/* The input is a name, a manifest and a layer. Nothing that is accepted may lead out of the store.
 */
#include "fuzz.h"

#include "hub/ollama.h"

#define BLOB "blobs/sha256-0000000000000000000000000000000000000000000000000000000000000000"

static void check_name(Text given)
{
    char *text = strndup(given.bytes, given.length);
    OllamaName name;
    if (text && ollama_name_parse(text, &name))
        for (size_t i = 0; i < N_OLLAMA_PARTS; i++)
            REQUIRE(path_stays_inside(name.parts[i]) && !strchr(name.parts[i], '/'));
    free(text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    Text input = {(const char *)data, size};
    OllamaEntry entry;
    OllamaModel model;
    Path blob;
    REQUIRE(!path_format(entry.store, NULL, "%s", scratch_folder()));
    REQUIRE(!path_format(entry.manifest, NULL, "%s/manifest", entry.store));
    REQUIRE(!path_format(blob, NULL, "%s/" BLOB, entry.store));
    REQUIRE(!path_make_folders(blob, 0700, NULL));
    check_name(take_part(&input));
    write_scratch_file("manifest", take_part(&input));
    write_scratch_file(BLOB, input);
    if (!succeeds(ollama_read(&entry, &model, &why)))
        return 0;
    REQUIRE(strcmp(model.weights, blob) == 0);
    REQUIRE(!*model.projector || strcmp(model.projector, blob) == 0);
    Checkpoint *checkpoint;
    REQUIRE(!checkpoint_open_config("{}", "model", &checkpoint, NULL));
    succeeds(ollama_add_settings(&model, checkpoint, &why));
    checkpoint_close(checkpoint);
    return 0;
}
