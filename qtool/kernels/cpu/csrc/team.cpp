#include "team.h"

#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

namespace qtool {
namespace {

// Spins for some microseconds, and then lets others have the core, in case one of them is awaited.
template <class Condition>
void wait_until(const Condition& holds) {
  for (int spins = 0; !holds();) {
    if (spins == 512) {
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

class Team {
 public:
  explicit Team(int size) : size(size), seats_(new Seat[size]) {}

  // The leader opens a seat for each thread, and closes those itself that are still open at the end.
  void run(int64_t count, Task task, const void* context) {
    open_ = count < size ? count : size, task_ = task, context_ = context;
    for (int i = 0; i < open_; ++i) {
      seats_[i].next.store(count * i / open_, std::memory_order_relaxed);
      seats_[i].end = count * (i + 1) / open_;
    }
    for (int i = 0; i < open_; ++i) seats_[i].state.store(kOpen, std::memory_order_release);
    for (int i = 0; i < open_; ++i) serve(i);
    for (int i = 0; i < open_; ++i) wait_until([&] { return state(i) == kIdle; });
    rethrow();
  }

  void follow(int seat) {
    while (state(seat) != kDismissed) {
      wait_until([&] { return state(seat) == kOpen || state(seat) == kDismissed; });
      serve(seat);
    }
  }

  void dismiss() {
    for (int i = 0; i < size; ++i) seats_[i].state.store(kDismissed, std::memory_order_release);
  }

  // An exception must not leave a thread of the host's.
  void attempt(Task task, const void* context, int64_t index) {
    try {
      task(context, index);
    } catch (...) {
      const std::lock_guard<std::mutex> lock(mutex_);
      failure_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

  const int size;

 private:
  enum State { kIdle, kOpen, kTaken, kDismissed };
  struct alignas(128) Seat {
    std::atomic<State> state{kIdle};
    std::atomic<int64_t> next{0};  // of its run of tasks
    int64_t end = 0;
  };

  State state(int seat) const { return seats_[seat].state.load(std::memory_order_acquire); }

  void serve(int seat) {
    State open = kOpen;
    if (state(seat) != kOpen || !seats_[seat].state.compare_exchange_strong(open, kTaken)) return;
    for (int turn = 0; turn < open_; ++turn) {  // its own run, and then what is left of the others
      Seat& run = seats_[(seat + turn) % open_];
      while (run.next.load(std::memory_order_relaxed) < run.end) {
        const int64_t index = run.next.fetch_add(1, std::memory_order_relaxed);
        if (index < run.end) attempt(task_, context_, index);
      }
    }
    seats_[seat].state.store(kIdle, std::memory_order_release);
  }

  const std::unique_ptr<Seat[]> seats_;
  int open_ = 0;
  Task task_ = nullptr;
  const void* context_ = nullptr;
  std::mutex mutex_;
  std::exception_ptr failure_;
};

thread_local Team* led = nullptr;

}  // namespace

void lead_team(Task task, const void* context) {
  Team team(host_threads());
  const auto member = [&](int64_t seat) {
    if (seat > 0) return team.follow(seat);
    led = &team;
    team.attempt(task, context, 0);
    led = nullptr;
    team.dismiss();
  };
  host_fork(team.size, call_body<decltype(member)>, &member);
  team.rethrow();
}

int team_size() { return led ? led->size : host_threads(); }

void run_tasks(int64_t count, Task task, const void* context) {
  if (count == 1) return task(context, 0);
  if (led) return led->run(count, task, context);
  with_team([&] { led->run(count, task, context); });
}

}  // namespace qtool
