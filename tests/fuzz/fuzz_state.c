/* The input is a state file; or else the JSON of its header, a NUL, and the start of its data. That
 * gets the model's fingerprint and the right checksum, as a forger would give it. */
#include "fuzz.h"

#include "runtime/state.h"

#include <inttypes.h>
#include <xxhash.h>

#define ANY_FINGERPRINT "any fingerprint."

enum { CONTEXT = 16, CHECKSUM_BYTES = sizeof(XXH64_canonical_t) };

typedef struct Subject {
    const char *architecture;
    gander_model *model;
    gander_runner *runner;
} Subject;

static Subject subjects[] = {{"llama"}, {"qwen35"}, {"t5"}, {"rwkv7"}};

static Subject *subject_for(Text input)
{
    Subject *s = subjects;
    while (s < subjects + COUNT_OF(subjects) - 1 &&
           !memmem(input.bytes, input.length, s->architecture, strlen(s->architecture)))
        s++;
    if (!s->model) {
        s->model = tiny_model(s->architecture, CONTEXT);
        REQUIRE(succeeds(gander_runner_create(s->model, &s->runner, &why)));
    }
    return s;
}

/* The file as far as its checksum reaches, or else its last tensor. Empty if it does not open. */
static TextBuffer trimmed(Text file)
{
    TextBuffer copy = {0};
    Checkpoint *checkpoint = open_checkpoint(file);
    if (checkpoint && checkpoint_container(checkpoint) == CONTAINER_SAFETENSORS) {
        size_t count, end = 0;
        const Tensor *tensors = checkpoint_tensors(checkpoint, &count);
        for (size_t i = 0; i < count; i++)
            end = max_size(end, (const char *)tensors[i].data + tensors[i].size - file.bytes);
        text_buffer_append(&copy, text_slice(file, 0, end));
    }
    checkpoint_close(checkpoint);
    return copy;
}

static TextBuffer forge(const gander_model *model, Text input)
{
    Text header = take_part(&input);
    TextBuffer file = trimmed(safetensors_file(header, input));
    if (file.length < CHECKSUM_BYTES)
        return file;
    char own[sizeof ANY_FINGERPRINT];
    snprintf(own, sizeof own, "%016" PRIx64, model->info.fingerprint);
    char *fingerprint = memmem(file.bytes, file.length, ANY_FINGERPRINT, sizeof own - 1);
    if (fingerprint)
        memcpy(fingerprint, own, sizeof own - 1);
    XXH64_canonical_t checksum;
    XXH64_canonicalFromHash(&checksum, XXH3_64bits(file.bytes, file.length - CHECKSUM_BYTES));
    memcpy(file.bytes + file.length - CHECKSUM_BYTES, &checksum, CHECKSUM_BYTES);
    return file;
}

static void go_on_from(const Subject *s, gander_state *state)
{
    void *bytes;
    size_t size;
    REQUIRE(succeeds(gander_state_save_buffer(state, &bytes, &size, &why)));
    succeeds(gander_state_load_buffer(state, bytes, size, &why));
    gander_free(bytes);
    const int32_t tokens[] = {1, 2, 3};
    gander_input input = {sizeof input, state, tokens, COUNT_OF(tokens)};
    succeeds(gander_step(s->runner, &input, 1, &why));
    succeeds(gander_state_rewind(state, gander_state_position(state) / 2, &why));
    succeeds(gander_step(s->runner, &input, 1, &why));
}

static void load(const Subject *s, Text file)
{
    gander_state *state;
    REQUIRE(succeeds(gander_state_create(s->model, &state, &why)));
    if (succeeds(gander_state_load_buffer(state, file.bytes, file.length, &why)))
        go_on_from(s, state);
    else
        REQUIRE(gander_state_position(state) == 0);
    gander_state_free(state);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    Text input = {(const char *)data, size};
    const Subject *s = subject_for(input);
    TextBuffer forged = forge(s->model, input);
    load(s, forged.length ? text_buffer_view(&forged) : input);
    free(forged.bytes);
    return 0;
}
