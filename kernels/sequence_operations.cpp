// A program's operations that depend on a row's position, or on the rows before it.
#include "portable_math.h"
#include "program.h"

namespace tokenloom {

void Program::rope(BufferId target, int rope_table, int head_size) {
  const int pairs = static_cast<int>(rope_tables_.at(rope_table).frequencies.size());
  require(head_size > 0 && 2 * pairs <= head_size, "a head has too few dimensions");
  for_each_row(head_size, {target}, [=, this](int row, int first, int columns) {
    const float* cosines = rope_tables_[rope_table].table.data() + size_t{2} * pairs * row;
    cpu_.loops.rope(rows(target)[row] + first, columns / head_size, head_size, cosines, cosines + pairs,
                    pairs);
  });
}

void Program::scale_by_position(BufferId target, float beta, int period) {
  require(period > 0, "a period cannot be empty");
  for_each_row(1, {target}, [=, this](int row, int first, int columns) {
    const float factor = 1 + beta * static_cast<float>(logarithm(1 + rows_[row].position / period));
    cpu_.loops.scale(factor, columns, rows(target)[row] + first);
  });
}

void Program::store_kv(int layer, BufferId keys, BufferId values) {
  const KVLayer kv = cache_.kv_layer(layer);
  require(width(keys) == kv.kv_heads * kv.key_size &&
              (kv.is_latent ? values == keys : width(values) == kv.kv_heads * kv.value_size),
          "the keys and values do not fit the cache");
  require(!narrowed_, "rows have been dropped");
  store_part(kv, kv.head.keys, keys);
  if (!kv.is_latent) store_part(kv, kv.head.values, values);
}

void Program::store_part(const KVLayer& layer, const KVPart& part, BufferId in) {
  const auto store = [=, this](int row, int first, int columns) {
    const int position = rows_[row].position, page = page_table(rows_[row], layer)[position / kPageTokens];
    for (int column = first; column < first + columns; column += part.size)
      cpu_.loops.store_kv(part, rows(in)[row] + column, position % kPageTokens,
                          cache_.head(layer, page, column / part.size));
  };
  for_each_row(part.size, {in}, store, true);
}

void Program::attend(BufferId out, BufferId queries, int layer, float scale, Floats sinks,
                     const Floats& distance_biases) {
  const KVLayer kv = cache_.kv_layer(layer);
  const int heads = width(queries) / kv.key_size;
  require(width(queries) % (kv.kv_heads * kv.key_size) == 0 && width(out) == heads * kv.value_size &&
              (sinks.empty() || sinks.size() == size_t(heads)),
          "attention does not fit the cache");
  require(out != queries && scale > 0, "attention needs a buffer of its own, and a positive scale");
  const int distances = static_cast<int>(distance_biases.size()) / heads, reach = distances / 2;
  require(distance_biases.empty() || (reach > 0 && distance_biases.size() == size_t(heads) * (2 * reach + 1)),
          "each head needs a bias for each distance");
  if (reach > 0) most_positions_ = std::min(most_positions_, reach + 1);
  Floats padded;  // the loops read whole vectors
  for (int head = 0; head < heads && reach > 0; ++head) {
    padded.resize(padded.size() + kLanes);
    for (int index = 0; index < distances; ++index)
      padded.push_back(distance_biases[head * distances + index] * kLog2OfE);
    padded.resize(padded.size() + kLanes);
  }
  AttentionLayer attention{kv, heads, scale, std::move(sinks), std::move(padded), reach};
  stages_.push_back(std::make_unique<AttentionStage>(cpu_, cache_, attention_, std::move(attention),
                                                     buffers_[queries], buffers_[out]));
}

void Program::recur(BufferId out, std::vector<BufferId> inputs, int parts, size_t part_floats,
                    Recurrence::Advance advance) {
  require(!narrowed_, "rows have been dropped");
  Recurrence recurrence{parts, part_floats, {}, {}, std::move(advance)};
  size_t row_floats = 0;
  for (BufferId input : inputs) {
    require(input != out, "a recurrence needs its inputs for the log");
    row_floats += recurrence.input_floats.emplace_back(round_up(width(input), kLanes));
  }
  recurrence.layer = cache_.add_state_layer(parts * part_floats, row_floats);
  is_recurrent_ = true;
  add_stage("recurrence", [=, this] {
    std::vector<Rows> bound;
    for (BufferId input : inputs) bound.push_back(rows(input));
    recurrences_.run(cpu_, cache_, recurrence, *spans_, bound, rows(out));
  });
}

void Program::convolve(BufferId out, BufferId in, const Floats& weights, const Floats& bias, bool silu) {
  const int channels = width(in), taps = static_cast<int>(weights.size()) / channels;
  require(width(out) == channels && weights.size() == size_t(taps) * channels && taps > 1 &&
              taps <= kMaxTaps && (bias.empty() || bias.size() == size_t(channels)),
          "a convolution does not fit its buffer");
  Floats by_vector(size_t(round_up(channels, kLanes)) * (taps + 1));
  for (int channel = 0; channel < channels; ++channel) {
    float* first = by_vector.data() + size_t(channel / kLanes) * kLanes * (taps + 1) + channel % kLanes;
    for (int tap = 0; tap < taps; ++tap) first[tap * kLanes] = weights[size_t(channel) * taps + tap];
    if (!bias.empty()) first[taps * kLanes] = bias[channel];
  }
  recur(out, {in}, ceil_div(channels, kConvolutionChannels), size_t{kConvolutionChannels} * (taps - 1),
        [=, this](int part, float* state, const RecurrentRow* some, int length) {
          const int first = part * kConvolutionChannels;
          cpu_.loops.convolve({by_vector.data(), taps, silu}, first,
                              std::min(kConvolutionChannels, channels - first), state, some, length);
        });
}

void Program::scan(BufferId out, BufferId in, BufferId steps, std::optional<BufferId> betas,
                   ScanLayer layer) {
  const size_t count = layer.key_heads.size();
  require(size_t(width(steps)) == count && width(betas.value_or(steps)) == width(steps) &&
              layer.rates.size() == count && layer.step_biases.size() == count &&
              layer.skips.size() == count && layer.key_size > 0 && layer.value_size > 0 &&
              size_t(width(out)) == count * layer.value_size,
          "a scan does not fit its heads");
  const auto column = [&](int start, int head, int size) {
    require(start >= 0 && head >= 0 && start + (head + int64_t{1}) * size <= width(in),
            "a head is outside its row");
    return start + head * size;
  };
  std::vector<ScanHead> heads;
  for (int index = 0; index < static_cast<int>(count); ++index) {
    heads.push_back({.index = index,
                     .is_delta_rule = betas.has_value(),
                     .key_size = layer.key_size,
                     .value_size = layer.value_size,
                     .query_at = column(layer.queries_at, layer.key_heads[index], layer.key_size),
                     .key_at = column(layer.keys_at, layer.key_heads[index], layer.key_size),
                     .value_at = column(layer.values_at, index, layer.value_size),
                     .rate = layer.rates[index],
                     .step_bias = layer.step_biases[index],
                     .least_step = layer.least_step,
                     .most_step = layer.most_step,
                     .skip = layer.skips[index]});
  }
  std::vector<BufferId> inputs{in, steps};
  if (betas) inputs.push_back(*betas);
  recur(out, inputs, static_cast<int>(count), size_t(layer.key_size) * round_up(layer.value_size, kLanes),
        [=, this](int part, float* state, const RecurrentRow* some, int length) {
          cpu_.loops.scan(heads[part], state, some, length);
        });
}

}  // namespace tokenloom
