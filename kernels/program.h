// A model as a list of operations on numbered buffers, which one call runs for a whole step.
//
// src/tokenloom/models/graph.py says what each operation computes.
#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "attention.h"
#include "experts.h"
#include "lora.h"
#include "recurrence.h"

namespace tokenloom {

// A recurrence over heads that each hold a matrix, of key dimensions by value dimensions.
struct ScanLayer {
  int key_size;
  int value_size;
  int queries_at, keys_at, values_at;  // where each begins in a row of the input
  std::vector<int> key_heads;          // for each head, whose query and key it uses
  std::vector<float> rates;            // for each head, as are the next two
  std::vector<float> step_biases;
  std::vector<float> skips;
  float least_step, most_step;
};

// Shapes are checked as operations are added and indices as a step begins, so no caller can make a loop
// reach outside its memory.
class Program {
 public:
  using Buffer = int;
  using Floats = std::vector<float>;
  // In each of some equal parts of a buffer's row, `width` columns from `start` on.
  struct Piece {
    Buffer source;
    int start, width;
  };

  Program(Cpu& cpu, Cache& cache) : cpu_(cpu), cache_(cache) {}
  Program(const Program&) = delete;

  Buffer buffer(int width);
  // Registers the angles for each position; a pair of dimensions turns by position times its frequency.
  // It is also scaled by `magnitude`.
  int rope_table(Floats frequencies, float magnitude);

  // Operations on each row by itself, in row_operations.cpp.
  void embed(Buffer out, const Matrix& table);
  // Each `group` of columns is normalized apart.
  void rms_norm(Buffer out, Buffer in, Floats weight, int group, float epsilon);
  // Each buffer gets, or with `accumulate` gains, the input times its matrix.
  void linear(std::vector<std::pair<Buffer, Matrix>> targets, Buffer in, bool accumulate);
  void head_linear(Buffer out, Buffer in, std::vector<Matrix> matrices);
  void add_bias(Buffer target, Floats bias);
  void activate(Buffer out, Buffer in, std::optional<Buffer> times, Activation activation);
  void gate_heads(Buffer target, Buffer gates);
  void add(Buffer target, Buffer in, float factor);
  void scale(Buffer target, float factor);
  void concatenate(Buffer out, std::vector<Piece> pieces, int parts);
  void moe(Buffer target, Buffer in, Buffer scores, MoE layer, bool accumulate);
  void lora(Buffer target, Buffer in, const Matrix& down, const Matrix& up, int lora_id);

  // Operations that depend on a row's position or on earlier rows, in sequence_operations.cpp.
  void rope(Buffer target, int rope_table, int head_size);
  void scale_by_position(Buffer target, float beta, int period);
  void store_kv(int layer, Buffer keys, Buffer values);
  void attend(Buffer out, Buffer queries, int layer, float scale, Floats sinks);
  // `weights` is [channel][tap].
  void convolve(Buffer out, Buffer in, const Floats& weights, const Floats& bias, bool silu);
  // With `betas`, the gated delta rule; without, Mamba-2.
  void scan(Buffer out, Buffer in, Buffer steps, std::optional<Buffer> betas, ScanLayer layer);

  // Drops the rows whose output nobody wants from these buffers. Nothing after it may write to the cache.
  void keep_wanted(std::vector<Buffer> buffers);

  // Runs a step. The wanted rows of `result` stay readable until the next one.
  Rows run(const std::vector<Span>& spans, Buffer result);
  int width(Buffer buffer) const { return buffers_.at(buffer).width; }

 private:
  struct Storage {
    int width;
    Memory memory;
  };
  struct RopeTable {
    Floats frequencies;
    float magnitude;
    Floats table;  // for each row, the cosines and then the sines
  };

  // Adds an operation that calls `body(row)` for each row.
  template <class Body>
  void for_each_row(Body body) {
    operations_.push_back([this, body = std::move(body)] { cpu_.each_row(count(), body); });
  }
  void recur(Buffer out, std::vector<Buffer> inputs, int parts, size_t part_floats,
             Recurrence::Advance advance);

  int count() const { return static_cast<int>(rows_.size()); }
  Rows rows(Buffer buffer) const;
  void check(const Span& span) const;
  void load(const std::vector<Span>& spans);
  void prepare_positions();

  Cpu& cpu_;
  Cache& cache_;
  Attention attention_;
  RecurrenceRunner recurrences_;
  ExpertRunner experts_;
  LoraRunner loras_;
  std::vector<Storage> buffers_;
  std::vector<RopeTable> rope_tables_;
  std::vector<std::function<void()>> operations_;
  int vocabulary_ = 0;
  bool narrowed_ = false;

  const std::vector<Span>* spans_ = nullptr;  // during a step
  std::vector<TokenRow> rows_;                // those still being computed
  std::vector<int> wanted_;
};

}  // namespace tokenloom
