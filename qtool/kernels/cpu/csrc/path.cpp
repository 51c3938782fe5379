// This file is compiled once for each instruction set, and the macro QTOOL_PATH names the result. All that its headers
// define is in an unnamed namespace, so no path can be linked with another's code.
#include "linear.h"
#include "mixer_path.h"
#include "pointwise.h"
#include "read_row.h"

#define QUOTED(name) #name
#define EXPANDED_AND_QUOTED(macro) QUOTED(macro)

namespace qtool {
extern const Kernels QTOOL_PATH;
const Kernels QTOOL_PATH = {
    .name = EXPANDED_AND_QUOTED(QTOOL_PATH),
    .linear = linear,
    .read_row = read_row,
    .rms_norm = rms_norm,
    .gated_activation = gated_activation,
    .rescale = rescale,
    .mixers = kMixerKernels,
};
}  // namespace qtool
