#ifndef RUNTIME_RUNNER_H
#define RUNTIME_RUNNER_H

#include "hooks/hooks.h"
#include "runtime/state.h"

/* One of the model's side plans, or its encoder's, once it has been run. */
typedef struct SideProgram {
    Plan plan;
    Program *program;
} SideProgram;

/* Dense rows of floats for a side plan's input, or room for its output. */
typedef struct NamedRows {
    const char *name; /* NULL ends a list. */
    const float *in;
    float *out;
} NamedRows;

/* An input of the running step, and how many of its tokens have been batched. */
typedef struct Part {
    gander_input input;
    size_t fed;
    DeviceSampler *sampler;
    size_t first_image, first_place; /* Among the runner's `images`, and among its state's. */
} Part;

/* Its arrays only grow, so that steps of a size already seen allocate nothing. */
struct gander_runner {
    const gander_model *model;
    Plan plan;
    Program *program;
    SideProgram encoder;
    bool stepping;
    bool encodes; /* The batch that runs is the encoder's. */
    size_t chunk;

    Hooks hooks;
    bool hooks_changed;
    bool *hooked; /* The points that `plan` taps. */
    SideProgram side_programs[MAX_SIDE_PLANS];

    Part *parts;
    size_t n_parts, part_capacity;

    /* The running step's images, encoded. Between steps, these are the ones that a state ended
     * within, so that a prompt in chunks encodes each only once. */
    gander_image **images;
    size_t n_images, image_capacity;

    Batch batch;
    int32_t *tokens;
    const float **embeddings;
    size_t *part_of_span;
    Arena batch_memory;
    size_t row_capacity;
    float *shift_scratch;
    size_t shift_capacity;
};

/* As gander_step(), where each input may have a sampler for a GPU to run on its last logits. */
gander_status step_and_sample(gander_runner *runner, const gander_input *inputs,
                              DeviceSampler *const *samplers, size_t n_inputs, gander_error *err);

/* Counts the first inputs, and at least one, that can share a step which changes no state if it
 * runs out of memory. On a GPU any batch may run out, so those are the inputs of a single batch. */
size_t inputs_for_one_step(const gander_runner *runner, const gander_input *inputs,
                           size_t n_inputs);

/* Fails if a step would refuse `input` for any reason but memory. */
gander_status step_check_input(const gander_model *model, const gander_input *input,
                               gander_error *err);

/* Runs a side plan on `n_rows` independent rows. `rows` has each of its inputs, and
 * room for those outputs that are wanted, of which "logits" may be one. `tokens` is NULL if it
 * embeds none. */
gander_status run_side_plan(gander_runner *runner, const char *name, const int32_t *tokens,
                            const NamedRows *rows, size_t n_rows, gander_error *err);

#endif
