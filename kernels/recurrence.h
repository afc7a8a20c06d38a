// Runs a recurrent operation over a step's spans: convolutions, Gated DeltaNet and Mamba-2 alike.
//
// A state advances one row at a time, in prefill too, so no chunking can change a bit. Rows that may be taken
// back, such as drafts, advance a scratch copy, and their inputs go to the log. A later step replays those
// that held.
#pragma once

#include <functional>
#include <vector>

#include "batch.h"
#include "cache.h"

namespace tokenloom {

// The state is made of parts, such as heads, that advance independently.
struct Recurrence {
  using Advance = std::function<void(int part, float* state, const RecurrentRow* rows, int count)>;

  int parts;
  size_t part_floats;
  std::vector<int> input_floats;  // for each input, padded to whole vectors
  StateLayer layer;
  Advance advance;
};

class RecurrenceRunner {
 public:
  // The rows of `inputs` and `out` are those of the spans, in order.
  void run(Cpu& cpu, const Cache& cache, const Recurrence& recurrence, const std::vector<Span>& spans,
           std::span<const Rows> inputs, Rows out);

 private:
  void list_rows(const Cache& cache, const Recurrence& recurrence, const std::vector<Span>& spans,
                 std::span<const Rows> inputs, Rows out);

  std::vector<RecurrentRow> rows_;  // for each span, those in its log and then its own
  std::vector<size_t> first_rows_;
};

}  // namespace tokenloom
