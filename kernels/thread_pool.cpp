#include "thread_pool.h"

#include <chrono>
#include <stdexcept>

#if defined(__x86_64__) || defined(_M_X64)
#include <immintrin.h>
#endif

namespace tokenloom {
namespace {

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

}  // namespace

ThreadPool::ThreadPool(int threads) { start(threads); }

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::resize(int threads) {
  if (threads == size()) return;
  stop();
  start(threads);
}

// If this throws, the pool still works, with the caller as its only thread.
void ThreadPool::start(int threads) {
  if (threads < 1) throw std::invalid_argument("a pool needs at least one thread");
  stopping_ = false;
  runs_ = std::vector<Run>(static_cast<size_t>(threads));
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { work(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

void ThreadPool::stop() {
  {
    std::lock_guard lock(sleep_);
    stopping_ = true;
    ++epoch_;
  }
  wake_.notify_all();
  for (auto& worker : workers_) worker.join();
  workers_.clear();
  runs_ = std::vector<Run>(1);
}

void ThreadPool::run(int count, Call call, const void* context) {
  std::lock_guard caller(caller_);
  call_ = call;
  context_ = context;
  unfinished_.store(count, std::memory_order_relaxed);
  resting_.store(false, std::memory_order_relaxed);
  const uint64_t threads = runs_.size(), tasks = static_cast<uint64_t>(count);
  for (uint64_t thread = 0; thread < threads; ++thread) {
    const uint64_t first = tasks * thread / threads, end = tasks * (thread + 1) / threads;
    runs_[thread].bounds.store(first << 32 | end, std::memory_order_release);
  }
  ++epoch_;
  if (sleepers_ > 0) {
    {
      std::lock_guard lock(sleep_);
    }
    wake_.notify_all();
  }
  drain(0);
  while (!spin([this] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
}

// `call_` is read only after a task is claimed. The loop cannot end before that task is counted, so even a
// thread that woke for an earlier loop runs the right body.
void ThreadPool::drain(int thread) {
  int done = 0;
  for (int step = 0; step < size(); ++step) {
    auto& bounds = runs_[static_cast<size_t>((thread + step) % size())].bounds;
    const bool own = step == 0;
    uint64_t seen = bounds.load(std::memory_order_relaxed);
    while ((seen >> 32) < (seen & 0xffffffff)) {
      const uint64_t rest = own ? seen + (uint64_t{1} << 32) : seen - 1;
      if (!bounds.compare_exchange_weak(seen, rest, std::memory_order_acquire)) continue;
      call_(context_, static_cast<int>(own ? seen >> 32 : rest & 0xffffffff));
      ++done;
      seen = bounds.load(std::memory_order_relaxed);
    }
  }
  if (done > 0) unfinished_.fetch_sub(done, std::memory_order_acq_rel);
}

void ThreadPool::work(int thread) {
  uint64_t seen = 0;
  const auto called = [&] { return epoch_ != seen; };
  while (true) {
    const auto deadline = std::chrono::steady_clock::now() + kLongestSpin;
    while (!spin(called)) {
      if (!resting_.load(std::memory_order_relaxed) && std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock lock(sleep_);
      ++sleepers_;
      wake_.wait(lock, called);
      --sleepers_;
    }
    seen = epoch_;
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace tokenloom
