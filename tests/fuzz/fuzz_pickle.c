/* The input is what torch.save() writes; or else only its pickle, which gets an archive around it
 * with one storage of zeros, "0". */
#include "fuzz.h"

enum { STORAGE_BYTES = 16 << 10 };

typedef struct Zip {
    TextBuffer entries, directory;
    size_t count;
} Zip;

static void append_zeros(TextBuffer *out, size_t count)
{
    text_buffer_append(out, text_slice(with_zeros(text_of("")), 0, count));
}

/* Fields that the reader passes over are zero. */
static void add_entry(Zip *zip, Text name, Text content)
{
    text_buffer_append(&zip->directory, text_of("PK\1\2"));
    append_zeros(&zip->directory, 16);
    append_number(&zip->directory, content.length, 4);
    append_number(&zip->directory, content.length, 4);
    append_number(&zip->directory, name.length, 2);
    append_zeros(&zip->directory, 12);
    append_number(&zip->directory, zip->entries.length, 4);
    text_buffer_append(&zip->directory, name);
    text_buffer_append(&zip->entries, text_of("PK\3\4"));
    append_zeros(&zip->entries, 26);
    text_buffer_append(&zip->entries, content);
    zip->count++;
}

static TextBuffer archive_around(Text pickle)
{
    Zip zip = {0};
    add_entry(&zip, text_of("a/data.pkl"), pickle);
    add_entry(&zip, text_of("a/data/0"), text_slice(with_zeros(text_of("")), 0, STORAGE_BYTES));
    TextBuffer file = zip.entries;
    text_buffer_append(&file, text_buffer_view(&zip.directory));
    text_buffer_append(&file, text_of("PK\5\6"));
    append_zeros(&file, 6);
    append_number(&file, zip.count, 2);
    append_number(&file, zip.directory.length, 4);
    append_number(&file, zip.entries.length, 4);
    append_zeros(&file, 2);
    free(zip.directory.bytes);
    return file;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    Text file = {(const char *)data, size};
    TextBuffer archive = {0};
    if (!text_starts_with(file, text_of("PK"))) {
        archive = archive_around(file);
        file = text_buffer_view(&archive);
    }
    Checkpoint *checkpoint = open_checkpoint(file);
    if (checkpoint)
        exercise_model(file, NULL);
    checkpoint_close(checkpoint);
    free(archive.bytes);
    return 0;
}
