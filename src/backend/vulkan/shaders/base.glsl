/* What every shader begins with. The build defines SUBGROUPS, INT8_DOT, MATRICES and BLOCKS. */
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#if SUBGROUPS
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#endif
#if INT8_DOT
#extension GL_EXT_spirv_intrinsics : require
#endif
#if MATRICES
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#endif

#include "interface.glsl"

layout(local_size_x_id = CONSTANT_THREADS) in;
layout(constant_id = CONSTANT_THREADS) const uint THREADS = WORKGROUP;
layout(constant_id = CONSTANT_RAGGED) const bool RAGGED = false;
layout(push_constant) uniform Push { GpuPush push; };

/* Declares `Block`, the type of the launch's parameters. */
#define PARAMETERS(Type)                                                                    \
    layout(buffer_reference, std430, buffer_reference_align = 16) restrict readonly buffer \
        Block { Type parameters; };
#define PARAMS Block(push.block).parameters

/* Grids are numbered in one dimension, and folded into two for the sake of the limits. */
#define WORKGROUP_INDEX (gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x)

/* Threads with neighbouring numbers share a subgroup. */
#if SUBGROUPS
layout(constant_id = CONSTANT_SUBGROUP_SIZE) const uint SUBGROUP_SIZE = 32;
#define THREAD (gl_SubgroupID * SUBGROUP_SIZE + gl_SubgroupInvocationID)
#else
const uint SUBGROUP_SIZE = 1;
#define THREAD gl_LocalInvocationIndex
#endif

#define UNROLLED(i, n) [[unroll]] for (uint i = 0; i < (n); i++)

const float LOWEST = -3.402823466e38;

uint divide_up(uint n, uint unit)
{
    return (n + unit - 1) / unit;
}

/* Takes the lowest digit, in base `n`, off an index. */
uint take(inout uint index, uint n)
{
    uint digit = index % n;
    index /= n;
    return digit;
}

float total(vec4 x)
{
    return x.x + x.y + (x.z + x.w);
}

float largest(vec4 x)
{
    return max(max(x.x, x.y), max(x.z, x.w));
}

/* By its bits, since a compiler may assume that no float is NaN. */
bool is_nan(float x)
{
    return (floatBitsToUint(x) & 0x7fffffff) > 0x7f800000;
}

#include "memory.glsl"
