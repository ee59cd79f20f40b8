#include "image/picture.h"

#if GANDER_IMAGES
#include <openssl/evp.h>
#endif

gander_status hash_with_settings(const void *settings, size_t settings_size, const void *data,
                                 size_t size, uint8_t out[GANDER_IMAGE_HASH_BYTES],
                                 gander_error *err)
{
#if GANDER_IMAGES
    /* With the length first, no byte can pass from the settings to the data unnoticed. */
    uint64_t length = settings_size;
    EVP_MD_CTX *digest = EVP_MD_CTX_new();
    bool is_done = digest && EVP_DigestInit_ex(digest, EVP_sha256(), NULL) &&
                   EVP_DigestUpdate(digest, &length, sizeof length) &&
                   EVP_DigestUpdate(digest, settings, settings_size) &&
                   EVP_DigestUpdate(digest, data, size) && EVP_DigestFinal_ex(digest, out, NULL);
    EVP_MD_CTX_free(digest);
    return is_done ? GANDER_OK : FAIL_MEMORY(err);
#else
    (void)settings, (void)settings_size, (void)data, (void)size, (void)out;
    return check_pictures_are_built(err);
#endif
}
