// One path's kernels for the mixers that mixer_kernels.h describes. Only path.cpp includes this file.
#pragma once

#include "attention.h"
#include "convolution.h"
#include "delta_net.h"

namespace qtool {
namespace {

constexpr MixerKernels kMixerKernels = {
    .attention = attention,
    .short_convolution = short_convolution,
    .delta_net = delta_net,
};

}  // namespace
}  // namespace qtool
