// One model's instruction set and scratch memory, and its matrix products on the process's threads.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <stdexcept>

#include "loops.h"
#include "memory.h"
#include "thread_pool.h"

namespace tokenloom {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int multiple) { return ceil_div(a, multiple) * multiple; }

struct Matrix {
  Packed packed;
  std::shared_ptr<Memory> storage;
};

// Rows of floats, each padded with zeros to a whole number of blocks.
struct Rows {
  float* data;
  size_t stride;

  float* operator[](int row) const { return data + row * stride; }
};

struct Target {
  const Packed* weights;
  Rows out;
};

struct ProductOptions {
  bool accumulate = false;
  bool high_precision = false;
  const uint32_t* allowed = nullptr;  // a word for each panel; where it is 0 the outputs are left untouched
};

// Of all the Cpus that share a pool, one is used at a time, and by one thread.
class Cpu {
 public:
  Cpu(ThreadPool& shared, const Loops& chosen) : loops(chosen), pool(shared) {}

  Matrix pack(const Source& source, int outputs, int inputs, Format format);

  // Multiplies the rows by each target's weights, which all have one format and one number of inputs.
  void multiply(Rows in, int count, std::span<const Target> targets, const ProductOptions& options);

  // For work of about a microsecond a row, which is worth sharing out only when there are many rows.
  template <class Body>
  void each_row(int count, const Body& body) {
    constexpr int kRowsPerTask = 4;
    pool.each(ceil_div(count, kRowsPerTask), [&](int task) {
      for (int row = task * kRowsPerTask; row < std::min(count, (task + 1) * kRowsPerTask); ++row) body(row);
    });
  }

  const Loops& loops;
  ThreadPool& pool;

 private:
  // Matrices are cut from large slabs, so that small ones sit in huge pages too.
  std::shared_ptr<Memory> slab_ = std::make_shared<Memory>();
  size_t slab_used_ = 0;
  Memory prepared_;
};

}  // namespace tokenloom
