// The types and the sizes that every kernel's interface uses.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qtool {

// packing.py numbers the members of these two in the same order, except for e4m3. Python passes no number for
// that type, since an FP8 weight or cache is known by its scales (see arguments.h).
enum class Float { f32, f16, bf16, e4m3 };
enum class Rounding { none, int8, int8_asym, fp8, fp8_static, nvfp4, mxfp4, fp8_group };

// A panel is 16 rows of a matrix that are stored side by side. One vector then holds the same column of many rows,
// so no product needs a horizontal sum. Every path reads the same layout.
constexpr int kPanel = 16;

// These functions are static because the linker keeps only one copy of an inline function, and that could be the
// copy that was compiled for a newer CPU.
static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

static constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

// These roundings take a calibrated scale, which each linear has to itself.
static constexpr bool is_static(Rounding rounding) {
  return rounding == Rounding::fp8_static || rounding == Rounding::nvfp4;
}

static constexpr int64_t size_of(Float type) {
  if (type == Float::f32) return 4;
  return type == Float::e4m3 ? 1 : 2;
}

}  // namespace qtool
