// Operations on one row of activations.
#pragma once

namespace tokenloom {
namespace {

// Stores `body(at)` for each vector of a row, where `at(values)` loads that vector of any row.
template <class Body>
TL_INLINE void each_vector(int width, float* out, const Body& body) {
  int i = 0;
  for (; i + kLanes <= width; i += kLanes)
    store(body([&](const float* values) { return load(values + i); }), out + i);
  if (i < width)
    store_within(body([&](const float* values) { return load_within(values, i, width, 0.0f); }), out, i,
                 width);
}

void rms_norm(const float* in, const float* weight, int width, float epsilon, float* out) {
  const Vec factor = splat(1.0f / sqrtf(sum_of_squares(in, width) / static_cast<float>(width) + epsilon));
  each_vector(width, out, [&](const auto& at) { return at(in) * factor * at(weight); });
}

void layer_norm(const float* in, const float* weight, const float* bias, int width, float epsilon,
                float* out) {
  Vec total = splat(0.0f);
  for (int i = 0; i < width; i += kLanes) total = total + load_within(in, i, width, 0.0f);
  const Vec mean = splat(sum_of(total) / static_cast<float>(width));
  each_vector(width, out, [&](const auto& at) { return at(in) - mean; });
  const Vec factor = splat(1.0f / sqrtf(sum_of_squares(out, width) / static_cast<float>(width) + epsilon));
  each_vector(width, out, [&](const auto& at) { return fma(at(out) * factor, at(weight), at(bias)); });
}

void clamp_row(const float* in, float low, float high, int width, float* out) {
  each_vector(width, out, [&](const auto& at) { return clamp(at(in), low, high); });
}

// GELU as it is defined, within 4e-6. The polynomial is fitted to the logit of the normal distribution.
TL_INLINE Vec gelu_erf(Vec x) {
  const Vec square = x * x;
  Vec sum = fma(splat(2.23816605e-6f), square, splat(-6.11620408e-5f));
  sum = fma(sum, square, splat(-0.000249723136f));
  sum = fma(sum, square, splat(0.0729375817f));
  return times_sigmoid(x, x * fma(sum, square, splat(1.59565627f)));
}

void activate(const Activation& activation, const float* in, const float* up, int width, float* out) {
  const auto apply = [&](const auto& function) {
    each_vector(width, out, [&](const auto& at) {
      const Vec activated = function(at(in));
      return up == nullptr ? activated : activated * at(up);
    });
  };
  switch (activation.kind) {
    case ActivationKind::kIdentity:
      return apply([](Vec x) { return x; });
    case ActivationKind::kSilu:
      return apply([](Vec x) { return times_sigmoid(x, x); });
    case ActivationKind::kGelu:  // in its tanh form, which is x times the sigmoid of a cubic
      return apply(
          [](Vec x) { return times_sigmoid(x, x * fma(x * x, splat(0.0713548163f), splat(1.5957691216f))); });
    case ActivationKind::kGeluErf:
      return apply([](Vec x) { return gelu_erf(x); });
    case ActivationKind::kTanh:
      return apply([](Vec x) { return times_sigmoid(splat(2.0f), x + x) - splat(1.0f); });
    case ActivationKind::kSigmoid:
      return apply([](Vec x) { return times_sigmoid(splat(1.0f), x); });
    case ActivationKind::kReluSquared:
      return apply([](Vec x) { return max(x, splat(0.0f)) * x; });
    case ActivationKind::kClampedSwiglu:
      return each_vector(width, out, [&, limit = activation.limit, alpha = activation.alpha](const auto& at) {
        const Vec gate = min(at(in), splat(limit));
        const Vec activated = times_sigmoid(gate, gate * splat(alpha));
        return up == nullptr ? activated : activated * (clamp(at(up), -limit, limit) + splat(1.0f));
      });
  }
}

void add_scaled(const float* in, float factor, int width, float* target) {
  each_vector(width, target, [&](const auto& at) { return fma(at(in), splat(factor), at(target)); });
}

void scale(float factor, int width, float* target) {
  each_vector(width, target, [&](const auto& at) { return at(target) * splat(factor); });
}

// tanh(x) is 2 sigmoid(2x) - 1.
void soft_cap(float cap, int width, float* target) {
  each_vector(width, target, [&](const auto& at) {
    return times_sigmoid(splat(2 * cap), at(target) * splat(2 / cap)) - splat(cap);
  });
}

// Turns each head's dimension i together with dimension i + pairs.
void rope(float* row, int heads, int head_size, const float* cosines, const float* sines, int pairs) {
  for (int head = 0; head < heads; ++head, row += head_size) {
    int i = 0;
    for (; i + kLanes <= pairs; i += kLanes) {
      const Vec x = load(row + i), y = load(row + pairs + i), c = load(cosines + i), s = load(sines + i);
      store(x * c - y * s, row + i);
      store(y * c + x * s, row + pairs + i);
    }
    for (; i < pairs; ++i) {
      const float x = row[i], y = row[pairs + i];
      row[i] = x * cosines[i] - y * sines[i];
      row[pairs + i] = y * cosines[i] + x * sines[i];
    }
  }
}

}  // namespace
}  // namespace tokenloom
