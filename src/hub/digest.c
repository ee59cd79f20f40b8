#include "hub/digest.h"

#if GANDER_HUB

#include "base/file.h"
#include "hub/path.h"

#include <inttypes.h>
#include <openssl/evp.h>
#include <string.h>

enum { PIECE = 1 << 20 };

static bool begin(EVP_MD_CTX *digest, const RepoFile *file)
{
    if (file->sha256)
        return EVP_DigestInit_ex(digest, EVP_sha256(), NULL);
    char header[32]; /* Git hashes this, with its NUL, before the content. */
    snprintf(header, sizeof header, "blob %" PRIu64, file->size);
    return EVP_DigestInit_ex(digest, EVP_sha1(), NULL) &&
           EVP_DigestUpdate(digest, header, strlen(header) + 1);
}

static bool finish(EVP_MD_CTX *digest, char hash[SHA256_DIGITS + 1])
{
    unsigned char bytes[EVP_MAX_MD_SIZE];
    unsigned size = 0;
    if (!EVP_DigestFinal_ex(digest, bytes, &size))
        return false;
    for (size_t i = 0; i < size; i++)
        snprintf(hash + 2 * i, 3, "%02x", bytes[i]);
    return true;
}

gander_status digest_check(FILE *stream, const char *path, const RepoFile *file,
                           const gander_progress *progress, bool *matches, gander_error *err)
{
    Path task;
    TRY(path_format(task, err, "checking %s", path_file_name(file->path)));
    EVP_MD_CTX *digest = EVP_MD_CTX_new();
    void *piece = malloc(PIECE);
    gander_status status = digest && piece && begin(digest, file) ? GANDER_OK : FAIL_MEMORY(err);
    rewind(stream);
    for (uint64_t done = 0; status == GANDER_OK && !feof(stream);) {
        size_t size = fread(piece, 1, PIECE, stream);
        done += size;
        if (ferror(stream))
            status = FAIL_ERRNO(err, "read", path);
        else if (!EVP_DigestUpdate(digest, piece, size))
            status = FAIL_MEMORY(err);
        else if (file->size > PIECE)
            status = progress_report(progress, task, done, file->size, err);
    }
    char hash[SHA256_DIGITS + 1] = "";
    if (status == GANDER_OK && !finish(digest, hash))
        status = FAIL_MEMORY(err);
    *matches = strcmp(hash, blob_name(file)) == 0;
    free(piece);
    EVP_MD_CTX_free(digest);
    return status;
}

#endif
