/* Macros that compile a kernel for one format, into a function that a table can hold. */

/* clang-format off */
#define FLOAT_PANELS(X) X(F32, ) X(F16, ) X(BF16, ) X(F8_E4M3, ) X(SCALED_BYTES, )
#define SPARSE_PANELS(X) X(F32, ) X(F16, ) X(BF16, ) X(Q8_0, ) X(Q4_0, ) X(Q4_K, )
#define UNPACKED_PANELS(X) \
    X(BYTES, ) X(NIBBLES, ) X(CODES4, ) X(CODES5, ) X(CODES6, ) X(CODES7, ) X(CODES3, )

#define DEFINE_MULTIPLY(format, ...) \
    static void multiply_##format(const Tile *tile) { multiply(tile, PANEL_##format); }
#define DEFINE_SPARSE(format, ...) \
    static void sparse_##format(const Tile *tile, const Nonzeros *list) \
    { multiply_sparse(tile, list, PANEL_##format); }
#define DEFINE_ACROSS(format, ...) \
    static void across_##format(const Across *across) { multiply_across(across, PANEL_##format); }
#define DEFINE_UNPACK(unpack, format) \
    static void unpack##_##format(uint8_t *out, const uint8_t *panel, size_t first, size_t end) \
    { unpack(out, panel, first, end, PANEL_##format); }
#define DEFINE_FLOATS(format, ...) DEFINE_UNPACK(unpack_floats, format)
#define DEFINE_CODES(format, ...) DEFINE_UNPACK(unpack_codes, format)
/* clang-format on */
