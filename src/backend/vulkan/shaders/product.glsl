/* What all matrix products share. */
#include "activations.glsl"
#include "formats.glsl"
#include "bytes.glsl"

uint64_t input_of(GpuProduct p, uint token, uint part)
{
    return place(p.input_.x, token, p.input_.width, part * p.in_step);
}

void finish(GpuProduct p, uint token, uint part, uint row, float sum)
{
    uint column = part * p.out_step + row;
    precise float y = sum; /* So that it rounds as the separate ops do. */
    if (p.bias != 0)
        y += Floats(p.bias).at[row];
    y = activate(p.activation, y);
    if (p.residual != 0)
        y += Floats(place(p.residual, token, p.out_width, column)).at[0];
    Floats(place(p.out_, token, p.out_width, column)).at[0] = y;
}
