#include "program.h"

#include <cmath>
#include <cstring>

namespace tokenloom {
namespace {

// The extra vector lets loops read past a head's end, and keeps rows off each other's cache sets.
size_t stride_of(int width) { return static_cast<size_t>(round_up(width, kBlock) + kLanes); }

}  // namespace

Program::Buffer Program::buffer(int width) {
  require(width > 0, "a buffer cannot be empty");
  buffers_.push_back({width, {}});
  return static_cast<Buffer>(buffers_.size()) - 1;
}

int Program::rope_table(std::vector<float> frequencies, float magnitude) {
  require(2 * static_cast<int>(frequencies.size()) <= cache_.shape.head_size,
          "a head has too few dimensions");
  rope_tables_.push_back({std::move(frequencies), magnitude, {}});
  return static_cast<int>(rope_tables_.size()) - 1;
}

Rows Program::rows(Buffer buffer) const {
  return {buffers_[buffer].memory.as<float>(), stride_of(buffers_[buffer].width)};
}

std::vector<float> Program::padded_for(Buffer buffer, std::vector<float> values) const {
  require(static_cast<int>(values.size()) == width(buffer), "a vector does not fit its buffer");
  values.resize(stride_of(width(buffer)));
  return values;
}

void Program::embed(Buffer out, const Matrix& table) {
  require(width(out) == table.packed.inputs && vocabulary_ == 0 && !narrowed_, "the embedding does not fit");
  vocabulary_ = table.packed.outputs;
  operations_.push_back([=, this] {
    cpu_.each_row(count_,
                  [&](int row) { cpu_.loops.unpack_row(table.packed, rows_[row].token, rows(out)[row]); });
  });
}

void Program::rms_norm(Buffer out, Buffer in, std::vector<float> weight, float epsilon) {
  require(width(out) == width(in), "a norm keeps its width");
  if (static_cast<int>(weight.size()) != width(in)) return norm_heads(out, in, std::move(weight), epsilon);
  operations_.push_back([=, this, weight = padded_for(in, std::move(weight))] {
    cpu_.each_row(count_, [&](int row) {
      cpu_.loops.rms_norm(rows(in)[row], weight.data(), buffers_[in].width, epsilon, rows(out)[row]);
    });
  });
}

void Program::norm_heads(Buffer out, Buffer in, std::vector<float> weight, float epsilon) {
  const int size = cache_.shape.head_size;
  require(static_cast<int>(weight.size()) == size && width(in) % size == 0,
          "a norm fits neither row nor head");
  weight.resize(kMaxHeadSize);
  operations_.push_back([=, this] {
    cpu_.each_row(count_, [&](int row) {
      float head[kMaxHeadSize] = {};  // the loop needs zeros after its row
      for (int start = 0; start < buffers_[in].width; start += size) {
        std::copy_n(rows(in)[row] + start, size, head);
        cpu_.loops.rms_norm(head, weight.data(), size, epsilon, head);
        std::copy_n(head, size, rows(out)[row] + start);
      }
    });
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
      cpu_.multiply(rows(in), count_, bound, {.accumulate = accumulate});
    });
  }
}

void Program::add_bias(Buffer target, std::vector<float> bias) {
  operations_.push_back([=, this, bias = padded_for(target, std::move(bias))] {
    cpu_.each_row(count_, [&](int row) {
      float* values = rows(target)[row];
      for (size_t i = 0; i < bias.size(); ++i) values[i] += bias[i];
    });
  });
}

void Program::rope(Buffer target, int rope_table) {
  const int head_size = cache_.shape.head_size, heads = width(target) / head_size;
  const int pairs = static_cast<int>(rope_tables_.at(rope_table).frequencies.size());
  require(!narrowed_, "positions are gone after keep_wanted");
  operations_.push_back([=, this] {
    cpu_.each_row(count_, [&](int row) {
      const float* cosines = rope_tables_[rope_table].table.data() + size_t{2} * pairs * row;
      cpu_.loops.rope(rows(target)[row], heads, head_size, cosines, cosines + pairs, pairs);
    });
  });
}

void Program::attend(Buffer out, Buffer queries, Buffer keys, Buffer values, int layer, float scale,
                     int window) {
  const int kv_width = cache_.shape.kv_heads * cache_.shape.head_size;
  require(width(keys) == kv_width && width(values) == kv_width && width(queries) % kv_width == 0 &&
              width(out) == width(queries) && layer >= 0 && layer < cache_.shape.layers && window >= 0,
          "attention does not fit the cache");
  require(!narrowed_, "positions are gone after keep_wanted");
  const AttentionLayer settings{layer, width(queries) / cache_.shape.head_size, scale, window};
  operations_.push_back([=, this] {
    attention_.run(cpu_, cache_, settings, rows(queries), rows(keys), rows(values), rows(out));
  });
}

void Program::glu(Buffer out, Buffer gate, Buffer up, bool gelu) {
  require(width(out) == width(gate) && width(out) == width(up), "a gate keeps its width");
  operations_.push_back([=, this] {
    cpu_.each_row(count_, [&](int row) {
      cpu_.loops.glu(rows(gate)[row], rows(up)[row], buffers_[out].width, gelu, rows(out)[row]);
    });
  });
}

void Program::add(Buffer target, Buffer in) {
  require(width(target) == width(in), "a sum keeps its width");
  operations_.push_back([=, this, size = width(in)] {
    cpu_.each_row(count_, [&](int row) {
      float* values = rows(target)[row];
      std::transform(values, values + size, rows(in)[row], values, std::plus());
    });
  });
}

void Program::scale(Buffer target, float factor) {
  operations_.push_back([=, this, size = width(target)] {
    cpu_.each_row(count_, [&](int row) {
      for (float& value : std::span(rows(target)[row], size)) value *= factor;
    });
  });
}

void Program::moe(Buffer target, Buffer in, Buffer scores, MoE layer, bool accumulate) {
  require(width(scores) == static_cast<int>(layer.experts.size()) && target != in,
          "each expert needs a score");
  for (const auto& [gate, up, down] : layer.experts) {
    require(gate.packed.inputs == width(in) && up.packed.inputs == width(in) &&
                gate.packed.outputs == down.packed.inputs && up.packed.outputs == down.packed.inputs &&
                down.packed.outputs == width(target),
            "an expert does not fit");
  }
  operations_.push_back([=, this] {
    if (!accumulate) std::fill_n(rows(target).data, count_ * rows(target).stride, 0.0f);
    routed_.moe(cpu_, layer, rows(in), rows(scores), count_, rows(target));
  });
}

void Program::lora(Buffer target, Buffer in, const Matrix& down, const Matrix& up, int lora_id) {
  require(down.packed.inputs == width(in) && down.packed.outputs == up.packed.inputs &&
              up.packed.outputs == width(target),
          "an adapter does not fit");
  operations_.push_back(
      [=, this] { routed_.lora(cpu_, down, up, rows(in), lora_ids_, lora_id, rows(target)); });
}

void Program::keep_wanted(std::vector<Buffer> buffers) {
  for (Buffer buffer : buffers) require(buffer >= 0 && size_t(buffer) < buffers_.size(), "no such buffer");
  require(!std::exchange(narrowed_, true), "rows can be dropped only once");
  operations_.push_back([=, this] {
    count_ = static_cast<int>(wanted_.size());
    for (int row = 0; row < count_; ++row) lora_ids_[row] = lora_ids_[wanted_[row]];
    lora_ids_.resize(count_);
    for (Buffer buffer : buffers) {
      const Rows all = rows(buffer);
      for (int row = 0; row < count_; ++row) {
        if (wanted_[row] != row) std::memcpy(all[row], all[wanted_[row]], all.stride * sizeof(float));
      }
    }
  });
}

void Program::load(const std::vector<Span>& spans) {
  rows_.clear();
  wanted_.clear();
  lora_ids_.clear();
  for (const Span& span : spans) {
    const int count = static_cast<int>(span.tokens.size());
    require(span.start >= 0 && span.wanted >= 0 && span.wanted <= count, "a span's bounds are out of range");
    require(size_t(span.start) + count <= span.pages.size() * kPageTokens, "a span has too few pages");
    for (int32_t page : span.pages) require(page >= 0 && page < cache_.pages, "no such page");
    for (int i = 0; i < count; ++i) {
      require(span.tokens[i] >= 0 && span.tokens[i] < vocabulary_, "a token is outside the vocabulary");
      if (i >= count - span.wanted) wanted_.push_back(static_cast<int>(rows_.size()));
      rows_.push_back({span.tokens[i], span.start + i, span.pages.data()});
      lora_ids_.push_back(span.lora_id);
    }
  }
  count_ = static_cast<int>(rows_.size());
}

Rows Program::run(const std::vector<Span>& spans, Buffer result) {
  require(narrowed_ && result >= 0 && size_t(result) < buffers_.size(), "the program is not complete");
  load(spans);
  for (Storage& storage : buffers_) storage.memory.ensure(count_ * stride_of(storage.width) * sizeof(float));
  for (RopeTable& rope_table : rope_tables_) {
    const size_t pairs = rope_table.frequencies.size();
    rope_table.table.resize(2 * pairs * count_);
    cpu_.each_row(count_, [&](int row) {
      for (size_t i = 0; i < pairs; ++i) {
        const float angle = static_cast<float>(rows_[row].position) * rope_table.frequencies[i];
        rope_table.table[2 * pairs * row + i] = rope_table.magnitude * std::cos(angle);
        rope_table.table[2 * pairs * row + pairs + i] = rope_table.magnitude * std::sin(angle);
      }
    });
  }
  attention_.begin_step(rows_);
  for (const auto& operation : operations_) operation();
  return rows(result);
}

}  // namespace tokenloom
