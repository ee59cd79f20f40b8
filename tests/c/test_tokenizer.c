/* What `gander tokenize` cannot show: decoding, flags, ends, and files that are cut, mutated or
 * loaded while memory is short. tests/python/text/test_tokenizers.py checks the ids themselves. */
#include "scarce_memory.h"
#include "text/tokenizer.h"
#include "text/unicode.h"

#include <setjmp.h>
#include <stdarg.h>
#include <unistd.h>

#include <cmocka.h>

#define TEXT(literal) ((Text){literal, sizeof(literal) - 1})
#define IDS(...) (const int32_t[]){__VA_ARGS__}, COUNT_OF(((const int32_t[]){__VA_ARGS__}))
#define FFFD "\xef\xbf\xbd"

static const char *const file_names[] = {"tokenizer", "tokenizer_config.json", "config.json",
                                         "generation_config.json"};
enum { TOKENIZER, SETTINGS, CONFIG, GENERATION_CONFIG };

/* Each test runs in a folder of its own. */
static int enter_folder(void **state)
{
    char *folder = *state = strdup("/tmp/gander-test-XXXXXX");
    return folder && mkdtemp(folder) ? chdir(folder) : -1;
}

static int remove_folder(void **state)
{
    for (size_t i = 0; i < COUNT_OF(file_names); i++)
        unlink(file_names[i]);
    int result = rmdir(*state);
    free(*state);
    return result;
}

static void write_file(int which, Text content)
{
    unlink(file_names[which]); /* Overwriting makes some file systems wait for the disk. */
    FILE *file = fopen(file_names[which], "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(content.bytes, 1, content.length, file), content.length);
    assert_int_equal(fclose(file), 0);
}

/* Each sample appends the bytes of a file. */
typedef void Sample(TextBuffer *file);

/* Id = byte + 1, and then 257 to 261. */
static void world_sample(TextBuffer *file)
{
    for (int byte = 0; byte < 256; byte++) {
        char line[32];
        snprintf(line, sizeof line, "%d b'\\x%02x' 1\n", byte + 1, byte);
        text_buffer_append(file, text_of(line));
    }
    text_buffer_append(file, TEXT("257 'goose' 5\n258 b'a\\xe9\\x9b' 3\n259 \"'\\u96c1\" 4\n"
                                  "260 b'\\xff\\xff\\xff\\xff\\xff\\xff' 6\n261 '\\n\\n' 2\n"));
}

static void json_sample(TextBuffer *file)
{
    const Text json =
        TEXT("{'added_tokens': [{'id': 5, 'content': '<a>', 'special': true},"
             "  {'id': 6, 'content': '<b>', 'special': true}, {'id': 8, 'content': '<c>'}],"
             " 'normalizer': {'type': 'NFC'},"
             " 'pre_tokenizer': {'type': 'ByteLevel', 'add_prefix_space': false},"
             " 'model': {'vocab': {'a': 0, 'Ġ': 1, '<': 2, '>': 3, 'Ġa': 4}, 'merges': ['Ġ a']}}");
    for (size_t i = 0; i < json.length; i++)
        text_buffer_append_byte(file, json.bytes[i] == '\'' ? '"' : json.bytes[i]);
}

static void sentencepiece_sample(TextBuffer *file)
{
    const char *const pieces[] = {"<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "▁a"};
    const char types[] = {2, 3, 3, 6, 6, 1, 1, 1};
    for (size_t i = 0; i < COUNT_OF(pieces); i++) {
        char piece[32];
        int length = (int)strlen(pieces[i]);
        snprintf(piece, sizeof piece, "\n%c\n%c%s\x18%c", length + 4, length, pieces[i], types[i]);
        text_buffer_append(file, text_of(piece));
    }
    text_buffer_append(file, TEXT("\x12\2\x18\2")); /* The model is BPE. */
    text_buffer_append(file, TEXT("\x1a\2\x20\0")); /* Extra spaces stay. */
}

static void put_number(TextBuffer *file, uint64_t number, size_t width)
{
    text_buffer_append(file, (Text){(const char *)&number, width});
}

static void put_string(TextBuffer *file, const char *string)
{
    put_number(file, strlen(string), 8);
    text_buffer_append(file, text_of(string));
}

enum { GGUF_U32 = 4, GGUF_STRING = 8, GGUF_LIST = 9 };

static void put_key(TextBuffer *file, const char *key, int type)
{
    put_string(file, key);
    put_number(file, type, 4);
}

static void put_list(TextBuffer *file, const char *key, int type, size_t count)
{
    put_key(file, key, GGUF_LIST);
    put_number(file, type, 4);
    put_number(file, count, 8);
}

static void gguf_sample(TextBuffer *file)
{
    const char *const tokens[] = {"a", "Ġ", "Ġa", "<1>", "<2>", "<3>", "<|endoftext|>", "[PAD7]"};
    const char *const ends[] = {"tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id",
                                "tokenizer.ggml.eom_token_id"};
    const int types[] = {1, 1, 1, 3, 3, 3, 3, 4};
    text_buffer_append(file, TEXT("GGUF\3\0\0\0"));
    put_number(file, 0, 8); /* Tensors. */
    put_number(file, 8, 8); /* Keys. */
    put_key(file, "tokenizer.ggml.model", GGUF_STRING);
    put_string(file, "gpt2");
    put_key(file, "tokenizer.ggml.pre", GGUF_STRING);
    put_string(file, "qwen2");
    put_list(file, "tokenizer.ggml.merges", GGUF_STRING, 1);
    put_string(file, "Ġ a");
    put_list(file, "tokenizer.ggml.tokens", GGUF_STRING, COUNT_OF(tokens));
    for (size_t i = 0; i < COUNT_OF(tokens); i++)
        put_string(file, tokens[i]);
    put_list(file, "tokenizer.ggml.token_type", GGUF_U32, COUNT_OF(types));
    for (size_t i = 0; i < COUNT_OF(types); i++)
        put_number(file, types[i], 4);
    for (size_t i = 0; i < COUNT_OF(ends); i++) {
        put_key(file, ends[i], GGUF_U32);
        put_number(file, 3 + i, 4);
    }
    while (file->length % 32)
        text_buffer_append_byte(file, 0);
}

static Sample *const samples[] = {world_sample, json_sample, sentencepiece_sample, gguf_sample};

static void write_sample(Sample *sample)
{
    TextBuffer file = {0};
    sample(&file);
    write_file(TOKENIZER, text_buffer_view(&file));
    free(file.bytes);
}

static gander_tokenizer *load(Sample *sample)
{
    gander_tokenizer *tokenizer;
    gander_error err;
    write_sample(sample);
    if (gander_tokenizer_load(file_names[TOKENIZER], NULL, &tokenizer, &err) != GANDER_OK)
        fail_msg("%s", err.message);
    return tokenizer;
}

static void assert_encodes(const gander_tokenizer *tokenizer, const char *text, unsigned flags,
                           const int32_t *expected, size_t n_expected)
{
    int32_t *ids;
    size_t count;
    assert_int_equal(gander_encode(tokenizer, text, strlen(text), flags, &ids, &count, NULL),
                     GANDER_OK);
    assert_int_equal(count, n_expected);
    assert_memory_equal(ids, expected, count * sizeof *ids);
    gander_free(ids);
}

/* `expected` has a '|' after the text of each id, and then the text of the flush. */
static void assert_decodes(const gander_tokenizer *tokenizer, bool at_start, const char *expected,
                           const int32_t *ids, size_t count)
{
    gander_decoder *decoder;
    assert_int_equal(gander_decoder_create(tokenizer, at_start, &decoder, NULL), GANDER_OK);
    TextBuffer got = {0};
    for (size_t i = 0; i <= count; i++) {
        size_t length;
        const char *text = i < count ? gander_decoder_push(decoder, ids[i], &length)
                                     : gander_decoder_flush(decoder, &length);
        assert_int_equal(strlen(text), length);
        assert_true(length <= tokenizer_longest_text(tokenizer));
        text_buffer_append(&got, text_of(text));
        text_buffer_append_byte(&got, i < count ? '|' : '\0');
    }
    assert_string_equal(got.bytes, expected);
    free(got.bytes);
    gander_decoder_free(decoder);
}

static void assert_ends(const gander_tokenizer *tokenizer, const int32_t *ends, size_t count)
{
    for (int32_t id = -1; id < 300; id++) {
        bool is_listed = false;
        for (size_t i = 0; i < count; i++)
            is_listed |= ends[i] == id;
        assert_int_equal(tokenizer_is_end(tokenizer, id), is_listed);
    }
}

static void streaming_holds_back_unfinished_characters(void **state)
{
    (void)state;
    gander_tokenizer *world = load(world_sample);
    assert_decodes(world, true, "|||🦆|", IDS(0xf0 + 1, 0x9f + 1, 0xa6 + 1, 0x86 + 1));
    assert_decodes(world, true, "a|雁|'雁|", IDS(258, 0x81 + 1, 259));
    assert_decodes(world, true, "a||||雁|", IDS(258, 0, 262, -1, 0x81 + 1));
    gander_tokenizer_free(world);
}

static void streaming_replaces_what_cannot_be_a_character(void **state)
{
    (void)state;
    gander_tokenizer *world = load(world_sample);
    assert_decodes(world, true, "a|" FFFD, IDS(258));
    assert_decodes(world, true, "a|" FFFD "goose|", IDS(258, 257));
    assert_decodes(world, true, "a|" FFFD FFFD FFFD FFFD FFFD FFFD FFFD "|", IDS(258, 260));
    assert_decodes(world, true, "|" FFFD FFFD "|", IDS(0xed + 1, 0xa0 + 1)); /* A surrogate. */
    assert_decodes(world, true, "|" FFFD FFFD "|", IDS(0xe0 + 1, 0x80 + 1)); /* Overlong. */
    assert_decodes(world, true, "|" FFFD FFFD "|", IDS(0xf4 + 1, 0x90 + 1)); /* Too high. */
    gander_tokenizer_free(world);
}

static void sentencepiece_drops_only_the_first_space(void **state)
{
    (void)state;
    gander_tokenizer *tokenizer = load(sentencepiece_sample);
    assert_string_equal(gander_tokenizer_kind(tokenizer), "SentencePiece BPE");
    assert_encodes(tokenizer, "a aé", 0, IDS(1, 7, 7, 3, 4));
    assert_encodes(tokenizer, "\xa9 a\xc3", GANDER_ENCODE_NO_BOS, IDS(5, 4, 7, 3));
    assert_decodes(tokenizer, true, "|a| a||é|", IDS(1, 7, 7, 3, 4));
    assert_decodes(tokenizer, false, " a| a|", IDS(7, 7));
    assert_ends(tokenizer, IDS(2));
    gander_tokenizer_free(tokenizer);
}

static void world_ends_with_id_0_alone(void **state)
{
    (void)state;
    write_file(CONFIG, TEXT("{\"bos_token_id\": 1, \"eos_token_id\": [2, 261, 65530]}"));
    write_file(SETTINGS, TEXT("{\"eos_token\": \"\\n\\n\", \"added_tokens_decoder\": "
                              "{\"65530\": {\"content\": \"\\n\\n\", \"special\": true}}}"));
    gander_tokenizer *world = load(world_sample);
    assert_string_equal(gander_tokenizer_kind(world), "RWKV World");
    assert_int_equal(gander_tokenizer_size(world), 262);
    assert_int_equal(gander_tokenizer_bos(world), 0);
    assert_int_equal(gander_tokenizer_eos(world), 0);
    assert_ends(world, IDS(0));
    assert_encodes(world, "\n\n", 0, IDS(261));
    assert_false(tokenizer_is_padding(world, 0));
    assert_true(tokenizer_is_padding(world, 65530));
    gander_tokenizer_free(world);
}

static void world_reads_id_0_only_in_templates(void **state)
{
    (void)state;
    gander_tokenizer *world = load(world_sample);
    assert_encodes(world, "<|rwkv_tokenizer_end_of_text|>goose<|endoftext|><s>",
                   GANDER_ENCODE_TEMPLATE, IDS(0, 257, 0, '<' + 1, 's' + 1, '>' + 1));
    size_t length, count;
    int32_t *ids;
    const char *spelling = gander_token_bytes(world, 0, &length);
    assert_int_equal(gander_encode(world, spelling, length, 0, &ids, &count, NULL), GANDER_OK);
    assert_int_equal(count, strlen("<|rwkv_tokenizer_end_of_text|>"));
    gander_free(ids);
    gander_tokenizer_free(world);
}

static void plain_text_spells_no_special_token(void **state)
{
    (void)state;
    gander_tokenizer *tokenizer = load(json_sample);
    assert_encodes(tokenizer, "<a> a<c>", 0, IDS(5, 4, 8));
    assert_encodes(tokenizer, "<a> a<c>", GANDER_ENCODE_PLAIN_TEXT, IDS(2, 0, 3, 4, 8));
    assert_decodes(tokenizer, true, "| a|<c>|", IDS(5, 4, 8));
    assert_true(tokenizer_is_padding(tokenizer, 7));
    gander_tokenizer_free(tokenizer);
}

static void encoding_refuses_what_it_would_lose(void **state)
{
    (void)state;
    gander_tokenizer *tokenizer = load(json_sample);
    gander_error err;
    int32_t *ids;
    size_t count;
    assert_int_equal(gander_encode(tokenizer, "a\xfc", 2, 0, &ids, &count, &err),
                     GANDER_ERROR_ARGUMENT);
    assert_non_null(strstr(err.message, "0xfc"));
    assert_null(ids);
    assert_int_equal(gander_encode(tokenizer, "a", 1, 64, &ids, &count, NULL),
                     GANDER_ERROR_ARGUMENT);
    gander_tokenizer_free(tokenizer);
}

static void every_file_can_name_an_end(void **state)
{
    (void)state;
    write_file(SETTINGS, TEXT("{\"eos_token\": {\"content\": \"<b>\"}, \"bos_token\": \"<a>\", "
                              "\"add_bos_token\": true}"));
    write_file(CONFIG, TEXT("{\"bos_token_id\": 1, \"eos_token_id\": 3}"));
    write_file(GENERATION_CONFIG, TEXT("{\"eos_token_id\": [8, 5, 99]}"));
    gander_tokenizer *tokenizer = load(json_sample);
    assert_int_equal(gander_tokenizer_eos(tokenizer), 6);
    assert_ends(tokenizer, IDS(5, 6, 8)); /* The config's 3 is text, and is overruled. */
    assert_encodes(tokenizer, "", 0, IDS(5));
    gander_tokenizer_free(tokenizer);

    write_file(GENERATION_CONFIG, TEXT("{}"));
    tokenizer = load(json_sample);
    assert_ends(tokenizer, IDS(3, 6));
    gander_tokenizer_free(tokenizer);

    tokenizer = load(gguf_sample); /* Which has no use for the files beside it. */
    assert_int_equal(gander_tokenizer_bos(tokenizer), -1);
    assert_int_equal(gander_tokenizer_eos(tokenizer), 3);
    assert_ends(tokenizer, IDS(3, 4, 5, 6));
    assert_true(tokenizer_is_padding(tokenizer, 7));
    gander_tokenizer_free(tokenizer);
}

/* Loads the file, and takes a text there and back. */
static gander_status use_file(gander_error *err)
{
    const Text text = TEXT("a a<c> e\xcc\x81<s>");
    gander_tokenizer *tokenizer;
    gander_decoder *decoder = NULL;
    int32_t *ids = NULL;
    size_t count = 0, length;
    TRY(gander_tokenizer_load(file_names[TOKENIZER], NULL, &tokenizer, err));
    gander_status status = gander_decoder_create(tokenizer, true, &decoder, err);
    if (status == GANDER_OK)
        status = gander_encode(tokenizer, text.bytes, text.length, 0, &ids, &count, err);
    for (size_t i = 0; i < count; i++) {
        const char *bytes = gander_decoder_push(decoder, ids[i], &length);
        assert_int_equal(utf8_valid_length((Text){bytes, length}), length);
    }
    gander_free(ids);
    gander_decoder_free(decoder);
    gander_tokenizer_free(tokenizer);
    return status;
}

static bool is_refused(Text file)
{
    gander_error err;
    write_file(TOKENIZER, file);
    if (use_file(&err) == GANDER_OK)
        return false;
    if (!text_starts_with(text_of(err.message), text_of(file_names[TOKENIZER])))
        fail_msg("the file is not named in: %s", err.message);
    return true;
}

static void damaged_files_are_survived(void **state)
{
    (void)state;
    enum { ROUNDS = 1000 };
    uint64_t random = 1;
    for (size_t i = 0; i < COUNT_OF(samples); i++) {
        TextBuffer file = {0};
        samples[i](&file);
        /* Its end may be padding, or lines that the file is whole without. */
        for (size_t length = 0; length + 100 < file.length; length += 1 + length / 64)
            assert_true(is_refused((Text){file.bytes, length}));
        size_t n_refused = 0;
        for (int round = 0; round < ROUNDS; round++) {
            random = random * 6364136223846793005 + 1442695040888963407;
            char *byte = &file.bytes[(random >> 40) % file.length], original = *byte;
            *byte = (char)(random >> 32);
            n_refused += is_refused(text_buffer_view(&file));
            *byte = original;
        }
        assert_in_range(n_refused, 1, ROUNDS - 1);
        free(file.bytes);
    }
}

static void each_failed_allocation_is_reported(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(samples); i++) {
        write_sample(samples[i]);
        bool failed_one = true;
        for (long n = 1; failed_one; n++) {
            gander_error err;
            allocations_until_failure = n;
            gander_status status = use_file(&err);
            failed_one = allocations_until_failure == 0;
            allocations_until_failure = 0;
            if (status != GANDER_OK && (!failed_one || status != GANDER_ERROR_MEMORY))
                fail_msg("sample %zu, allocation %ld: %s", i, n, err.message);
        }
    }
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, enter_folder, remove_folder)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(streaming_holds_back_unfinished_characters),
        TEST(streaming_replaces_what_cannot_be_a_character),
        TEST(sentencepiece_drops_only_the_first_space),
        TEST(world_ends_with_id_0_alone),
        TEST(world_reads_id_0_only_in_templates),
        TEST(plain_text_spells_no_special_token),
        TEST(encoding_refuses_what_it_would_lose),
        TEST(every_file_can_name_an_end),
        TEST(damaged_files_are_survived),
        TEST(each_failed_allocation_is_reported),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
