// Operations on one row of activations.
#pragma once

namespace tokenloom {
namespace {

void rms_norm(const float* in, const float* weight, int width, float epsilon, float* out) {
  Vec squares = splat(0.0f);
  for (int i = 0; i < width; i += kLanes) squares = fma(load(in + i), load(in + i), squares);
  const Vec scale = splat(1.0f / sqrtf(sum_of(squares) / static_cast<float>(width) + epsilon));
  for (int i = 0; i < width; i += kLanes) store(load(in + i) * scale * load(weight + i), out + i);
}

// Both are x times a sigmoid: of x, or of a cubic in x.
void glu(const float* gate, const float* up, int width, bool gelu, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    const Vec x = load(gate + i);
    const Vec inner = gelu ? x * fma(x * x, splat(0.0713548163f), splat(1.5957691216f)) : x;
    store(x / (splat(1.0f) + exp(splat(0.0f) - inner)) * load(up + i), out + i);
  }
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
