#include "thread_count.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <set>

namespace qtool {
namespace {

// A core's hardware threads count as one, because they share its vector units.
long cores_in_affinity_mask(const std::string& root) {
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof mask, &mask) != 0) return sysconf(_SC_NPROCESSORS_ONLN);
  std::set<std::string> cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &mask)) continue;
    const std::string number = std::to_string(cpu);
    std::string siblings = number;
    std::ifstream(root + "/sys/devices/system/cpu/cpu" + number + "/topology/thread_siblings_list") >> siblings;
    cores.insert(siblings);
  }
  return cores.size();
}

// Returns the whole cores in a control group's own quota. A group that has none has "max", -1, or no such file.
long quota_of(const std::string& group) {
  long cpu_time = 0;
  long period = 0;
  if (std::ifstream both(group + "/cpu.max"); both) {
    both >> cpu_time >> period;
  } else {  // Version 1 has a file for each number.
    std::ifstream(group + "/cpu.cfs_quota_us") >> cpu_time;
    std::ifstream(group + "/cpu.cfs_period_us") >> period;
  }
  return cpu_time > 0 && period > 0 ? cpu_time / period : kMostThreads;
}

// Returns the least quota of the process's control groups and of their parents.
long quota(const std::string& root) {
  long least = kMostThreads;
  std::ifstream groups(root + "/proc/self/cgroup");
  std::string number;
  std::string controllers;  // Version 2 has one hierarchy, and names no controllers.
  std::string path;
  while (getline(groups, number, ':') && getline(groups, controllers, ':') && getline(groups, path)) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const std::string mount = root + "/sys/fs/cgroup/" + controllers;
    least = std::min(least, quota_of(mount + path));
    for (size_t slash = path.find('/'); slash != std::string::npos; slash = path.find('/', slash + 1)) {
      least = std::min(least, quota_of(mount + path.substr(0, slash)));
    }
  }
  return least;
}

}  // namespace

int default_thread_count(const std::string& root) {
  const char* const variable = getenv("OMP_NUM_THREADS");
  long count = variable ? strtol(variable, nullptr, 10) : 0;
  if (count <= 0) count = std::min(cores_in_affinity_mask(root), quota(root));
  return std::clamp<long>(count, 1, kMostThreads);
}

}  // namespace qtool
