// A persistent thread pool for many short parallel loops.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <type_traits>
#include <vector>

namespace tokenloom {

// What a pool's loops have cost, as their callers saw it.
struct LoopCounts {
  int64_t loops = 0;  // each ends in a barrier
  int64_t tasks = 0;
  double seconds = 0;
  double waiting_seconds = 0;  // of those, at the barriers

  // Adds what has happened between two readings.
  void add(const LoopCounts& after, const LoopCounts& before) {
    loops += after.loops - before.loops;
    tasks += after.tasks - before.tasks;
    seconds += after.seconds - before.seconds;
    waiting_seconds += after.waiting_seconds - before.waiting_seconds;
  }
};

// For each thread, the processors that it may run on. The caller is thread 0, and is never pinned.
using Placement = std::vector<std::vector<int>>;

// Each thread starts on its own run of consecutive tasks, so its reads stay sequential, and then takes tasks
// from the far end of its neighbours' runs. A loop ends when its tasks are done, not when every thread has
// turned up, so a thread that the system has put aside delays nobody unless it is inside a task.
//
// A worker waits on its own run and looks at a few others; only the caller looks at all. So a loop costs time
// in proportion to the threads that it uses, and one with few tasks leaves the rest undisturbed.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  // Changes the number of threads, the caller's included. No loop may be running. An empty placement leaves
  // the threads to the system.
  void resize(int threads, const Placement& placement = {});

  int size() const { return size_; }
  const LoopCounts& counts() const { return counts_; }

  // Calls `body(task)`, or `body(task, thread)`, for each task in [0, count). `body` must not throw.
  template <class Body>
  void each(int count, const Body& body) {
    const Call call = [](const void* context, int task, [[maybe_unused]] int thread) {
      const Body& own = *static_cast<const Body*>(context);
      if constexpr (std::is_invocable_v<Body, int>) {
        own(task);
      } else {
        own(task, thread);
      }
    };
    if (count == 1) call(&body, 0, 0);
    if (count > 1) run(count, call, &body);
  }

  // For when no loop is to come at once. One worker then sleeps instead of spinning, which leaves a core to
  // the server's other threads. The rest spin on for a moment, since waking each takes a system call.
  void rest() { resting_.store(true, std::memory_order_relaxed); }

 private:
  using Call = void (*)(const void* context, int task, int thread);
  struct alignas(128) Run {
    std::atomic<uint64_t> bounds{0};  // first task in the high half, end in the low half
    std::atomic<bool> is_asleep{false};
    std::mutex mutex;
    std::condition_variable woken;
  };

  void run(int count, Call call, const void* context);
  int take_tasks(int thread, int owner);
  void work(int thread);
  void wait_for_tasks(int thread);
  void wake(Run& run);
  void start(int threads);
  void stop();

  int size_ = 1;
  Placement placement_;
  std::unique_ptr<Run[]> runs_;
  std::vector<std::thread> workers_;
  std::atomic<bool> resting_{true};
  std::atomic<bool> stopping_{false};

  // Each group has a cache line of its own: the caller writes the first, the workers the second, and they
  // never read the third.
  alignas(128) Call call_ = nullptr;
  const void* context_ = nullptr;
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::mutex caller_;
  LoopCounts counts_;
};

}  // namespace tokenloom
