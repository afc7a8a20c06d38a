#include "linear.h"

#include <numeric>

#include "layout.h"

namespace tokenloom {
namespace {

constexpr int kWidestTask = 512;  // the largest head in use; wider tasks would be too few

}  // namespace

LinearStage::LinearStage(Cpu& cpu, Operand& operand, const std::vector<Target>& targets, bool accumulate)
    : Stage("linear"), cpu_(cpu), operand_(operand), accumulate_(accumulate) {
  for (const Target& target : targets) bundles_.push_back({target.buffer->width, kPanel, {target}, {}});
  tasks_ = panels_ = split(true);
}

bool LinearStage::Bundle::has(const Buffer* buffer) const {
  return std::ranges::any_of(targets, [&](const Target& target) { return target.buffer == buffer; }) ||
         std::ranges::any_of(operations, [&](const RowOperation& operation) {
           return std::ranges::count(operation.buffers, buffer) > 0;
         });
}

// The operation joins all the bundles that share a buffer with it. So no two bundles ever share one, and the
// order between their operations does not matter.
bool LinearStage::absorb(const RowOperation& operation) {
  if (operation.group == RowOperation::kWholeRows || operation.fills == &operand_.memory()) return false;
  const int width = operation.buffers.front()->width;
  const auto covering = [&](int a, int b) {
    return static_cast<int>(std::min(std::lcm<int64_t>(a, b), int64_t{round_up(width, kPanel)}));
  };
  Bundle joined{width, covering(kPanel, operation.group), {}, {}};
  std::vector<Bundle> bundles;
  for (const Bundle& bundle : bundles_) {
    const auto is_earlier_fill = [&](const RowOperation& other) {
      return other.fills && other.fills == operation.fills;
    };
    if (std::ranges::any_of(bundle.operations, is_earlier_fill)) return false;
    if (std::ranges::none_of(operation.buffers, [&](const Buffer* buffer) { return bundle.has(buffer); })) {
      bundles.push_back(bundle);
      continue;
    }
    joined.task_columns = covering(joined.task_columns, bundle.task_columns);
    joined.targets.insert(joined.targets.end(), bundle.targets.begin(), bundle.targets.end());
    joined.operations.insert(joined.operations.end(), bundle.operations.begin(), bundle.operations.end());
  }
  if (joined.task_columns > kWidestTask) return false;
  joined.operations.push_back(operation);
  bundles.push_back(std::move(joined));
  bundles_ = std::move(bundles);
  tasks_ = split(false);
  panels_ = split(true);
  return true;
}

std::vector<LinearStage::Columns> LinearStage::split(bool by_panel) const {
  std::vector<Columns> all;
  for (const Bundle& bundle : bundles_) {
    if (by_panel && bundle.targets.empty()) continue;
    const int step = by_panel ? kPanel : bundle.task_columns;
    for (int first = 0; first < bundle.width; first += step)
      all.push_back({&bundle, first, std::min(step, bundle.width - first)});
  }
  return all;
}

void LinearStage::multiply(const Columns& columns, int first_row, int end_row, const float* factors) const {
  for (const auto& [buffer, matrix] : columns.bundle->targets) {
    const Rows out = buffer->rows();
    const Prepared inputs = operand_.prepared(matrix.packed.format, first_row);
    for (int column = columns.first; column < columns.first + columns.count; column += kPanel) {
      cpu_.loops.multiply({&matrix.packed, column / kPanel, inputs, end_row - first_row,
                           out[first_row] + column, out.stride, accumulate_,
                           factors == nullptr ? nullptr : factors + first_row,
                           operand_.has_high_precision(matrix.packed.format)});
    }
  }
}

void LinearStage::run(int rows, Slice slice) {
  if (rows == 0) return;
  const float* factors = operand_.finish(rows);
  const int threads = cpu_.pool.size(), tasks = static_cast<int>(tasks_.size()),
            panels = static_cast<int>(panels_.size());
  const Bands bands(rows, tasks, threads);
  if (bands.count * tasks >= 2 * threads || panels <= tasks) {
    const auto [first, count] = slice.of(bands.count * tasks);
    return cpu_.pool.each(count, [&, first = first](int index) {
      const int task = first + index;
      const Columns& columns = tasks_[task % tasks];
      const Region region{bands.begin(task / tasks), bands.end(task / tasks), columns.first, columns.count};
      multiply(columns, region.first_row, region.end_row, factors);
      for (const RowOperation& operation : columns.bundle->operations) operation.run(region);
    });
  }
  // Whole heads would leave threads idle. That takes few rows, whose operations are quick to do afterwards.
  if (!slice.is_last()) return;
  const Bands finer(rows, panels, threads);
  cpu_.pool.each(finer.count * panels, [&](int task) {
    multiply(panels_[task % panels], finer.begin(task / panels), finer.end(task / panels), factors);
  });
  cpu_.each_row(rows, [&](int row) {
    for (const Bundle& bundle : bundles_) {
      for (const RowOperation& operation : bundle.operations) operation.run({row, row + 1, 0, bundle.width});
    }
  });
}

}  // namespace tokenloom
