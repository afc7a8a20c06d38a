#include "thread_pool.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>

#if defined(__x86_64__) || defined(_M_X64)
#include <immintrin.h>
#endif
#ifdef __linux__
#include <sched.h>
#endif

namespace tokenloom {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kNeighbours = 3;  // whose runs a worker looks at in vain before it gives up
constexpr auto kLongestSpin = std::chrono::milliseconds(2);
constexpr int kSpinsBeforeYield = 256;

void relax() {
#if defined(__x86_64__) || defined(_M_X64)
  _mm_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

// Spins briefly, then offers the core to any other thread that wants it. Returns whether `ready()` held.
template <class Ready>
bool spin(const Ready& ready) {
  for (int i = 0; i < kSpinsBeforeYield; ++i) {
    if (ready()) return true;
    relax();
  }
  std::this_thread::yield();
  return false;
}

bool has_tasks(uint64_t bounds) { return (bounds >> 32) < (bounds & 0xffffffff); }

// Only advice: a refusal costs speed and nothing else.
void pin_this_thread([[maybe_unused]] const std::vector<int>& processors) {
#ifdef __linux__
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int processor : processors) CPU_SET(processor, &set);
  sched_setaffinity(0, sizeof set, &set);
#endif
}

}  // namespace

ThreadPool::ThreadPool(int threads) { start(threads); }

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::resize(int threads, const Placement& placement) {
  if (threads == size_ && placement == placement_) return;
  if (!placement.empty() && placement.size() != size_t(threads))
    throw std::invalid_argument("each thread needs its processors");
  stop();
  placement_ = placement;
  start(threads);
}

// If this throws, the pool still works, with the caller as its only thread.
void ThreadPool::start(int threads) {
  if (threads < 1) throw std::invalid_argument("a pool needs at least one thread");
  stopping_ = false;
  runs_ = std::make_unique<Run[]>(threads);
  size_ = threads;
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { work(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

void ThreadPool::stop() {
  stopping_ = true;
  for (int thread = 1; thread < size_; ++thread) wake(runs_[thread]);
  for (auto& worker : workers_) worker.join();
  workers_.clear();
  size_ = 1;
}

void ThreadPool::wake(Run& run) {
  if (!run.is_asleep) return;
  {
    std::lock_guard lock(run.mutex);
    run.is_asleep = false;
  }
  run.woken.notify_one();
}

void ThreadPool::run(int count, Call call, const void* context) {
  std::lock_guard caller(caller_);
  const auto started = Clock::now();
  call_ = call;
  context_ = context;
  unfinished_.store(count, std::memory_order_relaxed);
  if (resting_.load(std::memory_order_relaxed)) resting_.store(false, std::memory_order_relaxed);
  const int threads = std::min(size_, count);
  for (int thread = 0; thread < threads; ++thread) {
    const uint64_t first = uint64_t(count) * thread / threads, end = uint64_t(count) * (thread + 1) / threads;
    runs_[thread].bounds = first << 32 | end;
    wake(runs_[thread]);
  }
  int done = 0;
  for (int owner = 0; owner < threads; ++owner) done += take_tasks(0, owner);
  const auto idle = Clock::now();
  while (!spin([&] { return unfinished_.load(std::memory_order_acquire) == done; })) {
  }
  const auto ended = Clock::now();
  counts_.loops += 1;
  counts_.tasks += count;
  counts_.seconds += std::chrono::duration<double>(ended - started).count();
  counts_.waiting_seconds += std::chrono::duration<double>(ended - idle).count();
}

// Returns how many it ran. `call_` is read only after a task is claimed. The loop cannot end before that task
// is counted, so even a thread that woke for an earlier loop runs the right body.
int ThreadPool::take_tasks(int thread, int owner) {
  auto& bounds = runs_[owner].bounds;
  const bool is_own = thread == owner;
  int done = 0;
  for (uint64_t seen = bounds.load(std::memory_order_relaxed); has_tasks(seen);) {
    const uint64_t rest = is_own ? seen + (uint64_t{1} << 32) : seen - 1;
    if (!bounds.compare_exchange_weak(seen, rest, std::memory_order_acquire)) continue;
    call_(context_, static_cast<int>(is_own ? seen >> 32 : rest & 0xffffffff), thread);
    ++done;
    seen = bounds.load(std::memory_order_relaxed);
  }
  return done;
}

// It may return with no task in sight, if others have taken them meanwhile.
void ThreadPool::wait_for_tasks(int thread) {
  Run& own = runs_[thread];
  const auto is_called = [&] { return has_tasks(own.bounds) || stopping_; };
  const auto deadline = Clock::now() + kLongestSpin;
  while (!spin(is_called)) {
    const bool makes_way = thread == size_ - 1 && resting_.load(std::memory_order_relaxed);
    if (!makes_way && Clock::now() < deadline) continue;
    // The caller writes the bounds and then reads this flag, so one of the two sees what the other wrote.
    std::unique_lock lock(own.mutex);
    own.is_asleep = true;
    own.woken.wait(lock, [&] { return !own.is_asleep || is_called(); });
    own.is_asleep = false;
    return;
  }
}

void ThreadPool::work(int thread) {
  if (!placement_.empty()) pin_this_thread(placement_[thread]);
  while (!stopping_) {
    wait_for_tasks(thread);
    int done = take_tasks(thread, thread);
    // A look that finds tasks has paid for itself, so fast cores go on to help slow ones however far away.
    for (int step = 1, in_vain = 0; step < size_ && in_vain < kNeighbours; ++step) {
      const int taken = take_tasks(thread, (thread + step) % size_);
      in_vain += taken == 0;
      done += taken;
    }
    if (done > 0) unfinished_.fetch_sub(done, std::memory_order_release);
  }
}

}  // namespace tokenloom
