#include "export/byte_vocabulary.h"

#include "text/spelling.h"
#include "text/vocabulary.h"

#include <stdio.h>

enum { N_BYTES = 256 };

const ByteVocabulary world_vocabulary = {
    .is_world = true,
    .first_byte = 1,
    .n_specials = 1,
    .specials = {"<|rwkv_tokenizer_end_of_text|>"},
    .chat_template = "{{ bos_token }}{% for message in messages %}"
                     "{{ message['role'] | capitalize }}: {{ message['content'] }}\n\n{% endfor %}"
                     "{% if add_generation_prompt %}Assistant:{% endif %}",
};

const ByteVocabulary chatml_vocabulary = {
    .first_special = N_BYTES,
    .n_specials = 3,
    .specials = {"<|endoftext|>", "<|im_start|>", "<|im_end|>"},
    .chat_template = "{% for message in messages %}"
                     "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
                     "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
};

static void put_id(TextBuffer *out, const char *before, size_t id)
{
    char digits[24];
    snprintf(digits, sizeof digits, "%zu", id);
    append_string(out, before);
    append_string(out, digits);
}

/* As a JSON string. No text here has a control character but the newline. */
static void put_quoted(TextBuffer *out, const char *before, Text text)
{
    append_string(out, before);
    append_string(out, "\"");
    for (const char *c = text.bytes; c < text.bytes + text.length; c++) {
        if (*c == '"' || *c == '\\' || *c == '\n')
            append_string(out, "\\");
        text_buffer_append_byte(out, *c == '\n' ? 'n' : (uint8_t)*c);
    }
    append_string(out, "\"");
}

static void spell_token(const ByteVocabulary *v, size_t id, TextBuffer *out)
{
    if (id >= v->first_byte && id < v->first_byte + N_BYTES) {
        spelling_write_byte_level((Text){&(char){(char)(id - v->first_byte)}, 1}, out);
    } else if (id >= v->first_special && id < v->first_special + v->n_specials) {
        append_string(out, v->specials[id - v->first_special]);
    } else {
        put_id(out, "<", id);
        append_string(out, ">");
    }
}

static void put_added_tokens(const ByteVocabulary *v, TextBuffer *out)
{
    append_string(out, "\"added_tokens\": [");
    for (size_t i = 0; i < v->n_specials; i++) {
        put_id(out, i ? ",\n  {\"id\": " : "\n  {\"id\": ", v->first_special + i);
        put_quoted(out, ", \"content\": ", text_of(v->specials[i]));
        append_string(out, ", \"special\": true, \"normalized\": false, \"single_word\": false, "
                           "\"lstrip\": false, \"rstrip\": false}");
    }
    append_string(out, "],\n");
}

static void put_byte_level(const ByteVocabulary *v, const char *section, TextBuffer *out)
{
    put_quoted(out, "", text_of(section));
    append_string(
        out, ": {\"type\": \"ByteLevel\", \"add_prefix_space\": false, \"trim_offsets\": false, ");
    append_string(out, v->is_world ? "\"use_regex\": false},\n" : "\"use_regex\": true},\n");
}

/* World takes the longest match, which tokenizer.json knows as WordPiece. */
static void put_model_type(const ByteVocabulary *v, TextBuffer *out)
{
    if (!v->is_world) {
        append_string(out, "\"type\": \"BPE\", \"merges\": []");
        return;
    }
    append_string(out, "\"type\": \"WordPiece\", \"continuing_subword_prefix\": \"\", "
                       "\"max_input_chars_per_word\": 1000000");
    put_quoted(out, ", \"unk_token\": ", text_of(v->specials[0]));
}

gander_status byte_vocabulary_tokenizer(const ByteVocabulary *v, size_t rows, TextBuffer *out,
                                        gander_error *err)
{
    if (rows < N_BYTES + v->n_specials || rows > MAX_TOKENS)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "vocab_size is %zu, but a byte vocabulary needs from %zu to %d; change it",
                    rows, N_BYTES + v->n_specials, MAX_TOKENS);
    append_string(out, "{\"version\": \"1.0\",\n");
    put_added_tokens(v, out);
    put_byte_level(v, "pre_tokenizer", out);
    put_byte_level(v, "decoder", out);
    append_string(out, "\"model\": {");
    put_model_type(v, out);
    TextBuffer token = {0};
    for (size_t id = 0; id < rows; id++) {
        token.length = 0;
        spell_token(v, id, &token);
        put_quoted(out, id ? ",\n  " : ", \"vocab\": {\n  ", text_buffer_view(&token));
        put_id(out, ": ", id);
    }
    append_string(out, "}}}\n");
    out->failed |= token.failed;
    free(token.bytes);
    return text_buffer_status(out, err);
}

gander_status byte_vocabulary_config(const ByteVocabulary *v, TextBuffer *out, gander_error *err)
{
    append_string(out, "{\n  \"tokenizer_class\": \"PreTrainedTokenizerFast\"");
    put_quoted(out, ",\n  \"bos_token\": ", text_of(v->specials[0]));
    put_quoted(out, ",\n  \"eos_token\": ", text_of(v->specials[0]));
    put_quoted(out, ",\n  \"chat_template\": ", text_of(v->chat_template));
    append_string(out, "\n}\n");
    return text_buffer_status(out, err);
}
