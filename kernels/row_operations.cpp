// A program's operations on each row by itself.
#include "program.h"

namespace tokenloom {
namespace {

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

void Program::embed(Buffer out, const Matrix& table) {
  require(width(out) == table.packed.inputs, "the embedding does not fit");
  vocabulary_ = vocabulary_ == 0 ? table.packed.outputs : std::min(vocabulary_, table.packed.outputs);
  for_each_row([=, this](int row) { cpu_.loops.unpack_row(table.packed, rows_[row].token, rows(out)[row]); });
}

void Program::rms_norm(Buffer out, Buffer in, Floats weight, int group, float epsilon) {
  const int size = width(in);
  require(width(out) == size && weight.size() == size_t(size) && group > 0 && size % group == 0,
          "a norm does not fit its buffer");
  for_each_row([=, this](int row) {
    for (int start = 0; start < size; start += group)
      cpu_.loops.rms_norm(rows(in)[row] + start, weight.data() + start, group, epsilon,
                          rows(out)[row] + start);
  });
}

void Program::linear(std::vector<std::pair<Buffer, Matrix>> targets, Buffer in, bool accumulate) {
  std::map<Format, std::vector<std::pair<Buffer, Matrix>>> by_format;
  for (const auto& [out, matrix] : targets) {
    require(matrix.packed.inputs == width(in) && matrix.packed.outputs == width(out),
            "a matrix does not fit");
    by_format[matrix.packed.format].emplace_back(out, matrix);
  }
  for (const auto& entry : by_format) {
    operations_.push_back([=, this, group = entry.second, bound = std::vector<Target>()]() mutable {
      bound.clear();
      for (const auto& [out, matrix] : group) bound.push_back({&matrix.packed, rows(out)});
      cpu_.multiply(rows(in), count(), bound, {.accumulate = accumulate});
    });
  }
}

void Program::head_linear(Buffer out, Buffer in, std::vector<Matrix> matrices) {
  const int heads = static_cast<int>(matrices.size());
  require(heads > 0 && width(in) % heads == 0 && width(out) % heads == 0 && width(in) / heads <= kMaxHeadSize,
          "each head needs a matrix");
  check_alike(matrices, width(out) / heads, width(in) / heads);
  operations_.push_back([=, this] { cpu_.multiply_heads(rows(in), count(), matrices, rows(out)); });
}

void Program::add_bias(Buffer target, Floats bias) {
  const int size = width(target);
  require(bias.size() == size_t(size), "a bias does not fit its buffer");
  for_each_row([=, this](int row) { cpu_.loops.add_scaled(bias.data(), 1.0f, size, rows(target)[row]); });
}

void Program::activate(Buffer out, Buffer in, std::optional<Buffer> times, Activation activation) {
  const int size = width(out);
  require(width(in) == size && width(times.value_or(in)) == size, "an activation keeps its width");
  for_each_row([=, this](int row) {
    cpu_.loops.activate(activation, rows(in)[row], times ? rows(*times)[row] : nullptr, size, rows(out)[row]);
  });
}

void Program::gate_heads(Buffer target, Buffer gates) {
  const int heads = width(gates), size = width(target) / heads;
  require(width(target) % heads == 0, "each head needs a gate");
  for_each_row([=, this](int row) {
    for (int head = 0; head < heads; ++head) {
      float gate;
      cpu_.loops.activate({ActivationKind::kSigmoid}, rows(gates)[row] + head, nullptr, 1, &gate);
      cpu_.loops.scale(gate, size, rows(target)[row] + head * size);
    }
  });
}

void Program::add(Buffer target, Buffer in, float factor) {
  const int size = width(in);
  require(width(target) == size, "a sum keeps its width");
  for_each_row([=, this](int row) { cpu_.loops.add_scaled(rows(in)[row], factor, size, rows(target)[row]); });
}

void Program::scale(Buffer target, float factor) {
  for_each_row(
      [=, this, size = width(target)](int row) { cpu_.loops.scale(factor, size, rows(target)[row]); });
}

void Program::concatenate(Buffer out, std::vector<Piece> pieces, int parts) {
  int64_t total = 0;
  for (const Piece& piece : pieces) {
    require(parts > 0 && piece.source != out && piece.start >= 0 && piece.width > 0 &&
                piece.start <= width(piece.source) / parts - piece.width,
            "a piece is outside its buffer");
    total += int64_t{piece.width} * parts;
  }
  require(total == width(out), "the pieces do not fill their buffer");
  for_each_row([=, this](int row) {
    float* next = rows(out)[row];
    for (int part = 0; part < parts; ++part) {
      for (const auto [source, start, size] : pieces)
        next = std::copy_n(rows(source)[row] + part * (width(source) / parts) + start, size, next);
    }
  });
}

void Program::moe(Buffer target, Buffer in, Buffer scores, MoE layer, bool accumulate) {
  const int experts = width(scores);
  require(target != in && !layer.up.matrices.empty(), "the experts need a buffer of their own");
  const int inner = layer.up.first().outputs;
  if (!layer.gate.matrices.empty()) check_projection(layer.gate, experts, inner, width(in));
  check_projection(layer.up, experts, inner, width(in));
  check_projection(layer.down, experts, width(target), inner);
  check_router(layer.router, experts);
  operations_.push_back([=, this] {
    if (!accumulate) std::fill_n(rows(target).data, count() * rows(target).stride, 0.0f);
    experts_.run(cpu_, layer, rows(in), rows(scores), count(), rows(target));
  });
}

void Program::lora(Buffer target, Buffer in, const Matrix& down, const Matrix& up, int lora_id) {
  require(down.packed.inputs == width(in) && down.packed.outputs == up.packed.inputs &&
              up.packed.outputs == width(target),
          "an adapter does not fit");
  operations_.push_back([=, this] {
    std::vector<int> own;
    for (int row = 0; row < count(); ++row) {
      if (rows_[row].span->lora_id == lora_id) own.push_back(row);
    }
    loras_.run(cpu_, down, up, rows(in), own, rows(target));
  });
}

}  // namespace tokenloom
