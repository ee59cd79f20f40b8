/* A model and the files that it came from: none is overwritten, and none changes unnoticed. */
#include "runtime/model.h"

gander_status note_unread_files(const Checkpoint *checkpoint, gander_error *err)
{
    static const char *const names[] = {
        "tokenizer.json",
        "tokenizer_config.json",
        "tokenizer.model",
        "spiece.model",
        "tiktoken.model",
        "vocab.json",
        "merges.txt",
        "added_tokens.json",
        "chat_template.json",
        "chat_template.jinja",
        "special_tokens_map.json",
        "tekken.json",
        "qwen.tiktoken",
        "additional_chat_templates/tool_use.jinja",
    };
    const char *folder = checkpoint_folder(checkpoint);
    gander_status status = GANDER_OK;
    for (size_t i = 0; folder && status == GANDER_OK && i < COUNT_OF(names); i++) {
        char *path = mem_printf("%s/%s", folder, names[i]);
        FileInfo info = file_info(path);
        if (!path)
            status = FAIL_MEMORY(err);
        else if (info.kind != FILE_MISSING)
            status = inputs_note(path, info.stamp, err);
        free(path);
    }
    return status;
}

gander_status gander_model_check_output(const gander_model *model, const char *path,
                                        gander_error *err)
{
    return inputs_check_spared(&model->inputs, path, err);
}

gander_status gander_model_check_files(const gander_model *model, gander_error *err)
{
    return model->file && model->info.mapped_bytes ? checkpoint_check_unchanged(model->file, err)
                                                   : GANDER_OK;
}
