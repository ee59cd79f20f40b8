/* A parser's mistake often shows only when its result is used. */
#include "fuzz.h"

Checkpoint *open_checkpoint(Text file)
{
    Checkpoint *checkpoint;
    Mapping bytes = {(const uint8_t *)file.bytes, file.length};
    if (!succeeds(checkpoint_open_bytes(bytes, "input", NULL, &checkpoint, &why)))
        return NULL;
    size_t count;
    const Tensor *tensors = checkpoint_tensors(checkpoint, &count);
    for (size_t i = 0; i < count; i++) {
        const volatile uint8_t *data = tensors[i].data;
        REQUIRE(checkpoint_tensor(checkpoint, tensors[i].name) == &tensors[i]);
        if (tensors[i].size)
            (void)data[0], (void)data[tensors[i].size - 1];
    }
    return checkpoint;
}

static void decode(const gander_tokenizer *tokenizer, const int32_t *tokens, size_t n_tokens)
{
    gander_decoder *decoder;
    REQUIRE(succeeds(gander_decoder_create(tokenizer, true, &decoder, &why)));
    for (size_t i = 0; i <= n_tokens; i++) {
        Text piece;
        REQUIRE(i == n_tokens || (size_t)tokens[i] < gander_tokenizer_size(tokenizer));
        piece.bytes = i < n_tokens ? gander_decoder_push(decoder, tokens[i], &piece.length)
                                   : gander_decoder_flush(decoder, &piece.length);
        REQUIRE(is_utf8(piece) && !piece.bytes[piece.length]);
    }
    gander_decoder_free(decoder);
}

static void encode(const gander_tokenizer *tokenizer, Text text, unsigned flags)
{
    int32_t *tokens;
    size_t count;
    if (!succeeds(gander_encode(tokenizer, text.bytes, text.length, flags, &tokens, &count, &why)))
        return;
    decode(tokenizer, tokens, count);
    gander_free(tokens);
}

void exercise_tokenizer(const gander_tokenizer *tokenizer, Text text)
{
    enum { LONGEST_TAIL = 128, N_IDS = 32 };
    encode(tokenizer, text_of("  a goose's 12 e\u0301gg \u96c1\r\n<s> ab<|end|>\xff "), 0);
    encode(tokenizer, text_from(text, text.length - min_size(text.length, LONGEST_TAIL)),
           GANDER_ENCODE_PLAIN_TEXT);
    int32_t ids[N_IDS];
    size_t size = gander_tokenizer_size(tokenizer), count = min_size(size, N_IDS);
    for (size_t i = 0; i < count; i++)
        ids[i] = (int32_t)(i % 2 ? size - 1 - i / 2 : i / 2);
    decode(tokenizer, ids, count);
}

static void step(const gander_model *model)
{
    gander_runner *runner;
    gander_state *state;
    REQUIRE(succeeds(gander_runner_create(model, &runner, &why)));
    REQUIRE(succeeds(gander_state_create(model, &state, &why)));
    const int32_t tokens[] = {0, (int32_t)gander_model_describe(model)->vocabulary - 1};
    gander_input input = {sizeof input, state, tokens, COUNT_OF(tokens)};
    succeeds(gander_step(runner, &input, 1, &why));
    gander_state_free(state);
    gander_runner_free(runner);
}

void exercise_model(Text file, const char *config)
{
    gander_model *model;
    gander_model_options options = {sizeof options, "cpu", .threads = 1, .chunk = 2,
                                    .config = config};
    if (!succeeds(gander_model_load_memory(file.bytes, file.length, &options, &model, &why)))
        return;
    const gander_tokenizer *tokenizer = gander_model_tokenizer(model, NULL);
    if (tokenizer)
        exercise_tokenizer(tokenizer, text_of(""));
    step(model);
    gander_model_free(model);
}
