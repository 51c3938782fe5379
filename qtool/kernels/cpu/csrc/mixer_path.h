// One path's kernels for the mixers that mixer_kernels.h describes. Only path.cpp includes this file.
#pragma once

#include "attention.h"

namespace qtool {
namespace {

constexpr MixerKernels kMixerKernels = {
    .attention = attention,
};

}  // namespace
}  // namespace qtool
