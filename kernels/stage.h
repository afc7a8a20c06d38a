// What a program is made of at run time. A barrier costs microseconds on many cores, so work on single rows
// has no loop of its own where it can help it: it joins the stage before, and runs on each piece of that
// stage's result while the piece is still in a core's cache.
#pragma once

#include <functional>
#include <vector>

#include "cpu.h"

namespace tokenloom {

// A row of floats for each token of a step, padded with zeros to whole blocks.
struct Buffer {
  int width;
  Memory memory;

  // The extra vector lets loops read past a head's end, and keeps rows off each other's cache sets.
  size_t stride() const { return static_cast<size_t>(round_up(width, kBlock) + kLanes); }
  Rows rows() const { return {memory.as<float>(), stride()}; }
};

struct Region {
  int first_row, end_row;
  int first_column, columns;
};

// Work in which no row depends on another.
struct RowOperation {
  static constexpr int kWholeRows = 0;

  // It can be given any columns that are whole multiples of `group`, or reach the row's end. Its `buffers`
  // then have one width, and it touches only those columns of them. With kWholeRows it may touch any.
  int group;
  std::vector<const Buffer*> buffers;
  std::function<void(const Region&)> run;
  const Memory* fills = nullptr;  // the memory of the operand that it writes, if it does
  bool writes_cache = false;
};

// One of some equal shares of a stage's tasks, which are run in order. Others may use the threads in between.
struct Slice {
  int index = 0, count = 1;

  bool is_last() const { return index + 1 == count; }
  // The first of its tasks, and their number.
  std::pair<int, int> of(int tasks) const {
    const auto boundary = [&](int64_t at) { return static_cast<int>(tasks * at / count); };
    return {boundary(index), boundary(index + 1) - boundary(index)};
  }
};

class Stage {
 public:
  explicit Stage(const char* kind) : name(kind) {}
  virtual ~Stage() = default;

  // Takes on the operation that comes next in the program, if it can.
  virtual bool absorb(const RowOperation&) { return false; }
  // A stage that is quick does all its work in the last slice.
  virtual void run(int rows, Slice slice) = 0;

  const char* const name;  // for the timers
};

// Operations that no other stage could absorb. Each row goes through all of them in turn.
class RowStage : public Stage {
 public:
  explicit RowStage(Cpu& cpu) : Stage("rows"), cpu_(cpu) {}

  bool absorb(const RowOperation& operation) override {
    operations_.push_back(operation);
    return true;
  }
  void run(int rows, Slice slice) override {
    if (!slice.is_last()) return;
    cpu_.each_row(rows, [&](int row) {
      for (const RowOperation& operation : operations_)
        operation.run({row, row + 1, 0, operation.buffers.front()->width});
    });
  }

 private:
  Cpu& cpu_;
  std::vector<RowOperation> operations_;
};

class PlainStage : public Stage {
 public:
  PlainStage(const char* kind, std::function<void()> body) : Stage(kind), body_(std::move(body)) {}

  void run(int, Slice slice) override {
    if (slice.is_last()) body_();
  }

 private:
  std::function<void()> body_;
};

}  // namespace tokenloom
