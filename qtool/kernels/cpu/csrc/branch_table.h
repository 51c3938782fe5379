// Reads the table of int64 in which models/branch_table/ describes a decoder's branches:
//
//   table   the bytes of one sequence's cache, and then each branch
//   branch  the mixer's kind, the norm, the post_norm, the floats residual_scale and stream_scale, and then the mixer
//
// table_reader.h gives the smaller parts. Each mixer's own file gives its part, and its constructor reads that.
#pragma once

#include "branches.h"
#include "tensor.h"

namespace qtool {

// The rotary tables are [capacity][rope_width], and `width` is that of the residual stream.
Decoder read_decoder(const Tensor& table, Array weights, int64_t capacity, int64_t rope_width, int64_t width);

}  // namespace qtool
