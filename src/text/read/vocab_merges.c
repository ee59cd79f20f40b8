/* vocab.json with merges.txt: byte-level BPE, as GPT-2 published it. Neither file says how words
 * are found, so the tokenizer's class or the model's type decides, as in transformers. */
#include "text/read/builder.h"
#include "text/unicode.h"

#include <stdio.h>

static bool starts_with(const char *name, const char *prefix)
{
    return text_starts_with(text_of(name), text_of(prefix));
}

/* Many Qwen2 and Qwen3.5 folders name the wrong class, so their type overrules it. */
static const char *choose_preset(const Sidecars *sidecars)
{
    const char *class_name = sidecars_class(sidecars), *type = sidecars_model_type(sidecars);
    if (starts_with(type, "qwen3_5"))
        return "qwen35";
    if (strcmp(type, "qwen2") == 0 || starts_with(class_name, "Qwen2"))
        return "qwen2";
    if (starts_with(class_name, "Qwen3_5"))
        return "qwen35";
    return starts_with(type, "qwen") && !starts_with(class_name, "GPT2") ? "qwen2" : "gpt-2";
}

static gander_status read_merges(Builder *builder, Text file)
{
    for (size_t line_number = 1; file.length; line_number++) {
        Text line = text_take_line(&file);
        if (text_trim_start(line).length == 0 || text_starts_with(line, text_of("#version")))
            continue;
        char place[48];
        snprintf(place, sizeof place, "line %zu of merges.txt", line_number);
        TRY(error_at(builder->err, builder_add_merge_line(builder, text_trim_end(line)), place));
    }
    return GANDER_OK;
}

/* Every class of this form has <|endoftext|> as a special token, named in its settings or not. */
static gander_status add_end_of_text(Builder *builder)
{
    const Text spelling = text_of("<|endoftext|>");
    AddedToken token = {vocabulary_find(&builder->tokenizer->vocabulary, spelling),
                        .special = true};
    return token.id < 0 ? GANDER_OK : builder_add_added_token(builder, spelling, token, false);
}

gander_status read_vocab_and_merges(Builder *builder, json_object *vocab, Text merges)
{
    const Sidecars *sidecars = &builder->sidecars;
    builder_start_byte_level(builder);
    TRY(builder_use_preset(
        builder, choose_preset(sidecars),
        json_member_bool(sidecars->tokenizer_config, "add_prefix_space", false)));
    TRY(read_json_vocabulary(builder, vocab, false));
    TRY(vocabulary_index(&builder->tokenizer->vocabulary, builder->err));
    TRY(read_merges(builder, merges));
    return add_end_of_text(builder);
}
