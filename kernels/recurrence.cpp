#include "recurrence.h"

#include <algorithm>

namespace tokenloom {
namespace {

// `rows` begins at the state's base.
void advance_part(const Cache& cache, const Recurrence& recurrence, const Span& span, int part,
                  const RecurrentRow* rows) {
  const StateSpan& own = *span.state;
  const size_t size = recurrence.part_floats;
  float* state = cache.state(recurrence.layer, own.page) + part * size;
  if (own.base == 0) std::fill_n(state, size, 0.0f);
  int position = own.base;
  const auto advance_to = [&](int end) {
    if (end > position) recurrence.advance(part, state, rows + (position - own.base), end - position);
    position = end;
  };
  for (const auto& [at, page] : own.saves) {
    advance_to(at);
    std::copy_n(state, size, cache.state(recurrence.layer, page) + part * size);
  }
  advance_to(own.next_base);
  if (position < span.end()) {
    thread_local Memory scratch;  // so that it stays in this core's cache
    scratch.ensure(size * sizeof(float));
    std::copy_n(state, size, scratch.as<float>());
    state = scratch.as<float>();
    advance_to(span.end());
  }
}

void write_log(const Cache& cache, const Recurrence& recurrence, const Span& span, const RecurrentRow* rows) {
  const StateSpan& own = *span.state;
  for (int position = std::max(span.start, own.next_base); position < span.end(); ++position) {
    float* logged = cache.log_row(recurrence.layer, own.page, position);
    for (size_t i = 0; i < recurrence.input_floats.size(); ++i)
      logged = std::copy_n(rows[position - own.base].inputs[i], recurrence.input_floats[i], logged);
  }
}

}  // namespace

void RecurrenceRunner::list_rows(const Cache& cache, const Recurrence& recurrence,
                                 const std::vector<Span>& spans, std::span<const Rows> inputs, Rows out) {
  rows_.clear();
  first_rows_.clear();
  int row = 0;
  for (const Span& span : spans) {
    first_rows_.push_back(rows_.size());
    for (int position = span.state->base; position < span.start; ++position) {
      RecurrentRow& replayed = rows_.emplace_back();
      const float* logged = cache.log_row(recurrence.layer, span.state->page, position);
      for (size_t i = 0; i < inputs.size(); logged += recurrence.input_floats[i++])
        replayed.inputs[i] = logged;
    }
    for (int position = span.start; position < span.end(); ++position, ++row) {
      RecurrentRow& own = rows_.emplace_back();
      for (size_t i = 0; i < inputs.size(); ++i) own.inputs[i] = inputs[i][row];
      own.out = out[row];
    }
  }
}

void RecurrenceRunner::run(Cpu& cpu, const Cache& cache, const Recurrence& recurrence,
                           const std::vector<Span>& spans, std::span<const Rows> inputs, Rows out) {
  list_rows(cache, recurrence, spans, inputs, out);
  const int count = static_cast<int>(spans.size());
  cpu.pool.each(count * recurrence.parts, [&](int task) {
    const int index = task / recurrence.parts;
    advance_part(cache, recurrence, spans[index], task % recurrence.parts, rows_.data() + first_rows_[index]);
  });
  // Only now, since the new rows may take the places of those that were replayed.
  if (std::ranges::any_of(spans, [](const Span& span) { return span.state->next_base < span.end(); })) {
    cpu.each_row(count, [&](int index) {
      write_log(cache, recurrence, spans[index], rows_.data() + first_rows_[index]);
    });
  }
}

}  // namespace tokenloom
