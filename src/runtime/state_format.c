#include "runtime/state_format.h"

#include "quant/half.h"

void advise_on_state(gander_error *err)
{
    if (err)
        error_set(err, err->status,
                  "%s; this state is damaged, so use another copy or make it again", err->message);
}

static Tensor measured(Tensor tensor)
{
    tensor.n_values = 1;
    for (size_t i = 0; i < tensor.rank; i++)
        tensor.n_values *= tensor.shape[i];
    tensor.size = type_bytes(tensor.type, tensor.n_values);
    return tensor;
}

Tensor state_vector(const char *name, DataType type, size_t length)
{
    return measured((Tensor){name, type, 1, {length}});
}

Tensor state_recurrent(const SlotTensor *recurrent)
{
    Tensor tensor = {recurrent->tensor.name, TYPE_F32, recurrent->tensor.rank};
    memcpy(tensor.shape, recurrent->tensor.shape, sizeof tensor.shape);
    return measured(tensor);
}

Tensor state_cache(const Cache *cache, DataType type, size_t n_entries, TensorName *name)
{
    snprintf(name->text, sizeof name->text, "cache.%zu", cache->layer);
    size_t width = cache->heads * (cache->key_size + cache->value_size);
    return measured((Tensor){name->text, type, 2, {n_entries, width}});
}

gander_status check_finite(const float *values, size_t count, const char *name, gander_error *err)
{
    if (!all_finite(values, count))
        return FAIL(err, GANDER_ERROR_FORMAT,
                    "tensor %s holds an infinity or a NaN; make the state again", name);
    return GANDER_OK;
}
