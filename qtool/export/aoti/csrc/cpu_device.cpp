#include "device.h"

namespace qtool::device {

std::shared_ptr<void> make_current(int32_t gpu) {
  if (gpu != 0) throw Failure(QTOOL_BAD_ARGUMENT, "This model was exported for a CPU, so the option gpu must be 0.");
  return nullptr;
}

std::string name(int32_t) { return "cpu"; }

void* current_stream(int32_t) { return nullptr; }

OwnedTensor from_host(OwnedTensor tensor, int32_t) { return tensor; }

OwnedTensor to_host(OwnedTensor tensor) { return tensor; }

}  // namespace qtool::device
