// From torch's tensors to the kernels' structures. Every shape and index is checked here, before anything is written.
#pragma once

#include <sys/mman.h>

#include <new>

#include "attached.h"
#include "tensor.h"

namespace qtool {
namespace {

Matrix matrix(Array data, Array scales, Array zeros, int64_t bits, int64_t rows, int64_t columns) {
  require(rows > 0 && columns > 0 && (bits == 0 || (scales && (bits == 4 || bits == 8))), "not a packed weight");
  const int64_t lanes = round_up(rows, kPanel);
  const Array floats = scales ? scales : data;
  Matrix w{nullptr, nullptr, nullptr, floats.float_type(), static_cast<int>(bits), rows, columns, columns};
  if (bits == 0) {
    w.data = data.bytes(lanes * columns * size_of(scales ? Float::e4m3 : w.type));
    if (scales) w.scales = floats.bytes(lanes * size_of(w.type));
    return w;
  }
  const int64_t groups = floats.size / size_of(w.type) / lanes;
  require(groups > 0 && columns % groups == 0, "the groups do not divide the width");
  w.group = columns / groups;
  w.data = data.bytes(lanes * groups * ceil_div(w.group, 8) * bits);
  w.scales = floats.bytes(lanes * groups * size_of(w.type));
  if (zeros) w.zeros = reinterpret_cast<const int8_t*>(zeros.bytes(lanes * groups));
  return w;
}

// All but its activations.
Linear linear_layer(const Matrix& w, Array bias, Array input_scale, int64_t rounding) {
  constexpr auto kStatic = static_cast<int64_t>(Rounding::fp8_static);
  require(rounding >= 0 && rounding <= kStatic && (rounding == kStatic) == bool(input_scale),
          "static rounding, and no other, takes an input scale");
  return {w, bias.optional_floats(w.rows), static_cast<Rounding>(rounding), input_scale.optional_floats(1)};
}

// A cache starts with a header that counts its valid positions.
constexpr int64_t kHeader = 64;

int64_t& filled(const Attention& op) { return *reinterpret_cast<int64_t*>(op.cache - kHeader); }

// An artifact would store a cache that is one of its tensors, as hundreds of megabytes of zeros. So it holds only a
// stub of zeros, to which the memory is attached on first use. The stub is marked then, since a later copy of the
// artifact may get the same address, and must have a cache of its own.
uint8_t* cache_memory(Array cache, int64_t size) {
  if (cache.size != kHeader || size <= kHeader) return cache.bytes(size);
  uint8_t& in_use = *cache.data;
  void* memory = in_use ? attached(cache.data, size) : nullptr;
  if (!memory) {  // pages count only as positions reach them, so the whole may exceed the machine's memory
    memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    attach(cache.data, memory, size);
    in_use = 1;
  }
  return static_cast<uint8_t*>(memory);
}

// What all the attention layers of a call share. The caller has added `offset` to each position.
Attention attention_call(const Tensor& positions, int64_t tokens, const Tensor& rope, double eps, int64_t tables = 1,
                         int64_t offset = 0) {
  require(tables > 0, "there is no rotary table");
  Attention op{nullptr, rope.matrix()};
  op.tokens = tokens, op.capacity = rope.sizes[0] / tables, op.dim = rope.sizes[1], op.eps = eps;
  require(positions.is_index_row() && positions.count == op.tokens, "input_pos must be int64, one for each token");
  op.start = positions.index(0) - offset;
  require(op.start >= 0 && op.start <= op.capacity - op.tokens, "a position lies outside the maximum sequence length");
  for (int64_t i = 0; i < op.tokens; ++i) {
    require(positions.index(i) == offset + op.start + i, "positions must be consecutive");
  }
  return op;
}

// One layer of that call, whose input is `width` wide; all but its activations.
Attention attention_layer(Attention op, int64_t width, Array cache, Array q_norm, Array k_norm,
                          int64_t heads, int64_t kv_heads, int64_t window, Array kv_scales) {
  op.heads = heads, op.kv_heads = kv_heads, op.window = window;
  op.scales = kv_scales.optional_floats(2), op.type = kv_scales ? Float::e4m3 : cache.float_type();
  op.q_norm = q_norm.optional_floats(op.dim), op.k_norm = k_norm.optional_floats(op.dim);
  require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0 && op.dim % 2 == 0 && window >= 0 &&
              width == (heads + 2 * kv_heads) * op.dim && op.type != Float::bf16,
          "not an attention layer's shapes");
  const int64_t elements = kv_heads * round_up(op.capacity, kPanel) * (op.dim + round_up(op.dim, kPanel));
  op.cache = cache_memory(cache, kHeader + elements * size_of(op.type)) + kHeader;
  require(op.start <= filled(op), "positions must go on from those already run, or go back to an earlier one");
  return op;
}

}  // namespace
}  // namespace qtool
