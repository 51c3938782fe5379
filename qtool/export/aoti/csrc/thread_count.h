// How many threads a model gets unless its caller says. system/threads.py has the same rule for qtool itself.
#pragma once

#include <string>

namespace qtool {

constexpr int kMostThreads = 1024;

// Returns OMP_NUM_THREADS, or else the number of cores that the process may use. `root` holds /proc and /sys.
int default_thread_count(const std::string& root = "");

}  // namespace qtool
