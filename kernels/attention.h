// Attention over the paged cache.
#pragma once

#include <map>
#include <tuple>

#include "attention_plan.h"
#include "stage.h"

namespace tokenloom {

struct AttentionLayer {
  KVLayer kv;
  int heads;
  float scale;
  std::vector<float> sinks;  // for each head, a score that joins only the softmax's denominator; or none
  // For each head, what a score gains by how far its key is after its query: from -reach to reach, with
  // kLanes more on each side, and in powers of two. Or none.
  std::vector<float> distance_biases;
  int reach;
};

// What all of a program's attention layers share: the step's rows, the plans for them, and scratch memory.
class AttentionContext {
 public:
  // The rows must stay as they are until the next call.
  void use_rows(const std::vector<TokenRow>& rows);

  const std::vector<TokenRow>& rows() const { return *rows_; }
  const AttentionPlan& plan(const AttentionLayer& layer, int threads);

  Memory for_threads, for_split_tiles;
  std::vector<int> unfinished;  // for each tile, its tasks

 private:
  const std::vector<TokenRow>* rows_ = nullptr;
  std::map<std::tuple<int, int, bool, int, int, int>, AttentionPlan> plans_;  // by the shape of the layer
};

// One parallel loop. A row's own key and value are read back from the cache, so they have to be stored first.
class AttentionStage : public Stage {
 public:
  AttentionStage(Cpu& cpu, const Cache& cache, AttentionContext& context, AttentionLayer layer,
                 const Buffer& queries, const Buffer& out);

  // It takes what works on each head of its result apart, such as a gate and the quantizing for the next
  // product.
  bool absorb(const RowOperation& operation) override;
  void run(int rows, Slice slice) override;

 private:
  void run_task(const AttentionPlan& plan, int index, int thread) const;
  void attend(const QueryTile& tile, int segment, const Query* queries, Segment& pages) const;
  const float* biases_from(int head, int distance) const;
  void list_upcoming(const QueryTile& tile, int segment, Segment& pages) const;
  void finish(const QueryTile& tile, const float* states) const;
  void clear(float* states, int count) const;

  Cpu& cpu_;
  const Cache& cache_;
  AttentionContext& context_;
  const AttentionLayer layer_;
  const Buffer &queries_, &out_;
  const size_t state_floats_, query_words_;
  std::vector<RowOperation> operations_;
};

}  // namespace tokenloom
