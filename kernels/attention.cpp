#include "attention.h"

#include <algorithm>
#include <atomic>
#include <cmath>

namespace tokenloom {
namespace {

constexpr int kMostQueries = AttentionPlan::kMostQueries;

// What a row sees of a segment, counted from the segment's start. It may be nothing.
Visible within(Visible visible, int segment) {
  visible.begin = std::max(visible.begin - segment * kSegmentTokens, 0);
  visible.end = std::min(visible.end - segment * kSegmentTokens, kSegmentTokens);
  return visible;
}

}  // namespace

void AttentionContext::use_rows(const std::vector<TokenRow>& rows) {
  rows_ = &rows;
  plans_.clear();
}

const AttentionPlan& AttentionContext::plan(const AttentionLayer& layer, int threads) {
  const KVLayer& kv = layer.kv;
  const std::tuple shape{kv.window,   kv.first_position, kv.is_bidirectional,
                         kv.kv_heads, kv.value_size,     layer.heads};
  return plans_.try_emplace(shape, *rows_, kv, layer.heads, threads).first->second;
}

AttentionStage::AttentionStage(Cpu& cpu, const Cache& cache, AttentionContext& context, AttentionLayer layer,
                               const Buffer& queries, const Buffer& out)
    : Stage("attention"),
      cpu_(cpu),
      cache_(cache),
      context_(context),
      layer_(std::move(layer)),
      queries_(queries),
      out_(out),
      state_floats_(round_up(layer_.kv.value_size, kLanes) + kLanes),
      query_words_(2 * round_up(layer_.kv.key_size, kLanes) + 2 * kLanes) {}

bool AttentionStage::absorb(const RowOperation& operation) {
  if (operation.group == RowOperation::kWholeRows || layer_.kv.value_size % operation.group != 0)
    return false;
  // A row's operations must not change the queries, or the cache, that other tasks have yet to read.
  const auto& buffers = operation.buffers;
  if (std::ranges::count(buffers, &out_) == 0 || std::ranges::count(buffers, &queries_) > 0 ||
      operation.writes_cache)
    return false;
  operations_.push_back(operation);
  return true;
}

void AttentionStage::run(int, Slice slice) {
  const int threads = cpu_.pool.size();
  const AttentionPlan& plan = context_.plan(layer_, threads);
  context_.for_threads.ensure(threads * kMostQueries *
                              (state_floats_ * sizeof(float) + query_words_ * sizeof(int16_t)));
  context_.for_split_tiles.ensure(plan.states * state_floats_ * sizeof(float));
  if (slice.index == 0) {
    context_.unfinished.clear();
    for (const QueryTile& tile : plan.tiles) context_.unfinished.push_back(tile.segments);
  }
  const auto [first, count] = slice.of(static_cast<int>(plan.tasks.size()));
  cpu_.pool.each(count, [&, first = first](int task, int thread) { run_task(plan, first + task, thread); });
}

void AttentionStage::run_task(const AttentionPlan& plan, int index, int thread) const {
  const AttentionPlan::Task& task = plan.tasks[index];
  const QueryTile& tile = plan.tiles[task.tile];
  const int count = tile.queries();
  const bool is_split = tile.first_state >= 0;
  const auto split_states = [&](int segment) {
    return context_.for_split_tiles.as<float>() +
           (tile.first_state + (segment - tile.first_segment) * count) * state_floats_;
  };
  float* own_states =
      context_.for_threads.as<float>() + thread * kMostQueries * (state_floats_ + query_words_ / 2);
  int16_t* words = reinterpret_cast<int16_t*>(own_states + kMostQueries * state_floats_);
  float* states = is_split ? split_states(task.first_segment) : own_states;

  clear(states, count);
  Query queries[kMostQueries];
  for (int i = 0; i < count; ++i, words += query_words_) {
    const float* query = queries_.rows()[tile.first_row + i / tile.heads] +
                         (tile.first_head + i % tile.heads) * layer_.kv.key_size;
    queries[i] = {words, cpu_.loops.prepare_query(layer_.kv.head, query, layer_.scale, words), 0, 0,
                  states + i * state_floats_};
  }
  for (int segment = task.first_segment, end = segment + task.segments; segment < end; ++segment) {
    Segment pages{&layer_.kv.head, {}, {}};
    if (segment + 1 < end) {
      list_upcoming(tile, segment + 1, pages);
    } else if (index + 1 < std::ssize(plan.tasks)) {
      list_upcoming(plan.tiles[plan.tasks[index + 1].tile], plan.tasks[index + 1].first_segment, pages);
    }
    attend(tile, segment, queries, pages);
  }

  if (is_split) {  // whichever task ends last merges them all, which spares a barrier
    if (std::atomic_ref(context_.unfinished[task.tile]).fetch_sub(1, std::memory_order_acq_rel) > 1) return;
    clear(own_states, count);
    for (int segment = tile.first_segment; segment < tile.first_segment + tile.segments; ++segment) {
      for (int i = 0; i < count; ++i)
        cpu_.loops.merge(layer_.kv.head, split_states(segment) + i * state_floats_,
                         own_states + i * state_floats_);
    }
  }
  finish(tile, own_states);
}

void AttentionStage::clear(float* states, int count) const {
  std::fill_n(states, count * state_floats_, 0.0f);
  for (int i = 0; i < count; ++i) states[(i + 1) * state_floats_ - kLanes] = kPowerOfEmptyState;
}

const float* AttentionStage::biases_from(int head, int distance) const {
  const int middle = layer_.reach + kLanes;
  return layer_.distance_biases.data() + size_t(head) * (2 * middle + 1) + middle + distance;
}

void AttentionStage::list_upcoming(const QueryTile& tile, int segment, Segment& pages) const {
  const TokenRow& row = context_.rows()[tile.first_row + tile.rows - 1];
  const Visible visible = within({row, layer_.kv}, segment);
  const int kv_head = tile.first_head / (layer_.heads / layer_.kv.kv_heads);
  for (int page = visible.begin / kPageTokens, i = 0; page * kPageTokens < visible.end; ++page, ++i)
    pages.upcoming[i] =
        cache_.head(layer_.kv, page_table(row, layer_.kv)[segment * kSegmentPages + page], kv_head);
}

// Consecutive rows that see the same pages of the segment read them together.
void AttentionStage::attend(const QueryTile& tile, int segment, const Query* queries, Segment& pages) const {
  const int kv_head = tile.first_head / (layer_.heads / layer_.kv.kv_heads);
  Query waiting[kMostQueries];
  int count = 0;
  const auto flush = [&] {
    if (count == 0) return;
    cpu_.loops.attend(pages, waiting, std::exchange(count, 0));
    pages = {pages.layout, {}, {}};
  };
  const Span* reader = nullptr;  // of the last row that waits
  for (int index = 0; index < tile.rows; ++index) {
    const TokenRow& row = context_.rows()[tile.first_row + index];
    const Visible visible = within({row, layer_.kv}, segment);
    if (visible.begin >= visible.end) continue;
    const int first_page = visible.begin / kPageTokens, end_page = ceil_div(visible.end, kPageTokens);
    const auto head_in = [&](int page) {
      return cache_.head(layer_.kv, page_table(row, layer_.kv)[segment * kSegmentPages + page], kv_head);
    };
    if (std::exchange(reader, row.span) != row.span) {
      bool shares_all = first_page == 0 && end_page == kSegmentPages;
      for (int page = 0; shares_all && page < kSegmentPages; ++page)
        shares_all = pages.pages[page] == head_in(page);
      if (!shares_all) flush();
    }
    for (int page = first_page; page < end_page; ++page) {
      if (pages.pages[page] == nullptr) pages.pages[page] = head_in(page);
    }
    for (int head = 0; head < tile.heads; ++head) {
      Query& query = waiting[count++] = queries[index * tile.heads + head];
      query.begin = visible.begin;
      query.end = visible.end;
      if (layer_.reach > 0)
        query.biases = biases_from(tile.first_head + head, segment * kSegmentTokens - row.position);
    }
  }
  flush();
}

void AttentionStage::finish(const QueryTile& tile, const float* states) const {
  const int size = layer_.kv.value_size;
  for (int row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
    for (int head = tile.first_head; head < tile.first_head + tile.heads; ++head, states += state_floats_) {
      const float sink = layer_.sinks.empty() ? -INFINITY : layer_.sinks[head];
      cpu_.loops.finish_attention(layer_.kv.head, states, sink, out_.rows()[row] + head * size);
    }
  }
  const Region region{tile.first_row, tile.first_row + tile.rows, tile.first_head * size, tile.heads * size};
  for (const RowOperation& operation : operations_) operation.run(region);
}

}  // namespace tokenloom
