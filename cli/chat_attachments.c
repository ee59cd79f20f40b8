#include "chat_attachments.h"

#include "base/utf8.h"

#include <string.h>

/* Standard input holds the messages, so "-" is only a file's name. */
static const char *as_file(const char *path)
{
    return strcmp(path, "-") == 0 ? "./-" : path;
}

static int note_input(Attachments *a, const char *path)
{
    text_buffer_add(&a->paths, path, strlen(path) + 1);
    return a->paths.failed ? out_of_memory() : 0;
}

int check_spares_attachments(const Attachments *a, const char *output)
{
    for (size_t at = 0; at < a->paths.length; at += strlen(a->paths.bytes + at) + 1)
        CHECK(check_input_spared(&(Arguments){.output = output}, a->paths.bytes + at, "this chat"));
    return 0;
}

/* The fence is longer than any run of backticks in the text, so that the text cannot end it. */
static void append_fence(TextBuffer *out, Text text)
{
    size_t length = 3;
    for (size_t i = 0, run = 0; i < text.length; i++) {
        run = text.bytes[i] == '`' ? run + 1 : 0;
        length = max_size(length, run + 1);
    }
    while (length--)
        text_buffer_append_byte(out, '`');
}

static int add_file(Attachments *a, const char *path, Text text)
{
    CHECK_CALL(utf8_check, text, path);
    if (!text.length)
        return failure("%s is empty; check the path", path);
    if (a->files.length + text.length > LONGEST_LINE)
        return failure("%s would make the message longer than %d MiB; give a part of it", path,
                       LONGEST_LINE >> 20);
    text_buffer_printf(&a->files, "%s%s:\n", a->files.length ? "\n\n" : "", path_file_name(path));
    append_fence(&a->files, text);
    size_t n_lines = 0;
    for (Text rest = text; rest.length; n_lines++) {
        append_string(&a->files, "\n");
        text_buffer_append(&a->files, text_take_line(&rest));
    }
    append_string(&a->files, "\n");
    append_fence(&a->files, text);
    notice("%s goes with your next message: %zu line%s", path, n_lines, n_lines == 1 ? "" : "s");
    return 0;
}

int attach_text(Attachments *a, const char *path)
{
    CHECK(note_input(a, as_file(path)));
    Arena arena = {0};
    Prompt file = {0};
    int status = read_file(&(Arguments){&arena}, as_file(path), &file);
    if (!status)
        status = add_file(a, path, utf8_skip_mark((Text){file.text, file.length}));
    arena_free(&arena);
    return status;
}

int attach_image(Attachments *a, const gander_model *model, const char *path)
{
    if (a->n_images == GANDER_MAX_IMAGES)
        return failure("%s: a conversation can have at most %d images", path, GANDER_MAX_IMAGES);
    CHECK(note_input(a, as_file(path)));
    CHECK(image_read(model, as_file(path), &a->images[a->n_images]));
    const gander_image_info *info = gander_image_describe(a->images[a->n_images++]);
    notice("%s goes with your next message: %zu by %zu pixels, as %zu tokens", path,
           info->source_width, info->source_height, info->n_tokens);
    return 0;
}

bool has_attachments(const Attachments *a)
{
    return a->files.length || a->n_images;
}

void drop_images(Attachments *a)
{
    while (a->n_images)
        gander_image_free(a->images[--a->n_images]);
}

void attachments_free(Attachments *a)
{
    drop_images(a);
    text_buffer_free(&a->files);
    text_buffer_free(&a->paths);
}
