// Causal attention over the paged cache.
#pragma once

#include <map>
#include <vector>

#include "batch.h"
#include "cache.h"

namespace tokenloom {

struct AttentionLayer {
  KVLayer kv;
  int heads;
  float scale;
  std::vector<float> sinks;  // for each head, a score that joins only the softmax's denominator; or none
};

// Attention is computed for each segment of positions apart, and the parts are then merged in order. Rows
// that see the same pages, whether of one sequence or of several with a common prefix, read them together.
class Attention {
 public:
  // The rows must stay as they are until the next call.
  void use_rows(const std::vector<TokenRow>& rows);

  // A latent layer ignores `values`.
  void store(Cpu& cpu, Cache& cache, const KVLayer& layer, Rows keys, Rows values) const;
  // A row's own key and value are read back from the cache, so they have to be stored first.
  void attend(Cpu& cpu, const Cache& cache, const AttentionLayer& layer, Rows queries, Rows out);

 private:
  struct TileReader {
    int row, begin, end, slot;
  };
  using SegmentPages = std::array<int32_t, kSegmentPages>;  // -1 for those that are not read
  struct KVTile {
    SegmentPages pages;
    std::vector<TileReader> readers;
  };
  // As many rows as can hold their partial results at once.
  struct RowChunk {
    int first_row = 0;
    std::vector<int> slots{0};  // row i owns [slots[i], slots[i + 1])
    std::vector<KVTile> tiles;
  };

  std::vector<RowChunk> plan(const KVLayer& layer) const;
  void attend_to_tile(const Cpu& cpu, const Cache& cache, const AttentionLayer& layer, const KVTile& tile,
                      int kv_head, Rows queries, size_t partial_floats) const;

  const std::vector<TokenRow>* rows_ = nullptr;
  std::map<int, std::vector<RowChunk>> plans_;  // by window
  Memory partials_;
};

}  // namespace tokenloom
