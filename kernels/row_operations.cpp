// A program's operations on each row by itself.
#include "linear.h"
#include "program.h"

namespace tokenloom {
namespace {

constexpr int kWholeRows = RowOperation::kWholeRows, kAnyColumns = 1;

void check_alike(const std::vector<Matrix>& matrices, int outputs, int inputs) {
  for (const Matrix& matrix : matrices) {
    require(matrix.packed.outputs == outputs && matrix.packed.inputs == inputs &&
                matrix.packed.format == matrices.front().packed.format,
            "a stack of matrices does not fit");
  }
}

void check_projection(const ExpertProjection& projection, size_t experts, int outputs, int inputs) {
  check_alike(projection.matrices, outputs, inputs);
  require(projection.matrices.size() == experts &&
              (projection.biases.empty() || projection.biases.size() == experts * round_up(outputs, kPanel)),
          "each expert needs its weights");
}

void check_router(const Router& router, int experts) {
  require(router.scales.size() == size_t(experts) &&
              (router.choice_bias.empty() || router.choice_bias.size() == size_t(experts)),
          "the router does not fit its experts");
  require(router.groups > 0 && experts % router.groups == 0 && router.active_groups > 0 &&
              router.active > 0 && router.active <= experts,
          "the router cannot choose so many experts");
}

}  // namespace

void Program::embed(BufferId out, const Matrix& table) {
  require(width(out) == table.packed.inputs && table.packed.format != Format::kQ8_H,
          "the embedding does not fit");
  vocabulary_ = vocabulary_ == 0 ? table.packed.outputs : std::min(vocabulary_, table.packed.outputs);
  for_each_row(kWholeRows, {out}, [=, this](int row, int, int) {
    cpu_.loops.unpack_rows(table.packed, rows_[row].token, 1, rows(out)[row]);
  });
}

void Program::given_rows(BufferId out) {
  require(given_stride_ == 0 && !narrowed_, "rows are given once, before any are dropped");
  given_stride_ = round_up(width(out), kBlock);
  for_each_row(kWholeRows, {out}, [=, this](int row, int, int) {
    std::copy_n(given_ + row * given_stride_, width(out), rows(out)[row]);
  });
}

void Program::image_rows(BufferId target) {
  require(image_width_ == 0, "images come in once");
  image_width_ = width(target);
  for_each_row(kAnyColumns, {target}, [=, this](int row, int first, int columns) {
    if (const float* values = rows_[row].image_row)
      std::copy_n(values + first, columns, rows(target)[row] + first);
  });
}

void Program::rms_norm(BufferId out, BufferId in, Floats weight, int group, float epsilon) {
  const int size = width(in);
  require(width(out) == size && weight.size() == size_t(size) && group > 0 && size % group == 0,
          "a norm does not fit its buffer");
  for_each_row(group, {out, in}, [=, this](int row, int first, int columns) {
    for (int start = first; start < first + columns; start += group)
      cpu_.loops.rms_norm(rows(in)[row] + start, weight.data() + start, group, epsilon,
                          rows(out)[row] + start);
  });
}

void Program::layer_norm(BufferId out, BufferId in, Floats weight, Floats bias, float epsilon) {
  const int size = width(in);
  require(width(out) == size && weight.size() == size_t(size) && bias.size() == size_t(size),
          "a norm does not fit its buffer");
  for_each_row(kWholeRows, {out, in}, [=, this](int row, int, int) {
    cpu_.loops.layer_norm(rows(in)[row], weight.data(), bias.data(), size, epsilon, rows(out)[row]);
  });
}

void Program::clamp(BufferId out, BufferId in, float low, float high) {
  require(width(out) == width(in), "a clamp keeps its width");
  for_each_row(kAnyColumns, {out, in}, [=, this](int row, int first, int columns) {
    cpu_.loops.clamp_row(rows(in)[row] + first, low, high, columns, rows(out)[row] + first);
  });
}

void Program::linear(std::vector<std::pair<BufferId, Matrix>> targets, BufferId in, bool accumulate,
                     std::optional<FoldedNorm> norm) {
  require(!targets.empty(), "a product needs a matrix");
  std::set<Format> formats;
  std::vector<LinearStage::Target> bound;
  for (const auto& [out, matrix] : targets) {
    require(matrix.packed.inputs == width(in) && matrix.packed.outputs == width(out),
            "a matrix does not fit");
    formats.insert(matrix.packed.format);
    bound.push_back({&buffers_[out], matrix});
  }
  Operand& operand = add_operand(in, std::move(formats), std::move(norm));
  stages_.push_back(std::make_unique<LinearStage>(cpu_, operand, bound, accumulate));
}

void Program::head_linear(BufferId out, BufferId in, std::vector<Matrix> matrices) {
  const int heads = static_cast<int>(matrices.size());
  require(heads > 0 && width(in) % heads == 0 && width(out) % heads == 0 && width(in) / heads <= kMaxHeadSize,
          "each head needs a matrix");
  check_alike(matrices, width(out) / heads, width(in) / heads);
  add_stage("linear by head", [=, this] { cpu_.multiply_heads(rows(in), count(), matrices, rows(out)); });
}

void Program::add_bias(BufferId target, Floats bias) {
  const int size = width(target);
  require(bias.size() == size_t(size), "a bias does not fit its buffer");
  for_each_row(kAnyColumns, {target}, [=, this](int row, int first, int columns) {
    cpu_.loops.add_scaled(bias.data() + first, 1.0f, columns, rows(target)[row] + first);
  });
}

void Program::activate(BufferId out, BufferId in, std::optional<BufferId> times, Activation activation) {
  const int size = width(out);
  require(width(in) == size && width(times.value_or(in)) == size, "an activation keeps its width");
  for_each_row(kAnyColumns, {out, in, times.value_or(in)}, [=, this](int row, int first, int columns) {
    const float* factors = times ? rows(*times)[row] + first : nullptr;
    cpu_.loops.activate(activation, rows(in)[row] + first, factors, columns, rows(out)[row] + first);
  });
}

void Program::gate_heads(BufferId target, BufferId gates) {
  const int heads = width(gates), size = width(target) / heads;
  require(width(target) % heads == 0, "each head needs a gate");
  for_each_row(kWholeRows, {target, gates}, [=, this](int row, int, int) {
    for (int head = 0; head < heads; ++head) {
      float gate;
      cpu_.loops.activate({ActivationKind::kSigmoid}, rows(gates)[row] + head, nullptr, 1, &gate);
      cpu_.loops.scale(gate, size, rows(target)[row] + head * size);
    }
  });
}

void Program::add(BufferId target, BufferId in, float factor) {
  require(width(target) == width(in), "a sum keeps its width");
  for_each_row(kAnyColumns, {target, in}, [=, this](int row, int first, int columns) {
    cpu_.loops.add_scaled(rows(in)[row] + first, factor, columns, rows(target)[row] + first);
  });
}

void Program::scale(BufferId target, float factor) {
  for_each_row(kAnyColumns, {target}, [=, this](int row, int first, int columns) {
    cpu_.loops.scale(factor, columns, rows(target)[row] + first);
  });
}

void Program::concatenate(BufferId out, std::vector<Piece> pieces, int parts) {
  int64_t total = 0;
  for (const Piece& piece : pieces) {
    require(parts > 0 && piece.source != out && piece.start >= 0 && piece.width > 0 &&
                piece.start <= width(piece.source) / parts - piece.width,
            "a piece is outside its buffer");
    total += int64_t{piece.width} * parts;
  }
  require(total == width(out), "the pieces do not fill their buffer");
  for_each_row(kWholeRows, {out}, [=, this](int row, int, int) {
    float* next = rows(out)[row];
    for (int part = 0; part < parts; ++part) {
      for (const auto [source, start, size] : pieces)
        next = std::copy_n(rows(source)[row] + part * (width(source) / parts) + start, size, next);
    }
  });
}

void Program::gather(BufferId out, BufferId in, std::vector<int> columns) {
  require(out != in && std::ssize(columns) == width(out) &&
              std::ranges::all_of(columns, [&](int column) { return 0 <= column && column < width(in); }),
          "a column is outside its buffer");
  for_each_row(kWholeRows, {out}, [=, this](int row, int, int) {
    const float* source = rows(in)[row];
    std::ranges::transform(columns, rows(out)[row], [&](int column) { return source[column]; });
  });
}

void Program::moe(BufferId target, BufferId in, BufferId scores, MoE layer, bool accumulate,
                  std::optional<FoldedNorm> norm) {
  const int experts = width(scores);
  require(!layer.up.matrices.empty(), "there are no experts");
  const int inner = layer.up.first().outputs;
  if (layer.is_gated()) check_projection(layer.gate, experts, inner, width(in));
  check_projection(layer.up, experts, inner, width(in));
  check_projection(layer.down, experts, width(target), inner);
  check_router(layer.router, experts);
  most_active_experts_ = std::max(most_active_experts_, layer.router.active);

  std::set<Format> formats{layer.up.first().format};
  if (layer.is_gated()) formats.insert(layer.gate.first().format);
  Operand& operand = add_operand(in, std::move(formats), std::move(norm));
  const Router router = layer.router;
  for_each_row(experts, {scores},
               [=, this](int row, int, int) { experts_.choose(cpu_, router, rows(scores)[row], row); });
  add_stage("experts", [=, this, &operand] { experts_.run(cpu_, layer, operand, count()); });
  for_each_row(kAnyColumns, {target}, [=, this](int row, int first, int columns) {
    if (!accumulate) std::fill_n(rows(target)[row] + first, columns, 0.0f);
    experts_.add_outputs(cpu_, router, {row, row + 1, first, columns}, rows(target));
  });
}

void Program::lora(BufferId target, BufferId in, const Matrix& down, const Matrix& up, int lora_id) {
  require(down.packed.inputs == width(in) && down.packed.outputs == up.packed.inputs &&
              up.packed.outputs == width(target),
          "an adapter does not fit");
  add_stage("LoRA", [=, this] {
    std::vector<int> own;
    for (int row = 0; row < count(); ++row) {
      if (rows_[row].span->lora_id == lora_id) own.push_back(row);
    }
    loras_.run(cpu_, down, up, rows(in), own, rows(target));
  });
}

}  // namespace tokenloom
