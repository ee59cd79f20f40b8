/* What a model drafts with: a head in its own file, a head in another, or a smaller model. */
#include "runtime/model.h"

#include "models/blocks/draft_head.h"
#include "text/tokenizer.h"

#include <string.h>

gander_status check_draft_options(const gander_model_options *options, gander_error *err)
{
    if (options->draft_tokens > LONGEST_DRAFT)
        return FAIL(err, GANDER_ERROR_ARGUMENT, "a draft has at most %d tokens, not %zu",
                    LONGEST_DRAFT, options->draft_tokens);
    if (options->draft && !*options->draft)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "the draft is auto, head, ngram, none or a model's name");
    return GANDER_OK;
}

gander_status choose_draft_source(gander_model *model, const gander_model_options *options,
                                  Checkpoint *named, Checkpoint **head_file, gander_error *err)
{
    Network *network = &model->network;
    const char *name = options->draft ? options->draft : "auto";
    model->draft.n_tokens = options->draft_tokens;
    if (named)
        return is_draft_head_file(named) ? error_at(err, draft_head_bind(network, named, err), name)
                                         : GANDER_OK;
    if (strcmp(name, "head") == 0)
        return error_at(err, draft_head_find(network, head_file, err),
                        checkpoint_name(network->checkpoint));
    /* The model runs without its head, so one that does not fit is only passed over. */
    if (strcmp(name, "auto") == 0 &&
        draft_head_find(network, head_file, NULL) == GANDER_ERROR_MEMORY)
        return FAIL_MEMORY(err);
    model->draft.uses_ngrams =
        strcmp(name, "none") != 0 && !(network->draft_head && options->draft_tokens);
    return GANDER_OK;
}

static Text spelling_of(const gander_tokenizer *tokenizer, int32_t token)
{
    Text text = {""};
    if (!tokenizer_is_padding(tokenizer, token) && !tokenizer_is_special(tokenizer, token))
        text.bytes = gander_token_bytes(tokenizer, token, &text.length);
    return text;
}

/* Models of one family pad their vocabularies to different sizes, and some have a few more special
 * tokens. So with tokenizers at hand, only the ordinary tokens must agree. */
gander_status check_draft_model(const gander_model *model, const gander_model *draft,
                                gander_error *err)
{
    if (has_encoder(draft))
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "an encoder-decoder cannot draft; use a smaller model of the same family");
    size_t ours = model->info.vocabulary, theirs = draft->info.vocabulary;
    bool has_tokenizers = model->tokenizer && draft->tokenizer;
    for (int32_t token = 0; has_tokenizers && (size_t)token < min_size(ours, theirs); token++) {
        Text a = spelling_of(model->tokenizer, token), b = spelling_of(draft->tokenizer, token);
        if (a.length && b.length && !text_equals(a, b))
            return FAIL(err, GANDER_ERROR_ARGUMENT,
                        "it has another vocabulary: its token %d is \"%.*s\", but the model's is "
                        "\"%.*s\"; draft with a smaller model of the same family",
                        token, TEXT_SHOWN(b), TEXT_SHOWN(a));
    }
    size_t slack = has_tokenizers ? ours / 64 : 0;
    if (max_size(ours, theirs) - min_size(ours, theirs) > slack)
        return FAIL(err, GANDER_ERROR_ARGUMENT,
                    "its vocabulary has %zu tokens, but the model's has %zu; draft with a smaller "
                    "model of the same family",
                    theirs, ours);
    return GANDER_OK;
}
