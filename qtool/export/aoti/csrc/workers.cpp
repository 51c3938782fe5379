#include "workers.h"

#include <chrono>
#include <string>
#include <system_error>

namespace qtool {
namespace {

// An idle worker stays awake for this long, which covers a caller's sampling between two steps.
constexpr std::chrono::milliseconds kTimeBeforeSleep(5);

// This many spins take some microseconds.
constexpr int kSpinsBetweenYields = 256;

thread_local Workers* current_workers = nullptr;

// Spins briefly, and returns whether the condition came true. If not, other threads have had a turn on the core.
template <class Condition>
bool spin_for(const Condition& condition) {
  for (int spin = 0; spin < kSpinsBetweenYields; ++spin) {
    if (condition()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

Workers* Workers::current() { return current_workers; }

Workers::Scope::Scope(Workers& workers) { current_workers = &workers; }

Workers::Scope::~Scope() { current_workers = nullptr; }

Workers::Workers(int count) : count_(count) {
  try {
    for (int index = 1; index < count; ++index) threads_.emplace_back([this] { work(); });
  } catch (const std::system_error& error) {
    stop();
    throw std::system_error(error.code(), "Cannot start " + std::to_string(count) + " threads. Ask for fewer");
  } catch (...) {
    stop();
    throw;
  }
}

Workers::~Workers() { stop(); }

void Workers::stop() {
  {
    const std::lock_guard lock(sleep_mutex_);
    is_stopped_ = true;
  }
  wakeup_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Workers::run(int64_t first, int64_t end, Body body, void* context) {
  // A loop inside another runs on its own thread, as it does in torch.
  if (end - first <= 1 || is_running_.exchange(true)) {
    body(first, end, context);
    return;
  }
  body_ = body;
  context_ = context;
  end_ = end;
  unfinished_ = end - first - 1;
  unclaimed_ = end - first - 1;
  if (sleepers_ > 0) {
    const std::lock_guard lock(sleep_mutex_);
    wakeup_.notify_all();
  }
  body(first, first + 1, context);
  run_unclaimed();
  while (!spin_for([this] { return unfinished_ == 0; })) continue;
  is_running_ = false;
}

void Workers::run_unclaimed() {
  int64_t left = unclaimed_;
  while (left > 0) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    const int64_t index = end_ - left;
    body_(index, index + 1, context_);
    --unfinished_;
    left = unclaimed_;
  }
}

void Workers::work() {
  const Scope scope(*this);
  while (!is_stopped_) {
    wait_for_work();
    run_unclaimed();
  }
}

// This may return although there is no work.
void Workers::wait_for_work() {
  const auto is_needed = [this] { return unclaimed_ > 0 || is_stopped_; };
  const auto bedtime = std::chrono::steady_clock::now() + kTimeBeforeSleep;
  while (std::chrono::steady_clock::now() < bedtime) {
    if (spin_for(is_needed)) return;
  }
  // `run` publishes its work and then counts the sleepers. This does the reverse, so one of them sees the other.
  std::unique_lock lock(sleep_mutex_);
  ++sleepers_;
  if (!is_needed()) wakeup_.wait(lock);
  --sleepers_;
}

}  // namespace qtool
