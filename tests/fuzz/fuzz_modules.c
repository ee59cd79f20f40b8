/* The input is the files that sentence-transformers puts beside an embedding model. */
#include "fuzz.h"

#include "hub/name.h"
#include "models/architecture.h"

enum { WIDTH = 4 };

static void write_files(Text input)
{
    static const char *const names[] = {"modules.json", "1_Pooling/config.json",
                                        "2_Dense/config.json", "config_sentence_transformers.json",
                                        "sentence_bert_config.json"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        Path path;
        REQUIRE(!path_format(path, NULL, "%s/%s", scratch_folder(), names[i]));
        REQUIRE(!path_make_folders(path, 0700, NULL));
        write_scratch_file(names[i], take_part(&input));
    }
    Text header = take_part(&input);
    write_scratch_file("2_Dense/model.safetensors", safetensors_file(header, input));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    write_files((Text){(const char *)data, size});
    Path weights;
    Checkpoint *checkpoint;
    REQUIRE(!path_format(weights, NULL, "%s/model.safetensors", scratch_folder()));
    REQUIRE(!checkpoint_open_outline(weights, NULL, 0, &checkpoint, NULL));
    Network n = {architecture_with_model_type("llama"), .width = WIDTH, .checkpoint = checkpoint,
                 .model_type = "llama"};
    if (succeeds(pooling_read(&n, &why))) {
        pooling_fit(&n);
        why = n.pooling.refusal;
        if (succeeds(why.status))
            REQUIRE(!n.pooling.n_projections || n.pooling.projections->inputs == WIDTH);
        else
            REQUIRE(n.pooling.kind == POOLING_NONE);
    }
    network_free(&n);
    checkpoint_close(checkpoint);
    return 0;
}
