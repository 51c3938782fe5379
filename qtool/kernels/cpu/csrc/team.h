// The threads of one call. They are borrowed from the host once, and then wait for each other by spinning,
// which costs a fraction of the host's fork and join.
#pragma once

#include <cstdint>

namespace qtool {

using Task = void (*)(const void* context, int64_t index);

// What the host provides: its number of threads, and a way to run task(context, i) for each i below `count`.
// Index 0 runs on the caller, before any other that the caller runs. The others need not run at the same time.
int host_threads();
void host_fork(int count, Task task, const void* context);

// Runs task(context, 0) with threads standing by for its calls of `run_tasks`.
void lead_team(Task task, const void* context);
// Each thread has a run of consecutive tasks, and then helps with the others' runs. None waits for a late one to start.
void run_tasks(int64_t count, Task task, const void* context);
int team_size();

// Static, so that a copy compiled for a newer CPU can never be linked into an older one's path.
template <class Body>
static void call_body(const void* body, int64_t index) {
  (*static_cast<const Body*>(body))(index);
}

template <class Body>
static void parallel(int64_t count, const Body& body) {
  run_tasks(count, call_body<Body>, &body);
}

template <class Body>
static void with_team(const Body& body) {
  const auto task = [&](int64_t) { body(); };
  lead_team(call_body<decltype(task)>, &task);
}

}  // namespace qtool
