// A model as a list of operations on numbered buffers, which one call runs for a whole step.
#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "attention.h"
#include "routing.h"

namespace tokenloom {

// Shapes are checked as operations are added and indices as a step begins, so no caller can make a loop
// reach outside its memory.
class Program {
 public:
  using Buffer = int;

  Program(Cpu& cpu, KVCache& cache) : cpu_(cpu), cache_(cache) {}
  Program(const Program&) = delete;

  Buffer buffer(int width);
  // Registers the angles for each position; a pair of dimensions turns by position times its frequency.
  // It is also scaled by `magnitude`.
  int rope_table(std::vector<float> frequencies, float magnitude);

  void embed(Buffer out, const Matrix& table);
  // A weight as long as a head normalizes each head apart.
  void rms_norm(Buffer out, Buffer in, std::vector<float> weight, float epsilon);
  // Each buffer gets, or with `accumulate` gains, the input times its matrix.
  void linear(std::vector<std::pair<Buffer, Matrix>> targets, Buffer in, bool accumulate);
  void add_bias(Buffer target, std::vector<float> bias);
  void rope(Buffer target, int rope_table);
  void attend(Buffer out, Buffer queries, Buffer keys, Buffer values, int layer, float scale, int window);
  void glu(Buffer out, Buffer gate, Buffer up, bool gelu);
  void add(Buffer target, Buffer in);
  void scale(Buffer target, float factor);
  // See RoutedLinear for these two.
  void moe(Buffer target, Buffer in, Buffer scores, MoE layer, bool accumulate);
  void lora(Buffer target, Buffer in, const Matrix& down, const Matrix& up, int lora_id);
  // Drops the rows whose output nobody wants from these buffers. Nothing after it may depend on positions.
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
    std::vector<float> frequencies;
    float magnitude;
    std::vector<float> table;  // for each row, the cosines and then the sines
  };

  Rows rows(Buffer buffer) const;
  std::vector<float> padded_for(Buffer buffer, std::vector<float> values) const;
  void norm_heads(Buffer out, Buffer in, std::vector<float> weight, float epsilon);
  void load(const std::vector<Span>& spans);

  Cpu& cpu_;
  KVCache& cache_;
  Attention attention_;
  RoutedLinear routed_;
  std::vector<Storage> buffers_;
  std::vector<RopeTable> rope_tables_;
  std::vector<std::function<void()>> operations_;
  int vocabulary_ = 0;
  bool narrowed_ = false;

  std::vector<TokenRow> rows_;
  std::vector<int> wanted_;
  std::vector<int> lora_ids_;  // of the rows still being computed
  int count_ = 0;              // the rows still being computed
};

}  // namespace tokenloom
