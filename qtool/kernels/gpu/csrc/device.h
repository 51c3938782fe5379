// The instructions that the int4 kernel needs. A host build defines them itself, and leaves this file out.
// Pairs of 16-bit floats are plain words here, bf16 if BF16 is set and else fp16.
#pragma once

#define DEVICE __device__ __forceinline__
#define KERNEL(threads, blocks) extern "C" __global__ __launch_bounds__(threads, blocks)
#define UNROLL _Pragma("unroll")

#if BF16
#define HALF "bf16"
#else
#define HALF "f16"
#endif

// (a & mask) | bits, in the one instruction that the compiler does not find.
DEVICE unsigned mask_or(unsigned a, unsigned mask, unsigned bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(mask), "r"(bits));
  return a;
}

DEVICE unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
  asm("fma.rn." HALF "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

DEVICE float widen(unsigned short half) {
  if (BF16) return __uint_as_float(static_cast<unsigned>(half) << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

DEVICE unsigned short narrow(float value) {
  unsigned short half;
  asm("cvt.rn." HALF ".f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

DEVICE void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// 16 bytes from global to shared memory, past the registers; zeros unless `real`.
DEVICE void copy_async(void* to, const void* from, bool real) {
  const auto place = static_cast<unsigned>(__cvta_generic_to_shared(to));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(place), "l"(from), "r"(real ? 16 : 0) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}
