// The PTX instructions that the 4-bit kernels need. The tests' build for the host emulates them, and omits this file.
//
// The 16-bit floats are bf16 if BF16 is set, and else fp16. They are held as plain integers, one in an
// unsigned short and two in an unsigned, because CUDA's own types need headers that NVRTC does not have.
#pragma once

#define DEVICE __device__ __forceinline__
#define KERNEL(threads, blocks_per_multiprocessor) \
  extern "C" __global__ __launch_bounds__(threads, blocks_per_multiprocessor)
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

// Returns the block's dynamic shared memory.
DEVICE void* shared_memory() {
  extern __shared__ __align__(1024) char bytes[];
  return bytes;
}

DEVICE unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

#if BF16
#define PTX_HALF "bf16"
#else
#define PTX_HALF "f16"
#endif

// Returns its argument, but keeps the compiler from moving what follows from it out of a loop. A tile's many
// offsets into y would otherwise be computed first, and fill the registers that the sums need.
DEVICE int computed_here(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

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

DEVICE float fp16_to_float(unsigned short half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

DEVICE float to_float(unsigned short half) {
  return BF16 ? __uint_as_float(static_cast<unsigned>(half) << 16) : fp16_to_float(half);
}

DEVICE unsigned short to_half(float value) {
  unsigned short half;
  asm("cvt.rn." PTX_HALF ".f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

DEVICE unsigned to_pair(float low, float high) {
  unsigned pair;
  asm("cvt.rn." PTX_HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Loads four matrices of 8 by 8 halves from shared memory. Lane 8 m + r names row r of matrix m. Lane 4 r + p
// receives pair p of row r of each matrix, which is its share of B if a row is a token.
DEVICE void load_matrices(unsigned (&pairs)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(shared_address(row))
               : "memory");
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
DEVICE void copy_async(void* target, const void* source, bool in_bounds) {
  asm volatile("{ .reg .pred ignore; setp.eq.b32 ignore, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, ignore; }"
               :
               : "r"(shared_address(target)), "l"(source), "r"(static_cast<int>(in_bounds))
               : "memory");
}

// Closes a group, which holds the copies that this thread has started since it closed the last one.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until only this thread's newest `Pending` groups can still be on their way.
template <int Pending>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// A dependent launch starts while the launch before it still runs. This waits until that one has ended and its
// writes can be seen. It then lets the next launch start, so that at most two share a multiprocessor.
DEVICE void wait_for_earlier_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// The rest is for sm_90a alone, where four warps multiply together as a warpgroup, and in the background.

// Makes what this thread has copied visible to `warpgroup_mma`, which reads shared memory by another path.
DEVICE void publish_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// These keep the compiler from moving what computes or reads a register across the instructions below.
DEVICE void pin(unsigned& value) { asm volatile("" : "+r"(value)::"memory"); }
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// This must come between writing A or C and a product that reads them.
DEVICE void start_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Starts C += A B, for A [64][16] and B [16][64]. Each warp has 16 rows, and holds A and C as it does for `mma`,
// with C for eight groups of tokens. B lies in shared memory. None of them may change until the product has ended.
#define FOUR_SUMS(group) "+f"(c[group][0]), "+f"(c[group][1]), "+f"(c[group][2]), "+f"(c[group][3])
DEVICE void warpgroup_mma(float (*c)[4], const unsigned (&a)[4], unsigned long long b_descriptor) {
  // The last operands say to add C, to negate neither A nor B, and that a token's values are contiguous.
  asm volatile("{ .reg .pred adds; setp.eq.b32 adds, 0, 0;"
               " wgmma.mma_async.sync.aligned.m64n64k16.f32." PTX_HALF "." PTX_HALF
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
               " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"
               " {%32, %33, %34, %35}, %36, adds, 1, 1, 0; }"
               : FOUR_SUMS(0), FOUR_SUMS(1), FOUR_SUMS(2), FOUR_SUMS(3), FOUR_SUMS(4), FOUR_SUMS(5), FOUR_SUMS(6),
                 FOUR_SUMS(7)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b_descriptor)
               : "memory");
}

// These two count groups of products, as `commit_copies` and `wait_for_copies` count groups of copies.
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}
