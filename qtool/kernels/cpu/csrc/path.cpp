// Compiled once for each instruction set, with QTOOL_PATH naming it.
#include "attention.h"
#include "linear.h"
#include "pointwise.h"

#define QUOTED(name) #name
#define NAME_OF(name) QUOTED(name)

namespace qtool {
extern const Kernels QTOOL_PATH;
const Kernels QTOOL_PATH = {NAME_OF(QTOOL_PATH), linear, attention, read_row, rms_norm, swiglu, rescale};
}  // namespace qtool
