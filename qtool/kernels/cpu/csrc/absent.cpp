// This file stands in for path.cpp where the toolchain is too old for an instruction set. dispatch.cpp passes over a
// path that has no name.
#include "kernels.h"

namespace qtool {
extern const Kernels QTOOL_PATH;
const Kernels QTOOL_PATH = {};
}  // namespace qtool
