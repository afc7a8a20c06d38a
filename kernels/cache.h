// What a model's layers remember of each sequence: keys and values by position, and recurrent states.
#pragma once

#include <array>
#include <vector>

#include "cpu.h"

namespace tokenloom {

// As in src/tokenloom/cache_layout.py. Each kind has ids of its own.
enum class PageKind { kFull, kWindow, kState };

// Rows that a state's log holds, so the most drafts that a recurrent model can check in one step.
constexpr int kMaxRollback = 8;

// One attention layer's keys and values.
struct KVLayer {
  int kv_heads;
  int key_size;
  int value_size;
  bool is_latent;  // as in MLA, a value is the start of its key, and is not stored apart
  int window;      // a row sees this many positions, its own included; 0 for all
  KVFormat key_format = KVFormat::kInt16;
  KVFormat value_format = KVFormat::kInt16;  // a latent layer has only the keys'
  int first_position = 0;                    // no row sees those before it
  bool is_bidirectional = false;             // a row also sees the later rows of its block
  size_t offset = 0;                         // of its first head in a page, in bytes
  HeadLayout head = {};                      // this too is set as the layer is added

  PageKind kind() const { return window > 0 ? PageKind::kWindow : PageKind::kFull; }
};

// One recurrent operation's share of a state page, in floats. All the states come before all the logs.
struct StateLayer {
  size_t state_offset;
  size_t log_offset;
  size_t log_row_floats;
};

// Pages of one size. Their memory is taken as they come into use.
class Pages {
 public:
  Pages() = default;
  Pages(size_t page_bytes, int count);

  bool has(int page) const { return page >= 0 && size_t(page) < in_use_.size(); }
  uint8_t* at(int page) const { return memory_.as() + page * page_bytes_; }
  // Call it before writing to a page, or discarding a neighbour may wipe what was written.
  void mark_in_use(int page) { in_use_[page] = true; }
  // Gives a page's memory back to the system, apart from any huge page that it shares with a page in use.
  // It may be used again, and holds anything finite until then.
  void discard(int page);

 private:
  size_t page_bytes_ = 0;
  Memory memory_;
  std::vector<bool> in_use_;
};

// A page holds every layer of its kind. So the layers are added first, and then the pages are reserved.
class Cache {
 public:
  int add_kv_layer(KVLayer layer);
  StateLayer add_state_layer(size_t state_floats, size_t log_row_floats);
  size_t page_bytes(PageKind kind) const;
  void reserve(PageKind kind, int count);

  const KVLayer& kv_layer(int index) const { return kv_layers_.at(index); }
  int widest_window() const { return widest_window_; }
  Pages& pages(PageKind kind) { return pages_[size_t(kind)]; }
  const Pages& pages(PageKind kind) const { return pages_[size_t(kind)]; }

  uint8_t* head(const KVLayer& layer, int page, int kv_head) const {
    return pages(layer.kind()).at(page) + layer.offset + size_t(kv_head) * layer.head.bytes;
  }
  float* state(const StateLayer& layer, int page) const {
    return reinterpret_cast<float*>(pages(PageKind::kState).at(page)) + layer.state_offset;
  }
  // The log is a ring, so rows stay where they are as the state catches up with them.
  float* log_row(const StateLayer& layer, int page, int position) const {
    return reinterpret_cast<float*>(pages(PageKind::kState).at(page)) + state_floats_ + layer.log_offset +
           position % kMaxRollback * layer.log_row_floats;
  }
  // As Pages::mark_in_use, for a state. Most have nothing in their log, which then need not be copied.
  void mark_state_in_use(int page, bool has_log);

  void copy_page(PageKind kind, int source, int target);
  void discard_page(PageKind kind, int page);
  // These two leave out a state's log. The second takes what it needs from the start of `data`, and says how
  // much.
  std::span<const uint8_t> read_page(PageKind kind, int page) const;
  size_t write_page(PageKind kind, int page, std::span<const uint8_t> data);

 private:
  size_t bytes_without_log(PageKind kind) const;

  std::vector<KVLayer> kv_layers_;
  int widest_window_ = 0;
  std::array<size_t, 2> kv_bytes_{};  // in a full page, and in a window page
  size_t state_floats_ = 0;
  size_t log_floats_ = 0;
  bool is_reserved_ = false;
  std::array<Pages, 3> pages_;
  std::vector<bool> has_log_;
};

}  // namespace tokenloom
