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
  std::shared_ptr<const void> storage;
  bool is_writable = true;
};

// The shape of a matrix in this format, with no data yet.
Packed packed_shape(int outputs, int inputs, Format format);

// Rows of floats, each padded with zeros to a whole number of blocks.
struct Rows {
  float* data;
  size_t stride;

  float* operator[](int row) const { return data + row * stride; }
};

inline int panels_of(const Packed& weights) { return ceil_div(weights.outputs, kPanel); }

inline size_t bytes_of(const Packed& weights) { return panels_of(weights) * weights.panel_bytes; }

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

// The bytes that so many rows take, once they are prepared for these weights.
size_t prepared_bytes(Format format, int blocks, int rows);
// Room for those rows, from `data` on.
Prepared prepared_at(uint8_t* data, Format format, int rows);

struct ProductOptions {
  bool high_precision = false;
  const uint32_t* allowed = nullptr;  // a word for each panel; where it is 0 the outputs are left untouched
  float soft_cap = 0;                 // 0 for none
};

// How the rows of a product are cut up, so that each thread has tasks and each task has rows enough.
struct Bands {
  Bands(int rows, int tasks_in_a_band, int threads);

  int begin(int band) const { return band * height; }
  int end(int band) const { return std::min((band + 1) * height, rows); }

  int rows, height, count;
};

// Of all the Cpus that share a pool, one is used at a time, and by one thread.
class Cpu {
 public:
  Cpu(ThreadPool& shared, const Loops& chosen) : loops(chosen), pool(shared) {}

  // A matrix of zeros, for `pack_rows` to fill.
  Matrix allocate(int outputs, int inputs, Format format);
  // The source has `count` rows, which are whole panels from `first` on, or reach the matrix's end.
  void pack_rows(const Source& source, const Matrix& matrix, int first, int count);
  // The values of quantized rows.
  void dequantize(const Source& source, int outputs, int inputs, float* out);

  void multiply(Rows in, int count, const Packed& weights, Rows out, const ProductOptions& options);

  // Each head's part of a row times that head's matrix. They all have one format and one shape.
  void multiply_heads(Rows in, int count, std::span<const Matrix> matrices, Rows out);

  // For work of about a microsecond a row, which is not worth a barrier while the rows are few.
  template <class Body>
  void each_row(int count, const Body& body) {
    if (count > kFewRows) return pool.each(count, body);
    for (int row = 0; row < count; ++row) body(row);
  }

  static constexpr int kFewRows = 4;

  const Loops& loops;
  ThreadPool& pool;

 private:
  // Matrices are cut from large slabs, so that small ones sit in huge pages too.
  std::shared_ptr<Memory> slab_ = std::make_shared<Memory>();
  size_t slab_used_ = 0;
  Memory prepared_;
};

}  // namespace tokenloom
