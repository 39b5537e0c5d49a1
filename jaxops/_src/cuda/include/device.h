// Everything that is inline PTX. It includes nothing, so NVRTC needs no CUDA headers.
//
// Kernels are built only from these functions, plain arithmetic, shuffles and barriers. A new
// instruction needs a run on a GPU, and a twin in emulated.h.
#pragma once

typedef unsigned u32;
typedef long long i64;
enum { kFloat32, kBfloat16, kFloat16 };  // TYPES in kernel.py

#ifndef __CUDACC__
#include "emulated.h"
#else
#define DEVICE __device__ __forceinline__
#define SHARED_MEMORY(name) extern __shared__ __align__(16) u32 name[]

// Two floats as bfloat16, `low` first in memory. A NaN becomes 0x7fff.
DEVICE u32 pack_bfloat16(float low, float high) {
  u32 word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

// The same for float16.
DEVICE u32 pack_float16(float low, float high) {
  u32 word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

DEVICE float from_float16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Rounds to the 10 bits of mantissa that a tensor core reads of a float32.
DEVICE u32 to_tf32(float value) {
  u32 word;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(value));
  return word;
}

// These three err by about one unit in the last place, and take subnormal numbers for zero.
DEVICE float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Near 1 the error is absolute instead, about 2^-22.
DEVICE float fast_log2(float value) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

DEVICE float fast_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// A warp's d[16 x 8] += a[16 x 8 words] * b[8 words x 8]. A word is two halves or one TF32.
// With g = lane / 4 and t = lane % 4, a lane holds
//   a[g][t], a[g + 8][t], a[g][t + 4], a[g + 8][t + 4];
//   b[t][g], b[t + 4][g];
//   d[g][2t], d[g][2t + 1], d[g + 8][2t], d[g + 8][2t + 1].
// clang-format off
template <int kType>
DEVICE void mma(float (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#define MMA(kind)                                                                                \
  asm volatile("mma.sync.aligned." kind " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                  \
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (kType == kBfloat16) MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  else if constexpr (kType == kFloat16) MMA("m16n8k16.row.col.f32.f16.f16.f32");
  else MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
#undef MMA
}
// clang-format on

// These two are for words that another block writes or reads while the kernel runs. They bypass L1.
DEVICE uint4 load_published(const u32* from) {
  uint4 v;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from)
               : "memory");
  return v;
}

DEVICE void publish(u32* to, u32 word) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}

// Every loop that waits for another block calls this, so that a stuck kernel traps within seconds.
DEVICE void keep_waiting(int& polls) {
  if (++polls > 1 << 22) __trap();
}

// Hides from the compiler where a word came from. It then keeps the packed word in a register, and
// not all the values that it has unpacked from it.
DEVICE void forget(u32& word) { asm volatile("" : "+r"(word)); }

DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}
#endif

// Calls `body(i)` for each i below `kCount`, unrolled. Indexing an array with anything but such an
// index moves it from registers to the stack.
template <int kCount, typename Body>
DEVICE void unrolled(Body body) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) body(i);
}
