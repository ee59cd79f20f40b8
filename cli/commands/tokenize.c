#include "cli.h"

/* tokenize encodes the file's exact bytes. So it warns of a byte order mark, which other commands
 * drop, and of bytes that are not UTF-8. */
static void warn_of_encoding(const Prompt *file, const char *name)
{
    Text text = {file->text, file->length};
    gander_error err;
    if (utf8_valid_length(text) < text.length && utf8_check(text, name, &err))
        warning("%s", err.message);
    else if (utf8_skip_mark(text).length < text.length)
        warning("%s starts with a byte order mark, which is tokenized too", name);
}

static int tokenize(const Arguments *a)
{
    Prompt prompt;
    CHECK(prompt_read_bytes(a, &prompt));
    if (a->file)
        warn_of_encoding(&prompt, input_name(a->file));
    gander_tokenizer *tokenizer;
    gander_progress progress = progress_bar();
    CHECK_CALL(gander_tokenizer_load, a->tokenizer ? a->tokenizer : a->model, &progress,
               &tokenizer);
    gander_error err;
    gander_status status = prompt_encode(a, tokenizer, NULL, &prompt, &err);
    gander_tokenizer_free(tokenizer);
    if (status != GANDER_OK)
        return report(&err);
    print_json_ids(prompt.tokens, prompt.n_tokens);
    return 0;
}

const Command tokenize_command = {
    "tokenize",
    "MODEL (-p TEXT | -f FILE) [OPTIONS]",
    "Print a text's token ids, as a JSON list",
    "MODEL may be a tokenizer file alone: tokenizer.json, tokenizer.model or a World vocabulary.",
    "  gander tokenize HuggingFaceTB/SmolLM2-135M-Instruct -p \"Hello, geese\"\n"
    "  gander tokenize rwkv_vocab_v20230424.txt -f book.txt --no-bos",
    TAKES_TEXT | TAKES_TOKENIZER,
    tokenize,
};
