#include "cache.h"

#include <algorithm>
#include <cstring>

namespace tokenloom {

Pages::Pages(size_t page_bytes, int count)
    : page_bytes_(page_bytes), memory_(page_bytes * count), in_use_(count) {}

// Only whole huge pages are given back. Part of one would split it for good, and its 512 small pages would
// each cost a fault to take again and a TLB entry to read: some 3% of the speed of decoding.
void Pages::discard(int page) {
  in_use_[page] = false;
  const size_t first = page * page_bytes_ / Memory::kHugePage * Memory::kHugePage;
  for (size_t begin = first; begin < (page + 1) * page_bytes_; begin += Memory::kHugePage) {
    const size_t end = std::min(begin + Memory::kHugePage, memory_.size());
    const auto overlapping = in_use_.begin() + begin / page_bytes_;
    const auto past_them = in_use_.begin() + (end - 1) / page_bytes_ + 1;
    if (std::find(overlapping, past_them, true) == past_them) memory_.discard(begin, end - begin);
  }
}

int Cache::add_kv_layer(KVLayer layer) {
  require(!is_reserved_, "the cache has been reserved already");
  require(layer.kv_heads > 0 && layer.window >= 0, "a layer's cache cannot be empty");
  require(std::min(layer.key_size, layer.value_size) > 0 &&
              std::max(layer.key_size, layer.value_size) <= kMaxHeadSize &&
              (!layer.is_latent || layer.value_size <= layer.key_size),
          "the head size is out of range");
  size_t& bytes = kv_bytes_[size_t(layer.kind())];
  layer.offset = bytes;
  bytes += sizeof(uint16_t) * layer.head_elements() * layer.kv_heads;
  widest_window_ = std::max(widest_window_, layer.window);
  kv_layers_.push_back(layer);
  return static_cast<int>(kv_layers_.size()) - 1;
}

StateLayer Cache::add_state_layer(size_t state_floats, size_t log_row_floats) {
  require(!is_reserved_, "the cache has been reserved already");
  const StateLayer layer{state_floats_, log_floats_, log_row_floats};
  state_floats_ += state_floats;
  log_floats_ += kMaxRollback * log_row_floats;
  return layer;
}

size_t Cache::page_bytes(PageKind kind) const {
  return kind == PageKind::kState ? sizeof(float) * (state_floats_ + log_floats_) : kv_bytes_[size_t(kind)];
}

void Cache::reserve(PageKind kind, int count) {
  require(count >= 0, "the number of pages is negative");
  is_reserved_ = true;
  pages(kind) = Pages(page_bytes(kind), count);
  if (kind == PageKind::kState) has_log_.assign(count, false);
}

void Cache::mark_state_in_use(int page, bool has_log) {
  pages(PageKind::kState).mark_in_use(page);
  has_log_[page] = has_log;
}

void Cache::copy_page(PageKind kind, int source, int target) {
  Pages& all = pages(kind);
  require(all.has(source) && all.has(target), "no such page");
  all.mark_in_use(target);
  size_t bytes = page_bytes(kind);
  if (kind == PageKind::kState) {
    has_log_[target] = has_log_[source];
    if (!has_log_[source]) bytes = sizeof(float) * state_floats_;
  }
  if (source != target && bytes > 0) std::memcpy(all.at(target), all.at(source), bytes);
}

void Cache::discard_page(PageKind kind, int page) {
  require(pages(kind).has(page), "no such page");
  pages(kind).discard(page);
}

}  // namespace tokenloom
