#include "program.h"

#include <chrono>
#include <cstring>

#include "portable_math.h"

namespace tokenloom {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kRowsInSlice = 512;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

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

RopePosition rope_position(const TokenRow& row) {
  const Span& span = *row.span;
  if (span.rope_positions.empty()) return {row.position, row.position, row.position};
  return span.rope_positions[row.position - span.start];
}

}  // namespace

Program::BufferId Program::buffer(int width) {
  require(width > 0, "a buffer cannot be empty");
  buffers_.push_back({width, {}});
  return static_cast<BufferId>(buffers_.size()) - 1;
}

int Program::rope_table(Floats frequencies, float magnitude, std::vector<int> axes) {
  if (axes.empty()) axes.resize(frequencies.size());
  require(axes.size() == frequencies.size() &&
              std::ranges::all_of(axes, [](int axis) { return 0 <= axis && axis < 3; }),
          "each frequency needs an axis");
  rope_tables_.push_back({std::move(frequencies), magnitude, std::move(axes), {}});
  return static_cast<int>(rope_tables_.size()) - 1;
}

void Program::add_operation(RowOperation operation) {
  if (!stages_.empty() && stages_.back()->absorb(operation)) return;
  stages_.push_back(std::make_unique<RowStage>(cpu_));
  stages_.back()->absorb(operation);
}

void Program::add_stage(const char* name, std::function<void()> body) {
  stages_.push_back(std::make_unique<PlainStage>(name, std::move(body)));
}

Operand& Program::add_operand(BufferId in, std::set<Format> formats, std::optional<FoldedNorm> norm) {
  Memory& memory = operand_memory_[operands_.size() % 2];
  Operand& operand =
      operands_.emplace_back(cpu_.loops, memory, width(in), std::move(formats), std::move(norm));
  add_operation({kBlock,
                 {&buffers_[in]},
                 [=, this, &operand](const Region& region) { operand.fill(rows(in), region); },
                 &memory});
  return operand;
}

void Program::keep_wanted(std::vector<BufferId> buffers) {
  for (BufferId buffer : buffers) require(buffer >= 0 && size_t(buffer) < buffers_.size(), "no such buffer");
  require(!std::exchange(narrowed_, true), "rows can be dropped only once");
  add_stage("rows", [=, this] {
    if (wanted_.size() == rows_.size()) return;
    for (int row = 0; row < static_cast<int>(wanted_.size()); ++row) {
      if (wanted_[row] == row) continue;
      rows_[row] = rows_[wanted_[row]];
      for (BufferId buffer : buffers) {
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
  require(
      span.start >= 0 && span.start <= most_positions_ - length && span.wanted >= 0 && span.wanted <= length,
      "a span's bounds are out of range");
  for (int32_t token : span.tokens)
    require(vocabulary_ == 0 || (token >= 0 && token < vocabulary_), "a token is outside the vocabulary");
  require(span.rope_positions.empty() || std::ssize(span.rope_positions) == length,
          "each token needs a rope position");
  for (const auto& [begin, end] : span.blocks) require(end <= span.end(), "a span ends inside a block");
  for (const auto& [start, values] : span.images) {
    require(image_width_ > 0 && values.size() % image_width_ == 0 && start >= span.start &&
                std::ssize(values) / image_width_ <= span.end() - start,
            "an image does not fit its span");
  }
  check_pages(cache_.pages(PageKind::kFull), span.pages, 0, span.end());
  if (const int window = cache_.widest_window())
    check_pages(cache_.pages(PageKind::kWindow), span.window_pages, std::max(0, span.start + 1 - window),
                span.end());
  if (is_recurrent_) check_state(cache_.pages(PageKind::kState), span);
}

void Program::load(const std::vector<Span>& spans) {
  for (const Span& span : spans) check(span);
  spans_ = &spans;
  rows_.clear();
  wanted_.clear();
  for (const Span& span : spans) {
    load_rows(span);
    mark_pages_in_use(span);
  }
}

void Program::load_rows(const Span& span) {
  const int offset = count() - span.start;  // from a position to its row
  for (int position = span.start; position < span.end(); ++position) {
    if (position >= span.end() - span.wanted) wanted_.push_back(count());
    rows_.push_back({span.tokens[position - span.start], position, &span, position + 1});
  }
  for (const auto& [begin, end] : span.blocks) {
    for (int position = std::max(begin, span.start); position < end; ++position)
      rows_[offset + position].block_end = end;
  }
  for (const auto& [start, values] : span.images) {
    for (size_t index = 0; index < values.size() / image_width_; ++index)
      rows_[offset + start + index].image_row = &values[index * image_width_];
  }
}

void Program::mark_pages_in_use(const Span& span) {
  for (int index = span.start / kPageTokens; index < ceil_div(span.end(), kPageTokens); ++index) {
    cache_.pages(PageKind::kFull).mark_in_use(span.pages[index]);
    if (cache_.widest_window() > 0) cache_.pages(PageKind::kWindow).mark_in_use(span.window_pages[index]);
  }
  if (!is_recurrent_) return;
  cache_.mark_state_in_use(span.state->page, span.state->next_base < span.end());
  for (const auto& [position, page] : span.state->saves) cache_.mark_state_in_use(page, false);
}

// All of it before any stage runs, since a task cannot throw.
void Program::make_room(bool high_precision) {
  for (Buffer& buffer : buffers_) buffer.memory.ensure(count() * buffer.stride() * sizeof(float));
  for (size_t index = 0; index < operands_.size(); ++index)
    operand_memory_[index % 2].ensure(operands_[index].begin_step(count(), high_precision));
  experts_.begin_step(count(), most_active_experts_);
}

void Program::prepare_positions() {
  for (RopeTable& rope_table : rope_tables_) {
    const size_t pairs = rope_table.frequencies.size();
    rope_table.table.resize(2 * pairs * count());
    cpu_.each_row(count(), [&](int row) {
      const RopePosition position = rope_position(rows_[row]);
      for (size_t i = 0; i < pairs; ++i) {
        const float angle = static_cast<float>(position[rope_table.axes[i]]) * rope_table.frequencies[i];
        const auto [cosine, sine] = cosine_and_sine(angle);
        rope_table.table[2 * pairs * row + i] = rope_table.magnitude * static_cast<float>(cosine);
        rope_table.table[2 * pairs * row + pairs + i] = rope_table.magnitude * static_cast<float>(sine);
      }
    });
  }
  attention_.use_rows(rows_);
}

void Program::start(const std::vector<Span>& spans, std::span<const float> given, bool high_precision) {
  require(narrowed_, "the program is not complete");
  next_stage_ = SIZE_MAX;
  load(spans);
  require(given.size() == given_stride_ * count(), "the given rows do not fit the step");
  given_ = given.data();
  make_room(high_precision);
  prepare_positions();
  timers_.resize(stages_.size());
}

void Program::run_stage(size_t index, Slice slice) {
  const auto started = Clock::now();
  const LoopCounts before = cpu_.pool.counts();
  stages_[index]->run(count(), slice);
  timers_[index].seconds += seconds_since(started);
  timers_[index].in_loops.add(cpu_.pool.counts(), before);
}

Rows Program::run(const std::vector<Span>& spans, BufferId result, std::span<const float> given) {
  require(result >= 0 && size_t(result) < buffers_.size(), "no such buffer");
  start(spans, given, false);
  for (size_t index = 0; index < stages_.size(); ++index) run_stage(index, {});
  return rows(result);
}

void Program::begin(std::vector<Span> spans, std::span<const float> given, bool high_precision) {
  next_stage_ = SIZE_MAX;
  for (const Span& span : spans) require(span.images.empty(), "an image's rows would not last");
  own_spans_ = std::move(spans);
  own_given_.assign(given.begin(), given.end());
  start(own_spans_, own_given_, high_precision && most_active_experts_ == 0);
  next_stage_ = 0;
  next_slice_ = 0;
}

bool Program::advance(double seconds) {
  require(next_stage_ < stages_.size(), "no step has begun");
  const auto started = Clock::now();
  do {
    const Slice slice{next_slice_, std::max(count() / kRowsInSlice, 1)};
    run_stage(next_stage_, slice);
    next_slice_ = slice.is_last() ? 0 : next_slice_ + 1;
    if (slice.is_last()) ++next_stage_;
  } while (next_stage_ < stages_.size() && seconds_since(started) < seconds);
  return next_stage_ == stages_.size();
}

void Program::shrink() {
  next_stage_ = SIZE_MAX;
  rows_.clear();
  for (Buffer& buffer : buffers_) buffer.memory = {};
  for (Memory& memory : operand_memory_) memory = {};
  own_given_ = Floats();
}

std::vector<std::pair<std::string, Timer>> Program::take_timers() {
  std::vector<std::pair<std::string, Timer>> named;
  for (size_t index = 0; index < timers_.size(); ++index)
    named.emplace_back(stages_[index]->name, std::exchange(timers_[index], {}));
  return named;
}

}  // namespace tokenloom
