// A model as a list of operations on numbered buffers, which one call runs for a whole step.
//
// src/tokenloom/models/graph.py says what each operation computes.
#pragma once

#include <deque>
#include <functional>
#include <string>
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

// What a stage has cost.
struct Timer {
  double seconds = 0;
  LoopCounts in_loops;  // the rest of the time was on one thread
};

// Shapes are checked as operations are added and indices as a step begins, so no caller can make a loop
// reach outside its memory.
class Program {
 public:
  using BufferId = int;
  using Floats = std::vector<float>;
  // In each of some equal parts of a buffer's row, `width` columns from `start` on.
  struct Piece {
    BufferId source;
    int start, width;
  };

  Program(Cpu& cpu, Cache& cache) : cpu_(cpu), cache_(cache) {}
  Program(const Program&) = delete;

  BufferId buffer(int width);
  // Registers the angles for each position; a pair of dimensions turns by position times its frequency.
  // It is also scaled by `magnitude`. `axes` has, for each pair, which of a row's rope positions that is.
  int rope_table(Floats frequencies, float magnitude, std::vector<int> axes = {});

  // Operations on each row by itself, in row_operations.cpp.
  void embed(BufferId out, const Matrix& table);
  // Copies the rows that `run` is given.
  void given_rows(BufferId out);
  // Writes the rows of the spans' images over what the target has there.
  void image_rows(BufferId target);
  // Each `group` of columns is normalized apart.
  void rms_norm(BufferId out, BufferId in, Floats weight, int group, float epsilon);
  void layer_norm(BufferId out, BufferId in, Floats weight, Floats bias, float epsilon);
  void clamp(BufferId out, BufferId in, float low, float high);
  // Each buffer gets, or with `accumulate` gains, the input times its matrix; or the input's norm, if one is
  // given.
  void linear(std::vector<std::pair<BufferId, Matrix>> targets, BufferId in, bool accumulate,
              std::optional<FoldedNorm> norm = {});
  void head_linear(BufferId out, BufferId in, std::vector<Matrix> matrices);
  void add_bias(BufferId target, Floats bias);
  void activate(BufferId out, BufferId in, std::optional<BufferId> times, Activation activation);
  void gate_heads(BufferId target, BufferId gates);
  void add(BufferId target, BufferId in, float factor);
  void scale(BufferId target, float factor);
  void concatenate(BufferId out, std::vector<Piece> pieces, int parts);
  // Column k of `out` is column `columns[k]` of the input.
  void gather(BufferId out, BufferId in, std::vector<int> columns);
  void moe(BufferId target, BufferId in, BufferId scores, MoE layer, bool accumulate,
           std::optional<FoldedNorm> norm = {});
  void lora(BufferId target, BufferId in, const Matrix& down, const Matrix& up, int lora_id);

  // Operations that depend on a row's position or on earlier rows, in sequence_operations.cpp.
  void rope(BufferId target, int rope_table, int head_size);
  void scale_by_position(BufferId target, float beta, int period);
  void store_kv(int layer, BufferId keys, BufferId values);
  // `distance_biases` is [head][distance], from the farthest key before a query to the farthest after it.
  void attend(BufferId out, BufferId queries, int layer, float scale, Floats sinks,
              const Floats& distance_biases = {});
  // `weights` is [channel][tap].
  void convolve(BufferId out, BufferId in, const Floats& weights, const Floats& bias, bool silu);
  // With `betas`, the gated delta rule; without, Mamba-2.
  void scan(BufferId out, BufferId in, BufferId steps, std::optional<BufferId> betas, ScanLayer layer);

  // Drops the rows whose output nobody wants from these buffers. Nothing after it may write to the cache.
  void keep_wanted(std::vector<BufferId> buffers);

  // Runs a step. The wanted rows of `result` stay readable until the next one. `given` has a padded row for
  // each token, if the program reads any.
  Rows run(const std::vector<Span>& spans, BufferId result, std::span<const float> given = {});

  // The same in pieces, for an encoder, whose step cannot be made shorter. After `begin`, call `advance`
  // until it returns true, and then read `rows`. Each call stops at the first slice to end after so many
  // seconds.
  // For `high_precision`, see Operand. A program with experts goes without.
  void begin(std::vector<Span> spans, std::span<const float> given, bool high_precision);
  bool advance(double seconds);
  Rows rows(BufferId buffer) const { return buffers_[buffer].rows(); }
  int count() const { return static_cast<int>(rows_.size()); }
  // Gives back the memory of its buffers, which is as much as its largest step has needed.
  void shrink();

  int width(BufferId buffer) const { return buffers_.at(buffer).width; }
  // For each stage in order, its kind and what it has cost since the last call.
  std::vector<std::pair<std::string, Timer>> take_timers();

 private:
  struct RopeTable {
    Floats frequencies;
    float magnitude;
    std::vector<int> axes;
    Floats table;  // for each row, the cosines and then the sines
  };

  void add_operation(RowOperation operation);
  // Adds an operation that calls `body(row, first_column, columns)`. See RowOperation for the first two.
  template <class Body>
  void for_each_row(int group, std::vector<BufferId> touched, Body body, bool writes_cache = false) {
    RowOperation operation{group, {}, {}, nullptr, writes_cache};
    for (BufferId id : touched) operation.buffers.push_back(&buffers_.at(id));
    operation.run = [body = std::move(body)](const Region& region) {
      for (int row = region.first_row; row < region.end_row; ++row)
        body(row, region.first_column, region.columns);
    };
    add_operation(std::move(operation));
  }
  void add_stage(const char* name, std::function<void()> body);
  // Adds the operation that fills it, too.
  Operand& add_operand(BufferId in, std::set<Format> formats, std::optional<FoldedNorm> norm);
  void store_part(const KVLayer& layer, const KVPart& part, BufferId in);
  void recur(BufferId out, std::vector<BufferId> inputs, int parts, size_t part_floats,
             Recurrence::Advance advance);

  void check(const Span& span) const;
  void start(const std::vector<Span>& spans, std::span<const float> given, bool high_precision);
  void run_stage(size_t index, Slice slice);
  void load(const std::vector<Span>& spans);
  void load_rows(const Span& span);
  void mark_pages_in_use(const Span& span);
  void make_room(bool high_precision);
  void prepare_positions();

  Cpu& cpu_;
  Cache& cache_;
  AttentionContext attention_;
  RecurrenceRunner recurrences_;
  ExpertRunner experts_;
  LoraRunner loras_;
  std::deque<Buffer> buffers_;  // stages point into these two, which never move what they hold
  std::deque<Operand> operands_;
  Memory operand_memory_[2];  // a stage reads one operand while it fills the next
  std::vector<RopeTable> rope_tables_;
  std::vector<std::unique_ptr<Stage>> stages_;
  std::vector<Timer> timers_;  // for each stage
  int most_active_experts_ = 0;
  int vocabulary_ = 0;  // 0 if no token is looked up
  int image_width_ = 0;
  int most_positions_ = INT32_MAX - kSegmentTokens;
  size_t given_stride_ = 0;
  bool narrowed_ = false;
  bool is_recurrent_ = false;

  const std::vector<Span>* spans_ = nullptr;  // during a step
  std::vector<TokenRow> rows_;                // those still being computed
  std::vector<int> wanted_;
  const float* given_ = nullptr;

  std::vector<Span> own_spans_;  // these are for a step that is run in pieces
  Floats own_given_;
  size_t next_stage_ = SIZE_MAX;
  int next_slice_ = 0;
};

}  // namespace tokenloom
