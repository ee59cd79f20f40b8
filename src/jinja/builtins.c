/* Finding a builtin, and matching arguments to its parameters. */
#include "jinja/builtins.h"

const Builtin *builtin_find(const Builtin *table, Text name)
{
    for (; table->name && name.length; table++)
        if (*table->name == *name.bytes && text_is(name, table->name))
            return table;
    return NULL;
}

const Builtin *builtin_method(Value self, Text name)
{
    if (self.kind == KIND_STRING) {
        const Builtin *method = builtin_find(jinja_string_methods, name);
        return method ? method : builtin_find(jinja_case_methods, name);
    }
    const Builtin *table = self.kind == KIND_LIST   ? jinja_list_methods
                           : self.kind == KIND_DICT ? jinja_dict_methods
                           : self.kind == KIND_LOOP ? jinja_loop_methods
                                                    : NULL;
    return table ? builtin_find(table, name) : NULL;
}

static void bind_parameters(Render *r, const Builtin *builtin, Call *call)
{
    size_t index = 0, n_bound = 0;
    for (const char *rest = builtin->parameters; *rest; index++) {
        Text name = {rest, strcspn(rest, " ")};
        const Value *value = index < call->all.positional.count
                                 ? &call->all.positional.items[index]
                                 : dict_find(r, call->all.named, string_of_data(name));
        if (value) {
            call->at[index] = *value;
            call->given[index] = true;
            n_bound++;
        }
        rest += name.length + (rest[name.length] == ' ');
    }
    if (n_bound < call->all.positional.count + call->all.named.count)
        render_fail(r, "%s got an argument that it does not take; its parameters are (%s)",
                    builtin->name, builtin->parameters);
}

Value builtin_call(Render *r, const Builtin *builtin, Value self, Arguments arguments)
{
    Call call = {self, .all = arguments, .variant = builtin->variant};
    if (*builtin->parameters != '*')
        bind_parameters(r, builtin, &call);
    if (!render_descend(r))
        return UNDEFINED;
    Value result = builtin->run(r, &call);
    r->depth--;
    return r->status ? UNDEFINED : result;
}

Value apply_filter(Render *r, Text name, Value self, Arguments arguments)
{
    static const Builtin *const tables[] = {jinja_text_filters, jinja_list_filters,
                                            jinja_json_filters, jinja_number_filters};
    if (self.kind == KIND_STRING)
        render_scan(r, self.string.text);
    for (size_t i = 0; i < COUNT_OF(tables); i++) {
        const Builtin *filter = builtin_find(tables[i], name);
        if (filter)
            return builtin_call(r, filter, self, arguments);
    }
    return render_fail(r, "there is no filter \"%.*s\"", TEXT_SHOWN(name));
}

bool apply_test(Render *r, Text name, Value self, Arguments arguments)
{
    const Builtin *test = builtin_find(jinja_tests, name);
    return value_is_true(test ? builtin_call(r, test, self, arguments)
                              : render_fail(r, "there is no test \"%.*s\"", TEXT_SHOWN(name)));
}

int64_t integer_argument(Render *r, const Call *call, size_t index, int64_t fallback)
{
    return call->at[index].kind <= KIND_NONE ? fallback : expect_integer(r, call->at[index]);
}

Value named_argument(Render *r, const Call *call, const char *name)
{
    const Value *value = dict_find(r, call->all.named, string_of_data(text_of(name)));
    return value ? *value : UNDEFINED;
}
