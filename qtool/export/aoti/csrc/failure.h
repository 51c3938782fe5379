// The exception that interface.cpp turns into a status and a message.
#pragma once

#include <stdexcept>
#include <string>

#include "qtool.h"

namespace qtool {

struct Failure : std::runtime_error {
  Failure(qtool_status status, const std::string& message) : std::runtime_error(message), status(status) {}

  qtool_status status;
};

}  // namespace qtool
