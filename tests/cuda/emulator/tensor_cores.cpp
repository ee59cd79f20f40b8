/* mma.sync and ldmatrix, by the PTX manual's tables of fragments. Lane l has g = l / 4, t = l % 4.
 */
#include "inside.h"
#include "quant/half.h"

namespace emulator
{
namespace
{

struct Product {
    float *c;
    const uint32_t *a;
    uint32_t b[2];
};

/* Register r of A has row g + 8 (r % 2). Its columns, like the rows of B's register r / 2, begin at
 * t for TF32 and at 2 t for F16, in half r / 2 of the depth. */
template <int DEPTH, bool TF32> void multiply(void *const operands[WARP])
{
    constexpr int PER_REGISTER = TF32 ? 1 : 2, PER_HALF = 4 * PER_REGISTER;
    auto number = [](uint32_t bits, int i) {
        return TF32 ? float_from_bits(bits & ~0x1fffu) : f16_to_float(uint16_t(bits >> 16 * i));
    };
    float a[16][DEPTH], b[DEPTH][8], c[16][8] = {};
    for (int lane = 0; lane < WARP; lane++) {
        const Product &p = *static_cast<Product *>(operands[lane]);
        int g = lane / 4, t = lane % 4;
        for (int half = 0; half < DEPTH / PER_HALF; half++) {
            for (int i = 0; i < PER_REGISTER; i++) {
                int k = half * PER_HALF + t * PER_REGISTER + i;
                a[g][k] = number(p.a[2 * half], i);
                a[g + 8][k] = number(p.a[2 * half + 1], i);
                b[k][g] = number(p.b[half], i);
            }
        }
    }
    for (int row = 0; row < 16; row++)
        for (int k = 0; k < DEPTH; k++)
            for (int column = 0; column < 8; column++)
                c[row][column] += a[row][k] * b[k][column];
    int swap = settings().wrong_mma != 0;
    for (int lane = 0; lane < WARP; lane++)
        for (int i = 0; i < 4; i++)
            static_cast<Product *>(operands[lane])->c[i ^ swap] +=
                c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    counts().mma++;
}

struct Load {
    uint32_t *registers;
    const uint4 *row;
};

template <bool TRANSPOSED> void distribute(void *const operands[WARP])
{
    uint16_t rows[WARP][8];
    for (int lane = 0; lane < WARP; lane++)
        memcpy(rows[lane], static_cast<Load *>(operands[lane])->row, sizeof *rows);
    for (int lane = 0; lane < WARP; lane++) {
        for (int m = 0, g = lane / 4, i = lane % 4 * 2; m < 4; m++) {
            auto at = [&](int j) -> uint32_t {
                return TRANSPOSED ? rows[8 * m + j][g] : rows[8 * m + g][j];
            };
            static_cast<Load *>(operands[lane])->registers[m] = at(i) | at(i + 1) << 16;
        }
    }
}

void load(Combine *combine, uint32_t *registers, const uint4 *row)
{
    check_shared_vector(row);
    Load own = {registers, row};
    warp_operation(combine, &own);
}

void need_ampere()
{
    if (settings().capability < 80)
        fault(cudaErrorIllegalInstruction, "this shape of mma needs compute capability 8.0");
}

} // namespace

void load_matrices(uint32_t (&m)[4], const uint4 *row)
{
    load(distribute<false>, m, row);
}

void load_matrices_transposed(uint32_t (&m)[4], const uint4 *row)
{
    load(distribute<true>, m, row);
}

void mma_f16_k8(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b)
{
    const uint32_t a[] = {a0, a1};
    Product own = {c, a, {b}};
    warp_operation(multiply<8, false>, &own);
}

void mma_f16_k16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
    need_ampere();
    Product own = {c, a, {b0, b1}};
    warp_operation(multiply<16, false>, &own);
}

void mma_tf32_k8(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
    need_ampere();
    Product own = {c, a, {b0, b1}};
    warp_operation(multiply<8, true>, &own);
}

} // namespace emulator
