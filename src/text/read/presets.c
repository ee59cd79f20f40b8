#include "text/read/builder.h"

/* The letters that have a case, as DeepSeek V2 lists them. They are written as numbers because an
 * editor that normalises Unicode would change some. */
#define CASED_LETTERS                                                                           \
    "A-Za-z\\x{b5}\\x{c0}-\\x{d6}\\x{d8}-\\x{f6}\\x{f8}-\\x{1ba}\\x{1bc}-\\x{1bf}"              \
    "\\x{1c4}-\\x{293}\\x{295}-\\x{2af}\\x{370}-\\x{373}\\x{376}\\x{377}\\x{37b}-\\x{37d}"      \
    "\\x{37f}\\x{386}\\x{388}-\\x{38a}\\x{38c}\\x{38e}-\\x{3a1}\\x{3a3}-\\x{3f5}"               \
    "\\x{3f7}-\\x{481}\\x{48a}-\\x{52f}\\x{531}-\\x{556}\\x{10a0}-\\x{10c5}\\x{13a0}-\\x{13f5}" \
    "\\x{13f8}-\\x{13fd}\\x{1c90}-\\x{1cba}\\x{1cbd}-\\x{1cbf}\\x{1d00}-\\x{1d2b}"              \
    "\\x{1d6b}-\\x{1d77}\\x{1d79}-\\x{1d9a}\\x{1e00}-\\x{1f15}\\x{1f18}-\\x{1f1d}"              \
    "\\x{1f20}-\\x{1f45}\\x{1f48}-\\x{1f4d}\\x{1f50}-\\x{1f57}\\x{1f59}\\x{1f5b}\\x{1f5d}"      \
    "\\x{1f5f}-\\x{1f7d}\\x{1f80}-\\x{1fb4}\\x{1fb6}-\\x{1fbc}\\x{1fbe}\\x{1fc2}-\\x{1fc4}"     \
    "\\x{1fc6}-\\x{1fcc}\\x{1fd0}-\\x{1fd3}\\x{1fd6}-\\x{1fdb}\\x{1fe0}-\\x{1fec}"              \
    "\\x{1ff2}-\\x{1ff4}\\x{1ff6}-\\x{1ffc}\\x{2102}\\x{2107}\\x{210a}-\\x{2113}\\x{2115}"      \
    "\\x{2119}-\\x{211d}\\x{2124}\\x{2126}\\x{2128}\\x{212a}-\\x{212d}\\x{212f}-\\x{2134}"      \
    "\\x{2139}\\x{213c}-\\x{213f}\\x{2145}-\\x{2149}\\x{214e}\\x{2183}\\x{2184}"                \
    "\\x{2c00}-\\x{2c7b}\\x{2c7e}-\\x{2ce4}\\x{2ceb}-\\x{2cee}\\x{2cf2}\\x{2cf3}"               \
    "\\x{a640}-\\x{a66d}\\x{a680}-\\x{a69b}\\x{a722}-\\x{a76f}\\x{a771}-\\x{a787}"              \
    "\\x{a78b}-\\x{a78e}\\x{ab70}-\\x{abbf}\\x{fb00}-\\x{fb06}\\x{fb13}-\\x{fb17}"              \
    "\\x{ff21}-\\x{ff3a}\\x{ff41}-\\x{ff5a}\\x{10400}-\\x{1044f}\\x{104b0}-\\x{104d3}"          \
    "\\x{104d8}-\\x{104fb}\\x{10c80}-\\x{10cb2}\\x{10cc0}-\\x{10cf2}\\x{118a0}-\\x{118df}"      \
    "\\x{1e900}-\\x{1e943}"
#define WIDE_PUNCTUATION \
    "\\x{ff01}-\\x{ff0f}\\x{ff1a}-\\x{ff5e}\\x{2018}-\\x{201f}\\x{3000}-\\x{3002}"

#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define BLANKS "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

/* Llama 3 and Qwen differ only in what they count as a letter, and in how they cut numbers. */
#define WORD(letter) "[^\\r\\n\\p{L}\\p{N}]?[" letter "]+"
#define SYMBOLS(letter) " ?[^\\s" letter "\\p{N}]+[\\r\\n]*"
#define WORDS(letter, number) CONTRACTION "|" WORD(letter) "|" number "|" SYMBOLS(letter) "|" BLANKS

/* Tekken, GPT-4o and Kimi end a word where lower case gives way to upper. Letters without a case,
 * and marks, count as both. */
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define CASED_WORD(upper, lower, suffix) \
    LEAD upper "*" lower "+" suffix "|" LEAD upper "+" lower "*" suffix
#define CASED_WORDS(suffix, number) \
    CASED_WORD(UPPER, LOWER, suffix) "|" number "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|" BLANKS

/* Kimi leaves Han out of those classes. PCRE2 cannot subtract one class from another, so these
 * negate a list of everything that is left out. */
#define NO_WORD "\\p{Han}\\p{N}\\p{P}\\p{S}\\p{Z}\\p{C}"
#define KIMI_WORD \
    CASED_WORD("[^\\p{Ll}" NO_WORD "]", "[^\\p{Lu}\\p{Lt}" NO_WORD "]", CONTRACTION "?")

#define HAN_AND_KANA "[\\x{4e00}-\\x{9fa5}\\x{3040}-\\x{30ff}]+"
#define EASTERN_SCRIPTS "[\\x{800}-\\x{9fa5}\\x{ac00}-\\x{d7ff}]+"
#define BLOOM_WORDS " ?[^(\\s|.,!?\\x{2026}\\x{3002}\\x{ff0c}\\x{3001}\\x{964}\\x{6d4}\\x{60c})]+"
#define YOUTU_SCRIPTS                                                                             \
    "[\\x{ac00}-\\x{d7a3}\\x{3131}-\\x{318e}]+|"                                                  \
    "[\\x{ff01}\\x{2026}\\x{201c}\\x{201d}\\x{2018}\\x{2019}\\x{2014}\\x{ff1a}\\x{ff1b}\\x{ff0c}" \
    "\\x{3001}-\\x{303f}\\x{fe30}-\\x{fe4f}]+|[\\x{3105}-\\x{312f}]+|" HAN_AND_KANA

#define DEEPSEEK_V3_WORDS                          \
    "[!-/:-@\\[-`{-~][A-Za-z]+|"                   \
    "[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+|" \
    " ?[\\p{P}\\p{S}]+[\\r\\n]*|" BLANKS

static const SplitPreset presets[] = {
    {{"gpt-2", "phi-2", "gigachat", "a.x-4.0", "mellum", "trillion", "exaone4", "jais",
      "granite-docling"},
     {GPT2_WORDS}},
    {{"olmo", "mpt", "gpt-neox"}, {GPT2_WORDS}, .nfc = true},
    {{"smollm", "starcoder", "refact", "minerva-7b", "exaone", "codeshell", "command-r", "mellum2"},
     {"\\p{N}", GPT2_WORDS}},
    {{"llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "jina-v5-nano"},
     {WORDS("\\p{L}", "\\p{N}{1,3}")},
     .add_bos = true,
     .ignore_merges = true},
    {{"qwen2", "deepseek-r1-qwen", "f2llmv2"}, {WORDS("\\p{L}", "\\p{N}")}, .nfc = true},
    {{"qwen35"}, {WORDS("\\p{L}\\p{M}", "\\p{N}")}, .nfc = true},
    {{"deepseek-llm"},
     {
         "[\\r\\n]",
         ("\\s?[" CASED_LETTERS "]+"),
         ("\\s?[!-/:-~" WIDE_PUNCTUATION "]+"),
         "\\s+$",
         EASTERN_SCRIPTS,
         "\\p{N}",
     },
     .add_bos = true},
    {{"deepseek-v3"}, {"\\p{N}{1,3}", HAN_AND_KANA, (DEEPSEEK_V3_WORDS)}, .add_bos = true},
    {{"joyai-llm", "hunyuan-dense"}, {"\\p{N}{1,3}", HAN_AND_KANA, (DEEPSEEK_V3_WORDS)}},
    {{"deepseek-coder"}, {"[\\r\\n]", "\\s?\\p{L}+", "\\s?\\p{P}+", EASTERN_SCRIPTS, "\\p{N}"}},
    {{"tekken", "pixtral"}, {CASED_WORDS("", "\\p{N}")}, .add_bos = true, .ignore_merges = true},
    {{"tekken-num3"},
     {CASED_WORDS("", "\\p{N}{1,3}(?=(?:\\p{N}{3})*+(?!\\p{N}))|\\p{N}{1,2}")},
     .add_bos = true,
     .ignore_merges = true},
    {{"kimi-k2"},
     {"\\p{Han}+|" KIMI_WORD "|\\p{N}{1,3}|" SYMBOLS("\\p{L}") "|" BLANKS},
     .ignore_merges = true},
    {{"glm4", "glm5"}, {WORDS("\\p{L}", "\\p{N}{1,3}")}, .ignore_merges = true},
    {{"dbrx", "smaug-bpe", "chatglm-bpe"}, {WORDS("\\p{L}", "\\p{N}{1,3}")}},
    {{"lfm2"}, {WORDS("\\p{L}", "\\p{N}{1,3}")}, .add_bos = true},
    {{"kormo", "megrez", "stablelm2", "hunyuan", "solar-open", "grok-2", "domyn-edge", "bailingmoe",
      "bailingmoe2", "llada-moe"},
     {WORDS("\\p{L}", "\\p{N}")}},
    {{"gpt-4o", "llama4", "kanana2", "talkie", "minimax-m2"},
     {CASED_WORDS(CONTRACTION "?", "\\p{N}{1,3}")}},
    {{"youtu"}, {(YOUTU_SCRIPTS), (CASED_WORDS(CONTRACTION "?", "\\p{N}"))}, .ignore_merges = true},
    {{"minicpm5"}, {"\\p{N}{1,3}", (WORDS("\\p{L}", "\\p{N}+"))}, .ignore_merges = true},
    {{"seed-coder"}, {CONTRACTION "|" WORD("\\p{L}") "|\\p{N}| ?[^\\s\\p{L}\\p{N}]+|" BLANKS}},
    {{"ufakzeka"}, {WORD("\\p{L}") "|\\p{N}|" SYMBOLS("\\p{L}") "|" BLANKS}},
    {{"poro-chat", "bloom", "gpt3-finnish"}, {BLOOM_WORDS}},
    {{"viking"}, {BLOOM_WORDS, "\\p{N}"}},
    {{"superbpe"}, {"\\p{N}+", "(?=(?:\\d{3})++(?!\\d))"}},
    {{"falcon"}, {"[\\p{P}$+<=>^~|`]+", GPT2_WORDS, "[0-9]{3}"}},
    {{"default"}, {"[\\p{P}$+<=>^~|]+", GPT2_WORDS, "\\p{N}+", "[0-9]{3}"}},
};

const SplitPreset *split_preset_at(size_t index)
{
    return index < COUNT_OF(presets) ? &presets[index] : NULL;
}

const SplitPreset *split_preset_find(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(presets); i++)
        for (size_t n = 0; n < PRESET_NAMES && presets[i].names[n]; n++)
            if (strcmp(presets[i].names[n], name) == 0)
                return &presets[i];
    return NULL;
}

gander_status split_preset_add_steps(const SplitPreset *preset, bool leading_space, Steps *steps,
                                     gander_error *err)
{
    if (leading_space)
        TRY(steps_add_leading_space(steps, err));
    for (size_t i = 0; i < PRESET_SPLITS && preset->splits[i]; i++)
        TRY(steps_add_split(steps, preset->splits[i], err));
    return GANDER_OK;
}
