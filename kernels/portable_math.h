// Functions whose bits are the same on every machine. The C library's differ between systems, and even
// between processors, since it picks code for each.
#pragma once

namespace tokenloom {

struct CosineAndSine {
  double cosine, sine;
};

// For an angle of up to 2^31 in size, within 1e-12 at a million.
CosineAndSine cosine_and_sine(double angle);

// The natural logarithm of a positive and finite number, within a few units in the last place.
double logarithm(double x);

}  // namespace tokenloom
