#include "base/inputs.h"
#include "export/dummy_config.h"
#include "export/folder.h"
#include "export/gguf_file.h"
#include "gander/export.h"
#include "text/tokenizer_parts.h"

typedef struct Dummy {
    Job job;
    const ByteVocabulary *vocabulary;
    json_object *config;
    const char *config_text;
    Checkpoint *settings;
    Network network;
    Manifest manifest;
    TextBuffer tokenizer_json, tokenizer_config;
    gander_tokenizer *tokenizer;
    Inputs inputs;
} Dummy;

const char *gander_architecture_name(size_t index)
{
    const Architecture *architecture = architecture_at(index);
    return architecture ? architecture->name : NULL;
}

static gander_status find_architecture(const char *name, const Architecture **out,
                                       gander_error *err)
{
    gander_error why;
    if (architecture_named(name ? name : "", out, &why) == GANDER_OK)
        return GANDER_OK;
    return FAIL(err, GANDER_ERROR_ARGUMENT, "%s", why.message);
}

static gander_status invent(Dummy *d, const Architecture *architecture, const char *config_path,
                            gander_error *err)
{
    /* A quantised dummy is as if converted from 16 bits, which its low-rank matrices keep. */
    DataType original = type_is_quantised(d->job.mix.base) ? TYPE_F16 : d->job.mix.base;
    const char *name = config_path ? config_path : architecture->name;
    d->vocabulary = architecture->ends_at_zero ? &world_vocabulary : &chatml_vocabulary;
    TRY(dummy_config(architecture, config_path, d->vocabulary, original, &d->config, err));
    d->config_text = json_object_to_json_string_ext(d->config, JSON_C_TO_STRING_PRETTY |
                                                                   JSON_C_TO_STRING_SPACED);
    if (!d->config_text)
        return FAIL_MEMORY(err);
    /* transformers' defaults for these are a model of many gigabytes. */
    if (!json_member(d->config, "num_hidden_layers") || !json_member(d->config, "hidden_size"))
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "%s lacks num_hidden_layers or hidden_size; give both", name);
    TRY(checkpoint_open_config(d->config_text, name, &d->settings, err));
    TRY(error_at(err, network_invent(&d->network, architecture, d->settings, err), name));
    for (Binding *b = d->network.bindings; b; b = b->next)
        b->weight.type = b->weight.is_vector ? TYPE_F32 : original;
    size_t rows = d->network.vocabulary;
    return error_at(err, byte_vocabulary_tokenizer(d->vocabulary, rows, &d->tokenizer_json, err),
                    name);
}

static gander_status save_gguf(Dummy *d, const char *path, gander_error *err)
{
    TRY(tokenizer_from_text(text_buffer_view(&d->tokenizer_json), path, &d->tokenizer, err));
    d->tokenizer->bos = d->tokenizer->eos;
    Text *names = d->tokenizer->chat.named_tokens;
    names[NAMED_BOS] = names[NAMED_EOS] =
        vocabulary_text(&d->tokenizer->vocabulary, d->tokenizer->eos);
    d->tokenizer->chat.source = text_of(d->vocabulary->chat_template);
    return write_gguf_file(&d->manifest, d->tokenizer, &d->job, path, err);
}

static gander_status save_folder(Dummy *d, const char *path, gander_error *err)
{
    char *config = mem_printf("%s/config.json", path);
    gander_status status = config ? inputs_check_spared(&d->inputs, config, err) : FAIL_MEMORY(err);
    free(config);
    TRY(status);
    TRY(byte_vocabulary_config(d->vocabulary, &d->tokenizer_config, err));
    const Text texts[N_TEXT_FILES] = {
        [TOKENIZER_FILE] = text_buffer_view(&d->tokenizer_json),
        [TOKENIZER_CONFIG_FILE] = text_buffer_view(&d->tokenizer_config),
        [CONFIG_FILE] = text_of(d->config_text),
    };
    return write_folder(&d->manifest, texts, &d->job, path, err);
}

static gander_status make(Dummy *d, const char *name, const char *path,
                          const gander_dummy_options *options, gander_error *err)
{
    const Architecture *architecture;
    TRY(find_architecture(name, &architecture, err));
    if (!path || !*path)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "the model to write has no name; give a path");
    TRY(job_make(&d->job, options->type ? options->type : "F32", options->threads,
                 options->progress, err));
    d->job.seed = options->seed;
    bool gguf = path_has_suffix(path, ".gguf");
    if (!gguf && type_is_quantised(d->job.mix.base))
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "a folder cannot hold %s; choose F32, F16 or BF16, or end the name in .gguf",
                    d->job.mix.name);
    TRY(invent(d, architecture, options->config, err));
    TRY(manifest_make(&d->manifest, &d->network, gguf, &d->job.mix, err));
    return gguf ? save_gguf(d, path, err) : save_folder(d, path, err);
}

gander_status gander_dummy(const char *architecture, const char *path,
                           const gander_dummy_options *options, gander_error *err)
{
    gander_dummy_options own;
    TRY(options_read(&own, sizeof own, options, err));
    Dummy d = {0};
    Inputs *outer = inputs_collect(&d.inputs);
    gander_status status = make(&d, architecture, path, &own, err);
    inputs_collect(outer);
    inputs_free(&d.inputs);
    gander_tokenizer_free(d.tokenizer);
    free(d.tokenizer_json.bytes);
    free(d.tokenizer_config.bytes);
    manifest_free(&d.manifest);
    network_free(&d.network);
    checkpoint_close(d.settings);
    json_object_put(d.config);
    return status;
}
