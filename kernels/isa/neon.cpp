// 64-bit Arm with the dot-product extension, but no i8mm.
#include "neon.h"

namespace tokenloom {
namespace {

template <int Bits>
struct Dot : SignedDot<Bits> {
  static constexpr int kRows = 3;
};

}  // namespace
}  // namespace tokenloom

#include "../loops/all.h"

const tokenloom::Loops tokenloom::kNeonLoops = loops_named("neon");
