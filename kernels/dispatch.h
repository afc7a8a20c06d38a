// Which instruction sets this processor can run.
#pragma once

#include <string>
#include <vector>

#include "loops.h"

namespace tokenloom {

// What a processor and its operating system can run.
struct CpuFeatures {
  bool avx2 = false;  // with FMA and F16C
  bool avx_vnni = false;
  bool avx512 = false;  // F and BW
  bool avx512_vnni = false;
  bool neon_dot_product = false;
  bool neon_i8mm = false;
};

// The loops of this build that need no more than these features, fastest first. "portable" is always last.
std::vector<const Loops*> loops_for(const CpuFeatures& features);

// The same for this processor. The first is the default.
const std::vector<const Loops*>& usable_loops();

// Throws std::invalid_argument unless the name is that of a usable set.
const Loops& loops_called(const std::string& name);

}  // namespace tokenloom
