#include "attention.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace tokenloom {
namespace {

constexpr int kSlotsPerChunk = 256;
constexpr size_t kReadersPerTile = 16;
constexpr int kQueriesAtOnce = 48;

const std::vector<int32_t>& page_table(const TokenRow& row, const KVLayer& layer) {
  return layer.window > 0 ? row.span->window_pages : row.span->pages;
}

}  // namespace

void Attention::use_rows(const std::vector<TokenRow>& rows) {
  rows_ = &rows;
  plans_.clear();
}

void Attention::store(Cpu& cpu, Cache& cache, const KVLayer& layer, Rows keys, Rows values) const {
  const auto page_of = [&](const TokenRow& row) {
    return page_table(row, layer)[row.position / kPageTokens];
  };
  for (const TokenRow& row : *rows_) cache.pages(layer.kind()).mark_in_use(page_of(row));
  const HeadLayout layout = layer.head_layout();
  // Split by head, since the keys of neighbouring positions share cache lines.
  cpu.pool.each(layer.kv_heads, [&](int head) {
    for (int index = 0; index < static_cast<int>(rows_->size()); ++index) {
      const TokenRow& row = (*rows_)[index];
      cpu.loops.store_kv(layout, keys[index] + head * layer.key_size, values[index] + head * layer.value_size,
                         row.position % kPageTokens, cache.head(layer, page_of(row), head));
    }
  });
}

std::vector<Attention::RowChunk> Attention::plan(const KVLayer& layer) const {
  std::vector<RowChunk> chunks(1);
  std::map<SegmentPages, size_t> open;  // the tile that the next reader of these pages joins
  for (int index = 0; index < static_cast<int>(rows_->size()); ++index) {
    if (chunks.back().slots.back() >= kSlotsPerChunk) {
      chunks.emplace_back().first_row = index;
      open.clear();
    }
    RowChunk& chunk = chunks.back();
    const TokenRow& row = (*rows_)[index];
    const int end = row.position + 1, begin = layer.window > 0 ? std::max(0, end - layer.window) : 0;
    int slot = chunk.slots.back();
    for (int base = begin / kSegmentTokens * kSegmentTokens; base < end; base += kSegmentTokens) {
      const TileReader reader{index, std::max(begin - base, 0), std::min(end - base, kSegmentTokens), slot++};
      SegmentPages pages;
      pages.fill(-1);
      for (int i = reader.begin / kPageTokens; i < ceil_div(reader.end, kPageTokens); ++i)
        pages[i] = page_table(row, layer)[base / kPageTokens + i];
      const auto [entry, added] = open.try_emplace(pages, chunk.tiles.size());
      if (added || chunk.tiles[entry->second].readers.size() == kReadersPerTile) {
        entry->second = chunk.tiles.size();
        chunk.tiles.push_back({pages, {}});
      }
      chunk.tiles[entry->second].readers.push_back(reader);
    }
    chunk.slots.push_back(slot);
  }
  return chunks;
}

void Attention::attend_to_tile(const Cpu& cpu, const Cache& cache, const AttentionLayer& layer,
                               const KVTile& tile, int kv_head, Rows queries, size_t partial_floats) const {
  const int group = layer.heads / layer.kv.kv_heads;
  Segment segment{{}, layer.kv.head_layout(), layer.scale};
  for (int i = 0; i < kSegmentPages; ++i) {
    if (tile.pages[i] >= 0) segment.pages[i] = cache.head(layer.kv, tile.pages[i], kv_head);
  }
  Query waiting[kQueriesAtOnce];
  int count = 0;
  for (const TileReader& reader : tile.readers) {
    for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      if (count == kQueriesAtOnce) cpu.loops.attend(segment, waiting, std::exchange(count, 0));
      float* partial = partials_.as<float>() + (size_t(reader.slot) * layer.heads + head) * partial_floats;
      waiting[count++] = {queries[reader.row] + head * layer.kv.key_size, reader.begin, reader.end, partial};
    }
  }
  cpu.loops.attend(segment, waiting, count);
}

void Attention::attend(Cpu& cpu, const Cache& cache, const AttentionLayer& layer, Rows queries, Rows out) {
  const int value_size = layer.kv.value_size, kv_heads = layer.kv.kv_heads;
  auto planned = plans_.find(layer.kv.window);
  if (planned == plans_.end()) planned = plans_.emplace(layer.kv.window, plan(layer.kv)).first;
  const size_t partial_floats = round_up(value_size, kLanes) + kLanes;
  const size_t slot_floats = partial_floats * layer.heads;
  for (const RowChunk& chunk : planned->second) {
    partials_.ensure(chunk.slots.back() * slot_floats * sizeof(float));
    cpu.pool.each(static_cast<int>(chunk.tiles.size()) * kv_heads, [&](int task) {
      attend_to_tile(cpu, cache, layer, chunk.tiles[task / kv_heads], task % kv_heads, queries,
                     partial_floats);
    });
    cpu.each_row(static_cast<int>(chunk.slots.size()) - 1, [&](int row) {
      const float* partials = partials_.as<float>() + chunk.slots[row] * slot_floats;
      for (int head = 0; head < layer.heads; ++head) {
        const float sink = layer.sinks.empty() ? -INFINITY : layer.sinks[head];
        cpu.loops.merge(partials + head * partial_floats, chunk.slots[row + 1] - chunk.slots[row],
                        slot_floats, value_size, sink, out[chunk.first_row + row] + head * value_size);
      }
    });
  }
}

}  // namespace tokenloom
