/* Opening a state file, and checking all that its header and tokens say. It may come from anyone.
 */
#include "runtime/state_format.h"

#include "format/cursor.h"

#include <inttypes.h>
#include <string.h>

#define METADATA "__metadata__."

enum { LONGEST_HEADER = 1 << 20 }; /* A model of a hundred layers needs 40 KiB. */

static gander_status check_container(const Mapping *bytes, gander_error *err)
{
    Container container;
    if (bytes->size == 0)
        return FAIL_STATE(err, "it is empty");
    if (!recognise_container(bytes, &container) || container == CONTAINER_GGUF)
        return FAIL_NOT_A_STATE(err);
    size_t length = cursor_unsigned(&(Cursor){bytes->data, bytes->size}, sizeof(uint64_t));
    if (container == CONTAINER_SAFETENSORS && length > LONGEST_HEADER)
        return FAIL_STATE(err, "its header claims %zu bytes", length);
    return GANDER_OK;
}

gander_status state_file_open(Mapping bytes, const char *name, Checkpoint **out, gander_error *err)
{
    *out = NULL;
    gander_status status = error_at(err, check_container(&bytes, err), name);
    if (status != GANDER_OK) {
        file_unmap(&bytes);
        return status;
    }
    status = checkpoint_open_bytes(bytes, name, NULL, out, err);
    bool is_advised = err && (status == GANDER_ERROR_FORMAT || status == GANDER_ERROR_UNSUPPORTED);
    char *advice =
        is_advised ? strrchr(err->message, ';') : NULL; /* That is for a model's files. */
    if (advice) {
        *advice = '\0';
        advise_on_state(err);
    }
    return status;
}

/* Empty if it is absent. */
static const char *fact(const Checkpoint *file, const char *key)
{
    const Setting *setting = checkpoint_setting(file, key);
    return setting && setting->kind == SETTING_STRING ? setting->string : "";
}

static gander_status read_number(const Checkpoint *file, const char *key, size_t *out,
                                 gander_error *err)
{
    const char *text = fact(file, key);
    bool sound = *text;
    for (*out = 0; sound && *text; text++)
        sound = *text >= '0' && *text <= '9' && !__builtin_mul_overflow(*out, 10, out) &&
                !__builtin_add_overflow(*out, *text - '0', out);
    return sound ? GANDER_OK : FAIL_STATE(err, "%s is not a whole number", key + strlen(METADATA));
}

bool is_state_file(const Checkpoint *file)
{
    return strcmp(fact(file, METADATA "format"), STATE_FORMAT) == 0;
}

gander_status state_check_version(const Checkpoint *file, gander_error *err)
{
    if (!is_state_file(file))
        return FAIL_NOT_A_STATE(err);
    size_t version;
    TRY(read_number(file, METADATA "version", &version, err));
    if (version > STATE_VERSION)
        return FAIL(err, GANDER_ERROR_UNSUPPORTED,
                    "this state file is of version %zu, but gander " GANDER_VERSION
                    " reads up to version %d; upgrade gander",
                    version, STATE_VERSION);
    return version ? GANDER_OK : FAIL_STATE(err, "its version is 0");
}

static gander_status check_origin(const gander_model *model, const Checkpoint *file,
                                  gander_error *err)
{
    const char *theirs = fact(file, METADATA "fingerprint");
    bool is_own;
    TRY(gander_model_has_fingerprint(model, strtoull(theirs, NULL, 16), &is_own, err));
    if (is_own)
        return GANDER_OK;
    uint64_t own;
    TRY(gander_model_fingerprint(model, &own, err));
    return FAIL(err, GANDER_ERROR_ARGUMENT,
                "this state is from another model (%.32s with fingerprint %.16s, but this is %s "
                "with %016" PRIx64 "); load it with the weights that saved it",
                fact(file, METADATA "architecture"), theirs, model->info.architecture, own);
}

static gander_status read_shifts(const gander_model *model, const Checkpoint *file, StateSummary *s,
                                 gander_error *err)
{
    TRY(read_number(file, METADATA "dropped", &s->dropped, err));
    TRY(read_number(file, METADATA "shifted_at", &s->shifted_at, err));
    TRY(read_number(file, METADATA "keep", &s->keep, err));
    if (s->dropped > s->shifted_at || s->shifted_at > s->position ||
        (s->shifted_at && (!s->dropped || !model->page_bytes)))
        return FAIL_STATE(err, "no shift drops %zu tokens at position %zu of %zu", s->dropped,
                          s->shifted_at, s->position);
    if (model->info.context && s->position - s->dropped > model->info.context)
        return FAIL(err, GANDER_ERROR_CONTEXT,
                    "this state holds %zu tokens, but the context is %zu; raise --context",
                    s->position - s->dropped, model->info.context);
    return GANDER_OK;
}

static gander_status check_ids(const gander_model *model, const StateSummary *s, gander_error *err)
{
    for (size_t i = 0; i < s->position; i++)
        if (s->tokens[i] < 0 || (size_t)s->tokens[i] >= model->info.vocabulary)
            return FAIL_STATE(err, "token id %d is out of the model's range of 0 to %zu",
                              s->tokens[i], model->info.vocabulary - 1);
    return GANDER_OK;
}

gander_status state_read_summary(const gander_model *model, const Checkpoint *file,
                                 StateSummary *out, gander_error *err)
{
    TRY(check_origin(model, file, err));
    const Tensor *tokens = checkpoint_tensor(file, TOKENS_NAME);
    if (!tokens || tokens->type != TYPE_I32 || tokens->rank != 1)
        return FAIL_STATE(err, "it has no I32 vector named " TOKENS_NAME);
    StateSummary s = {.position = tokens->n_values,
                      .has_logits = checkpoint_tensor(file, LOGITS_NAME)};
    if (s.has_logits && !s.position)
        return FAIL_STATE(err, "it has logits but no tokens");
    TRY(read_shifts(model, file, &s, err));
    s.tokens = mem_alloc(s.position, sizeof *s.tokens);
    if (!s.tokens)
        return FAIL_MEMORY(err);
    memcpy(s.tokens, tokens->data, tokens->size);
    gander_status status = check_ids(model, &s, err);
    if (status == GANDER_OK)
        *out = s;
    else
        free(s.tokens);
    return status;
}

gander_status state_file_summary(const gander_model *model, const char *path, StateSummary *out,
                                 gander_error *err)
{
    *out = (StateSummary){0};
    Mapping bytes;
    Checkpoint *file;
    TRY(file_map(path, &bytes, err));
    TRY(state_file_open(bytes, path, &file, err));
    gander_status status = state_check_version(file, err);
    if (status == GANDER_OK)
        status = state_read_summary(model, file, out, err);
    out->file_bytes = bytes.size;
    checkpoint_close(file);
    return error_at(err, status, path);
}
