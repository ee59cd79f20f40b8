#include "keys.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_KEYS = 1024 };

static int add_key(Keys *keys, const char *key)
{
    TextList *list = &keys->list;
    for (size_t i = 0; i < list->count; i++)
        if (strcmp(list->items[i], key) == 0)
            return 0;
    if (list->count == MOST_KEYS)
        return failure("there are more than %d API keys; give fewer", MOST_KEYS);
    list->items[list->count++] = key;
    return 0;
}

/* A variable that was never set must not open the door. */
static int add_given(const Arguments *a, Keys *keys, const char *key, const char *source)
{
    return *key ? add_key(keys, key)
                : usage_error(a->command, "%s is empty; give a key, or leave it out", source);
}

/* A file has a key on each line. A word that starts with # begins a comment, so a line can say
 * whose key it holds. */
static int add_file(const Arguments *a, Keys *keys)
{
    static const char blanks[] = " \t";
    const char *name = input_name(a->api_key_file);
    int status = prompt_read(&(Arguments){a->command, .file = a->api_key_file}, &keys->file);
    if (status)
        return status;
    gander_error err;
    if (utf8_check((Text){keys->file.text, keys->file.length}, name, &err))
        return report(&err);
    char *text = realloc(keys->file.text, keys->file.length + 1);
    if (!text)
        return out_of_memory();
    keys->file.text = text;
    bool has_any = false;
    for (Text rest = {text, keys->file.length}; !status && rest.length;) {
        char *line = text + (rest.bytes - text);
        line[text_take_line(&rest).length] = '\0';
        const char *key = strtok(line, blanks), *more = strtok(NULL, blanks);
        if (!key || *key == '#')
            continue;
        has_any = true;
        status = more && *more != '#'
                     ? failure("%s has a line of several words; put one key on each line, and a # "
                               "before a comment",
                               name)
                     : add_key(keys, key);
    }
    return status || has_any ? status : failure("%s has no key; put one on each line", name);
}

int keys_read(const Arguments *a, Keys *keys)
{
    *keys = (Keys){{calloc(MOST_KEYS, sizeof *keys->list.items)}};
    int status = keys->list.items ? 0 : out_of_memory();
    for (size_t i = 0; !status && i < a->api_keys.count; i++)
        status = add_given(a, keys, a->api_keys.items[i], "--api-key");
    if (!status && a->api_key_file)
        status = add_file(a, keys);
    const char *inherited = getenv("GANDER_API_KEY");
    if (!status && !keys->list.count && inherited)
        status = add_given(a, keys, inherited, "GANDER_API_KEY");
    return status;
}

void keys_free(Keys *keys)
{
    free(keys->list.items);
    prompt_free(&keys->file);
}
