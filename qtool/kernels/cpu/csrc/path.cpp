// This file is compiled once for each instruction set, and the macro QTOOL_PATH names the result. All that its headers
// define is in an unnamed namespace, so no path can be linked with another's code.
#include "experts.h"
#include "linear.h"
#include "mixer_path.h"
#include "pointwise.h"
#include "read_row.h"
#include "stream_update.h"

namespace qtool {
extern const Kernels QTOOL_PATH;
const Kernels QTOOL_PATH = {
    .name = QTOOL_PATH_NAME,
    .linear = linear,
    .read_row = read_row,
    .rms_norm = rms_norm,
    .gated_activation = gated_activation,
    .rescale = rescale,
    .update_stream = update_stream,
    .prepare_tokens = prepare_tokens,
    .experts_product = experts_product,
    .add_choices = add_choices,
    .clamped_swiglu = clamped_swiglu,
    .mixers = kMixerKernels,
};
}  // namespace qtool
