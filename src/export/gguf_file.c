#include "export/writer.h"

#include "base/pattern.h"
#include "models/loading/settings.h"
#include "runtime/model.h"
#include "text/gguf_keys.h"
#include "text/tokenizer.h"
#include "text/write_gguf.h"

#include <float.h>
#include <string.h>

static void put_general(GgufHeader *header, const Network *network, const Mix *mix)
{
    enum { QUANTIZATION_VERSION = 2 };
    gguf_put_string(header, "general.architecture", network->architecture->name);
    gguf_put_integer(header, "general.quantization_version", QUANTIZATION_VERSION);
    if (mix->file_type >= 0)
        gguf_put_integer(header, "general.file_type", mix->file_type);
}

static void put_notes(GgufHeader *header, const Network *network)
{
    for (const Note *note = network->notes; note < network->notes + network->n_notes; note++) {
        char key[NAME_SIZE];
        snprintf(key, sizeof key, "%s.%s", network->architecture->name, note->key);
        gguf_put(header, key, note->value);
    }
}

static bool find_advice(const Checkpoint *checkpoint, const char *key, Setting *out)
{
    *out = (Setting){SETTING_REAL, .real = -DBL_MAX};
    checkpoint_real(checkpoint, key, &out->real, NULL);
    return out->real >= INT32_MIN && out->real <= INT32_MAX;
}

static void put_sampling(GgufHeader *header, const Checkpoint *checkpoint)
{
    Setting value;
    bool samples = true;
    checkpoint_bool(checkpoint, "generation_config.do_sample", &samples, NULL);
    if (!samples)
        gguf_put(header, "general.sampling.temp", (Setting){SETTING_REAL, .real = 0});
    else if (find_advice(checkpoint, "generation_config.temperature", &value))
        gguf_put(header, "general.sampling.temp", value);
    if (find_advice(checkpoint, "generation_config.top_k", &value) && value.real >= 0)
        gguf_put_integer(header, "general.sampling.top_k", (int64_t)value.real);
    if (find_advice(checkpoint, "generation_config.top_p", &value))
        gguf_put(header, "general.sampling.top_p", value);
    if (find_advice(checkpoint, "generation_config.min_p", &value))
        gguf_put(header, "general.sampling.min_p", value);
    if (find_advice(checkpoint, "generation_config.repetition_penalty", &value))
        gguf_put(header, "general.sampling.penalty_repeat", value);
    /* GGUF has no keys for these two, so they take the names of llama.cpp's sampler. */
    if (find_advice(checkpoint, "generation_config.presence_penalty", &value))
        gguf_put(header, "general.sampling.penalty_present", value);
    if (find_advice(checkpoint, "generation_config.frequency_penalty", &value))
        gguf_put(header, "general.sampling.penalty_freq", value);
}

/* Those that describe the old file and not the model stay behind. */
static void copy_keys(GgufHeader *header, const Checkpoint *gguf, const char *pattern)
{
    static const char *const stale[] = {"general.architecture", "general.quantization_version",
                                        "general.file_type", "general.alignment",
                                        "general.tensor_extra.*"};
    for (const NamedSetting *s = gguf->settings; s != END_OF(gguf->settings, gguf->n_settings);
         s++) {
        bool wanted = pattern_matches(pattern, s->key);
        for (size_t i = 0; i < COUNT_OF(stale); i++)
            wanted &= !pattern_matches(stale[i], s->key);
        if (wanted)
            gguf_copy(header, s);
    }
}

/* A model's settings can name ends that its tokenizer does not, or it can have no tokenizer. */
static void put_stated_ends(GgufHeader *header, const Network *network,
                            const gander_tokenizer *tokenizer)
{
    int64_t ends[MAX_ENDS];
    size_t count = network->architecture->ends_at_zero ? 0 : read_stated_ends(network, ends);
    bool has_more = false;
    for (size_t i = 0; i < count; i++)
        has_more |= !tokenizer || !tokenizer_is_end(tokenizer, (int32_t)ends[i]);
    if (has_more)
        gguf_begin_list(header, KEY_CONFIG_ENDS, SETTING_INTEGER);
    for (size_t i = 0; has_more && i < count; i++)
        gguf_add_item(header, (Setting){SETTING_INTEGER, .integer = ends[i]});
}

static void put_stated_stops(GgufHeader *header, const Checkpoint *checkpoint)
{
    const char *stops[MAX_OWN_STOPS];
    size_t count = read_stated_stops(checkpoint, stops);
    if (count)
        gguf_begin_list(header, KEY_STOP_STRINGS, SETTING_STRING);
    for (size_t i = 0; i < count; i++)
        gguf_add_item(header, (Setting){SETTING_STRING, strlen(stops[i]), .string = stops[i]});
}

static gander_status put_keys(GgufHeader *header, const Network *network,
                              const gander_tokenizer *tokenizer, const Mix *mix, gander_error *err)
{
    const Checkpoint *checkpoint = network->checkpoint;
    put_general(header, network, mix);
    if (is_gguf(network)) {
        copy_keys(header, checkpoint, "general.*");
    } else {
        put_sampling(header, checkpoint);
        put_stated_stops(header, checkpoint);
    }
    put_notes(header, network);
    if (tokenizer || !is_gguf(network))
        put_stated_ends(header, network, tokenizer);
    if (tokenizer)
        return error_at(err, write_gguf_tokenizer(header, tokenizer, network->vocabulary, err),
                        checkpoint_name(checkpoint));
    if (is_gguf(network))
        copy_keys(header, checkpoint, "tokenizer.*");
    if (!is_gguf(network) || !checkpoint_setting(checkpoint, "tokenizer.ggml.model"))
        gguf_put_string(header, "tokenizer.ggml.model", "none");
    return GANDER_OK;
}

gander_status write_gguf_file(const Manifest *manifest, const gander_tokenizer *tokenizer,
                              const WriteOptions *options, const char *path, gander_error *err)
{
    GgufHeader header = {0};
    OutputFile file = {0};
    gander_status status = put_keys(&header, manifest->network, tokenizer, &options->mix, err);
    if (status == GANDER_OK)
        status = output_open(&file, path, err);
    if (status == GANDER_OK)
        status = gguf_write_header(&header, manifest->tensors, manifest->count, &file, err);
    free(header.bytes);
    if (status == GANDER_OK)
        status = stream_tensors(manifest, options, GGUF_ALIGNMENT, &file, err);
    return output_close(&file, status, err);
}
