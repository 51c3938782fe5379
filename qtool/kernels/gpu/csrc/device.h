// The PTX instructions that int4.cu needs. The tests' build for the host emulates them, and omits this file.
//
// The 16-bit floats are bf16 if BF16 is set, and else fp16. They are held as plain integers, one in an
// unsigned short and two in an unsigned, because CUDA's own types need headers that NVRTC does not have.
#pragma once

#define DEVICE __device__ __forceinline__
#define KERNEL(threads, blocks_per_multiprocessor) \
  extern "C" __global__ __launch_bounds__(threads, blocks_per_multiprocessor)
#define UNROLL _Pragma("unroll")

#if BF16
#define PTX_HALF "bf16"
#else
#define PTX_HALF "f16"
#endif

// Returns (value & mask) | bits in one instruction, where the compiler would use two. 0xea is the truth table.
DEVICE unsigned mask_or(unsigned value, unsigned mask, unsigned bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(value) : "r"(mask), "r"(bits));
  return value;
}

// Returns the four of these eight bytes that the low four nibbles of `selectors` name. A nibble of 8 or more
// names the same byte as without that bit, but gives eight copies of the byte's top bit.
DEVICE unsigned permute_bytes(unsigned low, unsigned high, unsigned selectors) {
  unsigned bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}

// Returns a * b + c for two pairs at once. sm_80 has no other arithmetic on bf16.
DEVICE unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
  asm("fma.rn." PTX_HALF "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

DEVICE float to_float(unsigned short half) {
  if (BF16) return __uint_as_float(static_cast<unsigned>(half) << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

DEVICE unsigned short to_half(float value) {
  unsigned short half;
  asm("cvt.rn." PTX_HALF ".f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

// Computes C += A B on a tensor core, for A [16][16] and B [16][8]. Each lane of the warp passes its share.
DEVICE void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." PTX_HALF "." PTX_HALF
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Starts to copy 16 bytes from global to shared memory, bypassing the registers and the L1 cache. If the
// source is not `in_bounds`, it is not read, and zeros are written.
DEVICE void copy_async(void* target, const void* source, bool in_bounds = true) {
  const auto shared_address = static_cast<unsigned>(__cvta_generic_to_shared(target));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address), "l"(source), "r"(in_bounds ? 16 : 0)
               : "memory");
}

// Closes a group, which holds the copies that this thread has started since it closed the last one.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until only this thread's newest `Pending` groups can still be on their way.
template <int Pending>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}
