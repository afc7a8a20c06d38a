#include "program.h"

#include <chrono>
#include <cstring>

#include "portable_math.h"

namespace tokenloom {
namespace {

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

Program::BufferId Program::buffer(int width) {
  require(width > 0, "a buffer cannot be empty");
  buffers_.push_back({width, {}});
  return static_cast<BufferId>(buffers_.size()) - 1;
}

int Program::rope_table(Floats frequencies, float magnitude) {
  rope_tables_.push_back({std::move(frequencies), magnitude, {}});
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
  require(span.start >= 0 && span.start <= INT32_MAX - kSegmentTokens - length && span.wanted >= 0 &&
              span.wanted <= length,
          "a span's bounds are out of range");
  for (int32_t token : span.tokens)
    require(token >= 0 && token < vocabulary_, "a token is outside the vocabulary");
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
    for (int position = span.start; position < span.end(); ++position) {
      if (position >= span.end() - span.wanted) wanted_.push_back(count());
      rows_.push_back({span.tokens[position - span.start], position, &span});
    }
    mark_pages_in_use(span);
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
void Program::make_room() {
  for (Buffer& buffer : buffers_) buffer.memory.ensure(count() * buffer.stride() * sizeof(float));
  for (size_t index = 0; index < operands_.size(); ++index)
    operand_memory_[index % 2].ensure(operands_[index].begin_step(count()));
  experts_.begin_step(count(), most_active_experts_);
}

void Program::prepare_positions() {
  for (RopeTable& rope_table : rope_tables_) {
    const size_t pairs = rope_table.frequencies.size();
    rope_table.table.resize(2 * pairs * count());
    cpu_.each_row(count(), [&](int row) {
      for (size_t i = 0; i < pairs; ++i) {
        const float angle = static_cast<float>(rows_[row].position) * rope_table.frequencies[i];
        const auto [cosine, sine] = cosine_and_sine(angle);
        rope_table.table[2 * pairs * row + i] = rope_table.magnitude * static_cast<float>(cosine);
        rope_table.table[2 * pairs * row + pairs + i] = rope_table.magnitude * static_cast<float>(sine);
      }
    });
  }
  attention_.use_rows(rows_);
}

Rows Program::run(const std::vector<Span>& spans, BufferId result, std::span<const float> given) {
  require(narrowed_ && result >= 0 && size_t(result) < buffers_.size(), "the program is not complete");
  load(spans);
  require(given.size() == given_stride_ * count(), "the given rows do not fit the step");
  given_ = given.data();
  make_room();
  prepare_positions();
  timers_.resize(stages_.size());
  auto started = std::chrono::steady_clock::now();
  for (size_t index = 0; index < stages_.size(); ++index) {
    const LoopCounts before = cpu_.pool.counts();
    stages_[index]->run(count());
    const auto now = std::chrono::steady_clock::now();
    timers_[index].seconds += std::chrono::duration<double>(now - std::exchange(started, now)).count();
    timers_[index].in_loops.add(cpu_.pool.counts(), before);
  }
  return rows(result);
}

std::vector<std::pair<std::string, Timer>> Program::take_timers() {
  std::vector<std::pair<std::string, Timer>> named;
  for (size_t index = 0; index < timers_.size(); ++index)
    named.emplace_back(stages_[index]->name, std::exchange(timers_[index], {}));
  return named;
}

}  // namespace tokenloom
