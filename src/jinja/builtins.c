/* The global functions, the methods of lists, mappings and loops, and how any builtin is called. */
#include "jinja/builtins.h"

static Value range(Render *r, const Call *call)
{
    enum { LONGEST_RANGE = 100000 }; /* As in Jinja's sandbox. */
    int64_t next = call->given[1] ? expect_integer(r, call->at[0]) : 0;
    int64_t stop = expect_integer(r, call->at[call->given[1]]);
    int64_t step = integer_argument(r, call, 2, 1);
    if (step == 0)
        return render_fail(r, "a range cannot have a step of 0");
    List numbers = {0};
    while ((step > 0 ? next < stop : next > stop) && render_spend(r, 1)) {
        if (numbers.count == LONGEST_RANGE)
            return render_fail(r, "a range may hold at most %d numbers", LONGEST_RANGE);
        list_append(r, &numbers, INTEGER(next));
        if (__builtin_add_overflow(next, step, &next))
            break;
    }
    return LIST(numbers, FLAVOUR_PLAIN);
}

static Value make_dict(Render *r, const Call *call)
{
    Dict dict = {0};
    FOR_ITEMS (r, source, call->all.positional) {
        List pairs =
            source->kind == KIND_DICT ? dict_pairs(r, source->dict) : expect_iterable(r, *source);
        FOR_ITEMS (r, pair, pairs) {
            if (pair->kind != KIND_LIST || pair->list.count != 2)
                return render_fail_type(r, "a pair", *pair);
            dict_set(r, &dict, pair->list.items[0], pair->list.items[1]);
        }
    }
    for (size_t i = 0; i < call->all.named.count; i++)
        dict_set(r, &dict, call->all.named.entries[i].key, call->all.named.entries[i].value);
    return DICT(dict);
}

static Value make_namespace(Render *r, const Call *call)
{
    Value contents = make_dict(r, call);
    Dict *attributes = render_alloc(r, 1, sizeof *attributes);
    if (!attributes)
        return UNDEFINED;
    *attributes = contents.dict;
    return (Value){KIND_NAMESPACE, .attributes = attributes};
}

static Value raise_exception(Render *r, const Call *call)
{
    Text message = value_string(r, call->at[0]).text;
    return render_fail(r, "%.*s", (int)min_size(message.length, sizeof(gander_error)),
                       message.bytes);
}

static Value format_now(Render *r, const Call *call)
{
    enum { MOST_GROWTH = 32 }; /* Of one conversion, such as %c. */
    Text given = expect_string(r, call->at[0]).text;
    size_t room = MOST_GROWTH * (given.length + 1);
    char *format = render_alloc(r, given.length + 1, 1), *text = render_alloc(r, room, 1);
    struct tm now;
    if (!format || !text || !localtime_r(&r->now, &now))
        return render_fail(r, "the time is out of range");
    memcpy(format, given.bytes, given.length);
    return string_of_data((Text){text, strftime(text, room, format, &now)});
}

const Builtin jinja_globals[] = {
    {"range", range, "start stop step"},    {"dict", make_dict, "*"},
    {"namespace", make_namespace, "*"},     {"raise_exception", raise_exception, "message"},
    {"strftime_now", format_now, "format"}, {0},
};

static Value copy(Render *r, const Call *call)
{
    (void)r;
    return call->self;
}

static Value list_count(Render *r, const Call *call)
{
    size_t count = 0;
    FOR_ITEMS (r, item, call->self.list)
        count += value_equals(r, *item, call->at[0]);
    return INTEGER(count);
}

static Value list_index(Render *r, const Call *call)
{
    FOR_ITEMS (r, item, call->self.list)
        if (value_equals(r, *item, call->at[0]))
            return INTEGER(item - call->self.list.items);
    return render_fail(r, "the list does not hold that item");
}

/* As in transformers' sandbox, there is no append, pop or update. */
static const Builtin list_methods[] = {
    {"count", list_count, "value"},
    {"index", list_index, "value"},
    {"copy", copy, ""},
    {0},
};

static Value dict_get(Render *r, const Call *call)
{
    const Value *found = dict_find(r, call->self.dict, call->at[0]);
    return found ? *found : call->given[1] ? call->at[1] : NONE;
}

static Value dict_items(Render *r, const Call *call)
{
    return LIST(dict_pairs(r, call->self.dict), FLAVOUR_PLAIN);
}

static Value dict_keys(Render *r, const Call *call)
{
    return LIST(expect_iterable(r, call->self), FLAVOUR_PLAIN);
}

static Value dict_values(Render *r, const Call *call)
{
    return LIST(dict_list_values(r, call->self.dict), FLAVOUR_PLAIN);
}

static const Builtin dict_methods[] = {
    {"get", dict_get, "key default"}, {"items", dict_items, ""}, {"keys", dict_keys, ""},
    {"values", dict_values, ""},      {"copy", copy, ""},        {0},
};

static Value loop_cycle(Render *r, const Call *call)
{
    List choices = call->all.positional;
    return choices.count ? choices.items[call->self.loop->index % choices.count]
                         : render_fail(r, "loop.cycle needs something to cycle through");
}

static Value loop_changed(Render *r, const Call *call)
{
    List *seen = &call->self.loop->last_seen, now = {0};
    list_extend(r, &now, call->all.positional);
    bool same = value_equals(r, LIST(*seen, FLAVOUR_TUPLE), LIST(now, FLAVOUR_TUPLE));
    *seen = now;
    return BOOLEAN(!same);
}

static const Builtin loop_methods[] = {
    {"cycle", loop_cycle, "*"},
    {"changed", loop_changed, "*"},
    {0},
};

/* ---- Finding and calling a builtin ---- */

const Builtin *builtin_find(const Builtin *table, Text name)
{
    for (; table->name && name.length; table++)
        if (*table->name == *name.bytes && text_is(name, table->name))
            return table;
    return NULL;
}

const Builtin *builtin_method(Value self, Text name)
{
    const Builtin *table = self.kind == KIND_STRING ? jinja_string_methods
                           : self.kind == KIND_LIST ? list_methods
                           : self.kind == KIND_DICT ? dict_methods
                           : self.kind == KIND_LOOP ? loop_methods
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
    if (self.kind == KIND_STRING)
        render_scan(r, self.string.text);
    const Builtin *filter = builtin_find(jinja_filters, name);
    filter = filter ? filter : builtin_find(jinja_json_filters, name);
    return filter ? builtin_call(r, filter, self, arguments)
                  : render_fail(r, "there is no filter \"%.*s\"", TEXT_SHOWN(name));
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
