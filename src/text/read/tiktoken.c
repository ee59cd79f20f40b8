/* tiktoken's vocabularies: byte-level BPE with no list of merges, since a token's rank says when it
 * is made. The plain file has a token in base64 and its rank on each line:
 *
 *     IQ== 0
 *     IHRoZQ== 276
 *
 * Mistral's tekken.json holds the same pairs, with the pattern and the special tokens. */
#include "base/base64.h"
#include "text/read/builder.h"
#include "text/unicode.h"

#include <inttypes.h>
#include <stdio.h>

/* Converting tries every cut of every token, which is quadratic in its length. */
enum { LONGEST_RANKED_TOKEN = 1024 };

static gander_status add_token(Builder *builder, Text base64, int64_t id, bool *is_valid)
{
    builder->scratch.length = 0;
    *is_valid = base64_read(base64, &builder->scratch);
    TRY(text_buffer_status(&builder->scratch, builder->err));
    Text token = text_buffer_view(&builder->scratch);
    *is_valid &= token.length > 0;
    if (token.length > LONGEST_RANKED_TOKEN)
        return FAIL_UNSUPPORTED(builder->err, "a tiktoken token of over %d bytes",
                                LONGEST_RANKED_TOKEN);
    return *is_valid
               ? vocabulary_add(&builder->tokenizer->vocabulary, id, token, token, builder->err)
               : GANDER_OK;
}

static gander_status finish_ranks(Builder *builder)
{
    Vocabulary *vocabulary = &builder->tokenizer->vocabulary;
    TRY(vocabulary_index(vocabulary, builder->err));
    for (unsigned byte = 0; byte <= UINT8_MAX; byte++)
        if (vocabulary_find(vocabulary, (Text){&(char){(char)byte}, 1}) < 0)
            return FAIL_MISWRITTEN(
                builder->err, "the tiktoken vocabulary has no token for the byte 0x%02x", byte);
    builder_merge_by_id(builder);
    return GANDER_OK;
}

static gander_status add_special(Builder *builder, Text spelling, int64_t id)
{
    return builder_add_added_token(builder, spelling, (AddedToken){id, .special = true}, false);
}

/* The plain file */

/* What a model's Python code holds, and the file does not. */
typedef struct Family {
    const char *preset;
    /* If the file has this many tokens, and no settings list the special ones, then `specials`
     * follow them. */
    size_t n_ranks;
    const char *specials[11];
    bool adds_bos;
} Family;

static const Family kimi = {"kimi-k2"};
static const Family qwen = {"qwen2", 151643, {"<|endoftext|>", "<|im_start|>", "<|im_end|>"}};
static const Family llama3 = {
    "llama-bpe",
    128000,
    {"<|begin_of_text|>", "<|end_of_text|>", [6] = "<|start_header_id|>", "<|end_header_id|>",
     "<|eom_id|>", "<|eot_id|>", "<|python_tag|>"},
    .adds_bos = true,
};

/* transformers takes Llama 3's pattern, unless the folder brings code of its own. */
static gander_status choose_family(const Builder *builder, const char *path, const Family **out)
{
    const Sidecars *sidecars = &builder->sidecars;
    const char *class_name = sidecars_class(sidecars), *type = sidecars_model_type(sidecars);
    *out = &llama3;
    if (strcmp(class_name, "TikTokenTokenizer") == 0 || strcmp(type, "kimi_k2") == 0 ||
        (!*class_name && strcmp(type, "llama") != 0 && path_has_suffix(path, "tiktoken.model")))
        *out = &kimi;
    else if (strcmp(class_name, "QWenTokenizer") == 0 || path_has_suffix(path, "qwen.tiktoken"))
        *out = &qwen;
    else if (json_member(sidecars->tokenizer_config, "auto_map") &&
             strcmp(class_name, "ChatGLM4Tokenizer") != 0)
        return FAIL_UNSUPPORTED(builder->err, "the class %.100s, whose pattern is in its own code,",
                                class_name);
    return GANDER_OK;
}

static gander_status add_family_specials(Builder *builder, const Family *family)
{
    size_t first = builder->tokenizer->vocabulary.count;
    const json_object *listed = json_member_of_type(builder->sidecars.tokenizer_config,
                                                    "added_tokens_decoder", json_type_object);
    if (first != family->n_ranks || (listed && json_object_object_length(listed)))
        return GANDER_OK;
    for (size_t i = 0; i < COUNT_OF(family->specials); i++)
        if (family->specials[i])
            TRY(add_special(builder, text_of(family->specials[i]), (int64_t)(first + i)));
    if (family->adds_bos) {
        builder_set_bos(builder, (int64_t)first);
        builder->add_bos = FRAMING_ADD;
    }
    return GANDER_OK;
}

static bool split_line(Text line, Text *base64, uint32_t *rank)
{
    const char *space = memchr(line.bytes, ' ', line.length);
    *base64 = text_slice(line, 0, space ? (size_t)(space - line.bytes) : 0);
    return space && text_to_number(text_trim_end(text_from(line, base64->length + 1)), 10, rank);
}

bool is_tiktoken(Text file)
{
    Text rest = text_trim_start(file), base64;
    uint32_t rank;
    return split_line(text_take_line(&rest), &base64, &rank) && base64.length % 4 == 0;
}

gander_status read_tiktoken_file(Builder *builder, Text file, const char *path)
{
    const Family *family;
    TRY(choose_family(builder, path, &family));
    builder_start_byte_level(builder);
    TRY(builder_use_preset(builder, family->preset, false));
    for (size_t line_number = 1; file.length; line_number++) {
        Text line = text_trim_start(text_take_line(&file)), base64;
        uint32_t rank;
        bool is_valid = split_line(line, &base64, &rank);
        if (is_valid)
            TRY(add_token(builder, base64, rank, &is_valid));
        if (!is_valid && line.length)
            return FAIL_MISWRITTEN(builder->err, "line %zu is not a token in base64 and its rank",
                                   line_number);
    }
    TRY(finish_ranks(builder));
    return add_family_specials(builder, family);
}

/* tekken.json */

/* The special tokens come first. Early files do not list them, and have these. */
static gander_status read_tekken_specials(Builder *builder, const json_object *root, int64_t count)
{
    static const char *const early[] = {"<unk>",
                                        "<s>",
                                        "</s>",
                                        "[INST]",
                                        "[/INST]",
                                        "[AVAILABLE_TOOLS]",
                                        "[/AVAILABLE_TOOLS]",
                                        "[TOOL_RESULTS]",
                                        "[/TOOL_RESULTS]",
                                        "[TOOL_CALLS]",
                                        "[IMG]",
                                        "<pad>",
                                        "[IMG_BREAK]",
                                        "[IMG_END]",
                                        "[PREFIX]",
                                        "[MIDDLE]",
                                        "[SUFFIX]",
                                        "[SYSTEM_PROMPT]",
                                        "[/SYSTEM_PROMPT]",
                                        "[TOOL_CONTENT]"};
    const json_object *list = json_member_of_type(root, "special_tokens", json_type_array);
    size_t n_named = list ? json_object_array_length(list) : COUNT_OF(early);
    for (size_t id = 0; id < (size_t)count; id++) {
        char unnamed[40];
        snprintf(unnamed, sizeof unnamed, "<SPECIAL_%zu>", id);
        Text spelling =
            id >= n_named ? text_of(unnamed)
            : list        ? json_text(json_member(json_object_array_get_idx(list, id), "token_str"))
                          : text_of(early[id]);
        if (spelling.length == 0)
            return FAIL_MISWRITTEN(builder->err, "special token %zu has no token_str", id);
        TRY(add_special(builder, spelling, (int64_t)id));
    }
    builder->add_bos = FRAMING_ADD;
    builder_set_bos(builder, builder_find(builder, text_of("<s>")));
    return builder_add_end(builder, builder_find(builder, text_of("</s>")));
}

gander_status read_tekken_json(Builder *builder, const json_object *root)
{
    enum { MOST_SPECIALS = 1 << 16 };
    const json_object *config = json_member(root, "config");
    const json_object *vocab = json_member_of_type(root, "vocab", json_type_array);
    const char *pattern = json_member_string(config, "pattern");
    int64_t n_specials = json_id(json_member(config, "default_num_special_tokens"));
    int64_t size = json_id(json_member(config, "default_vocab_size"));
    if (!pattern || n_specials < 0 || n_specials > MOST_SPECIALS || size < n_specials ||
        (uint64_t)(size - n_specials) > json_object_array_length(vocab))
        return FAIL_MISWRITTEN(builder->err,
                               "its config lacks a pattern, or sizes that fit its vocab");
    builder_start_byte_level(builder);
    TRY(steps_add_split(&builder->tokenizer->pre_tokenizer, pattern, builder->err));
    /* The file lists more tokens than the model has rows for. */
    for (int64_t rank = 0; rank < size - n_specials; rank++) {
        const json_object *entry = json_object_array_get_idx(vocab, (size_t)rank);
        bool is_valid;
        TRY(add_token(builder, json_text(json_member(entry, "token_bytes")), n_specials + rank,
                      &is_valid));
        if (!is_valid || json_id(json_member(entry, "rank")) != rank)
            return FAIL_MISWRITTEN(
                builder->err, "entry %" PRId64 " of its vocab is not that rank's token in base64",
                rank);
    }
    TRY(finish_ranks(builder));
    return read_tekken_specials(builder, root, n_specials);
}
