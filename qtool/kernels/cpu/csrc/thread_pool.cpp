#include "thread_pool.h"

#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

namespace qtool {
namespace {

// This many spins take some microseconds.
constexpr int kSpinsBeforeYielding = 512;

// A CPU may fetch cache lines in pairs, so data that different threads write lies two lines apart.
constexpr int kFalseSharingBytes = 128;

// Spins at first. Then it lets other threads have the core, because the one that it waits for may be among them.
template <class Condition>
void wait_until(const Condition& condition) {
  int spins = 0;
  while (!condition()) {
    if (spins == kSpinsBeforeYielding) {
      std::this_thread::yield();
      continue;
    }
    ++spins;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
}

// Thread 0 is the leader, which runs the op. The other threads are its workers.
//
// A parallel loop is cut into one range of consecutive tasks for each thread, so that each thread reads consecutive
// memory. A thread that has finished its range steals tasks from the others. The leader never waits for a worker to
// start, because the host may run that worker late, or only after the leader has returned.
class ThreadPool {
 public:
  explicit ThreadPool(int size) : size_(size), queues_(new Queue[size]) {}

  int size() const { return size_; }

  // The leader calls this for each parallel loop.
  void run(int64_t count, Task task, const void* context) {
    queues_in_use_ = count < size_ ? count : size_;
    task_ = task;
    context_ = context;
    for (int thread = 0; thread < queues_in_use_; ++thread) {
      queues_[thread].next_task.store(count * thread / queues_in_use_, std::memory_order_relaxed);
      queues_[thread].end_task = count * (thread + 1) / queues_in_use_;
    }
    for (int thread = 0; thread < queues_in_use_; ++thread) {
      queues_[thread].state.store(State::ready, std::memory_order_release);
    }
    // The leader claims its own queue, and then any that a worker has not claimed yet.
    for (int thread = 0; thread < queues_in_use_; ++thread) claim_and_run(thread);
    for (int thread = 0; thread < queues_in_use_; ++thread) {
      wait_until([&] { return state(thread) == State::idle; });
    }
    rethrow_failure();
  }

  // A worker stays in this function until the leader calls `stop`.
  void work(int thread) {
    while (state(thread) != State::stopped) {
      wait_until([&] { return state(thread) == State::ready || state(thread) == State::stopped; });
      claim_and_run(thread);
    }
  }

  void stop() {
    for (int thread = 0; thread < size_; ++thread) {
      queues_[thread].state.store(State::stopped, std::memory_order_release);
    }
  }

  // Keeps a task's exception for `rethrow_failure`. One that left a thread of the host's would end the process.
  void run_catching(Task task, const void* context, int64_t index) {
    try {
      task(context, index);
    } catch (...) {
      const std::lock_guard lock(failure_mutex_);
      failure_ = std::current_exception();
    }
  }

  void rethrow_failure() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  enum class State { idle, ready, claimed, stopped };

  // One thread's range of tasks.
  struct alignas(kFalseSharingBytes) Queue {
    std::atomic<State> state{State::idle};
    std::atomic<int64_t> next_task{0};
    int64_t end_task = 0;
  };

  State state(int thread) const { return queues_[thread].state.load(std::memory_order_acquire); }

  // Unless another thread has claimed this queue, runs its tasks, and then what is left in the other queues.
  void claim_and_run(int thread) {
    // A plain load comes first, because even an exchange that fails takes the cache line from the other cores.
    if (state(thread) != State::ready) return;
    State expected = State::ready;
    if (!queues_[thread].state.compare_exchange_strong(expected, State::claimed)) return;
    for (int offset = 0; offset < queues_in_use_; ++offset) {
      Queue& queue = queues_[(thread + offset) % queues_in_use_];
      while (queue.next_task.load(std::memory_order_relaxed) < queue.end_task) {
        const int64_t index = queue.next_task.fetch_add(1, std::memory_order_relaxed);
        if (index < queue.end_task) run_catching(task_, context_, index);
      }
    }
    queues_[thread].state.store(State::idle, std::memory_order_release);
  }

  const int size_;
  const std::unique_ptr<Queue[]> queues_;
  int queues_in_use_ = 0;
  Task task_ = nullptr;
  const void* context_ = nullptr;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
};

// This is the pool that the thread leads, if it leads one.
thread_local ThreadPool* current_pool = nullptr;

}  // namespace

void run_with_thread_pool(Task task, const void* context) {
  ThreadPool pool(host_threads());
  const auto run_thread = [&](int64_t thread) {
    if (thread > 0) {
      pool.work(thread);
      return;
    }
    current_pool = &pool;
    pool.run_catching(task, context, 0);
    current_pool = nullptr;
    pool.stop();
  };
  host_fork(pool.size(), call_body<decltype(run_thread)>, &run_thread);
  pool.rethrow_failure();
}

void run_tasks(int64_t count, Task task, const void* context) {
  if (count == 1) {
    task(context, 0);
  } else if (current_pool) {
    current_pool->run(count, task, context);
  } else {
    with_thread_pool([&] { current_pool->run(count, task, context); });
  }
}

int thread_count() { return current_pool ? current_pool->size() : host_threads(); }

}  // namespace qtool
