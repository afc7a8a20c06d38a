#include "portable_math.h"

#include <cmath>
#include <cstdint>

namespace tokenloom {

CosineAndSine cosine_and_sine(double angle) {
  // Half of pi in two parts: the first has few enough bits for its product with `quarters` to be exact.
  constexpr double kHalfPiHigh = 0x1.921fbp0, kHalfPiLow = 3.139164786504813e-07;
  const auto quarters = static_cast<int64_t>(angle / (kHalfPiHigh + kHalfPiLow) + std::copysign(0.5, angle));
  const double x = angle - double(quarters) * kHalfPiHigh - double(quarters) * kHalfPiLow;
  // Taylor's series, from the last term to the first.
  constexpr double kCosine[] = {-1.0 / 87178291200, 1.0 / 479001600, -1.0 / 3628800, 1.0 / 40320,
                                -1.0 / 720,         1.0 / 24,        -0.5,           1};
  constexpr double kSine[] = {
      1.0 / 6227020800, -1.0 / 39916800, 1.0 / 362880, -1.0 / 5040, 1.0 / 120, -1.0 / 6, 1};
  double cosine = 0, sine = 0;
  for (double term : kCosine) cosine = cosine * (x * x) + term;
  for (double term : kSine) sine = sine * (x * x) + term;
  sine *= x;
  const CosineAndSine turned = quarters & 1 ? CosineAndSine{-sine, cosine} : CosineAndSine{cosine, sine};
  return quarters & 2 ? CosineAndSine{-turned.cosine, -turned.sine} : turned;
}

// With x = m 2^e and m near 1, ln m is 2 atanh(z), where z = (m - 1) / (m + 1) is at most 0.18 in size.
double logarithm(double x) {
  constexpr double kLn2 = 0.6931471805599453, kRootOfHalf = 0.7071067811865476;
  int exponent;
  double m = std::frexp(x, &exponent);
  if (m < kRootOfHalf) m *= 2, exponent -= 1;
  const double z = (m - 1) / (m + 1);
  double sum = 0;
  for (int odd = 21; odd > 0; odd -= 2) sum = sum * (z * z) + 2.0 / odd;
  return sum * z + exponent * kLn2;
}

}  // namespace tokenloom
