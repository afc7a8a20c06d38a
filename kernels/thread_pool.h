// A persistent thread pool for many short parallel loops.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace tokenloom {

// Each thread starts on its own run of consecutive tasks, so its reads stay sequential, and then takes tasks
// from the far end of the others' runs. A loop ends when its tasks are done, not when every thread has
// turned up, so a thread that the system has put aside delays nobody unless it is inside a task.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  // Changes the number of threads, the caller's included. No loop may be running.
  void resize(int threads);

  int size() const { return static_cast<int>(runs_.size()); }

  // Calls `body(task)` for each task in [0, count). `body` must not throw.
  template <class Body>
  void each(int count, const Body& body) {
    if (count == 1 || size() == 1) {
      for (int task = 0; task < count; ++task) body(task);
    } else if (count > 0) {
      run(count, [](const void* context, int task) { (*static_cast<const Body*>(context))(task); }, &body);
    }
  }

  // Lets the workers sleep now, instead of spinning in the hope of another loop.
  void rest() { resting_.store(true, std::memory_order_relaxed); }

 private:
  using Call = void (*)(const void*, int);
  struct alignas(128) Run {
    std::atomic<uint64_t> bounds{0};  // first task in the high half, end in the low half
  };

  void run(int count, Call call, const void* context);
  void drain(int thread);
  void work(int thread);
  void start(int threads);
  void stop();

  std::vector<Run> runs_;
  std::vector<std::thread> workers_;
  Call call_ = nullptr;
  const void* context_ = nullptr;
  std::atomic<int> unfinished_{0};
  std::atomic<uint64_t> epoch_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> resting_{true};
  std::atomic<bool> stopping_{false};
  std::mutex caller_;
  std::mutex sleep_;
  std::condition_variable wake_;
};

}  // namespace tokenloom
