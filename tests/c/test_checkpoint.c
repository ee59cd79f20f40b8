/* The readers on files built byte by byte: sound, truncated, mutated and short of memory.
 * tests/python/formats/test_formats.py has the cases that need a folder, and the messages. */
#include "base/memory.h"
#include "format/checkpoint.h"
#include "scarce_memory.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

enum { PAGE = 1 << 16, BIG = 8 * PAGE }; /* No system's pages are larger. */

/* Every sample has these as its tensor "w", of shape [2, 3]. */
static const float values[6] = {1, 2, 3, 4, 5, 6};

typedef struct Bytes {
    uint8_t *data;
    size_t size, capacity;
} Bytes;

/* NULL `data` stands for zeros. */
static void put(Bytes *bytes, const void *data, size_t size)
{
    if (!RESERVE(bytes->data, bytes->capacity, bytes->size + size + 1))
        abort();
    memset(bytes->data + bytes->size, 0, size);
    if (data)
        memcpy(bytes->data + bytes->size, data, size);
    bytes->size += size;
}

#define PUT_LITERAL(bytes, text) put(bytes, text, sizeof(text) - 1)

static void put_number(Bytes *bytes, uint64_t number, size_t width)
{
    put(bytes, &number, width);
}

static void put_text(Bytes *bytes, const char *text)
{
    put_number(bytes, strlen(text), 8);
    put(bytes, text, strlen(text));
}

static void put_pair(Bytes *bytes, const char *key, int type, uint64_t value, size_t width)
{
    put_text(bytes, key);
    put_number(bytes, type, 4);
    put_number(bytes, value, width);
}

/* `padding` bytes of data follow "w", in a tensor or its storage. */
typedef Bytes Sample(size_t padding);

static Bytes gguf_sample(size_t padding)
{
    Bytes b = {0};
    PUT_LITERAL(&b, "GGUF\2\0\0\0");
    put_number(&b, 2, 8);
    put_number(&b, 9, 8);
    put_pair(&b, "general.alignment", 4, 64, 4);
    put_pair(&b, "u8", 0, 200, 1);
    put_pair(&b, "i16", 3, (uint64_t)-2, 2);
    put_pair(&b, "u64", 10, UINT64_MAX, 8);
    put_pair(&b, "f32", 6, 0x3f000000, 4);
    put_pair(&b, "f64", 12, 0x7ff0000000000000, 8);
    put_pair(&b, "bool", 7, 1, 1);
    put_pair(&b, "string", 8, 3, 8);
    PUT_LITERAL(&b, "a\0b");
    put_pair(&b, "lists", 9, 9, 4); /* [["x", "yz"]] */
    put_number(&b, 1, 8);
    put_number(&b, 8, 4);
    put_number(&b, 2, 8);
    put_text(&b, "x");
    put_text(&b, "yz");

    put_pair(&b, "w", 2, 3, 8); /* A name, a rank and a dimension look like a pair. */
    put_number(&b, 2, 8);
    put_number(&b, TYPE_F32, 4);
    put_number(&b, 0, 8);
    put_pair(&b, "padding", 1, padding, 8);
    put_number(&b, TYPE_I8, 4);
    put_number(&b, 64, 8);
    put(&b, NULL, -b.size % 64);
    put(&b, values, sizeof values);
    put(&b, NULL, 64 - sizeof values + padding);
    return b;
}

static Bytes safetensors_sample(size_t padding)
{
    char header[256];
    snprintf(header, sizeof header,
             "{\"__metadata__\":{\"a:\\\"{\":\"b\"},"
             "\"w\":{\"dtype\":\"F32\",\"shape\":[2,3],\"data_offsets\":[0,24]},"
             "\"padding\":{\"dtype\":\"I8\",\"shape\":[%zu],\"data_offsets\":[24,%zu]}}",
             padding, 24 + padding);
    Bytes b = {0};
    put_text(&b, header);
    put(&b, values, sizeof values);
    put(&b, NULL, padding);
    return b;
}

static void put_zip_entry(Bytes *zip, Bytes *directory, const char *name, Bytes content)
{
    PUT_LITERAL(directory, "PK\1\2");
    put(directory, NULL, 16);
    put_number(directory, content.size, 4);
    put_number(directory, content.size, 4);
    put_number(directory, strlen(name), 2);
    put(directory, NULL, 12);
    put_number(directory, zip->size, 4);
    put(directory, name, strlen(name));

    PUT_LITERAL(zip, "PK\3\4");
    put(zip, NULL, 22); /* As in PyTorch's, the local header has no sizes, and its own padding. */
    put_number(zip, strlen(name), 2);
    put_number(zip, 5, 2);
    put(zip, name, strlen(name));
    PUT_LITERAL(zip, "FB\1\0Z");
    put(zip, content.data, content.size);
    free(content.data);
}

/* Besides "w" there is "t", which is w[:, 1:].T on the same storage. */
static Bytes pytorch_sample(size_t padding)
{
    Bytes pickle = {0}, storage = {0}, zip = {0}, directory = {0};
    PUT_LITERAL(&pickle, "\x80\2ccollections\nOrderedDict\n)R("
                         "X\1\0\0\0w"
                         "ctorch._utils\n_rebuild_tensor_v2\nq\0("
                         "(X\7\0\0\0storagectorch\nFloatStorage\nX\1\0\0\0kX\3\0\0\0cpuK\6tq\1Q"
                         "K\0K\2K\3\x86K\3K\1\x86\x89}tR"
                         "X\1\0\0\0t"
                         "h\0(h\1Q\x8a\1\1M\2\0J\2\0\0\0\x86K\1K\3\x86\x88NtR"
                         "u}b.");
    put(&storage, values, sizeof values);
    put(&storage, NULL, padding);
    put_zip_entry(&zip, &directory, "any/data.pkl", pickle);
    put_zip_entry(&zip, &directory, "any/data/k", storage);
    size_t directory_start = zip.size;
    put(&zip, directory.data, directory.size);
    PUT_LITERAL(&zip, "PK\5\6\0\0\0\0\2\0\2\0");
    put_number(&zip, directory.size, 4);
    put_number(&zip, directory_start, 4);
    put_number(&zip, 0, 2);
    free(directory.data);
    return zip;
}

static Sample *const samples[] = {
    [CONTAINER_GGUF] = gguf_sample,
    [CONTAINER_SAFETENSORS] = safetensors_sample,
    [CONTAINER_PYTORCH] = pytorch_sample,
};

static Checkpoint *open_sound(const uint8_t *data, size_t size, const char *config)
{
    Checkpoint *checkpoint;
    gander_error err;
    if (checkpoint_open_bytes((Mapping){data, size}, "sample", config, &checkpoint, &err))
        fail_msg("%s", err.message);
    return checkpoint;
}

static void assert_matrix(const Checkpoint *checkpoint, const char *name, size_t rows,
                          size_t columns, const float *want)
{
    const Tensor *tensor = checkpoint_tensor(checkpoint, name);
    assert_true(tensor && tensor->type == TYPE_F32 && tensor->rank == 2 &&
                tensor->shape[0] == rows && tensor->shape[1] == columns &&
                tensor->n_values == rows * columns && tensor->size == 4 * rows * columns &&
                memcmp(tensor->data, (const uint8_t *)want, tensor->size) == 0);
}

static void opening_leaves_the_data_untouched(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(samples); i++) {
        Bytes sample = samples[i](BIG);
        uint8_t *pages = memcpy(pages_alloc(sample.size), sample.data, sample.size);
        assert_int_equal(mprotect(pages + PAGE, BIG - PAGE, PROT_NONE), 0);
        Checkpoint *checkpoint = open_sound(pages, sample.size, NULL);
        assert_int_equal(checkpoint_container(checkpoint), i);
        assert_string_equal(checkpoint_name(checkpoint), "sample");
        assert_null(checkpoint_folder(checkpoint));
        assert_null(checkpoint_tensor(checkpoint, "absent"));
        assert_matrix(checkpoint, "w", 2, 3, values);
        assert_in_range(checkpoint_tensor(checkpoint, "w")->data - pages, 0, sample.size);
        if (i == CONTAINER_PYTORCH)
            assert_matrix(checkpoint, "t", 2, 2, (const float[]){2, 5, 3, 6});
        checkpoint_close(checkpoint);
        pages_free(pages, sample.size);
        free(sample.data);
    }
}

static void gguf_values_keep_their_types(void **state)
{
    (void)state;
    Bytes sample = gguf_sample(8);
    Checkpoint *checkpoint = open_sound(sample.data, sample.size, NULL);
    assert_int_equal(checkpoint_setting(checkpoint, "u8")->integer, 200);
    assert_int_equal(checkpoint_setting(checkpoint, "i16")->integer, -2);
    assert_int_equal(checkpoint_setting(checkpoint, "u64")->integer, INT64_MAX);
    assert_true(checkpoint_setting(checkpoint, "f32")->real == 0.5);
    assert_int_equal(checkpoint_setting(checkpoint, "bool")->kind, SETTING_BOOL);
    assert_int_equal(checkpoint_setting(checkpoint, "string")->length, 3);
    assert_memory_equal(checkpoint_setting(checkpoint, "string")->string, "a\0b", 4);
    assert_string_equal(checkpoint_setting(checkpoint, "lists")->items[0].items[1].string, "yz");

    size_t size = 7;
    double real = 7;
    bool flag = false;
    const char *text = NULL;
    gander_error err;
    assert_int_equal(checkpoint_size(checkpoint, "absent", &size, NULL), GANDER_OK);
    assert_int_equal(checkpoint_size(checkpoint, "i16", &size, NULL), GANDER_ERROR_FORMAT);
    assert_int_equal(checkpoint_size(checkpoint, "u64", &size, NULL), GANDER_ERROR_FORMAT);
    assert_int_equal(checkpoint_real(checkpoint, "f64", &real, NULL), GANDER_ERROR_FORMAT);
    assert_int_equal(checkpoint_bool(checkpoint, "u8", &flag, NULL), GANDER_ERROR_FORMAT);
    assert_int_equal(checkpoint_string(checkpoint, "lists", &text, &err), GANDER_ERROR_FORMAT);
    assert_non_null(strstr(err.message, "lists is not a string"));
    assert_true(size == 7 && real == 7 && !flag && !text);
    assert_int_equal(checkpoint_size(checkpoint, "u8", &size, NULL), GANDER_OK);
    assert_int_equal(checkpoint_real(checkpoint, "i16", &real, NULL), GANDER_OK);
    assert_int_equal(checkpoint_bool(checkpoint, "bool", &flag, NULL), GANDER_OK);
    assert_true(size == 200 && real == -2 && flag);
    checkpoint_close(checkpoint);
    free(sample.data);
}

static void a_config_is_flattened(void **state)
{
    (void)state;
    Bytes sample = safetensors_sample(0);
    Checkpoint *checkpoint =
        open_sound(sample.data, sample.size,
                   "{\"rope\": {\"scaling\": {\"factor\": 2.5}}, \"attn\": null, \"tied\": false,"
                   " \"eos\": [1, \"two\", {}]}");
    assert_true(checkpoint_setting(checkpoint, "rope.scaling.factor")->real == 2.5);
    assert_null(checkpoint_setting(checkpoint, "rope"));
    assert_null(checkpoint_setting(checkpoint, "attn"));
    assert_int_equal(checkpoint_setting(checkpoint, "tied")->kind, SETTING_BOOL);
    const Setting *list = checkpoint_setting(checkpoint, "eos");
    assert_int_equal(list->length, 3);
    assert_int_equal(list->items[0].integer, 1);
    assert_string_equal(list->items[1].string, "two");
    assert_int_equal(list->items[2].kind, SETTING_LIST);
    checkpoint_close(checkpoint);
    free(sample.data);
}

static void safetensors_metadata_are_settings(void **state)
{
    (void)state;
    Bytes sample = safetensors_sample(0);
    Checkpoint *checkpoint = open_sound(sample.data, sample.size, "{\"A\": 1}");
    const char *text = "";
    assert_int_equal(checkpoint_string(checkpoint, "__metadata__.a:\"{", &text, NULL), GANDER_OK);
    assert_string_equal(text, "b");
    checkpoint_close(checkpoint);
    free(sample.data);
}

/* Opens a copy of exactly `size` bytes and reads every tensor, so that sanitizers see overruns. */
static bool opens(const uint8_t *data, size_t size)
{
    uint8_t *copy = memcpy(mem_alloc(size, 1), data, size);
    Checkpoint *checkpoint;
    gander_error err;
    bool opened = !checkpoint_open_bytes((Mapping){copy, size}, "sample", NULL, &checkpoint, &err);
    size_t count = 0;
    const Tensor *tensors = opened ? checkpoint_tensors(checkpoint, &count) : NULL;
    for (size_t i = 0; i < count; i++) {
        assert_ptr_equal(checkpoint_tensor(checkpoint, tensors[i].name), &tensors[i]);
        assert_int_equal(tensors[i].size, type_bytes(tensors[i].type, tensors[i].n_values));
        for (size_t at = 0; at < tensors[i].size; at++)
            (void)((const volatile uint8_t *)tensors[i].data)[at];
    }
    if (!opened) { /* The message has a place and a remedy. */
        assert_null(checkpoint);
        assert_true(strncmp(err.message, "sample: ", 8) == 0 && strstr(err.message, "; "));
    }
    checkpoint_close(checkpoint);
    free(copy);
    return opened;
}

static void every_truncation_is_refused(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(samples); i++) {
        Bytes sample = samples[i](8);
        for (size_t size = 0; size <= sample.size; size++)
            assert_int_equal(opens(sample.data, size), size == sample.size);
        free(sample.data);
    }
}

static uint64_t next_random(uint64_t *seed)
{
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return *seed >> 33;
}

/* A random byte, a byte from elsewhere in the file, or a run that makes a count extreme. */
static void mutate(Bytes *bytes, uint64_t *seed)
{
    size_t at = next_random(seed) % bytes->size, choice = next_random(seed) % 4;
    if (choice == 0)
        bytes->data[at] = (uint8_t)next_random(seed);
    else if (choice == 1)
        bytes->data[at] = bytes->data[next_random(seed) % bytes->size];
    else
        memset(bytes->data + at, choice == 2 ? 0 : 0xff,
               min_size(1 + next_random(seed) % 8, bytes->size - at));
}

static void mutations_are_read_or_refused(void **state)
{
    (void)state;
    enum { ROUNDS = 10000 };
    uint64_t seed = 1;
    for (size_t i = 0; i < COUNT_OF(samples); i++) {
        size_t n_opened = 0;
        for (size_t round = 0; round < ROUNDS; round++) {
            Bytes sample = samples[i](8);
            for (size_t n = 0; n <= round % 3; n++)
                mutate(&sample, &seed);
            n_opened += opens(sample.data, sample.size);
            free(sample.data);
        }
        assert_in_range(n_opened, 1, ROUNDS - 1);
    }
}

static void each_failed_allocation_is_reported(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(samples); i++) {
        Bytes sample = samples[i](8);
        bool failed_one = true;
        for (long n = 1; failed_one; n++) {
            Checkpoint *checkpoint;
            gander_error err;
            allocations_until_failure = n;
            gander_status status = checkpoint_open_bytes((Mapping){sample.data, sample.size},
                                                         "sample", NULL, &checkpoint, &err);
            failed_one = allocations_until_failure == 0;
            allocations_until_failure = 0;
            if (status == GANDER_OK)
                assert_matrix(checkpoint, "w", 2, 3, values);
            else if (!failed_one || status != GANDER_ERROR_MEMORY)
                fail_msg("sample %zu, allocation %ld: %s", i, n, err.message);
            checkpoint_close(checkpoint);
        }
        free(sample.data);
    }
}

static void saved_tensors_read_back(void **state)
{
    (void)state;
    char folder[] = "/tmp/gander-test-XXXXXX", path[64];
    assert_non_null(mkdtemp(folder));
    snprintf(path, sizeof path, "%s/saved", folder);
    const char *odd_name = "\"quoted\"\\\n\xc3\xa9";
    int32_t scalar = -5;
    gander_tensor tensors[] = {
        {"scalar", GANDER_I32, 0, {0}, &scalar},
        {"empty", GANDER_F32, 2, {0, 4}, NULL},
        {odd_name, GANDER_F32, 2, {3, 2}, (void *)values},
    };
    assert_int_equal(gander_tensors_save(path, tensors, 3, NULL, NULL), GANDER_OK);

    const gander_tensor refused[] = {
        {"scalar", GANDER_I32, 0, {0}, &scalar},
        {NULL, GANDER_I32, 0, {0}, &scalar},
        {"\xff", GANDER_I32, 0, {0}, &scalar},
        {"__metadata__", GANDER_I32, 0, {0}, &scalar},
        {"no data", GANDER_I32, 1, {1}, NULL},
        {"deep", GANDER_I32, GANDER_MAX_RANK + 1, {0}, &scalar},
        {"huge", GANDER_I32, 2, {SIZE_MAX / 2, 3}, &scalar},
    };
    for (size_t i = 0; i < COUNT_OF(refused); i++) { /* None of these may spoil the file. */
        tensors[1] = refused[i];
        assert_int_equal(gander_tensors_save(path, tensors, 3, NULL, NULL), GANDER_ERROR_ARGUMENT);
    }

    Checkpoint *checkpoint;
    assert_int_equal(checkpoint_open(folder, &checkpoint, NULL), GANDER_ERROR_NOT_FOUND);
    assert_int_equal(checkpoint_open(path, &checkpoint, NULL), GANDER_OK);
    assert_string_equal(checkpoint_folder(checkpoint), folder);
    const Tensor *first = checkpoint_tensor(checkpoint, "scalar");
    assert_true(first->type == TYPE_I32 && (uintptr_t)first->data % 8 == 0);
    checkpoint_release(checkpoint, first->data, first->size);
    assert_memory_equal(first->data, &scalar, sizeof scalar);
    assert_matrix(checkpoint, "empty", 0, 4, values);
    assert_matrix(checkpoint, odd_name, 3, 2, values);
    checkpoint_close(checkpoint);
    assert_int_equal(unlink(path), 0);
    assert_int_equal(rmdir(folder), 0); /* Which shows that nothing else was left. */
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(opening_leaves_the_data_untouched),
        cmocka_unit_test(gguf_values_keep_their_types),
        cmocka_unit_test(a_config_is_flattened),
        cmocka_unit_test(safetensors_metadata_are_settings),
        cmocka_unit_test(every_truncation_is_refused),
        cmocka_unit_test(mutations_are_read_or_refused),
        cmocka_unit_test(each_failed_allocation_is_reported),
        cmocka_unit_test(saved_tensors_read_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
