// The interface of the CPU kernels, which uses no type of torch's. Activations are float32 and row-major.
//
// These words have one meaning each in this folder:
//   A path is the kernels as they are compiled for one instruction set, such as AVX2.
//   A layout is the order in which the bytes of a packed weight, or of a KV cache, lie in memory.
//   A row belongs to a weight, unless another matrix is named. Activations are counted in tokens.
//   A lane is one 32-bit element of a SIMD vector.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qtool {

// cpu_kernel.py numbers the members of these two in the same order, except for e4m3. Python passes no number for
// that type, since an FP8 weight or cache is known by its scales (see arguments.h).
enum class Float { f32, f16, bf16, e4m3 };
enum class Rounding { none, int8, int8_asym, fp8, fp8_static };

// A panel is 16 rows of a matrix that are stored side by side. One vector then holds the same column of many rows,
// so no product needs a horizontal sum. Every path reads the same layout.
constexpr int kPanel = 16;

// Integer codes are stored in packs of this many columns.
constexpr int kPackColumns = 8;

// A packed weight. Each panel has this layout:
//   float  data [columns][16]
//   fp8    data [columns][16] bytes, and scales [16]
//   int4   data [groups][packs per group][16][4] bytes. The low nibbles hold a pack's first 4 columns, and the high
//          ones the others.
//   int8   data [groups][packs per group][4][16][2] signed bytes. Two neighbouring columns of a row lie together.
// An integer weight also has scales [groups][16], and may have zeros [groups][16], which are signed offsets from the
// middle of the grid. Each group is padded to whole packs, and the last panel is padded to 16 rows.
struct Matrix {
  const uint8_t* data;
  const uint8_t* scales;  // A float weight has none.
  const int8_t* zeros;    // A symmetric weight has none.
  Float type;             // This is the type of the scales, or of the data if there are no scales.
  int bits;               // This is 4 or 8 for integer codes, and 0 for float and fp8.
  int64_t rows;
  int64_t columns;
  int64_t group_size;
};

// A call of a linear: y = round(rms_norm(x)) weight^T + bias + residual. A part that is null is left out.
// `round` is only the scheme's `rounding`. An integer weight's kernel also rounds its input for speed: see rounding.h.
struct Linear {
  Matrix weight;
  const float* bias;         // [rows]
  Rounding rounding;         // The weight's scheme may ask for its input to be rounded.
  const float* input_scale;  // [1], for Rounding::fp8_static
  const float* x;            // [tokens][columns]
  const float* residual;     // [tokens][y_stride]
  float* y;                  // [tokens][y_stride]
  int64_t tokens;
  int64_t y_stride;
  const float* norm_weight;  // [columns]
  float eps;
  // If this is set, y = silu(gate) * up. The gate is the first half of the rows, and each half is whole panels.
  bool fuses_swiglu;
};

// A call of causal attention for consecutive tokens of one sequence. It normalises q and k if it has their weights,
// rotates them, writes k and v to the cache from position `start` on, and attends.
//
// The cache's layout is keys [kv_heads][positions / 16][head_dim][16], and then values
// [kv_heads][head_dim / 16][positions][16], where both divisions round up.
struct Attention {
  const float* qkv;     // [tokens][(heads + 2 kv_heads) head_dim]
  const float* rope;    // [capacity][head_dim]. A row holds the cosines, and then the sines.
  const float* q_norm;  // [head_dim], or null
  const float* k_norm;  // [head_dim], or null
  float* y;             // [tokens][heads head_dim]
  uint8_t* cache;
  Float cache_type;        // A cache is never bf16.
  const float* kv_scales;  // An e4m3 cache has one scale for its keys, and one for its values.
  int64_t tokens;
  int64_t start;
  int64_t capacity;
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  int64_t window;  // A token sees this many positions, or all of them if this is 0.
  float eps;
  float softcap;  // Unless this is 0, a score becomes softcap * tanh(score / softcap).
};

// The kernels of one path.
struct Kernels {
  const char* name;
  void (*linear)(const Linear&);
  void (*attention)(const Attention&);
  void (*read_row)(const Matrix&, int64_t row, float* y);
  void (*rms_norm)(const float* x, const float* weight, float eps, int64_t tokens, int64_t width, float* y);
  // This is SwiGLU, or GeGLU if `gelu` is set. x is [tokens][2 width]: each token's gate, and then its `up`.
  void (*gated_activation)(const float* x, int64_t tokens, int64_t width, bool gelu, float* y);
  void (*rescale)(const float* x, int64_t count, float scale, float softcap, float* y);
};

// Returns the kernels of the fastest path that this CPU runs, or of the one that QTOOL_CPU_PATH names.
const Kernels& chosen_kernels();

bool cpu_runs_path(const char* name);

// These functions are static because the linker keeps only one copy of an inline function, and that could be the
// copy that was compiled for a newer CPU.
static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

static constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

static constexpr int64_t size_of(Float type) {
  if (type == Float::f32) return 4;
  return type == Float::e4m3 ? 1 : 2;
}

static constexpr int64_t cache_bytes(const Attention& op) {
  const int64_t elements_per_position = op.head_dim + round_up(op.head_dim, kPanel);
  return op.kv_heads * round_up(op.capacity, kPanel) * elements_per_position * size_of(op.cache_type);
}

}  // namespace qtool
