#include "cache.h"

#include <algorithm>
#include <cstring>

#include "layout.h"

namespace tokenloom {
namespace {

// `sizes` is all that the runs have to divide, joined by `|`. With 16 bits there is no need to rotate.
int rotation_for(KVFormat format, int sizes) {
  const int power_of_two = sizes & -sizes;
  return format == KVFormat::kInt8 && power_of_two >= kLanes ? power_of_two : 0;
}

int end_of(const KVPart& part) {
  return part.offset + kLine + kPageTokens * part.stride * (part.format == KVFormat::kInt8 ? 1 : 2);
}

HeadLayout head_layout(const KVLayer& layer) {
  const int key_size = layer.key_size, value_size = layer.value_size;
  if (layer.is_latent) {
    const int rotation = rotation_for(layer.key_format, key_size | value_size);
    const KVPart keys{layer.key_format, key_size, round_up(key_size, kLanes), rotation, 0, true};
    KVPart values = keys;
    values.size = value_size;
    return {keys, values, end_of(keys)};
  }
  const KVPart keys{
      layer.key_format, key_size, round_up(key_size, 2), rotation_for(layer.key_format, key_size), 0, false};
  const KVPart values{layer.value_format,
                      value_size,
                      round_up(value_size, kLanes),
                      rotation_for(layer.value_format, value_size),
                      end_of(keys),
                      true};
  return {keys, values, end_of(values)};
}

}  // namespace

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
  require(layer.kv_heads > 0 && layer.window >= 0 && layer.first_position >= 0,
          "a layer's cache cannot be empty");
  require(std::min(layer.key_size, layer.value_size) > 0 &&
              std::max(layer.key_size, layer.value_size) <= kMaxHeadSize &&
              (!layer.is_latent || layer.value_size <= layer.key_size),
          "the head size is out of range");
  size_t& bytes = kv_bytes_[size_t(layer.kind())];
  layer.offset = bytes;
  layer.head = head_layout(layer);
  bytes += size_t(layer.head.bytes) * layer.kv_heads;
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
    if (!has_log_[source]) bytes = bytes_without_log(kind);
  }
  if (source != target && bytes > 0) std::memcpy(all.at(target), all.at(source), bytes);
}

size_t Cache::bytes_without_log(PageKind kind) const {
  return kind == PageKind::kState ? sizeof(float) * state_floats_ : page_bytes(kind);
}

std::span<const uint8_t> Cache::read_page(PageKind kind, int page) const {
  require(pages(kind).has(page), "no such page");
  return {pages(kind).at(page), bytes_without_log(kind)};
}

size_t Cache::write_page(PageKind kind, int page, std::span<const uint8_t> data) {
  const size_t bytes = bytes_without_log(kind);
  require(pages(kind).has(page) && data.size() >= bytes, "the data does not fit a page");
  pages(kind).mark_in_use(page);
  if (kind == PageKind::kState) has_log_[page] = false;
  std::copy_n(data.data(), bytes, pages(kind).at(page));
  return bytes;
}

void Cache::discard_page(PageKind kind, int page) {
  require(pages(kind).has(page), "no such page");
  pages(kind).discard(page);
}

}  // namespace tokenloom
