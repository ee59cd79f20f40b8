/* Files spell the same pattern in many ways, so steps are compared by what they make of probes:
 * every character of the basic plane, and jumbles of the fragments that patterns tell apart. */
#include "text/recognize.h"

#include "text/write_gguf.h"

enum { N_JUMBLES = 4096, LONGEST_JUMBLE = 8, PLANE_SIZE = 0x10000, RUN = 64 };

static const char *const fragments[] = {
    "a",      "word", "Z",    "Word",   "\u00e9",   "\u0301",     "\u044f", "\u4e2d", "\u304b",
    "\ud55c", "1",    "23",   "456",    "\u0663",   "'",          "'s",     "'LL",    "'re",
    ".",      "!?",   "/",    "_",      "$",        "\uff01",     " ",      " ",      "  ",
    "\t",     "\n",   "\r\n", "\u00a0", SPACE_MARK, "\U0001f986", "`",      "7890",
};

static void stir(uint64_t *hash, uint64_t value)
{
    *hash = (*hash ^ value) * 0x100000001b3; /* FNV-1a */
}

static gander_status hash_piece(void *self, Piece piece, gander_error *err)
{
    (void)err;
    stir(self, piece.text.length << 8);
    for (size_t i = 0; i < piece.text.length; i++)
        stir(self, (uint8_t)piece.text.bytes[i]);
    return GANDER_OK;
}

static void make_jumble(size_t number, TextBuffer *out)
{
    uint64_t state = number;
    for (size_t i = 0; i <= number / 2 % LONGEST_JUMBLE; i++) {
        state = state * 6364136223846793005 + 1442695040888963407; /* Knuth's MMIX generator */
        append_string(out, fragments[(state >> 33) % COUNT_OF(fragments)]);
    }
}

static void make_run(size_t number, TextBuffer *out)
{
    for (size_t code = number * RUN; code < (number + 1) * RUN; code++)
        if (code < 0xd800 || code > 0xdfff)
            utf8_append(out, (int32_t)code);
}

static gander_status fingerprint(const gander_tokenizer *t, uint64_t *hash, gander_error *err)
{
    StepChain normalizer, pre_tokenizer;
    Stage last = step_chain_start(&pre_tokenizer, &t->pre_tokenizer, (Stage){hash_piece, hash});
    Stage first = step_chain_start(&normalizer, &t->normalizer, last);
    TextBuffer probe = {0};
    gander_status status = GANDER_OK;
    *hash = 0;
    for (size_t i = 0; status == GANDER_OK && i < N_JUMBLES + PLANE_SIZE / RUN; i++) {
        probe.length = 0;
        if (i < N_JUMBLES)
            make_jumble(i, &probe);
        else
            make_run(i - N_JUMBLES, &probe);
        Piece piece = {text_buffer_view(&probe), .is_first = i % 2};
        status = probe.failed ? FAIL_MEMORY(err) : stage_give(first, piece, 0, probe.length, err);
    }
    free(probe.bytes);
    step_chain_free(&normalizer);
    step_chain_free(&pre_tokenizer);
    return status;
}

static gander_status add_steps(Builder *builder, TokenizerKind kind, const Pipeline *p)
{
    gander_tokenizer *t = builder->tokenizer;
    if (p->nfc)
        TRY(steps_add_nfc(&t->normalizer, builder->err));
    if (kind == TOKENIZER_SENTENCEPIECE)
        return builder_add_space_steps(builder, &t->normalizer, p->spaces);
    if (!p->preset)
        return GANDER_OK;
    return split_preset_add_steps(p->preset, p->leading_space, &t->pre_tokenizer, builder->err);
}

static gander_status fingerprint_choice(TokenizerKind kind, const Pipeline *p, uint64_t *hash,
                                        gander_error *err)
{
    Builder builder = {tokenizer_create(), .err = err};
    gander_status status = builder.tokenizer ? add_steps(&builder, kind, p) : FAIL_MEMORY(err);
    if (status == GANDER_OK)
        status = fingerprint(builder.tokenizer, hash, err);
    gander_tokenizer_free(builder.tokenizer);
    return status;
}

/* Steps through all that GGUF can state for a kind of tokenizer. False after the last. */
static bool choice_at(TokenizerKind kind, size_t index, Pipeline *p)
{
    if (kind == TOKENIZER_SENTENCEPIECE) {
        p->spaces = (SpaceRules){(SpacePrefix)(index / 4), index & 1, index & 2};
        return index / 4 <= PREFIX_NEVER;
    }
    if (kind == TOKENIZER_WORLD)
        return index == 0;
    p->leading_space = index & 1;
    return (p->preset = split_preset_at(index / 2));
}

static gander_status read_normal_form(const Steps *steps, bool *nfc, gander_error *err)
{
    static const char *const names[] = {"NFC", "NFD", "NFKC", "NFKD"};
    for (const Step *step = steps->items; step < steps->items + steps->count; step++) {
        if (step->kind == STEP_NORMALIZE && step->form != FORM_NFC)
            return FAIL_INEXPRESSIBLE(err, "the normaliser %s", names[step->form]);
        *nfc |= step->kind == STEP_NORMALIZE;
    }
    return GANDER_OK;
}

static bool has_prefix(const gander_tokenizer *t)
{
    const Steps *both[] = {&t->normalizer, &t->pre_tokenizer};
    for (size_t i = 0; i < COUNT_OF(both); i++)
        for (const Step *step = both[i]->items; step < both[i]->items + both[i]->count; step++)
            if (step->kind == STEP_PREFIX)
                return true;
    return false;
}

gander_status recognize_pipeline(const gander_tokenizer *tokenizer, Pipeline *out,
                                 gander_error *err)
{
    Pipeline choice = {0};
    uint64_t wanted, hash;
    bool found = false, differs_in_merges = false;
    if (tokenizer->kind != TOKENIZER_WORLD)
        TRY(read_normal_form(&tokenizer->normalizer, &choice.nfc, err));
    TRY(fingerprint(tokenizer, &wanted, err));
    for (size_t i = 0; choice_at(tokenizer->kind, i, &choice); i++) {
        if (found && (!choice.preset || choice.preset->nfc != choice.nfc))
            continue; /* Only a preset that also implies the normaliser would be better. */
        if (choice.leading_space && !has_prefix(tokenizer))
            continue;
        TRY(fingerprint_choice(tokenizer->kind, &choice, &hash, err));
        if (hash != wanted)
            continue;
        if (tokenizer->bpe.ignore_merges != (choice.preset && choice.preset->ignore_merges)) {
            differs_in_merges = true;
            continue;
        }
        *out = choice;
        found = true;
        if (!choice.preset || choice.preset->nfc == choice.nfc)
            break;
    }
    if (found)
        return GANDER_OK;
    return FAIL_INEXPRESSIBLE(err, "this tokenizer's %s",
                              differs_in_merges ? "ignore_merges with its pre_tokenizer"
                                                : "normalizer or pre_tokenizer");
}
