/* Apart from json.c, which the program links without the library's mapping of files. */
#include "base/file.h"
#include "base/json.h"

gander_status json_read_file(const char *path, json_object **out, gander_error *err)
{
    *out = NULL;
    Mapping file;
    TRY(file_map(path, &file, err));
    gander_status status = json_parse(file.data, file.size, path, out, err);
    file_unmap(&file);
    return status;
}
