/* Macros that compile a kernel for one format, into a function that a table can hold. */

/* clang-format off */
#define FLOAT_PANELS(X) X(F32, ) X(F16, ) X(BF16, ) X(F8_E4M3, ) X(SCALED_BYTES, )
#define SPARSE_PANELS(X) X(F32, ) X(F16, ) X(BF16, ) X(Q8_0, ) X(Q4_0, ) X(Q4_K, )
#define UNPACKED_PANELS(X) \
    X(BYTES, ) X(NIBBLES, ) X(CODES4, ) X(CODES5, ) X(CODES6, ) X(CODES7, ) X(NARROW5, )

#define DEFINE_PRODUCT(kernel, format) \
    static void multiply_##format(const Tile *tile) { kernel(tile, PANEL_##format); }
#define DEFINE_MULTIPLY(format, ...) DEFINE_PRODUCT(multiply, format)
#define DEFINE_BLOCKS(format, ...) DEFINE_PRODUCT(multiply_blocks, format)
#define DEFINE_ENTRIES(format, ...) DEFINE_PRODUCT(multiply_entries, format)
#define DEFINE_SPARSE(format, ...) \
    static void sparse_##format(const Tile *tile, const Nonzeros *list) \
    { multiply_sparse(tile, list, PANEL_##format); }
#define DEFINE_ACROSS(format, ...) \
    static void across_##format(const Across *across) { multiply_across(across, PANEL_##format); }
#define DEFINE_MAPPED(format, ...) \
    static void mapped_##format(float *out, const uint8_t *rows, size_t stride, const void *x) \
    { multiply_mapped(out, rows, stride, x, PANEL_##format); }
#define DEFINE_UNPACK(name, kernel, format) \
    static void name##_##format(uint8_t *out, const uint8_t *panel, size_t first, size_t end) \
    { kernel(out, panel, first, end, PANEL_##format); }
#define DEFINE_FLOATS(format, ...) DEFINE_UNPACK(unpack_floats, unpack_floats, format)
#define DEFINE_CODES(format, ...) DEFINE_UNPACK(unpack_codes, unpack_codes, format)
#define DEFINE_ENTRY_FLOATS(format, ...) DEFINE_UNPACK(unpack_floats, unpack_entry_floats, format)
#define DEFINE_ENTRY_CODES(format, ...) DEFINE_UNPACK(unpack_codes, unpack_entry_codes, format)

/* One of those for every format of BLOCK_PANELS. */
#define DEFINE_BLOCK_MULTIPLIES FIELD_PANELS(DEFINE_BLOCKS) CODEBOOK_PANELS(DEFINE_ENTRIES)
#define DEFINE_BLOCK_FLOATS FIELD_PANELS(DEFINE_FLOATS) CODEBOOK_PANELS(DEFINE_ENTRY_FLOATS)
#define DEFINE_BLOCK_CODES FIELD_PANELS(DEFINE_CODES) CODEBOOK_PANELS(DEFINE_ENTRY_CODES)
/* clang-format on */
