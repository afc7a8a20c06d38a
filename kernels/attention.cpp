#include "attention.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

namespace tokenloom {
namespace {

constexpr int kSlotsPerChunk = 256;
constexpr size_t kReadersPerTile = 16;
constexpr int kQueriesAtOnce = 48;

const KVCacheShape& checked(const KVCacheShape& shape, int pages) {
  require(shape.layers > 0 && shape.kv_heads > 0 && pages > 0, "the cache cannot be empty");
  require(shape.head_size > 0 && shape.head_size <= kMaxHeadSize, "the head size is out of range");
  return shape;
}

}  // namespace

KVCache::KVCache(const KVCacheShape& layout, int count)
    : shape(checked(layout, count)), pages(count), memory_(shape.page_bytes() * count), in_use_(count) {}

void KVCache::copy_page(int source, int target) {
  require(source >= 0 && source < pages && target >= 0 && target < pages, "no such page");
  mark_in_use(target);
  if (source != target) std::memcpy(head(target, 0, 0), head(source, 0, 0), shape.page_bytes());
}

// Only whole huge pages are given back. Part of one would split it for good, and its 512 small pages would
// each cost a fault to take again and a TLB entry to read: some 3% of the speed of decoding.
void KVCache::discard_page(int page) {
  require(page >= 0 && page < pages, "no such page");
  in_use_[page] = false;
  const size_t page_bytes = shape.page_bytes();
  const size_t first = page * page_bytes / Memory::kHugePage * Memory::kHugePage;
  for (size_t begin = first; begin < (page + 1) * page_bytes; begin += Memory::kHugePage) {
    const size_t end = std::min(begin + Memory::kHugePage, memory_.size());
    const auto overlapping = in_use_.begin() + begin / page_bytes;
    const auto past_them = in_use_.begin() + (end - 1) / page_bytes + 1;
    if (std::find(overlapping, past_them, true) == past_them) memory_.discard(begin, end - begin);
  }
}

void Attention::begin_step(const std::vector<TokenRow>& rows) {
  rows_ = &rows;
  plans_.clear();
}

std::vector<Attention::RowChunk> Attention::plan(int window) const {
  std::vector<RowChunk> chunks(1);
  std::map<std::array<int32_t, kSegmentPages>, size_t>
      open;  // the tile that the next reader of these pages joins
  for (int index = 0; index < static_cast<int>(rows_->size()); ++index) {
    if (chunks.back().slots.back() >= kSlotsPerChunk) {
      chunks.emplace_back().first_row = index;
      open.clear();
    }
    RowChunk& chunk = chunks.back();
    const TokenRow& row = (*rows_)[index];
    const int end = row.position + 1, begin = window > 0 ? std::max(0, end - window) : 0;
    int slot = chunk.slots.back();
    for (int base = begin / kSegmentTokens * kSegmentTokens; base < end; base += kSegmentTokens) {
      const TileReader reader{index, std::max(begin - base, 0), std::min(end - base, kSegmentTokens), slot++};
      const int32_t* pages = row.pages + base / kPageTokens;
      const int page_count = ceil_div(reader.end, kPageTokens);
      std::array<int32_t, kSegmentPages> key;
      for (int i = 0; i < kSegmentPages; ++i) key[i] = i < page_count ? pages[i] : -1;
      const auto [entry, added] = open.try_emplace(key, chunk.tiles.size());
      if (added || chunk.tiles[entry->second].readers.size() == kReadersPerTile) {
        entry->second = chunk.tiles.size();
        chunk.tiles.push_back({pages, page_count, {}});
      }
      chunk.tiles[entry->second].readers.push_back(reader);
    }
    chunk.slots.push_back(slot);
  }
  return chunks;
}

void Attention::attend_to_tile(const Cpu& cpu, const KVCache& cache, const AttentionLayer& layer,
                               const KVTile& tile, int kv_head, Rows queries, size_t partial_floats) const {
  const int head_size = cache.shape.head_size, group = layer.heads / cache.shape.kv_heads;
  Segment segment{{}, head_size, cache.shape.padded_head_size(), layer.scale};
  for (int i = 0; i < tile.page_count; ++i)
    segment.pages[i] = cache.head(tile.pages[i], layer.layer, kv_head);
  Query waiting[kQueriesAtOnce];
  int count = 0;
  for (const TileReader& reader : tile.readers) {
    for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      if (count == kQueriesAtOnce) cpu.loops.attend(segment, waiting, std::exchange(count, 0));
      float* partial = partials_.as<float>() + (size_t(reader.slot) * layer.heads + head) * partial_floats;
      waiting[count++] = {queries[reader.row] + head * head_size, reader.begin, reader.end, partial};
    }
  }
  cpu.loops.attend(segment, waiting, count);
}

void Attention::run(Cpu& cpu, KVCache& cache, const AttentionLayer& layer, Rows queries, Rows keys,
                    Rows values, Rows out) {
  const int head_size = cache.shape.head_size, kv_heads = cache.shape.kv_heads;
  for (const TokenRow& row : *rows_) cache.mark_in_use(row.pages[row.position / kPageTokens]);
  // Split by head, since the keys of neighbouring positions share cache lines.
  cpu.pool.each(kv_heads, [&](int head) {
    for (int index = 0; index < static_cast<int>(rows_->size()); ++index) {
      const TokenRow& row = (*rows_)[index];
      uint16_t* page = cache.head(row.pages[row.position / kPageTokens], layer.layer, head);
      cpu.loops.store_kv(keys[index] + head * head_size, values[index] + head * head_size, head_size,
                         row.position % kPageTokens, page);
    }
  });

  auto planned = plans_.find(layer.window);
  if (planned == plans_.end()) planned = plans_.emplace(layer.window, plan(layer.window)).first;
  const size_t partial_floats = cache.shape.padded_head_size() + kLanes,
               slot_floats = partial_floats * layer.heads;
  for (const RowChunk& chunk : planned->second) {
    partials_.ensure(chunk.slots.back() * slot_floats * sizeof(float));
    cpu.pool.each(static_cast<int>(chunk.tiles.size()) * kv_heads, [&](int task) {
      attend_to_tile(cpu, cache, layer, chunk.tiles[task / kv_heads], task % kv_heads, queries,
                     partial_floats);
    });
    cpu.each_row(static_cast<int>(chunk.slots.size()) - 1, [&](int row) {
      const float* partials = partials_.as<float>() + chunk.slots[row] * slot_floats;
      for (int head = 0; head < layer.heads; ++head) {
        cpu.loops.merge(partials + head * partial_floats, chunk.slots[row + 1] - chunk.slots[row],
                        slot_floats, head_size, out[chunk.first_row + row] + head * head_size);
      }
    });
  }
}

}  // namespace tokenloom
