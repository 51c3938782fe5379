// The threads of a model that the C interface made. They take the place of torch's, which the kernels otherwise borrow
// for each op (see thread_pool.h, among the CPU kernels).
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace qtool {

class Workers {
 public:
  // Runs the indices [first, end), and throws nothing.
  using Body = void (*)(int64_t first, int64_t end, void* context);

  // The count includes the thread that calls `run`.
  explicit Workers(int count);
  ~Workers();

  int count() const { return count_; }

  // Runs each index in [first, end). The caller runs the first, and then any that no worker has started.
  void run(int64_t first, int64_t end, Body body, void* context);

  // These are the workers of the model that the calling thread is running for the C interface. Under torch, it is null.
  static Workers* current();

  // Makes some workers the current ones while it lives.
  class Scope {
   public:
    explicit Scope(Workers& workers);
    ~Scope();
  };

 private:
  void work();
  void wait_for_work();
  void run_unclaimed();
  void stop();

  const int count_;
  std::vector<std::thread> threads_;

  // These describe the running loop, and may be read by a thread that has claimed one of its indices.
  Body body_ = nullptr;
  void* context_ = nullptr;
  int64_t end_ = 0;

  std::atomic<int64_t> unclaimed_ = 0;
  std::atomic<int64_t> unfinished_ = 0;
  std::atomic<bool> is_running_ = false;
  std::atomic<bool> is_stopped_ = false;

  std::atomic<int> sleepers_ = 0;
  std::mutex sleep_mutex_;
  std::condition_variable wakeup_;
};

}  // namespace qtool
