// Stands in for csrc/int4/device.h and CUDA's built-in functions. Fragments follow the tables of the PTX manual.
// Asynchronous copies read as early, and land as late, as they may. No library's header is used, to compile fast.
#pragma once

#include "cuda_threads.h"

#define DEVICE inline
#define KERNEL(threads, blocks) static_assert(threads == kHostThreads);
#define UNROLL
#define ROLLED
#define threadIdx (self->thread)
#define blockIdx (self->block)
#define gridDim (self->grid)
#define fmaf __builtin_fmaf
#define fminf __builtin_fminf
#define fmaxf __builtin_fmaxf
#define __expf __builtin_expf
#define __syncthreads block_barrier
#define REQUIRE(condition) ((condition) ? void() : (dprintf(2, "not so: %s\n", #condition), __builtin_abort()))

extern "C" int dprintf(int, const char*, ...);

struct alignas(16) float4 {
  float x, y, z, w;
};

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float rsqrtf(float value) { return 1 / __builtin_sqrtf(value); }
inline float4 __ldcg(const float4* place) { return *place; }
inline void* shared_memory() { return self->shared; }
inline bool is_aligned(const void* pointer) { return reinterpret_cast<unsigned long>(pointer) % 16 == 0; }

// The sanitizer does not follow fences, so the order that the kernel's fences give is that of `atomicInc` here.
inline void __threadfence() {}

inline unsigned atomicInc(unsigned* place, unsigned most) {
  unsigned old = __atomic_load_n(place, __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n(place, &old, old >= most ? 0 : old + 1, false, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED)) {
  }
  return old;
}

inline float fp16_to_float(unsigned short half) {
  const unsigned magnitude = (half & 0x7fff) << 13;
  const float size = magnitude >= 0x7c00 << 13 ? __uint_as_float(magnitude | 0x7f800000) : __uint_as_float(magnitude) * 0x1p112f;
  return half & 0x8000 ? -size : size;
}

inline float to_float(unsigned short half) { return BF16 ? __uint_as_float(unsigned{half} << 16) : fp16_to_float(half); }

inline unsigned short to_half(float value) {
  if (!BF16) return __builtin_bit_cast(unsigned short, static_cast<_Float16>(value));
  const unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline unsigned to_pair(float low, float high) { return to_half(low) | unsigned{to_half(high)} << 16; }

inline int computed_here(int value) { return value; }
inline unsigned mask_or(unsigned a, unsigned mask, unsigned bits) { return (a & mask) | bits; }

inline unsigned permute_bytes(unsigned low, unsigned high, unsigned selectors) {
  const unsigned long bytes = static_cast<unsigned long>(high) << 32 | low;
  unsigned result = 0;
  for (int place = 0; place < 4; ++place) {
    const unsigned selector = selectors >> 4 * place;
    const unsigned byte = bytes >> 8 * (selector & 7) & 0xff;
    const unsigned sign = byte & 0x80 ? 0xff : 0;
    result |= (selector & 8 ? sign : byte) << 8 * place;
  }
  return result;
}

// This would round twice, but the kernel's products and sums are all exact in float32.
inline unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
  return to_pair(to_float(a) * to_float(b) + to_float(c), to_float(a >> 16) * to_float(b >> 16) + to_float(c >> 16));
}

inline int host_lane() { return threadIdx.x % 32; }
inline Offer& own_offer() { return self->warp->offers[self->offers_made % 2][host_lane()]; }

inline const Offer* exchange_offers() {
  warp_barrier();
  return self->warp->offers[self->offers_made++ % 2];
}

inline float __shfl_xor_sync(unsigned, float value, int distance) {
  own_offer().a[0] = value;
  return exchange_offers()[host_lane() ^ distance].a[0];
}

inline void load_matrices(unsigned (&pairs)[4], const void* row) {
  REQUIRE(is_aligned(row));
  own_offer().pointer = row;
  const Offer* offers = exchange_offers();
  for (int matrix = 0; matrix < 4; ++matrix) {
    pairs[matrix] = static_cast<const unsigned*>(offers[8 * matrix + host_lane() / 4].pointer)[host_lane() % 4];
  }
}

inline void offer_a(const unsigned (&a)[4]) {
  for (int i = 0; i < 8; ++i) own_offer().a[i] = to_float(a[i / 2] >> i % 2 * 16);
}

// Element i of a lane's A is of the row lane / 4 + 8 (i / 2 % 2), and of the column 2 (lane % 4) + i % 2 + 8 (i / 4).
inline float a_at(const Offer* offers, int row, int k) { return offers[row % 8 * 4 + k % 8 / 2].a[k / 8 * 4 + row / 8 * 2 + k % 2]; }

// Element i of a lane's B is of the token lane / 4, and of the column 2 (lane % 4) + i % 2 + 8 (i / 2).
inline float b_at(const Offer* offers, int token, int k) { return offers[token * 4 + k % 8 / 2].b[k / 8 * 2 + k % 2]; }

inline void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  offer_a(a);
  for (int i = 0; i < 4; ++i) own_offer().b[i] = to_float((i < 2 ? b0 : b1) >> i % 2 * 16);
  const Offer* offers = exchange_offers();
  const int lane = host_lane();
  for (int i = 0; i < 4; ++i) {
    float sum = c[i];
#pragma GCC unroll 16
    for (int k = 0; k < 16; ++k) sum += a_at(offers, lane / 4 + i / 2 * 8, k) * b_at(offers, lane % 4 * 2 + i % 2, k);
    c[i] = sum;
  }
}

inline void copy_async(void* target, const void* source, bool in_bounds) {
  REQUIRE(is_aligned(target) && (!in_bounds || is_aligned(source)));
  REQUIRE(self->copies_started - self->copies_landed < kMostCopies);
  Copy& copy = self->copies[self->copies_started++ % kMostCopies];
  copy = {target, {}, self->groups_committed};
  if (in_bounds) __builtin_memcpy(copy.bytes, source, 16);
  __builtin_memset(target, 0xff, 16);  // Whoever still reads it, or reads it too soon, gets NaN.
}

inline void commit_copies() { ++self->groups_committed; }

template <int Pending>
void wait_for_copies() {
  for (; self->copies_landed < self->copies_started; ++self->copies_landed) {
    const Copy& copy = self->copies[self->copies_landed % kMostCopies];
    if (copy.group + Pending >= self->groups_committed) return;
    __builtin_memcpy(copy.target, copy.bytes, 16);
    self->has_unpublished_copies = true;
  }
}

inline void wait_for_earlier_launch() {
  self->has_waited = true;
  earlier_launch_ends();
}

constexpr unsigned kSharedBase = 1024;  // The driver keeps the addresses below this.
inline unsigned shared_address(const void* pointer) { return kSharedBase + (static_cast<const char*>(pointer) - self->shared); }

inline void publish_copies() { self->has_unpublished_copies = false; }
inline void pin(unsigned&) {}
inline void pin(float&) {}
inline void start_products() { self->may_start_products = true; }

// Returns one of the two vectors of a token's B. A descriptor holds, in units of 16 bytes, the start from bit 0 and
// the stride between groups of eight tokens from bit 32. Its top two bits are 1 for rows of 128 bytes, in which
// bits 7 to 9 of an address are XORed into bits 4 to 6. This is how CUTLASS's `make_gmma_desc` defines it too.
inline const unsigned short* described(unsigned long descriptor, int token, int vector) {
  REQUIRE(descriptor >> 46 == 1 << 16);
  const unsigned plain = 16 * ((descriptor & 0x3fff) + token / 8 * (descriptor >> 32 & 0x3fff) + token % 8 * 8 + vector);
  return reinterpret_cast<const unsigned short*>(self->shared + ((plain ^ (plain >> 7 & 7) << 4) - kSharedBase));
}

// Between them, a warp's lanes cover all of B.
inline unsigned checksum_of_b(unsigned long descriptor) {
  unsigned sum = 0;
  for (int vector = 0; vector < 4; ++vector) {
    const unsigned short* values = described(descriptor, 2 * host_lane() + vector / 2, vector % 2);
    for (int k = 0; k < 8; ++k) sum = 31 * sum + values[k];
  }
  return sum;
}

// The product reads B at once, adds to C as late as it may, and requires that B has not changed meanwhile.
inline void warpgroup_mma(float (*c)[4], const unsigned (&a)[4], unsigned long long descriptor) {
  REQUIRE(self->may_start_products && !self->has_unpublished_copies);
  REQUIRE(self->products_started - self->products_ended < kMostProducts);
  offer_a(a);
  const Offer* offers = exchange_offers();
  const int lane = host_lane();
  float rows[2][16];
  for (int index = 0; index < 32; ++index) rows[index / 16][index % 16] = a_at(offers, lane / 4 + index / 16 * 8, index % 16);
  Product& product = self->products[self->products_started++ % kMostProducts];
  product = {c, {}, descriptor, checksum_of_b(descriptor), self->product_groups};
  for (int group = 0; group < 8; ++group) {
    for (int element = 0; element < 2; ++element) {
      for (int vector = 0; vector < 2; ++vector) {
        const unsigned short* b = described(descriptor, 8 * group + lane % 4 * 2 + element, vector);
        for (int k = 0; k < 8; ++k) {
          product.sums[group][element] += rows[0][8 * vector + k] * to_float(b[k]);
          product.sums[group][2 + element] += rows[1][8 * vector + k] * to_float(b[k]);
        }
      }
    }
  }
}

inline void commit_products() {
  ++self->product_groups;
  self->may_start_products = false;
}

template <int Pending>
void wait_for_products() {
  for (; self->products_ended < self->products_started; ++self->products_ended) {
    const Product& product = self->products[self->products_ended % kMostProducts];
    if (product.group + Pending >= self->product_groups) return;
    REQUIRE(checksum_of_b(product.descriptor) == product.checksum);
    for (int index = 0; index < 32; ++index) product.c[index / 4][index % 4] += product.sums[index / 4][index % 4];
  }
}
