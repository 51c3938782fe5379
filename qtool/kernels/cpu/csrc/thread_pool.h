// The threads of one call of an op. They are borrowed from the host (torch) once for the whole call, and between its
// parallel loops they wait by spinning, which costs a fraction of the host's fork and join.
#pragma once

#include <cstdint>

namespace qtool {

using Task = void (*)(const void* context, int64_t index);

// The host defines these two functions. `host_fork` runs task(context, index) for each index below `count`. Index 0
// runs on the calling thread, before any other index that this thread runs. The others need not run at the same time.
int host_threads();
void host_fork(int count, Task task, const void* context);

// Runs task(context, 0) on the calling thread, while a pool of threads stands by for its calls of `run_tasks`.
void run_with_thread_pool(Task task, const void* context);

// Runs task(context, index) for each index below `count`, on the calling thread's pool, or else on a new one.
void run_tasks(int64_t count, Task task, const void* context);

int thread_count();

// The templates below are static because the linker keeps only one copy of an inline function, and that could be the
// copy that was compiled for a newer CPU.
template <class Body>
static void call_body(const void* body, int64_t index) {
  (*static_cast<const Body*>(body))(index);
}

// Runs body(index) for each index below `count`.
template <class Body>
static void parallel_for(int64_t count, const Body& body) {
  run_tasks(count, call_body<Body>, &body);
}

// Runs body(), all of whose parallel loops share one pool.
template <class Body>
static void with_thread_pool(const Body& body) {
  const auto task = [&](int64_t) { body(); };
  run_with_thread_pool(call_body<decltype(task)>, &task);
}

}  // namespace qtool
