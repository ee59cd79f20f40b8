#include "format/save.h"
#include "text/gguf_keys.h"
#include "text/read/builder.h"

/* Records that GGUF has no way to state what the literal `format` and its arguments name. */
#define FAIL_INEXPRESSIBLE(err, format, ...)                                                     \
    FAIL(err, GANDER_ERROR_UNSUPPORTED,                                                          \
         "GGUF cannot express " format "; pass another tokenizer with --tokenizer FILE, or run " \
         "the model as it is, with --type",                                                      \
         __VA_ARGS__)

typedef struct Pipeline {
    bool nfc;
    const SplitPreset *preset; /* This and the next are for a byte-level tokenizer. */
    bool leading_space;
    SpaceRules spaces; /* For SentencePiece. */
    Text character_map;
} Pipeline;

/* GGUF stores no normaliser or pre-tokenizer, only a choice among known ones, so the choice that
 * behaves like this tokenizer must be found. Files spell one pattern in many ways. So steps are
 * compared by a hash of what they make of probes: every character of the basic plane, and random
 * strings of the fragments that patterns tell apart. */

enum { N_RANDOM_PROBES = 4096, MOST_FRAGMENTS = 8, PLANE_SIZE = 0x10000, RUN = 64 };

static const char *const fragments[] = {
    "a",      "word", "Z",    "Word",   "\u00e9",   "\u0301",     "\u044f", "\u4e2d", "\u304b",
    "\ud55c", "1",    "23",   "456",    "\u0663",   "'",          "'s",     "'LL",    "'re",
    ".",      "!?",   "/",    "_",      "$",        "\uff01",     " ",      " ",      "  ",
    "\t",     "\n",   "\r\n", "\u00a0", SPACE_MARK, "\U0001f986", "`",      "7890",
};

static void mix_into(uint64_t *hash, uint64_t value)
{
    *hash = (*hash ^ value) * 0x100000001b3; /* FNV-1a */
}

static gander_status hash_piece(void *self, Piece piece, gander_error *err)
{
    (void)err;
    mix_into(self, piece.text.length << 8);
    for (size_t i = 0; i < piece.text.length; i++)
        mix_into(self, (uint8_t)piece.text.bytes[i]);
    return GANDER_OK;
}

static void make_random_probe(size_t number, TextBuffer *out)
{
    uint64_t state = number;
    for (size_t i = 0; i <= number / 2 % MOST_FRAGMENTS; i++) {
        state = state * 6364136223846793005 + 1442695040888963407; /* Knuth's MMIX generator */
        append_string(out, fragments[(state >> 33) % COUNT_OF(fragments)]);
    }
}

static void make_range_probe(size_t number, TextBuffer *out)
{
    for (size_t code = number * RUN; code < (number + 1) * RUN; code++)
        if (code < 0xd800 || code > 0xdfff)
            utf8_append(out, (int32_t)code);
}

static gander_status hash_behaviour(const gander_tokenizer *t, uint64_t *hash, gander_error *err)
{
    StepChain normalizer, pre_tokenizer;
    Stage last = step_chain_start(&pre_tokenizer, &t->pre_tokenizer, (Stage){hash_piece, hash});
    Stage first = step_chain_start(&normalizer, &t->normalizer, last);
    TextBuffer probe = {0};
    gander_status status = GANDER_OK;
    *hash = 0;
    for (size_t i = 0; status == GANDER_OK && i < N_RANDOM_PROBES + PLANE_SIZE / RUN; i++) {
        probe.length = 0;
        if (i < N_RANDOM_PROBES)
            make_random_probe(i, &probe);
        else
            make_range_probe(i - N_RANDOM_PROBES, &probe);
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
    TRY(steps_add_map(&t->normalizer, p->character_map, builder->err));
    if (p->nfc)
        TRY(steps_add_nfc(&t->normalizer, builder->err));
    if (kind == TOKENIZER_SENTENCEPIECE)
        return builder_add_space_steps(builder, &t->normalizer, p->spaces);
    if (!p->preset)
        return GANDER_OK;
    return split_preset_add_steps(p->preset, p->leading_space, &t->pre_tokenizer, builder->err);
}

static gander_status hash_choice(TokenizerKind kind, const Pipeline *p, uint64_t *hash,
                                 gander_error *err)
{
    Builder builder = {tokenizer_create(), .err = err};
    gander_status status = builder.tokenizer ? add_steps(&builder, kind, p) : FAIL_MEMORY(err);
    if (status == GANDER_OK)
        status = hash_behaviour(builder.tokenizer, hash, err);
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

static gander_status recognize_pipeline(const gander_tokenizer *tokenizer, Pipeline *out,
                                        gander_error *err)
{
    Pipeline choice = {0};
    uint64_t wanted, hash;
    bool found = false, differs_in_merges = false;
    if (tokenizer->kind != TOKENIZER_WORLD)
        TRY(read_normal_form(&tokenizer->normalizer, &choice.nfc, err));
    if (tokenizer->normalizer.count && tokenizer->normalizer.items->kind == STEP_MAP)
        choice.character_map = tokenizer->normalizer.items->text;
    TRY(hash_behaviour(tokenizer, &wanted, err));
    for (size_t i = 0; choice_at(tokenizer->kind, i, &choice); i++) {
        if (found && (!choice.preset || choice.preset->nfc != choice.nfc))
            continue; /* Only a preset that also implies the normaliser would be better. */
        if (choice.leading_space && !has_prefix(tokenizer))
            continue;
        TRY(hash_choice(tokenizer->kind, &choice, &hash, err));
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

/* ---- Writing the keys ---- */

typedef struct Writer {
    GgufHeader *header;
    const gander_tokenizer *tokenizer;
    const Vocabulary *vocabulary;
    size_t rows;
    TextBuffer scratch;
    gander_error *err;
} Writer;

static Setting text_setting(Text text)
{
    return (Setting){SETTING_STRING, text.length, .string = text.bytes};
}

static void add_scratch(Writer *w)
{
    gguf_add_item(w->header, text_setting(text_buffer_view(&w->scratch)));
    w->scratch.length = 0;
}

static PieceType type_of(const Writer *w, int32_t id)
{
    const Bpe *bpe = &w->tokenizer->bpe;
    TokenKind kind = vocabulary_kind(w->vocabulary, id);
    Text text = vocabulary_text(w->vocabulary, id);
    bool is_piece = w->tokenizer->kind == TOKENIZER_SENTENCEPIECE;
    if (kind == TOKEN_PADDING)
        return PIECE_UNUSED;
    if (is_piece && id == bpe->unknown)
        return PIECE_UNKNOWN;
    if (kind != TOKEN_NORMAL)
        return kind == TOKEN_SPECIAL ? PIECE_CONTROL : PIECE_USER_DEFINED;
    bool is_byte = is_piece && text.length == 1 && bpe->byte_ids[(uint8_t)*text.bytes] == id;
    return is_byte ? PIECE_BYTE : PIECE_NORMAL;
}

static void spell_token(Writer *w, int32_t id)
{
    Text text = vocabulary_text(w->vocabulary, id), key = vocabulary_key(w->vocabulary, id);
    TokenizerKind kind = w->tokenizer->kind;
    PieceType type = type_of(w, id);
    if (type == PIECE_UNUSED)
        spelling_write_padding(id, &w->scratch);
    else if (kind == TOKENIZER_WORLD && type == PIECE_NORMAL)
        spelling_write_python(text, &w->scratch);
    else if (kind == TOKENIZER_BYTE_LEVEL && type == PIECE_NORMAL && key.length)
        spelling_write_byte_level(key, &w->scratch);
    else
        text_buffer_append(&w->scratch, kind == TOKENIZER_SENTENCEPIECE && key.length ? key : text);
}

static void put_tokens(Writer *w)
{
    gguf_begin_list(w->header, KEY("tokens"), SETTING_STRING);
    for (int32_t id = 0; (size_t)id < w->rows; id++) {
        spell_token(w, id);
        add_scratch(w);
    }
    gguf_begin_list(w->header, KEY("token_type"), SETTING_INTEGER);
    for (int32_t id = 0; (size_t)id < w->rows; id++)
        gguf_add_item(w->header, (Setting){SETTING_INTEGER, .integer = type_of(w, id)});
}

enum { NO_MERGE = -1, NO_HALVES = -2 };

/* The place in the list of the merge that joins `key` at byte `cut`. */
static int32_t rank_at(const Writer *w, Text key, size_t cut)
{
    int32_t left = vocabulary_find(w->vocabulary, text_slice(key, 0, cut));
    int32_t right = left < 0 ? -1 : vocabulary_find(w->vocabulary, text_from(key, cut));
    return right < 0 ? NO_HALVES : pair_map_get(&w->tokenizer->bpe.ranks, left, right);
}

static void spell_half(Writer *w, Text key)
{
    if (w->tokenizer->kind == TOKENIZER_SENTENCEPIECE)
        text_buffer_append(&w->scratch, key);
    else
        spelling_write_byte_level(key, &w->scratch);
}

/* Writes each way to split a token that has this rank. For a tokenizer with no list of merges,
 * NO_MERGE writes every split whose halves are tokens. */
static void add_merges(Writer *w, int32_t id, int32_t rank)
{
    Text key = vocabulary_key(w->vocabulary, id);
    for (size_t cut = 1; cut < key.length; cut++) {
        if (rank_at(w, key, cut) != rank)
            continue;
        spell_half(w, text_slice(key, 0, cut));
        text_buffer_append_byte(&w->scratch, ' ');
        spell_half(w, text_from(key, cut));
        add_scratch(w);
    }
}

static void put_merges(Writer *w)
{
    const Bpe *bpe = &w->tokenizer->bpe;
    if (bpe->by_score)
        gguf_put_flag(w->header, KEY_MERGES_BY_ID, true);
    gguf_begin_list(w->header, KEY("merges"), SETTING_STRING);
    for (int32_t rank = 0; (size_t)rank < bpe->merged.count; rank++)
        add_merges(w, bpe->merged.ids[rank], rank);
    for (int32_t id = 0; bpe->by_score && (size_t)id < w->vocabulary->count; id++)
        if (vocabulary_kind(w->vocabulary, id) == TOKEN_NORMAL)
            add_merges(w, id, NO_MERGE);
}

/* Derives a token's score from its earliest merge. With scores, any two halves may make the token,
 * so the list must have every such merge. */
static gander_status score_from_merges(const Writer *w, int32_t id, double *score)
{
    Text key = vocabulary_key(w->vocabulary, id);
    int32_t first = (int32_t)w->tokenizer->bpe.merged.count;
    for (size_t cut = 1; cut < key.length; cut++) {
        int32_t rank = rank_at(w, key, cut);
        if (rank == NO_MERGE)
            return FAIL_INEXPRESSIBLE(w->err, "merges that leave out a way to make \"%.*s\"",
                                      TEXT_SHOWN(key));
        first = rank >= 0 && rank < first ? rank : first;
    }
    *score = -first;
    return GANDER_OK;
}

static bool has_added(const AddedTokens *added, int32_t id)
{
    for (size_t i = 0; i < added->count; i++)
        if (added->items[i].id == id)
            return true;
    return false;
}

static gander_status put_scores(Writer *w)
{
    /* A score other than 0 has the token looked for before normalising. */
    enum { ADDED_LATER = -1000 };
    gguf_begin_list(w->header, KEY("scores"), SETTING_REAL);
    for (int32_t id = 0; (size_t)id < w->rows; id++) {
        Setting score = {SETTING_REAL, .real = 0};
        PieceType type = type_of(w, id);
        bool by_score = w->tokenizer->bpe.by_score;
        if (type == PIECE_USER_DEFINED)
            score.real =
                by_score && has_added(&w->tokenizer->added_normalized, id) ? 0 : ADDED_LATER;
        else if (type == PIECE_NORMAL && by_score)
            score.real = w->vocabulary->tokens[id].score;
        else if (type == PIECE_NORMAL)
            TRY(score_from_merges(w, id, &score.real));
        gguf_add_item(w->header, score);
    }
    return GANDER_OK;
}

static void put_space_rules(GgufHeader *header, SpaceRules rules)
{
    gguf_put_flag(header, KEY("add_space_prefix"), rules.prefix != PREFIX_NEVER);
    gguf_put_flag(header, KEY("remove_extra_whitespaces"), rules.squeeze);
    if (rules.prefix == PREFIX_FIRST)
        gguf_put_string(header, KEY("metaspace.prepend_scheme"), "first");
    else if (rules.unless_present)
        gguf_put_string(header, KEY("metaspace.prepend_scheme"), "always");
}

/* Scores cannot give the order of Gemma 4's merges, so GGUF has a model for it that lists them. */
static bool is_gemma4(const gander_tokenizer *t, const Pipeline *p)
{
    return t->kind == TOKENIZER_SENTENCEPIECE && !t->bpe.by_score && !p->nfc &&
           p->spaces.prefix == PREFIX_NEVER && !p->spaces.squeeze &&
           trie_longest(&t->added.by_spelling, text_of("<turn|>")).length == strlen("<turn|>");
}

static gander_status put_model(Writer *w)
{
    static const char *const names[] = {[TOKENIZER_WORLD] = "rwkv",
                                        [TOKENIZER_BYTE_LEVEL] = "gpt2",
                                        [TOKENIZER_SENTENCEPIECE] = "llama"};
    Pipeline pipeline = {0};
    TRY(recognize_pipeline(w->tokenizer, &pipeline, w->err));
    bool is_gemma = is_gemma4(w->tokenizer, &pipeline);
    gguf_put_string(w->header, KEY("model"),
                    w->tokenizer->unigram.is_used ? "t5"
                    : is_gemma                    ? "gemma4"
                                                  : names[w->tokenizer->kind]);
    if (pipeline.character_map.length)
        gguf_put_bytes(w->header, KEY("precompiled_charsmap"), pipeline.character_map);
    if (pipeline.nfc != (pipeline.preset && pipeline.preset->nfc))
        gguf_put_flag(w->header, KEY("normalizer.nfc"), pipeline.nfc);
    bool prefixes =
        w->tokenizer->kind == TOKENIZER_SENTENCEPIECE && pipeline.spaces.prefix != PREFIX_NEVER;
    if (w->tokenizer->strips_space != prefixes)
        gguf_put_flag(w->header, KEY_STRIPS_SPACE, w->tokenizer->strips_space);
    put_tokens(w);
    if (is_gemma) {
        gguf_put_flag(w->header, KEY("add_space_prefix"), false);
        if (!w->tokenizer->before.count)
            gguf_put_flag(w->header, KEY_ADDS_BOS, false);
        put_merges(w);
        return GANDER_OK;
    }
    if (w->tokenizer->kind == TOKENIZER_SENTENCEPIECE) {
        put_space_rules(w->header, pipeline.spaces);
        return put_scores(w);
    }
    if (pipeline.preset) {
        gguf_put_string(w->header, KEY("pre"), pipeline.preset->names[0]);
        gguf_put_flag(w->header, KEY("add_space_prefix"), pipeline.leading_space);
        put_merges(w);
    }
    return GANDER_OK;
}

static uint8_t flags_of(const Writer *w, const AddedToken *token, bool is_normalized)
{
    const gander_tokenizer *t = w->tokenizer;
    /* SentencePiece's own symbols are told by their score, and are not normalised again. */
    bool is_symbol = t->bpe.by_score && !token->special &&
                     vocabulary_key(w->vocabulary, token->id).length &&
                     w->vocabulary->tokens[token->id].score == 0;
    return (uint8_t)((token->lstrip ? FLAG_LSTRIP : 0) | (token->rstrip ? FLAG_RSTRIP : 0) |
                     (token->single_word ? FLAG_SINGLE_WORD : 0) |
                     (is_normalized && t->normalizer.count && !is_symbol ? FLAG_NORMALIZED : 0));
}

static gander_status put_token_flags(const Writer *w)
{
    const AddedTokens *both[] = {&w->tokenizer->added, &w->tokenizer->added_normalized};
    uint8_t *flags = mem_alloc(max_size(w->rows, w->vocabulary->count), 1), any = 0;
    if (!flags)
        return FAIL_MEMORY(w->err);
    for (size_t i = 0; i < COUNT_OF(both); i++)
        for (size_t at = 0; at < both[i]->count; at++)
            any |= flags[both[i]->items[at].id] = flags_of(w, &both[i]->items[at], i == 1);
    if (any)
        gguf_begin_list(w->header, KEY_TOKEN_FLAGS, SETTING_INTEGER);
    for (size_t id = 0; any && id < w->rows; id++)
        gguf_add_item(w->header, (Setting){SETTING_INTEGER, .integer = flags[id]});
    free(flags);
    return GANDER_OK;
}

static void put_id(const Writer *w, const char *key, int32_t id)
{
    if (id >= 0 && (size_t)id < w->rows)
        gguf_put_integer(w->header, key, id);
}

static gander_status put_frame(const Writer *w, const char *key, const IdList *frame, int32_t id)
{
    if (frame->count > 1 || (frame->count == 1 && frame->ids[0] != id))
        return FAIL_INEXPRESSIBLE(w->err, "a post_processor that adds %s",
                                  "tokens other than one BOS and one EOS");
    gguf_put_flag(w->header, key, frame->count);
    return GANDER_OK;
}

/* GGUF has keys for two end tokens besides the EOS, and readers add the usual ones by their
 * spelling. Where that would give too few or too many, gander writes its own list. */
static void put_ends(const Writer *w)
{
    const gander_tokenizer *t = w->tokenizer;
    int32_t turn = -1, message = -1;
    for (const int32_t *id = t->ends.ids; id != END_OF(t->ends.ids, t->ends.count); id++)
        if (*id != t->eos && *id != turn && message < 0)
            *(turn < 0 ? &turn : &message) = *id;
    put_id(w, KEY("eos_token_id"), t->eos);
    put_id(w, KEY("eot_token_id"), turn);
    put_id(w, KEY("eom_token_id"), message);
    bool needs_list = false;
    for (int32_t id = 0; t->kind != TOKENIZER_WORLD && (size_t)id < w->vocabulary->count; id++) {
        bool is_read =
            id == t->eos || id == turn || id == message || is_usual_end(w->vocabulary, id);
        needs_list |= is_read != tokenizer_is_end(t, id);
    }
    if (needs_list)
        gguf_begin_list(w->header, KEY_ENDS, SETTING_INTEGER);
    for (size_t i = 0; needs_list && i < t->ends.count; i++)
        gguf_add_item(w->header, (Setting){SETTING_INTEGER, .integer = t->ends.ids[i]});
}

static int32_t named_id(const Writer *w, size_t which)
{
    Text name = w->tokenizer->chat.named_tokens[which];
    for (int32_t id = 0; name.length && (size_t)id < w->vocabulary->count; id++)
        if (text_equals(vocabulary_text(w->vocabulary, id), name))
            return id;
    return -1;
}

/* Readers take the named tokens from their ids. But a folder can have a BOS and yet give its
 * template none, so they are written out where they differ. */
static void put_named_tokens(const Writer *w, const int32_t ids[N_NAMED_TOKENS])
{
    Text names[N_NAMED_TOKENS];
    bool differ = false;
    for (size_t i = 0; i < N_NAMED_TOKENS; i++) {
        names[i] = w->tokenizer->chat.named_tokens[i];
        names[i] = names[i].bytes ? names[i] : text_of("");
        differ |= !text_equals(names[i], vocabulary_text(w->vocabulary, ids[i]));
    }
    if (differ)
        gguf_begin_list(w->header, KEY_NAMED_TOKENS, SETTING_STRING);
    for (size_t i = 0; differ && i < N_NAMED_TOKENS; i++)
        gguf_add_item(w->header, text_setting(names[i]));
}

static void put_chat(const Writer *w)
{
    const gander_tokenizer *t = w->tokenizer;
    const ChatSettings *chat = &t->chat;
    const int32_t ids[N_NAMED_TOKENS] = {
        [NAMED_BOS] = t->bos,
        [NAMED_EOS] = t->eos,
        [NAMED_UNKNOWN] = t->bpe.unknown >= 0 ? t->bpe.unknown : named_id(w, NAMED_UNKNOWN),
        [NAMED_PADDING] = named_id(w, NAMED_PADDING),
        [NAMED_SEPARATOR] = named_id(w, NAMED_SEPARATOR),
    };
    put_id(w, KEY("unknown_token_id"), ids[NAMED_UNKNOWN]);
    put_id(w, KEY("padding_token_id"), ids[NAMED_PADDING]);
    put_id(w, KEY("seperator_token_id"), ids[NAMED_SEPARATOR]);
    put_named_tokens(w, ids);
    if (chat->source.length)
        gguf_put(w->header, "tokenizer.chat_template", text_setting(chat->source));
    if (chat->tool_source.length)
        gguf_put(w->header, "tokenizer.chat_template.tool_use", text_setting(chat->tool_source));
}

/* Fine-tunes often add a token for padding, and no row for it. Such tokens can be left out, since
 * the model can neither read nor write them. */
static bool needs_more_rows(const Writer *w)
{
    const gander_tokenizer *t = w->tokenizer;
    for (int32_t id = (int32_t)w->rows; (size_t)id < w->vocabulary->count; id++)
        if (vocabulary_kind(w->vocabulary, id) != TOKEN_SPECIAL || id == t->bos ||
            tokenizer_is_end(t, id))
            return true;
    return false;
}

static gander_status put_tokenizer(Writer *w)
{
    const gander_tokenizer *t = w->tokenizer;
    if (needs_more_rows(w))
        return FAIL_INEXPRESSIBLE(w->err, "%zu tokens for a model whose vocabulary has %zu",
                                  w->vocabulary->count, w->rows);
    TRY(put_model(w));
    TRY(put_token_flags(w));
    TRY(put_frame(w, KEY("add_bos_token"), &t->before, t->bos));
    TRY(put_frame(w, KEY("add_eos_token"), &t->after, t->eos));
    put_id(w, KEY("bos_token_id"), t->bos);
    put_ends(w);
    put_chat(w);
    return text_buffer_status(&w->scratch, w->err);
}

gander_status write_gguf_tokenizer(GgufHeader *header, const gander_tokenizer *tokenizer,
                                   size_t rows, gander_error *err)
{
    /* GGUF can append only the EOS. Qwen3-Embedding appends another of its end tokens, so that one
     * becomes the EOS. The ends, and the names that a template sees, stay as they are. */
    gander_tokenizer written = *tokenizer;
    if (written.after.count == 1 && tokenizer_is_end(tokenizer, written.after.ids[0]))
        written.eos = written.after.ids[0];
    Writer w = {header, &written, &tokenizer->vocabulary, rows, .err = err};
    gander_status status = put_tokenizer(&w);
    free(w.scratch.bytes);
    return status;
}
