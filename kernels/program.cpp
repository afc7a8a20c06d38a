#include "program.h"

#include <cmath>
#include <cstring>

namespace tokenloom {
namespace {

// The extra vector lets loops read past a head's end, and keeps rows off each other's cache sets.
size_t stride_of(int width) { return static_cast<size_t>(round_up(width, kBlock) + kLanes); }

void check_pages(const Pages& pages, const std::vector<int32_t>& table, int begin, int end) {
  require(size_t(end) <= table.size() * kPageTokens, "a span has too few pages");
  for (int index = begin / kPageTokens; index < ceil_div(end, kPageTokens); ++index)
    require(pages.has(table[index]), "no such page");
}

void check_state(const Pages& pages, const Span& span) {
  require(span.state && pages.has(span.state->page), "a span has no state");
  const StateSpan& state = *span.state;
  require(state.base >= std::max(0, span.start - kMaxRollback) && state.base <= span.start &&
              state.next_base >= std::max(state.base, span.end() - kMaxRollback) &&
              state.next_base <= span.end(),
          "a state's log is too short for its span");
  int earliest = state.base;
  for (const auto& [position, page] : state.saves) {
    require(pages.has(page) && page != state.page && position >= earliest && position <= state.next_base,
            "a state cannot be saved there");
    earliest = position;
  }
}

}  // namespace

Program::Buffer Program::buffer(int width) {
  require(width > 0, "a buffer cannot be empty");
  buffers_.push_back({width, {}});
  return static_cast<Buffer>(buffers_.size()) - 1;
}

int Program::rope_table(Floats frequencies, float magnitude) {
  rope_tables_.push_back({std::move(frequencies), magnitude, {}});
  return static_cast<int>(rope_tables_.size()) - 1;
}

Rows Program::rows(Buffer buffer) const {
  return {buffers_[buffer].memory.as<float>(), stride_of(buffers_[buffer].width)};
}

void Program::keep_wanted(std::vector<Buffer> buffers) {
  for (Buffer buffer : buffers) require(buffer >= 0 && size_t(buffer) < buffers_.size(), "no such buffer");
  require(!std::exchange(narrowed_, true), "rows can be dropped only once");
  operations_.push_back([=, this] {
    if (wanted_.size() == rows_.size()) return;
    for (int row = 0; row < static_cast<int>(wanted_.size()); ++row) {
      if (wanted_[row] == row) continue;
      rows_[row] = rows_[wanted_[row]];
      for (Buffer buffer : buffers) {
        const Rows all = rows(buffer);
        std::memcpy(all[row], all[wanted_[row]], all.stride * sizeof(float));
      }
    }
    rows_.resize(wanted_.size());
    prepare_positions();
  });
}

void Program::check(const Span& span) const {
  const int length = static_cast<int>(span.tokens.size());
  require(span.start >= 0 && span.start <= INT32_MAX - kSegmentTokens - length && span.wanted >= 0 &&
              span.wanted <= length,
          "a span's bounds are out of range");
  for (int32_t token : span.tokens)
    require(token >= 0 && token < vocabulary_, "a token is outside the vocabulary");
  check_pages(cache_.pages(PageKind::kFull), span.pages, 0, span.end());
  if (const int window = cache_.widest_window())
    check_pages(cache_.pages(PageKind::kWindow), span.window_pages, std::max(0, span.start + 1 - window),
                span.end());
  if (cache_.page_bytes(PageKind::kState) > 0) check_state(cache_.pages(PageKind::kState), span);
}

void Program::load(const std::vector<Span>& spans) {
  for (const Span& span : spans) check(span);
  spans_ = &spans;
  rows_.clear();
  wanted_.clear();
  for (const Span& span : spans) {
    for (int position = span.start; position < span.end(); ++position) {
      if (position >= span.end() - span.wanted) wanted_.push_back(count());
      rows_.push_back({span.tokens[position - span.start], position, &span});
    }
    if (cache_.page_bytes(PageKind::kState) == 0) continue;
    cache_.mark_state_in_use(span.state->page, span.state->next_base < span.end());
    for (const auto& [position, page] : span.state->saves) cache_.mark_state_in_use(page, false);
  }
}

void Program::prepare_positions() {
  for (RopeTable& rope_table : rope_tables_) {
    const size_t pairs = rope_table.frequencies.size();
    rope_table.table.resize(2 * pairs * count());
    cpu_.each_row(count(), [&](int row) {
      for (size_t i = 0; i < pairs; ++i) {
        const float angle = static_cast<float>(rows_[row].position) * rope_table.frequencies[i];
        rope_table.table[2 * pairs * row + i] = rope_table.magnitude * std::cos(angle);
        rope_table.table[2 * pairs * row + pairs + i] = rope_table.magnitude * std::sin(angle);
      }
    });
  }
  attention_.use_rows(rows_);
}

Rows Program::run(const std::vector<Span>& spans, Buffer result) {
  require(narrowed_ && result >= 0 && size_t(result) < buffers_.size(), "the program is not complete");
  load(spans);
  for (Storage& storage : buffers_) storage.memory.ensure(count() * stride_of(storage.width) * sizeof(float));
  prepare_positions();
  for (const auto& operation : operations_) operation();
  return rows(result);
}

}  // namespace tokenloom
