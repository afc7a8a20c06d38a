// Recurrent layers, one row after another. A row's arithmetic is the same wherever a call begins or ends.
#pragma once

namespace tokenloom {
namespace {

void convolve(const Convolution& layer, int first, int channels, float* state, const RecurrentRow* rows,
              int count) {
  const int history = layer.taps - 1;
  // Counted from the oldest row that the state holds.
  const auto input = [&](int index) {
    return index < history ? state + index * kConvolutionChannels : rows[index - history].inputs[0] + first;
  };
  for (int row = 0; row < count; ++row) {
    if (rows[row].out == nullptr) continue;
    const float* inputs[kMaxTaps];
    for (int tap = 0; tap < layer.taps; ++tap) inputs[tap] = input(row + tap);
    float* out = rows[row].out + first;
    for (int c = 0; c < channels; c += kLanes) {
      const float* weights = layer.weights + size_t(first + c) * (layer.taps + 1);
      Vec sum = load(weights + layer.taps * kLanes);
      for (int tap = 0; tap < layer.taps; ++tap)
        sum = fma(load(weights + tap * kLanes), load(inputs[tap] + c), sum);
      store(layer.silu ? times_sigmoid(sum, sum) : sum, out + c);
    }
  }
  for (int index = 0; index < history; ++index)
    memcpy(state + index * kConvolutionChannels, input(count + index), padded(channels) * sizeof(float));
}

// ln(1 + e^x), as max(x, 0) + 2 atanh(z) with z at most 1/3, where eight terms of the series are enough.
TL_INLINE Vec softplus(Vec x) {
  const Vec small = exp(splat(0.0f) - abs(x));
  const Vec z = small / (splat(2.0f) + small);
  Vec sum = splat(2.0f / 15);
  for (int odd = 13; odd > 0; odd -= 2) sum = fma(sum, z * z, splat(2.0f / static_cast<float>(odd)));
  return fma(sum, z, max(x, splat(0.0f)));
}

// The scalars of up to kLanes rows for one head, a row in each lane.
struct ScanGates {
  float decay[kLanes];
  float strength[kLanes];  // of what the row writes
  float key_scale[kLanes];
  float query_scale[kLanes];

  ScanGates(const ScanHead& head, const RecurrentRow* rows, int count) {
    float steps[kLanes] = {}, betas[kLanes] = {};
    for (int row = 0; row < count; ++row) {
      steps[row] = rows[row].inputs[1][head.index];
      if (!head.is_delta_rule) continue;
      betas[row] = rows[row].inputs[2][head.index];
      key_scale[row] = inverse_length(rows[row].inputs[0] + head.key_at, head.key_size);
      query_scale[row] = inverse_length(rows[row].inputs[0] + head.query_at, head.key_size) /
                         sqrtf(static_cast<float>(head.key_size));
    }
    const Vec step = clamp(softplus(load(steps) + splat(head.step_bias)), head.least_step, head.most_step);
    const Vec exponent = step * splat(head.rate);
    // A smaller decay would leave nothing but subnormal numbers, which some processors take very long over.
    store(if_less(exponent, splat(-40.0f), splat(0.0f), exp(exponent)), decay);
    store(head.is_delta_rule ? times_sigmoid(splat(1.0f), load(betas)) : step, strength);
  }

  static float inverse_length(const float* values, int count) {
    return 1.0f / sqrtf(sum_of_squares(values, count) + 1e-6f);
  }
};

// Advances `Vecs` strips of a head's state, each [key dimension][kLanes value dimensions], from `column` on.
//
// The delta rule first reads what the state holds for the row's key. For all rows but the first, that is done
// in the pass that writes the row before.
template <int Vecs, bool Delta>
void scan_strips(const ScanHead& head, const ScanGates& gates, int column, float* state,
                 const RecurrentRow* rows, int count) {
  const int size = head.key_size;
  const size_t strip = size_t{kLanes} * size;
  state += size_t(column) * size;
  Tile<1, Vecs> recalled;
  if constexpr (Delta) {
    const float* key = rows[0].inputs[0] + head.key_at;
    for (int i = 0; i < size; ++i)
      recalled.add([&](int) { return key[i]; }, [&](int v) { return load(state + v * strip + i * kLanes); });
  }
  for (int row = 0; row < count; ++row) {
    const float* in = rows[row].inputs[0];
    const float *key = in + head.key_at, *query = in + head.query_at;
    const float* next_key = rows[lesser(row + 1, count - 1)].inputs[0] + head.key_at;
    const auto value = [&](int v) {
      return load_within(in + head.value_at, column + v * kLanes, head.value_size, 0.0f);
    };
    Vec written[Vecs], read[Vecs];
    TL_UNROLL for (int v = 0; v < Vecs; ++v) {
      if constexpr (Delta) {
        const Vec surprise =
            fma(recalled.sums[0][v], splat(-gates.decay[row] * gates.key_scale[row]), value(v));
        written[v] = surprise * splat(gates.strength[row] * gates.key_scale[row]);
      } else {
        written[v] = value(v) * splat(gates.strength[row]);
      }
      read[v] = recalled.sums[0][v] = splat(0.0f);
    }
    const Vec decay = splat(gates.decay[row]);
    for (int i = 0; i < size; ++i) {
      const Vec own_key = splat(key[i]), own_query = splat(query[i]), coming_key = splat(next_key[i]);
      TL_UNROLL for (int v = 0; v < Vecs; ++v) {
        float* at = state + v * strip + i * kLanes;
        if (row == 0) fetch(at + Vecs * strip);  // the strips that come next
        const Vec updated = fma(own_key, written[v], load(at) * decay);
        store(updated, at);
        read[v] = fma(own_query, updated, read[v]);
        if constexpr (Delta) recalled.sums[0][v] = fma(coming_key, updated, recalled.sums[0][v]);
      }
    }
    if (rows[row].out == nullptr) continue;
    TL_UNROLL for (int v = 0; v < Vecs; ++v) {
      const Vec out =
          Delta ? read[v] * splat(gates.query_scale[row]) : fma(value(v), splat(head.skip), read[v]);
      store_within(out, rows[row].out + head.index * head.value_size, column + v * kLanes, head.value_size);
    }
  }
}

void scan(const ScanHead& head, float* state, const RecurrentRow* rows, int count) {
  for (int first = 0; first < count; first += kLanes) {
    const int some = lesser(kLanes, count - first);
    const ScanGates gates(head, rows + first, some);
    for (int column = 0; column < head.value_size; column += kFloatVecs * kLanes) {
      with_count<kFloatVecs>(padded(head.value_size - column) / kLanes, [&](auto vecs) {
        constexpr int kVecs = decltype(vecs)::value;
        if (head.is_delta_rule)
          return scan_strips<kVecs, true>(head, gates, column, state, rows + first, some);
        scan_strips<kVecs, false>(head, gates, column, state, rows + first, some);
      });
    }
  }
}

}  // namespace
}  // namespace tokenloom
