// Stands in for path.cpp where the toolchain is too old for an instruction set.
#include "kernels.h"

namespace qtool {
extern const Kernels QTOOL_PATH;
const Kernels QTOOL_PATH = {};
}  // namespace qtool
