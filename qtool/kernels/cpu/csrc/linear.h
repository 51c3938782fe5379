// Linears on packed weights, which are widened only in registers. This file prepares the input, shares the
// output among threads and writes the results. tiles.h has the arithmetic.
#pragma once

#include "loops.h"
#include "pointwise.h"
#include "rounding.h"
#include "scratch.h"
#include "tiles.h"

namespace qtool {
namespace {

// A band is the tokens that one task multiplies. Their inputs take about this many bytes, so that they stay in L2
// while the weights stream past.
constexpr int64_t kBandBytes = 256 << 10;

// With this many tasks for each thread, the threads finish at about the same time.
constexpr int kTasksPerThread = 4;

// An input block has kBlockColumns columns, or kShortBlockColumns if kBlockColumns does not divide the group size.
constexpr int kBlockColumns = 32;
constexpr int kShortBlockColumns = kPackColumns;

// A fused SwiGLU makes one output from two rows of the weight: a gate and its `up`.
INLINE int rows_per_output(const Linear& op) { return op.fuses_swiglu ? 2 : 1; }

// Turns a count of the weight's rows or panels, which is never negative, into a count of the output's.
template <class Count>
INLINE Count in_outputs(const Linear& op, Count count) {
  return op.fuses_swiglu ? count / 2 : count;
}

// Adds the bias and the residual to one panel's sums for some tokens, and stores them. The sums of two tokens lie
// `sums_stride` vectors apart. With SwiGLU, a gate's panel is stored first, and its `up` panel then reads it back.
NOINLINE void store_panel(const Linear& op, int64_t first_token, int64_t tokens, int64_t panel, const F32* sums,
                          int64_t sums_stride) {
  const int64_t outputs = in_outputs(op, op.weight.rows);
  const bool is_up = panel * kPanel >= outputs;
  for (int64_t row = panel * kPanel; row < minimum(op.weight.rows, (panel + 1) * kPanel); row += kLanes) {
    const int64_t rows_left = op.weight.rows - row;
    const int64_t output = is_up ? row - outputs : row;
    const F32 bias = op.bias ? load_partial(op.bias + row, rows_left) : F32{};
    for (int64_t token = 0; token < tokens; ++token) {
      const int64_t index = (first_token + token) * op.y_stride + output;
      F32 y = sums[token * sums_stride] + bias;
      if (is_up) y = silu_times(load<F32>(op.y + index), y);
      if (op.residual) y += load_partial(op.residual + index, rows_left);
      store_partial(op.y + index, y, rows_left);
    }
    ++sums;
  }
}

// Covers the output with tiles, by calling compute_tile(first token, the weight's panels, sums) for each.
//
// The output's panels are cut into a few equal runs, and a task takes one panel from each run, for one band of
// tokens. So a thread that runs consecutive tasks reads each run from front to back (see kPrefetchStreams). With
// SwiGLU, the task also takes the `up` panel of each of its gates. A tile that hangs over an edge repeats the last
// token or panel, and those sums are dropped.
//
// The function first sizes the runs and the bands. Each task then lists its panels, and walks its band a tile at a
// time: it prefetches the tile's outputs, has `compute_tile` make the sums, and stores them.
template <int Tokens, int Panels, class ComputeTile>
void for_each_tile(const Linear& op, int64_t input_bytes_per_token, const ComputeTile& compute_tile) {
  const int64_t output_panels = in_outputs(op, ceil_div(op.weight.rows, kPanel));
  const int64_t runs = maximum(in_outputs(op, Panels), 1);
  const int64_t run_length = ceil_div(output_panels, runs);
  const int64_t tokens_that_fit_l2 = round_up(ceil_div(kBandBytes, input_bytes_per_token), Tokens);
  const int64_t bands_for_cache = ceil_div(op.tokens, tokens_that_fit_l2);
  const int64_t bands_for_threads = ceil_div(kTasksPerThread * thread_count(), run_length);
  const int64_t bands = maximum(bands_for_cache, bands_for_threads);
  const int64_t band_tokens = round_up(ceil_div(op.tokens, bands), Tokens);

  parallel_for(ceil_div(op.tokens, band_tokens) * run_length, [&](int64_t task) {
    const int64_t band_start = task / run_length * band_tokens;
    const int64_t band_end = minimum(op.tokens, band_start + band_tokens);
    // This loop runs twice only if a tile has one panel, and so no room for both a gate and its `up`.
    for (int panels_done = 0; panels_done < runs * rows_per_output(op); panels_done += Panels) {
      // For each of the tile's panels, these say which panel of y it makes, and which panel of the weight it reads.
      int64_t output_panel[Panels];
      int64_t weight_panel[Panels];
      for (int panel = 0; panel < Panels; ++panel) {
        // A task lists one panel from each run, and then their `up` panels, which the weight stores after the gates.
        const int64_t index_in_task = panels_done + panel;
        const bool is_up = index_in_task >= runs;
        const int64_t run = is_up ? index_in_task - runs : index_in_task;
        output_panel[panel] = task % run_length + run * run_length;
        weight_panel[panel] = minimum(output_panel[panel], output_panels - 1);
        if (is_up) weight_panel[panel] += output_panels;
      }
      for (int64_t first_token = band_start; first_token < band_end; first_token += Tokens) {
        const int64_t tokens = minimum<int64_t>(Tokens, band_end - first_token);
        // The output's cache lines are fetched while the tile computes, so that the stores do not wait for them.
        for (int panel = 0; panel < Panels; ++panel) {
          for (int64_t token = first_token; token < first_token + tokens && output_panel[panel] < output_panels;
               ++token) {
            __builtin_prefetch(op.y + token * op.y_stride + output_panel[panel] * kPanel, /*write=*/1);
          }
        }
        F32 sums[Tokens][Panels * kVectorsPerPanel];
        compute_tile(first_token, weight_panel, sums);
        for (int panel = 0; panel < Panels; ++panel) {
          if (output_panel[panel] < output_panels) {
            const F32* panel_sums = &sums[0][panel * kVectorsPerPanel];
            store_panel(op, first_token, tokens, weight_panel[panel], panel_sums, Panels * kVectorsPerPanel);
          }
        }
      }
    }
  });
}

// A token after the norm, and after the rounding that its scheme asks for.
struct PreparedToken {
  const float* x;
  float grid_scale;  // This is the scale of the integer grid on which the token lies, or 0.
};

// The result lies in `buffer`, unless there was nothing to do.
PreparedToken prepare_token(const Linear& op, int64_t token, float* buffer) {
  const float* x = op.x + token * op.weight.columns;
  if (op.norm_weight) {
    rms_norm_row(x, op.norm_weight, op.eps, op.weight.columns, buffer);
    x = buffer;
  }
  if (op.rounding == Rounding::none) return {x, 0};
  return {buffer, round_token(op.rounding, op.input_scale, x, op.weight.columns, buffer)};
}

template <Float Type, int Tokens, int Panels>
void float_product(const Linear& op, const float* x) {
  const int64_t columns = op.weight.columns;
  const auto compute_tile = [&](int64_t first_token, const int64_t(&panels)[Panels], auto& result) NOINLINE {
    const float* inputs[Tokens];
    const uint8_t* weights[Panels];
    UNROLL for (int token = 0; token < Tokens; ++token) {
      inputs[token] = x + minimum(first_token + token, op.tokens - 1) * columns;
    }
    UNROLL for (int panel = 0; panel < Panels; ++panel) {
      weights[panel] = op.weight.data + panels[panel] * columns * kPanel * size_of(Type);
    }
    // Local sums stay in registers. `result` would not, since for all the compiler knows it overlaps the weights.
    F32 sums[Tokens][Panels * kVectorsPerPanel];
    float_tile<Type>(inputs, weights, columns, sums);
    UNROLL for (int vector = 0; vector < Panels * kVectorsPerPanel; ++vector) {
      F32 scales = splat(1.f);
      if (Type == Float::e4m3) {
        const int64_t row = panels[panel_of(vector)] * kPanel + first_lane_of(vector);
        scales = load_float(op.weight.type, op.weight.scales, row) * kE4M3ToF16Ratio;
      }
      UNROLL for (int token = 0; token < Tokens; ++token) result[token][vector] = sums[token][vector] * scales;
    }
  };
  for_each_tile<Tokens, Panels>(op, columns * size_of(Float::f32), compute_tile);
}

template <Float Type>
void float_linear(const Linear& op) {
  const int64_t columns = op.weight.columns;
  const float* x = op.x;
  if (op.norm_weight || op.rounding != Rounding::none) {
    auto* prepared = static_cast<float*>(scratch(Buffer::shared, op.tokens * columns * sizeof(float)));
    parallel_for_rows(op.tokens, columns, [&](int64_t token) { prepare_token(op, token, prepared + token * columns); });
    x = prepared;
  }
  if (op.tokens == 1) {
    float_product<Type, 1, kPrefetchStreams>(op, x);
  } else {
    float_product<Type, kFloatTile.tokens, kFloatTile.panels>(op, x);
  }
}

template <int Bits, int Columns, int Tokens, int Panels>
void integer_product(const Linear& op) {
  using Block = InputBlock<Bits, Columns>;
  const Matrix& weight = op.weight;
  const int64_t blocks = weight.columns / weight.group_size * ceil_div(weight.group_size, Columns);
  const int64_t padded_tokens = round_up(op.tokens, Tokens);

  // The inputs are rounded into [tiles][blocks][Tokens], so that a tile reads all its tokens as one stream.
  auto* inputs = static_cast<Block*>(scratch(Buffer::shared, padded_tokens * blocks * sizeof(Block)));
  parallel_for_rows(padded_tokens / Tokens, Tokens * weight.columns, [&](int64_t tile) {
    auto* buffer = static_cast<float*>(scratch(Buffer::task, weight.columns * sizeof(float)));
    for (int token = 0; token < Tokens; ++token) {
      const PreparedToken prepared = prepare_token(op, minimum(tile * Tokens + token, op.tokens - 1), buffer);
      Block* block = inputs + tile * Tokens * blocks + token;
      for (int64_t group_start = 0; group_start < weight.columns; group_start += weight.group_size) {
        for (int64_t column = 0; column < weight.group_size; column += Columns) {
          // Only a short block can hang over the end of its group.
          const int64_t count =
              Columns == kBlockColumns ? kBlockColumns : minimum<int64_t>(Columns, weight.group_size - column);
          round_block(prepared.x + group_start + column, count, prepared.grid_scale, *block);
          block += Tokens;
        }
      }
    }
  });

  const auto compute_tile = [&](int64_t first_token, const int64_t(&panels)[Panels], auto& result) NOINLINE {
    // Local sums stay in registers. `result` would not, since for all the compiler knows it overlaps the weights.
    F32 sums[Tokens][Panels * kVectorsPerPanel];
    integer_tile(inputs + first_token * blocks, weight, panels, sums);
    UNROLL for (int token = 0; token < Tokens; ++token) {
      UNROLL for (int vector = 0; vector < Panels * kVectorsPerPanel; ++vector) {
        result[token][vector] = sums[token][vector];
      }
    }
  };
  for_each_tile<Tokens, Panels>(op, blocks * sizeof(Block), compute_tile);
}

// Chooses the size of the input blocks, and the shape of the tiles.
template <int Bits>
void integer_linear(const Linear& op) {
  if (op.weight.group_size % kBlockColumns != 0) {
    // Such groups are rare, so they get small tiles, which compile quickly.
    if (op.tokens == 1) return integer_product<Bits, kShortBlockColumns, /*Tokens=*/1, /*Panels=*/1>(op);
    return integer_product<Bits, kShortBlockColumns, /*Tokens=*/2, /*Panels=*/1>(op);
  }
  const bool wide_tiles_leave_threads_idle = op.weight.rows < kPanel * kPrefetchStreams * thread_count();
  if (op.tokens == 1) {
    if (wide_tiles_leave_threads_idle) return integer_product<Bits, kBlockColumns, /*Tokens=*/1, /*Panels=*/1>(op);
    return integer_product<Bits, kBlockColumns, /*Tokens=*/1, kPrefetchStreams>(op);
  }
  integer_product<Bits, kBlockColumns, kIntegerTile.tokens, kIntegerTile.panels>(op);
}

void linear(const Linear& op) {
  const Matrix& weight = op.weight;
  if (weight.bits != 0) return weight.bits == 4 ? integer_linear<4>(op) : integer_linear<8>(op);
  if (weight.scales) return float_linear<Float::e4m3>(op);
  if (weight.type == Float::f32) return float_linear<Float::f32>(op);
  if (weight.type == Float::f16) return float_linear<Float::f16>(op);
  float_linear<Float::bf16>(op);
}

// Returns the signed code of one column of a group, in row `lane` of its panel. kernels.h describes both layouts.
INLINE int read_code(const uint8_t* group_data, int bits, int64_t lane, int64_t column) {
  if (bits == 4) {
    const uint8_t byte = group_data[column / kPackColumns * (kPanel * 4) + lane * 4 + column % 4];
    const int shift = column & 4;  // The last four columns of a pack are in the high nibbles.
    return ((byte >> shift) & 15) - kInt4Middle;
  }
  return static_cast<int8_t>(group_data[column / 2 * (kPanel * 2) + lane * 2 + column % 2]);
}

// Dequantizes one row. An embedding is looked up in this way, so that it can share its memory with a tied head.
void read_row(const Matrix& weight, int64_t row, float* y) {
  const int64_t panel = row / kPanel;
  // `lane` is the row's place in its panel, 0 to 15, while kLanes is the width of a SIMD vector. So the row is element
  // lane % kLanes of the vector that starts at lane / kLanes * kLanes.
  const int64_t lane = row % kPanel;
  // Returns this row's element of array[index], where the array is [...][16] floats.
  const auto read_float = [&](const uint8_t* array, int64_t index) {
    return load_float(weight.type, array, index * kPanel + lane / kLanes * kLanes)[lane % kLanes];
  };

  const bool is_fp8 = weight.bits == 0 && weight.scales;
  if (is_fp8) {
    const uint8_t* data = weight.data + panel * weight.columns * kPanel + lane / kLanes * kLanes;
    const float scale = read_float(weight.scales, panel) * kE4M3ToF16Ratio;
    for (int64_t column = 0; column < weight.columns; ++column) {
      y[column] = load_e4m3(data + column * kPanel)[lane % kLanes] * scale;
    }
    return;
  }
  if (weight.bits == 0) {
    for (int64_t column = 0; column < weight.columns; ++column) {
      y[column] = read_float(weight.data, panel * weight.columns + column);
    }
    return;
  }
  const int64_t groups = weight.columns / weight.group_size;
  // One row's pack takes kPackColumns * bits / 8 bytes, which is `bits` bytes.
  const int64_t group_bytes = ceil_div(weight.group_size, kPackColumns) * kPanel * weight.bits;
  for (int64_t group = panel * groups; group < (panel + 1) * groups; ++group) {
    const uint8_t* data = weight.data + group * group_bytes;
    const float scale = read_float(weight.scales, group);
    const int zero = weight.zeros ? weight.zeros[group * kPanel + lane] : 0;
    for (int64_t column = 0; column < weight.group_size; ++column) {
      *y++ = (read_code(data, weight.bits, lane, column) - zero) * scale;
    }
  }
}

}  // namespace
}  // namespace qtool
