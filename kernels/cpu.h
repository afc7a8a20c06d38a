// One model's instruction set and scratch memory, and its matrix products on the process's threads.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <stdexcept>
#include <utility>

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

inline int panels_of(const Packed& weights) { return ceil_div(weights.outputs, kPanel); }

// Room for rows whose padding their writer fills.
inline Rows scratch_rows(Memory& memory, int count, int width) {
  const size_t stride = round_up(width, kBlock);
  memory.ensure(count * stride * sizeof(float));
  return {memory.as<float>(), stride};
}

// One panel's outputs for some rows, small enough to stay in a core's first cache.
struct PanelRows {
  static constexpr int kCount = 96;
  alignas(64) float values[kCount * kPanel];

  operator Rows() { return {values, kPanel}; }
};

// Rows as `Loops::prepare` leaves them.
struct Prepared {
  uint8_t* data;
  size_t row_bytes;

  uint8_t* operator[](int row) const { return data + row * row_bytes; }
  Prepared from(int row) const { return {(*this)[row], row_bytes}; }
};

struct Target {
  const Packed* weights;
  Rows out;
};

struct ProductOptions {
  bool accumulate = false;
  bool high_precision = false;
  const uint32_t* allowed = nullptr;  // a word for each panel; where it is 0 the outputs are left untouched
  float soft_cap = 0;                 // 0 for none
};

// Of all the Cpus that share a pool, one is used at a time, and by one thread.
class Cpu {
 public:
  Cpu(ThreadPool& shared, const Loops& chosen) : loops(chosen), pool(shared) {}

  // A matrix of zeros, for `pack_rows` to fill.
  Matrix allocate(int outputs, int inputs, Format format);
  // The source has `count` rows, which are whole panels from `first` on, or reach the matrix's end.
  void pack_rows(const Source& source, const Matrix& matrix, int first, int count);

  // Multiplies the rows by each target's weights, which all have one format and one number of inputs.
  void multiply(Rows in, int count, std::span<const Target> targets, const ProductOptions& options);

  // Each head's part of a row times that head's matrix. They all have one format and one shape.
  void multiply_heads(Rows in, int count, std::span<const Matrix> matrices, Rows out);

  Prepared room_to_prepare(Memory& memory, const Packed& weights, bool high_precision, int count) const;
  // On the calling thread. `out` begins at the panel's first output.
  void multiply_panel(const Packed& weights, int panel, Prepared in, int count, Rows out) const {
    loops.multiply({&weights, panel, in.data, in.row_bytes, count, false, out.data, out.stride, false});
  }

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
