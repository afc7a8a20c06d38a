// Which instruction sets this processor can run.
#pragma once

#include <string>
#include <vector>

#include "loops.h"

namespace tokenloom {

// The default comes first; "portable" is always last.
const std::vector<const Loops*>& usable_loops();

// Throws std::invalid_argument unless the name is that of a usable set.
const Loops& loops_called(const std::string& name);

}  // namespace tokenloom
