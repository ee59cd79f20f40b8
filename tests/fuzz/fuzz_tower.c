/* The input is the header of an mmproj file, and zeros follow for its weights. A tower that loads
 * then encodes an image. */
#include "fuzz.h"

#include "runtime/model.h"

#include <stdio.h>

enum { MOST_PIXELS = 1024, LARGEST_TOKEN = 64 };

static const char *text_model(void)
{
    static char path[256];
    if (!*path) {
        snprintf(path, sizeof path, "%s/model.gguf", scratch_folder());
        gander_dummy_options options = {sizeof options, .config = TINY_VISION_CONFIG, .threads = 1};
        REQUIRE(succeeds(gander_dummy("qwen35", path, &options, &why)));
    }
    return path;
}

static void see(const gander_model *model)
{
    static const uint8_t pixels[5 * 9] = {1, 2, 3};
    gander_image *image, *encoded;
    const gander_model *tower;
    gander_runner *runner;
    if (model->tower->scaling.multiple > LARGEST_TOKEN ||
        !succeeds(gander_image_from_pixels(model, pixels, 5, 9, 1, &image, &why)))
        return;
    REQUIRE(succeeds(gander_model_tower(model, &tower, &why)));
    REQUIRE(succeeds(gander_runner_create(tower, &runner, &why)));
    if (succeeds(gander_image_encode(runner, image, NULL, &encoded, &why)))
        gander_image_free(encoded);
    gander_runner_free(runner);
    gander_image_free(image);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char path[256];
    snprintf(path, sizeof path, "%s/tower", scratch_folder());
    write_scratch_file("tower", with_zeros((Text){(const char *)data, size}));
    gander_model *model;
    gander_model_options options = {sizeof options, "cpu",
                                    .threads = 1,   .tokenizer_need = GANDER_TOKENIZER_UNUSED,
                                    .mmproj = path, .image_max_pixels = MOST_PIXELS};
    if (!succeeds(gander_model_load(text_model(), &options, &model, &why)))
        return 0;
    see(model);
    gander_model_free(model);
    return 0;
}
